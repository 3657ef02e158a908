"""A user's table, whatever holds it. Columns are read only when asked for, so an unused one may hold anything."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.arrays import Doubles, Ints
from easydub_store._base.arrow import pa
from easydub_store._base.messages import FileError, logger, some
from easydub_store.sources.ids import whole_numbers
from easydub_store.sources.names import Kind, kind_of
from easydub_store.sources.text import column_name, to_numbers

Flags = NDArray[np.bool_]

NAME_THE_IDS = "Call the right one sample_id."
_UNNAMED = re.compile(r"|unnamed:?_?[0-9]+([._][0-9]+)?|__index_level_[0-9]+__|level_[0-9]")


class TableHints(NamedTuple):
    """What a reader expects of a table in text."""

    is_header: Callable[[list[str]], bool]  # knows a header by its names
    has_whole_numbers: bool = False  # which may be one list, in a row or wrapped
    is_word: Callable[[str], bool] | None = None  # where cells may be text: whether a whole line is one item
    has_summary: bool = False  # in which the reader itself lists what was skipped

    @classmethod
    def with_titles(cls, titles: Iterable[str], is_word: Callable[[str], bool]) -> TableHints:
        """The hints for a table of words and whole numbers, whose header has one of those titles."""
        known = {title.replace("_", "") for title in titles}
        return cls(lambda names: any(name.replace("_", "") in known for name in names), True, is_word)


class ObjectsError(FileError):
    """A column holds what is neither numbers nor text."""


@dataclass(frozen=True)
class Table:
    """A table's titles as they were written, and a function that reads its columns by position."""

    titles: list[str]
    read: Callable[[list[int]], list[pa.Array]]
    read_matrix: Callable[[list[int], str], NDArray[Any] | None] | None = None  # a quicker way to many columns
    has_header: bool = True
    across: str = ""  # what the titles are values of, as a pivoted data frame says
    is_keyed: bool = False  # the first column is the keys of a dict
    delimiter: str = ""  # of a table in text, whose cells have no type
    begins_with_zero: bool = False  # its first line is just 0, as pandas heads a column that has no name
    captions: Sequence[str] = ()  # the lines above such a table
    skipped: Sequence[str] = ()

    @cached_property
    def names(self) -> list[str]:
        """The titles in one spelling. A row index that nobody named has the empty name."""
        return ["" if _UNNAMED.fullmatch(name) else name for name in map(column_name, self.titles)]

    @property
    def filled(self) -> list[int]:
        """The positions of the columns that are not blank."""
        return [k for k in range(len(self.titles)) if not self.is_blank(k)]

    def tell_skipped(self, where: str) -> None:
        if self.skipped:
            logger.warning(f"Skipped {some(self.skipped)} in {where}.")

    def find(self, *names: str) -> int | None:
        """The position of the first of those columns that is there and is not blank."""
        bare = [name.replace("_", "") for name in self.names]
        for name in (name.replace("_", "") for name in names):
            if bare.count(name) > 1:
                raise FileError(f"has two columns named {self.names[bare.index(name)]}", "Keep one of them.")
            if name in bare and not self.is_blank(bare.index(name)):
                return bare.index(name)
        return None

    def find_ids(self, kind: Kind) -> int | None:
        """The column `sample_id` or `model_id`; or else one named to the same effect, if no other contradicts it."""
        usual = self.find(f"{kind}_id")
        named = [k for k, name in enumerate(self.names) if name[-1:].isalpha() and kind_of(name) == kind]
        if usual is not None and (len(named) == 1 or len(self.distinct(usual)[0]) > 1):
            return usual
        found = {k: self.distinct(k)[0] for k in named if not self.is_blank(k)}
        varying = [k for k, texts in found.items() if len(texts) > 1]
        numbered = [k for k in varying if found[k][0][:1].isdigit()] or varying
        if kind == "sample" and len({tuple(found[k]) for k in numbered}) > 1:
            cause = f"has the columns {some(self.titles[k] for k in numbered)}, which could each be the sample ids"
            raise FileError(cause, NAME_THE_IDS)
        preferred = sorted(numbered, key=lambda k: not self.names[k].startswith("model"))
        return next(iter(preferred or ([usual] if usual is not None else found)), None)

    def column(self, position: int) -> pa.Array:
        return decoded(self.read([position])[0])

    def is_blank(self, position: int) -> bool:
        column = self.column(position)
        if column.null_count == len(column):
            return True
        return is_text(column) and not column[0].as_py() and not any(column.unique().to_pylist())

    def numbers(self, position: int, what: str, whole: bool = False) -> Doubles:
        """A column as floats, with NaN for null. `what` is its name in a message."""
        return numbers_in(self.column(position), what, whole)

    def numbers_if_any(self, position: int, whole: bool = False) -> Doubles | None:
        """The column's numbers, or None if it holds something else."""
        with suppress(FileError):
            if not pa.types.is_temporal((column := self.column(position)).type):
                return numbers_in(column, "values", whole)
        return None

    def numeric(self, positions: Iterable[int]) -> dict[int, Doubles]:
        """The numbers in each of those columns that has any, read as ids are."""
        return {k: found for k in positions if (found := self.numbers_if_any(k, whole=True)) is not None}

    def integers(self, position: int, what: str) -> Ints:
        return whole_numbers(self.numbers(position, what, whole=True), what)

    def matrix(self, positions: list[int], what: str) -> NDArray[Any]:
        """Those columns as numbers (row, column)."""
        if self.read_matrix and (values := self.read_matrix(positions, what)) is not None:
            return values
        return np.stack([numbers_in(column, what) for column in self.read(positions)], axis=1)

    def distinct(self, position: int) -> tuple[list[str], Ints]:
        """The distinct values as text, with the empty text for null, and each row's place among them."""
        column = self.column(position)
        try:
            coded = column.cast(pa.large_string()).dictionary_encode(null_encoding="encode")
        except pa.ArrowException:
            title = self.titles[position]
            raise FileError(f"has a column {title} of type {column.type}", "Store it as numbers or text.") from None
        codes = arrow.to_numpy(coded.indices).astype(np.int64)
        return [(text or "").strip() for text in coded.dictionary.to_pylist()], codes

    def texts(self, position: int) -> list[str]:
        texts, codes = self.distinct(position)
        return [texts[code] for code in codes.tolist()]

    def rows_with(self, name: str, value: str) -> Flags:
        """The rows that `key='name=value'` asks for."""
        if name not in self.names:
            raise FileError(f"has no column {name}, only {some(self.titles)}", "Check `key=`.")
        texts, codes = self.distinct(self.names.index(name))
        if not (matching := [k for k, text in enumerate(texts) if is_same(text, value)]):
            raise FileError(f"has no row with {name}={value}, only {some(texts)}", "Check `key=`.")
        return np.isin(codes, matching)

    def where(self, is_kept: Flags) -> Table:
        def read(positions: list[int]) -> list[pa.Array]:
            return [decoded(column).filter(arrow.from_numpy(is_kept)) for column in self.read(positions)]

        return replace(self, read=read, read_matrix=None)

    def with_constants(self, constants: Mapping[str, str]) -> Table:
        """The table with the columns that `key=value` folders stand for."""
        titles = [*self.titles, *(name for name in constants if name not in self.names)]

        def read(positions: list[int]) -> list[pa.Array]:
            own = [k for k in positions if k < len(self.titles)] or [0]
            columns = dict(zip(own, self.read(own), strict=True))
            length = len(columns[own[0]])
            return [
                columns[k] if k in columns else arrow.repeat(constants[titles[k]], pa.string(), length)
                for k in positions
            ]

        return replace(self, titles=titles, read=read)


