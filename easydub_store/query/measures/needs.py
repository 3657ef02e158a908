"""The models that a measure takes from a pair, or None where there are too few. A pair may be two sets of oracles."""

from collections.abc import Callable

import numpy as np

from easydub_store.metrics.gaussian_kl import FEWEST_MODELS, FEWEST_ORACLES
from easydub_store.query.pairs import Pair, all_oracles, all_pretrain
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import SPLITS
from easydub_store.storage.selection import Selection, Side

Sides = tuple[Side, ...] | None
Needs = Callable[[Catalog, Pair, Selection], Sides]

_FEWEST_TO_FIT = 3  # models for a normal, with one held out


def both_sides(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    return pair.unlearned, pair.oracle


def enough_to_hold_out(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    return (pair.unlearned, pair.oracle) if min(pair.sizes) >= _FEWEST_TO_FIT else None


def enough_for_normals(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    is_enough = pair.unlearned.size >= FEWEST_MODELS and pair.oracle.size >= FEWEST_ORACLES
    return (pair.unlearned, pair.oracle) if is_enough else None


def own_models(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    return (pair.unlearned,)


def every_split(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    return (pair.unlearned,) if catalog.splits(pair.unlearned.key) == SPLITS else None


def targets_and_references(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    """Targets, non-members, and the half of the oracles with the lowest ids. All need validation margins."""
    oracles = all_oracles(catalog, pair.forget_set, selection)
    sides = (*_attacked(pair.unlearned, oracles, oracles.size // 2), oracles.lowest(oracles.size // 2))
    return sides if "val" in catalog.splits(pair.unlearned.key) and all(side.size for side in sides) else None


def targets_and_shadows(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    """Targets, non-members, and the shadows trained with and without the set. No model plays two parts.

    Methods start from the lowest pretrain ids, so pretrain's shadows are its highest. The oracles' are their lowest.
    """
    pretrain, oracles = all_pretrain(catalog), all_oracles(catalog, pair.forget_set, selection)
    if pretrain is None or (n_shadows := min(pretrain.size, oracles.size) // 2) < _FEWEST_TO_FIT:
        return None
    targets = pair.unlearned.take(slice(pretrain.size - n_shadows))
    return *_attacked(targets, oracles, n_shadows), pretrain.take(slice(-n_shadows, None)), oracles.lowest(n_shadows)


def predictions(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    return _with_logits(catalog, pair.unlearned)


def both_predictions(catalog: Catalog, pair: Pair, selection: Selection) -> Sides:
    return _with_logits(catalog, pair.unlearned, pair.oracle)


def _attacked(targets: Side, oracles: Side, n_reserved: int) -> tuple[Side, Side]:
    """The targets, and as non-members the oracles that the attacker has not seen. Oracles as targets share those."""
    spare = oracles.take(slice(n_reserved, None))
    if targets.key != oracles.key:
        return targets, spare
    return spare.lowest(spare.size // 2), spare.take(slice(spare.size // 2, None))


def _with_logits(catalog: Catalog, *sides: Side) -> Sides:
    if not catalog.n_classes():
        return None
    found = [Side(key, np.intersect1d(ids, catalog.model_ids(key, "logits")), "correct") for key, ids, _ in sides]
    return tuple(found) if all(side.size for side in found) and (catalog.labels() >= 0).all() else None
