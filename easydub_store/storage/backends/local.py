"""A folder on disk. fsspec's writes are neither atomic nor durable, so they are made here."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from easydub_store.storage.backends.base import Data, Entry, MissingError
from easydub_store.storage.backends.generic import FsspecBackend


class LocalBackend(FsspecBackend):
    is_local = True
    n_connections = 1

    def __init__(self, folder: str) -> None:
        super().__init__(LocalFileSystem(), Path(os.path.normpath(Path(folder).expanduser().absolute())).as_posix())
        self._unsynced: set[Path] = set()
        self._existed = Path(self.root).exists()

    def where(self, path: str = "") -> str:
        return self.full_path(path)

    def read(self, path: str, span: range | None = None) -> bytes:
        if span is None or not hasattr(os, "pread"):
            return super().read(path, span)
        return self._call("read", path, lambda full: _read_span(full, span))

    def entries(self, folder: str) -> list[Entry]:
        try:
            return self._call("list", folder, lambda full: [_entry(found) for found in os.scandir(full)])
        except MissingError:
            return []

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            super().delete([path])
            with suppress(OSError):  # stops at the first folder that still holds something
                for folder in Path(path).parents[: -1 if self._existed else None]:
                    Path(self.root, folder).rmdir()

    def _put(self, full_path: str, data: Data, mode: str) -> bool:
        target = Path(full_path)
        with _durable_copy(target, data) as temporary:
            if mode == "overwrite":
                temporary.replace(target)
                self._unsynced.update(folder for folder in target.parents if folder.is_relative_to(self.root))
                return True
            while self._unsynced:
                _sync_folder(self._unsynced.pop())
            try:
                _link(temporary, target, data)
            except FileExistsError:
                return False
        _sync_folder(target.parent)
        _sync_folder(target.parent.parent)
        return True


def _read_span(path: str, span: range) -> bytes:
    """Three system calls, where fsspec makes eight; each hands over the GIL."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, len(span), span.start)
    finally:
        os.close(descriptor)


@contextmanager
def _durable_copy(target: Path, data: Data) -> Iterator[Path]:
    temporary = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        try:
            _write_new(temporary, data)
        except FileNotFoundError:
            target.parent.mkdir(parents=True, exist_ok=True)
            _write_new(temporary, data)
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()


def _write_new(path: Path, data: Data) -> None:
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _link(temporary: Path, target: Path, data: Data) -> None:
    try:
        os.link(temporary, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        _write_new(target, data)  # exFAT and many FUSE mounts have no hard links; this is still exclusive


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _entry(found: os.DirEntry[str]) -> Entry:
    try:
        status = found.stat()
    except OSError:  # a broken link: reading it will say so
        return Entry(found.name, False, 0, "")
    # The change time also catches an edit that keeps the size and restores the modification time.
    stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    return Entry(found.name, found.is_dir(), status.st_size, stamp)
