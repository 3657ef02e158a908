"""Models that come one at a time, from a training loop, and how any number of them go into one draft."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import EnsembleKey, ModelRow
from easydub_store.storage.manifest import Content, Origin, new_id
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.append import Batch, append_rows, check_splits, free_ids, key_to_join, stored_ids
from easydub_store.write.draft import Draft


class Finished(NamedTuple):
    """One model, with float32 values on all samples. Arrays need only `shape` and indexing."""

    key: EnsembleKey
    margins: Any
    logits: Any
    facts: ModelRow
    origin: Origin = "trained"
    model_id: int | None = None  # by default the next free one
    checkpoint: Any = None  # bytes
    splits: tuple[str, ...] = ()  # set only where the margins are NaN on some


class Receipt(NamedTuple):
    """Where a model is in the store. One that is not new was there already."""

    key: EnsembleKey
    model_id: int
    is_new: bool


class _Stack:
    """Arrays of one shape, indexed as if they were stacked, which they never are."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self._rows = rows
        self.shape = (len(rows), *rows[0].shape)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self._rows[index[0]][index[1]]
        return _Stack([self._rows[row] for row in index])


def append_finished(
    draft: Draft, models: Sequence[Finished], own: Mapping[EnsembleKey, Collection[int]]
) -> list[Receipt]:
    """One segment for each ensemble. `own` is what the same job added before, which its models cannot be repeats of."""
    groups: dict[tuple[EnsembleKey, Origin, tuple[str, ...], object], list[int]] = defaultdict(list)
    for number, model in enumerate(models):
        splits = model.splits or draft.dataset.splits
        logits_shape = None if model.logits is None else model.logits.shape
        groups[key_to_join(draft.base, model.key, splits), model.origin, splits, logits_shape].append(number)
    receipts = {}
    for (key, origin, splits, logits_shape), numbers in groups.items():
        check_splits(draft.base, key, splits)
        group = [models[number] for number in numbers]
        logits = _Stack([model.logits for model in group]) if logits_shape else None
        batch = Batch(key, origin, splits, _Stack([model.margins for model in group]), logits)
        if origin == "trained":
            ids = _trained_already(draft.base, key, group)
        else:
            ids = stored_ids(draft.base, key, batch.margins, own.get(key, ()))
        is_new = ids < 0
        wished = np.array([-1 if model.model_id is None else model.model_id for model in group])
        ids[is_new] = free_ids(draft, key, wished[is_new])
        facts = [
            _facts(draft, number, models[number]) if new else {} for number, new in zip(numbers, is_new, strict=True)
        ]
        append_rows(draft, batch, np.flatnonzero(is_new), ids[is_new], facts, tuple(numbers))
        receipts |= {number: Receipt(key, int(ids[row]), bool(is_new[row])) for row, number in enumerate(numbers)}
    return [receipts[number] for number in range(len(models))]


def _trained_already(base: Snapshot, key: EnsembleKey, models: list[Finished]) -> Ints:
    """The same id, or the same seed, is the same work, though another device may have rounded it differently."""
    stored = base.model_ids(key).tolist()
    is_seeded = any(model.model_id is None for model in models)
    by_seed = {base.models[key, model]["seed"]: model for model in stored} if is_seeded else {}
    by_seed.pop(None, None)

    def find(model: Finished) -> int:
        if model.model_id is None:
            return int(by_seed.get(model.facts.get("seed"), -1))
        return model.model_id if model.model_id in stored else -1

    return np.array([find(model) for model in models])


def _facts(draft: Draft, number: int, model: Finished) -> ModelRow:
    if model.checkpoint is None:
        return model.facts
    return model.facts | draft.once(
        ("checkpoint", number), partial(save_checkpoint, draft.base.backend, model.checkpoint)
    )


def save_checkpoint(backend: Backend, checkpoint: Any) -> ModelRow:
    """Returns its columns for the `models` table."""
    path, data = f"checkpoints/{new_id()}.pt", bytes(checkpoint[:])
    backend.write(path, data)
    content = Content.of(data)
    return {"checkpoint": path, "checkpoint_size": content.size, "checkpoint_sha256": content.sha256}
