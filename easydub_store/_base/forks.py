"""What a forked process, such as a DataLoader's worker, must not share with its parent."""

import functools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class PerProcess(Generic[Value]):
    """A value that each process makes for itself on first use: a client, a database, a pool. It pickles as `make`."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        # A child keeps its parent's value unused, since closing it would close the parent's connections too.
        self._values: dict[int, Value] = {}
        self._lock = ProcessLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)

    def get(self) -> Value:
        process = os.getpid()
        with self._lock:
            if process not in self._values:
                self._values[process] = self._make()
            return self._values[process]


class ProcessLock:
    """A re-entrant lock that a child finds free, even if another of its parent's threads held it at the fork."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *error: object) -> None:
        self._locks[os.getpid()].release()


class cached_property(functools.cached_property[Value]):
    """Python 3.11's has a lock, which a child would inherit as held if another thread was waiting for a server."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        super().__init__(compute)
        self.lock = ProcessLock()


def scratch_folder(owner: object) -> Path:
    """A temporary folder that lasts as long as `owner` does in this process. A child that exits leaves it alone."""
    folder = Path(tempfile.mkdtemp(prefix="easydub-store-"))
    weakref.finalize(owner, _remove, folder, os.getpid())
    return folder


def _remove(folder: Path, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(folder, ignore_errors=True)
