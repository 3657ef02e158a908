"""Running metrics of the registry on pairs, with every per-sample measure in one pass over the margins."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, positions_in
from easydub_store.metrics.jackknife import Members
from easydub_store.query.engine.runner import run_jobs
from easydub_store.query.measures.measure import WHOLE, Derived, Figures, Measure, Metric, ModelMeasure, Values, Work
from easydub_store.query.pairs import Pair
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog


class Subject(NamedTuple):
    pair: Pair
    splits: tuple[str, ...]
    metrics: Sequence[Metric]
    members: Members | None = None  # by default one group, of all the pair's models


def evaluate(catalog: Catalog, subjects: Sequence[Subject], request: Request) -> list[Figures]:
    """Each subject's figures, but for those that its models do not allow, and the derived ones."""
    figures: list[Figures] = [{} for _ in subjects]
    planned = [(k, *found) for k, subject in enumerate(subjects) for found in works_of(catalog, subject, request)]
    per_sample = [(k, metric, work) for k, metric, work in planned if isinstance(metric, Measure)]
    jobs = [measure.job(work, subjects[k].splits) for k, measure, work in per_sample]
    sheet = run_jobs(catalog, jobs, request.scheduler, request.per)
    for number, (k, measure, work) in enumerate(per_sample):
        for split in jobs[number].splits:
            figures[k] |= _on(split, measure.summary(Values(sheet, number, split, measure, work)))
    for k, metric, work in planned:
        if isinstance(metric, ModelMeasure):
            figures[k] |= _on(metric.splits[0], metric.function(work))
    return figures


def works_of(catalog: Catalog, subject: Subject, request: Request) -> Iterator[tuple[Measure | ModelMeasure, Work]]:
    pair = subject.pair
    for metric in subject.metrics:
        if not isinstance(metric, Measure | ModelMeasure) or {*subject.splits, WHOLE}.isdisjoint(metric.splits):
            continue
        if sides := metric.needs(catalog, pair, request):
            members = np.ones((1, sides[0].size), bool)
            if subject.members is not None:
                members = subject.members[:, positions_in(pair.unlearned.model_ids, sides[0].model_ids)]
            yield metric, Work(catalog, request, sides, pair.forget_set, members)


def with_derived(own: Figures, oracles: Figures, metrics: Sequence[Metric]) -> Figures:
    figures = dict(own)
    for metric in metrics:
        if isinstance(metric, Derived):
            try:
                with np.errstate(divide="ignore", invalid="ignore"):
                    figures |= _on(metric.splits[0], dict.fromkeys(metric.figures, metric.function(own, oracles)))
            except KeyError:
                continue
    return figures


def _on(split: str, figures: Mapping[str, Doubles | float]) -> Figures:
    return {(split, name): np.atleast_1d(value) for name, value in figures.items()}