def row_filter(key: str | None) -> tuple[str, str] | None:
    """The column and the value in a key such as 'method=scrub'."""
    match = re.fullmatch(r"(\w+)=(.*)", key or "")
    return (column_name(match[1]), match[2]) if match else None


def is_same(text: str, other: str) -> bool:
    """Whether two cells are the same text, or the same number."""
    try:
        return text == other or float(text.replace(",", ".")) == float(other.replace(",", "."))
    except ValueError:
        return False


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string())


def numbers_in(column: pa.Array, what: str, whole: bool = False) -> Doubles:
    """A column of numbers or of text as floats, with NaN for null."""
    column = decoded(column)
    present = column.drop_null()
    if is_text(column):
        known = to_numbers(present.cast(pa.large_string()), what, whole)
    else:
        try:
            known = arrow.to_numpy(present.cast(pa.float64(), safe=False))
        except pa.ArrowException:
            raise FileError(f"has {what} of type {column.type}", "Store them as numbers.") from None
    if not column.null_count:
        return known
    numbers = np.full(len(column), np.nan)
    numbers[arrow.to_numpy(column.is_valid().cast(pa.int8())) == 1] = known
    return numbers


def decoded(column: pa.Array) -> pa.Array:
    """A column with its dictionary codes and string views spelled out."""
    if not pa.types.is_dictionary(column.type):
        return column.cast(pa.large_string()) if column.type == pa.string_view() else column
    return decoded(column.dictionary).take(column.indices)


