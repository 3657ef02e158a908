"""A table that DuckDB scans lazily: it hands over the columns and the filter, and pulls batches as it needs them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.dataset as ds

from easydub_store.query.sql.predicate import Predicate

TYPICAL_MODELS = 100  # the planner needs only orders of magnitude, and counting would list a raw tree


class LazyTable(NamedTuple):
    schema: pa.Schema
    # Must yield exactly these columns, and only rows that pass: DuckDB does not check a pushed filter again.
    scan: Callable[[list[str], Predicate], Iterator[pa.RecordBatch]]
    n_rows: int  # roughly. DuckDB otherwise assumes one, and builds a join's hash table on margins


def for_duckdb(table: LazyTable, watching: Callable[[], AbstractContextManager[None]]) -> object:
    def batches(columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
        with watching():
            yield from table.scan(columns, predicate)

    class Lazy(ds.InMemoryDataset):  # type: ignore[misc]  # (a bare Dataset subclass crashes)
        def scanner(self, columns: list[str] | None = None, filter: ds.Expression | None = None, **_: Any) -> Any:
            """Arrow's own scanner reads far ahead, which would defeat LIMIT."""
            columns = columns or table.schema.names
            schema = pa.schema([table.schema.field(name) for name in columns])
            reader = pa.RecordBatchReader.from_batches(schema, batches(columns, Predicate(filter, table.schema)))
            return SimpleNamespace(to_reader=lambda: reader)

    dataset = Lazy(pa.Table.from_batches([], table.schema))
    try:
        from duckdb._sources.pyarrow import PyArrowDatasetSource
    except ImportError:  # the hook for the size is private, and the answers are the same without it
        return dataset

    class Sized(PyArrowDatasetSource):
        def rows(self) -> int:
            return table.n_rows

        def __arrow_c_stream__(self, requested_schema: object = None) -> object:
            return dataset.scanner().to_reader().__arrow_c_stream__(requested_schema)

    return Sized(dataset)
