"""The disk cache of what was read from URLs, shared by every process of a user.

Entries appear by rename and end in a checksum, so there are no locks, and a damaged or vanished entry is only a miss.
A local store needs none of this, so the slower imports wait until they are used.
"""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import google_crc32c

from easydub_store._base.messages import StoreError

SIZE_VARIABLE = "EASYDUB_STORE_CACHE_SIZE"

_DEFAULT_SIZE = "10GB"
_BLOCK = 4096
_KEPT_AFTER_TRIM = 0.8
_IN_USE_SECONDS = 600


class CacheEntry(NamedTuple):
    last_used: float
    size: int
    path: Path
    is_tree: bool


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME")
    if home or sys.platform == "linux":  # where the answer is known, and `info` need not import tempfile for it
        return Path(home or os.path.expanduser("~/.cache"), "easydub-store")  # noqa: PTH111 (which raises with no home)
    import platformdirs

    return platformdirs.user_cache_path("easydub-store", appauthor=False)


def size_limit() -> int:
    text = os.environ.get(SIZE_VARIABLE) or _DEFAULT_SIZE
    match = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]*)?)\s*([kmgt]?)(i?)b?\s*", text.lower())
    if not match:
        raise StoreError(f"{SIZE_VARIABLE} is {text!r}. Give a size such as 500MB or 20GB, or 0 for no cache.")
    number, prefix, is_binary = match.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " "))


class Cache:
    """Holds up to `limit` bytes by key. If it cannot be written, that is no error: reads just go to the source."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.folder = cache_folder() if limit else Path(os.devnull)

    def get(self, key: str) -> bytes | None:
        if not self.limit:
            return None
        path = self._path(key)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        return data[:-4] if data[-4:] == _checksum(key, data[:-4]) else None

    def put(self, key: str, data: bytes) -> None:
        if len(data) >= self.limit * _KEPT_AFTER_TRIM:
            return
        path = self._path(key)
        temporary = path.with_name(f"{os.urandom(8).hex()}.tmp")
        try:
            if not path.parent.is_dir():
                self._make(path.parent)
            temporary.write_bytes(data + _checksum(key, data))
            temporary.replace(path)
        except OSError:
            _remove(temporary)
        self.account(len(data) + 4)

    def tree_folder(self, key: str, source: str) -> Path | None:
        """Make a folder for the values of a raw tree, if possible. Touch it to keep it from being evicted."""
        folder = self.folder / "trees" / _digest(key)
        with suppress(OSError):
            if self.limit:
                self._make(folder)
                (folder / "source").write_text(source, encoding="utf-8", errors="replace")
                os.utime(folder)
                return folder
        return None

    def account(self, n_bytes: int) -> None:
        """Count newly written bytes, and evict entries if the cache is then past its limit."""
        # The ledger has one byte for each block in use, so that processes add to it by appending.
        with suppress(OSError), (self.folder / "ledger").open("ab", buffering=0) as ledger:
            ledger.write(bytes(-(-n_bytes // _BLOCK)))
            if ledger.tell() * _BLOCK > self.limit:
                ledger.truncate(0)  # others carry on meanwhile, and their additions count
                ledger.write(bytes(min(self._trim(), int(self.limit * _KEPT_AFTER_TRIM)) // _BLOCK))

    def items(self) -> list[CacheEntry]:
        items = [CacheEntry(used, size, path, False) for path, size, used in _files(self.folder / "data")]
        for tree in (self.folder / "trees").glob("*/"):
            with suppress(OSError):
                items.append(CacheEntry(tree.stat().st_mtime, sum(size for _, size, _ in _files(tree)), tree, True))
        return items

    def clear(self) -> None:
        for name in ("data", "trees", "ledger"):
            _remove(self.folder / name)

    def _trim(self) -> int:
        """Evict what was used longest ago, and return the bytes left."""
        items = sorted(self.items())
        total = sum(item.size for item in items)
        for item in items:
            if total <= self.limit * _KEPT_AFTER_TRIM:
                break
            if not item.is_tree or item.last_used < time.time() - _IN_USE_SECONDS:
                _remove(item.path)
                total -= item.size
        return total

    def _path(self, key: str) -> Path:
        name = _digest(key)
        return self.folder / "data" / name[:2] / name[2:]

    def _make(self, folder: Path) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may hold private data
        folder.mkdir(parents=True, exist_ok=True)


NO_CACHE = Cache(0)


def _remove(path: Path) -> None:
    import shutil

    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _digest(key: str) -> str:
    import hashlib

    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]


def _checksum(key: str, data: bytes) -> bytes:
    return int(google_crc32c.extend(google_crc32c.value(key.encode(errors="replace")), data)).to_bytes(4, "little")


def _files(folder: Path) -> Iterator[tuple[Path, int, float]]:
    for parent, _, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            with suppress(OSError):
                status = path.stat()
                yield path, -(-status.st_size // _BLOCK) * _BLOCK, status.st_mtime
