"""What a user says of a store's samples: labels, the classes' names, and the lengths of sequences.

All are read under one rule: the column with the right title is the values, ids place the rows, and other columns do no
harm.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import KeysView, Mapping, ValuesView
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints, as_numbers
from easydub_store._base.limits import MAX_CLASSES, MAX_NAME_LENGTH
from easydub_store._base.messages import FileError, StoreError, hint, naming, some, warn
from easydub_store.sources.context import Subsets
from easydub_store.sources.formats import read_source
from easydub_store.sources.ids import (
    are_whole,
    is_one_list,
    is_permutation,
    is_range,
    whole_numbers,
)
from easydub_store.sources.names import Name, is_row_index, may_hold_ids, words_in
from easydub_store.sources.paths import is_path, is_plain_list, name_of
from easydub_store.sources.table import Table, TableHints, as_table, is_text, table_of
from easydub_store.sources.text import column_name, in_ascii, is_number, is_title, to_numbers
from easydub_store.storage.manifest import Dataset
from easydub_store.storage.runs import BLOCK

# The titles of each kind of column, the likeliest first.
_CLASS_NUMBERS = ["label", "label_id", "label_index", "label_idx", "class_id", "class_index", "class_idx"]
_CLASS_NAMES = ["class_name", "class_names", "label_name", "label_names", "category_name"]
_CLASSES = ["labels", "class", "classes", "target", "targets", "category", "categories"]
_LABELS = [*_CLASS_NUMBERS, "y", "y_true", "true_label", *_CLASSES, *_CLASS_NAMES]
_NAMES = [*_CLASS_NAMES, "name", "names", "label", *_CLASSES, "id2label", "label2id", "class_to_idx"]
_HEADER_WORDS = ["class", "classes", "label", "name", "category", "type", "kind", "species", "description"]
_LENGTHS = ["length", "lengths", "sequence_length", "sequence_lengths", "seq_len", "len", "n_tokens", "num_tokens"]
_SEQUENCE_IDS = ["sequence_id", "seq_id", "sequence_index", "sequence_idx"]

_LABELS_FIX = "Give each sample's class, from 0: the training set in its original order, then the validation set."
_NAMES_FIX = "Give one name for each class, on a line of its own, or a table of label and class_name."
_HEADER_FIX = "If it is a header, change it to class_name. If it is a class, put the line class_name above it."
_NUMBER_AND_NAME = r'"?(?P<number>[0-9]+)"?\s*[,;\t|:.) ]\s*"?(?P<name>.*?)"?'
_NAME_AND_NUMBER = r'"?(?P<name>.*?)"?\s*[,;\t|:= ]\s*"?(?P<number>[0-9]+)"?'
_NUMBER_IN_A_CELL = r'^"?[0-9]+"?[,;\t|]|[,;\t|]"?[0-9]+"?$'
_MOST_TITLES = 3
_FEWEST_TO_TELL = 10  # rows that a column numbers by no coincidence


def read_labels(source: Any, dataset: Dataset, where: str = "labels") -> NDArray[Any]:
    """Each sample's class number, from numbers or from the classes' names. A large array is not copied."""
    names = set(dataset.class_names)
    titles = {*_LABELS, "sample_id", "id", "index"} - set(map(column_name, names))
    hints = TableHints.with_titles(titles, is_word=lambda line: line in names or not re.search(r"\d", line))
    with naming(name_of(source, where)):
        contents = read_source(source, hints)
        ids = range(dataset.n_samples)
        if parts := _by_split(contents, dataset):
            train, val = (read_source(part, hints) for part in parts)
            n_train = dataset.n_train
            labels = np.concatenate([_labels(train, dataset, ids[:n_train]), _labels(val, dataset, ids[n_train:])])
        else:
            labels = _labels(contents, dataset, ids)
        if len(labels) != dataset.n_samples:
            raise FileError(f"has {len(labels):,} labels for {dataset.n_samples:,} samples", _LABELS_FIX)
        for start in range(0, len(labels), BLOCK):
            check_classes(whole_numbers(labels[start : start + BLOCK], "labels"), dataset.n_classes, start)
    return labels


def check_classes(labels: Ints, n_classes: int | None, first_sample: int = 0) -> None:
    if (is_wrong := (labels < 0) | (labels >= (n_classes or MAX_CLASSES))).any():
        known = f"there are {n_classes:,} classes" if n_classes else f"the limit is {MAX_CLASSES:,} classes"
        at = int(is_wrong.argmax())
        raise FileError(f"gives sample {first_sample + at} the label {labels[at]}, but {known}", _LABELS_FIX)


def _by_split(contents: Any, dataset: Dataset) -> list[Any] | None:
    """The training and the validation set's labels, where they come apart: as a pair, or under names that say so."""
    if isinstance(contents, tuple) and len(contents) == 2:
        are_lists = all(dataset.n_samples > 2 if is_path(part) else np.ndim(part) for part in contents)
        return list(contents) if are_lists else None
    found: dict[str | None, list[Any]] = {"train": [], "val": []}
    if isinstance(contents, Mapping):
        for key in contents:
            name = Name.of([], [str(key)])
            if {*name.words, *dict(name.fields).values()} <= set(_LABELS):  # y_train, and not x_train
                found.get(name.subset, []).append(contents[key])
    return [*found["train"], *found["val"]] if len(found["train"]) == len(found["val"]) == 1 else None


