"""Which ensembles and models an export takes."""

from typing import NamedTuple

from easydub_store._base.errors import StoreError
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey
from easydub_store.storage.selection import Selection, Side


class Chosen(NamedTuple):
    sides: list[Side]
    forget_sets: list[int]
    splits: tuple[str, ...]


def choose(catalog: Catalog, selection: Selection) -> Chosen:
    """By default everything. Pretrain and the oracles stay even where they lack the selected epochs."""

    def is_other_reference(method: str, epochs: list[int | None]) -> bool:
        return method in (PRETRAIN, ORACLE) and set(epochs).isdisjoint(selection.epochs)

    if not catalog.families():
        raise catalog.lacks("models yet")
    sides = []
    for key in sorted(selection.ensembles_in(catalog, is_other_reference), key=EnsembleKey.order):
        side = selection.eligible(catalog, key)
        is_apart = key.method == ORACLE and not selection.matches_oracles_to_models
        sides.append(side.lowest(selection.oracle_count(side) if is_apart else selection.n_models or side.size))
    if not (sides := [side for side in sides if side.size]):
        raise StoreError(f"Nothing in {catalog.where} matches that selection. `info` lists what it holds.")
    return Chosen(sides, selection.forget_sets_in(catalog), selection.splits_in(catalog))
