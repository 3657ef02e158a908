"""What a user does to a store: add a method's models, remove them, add a forget set. Each is one new version."""

import unicodedata
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.limits import MAX_DESCRIPTION_LENGTH, MAX_NAME_LENGTH
from easydub_store._base.notices import warn
from easydub_store._base.wording import plural, some
from easydub_store.sources.arrays.results import Results
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey, ModelRow
from easydub_store.storage.manifest import ForgetSet
from easydub_store.storage.segments import SegmentWriter
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.draft import Draft
from easydub_store.write.transaction import update, write_models

_SAMPLES_COMPARED = 256


def check_method_name(method: Any) -> None:
    if not _is_text(method) or not 0 < len(method) <= MAX_NAME_LENGTH or method != method.strip() or method == "all":
        raise StoreError(
            f"{str(method)[:80]!r} cannot name a method. Use 1 to {MAX_NAME_LENGTH} printable characters with no space "
            "at either end, other than `all`."
        )


def add_results(
    backend: Backend,
    method: str,
    forget_set: int | None,
    results: list[Results],
    facts: ModelRow,
    replace: Literal["nothing", "epoch", "method"],
) -> tuple[Snapshot, dict[EnsembleKey, Ints]]:
    """`replace` says what is dropped first: the epochs given, or all of the method's on this forget set."""
    n_repeated: dict[EnsembleKey, int] = {}

    def change(draft: Draft) -> dict[EnsembleKey, Ints]:
        keys = [_key_for(draft.base, method, forget_set, ensemble) for ensemble in results]
        stored = [key for key in draft.base.ensembles() if key[:2] == (method, forget_set)]
        dropped = [key for key in stored if replace == "method" or (replace == "epoch" and key in keys)]
        if dropped:
            draft.remove(dropped)
        model_ids = {}
        for key, ensemble in zip(keys, results, strict=True):
            is_extended = key in stored and key not in dropped
            ids: Ints = _stored_ids(draft.base, key, ensemble) if is_extended else np.full(len(ensemble.margins), -1)
            is_new = ids < 0
            n_repeated[key] = int((~is_new).sum())
            ids[is_new] = draft.next_model_id(key) + np.arange(is_new.sum())
            model_ids[key] = ids
            if is_new.any():
                writer = draft.once((key, is_new.tobytes()), partial(_write_new, draft, key, ensemble, is_new))
                if ensemble.logits is not None and not draft.dataset.n_classes:
                    draft.describe(n_classes=ensemble.logits.shape[2])
                draft.add_segment(writer.finish(ids[is_new].tolist()), lambda model_id: facts)
        return model_ids

    snapshot, model_ids = update(backend, "add", change)
    for key, count in n_repeated.items():
        if count:
            warn(
                f"{key} already had {plural(count, 'model')} with exactly these margins. "
                "Repeats would bias its scores, and were not added."
            )
    return snapshot, model_ids


def remove_ensembles(backend: Backend, method: str, forget_sets: list[int], epochs: list[int]) -> Snapshot:
    def change(draft: Draft) -> None:
        keys = [key for key in draft.base.ensembles() if key.method == method]
        chosen = [
            k for k in keys if (not forget_sets or k.forget_set in forget_sets) and (not epochs or k.epoch in epochs)
        ]
        if not chosen:
            held = some(keys) if keys else f"the methods {some(draft.base.methods(), 20)}"
            raise StoreError(f"{draft.base.where} has no such ensemble of {method!r} to remove. It has {held}.")
        draft.remove(chosen)

    return update(backend, "remove", change)[0]


def add_forget_set(backend: Backend, indices: Ints, description: str | None) -> tuple[Snapshot, int]:
    if description is not None and not (_is_text(description, "\t\n") and len(description) <= MAX_DESCRIPTION_LENGTH):
        raise StoreError(f"A description must be printable text of at most {MAX_DESCRIPTION_LENGTH:,} characters.")

    def change(draft: Draft) -> int:
        for number, known in draft.forget_indices.items():
            if np.array_equal(known, indices):
                warn(f"Forget set {number} already has these samples in this order, so nothing was added.")
                return number
        number = draft.manifest.next_forget_set
        draft.add_forget_set(ForgetSet(number, len(indices), "added", description), indices)
        return number

    return update(backend, "add-forget-set", change)


def _write_new(draft: Draft, key: EnsembleKey, ensemble: Results, is_new: NDArray[np.bool_]) -> SegmentWriter:
    rows = slice(None) if is_new.all() else is_new
    logits = None if ensemble.logits is None else ensemble.logits[rows]
    return write_models(draft, key, "added", ensemble.margins[rows], logits, ensemble.splits)


def _is_text(value: Any, allowed: str = "") -> bool:
    """Without control characters or lone surrogates."""
    return isinstance(value, str) and {"Cc", "Cs"}.isdisjoint(map(unicodedata.category, set(value) - set(allowed)))


def _key_for(base: Snapshot, method: str, forget_set: int | None, ensemble: Results) -> EnsembleKey:
    """Pretrain models and oracles are what others are judged by, so they must be whole, and join the last epoch."""
    key = EnsembleKey(method, forget_set, ensemble.epoch)
    if method not in (PRETRAIN, ORACLE):
        return key
    if ensemble.splits != base.splits(key):
        raise StoreError(f"{method} models need every sample, but only {some(ensemble.splits)} was given.")
    last = (base.epochs(method, forget_set) or [key.epoch])[-1]
    if key.epoch is not None and key.epoch > (-1 if last is None else last):
        warn(f"Epoch {key.epoch} is later than the {method} models in the store, so these take their place in scores.")
    return key._replace(epoch=last) if key.epoch is None else key


def _stored_ids(base: Snapshot, key: EnsembleKey, ensemble: Results) -> Ints:
    """The id under which the store already has each model, or -1. It makes running `add` twice harmless."""
    if (held := base.splits(key)) != ensemble.splits:
        raise StoreError(
            f"{key} has margins on {some(held)}, but these are on {some(ensemble.splits)}. Give the same splits, "
            "or use `replace=True` or another method name."
        )
    sample_ids, model_ids = base.held_sample_ids(key), base.model_ids(key)
    probe = sample_ids[:_SAMPLES_COMPARED]
    candidates: dict[bytes, list[int]] = {}
    for model, row in zip(model_ids.tolist(), base.read(key, "margins", model_ids, probe), strict=True):
        candidates.setdefault(row.tobytes(), []).append(model)

    def find(row: Floats) -> int:
        suspects = np.array(candidates.get(row[probe].tobytes(), []), np.int64)
        is_equal = (base.read(key, "margins", suspects, sample_ids) == row[sample_ids]).all(axis=1)
        return int(suspects[is_equal.argmax()]) if is_equal.any() else -1

    return np.array([find(row) for row in ensemble.margins])
