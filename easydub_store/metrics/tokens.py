"""Margins of a causal language model: each true next token against the rest of the vocabulary."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arguments import is_integer
from easydub_store._base.arrays import Floats, Ints, as_float32, as_numbers, first_nan
from easydub_store._base.errors import StoreError
from easydub_store.metrics.margins import margins_for

_LOGITS_AT_ONCE = 2**20  # only this many are ever widened


def token_margins(
    logits: Any, labels: Any, ignore_index: int = -100, *, attention_mask: Any = None
) -> tuple[Floats, Ints]:
    """Float32 margins (token,) of the scored tokens, row after row, and the number (batch,) that each row has.

    `logits` (batch, time, vocabulary) and `labels` (batch, time) are unshifted, as Hugging Face has them: the logits at
    t predict the label at t + 1, and `ignore_index` is not scored. `attention_mask` also leaves out padding, and a
    first token that only padding precedes. Tensors may be on any device; the results are NumPy arrays.
    """
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(logits, torch.Tensor)
    if hasattr(logits, "logits"):
        raise StoreError("logits is a model's whole output. Pass its `.logits`.")
    logits = logits.detach() if is_tensor else as_numbers(logits, "logits")
    targets, is_scored = _targets(tuple(logits.shape), labels, ignore_index, attention_mask)
    rows, times = np.nonzero(is_scored)
    if len(rows):
        _check_are_logits(as_numbers(logits[rows[0], times[0]], "logits"))

    margins = np.empty(len(rows), np.float32)
    step = max(1, _LOGITS_AT_ONCE // logits.shape[2])
    for start in range(0, len(rows), step):
        at = rows[start : start + step], times[start : start + step]
        block = _tensor_margins(logits[at], targets[at]) if is_tensor else margins_for(logits[at], targets[at])
        margins[start : start + step] = as_float32(block)
    if (where := first_nan(margins)) is not None:
        raise StoreError(
            f"The logits of row {rows[where]} at position {times[where]} are NaN or infinite, and give no margin. "
            "If float16 overflowed, run the model in bfloat16 or float32."
        )
    return margins, is_scored.sum(axis=1, dtype=np.int64)


def _targets(shape: tuple[int, ...], labels: Any, ignore_index: int, mask: Any) -> tuple[Ints, NDArray[np.bool_]]:
    """For each position but the last: the token that it predicts, and whether that is scored."""
    labels = as_numbers(labels, "labels")
    if len(shape) != 3 or shape[2] < 2 or labels.shape != shape[:2]:
        raise StoreError(
            f"logits have shape {shape} and labels {labels.shape}, but (batch, time, vocabulary) and (batch, time) "
            "are needed. Pass both as the model has them, without shifting either."
        )
    if labels.dtype.kind not in "iu" or not is_integer(ignore_index):
        raise StoreError(
            f"labels are {labels.dtype} and `ignore_index=` is {ignore_index!r}, but both must be integers."
        )
    targets = labels[:, 1:].astype(np.int64)
    is_scored = targets != ignore_index
    if mask is not None:
        is_real = as_numbers(mask, "attention_mask") != 0
        if is_real.shape != labels.shape:
            raise StoreError(f"attention_mask has shape {is_real.shape}, but the labels' {labels.shape} is needed.")
        is_scored &= is_real[:, :-1] & is_real[:, 1:]
    if len(wrong := np.argwhere(is_scored & ((targets < 0) | (targets >= shape[2])))):
        row, time = wrong[0]
        raise StoreError(
            f"Row {row} has label {targets[row, time]} at position {time + 1}, but the vocabulary has tokens 0 to "
            f"{shape[2] - 1:,}. If that label marks what is not scored, pass it as `ignore_index=`."
        )
    return targets, is_scored


def _check_are_logits(position: NDArray[Any]) -> None:
    if position.min() >= 0 and abs(position.sum(dtype=np.float64) - 1) < 0.01 and position.dtype.kind == "f":
        raise StoreError("logits are probabilities: they are positive and add up to 1. Pass them before the softmax.")


def _tensor_margins(logits: Any, targets: Ints) -> NDArray[Any]:
    """`margins_for` on the tensor's own device. It writes into `logits` (token, vocabulary), which is a copy."""
    logits = logits if logits.element_size() == 8 and logits.is_floating_point() else logits.float()
    at = np.arange(len(targets)), targets
    true = logits[at]
    logits[at] = -np.inf
    return as_numbers(true - logits.logsumexp(dim=1), "logits")
