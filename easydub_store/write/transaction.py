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
    copied = list(indices) if key.forget_set is None else [key.forget_set] * ("forget" in splits)
    is_whole = len(splits) >= len(SPLITS) - (not dataset.n_val)
    start = 0 if "retain" in splits or splits == ("forget", "val") else dataset.n_train
    span = slice(start, dataset.n_samples if "val" in splits else dataset.n_train)
    writer = SegmentWriter(
        draft.base.backend,
        key,
        len(margins),
        origin,
        indices,
        start * (span.stop > start),
        splits=() if is_whole else splits,
    )
    quantities: dict[Quantity, Floats] = (
        {"margins": margins} if logits is None else {"margins": margins, "logits": logits}
    )
    for model in range(len(margins)):
        rows = {str(quantity): values[model, span] for quantity, values in quantities.items() if span.stop > start}
        for quantity in list(quantities)[: 1 if rows else None]:  # logits need a copy only where it is all there is
            rows |= {array_name(quantity, z): quantities[quantity][model, indices[z]] for z in copied}
        writer.append(rows)
    return writer
