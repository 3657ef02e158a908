"""The kinds of metric in the registry, and running them on pairs in one pass over the margins.

A metric gives figures, and a figure is an array with a value for each subset of a method's models. The first subset
is all of them. `table` adds others for its standard errors.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles, Floats, Ints, positions_in
from easydub_store.query.engine.reading import read_samples
from easydub_store.query.engine.results import Results, Summary, run_jobs
from easydub_store.query.engine.tasks import Job
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.query.pairs import Pair
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import SPLITS
from easydub_store.storage.selection import Selection, Side

Better = Literal["lower", "higher", "as the oracles"]
Figures = dict[tuple[str, str], Doubles]  # by split and name
SplitFigures = Mapping[str, Doubles | float]  # one split's figures
Sides = tuple[Side, ...]
Taps = Callable[[list[Job]], list[Job]]  # gives the taps to run beside some jobs, if those run in this process
Needs = Callable[[Catalog, Pair, Selection], Sides | None]  # the models that a metric takes; None if there are too few

AVERAGE, WHOLE = "average", ""  # in a split's place: the mean of the splits, and a figure that belongs to none
_VALUES_AT_ONCE = 2**21
_FEWEST_POOLED = 10_000


def subsample(count: int, most: int) -> Ints:
    """Choose at most `most` of `count` positions by a seeded draw. A stride could keep to one place in sequences."""
    return np.arange(count) if count <= most else np.sort(np.random.default_rng(0).choice(count, most, replace=False))


class Work(NamedTuple):
    """The models that one metric takes from one pair, with the means to read their margins."""

    catalog: Catalog
    request: Request
    sides: Sides
    forget_set: int
    members: NDArray[np.bool_]  # (subset, model), of the first side

    @property
    def n_pooled(self) -> int:
        """How many samples of a split an attack may pool, and so hold in memory together."""
        return max(_FEWEST_POOLED, _VALUES_AT_ONCE // sum(side.size for side in self.sides))

    def sample_ids(self, split: str, most: int) -> Ints:
        runs = self.catalog.runs(split, self.forget_set)
        return runs.take(subsample(len(runs), most))

    def margins(self, side: Side, split: str, sample_ids: Ints) -> Floats:
        return read_samples(self.catalog, side, sample_ids, self.forget_set if split == "forget" else None)

    def whole_sequences(self, split: str) -> Iterator[tuple[Floats, Ints, Ints]]:
        """Yield the margins on a few of a split's sequences at a time, with their lengths and last sample ids."""
        [side] = self.sides
        runs = self.catalog.runs(split, self.forget_set)
        edges = np.unique(runs.counts_below(self.catalog.samples.offsets))
        cuts = np.unique(edges // max(1, _VALUES_AT_ONCE // side.size), return_index=True)[1]
        for first, last in pairwise(np.union1d(cuts, len(edges) - 1)):
            own = edges[first : last + 1]
            yield self.margins(side, split, runs.ids(own[0], own[-1])), np.diff(own), runs.take(own[1:] - 1)

    def subset_means(self, by_model: Doubles) -> Doubles:
        return self.members @ by_model / self.members.sum(axis=1)


class Values(NamedTuple):
    """A measure's results on one split: a row for each column and subset, and then any others."""

    results: Results
    job: int
    split: str
    measure: "Measure"
    work: Work

    @property
    def summary(self) -> Summary:
        return self.results.summary(self.job, self.split)

    def mean(self, column: str) -> Doubles:
        """Return each subset's mean, over the samples on which the column is defined."""
        return self.summary.means[self._rows(column)]

    def blocks(self, column: str) -> Iterator[Doubles]:
        """Yield a column's values for all the models, a block at a time."""
        return (values[0] for _, values in self.results.blocks(self.job, self.split, self._rows(column)[:1]))

    def other_rows(self) -> Doubles:
        """Return the rows after the columns', on as many samples as an attack may pool."""
        rows = range(len(self.measure.columns) * len(self.work.members), self.results.jobs[self.job].n_rows)
        chosen = subsample(self.summary.n_units, self.work.n_pooled)
        kept = []
        for _, values in self.results.blocks(self.job, self.split, rows):
            n_here = np.searchsorted(chosen, values.shape[1])
            kept.append(values[:, chosen[:n_here]])
            chosen = chosen[n_here:] - values.shape[1]
        return np.hstack(kept)

    def _rows(self, column: str) -> range:
        position = self.measure.columns.index(column)
        n_subsets = len(self.work.members)
        return range(position * n_subsets, (position + 1) * n_subsets)


def at_least(n_models: int, n_oracles: int) -> Needs:
    """Take both sides of a pair, if they have at least these numbers of models."""

    def needs(catalog: Catalog, pair: Pair, selection: Selection) -> Sides | None:
        is_enough = pair.unlearned.size >= n_models and pair.oracle.size >= n_oracles
        return pair.sides if is_enough else None

    return needs


def column_means(values: Values) -> SplitFigures:
    return {column: values.mean(column) for column in values.measure.columns}


@dataclass(frozen=True)
class Metric:
    """An entry of the registry: its figures, which way each is better, and where they are shown."""

    figures: Mapping[str, Better]
    _: KW_ONLY
    splits: tuple[str, ...] = SPLITS
    shown_in: tuple[str, ...] = ("audit",)
    only_when_asked: bool = False
    needs_sequences: bool = False


@dataclass(frozen=True)
class Measure(Metric):
    """A metric that is worked out sample by sample, in blocks, on threads or on Dask."""

    per_sample: Callable[..., Doubles]  # takes a (model, sample) block for each side; gives a row for each column
    needs: Needs = at_least(1, 1)  # noqa: RUF009 (a function)
    summary: Callable[[Values], SplitFigures] = column_means
    named_rows: tuple[str, ...] | None = None  # the columns, where they differ from the figures
    n_other_rows: Callable[[Sides], int] = lambda sides: 0
    percents: tuple[float, ...] = ()  # the percentiles that `summary` needs of every column
    takes_subsets: bool = False  # as `table` needs: `per_sample` first gets the members and the variant

    @property
    def columns(self) -> tuple[str, ...]:
        """The per-sample values, as SQL names them."""
        return tuple(self.figures) if self.named_rows is None else self.named_rows

    def job(self, work: Work, splits: tuple[str, ...]) -> Job:
        function = self.per_sample
        if self.takes_subsets:
            function = partial(function, work.members, work.request.variant)
        n_named = len(self.columns) * len(work.members)
        n_rows = n_named + self.n_other_rows(work.sides)
        n_ranked = n_named if self.percents else 0
        own_splits = tuple(split for split in splits if split in self.splits)
        return Job(work.sides, work.forget_set, own_splits, function, n_rows, n_ranked, self.percents)


@dataclass(frozen=True)
class ModelMeasure(Metric):
    """A metric of whole models, which may need several splits at once. Its figures belong to its one split."""

    function: Callable[[Work], SplitFigures]
    needs: Needs


@dataclass(frozen=True)
class Derived(Metric):
    """One figure made from a method's other figures and the oracles'. It is left out where one of those is lacking."""

    function: Callable[[Figures, Figures], Doubles]
    uses: tuple[str, ...]


class Subject(NamedTuple):
    """A pair, and what is to be measured of it."""

    pair: Pair
    splits: tuple[str, ...]
    metrics: Sequence[Metric]
    members: NDArray[np.bool_] | None = None  # by default one subset, of all the pair's models


def work_for(catalog: Catalog, metric: Measure | ModelMeasure, subject: Subject, request: Request) -> Work | None:
    """Choose the models that a metric takes. Return None if the subject has too few, or none of its splits."""
    pair = subject.pair
    if {*subject.splits, WHOLE}.isdisjoint(metric.splits) or not (sides := metric.needs(catalog, pair, request)):
        return None
    members = np.ones((1, sides[0].size), bool)
    if subject.members is not None:
        members = subject.members[:, positions_in(pair.unlearned.model_ids, sides[0].model_ids)]
    return Work(catalog, request, sides, pair.forget_set, members)


def job_for(catalog: Catalog, measure: Measure, pair: Pair, splits: tuple[str, ...], request: Request) -> Job | None:
    """Return the job of one measure on all of a pair's models, or None where they do not allow it."""
    work = work_for(catalog, measure, Subject(pair, splits, [measure]), request)
    return measure.job(work, splits) if work else None


def evaluate(
    catalog: Catalog, subjects: Sequence[Subject], request: Request, taps: Taps | None = None
) -> list[Figures]:
    """Return each subject's figures, but for the derived ones and those that its models do not allow."""
    planned: dict[str, list[tuple[int, Measure, Work]]] = {request.per: []}  # a pass for each kind of unit
    of_whole_models = []
    for k, subject in enumerate(subjects):
        for metric in subject.metrics:
            if isinstance(metric, Measure) and (work := work_for(catalog, metric, subject, request)):
                per = SEQUENCE if metric.needs_sequences else request.per
                planned.setdefault(per, []).append((k, metric, work))
            if isinstance(metric, ModelMeasure) and (work := work_for(catalog, metric, subject, request)):
                of_whole_models.append((k, metric, work))
    figures: list[Figures] = [{} for _ in subjects]
    for per, measures in planned.items():
        jobs = [measure.job(work, subjects[k].splits) for k, measure, work in measures]
        if taps and request.scheduler is None:
            jobs += taps(jobs)
        results = run_jobs(catalog, jobs, request.scheduler, per)
        for job, (k, measure, work) in enumerate(measures):
            for split in jobs[job].splits:
                figures[k] |= _on(split, measure.summary(Values(results, job, split, measure, work)))
    for k, metric, work in of_whole_models:
        figures[k] |= _on(metric.splits[0], metric.function(work))
    return figures


def with_derived(own: Figures, oracles: Figures, metrics: Sequence[Metric]) -> Figures:
    """Add the derived figures whose parts both the method and the oracles have."""
    figures = dict(own)
    for metric in metrics:
        if isinstance(metric, Derived):
            with suppress(KeyError), np.errstate(divide="ignore", invalid="ignore"):
                figures |= _on(metric.splits[0], dict.fromkeys(metric.figures, metric.function(own, oracles)))
    return figures


def _on(split: str, figures: SplitFigures) -> Figures:
    return {(split, name): np.atleast_1d(value) for name, value in figures.items()}
