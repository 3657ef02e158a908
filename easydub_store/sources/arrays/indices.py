"""Checks on the two kinds of integer array that come from outside: forget indices and labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import FileError
from easydub_store._base.limits import MAX_CLASSES
from easydub_store._base.wording import some


def whole_numbers(values: NDArray[Any], what: str) -> Ints:
    """A non-empty list of integers, which may have been saved as floats or as a single row or column."""
    fix = f"Save the {what} as one list of whole numbers."
    if sum(length != 1 for length in values.shape) > 1 or not values.size:
        raise FileError(f"has shape {values.shape}, but the {what} must be one list, and not empty", fix)
    if np.can_cast(values.dtype, np.int64):
        return values.reshape(-1).astype(np.int64)
    numbers = values.reshape(-1).astype(np.float64)
    wrong = ~(np.abs(numbers) < 2**53) | (numbers != np.floor(numbers))
    if wrong.any():
        raise FileError(f"holds {some(numbers[wrong], 3)} among its {what}", fix)
    if values.dtype.kind == "f" and numbers.max() > (exact := 2 ** (np.finfo(values.dtype).nmant + 1)):
        raise FileError(
            f"has its {what} as {values.dtype}, which rounds those past {exact:,}",
            "Save the original numbers as integers.",
        )
    return numbers.astype(np.int64)


def is_mask(values: NDArray[Any]) -> bool:
    """Two numbers may still be the indices 0 and 1."""
    return bool(values.dtype == bool or (values.size > 2 and ((values == 0) | (values == 1)).all()))


def check_forget_indices(indices: Ints, n_train: int) -> None:
    values, counts = np.unique(indices, return_counts=True)
    outside, repeated = values[(values < 0) | (values >= n_train)], values[counts > 1]
    faults = {f"indices out of range (0 to {n_train - 1})": outside, "repeated indices": repeated}
    if causes := [f"has {fault}: {some(found)}" for fault, found in faults.items() if len(found)]:
        raise FileError(", and ".join(causes), "List each forgotten training sample once, counting from 0.")
    if len(indices) == n_train:
        raise FileError("names the whole training set", "Leave at least one sample to retain.")


def checked_labels(values: NDArray[Any], n_samples: int, n_classes: int | None) -> Ints:
    labels = whole_numbers(values, "labels")
    fix = "Give each sample's class, from 0: the training set in its original order, then the validation set."
    if len(labels) != n_samples:
        raise FileError(f"has {len(labels):,} labels for {n_samples:,} samples", fix)
    wrong = (labels < 0) | (labels >= (n_classes or MAX_CLASSES))
    if wrong.any():
        raise FileError(f"gives sample {wrong.argmax()} the label {labels[wrong.argmax()]}, which is no class", fix)
    return labels
