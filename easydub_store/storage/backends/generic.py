"""Any fsspec file system."""

import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import fsspec

from easydub_store.errors import StoreError
from easydub_store.storage.backends.base import Backend, Data, Entry, MissingError, without_secrets

Result = TypeVar("Result")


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

    def read(self, path: str, span: range | None = None) -> bytes:
        limits = {} if span is None else {"start": span.start, "end": span.stop}
        return self._call("read", path, lambda full: bytes(self.fs.cat_file(full, **limits)))

    def entries(self, folder: str) -> list[Entry]:
        self.fs.invalidate_cache()
        try:
            found = self._call("list", folder, lambda full: self.fs.ls(full, detail=True))
        except MissingError:
            return []
        itself = self.full_path(folder).strip("/")
        return [_entry(info) for info in found if info["name"].strip("/") != itself]

    def write(self, path: str, data: Data) -> None:
        self._call("write", path, lambda full: self._put(full, data, "overwrite"))

    def create(self, path: str, data: bytes) -> bool:
        return self._call("write", path, lambda full: self._put(full, data, "create"))

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(MissingError):
                self._call("delete", path, self.fs.rm_file)

    def _put(self, full_path: str, data: Data, mode: str) -> bool:
        self.fs.makedirs(posixpath.dirname(full_path), exist_ok=True)
        try:
            self.fs.pipe_file(full_path, bytes(data), mode=mode)
        except FileExistsError:
            return False
        return True

    def _call(self, verb: str, path: str, action: Callable[[str], Result]) -> Result:
        try:
            return action(self.full_path(path))
        except (OSError, KeyError, NotImplementedError) as error:
            if verb != "write" and isinstance(error, FileNotFoundError | NotADirectoryError | KeyError):
                raise self.missing(path) from None
            cause = getattr(error, "strerror", None) or without_secrets(str(error)) or type(error).__name__
            raise StoreError(f"Cannot {verb} {self.where(path)}: {cause}. Fix that, then run again.") from error


def _entry(info: dict[str, Any]) -> Entry:
    size = info.get("size") or 0
    change = info.get("ETag") or info.get("LastModified") or info.get("mtime") or info.get("CRC") or info.get("created")
    return Entry(posixpath.basename(info["name"].rstrip("/")), info["type"] == "directory", size, f"{size}:{change}")
