"""Reading what to forget from a user's indices, mask or table."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arguments import is_integer
from easydub_store._base.arrays import Ints, as_numbers
from easydub_store._base.arrow import pa
from easydub_store._base.limits import MAX_FORGET_TEXT_LENGTH
from easydub_store._base.messages import FileError, hint, naming, plural, some, warn
from easydub_store.sources.formats import open_file, read_source
from easydub_store.sources.ids import (
    are_distinct_ids,
    is_range,
    out_of_range,
    repeats_in,
    whole_numbers,
)
from easydub_store.sources.names import Name, is_companion, is_row_index, kind_of, words_in
from easydub_store.sources.paths import find_files, is_path, name_of, stem_of
from easydub_store.sources.table import Flags, ObjectsError, Table, TableHints, as_table, is_text, row_filter, table_of
from easydub_store.sources.text import column_name
from easydub_store.storage.manifest import Dataset

_FORGET = {"forget", "forgotten", "forgot", "unlearn", "unlearned", "delete", "deleted", "remove", "removed", "fgt"}
_PLAIN = {"is", "in", "to", "set", "mask", "flag", "list", "the"}
_RETAIN = {"retain", "retained", "remain", "remaining", "keep", "kept"}
_OTHER_SAMPLES = {"train", "val", "valid", "validation", "test"}
_CLASSES = {"class", "classes", "label", "labels", "target", "targets"}
_SPLIT_COLUMNS = ("split", "subset", "partition", "set", "group", "role")
_CHOOSE = "Name the column of ids or flags with `key=`, or the rows, as in `key='split=forget'`."
_DEEPEST = 3
_FEWEST_COUNTED = 5  # in a shorter list, a first number that counts the others is too often chance


def read_forget_set(source: Any, dataset: Dataset, key: str | None = None) -> Ints:
    """The sample ids that a list, a mask or a table gives."""
    where = name_of(source, "The forget set")
    with naming(where):
        lengths = (dataset.n_train, dataset.n_samples)
        values = _read_list(source, where, key, lengths, of_sequences=False)
        indices = _marked(values, lengths, "sample") if _is_mask(values) else whole_numbers(values, "forget indices")
        if _is_mask(values) and len(indices) > dataset.n_train / 2:
            warn(f"{where} marks most of the training set for forgetting. If 1 means keep, invert the mask.")
        check_forget_indices(indices, dataset.n_train)
    start = ", ".join(map(str, indices[:5])) + (", …" if len(indices) > 5 else "")
    hint(f"Read {plural(len(indices), 'sample')} to forget{' from a mask' if _is_mask(values) else ''}: {start}")
    return indices


def read_sequence_ids(source: Any, key: str | None, n_train: int, n_sequences: int) -> Ints:
    """The training sequences that a number, a list, a mask or a table gives."""
    where = name_of(source, "`sequences=`")
    with naming(where):
        lengths = (n_train, n_sequences)
        values = _read_list([source] if is_integer(source) else source, where, key, lengths, of_sequences=True)
        ids = _marked(values, lengths, "sequence") if _is_mask(values) else whole_numbers(values, "sequence ids")
        fix = f"List each once. The training sequences are 0 to {n_train - 1}."
        if len(outside := np.unique(out_of_range(ids, n_train))):
            raise FileError(f"has {some(outside)}, which no training sequence has for its id", fix)
        if len(repeated := repeats_in(ids)):
            raise FileError(f"repeats {some(repeated)}", fix)
    return ids


def check_forget_indices(indices: Ints, n_train: int) -> None:
    outside = sorted(set(out_of_range(indices, n_train).tolist()))
    faults = {f"indices out of range (0 to {n_train - 1})": outside, "repeated indices": repeats_in(indices).tolist()}
    if causes := [f"has {fault}: {some(found)}" for fault, found in faults.items() if found]:
        raise FileError(", and ".join(causes), "List each forgotten training sample once, counting from 0.")
    if len(indices) == n_train:
        raise FileError("names the whole training set", "Leave at least one sample to retain.")


def _is_mask(values: NDArray[Any]) -> bool:
    """Whether the values are all 0 and 1. Two numbers may still be the indices 0 and 1."""
    return bool(values.dtype == bool or (values.size > 2 and ((values == 0) | (values == 1)).all()))


def _marked(values: NDArray[Any], lengths: tuple[int, int], unit: str) -> Ints:
    """The ids that a mask marks. It has one of those lengths: that of the training set, or that of both sets."""
    if sum(length > 1 for length in values.shape) > 1:
        raise FileError(f"holds {len(values)} masks", "Save one of them, such as masks[0].")
    if values.size not in lengths:
        fix = f"Give one 0 or 1 for each of the {lengths[0]:,} training {unit}s."
        raise FileError(f"is a mask of {values.size:,} {unit}s", fix)
    if not len(indices := np.flatnonzero(values)):
        raise FileError(f"is a mask that marks no {unit}", f"Mark the {unit}s to forget with 1.")
    return indices


class Role(Enum):
    """What the name of a column or a key says that it holds."""

    FORGET_IDS = auto()  # forget_indices
    FORGET = auto()  # forget, is_forget, mask: a flag beside ids, or else a list
    SAMPLES = auto()  # sample_id
    INDEX = auto()  # index, id, or no name
    RETAIN = auto()
    OTHER = auto()  # label, seed, val_indices
    UNKNOWN = auto()


def _role_of(name: str) -> Role:
    words = words_in(name)
    rest = "_".join(word for word in words if word not in _FORGET | _PLAIN)
    if _RETAIN.intersection(words) or ("not" in words and _FORGET.intersection(words)):
        return Role.RETAIN
    if _FORGET.intersection(words) and not rest:
        return Role.FORGET
    if _FORGET.intersection(words) and (is_row_index(rest) or kind_of(rest) == "sample" or _names_sequences(rest)):
        return Role.FORGET_IDS
    if name == "mask":
        return Role.FORGET
    if kind_of(name) == "sample":
        return Role.SAMPLES
    if is_row_index(name):
        return Role.INDEX
    is_other = is_companion(words) or kind_of(name) or (_CLASSES | _OTHER_SAMPLES).intersection(words)
    return Role.OTHER if is_other or name in ("position", "split") else Role.UNKNOWN


def _names_sequences(name: str) -> bool:
    return bool(re.search(r"(^|_)(sequences|sequence_(ids?|idx|index|indices))$", name))


def _other_meaning(name: str) -> tuple[str, str] | None:
    """What a list of that name holds instead, and the fix. `forget_class_3` lists samples, `forget_classes` classes."""
    words = words_in(name)
    if _RETAIN.intersection(words) and not _FORGET.intersection(words):
        return "the samples to retain", "Give the others, as np.setdiff1d(np.arange(n_train), retain) does."
    if re.search(r"(?i)(classes|labels|class[ _]?ids)(\W|_to_forget| to forget)*$", name):
        return "classes, not samples", "To forget whole classes, give `classes=`."
    return None


def _advice(names: Any) -> str:
    return next((meaning[1] for name in names if (meaning := _other_meaning(name))), "")


def _is_header(names: list[str]) -> bool:
    return any(name and _role_of(name) not in (Role.UNKNOWN, Role.OTHER) for name in names)


def _read_list(
    source: Any, where: str, key: str | None, mask_lengths: tuple[int, ...], *, of_sequences: bool
) -> NDArray[Any]:
    """The one list in the source that says what to forget."""
    if is_path(source) and Path(source).is_dir():
        contents: Any = _table_in_parts(where)
    else:
        given = list(source) if isinstance(source, Iterator) else source
        contents = read_source(given, TableHints(_is_header, has_whole_numbers=True), MAX_FORGET_TEXT_LENGTH)
    if isinstance(contents, Table) and not contents.has_header:
        contents = _without_header(contents, where, key, mask_lengths)
    if key is None and isinstance(contents, Table | Mapping):
        _check_samples_or_sequences(
            contents.names if isinstance(contents, Table) else list(map(str, contents)), of_sequences
        )
    values, is_named = _one_list(contents, key, _DEEPEST)
    if not is_named and is_path(source) and (meaning := _other_meaning(stem_of(Path(where).name))):
        raise FileError(f"is named as {meaning[0]}", f"{meaning[1]} If it does list the samples to forget, rename it.")
    return as_numbers(values, where)


def _check_samples_or_sequences(names: list[str], of_sequences: bool) -> None:
    samples = [name for name in map(column_name, names) if _role_of(name) is Role.SAMPLES]
    sequences = [name for name in map(column_name, names) if _names_sequences(name)]
    if of_sequences and samples:
        fix = "Name the sequences' ids with `key=`, or give it as samples."
        raise FileError(f"has {samples[0]}, which is samples", fix)
    if sequences and not samples and not of_sequences:
        raise FileError(f"has {sequences[0]}, which is not samples", "Give it as `sequences=`.")


def _table_in_parts(folder: str) -> Table:
    """Reads a Parquet dataset as one table, with its `key=value` folders as columns."""
    files = {name: path for name, path in find_files(folder).items() if not name.startswith("_")}
    if others := [name for name in files if not name.endswith(".parquet")]:
        raise FileError(f"is a folder with {some(others, 3)}, and no Parquet dataset", "Name one file.")
    parts = [open_file(path).with_constants(Name.of(name.split("/")[:-1], []).columns) for name, path in files.items()]
    if len({tuple(part.titles) for part in parts}) != 1:
        raise FileError("holds no one table", "Name one file.")
    columns = zip(*(part.read(list(range(len(part.titles)))) for part in parts), strict=True)
    try:
        return table_of(list(zip(parts[0].titles, map(pa.concat_arrays, columns), strict=True)))
    except pa.ArrowInvalid:
        raise FileError("has parts whose columns differ in type", "Write them again, all at once.") from None


def _without_header(table: Table, where: str, key: str | None, mask_lengths: tuple[int, ...]) -> Any:
    """Reads text with no header, whose title and first number may each be something other than they seem."""
    for caption in table.captions[-1:]:
        if meaning := _other_meaning(caption):
            raise FileError(f"has the title {caption[:60]!r}, so it holds {meaning[0]}", meaning[1])
        if re.search("[1-9]", caption):
            warn(f"{where}: the line {caption[:60]!r} is taken for a title, and skipped.")
    if len(table.titles) > 1:
        return table
    values = _Columns(table).chosen(None)[0]
    if values[0] == len(values) - 1 >= _FEWEST_COUNTED:
        warn(f"{where} begins with {values[0]:.0f}, which is read as a sample. If it counts the others, remove it.")
    if not table.begins_with_zero:
        return values
    if _is_mask(values):
        return values[1:] if len(values) - 1 in mask_lengths else values
    if key == "0" or 0 in values[1:]:
        return {"0": values[1:]}
    if is_range(values[:4]):
        return values
    raise FileError(
        "begins with 0, which may be sample 0 or the header that pandas gives a column with no name",
        "If it is a header, give `key='0'`. If it is a sample, put the line sample_id above it.",
    )


def _one_list(contents: Any, key: str | None, depth: int) -> tuple[Any, bool]:
    """Finds the list of samples, and tells whether its own name says that it is the forget set."""
    if isinstance(contents, FileError):
        raise contents
    if table := as_table(contents):
        return _Columns(table).chosen(key)
    if isinstance(contents, Mapping) and depth:
        return _in_mapping({str(name): value for name, value in contents.items()}, key, depth)
    if isinstance(contents, list) and all(isinstance(item, str) and item.isdecimal() for item in contents):
        return [float(item) for item in contents], False
    return sorted(contents) if isinstance(contents, set | frozenset) else contents, False


def _in_mapping(items: dict[str, Any], key: str | None, depth: int) -> tuple[Any, bool]:
    if key in items:
        return _one_list(items[key], None, depth - 1)[0], True
    lists = {name: value for name, value in items.items() if _is_list(value)}
    lengths = {len(value) if not isinstance(value, Mapping | FileError) else None for value in lists.values()}
    roles = {name: _role_of(column_name(name)) for name in lists}
    are_columns = len(lists) > 1 and len(lengths) == 1 and None not in lengths
    if are_columns and Role.FORGET_IDS not in roles.values():
        return _Columns(table_of(list(lists.items()))).chosen(key)
    if key is not None:
        raise FileError(f"has no {key!r}, only {some(items, 12)}", "Check `key=`.")
    for wanted in (Role.FORGET_IDS, Role.FORGET, Role.SAMPLES, Role.INDEX, Role.UNKNOWN):
        names = [name for name in lists if roles[name] is wanted]
        if len(names) == 1:
            values, is_named = _one_list(lists[names[0]], None, depth - 1)
            return values, is_named or wanted in (Role.FORGET_IDS, Role.FORGET)
        if names:
            break
    fix = f"Name the right one with `key=`. {_advice(items)}".strip()
    raise FileError(f"has no list that is clearly the samples to forget, among: {some(items, 12)}", fix)


def _is_list(value: Any) -> bool:
    return isinstance(value, FileError | Mapping | list | tuple | set | range) or getattr(value, "ndim", 0) > 0


class _Columns:
    """A table's columns by their roles. The set is a column of ids, or the rows that a flag or a split marks."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._names = table.names
        self._roles = {k: _role_of(name) for k, name in enumerate(table.names) if _is_filled(table, k)}
        for k, name in enumerate(table.names):
            if k not in self._roles and (name in _SPLIT_COLUMNS or _role_of(name) is Role.FORGET):
                raise FileError(f"has nothing in its column {name}", "Mark the samples to forget, or remove it.")
        self._numeric = table.numeric(self._roles)

    def chosen(self, key: str | None) -> tuple[NDArray[Any], bool]:
        """Indices or a mask, and whether a name says that they are the forget set."""
        if wanted := row_filter(key):
            return self._marked_by(self._table.rows_with(*wanted)), True
        if key is not None:
            name = "" if column_name(key) == "index" and "index" not in self._names else column_name(key)
            if name not in self._names:
                raise FileError(f"has no column {key!r}, only {some(self._table.titles)}", "Check `key=`.")
            at = self._names.index(name)
            numbers = self._numbers(at)
            return self._marked_by(numbers == 1, at) if _is_mask(numbers) else numbers, True
        if not self._table.has_header and len(self._numeric) > 1:
            fix = "Keep one column of indices, or give it the header sample_id."
            raise FileError(f"has {len(self._numeric)} columns of numbers and no header", fix)
        marks = {k: flags for k in self._roles if (flags := self._flags_in(k)) is not None}
        if len({flags.tobytes() for flags in marks.values()}) > 1:
            raise FileError(f"marks different rows in {some(self._table.titles[k] for k in marks)}", _CHOOSE)
        if marks and not self._having(Role.FORGET_IDS):
            return self._marked_by(marks[min(marks)]), True
        at = self._id_column()
        for k in self._roles:
            if k != at and self._may_select_rows(k, self._roles[at]):
                cause = f"has a column {self._table.titles[k]}, which may say that only some rows are meant"
                raise FileError(cause, _CHOOSE)
        numbers = self._numbers(at)
        if _is_mask(numbers):
            return self._marked_by(numbers == 1, at), False
        return self._in_order(numbers), self._roles[at] in (Role.FORGET_IDS, Role.FORGET)

    def _having(self, *roles: Role) -> list[int]:
        return [k for k, role in self._roles.items() if role in roles]

    def _numbers(self, position: int) -> NDArray[Any]:
        return self._numeric[position] if position in self._numeric else self._table.numbers(position, "indices", True)

    def _is_distinct(self, position: int) -> bool:
        return position in self._numeric and are_distinct_ids(self._numeric[position])

    def _counts_rows(self, position: int) -> bool:
        return position in self._numeric and is_range(self._numeric[position], 0, 1)

    def _flags_in(self, position: int) -> Flags | None:
        """The rows that this column says are forgotten: by 1, by an x, or by the word forget."""
        is_flag = self._roles[position] is Role.FORGET
        if (numbers := self._numeric.get(position)) is not None:
            is_flag = is_flag and bool(np.isin(numbers, (0, 1)).all()) and (len(self._roles) > 1 or _is_mask(numbers))
            return numbers == 1 if is_flag else None
        if not is_text(self._table.column(position)):
            return None
        texts, codes = self._table.distinct(position)
        marks = [_role_of(column_name(text)) is Role.FORGET for text in texts[:100]]
        if is_flag and {text.lower() for text in texts} <= {"", "x", "1", "true", "yes"}:
            marks = list(map(bool, texts))
        elif any(marks) and (odd := [text for text in texts if not _names_a_split(column_name(text))]):
            name = self._names[position]
            raise FileError(f"has {some(map(repr, odd), 3)} beside forget in its column {name}", _CHOOSE)
        return np.isin(codes, np.flatnonzero(marks)) if any(marks) else None

    def _marked_by(self, flags: Flags, flag_column: int | None = None) -> NDArray[Any]:
        """The ids of those rows. Where no column has ids, the rows are the training set in its order."""
        indexes = [k for k in self._having(Role.INDEX) if self._names[k] or not self._counts_rows(k)]
        could_be_ids = [k for k in [*self._having(Role.UNKNOWN), *indexes] if k != flag_column and self._is_distinct(k)]
        if not could_be_ids and not self._having(Role.FORGET_IDS, Role.SAMPLES):
            return flags
        if not flags.any():
            raise FileError("marks no sample", "Mark the samples to forget with 1.")
        return self._in_order(self._numbers(self._id_column(flag_column))[flags], flags)

    def _in_order(self, ids: NDArray[Any], rows: Any = slice(None)) -> NDArray[Any]:
        """Sorts ids by the column `position`, which a store's own table of forget sets has."""
        positions = [numbers for k, numbers in self._numeric.items() if self._names[k] == "position"]
        return ids[np.argsort(positions[0][rows], kind="stable")] if positions else ids

    def _id_column(self, flag_column: int | None = None) -> int:
        """The column of ids, by the best name. A row index serves only if nothing else could."""
        for role in (Role.FORGET_IDS, Role.SAMPLES):
            named = [k for k in self._having(role) if k in self._numeric] or self._having(role)
            usual = [k for k in named if self._names[k] == "sample_id"]
            if named:
                return usual[0] if usual else self._only(named)
        flags = [k for k in self._roles if k == flag_column or (k in self._numeric and self._flags_in(k) is not None)]
        others = [k for k in self._roles if k not in flags and (k in self._numeric or not self._numeric)]
        indexes = [k for k in self._having(Role.INDEX) if k in others]
        not_row_numbers = [k for k in indexes if not self._counts_rows(k)]
        unknown = [k for k in self._having(Role.UNKNOWN, Role.FORGET) if k in others]
        distinct = list(filter(self._is_distinct, unknown))
        if not flags and not distinct and (masks := [k for k in unknown if _is_mask(self._numbers(k))]):
            return self._only(masks)
        rivals = [*distinct, *(k for k in not_row_numbers if self._names[k])]
        is_filtered = any(k not in self._numeric and self._names[k] in _SPLIT_COLUMNS for k in self._roles)
        if not rivals and (flags or len(others) == 1 or is_filtered):
            rivals = not_row_numbers or indexes
        return self._only(rivals or unknown)

    def _only(self, positions: list[int]) -> int:
        """The one column among those, or else an error. Two with the same numbers are as good as one."""
        rivals: list[Any] = [self._numeric.get(k, []) for k in positions[1:]]
        if positions and all(np.array_equal(numbers, self._numbers(positions[0])) for numbers in rivals):
            return positions[0]
        titles = [self._table.titles[k] if self._names[k] else "a row index" for k in self._roles]
        advice = _advice(titles)
        if any(not self._names[k] and self._is_distinct(k) and not self._counts_rows(k) for k in self._roles):
            advice = f"If the row index is the samples, give `key='index'`. {advice}"
        fix = f"{_CHOOSE} {advice}".strip()
        raise FileError(f"has no column that is clearly the samples to forget, among: {some(titles)}", fix)

    def _may_select_rows(self, position: int, role_of_ids: Role) -> bool:
        """Whether a column beside the ids may say that only some of the rows are to be forgotten."""
        name = self._names[position]
        role = self._roles[position]
        if (numbers := self._numeric.get(position)) is None:
            texts = self._table.distinct(position)[0]
            says_retain = any(_role_of(column_name(text)) is Role.RETAIN for text in texts[:100])
            return says_retain or ((name in _SPLIT_COLUMNS or role is Role.FORGET) and len(texts) > 1)
        if role_of_ids is Role.FORGET_IDS and name != "forget_set":
            return False
        is_flag = role in (Role.RETAIN, Role.UNKNOWN) and np.isin(numbers, (0, 1)).all()
        is_telling = is_flag or role is Role.FORGET or name in ("set", "split") or kind_of(name) == "model"
        return is_telling and (len(np.unique(numbers)) > 1 or (role is Role.RETAIN and numbers[0] == 1))


def _is_filled(table: Table, position: int) -> bool:
    try:
        return not table.is_blank(position)
    except ObjectsError:  # a column that nobody named as ids may hold anything
        return False


def _names_a_split(text: str) -> bool:
    return not text or _role_of(text) in (Role.FORGET, Role.RETAIN) or text.removesuffix("_set") in _OTHER_SAMPLES