def _labels(contents: Any, dataset: Dataset, ids: range) -> NDArray[Any]:
    """The labels of those samples."""
    contents = _table_or_list(contents, _LABELS)
    if isinstance(contents, Table):
        return _labels_in_table(contents, dataset, ids)
    if len(contents) and isinstance(contents[0], str):
        if not all(isinstance(label, str) for label in contents):
            raise FileError("mixes names with numbers or missing values", _LABELS_FIX)
        return _class_numbers(list(contents), dataset.class_names, prefers="names")
    labels = as_numbers(contents, "labels")
    if not is_one_list(labels):
        raise FileError(f"has shape {labels.shape}, but must be one list", f"{_LABELS_FIX} Not one-hot rows.")
    return labels.reshape(-1)


def _labels_in_table(table: Table, dataset: Dataset, ids: range) -> NDArray[Any]:
    names = dataset.class_names
    at = _values_column(table, _LABELS, names)
    if is_text(table.column(at)):
        is_list = len(table.titles) == 1 and not table.has_header
        texts = _without_titles(table, names, len(ids)) if is_list else table.texts(at)
        prefers = "numbers" if table.names[at] in _CLASS_NUMBERS else None
        if table.names[at] in _CLASS_NAMES or not table.delimiter:
            prefers = "names"
        labels = _class_numbers(texts, names, prefers)
    else:
        labels = table.numbers(at, "labels")
    if names and (named := table.find("class_name")) is not None:
        for label, name in dict.fromkeys(zip(labels.tolist(), table.texts(named), strict=True)):
            if name in names and label in range(len(names)) and names[int(label)] != name:
                cause = f"calls class {label:.0f} {name!r}, but `class_names=` calls it {names[int(label)]!r}"
                raise FileError(cause, "List the names in the order of the labels.")
    subsets = Subsets(dataset) if len(ids) == dataset.n_samples else None
    return labels[_row_order(table, at, table.find("sample_id"), ids.start, subsets)]


def _without_titles(table: Table, names: tuple[str, ...], count: int) -> list[str]:
    """The labels in a list with no known header. The number that is due tells which first lines are titles."""
    texts = table.texts(0)
    if len(texts) + len(table.captions) == count and set(table.captions) <= set(names):
        return [*table.captions, *texts]
    extra = texts[: max(0, len(texts) - count)]
    are_titles = len(extra) <= _MOST_TITLES and not any(text in names or is_number(text) for text in extra)
    is_pandas_header = len(extra) == 1 and table.begins_with_zero
    return texts[len(extra) :] if are_titles or is_pandas_header else texts


