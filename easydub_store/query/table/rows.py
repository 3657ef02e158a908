"""Scoring a leaderboard's rows: one pass over the margins for the registry's figures, and then a judge's findings."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import numpy as np

from easydub_store._base.threads import n_cores, run_threads
from easydub_store.metrics.estimate import Reason
from easydub_store.metrics.figure import Figure, groups_of, jackknifed, mean_of
from easydub_store.metrics.floor import normal_floor
from easydub_store.metrics.shrinkage import N_BENCHMARK
from easydub_store.query.engine.units import SAMPLE
from easydub_store.query.evaluation import AVERAGE, Figures, Subject, evaluate, with_derived
from easydub_store.query.pairs import Pair, all_pretrain
from easydub_store.query.registry import KLOM_MEASURE, REGISTRY
from easydub_store.query.table.columns import AT_100, COLUMNS, MEMORY_LEFT, RAW_KLOM, TableRequest
from easydub_store.query.table.excerpts import Excerpts
from easydub_store.query.table.judge import Judge
from easydub_store.query.table.ranking import Concern, Row
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE
from easydub_store.storage.settings import family_of


class RowScorer:
    """Makes the rows of one request. `typical` has, for each forget set, a pair with most methods' counts."""

    def __init__(self, catalog: Catalog, request: TableRequest, typical: dict[int, Pair]) -> None:
        self._catalog = catalog
        self._request = request
        self._typical = typical
        self._wanted = request.figures_in(catalog)
        self._metrics = [metric for metric in REGISTRY if self._wanted.keys() & metric.figures]
        self._excerpts = Excerpts(catalog, request.per)
        self._cache = {} if request.row_cache is None else request.row_cache

    def rows(self, pairs: list[Pair]) -> list[Row]:
        """Return each pair's row. A pair with the oracles on both sides stands for retraining."""
        uncached = self._to_measure(pairs)
        measured = self._measured(uncached) if uncached else []
        for number in self._typical:  # one at a time, since judges hold margins
            rows = [row for row in measured if row.pair.forget_set == number]
            oracles = {row.n_oracles: row.pair.oracle for row in rows}
            judges = {n: Judge(self._excerpts, side, number, self._request.variant) for n, side in oracles.items()}
            for row in run_threads(partial(self._judged, judges), rows, n_cores()):
                self._cache[self._cache_key(row.pair)] = row
        return [self._cache[self._cache_key(pair)] for pair in pairs]

    def _cache_key(self, pair: Pair) -> Hashable:
        """Return all that a pair's row depends on."""
        n_models, n_oracles = self._typical[pair.forget_set].sizes
        ids = pair.unlearned.model_ids.tobytes(), pair.oracle.model_ids.tobytes()
        n_for_floor = n_models if pair.key.method == ORACLE else None
        return pair.key, ids, frozenset(self._wanted.items()), n_oracles, n_for_floor

    def _to_measure(self, pairs: list[Pair]) -> list[Pair]:
        """Return the pairs that have no row yet, and retraining on their sets, which their derived figures need."""
        unfinished = {pair.forget_set for pair in pairs if self._cache_key(pair) not in self._cache}
        pairs = [pair for pair in pairs if pair.forget_set in unfinished]
        return [pair for pair in pairs if pair.key.method == ORACLE or self._cache_key(pair) not in self._cache]

    def _measured(self, pairs: list[Pair]) -> list[Row]:
        """Make rows with the figures of one pass over the margins, which also keeps the excerpts for the judges."""
        pretrain = all_pretrain(self._catalog)
        sides = [(side, pair.forget_set) for pair in pairs for side in (pair.oracle, pretrain, pair.unlearned) if side]
        subjects = [*map(self._subject, pairs), *map(self._subject_at_100, pairs)]
        found = evaluate(self._catalog, subjects, self._request, partial(self._excerpts.taps, sides))
        measured, at_100 = found[: len(pairs)], found[len(pairs) :]

        oracles = {pair.forget_set: own for pair, own in zip(pairs, measured, strict=True) if pair.key.method == ORACLE}
        rows = []
        for pair, own, exact in zip(pairs, measured, at_100, strict=True):
            # A derived figure takes the oracles' as fixed, even in their own row.
            fixed = {name: values[:1] for name, values in oracles.get(pair.forget_set, {}).items()}
            figures = with_derived(fixed if pair.key.method == ORACLE else own, fixed, self._metrics) | own
            figures |= {(split, AT_100): p95 for (split, _), p95 in exact.items()}
            params = self._catalog.params(pair.unlearned.key)
            rows.append(Row(pair.key, pair, *pair.sizes, family_of(pair.key.method), params, _with_errors(figures)))
        return rows

    def _subject(self, pair: Pair) -> Subject:
        """Ask for the registry's figures, of all the pair's models and without each fold of them."""
        figures = self._wanted.keys() - {AT_100, MEMORY_LEFT, "cost"}
        asked = {split for figure in figures for split in self._wanted[figure]}
        splits = tuple(split for split in self._catalog.splits(pair.unlearned.key) if split in asked)
        has_distances = min(pair.sizes) > 1 and pair.key.method != ORACLE
        metrics = [metric for metric in self._metrics if has_distances or AVERAGE not in metric.splits]
        return Subject(pair, splits, metrics, groups_of(pair.unlearned.size))

    def _subject_at_100(self, pair: Pair) -> Subject:
        """Ask for the KLOM of the first 100 models a side, or for nothing if the pair has fewer."""
        first = Pair(pair.unlearned.take(slice(N_BENCHMARK)), pair.oracle.take(slice(N_BENCHMARK)), pair.forget_set)
        asked = self._wanted.get(AT_100, ())
        splits = tuple(split for split in self._catalog.splits(pair.unlearned.key) if split in asked)
        has_enough = min(pair.sizes) >= N_BENCHMARK and pair.key.method != ORACLE
        return Subject(first, splits, [KLOM_MEASURE] if has_enough else [])

    def _judged(self, judges: dict[int, Judge], row: Row) -> Row:
        """Add the findings of the judge that has the row's number of oracles, and then the averages over the splits."""
        judge = judges[row.n_oracles]
        row = self._as_retraining(judge, row) if row.key.method == ORACLE else self._as_method(judge, row)
        for name, column in COLUMNS.items():
            parts = [column.on(split).name for split in self._catalog.dataset.splits]
            if column.split == AVERAGE and all(part in row.figures for part in parts):
                row.figures[name] = mean_of([row.figures[part] for part in parts])
        return row

    def _as_method(self, judge: Judge, row: Row) -> Row:
        """Give a method's row its KLOM at 100, its memory left, its concerns and its p-value."""
        side = row.pair.unlearned
        excerpts = judge.read(side)
        figures = dict(row.figures)
        concerns = judge.concerns(side, excerpts)
        reasons = []
        estimable = excerpts if min(row.pair.sizes) > 1 else {}
        for split in self._wanted.get(AT_100, ()):
            name = f"{split}_{AT_100}"
            if name in figures:
                figures[name] = judge.estimators[split].with_error(excerpts[split].margins, figures[name].value)
            elif split in estimable:
                estimate = judge.estimate(side, excerpts, split)
                if isinstance(estimate, Reason):
                    reasons.append(estimate.value)
                else:
                    figures[name] = estimate
        if reasons:
            concerns[Concern.NO_ESTIMATE] = tuple(dict.fromkeys(reasons))
        if MEMORY_LEFT in self._wanted and (left := judge.memory_left(side, excerpts)):
            figures[MEMORY_LEFT] = left
        return replace(row, figures=figures, concerns=concerns, p_retrained=judge.p_retrained(excerpts))

    def _as_retraining(self, judge: Judge, row: Row) -> Row:
        """Give the oracles' row a perfect method's distances, since they cannot be scored against themselves."""
        number = row.pair.forget_set
        n_models = self._typical[number].unlearned.size
        figures = row.figures | {MEMORY_LEFT: Figure(0, 0)}
        # The simulation takes tokens as independent, which is too low a floor for sequences.
        has_raw_floor = n_models > 1 and self._request.per == SAMPLE
        if row.n_oracles > 1:
            for split in self._request.splits_in(self._catalog):
                figures[f"{split}_gaussian_kl"] = Figure(0, 0)
                if split in self._wanted.get(AT_100, ()):
                    figures[f"{split}_{AT_100}"] = judge.estimators[split].floor
                if split in self._wanted.get(RAW_KLOM, ()) and has_raw_floor:
                    n_samples = self._catalog.n_in(split, number)
                    floor = normal_floor(n_models, row.n_oracles, self._request.variant, n_samples)
                    figures[f"{split}_{RAW_KLOM}"] = Figure(floor.p95, (floor.high - floor.p95) / 2, is_estimate=True)
        return replace(row, n_models=n_models, figures=figures, p_retrained=1)


def _with_errors(found: Figures) -> dict[str, Figure]:
    """Give the registry's figures their errors. A p95 has none from two models, since one alone is at the ceiling."""
    figures = {}
    for name, column in COLUMNS.items():
        values = found.get((column.split, column.figure))
        if values is not None and np.isfinite(values[0]):
            has_too_few_folds = column.figure == RAW_KLOM and len(values[1:]) < 3
            figures[name] = jackknifed(values[:1] if has_too_few_folds else values)
    return figures
