"""A user's own columns for `samples`. Text is kept as it was written, unless a whole column is numbers or dates."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store._base.limits import MAX_NAME_LENGTH
from easydub_store._base.messages import FileError, some
from easydub_store.sources.formats import read_source
from easydub_store.sources.ids import (
    out_of_range,
    repeats_in,
)
from easydub_store.sources.names import may_hold_ids
from easydub_store.sources.table import Table, TableHints, table_of
from easydub_store.sources.text import in_ascii
from easydub_store.storage.manifest import Dataset

_KEY_FIX = "Add a column sample_id, which counts from 0 through the training set and then the validation set."
_LONGEST_TITLE = MAX_NAME_LENGTH // 2
_WHOLE = r"^-?(0|[1-9][0-9]{0,17})$"
_DECIMAL = r"^[+-]?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?$|^[+-]?inf$"  # not a code such as 007
_NO_NUMBER = r"^(na|n/a|#n/a|nan|null|none)$"
_DATE = "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"
_DIGITS_AND_MARKS = r"^[+-]?[0-9][0-9.,' ]*(e[+-]?[0-9]+)?$"
# Numbers whose mark can only be decimal, which 1.200 is not. Unless semicolons part the cells, 1,2 may be a list.
_DECIMAL_POINT = r"^[^.]*\.([0-9]{1,2}|[0-9]{4,})(e.*)?$|^-?(0|[0-9]{4,})\.[0-9]+$|,[0-9]{3}\.[0-9]+$"
_DECIMAL_COMMA = r"^[^,]*,([0-9]{1,2}|[0-9]{4,})(e.*)?$|^-?(0|[0-9]{4,}),[0-9]+$|\.[0-9]{3},[0-9]+$"
_DECIMAL_COMMA_AND_NO_LIST = r"^-[0-9]+,[0-9]{1,2}$|^[0-9]+,0[0-9]?$|^-?0,[0-9]{2,}$|\.[0-9]{3},[0-9]+$"


class Annotations(NamedTuple):
    key: str  # sample_id or sequence_id
    ids: Ints  # ascending
    columns: dict[str, pa.Array]


def read_annotations(source: Any, dataset: Dataset) -> Annotations:
    """Reads a table that has `sample_id` or `sequence_id`. A row index with no name is left out."""
    counts = {"sample_id": dataset.n_samples} | ({"sequence_id": dataset.n_sequences} if dataset.n_sequences else {})
    table = read_source(source, TableHints.with_titles([*counts, "id", "index"], is_word=lambda line: True))
    if isinstance(table, Mapping) and all(hasattr(column, "__len__") for column in table.values()):
        table = table_of(list(table.items()))
    if not isinstance(table, Table):
        raise FileError("is not a table", "Give columns of one length and one type each.")
    key, at = _key_column(table, list(counts))
    titles = {k: table.titles[k].strip() for k, name in enumerate(table.names) if name and k != at}
    _check_titles([key, *titles.values()])
    ids = _checked_ids(table, at, key, counts[key])
    columns = table.read(list(titles))
    if table.delimiter:
        columns = _typed(columns, table.delimiter)
    order = np.argsort(ids, kind="stable")
    named = zip(titles.values(), columns, strict=True)
    ordered = {title: _plain(title, column).take(arrow.from_numpy(order)) for title, column in named}
    return Annotations(key, ids[order], ordered)


def _key_column(table: Table, keys: list[str]) -> tuple[str, int]:
    """The name and the position of the column of ids. A dict's keys are sample ids only if no column could be."""
    for key in keys:
        if (at := table.find(key)) is not None:
            return key, at
    if table.is_keyed and not any(map(may_hold_ids, table.names[1:])):
        return "sample_id", 0
    if not table.has_header:
        raise FileError(f"has no header with {' or '.join(keys)}, and rows under it", _KEY_FIX)
    raise FileError(f"has the columns {some(filter(None, table.titles))}, but no {' or '.join(keys)}", _KEY_FIX)


def _check_titles(titles: list[str]) -> None:
    if len(titles) == 1:
        raise FileError(f"has no column but {titles[0]}", "Add the columns that describe the samples.")
    folded = Counter(title.casefold() for title in titles)
    for title in titles:
        if folded[title.casefold()] > 1:
            raise FileError(f"has two columns called {title}, which SQL could not tell apart", "Rename one.")
        if len(title) > _LONGEST_TITLE or not in_ascii(title).isprintable():
            raise FileError(f"has a column called {title[:40]!r}", f"Use up to {_LONGEST_TITLE} plain characters.")


