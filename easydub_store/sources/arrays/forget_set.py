"""A forget set from indices or a 0/1 mask, in an array, a table, JSON or text. Its order is kept."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints, as_numbers
from easydub_store._base.errors import FileError, naming
from easydub_store._base.limits import MAX_FORGET_TEXT_LENGTH
from easydub_store._base.notices import hint, warn
from easydub_store._base.wording import plural, some
from easydub_store.sources.arrays.columns import Stacked, WithConstants
from easydub_store.sources.arrays.forget_names import Role, names_sequences, role_of, says_otherwise
from easydub_store.sources.arrays.forget_table import from_table, is_known_header
from easydub_store.sources.arrays.indices import check_forget_indices, is_mask, whole_numbers
from easydub_store.sources.arrays.names import Name
from easydub_store.sources.files.cells import column_name
from easydub_store.sources.files.containers import contents_of, name_of, open_file, stem_of
from easydub_store.sources.files.finding import find_files
from easydub_store.sources.files.printed import is_printed, parse_printed
from easydub_store.sources.files.tables import ListsTable, Table, as_table
from easydub_store.sources.files.text_table import TextTable
from easydub_store.storage.manifest import Dataset

_DEEPEST = 3
_SERIES_FOOTER = re.compile(r"(?m)^(Name: .*, )?dtype: \w+\s*\Z")
_TITLE_AND_LIST = re.compile(r"\A([A-Za-z][A-Za-z_ ]+):[ \t]*([0-9][0-9,; \t]*\s*)\Z")
_FEWEST_COUNTED = 5  # in a shorter list, a first number that counts the others is too often chance


def read_forget_set(source: Any, dataset: Dataset, key: str | None = None) -> Ints:
    where = name_of(source, "The forget set")
    with naming(where):
        values = read_numbers(source, where, key, (dataset.n_train, dataset.n_samples), of_sequences=False)
        indices = _as_indices(values, dataset, where)
        check_forget_indices(indices, dataset.n_train)
    start = ", ".join(map(str, indices[:5])) + (", …" if len(indices) > 5 else "")
    hint(f"Read {plural(len(indices), 'sample')} to forget{' from a mask' if is_mask(values) else ''}: {start}")
    return indices


def read_numbers(
    source: Any, where: str, key: str | None, mask_lengths: tuple[int, ...], *, of_sequences: bool
) -> NDArray[Any]:
    """The one list in it that says what to forget."""
    is_folder = isinstance(source, str | os.PathLike) and Path(source).is_dir()
    contents = _table_in_parts(where) if is_folder else contents_of(source, MAX_FORGET_TEXT_LENGTH)
    if isinstance(contents, Iterator):
        contents = list(contents)
    if isinstance(contents, str):
        contents = _parsed(contents, where, key, mask_lengths)
    if key is None:
        _check_unit(contents, of_sequences)
    values, is_named = _one_list(contents, key, _DEEPEST)
    if not is_named and where == name_of(source, "") and (meaning := says_otherwise(stem_of(Path(where).name))):
        raise FileError(
            f"is named as {meaning.holds}", f"{meaning.fix} If it does list the samples to forget, rename it."
        )
    return as_numbers(values, where)


def _check_unit(contents: Any, of_sequences: bool) -> None:
    table = as_table(contents)
    names = (
        table.names if table else [column_name(str(key)) for key in contents] if isinstance(contents, Mapping) else []
    )
    samples = [name for name in names if role_of(name) is Role.SAMPLES]
    sequences = [name for name in names if names_sequences(name)]
    if of_sequences and samples:
        raise FileError(
            f"has {samples[0]}, which is samples", "Name the sequences' ids with `key=`, or give it as samples."
        )
    if sequences and not samples and not of_sequences:
        raise FileError(f"has {sequences[0]}, which is not samples", "Give it as `sequences=`.")


def _table_in_parts(folder: str) -> Table:
    """A Parquet dataset, whose `key=value` folders are columns."""
    files = {name: path for name, path in find_files(folder).items() if not name.startswith("_")}
    if others := [name for name in files if not name.endswith(".parquet")]:
        raise FileError(f"is a folder with {some(others, 3)}, and no Parquet dataset", "Name one file.")
    parts = [WithConstants(open_file(path), Name.of(name.split("/")[:-1], []).columns) for name, path in files.items()]
    if len({tuple(part.titles) for part in parts}) != 1:
        raise FileError("holds no one table", "Name one file.")
    return Stacked(parts)


def _parsed(text: str, where: str, key: str | None, mask_lengths: tuple[int, ...]) -> Any:
    if is_printed(text):
        return parse_printed(text)
    text = _TITLE_AND_LIST.sub(r"\1\n\2", _SERIES_FOOTER.sub("", text))
    table = TextTable(text, is_known_header, whole=True)
    if table.skipped:
        hint(f"Skipped {some(table.skipped)} in {where}.")
    for caption in table.captions[-1:] if not table.has_header else []:
        if meaning := says_otherwise(caption):
            raise FileError(f"has the title {caption[:60]!r}, so it holds {meaning.holds}", meaning.fix)
        if re.search("[1-9]", caption):
            warn(f"{where}: the line {caption[:60]!r} is taken for a title, and skipped.")
    if table.has_header or len(table.titles) > 1:
        return table
    values = from_table(table, None)[0]
    if values[0] == len(values) - 1 >= _FEWEST_COUNTED:
        warn(f"{where} begins with {values[0]:.0f}, which is read as a sample. If it counts the others, remove it.")
    is_table = not where.lower().endswith((".txt", ".dat")) and re.match(r"\s*\"?0\"?\s*\n", text)
    return _without_pandas_header(values, key, mask_lengths) if is_table else values


def _without_pandas_header(values: NDArray[Any], key: str | None, mask_lengths: tuple[int, ...]) -> Any:
    """pandas heads a column that has no name with 0."""
    rest = values[1:]
    if is_mask(values):
        return rest if len(rest) in mask_lengths else values
    if key == "0" or 0 in rest:
        return {"0": rest}
    if np.array_equal(values[:4], np.arange(len(values[:4]))):
        return values
    raise FileError(
        "begins with 0, which may be sample 0 or the header that pandas gives a column with no name",
        "If it is a header, give `key='0'`. If it is a sample, put the line sample_id above it.",
    )


def _one_list(contents: Any, key: str | None, depth: int) -> tuple[Any, bool]:
    """The list, and whether its own name says that it is the forget set."""
    if isinstance(contents, FileError):
        raise contents
    if table := as_table(contents):
        return from_table(table, key)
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
    roles = {name: role_of(column_name(name)) for name in lists}
    if len(lists) > 1 and len(lengths) == 1 and None not in lengths and Role.FORGET_IDS not in roles.values():
        return from_table(ListsTable(list(lists.items())), key)
    if key is not None:
        raise FileError(f"has no {key!r}, only {some(items, 12)}", "Check `key=`.")
    for wanted in (Role.FORGET_IDS, Role.FORGET, Role.SAMPLES, Role.INDEX, Role.UNKNOWN):
        names = [name for name in lists if roles[name] is wanted]
        if len(names) == 1:
            values, is_named = _one_list(lists[names[0]], None, depth - 1)
            return values, is_named or wanted in (Role.FORGET_IDS, Role.FORGET)
        if names:
            break
    advice = next((meaning.fix for name in items if (meaning := says_otherwise(name))), "")
    raise FileError(
        f"has no list that is clearly the samples to forget, among: {some(items, 12)}",
        f"Name the right one with `key=`. {advice}".strip(),
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, FileError | Mapping | list | tuple | set | range) or getattr(value, "ndim", 0) > 0


def _as_indices(values: NDArray[Any], dataset: Dataset, where: str) -> Ints:
    if not is_mask(values):
        return whole_numbers(values, "forget indices")
    if sum(length > 1 for length in values.shape) > 1:
        raise FileError(f"holds {len(values)} masks", "Save one of them, such as masks[0].")
    if values.size not in (dataset.n_train, dataset.n_samples):
        raise FileError(
            f"is a mask of {values.size:,} samples",
            f"Give one 0 or 1 for each of the {dataset.n_train:,} training samples.",
        )
    if not len(indices := np.flatnonzero(values)):
        raise FileError("is a mask that marks no sample", "Mark the samples to forget with 1.")
    if len(indices) > dataset.n_train / 2:
        warn(f"{where} marks most of the training set for forgetting. If 1 means keep, invert the mask.")
    return indices
