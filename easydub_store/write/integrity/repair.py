"""Mending a store from a source, before `ingest` or `copy` adds to it.

A file is put back only if the new bytes have the checksum that the manifest records, which also mends older versions.
What cannot be made again byte for byte, such as Parquet under another pyarrow, goes into a new version.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from easydub_store._base.arrays import Floats
from easydub_store._base.errors import DamageError, StoreError
from easydub_store._base.notices import logger, warn
from easydub_store._base.wording import id_ranges, plural, some
from easydub_store.storage import tables
from easydub_store.storage.backends.base import Backend, Data
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.files import HINT, read_checked
from easydub_store.storage.inventory import checkpoint_files
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.log_files import companions, read_hint, read_version, stored_path
from easydub_store.storage.manifest import Content, Segment
from easydub_store.storage.manifest_checks import forget_set_table, shared_forget_sets
from easydub_store.storage.manifest_json import decode
from easydub_store.storage.segments import metadata_files
from easydub_store.storage.shards import encode_shard
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.draft import Draft
from easydub_store.write.integrity import damage, salvage
from easydub_store.write.integrity.against import compare_with
from easydub_store.write.integrity.damage import Fault, File
from easydub_store.write.rewrite import Extract, columns_of, read_array, rewrite
from easydub_store.write.table_plan import own_table


def repair(backend: Backend, source: Catalog, is_chosen: Callable[[EnsembleKey], bool]) -> None:
    """Checks the manifest, the tables, and the chosen ensembles."""
    direct = backend.uncached()
    direct.begin_writing(is_append=False)
    mended = _mend_log(direct)
    while snapshot := _open(direct):
        attempt = _Attempt(snapshot, source, is_chosen)
        is_done = attempt.run()
        damage.forget_cached(backend, attempt.faults)
        mended += attempt.mended
        if is_done:
            break
    if mended:
        direct.flush()
        logger.warning(f"Repaired {plural(len(mended), 'file')} of {backend.where()}: {some(mended)}.")


def _mend_log(backend: Backend) -> list[str]:
    """From the spare, which is written only after its version is committed."""
    try:
        version, data = damage.read_spare(backend) or (0, b"")
    except StoreError:
        return []
    mended = {}
    try:
        if version:
            decode(read_version(backend, version) or b"", backend.where())
    except DamageError:
        mended[stored_path(backend, version)] = data
    hinted, sha256 = read_hint(backend)
    if hinted != version and sha256 == Content.of(data).sha256:
        mended[HINT] = companions(version, data)[HINT]
    for path, data in mended.items():
        backend.write(path, data)
    backend.flush()
    return list(mended)


def _open(backend: Backend) -> Snapshot | None:
    try:
        return Snapshot.open_for_writing(backend)
    except DamageError as error:
        raise StoreError(
            f"{error.where} {error.cause}, and the store has no spare of it. Restore it from a backup, "
            "or make a new store: from the source, or with `copy` from an earlier `version=`."
        ) from None


class _Attempt:
    def __init__(self, snapshot: Snapshot, source: Catalog, is_chosen: Callable[[EnsembleKey], bool]) -> None:
        self._store, self._backend, self._source, self._is_chosen = snapshot, snapshot.backend, source, is_chosen
        self._tables: dict[str, pa.Table] = {}  # that stand in for damaged ones
        self.mended: list[str] = []
        self.faults: list[Fault] = []  # of segments

    def run(self) -> bool:
        """False if it lost the race for a new version."""
        backend, manifest = self._backend, self._store.manifest
        self._mend_pages()
        lost = self._mend_tables_from_copies()
        self._salvage_forget_sets(lost)  # first, since no forget column can be read without them
        stale = self._mend_segments()
        if names := sorted(lost.keys() & {"samples", "models"}, reverse=True):
            self._salvage_other_tables(names)
        self._mend_checkpoints()

        draft = Draft(self._store)
        for name, fault in lost.items():
            if name in self._tables:
                if not self._restore(fault.file.path, fault.file.content, tables.as_parquet(self._tables[name])):
                    draft.put_table(name, self._tables[name])
                    self.mended.append(fault.file.path)
            elif name in draft.manifest.tables:
                warn(f"{fault} It stays so: {self._source.where} does not have it.")
        for segment in stale:
            draft.replace_segments([segment], rewrite(self._store, Extract.of(segment), backend))
            self.mended.append(segment.folder)
        return draft.manifest == manifest or draft.commit("repair") is not None

    def _mend_pages(self) -> None:
        """Each from its twin, without which the store would not have opened."""
        files = damage.log_pages(self._store.manifest.entry)
        for fault in damage.find_faults(self._backend, files) if files else ():
            path, content = fault.file[:2]
            twin = next(file for file in files if file.content == content and file.path != path)
            self._restore(path, content, read_checked(self._backend, twin.path, content))

    def _mend_tables_from_copies(self) -> dict[str, Fault]:
        """Returns the damaged tables of which the source has no sound copy."""
        manifest, source = self._store.manifest, self._source
        offered = {t.content: t.path for t in source.manifest.tables.values()} if isinstance(source, Snapshot) else {}
        lost = {}
        for fault in damage.find_faults(self._backend, damage.table_files(manifest)):
            path, content = fault.file[:2]
            with suppress(DamageError):
                if content in offered:
                    self._restore(path, content, read_checked(source.backend, offered[content], content, cached=False))
                    continue
            lost[path] = fault
        return {name: lost[table.path] for name, table in manifest.tables.items() if table.path in lost}

    def _restore(self, path: str, content: Content, data: Data) -> bool:
        if is_right := Content.of(data) == content:
            self._backend.write(path, data)
            self.mended.append(path)
        return is_right

    def _use(self, stand_ins: dict[str, pa.Table], **changes: object) -> None:
        self._tables |= stand_ins
        self._store = Snapshot(self._backend, replace(self._store.manifest, **changes), self._tables)

    def _salvage_forget_sets(self, lost: dict[str, Fault]) -> None:
        manifest = self._store.manifest
        shared = shared_forget_sets(manifest) if "forget_sets" in lost else []
        apart = [record for record in manifest.forget_sets if forget_set_table(record.number) in lost]
        if not shared and not apart:
            return
        indices = salvage.salvage_forget_sets(self._store, self._source, shared + apart)
        gone = [record.number for record in shared + apart if record.number not in indices]
        if any(segment.forget_set in gone for segment in manifest.segments):
            fault = lost.get(forget_set_table(gone[0])) or lost["forget_sets"]
            raise self._hopeless(fault.file.path, f"lacks forget set {some(gone)}")
        if gone:
            warn(f"Forget set {some(gone)} had no models and no other copy, and is lost. Add it again.")
        stand_ins = {forget_set_table(r.number): own_table(indices[r.number]) for r in apart if r.number in indices}
        if shared:
            stand_ins["forget_sets"] = tables.forget_sets_table([r for r in shared if r.number in indices], indices)
        self._use(
            stand_ins,
            forget_sets=tuple(record for record in manifest.forget_sets if record.number not in gone),
            tables={name: table for name, table in manifest.tables.items() if name not in map(forget_set_table, gone)},
        )

    def _salvage_other_tables(self, names: list[str]) -> None:
        """A table has no checksum to hold the source to, so all the values that the two share must be equal."""
        store, source = self._store, self._source
        bare: list[salvage.Model] = []
        if "samples" in names:
            labels = salvage.salvage_labels(store, source)
            dataset = replace(store.dataset, n_labelled=int((labels >= 0).sum()))
            self._use({"samples": tables.samples_table(dataset, labels)}, dataset=dataset)
        if "models" in names:
            table, bare = salvage.salvage_models(store, source)
            self._use({"models": table})
        found = compare_with(self._store, source)
        if found.faults or not found.n_values:
            raise self._hopeless(store.manifest.tables[names[0]].path, "holds other models")
        if self._store.dataset.n_labelled < store.dataset.n_labelled:
            warn(f"{source.where} lacks labels that the store had. `build_store(labels=…)` gives them again.")
        for key in dict.fromkeys(key for key, _ in bare):
            models = id_ranges(model for its_key, model in bare if its_key == key)
            warn(f"The seed, recipe, cost and checkpoint of {key}, models {models}, are lost. Their values are kept.")

    def _mend_segments(self) -> list[Segment]:
        """Returns those whose metadata must be written anew."""
        backend = self._backend
        segments = {s.folder: s for s in self._store.manifest.segments if self._is_chosen(s.key)}
        listing = backend.walk("segments") if segments else {}
        faults = damage.find_faults(backend, damage.files_of_segments(backend, segments.values()), listing)
        self.faults = faults
        hopeless = {fault.file.path for fault in faults if fault.file.shard_of and not self._mend_shard(fault)}
        stale = []
        for folder in dict.fromkeys(fault.file.path.partition(".zarr/")[0] + ".zarr" for fault in faults):
            is_readable = not any(path.startswith(folder) for path in hopeless)
            if not self._mend_metadata(segments[folder]) and is_readable:
                stale.append(segments[folder])
        return stale

    def _mend_shard(self, fault: Fault) -> bool:
        assert fault.file.shard_of
        segment, name, shard = fault.file.shard_of
        array, columns = segment.arrays[name], segment.arrays[name].columns_of(shard)
        model_ids = np.array(segment.model_ids)[array.rows_of(shard)]
        sample_ids = columns_of(self._store, Extract.of(segment), name)[columns.start : columns.stop]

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
            except StoreError as error:
                warn(f"{fault} It stays so: {error}")
                return False
            if self._restore(fault.file.path, fault.file.content, data):
                return True
        raise self._hopeless(fault.file.path, f"has other values for {fault.affects}")

    def _mend_metadata(self, segment: Segment) -> bool:
        indices = self._store.all_forget_indices
        key = segment.key._replace(method=segment.written_as or segment.method)
        made = metadata_files(key, segment.arrays, segment.model_ids, segment.first_sample, indices)
        files = [File(f"{segment.folder}/{name}", Content.of(data), name) for name, data in made.items()]
        if Content.of(made["zarr.json"]) != segment.metadata:
            return not damage.find_faults(self._backend, damage.files_of_segments(self._backend, [segment]))
        for fault in damage.find_faults(self._backend, files):
            self._restore(fault.file.path, fault.file.content, made[fault.file.holds])
        return True

    def _mend_checkpoints(self) -> None:
        backend, source = self._backend, self._source
        if source.is_raw_tree:  # a tree has none of the store's own
            return
        rows = (row for (key, _), row in self._store.models.items() if self._is_chosen(key))
        files = damage.checkpoints(backend, rows)
        faults = damage.find_faults(backend, files, backend.walk("checkpoints")) if files else []
        offered = checkpoint_files(source.backend, source.models.values()) if faults else {}
        paths = {content: path for path, content in offered.items()}
        for fault in faults:
            path, content = fault.file[:2]
            if content in paths:
                self._restore(path, content, read_checked(source.backend, paths[content], content, cached=False))
            else:
                warn(f"{fault} It stays so: {source.where} does not have it.")

    def _hopeless(self, path: str, cause: str) -> StoreError:
        return StoreError(
            f"{self._backend.where(path)} is damaged, and cannot be repaired from {self._source.where}, which {cause}. "
            "Use the source that the store was made from, or a copy of the store."
        )
