"""A raw tree as a catalog, which queries read in a store's place. Values may be cached, but never what it holds."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from easydub_store._base.arrays import Floats, Ints, positions_in, selector
from easydub_store._base.messages import Advance, DamageError, StoreError, id_ranges, progress
from easydub_store._base.threads import ProcessLock, cached_property, scratch_folder
from easydub_store.sources.tree.listing import VOTES, Tree, TreeArray
from easydub_store.sources.tree.loading import Loader, SegmentSpec, confirm_order, find_labels, specs_for, unreadable
from easydub_store.storage import tables
from easydub_store.storage.backends import open_backend
from easydub_store.storage.cache import Cache
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import PRETRAIN, EnsembleKey, MethodSet, ModelRow, Need, Quantity
from easydub_store.storage.manifest import Dataset, ForgetSet, Segment, derived_id
from easydub_store.storage.reader import Placement, read_into


class RawTree(Catalog):
    """A catalog that reads values from the tree's own files each time, as `verify` and a repair must."""

    version = 0
    is_raw_tree = True
    _gives_warnings = False  # which `ingest` gave when it read the same files
    _n_votes = VOTES

    def __init__(self, tree: Tree, labels: Any = None, spare_labels: Ints | None = None) -> None:
        """Take `labels` as `ingest` does. If the tree then has none, `spare_labels` turn its logits into margins."""
        self.tree = tree
        self.where = tree.where
        self.backend = tree.backend
        self._given_labels, self._spare_labels = labels, spare_labels
        self._indices: dict[int, Ints] = {}

    @cached_property
    def dataset(self) -> Dataset:
        if dataset := self.tree.measure_dataset(self.method_sets(), self._n_votes):
            return dataset
        # No size could be measured, and the first method's files will show why.
        keys = [EnsembleKey(*each, epoch) for each in self.method_sets()[:1] for epoch in self.epochs(*each)]
        specs = [SegmentSpec(key, (int(self.model_ids(key)[0]),), (TreeArray(*key[:2], "margins"),)) for key in keys]
        raise unreadable(self.tree, specs)

    def n_classes(self) -> int | None:
        return self._dataset_with_classes.n_classes

    def method_sets(self) -> list[MethodSet]:
        found = self.tree.method_sets
        return [each for each in found if self.tree.models(each)] if self.tree.backend.is_local else found

    def epochs(self, method: str, forget_set: int | None) -> list[int | None]:
        return list(self.tree.models((method, forget_set)))

    def model_ids(self, key: EnsembleKey, quantity: Quantity = "margins", origin: str | None = None) -> Ints:
        found = self.tree.models(key[:2], quantity).get(key.epoch, [])
        return np.array(found if origin in (None, "ingested") else [], np.int64)

    def forget_set_numbers(self) -> list[int]:
        return self.tree.forget_sets(self.method_sets())

    def forget_indices(self, forget_set: int) -> Ints:
        if forget_set not in self._indices:
            self.check_forget_set(forget_set)
            with self._loading([]) as loader:
                if loader.add_forget_set(forget_set):
                    confirm_order(loader, forget_set)
            self._indices |= loader.indices
        return self._indices[forget_set]

    def forget_set(self, number: int) -> ForgetSet:
        return self.tree.describe_forget_set(number, self.forget_indices(number))

    def table(self, name: str) -> pa.Table:
        if name == "samples":
            return tables.samples_table(self._dataset_with_classes, self._labels)
        if name == "models":
            return tables.models_table([row for key in self.ensembles() for row in self._model_rows(key)])
        return self.forget_sets_table()

    def read(
        self, key: EnsembleKey, quantity: Quantity, model_ids: Ints, sample_ids: Ints, forget_set: int | None = None
    ) -> Floats:
        classes = (self.n_classes() or 0,) if quantity == "logits" else ()
        out = np.empty((len(model_ids), len(sample_ids), *classes), np.float32)
        for need in self.needs_of(key, quantity, model_ids, sample_ids, forget_set):
            array = self._array(need)
            if array.samples == "forget":
                places = np.arange(len(sample_ids))
                columns = positions_in(self.forget_indices(array.forget_set or 0), sample_ids)
            else:
                is_val = array.samples == "val"
                places = np.flatnonzero((sample_ids >= self.dataset.n_train) == is_val)
                columns = sample_ids[places] - is_val * self.dataset.n_train
            self._read_into(out, need, columns, places)
        return out

    def locate(self, key: EnsembleKey, quantity: Quantity, model_id: int, sample_id: int, copy_of: int | None) -> str:
        [need] = self.needs_of(key, quantity, np.array([model_id]), np.array([sample_id]), copy_of)
        array = self._array(need)
        with self._loading([array]) as loader:
            return self.tree.backend.where(loader.path_holding(array, key.epoch, model_id, sample_id))

    def _model_rows(self, key: EnsembleKey) -> Iterable[ModelRow]:
        return self.tree.model_rows(self.dataset, key).values()

    def _array(self, need: Need) -> TreeArray:
        """Return the tree's array that holds the needed values."""
        key, _, quantity, part = need
        if isinstance(part, str):
            return TreeArray(key.method, key.forget_set, quantity, part)
        if part == key.forget_set or (key.method == PRETRAIN and self.tree.has_copies(part, quantity)):
            return TreeArray(key.method, part, quantity, "forget")
        return TreeArray(key.method, key.forget_set, quantity, "train")

    def _read_into(self, out: Floats, need: Need, columns: Ints, places: Ints) -> None:
        """Read `columns` of the needed array into `places` along the sample axis of `out`."""
        key, model_ids, quantity, _ = need
        if len(lacking := np.setdiff1d(model_ids, self.model_ids(key, quantity))):
            raise StoreError(f"{self.where} has no {quantity} for {key}, models {id_ranges(lacking)}.")
        array = self._array(need)
        source = selector(columns)
        target = selector(places)
        with self._loading([array]) as loader:
            for row, (_, rows) in enumerate(loader.models(SegmentSpec(key, tuple(model_ids.tolist()), (array,)))):
                if rows:
                    out[row, target] = rows[array][source]

    @contextmanager
    def _loading(self, arrays: list[TreeArray]) -> Iterator[Loader]:
        """Yield a loader for these arrays, and raise any problems that it has met when the block ends."""
        loader = Loader(self.tree, self.dataset)  # it is told only what the arrays need, since each fact costs files
        for array in arrays:
            for source in self.tree.sources(array):
                if array.forget_set and {array.samples, source.samples} & {"retain", "forget"}:
                    loader.indices[array.forget_set] = self.forget_indices(array.forget_set)
                if source.quantity == "logits":
                    loader.dataset = self._dataset_with_classes
                if source.quantity != array.quantity:
                    loader.labels = self._complete_labels
        yield loader
        if loader.problems:
            raise loader.problems.report(self.tree, "these models cannot be read")
        if self._gives_warnings:
            loader.problems.warn()

    @cached_property
    def _dataset_with_classes(self) -> Dataset:
        return self.tree.with_classes(self.dataset, self.method_sets())

    @cached_property
    def _labels(self) -> Ints:
        with self._loading([]) as loader:
            loader.dataset = self._dataset_with_classes
            return find_labels(loader, self.method_sets(), self._given_labels, np.full(self.dataset.n_samples, -1))

    @cached_property
    def _complete_labels(self) -> Ints | None:
        for labels in (self._labels, self._spare_labels):
            if labels is not None and len(labels) == self.dataset.n_samples and (labels >= 0).all():
                return labels
        return None


