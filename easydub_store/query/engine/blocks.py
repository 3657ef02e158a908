"""Reading one ensemble's models, a block of samples at a time."""

from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints
from easydub_store.query.engine.strips import Strips, strips_of
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, array_name


class Buffers:
    """Hands out the array that was given back last, which is still in the processor's cache."""

    def __init__(self) -> None:
        self._free: dict[tuple[int, ...], list[Floats]] = {}
        self._lent: dict[int, Floats] = {}

    def take(self, *shape: int) -> Floats:
        block = free.pop() if (free := self._free.get(shape)) else np.empty(shape, np.float32)
        self._lent[id(block)] = block
        return block

    def give_back(self, block: Floats) -> None:
        if self._lent.pop(id(block), None) is block:
            self._free.setdefault(block.shape, []).append(block)


class BlockReader(NamedTuple):
    key: EnsembleKey
    values: str
    model_ids: Ints
    forget_set: int | None  # whose positions the spans are; otherwise they are sample ids
    strips: Strips | None

    def read(self, catalog: Catalog, span: range, buffers: Buffers) -> Floats:
        """Where reading straight from the files fails, the catalog's own read says why."""
        if self.strips and self.strips.read_into(block := buffers.take(len(self.model_ids), len(span)), span.start):
            return block
        if self.forget_set is not None:
            return self.by_id(catalog, catalog.forget_indices(self.forget_set)[span.start : span.stop])
        if catalog.is_whole(self.key):
            return self.by_id(catalog, np.arange(span.start, span.stop))
        # A block may cross into splits that a method lacks. Those columns are 0, and their results are dropped.
        is_held = catalog.held(self.key).mask(span)
        block = np.zeros((len(self.model_ids), len(span)), np.float32)
        block[:, is_held] = self.by_id(catalog, span.start + np.flatnonzero(is_held))
        return block

    def by_id(self, catalog: Catalog, sample_ids: Ints) -> Floats:
        if self.values == "margins":
            return catalog.read(self.key, "margins", self.model_ids, sample_ids, self.forget_set)
        logits = catalog.read(self.key, "logits", self.model_ids, sample_ids, self.forget_set)
        is_correct: Floats = (logits.argmax(axis=2) == catalog.samples.labels(sample_ids)).astype(np.float32)
        return is_correct


def block_reader(
    catalog: Catalog, key: EnsembleKey, values: str, model_ids: Ints, forget_set: int | None
) -> BlockReader:
    strips = None
    if values == "margins" and (forget_set is not None or catalog.is_whole(key)):
        holders = catalog.holders(key, "margins", forget_set or "train")
        n_columns = catalog.n_in("forget" if forget_set else None, forget_set)
        strips = strips_of(catalog.backend, holders, array_name("margins", forget_set), model_ids, n_columns)
    return BlockReader(key, values, model_ids, forget_set, strips)
