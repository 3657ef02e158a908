"""Changing a store while others may be changing it too."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from easydub_store._base.arrays import Floats
from easydub_store._base.errors import StoreError
from easydub_store._base.threads import pause
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import SPLITS, EnsembleKey
from easydub_store.storage.log import PrunedError
from easydub_store.storage.manifest import Origin
from easydub_store.storage.segments import SegmentWriter
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.draft import Draft
from easydub_store.write.models import ModelWriter
from easydub_store.write.rewrite import spans
from easydub_store.write.tiers import merge_small_segments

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
            merge_small_segments(draft)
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
    """Write models' values on all samples, or on some splits. The caller gives the models their ids.

    The values are taken as `margins[model, start:stop]`, so they may be mapped from a file or made on demand.
    """
    writer = ModelWriter(draft, key, origin, len(margins), splits)
    n_classes = 1 if logits is None else logits.shape[2]
    for model in range(len(margins)):
        for span in spans(range(draft.dataset.n_samples), n_classes):
            columns = slice(span.start, span.stop)
            writer.extend(margins[model, columns], None if logits is None else logits[model, columns])
    return writer.segment
