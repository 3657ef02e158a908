"""Giving a method, or every setting of a family, another name. Only the records change."""

from typing import Any

from easydub_store._base.errors import StoreError
from easydub_store._base.wording import some
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import ORACLE, PRETRAIN
from easydub_store.storage.settings import family_of, name_with, split_name
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.add import check_method_name
from easydub_store.write.draft import Draft
from easydub_store.write.transaction import update


def rename(backend: Backend, old: Any, new: Any) -> Snapshot:
    check_method_name(new)
    if references := {PRETRAIN, ORACLE} & {str(old), new}:
        raise StoreError(
            f"The {min(references)} models are what methods are judged by, so that name is neither given nor taken by "
            "renaming. Use `add()` and `remove()`."
        )

    def change(draft: Draft) -> None:
        names = _new_names(draft.base, old, new)
        if taken := [name for was, name in names.items() if name != was and name in draft.base.methods()]:
            raise StoreError(f"{draft.base.where} already has {some(taken)}. Choose another name, or `remove()` it.")
        for was, name in names.items():
            check_method_name(name)
            if name != was:
                draft.rename(was, name)

    return update(backend, "rename", change)[0]


def _new_names(base: Snapshot, old: Any, new: str) -> dict[str, str]:
    """An exact name wins over a family, whose members keep their settings."""
    members = [method for method in base.methods() if family_of(method) == old]
    if old in base.methods() or not members:
        return {base.check_method(old): new}
    names = {method: name_with(new, split_name(method)[1]) for method in members}
    if len(set(names.values())) < len(names):
        raise StoreError(f"Two methods of the family {old} have the same settings. Rename them one at a time.")
    return names
