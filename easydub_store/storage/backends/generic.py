"""Any fsspec file system."""

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from math import inf
from typing import Any

import fsspec

from easydub_store._base.errors import StoreError
from easydub_store._base.limits import MAX_FILE_BYTES
from easydub_store._base.threads import run_threads
from easydub_store.storage.backends.base import Backend, Data, Entry, MissingError, check_size, without_secrets


class FsspecBackend(Backend):
    def __init__(self, fs: fsspec.AbstractFileSystem, root: str) -> None:
        self.fs = fs
        self.root = root.rstrip("/") or root

    @staticmethod
    def from_url(url: str, options: dict[str, Any]) -> "FsspecBackend":
        try:
            fs, root = fsspec.core.url_to_fs(url, **options)
        except (ImportError, ValueError, TypeError, OSError) as error:
            raise StoreError(without_secrets(f"Cannot open {url} ({error}). Check the URL and its options.")) from None
        return FsspecBackend(fs, root)

    def where(self, path: str = "") -> str:
        return without_secrets(self.fs.unstrip_protocol(self.full_path(path)))

    def read(self, path: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        if span is None:
            check_size(self._call("read", path, self.fs.size) or 0, limit, self.where(path))
        ends = {} if span is None else {"start": span.start, "end": span.stop}
        return self._call("read", path, lambda full: bytes(self.fs.cat_file(full, **ends)))

    def entries(self, folder: str) -> list[Entry]:
        self.fs.invalidate_cache()
        found = self._list(folder, lambda full: self.fs.ls(full, detail=True))
        itself = self.full_path(folder).strip("/")
        return [_entry(info) for info in found if info["name"].strip("/") != itself]

    def walk(self, folder: str, dated: bool = False) -> dict[str, Entry]:
        """An object store lists a whole prefix in one request."""
        self.fs.invalidate_cache()
        found = self._list(folder, lambda full: list(self.fs.find(full, detail=True).values()))
        prefix = posixpath.join(self.full_path(folder), "").lstrip("/")
        inside = {info["name"].lstrip("/"): info for info in found if not info["name"].endswith("/")}
        return {
            posixpath.join(folder, name.removeprefix(prefix)): _entry(info)
            for name, info in inside.items()
            if name.startswith(prefix)
        }

    def put(self, path: str, data: Data, exclusive: bool) -> bool:
        return self._call("write", path, lambda full: self._put(full, data, "create" if exclusive else "overwrite"))

    def delete(self, paths: Iterable[str]) -> None:
        def delete(path: str) -> None:
            with suppress(MissingError):
                self._call("delete", path, self.fs.rm_file)

        run_threads(delete, paths, self.n_connections)

    def _put(self, full_path: str, data: Data, mode: str) -> bool:
        self.fs.makedirs(posixpath.dirname(full_path), exist_ok=True)
        try:
            self.fs.pipe_file(full_path, bytes(data), mode=mode)
        except FileExistsError:
            return False
        return True


def _entry(info: dict[str, Any]) -> Entry:
    size = info.get("size") or 0
    when = next((info[key] for key in ("LastModified", "last_modified", "mtime", "created") if info.get(key)), None)
    change = info.get("ETag") or info.get("CRC") or when
    seconds = when.timestamp() if isinstance(when, datetime) else when
    modified = seconds if isinstance(seconds, int | float) else inf
    name = posixpath.basename(info["name"].rstrip("/"))
    return Entry(name, info["type"] == "directory", size, f"{size}:{change}", modified)
