"""The planner: per-sample work on ensembles, cut into tasks.

A task holds every job on its samples, so pretrain is read once for all forget sets, and the oracles once for all
methods. It works through them in blocks that stay in the processor's cache from the read to the score.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints, positions_in
from easydub_store._base.threads import map_threads
from easydub_store.query.engine.blocks import BlockReader, Buffers, block_reader
from easydub_store.query.engine.units import Units
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, Need, Part
from easydub_store.storage.selection import Side
from easydub_store.storage.shards import margin_chunk_width

_LOCAL_BLOCK_BYTES = 800_000  # of one ensemble
_REMOTE_BLOCK_BYTES = 24_000_000  # wide blocks are few requests
_RESULT_BYTES = 8_000_000  # of one task
_MOST_BYTES = 48_000_000  # of a block or its results: past this, blocks are narrower than a chunk
_TASK_SAMPLES = 2**17  # so that the results, too, are still in the cache when they are put away
_TASKS_PER_THREAD = 6

Source = tuple[EnsembleKey, str]


class Job(NamedTuple):
    """`measure` takes one (model, sample) block for each side, and gives `n_values` rows of per-sample values."""

    sides: tuple[Side, ...]
    forget_set: int
    splits: tuple[str, ...]
    measure: Callable[..., Doubles]
    n_values: int
    n_ranked: int = 0  # its first rows, which are finite and whose summaries have percentiles
    percents: tuple[float, ...] = ()


class Task(NamedTuple):
    span: range  # sample ids, or with `forget_set`, positions in that set
    forget_set: int | None
    jobs: dict[int, Job]
    readers: dict[Source, BlockReader]
    block_width: int

    def sample_ids(self, catalog: Catalog) -> Ints:
        if self.forget_set is None:
            return np.arange(self.span.start, self.span.stop)
        return catalog.forget_indices(self.forget_set)[self.span.start : self.span.stop]

    @property
    def result_bytes(self) -> int:
        return len(self.span) * _bytes_per_sample(self.jobs)


def plan_tasks(units: Units, jobs: Sequence[Job], n_threads: int) -> list[Task]:
    dataset = units.catalog.dataset
    ordered = dict(sorted(enumerate(jobs), key=lambda item: item[1].forget_set))
    spans = {"retain": range(dataset.n_train), "val": range(dataset.n_train, dataset.n_samples)}
    tasks = []
    if wide := {k: job for k, job in ordered.items() if spans.keys() & job.splits}:
        used = [span for split, span in spans.items() if any(split in job.splits for job in wide.values())]
        width, cuts = _cut(units, wide, range(used[0].start, used[-1].stop), None, n_threads)
        readers = _readers(units.catalog, wide, None)
        for cut in cuts:
            touched = {split for split, span in spans.items() if span.start < cut.stop and cut.start < span.stop}
            chosen = {k: job for k, job in wide.items() if touched.intersection(job.splits)}
            tasks.append(Task(cut, None, chosen, readers, width))
    for number in sorted({job.forget_set for job in jobs if "forget" in job.splits}):
        narrow = {k: job for k, job in ordered.items() if job.forget_set == number and "forget" in job.splits}
        width, cuts = _cut(units, narrow, range(units.catalog.forget_set_size(number)), number, n_threads)
        readers = _readers(units.catalog, narrow, number)
        tasks += [Task(cut, number, narrow, readers, width) for cut in cuts]
    return tasks


def needs_of(jobs: Sequence[Job]) -> Iterator[Need]:
    for job in jobs:
        parts: dict[str, Part] = {"retain": "train", "forget": job.forget_set, "val": "val"}
        for split in job.splits:
            for key, ids, values in job.sides:
                yield Need(key, ids, "margins" if values == "margins" else "logits", parts[split])


def run_task(catalog: Catalog, task: Task) -> dict[int, Doubles]:
    """Each job's values, shaped (value, sample)."""
    results = {number: np.empty((job.n_values, len(task.span))) for number, job in task.jobs.items()}
    steps, buffers = _steps(task), Buffers()
    for block in _aligned(task.span, task.block_width):
        columns = slice(block.start - task.span.start, block.stop - task.span.start)
        for number, values in _measure_block(catalog, task, steps, block, buffers):
            results[number][:, columns] = values
    return results


