"""Appending models: the ensemble that they join, which of them it has already, their ids, and their segment."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.messages import StoreError, id_ranges, plural, some, warn
from easydub_store.storage import log
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import REFERENCES, EnsembleKey, ModelRow, Quantity, array_name
from easydub_store.storage.manifest import Content, Dataset, Origin, Segment, model_ids_in, new_file_id
from easydub_store.storage.segments import FINGERPRINTED_COLUMNS, SegmentWriter, fingerprint
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.rewrite import spans
from easydub_store.write.transaction import Transaction

# Pretrain gets a copy for the first forget sets that fit within these. Any other is read from its whole rows.
_MOST_COPIES = 64
_MOST_COPIED_SAMPLES = 2**20


class Finished(NamedTuple):
    """One model, with float32 values on all samples. Its arrays may be `Lazy`."""

    key: EnsembleKey
    margins: Any
    logits: Any
    facts: ModelRow  # its columns of the `models` table
    origin: Origin = "trained"
    model_id: int | None = None  # that it gets if that is free; by default the next one
    checkpoint: Any = None  # bytes
    splits: tuple[str, ...] = ()  # that have values, by default all


class Lazy:
    """An array that is read only when it is indexed, so that any number of them hold no memory."""

    def __init__(self, read: Callable[[Any], Any], shape: tuple[int, ...] = ()) -> None:
        self._read, self.shape = read, shape

    def __getitem__(self, index: Any) -> Any:
        return self._read(index)

    @staticmethod
    def row_of(values: Any, row: int) -> "Lazy | None":
        """One model of an array that is indexed as [model, samples], if there is one."""
        return None if values is None else Lazy(lambda samples: values[row, samples], values.shape[1:])


class Receipt(NamedTuple):
    """Where a model is in the store. One that is not new was there already."""

    key: EnsembleKey
    model_id: int
    is_new: bool


def append(transaction: Transaction, models: Sequence[Finished], dry_run: bool = False) -> list[Receipt]:
    """Write the models that the store lacks, as one segment for each ensemble. Repeats are left out."""
    batches = defaultdict(list)
    for position, model in enumerate(models):
        logits_shape = None if model.logits is None else model.logits.shape
        batches[model.key, model.origin, model.splits, logits_shape].append(position)
    receipts: dict[int, Receipt] = {}
    for positions in batches.values():
        batch = [models[position] for position in positions]
        receipts.update(zip(positions, _append_batch(transaction, batch, dry_run), strict=True))
    return [receipts[position] for position in range(len(models))]


def warn_of_changes(models: Sequence[Finished], receipts: Sequence[Receipt]) -> None:
    """After the commit, tell of the models that were left out, or got other ids than they came with."""
    n_repeats: Counter[EnsembleKey] = Counter()
    seeds = defaultdict(list)
    moved: dict[EnsembleKey, dict[int, int]] = defaultdict(dict)
    for model, (key, model_id, is_new) in zip(models, receipts, strict=True):
        if is_new:
            if model.model_id is not None and model.model_id != model_id:
                moved[key][model.model_id] = model_id
        elif model.origin != "trained":
            n_repeats[key] += 1
        elif model.model_id is None:
            seeds[key].append(model.facts["seed"])
    for key, its_seeds in seeds.items():
        warn(f"Another job has added the seeds {some(its_seeds)} to {key} meanwhile, so these copies were left out.")
    for key, n_models in n_repeats.items():
        warn(
            f"{key} already had {plural(n_models, 'model')} with exactly these margins. "
            "Repeats would bias its scores, and were not added."
        )
    for key, new_ids in moved.items():
        warn(
            f"The model ids {id_ranges(new_ids)} of {key} are taken, so these models have the ids "
            f"{id_ranges(new_ids.values())}. Mind that `compare(paired=True)` pairs models by id."
        )


def key_to_join(base: Snapshot, key: EnsembleKey, splits: tuple[str, ...]) -> EnsembleKey:
    """The ensemble that new models join: a method under the store's spelling, and references at their last epoch."""
    epochs = base.epochs(key.method, key.forget_set)
    if key.method not in REFERENCES:
        return key if epochs else key._replace(method=base.spelling(key.method, key.forget_set))
    if splits != base.dataset.splits:
        raise StoreError(f"{key.method} models need every sample, but only {some(splits)} was given.")
    return key._replace(epoch=epochs[-1]) if key.epoch is None and epochs else key


