"""Freeing old versions, and the files that no version names.

Two rules keep it safe. What was in use within the last `keep_days` stays. And only files listed before the prune's own
commit are deleted, so a writer that began earlier, however slow, loses the race, sees `last_prune`, and writes afresh.
"""

import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from easydub_store._base.errors import REPAIR, DamageError, StoreError
from easydub_store._base.limits import MAX_MANIFEST_BYTES
from easydub_store._base.notices import progress
from easydub_store._base.threads import run_threads
from easydub_store._base.wording import some
from easydub_store.storage.backends.base import Backend, Listed, MissingError, OversizeError
from easydub_store.storage.files import FOLDERS, is_ours, is_temporary
from easydub_store.storage.inventory import checkpoint_files, page_files, shard_files
from easydub_store.storage.log_files import manifest_path, possible_paths
from easydub_store.storage.manifest_json import tombstone_for
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.draft import Draft
from easydub_store.write.history import TrainedModels, additions
from easydub_store.write.transaction import latest_for_writing, update

_SECONDS_A_DAY = 86_400
_DELETED_AT_A_TIME = 1000


class Freed(NamedTuple):
    n_versions_pruned: int = 0
    n_files_freed: int = 0
    n_bytes_freed: int = 0
    n_bytes_held_back: int = 0  # that the latest version does not need, but that are too recent to free


def prune(backend: Backend, keep_days: float) -> tuple[Snapshot, Freed]:
    latest = latest_for_writing(backend)
    direct = backend.uncached()
    files = _list_files(direct, dated=keep_days > 0)
    _check_is_whole(latest, files)
    cutoff = time.time() - keep_days * _SECONDS_A_DAY
    old = {path for path, entry in files.items() if not keep_days or entry.modified < cutoff}

    # The version that was the latest at the cutoff stays, since a reader may have opened it just then.
    first_kept = next((v for v in range(latest.version, 0, -1) if not old.isdisjoint(possible_paths(v))), 1)
    tombstones = _tombstones(direct, range(1, first_kept), files)
    unused = _by_object(files)
    _drop_needed(unused, direct, range(latest.version, latest.version + 1))
    n_unused_bytes = sum(files[path].size for paths in unused.values() for path in paths)
    doomed = {name: paths for name, paths in unused.items() if old.issuperset(paths)}
    _drop_needed(doomed, direct, range(first_kept, latest.version))

    snapshot = update(backend, "prune", _mark)[0] if doomed else latest
    _drop_needed(doomed, direct, range(latest.version + 1, snapshot.version))
    paths = [path for its_paths in doomed.values() for path in its_paths]
    _free(direct, tombstones, paths)
    n_bytes = sum(files[path].size for path in paths)
    in_log = sum(max(0, files[path].size - len(data)) for path, data in tombstones.items() if path in files)
    return snapshot, Freed(len(tombstones), len(paths), n_bytes + in_log, n_unused_bytes - n_bytes)


def _mark(draft: Draft) -> None:
    draft.manifest = replace(draft.manifest, last_prune=draft.base.version + 1)


def _list_files(backend: Backend, dated: bool) -> dict[str, Listed]:
    files = {entry.name: entry for entry in backend.entries("") if is_temporary(entry.name)}
    for folder in FOLDERS:
        files |= backend.walk(folder, dated)
    return {path: entry for path, entry in files.items() if is_ours(path)}


def _check_is_whole(latest: Snapshot, files: dict[str, Listed]) -> None:
    """Otherwise an old version may hold the only good copy."""
    needed = checkpoint_files(latest.backend, latest.models.values())
    needed |= page_files(latest.manifest.entry)
    needed |= {table.path: table.content for table in latest.manifest.tables.values()}
    for segment in latest.manifest.segments:
        needed |= shard_files(segment)
    if short := [path for path, content in needed.items() if path not in files or files[path].size != content.size]:
        raise StoreError(f"Nothing was pruned, since {latest.where} has lost all or part of {some(short, 3)}. {REPAIR}")


def _by_object(files: dict[str, Listed]) -> dict[str, list[str]]:
    """A segment is kept or freed whole. Manifests are never deleted."""
    objects: dict[str, list[str]] = defaultdict(list)
    for path in files:
        if is_temporary(path):
            objects[path].append(path)
        elif not path.startswith("log/"):
            folder, suffix, _ = path.partition(".zarr")
            objects[folder + suffix].append(path)
    return objects


def _drop_needed(objects: dict[str, list[str]], backend: Backend, versions: range) -> None:
    trained = TrainedModels(backend) if any(name.startswith("checkpoints/") for name in objects) else None
    try:
        for found in additions(backend, versions) if objects else ():
            if isinstance(found, DamageError):
                raise found
            entry, records = found
            names = [segment.folder for segment in records.segments]
            names += [*(table.path for table in records.tables.values()), *page_files(entry)]
            names += checkpoint_files(backend, trained.new_in(entry, records) if trained else [])
            for name in names:
                objects.pop(name, None)
    except DamageError as error:
        raise StoreError(
            f"Nothing was pruned, since {error.where} {error.cause}, and a recent version needs it. "
            "Restore it, or give up every old version with `keep_days=0`."
        ) from None


def _tombstones(backend: Backend, versions: range, files: dict[str, Listed]) -> dict[str, bytes]:
    """For those that are not yet pruned, oldest first."""

    def needed(version: int) -> tuple[str, bytes] | None:
        path, data = next(filter(files.__contains__, possible_paths(version)), manifest_path(version)), b""
        with suppress(MissingError, OversizeError):
            data = backend.read(path, limit=MAX_MANIFEST_BYTES)
        stone = tombstone_for(data, version, backend.where(path))
        return None if stone == data else (path, stone)

    return dict(filter(None, run_threads(needed, versions, backend.n_connections)))


def _free(backend: Backend, tombstones: dict[str, bytes], paths: list[str]) -> None:
    """Versions go before their files, so that one which opens is always whole."""
    with progress("Pruning", len(tombstones) + len(paths)) as advance:

        def bury(path: str) -> None:
            backend.write(path, tombstones[path])
            advance(1)

        run_threads(bury, tombstones, backend.n_connections)
        backend.flush()
        for start in range(0, len(paths), _DELETED_AT_A_TIME):
            backend.delete(batch := paths[start : start + _DELETED_AT_A_TIME])
            advance(len(batch))
