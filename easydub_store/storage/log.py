"""The log: a numbered entry for each version. Finding the latest, reading one, and creating the next atomically.

Older changes go into pages, so that an entry need not repeat them. Each page is more than twice the size of the next.
So N commits leave about log N pages, and write each record about log N times.
"""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import asdict, replace

from easydub_store._base.limits import MAX_MANIFEST_BYTES, check_json_depth, in_units
from easydub_store._base.messages import DamageError, StoreError
from easydub_store._base.threads import run_threads
from easydub_store.storage import changes
from easydub_store.storage.backends.base import Backend, MissingError, OversizeError, RefusedError
from easydub_store.storage.files import GZIP_WINDOW, HINT, SPARE, as_damage, read_checked, tidy_away
from easydub_store.storage.manifest import (
    FORMAT,
    NEWEST_FORMAT,
    Changes,
    Content,
    LogEntry,
    Manifest,
    Page,
    Tombstone,
    check_manifest,
    new_file_id,
    new_id,
)

_VERSIONS_IN_A_FOLDER = 5000  # which leaves log/ room for as many folders, within the Hub's 10,000 entries
_MAX_VERSION = 10**8 - 1
_MAX_HINT_BYTES = 4096
_MOST_REPEATED_BYTES = 3000
_FILE, _FOLDER = re.compile(r"[0-9]{8}\.json"), re.compile(r"[0-9]{8}")
_OPENING = b'{"checksum":"%s",'
_OPENING_LENGTH = len(_OPENING % (b"0" * 64))

# The entry that a connection last read or made, with its version, which the next append need not read again.
_seen: WeakKeyDictionary[Backend, tuple[bytes, Manifest | None]] = WeakKeyDictionary()


class PrunedError(StoreError):
    """The version is no longer there to read."""


class _Header(msgspec.Struct):
    format: int
    pruned: bool = False


class _Commit(msgspec.Struct):
    commit: str


def manifest_path(version: int, after_format: int = FORMAT) -> str:
    """Where an entry is written. The format of the version before decides, so that all writers race for one file."""
    first = version - version % _VERSIONS_IN_A_FOLDER
    return f"log/{first:08d}/{version:08d}.json" if first and after_format > 1 else f"log/{version:08d}.json"


def possible_paths(version: int) -> list[str]:
    return list(dict.fromkeys([manifest_path(version), manifest_path(version, after_format=1)]))


def read_version(backend: Backend, version: int) -> bytes | None:
    found = (backend.read_or_none(path, MAX_MANIFEST_BYTES) for path in possible_paths(version))
    return next((data for data in found if data is not None), None)


def stored_path(backend: Backend, version: int) -> str:
    """Where the version's file is or, if it is lost, belongs."""
    usual, *others = possible_paths(version)
    for path in others:
        with suppress(MissingError):
            backend.read(path, range(1))
            return path
    return usual


def last_listed(backend: Backend, folder: str = "log") -> int:
    """The highest version in a folder of the log, or 0."""
    names = backend.names(folder)
    for name in sorted(filter(_FOLDER.fullmatch, names), reverse=True):
        if version := last_listed(backend, f"{folder}/{name}"):
            return version
    return int(max(filter(_FILE.fullmatch, names), default="0").removesuffix(".json"))


