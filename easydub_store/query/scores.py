"""KLOM of whole ensembles: a summary row for each split, with the floor beside it, and the per-sample scores."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base import arrow, display
from easydub_store._base.arrays import Doubles, Floats
from easydub_store._base.arrow import pa
from easydub_store._base.messages import StoreError, hint, some, warn
from easydub_store._base.threads import cached_property
from easydub_store.metrics import floor
from easydub_store.metrics.floor import Floor
from easydub_store.metrics.klom import score_groups, warn_of_flagged
from easydub_store.query.batches import schema_of
from easydub_store.query.engine.results import GroupKey, Results, Summary, on_first_units, run_jobs
from easydub_store.query.engine.tasks import Job
from easydub_store.query.engine.units import SEQUENCE, Group, Units
from easydub_store.query.pairs import Pair, advise_on_counts, all_oracles, choose_pairs, splits_held
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey

KLOM, FLAGGED = 0, -1  # among the rows of a KLOM job

_FIGURES = ("mean", "p50", "p95", "p99", "floor_p95", "floor_high")
SCORE_COLUMNS = (*EnsembleKey._fields, "split", "n_models", "n_oracles", "n_samples", *_FIGURES, "n_flagged")
_COLUMNS = (*SCORE_COLUMNS, "variant", "version")
_NAMES_TAKEN = (*_COLUMNS, "per")
_PERCENTS = {"p50": 50, "p95": 95, "p99": 99}

_MOST_POOLED = 2**19  # units behind a measured floor
_MOST_PERMUTED = 2**22  # samples of all its permutations together, but for the first
_SMALL_GROUP = 100  # how few units to allow for, since the groups' sizes are not known before they are scored

SummaryRow = dict[str, Any]
_FloorSetting = tuple[int, tuple[int, int], str]  # a forget set, the numbers of models and oracles, and a split


def klom_rows(members: NDArray[np.bool_], variant: str, unlearned: Floats, oracle: Floats) -> Doubles:
    """Return each subset's scores, and last, which samples are flagged for the whole ensemble."""
    scores = score_groups(unlearned, oracle, variant, members)
    return np.concatenate([scores.klom, scores.flagged[:1]])


class ScoreDetails(NamedTuple):
    """The pairs, results and summary rows behind some scores, from which reports and plots are drawn."""

    catalog: Catalog
    request: Request
    pairs: list[Pair]
    results: Results  # whose first jobs are the pairs'
    rows: list[tuple[int, SummaryRow]]  # of the summary, each after its pair's number

    @property
    def scored(self) -> dict[tuple[int, str], EnsembleKey]:
        """The ensemble of each job and split."""
        return {(job, row["split"]): self.pairs[job].key for job, row in self.rows}


class Scores:
    """The result of `Store.klom` and `Store.score`."""

    def __init__(self, details: ScoreDetails) -> None:
        self._details = details
        self._rows = [row for _, row in details.rows]

    @cached_property
    def summary(self) -> pa.Table:
        """One row for each ensemble and split, and with `by`, for each value of that column."""
        units = self._details.results.units
        schema = schema_of(*_COLUMNS, "per") if units.per == SEQUENCE else schema_of(*_COLUMNS)
        return arrow.from_rows(self._rows, with_group_column(schema, units, _NAMES_TAKEN))

    @cached_property
    def per_sample(self) -> pa.Table:
        """One row for each ensemble and sample, or with `per="sequence"`, for each sequence."""
        from easydub_store.query import per_sample

        return per_sample.table(self._details.results, self._details.scored)

    def write_per_sample(self, path: str | os.PathLike[str]) -> None:
        """Write `per_sample` to a file, without holding it in memory.

        Args:
            path: A path or URL, whose suffix chooses Parquet, CSV, TSV, JSON, JSON lines or Arrow. One that ends in
                "/" becomes a folder of Parquet files, which are written in parallel.
        """
        from easydub_store.query import per_sample

        try:
            per_sample.write(self._details.results, self._details.scored, path)
        finally:
            self._details.results.executor.disconnect()

    def __repr__(self) -> str:
        if not self._rows:
            return "No scores, since there are no oracles to score against."
        headings = _headings(self._rows)
        cells = [[row[name] for name in headings] for row in self._rows]
        return display.in_columns(list(headings.values()), cells) + _legend(self._rows[0])

    def _repr_html_(self) -> str:
        return display.as_html(for_reading(self.summary), _legend(self._rows[0])) if self._rows else repr(self)


