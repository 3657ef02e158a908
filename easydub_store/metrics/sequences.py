"""The means and losses of sequences, from their tokens' margins (model, token), which stand sequence after sequence."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles, Floats, Ints
from easydub_store.metrics.klom import KERNELS, finite, measure


def token_losses(margins: Floats, *, kernel: str = KERNELS[0]) -> Doubles:
    """Return each token's cross-entropy, which is softplus(-margin)."""
    return measure(kernel, "losses", lambda x, _: np.logaddexp(0, -x, dtype=float), margins, margins[:0], len(margins))


def sequence_means(values: NDArray[Any], lengths: Ints) -> NDArray[Any]:
    """Average each sequence's tokens, which lie along the last axis."""
    sums = np.add.reduceat(values, lengths.cumsum() - lengths, axis=-1)
    return sums / lengths.astype(sums.dtype)


def min_k_losses(margins: Floats, lengths: Ints, share: float, has_end: NDArray[np.bool_]) -> Doubles:
    """Return (model, sequence): the mean of each sequence's largest losses, that share of them but at least one.

    Where `has_end`, the last token only ends the text, and is left out.
    """
    means = np.empty((len(margins), len(lengths)))
    margins = finite(margins)
    starts = np.cumsum(lengths) - lengths
    counted = np.maximum(1, lengths - has_end)
    for length in np.unique(counted):
        alike = np.flatnonzero(counted == length)
        ascending = np.sort(margins[:, starts[alike, None] + np.arange(length)])
        lowest = ascending[..., : max(1, int(share * length))]
        means[:, alike] = token_losses(lowest.reshape(len(margins), -1)).reshape(lowest.shape).mean(axis=2)
    return means
