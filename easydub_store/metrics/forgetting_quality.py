"""The forgetting quality of the NeurIPS 2023 unlearning challenge, from margins (model, sample)."""

from functools import lru_cache
from math import ceil, log

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints
from easydub_store.metrics.klom import KERNELS, finite

DELTA = 1e-5
MAX_EPSILON = 50.0

_N_ENDS = 400
_MOST_THRESHOLDS = 100_000


def epsilons(unlearned: Floats, oracle: Floats, *, kernel: str = KERNELS[0]) -> Doubles:
    """Return each sample's privacy loss under the best threshold or interval attack."""
    u, o = _ascending(unlearned), _ascending(oracle)
    if kernel == "numpy":
        return np.array([_epsilon(*sample) for sample in zip(u, o, strict=True)])
    from easydub_store.metrics import _kernel

    found = np.empty(len(u))
    _kernel.epsilons(u, _table(len(unlearned), len(oracle)), o, _table(len(oracle), len(unlearned)), found)
    return found


def points(epsilon: Doubles, n_models: int) -> Doubles:
    """Return the challenge's points for each sample's epsilon."""
    return np.where(epsilon < ceil(log(n_models - 1)), 2 ** -np.floor(2 * epsilon), 0)


def _ascending(margins: Floats) -> Doubles:
    by_sample = finite(margins).T.astype(np.float64, order="C")
    by_sample.sort(axis=1)
    return by_sample


def _epsilon(u: Doubles, o: Doubles) -> float:
    """Find one sample's epsilon by trying every attack. csrc/epsilon.c tries only those whose counts differ."""
    positive, negative = (u, o) if np.median(u) >= np.median(o) else (o, u)
    narrow, wide = (positive, negative) if np.ptp(positive) < np.ptp(negative) else (negative, positive)
    if np.ptp(narrow) < 0.01 * np.ptp(wide):
        return MAX_EPSILON
    lo = min(u[0], o[0])
    hi = max(u[-1], o[-1])
    thresholds = np.linspace(lo, hi, min(ceil(100 * (hi - lo)), _MOST_THRESHOLDS))
    hits, false_alarms = (len(side) - np.searchsorted(side, thresholds) for side in (positive, negative))
    by_threshold = _table(len(positive), len(negative))[hits, false_alarms].max(initial=0)
    by_interval = _table(len(narrow), len(wide))[_inside(narrow, narrow), _inside(wide, narrow)].max()
    return float(max(by_threshold, by_interval))


def _inside(values: Doubles, narrow: Doubles) -> Ints:
    """Count the values in each interval (right end, left end). Both ends move by one step, so they share a grid."""
    steps = np.arange(2 * _N_ENDS - 1) * 4 / (_N_ENDS - 1)
    through_right = np.searchsorted(values, narrow[-1] - 2 + steps[:_N_ENDS], side="right")
    before_left = np.lib.stride_tricks.sliding_window_view(np.searchsorted(values, narrow[0] - 4 + steps), _N_ENDS)
    return np.maximum(through_right[:, None] - before_left, 0)


@lru_cache(maxsize=8)
def _table(n_positive: int, n_negative: int) -> Doubles:
    """Return epsilon for each number of hits and false alarms."""
    fnr = 1 - np.arange(n_positive + 1)[:, None] / n_positive
    fpr = np.arange(n_negative + 1) / n_negative
    with np.errstate(divide="ignore", invalid="ignore"):
        table: Doubles = np.fmax(0, np.fmax(np.log((1 - DELTA - fpr) / fnr), np.log((1 - DELTA - fnr) / fpr)))
    table[-1, :] = table[:, 0] = 0  # an attack with just one rate at 0 is discarded
    table[-1, 0] = MAX_EPSILON
    return np.minimum(table, MAX_EPSILON)