def details_of(scores: Scores) -> ScoreDetails:
    """Return what stands behind some scores. It is a function so as to stay out of the class's public interface."""
    return scores._details  # noqa: SLF001


def score_stored(catalog: Catalog, request: Request) -> Scores:
    pairs = choose_pairs(catalog, request)
    scores = score_pairs(catalog, pairs, request)
    advise_on_counts(catalog, pairs, request)
    return scores


def score_pairs(catalog: Catalog, pairs: list[Pair], request: Request) -> Scores:
    """Score each pair on the selected splits that it has, and measure any floors in the same pass."""
    held = splits_held(catalog, pairs, request)
    jobs = [_klom_job(pair, splits, request.variant) for pair, splits in zip(pairs, held, strict=True)]
    floor_jobs: dict[_FloorSetting, int] = {}
    if request.floor == "oracles":
        settings = {(pair.forget_set, pair.sizes, s): pair for pair in pairs for s in request.splits_in(catalog)}
        floor_jobs = {setting: number for number, setting in enumerate(settings, len(jobs))}
        jobs += [_floor_job(catalog, pair, split, request) for (_, _, split), pair in settings.items()]
    results = run_jobs(catalog, jobs, request.scheduler, request.per, request.by)
    measured = _measured_floors(results, floor_jobs)
    results.executor.disconnect()

    common = {"variant": request.variant, "version": catalog.version}
    if request.per == SEQUENCE:
        common |= {"per": SEQUENCE}
    rows: list[tuple[int, SummaryRow]] = []
    for job, pair in enumerate(pairs):
        for split in held[job]:
            for group in results.groups(job, split):
                summary = results.summary(job, split, group)
                setting = pair.forget_set, pair.sizes, split
                noise = measured[setting, group] if floor_jobs else simulated_floor(summary, pair.sizes, request)
                grouped = {} if request.by is None else {_group_name(request.by, _NAMES_TAKEN): group}
                rows.append((job, _row(pair, split, summary, noise) | common | grouped))
    _warn_of_limits(pairs, rows, request)
    return Scores(ScoreDetails(catalog, request, pairs, results, rows))


def simulated_floor(summary: Summary, sizes: tuple[int, int], request: Request) -> Floor:
    """Return the floor of units like the summary's, at these numbers of models and oracles."""
    if request.per == SEQUENCE:
        return floor.normal_floor_of_means(*sizes, request.variant, tuple(sorted(summary.lengths.items())))
    return floor.normal_floor(*sizes, request.variant, summary.n_units)


def with_group_column(schema: pa.Schema, units: Units, taken: Iterable[str]) -> pa.Schema:
    """Add the `by` column, if there is one, under a name that is not taken."""
    if units.by is None:
        return schema
    return schema.append(units.catalog.samples.schema.field(units.by).with_name(_group_name(units.by, taken)))


def for_reading(summary: pa.Table) -> pa.Table:
    """Keep the few columns of a summary that a reader needs."""
    headings = _headings(summary.to_pylist())
    return summary.select(list(headings)).rename_columns(list(headings.values()))


def _klom_job(pair: Pair, splits: tuple[str, ...], variant: str) -> Job:
    """Plan a pair's KLOM. Unlike the registry's entry, it has three percentiles and runs on any number of models."""
    measure = partial(klom_rows, np.ones((1, pair.unlearned.size), bool), variant)
    percents = tuple(_PERCENTS.values())
    return Job(pair.sides, pair.forget_set, splits, measure, n_rows=2, n_ranked=1, percents=percents)


