"""The registry's measures, one row for each figure, beside what disjoint sets of oracles score on them."""

from collections.abc import Hashable, Iterator
from contextlib import suppress

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.notices import hint
from easydub_store.query.engine.runner import run_jobs
from easydub_store.query.engine.tasks import Job
from easydub_store.query.measures import DERIVED, MEASURES
from easydub_store.query.measures.measure import Figures, Measure, Values
from easydub_store.query.pairs import Pair, all_oracles, choose_pairs, splits_held
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import SPLITS
from easydub_store.storage.tables import KEY_FIELDS

_COUNTS = ("n_models", "n_oracles", "n_samples", "baseline_n_models", "baseline_n_oracles", "version")
SCHEMA = pa.schema(
    [
        *KEY_FIELDS,
        *((name, pa.string()) for name in ("split", "metric")),
        *((name, pa.float64()) for name in ("value", "oracle_value")),
        *((name, pa.int64()) for name in _COUNTS),
    ]
)

Subject = tuple[Pair, tuple[str, ...]]  # with the splits to measure


def audit(catalog: Catalog, request: Request) -> pa.Table:
    pairs = choose_pairs(catalog, request)
    subjects = [each for each in zip(pairs, splits_held(catalog, pairs, request), strict=True) if each[1]]
    baselines = [_oracle_pair(catalog, pair, request) for pair, _ in subjects]
    references = [(baseline, splits) for baseline, (_, splits) in zip(baselines, subjects, strict=True) if baseline]
    figures = _measure(catalog, subjects + references, request)
    rows = []
    for (pair, splits), baseline in zip(subjects, baselines, strict=True):
        oracles = figures[_identity(baseline, splits)] if baseline else {}
        own, expected = _with_derived(figures[_identity(pair, splits)], oracles), _with_derived(oracles, oracles)
        n_samples = {split: len(catalog.sample_ids(split, pair.forget_set)) for split in splits}
        for split, metric in sorted(own, key=lambda name: SPLITS.index(name[0])):
            counts = (*pair.sizes, n_samples[split], *(baseline.sizes if baseline else (0, 0)), catalog.version)
            row = pair.key._asdict() | dict(zip(_COUNTS, counts, strict=True)) | {"split": split, "metric": metric}
            rows.append(row | {"value": own[split, metric], "oracle_value": expected.get((split, metric))})
    sizes = [(pair.sizes, baseline.sizes) for (pair, _), baseline in zip(subjects, baselines, strict=True) if baseline]
    if short := next((theirs for ours, theirs in sizes if ours != theirs), None):
        hint(
            f"oracle_value is from {short[0]} oracles against {short[1]}. "
            f"`n_models={min(short)}` makes the counts equal."
        )
    return arrow.from_rows(rows, SCHEMA)


def jobs_of(catalog: Catalog, pair: Pair, splits: tuple[str, ...], request: Request) -> Iterator[tuple[Measure, Job]]:
    """The measures that the pair's models allow."""
    for measure in MEASURES:
        if set(splits) & set(measure.splits) and (sides := measure.needs(catalog, pair, request)):
            yield measure, measure.job(sides, pair.forget_set, splits)


def _measure(catalog: Catalog, subjects: list[Subject], request: Request) -> dict[Hashable, Figures]:
    distinct = {_identity(*subject): subject for subject in subjects}  # methods with equal counts share one baseline
    work = [(name, *found) for name, subject in distinct.items() for found in jobs_of(catalog, *subject, request)]
    sheet = run_jobs(catalog, [job for _, _, job in work], request.scheduler)
    figures: dict[Hashable, Figures] = {name: {} for name in distinct}
    for number, (name, measure, job) in enumerate(work):
        for split in job.splits:
            summary = measure.summary(Values(sheet, number, job, measure.columns), split)
            figures[name] |= {(split, figure): value for figure, value in zip(measure.figures, summary, strict=True)}
    return figures


def _identity(pair: Pair, splits: tuple[str, ...]) -> Hashable:
    return pair.key, pair.unlearned.model_ids.tobytes(), pair.oracle.model_ids.tobytes(), splits


def _oracle_pair(catalog: Catalog, pair: Pair, request: Request) -> Pair | None:
    """Disjoint oracles, at the pair's own counts where there are enough, and otherwise as near as they allow."""
    oracles = all_oracles(catalog, pair.forget_set, request)
    n_models, n_oracles = pair.sizes
    if n_models + n_oracles > oracles.size:
        n_models = min(n_models, oracles.size // 2)
        n_oracles = min(n_oracles, oracles.size - n_models)
    return Pair(oracles.take(slice(-n_models, None)), oracles.lowest(n_oracles), pair.forget_set) if n_models else None


def _with_derived(own: Figures, oracles: Figures) -> Figures:
    figures = dict(own)
    for derived in DERIVED:
        with suppress(KeyError, ZeroDivisionError):
            figures[derived.split, derived.name] = derived.function(own, oracles)
    return figures
