"""A store's files: which names are ours, and reading one whole against its size and checksum."""

import re
from collections.abc import Iterable
from contextlib import suppress

from easydub_store._base.errors import DamageError, StoreError
from easydub_store.storage.backends.base import Backend, Listed, MissingError, OversizeError
from easydub_store.storage.manifest import ID, Content

HINT, SPARE, STAGING = "latest.json", "spare.json", "staging"
FOLDERS = ("log", "pages", "segments", "tables", "checkpoints", STAGING)
FILES_AT_ONCE = 4  # a shard is held in memory whole

_NAMES = (
    rf"{re.escape(HINT)}|{re.escape(SPARE)}|log/([0-9]{{8}}/)?[0-9]{{8}}\.json|pages/{ID}\.(json|spare)\.gz",
    rf"{STAGING}/{ID}\.json|tables/{ID}\.parquet|checkpoints/{ID}\.pt",
    rf"segments/{ID}\.zarr/([a-z0-9_]+/)?(zarr\.json|c[./0-9]+)",
)


def is_ours(path: str) -> bool:
    """Whether a store would give a file this path. No other is ever overwritten or deleted."""
    return bool(re.fullmatch("|".join(_NAMES), path)) or is_temporary(path)


def is_temporary(path: str) -> bool:
    return bool(re.fullmatch(r"\.[0-9a-f]{16}\.tmp", path.rpartition("/")[2]))


def tidy_away(backend: Backend, paths: Iterable[str]) -> None:
    """Files that no version names do no harm, and a writer may lack the right to delete them."""
    with suppress(StoreError):
        backend.delete(paths)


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
    """`entry` is the file's line in a listing, which on the Hub has its checksum."""
    if entry is None or entry.size != content.size:
        return False
    if entry.stamp.startswith("sha256:"):
        return entry.stamp == f"sha256:{content.sha256}"
    try:
        read_checked(backend, path, content, cached=False)
    except DamageError:
        return False
    return True
