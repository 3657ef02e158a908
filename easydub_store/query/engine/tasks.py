"""The planner: per-sample work on ensembles, cut into blocks of samples.

A task holds every job on its block, so pretrain is read once for all forget sets, and the oracles once for all methods.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints, positions_in
from easydub_store._base.threads import map_threads
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, Need, Part
from easydub_store.storage.selection import Side
from easydub_store.storage.shards import margin_chunk_width

_LOCAL_BLOCK_BYTES = 4_000_000  # of one ensemble: three of them stay in the processor's cache
_REMOTE_BLOCK_BYTES = 24_000_000  # wide blocks are few requests
_RESULT_BYTES = 8_000_000

Source = tuple[EnsembleKey, str]


class Job(NamedTuple):
    """`measure` takes one (model, sample) block for each side, and gives `n_values` rows of per-sample values."""

    sides: tuple[Side, ...]
    forget_set: int
    splits: tuple[str, ...]
    measure: Callable[..., Doubles]
    n_values: int


class Task(NamedTuple):
    span: range  # sample ids, or with `forget_set`, positions in that set
    forget_set: int | None
    jobs: dict[int, Job]

    def sample_ids(self, catalog: Catalog) -> Ints:
        if self.forget_set is None:
            return np.arange(self.span.start, self.span.stop)
        return catalog.forget_indices(self.forget_set)[self.span.start : self.span.stop]

    def models(self) -> dict[Source, Ints]:
        """What to read of each ensemble, in order of first use."""
        models: dict[Source, Ints] = {}
        for key, ids, values in (side for job in self.jobs.values() for side in job.sides):
            known = models.get((key, values), ids)
            models[key, values] = ids if np.array_equal(known, ids) else np.union1d(known, ids)
        return models


def plan_tasks(catalog: Catalog, jobs: Sequence[Job]) -> list[Task]:
    dataset = catalog.dataset
    ordered = dict(sorted(enumerate(jobs), key=lambda item: item[1].forget_set))
    spans = {"retain": range(dataset.n_train), "val": range(dataset.n_train, dataset.n_samples)}
    tasks = []
    if wide := {k: job for k, job in ordered.items() if spans.keys() & job.splits}:
        used = [span for split, span in spans.items() if any(split in job.splits for job in wide.values())]
        for block in _blocks(catalog, wide, range(used[0].start, used[-1].stop), dataset.n_samples):
            touched = {split for split, span in spans.items() if span.start < block.stop and block.start < span.stop}
            tasks.append(Task(block, None, {k: job for k, job in wide.items() if touched.intersection(job.splits)}))
    for number in sorted({job.forget_set for job in jobs if "forget" in job.splits}):
        narrow = {k: job for k, job in ordered.items() if job.forget_set == number and "forget" in job.splits}
        size = len(catalog.forget_indices(number))
        tasks += [Task(block, number, narrow) for block in _blocks(catalog, narrow, range(size), size)]
    return tasks


def needs_of(catalog: Catalog, jobs: Sequence[Job]) -> Iterator[Need]:
    for job in jobs:
        parts: dict[str, Part] = {"retain": "train", "forget": job.forget_set, "val": "val"}
        for split in job.splits:
            for key, ids, values in job.sides:
                yield Need(key, ids, "margins" if values == "margins" else "logits", parts[split])


def run_task(catalog: Catalog, task: Task) -> dict[int, Doubles]:
    """Each job's values, shaped (value, sample). A block is read when first needed and dropped after its last use."""
    sample_ids, models = task.sample_ids(catalog), task.models()
    uses_left = Counter((key, values) for job in task.jobs.values() for key, _, values in job.sides)
    n_ahead = 1 if catalog.backend.is_local else 2
    reads = map_threads(
        lambda source: _read(catalog, source, models[source], sample_ids, task.forget_set), models, n_ahead, n_ahead
    )
    blocks: dict[Source, Floats] = {}
    results = {}
    with closing(reads):
        for number, job in task.jobs.items():
            sides = [((key, values), ids) for key, ids, values in job.sides]
            for source, _ in sides:
                if source not in blocks:
                    blocks[source] = next(reads)
            results[number] = job.measure(*(_rows(blocks[source], models[source], ids) for source, ids in sides))
            for source, _ in sides:
                uses_left[source] -= 1
                if not uses_left[source]:
                    del blocks[source]
    return results


def _read(catalog: Catalog, source: Source, model_ids: Ints, sample_ids: Ints, forget_set: int | None) -> Floats:
    """A block may cross into splits that a method lacks. Those columns are filled with 0, and their results dropped."""
    key, values = source
    is_held = None if catalog.is_whole(key) else np.isin(sample_ids, catalog.held_sample_ids(key))
    ids = sample_ids if is_held is None else sample_ids[is_held]
    if values == "margins":
        block = catalog.read(key, "margins", model_ids, ids, forget_set)
    else:
        block = (
            catalog.read(key, "logits", model_ids, ids, forget_set).argmax(axis=2) == catalog.labels()[ids]
        ).astype("f4")
    if is_held is None:
        return block
    padded = np.zeros((len(model_ids), len(sample_ids)), np.float32)
    padded[:, is_held] = block
    return padded


def _rows(block: Floats, held: Ints, wanted: Ints) -> Floats:
    return block[: len(wanted)] if np.array_equal(held[: len(wanted)], wanted) else block[positions_in(held, wanted)]


def _blocks(catalog: Catalog, jobs: dict[int, Job], span: range, n_stored: int) -> Iterator[range]:
    """Cuts fall between chunks, so that no chunk is read twice."""
    sides = [side for job in jobs.values() for side in job.sides]
    most_models = max(len(s.model_ids) * (1 if s.values == "margins" else catalog.n_classes() or 1) for s in sides)
    by_input = (_LOCAL_BLOCK_BYTES if catalog.backend.is_local else _REMOTE_BLOCK_BYTES) // (4 * most_models)
    by_output = _RESULT_BYTES // (8 * sum(job.n_values for job in jobs.values()))
    chunk = margin_chunk_width(n_stored)
    width = chunk * max(1, min(by_input, by_output) // chunk)
    for start in range(span.start - span.start % chunk, span.stop, width):
        yield range(max(start, span.start), min(start + width, span.stop))