class CachedTree(RawTree):
    """A raw tree that caches what it loads as segments, since queries read a few samples of many models at a time.

    Each array's segments are listed in a file, under the fingerprint of all that they were made from.
    """

    _gives_warnings = True
    _n_votes = 1  # since more would fetch files that no query asked for

    def __init__(self, tree: Tree, cache: Cache) -> None:
        super().__init__(tree)
        self._cache = cache
        self._lock = ProcessLock()
        self._folder = cache.tree_folder(f"{tree.backend.identity} {tree.layout}", self.where) or scratch_folder(self)
        self.backend = open_backend(self._folder / "values")
        self._held: dict[tuple[EnsembleKey, TreeArray], dict[str, Segment]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedTree, (self.tree, self._cache)

    def prepare(self, needs: Iterable[Need]) -> None:
        needs = list(needs)
        with self._lock:
            while self._lacking(needs):
                with self._own_folder():
                    self._held = {}  # since another process may have written them meanwhile
                    self._write(self._lacking(needs))

    def _model_rows(self, key: EnsembleKey) -> Iterable[ModelRow]:
        """Describe an ensemble's models without their checkpoints, which would cost more listings."""
        return [{**key._asdict(), "model_id": model, "origin": "ingested"} for model in self.model_ids(key).tolist()]

    def _read_into(self, out: Floats, need: Need, columns: Ints, places: Ints) -> None:
        array = self._array(need)
        placements = []
        with self._lock:
            self.prepare([need])
            held = self._held
            for segment in self._segments(need.key, array).values():
                rows = positions_in(np.array(segment.model_ids), need.model_ids)
                if len(out_rows := np.flatnonzero(rows >= 0)):
                    placements.append(Placement(segment, array.name, rows[out_rows], columns, out_rows, places))
        try:
            read_into(self.backend, placements, out)
        except DamageError:  # evicted, cleared or damaged
            with self._lock:
                if held is self._held:  # and no other thread has seen to it
                    self._start_afresh()
            super()._read_into(out, need, columns, places)

    def _lacking(self, needs: list[Need]) -> list[SegmentSpec]:
        """List the segments that the cache lacks. Val gets its own, since a segment has one axis of samples."""
        lacking: dict[tuple[EnsembleKey, bool], dict[TreeArray, set[int]]] = defaultdict(lambda: defaultdict(set))
        for need in needs:
            arrays = [self._array(need)]
            if need.key.forget_set and (need.quantity, arrays[0].samples) == ("margins", "train"):
                arrays.append(arrays[0]._replace(samples="forget"))  # whose files are being fetched anyway
            for array in arrays:
                held = (segment.model_ids for segment in self._segments(need.key, array).values())
                lacking[need.key, array.samples == "val"][array] |= set(need.model_ids.tolist()).difference(*held)
        return [spec for (key, _), models in lacking.items() for spec in specs_for(key, models)]

    def _segments(self, key: EnsembleKey, array: TreeArray) -> dict[str, Segment]:
        """Return an array's cached segments, by fingerprint. If any one's files have changed, the cache is emptied."""
        if (key, array) not in self._held:
            segments = {}
            with suppress(StoreError, msgspec.MsgspecError, ValueError):
                segments = msgspec.json.decode(self.backend.read(_list_path(key, array)), type=dict[str, Segment])
            if any(name != self._fingerprint(key, array, segment) for name, segment in segments.items()):
                self._start_afresh()
                segments = {}
            self._held[key, array] = segments
        return self._held[key, array]

    def _fingerprint(self, key: EnsembleKey, array: TreeArray, segment: Segment) -> str:
        with self._loading([array]) as loader:
            return derived_id(loader.fingerprint([SegmentSpec(key, segment.model_ids, (array,))]), segment)

    def _write(self, specs: list[SegmentSpec]) -> None:
        def write(spec: SegmentSpec, advance: Advance) -> Segment | None:
            return loader.write(spec, self.backend, loader.fingerprint([spec]), advance)

        arrays = [array for spec in specs for array in spec.arrays]
        n_models = sum(len(spec.model_ids) for spec in specs)
        with self._loading(arrays) as loader, progress("Reading models", n_models) as advance:
            written = loader.write_all(write, specs, advance)
        for spec, segment in zip(specs, written, strict=True):
            self._cache.account(segment.n_bytes)
            for array in spec.arrays:
                segments = self._segments(spec.key, array)
                segments[self._fingerprint(spec.key, array, segment)] = segment
                self.backend.write(_list_path(spec.key, array), msgspec.json.encode(segments))

    def _start_afresh(self) -> None:
        shutil.rmtree(self.backend.root, ignore_errors=True)
        self._held = {}

    @contextmanager
    def _own_folder(self) -> Iterator[None]:
        """Keep other processes out of the folder, so that two do not download the same files."""
        from filelock import FileLock

        try:
            with FileLock(self._folder / "lock"):
                os.utime(self._folder)  # which keeps it from being evicted
                yield
        except OSError as error:
            raise StoreError(
                f"Cannot cache {self.where} in {self._folder}: {error.strerror}. Set XDG_CACHE_HOME to another disk."
            ) from error


def _list_path(key: EnsembleKey, array: TreeArray) -> str:
    return f"lists/{derived_id(key, array)}.json"
