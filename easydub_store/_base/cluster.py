"""Running tasks on Dask. Workers read and write the store themselves, so only plans and results travel."""

import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, Protocol, TypeVar

from easydub_store._base.errors import StoreError
from easydub_store._base.extras import require
from easydub_store._base.wording import some

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_TO_CONNECT = 5
_SECONDS_FOR_WORKERS = 30
_TASKS_PER_THREAD = 3

_contexts: dict[str, Any] = {}


class Place(Protocol):
    root: str
    is_local: bool


def cluster_map(
    scheduler: Any, function: Callable[[Any, Item], Result], context: Any, items: Sequence[Item], *places: Place
) -> Iterator[tuple[Item, Result]]:
    """`function(context, item)` for each item, in order of completion. Workers must be able to reach `places`."""
    distributed = require("distributed", "cluster")
    with ExitStack() as stack:
        client = scheduler if isinstance(scheduler, distributed.Client) else stack.enter_context(_connect(scheduler))
        n_threads = _check_workers(client, places)
        # Sent once, and unpickled once on each worker. As a task's result, Dask can make it again if its worker dies.
        token, packed = os.urandom(8).hex(), client.submit(bytes, pickle.dumps(context), pure=False)
        waiting = iter(enumerate(items))
        running: dict[Any, Item] = {}
        completed = distributed.as_completed(loop=client.loop)
        stack.callback(lambda: client.cancel(list(running)))
        while True:
            # Few at a time, so that results never pile up.
            for number, item in islice(waiting, _TASKS_PER_THREAD * n_threads - len(running)):
                future = client.submit(
                    _call, function, token, packed, pickle.dumps(item), key=f"easydub-{token}-{number}"
                )
                running[future] = item
                completed.add(future)
            if not running:
                return
            future = next(completed)
            try:
                result = future.result()
            except (distributed.KilledWorker, distributed.client.FutureCancelledError, OSError) as error:
                raise StoreError(
                    f"The Dask cluster lost a task ({str(error)[:200]}). Check the workers' memory and logs."
                ) from None
            if isinstance(result, StoreError):
                raise result
            yield running.pop(future), result


def _call(function: Callable[[Any, Any], Any], token: str, packed: bytes, item: bytes) -> Any:
    try:
        if (context := _contexts.get(token)) is None:
            _contexts.clear()
            context = _contexts[token] = pickle.loads(packed)
        return function(context, pickle.loads(item))
    except StoreError as error:  # the user's to read, not a fault for the worker's log
        return error


def _connect(address: Any) -> Any:
    try:
        return require("distributed", "cluster").Client(str(address), timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StoreError(
            f"Cannot reach a Dask scheduler at {address} ({error}). Start one with `dask scheduler`."
        ) from None


def _check_workers(client: Any, places: Sequence[Place]) -> int:
    """Returns how many threads they have."""
    from importlib.metadata import version

    deadline = time.monotonic() + _SECONDS_FOR_WORKERS
    while not (threads := client.nthreads()):
        if time.monotonic() > deadline:
            raise StoreError(
                f"The Dask scheduler at {client.scheduler.address} has no workers. Start some with `dask worker`."
            )
        time.sleep(0.2)

    folders = [place.root for place in places if place.is_local]

    def inspect() -> tuple[str | None, list[str]]:  # nested, so that it travels by value to workers that lack us
        import importlib.metadata
        import importlib.util
        import os.path

        found = importlib.metadata.version("easydub-store") if importlib.util.find_spec("easydub_store") else None
        return found, [folder for folder in folders if not os.path.isdir(folder)]  # noqa: PTH112

    reports, ours = client.run(inspect, on_error="ignore"), version("easydub-store")
    if wrong := {address: found or "none" for address, (found, _) in reports.items() if found != ours}:
        raise StoreError(
            f"The Dask workers at {some(wrong, 3)} have easydub-store {some(sorted(set(wrong.values())))}, not {ours}. "
            "Install the same version in their environment."
        )
    for address, (_, unseen) in reports.items():
        if unseen:
            raise StoreError(f"The Dask worker at {address} cannot see {unseen[0]}. Use a shared file system, or S3.")
    return int(sum(threads.values()))
