"""Ordered work on threads, with a bound on how much of it is held in memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_interrupted = threading.Event()


def n_cores() -> int:
    """The cores that this process may use: under SLURM, fewer than the machine has."""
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


def pause(seconds: float) -> None:
    """A sleep that Ctrl-C also ends on a worker thread."""
    if _interrupted.wait(seconds):
        raise KeyboardInterrupt
