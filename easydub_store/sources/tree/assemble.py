"""One model's source files, checked and put together in sample id order."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints, as_float32, first_nan
from easydub_store._base.errors import FETCH_AGAIN, FileError
from easydub_store.metrics.margins import margins_for
from easydub_store.sources.tree.folders import Slot, SourceFile, Tree
from easydub_store.sources.tree.problems import Problems
from easydub_store.storage.keys import PRETRAIN, EnsembleKey, Part, Quantity, array_name
from easydub_store.storage.manifest import Dataset

SKIP_FIX = "Download or restore the file, or leave such models out with `build_store(skip_incomplete=True)`."

Parts = frozenset[tuple[Quantity, Part]]


class Unit(NamedTuple):
    """The same parts of some models of one ensemble: the makings of one segment."""

    key: EnsembleKey
    model_ids: tuple[int, ...]
    parts: Parts

    def arrays(self) -> dict[str, tuple[Quantity, list[Part]]]:
        """The segment's arrays by name, each with the parts that it joins."""
        arrays: dict[str, tuple[Quantity, list[Part]]] = {}
        for quantity, part in sorted(self.parts, key=str):
            name = array_name(quantity, part if isinstance(part, int) else None)
            arrays.setdefault(name, (quantity, []))[1].append(part)
        return arrays


class Assembler:
    """Notes problems and carries on, so that one pass finds them all. With no `dataset` it only checks files."""

    def __init__(
        self, tree: Tree, dataset: Dataset | None, indices: Mapping[int, Ints], labels: Ints | None, problems: Problems
    ) -> None:
        self.tree, self.dataset, self.indices, self.labels, self.problems = tree, dataset, indices, labels, problems
        self.narrowed: set[str] = set()
        self.doubts: set[str] = set()  # warnings, kept for the end since they may arise in another process
        self._retained: dict[int, Ints] = {}

    def slots(self, key: EnsembleKey, parts: Iterable[tuple[Quantity, Part]]) -> list[Slot]:
        tree, family = self.tree, key[:2]
        places = [tree.slots(family, tree.source_quantity(family, quantity), part) for quantity, part in parts]
        return sorted(set().union(*places), key=str)

    def stamps(self, unit: Unit) -> dict[str, str]:
        """For each array, a digest that changes when any file behind it does."""
        digests = {}
        for name, (quantity, parts) in unit.arrays().items():
            slots = self.slots(unit.key, [(quantity, part) for part in parts])
            files = [self.tree.files(slot).get((unit.key.epoch, model)) for slot in slots for model in unit.model_ids]
            files += [self.tree.index_files.get(slot.forget_set or 0) for slot in slots]
            text = "\n".join(f"{file.path} {file.stamp}" for file in files if file)
            digests[name] = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        return digests

    def loader(self, unit: Unit, keep: bool = False) -> "ModelLoader":
        return ModelLoader(self, unit, keep)

    def sample_ids(self, slot: Slot) -> Ints | slice | None:
        """The samples of a slot's files, in the files' order; None if a problem elsewhere leaves them unknown."""
        dataset, number = self.dataset, slot.forget_set or 0
        if dataset is None:
            return None
        if slot.samples in ("train", "val"):
            return slice(0, dataset.n_train) if slot.samples == "train" else slice(dataset.n_train, dataset.n_samples)
        if slot.samples == "forget" or number not in self.indices:
            return self.indices.get(number)
        if number not in self._retained:
            self._retained[number] = np.delete(np.arange(dataset.n_train), self.indices[number])
        return self._retained[number]

    def load(self, slot: Slot, file: SourceFile, keep: bool) -> Floats:
        array = self.tree.load(file, keep)
        ids = self.sample_ids(slot)
        if ids is not None and self.dataset:
            n_samples = ids.stop - ids.start if isinstance(ids, slice) else len(ids)
            classes = (self.dataset.n_classes or "n_classes",) if slot.quantity == "logits" else ()
            if array.shape != (n_samples, *classes):
                raise FileError(
                    f"has the wrong length or shape: {array.shape}, where {(n_samples, *classes)} is needed",
                    f"{FETCH_AGAIN} If a whole folder is wrong, check the forget set's index file.",
                )
        if array.dtype.kind != "f":
            raise FileError(f"holds {array.dtype} values, not {slot.quantity}", "Save them as floating-point numbers.")
        if array.dtype.itemsize > 4:
            self.narrowed.add(file.path)
        values = as_float32(array)
        if (where := first_nan(values)) is not None:
            row = "" if file.row is None else f" of row {file.row}"
            raise _nan(f"holds NaN at position {where[0] if where else 0}{row}")
        return values


