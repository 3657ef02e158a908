"""Making leaderboards: the methods' rows on each forget set, with doing nothing and retraining beside them."""

from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import hint, warn
from easydub_store._base.threads import n_cores, run_threads
from easydub_store.metrics.estimate import N_BENCHMARK, Reason
from easydub_store.metrics.figure import Figure, groups_of, jackknifed, mean_of
from easydub_store.metrics.floor import normal_floor
from easydub_store.query.engine.units import SAMPLE
from easydub_store.query.evaluation import AVERAGE, Figures, Subject, evaluate, with_derived
from easydub_store.query.pairs import Pair, all_pretrain, choose_pairs, pair_up, splits_held
from easydub_store.query.registry import KLOM_MEASURE, REGISTRY
from easydub_store.query.table.columns import (
    AT_100,
    COLUMNS,
    MEMORY_LEFT,
    RAW_KLOM,
    TableRequest,
    WantedFigures,
    schema_of,
)
from easydub_store.query.table.excerpts import Excerpts
from easydub_store.query.table.judge import Judge
from easydub_store.query.table.ranking import Concern, Leaderboard, Row, overall, ranked
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, REFERENCES, EnsembleKey
from easydub_store.storage.selection import ALL, Side
from easydub_store.storage.settings import as_json, family_of


def leaderboards(catalog: Catalog, request: TableRequest) -> list[Leaderboard]:
    """Make a leaderboard for each forget set, or one over them all. Tables, reports and SQL all show these."""
    return leaderboards_of(catalog, table_pairs(catalog, request), request)


def table_pairs(catalog: Catalog, request: TableRequest) -> list[Pair]:
    """Pair the selected methods, and doing nothing, with the oracles of each forget set."""
    named = tuple(method for method in request.methods if method != ORACLE)  # which always has its row
    request = replace(request, methods=named or (ALL,))
    pairs = with_do_nothing(catalog, method_pairs(catalog, method_keys(catalog, request), request), request)
    if PRETRAIN in request.methods_in(catalog):
        with_oracles = set(catalog.sets_with_oracles())
        bare = with_oracles.intersection(request.forget_sets_in(catalog)) - {pair.forget_set for pair in pairs}
        pairs += pair_up(catalog, [(catalog.find(PRETRAIN, None), number) for number in bare], request)
    return pairs or choose_pairs(catalog, request)  # which says what the store lacks


def method_keys(catalog: Catalog, request: TableRequest) -> list[EnsembleKey]:
    keys = request.ensembles_in(catalog, lambda method, _: method in REFERENCES)
    return [key for key in keys if key.method not in REFERENCES]


def method_pairs(catalog: Catalog, keys: list[EnsembleKey], request: TableRequest) -> list[Pair]:
    """Pair methods with their oracles. On a forget set that has none, that side is empty."""
    with_oracles = catalog.sets_with_oracles()
    ensembles = [(key, key.forget_set) for key in keys if key.forget_set]
    pairs = pair_up(catalog, [(key, number) for key, number in ensembles if number in with_oracles], request)
    for key, number in ensembles:
        if number not in with_oracles:
            models = request.eligible(catalog, key)
            nobody = Side(EnsembleKey(ORACLE, number, None), np.arange(0))
            pairs.append(Pair(models.lowest(request.n_models or models.size), nobody, number))
    return pairs


def with_do_nothing(catalog: Catalog, methods: list[Pair], request: TableRequest) -> list[Pair]:
    """Add pretrain on each forget set: all its models, or the methods' count for a raw KLOM or a measured floor."""
    if (pretrain := all_pretrain(catalog)) is None:
        return methods
    typical = _typical(methods).values()
    if request.floor != "oracles" and all(column.figure != RAW_KLOM for column in request.named()):
        return methods + [pair._replace(unlearned=pretrain) for pair in typical]
    with suppress(StoreError):  # the ids that `models` names are the methods', and pretrain need not have them
        pretrain = request.eligible(catalog, pretrain.key)
    return methods + [pair._replace(unlearned=pretrain.take(slice(pair.unlearned.size))) for pair in typical]


def _typical(pairs: list[Pair]) -> dict[int, Pair]:
    """Pick a pair on each forget set with the counts that most methods have, or the largest of several such."""
    tally = Counter((pair.forget_set, pair.sizes) for pair in pairs if pair.key.method != PRETRAIN)
    return {pair.forget_set: pair for pair in sorted(pairs, key=lambda p: (tally[p.forget_set, p.sizes], p.sizes))}