def _checked_ids(table: Table, at: int, key: str, count: int) -> Ints:
    if table.column(at).null_count:
        raise FileError(f"has a {key} that is missing", "Give each row its id.")
    ids = table.integers(at, "ids")
    if len(outside := np.sort(out_of_range(ids, count))):
        raise FileError(f"has the {key} {some(outside, 3)}, but they run from 0 to {count - 1}", "Count from 0.")
    if len(repeated := repeats_in(ids)):
        raise FileError(
            f"has the {key} {some(repeated, 3)} more than once",
            "Give each one row. The ids of the validation set go on from those of the training set.",
        )
    return ids


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern, ignore_case=True)


def _any_is(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(_matches(cells, pattern)).as_py())


def _all_are(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(_matches(cells, pattern)).as_py())


def _typed(columns: list[pa.Array], delimiter: str) -> list[pa.Array]:
    """Turns a column of text into numbers, booleans or dates if every cell is one."""
    texts = [pc.if_else(pc.equal(cells, ""), None, cells) for cells in columns]
    candidates = list(map(_as_candidates, texts))
    marks = [_decimal_marks(cells, delimiter) for cells in candidates]
    marks_in_file = set().union(*marks)
    typed = []
    for text, cells, own_marks in zip(texts, candidates, marks, strict=True):
        values = _as_values(cells, _with_decimal_points(cells, own_marks or marks_in_file, delimiter))
        typed.append(text if values is None else values)
    return typed


def _as_candidates(cells: pa.Array) -> pa.Array:
    """The cells with plain digits, and with NA as null. That holds only among numbers: it may be North America."""
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pa.array([cell and in_ascii(cell) for cell in cells.to_pylist()], pa.string())
    return pc.if_else(_matches(cells, _NO_NUMBER), None, cells)


def _decimal_marks(cells: pa.Array, delimiter: str) -> set[str]:
    """The marks that a column of numbers shows to be decimal."""
    signs = {".": _DECIMAL_POINT, ",": _DECIMAL_COMMA if delimiter == ";" else _DECIMAL_COMMA_AND_NO_LIST}
    return {mark for mark in signs if _all_are(cells, _DIGITS_AND_MARKS) and _any_is(cells, signs[mark])}


def _with_decimal_points(cells: pa.Array, marks: set[str], delimiter: str) -> pa.Array | None:
    """The cells without thousands separators, and with decimal points. None if a mark in them could be either."""
    if len(marks) == 1:
        [mark] = marks
        separators = "[,']" if mark == "." else "[.' ]"
        is_grouped = _matches(cells, rf"^-?[1-9][0-9]{{0,2}}({separators}[0-9]{{3}})+([{mark}][0-9]+)?$")
        cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, separators, ""), cells)
        return None if _any_is(cells, separators) else pc.replace_substring(cells, mark, ".")
    if not marks and delimiter != ";":
        return cells
    # Whoever writes the zeros of 1.200 as decimals writes 35.000 too, and not 35.
    is_doubtful = marks or (_any_is(cells, r"[.,][0-9]{2}0$") and _any_is(cells, _WHOLE))
    return None if is_doubtful and _any_is(cells, "[.,]") else pc.replace_substring(cells, ",", ".")


def _as_values(cells: pa.Array, numbers: pa.Array | None) -> pa.Array | None:
    kinds = [] if numbers is None else [(numbers, _WHOLE, "int64"), (numbers, _DECIMAL, "double")]
    for values, pattern, kind in [*kinds, (cells, "^(true|false)$", "bool"), (cells, _DATE, "date32")]:
        if _all_are(values, pattern):
            with suppress(pa.ArrowInvalid):  # such as 30 February
                return values.cast(kind)
    return None


def _plain(name: str, values: pa.Array) -> pa.Array:
    """Casts to one type for each kind of value, so that a column can be extended from anywhere. NaN is null."""
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if pa.types.is_nested(kind):
        raise FileError(f"has lists or records in the column {name}", "Give one number or text for each sample.")
    try:
        if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            values = values.cast(pa.float64())
            return pc.if_else(pc.is_nan(values), None, values)
        if pa.types.is_integer(kind):
            return values.cast(pa.int64())
        return values.cast(kind).cast(kind if kind in (pa.bool_(), pa.date32()) else pa.string())
    except pa.ArrowException as error:
        raise FileError(f"has a column {name} that cannot be stored ({error})", "Convert it to text.") from None
