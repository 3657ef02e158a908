"""The log: reading a version from its entry and pages, and creating the next one atomically."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import asdict, replace

from easydub_store._base.errors import DamageError, StoreError
from easydub_store._base.limits import MAX_MANIFEST_BYTES
from easydub_store._base.wording import some
from easydub_store.storage import changes
from easydub_store.storage.backends.base import Backend, Listed, MissingError
from easydub_store.storage.files import FOLDERS, HINT, STAGING, is_ours, tidy_away
from easydub_store.storage.log_files import companions, find_latest, manifest_path, read_hint, read_version, stored_path
from easydub_store.storage.manifest import FORMAT, Content, LogEntry, Manifest, Tombstone, new_id
from easydub_store.storage.manifest_checks import check_manifest
from easydub_store.storage.manifest_json import as_damage, as_refusal, decode, encode
from easydub_store.storage.pages import Pages


class PrunedError(StoreError):
    """The version is no longer there to read."""


class _Seen(NamedTuple):
    """The version that a connection last read or made, which the next append need not read again."""

    pages: Pages
    manifest: Manifest | None = None
    data: bytes = b""
    sha256: str = ""


_seen: WeakKeyDictionary[Backend, _Seen] = WeakKeyDictionary()


def read_entry(backend: Backend, version: int) -> LogEntry | Tombstone | None:
    decoded = {}

    def fetch() -> bytes:
        if (data := read_version(backend, version)) is None:
            raise backend.missing(manifest_path(version))
        decoded[data] = _decode(backend, version, data)
        return data

    try:
        data = backend.or_as_last_seen(f"{backend.identity} {manifest_path(version)}", fetch)
    except MissingError:
        return None
    return decoded.get(data) or _decode(backend, version, data)


def read_record(backend: Backend, version: int) -> Manifest | Tombstone | None:
    entry = read_entry(backend, version)
    return _unfold(backend, entry, Pages()) if isinstance(entry, LogEntry) else entry


def latest_manifest(backend: Backend, allow_stale: bool = True) -> Manifest | None:
    """None where there is no store. With `allow_stale`, an unreachable store is read as it was last seen."""
    pruned = 0
    while isinstance(record := _latest_record(backend, allow_stale), Tombstone):
        if record.version == pruned:  # the first time, it may have been pruned just after it was found
            successor = backend.where(manifest_path(pruned + 1))
            raise DamageError(successor, f"is missing, though version {pruned} was pruned")
        pruned = record.version
    return record


def commit(backend: Backend, old: Manifest, new: Manifest, operation: str, is_whole: bool) -> Manifest | None:
    """Record `new` as the version after `old`. None if another writer got there first.

    Its entry names only recent changes, unless it `is_whole`.
    """
    backend.begin_writing(is_append=old.version > 0)
    version, pages = old.version + 1, _last_seen(backend).pages
    path, keys = manifest_path(version, old.entry.format), new.ensembles.changed_since(old.ensembles)
    changed, segments = changes.between(old, new, keys), new.ensembles.segments
    with as_refusal(backend.where(path)):
        is_all_new = is_whole or changed.dataset
        check_manifest(new, segments.values() if is_all_new else [segments[key] for key in keys if key in segments])
        named, own = ((), changes.contents(new)) if is_whole else pages.follow(backend, old.entry, changed)
    entry = LogEntry(
        **asdict(own),
        format=FORMAT,
        version=version,
        commit=new_id(),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        operation=operation,
        last_prune=new.last_prune,
        next_forget_set=new.next_forget_set,
        pages=named,
    )
    data = encode(entry, backend.where(path))
    if not _publish(backend, path, entry, data):
        unused = set(named) - set(old.entry.pages)
        tidy_away(backend, [file for page in unused for file in (page.path, page.spare_path)])
        return None
    committed = replace(new, entry=entry)
    _seen[backend] = _Seen(pages, committed, data, Content.of(data).sha256)
    return committed


def _publish(backend: Backend, path: str, entry: LogEntry, data: bytes) -> bool:
    if backend.publish(path, data, companions(entry.version, data)):
        return True
    # After a lost reply, a retry collides with the writer's own entry, or with its tombstone.
    if entry.commit.encode() not in backend.read(path, limit=MAX_MANIFEST_BYTES):
        return False
    if read_hint(backend)[0] < entry.version:
        backend.write_if_possible(companions(entry.version, data))
    return True


def _last_seen(backend: Backend) -> _Seen:
    return _seen.get(backend) or _Seen(Pages())


def _latest_record(backend: Backend, allow_stale: bool) -> Manifest | Tombstone | None:
    seen, decoded = _last_seen(backend), {}

    def fetch() -> bytes:
        version, data = _read_latest(backend, seen)
        if version and data != seen.data:
            decoded[data] = _decode(backend, version, data)
        return b"%08d" % version + data

    found = backend.or_as_last_seen(f"latest {backend.identity}", fetch) if allow_stale else fetch()
    version, data = int(found[:8]), found[8:]
    if not version:
        return None
    if seen.manifest and (version, data) == (seen.manifest.version, seen.data):
        return seen.manifest
    entry = decoded.get(data) or _decode(backend, version, data)
    record = _unfold(backend, entry, seen.pages) if isinstance(entry, LogEntry) else entry
    if isinstance(record, Manifest):
        _seen[backend] = _Seen(seen.pages, record, data, Content.of(data).sha256)
    return record


def _read_latest(backend: Backend, seen: _Seen) -> tuple[int, bytes]:
    hinted, sha256 = read_hint(backend)
    version, data = find_latest(backend, hinted)
    if data is not None or not version:
        return version, data or b""
    if seen.manifest and (version, sha256) == (seen.manifest.version, seen.sha256):
        return version, seen.data
    key = f"manifest {version} {sha256}"
    if version == hinted and (data := backend.cache.get(key)) is not None:
        return version, data
    if (data := read_version(backend, version)) is None:
        raise DamageError(backend.where(manifest_path(version)), f"is missing, though {backend.where(HINT)} names it")
    if Content.of(data).sha256 == sha256:
        backend.cache.put(key, data)
    return version, data


def _unfold(backend: Backend, entry: LogEntry, pages: Pages) -> Manifest | Tombstone:
    try:
        older = pages.read(backend, entry.pages)
    except DamageError:
        if stone := tombstone_of(backend, entry.version):
            return stone
        raise
    with as_damage(backend.where(manifest_path(entry.version))):
        manifest = changes.manifest_of(entry, older)
        check_manifest(manifest, manifest.ensembles.segments.values())
    return manifest


def tombstone_of(backend: Backend, version: int) -> Tombstone | None:
    """A file that was freed under a reader is no damage, and has another remedy."""
    with suppress(StoreError):
        if isinstance(record := read_entry(backend, version), Tombstone):
            return record
    return None


def _decode(backend: Backend, version: int, data: bytes) -> LogEntry | Tombstone:
    try:
        record = decode(data, backend.where(manifest_path(version)))
        if record.version != version:
            raise DamageError("", f"holds version {record.version}")
    except DamageError as error:
        raise DamageError(backend.where(stored_path(backend, version)), error.cause) from None
    return record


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


def _visible_entries(backend: Backend) -> list[Listed]:
    return [e for e in backend.entries("") if not e.name.startswith(".") and e.name not in backend.ignorable_names]
