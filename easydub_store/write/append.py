"""Models into a draft: which ensemble they join, which of them it has already, and the ids that the rest get."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import warn
from easydub_store._base.wording import plural, some
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey, ModelRow
from easydub_store.storage.manifest import Origin
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.draft import Draft
from easydub_store.write.models import lookalikes
from easydub_store.write.transaction import write_models

SAMPLES_PROBED = 256  # enough to tell nearly any two models apart


class Batch(NamedTuple):
    """Models of one ensemble. Values are indexed [model, samples] or [models], and may be lazy."""

    key: EnsembleKey
    origin: Origin
    splits: tuple[str, ...]
    margins: Any
    logits: Any


def key_to_join(base: Snapshot, key: EnsembleKey, splits: tuple[str, ...]) -> EnsembleKey:
    """Pretrain models and oracles are what others are judged by, so they must be whole, and join the last epoch."""
    if key.method not in (PRETRAIN, ORACLE):
        return key
    if splits != base.dataset.splits:
        raise StoreError(f"{key.method} models need every sample, but only {some(splits)} was given.")
    epochs = base.epochs(key.method, key.forget_set)
    return key._replace(epoch=epochs[-1]) if key.epoch is None and epochs else key


def check_splits(base: Snapshot, key: EnsembleKey, splits: tuple[str, ...]) -> None:
    if base.segments(key) and (held := base.splits(key)) != splits:
        raise StoreError(
            f"{key} has margins on {some(held)}, but these are on {some(splits)}. Give the same splits, "
            "or use `replace=True` or another method name."
        )


def stored_ids(base: Snapshot, key: EnsembleKey, margins: Any) -> Ints:
    """The id under which the store already has each model, or -1. It makes running a job twice harmless."""
    held = base.held(key)

    def is_same(row: int, model: int) -> bool:
        pairs = ((base.read(key, "margins", np.array([model]), ids)[0], margins[row, ids]) for ids in held.blocks())
        return all(np.array_equal(*pair) for pair in pairs)

    suspects = enumerate(lookalikes(base, key, margins))
    return np.array([next((model for model in models if is_same(row, model)), -1) for row, models in suspects])


def warn_of_repeats(key: EnsembleKey, count: int) -> None:
    if count:
        warn(
            f"{key} already had {plural(count, 'model')} with exactly these margins. "
            "Repeats would bias its scores, and were not added."
        )


def free_ids(draft: Draft, key: EnsembleKey, wished: Ints) -> Ints:
    """Each model's own id where that is free. The others, and those that wish for -1, get the next ones."""
    reserved = max([0, *(each.next_id for each in draft.manifest.reservations if each.key == key)])
    taken = [model for segment in draft.segments(key) for model in segment.model_ids]
    is_free = (wished >= reserved) & ~np.isin(wished, taken)
    first = max(draft.next_model_id(key), int(wished[is_free].max(initial=-1)) + 1)
    return np.where(is_free, wished, first + np.cumsum(~is_free) - 1)


def append_rows(draft: Draft, batch: Batch, rows: Ints, ids: Ints, facts: Sequence[ModelRow], name: object) -> None:
    """Write those rows of the batch under those ids. `facts` is for each row; `name` tells a change's batches apart."""
    if not len(rows):
        return
    if batch.logits is not None:
        _settle_classes(draft, batch.logits.shape[2])
    order = np.argsort(ids)
    rows, ids = rows[order], ids[order]
    is_all = np.array_equal(rows, np.arange(len(batch.margins)))
    margins, logits = (each if is_all or each is None else each[rows] for each in (batch.margins, batch.logits))
    writer = draft.once(
        (name, batch.key, rows.tobytes()),
        lambda: write_models(draft, batch.key, batch.origin, margins, logits, batch.splits),
    )
    facts_by_id = {model: facts[row] for model, row in zip(ids.tolist(), rows.tolist(), strict=True)}
    draft.add_segment(writer.finish(ids.tolist()), facts_by_id.__getitem__)


def _settle_classes(draft: Draft, n_classes: int) -> None:
    if draft.dataset.n_classes is None:
        draft.describe(n_classes=n_classes)
    elif draft.dataset.n_classes != n_classes:
        raise StoreError(
            f"These logits have {n_classes:,} classes, but {draft.base.where} has {draft.dataset.n_classes:,}. "
            "Give one logit for each of the store's classes."
        )