class ModelLoader:
    """Called with a model id, gives that model's row of each of the unit's arrays, or None after a problem."""

    def __init__(self, assembler: Assembler, unit: Unit, keep: bool) -> None:
        self._assembler, self._key, self._keep = assembler, unit.key, keep
        self._slots = assembler.slots(unit.key, unit.parts)
        self._arrays = [
            (name, quantity, parts, assembler.slots(unit.key, [(quantity, part) for part in parts]))
            for name, (quantity, parts) in unit.arrays().items()
        ]

    def __call__(self, model_id: int) -> dict[str, Floats] | None:
        assembler = self._assembler
        loaded: dict[Slot, Floats] = {}
        for slot in self._slots:
            if file := assembler.tree.files(slot).get((self._key.epoch, model_id)):
                with assembler.problems.noting(file.path):
                    loaded[slot] = assembler.load(slot, file, self._keep)
            else:
                assembler.problems.add(self.path(slot, model_id), "is missing", SKIP_FIX)
        if len(loaded) < len(self._slots) or any(assembler.sample_ids(slot) is None for slot in self._slots):
            return None
        rows = {}
        for name, quantity, parts, slots in self._arrays:
            if slots[0].quantity == quantity:
                rows[name] = self._join(parts, {slot: loaded[slot] for slot in slots})
            elif assembler.labels is not None:
                with assembler.problems.noting(self.path(slots[0], model_id)):
                    rows[name] = self._join(parts, {slot: self._margins(slot, loaded[slot]) for slot in slots})
        return rows if len(rows) == len(self._arrays) else None

    def path(self, slot: Slot, model_id: int) -> str:
        file = self._assembler.tree.files(slot).get((self._key.epoch, model_id))
        return file.path if file else self._assembler.tree.expected_path(slot, self._key.epoch, model_id)

    def path_holding(self, sample_id: int, model_id: int) -> str:
        assert self._assembler.dataset
        ids = np.arange(self._assembler.dataset.n_samples)
        return self.path(next(s for s in self._slots if sample_id in ids[self._assembler.sample_ids(s)]), model_id)

    def _margins(self, slot: Slot, logits: Floats) -> Floats:
        labels = self._assembler.labels
        assert labels is not None
        margins = as_float32(margins_for(logits, labels[self._assembler.sample_ids(slot)]))
        if first_nan(margins):
            raise _nan("has infinite logits that give a margin of NaN")
        return margins

    def _join(self, parts: list[Part], values: dict[Slot, Floats]) -> Floats:
        assembler, dataset = self._assembler, self._assembler.dataset
        assert dataset
        slot, first = next(iter(values.items()))
        if isinstance(parts[0], int):
            return first if slot.samples == "forget" else first[assembler.indices[parts[0]]]
        row = np.empty((dataset.n_samples, *first.shape[1:]), np.float32)
        for slot, array in values.items():
            row[assembler.sample_ids(slot)] = array
        start = 0 if "train" in parts else dataset.n_train
        stop = dataset.n_samples if "val" in parts else dataset.n_train
        return row[start:stop]


def whole_parts(tree: Tree, key: EnsembleKey, quantity: Quantity, forget_sets: Iterable[int]) -> Parts:
    """Everything that a store keeps of one quantity: all samples, and the copies of forget columns."""
    parts: list[Part] = ["train", "val"] if tree.layout.rule(key.method, "val") else ["train"]
    if key.method == PRETRAIN:
        parts += [number for number in forget_sets if tree.has_copies(number, quantity)]
    elif quantity == "margins" and key.forget_set:
        parts.append(key.forget_set)
    return frozenset((quantity, part) for part in parts)


def _nan(cause: str) -> FileError:
    return FileError(cause, "Retrain that model, or delete its files: the published formula scores NaN as a perfect 0.")
