"""Ids that are saved beside the values, under a key or in a file of their own: of samples, models or epochs."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints, as_numbers
from easydub_store._base.errors import FileError, StoreError
from easydub_store.sources.arrays.context import BY_ID, Context, Portion
from easydub_store.sources.arrays.entries import Entry
from easydub_store.sources.arrays.labelled import Axis, Labelled, are_whole, as_models
from easydub_store.sources.arrays.names import Name
from easydub_store.sources.arrays.vocabulary import COVERS, PARTS, is_row_index, kind_of, words_in
from easydub_store.sources.files.tables import Table, numbers_in


class Ids(NamedTuple):
    entry: Entry
    kind: str  # an axis's letter, "first model" or "forget set"
    is_sure: bool  # `sample_ids` is, and `indices` is not
    numbers: Ints


def says_ids(name: Name) -> bool:
    return _meaning(name.last_words) is not None


class SideIds:
    def __init__(self, entries: list[Entry]) -> None:
        self._by_file: dict[str | None, list[Ids]] = defaultdict(list)  # None for files of their own
        self._used: set[Entry] = set()
        self.others: list[Entry] = []
        for entry in entries:
            meaning = _meaning(words_in(entry.keys[-1]) if entry.keys else entry.name.last_words)
            numbers = _whole_numbers(entry.value) if meaning and len(entries) > 1 else None
            if meaning and numbers is not None:
                self._by_file[entry.file if entry.keys else None].append(Ids(entry, *meaning, numbers))
            else:
                self.others.append(entry)
        epochs = {ids.numbers.item() for ids in self._all() if ids.kind == "e" and ids.numbers.size == 1}
        self._has_several_epochs = len(epochs) > 1

    @property
    def unused(self) -> list[Entry]:
        return [ids.entry for ids in self._all() if ids.entry not in self._used and ids.numbers.size > 1]

    def n_samples(self, entry: Entry) -> int | None:
        ids = self._sample_ids(entry, entry.name.cover)
        return None if ids is None else ids.numbers.shape[-1]

    def forget_set(self, entry: Entry) -> int | None:
        return next((ids.numbers.item() for ids in self._beside(entry, "forget set") if ids.numbers.size == 1), None)

    def apply(self, entry: Entry, portions: list[Portion], context: Context) -> list[Portion]:
        portions = self._with_epochs(entry, portions)
        portions = [self._with_models(entry, portion) for portion in portions]
        return [part for portion in portions for part in self._with_samples(entry, portion, context)]

    def _with_epochs(self, entry: Entry, portions: list[Portion]) -> list[Portion]:
        for ids in self._beside(entry, "e"):
            has_axis = portions[0].epoch is not None
            if ids.numbers.size == len(portions) and (self._has_several_epochs or (has_axis and ids.numbers.ndim)):
                self._used.add(ids.entry)
                epochs = ids.numbers.ravel().tolist()
                return [portion._replace(epoch=epoch) for portion, epoch in zip(portions, epochs, strict=True)]
        return portions

    def _with_models(self, entry: Entry, portion: Portion) -> Portion:
        n_models = len(portion.values)
        for ids in [] if portion.models else [*self._beside(entry, "m"), *self._beside(entry, "first model")]:
            numbers = ids.numbers.ravel()
            numbers = numbers[0] + np.arange(n_models) if ids.kind == "first model" else numbers
            if len(numbers) == n_models and (ids.is_sure or len(np.unique(numbers)) == n_models):
                self._used.add(ids.entry)
                return portion._replace(models=as_models(Axis("m", numbers)))
            if ids.is_sure and ids.numbers.ndim:
                raise FileError(f"has {n_models:,} models, but {ids.entry} lists {len(numbers):,}", "Make them agree.")
        return portion

    def _with_samples(self, entry: Entry, portion: Portion, context: Context) -> list[Portion]:
        cover = entry.name.cover or (None if portion.cover == BY_ID else portion.cover)
        if portion.ids is not None or (ids := self._sample_ids(entry, cover)) is None:
            return [portion]
        numbers, shape = ids.numbers, portion.values.shape[:2]
        if numbers.shape not in (shape, shape[1:]):
            if ids.is_sure:
                raise FileError(
                    f"has {shape[1]:,} samples, but {ids.entry} has shape {numbers.shape}", "Make them agree."
                )
            return [portion]
        self._used.add(ids.entry)
        numbers = context.from_val_start(numbers) if ids.entry.name.cover == "val" else numbers
        if numbers.ndim == 1:
            return [portion._replace(cover=BY_ID, ids=numbers)]
        rows = zip(portion.values, numbers, portion.labels, strict=True)  # each model in an order of its own
        return [portion._replace(values=row[None], cover=BY_ID, ids=own, models=(label,)) for row, own, label in rows]

    def _sample_ids(self, entry: Entry, cover: str | None) -> Ids | None:
        """A row index loses to sample ids, and says nothing if it only counts from 0."""
        found = [ids for ids in self._beside(entry, "s") if ids.entry.name.cover in (None, cover) and ids.numbers.ndim]
        is_part = bool(entry.name.parts)
        found = [ids for ids in found if ids.is_sure or is_part or not _only_counts(ids.numbers)]

        def rank(ids: Ids) -> tuple[bool, bool, int, int]:
            name = ids.entry.name
            return ids.is_sure, name.cover is not None, len(ids.entry.keys), len(name.fields) + len(name.parts)

        best = max(found, key=rank, default=None)
        for ids in found:
            if best and rank(ids) == rank(best) and not np.array_equal(ids.numbers, best.numbers):
                raise FileError(f"has both {best.entry} and {ids.entry} beside it", "Call the right one sample_ids.")
        return best

    def _beside(self, entry: Entry, kind: str) -> list[Ids]:
        nearby = [*self._by_file.get(entry.file, []), *self._by_file.get(None, [])]
        return [ids for ids in nearby if ids.kind == kind and _applies(ids.entry, entry)]

    def _all(self) -> list[Ids]:
        return [ids for found in self._by_file.values() for ids in found]


def _applies(ids: Entry, values: Entry) -> bool:
    """`sample_ids_3` goes with `margins_3`, and plain `sample_ids` with all in its folder or dict."""
    own, other = ids.name, values.name
    is_nearby = values.keys[: len(ids.keys) - 1] == ids.keys[:-1] if ids.keys else True
    numbers = [[value for _, value in (*name.fields, *name.parts)] for name in (own, other)]
    is_same_run = own.epoch in (None, other.epoch) and own.forget_set in (None, other.forget_set)
    return is_nearby and is_same_run and numbers[0] == numbers[1][: len(numbers[0])]


def _meaning(words: list[str]) -> tuple[str, bool] | None:
    if words in (["model", "start"], ["forget", "set"]):
        return "first model" if "start" in words else "forget set", True
    own = [word for word in words if word not in COVERS and word not in PARTS and word != "set"]
    text = "_".join(own)
    if text and (is_row_index(text) or text in ("order", "perm", "permutation")):
        return "s", False
    kind = kind_of(text)
    return (kind, len(own) > 1) if kind in ("s", "m", "e") else None


def _only_counts(numbers: Ints) -> bool:
    return np.array_equal(numbers, np.arange(numbers.size))


def _whole_numbers(value: Any) -> Ints | None:
    with suppress(StoreError):
        numbers: NDArray[Any]
        if isinstance(value, Table):
            numbers = numbers_in(value.column(len(value.titles) - 1), "ids", whole=True)
        elif isinstance(value, list | tuple) and value and getattr(value[0], "ndim", 0) > 0:
            numbers = np.concatenate([as_numbers(batch, "ids") for batch in value])
        else:
            numbers = value.values if isinstance(value, Labelled) else as_numbers(value, "ids")
        if numbers.size and numbers.dtype != bool and are_whole(numbers):
            return numbers.astype(np.int64).ravel() if 1 in numbers.shape else numbers.astype(np.int64)
    return None
