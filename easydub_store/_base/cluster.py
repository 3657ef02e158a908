"""Running tasks on Dask. Workers read and write the store themselves, so only plans and results travel."""

import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, Protocol, TypeVar

from easydub_store._base.messages import StoreError, require, some

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_TO_CONNECT = 5
_SECONDS_FOR_WORKERS = 30
_TASKS_PER_THREAD = 3

_contexts: dict[str, Any] = {}


class Reachable(Protocol):
    """A place that workers read or write, such as a Backend."""

    root: str
    is_local: bool


class LostError(StoreError):
    """The cluster, or one of its tasks, is gone."""


class Cluster:
    """A checked connection, by a client or an address. Workers must be able to reach `places`."""

    def __init__(self, scheduler: Any, context: Any, *places: Reachable) -> None:
        self._distributed = require("distributed", "cluster")
        self._client = scheduler if isinstance(scheduler, self._distributed.Client) else _connect(scheduler)
        self.is_borrowed = self._client is scheduler
        if not self.is_borrowed:
            weakref.finalize(self, self._client.close)
        with self._while_alive():
            self.n_threads = _check_workers(self._client)
        for place in places:
            self.check_reach(place)
        # Sent once, and unpickled once on each worker. As a task's result, Dask can make it again if its worker dies.
        self._token = os.urandom(8).hex()
        self._packed = self._client.submit(bytes, pickle.dumps(context), pure=False)
        self._numbers = count()

    def submit(self, function: Callable[..., Any], item: Any, *inputs: Any) -> Any:
        """Return the future of `function(context, item, *results of inputs)`."""
        key = f"easydub-{self._token}-{next(self._numbers)}"
        work = pickle.dumps((function, item))
        with self._while_alive():
            return self._client.submit(_call, self._token, self._packed, work, *inputs, key=key)

    def result(self, future: Any) -> Any:
        with self._while_alive():
            result = future.result().value
        if isinstance(result, StoreError):
            raise result
        return result

    def as_finished(self, futures: Sequence[Any]) -> Iterator[None]:
        """Yield as each future succeeds, leaving its result on the worker."""
        checks = [self.submit(_nothing, None, future) for future in futures]
        try:
            for check in self._distributed.as_completed(checks, loop=self._client.loop):
                yield self.result(check)
        except BaseException:
            self._cancel(futures)
            raise

    def map(self, function: Callable[[Any, Item], Result], items: Sequence[Item]) -> Iterator[tuple[Item, Result]]:
        """Yield each item with its result, running few at a time so that results never pile up."""
        waiting = iter(items)
        running: dict[Any, Item] = {}
        completed = self._distributed.as_completed(loop=self._client.loop)
        try:
            while True:
                for item in islice(waiting, _TASKS_PER_THREAD * self.n_threads - len(running)):
                    future = self.submit(function, item)
                    running[future] = item
                    completed.add(future)
                if not running:
                    return
                future = next(completed)
                yield running.pop(future), self.result(future)
        finally:
            self._cancel(list(running))

    def check_reach(self, place: Reachable) -> None:
        if not place.is_local:
            return
        with self._while_alive():
            seen = self._client.run(os.path.isdir, place.root, on_error="ignore")
        if blind := [address for address, is_seen in seen.items() if not is_seen]:
            raise StoreError(f"The Dask worker at {blind[0]} cannot see {place.root}. Use a shared file system, or S3.")

    def _cancel(self, futures: Sequence[Any]) -> None:
        with suppress(LostError), self._while_alive():
            self._client.cancel(futures)

    @contextmanager
    def _while_alive(self) -> Iterator[None]:
        if self._client.status != "running":
            raise LostError("The connection to the Dask scheduler is closed. Check the scheduler's log.")
        try:
            yield
        except (self._distributed.KilledWorker, self._distributed.client.FutureCancelledError, OSError) as error:
            raise LostError(
                f"The Dask cluster lost a task ({str(error)[:200]}). Check the workers' memory and logs."
            ) from None


def connected(scheduler: str | None) -> AbstractContextManager[Any]:
    """Connect to an address, so that results stay on the workers from one call to the next."""
    return nullcontext() if scheduler is None else closing(_connect(scheduler))


@dataclass(frozen=True)
class _Parcel:
    """A result that Dask pickles whole. It would turn named tuples in a list or a dict into plain ones."""

    value: Any

    def __sizeof__(self) -> int:
        return int(require("dask.sizeof", "cluster").sizeof(self.value))  # by which a worker knows when to spill


def _call(token: str, packed: bytes, work: bytes, *inputs: _Parcel) -> _Parcel:
    """Run one task on a worker. A StoreError is for the user and not the worker's log, so it becomes the result."""
    if failed := [parcel for parcel in inputs if isinstance(parcel.value, StoreError)]:
        return failed[0]
    try:
        if (context := _contexts.get(token)) is None:
            _contexts.clear()
            context = _contexts[token] = pickle.loads(packed)
        function, item = pickle.loads(work)
        return _Parcel(function(context, item, *(parcel.value for parcel in inputs)))
    except StoreError as error:
        return _Parcel(error)


def _nothing(*arguments: Any) -> None:
    pass


def _connect(address: Any) -> Any:
    try:
        return require("distributed", "cluster").Client(str(address), timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LostError(
            f"Cannot reach a Dask scheduler at {address} ({error}). Start one with `dask scheduler`."
        ) from None


def _check_workers(client: Any) -> int:
    """Wait for workers, check that they have our version, and return how many threads they have."""
    from importlib.metadata import version

    deadline = time.monotonic() + _SECONDS_FOR_WORKERS
    while not (threads := client.nthreads()):
        if time.monotonic() > deadline:
            raise StoreError(
                f"The Dask scheduler at {client.scheduler.address} has no workers. Start some with `dask worker`."
            )
        time.sleep(0.2)

    def installed() -> str | None:  # nested, so that it travels by value to workers that lack us
        import importlib.metadata
        import importlib.util

        return importlib.metadata.version("easydub-store") if importlib.util.find_spec("easydub_store") else None

    reports = client.run(installed, on_error="ignore")
    ours = version("easydub-store")
    if wrong := {address: found or "none" for address, found in reports.items() if found != ours}:
        raise StoreError(
            f"The Dask workers at {some(wrong, 3)} have easydub-store {some(sorted(set(wrong.values())))}, not {ours}. "
            "Install the same version in their environment."
        )
    return int(sum(threads.values()))