def _class_numbers(texts: list[str], class_names: tuple[str, ...], prefers: str | None) -> NDArray[Any]:
    """Turns labels in text, names or numbers, into class numbers. The classes' order is never guessed."""
    found = list(dict.fromkeys(texts))
    if "" in found:
        raise FileError(f"has no label in row {texts.index('') + 1:,}", _LABELS_FIX)
    places = _places(found, class_names)
    unknown = [text for text in found if text not in places]
    readings = {} if unknown else {"names": [places[text] for text in found]}
    if all(is_number(in_ascii(text)) or (unknown and text.lower() in ("true", "false")) for text in found):
        numbers = to_numbers(arrow.from_list(found, pa.string()), "labels", whole=True)
        if unknown or np.isin(numbers, np.arange(len(class_names))).all():
            readings["numbers"] = numbers.tolist()
    if not readings and class_names:
        cause = f"has {some(map(repr, unknown), 3)}, which `class_names=` does not list just once"
        raise FileError(cause, "Make the two agree.")
    if not readings:
        words = sorted(text for text in found if not is_number(text))
        fix = "Give `class_names=` too, in the order of the network's outputs."
        raise FileError(f"holds names, such as {some(words, 3)}", fix)
    first, *others = readings.values()
    if not prefers and others and others != [first]:
        raise FileError(
            "has numbers that could be the classes' names or their places in `class_names=`",
            "Put the line class_name above them if they are names, or label if they are places.",
        )
    chosen = dict(zip(found, readings.get(prefers or "", first), strict=True))
    return np.array([chosen[text] for text in texts])


def _places(texts: list[str], class_names: tuple[str, ...]) -> dict[str, int]:
    """The class that each text names. Letter case, and the way that an accent is encoded, matter only between two."""
    places: dict[str, int] = {}
    for spelled in (lambda text: unicodedata.normalize("NFC", in_ascii(text)).casefold(), str):
        spellings = list(map(spelled, class_names))
        counts = Counter(spellings)
        numbers = {name: number for number, name in enumerate(spellings) if counts[name] == 1}
        places |= {text: numbers[spelled(text)] for text in texts if spelled(text) in numbers}
    return places


class ClassNames(NamedTuple):
    names: tuple[str, ...] = ()
    bare_file: str = ""  # where they are the lines of a file with no known header

    def check_first(self, labels: NDArray[Any] | None) -> None:
        """Warns or refuses if the first name may be a header, unless the labels use every line as a class."""
        n_unused = len(self.names) if labels is None else len(self.names) - int(labels.max() - labels.min()) - 1
        if not self.bare_file or not n_unused:
            return
        first, *others = self.names
        has_spare_lines = labels is not None and n_unused <= _MOST_TITLES
        is_table = not is_plain_list(self.bare_file)
        heading = {*_HEADER_WORDS, *words_in(Path(self.bare_file).stem)}
        is_heading = [not heading.isdisjoint([word, f"{word}s"]) for word in map(_last_word, self.names)]
        stands_out = first[:1].isupper() and not any(name[:1].isupper() for name in others)
        doubt = f"{self.bare_file} has no known header, and no labels show that each of its lines is a class"
        doubt += f", so {first!r} may be a header."
        if (is_table and has_spare_lines) or (is_heading[0] and not any(is_heading[1:])):
            raise StoreError(f"{doubt} {_HEADER_FIX}")
        if is_table or has_spare_lines or stands_out:
            warn(f"{doubt} It is read as class 0. {_HEADER_FIX}")


def _last_word(name: str) -> str:
    return column_name(name).rpartition("_")[2]


