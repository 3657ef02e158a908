"""Mending a store from a source, before `ingest` or `copy` adds to it.

A file is put back only if the new bytes have the checksum that the manifest records, which also mends older versions.
What cannot be made again byte for byte, such as Parquet under another pyarrow, goes into a new version.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.messages import DamageError, StoreError, id_ranges, logger, plural, some, warn
from easydub_store.storage import log, tables
from easydub_store.storage.backends.base import Backend, Buffer
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.files import HINT, forget_ids_in, read_checked
from easydub_store.storage.keys import EnsembleKey, ModelRow, parse_array_name
from easydub_store.storage.manifest import Content, ForgetSet, LogEntry, Segment, forget_set_table, shared_forget_sets
from easydub_store.storage.segments import metadata_files
from easydub_store.storage.shards import encode_shard
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write import verify
from easydub_store.write.compare import compare_everything, matching_models
from easydub_store.write.history import entries
from easydub_store.write.rewrite import Extract, read_array, rewrite
from easydub_store.write.transaction import Transaction, keep_trying
from easydub_store.write.verify import Fault, File, find_faults

Found = TypeVar("Found")


def repair(
    backend: Backend, source: Catalog, keys: Collection[EnsembleKey], tagged: Mapping[str, Snapshot] | None = None
) -> Snapshot | None:
    """Mend the log, the tables and these ensembles, and each tagged version from the source's of the same name.

    Returns the store's latest version, or None if there is no store.
    """
    direct = backend.uncached()
    direct.begin_writing(is_append=False)
    mended = _mend_log(direct)
    try:
        store = Snapshot.open_for_writing(direct)
    except DamageError as error:
        raise StoreError(
            f"{error.where} {error.cause}, and the store has no spare of it. Restore it from a backup, "
            "or make a new store: from the source, or with `copy` from an earlier `version=`."
        ) from None
    if store is None:
        return None
    store = keep_trying(direct, store, lambda latest: _Attempt(backend, latest, source, keys, mended).run())
    checked = {segment.id for segment in store.manifest.segments if segment.key in keys}
    for name, its_source in (tagged or {}).items():
        if name in store.manifest.tags and (older := Snapshot.open(direct, store.manifest.tags[name])):
            its_keys = {segment.key for segment in older.manifest.segments if segment.id not in checked}
            _Attempt(backend, older, its_source, its_keys, mended).restore_files()
    if mended:
        direct.flush()
        logger.warning(f"Repaired {plural(len(mended), 'file')} of {backend.where()}: {some(mended)}.")
    return Snapshot(backend, store.manifest)


def _mend_log(backend: Backend) -> list[str]:
    """Restore the latest entry and the hint from the spare, which is written only after its version is committed."""
    try:
        version, data = verify.read_spare(backend)
    except StoreError:
        return []
    mended = {}
    try:
        if version:
            log.decode(log.read_version(backend, version) or b"", backend.where())
    except DamageError:
        mended[log.stored_path(backend, version)] = data
    hinted, sha256 = log.read_hint(backend)
    if hinted != version and sha256 == Content.of(data).sha256:
        mended[HINT] = log.companions(version, data)[HINT]
    for path, data in mended.items():
        backend.write(path, data)
    backend.flush()
    return list(mended)


class _Attempt:
    """One try at mending a version. The path of each file that it mends is added to `mended`."""

    def __init__(
        self, cached: Backend, store: Snapshot, source: Catalog, keys: Collection[EnsembleKey], mended: list[str]
    ) -> None:
        self._store = store
        self._backend = store.backend
        self._source = source
        self._keys = keys
        self._mended = mended
        self._cached = Snapshot(cached, store.manifest)  # as readers see it, so that they lose its damaged chunks
        self._tables: dict[str, pa.Table] = {}  # that stand in for damaged ones

    def run(self) -> Snapshot | None:
        """Mend the version and return it, or return None if a new one was needed and lost the race."""
        manifest = self._store.manifest
        lost = self._mend_pages_and_tables()
        self._rebuild_forget_sets(lost)  # first, since no forget column can be read without them
        stale = self._mend_segments()
        if names := [name for name in ("samples", "models") if name in lost]:
            self._rebuild_tables(names)
        self._mend_checkpoints()

        transaction = Transaction(self._store)
        for name, fault in lost.items():
            if name in self._tables:
                if not self._restore(fault.file, tables.as_parquet(self._tables[name])):
                    transaction.put_table(name, self._tables[name])
                    self._mended.append(fault.file.path)
            elif name in transaction.manifest.tables:
                warn(f"{fault} It stays so: {self._source.where} does not have it.")
        for segment in stale:
            transaction.replace_segments([segment], rewrite(self._store, Extract.of(segment), self._backend))
            self._mended.append(segment.folder)
        return self._store if transaction.manifest == manifest else transaction.commit("repair")

    def restore_files(self) -> None:
        """Mend an older version, which can only be done byte for byte."""
        for fault in self._mend_pages_and_tables().values():
            raise self._hopeless(fault.file.path, "does not have it")
        self._mend_segments()
        self._mend_checkpoints()

    def _mend_pages_and_tables(self) -> dict[str, Fault]:
        """Restore pages and tables from sound copies, and return the faults of the tables that have none, by name."""
        manifest = self._store.manifest
        source = self._source
        pages = verify.log_pages(manifest.entry)  # each has a sound twin, or the store would not have opened
        self._restore_copies(find_faults(self._store, pages), self._backend, pages)
        offered = verify.table_files(source.manifest) if isinstance(source, Snapshot) else []
        lost = self._restore_copies(find_faults(self._store, verify.table_files(manifest)), source.backend, offered)
        names = {table.path: name for name, table in manifest.tables.items()}
        return {names[fault.file.path]: fault for fault in lost}

    def _mend_checkpoints(self) -> None:
        source = self._source
        if source.is_raw_tree:  # a tree has none of the store's own
            return
        models = [row for (key, _), row in self._store.models.items() if key in self._keys]
        files = verify.checkpoints(self._backend, models)
        if files and (faults := find_faults(self._store, files, self._backend.walk("checkpoints"))):
            offered = verify.checkpoints(source.backend, source.models.values())
            for fault in self._restore_copies(faults, source.backend, offered):
                warn(f"{fault} It stays so: {source.where} does not have it.")

    def _restore_copies(self, faults: list[Fault], place: Backend, offered: list[File]) -> list[Fault]:
        """Restore files from sound ones with the same checksum, and return the faults that are left."""

        def restore(file: File) -> bool:
            for path in [each.path for each in offered if each.content == file.content]:
                with suppress(DamageError):
                    return self._restore(file, read_checked(place, path, file.content, cached=False))
            return False

        return [fault for fault in faults if not restore(fault.file)]

    def _restore(self, file: File, data: Buffer) -> bool:
        if is_right := Content.of(data) == file.content:
            self._backend.write(file.path, data)
            self._mended.append(file.path)
        return is_right

    def _substitute(self, stand_ins: dict[str, pa.Table], **changes: object) -> None:
        self._tables |= stand_ins
        self._store = Snapshot(self._backend, replace(self._store.manifest, **changes), self._tables)

    def _rebuild_forget_sets(self, lost: dict[str, Fault]) -> None:
        manifest = self._store.manifest
        shared = shared_forget_sets(manifest) if "forget_sets" in lost else []
        apart = [record for record in manifest.forget_sets if forget_set_table(record.number) in lost]
        if not shared and not apart:
            return
        indices = _salvage_forget_sets(self._store, self._source, shared + apart)
        gone = [record.number for record in shared + apart if record.number not in indices]
        if any(segment.forget_set in gone for segment in manifest.segments):
            fault = lost.get(forget_set_table(gone[0])) or lost["forget_sets"]
            raise self._hopeless(fault.file.path, f"lacks forget set {some(gone)}")
        if gone:
            warn(f"Forget set {some(gone)} had no models and no other copy, and is lost. Add it again.")
        found = [record.number for record in apart if record.number in indices]
        stand_ins = {forget_set_table(number): tables.own_table(indices[number]) for number in found}
        if shared:
            records = [record for record in shared if record.number in indices]
            stand_ins["forget_sets"] = tables.forget_sets_table(records, indices.__getitem__)
        self._substitute(
            stand_ins,
            forget_sets=tuple(record for record in manifest.forget_sets if record.number not in gone),
            tables={name: table for name, table in manifest.tables.items() if name not in map(forget_set_table, gone)},
        )

    def _rebuild_tables(self, names: Sequence[str]) -> None:
        """Rebuild `samples` or `models`. No checksum vouches for the result, so the source's values must all match."""
        store, source = self._store, self._source
        bare: dict[EnsembleKey, list[int]] = {}
        if "samples" in names:
            labels = _salvage_labels(store, source)
            dataset = replace(store.dataset, n_labelled=int((labels >= 0).sum()))
            self._substitute({"samples": tables.samples_table(dataset, labels)}, dataset=dataset)
        if "models" in names:
            table, bare = _salvage_models(store, source)
            self._substitute({"models": table})
        differences, n_values = compare_everything(self._store, source)
        if differences or not n_values:
            raise self._hopeless(store.manifest.tables[names[0]].path, "holds other models")
        if self._store.dataset.n_labelled < store.dataset.n_labelled:
            warn(f"{source.where} lacks labels that the store had. `build_store(labels=…)` gives them again.")
        for key, model_ids in bare.items():
            models = id_ranges(model_ids)
            warn(f"The seed, recipe, cost and checkpoint of {key}, models {models}, are lost. Their values are kept.")

    def _mend_segments(self) -> list[Segment]:
        """Mend shards and metadata, and return the segments whose metadata cannot be made again byte for byte."""
        backend = self._backend
        segments = {s.folder: s for s in self._store.manifest.segments if s.key in self._keys}
        listing = backend.walk("segments") if segments else {}
        faults = find_faults(self._cached, verify.files_of_segments(backend, segments.values()), listing)
        shards = [fault for fault in faults if fault.file.shard_of]
        hopeless = [fault.file.path for fault in shards if not self._mend_shard(fault)]
        stale = []
        for folder in dict.fromkeys(fault.file.path.partition(".zarr/")[0] + ".zarr" for fault in faults):
            is_readable = not any(path.startswith(folder) for path in hopeless)
            if not self._mend_metadata(segments[folder]) and is_readable:
                stale.append(segments[folder])
        return stale

    def _mend_shard(self, fault: Fault) -> bool:
        assert fault.file.shard_of
        segment, name, shard = fault.file.shard_of
        array = segment.arrays[name]
        columns = array.columns_of(shard)
        model_ids = np.array(segment.model_ids)[array.rows_of(shard)]
        number = parse_array_name(name)[1]
        samples = self._store.forget_indices(number) if number else Extract.of(segment).samples
        sample_ids = samples[columns.start : columns.stop]

        def band(start: int, trusts_own: bool) -> Floats:
            ids = model_ids[start : start + array.chunk[0]]
            if trusts_own:
                with suppress(DamageError):
                    return read_array(self._store, segment.key, name, ids, sample_ids)
            return read_array(self._source, segment.key, name, ids, sample_ids)

        # The store's own chunks serve where they pass. But in format 1, so does a chunk that lies in another's place.
        for trusts_own in (True, False):
            rows = (row for start in range(0, len(model_ids), array.chunk[0]) for row in band(start, trusts_own))
            try:
                data = encode_shard(array, shard, rows)
            except log.PrunedError:
                raise
            except StoreError as error:
                warn(f"{fault} It stays so: {error}")
                return False
            if self._restore(fault.file, data):
                return True
        raise self._hopeless(fault.file.path, f"has other values for {fault.affects}")

    def _mend_metadata(self, segment: Segment) -> bool:
        indices = {z: self._store.stored_indices(z) for _, z in map(parse_array_name, segment.arrays) if z}
        key = segment.key._replace(method=segment.written_as or segment.method)
        made = metadata_files(key, segment.arrays, segment.model_ids, segment.first_sample, indices)
        files = [File(f"{segment.folder}/{name}", Content.of(data), name) for name, data in made.items()]
        if Content.of(made["zarr.json"]) != segment.metadata:
            return not find_faults(self._store, verify.files_of_segments(self._backend, [segment]))
        for fault in find_faults(self._store, files):
            self._restore(fault.file, made[fault.file.holds])
        return True

    def _hopeless(self, path: str, cause: str) -> StoreError:
        return StoreError(
            f"{self._backend.where(path)} is damaged, and cannot be repaired from {self._source.where}, which {cause}. "
            "Use the source that the store was made from, or a copy of the store."
        )