def leaderboards_of(catalog: Catalog, pairs: list[Pair], request: TableRequest) -> list[Leaderboard]:
    """Make the leaderboards of given pairs, leaving out those that have none of the selected splits."""
    pairs = list(compress(pairs, splits_held(catalog, pairs, request)))
    typical = dict(sorted(_typical(pairs).items()))
    pairs += [pair._replace(unlearned=pair.oracle) for pair in typical.values() if pair.oracle.size]
    wanted = request.figures_in(catalog)
    known = {} if request.judged is None else request.judged

    def name_of(pair: Pair) -> Hashable:
        """All that a row depends on. Retraining's is at the usual number of models."""
        n_models, n_oracles = typical[pair.forget_set].sizes
        ids = pair.unlearned.model_ids.tobytes(), pair.oracle.model_ids.tobytes()
        return pair.key, ids, frozenset(wanted.items()), n_oracles, n_models if pair.key.method == ORACLE else None

    unfinished = {pair.forget_set for pair in pairs if name_of(pair) not in known}
    new = [p for p in pairs if p.forget_set in unfinished and (p.key.method == ORACLE or name_of(p) not in known)]
    excerpts = Excerpts(catalog, request.per)
    measured = _measure(excerpts, new, request, wanted) if new else []
    ranking = request.ranking(catalog)
    columns = request.columns_in(catalog)
    boards = []
    for number, usual in typical.items():
        rows = [row for row in measured if row.pair.forget_set == number]
        oracles = {row.n_oracles: row.pair.oracle for row in rows}
        judges = {count: Judge(excerpts, side, number, request.variant) for count, side in oracles.items()}
        rows = run_threads(partial(_completed, catalog, request, wanted, judges, usual.unlearned.size), rows, n_cores())
        known |= {name_of(row.pair): row for row in rows}
        rows = [known[name_of(pair)] for pair in pairs if pair.forget_set == number]
        boards.append(ranked(Leaderboard(number, rows, ranking, columns, request, catalog.version)))
    return [overall(boards)] if request.overall else boards


def _measure(excerpts: Excerpts, pairs: list[Pair], request: TableRequest, wanted: WantedFigures) -> list[Row]:
    """Make the one pass over the margins. Rows get the registry's figures, and KLOM at 100 if they have that many."""
    catalog = excerpts.catalog
    metrics = [metric for metric in REGISTRY if wanted.keys() & metric.figures]
    scored = {split for figure in wanted.keys() - {AT_100, MEMORY_LEFT, "cost"} for split in wanted[figure]}
    but_distances = [metric for metric in metrics if AVERAGE not in metric.splits]
    subjects, at_100 = [], []
    for pair in pairs:
        held = catalog.splits(pair.unlearned.key)
        splits, exact_splits = (tuple(s for s in held if s in asked) for asked in (scored, wanted.get(AT_100, ())))
        has_distances = min(pair.sizes) > 1 and pair.key.method != ORACLE
        subjects.append(Subject(pair, splits, metrics if has_distances else but_distances, groups_of(pair.sizes[0])))
        first = Pair(pair.unlearned.take(slice(N_BENCHMARK)), pair.oracle.take(slice(N_BENCHMARK)), pair.forget_set)
        is_exact = has_distances and min(pair.sizes) >= N_BENCHMARK
        at_100.append(Subject(first, exact_splits, [KLOM_MEASURE] if is_exact else []))
    pretrain = all_pretrain(catalog)
    judged = [(side, pair.forget_set) for pair in pairs for side in (pair.oracle, pretrain, pair.unlearned) if side]
    everything = evaluate(catalog, subjects + at_100, request, partial(excerpts.taps, judged))
    found, exact = everything[: len(pairs)], everything[len(pairs) :]

    of_oracles = {pair.forget_set: own for pair, own in zip(pairs, found, strict=True) if pair.key.method == ORACLE}
    rows = []
    for pair, own, p95s in zip(pairs, found, exact, strict=True):
        # A derived figure takes the oracles' as fixed, even in their own row.
        fixed = {name: values[:1] for name, values in of_oracles.get(pair.forget_set, {}).items()}
        derived = with_derived(fixed if pair.key.method == ORACLE else own, fixed, metrics)
        figures = _with_errors(derived | own | {(split, AT_100): p95 for (split, _), p95 in p95s.items()})
        family = family_of(pair.key.method)
        params = catalog.params(pair.unlearned.key)
        rows.append(Row(pair.key, pair, *pair.sizes, family, params, figures))
    return rows


def _with_errors(found: Figures) -> dict[str, Figure]:
    """Give the registry's figures their errors. A p95 has none from two models, since one alone is at the ceiling."""
    figures = {}
    for name, column in COLUMNS.items():
        values = found.get((column.split, column.figure))
        if values is not None and np.isfinite(values[0]):
            figures[name] = jackknifed(values[:1] if column.figure == RAW_KLOM and len(values[1:]) < 3 else values)
    return figures