def check_splits(base: Snapshot, key: EnsembleKey, splits: tuple[str, ...]) -> None:
    if base.segments(key) and (held := base.splits(key)) != splits:
        raise StoreError(
            f"{key} has margins on {some(held)}, but these are on {some(splits)}. Give the same splits, "
            "or use `replace=True` or another method name."
        )


def save_checkpoint(backend: Backend, checkpoint: Any) -> ModelRow:
    """Write a checkpoint's bytes into the store, and return its columns for the `models` table."""
    path = f"checkpoints/{new_file_id()}.pt"
    data = bytes(checkpoint[:])
    backend.write(path, data)
    content = Content.of(data)
    return {"checkpoint": path, "checkpoint_size": content.size, "checkpoint_sha256": content.sha256}


def _append_batch(transaction: Transaction, models: list[Finished], dry_run: bool) -> list[Receipt]:
    """Append models that can share a segment."""
    base = transaction.base
    splits = models[0].splits or transaction.dataset.splits
    key = key_to_join(base, models[0].key, splits)
    stored = [segment for segment in base.segments(key) if segment in transaction.segments(key)]  # and not replaced
    if stored:
        check_splits(base, key, splits)
    if models[0].origin == "trained":
        ids = _repeats_by_seed(base, key, stored, models)  # another device may round the same work otherwise
        firsts = list(range(len(models)))
    else:
        ids, firsts = _repeats_by_margins(base, key, splits, stored, [model.margins for model in models])
    new = {row: models[row] for row, first in enumerate(firsts) if row == first and row not in ids}
    ids |= _free_ids(transaction, key, new)
    if new and not dry_run:
        _write(transaction, key, splits, {ids[row]: new[row] for row in sorted(new, key=ids.__getitem__)})
    return [Receipt(key, ids[first], row in new) for row, first in enumerate(firsts)]


def _repeats_by_seed(base: Snapshot, key: EnsembleKey, stored: list[Segment], models: list[Finished]) -> dict[int, int]:
    """Map each trained model's row to the stored model that has its id or, if it has none, its seed."""
    held = model_ids_in(stored)
    by_seed = {}
    if any(model.model_id is None for model in models):
        by_seed = {seed: model_id for model_id in held if (seed := base.models[key, model_id]["seed"]) is not None}
    ids = [by_seed.get(model.facts.get("seed")) if model.model_id is None else model.model_id for model in models]
    return {row: model_id for row, model_id in enumerate(ids) if model_id in held}


def _repeats_by_margins(
    base: Snapshot, key: EnsembleKey, splits: tuple[str, ...], stored: list[Segment], margins: list[Any]
) -> tuple[dict[int, int], list[int]]:
    """Map rows to the stored models that they repeat, and list for each row the first that has its margins.

    Only models with equal fingerprints are read and compared.
    """
    number = key.forget_set if splits == ("forget",) else None
    columns = base.forget_indices(number) if number else _stored_samples(base.dataset, splits)
    probe = np.array(columns[:FINGERPRINTED_COLUMNS])

    def are_same(one: Any, other: Any) -> bool:
        return all(np.array_equal(one[block], other[block]) for block in base.runs_of(splits, key.forget_set).blocks())

    def read(model_id: int, sample_ids: Ints) -> Floats:
        return base.read(key, "margins", np.array([model_id]), sample_ids).reshape(-1)

    ids: dict[int, int] = {}
    firsts = []
    rows_by_fingerprint: dict[int, list[int]] = defaultdict(list)
    for row, values in enumerate(margins):
        alike = rows_by_fingerprint[fingerprint(values[probe])]
        firsts.append(next((earlier for earlier in alike if are_same(values, margins[earlier])), row))
        alike.append(row)
    for segment in stored:
        if array_name("margins", number) not in segment.arrays:
            continue
        fingerprints = segment.fingerprints or tuple(
            map(fingerprint, base.read(key, "margins", np.array(segment.model_ids), probe, number))
        )
        for model_id, its_fingerprint in zip(segment.model_ids, fingerprints, strict=True):
            for row in rows_by_fingerprint.get(its_fingerprint, ()):
                if row not in ids and are_same(margins[row], Lazy(partial(read, model_id))):
                    ids[row] = model_id
    return ids, firsts


