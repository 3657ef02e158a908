"""Filling in the labels that a store lacks, a page at a time."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints
from easydub_store.write.draft import Draft


def fill_in_labels(draft: Draft, offered: Callable[[Ints], Ints]) -> bool:
    """`offered` gives the labels of consecutive sample ids, or -1. Returns whether any was new."""
    base, is_new = draft.base, False
    if base.dataset.n_labelled == base.dataset.n_samples:
        return False
    with tempfile.TemporaryFile() as file:
        labels: NDArray[Any] = np.memmap(file, np.int32, "w+", shape=base.dataset.n_samples)
    for ids in base.runs(None, None).blocks():
        held = base.samples.labels(ids)
        filled = np.where(held < 0, offered(ids), held)
        labels[ids[0] : ids[-1] + 1] = filled
        is_new |= bool((filled != held).any())
    if is_new:
        draft.set_labels(labels)
    return is_new
