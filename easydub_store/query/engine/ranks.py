"""The values at given ranks among more than memory holds. Each pass narrows the range in which a rank lies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Ints
from easydub_store.query.engine.keepers import Keeper
from easydub_store.query.engine.questions import Cell, answer

_MOST_PICKED = 2**19
_N_BINS = 2048
_FIRST_EDGES = np.geomspace(2.0**-7, 12, _N_BINS - 1)  # where scores lie; other values take a pass more


class Search(NamedTuple):
    """Some ranks, among the values of one row that lie from `low` to `high`."""

    cell: Cell
    row: int
    n_inside: int
    ranks: dict[int, int]  # by their rank in the whole row
    low: float = -np.inf
    high: float = np.inf


class _Tally(NamedTuple):
    counts: Ints
    lows: Doubles
    highs: Doubles


@dataclass(frozen=True)
class _Pass:
    """A question whose answer is narrower searches."""

    search: Search

    @property
    def cell(self) -> Cell:
        return self.search.cell

    @property
    def rows(self) -> range:
        return range(self.search.row, self.search.row + 1)

    def inside(self, values: Doubles) -> Doubles:
        [row], low, high = values, self.search.low, self.search.high
        return row.copy() if low == -np.inf else row[(row >= low) & (row <= high)]


class _Pick(_Pass):
    @property
    def n_bytes(self) -> int:
        return 8 * self.search.n_inside

    def visit(self, values: Doubles) -> list[Doubles]:
        return [self.inside(values)]

    def merge(self, earlier: list[Doubles], later: list[Doubles]) -> list[Doubles]:
        return earlier + later

    def finish(self, found: list[Doubles]) -> list[Search]:
        ascending, search = np.sort(np.concatenate(found)), self.search
        values = {overall: float(ascending[rank]) for overall, rank in search.ranks.items()}
        return [search._replace(ranks={overall: 0}, low=value, high=value) for overall, value in values.items()]


class _Narrow(_Pass):
    n_bytes = 24 * _N_BINS

    def visit(self, values: Doubles) -> _Tally:
        ascending, low, high = self.inside(values), self.search.low, self.search.high
        ascending.sort()
        edges = _FIRST_EDGES if low == -np.inf else np.linspace(low, high, _N_BINS)[1:]
        bounds = np.concatenate([[0], np.searchsorted(ascending, edges), [len(ascending)]])
        tally = _Tally(np.diff(bounds), np.full(_N_BINS, np.inf), np.full(_N_BINS, -np.inf))
        used = np.flatnonzero(tally.counts)
        tally.lows[used], tally.highs[used] = ascending[bounds[used]], ascending[bounds[used + 1] - 1]
        return tally

    def merge(self, a: _Tally, b: _Tally) -> _Tally:
        return _Tally(a.counts + b.counts, np.minimum(a.lows, b.lows), np.maximum(a.highs, b.highs))

    def finish(self, tally: _Tally) -> list[Search]:
        through = tally.counts.cumsum()
        ranks: dict[int, dict[int, int]] = {}
        for overall, rank in self.search.ranks.items():
            k = int(np.searchsorted(through, rank, side="right"))
            ranks.setdefault(k, {})[overall] = rank - int(through[k] - tally.counts[k])
        return [
            Search(
                self.cell, self.search.row, int(tally.counts[k]), inside, float(tally.lows[k]), float(tally.highs[k])
            )
            for k, inside in ranks.items()
        ]


def values_at(keeper: Keeper, searches: list[Search]) -> dict[tuple[Cell, int, int], float]:
    """By cell, row and rank."""
    values: dict[tuple[Cell, int, int], float] = {}
    while searches:
        steps = [(_Pick if search.n_inside <= _MOST_PICKED else _Narrow)(search) for search in searches]
        narrower = [search for found in answer(keeper, steps) for search in found]
        values |= {(s.cell, s.row, rank): s.low for s in narrower if s.low == s.high for rank in s.ranks}
        searches = [search for search in narrower if search.low < search.high]
    return values
