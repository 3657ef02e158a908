"""What a task leaves behind: for each job and split, a piece of values shaped (value, unit)."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles, Ints
from easydub_store.query.engine.spill import Spilled
from easydub_store.query.engine.tasks import Task, run_task
from easydub_store.query.engine.units import SEQUENCE, Group, Groups, Stretch, Units

_LONG_RUN = 200

Keep = Callable[[Doubles], Doubles | Spilled]


class Piece(NamedTuple):
    stretch: Stretch
    values: Doubles | Spilled
    grouped: Doubles | Spilled  # the same in order of their group, so that one group can be read alone
    groups: Groups | None

    @staticmethod
    def of(stretch: Stretch, values: Doubles, keep: Keep, grouping: tuple[Groups, Ints] | None = None) -> "Piece":
        kept = keep(values)
        if grouping is None:
            return Piece(stretch, kept, kept, None)
        groups, order = grouping
        return Piece(stretch, kept, keep(np.take(values, order, axis=1)), groups)

    def columns(self) -> dict[Group, slice]:
        """Each group's, in `grouped`."""
        return self.groups.columns() if self.groups else {None: slice(0, self.values.shape[1])}

    def kept(self, keep: Keep) -> "Piece":
        values = keep(self.values[:])
        return self._replace(values=values, grouped=keep(self.grouped[:]) if self.groups else values)


Part = dict[tuple[int, str], list[Piece]]  # by job and split, from some tasks in a row


def part_of(units: Units, tasks: list[Task], keep: Keep = np.asarray) -> Part:
    part: Part = {}
    for task in tasks:
        sequences, grouped = cache(units.sequences), cache(units.grouped)
        for number, results in run_task(units.catalog, task).items():
            for stretch, values in _by_split(units, task, number, results):
                of_units = sequences(stretch).means(values) if units.per == SEQUENCE else values
                piece = Piece.of(stretch, of_units, keep, None if units.by is None else grouped(stretch))
                part.setdefault((number, stretch.split), []).append(piece)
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
