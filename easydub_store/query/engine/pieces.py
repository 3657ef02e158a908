"""What a task leaves behind: for each job and split, a piece of values shaped (value, unit)."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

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
        # Every method of a forget set has the same stretches.
        sequences, grouped, taker = cache(units.sequences), cache(units.grouped), cache(partial(_taker, units))
        for number, results in run_task(units.catalog, task).items():
            for stretch in _stretches(task, number):
                if take := taker(stretch):
                    values = sequences(stretch).means(take(results)) if units.per == SEQUENCE else take(results)
                    piece = Piece.of(stretch, values, keep, None if units.by is None else grouped(stretch))
                    part.setdefault((number, stretch.split), []).append(piece)
    return part


def _stretches(task: Task, number: int) -> list[Stretch]:
    job, is_forget = task.jobs[number], task.forget_set is not None
    return [Stretch(split, job.forget_set, task.span) for split in job.splits if (split == "forget") == is_forget]


def _taker(units: Units, stretch: Stretch) -> Callable[[Doubles], Doubles] | None:
    """What takes the stretch's columns from a task's results, or None if it has none."""
    if stretch.split == "forget":
        return np.asarray
    is_inside = units.catalog.runs(stretch.split, stretch.forget_set).mask(stretch.span)
    if not is_inside.any():
        return None
    if is_inside.all():
        return np.asarray
    edges = np.flatnonzero(np.diff(is_inside, prepend=False, append=False))
    if len(edges) > len(is_inside) // _LONG_RUN:
        return partial(np.compress, is_inside, axis=1)
    runs = edges.reshape(-1, 2).tolist()  # copied whole, which is several times faster than column by column
    return lambda values: np.concatenate([values[:, start:stop] for start, stop in runs], axis=1)