def as_table(value: Any) -> Table | None:
    """A data frame, an Arrow table or records as a `Table`, or else None. No library is imported to tell."""
    if isinstance(value, Table):
        return value
    if hasattr(value, "iloc") and hasattr(value, "index"):
        return _pandas_table(value if value.ndim == 2 else value.to_frame())
    is_polars = type(value).__module__.startswith("polars")
    if is_polars and hasattr(value, "get_columns"):
        return table_of([(series.name, series) for series in value.get_columns()])
    if is_polars and hasattr(value, "to_frame"):
        return table_of([(value.name, value)])
    if hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns"):
        held = value if isinstance(value, pa.Table) else pa.table(value)
        return Table(held.column_names, lambda positions: [held.column(k).combine_chunks() for k in positions])
    if isinstance(value, np.ndarray) and value.dtype.names:
        return table_of([(name, value[name]) for name in value.dtype.names])
    if isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        return None if any(getattr(cell, "ndim", 0) for cell in value[0].values()) else table_of(_columns_of(value))
    return _dict_table(value) if isinstance(value, Mapping) and value else None


def table_of(columns: Sequence[tuple[Any, Any]]) -> Table:
    """A table of lists, arrays or series of one length, each with its title."""
    if len({len(column) for _, column in columns}) > 1:
        raise FileError("is not a table: its columns have different lengths", "Give each a value for every row.")
    indexes = [column.index for _, column in columns if hasattr(column, "iloc")]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise FileError("has series whose indexes differ", "Join them first, with pd.DataFrame(columns).")
    return Table([str(title) for title, _ in columns], lambda positions: [_to_arrow(*columns[k]) for k in positions])


def keyed_table(rows: Mapping[Any, Any]) -> Table:
    """The table of a dict from each row's number to its record, or to its one value."""
    values = list(rows.values())
    columns = _columns_of(values) if all(isinstance(row, Mapping) for row in values) else [("0", values)]
    return replace(table_of([("index", list(rows)), *columns]), is_keyed=True)


def is_keyed_by_number(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(str(key).isdecimal() for key in value)


def _columns_of(records: list[Mapping[Any, Any]]) -> list[tuple[Any, Any]]:
    titles = dict.fromkeys(title for row in records for title in row)
    return [(title, [row.get(title) for row in records]) for title in titles]


def _dict_table(value: Mapping[Any, Any]) -> Table | None:
    """Reads a dict that is keyed by row, keyed by column, or split, as pandas' JSON and evaluation logs are."""
    if value.keys() - {"index"} == {"columns", "data"} and all(isinstance(part, list) for part in value.values()):
        if {len(row) if isinstance(row, list) else None for row in value["data"]} != {len(value["columns"])}:
            return None
        index = [("", value["index"])] if "index" in value else []
        return table_of([*index, *zip(value["columns"], zip(*value["data"], strict=True), strict=True)])
    if all(map(is_keyed_by_number, value.values())) and any(map(_holds_scalars, value.values())):
        rows = list(dict.fromkeys(row for column in value.values() for row in column))
        columns = [(title, list(map(column.get, rows))) for title, column in value.items()]
        return replace(table_of([("", rows), *columns]), is_keyed=True)
    if is_keyed_by_number(value) and (_holds_scalars(value) or all(map(_holds_scalars, value.values()))):
        return keyed_table(value)
    return None


def _holds_scalars(value: Any) -> bool:
    scalar = str | int | float | np.generic | None
    return isinstance(value, Mapping) and all(isinstance(cell, scalar) for cell in value.values())


def _pandas_table(frame: Any) -> Table:
    """The table of a data frame. Its index comes first, unless that is just the default row numbers."""
    index, header = frame.index, frame.columns
    is_default = index.names == [None] and list(index) == list(range(len(index)))
    levels = [] if is_default else [index.get_level_values(k) for k in range(index.nlevels)]
    levels = [level for level in levels if level.name is None or level.name not in list(header)]
    while header.nlevels > 1 and header.get_level_values(0).nunique() == 1:  # as unstacking leaves them
        header = header.droplevel(0)
    titles = [*("" if level.name is None else str(level.name) for level in levels), *map(str, header)]
    first = len(levels)

    def read(positions: list[int]) -> list[pa.Array]:
        return [_to_arrow(titles[k], levels[k] if k < first else frame.iloc[:, k - first]) for k in positions]

    def read_matrix(positions: list[int], what: str) -> NDArray[Any] | None:
        values = frame.iloc[:, [k - first for k in positions]].to_numpy() if min(positions) >= first else None
        return values if values is not None and values.dtype.kind in "fiu" else None

    return Table(titles, read, read_matrix, across=str(header.name or ""))


def _to_arrow(title: Any, column: Any) -> pa.Array:
    column = column.detach().cpu().numpy() if hasattr(column, "detach") else column
    try:
        converted = column.to_arrow() if hasattr(column, "to_arrow") else pa.array(column)
    except (pa.ArrowException, OverflowError, TypeError):
        if not all(isinstance(cell, str | int | float | None) for cell in column):
            raise ObjectsError(f"has Python objects in its column {title!r}", "Keep to numbers or text.") from None
        return pa.array([None if cell is None or cell != cell else str(cell) for cell in column], pa.string())
    return converted.combine_chunks() if isinstance(converted, pa.ChunkedArray) else converted