def _probe(backend: Backend, version: int) -> tuple[int, bytes | None]:
    """Find the latest version without a listing. Numbers have no gaps, so steps can double and then halve."""
    found = None
    absent = _MAX_VERSION + 1
    step = 1
    while version + 1 < absent:
        trial = min(version + step, (version + absent) // 2)
        try:
            data = read_version(backend, trial)
        except RefusedError:  # how a host that may not be listed says "no such file"
            if not version:
                raise
            data = None
        if data is None:
            absent = trial
        else:
            version = trial
            found = data
            step = 2 * step
    return version, found


def read_hint(backend: Backend) -> tuple[int, str]:
    """The version that the hint names and its checksum, or 0."""
    with suppress(ValueError, TypeError, KeyError, RecursionError, OversizeError):
        hint = json.loads(backend.read_or_none(HINT, _MAX_HINT_BYTES) or b"")
        if type(hint["version"]) is int and 0 < hint["version"] <= _MAX_VERSION:
            return hint["version"], str(hint.get("sha256", ""))
    return 0, ""


def companions(version: int, data: bytes) -> dict[str, bytes]:
    """The files that follow the latest entry: a pointer to it, and a copy from which to repair it."""
    return {HINT: json.dumps({"version": version, "sha256": Content.of(data).sha256}).encode(), SPARE: data}


@contextmanager
def as_refusal(where: str) -> Iterator[None]:
    try:
        yield
    except (DamageError, ValueError) as error:
        cause = error.cause.removeprefix("is damaged: ") if isinstance(error, DamageError) else str(error)
        cause = "a name is not text" if isinstance(error, UnicodeEncodeError) else cause
        raise StoreError(
            f"{where} was not written, since it could not be read back ({cause}). See the limits in docs/format.md."
        ) from None


def _check_size(data: bytes, where: str) -> None:
    if len(data) > MAX_MANIFEST_BYTES:
        raise StoreError(f"{where} would pass the limit of {in_units(MAX_MANIFEST_BYTES)}. Run `compact` first.")


def _encode(record: LogEntry | Tombstone, where: str) -> bytes:
    with as_refusal(where):
        body = msgspec.json.encode(record)[1:] + b"\n"
        data = _opening(body) + body
        _check_size(data, where)
        decode(data, where)
    return data


def decode(data: bytes, where: str) -> LogEntry | Tombstone:
    with as_damage(where):
        check_json_depth(data)
        header = msgspec.json.decode(data, type=_Header)
        if header.format > NEWEST_FORMAT:
            raise StoreError(
                f"{where} is in store format {header.format}, but this release reads up to format "
                f"{NEWEST_FORMAT}. Upgrade easydub-store."
            )
        if not _has_right_checksum(data):
            raise ValueError("its checksum is wrong")
        return msgspec.json.decode(data, type=Tombstone) if header.pruned else msgspec.json.decode(data, type=LogEntry)


def tombstone_for(data: bytes, version: int, where: str) -> bytes:
    """The tombstone for an entry, even a damaged one. Its segments, which may be thousands, are not parsed."""
    try:
        commit = msgspec.json.decode(data, type=_Commit).commit
    except (msgspec.MsgspecError, ValueError, RecursionError):
        commit = ""
    return _encode(Tombstone(1, version, commit, pruned=True), where)  # the same in every format


def _opening(body: bytes) -> bytes:
    return _OPENING % Content.of(body).sha256.encode()


def _has_right_checksum(data: bytes) -> bool:
    return data[:_OPENING_LENGTH] == _opening(data[_OPENING_LENGTH:])


def _decode_version(backend: Backend, version: int, data: bytes) -> LogEntry | Tombstone:
    try:
        record = decode(data, backend.where(manifest_path(version)))
        if record.version != version:
            raise DamageError("", f"holds version {record.version}")
    except DamageError as error:
        raise DamageError(backend.where(stored_path(backend, version)), error.cause) from None
    return record


def _checked_for_cache(backend: Backend, version: int, data: bytes) -> bytes:
    """Return an entry's bytes, or raise if they are damaged, so that they are never kept for use offline."""
    if backend.cache.limit and not _has_right_checksum(data):
        _decode_version(backend, version, data)  # which says what is wrong
    return data


def read_entry(backend: Backend, version: int) -> LogEntry | Tombstone | None:
    def fetch() -> bytes:
        if (data := read_version(backend, version)) is None:
            raise backend.missing(manifest_path(version))
        return _checked_for_cache(backend, version, data)

    try:
        data = backend.or_as_last_seen(f"{backend.identity} {manifest_path(version)}", fetch)
    except MissingError:
        return None
    return _decode_version(backend, version, data)


def tombstone_of(backend: Backend, version: int) -> Tombstone | None:
    """The version's tombstone, if it has one. Its missing files are then no damage."""
    with suppress(StoreError):
        if isinstance(record := read_entry(backend, version), Tombstone):
            return record
    return None


def has_commit(backend: Backend, version: int, commit: str) -> bool:
    """Whether this is the store in which that commit made that version. A tombstone keeps the commit's id for this."""
    data = read_version(backend, version)
    return data is not None and commit.encode() in data


def with_pages(backend: Backend, entry: LogEntry | Tombstone, earlier: Manifest | None = None) -> Manifest | Tombstone:
    """The version that an entry and its pages make, or its tombstone. Pages that `earlier` has are not read again."""
    if isinstance(entry, Tombstone):
        return entry
    known = earlier.pages if earlier else {}
    try:
        read = run_threads(
            lambda page: known.get(page) or _read_page(backend, page), entry.pages, backend.n_connections
        )
    except DamageError:
        if stone := tombstone_of(backend, entry.version):  # a prune has just taken them
            return stone
        raise
    with as_damage(backend.where(manifest_path(entry.version))):
        manifest = changes.manifest_of(entry, dict(zip(entry.pages, read, strict=True)))
        check_manifest(manifest, manifest.ensembles)
    return manifest


def _read_page(backend: Backend, page: Page) -> Changes:
    try:
        data = read_checked(backend, page.path, page.content)
    except DamageError as error:
        try:
            data = read_checked(backend, page.spare_path, page.content)
        except DamageError:
            raise error from None
    with as_damage(backend.where(page.path)):
        text = zlib.decompressobj(GZIP_WINDOW).decompress(data, page.n_bytes)
        check_json_depth(text)
        return msgspec.json.decode(text, type=Changes)


def latest_manifest(backend: Backend, allow_stale: bool = True) -> Manifest | None:
    """The latest version, or None where there is no store. With `allow_stale`, offline, it is the last seen."""
    fetch = partial(_read_latest, backend)
    pruned = 0
    while True:
        found = backend.or_as_last_seen(f"latest {backend.identity}", fetch) if allow_stale else fetch()
        version = int(found[:8])
        data = found[8:]
        seen_data, seen = _seen.get(backend, (b"", None))
        if not version:
            return None
        if seen and (version, data) == (seen.version, seen_data):
            return seen
        record = with_pages(backend, _decode_version(backend, version, data), seen)
        if isinstance(record, Manifest):
            _seen[backend] = data, record
            return record
        if version == pruned:  # the first time, it may have been pruned just after it was found
            successor = backend.where(manifest_path(pruned + 1))
            raise DamageError(successor, f"is missing, though version {pruned} was pruned")
        pruned = version


def _read_latest(backend: Backend) -> bytes:
    """Return the latest version's number in 8 digits, or 0, followed by its entry, as the cache keeps them."""
    hinted, sha256 = read_hint(backend)
    if backend.can_list and not (backend.has_slow_listing and hinted):
        version = max(hinted, last_listed(backend))
        data = None
    else:
        version, data = _probe(backend, hinted)
    if not version:
        return b"%08d" % 0
    key = f"manifest {version} {sha256}"
    if data is None and version == hinted:
        seen_data, seen = _seen.get(backend, (b"", None))
        is_seen = seen and (version, sha256) == (seen.version, Content.of(seen_data).sha256)
        data = seen_data if is_seen else backend.cache.get(key)
    if data is None:
        if (data := read_version(backend, version)) is None:
            cause = f"is missing, though {backend.where(HINT)} names it"
            raise DamageError(backend.where(manifest_path(version)), cause)
        if backend.cache.limit and Content.of(data).sha256 == sha256:
            backend.cache.put(key, data)
    return b"%08d" % version + _checked_for_cache(backend, version, data)


def commit(backend: Backend, old: Manifest, new: Manifest, operation: str, is_whole: bool) -> Manifest | None:
    """Record `new` as the version after `old`, or return None if another writer got there first.

    Its entry names only recent changes, unless it `is_whole`.
    """
    backend.begin_writing(is_append=old.version > 0)
    path = manifest_path(old.version + 1, old.entry.format)
    with as_refusal(backend.where(path)):
        unchecked = new.ensembles if is_whole or new.dataset != old.dataset else new.changed_since(old)
        check_manifest(new, unchecked)
        pages, own = ({}, changes.contents(new)) if is_whole else _paged(backend, old, changes.between(old, new))
    entry = LogEntry(
        **asdict(own),
        format=NEWEST_FORMAT if new.tags or new.dataset.tokenizer else FORMAT,
        version=old.version + 1,
        commit=new_id(),
        created=now(),
        operation=operation,
        last_prune=new.last_prune,
        next_forget_set=new.next_forget_set,
        pages=tuple(pages),
        tags=new.tags,
        first_kept=new.first_kept,
        spared=new.spared,
    )
    data = _encode(entry, backend.where(path))
    backend.refresh()  # the store may have been deleted, or made anew, while this commit's files were written
    is_same_store = not old.version or has_commit(backend, old.version, old.commit)
    if not is_same_store or not _publish(backend, path, entry, data):
        tidy_away(backend, [file for page in pages.keys() - old.pages for file in (page.path, page.spare_path)])
        return None
    committed = replace(new, entry=entry, pages=pages)
    _seen[backend] = data, committed
    return committed


def _paged(backend: Backend, old: Manifest, changed: Changes) -> tuple[dict[Page, Changes], Changes]:
    """Return the pages of the entry after `old`, and its own changes. This may write one page."""
    layers = [changes.contents(old.entry)]
    pages = dict(old.pages)
    n_bytes = len(msgspec.json.encode(layers[0]))
    if n_bytes <= _MOST_REPEATED_BYTES:
        return pages, changes.combine([*layers, changed], is_whole=not pages)
    for page in reversed(old.pages):
        if page.n_bytes > 2 * n_bytes:
            break
        n_bytes += page.n_bytes
        layers.insert(0, pages.pop(page))
    merged = changes.combine(layers, is_whole=not pages)
    return pages | {_write_page(backend, merged): merged}, changed


def _write_page(backend: Backend, merged: Changes) -> Page:
    text = msgspec.json.encode(merged)
    _check_size(text, backend.where("pages"))
    data = zlib.compress(text, level=1, wbits=GZIP_WINDOW)
    page = Page(new_file_id(), Content.of(data), len(text))
    for path in (page.path, page.spare_path):  # no source could make a lost page again
        backend.write(path, data)
    return page


def _publish(backend: Backend, path: str, entry: LogEntry, data: bytes) -> bool:
    if backend.publish(path, data, companions(entry.version, data)):
        return True
    # After a lost reply, a retry collides with the writer's own entry, or with its tombstone.
    if entry.commit.encode() not in backend.read(path, limit=MAX_MANIFEST_BYTES):
        return False
    if read_hint(backend)[0] < entry.version:
        backend.write_if_possible(companions(entry.version, data))
    return True


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