def _salvage_forget_sets(store: Snapshot, source: Catalog, lost: list[ForgetSet]) -> dict[int, Ints]:
    """Find what can be found of lost sets. A segment's copy is best, since it fixes the order of its columns."""

    def lost_sets_in(version: Snapshot) -> dict[int, Ints]:
        return {r.number: version.stored_indices(r.number) for r in lost if r.number in version.forget_sets}

    earlier = _from_earlier(store, "forget_sets", lost_sets_in) or {}

    def find(record: ForgetSet) -> Ints:
        number = record.number
        for segment in store.manifest.segments:
            if any(parse_array_name(name)[1] == number for name in segment.arrays):
                with suppress(DamageError):
                    return forget_ids_in(store.backend, segment, number)
        could_be_theirs = record.origin == "ingested" or not source.is_raw_tree  # a tree's set 11 is not a user's
        if number not in earlier and could_be_theirs and number in source.forget_set_numbers():
            return source.forget_indices(number)
        return earlier.get(number, np.arange(0))

    return {record.number: indices for record in lost if len(indices := find(record)) == record.size}


def _salvage_labels(store: Snapshot, source: Catalog) -> Ints:
    if (held := _from_earlier(store, "samples", Snapshot.labels)) is None:
        held = np.full(store.dataset.n_samples, -1)
    fits = source.dataset.n_samples == store.dataset.n_samples
    return np.where(held >= 0, held, source.labels()) if fits else held


