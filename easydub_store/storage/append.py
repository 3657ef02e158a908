"""Changing a store while others may be changing it too."""

import random
from collections.abc import Callable
from typing import TypeVar

from easydub_store.arrays import Floats
from easydub_store.errors import StoreError
from easydub_store.parallel import pause
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.draft import Draft
from easydub_store.storage.keys import EnsembleKey, array_name
from easydub_store.storage.manifest import Origin
from easydub_store.storage.segments import SegmentWriter
from easydub_store.storage.snapshot import Snapshot

Result = TypeVar("Result")

_LONGEST_BACKOFF = 2.0


def latest_for_writing(backend: Backend) -> Snapshot:
    if snapshot := Snapshot.open_for_writing(backend):
        return snapshot
    raise StoreError(f"{backend.where()} is no longer a store. Check that it was not moved or deleted.")


def update(backend: Backend, operation: str, change: Callable[[Draft], Result]) -> tuple[Snapshot, Result]:
    """Apply `change` to the latest version and commit. After a lost race it is applied again, to the winner's."""
    backoff = 0.01
    while True:
        draft = Draft(latest_for_writing(backend))
        result = change(draft)
        if snapshot := (draft.commit(operation) if draft.is_changed else draft.base):
            return snapshot, result
        pause(random.uniform(0, backoff))
        backoff = min(2 * backoff, _LONGEST_BACKOFF)


def write_models(
    draft: Draft, key: EnsembleKey, origin: Origin, margins: Floats, logits: Floats | None = None
) -> SegmentWriter:
    """Write the values of whole models, with copies of their forget columns. The caller gives them their ids."""
    indices = draft.forget_indices
    copied = list(indices) if key.forget_set is None else [key.forget_set]
    writer = SegmentWriter(draft.base.backend, key, len(margins), origin, indices)
    for model, row in enumerate(margins):
        rows = {"margins": row, **{array_name("margins", number): row[indices[number]] for number in copied}}
        writer.append(rows if logits is None else {**rows, "logits": logits[model]})
    return writer
