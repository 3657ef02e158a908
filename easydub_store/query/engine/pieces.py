"""What a task leaves behind: for each job and split, a piece of values shaped (value, unit)."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles
from easydub_store.query.engine.spill import Spilled
from easydub_store.query.engine.tasks import Task, run_task
from easydub_store.query.engine.units import SEQUENCE, Stretch, Units

_LONG_RUN = 200


class Piece(NamedTuple):
    stretch: Stretch
    values: Doubles | Spilled


Part = dict[tuple[int, str], list[Piece]]  # by job and split, from some tasks in a row


def part_of(units: Units, tasks: list[Task], keep: Callable[[Doubles], Doubles | Spilled] = np.asarray) -> Part:
    part: Part = {}
    for task in tasks:
        sequences = cache(units.sequences)
        for number, results in run_task(units.catalog, task).items():
            for stretch, values in _by_split(units, task, number, results):
                kept = sequences(stretch).means(values) if units.per == SEQUENCE else values
                part.setdefault((number, stretch.split), []).append(Piece(stretch, keep(kept)))
    return part


def _by_split(units: Units, task: Task, number: int, values: Doubles) -> list[tuple[Stretch, Doubles]]:
    job, span = task.jobs[number], task.span
    if task.forget_set is not None:
        return [(Stretch("forget", job.forget_set, span), values)]
    found = []
    for split in (split for split in job.splits if split != "forget"):
        is_inside = units.catalog.runs(split, job.forget_set).mask(span)
        if is_inside.any():
            found.append((Stretch(split, job.forget_set, span), _columns(values, is_inside)))
    return found


def _columns(values: Doubles, is_wanted: NDArray[np.bool_]) -> Doubles:
    """Long runs are copied whole, which is several times faster than column by column."""
    if is_wanted.all():
        return values
    edges = np.flatnonzero(np.diff(is_wanted, prepend=False, append=False))
    if len(edges) > len(is_wanted) // _LONG_RUN:
        return values.compress(is_wanted, axis=1)
    return np.concatenate([values[:, start:stop] for start, stop in edges.reshape(-1, 2).tolist()], axis=1)