def _free_ids(transaction: Transaction, key: EnsembleKey, models: dict[int, Finished]) -> dict[int, int]:
    """Give each row an id: the model's own where that is free, or else the next one."""
    lowest = max([0, *(each.next_id for each in transaction.manifest.reservations if each.key == key)])
    taken = model_ids_in(transaction.segments(key))
    wished = {row: model.model_id for row, model in models.items() if model.model_id is not None}
    own = {row: int(model_id) for row, model_id in wished.items() if model_id >= lowest and model_id not in taken}
    next_ids = count(1 + max([lowest - 1, *taken, *own.values()]))
    return {row: own[row] if row in own else next(next_ids) for row in models}


def _write(transaction: Transaction, key: EnsembleKey, splits: tuple[str, ...], by_id: dict[int, Finished]) -> None:
    """Add the models as one segment. Their values are written once, however often the commit is tried."""
    models = list(by_id.values())
    if models[0].logits is not None:
        _settle_classes(transaction, models[0].logits.shape[1])
    name = key, tuple(map(id, models))
    transaction.once(name, lambda: models)  # which keeps them alive, so that no other object gets such an id
    writer = transaction.once((name, "values"), partial(_write_values, transaction, key, splits, models))
    facts = {}
    created = log.now()
    for model_id, model in by_id.items():
        facts[model_id] = {"created": created} | model.facts
        if model.checkpoint is not None:
            save = partial(save_checkpoint, transaction.base.backend, model.checkpoint)
            facts[model_id] |= transaction.once(id(model), save)
    transaction.add_segment(writer.finish(list(by_id)), facts.__getitem__)


def _settle_classes(transaction: Transaction, n_classes: int) -> None:
    if (known := transaction.dataset.n_classes) is None:
        transaction.describe(n_classes=n_classes)
    elif known != n_classes:
        raise StoreError(
            f"These logits have {n_classes:,} classes, but {transaction.base.where} has {known:,}. "
            "Give one logit for each of the store's classes."
        )


def _write_values(
    transaction: Transaction, key: EnsembleKey, splits: tuple[str, ...], models: list[Finished]
) -> SegmentWriter:
    """Write the models with copies of their forget columns. It holds one shard of each array at a time."""
    samples = _stored_samples(transaction.dataset, splits)
    first = models[0]
    copies = {number: transaction.forget_indices(number) for number in _copied_sets(transaction, key, splits)}
    some_splits = () if splits == transaction.dataset.splits else splits
    backend = transaction.base.backend
    writer = SegmentWriter(backend, key, len(models), first.origin, copies, samples.start, splits=some_splits)
    n_classes = 1 if first.logits is None else first.logits.shape[1]

    def write(quantity: Quantity, values: Any, with_copies: bool) -> None:
        for span in spans(samples, n_classes):
            writer.extend(quantity, values[span.start : span.stop], len(samples))
        if with_copies:
            for number, ids in copies.items():
                for span in spans(range(len(ids)), n_classes):
                    writer.extend(array_name(quantity, number), values[ids[span.start : span.stop]], len(ids))

    for model in models:
        write("margins", model.margins, with_copies=True)
        if model.logits is not None:
            write("logits", model.logits, with_copies=not samples)  # only where they are all that there is
    return writer


def _stored_samples(dataset: Dataset, splits: tuple[str, ...]) -> range:
    """The samples that `margins` and `logits` span. The forget split alone has none, since only its copy is stored."""
    if splits == ("forget",):
        return range(0)
    start = dataset.n_train if splits == ("val",) else 0
    return range(start, dataset.n_samples if "val" in splits else dataset.n_train)


def _copied_sets(transaction: Transaction, key: EnsembleKey, splits: tuple[str, ...]) -> list[int]:
    """The forget sets whose columns the segment repeats."""
    if key.forget_set is not None:
        return [key.forget_set] if "forget" in splits else []
    numbers = []
    room = _MOST_COPIED_SAMPLES
    for record in transaction.manifest.forget_sets:
        if record.size <= room:
            numbers.append(record.number)
            room -= record.size
    return numbers[:_MOST_COPIES]
