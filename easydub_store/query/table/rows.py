"""The table's rows: the methods, with doing nothing and retraining beside them."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.errors import StoreError
from easydub_store.metrics.jackknife import groups_of, standard_error
from easydub_store.query.measures.evaluate import Subject, evaluate, with_derived
from easydub_store.query.measures.measure import AVERAGE, Figures, Metric
from easydub_store.query.pairs import (
    Pair,
    advise_on_few_oracles,
    all_pretrain,
    choose_ensembles,
    disjoint_oracles,
    pair_up,
    splits_held,
)
from easydub_store.query.table.columns import ESTIMATES, schema_of
from easydub_store.query.table.concerns import concerns, is_saturated
from easydub_store.query.table.gaps import explain_gaps
from easydub_store.query.table.ranking import Row, ranked
from easydub_store.query.table.request import TableRequest
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey
from easydub_store.storage.selection import ALL
from easydub_store.storage.settings import as_json, family_of


def paper_table(catalog: Catalog, request: TableRequest) -> pa.Table:
    pairs = table_pairs(catalog, request)
    if request.ranking(catalog).depends_on_counts:
        advise_on_few_oracles(pairs, request)
    return tabulate_pairs(catalog, pairs, request)


def table_pairs(catalog: Catalog, request: TableRequest) -> list[Pair]:
    """The methods on each forget set, and pretrain at the count that most of them have."""
    named = tuple(method for method in request.methods if method != ORACLE)  # which always has its row
    ensembles = choose_ensembles(catalog, replace(request, methods=named or (ALL,)))
    methods = pair_up(catalog, [each for each in ensembles if each[0].method != PRETRAIN], request)
    covered = {pair.forget_set for pair in methods}
    alone = pair_up(catalog, [each for each in ensembles if each[1] not in covered], request)
    return with_do_nothing(catalog, methods, request) + alone


def with_do_nothing(catalog: Catalog, methods: list[Pair], request: TableRequest) -> list[Pair]:
    if (pretrain := all_pretrain(catalog)) is None:
        return methods
    with suppress(StoreError):  # the ids that `models` names are the methods', and pretrain need not have them
        pretrain = request.eligible(catalog, pretrain.key)
    typical = _typical(methods).values()
    return methods + [pair._replace(unlearned=pretrain.take(slice(pair.unlearned.size))) for pair in typical]


def tabulate_pairs(catalog: Catalog, pairs: list[Pair], request: TableRequest) -> pa.Table:
    rows = ranked(rows_of(catalog, pairs, request), request.ranking(catalog))
    explain_gaps(catalog, rows, request, min(pair.unlearned.size for pair in pairs))
    return as_table(catalog, rows, request)


def as_table(catalog: Catalog, rows: list[Row], request: TableRequest) -> pa.Table:
    ranking = request.ranking(catalog)
    common = {"rank_by": ranking.name, "per": request.per, "variant": request.variant, "version": catalog.version}
    records = [row.as_dict() | _settings(catalog, row.pair.unlearned.key) | common for row in rows]
    return arrow.from_rows(records, schema_of(request.estimates(catalog)))


def rows_of(catalog: Catalog, pairs: list[Pair], request: TableRequest) -> list[Row]:
    """One for each pair that has a selected split, and one of the oracles for each forget set. None is ranked yet."""
    metrics, splits = request.metrics(catalog), request.splits_in(catalog)
    distances = [metric for metric in metrics if AVERAGE in metric.splits]
    others = [metric for metric in metrics if metric not in distances]

    def subject(pair: Pair, held: tuple[str, ...] = splits, these: list[Metric] = metrics) -> Subject:
        return Subject(pair, held, these, groups_of(pair.unlearned.size))

    held = splits_held(catalog, pairs, request)
    methods = [subject(pair, its_splits) for pair, its_splits in zip(pairs, held, strict=True) if its_splits]
    # Oracles cannot be scored against themselves, so their distances come from some of them against the others.
    typical = _typical([each.pair for each in methods])
    whole = {z: subject(pair._replace(unlearned=pair.oracle), these=others) for z, pair in typical.items()}
    dealt = {z: disjoint_oracles(catalog, pair, request) for z, pair in typical.items()}
    apart = {z: subject(pair, these=distances) for z, pair in dealt.items() if pair}
    figures = iter(evaluate(catalog, [*methods, *whole.values(), *apart.values()], request))
    of_methods = [(each.pair, next(figures)) for each in methods]
    of_oracles = {z: next(figures) for z in whole}
    references = {z: {name: value[:1] for name, value in found.items()} for z, found in of_oracles.items()}
    for z in apart:
        of_oracles[z] |= next(figures)

    do_nothing = {(pair.forget_set, pair.sizes): found for pair, found in of_methods if pair.key.method == PRETRAIN}
    rows = []
    for pair, found in of_methods:
        found = with_derived(_with_averages(catalog, found), references[pair.forget_set], metrics)
        baseline = do_nothing.get((pair.forget_set, pair.sizes), {})
        warnings = concerns(catalog, pair, found, baseline, request)
        rows.append(Row(pair, _estimates(found), warnings, is_saturated(found)))
    for z, found in of_oracles.items():
        found = with_derived(references[z], references[z], metrics) | _with_averages(catalog, found)
        rows.append(Row(dealt[z] or whole[z].pair, _estimates(found)))
    return rows


def _settings(catalog: Catalog, key: EnsembleKey) -> dict[str, str]:
    return {"family": family_of(key.method), "params": as_json(catalog.params(key))}


def _typical(pairs: list[Pair]) -> dict[int, Pair]:
    """For each forget set, a pair with the counts that most have; of several such, the largest."""
    tally = Counter((pair.forget_set, pair.sizes) for pair in pairs)
    return {pair.forget_set: pair for pair in sorted(pairs, key=lambda p: (tally[p.forget_set, p.sizes], p.sizes))}


def _with_averages(catalog: Catalog, figures: Figures) -> Figures:
    splits, averages = TableRequest().splits_in(catalog), {}
    for figure in (each.figure for each in ESTIMATES.values() if each.split == AVERAGE):
        if all((split, figure) in figures for split in splits):
            averages[AVERAGE, figure] = np.mean([figures[split, figure] for split in splits], axis=0)
    return figures | averages


def _estimates(figures: Figures) -> dict[str, float]:
    values = {}
    for estimate in ESTIMATES.values():
        if (by_group := figures.get((estimate.split, estimate.figure))) is not None:
            values[estimate.name] = float(by_group[0])
            if len(by_group[1:]) >= estimate.fewest_for_an_error:
                values[estimate.error] = standard_error(by_group)
    return {name: value for name, value in values.items() if np.isfinite(value)}
