"""The planner: jobs on ensembles, cut into tasks, and how one task runs.

A task holds every job on its samples, so pretrain is read once for all forget sets, and the oracles once for all
methods. It works through them in blocks that stay in the processor's cache from the read to the score.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, pairwise
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints, positions_in, selector
from easydub_store._base.threads import map_threads, n_cores
from easydub_store.query.engine.reading import LOCAL_BLOCK_BYTES, BlockReader
from easydub_store.query.engine.units import SplitRange, Units
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, Need, Quantity, SampleGroup
from easydub_store.storage.selection import Side
from easydub_store.storage.shards import margin_chunk_width

_REMOTE_BLOCK_BYTES = 24_000_000  # wide blocks are few requests
_RESULT_BYTES = 8_000_000  # of one task
_MOST_BYTES = 48_000_000  # of a block or its results: past this, blocks are narrower than a chunk
_TASK_SAMPLES = 2**17  # so that the results, too, are still in the cache when they are put away
_TASKS_PER_THREAD = 6
_REMOTE_TASKS_AT_ONCE = 4

Result = TypeVar("Result")
_Input = tuple[EnsembleKey, Literal["margins", "correct"]]  # an ensemble, and which of its values


class Job(NamedTuple):
    """Per-sample work: `measure` takes a (model, sample) block for each side, and gives `n_rows` rows of values.

    A job with no rows is a tap, which keeps what it wants of the blocks. Its `measure` is first given their range.
    """

    sides: tuple[Side, ...]
    forget_set: int
    splits: tuple[str, ...]
    measure: Callable[..., Any]
    n_rows: int
    n_ranked: int = 0  # how many of its first rows get percentiles. Those rows must be finite
    percents: tuple[float, ...] = ()


class Task(NamedTuple):
    """Some jobs on one range of samples."""

    span: range  # sample ids, or with `forget_set`, positions in that set
    forget_set: int | None
    jobs: dict[int, Job]
    readers: dict[_Input, BlockReader]
    uses: dict[int, list[tuple[_Input, slice | Ints]]]  # for each job and side, what is read and its rows of that
    block_width: int

    @property
    def result_bytes(self) -> int:
        return len(self.span) * _bytes_per_sample(self.jobs)


class Output(NamedTuple):
    """What one task made for one job and split."""

    job: int
    samples: SplitRange
    values: Doubles  # (row, sample)


def n_threads_for(catalog: Catalog) -> int:
    return n_cores() if catalog.backend.is_local else _REMOTE_TASKS_AT_ONCE


def plan_tasks(units: Units, jobs: Sequence[Job], n_threads: int) -> list[Task]:
    """Return the tasks of retain and val, which all forget sets share, and then those of each forget split."""
    catalog = units.catalog
    _announce_reads(catalog, jobs)
    ordered = dict(sorted(enumerate(jobs), key=lambda item: item[1].forget_set))
    spans = {"retain": catalog.dataset.spans["train"], "val": catalog.dataset.spans["val"]}
    tasks = []
    if shared := {k: job for k, job in ordered.items() if spans.keys() & job.splits}:
        used = [span for split, span in spans.items() if any(split in job.splits for job in shared.values())]
        for task in _tasks_on(units, shared, [range(used[0].start, used[-1].stop)], None, n_threads):
            touched = {s for s, span in spans.items() if span.start < task.span.stop and task.span.start < span.stop}
            tasks.append(task._replace(jobs={k: job for k, job in shared.items() if touched.intersection(job.splits)}))
    for number in sorted({job.forget_set for job in jobs if "forget" in job.splits}):
        own = {k: job for k, job in ordered.items() if job.forget_set == number and "forget" in job.splits}
        tasks += _tasks_on(units, own, [range(catalog.forget_set_size(number))], number, n_threads)
    return tasks


def run_task(catalog: Catalog, task: Task) -> list[Output]:
    """Read and measure a task's blocks, and part each job's values into its splits."""
    measured: dict[int, list[Doubles]] = {number: [] for number, job in task.jobs.items() if job.n_rows}
    for number, span, sides in _read_blocks(catalog, task):
        if number in measured:
            measured[number].append(task.jobs[number].measure(*sides))
        else:
            task.jobs[number].measure(span, *sides)
    outputs = []
    for number in list(measured):
        job = task.jobs[number]
        values = np.concatenate(measured.pop(number), axis=1, dtype=np.float64)
        if task.forget_set:
            outputs.append(Output(number, SplitRange("forget", task.forget_set, task.span), values))
            continue
        for split in job.splits:
            if split != "forget" and (is_inside := catalog.runs(split, job.forget_set).mask(task.span)).any():
                samples = SplitRange(split, job.forget_set, task.span)
                outputs.append(Output(number, samples, values.compress(is_inside, axis=1)))
    return outputs


def map_tasks(catalog: Catalog, function: Callable[[Task], Result], tasks: list[Task]) -> Iterator[Result]:
    """Apply a function to each task on threads, only a little ahead of whoever takes the results."""
    n_threads = min(len(tasks), n_threads_for(catalog))
    return map_threads(function, tasks, n_threads, 2 * n_threads)


def stream_jobs(catalog: Catalog, jobs: Sequence[Job]) -> Iterator[Output]:
    """Yield the jobs' values as they are made, keeping none."""
    return _outputs(catalog, plan_tasks(Units(catalog), jobs, n_threads_for(catalog)))


