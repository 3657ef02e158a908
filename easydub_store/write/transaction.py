"""Changing a store while others may be changing it too."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from easydub_store._base.arrays import Floats
from easydub_store._base.errors import StoreError
from easydub_store._base.threads import pause
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import SPLITS, EnsembleKey, Quantity, array_name
from easydub_store.storage.log import PrunedError
from easydub_store.storage.manifest import Origin
from easydub_store.storage.segments import SegmentWriter
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.draft import Draft

Result = TypeVar("Result")

_LONGEST_BACKOFF = 2.0


def latest_for_writing(backend: Backend) -> Snapshot:
    if snapshot := Snapshot.open_for_writing(backend):
        return snapshot
    raise StoreError(f"{backend.where()} is no longer a store. Check that it was not moved or deleted.")


def update(backend: Backend, operation: str, change: Callable[[Draft], Result]) -> tuple[Snapshot, Result]:
    """Apply `change` to the latest version and commit. After a lost race it is applied again, to the winner's."""
    backoff, draft = 0.01, None
    while True:
        draft = Draft(latest_for_writing(backend), loser=draft)
        with suppress(PrunedError):  # which is one more way to lose
            result = change(draft)
            if snapshot := (draft.commit(operation) if draft.is_changed else draft.base):
                return snapshot, result
        pause(random.uniform(0, backoff))
        backoff = min(2 * backoff, _LONGEST_BACKOFF)


def write_models(
    draft: Draft,
    key: EnsembleKey,
    origin: Origin,
    margins: Floats,
    logits: Floats | None = None,
    splits: tuple[str, ...] = SPLITS,
) -> SegmentWriter:
    """Write models' values on all samples, or on some splits. The caller gives the models their ids."""
    indices, dataset = draft.forget_indices, draft.dataset
    copied = [z for z in indices if key.forget_set is None or (z == key.forget_set and "forget" in splits)]
    is_whole = len(splits) >= len(dataset.splits)
    start = dataset.n_train if splits == ("val",) else 0
    stop = dataset.n_samples if "val" in splits else dataset.n_train
    backend, partial_splits = draft.base.backend, () if is_whole else splits
    writer = SegmentWriter(backend, key, len(margins), origin, indices, start, splits=partial_splits)
    given: dict[Quantity, Floats] = {"margins": margins} if logits is None else {"margins": margins, "logits": logits}
    for model in range(len(margins)):
        if splits == ("forget",):  # logits need a copy only here, where it is all there is
            rows = {array_name(q, z): values[model, indices[z]] for q, values in given.items() for z in copied}
        else:
            rows = {str(quantity): values[model, start:stop] for quantity, values in given.items()}
            rows |= {array_name("margins", z): margins[model, indices[z]] for z in copied}
        writer.append(rows)
    return writer
