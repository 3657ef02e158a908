"""A folder on disk. fsspec's writes are neither atomic nor durable, and importing it slows every command."""

# ruff: noqa: PTH103, PTH105, PTH107, PTH123 (making Paths would take a third of a small write)

import errno
import io
import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from easydub_store._base.limits import MAX_FILE_BYTES
from easydub_store._base.threads import run_threads
from easydub_store.storage.backends.base import Backend, Buffer, Listed, MissingError, check_size

_MOST_ATTEMPTS = 5
_SYNCS_AT_ONCE = 4
# How exFAT, Windows shares and FUSE mounts say that they have no hard links.
_NO_HARD_LINKS = (errno.EINVAL, errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)


class LocalBackend(Backend):
    is_local = True
    n_connections = 1

    def __init__(self, folder: str) -> None:
        self.root = Path(os.path.normpath(Path(folder).expanduser().absolute())).as_posix()
        self._unsynced: set[str] = set()  # folders with new entries
        self._existed = Path(self.root).exists()

    def where(self, path: str = "") -> str:
        return self.full_path(path)

    def read(self, path: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        def read(full_path: str) -> bytes:
            with io.FileIO(full_path) as file:  # few system calls, since each hands over the GIL
                if span is None:
                    check_size(os.fstat(file.fileno()).st_size, limit, full_path)
                    return file.readall()
                file.seek(span.start)
                return file.read(len(span))

        return self._call("read", path, read)

    def entries(self, folder: str) -> list[Listed]:
        return self._list(folder, lambda full: [_entry(found) for found in os.scandir(full)])

    def names(self, folder: str) -> list[str]:
        return self._list(folder, os.listdir)

    def put(self, path: str, data: Buffer, exclusive: bool) -> bool:
        return self._call("write", path, lambda _: self._put(path, data, exclusive, is_synced=True))

    def write_unsynced(self, path: str, data: Buffer) -> None:
        self._call("write", path, lambda _: self._put(path, data, exclusive=False, is_synced=False))

    def sync(self, paths: Iterable[str]) -> None:
        run_threads(lambda path: self._call("write", path, _sync_file), paths, _SYNCS_AT_ONCE)

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(MissingError):
                self._call("delete", path, os.remove)
            with suppress(OSError):  # stops at the first folder that still holds something
                for folder in Path(path).parents[: -1 if self._existed else None]:
                    Path(self.root, folder).rmdir()

    def _put(self, path: str, data: Buffer, exclusive: bool, is_synced: bool) -> bool:
        for _ in range(_MOST_ATTEMPTS):
            # The folder is new; or another job's tidying has just taken it, or the temporary file, away.
            with suppress(FileNotFoundError):
                return self._put_once(path, data, exclusive, is_synced)
            with suppress(FileNotFoundError):
                os.makedirs(posixpath.dirname(self.full_path(path)), exist_ok=True)
        return self._put_once(path, data, exclusive, is_synced)

    def _put_once(self, path: str, data: Buffer, exclusive: bool, is_synced: bool) -> bool:
        target = self.full_path(path)
        temporary = f"{posixpath.dirname(target)}/.{os.urandom(8).hex()}.tmp"
        _write_new(temporary, data, is_synced)
        try:
            if not exclusive:
                os.replace(temporary, target)
                self._unsynced.update(_folders_above(target, path.count("/") + 1))
                return True
            while self._unsynced:
                _sync_folder(self._unsynced.pop())
            is_created = _link(temporary, target, data)
        finally:
            _remove(temporary)
        for folder in _folders_above(target, 3):  # as far as the store's own entry, which may be new
            _sync_folder(folder)
        return is_created


def _folders_above(path: str, count: int) -> list[str]:
    return [path.rsplit("/", depth)[0] or "/" for depth in range(1, count + 1)]


def _write_new(path: str, data: Buffer, is_synced: bool = True) -> None:
    file = open(path, "xb")  # noqa: SIM115 (Windows cannot remove it until it is closed)
    try:
        with file:
            file.write(data)
            if is_synced:
                file.flush()
                os.fsync(file.fileno())
    except BaseException:
        _remove(path)
        raise


def _link(temporary: str, target: str, data: Buffer) -> bool:
    """Give a temporary file its name, unless the target exists, and return whether it did."""
    try:
        try:
            os.link(temporary, target)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            _write_new(target, data)  # still exclusive
    except FileExistsError:
        return False
    return True


def _remove(path: str) -> None:
    with suppress(OSError):
        os.remove(path)


def _sync_file(path: str) -> None:
    with suppress(FileNotFoundError), io.FileIO(path, "r+") as file:  # the commit notices one that was pruned
        os.fsync(file.fileno())


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _entry(found: os.DirEntry[str]) -> Listed:
    try:
        status = found.stat()
    except OSError:  # a broken link: reading it will say so
        return Listed(found.name, False, 0, "")
    # The change time also catches an edit that keeps the size and restores the modification time.
    stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    return Listed(found.name, found.is_dir(), status.st_size, stamp, status.st_mtime)
