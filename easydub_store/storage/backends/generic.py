"""Any fsspec file system, and what Google Cloud Storage needs besides."""

import logging
import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from math import inf
from typing import Any

import fsspec

from easydub_store._base.limits import MAX_FILE_BYTES
from easydub_store._base.messages import StoreError, require
from easydub_store._base.threads import PerProcess, run_threads
from easydub_store.storage.backends import base
from easydub_store.storage.backends.base import Backend, Buffer, Listed, MissingError, cause_of, without_secrets
from easydub_store.storage.backends.retry import RETRIED_STATUSES, TRY_LATER, kinds_of

# Options for a client that is ours alone, and that asks the server each time what exists.
UNSHARED = {"use_listings_cache": False, "skip_instance_cache": True}

# gcsfs logs the traceback of each error that it raises, and with no handler Python would print it.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def _connect(url: str, options: dict[str, Any]) -> tuple[fsspec.AbstractFileSystem, str]:
    """Make a client for a URL, and return it with the path that it knows the URL by."""
    try:
        return fsspec.core.url_to_fs(url, **options)
    except Exception as error:  # each file system has errors of its own
        raise StoreError(
            f"Cannot open {without_secrets(url)} ({cause_of(error)}). Check the URL and its options."
        ) from None


class FsspecBackend(Backend):
    _has_folders = True  # which a bucket does not need

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._connect_to(url, options)
        root = self._connections.get()[1]
        self.root = root.rstrip("/") or root

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        return self._connections.get()[0]

    def where(self, path: str = "") -> str:
        return without_secrets(self.fs.unstrip_protocol(self.full_path(path)))

    def read(self, path: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        if span is None:
            self.fs.invalidate_cache()  # a listing from before another writer's commit would deny the file
            base.check_size(self._call("read", path, self.fs.size) or 0, limit, self.where(path))
        ends = {} if span is None else {"start": span.start, "end": span.stop}
        return self._call("read", path, lambda full: bytes(self.fs.cat_file(full, **ends)))

    def entries(self, folder: str) -> list[Listed]:
        self.fs.invalidate_cache()
        found = self._list(folder, lambda full: self.fs.ls(full, detail=True))
        itself = self.full_path(folder).strip("/")
        return [_entry(info) for info in found if info["name"].strip("/") != itself]

    def walk(self, folder: str, dated: bool = False) -> dict[str, Listed]:
        """List every file under a folder at once, which on an object store takes one request."""
        self.fs.invalidate_cache()
        found = self._list(folder, lambda full: list(self.fs.find(full, detail=True).values()))
        prefix = posixpath.join(self.full_path(folder), "").lstrip("/")
        inside = {info["name"].lstrip("/"): info for info in found if not info["name"].endswith("/")}
        return {
            posixpath.join(folder, name.removeprefix(prefix)): _entry(info)
            for name, info in inside.items()
            if name.startswith(prefix)
        }

    def put(self, path: str, data: Buffer, exclusive: bool) -> bool:
        def put(full_path: str) -> bool:
            if self._has_folders:
                self.fs.makedirs(posixpath.dirname(full_path), exist_ok=True)
            try:
                self.fs.pipe_file(full_path, bytes(data), mode="create" if exclusive else "overwrite")
            except OSError as error:
                if isinstance(error, FileExistsError) or status_of(error) == 412:
                    return False
                raise
            return True

        return self._call("write", path, put)

    def delete(self, paths: Iterable[str]) -> None:
        def delete(path: str) -> None:
            with suppress(MissingError):
                self._call("delete", path, self.fs.rm_file)

        run_threads(delete, paths, self.n_connections)

    def _connect_to(self, url: str, options: dict[str, Any]) -> None:
        """Connect anew in each process, since a client's event loop, sockets and open archive do not survive a fork."""
        self._connections = PerProcess(partial(_connect, url, options))

    def _no_bucket(self, path: str) -> StoreError:
        return StoreError(f"The bucket of {self.where(path)} does not exist. Create it, or check its name.")


def response_of(error: BaseException) -> dict[str, Any]:
    """Return what botocore knows of the reply behind an error of s3fs."""
    found = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    return found if isinstance(found, dict) else {}


def status_of(error: BaseException) -> Any:
    """Return the HTTP status behind an error of gcsfs or s3fs, or None."""
    return getattr(error, "code", None) or response_of(error).get("ResponseMetadata", {}).get("HTTPStatusCode")


def _entry(info: dict[str, Any]) -> Listed:
    size = info.get("size") or 0
    when = next((info[key] for key in ("LastModified", "last_modified", "mtime", "created") if info.get(key)), None)
    marks = (info.get(key) for key in ("ETag", "etag", "CRC"))
    change = next(filter(None, marks), when) or os.urandom(8).hex()  # with no sign of a change, assume one
    seconds = when.timestamp() if isinstance(when, datetime) else when
    modified = seconds if isinstance(seconds, int | float) else inf
    name = posixpath.basename(info["name"].rstrip("/"))
    return Listed(name, info["type"] == "directory", size, f"{size}:{change}", modified)


class GcsBackend(FsspecBackend):
    """Google Cloud Storage through gcsfs, which retries by itself and makes a commit conditional."""

    has_slow_listing = True
    _has_folders = False

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        require("gcsfs", "gcs")
        super().__init__(url, options | UNSHARED)

    @property
    def identity(self) -> str:
        return f"{self.fs.base} {self.root}"

    def read(self, path: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        try:
            return super().read(path, span, limit)
        except StoreError as error:
            if getattr(error.__cause__, "code", None) == 416:  # the object ends before the range begins
                return b""
            raise

    def _explain(self, error: Exception, verb: str, path: str) -> Exception:
        status = status_of(error)
        failure = f"Cannot {verb} {self.where(path)}: {cause_of(error)}."
        if status in RETRIED_STATUSES:
            return base.BusyError(f"{failure} {TRY_LATER}")
        if status == 401 or str(error).startswith("Forbidden"):
            return base.RefusedError(f"{failure} Check your access, or run `gcloud auth application-default login`.")
        if "ClientConnectorError" in kinds_of(error):
            return base.UnreachableError(f"Cannot reach {self.where(path)}: {cause_of(error)}. Check your network.")
        if isinstance(error, FileNotFoundError) and verb == "write":
            return self._no_bucket(path)
        return super()._explain(error, verb, path)
