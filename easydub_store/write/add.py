"""What a user does to a store: add a method's models, remove them, add a forget set. Each is one new version."""

import unicodedata
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.limits import MAX_DESCRIPTION_LENGTH, MAX_NAME_LENGTH
from easydub_store._base.notices import hint, warn
from easydub_store._base.wording import id_ranges, some
from easydub_store.sources.arrays.results import Results
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey, ModelRow
from easydub_store.storage.manifest import ForgetSet
from easydub_store.storage.settings import family_of, name_with
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.append import (
    Batch,
    append_rows,
    check_splits,
    free_ids,
    key_to_join,
    stored_ids,
    warn_of_repeats,
)
from easydub_store.write.draft import Draft
from easydub_store.write.finished import Finished
from easydub_store.write.outbox import NOT_TAKEN, deliver_kept, keep_for_later
from easydub_store.write.references import check_can_join
from easydub_store.write.transaction import latest_for_writing, update

Extent = Literal["nothing", "epoch", "method"]


class _Placement(NamedTuple):
    """The ids of one epoch's models: those that they came with or -1, and those that they have in the store."""

    batch: Batch
    wished: Ints
    ids: Ints
    new_rows: Ints


def check_method_name(method: Any) -> None:
    if not _is_text(method) or not 0 < len(method) <= MAX_NAME_LENGTH or method != method.strip() or method == "all":
        raise StoreError(
            f"{str(method)[:80]!r} cannot name a method. Use 1 to {MAX_NAME_LENGTH} printable characters with no space "
            "at either end, other than `all`."
        )


def name_and_set(
    base: Snapshot, method: Any, params: Mapping[str, Any] | None, forget_set: Any
) -> tuple[str, int | None]:
    """The checked name, with its settings, and the forget set that a user's models are stored under."""
    check_method_name(method)
    if params and method in (PRETRAIN, ORACLE):
        raise StoreError(f"{method} models have no settings: with `params=` they would become a method.")
    check_method_name(name := name_with(method, params))
    if name == PRETRAIN:
        return name, None
    if forget_set is None and base.forget_set_numbers():
        raise StoreError(f"{name} needs `forget_set=`: one of {some(base.forget_set_numbers(), 20)}.")
    return name, base.check_forget_set(forget_set)


def add_results(
    backend: Backend,
    method: str,
    forget_set: int | None,
    results: list[Results],
    facts: ModelRow,
    replace: Extent,
    dry_run: bool = False,
    is_in_memory: bool = True,
) -> tuple[Snapshot, dict[EnsembleKey, Ints]]:
    """`replace` says what is dropped first: the epochs given, or all of the method's on this forget set.

    Values that exist only in memory are kept on disk if the commit is refused.
    """

    def change(draft: Draft) -> list[_Placement]:
        placements = _place(draft, method, forget_set, results, replace)
        for batch, _, ids, rows in placements:
            append_rows(draft, batch, rows, ids[rows], [facts] * len(ids), "add")
        return placements

    if dry_run:
        snapshot = latest_for_writing(backend)
        placements = _place(Draft(snapshot), method, forget_set, results, replace)
        if replace == "nothing":
            check_can_join(snapshot, placements[-1].batch.key, len(placements[-1].new_rows))
    else:
        deliver_kept(backend)
        try:
            snapshot, placements = update(backend, "add", change)
        except NOT_TAKEN as error:
            if not is_in_memory:
                raise
            models = [model for each in results for model in _one_by_one(method, forget_set, each, facts)]
            # A late replacement could drop what others have added meanwhile, so that is left to the user.
            raise StoreError(f"{error} {keep_for_later(backend, models, is_delivered=replace == 'nothing')}") from error
    for placement in placements:
        _warn_of_changes(placement)
    return snapshot, {placement.batch.key: placement.ids for placement in placements}


