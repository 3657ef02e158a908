"""A set of sample ids as runs of consecutive ones, so that a split of a billion samples takes no memory."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints

BLOCK = 2**20  # ids that are worth holding at once


class Runs:
    """A set of ids, in ascending order. `edges` is each run's first id and the id after its last, in turn."""

    def __init__(self, edges: Ints) -> None:
        self.edges = edges
        self.starts, self.stops = edges[0::2], edges[1::2]
        self._before = np.concatenate([[0], np.cumsum(self.stops - self.starts)])

    @staticmethod
    def of_span(span: range) -> "Runs":
        return Runs(np.array([span.start, span.stop] if span else [], np.int64))

    @staticmethod
    def of_ids(ids: Ints) -> "Runs":
        """Make runs of distinct ids, which may come in any order."""
        edges, counts = np.unique(np.concatenate([ids, ids + 1]), return_counts=True)
        return Runs(edges[counts == 1].astype(np.int64, copy=False))  # an edge that two ids share lies inside a run

    def __len__(self) -> int:
        return int(self._before[-1])

    def __or__(self, other: "Runs") -> "Runs":
        return self._combined(other, np.logical_or)

    def __and__(self, other: "Runs") -> "Runs":
        return self._combined(other, np.logical_and)

    def __sub__(self, other: "Runs") -> "Runs":
        return self._combined(other, np.greater)

    def _combined(self, other: "Runs", keeps: np.ufunc) -> "Runs":
        """Apply a set operation. It looks only at the edges of both sets, since membership changes nowhere else."""
        edges = np.sort(np.concatenate([self.edges, other.edges]), kind="stable")
        is_inside = keeps(self.has(edges), other.has(edges))
        return Runs(edges[np.diff(is_inside, prepend=False)])

    @property
    def span(self) -> range:
        """The range from the first id to the last, gaps included."""
        return range(self.edges[0], self.edges[-1]) if len(self) else range(0)

    def has(self, ids: Ints) -> NDArray[np.bool_]:
        is_inside: NDArray[np.bool_] = np.searchsorted(self.edges, ids, side="right") % 2 == 1
        return is_inside

    def mask(self, span: range) -> NDArray[np.bool_]:
        """Return which ids of a range the set has, without a search for each."""
        first, last = np.searchsorted(self.edges, [span.start, span.stop], side="right")
        lengths = np.diff(self.edges[first:last], prepend=span.start, append=span.stop)
        return np.repeat(np.arange(first, last + 1) % 2 == 1, lengths)

    def within(self, span: range) -> Ints:
        return span.start + np.flatnonzero(self.mask(span))

    def counts_below(self, sample_ids: Ints) -> Ints:
        """Count the set's ids below each of these. For one of its own, that is its position."""
        runs = np.searchsorted(self.starts, sample_ids, side="right")
        beyond = np.concatenate([[0], self.stops])[runs] - sample_ids
        counts: Ints = self._before[runs] - beyond.clip(0)
        return counts

    def take(self, positions: Ints) -> Ints:
        runs = np.searchsorted(self._before, positions, side="right") - 1
        ids: Ints = self.starts[runs] + (positions - self._before[runs])
        return ids

    def ids(self, start: int = 0, stop: int | None = None) -> Ints:
        """List the ids from one position to another, by default all."""
        stop = len(self) if stop is None else min(stop, len(self))
        if start >= stop:
            return np.arange(0)
        first, last = np.searchsorted(self._before, [start, stop - 1], side="right") - 1
        counts = np.diff(self._before[first : last + 2].clip(start, stop))
        ids = np.arange(start, stop)
        ids += np.repeat(self.starts[first : last + 1] - self._before[first : last + 1], counts)
        return ids

    def blocks(self, size: int = BLOCK) -> Iterator[Ints]:
        return (self.ids(start, start + size) for start in range(0, len(self), size))
