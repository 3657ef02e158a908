"""Checking every file of a version against its checksum, and the manifest against the tables."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

from easydub_store.errors import StoreError, plural, some
from easydub_store.notices import progress
from easydub_store.parallel import run_threads
from easydub_store.storage.cache import NO_CACHE
from easydub_store.storage.draft import key_of
from easydub_store.storage.files import DamageError, read_checked
from easydub_store.storage.inventory import checkpoint_files
from easydub_store.storage.manifest import Content
from easydub_store.storage.segments import small_files
from easydub_store.storage.snapshot import Snapshot


class Fault(NamedTuple):
    where: str
    cause: str
    affects: str


def verify(snapshot: Snapshot) -> int:
    """Returns the number of files read."""
    backend = copy.copy(snapshot.backend)
    backend.cache = NO_CACHE  # or the cache is what would be checked
    faults, n_files = _find_faults(Snapshot.open(backend, snapshot.version) or snapshot)
    if faults:
        lines = [f"  {fault.where} {fault.cause}. It affects {fault.affects}." for fault in faults]
        fix = "Restore those files, or `copy` over this store from a good copy of it."
        raise StoreError("\n".join([f"{snapshot.where} has {plural(len(faults), 'fault')}:", *lines, fix]))
    return n_files


def _find_faults(snapshot: Snapshot) -> tuple[list[Fault], int]:
    backend, faults = snapshot.backend, []
    files: dict[str, tuple[Content, str]] = {}
    for name, table in snapshot.manifest.tables.items():
        files[table.path] = table.content, f"the {name} table"
    for segment in snapshot.manifest.segments:
        for name, array in segment.arrays.items():
            for shard, content in enumerate(array.shards):
                rows = array.rows_of(shard)
                files[segment.shard_path(name, shard)] = (
                    content,
                    f"{name} of {segment.key}, models {some(segment.model_ids[rows.start : rows.stop])}",
                )
        affects = f"reading {segment.key}, models {some(segment.model_ids)}, with zarr"
        try:
            files |= {path: (content, affects) for path, content in small_files(backend, segment).items()}
        except DamageError as error:
            faults.append(Fault(error.where, error.cause, affects))
    try:
        for row in snapshot.table("models").to_pylist():
            affects = f"the checkpoint of {key_of(row)}, model {row['model_id']}"
            files |= {path: (content, affects) for path, content in checkpoint_files(backend, [row]).items()}
        faults += _contradictions(snapshot)
    except DamageError as error:
        faults.append(Fault(error.where, error.cause, "the checks that need this table"))

    def check(path: str) -> list[Fault]:
        try:
            read_checked(backend, path, files[path][0], cached=False)
        except DamageError as error:
            return [Fault(error.where, error.cause, files[path][1])]
        finally:
            advance(1)
        return []

    with progress("Verifying files", len(files)) as advance:
        faults += [fault for found in run_threads(check, files, 4) for fault in found]
    return list({(fault.where, fault.cause): fault for fault in faults}.values()), len(files)


def _contradictions(snapshot: Snapshot) -> Iterator[Fault]:
    where = f"{snapshot.where}, version {snapshot.version},"
    listed = sorted((key_of(row).order(), row["model_id"]) for row in snapshot.table("models").to_pylist())
    if listed != [(key.order(), model) for key in snapshot.ensembles() for model in snapshot.model_ids(key).tolist()]:
        yield Fault(where, "has a models table that differs from its segments", "the models table")
    if snapshot.table("samples").num_rows != snapshot.dataset.n_samples:
        yield Fault(where, "has a samples table of the wrong length", "labels")
    for record in snapshot.manifest.forget_sets:
        if len(set(snapshot.forget_indices(record.number).tolist())) != record.size:
            yield Fault(where, f"has the wrong number of samples in forget set {record.number}", "its scores")