def _place(
    draft: Draft, method: str, forget_set: int | None, results: list[Results], replace: Extent
) -> list[_Placement]:
    base = draft.base
    keys = [key_to_join(base, EnsembleKey(method, forget_set, each.epoch), each.splits) for each in results]
    stored = [EnsembleKey(method, forget_set, epoch) for epoch in base.epochs(method, forget_set)]
    if dropped := [key for key in stored if replace == "method" or (replace == "epoch" and key in keys)]:
        draft.remove(dropped)
    placements = []
    for key, ensemble in zip(keys, results, strict=True):
        ids = np.full(len(ensemble.margins), -1)
        wished = _wished_ids(ensemble)
        if key in stored and key not in dropped:
            check_splits(base, key, ensemble.splits)
            ids = stored_ids(base, key, ensemble.margins)
        new_rows = np.flatnonzero(ids < 0)
        ids[new_rows] = free_ids(draft, key, wished[new_rows])
        batch = Batch(key, "added", ensemble.splits, ensemble.margins, ensemble.logits)
        placements.append(_Placement(batch, wished, ids, new_rows))
    return placements


def _wished_ids(ensemble: Results) -> Ints:
    return np.full(len(ensemble.margins), -1) if ensemble.model_ids is None else ensemble.model_ids


def _warn_of_changes(placement: _Placement) -> None:
    key, wished, ids = placement.batch.key, placement.wished[placement.new_rows], placement.ids[placement.new_rows]
    warn_of_repeats(key, len(placement.ids) - len(ids))
    if (is_moved := (wished >= 0) & (wished != ids)).any():
        warn(
            f"The model ids {id_ranges(wished[is_moved])} of {key} are taken, so these models have the ids "
            f"{id_ranges(ids[is_moved])}. Mind that `compare(paired=True)` pairs models by id."
        )


def _one_by_one(method: str, forget_set: int | None, ensemble: Results, facts: ModelRow) -> list[Finished]:
    key, models = EnsembleKey(method, forget_set, ensemble.epoch), []
    for row, model_id in enumerate(_wished_ids(ensemble).tolist()):
        logits = None if ensemble.logits is None else ensemble.logits[row, :]
        wish = None if model_id < 0 else model_id
        models.append(Finished(key, ensemble.margins[row, :], logits, facts, "added", wish, splits=ensemble.splits))
    return models


def remove_ensembles(backend: Backend, method: str, forget_sets: list[int], epochs: list[int]) -> Snapshot:
    def change(draft: Draft) -> list[EnsembleKey]:
        methods = _named_for_removal(draft.base, method)
        keys = [key for key in draft.base.ensembles() if key.method in methods]
        chosen = [
            k for k in keys if (not forget_sets or k.forget_set in forget_sets) and (not epochs or k.epoch in epochs)
        ]
        if not chosen:
            held = some(keys) if keys else f"the methods {some(draft.base.methods(), 20)}"
            raise StoreError(f"{draft.base.where} has no such ensemble of {method!r} to remove. It has {held}.")
        draft.remove(chosen)
        return chosen

    snapshot, removed = update(backend, "remove", change)
    if (names := list(dict.fromkeys(key.method for key in removed))) != [method]:
        hint(f"Removed {some(names, 20)}.")
    return snapshot


def _named_for_removal(base: Snapshot, name: str) -> set[str]:
    """A name, a family or a glob. The models that methods are judged by go only under their own names."""
    if name in base.methods():
        return {name}
    if not base.methods():
        raise base.lacks("models yet")
    family = {method for method in base.methods() if family_of(method) == name}
    return family or {method for method in base.methods() if fnmatchcase(method, str(name))} - {PRETRAIN, ORACLE}


def add_forget_set(backend: Backend, indices: Ints, description: str | None) -> tuple[Snapshot, int]:
    if description is not None and not (_is_text(description, "\t\n") and len(description) <= MAX_DESCRIPTION_LENGTH):
        raise StoreError(f"A description must be printable text of at most {MAX_DESCRIPTION_LENGTH:,} characters.")

    def change(draft: Draft) -> int:
        for number in draft.base.forget_set_numbers():
            is_as_large = draft.base.forget_set_size(number) == len(indices)
            if is_as_large and np.array_equal(draft.base.forget_indices(number), indices):
                warn(f"Forget set {number} already has these samples in this order, so nothing was added.")
                return number
        number = draft.manifest.next_forget_set
        draft.add_forget_set(ForgetSet(number, len(indices), "added", description), indices)
        return number

    return update(backend, "add-forget-set", change)


def _is_text(value: Any, allowed: str = "") -> bool:
    """Without control characters or lone surrogates."""
    return isinstance(value, str) and {"Cc", "Cs"}.isdisjoint(map(unicodedata.category, set(value) - set(allowed)))
