"""One version of a store: its values by model id and sample id, whichever segments hold them, and its tables."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arguments import check_count
from easydub_store._base.arrays import Floats, IdIndex, Ints, positions_in
from easydub_store._base.messages import DamageError, StoreError, hint, some
from easydub_store._base.threads import ProcessLock, cached_property
from easydub_store.storage import log
from easydub_store.storage.backends.base import Backend, MissingError, UnreachableError
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.files import forget_ids_in, is_unfinished, occupants
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey, MethodSet, Quantity, SampleGroup, array_name
from easydub_store.storage.manifest import Dataset, ForgetSet, Manifest, Segment, forget_set_table, model_ids_in
from easydub_store.storage.reader import Placement, read_into

if TYPE_CHECKING:
    import pyarrow as pa

_MANY_SEGMENTS = 40
_SAMPLES_TAKEN_ON_TRUST = 5_000_000


class Snapshot(Catalog):
    """The catalog of one version. Any `tables` that are given stand in for the stored ones."""

    def __init__(self, backend: Backend, manifest: Manifest, tables: Mapping[str, "pa.Table"] | None = None) -> None:
        self.backend, self.manifest = backend, manifest
        self.where = backend.where()
        self.version = manifest.version
        self._tables = dict(tables or {})
        self._indexes: dict[int, IdIndex] = {}
        self._lock = ProcessLock()

    def __reduce__(self) -> tuple[type["Snapshot"], tuple[Backend, Manifest]]:
        return Snapshot, (self.backend, self.manifest)

    @staticmethod
    def open(backend: Backend, version: int | str | None = None) -> "Snapshot | None":
        """The version with that number or tag, by default the latest. None where there is no store."""
        if isinstance(version, str):
            current = Snapshot.open(backend)
            return current and Snapshot.open(backend, current.tagged(version))
        if version is None:
            manifest = log.latest_manifest(backend)
            return Snapshot(backend, manifest) if manifest else None
        check_count("version", version)
        entry = log.read_entry(backend, version)
        if entry and isinstance(record := log.with_pages(backend, entry), Manifest):
            return Snapshot(backend, record)
        if not (latest := log.latest_manifest(backend)):
            return None
        if entry:
            raise log.PrunedError(f"Version {version} of {backend.where()} was pruned. Its latest is {latest.version}.")
        if version < latest.version:
            raise DamageError(backend.where(log.manifest_path(version)), "is missing")
        raise StoreError(f"{backend.where()} has no version {version}. Its latest is {latest.version}.")

    @staticmethod
    def open_for_writing(backend: Backend) -> "Snapshot | None":
        """The very latest version, or None where a new store may be started."""
        backend.begin_writing(is_append=False)
        backend.refresh()
        if manifest := log.latest_manifest(backend, allow_stale=False):
            backend.begin_writing(is_append=True)
            return Snapshot(backend, manifest)
        names = sorted(entry.name for entry in occupants(backend))
        if not names or is_unfinished(backend):
            return None
        if log.last_listed(backend):  # another writer has just made the first version
            return Snapshot.open_for_writing(backend)
        raise StoreError(
            f"{backend.where()} is not a store, and already holds {some(names, 3)}. Choose a new or empty folder."
        )

    def tagged(self, name: str) -> int:
        """The version that one of this version's tags names."""
        tags = self.manifest.tags
        if not isinstance(name, str) or name not in tags:
            known = f"Its tags are: {some(tags, 20)}." if tags else "It has no tags."
            raise StoreError(f"{self.where} has no tag {name!r}. {known} `history()` lists its versions.")
        return tags[name]

    def uncached(self) -> "Snapshot":
        """The same version, read from the files themselves."""
        return Snapshot(self.backend.uncached(), self.manifest, self._tables)

    def succeeded_by(self, manifest: Manifest) -> "Snapshot":
        """A later version, which need not read again the tables that it shares with this one."""
        before, after = self.manifest.tables, manifest.tables
        with self._lock:
            shared = {name: table for name, table in self._tables.items() if before.get(name) == after.get(name)}
        return Snapshot(self.backend, manifest, shared)

    def confirm_size(self) -> None:
        """Check a claim to very many samples against the files, before a query makes arrays of that size."""
        if self.dataset.n_samples <= _SAMPLES_TAKEN_ON_TRUST:
            return
        for segment in self.manifest.segments:
            if (array := segment.arrays.get("margins")) and array.shape[1] == self.dataset.n_samples:
                size = array.shards[0].size
                with suppress(MissingError, UnreachableError):
                    if self.backend.read(segment.shard_path("margins", 0), range(size - 1, size)):
                        return
        if "samples" in self.manifest.tables:
            self.table("samples")

    def advise(self) -> None:
        """Hint at `compact` if an ensemble is in many small segments, as appends of format 1 left it."""
        for segments in self.manifest.ensembles.values():
            if len(segments) >= _MANY_SEGMENTS and sum(segment.is_small for segment in segments) >= _MANY_SEGMENTS:
                hint(f"{segments[0].key} is in {len(segments):,} segments, which slows reading. `compact` merges them.")
                return

    @property
    def dataset(self) -> Dataset:
        return self.manifest.dataset

    def method_sets(self) -> list[MethodSet]:
        return list(self._epochs)

    def epochs(self, method: str, forget_set: int | None) -> list[int | None]:
        return list(self._epochs.get((method, forget_set), ()))

    @cached_property
    def _epochs(self) -> dict[MethodSet, list[int | None]]:
        epochs = defaultdict(list)
        for key in sorted(self.manifest.ensembles, key=EnsembleKey.order):
            epochs[key[:2]].append(key.epoch)
        return epochs

    def segments(self, key: EnsembleKey, name: str | None = None) -> list[Segment]:
        return [s for s in self.manifest.ensembles.get(key, ()) if name is None or name in s.arrays]

    def model_ids(self, key: EnsembleKey, quantity: Quantity = "margins", origin: str | None = None) -> Ints:
        names = {quantity, array_name(quantity, key.forget_set)}
        segments = [s for s in self.segments(key) if origin in (None, s.origin) and not names.isdisjoint(s.arrays)]
        return np.array(sorted(model_ids_in(segments)), np.int64)

    def splits(self, key: EnsembleKey) -> tuple[str, ...]:
        segments = self.manifest.ensembles.get(key)
        return segments[0].splits if segments and segments[0].splits else super().splits(key)

    def holders(self, key: EnsembleKey, quantity: Quantity, part: SampleGroup) -> list[Segment]:
        if isinstance(part, int):
            return self.segments(key, array_name(quantity, part))
        first = 0 if part == "train" else self.dataset.n_train
        segments = self.segments(key, quantity)
        return [s for s in segments if s.first_sample <= first < s.first_sample + s.arrays[quantity].shape[1]]

    @cached_property
    def forget_sets(self) -> dict[int, ForgetSet]:
        return {record.number: record for record in self.manifest.forget_sets}

    def forget_set_numbers(self) -> list[int]:
        return list(self.forget_sets)

    def forget_set(self, number: int) -> ForgetSet:
        return self.forget_sets[number]

    def forget_indices(self, forget_set: int) -> Ints:
        return self._index_of(self.check_forget_set(forget_set)).ids

    def stored_indices(self, number: int) -> Ints:
        """Read a forget set's ids from its table and not from a segment, so that a write meets any damage to it."""
        from easydub_store._base import arrow

        name = forget_set_table(number) if forget_set_table(number) in self.manifest.tables else "forget_sets"
        table = self.stored_table(name)
        ids = arrow.to_numpy(table["sample_id"])
        ids = ids[arrow.to_numpy(table["forget_set"]) == number] if name == "forget_sets" else ids
        if not self._is_valid_set(ids, number):
            where = self.backend.where(self.manifest.tables[name].path)
            raise DamageError(where, f"has samples for forget set {number} that do not fit the manifest")
        return ids

    def _index_of(self, number: int) -> IdIndex:
        if number not in self._indexes:
            copied = self._copied_indices(number)
            ids = self.stored_indices(number) if copied is None else copied
            ids.flags.writeable = False
            self._indexes[number] = IdIndex(ids)
        return self._indexes[number]

    def _copied_indices(self, number: int) -> Ints | None:
        """A set's ids as its oracles' segment lists them. From a disk that takes less time than importing Arrow."""
        keys = [EnsembleKey(ORACLE, number, epoch) for epoch in self.epochs(ORACLE, number)]
        holders = [segment for key in keys for segment in self.holders(key, "margins", number)]
        if holders and self.backend.is_local:
            with suppress(DamageError, zlib.error, ValueError):
                ids = forget_ids_in(self.backend, holders[0], number)
                return ids if self._is_valid_set(ids, number) else None
        return None

    def _is_valid_set(self, ids: Ints, number: int) -> bool:
        """Whether these are as many distinct training samples as that forget set has."""
        bounded = np.concatenate([[-1], np.sort(ids), [self.dataset.n_train]])
        return len(ids) == self.forget_set_size(number) and bool((np.diff(bounded) > 0).all())

    def table(self, name: str) -> "pa.Table":
        if name == "models":
            return self._models_table
        return self.forget_sets_table() if name == "forget_sets" else self.stored_table(name)

    @cached_property
    def _models_table(self) -> "pa.Table":
        from easydub_store.storage.tables import live_models

        return live_models(self.backend, self.manifest, self.stored_table("models"))

    def sample_table(self, name: str) -> "pa.Table | None":
        return self.stored_table(name) if name in self.manifest.tables else None

    def stored_table(self, name: str) -> "pa.Table":
        """Read one table's file. The rows are cached, except those of `samples`' columns, which may be very many."""
        from easydub_store.storage.tables import read_table

        with self.reading():
            if name.startswith(("label/", "annotation/")):
                return read_table(self.backend, self.manifest, name)
            with self._lock:
                if name not in self._tables:
                    self._tables[name] = read_table(self.backend, self.manifest, name)
                return self._tables[name]

    def read(
        self, key: EnsembleKey, quantity: Quantity, model_ids: Ints, sample_ids: Ints, forget_set: int | None = None
    ) -> Floats:
        classes = (self.dataset.n_classes or 0,) if quantity == "logits" else ()
        out = np.empty((len(model_ids), len(sample_ids), *classes), np.float32)
        if not out.size:
            return out
        # Only pretrain's copies can differ from the same columns of the full array; any other's are just cheaper.
        if forget_set is None and key.method != PRETRAIN and self._all_forgotten(key, sample_ids):
            forget_set = key.forget_set
        n_found = np.zeros(len(model_ids), np.int64)
        placements = []
        if forget_set is not None:
            positions = self._index_of(forget_set).positions(sample_ids)
            assert (positions >= 0).all()
            for segment in self.holders(key, quantity, forget_set):
                rows, out_rows = _rows(segment, model_ids, n_found == 0)
                name = array_name(quantity, forget_set)
                placements.append(Placement(segment, name, rows, positions, out_rows, np.arange(len(positions))))
                n_found[out_rows] += len(positions)
        uncopied = n_found == 0
        if uncopied.any():
            columns_in = cache(partial(_columns, sample_ids))  # most segments span the same samples
            for segment in self.segments(key, quantity):
                rows, out_rows = _rows(segment, model_ids, uncopied)
                if len(rows):
                    columns, out_columns = columns_in(segment.first_sample, segment.arrays[quantity].shape[1])
                    placements.append(Placement(segment, quantity, rows, columns, out_rows, out_columns))
                    n_found[out_rows] += len(columns)
        if (n_found != len(sample_ids)).any():
            lacking = some(model_ids[n_found != len(sample_ids)])
            fix = " Run `build_store()` again with `logits=True`." if quantity == "logits" else ""
            raise StoreError(f"{self.where} has no {quantity} for models {lacking} of {key}.{fix}")
        with self.reading():
            read_into(self.backend, placements, out)
        return out

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn a DamageError in the block into PrunedError, if a prune has taken this version's files."""
        try:
            yield
        except DamageError:
            if log.tombstone_of(self.backend, self.version):
                raise log.PrunedError(
                    f"Version {self.version} of {self.where} was pruned while it was open. Open the store again."
                ) from None
            raise

    def _all_forgotten(self, key: EnsembleKey, sample_ids: Ints) -> bool:
        if key.forget_set is None or len(sample_ids) > self.forget_set_size(key.forget_set):
            return False
        return bool((self._index_of(key.forget_set).positions(sample_ids) >= 0).all())


def _rows(segment: Segment, model_ids: Ints, wanted: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """The segment's rows that hold wanted models, and those models' places in `model_ids`."""
    rows = positions_in(np.array(segment.model_ids), model_ids)
    out_rows = np.flatnonzero((rows >= 0) & wanted)
    return rows[out_rows], out_rows


def _columns(sample_ids: Ints, first: int, width: int) -> tuple[Ints, Ints]:
    """An array's columns that hold wanted samples, and those samples' places in `sample_ids`."""
    held = np.flatnonzero((sample_ids >= first) & (sample_ids < first + width))
    return sample_ids[held] - first, held
