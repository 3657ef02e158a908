"""`margins` as two tables, of which exactly one has rows in any scan.

DuckDB groups rows five times faster where their keys are constants, as those beside an UNNEST are. So one table gives
the margins in long lists. But a filter on an unnested column never reaches the scan, so the other table gives them row
by row, and serves whenever the query has any use for `sample_id`. Both branches of a union are told of such a use.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store.query.sql.predicate import Predicate
from easydub_store.query.sql.pruning import Cut
from easydub_store.query.sql.rows import rows_of
from easydub_store.query.sql.table import LazyTable
from easydub_store.query.sql.value_tables import ValueScanner
from easydub_store.storage.catalog import Catalog

# The lists are always asked for, but `_one` only if the query uses `margin`. Otherwise nothing need be read.
_LIST_FIELDS = [pa.field("_margins", pa.list_(pa.float32())), pa.field("_one", pa.float32())]
_VECTOR = 2048
_BLOCK_VALUES = 1_300_000  # more than of plain rows, which take six times the memory
MARGINS_VIEW = """
    FROM _easydub_margin_rows
    UNION ALL
    SELECT * EXCLUDE (_margins, _one), unnest(_margins) * _one FROM _easydub_margin_lists"""


def margins_tables(catalog: Catalog) -> dict[str, LazyTable]:
    scanner = ValueScanner(catalog, "margins")
    plain = scanner.table()
    schema = pa.schema([*list(plain.schema)[:-1], *_LIST_FIELDS])

    def scan_rows(columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
        if _uses_sample_ids(columns, predicate):
            yield from plain.scan(columns, predicate)

    def scan_lists(columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
        if not _uses_sample_ids(columns, predicate):
            yield from scanner.batches(predicate, lambda block: _lists(scanner, block, schema, columns), _BLOCK_VALUES)

    return {
        "_easydub_margin_rows": plain._replace(scan=scan_rows),
        "_easydub_margin_lists": plain._replace(schema=schema, scan=scan_lists),
    }


def _uses_sample_ids(columns: list[str], predicate: Predicate) -> bool:
    return "sample_id" in columns or "sample_id" in predicate.columns


def _lists(scanner: ValueScanner, block: Cut, schema: pa.Schema, columns: list[str]) -> pa.RecordBatch:
    """A list for each model or, where the query does not tell them apart, for each of DuckDB's vectors."""
    n_values = len(block.model_ids) * len(block.sample_ids)
    starts = np.arange(0, n_values, len(block.sample_ids) if "model_id" in columns else _VECTOR)
    model_ids = block.model_ids[starts // len(block.sample_ids)]
    values = scanner.read(block) if "_one" in columns else np.zeros(n_values, np.float32)
    ends = np.append(starts, n_values).astype(np.int32)
    lists = pa.ListArray.from_arrays(arrow.from_numpy(ends), arrow.from_numpy(values))
    heads = Cut(block.part, model_ids, block.sample_ids[:1], is_exact=True)
    keys = rows_of(heads, None, list(schema)[: -len(_LIST_FIELDS)], Predicate())
    ones = arrow.from_numpy(np.ones(len(model_ids), np.float32))
    return pa.record_batch([*keys.columns, lists, ones], schema=schema).select(columns)
