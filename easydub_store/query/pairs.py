"""Choosing the models, and the oracles, on the two sides of each score that a selection asks for."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from easydub_store._base.messages import StoreError, hint, some, warn
from easydub_store.query.engine.units import SAMPLE
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey
from easydub_store.storage.selection import ORIGINS, Selection, Side

_FEW_ORACLES = 10  # at which a perfect method scores 8.5 of KLOM's 11.5


class Pair(NamedTuple):
    """An ensemble and the oracles that it is scored against."""

    unlearned: Side
    oracle: Side
    forget_set: int

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.unlearned, self.oracle

    @property
    def sizes(self) -> tuple[int, int]:
        return self.unlearned.size, self.oracle.size

    @property
    def has_klom(self) -> bool:
        """Whether KLOM can measure anything. Of only two margins, the larger falls in no bin."""
        return self.sizes != (1, 1)

    @property
    def key(self) -> EnsembleKey:
        """The ensemble as results name it: pretrain too has the forget set that it is scored on."""
        return self.unlearned.key._replace(forget_set=self.forget_set)


def choose_pairs(catalog: Catalog, selection: Selection) -> list[Pair]:
    return pair_up(catalog, choose_ensembles(catalog, selection), selection)


def choose_ensembles(catalog: Catalog, selection: Selection) -> list[tuple[EnsembleKey, int]]:
    """Return each ensemble to score, with its forget set: by default pretrain, on every set that has oracles."""
    selection = replace(selection, methods=selection.methods or (PRETRAIN,))
    numbers = selection.forget_sets_in(catalog) if selection.forget_sets else catalog.sets_with_oracles()
    if not numbers:
        raise catalog.lacks("oracles to score against")
    for number in numbers:
        catalog.oracles(number)  # says which set lacks them
    if ORACLE in selection.methods:
        raise StoreError(
            "The oracles cannot be scored against themselves. For what they score apart, use `floor='oracles'`."
        )
    has_several = len(set(selection.methods_in(catalog)) - {ORACLE}) > 1
    selection = replace(selection, forget_sets=tuple(numbers))
    keys = selection.ensembles_in(catalog, lambda method, _: method == PRETRAIN and has_several)
    scored = [(key, z) for z in numbers for key in keys if key.method != ORACLE and key.forget_set in (None, z)]
    if catalog.methods() == [ORACLE]:
        raise catalog.lacks("method to score yet")
    if not scored:
        raise StoreError(f"Nothing in {catalog.where} matches that selection. `info` lists what it holds.")
    return scored


def pair_up(catalog: Catalog, ensembles: Iterable[tuple[EnsembleKey, int]], selection: Selection) -> list[Pair]:
    """Pair each ensemble with its oracles, taking the lowest of the eligible ids on both sides."""
    pairs = []
    for key, number in ensembles:
        models = selection.eligible(catalog, key)
        oracles = all_oracles(catalog, number, selection)
        n_models, n_oracles = selection.counts(models, oracles)
        pairs.append(Pair(models.lowest(n_models), oracles.lowest(n_oracles), number))
    if mixed := sorted({pair.forget_set for pair in pairs if len(origins_of(catalog, pair.oracle)) > 1}):
        warn(f"The oracles of forget set {some(mixed)} are of mixed origin. `origin='ingested'` keeps to one.")
    return pairs


def advise_on_counts(catalog: Catalog, pairs: list[Pair], request: Request) -> None:
    """Hint if there are so few oracles that the floor of per-sample KLOM is near its ceiling."""
    pair = min(pairs, key=lambda pair: pair.oracle.size)
    used = pair.oracle.size
    held = all_oracles(catalog, pair.forget_set, request).size
    if request.per == SAMPLE and 1 < used <= _FEW_ORACLES:
        more = f" `n_oracles='all'` uses all {held}." if held > used else ""
        hint(
            f"With {used} oracles, the floor is near KLOM's ceiling of 11.5, and scores say little.{more} "
            "`table` estimates the score at 100 a side."
        )


def disjoint_oracles(catalog: Catalog, pair: Pair, selection: Selection) -> Pair | None:
    """Pair some oracles with others: at the pair's own counts where there are enough, or else as near as they allow."""
    oracles = all_oracles(catalog, pair.forget_set, selection)
    n_models, n_oracles = pair.sizes
    if n_models + n_oracles > oracles.size:
        n_models = min(n_models, oracles.size // 2)
        n_oracles = min(n_oracles, oracles.size - n_models)
    return Pair(oracles.take(slice(-n_models, None)), oracles.lowest(n_oracles), pair.forget_set) if n_models else None


def splits_held(catalog: Catalog, pairs: list[Pair], selection: Selection) -> list[tuple[str, ...]]:
    """Return, for each pair, those of the selected splits that its method was added with."""
    splits = selection.splits_in(catalog)
    held = [tuple(split for split in splits if split in catalog.splits(pair.unlearned.key)) for pair in pairs]
    if pairs and not any(held):
        key = pairs[0].unlearned.key
        raise StoreError(f"{key} was added with only these splits: {some(catalog.splits(key))}.")
    return held


def all_oracles(catalog: Catalog, forget_set: int, selection: Selection) -> Side:
    oracles = selection.eligible(catalog, catalog.oracles(forget_set))
    if not oracles.size:
        raise StoreError(f"None of the oracles of forget set {forget_set} was {selection.origin}. Leave out `origin=`.")
    return oracles


def all_pretrain(catalog: Catalog) -> Side | None:
    if not catalog.has(PRETRAIN):
        return None
    key = catalog.find(PRETRAIN, None)
    return Side(key, catalog.model_ids(key))


def origins_of(catalog: Catalog, side: Side) -> list[str]:
    chosen = set(side.model_ids.tolist())
    return [origin for origin in ORIGINS if chosen.intersection(catalog.model_ids(side.key, origin=origin).tolist())]
