"""Margins of a language model: each true token against the rest of the vocabulary."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arguments import is_integer
from easydub_store._base.arrays import Floats, Ints, as_float32, as_numbers, first_nan
from easydub_store._base.messages import StoreError
from easydub_store.metrics.margins import margins_for

_LOGITS_AT_ONCE = 2**20  # only this many are ever widened
_TOKENS_PROBED = 64
_FAR_BETTER = 2  # in the median token's margin
_ECHO = -5.5  # a causal model gives its own input token a lower margin than this, three times in four


def token_margins(
    logits: Any,
    labels: Any,
    ignore_index: int = -100,
    *,
    attention_mask: Any = None,
    position_ids: Any = None,
    shift: bool = True,
    keep_suspect: bool = False,
) -> tuple[Floats, Ints]:
    """Compute the margin of each scored token from a language model's logits.

    Args:
        logits: An array, or a tensor on any device (batch, time, vocabulary).
        labels: The tokens (batch, time), as the model takes them.
        ignore_index: The label of a token that is not scored.
        attention_mask: 0 for padding, which is left out, as is a first token that only padding precedes.
        position_ids: For rows that pack several sequences, each token's place in its own. The lengths are then those
            of the sequences.
        shift: The logits at t predict the label at t + 1, as in a causal model, so no first token is scored. False is
            for models such as T5 and BART, whose logits at t predict the label at t.
        keep_suspect: Take the logits even if the other value of `shift` fits them far better.

    Returns:
        Float32 margins (token,), row after row, and the number of them in each row or sequence, as NumPy arrays.
    """
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(logits, torch.Tensor)
    if hasattr(logits, "logits"):
        raise StoreError("logits is a model's whole output. Pass its `.logits`.")
    logits = logits.detach() if is_tensor else as_numbers(logits, "logits")
    labels = _checked_labels(labels, tuple(logits.shape), ignore_index)
    is_first = np.zeros(labels.shape, bool)  # of a sequence
    is_first[:, :1] = True
    if position_ids is not None:
        is_first[:, 1:] = np.diff(_like_labels(position_ids, "position_ids", labels), axis=1) <= 0
    mask = np.ones_like(labels) if attention_mask is None else _like_labels(attention_mask, "attention_mask", labels)
    follows = ~is_first & (mask == np.roll(mask, 1, axis=1))  # a packed mask numbers its sequences
    is_scored = (labels != ignore_index) & (mask != 0) & (follows | (not shift))
    rows, places = np.nonzero(is_scored)
    targets = labels[rows, places]
    if len(wrong := np.flatnonzero((targets < 0) | (targets >= logits.shape[2]))):
        raise StoreError(
            f"Row {rows[wrong[0]]} has label {targets[wrong[0]]} at position {places[wrong[0]]}, but the vocabulary "
            f"has tokens 0 to {logits.shape[2] - 1:,}. If that label marks what is not scored, pass it as "
            "`ignore_index=`."
        )
    # A few tokens are also scored with the other `shift`, to see which fits.
    probed = np.flatnonzero(follows[rows, places] & (not keep_suspect))
    probed = probed[:: 1 + len(probed) // _TOKENS_PROBED]
    asked, other = (np.stack([rows, places - bool(by), targets]) for by in (shift, not shift))
    margins_at = _tensor_margins if is_tensor else _array_margins
    found, first_logits = margins_at(logits, np.hstack([asked, other[:, probed]]))
    margins = found[: len(rows)]
    _check_are_logits(first_logits)
    if (where := first_nan(margins)) is not None:
        raise StoreError(
            f"The logits of row {rows[where]} at position {asked[1][where]} are NaN or infinite, and give no margin. "
            "If float16 overflowed, run the model in bfloat16 or float32."
        )
    _check_alignment(margins[probed], found[len(rows) :], shift)
    if position_ids is None:
        return margins, is_scored.sum(axis=1, dtype=np.int64)
    lengths = np.bincount(np.cumsum(is_first)[is_scored.ravel()])
    return margins, lengths[lengths > 0].astype(np.int64)


def _checked_labels(labels: Any, shape: tuple[int, ...], ignore_index: int) -> Ints:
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
    return labels.astype(np.int64)


def _like_labels(values: Any, name: str, labels: Ints) -> Ints:
    array = as_numbers(values, name)
    if array.shape != labels.shape:
        raise StoreError(f"{name} has shape {array.shape}, but the labels' {labels.shape} is needed.")
    return array.astype(np.int64)


def _check_are_logits(position: NDArray[Any]) -> None:
    if position.size and position.min() >= 0 and abs(position.sum(dtype=np.float64) - 1) < 0.01:
        raise StoreError("logits are probabilities: they are positive and add up to 1. Pass them before the softmax.")


def _check_alignment(asked: Floats, other: Floats, shift: bool) -> None:
    """Refuse if the other alignment is far better on the median token, and better on more than chance would give.

    On text that cannot be predicted, such as random words, a causal model fits the token that it has just read better
    than the next, but still badly. That is no sign of a wrong alignment.
    """
    asked, other = asked.clip(-100, 100), other.clip(-100, 100)
    gains = np.nan_to_num(other - asked)
    is_far_better = np.sign(gains).sum() > 3 * np.sqrt(len(gains)) and np.median(gains) > _FAR_BETTER
    is_echo = shift and (other > _ECHO).sum() < len(other) / 4
    if is_far_better and not is_echo:
        kind = "at their own position, as T5's and BART's do" if shift else "one position on, as a causal model's do"
        raise StoreError(
            f"The logits fit the labels far better {kind}. Pass `shift={not shift}`. If the model is so wrecked or "
            "untrained that this is real, pass `keep_suspect=True`."
        )


def _blocks(n_tokens: int, logits: Any) -> list[slice]:
    step = max(1, _LOGITS_AT_ONCE // logits.shape[2])
    return [slice(start, start + step) for start in range(0, n_tokens, step)]


def _array_margins(logits: NDArray[Any], tokens: Ints) -> tuple[Floats, NDArray[Any]]:
    """Return the margins, and the first token's logits. `tokens` is each one's row, time in the logits, and label."""
    margins = np.empty(tokens.shape[1], np.float32)
    for block in _blocks(len(margins), logits):
        rows, times, targets = tokens[:, block]
        margins[block] = as_float32(margins_for(logits[rows, times], targets))
    return margins, logits[tokens[0, :1], tokens[1, :1]] if logits.dtype.kind == "f" else np.empty(0)


def _tensor_margins(logits: Any, tokens: Ints) -> tuple[Floats, NDArray[Any]]:
    """Do as `_array_margins` does, on the tensor's own device."""
    torch = sys.modules["torch"]
    on_device = torch.from_numpy(tokens).to(logits.device)  # one transfer each way, since each waits for the device
    margins = torch.empty(tokens.shape[1], dtype=torch.float32, device=logits.device)
    for block in _blocks(len(margins), logits):
        rows, times, targets = on_device[:, block]
        own = logits[rows, times].to(torch.float64 if logits.dtype == torch.float64 else torch.float32)
        true = own.gather(1, targets[:, None])[:, 0]
        margins[block] = true - own.scatter_(1, targets[:, None], -np.inf).logsumexp(dim=1)
    first = logits[on_device[0, :1], on_device[1, :1]].flatten().float()
    both = as_numbers(torch.cat([margins, first]), "logits")
    return both[: len(margins)].copy(), both[len(margins) :]
