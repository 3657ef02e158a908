"""Two ensembles of margins, each shaped (model, sample), as the metrics take them."""

from typing import Any

import numpy as np

from easydub_store._base.arrays import Floats, as_float32, as_numbers
from easydub_store._base.errors import StoreError


def checked_ensembles(unlearned: Any, oracle: Any) -> tuple[Floats, Floats]:
    unlearned, oracle = _checked(unlearned, "unlearned"), _checked(oracle, "oracle")
    if unlearned.shape[1] != oracle.shape[1]:
        raise StoreError(
            f"unlearned has shape {unlearned.shape} and oracle {oracle.shape}, but both must be (model, sample) "
            "with the same samples. Transpose them, or select the same split on both sides."
        )
    return unlearned, oracle


def finite(margins: Floats) -> Floats:
    """Infinite margins count as ±100, where KLOM cuts them off."""
    return margins if np.isfinite(margins).all() else np.nan_to_num(margins, posinf=100, neginf=-100)


def _checked(values: Any, name: str) -> Floats:
    array = as_numbers(values, name)
    if array.ndim != 2 or not len(array):
        raise StoreError(f"{name} has shape {array.shape}, but (model, sample) with at least one model is needed.")
    return as_float32(array)
