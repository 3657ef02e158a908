"""Making leaderboards: the methods' rows on each forget set, with doing nothing and retraining beside them."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.messages import StoreError, hint, warn
from easydub_store.query.pairs import Pair, all_pretrain, choose_pairs, pair_up, splits_held
from easydub_store.query.table.columns import MEMORY_LEFT, RAW_KLOM, TableRequest, schema_of
from easydub_store.query.table.ranking import Leaderboard, Row, overall, ranked
from easydub_store.query.table.rows import RowScorer
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, REFERENCES, EnsembleKey
from easydub_store.storage.selection import ALL, Side
from easydub_store.storage.settings import as_json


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
        no_method = with_oracles.intersection(request.forget_sets_in(catalog)) - {pair.forget_set for pair in pairs}
        pairs += pair_up(catalog, [(catalog.find(PRETRAIN, None), number) for number in no_method], request)
    return pairs or choose_pairs(catalog, request)  # which says what the store lacks


def method_keys(catalog: Catalog, request: TableRequest) -> list[EnsembleKey]:
    """Return the selected ensembles, but for pretrain and the oracles."""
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
    """Add a pair for pretrain on each forget set. It has all its models, unless a figure needs equal counts."""
    if (pretrain := all_pretrain(catalog)) is None:
        return methods
    typical = _typical_pairs(methods).values()
    needs_equal_counts = request.floor == "oracles" or any(column.figure == RAW_KLOM for column in request.named())
    if not needs_equal_counts:
        return methods + [pair._replace(unlearned=pretrain) for pair in typical]
    with suppress(StoreError):  # the ids that `models` names are the methods', and pretrain need not have them
        pretrain = request.eligible(catalog, pretrain.key)
    return methods + [pair._replace(unlearned=pretrain.take(slice(pair.unlearned.size))) for pair in typical]


def _typical_pairs(pairs: list[Pair]) -> dict[int, Pair]:
    """Pick a pair on each forget set with the counts that most methods have, or the largest of several such."""
    tally = Counter((pair.forget_set, pair.sizes) for pair in pairs if pair.key.method != PRETRAIN)
    commonest_last = sorted(pairs, key=lambda pair: (tally[pair.forget_set, pair.sizes], pair.sizes))
    return {pair.forget_set: pair for pair in commonest_last}


def leaderboards_of(catalog: Catalog, pairs: list[Pair], request: TableRequest) -> list[Leaderboard]:
    """Make the leaderboards of given pairs, leaving out those that have none of the selected splits."""
    pairs = list(compress(pairs, splits_held(catalog, pairs, request)))
    typical = dict(sorted(_typical_pairs(pairs).items()))
    retraining = [pair._replace(unlearned=pair.oracle) for pair in typical.values() if pair.oracle.size]
    rows = RowScorer(catalog, request, typical).rows(pairs + retraining)
    ranking = request.ranking(catalog)
    columns = request.columns_in(catalog)
    boards = []
    for number in typical:
        on_set = [row for row in rows if row.pair.forget_set == number]
        boards.append(ranked(Leaderboard(number, on_set, ranking, columns, request, catalog.version)))
    return [overall(boards)] if request.overall else boards


def as_arrow(boards: list[Leaderboard]) -> pa.Table:
    """Return the rows as `Store.table` does, or as `Store.choose` does, with the family and its settings first."""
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
