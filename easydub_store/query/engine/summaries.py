"""The means and exact percentiles of a sheet's cells. A small cell is gathered whole; a large one never is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Ints
from easydub_store.metrics.floor import between_ranks, percentile
from easydub_store.query.engine.keepers import Keeper
from easydub_store.query.engine.questions import Cell, Gather, Question, answer
from easydub_store.query.engine.ranks import Search, values_at
from easydub_store.query.engine.tasks import Job

_MOST_GATHERED = 2**19
_ROUNDER = 1.5 * 2.0**32  # adding it rounds to a multiple of 2 ** -20


class Summary(NamedTuple):
    """Each array has an entry for each of the job's rows."""

    count: int  # type: ignore[assignment]
    means: Doubles  # of the values that are not NaN
    n_defined: Ints
    n_nonzero: Ints
    percentiles: Doubles  # (ranked row, percent), as numpy.percentile gives them


def summarise(keeper: Keeper, jobs: Sequence[Job], counts: Mapping[Cell, int]) -> dict[Cell, Summary]:
    cells = sorted(counts, key=lambda cell: cell[:2])
    questions = [question for cell in cells for question in _questions(cell, jobs[cell.job], counts[cell])]
    found: dict[Cell, list[Summary]] = {cell: [] for cell in cells}
    for question, summary in zip(questions, answer(keeper, questions), strict=True):
        found[question.cell].append(summary)
    summaries = {cell: _stacked(parts) for cell, parts in found.items()}
    large = {cell: count for cell, count in counts.items() if count > _MOST_GATHERED}
    for cell, percentiles in _searched(keeper, jobs, large).items():
        summaries[cell] = summaries[cell]._replace(percentiles=percentiles)
    return summaries


def _questions(cell: Cell, job: Job, count: int) -> list[Question]:
    if count > _MOST_GATHERED:
        return [_Totals(cell, range(row, row + 1), count) for row in range(job.n_values)]
    step = _MOST_GATHERED // count
    lots = [range(start, min(start + step, job.n_values)) for start in range(0, job.n_values, step)]
    return [Gather(cell, rows, count, partial(_of_whole, job.n_ranked - rows.start, job.percents)) for rows in lots]


def _of_whole(n_ranked: int, percents: tuple[float, ...], values: Doubles) -> Summary:
    is_nan = np.isnan(values)
    defined = np.where(is_nan, 0, values) if is_nan.any() else values
    n_defined, n_nonzero = (np.array([np.count_nonzero(row) for row in flags]) for flags in (~is_nan, defined != 0))
    ascending = np.sort(values[: max(0, n_ranked)], axis=1)
    percentiles = np.array([[percentile(row, percent) for percent in percents] for row in ascending])
    with np.errstate(invalid="ignore"):
        means = defined.sum(axis=1) / n_defined
    return Summary(values.shape[1], means, n_defined, n_nonzero, percentiles.reshape(len(ascending), len(percents)))


def _stacked(parts: list[Summary]) -> Summary:
    _, *fields = zip(*parts, strict=True)
    return Summary(parts[0].count, *map(np.concatenate, fields))


@dataclass(frozen=True)
class _Totals:
    """Of one row. The values' coarse parts add up without rounding, so a mean does not depend on the pieces."""

    cell: Cell
    rows: range
    count: int

    n_bytes = 32

    def visit(self, values: Doubles) -> Doubles:
        """The numbers of defined and of nonzero values, and the two parts of their sum."""
        [row] = values
        if not (n_nonzero := np.count_nonzero(row != 0)):
            return np.array([len(row), 0, 0, 0.0])
        part = row + _ROUNDER
        part -= _ROUNDER
        with np.errstate(invalid="ignore"):
            if np.isnan(coarse := part.sum()) and np.isnan(row).any():
                return self.visit(values[:, ~np.isnan(row)])
            return np.array([len(row), n_nonzero, coarse, np.subtract(row, part, out=part).sum()])

    def merge(self, earlier: Doubles, later: Doubles) -> Doubles:
        return earlier + later

    def finish(self, found: Doubles) -> Summary:
        n_defined, n_nonzero, coarse, fine = found[:, None]
        with np.errstate(invalid="ignore"):
            means = (coarse + np.nan_to_num(fine)) / n_defined
        return Summary(self.count, means, n_defined.astype(np.int64), n_nonzero.astype(np.int64), np.empty((0, 0)))


def _searched(keeper: Keeper, jobs: Sequence[Job], counts: Mapping[Cell, int]) -> dict[Cell, Doubles]:
    places = {cell: [between_ranks(n, percent) for percent in jobs[cell.job].percents] for cell, n in counts.items()}
    searches = [
        Search(cell, row, count, {rank: rank for below, above, _ in places[cell] for rank in (below, above)})
        for cell, count in counts.items()
        for row in range(jobs[cell.job].n_ranked)
    ]
    values = values_at(keeper, searches)

    def interpolated(cell: Cell, row: int, below: int, above: int, fraction: float) -> float:
        return values[cell, row, below] + fraction * (values[cell, row, above] - values[cell, row, below])

    return {
        cell: np.array(
            [[interpolated(cell, row, *at) for at in places[cell]] for row in range(jobs[cell.job].n_ranked)]
        )
        for cell in counts
    }