def run_on_samples(catalog: Catalog, jobs: Sequence[Job], split: str, sample_ids: Ints) -> list[Doubles]:
    """Return each job's (row, sample) on some samples of one split, reading only the chunks that hold them, once."""
    if not jobs:
        return []
    units = Units(catalog)
    jobs = [job._replace(splits=(split,)) for job in jobs]
    copy_of = jobs[0].forget_set if split == "forget" else None
    _announce_reads(catalog, jobs)
    columns = sample_ids if copy_of is None else positions_in(catalog.forget_indices(copy_of), sample_ids)
    order = np.argsort(columns, kind="stable")
    columns = columns[order]
    gaps = np.flatnonzero(np.diff(columns // _chunk_width(catalog, copy_of)) > 1) + 1
    spans = [range(run[0], run[-1] + 1) for run in np.split(columns, gaps)]
    values = [np.empty((job.n_rows, len(sample_ids))) for job in jobs]
    tasks = _tasks_on(units, dict(enumerate(jobs)), spans, copy_of, n_threads_for(catalog))
    for number, samples, found in _outputs(catalog, tasks):
        first, stop = np.searchsorted(columns, [samples.span.start, samples.span.stop])
        scored = np.arange(samples.span.start, samples.span.stop) if copy_of else units.sample_ids(samples)
        values[number][:, order[first:stop]] = found[:, np.searchsorted(scored, columns[first:stop])]
    return values


def _outputs(catalog: Catalog, tasks: list[Task]) -> Iterator[Output]:
    return chain.from_iterable(map_tasks(catalog, partial(run_task, catalog), tasks))


def _announce_reads(catalog: Catalog, jobs: Sequence[Job]) -> None:
    """Let a raw tree fetch all that the jobs need at once."""
    needs = []
    for job in jobs:
        stored_as: dict[str, SampleGroup] = {"retain": "train", "forget": job.forget_set, "val": "val"}
        for key, model_ids, values in job.sides:
            quantity: Quantity = "margins" if values == "margins" else "logits"
            needs += [Need(key, model_ids, quantity, stored_as[split]) for split in job.splits]
    catalog.prepare(needs)


def _tasks_on(
    units: Units, jobs: dict[int, Job], spans: list[range], forget_set: int | None, n_threads: int
) -> list[Task]:
    """Cut the spans into tasks. Their blocks are whole chunks, so that no chunk is read twice."""
    catalog = units.catalog
    sides = [side for job in jobs.values() for side in job.sides]
    height = max(side.size * (1 if side.values == "margins" else catalog.n_classes() or 1) for side in sides)
    bytes_in = 4 * height  # for each sample
    bytes_out = _bytes_per_sample(jobs)
    most_read = (LOCAL_BLOCK_BYTES if catalog.backend.is_local else _REMOTE_BLOCK_BYTES) // bytes_in
    most_scored = _RESULT_BYTES // bytes_out
    step = max(1, min(_chunk_width(catalog, forget_set), _MOST_BYTES // max(bytes_in, bytes_out)))
    block_width = _round_down(min(most_read, most_scored), step)
    even_share = sum(map(len, spans)) // (_TASKS_PER_THREAD * n_threads)
    task_width = _round_down(min(most_scored, _TASK_SAMPLES, even_share), block_width)
    inputs = _inputs_of(sides)
    readers = {source: BlockReader(catalog, side, forget_set) for source, side in inputs.items()}
    uses = {number: [_rows_of(inputs, side) for side in job.sides] for number, job in jobs.items()}
    tasks = []
    for span in spans:
        starts = units.next_starts(np.array(_starts(span, task_width)), forget_set)
        edges = dict.fromkeys([*starts.tolist(), span.stop])
        tasks += [Task(range(*ends), forget_set, jobs, readers, uses, block_width) for ends in pairwise(edges)]
    return tasks


def _read_blocks(catalog: Catalog, task: Task) -> Iterator[tuple[int, range, list[Floats]]]:
    """Yield each job's blocks. An ensemble is read when it is first needed, and dropped after its last use."""
    last_user = {source: number for number in task.jobs for source, _ in task.uses[number]}  # in order of first use
    n_ahead = 1 if catalog.backend.is_local else 2
    for start, stop in pairwise([*_starts(task.span, task.block_width), task.span.stop]):
        read = partial(BlockReader.read, catalog=catalog, span=range(start, stop))
        held: dict[_Input, Floats] = {}
        with closing(map_threads(read, map(task.readers.__getitem__, last_user), n_ahead, n_ahead)) as reads:
            for number in task.jobs:
                for source, _ in task.uses[number]:
                    if source not in held:
                        held[source] = next(reads)
                yield number, range(start, stop), [held[source][rows] for source, rows in task.uses[number]]
                for source in {source for source, _ in task.uses[number] if last_user[source] == number}:
                    del held[source]


def _inputs_of(sides: list[Side]) -> dict[_Input, Side]:
    """Return, for each ensemble, all the models that any of the sides has."""
    ids: dict[_Input, set[int]] = defaultdict(set)
    for key, model_ids, values in sides:
        ids[key, values].update(model_ids.tolist())
    return {(key, values): Side(key, np.array(sorted(each), np.int64), values) for (key, values), each in ids.items()}


def _rows_of(inputs: dict[_Input, Side], side: Side) -> tuple[_Input, slice | Ints]:
    source = side.key, side.values
    return source, selector(positions_in(inputs[source].model_ids, side.model_ids))


def _bytes_per_sample(jobs: dict[int, Job]) -> int:
    return 8 * max(1, sum(job.n_rows for job in jobs.values()))


def _chunk_width(catalog: Catalog, forget_set: int | None) -> int:
    return margin_chunk_width(catalog.n_in("forget" if forget_set else None, forget_set))


def _round_down(width: int, step: int) -> int:
    """Round down to a whole number of steps, but to at least one."""
    return step * max(1, width // step)


def _starts(span: range, width: int) -> list[int]:
    """Cut a span at the multiples of a width. A short end, such as the rest of a sequence, stays with the last part."""
    return [span.start, *range(span.start - span.start % width + width, span.stop - width // 8, width)]