def read_class_names(source: Any) -> ClassNames:
    """The names in the order of the classes, from a list, a table, or a dict between names and numbers."""
    hints = TableHints.with_titles([*_NAMES, *_CLASS_NUMBERS, "id", "index"], is_word=lambda line: True)
    with naming(name_of(source, "class_names")):
        listed = _table_or_list(_from_class_dict(read_source(source, hints)), _NAMES)
        is_bare = False
        if isinstance(listed, Table) and listed.has_header:
            listed = _names_in_table(listed)
        elif isinstance(listed, Table):
            listed, is_bare = _names_in_lines(listed)
        if len(listed) > MAX_CLASSES:
            raise FileError(f"has {len(listed):,} names, past the limit of {MAX_CLASSES:,} classes", "Leave them out.")
        if len(listed) < 2 or np.ndim(listed[0]) or isinstance(listed[0], Mapping):
            raise FileError("is not a list of two or more names", _NAMES_FIX)
        names = tuple(str(name if isinstance(name, str) else np.asarray(name).tolist()) for name in listed)
        if wrong := [name for name in names if len(name) > MAX_NAME_LENGTH]:
            raise FileError(f"has the name {wrong[0][:40]!r}…", f"Keep names within {MAX_NAME_LENGTH} characters.")
    hint(f"Read {len(names):,} class names: {some(names, 5)}.")
    return ClassNames(names, name_of(source) if is_bare else "")


def _from_class_dict(pairs: Any) -> Any:
    """Turns a dict from names to numbers into a table. It may stand in a larger one, as in a model's config."""
    if not isinstance(pairs, Mapping):
        return pairs
    for title in _NAMES:
        if isinstance(inner := pairs.get(title), Mapping):
            return as_table(inner) or _from_class_dict(inner)
    if all(str(number).isdecimal() for number in pairs.values()):
        return table_of([("class_name", list(map(str, pairs))), ("label", list(map(int, pairs.values())))])
    return pairs


def _names_in_table(table: Table) -> list[str]:
    words = [k for k in table.filled if not _is_mostly_numbers(table, k)]
    titles = [title for title in _NAMES if title in _CLASS_NAMES or not words or table.find(title) in words]
    at = next((k for k, name in enumerate(table.names) if name in _CLASS_NAMES), table.find(*titles))
    if table.is_keyed and table.titles == ["index", "0"] and not words:
        # Folders that are named by numbers give a dict from text to integers.
        is_from_names = is_text(table.column(0)) and not is_text(table.column(1))
        at = 0 if is_from_names and is_permutation(table.numbers(1, "classes")) else 1
    elif at is None:
        at = words[0] if len(words) == 1 else _values_column(table, _NAMES)
    numbers = _class_number_column(table, at)
    if numbers is not None and not is_permutation(table.numbers(numbers, "class numbers")):
        raise _misnumbered()
    names = np.array(table.texts(at), object)[_row_order(table, at, numbers)].tolist()
    if "" in names:
        raise FileError(f"has no name for class {names.index('')}", _NAMES_FIX)
    return names


def _class_number_column(table: Table, names: int) -> int | None:
    """The column that is titled as the classes' numbers or as an index; or else one that counts the rows."""
    numeric = [k for k, name in enumerate(table.names) if k != names and _is_mostly_numbers(table, k)]
    numeric = [k for k in numeric if table.names[k] or table.is_keyed]
    titled = [k for k in numeric if table.names[k] in (*_CLASS_NUMBERS, *_CLASSES)]
    indexes = sorted((k for k in numeric if is_row_index(table.names[k])), key=lambda k: table.names[k] != "id")
    counting = [k for k in numeric if (own := table.numbers_if_any(k)) is not None and is_permutation(own)]
    return next(iter(titled or indexes or counting), None)


def _misnumbered() -> FileError:
    return FileError("does not number its classes from 0 without gaps", _NAMES_FIX)


