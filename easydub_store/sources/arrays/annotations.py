"""A user's own columns for `samples`, from a data frame, an Arrow table, a dict or a file."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store._base.errors import FileError
from easydub_store._base.limits import MAX_NAME_LENGTH
from easydub_store._base.wording import some
from easydub_store.sources.arrays.indices import whole_numbers
from easydub_store.sources.files.cells import column_name
from easydub_store.sources.files.containers import contents_of
from easydub_store.sources.files.printed import is_printed, parse_printed
from easydub_store.sources.files.tables import ListsTable, as_table, numbers_in
from easydub_store.sources.files.text_table import TextTable
from easydub_store.storage.manifest import Dataset

_KEY_FIX = "Add a column sample_id, which counts from 0 through the training set and then the validation set."
_WHOLE = r"^-?(0|[1-9][0-9]{0,17})$"
_DECIMAL = r"^[+-]?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?$|^[+-]?inf$"  # not a code such as 007
_NO_NUMBER = r"^(na|n/a|#n/a|nan|null|none)$"


class Annotations(NamedTuple):
    key: str  # sample_id or sequence_id
    ids: Ints  # ascending
    columns: dict[str, pa.ChunkedArray]


def read_annotations(source: Any, dataset: Dataset) -> Annotations:
    counts = {"sample_id": dataset.n_samples} | ({"sequence_id": dataset.n_sequences} if dataset.n_sequences else {})
    table = _as_table(contents_of(source) if isinstance(source, str | os.PathLike) else source, list(counts))
    titles = [column_name(name) for name in table.column_names]
    key = next((key for key in counts if key in titles), None)
    if key is None:
        raise FileError(f"has the columns {some(table.column_names)}, but no {' or '.join(counts)}", _KEY_FIX)
    names = [name.strip() for name in table.column_names]
    _check_names(names)
    if len(names) == 1:
        raise FileError(f"has no column but {key}", "Add the columns that describe the samples.")
    ids = _checked_ids(table.column(titles.index(key)), key, counts[key])
    order = np.argsort(ids, kind="stable")
    columns = {name: table.column(k) for k, name in enumerate(names) if titles[k] != key}
    ordered = {name: _plain(name, values).take(arrow.from_numpy(order)) for name, values in columns.items()}
    return Annotations(key, ids[order], ordered)


def _as_table(contents: Any, keys: list[str]) -> pa.Table:
    """Without any row index that has no name."""
    if isinstance(contents, str):
        if not is_printed(contents):
            return _from_text(contents, keys)
        contents = parse_printed(contents)
    table = as_table(contents)
    if table is None and isinstance(contents, Mapping) and all(hasattr(each, "__len__") for each in contents.values()):
        table = ListsTable(list(contents.items()))
    if table is None:
        raise FileError("is not a table", "Give columns of one length and one type each.")
    named = [k for k, name in enumerate(table.names) if name]
    return pa.Table.from_arrays(table.read(named), [table.titles[k] for k in named])


def _from_text(text: str, keys: list[str]) -> pa.Table:
    is_keyed = re.search(r"(?i)(sample|sequence)[ _-]?id", text[:100_000])
    table = is_keyed and TextTable(text, lambda names: len(names) > 1 and not set(keys).isdisjoint(names))
    if not table or set(keys).isdisjoint(table.names):
        raise FileError(f"has no header with {' or '.join(keys)} and another column", _KEY_FIX)
    named = [k for k, name in enumerate(table.names) if name]
    columns = [
        arrow.from_numpy(numbers_in(cells, "ids", whole=True))
        if table.names[k] in keys
        else _typed(cells, has_decimal_commas=table.delimiter == ";")
        for k, cells in zip(named, table.read(named), strict=True)
    ]
    return pa.Table.from_arrays(columns, [table.titles[k] for k in named])


def _typed(cells: pa.Array, has_decimal_commas: bool) -> pa.Array:
    """NA stands for a missing value only among numbers: among names it may be North America."""

    def all_match(values: pa.Array, pattern: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(values, pattern, ignore_case=True)).as_py())

    texts = pc.if_else(pc.equal(cells, ""), None, cells)
    known = pc.if_else(pc.match_substring_regex(texts, _NO_NUMBER, ignore_case=True), None, texts)
    numbers = pc.replace_substring(known, ",", ".") if has_decimal_commas else known
    for values, pattern, kind in (
        (known, _WHOLE, "int64"),
        (numbers, _DECIMAL, "double"),
        (known, "^(true|false)$", "bool"),
    ):
        if all_match(values, pattern):
            return values.cast(kind)
    return texts


def _check_names(names: list[str]) -> None:
    folded = [name.casefold() for name in names]
    for name in names:
        if folded.count(name.casefold()) > 1:
            raise FileError(f"has two columns called {name}, which SQL could not tell apart", "Rename one.")
        if len(name) > MAX_NAME_LENGTH // 2 or not name.isprintable():
            raise FileError(f"has a column called {name[:40]!r}", f"Use up to {MAX_NAME_LENGTH // 2} plain characters.")


def _checked_ids(column: pa.ChunkedArray, key: str, count: int) -> Ints:
    if column.null_count or not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        raise FileError(f"has a {key} that is missing or is not a number", "Give each row its id.")
    ids = whole_numbers(column.to_numpy(), "ids")
    ordered = np.sort(ids)
    if len(outside := ordered[(ordered < 0) | (ordered >= count)]):
        raise FileError(f"has the {key} {some(outside, 3)}, but they run from 0 to {count - 1}", "Count from 0.")
    if len(repeated := np.unique(ordered[1:][ordered[1:] == ordered[:-1]])):
        raise FileError(
            f"has the {key} {some(repeated, 3)} more than once",
            "Give each one row. The ids of the validation set go on from those of the training set.",
        )
    return ids


def _plain(name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
    """One type for each kind of value, so that a column can be extended from anywhere. NaN is a missing value."""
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
