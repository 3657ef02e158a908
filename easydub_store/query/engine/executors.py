"""Where tasks run and their results stay: in this process, with a temporary file, or on Dask's workers."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from easydub_store._base.arrays import Doubles, Ints
from easydub_store._base.cluster import Cluster, LostError, Reachable
from easydub_store._base.messages import StoreError, hint, progress
from easydub_store._base.threads import ProcessLock, batched, cached_property, map_threads, n_cores
from easydub_store.query.engine.tasks import Job, Task, map_tasks, n_threads_for, plan_tasks, run_task
from easydub_store.query.engine.units import SEQUENCE, Group, Groups, SplitRange, Units

Result = TypeVar("Result")

MEMORY_BUDGET = 32 * 2**20  # of results, before they go to a temporary file

_WORTH_THREADS = 15_000  # units in a block: on fewer, threads only queue for the GIL
_PARTITION_BYTES = 64 * 2**20  # of results that a worker holds, and Dask spills, as one
_PARTITIONS_PER_THREAD = 4
_COMBINED_AT_ONCE = 16


class Spill:
    """Keeps arrays in memory up to a budget, and in a temporary file beyond it."""

    def __init__(self) -> None:
        self._room = MEMORY_BUDGET
        self.file: Any = None
        self._lock = ProcessLock()

    def keep(self, values: Doubles) -> "Doubles | Spilled":
        with self._lock:
            self._room -= values.nbytes
            return values.copy() if self._room >= 0 else self._append(values)

    def _append(self, values: Doubles) -> "Spilled":
        import tempfile

        try:
            if self.file is None:
                self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the results do)
                weakref.finalize(self, self.file.close)
            offset = self.file.tell()
            left = np.ascontiguousarray(values).data.cast("B")
            while left:
                left = left[self.file.write(left) :]
        except OSError as error:
            raise StoreError(
                f"Cannot spill scores to {tempfile.gettempdir()}: {error.strerror}. Point TMPDIR at a larger disk."
            ) from error
        return Spilled(self, offset, values.shape)


class Spilled(NamedTuple):
    """An array in a spill's file, which NumPy reads as a read-only map."""

    spill: Spill
    offset: int
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Doubles:
        return np.memmap(self.spill.file, np.float64, "r", self.offset, self.shape)


class ResultBlock(NamedTuple):
    """One task's values for one job and split, shaped (row, unit). With `by`, the units are sorted by group."""

    samples: SplitRange
    stored: Doubles | Spilled  # without the last rows that are all zero, as flags mostly are
    n_rows: int
    groups: Groups | None = None
    lengths: Ints | None = None  # of the units, where they are sequences

    def by_group(self) -> Iterator[tuple[Group, "ResultBlock"]]:
        """Yield each group's part of the block."""
        stored = np.asarray(self.stored)
        names, stops = (self.groups.names.to_pylist(), self.groups.stops) if self.groups else ([None], [None])
        for name, (start, stop) in zip(names, pairwise([0, *stops]), strict=True):
            lengths = None if self.lengths is None else self.lengths[start:stop]
            yield name, self._replace(stored=stored[:, start:stop], groups=None, lengths=lengths)

    def rows(self, rows: range) -> Doubles:
        values = np.asarray(self.stored)[rows.start : rows.stop]
        return values if len(values) == len(rows) else np.pad(values, [(0, len(rows) - len(values)), (0, 0)])

    def in_order(self, units: Units, rows: range) -> Doubles:
        """Return a copy of some rows, with the units in their split's order."""
        values = self.rows(rows)
        return values.take(np.argsort(units.grouped(self.samples)[1]), axis=1) if self.groups else values.copy()


Partition = dict[tuple[int, str], list[ResultBlock]]  # by job and split, from some tasks in a row
Map = Callable[[Units, Partition], dict[Any, Any]]
Combine = Callable[[Any, Any, Any], Any]  # takes a key, and its earlier and later value


def run_partition(units: Units, tasks: list[Task], keep: Callable[[Doubles], Doubles | Spilled] = np.copy) -> Partition:
    """Run tasks, average and group their values as the units ask, and put those away with `keep`."""
    partition: Partition = {}
    for task in tasks:
        sequences, grouped = cache(units.sequences), cache(units.grouped)  # a forget set's methods share them
        for number, samples, values in run_task(units.catalog, task):
            groups = lengths = None
            if units.per == SEQUENCE:
                values = sequences(samples).means(values)
                lengths = sequences(samples).lengths
            while len(values) > 1 and not values[-1].view(np.uint64).max():  # the last row is all zero
                values = values[:-1]
            if units.by is not None:
                groups, order = grouped(samples)
                values = values.take(order, axis=1)
                lengths = None if lengths is None else lengths[order]
            block = ResultBlock(samples, keep(values), task.jobs[number].n_rows, groups, lengths)
            partition.setdefault((number, samples.split), []).append(block)
    return partition


def _later(key: Any, earlier: Any, later: Any) -> Any:
    return later


