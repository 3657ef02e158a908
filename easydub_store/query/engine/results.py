"""Running jobs, and the means and exact percentiles of their results.

Results may be larger than memory, so they are aggregated block by block, where they are kept. One pass gives every
mean. Values that fit in memory are then sorted; among more, each pass narrows the range in which a percentile lies.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from operator import add
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Ints
from easydub_store._base.threads import batched
from easydub_store.metrics.floor import between_ranks
from easydub_store.query.engine.executors import DaskExecutor, Executor, LocalExecutor, Partition, ResultBlock, combined
from easydub_store.query.engine.tasks import Job
from easydub_store.query.engine.units import SAMPLE, Group, SplitRange, Units
from easydub_store.storage.catalog import Catalog

_PASS_BYTES = 32 * 2**20  # what one pass may collect
_MOST_SORTED = 2**19  # values at a time
_ROUNDER = 1.5 * 2.0**32  # adding it rounds to a multiple of 2 ** -20
_N_BINS = 2048
_FIRST_EDGES = np.geomspace(2.0**-7, 12, _N_BINS - 1)  # where scores lie; other values take a pass more

# The units' lengths, and each row's numbers of defined and of nonzero values, and the coarse and fine parts of its sum.
_Totals = tuple[Counter[int], Doubles]


class GroupKey(NamedTuple):
    """Names the units that share a summary."""

    job: int
    split: str
    group: Group = None


class Summary(NamedTuple):
    """A group's figures. Each array has an entry for each of the job's rows."""

    lengths: Counter[int]  # how many units there are with each number of samples
    means: Doubles  # of the values that are not NaN
    n_defined: Ints
    n_nonzero: Ints
    percentiles: Doubles  # (ranked row, percent), as numpy.percentile gives them

    @property
    def n_units(self) -> int:
        return self.lengths.total()


class Aggregation(NamedTuple):
    """A figure of some rows of one group: `map` each block's (row, unit), `combine` those in order, and `finish`."""

    key: GroupKey
    rows: range
    n_bytes: int  # the most that it collects
    map: Callable[[Doubles], Any]  # must copy what it keeps, since a block may be mapped from a file
    combine: Callable[[Any, Any], Any]
    finish: Callable[[Any], Any]


