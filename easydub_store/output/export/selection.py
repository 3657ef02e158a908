"""Which ensembles and models an export takes."""

from typing import Any, NamedTuple

from easydub_store._base.arguments import as_list
from easydub_store._base.errors import StoreError
from easydub_store.query.selection import Counts, Side, choose_splits, lowest
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey


class Chosen(NamedTuple):
    sides: list[Side]
    forget_sets: list[int]
    splits: tuple[str, ...]


def choose(catalog: Catalog, method: Any, forget_set: Any, epoch: Any, split: Any, counts: Counts) -> Chosen:
    """By default everything. `epoch` chooses among a method's ensembles, and keeps pretrain's and the oracles'."""
    numbers = sorted(catalog.check_forget_set(z) for z in as_list(forget_set)) or catalog.forget_set_numbers()
    named, epochs = [name for name in as_list(method) if name != "all"], as_list(epoch)
    takes_all = named != as_list(method) or not named
    sides = []
    for name, number in catalog.families():
        if not (takes_all or name in named) or number not in (None, *numbers):
            continue
        found = catalog.epochs(name, number)
        kept = [e for e in found if e in epochs] or (found if not epochs or name in (PRETRAIN, ORACLE) else [])
        for key in (EnsembleKey(name, number, e) for e in kept):
            side = Side(key, catalog.model_ids(key, origin=counts.origin if name == ORACLE else None))
            count = (counts.n_oracles if name == ORACLE else None) or counts.n_models
            sides.append(lowest(side, count, "`n_models=` or `n_oracles=`") if count else side)
    sides = [side for side in sides if len(side.model_ids)]
    for name in named:
        if not any(side.key.method == name for side in sides):
            catalog.find(name, numbers[0] if numbers else None, epochs[0] if epochs else None)  # says what there is
    if not sides:
        raise StoreError(f"Nothing in {catalog.where} matches that selection. `info` lists what it holds.")
    return Chosen(sorted(sides, key=lambda side: side.key.order()), numbers, choose_splits(catalog, split))