def combined(combine: Combine, mapped: Iterable[dict[Any, Any]]) -> dict[Any, Any]:
    """Join dicts, in order, combining the values of any key that several have."""
    joined: dict[Any, Any] = {}
    for each in mapped:
        for key, value in each.items():
            joined[key] = combine(key, joined[key], value) if key in joined else value
    return joined


class LocalExecutor:
    """Holds results in this process, and works on them with threads."""

    def __init__(self, units: Units, partitions: list[Partition]) -> None:
        self._units, self.partitions = units, partitions

    @staticmethod
    def run(units: Units, jobs: Sequence[Job]) -> "LocalExecutor":
        tasks = plan_tasks(units, jobs, n_threads_for(units.catalog))
        spill = Spill()
        partitions = []
        with progress("Scoring", len(tasks)) as advance:
            for partition in map_tasks(units.catalog, lambda task: run_partition(units, [task], spill.keep), tasks):
                partitions.append(partition)
                advance(1)
        return LocalExecutor(units, partitions)

    def map_reduce(self, map_: Map, finish: Callable[[dict[Any, Any]], Result], combine: Combine = _later) -> Result:
        """Map each partition to a dict, combine those in order, and finish the whole."""
        widths = (block.stored.shape[1] for each in self.partitions for blocks in each.values() for block in blocks)
        n_threads = n_cores() if any(width > _WORTH_THREADS for width in widths) else 1
        mapped = map_threads(partial(map_, self._units), self.partitions, n_threads, n_threads + 1)
        return finish(combined(combine, mapped))

    def writing_to(self, place: Reachable) -> "Executor":
        return self

    def disconnect(self) -> None:
        pass


class DaskExecutor:
    """Holds results on Dask's workers, and sends the work on them there."""

    def __init__(self, units: Units, jobs: Sequence[Job], scheduler: Any) -> None:
        if units.catalog.is_raw_tree:
            raise StoreError(
                f"Dask workers need a store, and {units.catalog.where} is a raw tree. "
                "Ingest it first, with `build_store()`."
            )
        self._units, self._jobs, self._scheduler = units, jobs, scheduler
        self._held: tuple[Cluster, list[Any]] | None = self._run()

    @cached_property
    def partitions(self) -> list[Partition]:
        """The results, fetched to this process or, if their cluster is gone, made again here."""
        try:
            cluster, futures = self._on_workers()
            spill = Spill()
            return [_kept_in(spill, cluster.result(future)) for future in futures]
        except LostError:
            hint("The Dask cluster is gone, so the scores are worked out again in this process.")
            return LocalExecutor.run(self._units, self._jobs).partitions
        finally:
            self.disconnect()

    def map_reduce(self, map_: Map, finish: Callable[[dict[Any, Any]], Result], combine: Combine = _later) -> Result:
        """Map and combine as `LocalExecutor` does. Only what `finish` returns comes to this process."""
        cluster, partitions = self._on_workers()
        futures = [cluster.submit(_map, map_, partition) for partition in partitions]
        while len(futures) > _COMBINED_AT_ONCE:
            batches = batched(futures, lambda _: 1, _COMBINED_AT_ONCE)
            futures = [cluster.submit(_reduce, (combine, dict), *batch) for batch in batches]
        result: Result = cluster.result(cluster.submit(_reduce, (combine, finish), *futures))
        return result

    def writing_to(self, place: Reachable) -> "Executor":
        """Return an executor of the same results that can write there."""
        try:
            self._on_workers()[0].check_reach(place)
        except StoreError:
            hint("The Dask workers cannot write to that place, so the scores pass through this process.")
            return LocalExecutor(self._units, self.partitions)
        return self

    def disconnect(self) -> None:
        """Close a connection that was opened from an address. The results are made again if they are wanted."""
        if self._held and not self._held[0].is_borrowed:
            self._held = None

    def _on_workers(self) -> tuple[Cluster, list[Any]]:
        self._held = self._held or self._run()
        return self._held

    def _run(self) -> tuple[Cluster, list[Any]]:
        cluster = Cluster(self._scheduler, self._units, self._units.catalog.backend)
        tasks = plan_tasks(self._units, self._jobs, cluster.n_threads)
        # Tasks go in batches, so that the scheduler's and the client's work does not grow with their number.
        even_share = sum(task.result_bytes for task in tasks) // (_PARTITIONS_PER_THREAD * cluster.n_threads)
        batches = batched(tasks, lambda task: task.result_bytes, min(_PARTITION_BYTES, even_share))
        futures = [cluster.submit(run_partition, batch) for batch in batches]
        with progress("Scoring", len(futures)) as advance:
            for _ in cluster.as_finished(futures):
                advance(1)
        return cluster, futures


Executor = LocalExecutor | DaskExecutor


def _kept_in(spill: Spill, partition: Partition) -> Partition:
    return {
        key: [block._replace(stored=spill.keep(np.asarray(block.stored))) for block in blocks]
        for key, blocks in partition.items()
    }


def _map(units: Units, map_: Map, partition: Partition) -> dict[Any, Any]:
    return map_(units, partition)


def _reduce(units: Units, steps: tuple[Combine, Callable[..., Result]], *mapped: dict[Any, Any]) -> Result:
    combine, finish = steps
    return finish(combined(combine, mapped))
