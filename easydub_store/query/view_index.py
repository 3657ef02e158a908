"""NumPy's rules of indexing, applied to the ids along a view's axes and not to its values."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from easydub_store._base.arrays import Ints, positions_in
from easydub_store.storage.runs import Runs


class RunIds:
    """Evenly spaced ids of some runs. It is indexed as their array would be, and takes no memory for each."""

    def __init__(self, runs: Runs, positions: range | None = None) -> None:
        self._runs = runs
        self._positions = range(len(runs)) if positions is None else positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return RunIds(self._runs, self._positions[index])
        check_index((len(self),), index)
        chosen = np.flatnonzero(index) if np.asarray(index).dtype == bool else from_the_start(index, len(self))
        return self._runs.take(self._positions.start + self._positions.step * chosen)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        span = self._positions
        if span.step == 1:
            return self._runs.ids(span.start, span.stop)
        return self._runs.take(np.arange(span.start, span.stop, span.step))

    def positions_of(self, ids: Ints) -> Ints:
        steps, rest = np.divmod(self._runs.counts_below(ids) - self._positions.start, self._positions.step)
        return np.where(self._runs.has(ids) & (rest == 0) & (steps >= 0) & (steps < len(self)), steps, -1)


Ids = Ints | RunIds


def positions_of(ids: Ids, wanted: Ints) -> Ints:
    """-1 for an id that is not there."""
    return ids.positions_of(wanted) if isinstance(ids, RunIds) else positions_in(ids, wanted)


def check_index(shape: tuple[int, ...], index: Any) -> None:
    """Raises NumPy's own IndexError, on an array that takes no memory."""
    np.broadcast_to(False, shape)[index]


def from_the_start(positions: Any, length: int) -> Ints:
    positions = np.asarray(positions, np.int64)
    return np.where(positions < 0, positions + length, positions)


def as_parts(index: Any) -> list[Any]:
    """Each part of an index as None, an ellipsis, a slice, an int or an array."""
    return [_as_part(part) for part in (index if isinstance(index, tuple) else [index])]


def one_per_axis(parts: list[Any], ndim: int) -> list[Any] | None:
    """The index spelled out for each axis, if applying it axis by axis gives what NumPy would."""
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    gaps = [k for k, part in enumerate(parts) if part is Ellipsis]
    if len(arrays) > 1 or any(a.ndim != 1 for a in arrays) or len(gaps) > 1 or any(p is None for p in parts):
        return None
    # NumPy moves a list's axis to the front when something stands between it and an integer.
    fancy = [k for k, part in enumerate(parts) if isinstance(part, int | np.ndarray)]
    if len(parts) - len(gaps) > ndim or (arrays and fancy[-1] - fancy[0] >= len(fancy)):
        return None
    at = gaps[0] if gaps else len(parts)
    return [*parts[:at], *[slice(None)] * (ndim - len(parts) + len(gaps)), *parts[at + 1 :]]


def within_grid(parts: list[Any], shape: tuple[int, ...]) -> tuple[dict[int, Any], tuple[Any, ...]]:
    """For any other index: the positions along each axis of the least grid that holds it, and its place in the grid."""
    check_index(shape, tuple(parts))
    parts = [each for part in parts for each in (part.nonzero() if _is_mask(part) and part.ndim else [part])]
    takes_an_axis = [not (part is None or part is Ellipsis or _is_mask(part)) for part in parts]
    grid: dict[int, Any] = {}
    inside, axis = [], 0
    for part, is_taking in zip(parts, takes_an_axis, strict=True):
        if not is_taking:
            inside.append(part)
        elif isinstance(part, slice):
            grid[axis] = part
            inside.append(slice(None))
        else:
            grid[axis], places = np.unique(from_the_start(part, shape[axis]), return_inverse=True)
            inside.append(places.reshape(np.shape(part)))
        axis += len(shape) - sum(takes_an_axis) if part is Ellipsis else is_taking
    return grid, tuple(inside)


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool


def _as_part(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    array = np.asarray(part)
    if not array.size and array.dtype != bool:  # NumPy takes an empty list for floats
        return array.astype(np.intp)
    return int(array) if not array.ndim and array.dtype.kind in "iu" else array
