"""Tests on the numbers that a user gives as ids."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints
from easydub_store._base.messages import FileError, some


def _is_exact_integer(values: NDArray[Any]) -> NDArray[np.bool_]:
    return (np.abs(values) < np.float64(2**53)) & (values == np.floor(values))


def are_whole(values: NDArray[Any]) -> bool:
    if values.dtype.kind != "f":
        return values.dtype.kind in "iub"
    return bool(_is_exact_integer(values).all())


def are_distinct_ids(numbers: NDArray[Any]) -> bool:
    return are_whole(numbers) and not len(repeats_in(numbers))


def is_range(numbers: NDArray[Any], *starts: int) -> bool:
    """Whether the numbers are 0, 1, 2 and so on, as a default row index is; or count up from one of `starts`."""
    return any(np.array_equal(numbers, start + np.arange(numbers.size)) for start in starts or [0])


def is_permutation(numbers: NDArray[Any], *starts: int) -> bool:
    """Whether the numbers are such a range in any order."""
    return is_range(np.sort(numbers), *starts)


def repeats_in(ids: NDArray[Any]) -> NDArray[Any]:
    """The ids that occur more than once, ascending."""
    distinct, counts = np.unique(ids, return_counts=True)
    return distinct[counts > 1]


def out_of_range(ids: Ints, count: int) -> Ints:
    return ids[(ids < 0) | (ids >= count)]


def is_one_list(values: NDArray[Any]) -> bool:
    """Whether an array is flat, or a single row or column."""
    return sum(length != 1 for length in values.shape) <= 1


def whole_numbers(values: NDArray[Any], what: str) -> Ints:
    """A non-empty list of integers, which may have been saved as floats or as a single row or column."""
    fix = f"Save the {what} as one list of whole numbers."
    if not is_one_list(values) or not values.size:
        raise FileError(f"has shape {values.shape}, but the {what} must be one list, and not empty", fix)
    if np.can_cast(values.dtype, np.int64):
        return values.reshape(-1).astype(np.int64)
    numbers = values.reshape(-1).astype(np.float64)
    if len(wrong := numbers[~_is_exact_integer(numbers)]):
        raise FileError(f"holds {some(wrong, 3)} among its {what}", fix)
    if values.dtype.kind == "f" and numbers.max() > (exact := 2 ** (np.finfo(values.dtype).nmant + 1)):
        fix = "Save the original numbers as integers."
        raise FileError(f"has its {what} as {values.dtype}, which rounds those past {exact:,}", fix)
    return numbers.astype(np.int64)
