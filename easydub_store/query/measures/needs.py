"""The models that a measure takes from a pair, or None where there are too few. A pair may be two sets of oracles."""

from collections.abc import Callable

import numpy as np

from easydub_store.query.pairs import Pair, all_oracles, all_pretrain
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.selection import Selection, Side

Sides = tuple[Side, ...] | None
Needs = Callable[[Catalog, Pair, Selection], Sides]

_FEWEST_TO_FIT = 3  # models for a normal, with one held out


def both_sides(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    return pair.unlearned, pair.oracle


def enough_to_fit(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    return (pair.unlearned, pair.oracle) if min(pair.sizes) >= _FEWEST_TO_FIT else None


def targets_and_shadows(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    """Targets, non-members, and the shadows trained with and without the set. No model plays two parts.

    Methods start from the lowest pretrain ids, so pretrain's shadows are its highest. The oracles' are their lowest.
    """
    pretrain, oracles = all_pretrain(catalog), all_oracles(catalog, pair.forget_set, selection)
    if pretrain is None or (n_shadows := min(pretrain.size, oracles.size) // 2) < _FEWEST_TO_FIT:
        return None
    targets = pair.unlearned.take(slice(pretrain.size - n_shadows))
    spare = oracles.take(slice(n_shadows, None))
    if targets.key == oracles.key:
        targets, spare = spare.lowest(spare.size // 2), spare.take(slice(spare.size // 2, None))
    return targets, spare, pretrain.take(slice(-n_shadows, None)), oracles.lowest(n_shadows)


def predictions(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    return _with_logits(catalog, pair.unlearned)


def both_predictions(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    return _with_logits(catalog, pair.unlearned, pair.oracle)


def _with_logits(catalog: Catalog, *sides: Side) -> Sides:
    if not catalog.n_classes():
        return None
    found = [Side(key, np.intersect1d(ids, catalog.model_ids(key, "logits")), "correct") for key, ids, _ in sides]
    return tuple(found) if all(side.size for side in found) and (catalog.labels() >= 0).all() else None
