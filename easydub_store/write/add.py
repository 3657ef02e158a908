"""What a user does to a store: add a method's models, or add a forget set. Each is one new version."""

import unicodedata
from collections.abc import Mapping
from itertools import groupby
from typing import Any, Literal

import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store._base.limits import MAX_DESCRIPTION_LENGTH, MAX_NAME_LENGTH
from easydub_store._base.messages import StoreError, some, warn
from easydub_store.sources.ensemble import Ensemble
from easydub_store.storage.keys import PRETRAIN, REFERENCES, EnsembleKey, ModelRow
from easydub_store.storage.manifest import ForgetSet
from easydub_store.storage.settings import name_with
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.append import Finished, Lazy, Receipt, append, key_to_join, warn_of_changes
from easydub_store.write.references import check_can_join
from easydub_store.write.spool import NOT_TAKEN, deliver_kept, keep_for_later
from easydub_store.write.transaction import OtherStoreError, Transaction, update

Extent = Literal["nothing", "epoch", "method"]


def check_method_name(method: Any) -> None:
    if not _is_text(method) or not 0 < len(method) <= MAX_NAME_LENGTH or method != method.strip() or method == "all":
        raise StoreError(
            f"{str(method)[:80]!r} cannot name a method. Use 1 to {MAX_NAME_LENGTH} printable characters with no space "
            "at either end, other than `all`."
        )


def name_and_set(
    base: Snapshot, method: Any, params: Mapping[str, Any] | None, forget_set: Any
) -> tuple[str, int | None]:
    """Check a user's method, settings and forget set, and return the name and the set to store the models under."""
    check_method_name(method)
    if params and method in REFERENCES:
        raise StoreError(f"{method} models have no settings: with `params=` they would become a method.")
    name = name_with(method, params)
    check_method_name(name)
    if name == PRETRAIN:
        return name, None
    if forget_set is None and base.forget_set_numbers():
        raise StoreError(f"{name} needs `forget_set=`: one of {some(base.forget_set_numbers(), 20)}.")
    return name, base.check_forget_set(forget_set)


def add_ensembles(
    base: Snapshot,
    method: str,
    forget_set: int | None,
    ensembles: list[Ensemble],
    facts: ModelRow,
    replace: Extent,
    dry_run: bool = False,
    is_in_memory: bool = True,
) -> tuple[Snapshot, dict[EnsembleKey, Ints]]:
    """Store the ensembles in one version. `replace` says what is removed first: the epochs given, or the method.

    Values that exist only in memory are kept on disk if the commit is refused.
    """
    models = []
    for each in ensembles:
        key = EnsembleKey(method, forget_set, each.epoch)
        model_ids = [None] * len(each) if each.model_ids is None else each.model_ids.tolist()
        for row, model_id in enumerate(model_ids):
            margins, logits = Lazy.row_of(each, row), Lazy.row_of(each.logits, row)
            models.append(Finished(key, margins, logits, facts, "added", model_id, splits=each.splits))

    def change(transaction: Transaction) -> list[Receipt]:
        if replace != "nothing":
            for each in ensembles:
                key = key_to_join(transaction.base, EnsembleKey(method, forget_set, each.epoch), each.splits)
                transaction.remove(key.method, forget_set, key.epoch if replace == "epoch" else None)
        return append(transaction, models, dry_run)

    if dry_run:
        snapshot = base
        receipts = change(Transaction(base))
        if replace == "nothing":
            last = receipts[-1].key
            check_can_join(base, last, sum(each.is_new for each in receipts if each.key == last))
    else:
        try:
            base = deliver_kept(base, is_latest=True) if replace == "nothing" else base
            snapshot, receipts = update(base, "add", change, is_latest=True)
        except (*NOT_TAKEN, OtherStoreError) as error:
            if not is_in_memory:
                raise
            # A late replacement could drop what others have added meanwhile, so that is left to the user.
            is_delivered = replace == "nothing" and isinstance(error, NOT_TAKEN)
            raise StoreError(f"{error} {keep_for_later(base, models, is_delivered)}") from error
        if replace != "nothing":  # which sets aside what was kept for the old method
            snapshot = deliver_kept(snapshot, is_latest=True)
    warn_of_changes(models, receipts)
    by_key = groupby(receipts, lambda each: each.key)
    return snapshot, {key: np.array([each.model_id for each in its_receipts]) for key, its_receipts in by_key}


def add_forget_set(base: Snapshot, indices: Ints, description: str | None) -> tuple[Snapshot, int]:
    if description is not None and not (_is_text(description, "\t\n") and len(description) <= MAX_DESCRIPTION_LENGTH):
        raise StoreError(f"A description must be printable text of at most {MAX_DESCRIPTION_LENGTH:,} characters.")

    def change(transaction: Transaction) -> int:
        for number in transaction.base.forget_set_numbers():
            is_as_large = transaction.base.forget_set_size(number) == len(indices)
            if is_as_large and np.array_equal(transaction.base.forget_indices(number), indices):
                warn(f"Forget set {number} already has these samples in this order, so nothing was added.")
                return number
        number = transaction.manifest.next_forget_set
        transaction.add_forget_set(ForgetSet(number, len(indices), "added", description), indices)
        return number

    return update(base, "add-forget-set", change)


def _is_text(value: Any, allowed: str = "") -> bool:
    """Whether it is a string without control characters or lone surrogates."""
    return isinstance(value, str) and {"Cc", "Cs"}.isdisjoint(map(unicodedata.category, set(value) - set(allowed)))
