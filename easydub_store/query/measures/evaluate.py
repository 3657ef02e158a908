"""Running entries of the registry on pairs, with every per-sample measure in one pass over the margins."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, positions_in
from easydub_store.metrics.jackknife import Members
from easydub_store.query.engine.runner import run_jobs
from easydub_store.query.measures.measure import WHOLE, Derived, Entry, Figures, Measure, ModelMeasure, Values, Work
from easydub_store.query.pairs import Pair
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog


class Subject(NamedTuple):
    pair: Pair
    splits: tuple[str, ...]
    entries: Sequence[Entry]
    members: Members | None = None  # by default one group, of all the pair's models


def evaluate(catalog: Catalog, subjects: Sequence[Subject], request: Request) -> list[Figures]:
    """Each subject's figures, but for those that its models do not allow, and the derived ones."""
    figures: list[Figures] = [{} for _ in subjects]
    planned = [(k, *found) for k, subject in enumerate(subjects) for found in works_of(catalog, subject, request)]
    per_sample = [(k, entry, work) for k, entry, work in planned if isinstance(entry, Measure)]
    jobs = [measure.job(work, subjects[k].splits) for k, measure, work in per_sample]
    sheet = run_jobs(catalog, jobs, request.scheduler, request.per)
    for number, (k, measure, work) in enumerate(per_sample):
        for split in jobs[number].splits:
            figures[k] |= _on(split, measure.summary(Values(sheet, number, split, measure, work)))
    for k, entry, work in planned:
        if isinstance(entry, ModelMeasure):
            figures[k] |= _on(entry.splits[0], entry.function(work))
    return figures


def works_of(catalog: Catalog, subject: Subject, request: Request) -> Iterator[tuple[Measure | ModelMeasure, Work]]:
    pair = subject.pair
    for entry in subject.entries:
        if not isinstance(entry, Measure | ModelMeasure) or {*subject.splits, WHOLE}.isdisjoint(entry.splits):
            continue
        if sides := entry.needs(catalog, pair, request):
            members = np.ones((1, sides[0].size), bool)
            if subject.members is not None:
                members = subject.members[:, positions_in(pair.unlearned.model_ids, sides[0].model_ids)]
            yield entry, Work(catalog, request, sides, pair.forget_set, members)


def with_derived(own: Figures, oracles: Figures, entries: Sequence[Entry]) -> Figures:
    figures = dict(own)
    for entry in entries:
        if isinstance(entry, Derived):
            try:
                with np.errstate(divide="ignore", invalid="ignore"):
                    figures |= _on(entry.splits[0], dict.fromkeys(entry.figures, entry.function(own, oracles)))
            except KeyError:
                continue
    return figures


def _on(split: str, figures: Mapping[str, Doubles | float]) -> Figures:
    return {(split, name): np.atleast_1d(value) for name, value in figures.items()}
