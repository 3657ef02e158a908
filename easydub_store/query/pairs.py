"""From a selection to the models that stand on each side of each comparison."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from easydub_store._base.errors import StoreError
from easydub_store._base.notices import hint, warn
from easydub_store._base.wording import some
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey
from easydub_store.storage.selection import ORIGINS, Selection, Side


class Pair(NamedTuple):
    """An ensemble and the oracles that it is scored against."""

    unlearned: Side
    oracle: Side
    forget_set: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.unlearned.size, self.oracle.size

    @property
    def key(self) -> EnsembleKey:
        """As results name it: pretrain too has the forget set that it is scored on."""
        return self.unlearned.key._replace(forget_set=self.forget_set)


def choose_pairs(catalog: Catalog, selection: Selection) -> list[Pair]:
    """By default pretrain, on every forget set that has oracles."""
    selection = replace(selection, methods=selection.methods or (PRETRAIN,))
    numbers = selection.forget_sets_in(catalog)
    if not selection.forget_sets:
        families = catalog.families()
        numbers = [number for number in numbers if (ORACLE, number) in families]
    if not numbers:
        raise StoreError(
            f"{catalog.where} has no oracles to score against. Bring them in with `build_store()` or `train_models()`."
        )
    for number in numbers:
        catalog.oracles(number)
    if ORACLE in selection.methods:
        raise StoreError(
            "The oracles cannot be scored against themselves. For what they score apart, use `floor='oracles'`."
        )
    has_several = len(set(selection.methods_in(catalog)) - {ORACLE}) > 1
    selection = replace(selection, forget_sets=tuple(numbers))
    keys = selection.ensembles_in(catalog, lambda method, _: method == PRETRAIN and has_several)
    scored = [(key, z) for z in numbers for key in keys if key.method != ORACLE and key.forget_set in (None, z)]
    if not scored:
        raise StoreError(f"Nothing in {catalog.where} matches that selection. `info` lists what it holds.")
    return pair_up(catalog, scored, selection)


def pair_up(catalog: Catalog, ensembles: Iterable[tuple[EnsembleKey, int]], selection: Selection) -> list[Pair]:
    """The lowest N model ids on both sides, N being `n_models` or else the smaller ensemble's size."""
    pairs = []
    for key, number in ensembles:
        models, oracles = selection.eligible(catalog, key), all_oracles(catalog, number, selection)
        n_models = selection.n_models or min(models.size, oracles.size)
        pairs.append(Pair(models.lowest(n_models), oracles.lowest(selection.n_oracles or n_models), number))
    if mixed := sorted({pair.forget_set for pair in pairs if len(origins_of(catalog, pair.oracle)) > 1}):
        warn(f"The oracles of forget set {some(mixed)} are of mixed origin. `origin='ingested'` keeps to one.")
    return pairs


def hint_at_unused_oracles(catalog: Catalog, pairs: list[Pair], selection: Selection) -> None:
    counts = {(pair.oracle.size, all_oracles(catalog, pair.forget_set, selection).size) for pair in pairs}
    if selection.n_oracles is None and (unused := [(used, held) for used, held in counts if used < held]):
        used, held = min(unused)
        hint(f"Using {used} of {held} oracles. `n_oracles={held}` uses them all and lowers the floor.")


def with_baselines(catalog: Catalog, pairs: list[Pair]) -> list[Pair]:
    """Adds pretrain at each forget set and pair of model counts: what doing nothing would score."""
    pretrain = all_pretrain(catalog)
    settings = {(pair.forget_set, pair.sizes): pair for pair in pairs}
    covered = {(pair.forget_set, pair.sizes) for pair in pairs if pair.key.method == PRETRAIN}
    baselines = []
    for pair in (pair for setting, pair in settings.items() if setting not in covered):
        count = pair.unlearned.size
        if pretrain and pretrain.size >= count:
            baselines.append(pair._replace(unlearned=pretrain.lowest(count)))
        else:
            warn(f"{catalog.where} has fewer than {count} pretrain models, so that count has no do-nothing score.")
    return pairs + baselines


def splits_held(catalog: Catalog, pairs: list[Pair], selection: Selection) -> list[tuple[str, ...]]:
    """For each pair, those of the selected splits that its method was added with."""
    splits = selection.splits_in(catalog)
    held = [tuple(split for split in splits if split in catalog.splits(pair.unlearned.key)) for pair in pairs]
    if not any(held):
        key = pairs[0].unlearned.key
        raise StoreError(f"{key} was added with only these splits: {some(catalog.splits(key))}.")
    return held


def all_oracles(catalog: Catalog, forget_set: int, selection: Selection) -> Side:
    oracles = selection.eligible(catalog, catalog.oracles(forget_set))
    if not oracles.size:
        raise StoreError(f"None of the oracles of forget set {forget_set} was {selection.origin}. Leave out `origin=`.")
    return oracles


def all_pretrain(catalog: Catalog) -> Side | None:
    if (PRETRAIN, None) not in catalog.families():
        return None
    key = catalog.find(PRETRAIN, None)
    return Side(key, catalog.model_ids(key))


def origins_of(catalog: Catalog, side: Side) -> list[str]:
    chosen = set(side.model_ids.tolist())
    return [origin for origin in ORIGINS if chosen.intersection(catalog.model_ids(side.key, origin=origin).tolist())]
