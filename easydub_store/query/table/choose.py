"""The best of a family's settings. It is picked on some models and reported on others, since picking flatters."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from easydub_store._base.messages import StoreError, id_ranges, plural, some, warn
from easydub_store.query.pairs import Pair
from easydub_store.query.table.columns import COLUMNS, MEMORY_LEFT, TableRequest
from easydub_store.query.table.leaderboard import leaderboards_of, method_keys, method_pairs, with_do_nothing
from easydub_store.query.table.ranking import Leaderboard, ranked
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import REFERENCES, EnsembleKey
from easydub_store.storage.selection import ALL, ModelIds, Numbers, as_ids
from easydub_store.storage.settings import family_of


class Choice(NamedTuple):
    family: str
    pairs: list[Pair]  # the chosen setting on each forget set, with the models that took no part in the choice
    sentence: str = ""


def choose(
    catalog: Catalog, request: TableRequest, choose_on: Numbers = None, report_on: Numbers = None
) -> list[Leaderboard]:
    """Make leaderboards of each family's best setting: on each forget set, or with `overall`, one for all of them."""
    choices = choices_in(catalog, request, as_ids("choose_on", choose_on), as_ids("report_on", report_on))
    families = {pair.key.method: choice.family for choice in choices for pair in choice.pairs}
    pairs = with_do_nothing(catalog, [pair for choice in choices for pair in choice.pairs], request)
    boards = []
    for board in leaderboards_of(catalog, pairs, request):
        rows = [replace(row, family=families.get(row.key.method, row.family)) for row in board.rows]
        made = [each for each in choices if each.sentence and board.forget_set in (None, each.pairs[0].forget_set)]
        boards.append(replace(board, rows=rows, choices=tuple(each.sentence for each in made)))
    return boards


def choices_in(
    catalog: Catalog, request: TableRequest, choose_on: ModelIds | None = None, report_on: ModelIds | None = None
) -> list[Choice]:
    """Choose a setting for each selected family: on each forget set, or with `overall`, once for them all."""
    names = _family_names(catalog, request)
    keys = [key for key in method_keys(catalog, replace(request, methods=(ALL,))) if key.method in names]
    families = defaultdict(list)
    for pair in method_pairs(catalog, keys, request):
        families[names[pair.key.method], None if request.overall else pair.forget_set].append(pair)
    if not families:
        raise StoreError("That selection has no method's models to choose among. `info` lists what the store holds.")
    return [_choice(catalog, family, pairs, request, choose_on, report_on) for (family, _), pairs in families.items()]


def _family_names(catalog: Catalog, request: TableRequest) -> dict[str, str]:
    """Map each selected method to its family. A glob makes one of names such as scrub_lr0.1 and scrub_lr1."""
    held = [method for method in catalog.methods() if method not in REFERENCES]
    with_settings = {family_of(method) for method in held if family_of(method) != method}
    names = {}
    for asked in request.methods or (ALL,):
        matched = replace(request, methods=(asked,)).methods_in(catalog)
        is_glob = asked != ALL and asked not in matched
        for method in held:
            family = family_of(method)
            if method in matched or family == asked:
                names[method] = asked if is_glob and family not in with_settings else family
    return names


def _choice(
    catalog: Catalog,
    family: str,
    pairs: list[Pair],
    request: TableRequest,
    choose_on: ModelIds | None,
    report_on: ModelIds | None,
) -> Choice:
    """Choose among a family's settings. With only one, it keeps all its models unless some were named."""
    n_settings = len({_setting(pair.key) for pair in pairs})
    if n_settings == 1 and choose_on is None and report_on is None:
        return Choice(family, pairs)
    single = [pair.key for pair in pairs if pair.unlearned.size == 1]
    if 0 < len(single) < len(pairs):
        warn(f"Left out {some(single, 3)}: one model cannot both choose a setting and report it.")
        others = [pair for pair in pairs if pair.key not in single]
        return _choice(catalog, family, others, request, choose_on, report_on)
    choosing, reporting = _halves(pairs, choose_on, report_on)
    if n_settings == 1:
        return Choice(family, reporting)
    best = _best(catalog, choosing, request)
    sentence = f"Chose {best} of {n_settings}, on models {id_ranges(choosing[0].unlearned.model_ids.tolist())}."
    return Choice(family, [pair for pair in reporting if _setting(pair.key) == _setting(best)], sentence)


def _setting(key: EnsembleKey) -> EnsembleKey:
    return key._replace(forget_set=None)


def _halves(pairs: list[Pair], choose_on: ModelIds | None, report_on: ModelIds | None) -> tuple[list[Pair], list[Pair]]:
    """Split each pair's models into those that choose and those that report."""
    sides = [pair.unlearned for pair in pairs]
    pools = [side.without(report_on or ()) if choose_on is None else side.only(choose_on) for side in sides]
    fewest = min(pool.size for pool in pools)  # every setting is tried on equally many
    count = fewest // 2 if choose_on is None and report_on is None else fewest
    choosing_pairs = []
    reporting_pairs = []
    for pair, side, pool in zip(pairs, sides, pools, strict=True):
        choosing = pool.lowest(count)
        reporting = side.without(choosing.model_ids.tolist()) if report_on is None else side.only(report_on)
        if shared := np.intersect1d(choosing.model_ids, reporting.model_ids).tolist():
            raise StoreError(f"`choose_on=` and `report_on=` share models {id_ranges(shared)}. Keep them apart.")
        if not reporting.size or not pool.size or side.size < 2:
            raise StoreError(
                f"{pair.key} has {plural(side.size, 'model')}, which leaves none to choose on or none to "
                "report on. Add more, or divide them otherwise with `choose_on=` and `report_on=`."
            )
        choosing_pairs.append(pair._replace(unlearned=choosing))
        reporting_pairs.append(pair._replace(unlearned=reporting))
    return choosing_pairs, reporting_pairs


def _best(catalog: Catalog, settings: list[Pair], request: TableRequest) -> EnsembleKey:
    """Return the setting that ranks first, by memory left if the models are too few for the default ranking."""
    by = request.ranking(catalog)
    [board] = leaderboards_of(catalog, settings, replace(request, columns=[by.name, MEMORY_LEFT]))
    if any(by.name in row.figures for row in board.rivals):
        return board.rows[0].key
    best = ranked(replace(board, ranking=COLUMNS[MEMORY_LEFT])).rows[0]
    models = plural(board.rows[0].n_models, "model")
    if request.rank_by or MEMORY_LEFT not in best.figures:
        raise StoreError(
            f"{best.key} and its rivals have no {by.name} on the {models} that choose. "
            "Name another figure with `rank_by=`."
        )
    warn(f"No setting has {by.name} on the {models} that choose, so memory_left chose {best.key}.")
    return best.key
