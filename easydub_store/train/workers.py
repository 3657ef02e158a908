"""Running tasks in this process, in a process for each device, or on Dask. One process commits all the results."""

import pickle
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, wait
from dataclasses import replace
from functools import cached_property
from math import ceil
from operator import methodcaller
from typing import Any, NamedTuple

from easydub_store._base.cluster import Cluster
from easydub_store._base.messages import StoreError, StoreWarning, hint, progress, require, warn
from easydub_store.storage.backends.base import Backend
from easydub_store.train.device import choose_devices
from easydub_store.train.setup import Setup
from easydub_store.train.user_code import trying

SECONDS_BETWEEN_COMMITS = 2  # tiny networks finish faster than a commit does

_IDLE_SECONDS = 600  # after which a process ends, as it should if its parent was killed
_busy = threading.Lock()  # a Dask worker has several threads, but one device
_received: "_Remote"  # in a device's process, which is sent it once


class Workload(NamedTuple):
    """Some tasks, and how to `start` a worker for them, which keeps its data and compiled network between tasks.

    A worker has `forecast(n_tasks)`, which returns a sentence, and `run(task, after_step)`.
    """

    description: str
    start: Callable[[Setup], Any]
    tasks: Sequence[Any]
    steps_per_task: int = 1


def spread(job: Workload, setup: Setup, backend: Backend) -> Iterator[Any]:
    """Yield each task's result as it finishes, before anything else is done that could fail."""
    devices = []
    if setup.scheduler is None:
        setup.check()  # so that several devices do not each download the data
        devices = choose_devices(setup.device_name)[: len(job.tasks)]
    with progress(job.description, len(job.tasks) * job.steps_per_task) as advance:
        if len(devices) == 1:
            worker = job.start(setup)
            hint(worker.forecast(len(job.tasks)))
            yield from (worker.run(task, lambda: advance(1)) for task in job.tasks)
            return
        remote = _Remote(job, setup)
        requests = [methodcaller("run", task) for task in job.tasks]
        if devices:
            replies = _on_devices(remote, requests, devices)
        else:
            replies = (reply for _, reply in Cluster(setup.scheduler, remote, backend).map(_Remote.ask, requests))
        for result, notes in replies:
            yield result
            advance(job.steps_per_task)
            for note in notes:
                warn(note)


class _Remote:
    """A worker that starts in another process. It is pickled so that it can hold lambdas and a notebook's functions."""

    def __init__(self, job: Workload, setup: Setup) -> None:
        self.device_name = setup.device_name
        setup = replace(setup, scheduler=None, device_name=None)  # a client cannot be sent to its workers
        with trying("Packing the job for other processes", "Give `data=` and `network=` as package.module:function."):
            self._pickled = require("cloudpickle", "train").dumps((job.start, setup))

    @cached_property
    def _worker(self) -> Any:
        with trying("Loading your code in a worker", "Install it where the workers run."):
            start, setup = pickle.loads(self._pickled)
        return start(replace(setup, device_name=self.device_name))

    def ask(self, request: methodcaller) -> tuple[Any, list[str]]:
        """Return the worker's result, and its warnings, which the user would not see in this process."""
        with _busy, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StoreWarning)
            result = request(self._worker)
        return result, [str(each.message) for each in caught if each.category is StoreWarning]


def _receive(remote: _Remote, device_name: str) -> None:
    global _received
    remote.device_name = device_name
    _received = remote


def _ask_received(request: methodcaller) -> tuple[Any, list[str]]:
    return _received.ask(request)


def _on_devices(remote: _Remote, requests: list[methodcaller], devices: list[str]) -> Iterator[Any]:
    """Start a process for each device, and yield their replies to the requests."""
    # loky's processes are fresh, as CUDA needs, and do not run the user's script again, as `spawn`'s do.
    new_process = require("loky", "train").ProcessPoolExecutor
    processes = [new_process(1, timeout=_IDLE_SECONDS, initializer=_receive, initargs=(remote, d)) for d in devices]
    forecast = methodcaller("forecast", ceil(len(requests) / len(devices)))
    try:
        for started in [process.submit(_ask_received, forecast) for process in processes]:
            sentence, notes = started.result()
            hint(sentence)
            for note in notes:
                warn(note)
        yield from _serve(processes, requests)
    except BrokenExecutor:
        raise StoreError(
            "A device's process died, perhaps for lack of memory. Run again, with the same `seed=`, to resume."
        ) from None
    finally:
        for process in processes:
            process.shutdown(kill_workers=True)


def _serve(processes: list[Any], waiting: list[methodcaller]) -> Iterator[Any]:
    """Give each process the next request when it is free. After a failure, the others finish what they have."""
    running = {process.submit(_ask_received, waiting.pop(0)): process for process in processes}
    failures: list[BaseException] = []
    while running:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            process = running.pop(future)
            if error := future.exception():
                failures.append(error)
                continue
            try:
                if waiting and not failures:
                    running[process.submit(_ask_received, waiting.pop(0))] = process
            except BrokenExecutor as error:
                failures.append(error)
            yield future.result()
    if failures:
        raise failures[0]
