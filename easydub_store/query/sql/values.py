"""The `margins` and `logits` tables.

`margins` is a union of two tables, of which exactly one has rows in any scan. DuckDB groups rows four times faster
where their keys are constants, as those beside an UNNEST are, so one table gives the margins in long lists. But a
filter on an unnested column never reaches the scan, so the other gives them row by row, and serves whenever the query
has any use for `sample_id`. Both branches of a union are told of such a use.
"""

from collections.abc import Callable, Iterator
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.messages import warn
from easydub_store._base.threads import map_threads, n_cores
from easydub_store.query.batches import to_batch
from easydub_store.query.engine.reading import read_samples
from easydub_store.query.sql.scan import Batches, Block, LazyTable, Predicate, blocks_of, long_schema, splits_of
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import Quantity
from easydub_store.storage.selection import Side
from easydub_store.storage.shards import plan_array

MARGINS_VIEW = """
    FROM _easydub_margin_rows
    UNION ALL BY NAME
    SELECT * EXCLUDE (_margins, _one), unnest(_margins) * _one AS margin FROM _easydub_margin_lists"""

_AXES = ("model_id", "split", "sample_id")
# The lists are always asked for, but `_one` only if the query uses `margin`. Otherwise nothing need be read.
_LISTS = long_schema(*_AXES, "_margins", "_one", _margins=pa.list_(pa.float32()), _one=pa.float32())
_VECTOR = 2048  # rows that DuckDB works on at once

_LOCAL_BLOCK_VALUES = 500_000
_LOCAL_LIST_VALUES = 1_300_000  # more than of plain rows, which take six times the memory
_REMOTE_BLOCK_VALUES = 2_000_000
_BLOCKS_AHEAD = 6
_SMALL_SCAN = 100_000


class ValueScanner:
    """Scans the stored margins or logits."""

    def __init__(self, catalog: Catalog, quantity: Quantity, n_rows: int) -> None:
        self._catalog, self._quantity = catalog, quantity
        self._column = "margin" if quantity == "margins" else "logits"
        self._classes = () if quantity == "margins" else (catalog.n_classes() or 1,)
        schema = long_schema(*_AXES, self._column, logits=pa.list_(pa.float32(), *self._classes))
        self.table = LazyTable(schema, self._scan_rows, n_rows, long_schema(*_AXES).names)

    def branches(self) -> dict[str, LazyTable]:
        """Return the two tables of `MARGINS_VIEW`."""

        def scan_rows(schema: pa.Schema, predicate: Predicate) -> Batches:
            if "sample_id" in (*schema.names, *predicate.columns):
                yield from self._scan_rows(schema, predicate)

        def scan_lists(schema: pa.Schema, predicate: Predicate) -> Batches:
            if "sample_id" not in (*schema.names, *predicate.columns):
                yield from self._scan(predicate, lambda block: self._lists(schema, block), _LOCAL_LIST_VALUES)

        return {
            "_easydub_margin_rows": self.table._replace(scan=scan_rows),
            "_easydub_margin_lists": self.table._replace(schema=_LISTS, scan=scan_lists),
        }

    def _scan_rows(self, schema: pa.Schema, predicate: Predicate) -> Batches:
        def rows(block: Block) -> pa.RecordBatch:
            values = {self._column: self._read(block)} if self._column in schema.names else {}
            return block.rows(schema, predicate, values)

        return self._scan(predicate, rows, _LOCAL_BLOCK_VALUES)

    def _lists(self, schema: pa.Schema, block: Block) -> pa.RecordBatch:
        """Return a list for each model or, where the query does not tell them apart, for each of DuckDB's vectors."""
        n_samples = len(block.sample_ids)
        n_values = len(block.model_ids) * n_samples
        values = self._read(block) if "_one" in schema.names else np.zeros(n_values, np.float32)
        starts = np.arange(0, n_values, n_samples if "model_id" in schema.names else _VECTOR)
        edges = np.append(starts, n_values).astype(np.int32)
        columns = {
            "model_id": block.model_ids[starts // n_samples],
            "_margins": pa.ListArray.from_arrays(arrow.from_numpy(edges), arrow.from_numpy(values)),
            "_one": np.ones(len(starts), np.float32),
        }
        return to_batch(schema, block.split.columns() | columns)

    def _scan(self, predicate: Predicate, rows: Callable[[Block], pa.RecordBatch], n_local: int) -> Batches:
        """Yield `rows` of each block that the filter leaves. From a disk, a block has about `n_local` values."""
        is_local = self._catalog.backend.is_local
        blocks = self._blocks(predicate, n_local if is_local else _REMOTE_BLOCK_VALUES)
        # Each of DuckDB's threads takes a batch before it sees that a LIMIT is met, so the first block is sliced.
        for batch in map(rows, islice(blocks, 1)):
            step = max(1, len(batch) // (2 * n_cores()))
            yield from (batch.slice(start, step) for start in range(0, len(batch), step))
        # DuckDB lets one thread at a time ask for a batch, so reading on its threads would use one core.
        n_ahead = min(n_cores(), _BLOCKS_AHEAD) if is_local else _BLOCKS_AHEAD
        yield from map_threads(rows, blocks, n_ahead, n_ahead)

    def _blocks(self, predicate: Predicate, n_values: int) -> Iterator[Block]:
        """Cut each window between chunks. A large scan opens with a single chunk, for the sake of LIMIT."""
        catalog = self._catalog
        is_first = True
        most = n_values // max([1, *self._classes])
        if not catalog.method_sets():
            warn(str(catalog.lacks("models yet")))
        for split in splits_of(catalog, predicate, catalog.method_sets()):
            stored = catalog.model_ids(split.key, self._quantity)
            for _, model_ids, sample_ids in blocks_of(catalog, predicate, split, stored):
                height, width = plan_array((len(stored), catalog.dataset.n_samples, *self._classes)).chunk
                n_samples = len(sample_ids)
                n_rows = min(height, len(model_ids))
                # A forget set is read from its copy, in which its samples lie side by side.
                columns = np.arange(n_samples) if split.name == "forget" else sample_ids
                n_down = most // (n_rows * n_samples)
                n_across = n_samples if n_down else most // (n_rows * width)
                opens_small = is_first and len(model_ids) * n_samples > _SMALL_SCAN
                is_first = False
                for models in _slices(np.searchsorted(stored, model_ids) // height, n_down, opens_small):
                    for samples in _slices(columns // width, n_across, opens_small and models.start == 0):
                        yield Block(split, model_ids[models], sample_ids[samples])

    def _read(self, block: Block) -> Floats:
        (key, split), model_ids, sample_ids = block
        if self._classes or split == "forget":
            return self._catalog.read(key, self._quantity, model_ids, sample_ids)
        return read_samples(self._catalog, Side(key, model_ids), sample_ids, None)


def _slices(chunks: Ints, per_slice: int, first_alone: bool) -> list[slice]:
    """Cut ascending chunk numbers into slices, each with up to `per_slice` different ones."""
    starts = np.flatnonzero(np.diff(chunks, prepend=-1)).tolist()
    step = max(1, per_slice)
    kept = [starts[0], *starts[1::step]] if first_alone else starts[::step]
    return [slice(start, stop) for start, stop in pairwise([*kept, len(chunks)])]
