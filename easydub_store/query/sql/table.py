"""A table that DuckDB scans lazily: it hands over the columns and the filter, and pulls batches as it needs them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa

from easydub_store.query.sql.predicate import Predicate

TYPICAL_MODELS = 100  # the planner needs only orders of magnitude, and counting would list a raw tree


class LazyTable(NamedTuple):
    schema: pa.Schema
    scan: Callable[[list[str], Predicate], Iterator[pa.RecordBatch]]
    n_rows: int  # roughly. DuckDB otherwise assumes one, and builds a join's hash table on margins
    # The scan must leave out every row that a filter on these columns rejects: DuckDB does not check it again.
    keys: tuple[str, ...] = ()

    def reader(self, columns: list[str], batches: Iterator[pa.RecordBatch]) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(pa.schema([self.schema.field(name) for name in columns]), batches)
