"""Reading some models of one ensemble, a block of samples at a time.

Local margins are read in C: from the files straight into the block, and checked there, with the GIL released.
"""

import os
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints
from easydub_store.metrics.klom import HAS_C
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import array_name
from easydub_store.storage.selection import Side
from easydub_store.storage.shards import margin_chunk_width

LOCAL_BLOCK_BYTES = 800_000  # of one ensemble

# Once glibc has freed an array this large, it keeps smaller ones for reuse. Until then it gives each block's memory
# back to the system, which must clear it again for the next. The array is never touched, so it costs nothing.
np.empty(16_000_000, np.uint8)


class ChunkIndex(NamedTuple):
    """Where some models' chunks lie in local files. csrc/chunks.h names the columns of `table`."""

    paths: bytes
    table: Ints
    targets: Ints

    def read_into(self, block: Floats, first_column: int) -> bool:
        """Fill a block. Return False if a chunk cannot be had or fails its check, or the processor cannot check it."""
        from easydub_store.metrics import _kernel

        return _kernel.read_chunks(*self, first_column, block)


class BlockReader:
    """Reads ranges of sample ids or, with `forget_set`, ranges of positions in that set."""

    def __init__(self, catalog: Catalog, side: Side, forget_set: int | None) -> None:
        self.side, self.forget_set = side, forget_set
        is_dense = side.values == "margins" and (forget_set is not None or catalog.is_whole(side.key))
        is_direct = HAS_C and catalog.backend.is_local and is_dense
        self.chunks = _index_chunks(catalog, side, forget_set) if is_direct else None

    def read(self, catalog: Catalog, span: range) -> Floats:
        """Return (model, sample). Where the read in C fails, the catalog's own read says why."""
        block = np.empty((self.side.size, len(span)), np.float32)
        if self.chunks and self.chunks.read_into(block, span.start):
            return block
        if self.forget_set is not None:
            return self._by_id(catalog, catalog.forget_indices(self.forget_set)[span.start : span.stop])
        if catalog.is_whole(self.side.key):
            return self._by_id(catalog, np.arange(span.start, span.stop))
        # A block may cross into splits that a method lacks. Those columns are 0, and their results are dropped.
        is_held = catalog.held(self.side.key).mask(span)
        block.fill(0)
        block[:, is_held] = self._by_id(catalog, span.start + np.flatnonzero(is_held))
        return block

    def _by_id(self, catalog: Catalog, sample_ids: Ints) -> Floats:
        key, model_ids, values = self.side
        if values == "margins":
            return catalog.read(key, "margins", model_ids, sample_ids, self.forget_set)
        logits = catalog.read(key, "logits", model_ids, sample_ids, self.forget_set)
        is_correct: Floats = (logits.argmax(axis=2) == catalog.samples.labels(sample_ids)).astype(np.float32)
        return is_correct


def read_samples(catalog: Catalog, side: Side, sample_ids: Ints, forget_set: int | None) -> Floats:
    """Return the margins of some ascending samples. Picking from blocks is far faster than from each chunk."""
    reader = None if forget_set else BlockReader(catalog, side, None)
    if reader is None or reader.chunks is None or not len(sample_ids):
        return catalog.read(side.key, "margins", side.model_ids, sample_ids, forget_set)
    chunk = margin_chunk_width(catalog.dataset.n_samples)
    blocks = sample_ids // (chunk * max(1, LOCAL_BLOCK_BYTES // (4 * side.size * chunk)))
    margins = np.empty((side.size, len(sample_ids)), np.float32)
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(blocks)) + 1, len(sample_ids)]):
        ids = sample_ids[start:stop]
        block = reader.read(catalog, range(ids[0], ids[-1] + 1))
        margins[:, start:stop] = block if block.shape[1] == len(ids) else block.take(ids - ids[0], axis=1)
    return margins


def _index_chunks(catalog: Catalog, side: Side, forget_set: int | None) -> ChunkIndex | None:
    """Find where a side's chunks lie. Return None unless every model has all of its columns in one array."""
    name = array_name("margins", forget_set)
    n_columns = catalog.n_in("forget" if forget_set else None, forget_set)
    row_of = {model: row for row, model in enumerate(side.model_ids.tolist())}
    paths = bytearray()
    table = []
    targets: list[int] = []
    for segment in catalog.holders(side.key, "margins", forget_set or "train"):
        array = segment.arrays[name]
        if array.shape[1] != n_columns:
            continue
        path_starts: dict[int, int] = {}
        places = [row_of.get(model, -1) for model in segment.model_ids]
        height = array.chunk[0]
        for band, start in enumerate(range(0, len(places), height)):
            rows = places[start : start + height]
            if max(rows) < 0:
                continue
            for first in range(0, array.chunks_across, array.shard_across):
                shard, slot = array.locate(band, first)
                if shard not in path_starts:
                    path_starts[shard] = len(paths)
                    paths += os.fsencode(catalog.backend.full_path(segment.shard_path(name, shard))) + b"\0"
                columns = array.columns_of(shard)
                tag = array.seals[shard] + slot if array.seals else -1
                offset = slot * array.chunk_bytes
                table.append([path_starts[shard], offset, columns.start, columns.stop, *array.chunk, tag, len(targets)])
            targets += rows + [-1] * (height - len(rows))
    if not set(targets).issuperset(range(side.size)):
        return None
    return ChunkIndex(bytes(paths), np.array(table, np.int64), np.array(targets, np.int64))