def _names_in_lines(table: Table) -> tuple[list[str], bool]:
    """The names in text with no known header, and whether they are just its lines. Each may have its number."""
    lines = table.texts(0)
    for pattern in (_NUMBER_AND_NAME, _NAME_AND_NUMBER):
        matches = [re.fullmatch(pattern, line) for line in lines]
        n_titles = max((k + 1 for k, match in enumerate(matches) if not match or not match["name"]), default=0)
        pairs = [(int(match["number"]), match["name"].replace('""', '"')) for match in matches[n_titles:] if match]
        are_names = len({name for _, name in pairs}) == len(pairs) > 1  # unlike those of "class 0" and "class 1"
        if n_titles > _MOST_TITLES or not are_names:
            continue
        numbers = np.array([number for number, _ in pairs])
        if is_permutation(numbers):
            return [name for _, name in sorted(pairs)], False
        are_cells = all(re.search(_NUMBER_IN_A_CELL, line) for line in lines[n_titles:])
        if are_cells or (is_permutation(numbers, 1) and len(pairs) > 2):
            raise _misnumbered()
    if table.captions and not any(map(is_title, table.captions)):
        cause = f"has an empty line after {table.captions[-1][:40]!r}, which may be a title or a class"
        raise FileError(cause, "Remove the empty line, or start the title with # and a space.")
    if not table.begins_with_zero or "1" in lines or all(map(is_number, lines)):
        return lines, True
    if any(line[0].isdigit() for line in lines[1:]):
        cause = "begins with 0, which may be a class or the header that pandas gives a column with no name"
        raise FileError(cause, _HEADER_FIX)
    return lines[1:], False


def read_sequence_lengths(source: Any, n_train: int, n_val: int) -> Ints:
    fix = "Give each sequence's number of scored tokens, as `token_margins` returns it, the training set first."
    with naming(name_of(source, "sequence_lengths")):
        hints = TableHints.with_titles([*_LENGTHS, *_SEQUENCE_IDS, "id", "index"], is_word=lambda line: False)
        listed = _table_or_list(read_source(source, hints), _LENGTHS)
        if isinstance(listed, Table):
            table = listed
            at = _values_column(table, _LENGTHS)
            listed = table.integers(at, "lengths")[_row_order(table, at, table.find(*_SEQUENCE_IDS))]
            listed = listed[1:] if table.begins_with_zero else listed
        lengths = whole_numbers(as_numbers(listed, "sequence_lengths"), "lengths")
        if (lengths < 1).any():
            at = int(lengths.argmin())
            raise FileError(f"gives sequence {at} the length {lengths[at]}", "Leave out those with no scored token.")
        if (total := int(lengths.sum(dtype=np.float64))) != n_train + n_val:
            raise FileError(f"adds up to {total:,}, but `n_train=` and `n_val=` add up to {n_train + n_val:,}", fix)
        ends = np.cumsum(lengths)
        if ends[split := np.searchsorted(ends, n_train)] != n_train:
            raise FileError(
                f"has the training set end inside sequence {split}",
                f"`n_train=` counts tokens, and the nearest that fit are {ends[split] - lengths[split]:,} "
                f"and {ends[split]:,}.",
            )
    return lengths


def _table_or_list(contents: Any, titles: list[str]) -> Any:
    """Takes the list with one of those titles from a dict, as a table if others are as long."""
    if isinstance(contents, Mapping):
        lists = {key: part for key, part in contents.items() if hasattr(part, "__len__") and not isinstance(part, str)}
        titled = [key for title in titles for key in contents if column_name(str(key)) == title]
        wanted = next((contents[key] for key in titled or lists or contents), None)
        if isinstance(wanted, FileError):
            raise wanted
        if wanted is None or not any(wanted is part for part in lists.values()):
            raise FileError(f"has no list among its keys {some(contents)}", f"Give one, called {titles[0]}.")
        if len(lists) == 1:
            return _table_or_list(as_table(wanted) or wanted, titles)
        columns = {key: part for key, part in lists.items() if len(part) == len(wanted) or not titled}
        is_column = {key: getattr(part, "shape", ())[1:] == (1,) for key, part in columns.items()}
        return table_of([(key, part[:, 0] if is_column[key] else part) for key, part in columns.items()])
    if isinstance(contents, Table):
        return contents
    if isinstance(contents, KeysView | ValuesView):
        return list(contents)
    if hasattr(contents, "to_pylist"):
        return contents.to_pylist()
    if isinstance(contents, set | frozenset) or not hasattr(contents, "__len__"):
        raise FileError(f"is of type {type(contents).__name__}, which has no order or no length", "Give a list.")
    return contents.to_numpy() if hasattr(contents, "to_numpy") else contents


