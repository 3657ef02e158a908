"""Bin-free distances between two ensembles of margins (model, sample), and their p-values."""

from functools import lru_cache
from math import comb

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints
from easydub_store.metrics.klom import KERNELS, measure

_MOST_EXACT_PAIRS = 250_000
_LEVEL = 0.05


def ks_and_wasserstein(a: Floats, b: Floats, *, kernel: str = KERNELS[0]) -> Doubles:
    """Return two rows: each sample's largest gap between the two distribution functions, and the area between them."""
    return measure(kernel, "ks_and_wasserstein", _by_merging, a, b, 2)


def _by_merging(a: Floats, b: Floats) -> Doubles:
    m, n = len(a), len(b)
    # A float32 leaves a float64's last bit free to say which side it is from, so one plain sort merges them.
    merged = np.concatenate([a, b]).T.astype(np.float64, order="C")
    bits = merged.view(np.int64)
    bits[:, :m] |= 1
    merged.sort(axis=1)
    gaps = abs(np.where(bits & 1, n, -m).cumsum(axis=1))[:, :-1]
    bits &= ~1
    steps = np.diff(merged, axis=1)
    return np.array([(gaps * (steps > 0)).max(axis=1), (gaps * steps).sum(axis=1)]) / (m * n)


def ks_p_values(ks: Doubles, m: int, n: int) -> Doubles:
    """Return two-sided p-values: exact up to 500 models a side, and from Kolmogorov's limit beyond."""
    gaps, inverse = np.unique(np.rint(ks * m * n).astype(np.int64), return_inverse=True)
    if m * n > _MOST_EXACT_PAIRS:
        size = np.sqrt(m * n / (m + n))
        x = np.maximum((size + 0.12 + 0.11 / size) * gaps / (m * n), 0.1)
        k = np.arange(1, 101)[:, None]
        return np.clip(2 * ((-1.0) ** (k - 1) * np.exp(-2 * (k * x) ** 2)).sum(axis=0), 0, 1)[inverse]
    known = _known_p_values(m, n)
    if new := [gap for gap in gaps.tolist() if gap not in known]:
        known.update(zip(new, _exact_p_values(np.array(new), m, n).tolist(), strict=True))
    return np.array([known[gap] for gap in gaps.tolist()])[inverse]


@lru_cache(maxsize=16)
def _known_p_values(m: int, n: int) -> dict[int, float]:
    return {0: 1.0, m * n: min(1.0, 2 / comb(m + n, m))}


def _exact_p_values(gaps: Ints, m: int, n: int) -> Doubles:
    """Return the chance that a random merge of the two sides ever opens such a gap, followed one value at a time."""
    if m == n:  # which has a far faster formula
        return np.array([_p_by_reflection(gap // n, n) for gap in gaps.tolist()])
    from_a = np.arange(m + 1)
    chance, reached = np.zeros((len(gaps), m + 1)), np.zeros(len(gaps))
    chance[:, 0] = 1
    for taken in range(m + n):
        next_is_a = chance * ((m - from_a) / (m + n - taken))
        chance *= np.maximum(n - (taken - from_a), 0) / (m + n - taken)
        chance[:, 1:] += next_is_a[:, :-1]
        is_open = np.abs(from_a * (m + n) - (taken + 1) * m) >= gaps[:, None]
        reached += np.where(is_open, chance, 0).sum(axis=1)
        chance[is_open] = 0
    return np.minimum(reached, 1)


def _p_by_reflection(lead: int, n: int) -> float:
    """Return the chance that either side ever leads by so many, in a random merge of n values a side."""
    n_merges = sum((-1) ** k * comb(2 * n, j) for k, j in enumerate(range(n - lead, -1, -lead)))
    return 2 * n_merges / comb(2 * n, n)


def share_significant(p_values: Doubles, counts: Ints) -> float:
    """Return the share of tests that Benjamini-Hochberg rejects, from the distinct p-values in ascending order."""
    shares = counts.cumsum() / counts.sum()
    return float(shares[p_values <= _LEVEL * shares].max(initial=0))
