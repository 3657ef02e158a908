"""Small helpers for NumPy arrays, and for whatever users hold in their place: lists, tensors, lazy views."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.messages import StoreError

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Ints = NDArray[np.int64]


def as_numbers(values: Any, name: str) -> NDArray[Any]:
    if hasattr(values, "detach"):  # a torch tensor, recognised without importing torch
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16
    if hasattr(values, "mask") and np.ma.is_masked(values):  # importing numpy.ma is slow
        raise StoreError(f"{name} has masked values. Drop the models or samples that lack one.")
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise StoreError(f"{name} is not a rectangular array of numbers ({error}).") from error
    if array.dtype.kind not in "fiub":
        kind = {"U": "text", "O": "missing values or objects"}.get(array.dtype.kind, f"{array.dtype} values")
        raise StoreError(f"{name} holds {kind}, but real numbers are needed. Replace or remove what is no number.")
    return array


def as_float32(array: NDArray[Any]) -> Floats:
    with np.errstate(over="ignore"):  # past float32's range is far past KLOM's limit of 100
        return array.astype(np.float32, copy=False)


def first_nan(array: NDArray[Any]) -> tuple[int, ...] | None:
    if not array.size or not np.isnan(array.min()):
        return None
    return tuple(int(index) for index in np.unravel_index(np.isnan(array).argmax(), array.shape))


class IdIndex:
    """Some distinct ids in any order, sorted once so that they can be searched many times."""

    def __init__(self, ids: Ints) -> None:
        self.ids = ids
        self._order = np.argsort(ids, kind="stable")
        self._ascending = ids[self._order]

    def positions(self, wanted: Ints) -> Ints:
        """Find the position of each wanted id, or -1 if it is not there."""
        if not len(self.ids):
            return np.full(len(wanted), -1)
        nearest = np.minimum(np.searchsorted(self._ascending, wanted), len(self.ids) - 1)
        return np.where(self._ascending[nearest] == wanted, self._order[nearest], -1)


def positions_in(ids: Ints, wanted: Ints) -> Ints:
    return IdIndex(ids).positions(wanted)


def joined_ranges(starts: Ints | int, lengths: Ints) -> Ints:
    """Count on from each start for its length, as in [3, 4, 5, 0, 1]."""
    offsets = np.cumsum(lengths) - lengths
    counted: Ints = np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths)
    return counted


def is_consecutive(indices: Ints) -> bool:
    return bool(len(indices) and indices[-1] - indices[0] == len(indices) - 1 and (indices[1:] > indices[:-1]).all())


def selector(indices: Ints) -> slice | Ints:
    """Turn indices into a slice where they allow it, since a slice does not copy."""
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_consecutive(indices) else indices
