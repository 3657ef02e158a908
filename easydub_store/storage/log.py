"""The numbered manifests: finding the latest, and creating the next one atomically."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from easydub_store.errors import StoreError, some
from easydub_store.storage import manifest as manifests
from easydub_store.storage.backends.base import Backend, MissingError
from easydub_store.storage.manifest import Manifest, new_id

HINT = "latest.json"
STAGING = "staging"


def manifest_path(version: int) -> str:
    return f"log/{version:08d}.json"


def read_manifest(backend: Backend, version: int) -> Manifest:
    path = manifest_path(version)
    manifest = manifests.decode(backend.read(path), backend.where(path))
    if manifest.version != version:
        raise StoreError(f"{backend.where(path)} holds version {manifest.version}. Restore the right file from a copy.")
    return manifest


def listed_versions(backend: Backend) -> list[int]:
    return sorted(int(entry.name[:8]) for entry in backend.entries("log") if re.fullmatch(r"\d{8}\.json", entry.name))


def latest_manifest(backend: Backend) -> Manifest | None:
    """None where there is no store."""
    version = max([_hinted_version(backend), *listed_versions(backend)])
    if not version:
        return None
    try:
        return read_manifest(backend, version)
    except MissingError:
        raise StoreError(
            f"{backend.where(manifest_path(version))} is missing, though {HINT} names it. "
            "Restore it from a copy, or read an earlier version with --at."
        ) from None


def commit(backend: Backend, manifest: Manifest, operation: str) -> Manifest | None:
    """Record `manifest` as the version after its own. None if another writer got there first."""
    created = datetime.now(UTC).isoformat(timespec="seconds")
    manifest = replace(manifest, version=manifest.version + 1, commit=new_id(), created=created, operation=operation)
    path, data = manifest_path(manifest.version), manifests.encode(manifest)
    # After a lost reply, a retry collides with the writer's own manifest.
    if not backend.create(path, data) and backend.read_or_none(path) != data:
        return None
    with suppress(StoreError):  # the commit stands; readers look past a stale hint
        backend.write(HINT, json.dumps({"version": manifest.version}).encode())
    return manifest


def check_is_vacant(backend: Backend) -> None:
    """A new store goes in an empty folder, or in one where its first commit was interrupted."""
    names = {entry.name for entry in backend.entries("") if not entry.name.startswith(".")}
    if names and not (STAGING in names and names <= {STAGING, "log", "segments", "tables", "checkpoints", HINT}):
        raise StoreError(
            f"{backend.where()} is not a store, and already holds {some(sorted(names), 3)}. "
            "Choose a new or empty folder."
        )


def _hinted_version(backend: Backend) -> int:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        version = json.loads(backend.read_or_none(HINT) or b"")["version"]
        if type(version) is int and 0 < version < 10**8:
            return version
    return 0
