"""Margins from logits: the true class's logit minus the log-sum-exp of the others."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles, Floats, as_float32, as_numbers, first_nan
from easydub_store._base.messages import StoreError, logger

PROBABILITIES = "holds probabilities, not logits. Their logarithms are used, which are less precise near 0 and 1."


def margins_from_logits(logits: Any, labels: Any) -> Floats:
    """Compute each sample's margin from a classifier's logits.

    Args:
        logits: An array or a tensor (..., sample, class). Probabilities are recognised, and their logarithms used.
            One logit for each sample, as (sample,) or (..., sample, 1), is a binary classifier's logit of class 1.
        labels: Each sample's class, as integers (sample,).

    Returns:
        Float32 margins (..., sample).
    """
    logits, labels = as_numbers(logits, "logits"), as_numbers(labels, "labels")
    logits = logits[:, None] if logits.ndim == 1 else logits
    if logits.ndim < 2 or not logits.shape[-1] or labels.shape != logits.shape[-2:-1]:
        raise StoreError(
            f"logits have shape {logits.shape} and labels {labels.shape}, but (..., sample, class) and (sample,) "
            "are needed."
        )
    logits = for_both_classes(logits)
    wrong = ~np.isin(labels, np.arange(logits.shape[-1]))
    if wrong.any():
        raise StoreError(
            f"sample {wrong.argmax()} has label {labels[wrong.argmax()]}, but the logits have classes 0 to "
            f"{logits.shape[-1] - 1}. Give one class number for each sample."
        )
    margins = np.empty(logits.shape[:-1], np.float32)
    if takes_logarithm := are_probabilities(logits):
        logger.warning(f"The array {PROBABILITIES}")
    for model in np.ndindex(logits.shape[:-2]):  # one at a time, to bound the float64 copies
        own = logarithms(logits[model]) if takes_logarithm else logits[model]
        margins[model] = as_float32(margins_for(own, labels.astype(np.intp)))
    if (where := first_nan(margins)) is not None:
        raise StoreError(f"the logits at {where} are NaN or infinite and give no margin. Drop or retrain that model.")
    return margins


def for_both_classes(outputs: NDArray[Any]) -> NDArray[Any]:
    """Widen a binary classifier's one logit z to (0, z), or its one probability p to (1 − p, p).

    Outputs (..., class) for several classes come back as they are.
    """
    if outputs.shape[-1] != 1:
        return outputs
    shares = np.concatenate([1 - outputs, outputs], axis=-1)
    return shares if are_probabilities(shares) else np.concatenate([np.zeros_like(outputs), outputs], axis=-1)


def are_probabilities(values: NDArray[Any]) -> bool:
    """Whether each sample's values, on the last axis, are shares of 1. Nothing but 0 and 1 is taken for logits."""
    if not values.size or not values.min() >= 0 or not ((values > 0) & (values < 1)).any():
        return False
    return bool(np.allclose(values.sum(axis=-1, dtype=np.float64), 1, atol=0.02))


def logarithms(probabilities: NDArray[Any]) -> Doubles:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(probabilities, dtype=np.float64)


def margins_for(logits: NDArray[Any], labels: NDArray[np.integer[Any]]) -> Doubles:
    """Compute one model's margins from its logits (sample, class), with no checks."""
    others = np.array(logits.T, np.float64, order="C")
    samples = np.arange(len(labels))
    true = others[labels, samples]
    others[labels, samples] = -np.inf
    peak = np.nan_to_num(others.max(axis=0), posinf=0, neginf=0)
    with np.errstate(all="ignore"):
        return true - peak - np.log(np.exp(others - peak).sum(axis=0))