def _completed(
    catalog: Catalog, request: TableRequest, wanted: WantedFigures, judges: dict[int, Judge], n_usual: int, row: Row
) -> Row:
    """Add a judge's findings to a row, and the averages over the splits. Most methods have `n_usual` models."""
    if row.key.method == ORACLE:
        row = _retraining(catalog, request, wanted, judges[row.n_oracles], replace(row, n_models=n_usual))
    else:
        row = _judged(wanted, judges[row.n_oracles], row)
    for name, column in COLUMNS.items():
        parts = [column.on(split).name for split in catalog.dataset.splits]
        if column.split == AVERAGE and all(part in row.figures for part in parts):
            row.figures[name] = mean_of([row.figures[part] for part in parts])
    return row


def _judged(wanted: WantedFigures, judge: Judge, row: Row) -> Row:
    side = row.pair.unlearned
    figures = dict(row.figures)
    own = judge.read(side)
    concerns = judge.concerns(side, own)
    p_retrained = judge.p_retrained(own)
    reasons = []
    if min(row.pair.sizes) > 1:
        for split in wanted.get(AT_100, ()):
            name = f"{split}_{AT_100}"
            if name in figures:
                figures[name] = judge.estimators[split].with_error(own[split].margins, figures[name].value)
            elif split in own:
                found = judge.estimate(side, own, split)
                if isinstance(found, Reason):
                    reasons.append(found.value)
                else:
                    figures[name] = found
    if reasons:
        concerns[Concern.NO_ESTIMATE] = tuple(dict.fromkeys(reasons))
    if MEMORY_LEFT in wanted and (left := judge.memory_left(side, own)):
        figures[MEMORY_LEFT] = left
    return replace(row, figures=figures, concerns=concerns, p_retrained=p_retrained)


def _retraining(catalog: Catalog, request: TableRequest, wanted: WantedFigures, judge: Judge, row: Row) -> Row:
    """Give the oracles' row a perfect method's distances, since they cannot be scored against themselves."""
    figures = row.figures | {MEMORY_LEFT: Figure(0, 0)}
    if row.n_oracles > 1:
        for split in request.splits_in(catalog):
            figures[f"{split}_gaussian_kl"] = Figure(0, 0)
            if split in wanted.get(AT_100, ()):
                figures[f"{split}_{AT_100}"] = judge.estimators[split].floor
            # The simulation takes tokens as independent, which is too low a floor for sequences.
            if split in wanted.get(RAW_KLOM, ()) and row.n_models > 1 and request.per == SAMPLE:
                floor = normal_floor(
                    row.n_models, row.n_oracles, request.variant, catalog.n_in(split, row.pair.forget_set)
                )
                figures[f"{split}_{RAW_KLOM}"] = Figure(floor.p95, (floor.high - floor.p95) / 2, is_estimate=True)
    return replace(row, figures=figures, p_retrained=1)


def as_arrow(boards: list[Leaderboard]) -> pa.Table:
    """Return the rows as `Store.table` does. `choose` puts the family and its settings first."""
    records = [_record(row, board) for board in boards for row in board.rows]
    table = arrow.from_rows(records, schema_of(boards[0].columns))
    first = ["family", "params"] if boards[0].is_choice else []
    return table.select(list(dict.fromkeys(first + table.column_names)))


def _record(row: Row, board: Leaderboard) -> dict[str, Any]:
    record = row.key._asdict() | {"n_models": row.n_models, "n_oracles": row.n_oracles}
    record |= {"rank": row.rank, "tied_with_best": row.tied_with_best, "warnings": row.warnings}
    for name, figure in row.figures.items():
        record |= {name: figure.value, f"{name}_se": figure.error}
    record |= {"family": row.family, "params": as_json(row.params), "rank_by": board.ranking.name}
    record |= {"per": board.request.per, "variant": board.request.variant, "version": board.version}
    return record | {"is_estimate": row.is_estimate, "p_retrained": row.p_retrained, "n_forget_sets": row.n_forget_sets}


def explained(catalog: Catalog, boards: list[Leaderboard]) -> list[Leaderboard]:
    """Tell the user what was chosen, and why a ranking or a figure that they named is lacking."""
    by = boards[0].ranking
    methods = [row for board in boards for row in board.methods]
    for board in boards:
        for sentence in board.choices or ():
            hint(sentence)
    if not any(by.name in row.figures for row in methods):
        other = "`rank_by='memory_left'`" if any(MEMORY_LEFT in row.figures for row in methods) else "`rank_by=`"
        cause = f"No method has {by.name}, so none is ranked. It needs {by.needs}."
        warn(" ".join([cause, f"Name another figure with {other}.", *catalog.missing()]))
    for column in boards[0].request.named():
        if column.name != by.name and not any(column.name in row.figures for row in methods):
            hint(f"No method has {column.name}. It needs {column.needs}.")
    return boards
