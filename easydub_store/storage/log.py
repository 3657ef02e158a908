"""The numbered manifests: finding the latest, and creating the next one atomically."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from easydub_store.errors import StoreError, some
from easydub_store.storage import manifest as manifests
from easydub_store.storage.backends.base import Backend, MissingError, RefusedError
from easydub_store.storage.manifest import Content, Manifest, new_id

HINT = "latest.json"
STAGING = "staging"

_MAX_VERSION = 10**8 - 1


def manifest_path(version: int) -> str:
    return f"log/{version:08d}.json"


def read_manifest(backend: Backend, version: int) -> Manifest | None:
    path = manifest_path(version)
    try:
        data = backend.or_as_last_seen(f"{backend.identity} {path}", lambda: backend.read(path))
    except MissingError:
        return None
    return _decode(backend, version, data)


def listed_versions(backend: Backend) -> list[int]:
    return sorted(int(entry.name[:8]) for entry in backend.entries("log") if re.fullmatch(r"\d{8}\.json", entry.name))


def latest_manifest(backend: Backend, allow_stale: bool = True) -> Manifest | None:
    """None where there is no store. With `allow_stale`, an unreachable store is read as it was last seen."""

    def fetch() -> bytes:
        version, data = _find_latest(backend)
        return b"%08d" % version + data

    found = backend.or_as_last_seen(f"latest {backend.identity}", fetch) if allow_stale else fetch()
    return _decode(backend, int(found[:8]), found[8:]) if int(found[:8]) else None


def commit(backend: Backend, manifest: Manifest, operation: str) -> Manifest | None:
    """Record `manifest` as the version after its own. None if another writer got there first."""
    backend.begin_writing(is_append=manifest.version > 0)
    created = datetime.now(UTC).isoformat(timespec="seconds")
    manifest = replace(manifest, version=manifest.version + 1, commit=new_id(), created=created, operation=operation)
    path, data = manifest_path(manifest.version), manifests.encode(manifest)
    hint = json.dumps({"version": manifest.version, "sha256": Content.of(data).sha256}).encode()
    if backend.publish(path, data, {HINT: hint}):
        return manifest
    # After a lost reply, a retry collides with the writer's own manifest.
    if backend.read_or_none(path) != data:
        return None
    if backend.read_or_none(HINT) is None:
        backend.write(HINT, hint)
    return manifest


def check_is_vacant(backend: Backend) -> None:
    """A new store goes in an empty folder, or in one where its first commit was interrupted."""
    names = {
        e.name for e in backend.entries("") if not e.name.startswith(".") and e.name not in backend.ignorable_names
    }
    if names and not (STAGING in names and names <= {STAGING, "log", "segments", "tables", "checkpoints", HINT}):
        raise StoreError(
            f"{backend.where()} is not a store, and already holds {some(sorted(names), 3)}. "
            "Choose a new or empty folder."
        )


def _find_latest(backend: Backend) -> tuple[int, bytes]:
    version, sha256 = _read_hint(backend)
    if backend.can_list and not (backend.has_slow_listing and version):
        listed = max([0, *listed_versions(backend)])
        version, sha256 = (listed, "") if listed > version else (version, sha256)
        newer = None
    else:
        version, newer = _probe(backend, version)
    if newer is not None or not version:
        return version, newer or b""
    key = f"manifest {version} {sha256}"
    if (data := backend.cache.get(key)) is None:
        data = backend.read_or_none(manifest_path(version))
        if data is None:
            raise StoreError(
                f"{backend.where(manifest_path(version))} is missing, though {HINT} names it. "
                "Restore it from a copy, or read an earlier version with --at."
            )
        if Content.of(data).sha256 == sha256:
            backend.cache.put(key, data)
    return version, data


def _probe(backend: Backend, version: int) -> tuple[int, bytes | None]:
    """The last manifest after `version`, if there is one. Numbers have no gaps, so steps can double and then halve."""
    found, absent, step = None, _MAX_VERSION + 1, 1
    while version + 1 < absent:
        trial = min(version + step, (version + absent) // 2)
        try:
            data = backend.read_or_none(manifest_path(trial))
        except RefusedError:  # how a host that may not be listed says "no such file"
            if not version:
                raise
            data = None
        if data is None:
            absent = trial
        else:
            version, found, step = trial, data, 2 * step
    return version, found


def _read_hint(backend: Backend) -> tuple[int, str]:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        hint = json.loads(backend.read_or_none(HINT) or b"")
        if type(hint["version"]) is int and 0 < hint["version"] <= _MAX_VERSION:
            return hint["version"], str(hint.get("sha256", ""))
    return 0, ""


def _decode(backend: Backend, version: int, data: bytes) -> Manifest:
    where = backend.where(manifest_path(version))
    manifest = manifests.decode(data, where)
    if manifest.version != version:
        raise StoreError(f"{where} holds version {manifest.version}. Restore the right file from a copy.")
    return manifest
