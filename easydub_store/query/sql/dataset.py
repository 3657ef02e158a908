"""A table that DuckDB scans lazily: it hands over the columns and the filter, and pulls batches as it needs them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.dataset as ds

from easydub_store.query.sql.predicate import Predicate

# Must yield exactly these columns, and only rows that pass: DuckDB does not check a pushed filter again.
Scan = Callable[[list[str], Predicate], Iterator[pa.RecordBatch]]


class _Scanner(NamedTuple):
    """Arrow's own scanner reads far ahead, which would defeat LIMIT."""

    reader: pa.RecordBatchReader

    def to_reader(self) -> pa.RecordBatchReader:
        return self.reader


class LazyDataset(ds.InMemoryDataset):  # type: ignore[misc]  # (a bare Dataset subclass crashes)
    def __init__(self, schema: pa.Schema, scan: Scan) -> None:
        super().__init__(pa.Table.from_batches([], schema))
        self._scan = scan

    def scanner(self, columns: list[str] | None = None, filter: ds.Expression | None = None, **_: Any) -> _Scanner:
        columns = columns or self.schema.names
        schema = pa.schema([self.schema.field(name) for name in columns])
        return _Scanner(pa.RecordBatchReader.from_batches(schema, self._scan(columns, Predicate(filter, self.schema))))


def with_size(dataset: LazyDataset, n_rows: int) -> object:
    """Tells DuckDB about how many rows there are. It otherwise assumes one, and builds a join's hash table on margins.

    The hook is private to DuckDB, so where it has moved the plain dataset serves, with the same answers.
    """
    try:
        from duckdb._sources.pyarrow import PyArrowDatasetSource
    except ImportError:
        return dataset

    class Sized(PyArrowDatasetSource):
        def rows(self) -> int:
            return n_rows

        def __arrow_c_stream__(self, requested_schema: object = None) -> object:
            return dataset.scanner().to_reader().__arrow_c_stream__(requested_schema)

    return Sized(dataset)
