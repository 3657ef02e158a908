"""Removing and renaming methods. Only the records change, and older versions keep the old ones."""

from itertools import product
from typing import Any

from easydub_store._base.messages import StoreError, hint, some
from easydub_store.storage.keys import REFERENCES, EnsembleKey
from easydub_store.storage.settings import family_of, matching, name_with, spellings_of, split_name
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.add import check_method_name
from easydub_store.write.spool import set_aside_stale
from easydub_store.write.spool_files import kept_keys
from easydub_store.write.transaction import Transaction, update


def remove(base: Snapshot, method: str, forget_sets: list[Any], epochs: list[Any]) -> Snapshot:
    """Remove a method, a family or a glob, with any of its models that a killed job left on this machine."""
    kept = kept_keys(base)

    def is_chosen(key: EnsembleKey) -> bool:
        return (not forget_sets or key.forget_set in forget_sets) and (not epochs or key.epoch in epochs)

    def change(transaction: Transaction) -> list[str]:
        latest = transaction.base
        if not (keys := list(dict.fromkeys([*latest.ensembles(), *kept]))):
            raise latest.lacks("models yet")
        methods = set(matching(method, {key.method for key in keys}))
        methods -= set(REFERENCES) - {str(method)}  # which go only under their own names
        keys = [key for key in keys if key.method in methods]
        if not (names := list(dict.fromkeys(key.method for key in keys if is_chosen(key)))):
            held = some(keys) if keys else f"the methods {some(latest.methods(), 20)}"
            raise StoreError(f"{latest.where} has no such ensemble of {method!r} to remove. It has {held}.")
        for name, forget_set, epoch in product(names, forget_sets or [None], epochs or [None]):
            transaction.remove(name, forget_set, epoch)
        return names

    snapshot, names = update(base, "remove", change)
    if names != [method]:
        hint(f"Removed {some(names, 20)}.")
    set_aside_stale(snapshot)
    return snapshot


def rename(base: Snapshot, old: Any, new: Any) -> Snapshot:
    """Give a method, or every setting of a family, another name."""
    check_method_name(new)
    if references := set(REFERENCES) & {str(old), new}:
        raise StoreError(
            f"The {min(references)} models are what methods are judged by, so that name is neither given nor taken by "
            "renaming. Use `add()` and `remove()`."
        )

    def change(transaction: Transaction) -> None:
        latest = transaction.base
        names = {was: name for was, name in _new_names(latest, old, new).items() if name != was}
        taken = [held for was, name in names.items() for held in spellings_of(name, latest.methods()) if held != was]
        if taken:
            raise StoreError(f"{latest.where} already has {some(taken)}. Choose another name, or `remove()` it.")
        for name in names.values():
            check_method_name(name)
        transaction.rename(names)

    snapshot = update(base, "rename", change)[0]
    set_aside_stale(snapshot)
    return snapshot


def _new_names(base: Snapshot, old: Any, new: str) -> dict[str, str]:
    """The new name of each method that `old` means. An exact name wins over a family, whose members keep settings."""
    members = [method for method in base.methods() if family_of(method) == old]
    if old in base.methods() or not members:
        return {base.check_method(old): new}
    names = {method: name_with(new, split_name(method)[1]) for method in members}
    if len(set(names.values())) < len(names):
        raise StoreError(f"Two methods of the family {old} have the same settings. Rename them one at a time.")
    return names
