"""Ordered work on threads, and the state that a forked process, such as a DataLoader's worker, must not share."""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Value = TypeVar("Value")

_interrupted = threading.Event()


def n_cores() -> int:
    """Count the cores that this process may use, which under SLURM are fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    n_threads: int,
    ahead: int | None = None,
    stopped: threading.Event | None = None,
) -> Generator[Result]:
    """Like `map`, but runs at most `ahead` items ahead of the consumer.

    On an error or Ctrl-C, unstarted items are dropped, and `stopped` is set for long items to see.
    """
    if n_threads <= 1:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    is_main = threading.current_thread() is threading.main_thread()
    pool = ThreadPoolExecutor(n_threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= (ahead or 4 * n_threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except KeyboardInterrupt:
        if is_main:
            _interrupted.set()
        raise
    finally:
        if stopped:
            stopped.set()
        pool.shutdown(cancel_futures=True)
        if is_main:
            _interrupted.clear()


def run_threads(function: Callable[[Item], Result], items: Iterable[Item], n_threads: int) -> list[Result]:
    work = list(items)
    return list(map_threads(function, work, min(n_threads, len(work)), ahead=len(work)))


def batched(items: Iterable[Item], size_of: Callable[[Item], int], most: int) -> Iterator[list[Item]]:
    """Yield neighbouring items in lists whose sizes add up to at most `most`. A larger item comes alone."""
    batch: list[Item] = []
    room = most
    for item in items:
        if batch and size_of(item) > room:
            yield batch
            batch = []
            room = most
        batch.append(item)
        room -= size_of(item)
    if batch:
        yield batch


def pause(seconds: float) -> None:
    """Sleep in a way that Ctrl-C also ends on a worker thread."""
    if _interrupted.wait(seconds):
        raise KeyboardInterrupt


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
    """A cached property that is safe to fork. A child could inherit the lock of Python 3.11's own as held."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        super().__init__(compute)
        self.lock = ProcessLock()


def scratch_folder(owner: object) -> Path:
    """Make a temporary folder that lasts as long as `owner` in this process. A child that exits leaves it alone."""
    import shutil
    import tempfile

    folder = Path(tempfile.mkdtemp(prefix="easydub-store-"))
    maker = os.getpid()

    def remove() -> None:
        if os.getpid() == maker:
            shutil.rmtree(folder, ignore_errors=True)

    weakref.finalize(owner, remove)
    return folder
