"""A store's files: which names are ours, which files a version consists of, and reading one against its checksum."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import msgspec
import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store._base.messages import DamageError, FileError, StoreError
from easydub_store.storage.backends.base import Backend, Listed, MissingError, OversizeError
from easydub_store.storage.keys import ModelRow
from easydub_store.storage.manifest import ID, Content, LogEntry, Segment

HINT, SPARE, STAGING = "latest.json", "spare.json", "staging"
FOLDERS = ("log", "pages", "segments", "tables", "checkpoints", STAGING)
GZIP_WINDOW = 31
FILES_AT_ONCE = 4  # a shard is held in memory whole
_CHECKPOINT = rf"checkpoints/{ID}\.pt"
_OUR_PATHS = (
    rf"{re.escape(HINT)}|{re.escape(SPARE)}|log/([0-9]{{8}}/)?[0-9]{{8}}\.json|pages/{ID}\.(json|spare)\.gz"
    rf"|{STAGING}/{ID}\.json|tables/{ID}\.parquet|{_CHECKPOINT}"
    rf"|segments/{ID}\.zarr/([a-z0-9_]+/)?(zarr\.json|c[./0-9]+)"
)
_SMALL_FILE = r"\A[a-z0-9_]+/(zarr\.json|c\.0)\Z"


def is_ours(path: str) -> bool:
    """Whether a store would give a file this path. No other is ever overwritten or deleted."""
    return bool(re.fullmatch(_OUR_PATHS, path)) or is_temporary(path)


def is_temporary(path: str) -> bool:
    return bool(re.fullmatch(r"\.[0-9a-f]{16}\.tmp", path.rpartition("/")[2]))


def occupants(backend: Backend) -> list[Listed]:
    """What the top folder holds, but for hidden files and those that a host puts there."""
    return [e for e in backend.entries("") if not e.name.startswith(".") and e.name not in backend.ignorable_names]


def is_unfinished(backend: Backend) -> bool:
    """Whether a folder with no manifest holds only what an interrupted job left."""
    entries = occupants(backend)
    folders = [entry.name for entry in entries if entry.is_folder and entry.name in FOLDERS]
    if STAGING not in folders or len(folders) < len(entries):
        return False
    return all(is_ours(path) or "/." in path for folder in folders for path in backend.walk(folder))


def tidy_away(backend: Backend, paths: Iterable[str]) -> None:
    """Delete files that no version names, if possible. They do no harm, and a writer may lack the right."""
    with suppress(StoreError):
        backend.delete(paths)


@contextmanager
def as_damage(where: str) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise DamageError(where, error.cause) from None
    except (msgspec.MsgspecError, ValueError, zlib.error) as error:
        raise DamageError(where, f"is damaged: {error}") from None


def read_checked(backend: Backend, path: str, content: Content, cached: bool = True) -> bytes:
    if cached and (known := backend.cache.get(content.sha256)) is not None:
        return known
    try:
        data = backend.read(path, limit=content.size)
    except MissingError:
        raise DamageError(backend.where(path), "is missing") from None
    except OversizeError:
        raise DamageError(backend.where(path), f"is damaged: it has more than its {content.size:,} bytes") from None
    if len(data) != content.size:
        raise DamageError(backend.where(path), f"is damaged: it has {len(data):,} bytes, not {content.size:,}")
    if Content.of(data) != content:
        raise DamageError(backend.where(path), "is damaged: its checksum is wrong")
    if cached:
        backend.cache.put(content.sha256, data)
    return data


def is_intact(backend: Backend, path: str, content: Content, entry: Listed | None) -> bool:
    """Whether a file has that content. `entry` is its line in a listing, which on the Hub has its checksum."""
    if entry is None or entry.size != content.size:
        return False
    if entry.stamp.startswith("sha256:"):
        return entry.stamp == f"sha256:{content.sha256}"
    try:
        read_checked(backend, path, content, cached=False)
    except DamageError:
        return False
    return True


def page_files(entry: LogEntry) -> dict[str, Content]:
    return {path: page.content for page in entry.pages for path in (page.path, page.spare_path)}


def shard_files(segment: Segment) -> dict[str, Content]:
    return {
        segment.shard_path(name, shard): content
        for name, array in segment.arrays.items()
        for shard, content in enumerate(array.shards)
    }


def small_files(backend: Backend, segment: Segment) -> dict[str, Content]:
    """A segment's files other than its shards: the group's zarr.json, and those that it lists."""
    path = f"{segment.folder}/zarr.json"
    data = read_checked(backend, path, segment.metadata)
    try:
        listed = json.loads(data)["attributes"]["easydub_store"]["files"]
        files = msgspec.convert(listed, dict[Annotated[str, msgspec.Meta(pattern=_SMALL_FILE)], Content])
    except (msgspec.MsgspecError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamageError(backend.where(path), f"has no valid list of files ({error})") from None
    return {f"{segment.folder}/{name}": content for name, content in files.items()} | {path: segment.metadata}


def forget_ids_in(backend: Backend, segment: Segment, forget_set: int) -> Ints:
    """The sample ids along the segment's copy of a forget set's columns."""
    path = f"{segment.folder}/forget_{forget_set}_sample_id/c.0"
    if not (content := small_files(backend, segment).get(path)):
        raise DamageError(backend.where(path), "is not listed")
    return np.frombuffer(zlib.decompress(read_checked(backend, path, content), GZIP_WINDOW), "<i4").astype(np.int64)


def segment_files(backend: Backend, segment: Segment) -> dict[str, Content]:
    return shard_files(segment) | small_files(backend, segment)


def checkpoint_files(backend: Backend, models: Iterable[ModelRow]) -> dict[str, Content]:
    """The checkpoints that the store itself holds, not those that stay in a source tree."""
    files = {}
    for model in models:
        if model["checkpoint_sha256"] is not None:
            path = model["checkpoint"] or ""
            if not re.fullmatch(_CHECKPOINT, path):
                raise DamageError(backend.where("tables"), f"names a checkpoint outside the store: {path!r}")
            files[path] = Content(model["checkpoint_size"], model["checkpoint_sha256"])
    return files