def _salvage_models(store: Snapshot, source: Catalog) -> tuple[pa.Table, dict[EnsembleKey, list[int]]]:
    """Rebuild the `models` table. Also return the models of which only the ids and origin are still known."""
    earlier = _from_earlier(store, "models", lambda version: _unchanged_rows(version, store)) or {}
    in_log = {(row.key, row.model_id) for row in store.manifest.models}
    origins = {(each.key, model): each.origin for each in store.manifest.segments for model in each.model_ids}
    rows = []
    bare = defaultdict(list)
    for (key, model), origin in origins.items():
        if (key, model) not in in_log:
            row = earlier.get((key, model)) or source.models.get((key, model), {})
            if row.get("origin") != origin:
                row = {**key._asdict(), "model_id": model, "origin": origin}
                bare[key].append(model)
            rows.append(row)
    return tables.models_table(rows), bare


def _unchanged_rows(earlier: Snapshot, store: Snapshot) -> dict[tuple[EnsembleKey, int], ModelRow]:
    """Return the rows of models that both versions have. A replaced ensemble has others under the same ids."""
    rows: dict[tuple[EnsembleKey, int], ModelRow] = {}
    for key in earlier.ensembles():
        is_intact = {each.id for each in earlier.segments(key)} <= {each.id for each in store.segments(key)}
        model_ids = earlier.model_ids(key) if is_intact else matching_models(store, key, earlier, key)
        rows |= {(key, model): earlier.models[key, model] for model in model_ids.tolist()}
    return rows


def _from_earlier(store: Snapshot, name: str, read: Callable[[Snapshot], Found]) -> Found | None:
    """Return what `read` finds in the last version that has an older, sound file of that table."""
    table = store.manifest.tables.get(name)
    first_with = store.version
    for entry in entries(store.backend, range(store.version - 1, 0, -1)):
        if not isinstance(entry, LogEntry):
            break
        if listed := entry.tables.get(name):
            with suppress(StoreError):
                if listed != table and (earlier := Snapshot.open(store.backend, first_with - 1)):
                    return read(earlier)
            table = listed
            first_with = entry.version
    return None
