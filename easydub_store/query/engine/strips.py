"""Reading local margins in C: from the files straight into a block, checked there, with the GIL released."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints
from easydub_store.metrics.klom import HAS_C
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.manifest import Array, Segment


class Strips(NamedTuple):
    """Where some models' chunks lie. csrc/strips.h names the columns of `table`."""

    paths: bytes
    table: Ints
    targets: Ints

    def read_into(self, block: Floats, first_column: int) -> bool:
        """False where a chunk cannot be had or fails its check, or this machine has no such reader."""
        if not HAS_C:
            return False
        from easydub_store.metrics import _kernel

        return _kernel.read_strips(*self, first_column, block)


def strips_of(
    backend: Backend, segments: Sequence[Segment], name: str, model_ids: Ints, n_columns: int
) -> Strips | None:
    """None unless every model has all `n_columns` in one local array."""
    if not backend.is_local:
        return None
    paths, table = bytearray(), []
    targets: list[int] = []
    row_of = {model: row for row, model in enumerate(model_ids.tolist())}
    for segment in (segment for segment in segments if segment.arrays[name].shape[1] == n_columns):
        array, places = segment.arrays[name], [row_of.get(model, -1) for model in segment.model_ids]
        path_starts: dict[int, int] = {}
        for band, start in enumerate(range(0, len(places), array.chunk[0])):
            rows = places[start : start + array.chunk[0]]
            for first in range(0, array.chunks_across, array.shard_across) if max(rows) >= 0 else ():
                shard, slot = array.locate(band, first)
                if shard not in path_starts:
                    path_starts[shard] = len(paths)
                    paths += os.fsencode(backend.full_path(segment.shard_path(name, shard))) + b"\0"
                table.append([path_starts[shard], *_extent(array, shard, slot), len(targets)])
            targets += rows + [-1] * (array.chunk[0] - len(rows))
    if not set(targets).issuperset(range(len(model_ids))):
        return None
    return Strips(bytes(paths), np.array(table, np.int64), np.array(targets, np.int64))


def _extent(array: Array, shard: int, slot: int) -> tuple[int, ...]:
    columns, tag = array.columns_of(shard), array.seals[shard] + slot if array.seals else -1
    return slot * array.chunk_bytes, columns.start, columns.stop, *array.chunk, tag
