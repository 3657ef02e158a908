"""The numbered manifests: finding the latest, and creating the next one atomically."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from easydub_store._base.errors import DamageError, StoreError
from easydub_store._base.limits import MAX_MANIFEST_BYTES
from easydub_store._base.wording import some
from easydub_store.storage.backends.base import Backend, Entry, MissingError, OversizeError, RefusedError
from easydub_store.storage.files import FOLDERS, HINT, SPARE, STAGING, is_ours
from easydub_store.storage.manifest import Content, Manifest, Tombstone, new_id
from easydub_store.storage.manifest_json import decode, encode

_MAX_VERSION = 10**8 - 1
_MAX_HINT_BYTES = 4096
_MANIFEST_NAME = re.compile(r"[0-9]{8}\.json")


class PrunedError(StoreError):
    """The version is no longer there to read."""


def manifest_path(version: int) -> str:
    return f"log/{version:08d}.json"


def read_record(backend: Backend, version: int) -> Manifest | Tombstone | None:
    path = manifest_path(version)
    key = f"{backend.identity} {path}"
    try:
        data = backend.or_as_last_seen(key, lambda: backend.read(path, limit=MAX_MANIFEST_BYTES))
    except MissingError:
        return None
    return _decode(backend, version, data)


def listed_versions(backend: Backend) -> list[int]:
    return sorted(int(name[:8]) for name in filter(_MANIFEST_NAME.fullmatch, backend.names("log")))


def latest_manifest(backend: Backend, allow_stale: bool = True) -> Manifest | None:
    """None where there is no store. With `allow_stale`, an unreachable store is read as it was last seen."""

    def fetch() -> bytes:
        version, data = _find_latest(backend)
        return b"%08d" % version + data

    pruned = 0
    while True:
        found = backend.or_as_last_seen(f"latest {backend.identity}", fetch) if allow_stale else fetch()
        version = int(found[:8])
        record = _decode(backend, version, found[8:]) if version else None
        if not isinstance(record, Tombstone):
            return record
        if version == pruned:  # the first time, it may have been pruned just after it was found
            successor = backend.where(manifest_path(version + 1))
            raise DamageError(successor, f"is missing, though version {version} was pruned")
        pruned = version


def commit(backend: Backend, manifest: Manifest, operation: str) -> Manifest | None:
    """Record `manifest` as the version after its own. None if another writer got there first."""
    backend.begin_writing(is_append=manifest.version > 0)
    created = datetime.now(UTC).isoformat(timespec="seconds")
    manifest = replace(manifest, version=manifest.version + 1, commit=new_id(), created=created, operation=operation)
    path = manifest_path(manifest.version)
    data = encode(manifest, backend.where(path))
    if backend.publish(path, data, companions(manifest.version, data)):
        return manifest
    # After a lost reply, a retry collides with the writer's own manifest, or with its tombstone.
    if manifest.commit.encode() not in backend.read(path, limit=MAX_MANIFEST_BYTES):
        return None
    if read_hint(backend)[0] < manifest.version:
        backend.write_if_possible(companions(manifest.version, data))
    return manifest


def companions(version: int, data: bytes) -> dict[str, bytes]:
    """The files that follow the latest manifest: a pointer to it, and a copy from which to repair it."""
    return {HINT: json.dumps({"version": version, "sha256": Content.of(data).sha256}).encode(), SPARE: data}


def check_is_vacant(backend: Backend) -> None:
    """A new store goes in an empty folder, or in one where its first commit was interrupted."""
    names = [entry.name for entry in _visible_entries(backend)]
    if names and not is_unfinished(backend):
        raise StoreError(
            f"{backend.where()} is not a store, and already holds {some(sorted(names), 3)}. "
            "Choose a new or empty folder."
        )


def is_unfinished(backend: Backend) -> bool:
    """Whether all that a folder with no manifest holds is an interrupted job's."""
    entries = _visible_entries(backend)
    folders = [entry.name for entry in entries if entry.is_folder and entry.name in FOLDERS]
    if STAGING not in folders or len(folders) < len(entries):
        return False
    return all(is_ours(path) or "/." in path for folder in folders for path in backend.walk(folder))


def _visible_entries(backend: Backend) -> list[Entry]:
    return [e for e in backend.entries("") if not e.name.startswith(".") and e.name not in backend.ignorable_names]


def _find_latest(backend: Backend) -> tuple[int, bytes]:
    version, sha256 = read_hint(backend)
    if backend.can_list and not (backend.has_slow_listing and version):
        version = max([version, *listed_versions(backend)])
        newer = None
    else:
        version, newer = _probe(backend, version)
    if newer is not None or not version:
        return version, newer or b""
    key, path = f"manifest {version} {sha256}", manifest_path(version)
    if (data := backend.cache.get(key)) is None:
        data = backend.read_or_none(path, MAX_MANIFEST_BYTES)
        if data is None:
            raise DamageError(backend.where(path), f"is missing, though {backend.where(HINT)} names it")
        if Content.of(data).sha256 == sha256:
            backend.cache.put(key, data)
    return version, data


def _probe(backend: Backend, version: int) -> tuple[int, bytes | None]:
    """The last manifest after `version`, if there is one. Numbers have no gaps, so steps can double and then halve."""
    found, absent, step = None, _MAX_VERSION + 1, 1
    while version + 1 < absent:
        trial = min(version + step, (version + absent) // 2)
        try:
            data = backend.read_or_none(manifest_path(trial), MAX_MANIFEST_BYTES)
        except RefusedError:  # how a host that may not be listed says "no such file"
            if not version:
                raise
            data = None
        if data is None:
            absent = trial
        else:
            version, found, step = trial, data, 2 * step
    return version, found


def read_hint(backend: Backend) -> tuple[int, str]:
    """The version that the hint names and its checksum, or 0."""
    with suppress(ValueError, TypeError, KeyError, RecursionError, OversizeError):
        hint = json.loads(backend.read_or_none(HINT, _MAX_HINT_BYTES) or b"")
        if type(hint["version"]) is int and 0 < hint["version"] <= _MAX_VERSION:
            return hint["version"], str(hint.get("sha256", ""))
    return 0, ""


def _decode(backend: Backend, version: int, data: bytes) -> Manifest | Tombstone:
    where = backend.where(manifest_path(version))
    record = decode(data, where)
    if record.version != version:
        raise DamageError(where, f"holds version {record.version}")
    return record
