"""The bounded part of the margins on which whole models are judged. It is kept from a table's one pass over them."""

from collections.abc import Hashable, Iterable
from functools import cache, partial

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, positions_in, selector
from easydub_store.metrics.estimate import Subset, subset_of
from easydub_store.metrics.klom import finite
from easydub_store.query.engine.reading import read_samples
from easydub_store.query.engine.tasks import Job, stream_jobs
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.selection import Side
from easydub_store.storage.shards import margin_chunk_width

_MOST_KEPT = 2**25  # margins. Any further excerpts are read when their turn comes


class Excerpt:
    """Some models' margins on the subset of one split and, on the forget split, their means over all of it."""

    def __init__(self, catalog: Catalog, side: Side, forget_set: int, split: str, subset: Subset) -> None:
        self._catalog = catalog
        self._side = side
        self._forget_set = forget_set
        self._split = split
        self._columns = catalog.runs(split, forget_set).take(subset.columns)
        if split == "forget":  # which is stored in its own order
            self._columns = positions_in(catalog.forget_indices(forget_set), self._columns)
        self._n_samples = catalog.n_in(split, forget_set)
        self._sums: dict[int, Doubles] = {}  # by the start of a block
        self.margins = np.empty((side.size, len(self._columns)), np.float32)

    @property
    def needs_most_chunks(self) -> bool:
        width = margin_chunk_width(self._catalog.dataset.n_samples)
        n_chunks = np.count_nonzero(np.bincount(self._columns // width))
        return self._split == "forget" or int(n_chunks) * width > self._n_samples / 2

    def tap(self) -> Job:
        """Return a job that scores nothing, and fills this excerpt from the blocks that it is given."""
        return Job((self._side,), self._forget_set, (self._split,), self._keep, n_rows=0)

    def _keep(self, span: range, block: Floats) -> None:
        [here] = np.nonzero((span.start <= self._columns) & (self._columns < span.stop))
        self.margins[:, selector(here)] = block.take(self._columns[here] - span.start, axis=1)
        if self._split == "forget":
            self._sums[span.start] = finite(block).sum(axis=1, dtype=np.float64)

    def read(self) -> "Excerpt":
        """Fill the excerpt with reads of its own, since no pass over the margins did."""
        if self._side.size and self._split == "forget":
            list(stream_jobs(self._catalog, [self.tap()]))
        elif self._side.size:
            self.margins = read_samples(self._catalog, self._side, self._columns, None)
        return self

    def means(self) -> Doubles:
        """Return each model's mean margin on the forget split."""
        return np.sum([self._sums[start] for start in sorted(self._sums)], axis=0) / self._n_samples


class Excerpts:
    """The excerpts of one table. Each is kept from the pass over the margins, or else read when it is needed."""

    def __init__(self, catalog: Catalog, per: str) -> None:
        self.catalog = catalog
        self.subset = cache(partial(_subset, catalog, per))
        self._kept: dict[Hashable, Excerpt] = {}

    def taps(self, sides: Iterable[tuple[Side, int]], jobs: list[Job]) -> list[Job]:
        """Return jobs that keep these sides' excerpts, where `jobs` read them anyway or they need most of a split."""
        in_pass = {(side.key, side.values, split) for job in jobs for side in job.sides for split in job.splits}
        room = _MOST_KEPT - sum(each.margins.size for each in self._kept.values())
        taps = []
        for side, number in sides:
            splits = self.catalog.splits(side.key) if side.size else ()
            for split in splits:
                if (name := _name(side, number, split)) in self._kept:
                    continue
                excerpt = self._empty(side, number, split)
                is_cheap = (side.key, side.values, split) in in_pass or excerpt.needs_most_chunks
                if is_cheap and excerpt.margins.size <= room:
                    self._kept[name] = excerpt
                    room -= excerpt.margins.size
                    taps.append(excerpt.tap())
        return taps

    def of(self, side: Side, forget_set: int) -> dict[str, Excerpt]:
        """Return an excerpt of each split that the side has. One with no models has them all."""
        splits = self.catalog.splits(side.key) if side.size else self.catalog.dataset.splits
        kept = {split: self._kept.get(_name(side, forget_set, split)) for split in splits}
        return {split: kept[split] or self._empty(side, forget_set, split).read() for split in splits}

    def _empty(self, side: Side, forget_set: int, split: str) -> Excerpt:
        return Excerpt(self.catalog, side, forget_set, split, self.subset(forget_set, split))


def _name(side: Side, forget_set: int, split: str) -> Hashable:
    return side.key, side.model_ids.tobytes(), forget_set, split


def _subset(catalog: Catalog, per: str, forget_set: int, split: str) -> Subset:
    runs = catalog.runs(split, forget_set)
    if per != SEQUENCE:
        return subset_of(len(runs))
    lengths = np.diff(runs.counts_below(catalog.samples.offsets))
    return subset_of(len(runs), lengths[lengths > 0])
