"""Models that come one at a time, from a training loop, and how any number of them go into one draft."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import EnsembleKey, ModelRow
from easydub_store.storage.manifest import Content, Origin, new_file_id
from easydub_store.storage.runs import BLOCK
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.append import (
    SAMPLES_PROBED,
    Batch,
    append_rows,
    check_splits,
    free_ids,
    key_to_join,
    stored_ids,
)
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


def append_finished(draft: Draft, models: Sequence[Finished]) -> list[Receipt]:
    """One segment for each ensemble."""
    groups: dict[tuple[EnsembleKey, Origin, tuple[str, ...], object], list[int]] = defaultdict(list)
    for number, model in enumerate(models):
        splits = model.splits or draft.dataset.splits
        logits_shape = None if model.logits is None else model.logits.shape
        groups[key_to_join(draft.base, model.key, splits), model.origin, splits, logits_shape].append(number)
    receipts: dict[int, Receipt] = {}
    for (key, origin, splits, logits_shape), numbers in groups.items():
        check_splits(draft.base, key, splits)
        group = [models[number] for number in numbers]
        logits = _Stack([model.logits for model in group]) if logits_shape else None
        batch = Batch(key, origin, splits, _Stack([model.margins for model in group]), logits)
        receipts |= zip(numbers, _append_group(draft, batch, group, name=numbers[0]), strict=True)
    return [receipts[number] for number in range(len(models))]


def _append_group(draft: Draft, batch: Batch, group: list[Finished], name: int) -> list[Receipt]:
    rows = np.arange(len(group))
    if batch.origin == "trained":
        ids, originals = _trained_already(draft.base, batch.key, group), rows
    else:
        ids, originals = stored_ids(draft.base, batch.key, batch.margins), _originals(group)
    is_new = (ids < 0) & (originals == rows)
    wished = np.array([-1 if model.model_id is None else model.model_id for model in group])
    ids[is_new] = free_ids(draft, batch.key, wished[is_new])
    facts = [_facts(draft, (name, row), model) if is_new[row] else {} for row, model in enumerate(group)]
    append_rows(draft, batch, rows[is_new], ids[is_new], facts, name)
    return [Receipt(batch.key, int(ids[originals[row]]), bool(is_new[row])) for row in rows]


def _originals(models: list[Finished]) -> Ints:
    """For each model, the first with the same margins: itself, unless it is a repeat."""
    alike: dict[bytes, list[int]] = defaultdict(list)
    originals = []
    for row, model in enumerate(models):
        earlier = alike[model.margins[:SAMPLES_PROBED].tobytes()]
        originals.append(next((other for other in earlier if _are_equal(models[other].margins, model.margins)), row))
        earlier.append(row)
    return np.array(originals)


def _are_equal(one: Any, other: Any) -> bool:
    spans = (slice(start, start + BLOCK) for start in range(0, one.shape[0], BLOCK))
    return all(np.array_equal(one[span], other[span], equal_nan=True) for span in spans)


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


def _facts(draft: Draft, name: object, model: Finished) -> ModelRow:
    if model.checkpoint is None:
        return model.facts
    return model.facts | draft.once(
        ("checkpoint", name), partial(save_checkpoint, draft.base.backend, model.checkpoint)
    )


def save_checkpoint(backend: Backend, checkpoint: Any) -> ModelRow:
    """Returns its columns for the `models` table."""
    path, data = f"checkpoints/{new_file_id()}.pt", bytes(checkpoint[:])
    backend.write(path, data)
    content = Content.of(data)
    return {"checkpoint": path, "checkpoint_size": content.size, "checkpoint_sha256": content.sha256}