def _values_column(table: Table, titles: list[str], class_names: tuple[str, ...] = ()) -> int:
    """The column with one of those titles; or else the only one that does not just tell the rows apart."""
    if (named := table.find(*titles)) is not None:
        return named
    if blank := [name for name in table.names if name in titles]:
        raise FileError(f"has nothing in its column {blank[0]}", "Fill it in.")
    filled = table.filled
    is_described = [may_hold_ids(name) or name in ("split", *_SEQUENCE_IDS) for name in table.names]
    others = [k for k in filled if not is_described[k]] or [k for k in filled if not table.names[k]]

    def names_rows(position: int) -> bool:
        if (numbers := table.numbers_if_any(position, whole=True)) is not None:
            return not table.has_header and position == filled[0] and is_permutation(numbers, 0, 1)
        texts, codes = table.distinct(position)
        return len(texts) == len(codes) and not set(texts) <= set(class_names)

    if len(others) > 1:
        others = [k for k in others if not names_rows(k)]
    if len(others) != 1:
        shown = some(title or "one with no name" for title in table.titles)
        raise FileError(f"has the columns {shown}", f"Call the one that is meant {titles[0]}.")
    return others[0]


def _is_mostly_numbers(table: Table, position: int) -> bool:
    """Whether most of a column is numbers. Ids with a bad cell must be refused, and not passed over as text."""
    with suppress(FileError):
        texts = table.distinct(position)[0]
        return 2 * sum(is_number(in_ascii(text)) for text in texts) > len(texts)
    return False


def _row_order(table: Table, used: int, named: int | None, start: int = 0, subsets: Subsets | None = None) -> Any:
    """The index that sorts the rows by their ids, which run from 0 or from `start`. `named` is the ids' column."""
    ids = _unnamed_ids(table, used) if named is None else table.integers(named, "ids")
    if subsets and table.find("split") is not None:
        ids = subsets.checked_ids(np.arange(len(table.column(used))) if ids is None else ids, table)
    if ids is None:
        return slice(None)
    ordered = np.sort(ids)
    if not is_range(ordered, 0, start):
        at = int((ordered != np.arange(len(ids))).argmax())
        fault = f"has {ordered[at]} twice" if at and ordered[at] == ordered[at - 1] else f"lacks {at}"
        fix = "If yours count from 1, subtract 1." if is_range(ordered, 1) else "Give every row once, or drop it."
        raise FileError(f"has a column {table.titles[named or 0]} that does not count from 0: it {fault}", fix)
    return np.argsort(ids)


def _unnamed_ids(table: Table, used: int) -> Ints | None:
    """The places that a column such as `id` or `index` gives the rows. One that ascends, or is text, says nothing."""
    ids = None
    for k, name in sorted(enumerate(table.names), key=lambda column: not column[1]):  # those with a name first
        if k == used:
            continue
        is_index = may_hold_ids(name) and bool(name or table.is_keyed or (not table.has_header and not k))
        must_be_ids = is_index and _is_mostly_numbers(table, k)
        numbers = table.integers(k, "ids") if must_be_ids else table.numbers_if_any(k, whole=True)
        if numbers is None or not are_whole(numbers) or not (falls := np.flatnonzero(np.diff(numbers) < 0)).size:
            continue
        places = (numbers - numbers.min()).astype(np.int64)
        is_known = ids is not None and np.array_equal(ids, places)
        starts_again = len(falls) == 1 and numbers[falls[0] + 1] == numbers[0]  # with the validation set
        could_be_ids = is_permutation(numbers) and (not name or not k or len(numbers) >= _FEWEST_TO_TELL)
        if is_index and is_permutation(numbers, 0, 1) and (ids is None or is_known):
            ids = places
        elif (is_index and not starts_again) or (could_be_ids and not is_known):
            column = f"a column {table.titles[k]}" if name else "a row index"
            raise FileError(
                f"has {column} that is out of order, and may be the ids",
                "If it is, give it its name, such as sample_id. If the rows are in the right order, leave it out.",
            )
    return ids