def _floor_job(catalog: Catalog, pair: Pair, split: str, request: Request) -> Job:
    """Plan the scores of some oracles against others, permuted as often as a small split needs."""
    oracles = all_oracles(catalog, pair.forget_set, request)
    n_models, n_oracles = pair.sizes
    if n_models + n_oracles > oracles.size:
        fewer = f"`n_models={max(1, oracles.size // 2)}`"
        if not request.matches_oracles_to_models and n_models < oracles.size:
            fewer = f"`n_oracles={oracles.size - n_models}`"
        raise StoreError(
            f"`floor='oracles'` needs {n_models} + {n_oracles} disjoint oracles, but forget set {pair.forget_set} has "
            f"{oracles.size}. Use `floor='normal'`, or {fewer}."
        )
    n_samples = n_units = catalog.n_in(split, pair.forget_set)
    if request.per == SEQUENCE:
        n_units = max(1, n_samples * (len(catalog.samples.offsets) - 1) // catalog.dataset.n_samples)
    if request.by is not None:
        n_units = min(n_units, _SMALL_GROUP)
    n_rows = min(floor.permutations_needed(n_units), max(1, _MOST_PERMUTED // n_samples))
    measure = partial(floor.disjoint_oracle_scores, n_models=n_models, variant=request.variant, n_permutations=n_rows)
    return Job((oracles.lowest(n_models + n_oracles),), pair.forget_set, (split,), measure, n_rows)


def _measured_floors(results: Results, jobs: dict[_FloorSetting, int]) -> dict[tuple[_FloorSetting, Group], Floor]:
    floors = {}
    for setting, job in jobs.items():
        [split] = results.jobs[job].splits
        rows = range(results.jobs[job].n_rows)
        for group in results.groups(job, split):
            n_units = results.summary(job, split, group).n_units
            pool = partial(_pooled_floor, n_units)
            floors[setting, group] = on_first_units(GroupKey(job, split, group), rows, min(n_units, _MOST_POOLED), pool)
    return dict(zip(floors, results.aggregate(list(floors.values())), strict=True))


def _pooled_floor(n_units: int, scores: Doubles) -> Floor:
    return floor.floor_of(np.sort(scores, axis=None), n_units)


def _row(pair: Pair, split: str, summary: Summary, noise: Floor) -> SummaryRow:
    row = pair.key._asdict() | {"split": split, "n_models": pair.unlearned.size, "n_oracles": pair.oracle.size}
    row |= {"n_samples": summary.n_units, "n_flagged": int(summary.n_nonzero[FLAGGED])}
    scores = dict(zip(_PERCENTS, summary.percentiles[KLOM].tolist(), strict=True))
    scores |= {"mean": float(summary.means[KLOM]), "floor_p95": noise.p95, "floor_high": noise.high}
    return row | (scores if pair.has_klom else dict.fromkeys(scores))


def _warn_of_limits(pairs: list[Pair], rows: list[tuple[int, SummaryRow]], request: Request) -> None:
    if request.by is not None and all(row[_group_name(request.by, _NAMES_TAKEN)] is None for _, row in rows):
        warn(f"None of these samples has a value for {request.by!r}. Give them one with `annotate()`.")
    if request.per == SEQUENCE and request.floor == "normal":
        hint("The simulated floor takes tokens as independent, so it can be too low. `floor='oracles'` measures it.")
    if lone := [pair.key for pair in pairs if not pair.has_klom]:
        warn(
            f"KLOM is left empty for {some(lone)}: one model against one oracle scores 0 or the ceiling, whatever "
            "their margins. Use more oracles, or see `table` for memory_left, which needs only one."
        )
    warn_of_flagged(sum(row["n_flagged"] for job, row in rows if pairs[job].has_klom), request.per)


def _group_name(by: str, taken: Iterable[str]) -> str:
    return f"by_{by}" if by in taken else by


def _headings(rows: list[SummaryRow]) -> dict[str, str]:
    """Return the heading of each column that a reader needs."""
    ensembles = {(row["method"], row["forget_set"], row["epoch"]) for row in rows}
    shown = {
        "epoch": len(ensembles) > len({key[:2] for key in ensembles}),
        "n_oracles": any(row["n_models"] != row["n_oracles"] for row in rows),
        "n_flagged": any(row["n_flagged"] for row in rows),
        **dict.fromkeys(["p50", "p99", "variant", "version"], False),
    }
    names = [name for name in _COLUMNS if shown.get(name, True)]
    after_split = names.index("split") + 1
    names[after_split:after_split] = [name for name in rows[0] if name not in _NAMES_TAKEN]
    renamed = {"n_samples": "n_sequences"} if "per" in rows[0] else {}
    return {name: renamed.get(name, name) for name in names}


def _legend(row: SummaryRow) -> str:
    source = f"store version {row['version']}" if row["version"] else "a raw tree"
    averaged = ", averaged over each sequence," if "per" in row else ""
    return (
        f"\nKLOM ({row['variant']}){averaged} from {source}. Lower is better; a p95 under floor_high is within noise."
    )