def measure_on(catalog: Catalog, job: Job, sample_ids: Ints, copy_of: int | None) -> Doubles:
    """A job's values on a few samples, which with `copy_of` are of that forget set."""
    readers = (BlockReader(key, values, model_ids, copy_of, None) for key, model_ids, values in job.sides)
    return job.measure(*(reader.by_id(catalog, sample_ids) for reader in readers))


class _Step(NamedTuple):
    """One job on one block. An ensemble is read when it is first needed, and dropped after its last use."""

    job: int
    rows: Sequence[tuple[Source, slice | Ints]]  # for each side
    dropped: list[Source]


def _steps(task: Task) -> list[_Step]:
    uses_left = Counter((key, values) for job in task.jobs.values() for key, _, values in job.sides)
    steps = []
    for number, job in task.jobs.items():
        rows = [((key, values), _rows(task.readers[key, values].model_ids, ids)) for key, ids, values in job.sides]
        sources = Counter(source for source, _ in rows)
        uses_left.subtract(sources)
        steps.append(_Step(number, rows, [source for source in sources if not uses_left[source]]))
    return steps


def _measure_block(
    catalog: Catalog, task: Task, steps: list[_Step], block: range, buffers: Buffers
) -> Iterator[tuple[int, Doubles]]:
    n_ahead = 1 if catalog.backend.is_local else 2
    in_order_of_use = dict.fromkeys(source for step in steps for source, _ in step.rows)
    reads = map_threads(lambda s: task.readers[s].read(catalog, block, buffers), in_order_of_use, n_ahead, n_ahead)
    held: dict[Source, Floats] = {}
    with closing(reads):
        for step in steps:
            for source, _ in step.rows:
                if source not in held:
                    held[source] = next(reads)
            yield step.job, task.jobs[step.job].measure(*(held[source][rows] for source, rows in step.rows))
            for source in step.dropped:
                buffers.give_back(held.pop(source))


def _rows(held: Ints, wanted: Ints) -> slice | Ints:
    return slice(len(wanted)) if np.array_equal(held[: len(wanted)], wanted) else positions_in(held, wanted)


def _readers(catalog: Catalog, jobs: dict[int, Job], forget_set: int | None) -> dict[Source, BlockReader]:
    models: dict[Source, Ints] = {}
    for key, ids, values in (side for job in jobs.values() for side in job.sides):
        known = models.get((key, values), ids)
        models[key, values] = ids if np.array_equal(known, ids) else np.union1d(known, ids)
    return {source: block_reader(catalog, *source, ids, forget_set) for source, ids in models.items()}


def _bytes_per_sample(jobs: dict[int, Job]) -> int:
    return 8 * sum(job.n_values for job in jobs.values())


def _cut(
    units: Units, jobs: dict[int, Job], span: range, forget_set: int | None, n_threads: int
) -> tuple[int, list[range]]:
    """The width of a block, and the tasks' spans. Blocks are whole chunks, so that no chunk is read twice."""
    catalog, sides = units.catalog, [side for job in jobs.values() for side in job.sides]
    most_models = max(s.size * (1 if s.values == "margins" else catalog.n_classes() or 1) for s in sides)
    by_input = (_LOCAL_BLOCK_BYTES if catalog.backend.is_local else _REMOTE_BLOCK_BYTES) // (4 * most_models)
    by_output = _RESULT_BYTES // _bytes_per_sample(jobs)
    chunk = margin_chunk_width(catalog.n_in("forget" if forget_set else None, forget_set))
    step = max(1, min(chunk, _MOST_BYTES // max(_bytes_per_sample(jobs), 4 * most_models)))
    width = step * max(1, min(by_input, by_output) // step)
    n_blocks = max(1, min(by_output, _TASK_SAMPLES, len(span) // (_TASKS_PER_THREAD * n_threads)) // width)
    starts = np.array([cut.start for cut in _aligned(span, n_blocks * width)])
    cuts = dict.fromkeys([*units.moved_to_starts(starts, forget_set).tolist(), span.stop])
    return width, [range(start, stop) for start, stop in pairwise(cuts)]


def _aligned(span: range, width: int) -> Iterator[range]:
    for start in range(span.start - span.start % width, span.stop, width):
        yield range(max(start, span.start), min(start + width, span.stop))