class Results:
    """The (row, unit) values of each job and split, and their summaries. Only `blocks` fetches the values."""

    def __init__(self, units: Units, jobs: Sequence[Job], executor: Executor) -> None:
        self.units, self.jobs, self.executor = units, jobs, executor
        totals: dict[GroupKey, _Totals] = executor.map_reduce(_map_totals, dict, _add_totals)
        percentiles = self._percentiles({key: lengths.total() for key, (lengths, _) in totals.items()})
        self._summaries: dict[tuple[int, str], dict[Group, Summary]] = defaultdict(dict)
        for key, (lengths, (n_defined, n_nonzero, coarse, fine)) in totals.items():
            with np.errstate(invalid="ignore"):
                means = (coarse + np.nan_to_num(fine)) / n_defined
            summary = Summary(lengths, means, n_defined.astype(np.int64), n_nonzero.astype(np.int64), percentiles[key])
            self._summaries[key.job, key.split][key.group] = summary

    def summary(self, job: int, split: str, group: Group = None) -> Summary:
        return self._summaries[job, split][group]

    def groups(self, job: int, split: str) -> list[Group]:
        """Return the groups that the split has, in ascending order with null last."""
        return sorted(self._summaries[job, split], key=lambda group: (group is None, group))

    def blocks(self, job: int, split: str, rows: range | None = None) -> Iterator[tuple[SplitRange, Doubles]]:
        """Yield a split's (row, unit) a block at a time, in the split's order. `units` gives each block's ids."""
        for partition in self.executor.partitions:
            for block in partition.get((job, split), []):
                yield block.samples, block.in_order(self.units, rows or range(block.n_rows))

    def aggregate(self, aggregations: Sequence[Aggregation]) -> list[Any]:
        """Return each aggregation's figure, in as few passes as memory allows."""
        figures: list[Any] = []
        for batch in batched(aggregations, lambda each: each.n_bytes, _PASS_BYTES):
            finish, combine = partial(_finish_each, batch), partial(_combine_each, batch)
            figures += self.executor.map_reduce(partial(_map_each, batch), finish, combine)
        return figures

    def _percentiles(self, counts: dict[GroupKey, int]) -> dict[GroupKey, Doubles]:
        """Find the two values between which each percentile lies, and interpolate."""
        found = {}
        fractions = {}
        searches = []
        for key in sorted(counts, key=lambda key: key[:2]):
            job = self.jobs[key.job]
            count = counts[key]
            places = [between_ranks(count, percent) for percent in job.percents]
            ranks = dict(enumerate(rank for below, above, _ in places for rank in (below, above)))
            fractions[key] = [fraction for _, _, fraction in places]
            found[key] = np.empty((job.n_ranked, len(ranks)))
            rows = range(job.n_ranked)
            at_once = max(1, _MOST_SORTED // count)
            searches += [_Search(key, rows[start : start + at_once], count, ranks) for start in rows[::at_once]]
        while searches:
            narrowed = list(chain.from_iterable(self.aggregate([search.next_pass() for search in searches])))
            for search in narrowed:
                if search.found is not None:
                    found[search.key][search.rows.start : search.rows.stop, list(search.ranks)] = search.found
            searches = [search for search in narrowed if search.found is None]
        return {key: ends[:, ::2] + fractions[key] * (ends[:, 1::2] - ends[:, ::2]) for key, ends in found.items()}


def run_jobs(
    catalog: Catalog, jobs: Sequence[Job], scheduler: Any = None, per: str = SAMPLE, by: str | None = None
) -> Results:
    """Run jobs on threads, or with a scheduler, on Dask.

    With `per="sequence"`, every row is averaged over each sequence. `by` names a column of `samples` to group by.
    """
    if by is not None:
        catalog.samples.check_column(by)
    catalog.advise()
    units = Units(catalog, per, by)
    executor = LocalExecutor.run(units, jobs) if scheduler is None else DaskExecutor(units, jobs, scheduler)
    return Results(units, jobs, executor)


def on_first_units(key: GroupKey, rows: range, n_units: int, function: Callable[[Doubles], Any]) -> Aggregation:
    """Return the aggregation that applies a function to the (row, unit) of a group's first units."""
    n_bytes = 8 * len(rows) * n_units
    return Aggregation(key, rows, n_bytes, partial(_first_units, n_units), partial(_first_units, n_units), function)


def _first_units(n_units: int, *blocks: Doubles) -> Doubles:
    if len(blocks) > 1 and blocks[0].shape[1] == n_units:
        return blocks[0]
    return np.concatenate([block[:, :n_units] for block in blocks], axis=1)[:, :n_units]


def _by_group(partition: Partition) -> Iterator[tuple[GroupKey, ResultBlock]]:
    for (job, split), blocks in partition.items():
        for block in blocks:
            yield from ((GroupKey(job, split, group), part) for group, part in block.by_group())


def _map_each(batch: list[Aggregation], units: Units, partition: Partition) -> dict[int, Any]:
    wanted = defaultdict(list)
    for number, aggregation in enumerate(batch):
        wanted[aggregation.key].append(number)
    mapped = ({k: batch[k].map(block.rows(batch[k].rows)) for k in wanted[key]} for key, block in _by_group(partition))
    return combined(partial(_combine_each, batch), mapped)


def _combine_each(batch: list[Aggregation], number: int, earlier: Any, later: Any) -> Any:
    return batch[number].combine(earlier, later)


def _finish_each(batch: list[Aggregation], collected: dict[int, Any]) -> list[Any]:
    return [aggregation.finish(collected[number]) for number, aggregation in enumerate(batch)]


def _map_totals(units: Units, partition: Partition) -> dict[GroupKey, _Totals]:
    return combined(_add_totals, ({key: _totals(block)} for key, block in _by_group(partition)))


def _totals(block: ResultBlock) -> _Totals:
    """Count and sum each row of a block."""
    values = np.asarray(block.stored)
    totals = np.zeros((4, block.n_rows))
    totals[0] = values.shape[1]
    n_defined, n_nonzero, coarse, fine = totals[:, : len(values)]
    if np.isnan(values.min()):
        is_nan = np.isnan(values)
        n_defined -= is_nan.sum(axis=1)
        values = np.where(is_nan, 0, values)
    n_nonzero += values.shape[1] if values.all() else np.count_nonzero(values, axis=1)
    # The coarse parts of the sums add up without rounding, so a mean does not depend on where the blocks were cut.
    part = values + _ROUNDER
    part -= _ROUNDER
    with np.errstate(invalid="ignore"):  # an infinite value is all coarse, and its fine part is NaN
        coarse += part.sum(axis=1)
        fine += np.subtract(values, part, out=part).sum(axis=1)
    return Counter({1: values.shape[1]} if block.lengths is None else block.lengths.tolist()), totals


def _add_totals(key: GroupKey, earlier: _Totals, later: _Totals) -> _Totals:
    return earlier[0] + later[0], earlier[1] + later[1]


class _Histogram(NamedTuple):
    counts: Ints
    lows: Doubles  # the least value in each bin
    highs: Doubles

    def plus(self, other: "_Histogram") -> "_Histogram":
        lows = np.minimum(self.lows, other.lows)
        highs = np.maximum(self.highs, other.highs)
        return _Histogram(self.counts + other.counts, lows, highs)


class _Search(NamedTuple):
    """A search for some ranks among the `count` values from `low` to `high`. Several rows are always sorted."""

    key: GroupKey
    rows: range
    count: int  # type: ignore[assignment]
    ranks: dict[int, int]  # by their place in the answer
    low: float = -np.inf
    high: float = np.inf
    found: Doubles | float | None = None  # the values at the ranks, (row, rank), once they are known

    def next_pass(self) -> Aggregation:
        """Return the aggregation that ends this search or, among too many values to sort, gives narrower ones."""
        if self.count <= _MOST_SORTED:
            return Aggregation(self.key, self.rows, 8 * len(self.rows) * self.count, self._collect, add, self._pick)
        return Aggregation(self.key, self.rows, 24 * _N_BINS, self._histogram, _Histogram.plus, self._narrow)

    def _collect(self, values: Doubles) -> list[Doubles]:
        if self.low == -np.inf:
            return [values.copy()]
        return [values[(values >= self.low) & (values <= self.high)][None]]

    def _pick(self, collected: list[Doubles]) -> list["_Search"]:
        values = np.concatenate(collected, axis=1)
        values.sort(axis=1)
        return [self._replace(found=values[:, list(self.ranks.values())])]

    def _histogram(self, values: Doubles) -> _Histogram:
        [[ascending]] = self._collect(values)
        ascending.sort()
        edges = _FIRST_EDGES if self.low == -np.inf else np.linspace(self.low, self.high, _N_BINS)[1:]
        bounds = np.concatenate([[0], np.searchsorted(ascending, edges), [len(ascending)]])
        histogram = _Histogram(np.diff(bounds), np.full(_N_BINS, np.inf), np.full(_N_BINS, -np.inf))
        used = np.flatnonzero(histogram.counts)
        histogram.lows[used], histogram.highs[used] = ascending[bounds[used]], ascending[bounds[used + 1] - 1]
        return histogram

    def _narrow(self, histogram: _Histogram) -> list["_Search"]:
        """Return a search of each bin that holds a wanted rank. It has ended if the bin's values are all equal."""
        counts = histogram.counts.tolist()
        through = histogram.counts.cumsum().tolist()
        ranks: dict[int, dict[int, int]] = {}
        for place, rank in self.ranks.items():
            k = int(np.searchsorted(through, rank, side="right"))
            ranks.setdefault(k, {})[place] = rank - (through[k] - counts[k])
        ends = {k: (histogram.lows[k], histogram.highs[k]) for k in ranks}
        return [
            _Search(self.key, self.rows, counts[k], ranks[k], low, high, found=low if low == high else None)
            for k, (low, high) in ends.items()
        ]
