"""The noise floor: what a perfect method scores, since two finite ensembles never have equal histograms."""

from functools import lru_cache
from math import log
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Floats
from easydub_store.metrics.klom import score_groups, score_samples

FLOORS = ("normal", "oracles")
CEILING = log(1e5)  # the score of two ensembles that share no bin

_SEED = 0
_N_RESAMPLES = 4000
_N_SIMULATED = 30_000
_N_MEASURED = 5000
_MAX_DEALS = 200


class Floor(NamedTuple):
    p95: float
    high: float  # a perfect method's p95 stays under this 97.5% of the time


@lru_cache(maxsize=64)
def simulated_scores(n_models: int, n_oracles: int, variant: str) -> Doubles:
    """Sorted scores of samples whose margins are independent and normal on both sides.

    Each model is its own window on one long run of draws, which is ten times cheaper than drawing every value.
    """
    rng = np.random.default_rng(_SEED)
    draws = rng.standard_normal(10 * _N_SIMULATED + n_models + n_oracles, np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(draws, _N_SIMULATED)
    rows = rng.choice(len(windows), n_models + n_oracles, replace=False)
    scores = score_samples(windows, windows, variant, unlearned_rows=rows[:n_models], oracle_rows=rows[n_models:])
    return np.sort(scores.klom)


@lru_cache(maxsize=1024)
def normal_floor(n_models: int, n_oracles: int, variant: str, n_samples: int) -> Floor:
    return floor_of(simulated_scores(n_models, n_oracles, variant), n_samples)


def deals_needed(n_samples: int) -> int:
    """A small split needs the oracles dealt many times over to give enough scores."""
    return min(_MAX_DEALS, -(-_N_MEASURED // n_samples))


def disjoint_oracle_scores(oracles: Floats, n_models: int, variant: str, n_deals: int) -> Doubles:
    """Scores (deal, sample) of `n_models` oracles against the rest: first in order, then dealt at random."""
    rng = np.random.default_rng(_SEED)
    deals = [np.arange(len(oracles)), *(rng.permutation(len(oracles)) for _ in range(n_deals - 1))]
    members = np.argsort(deals, axis=1) < n_models
    return score_groups(oracles, None, variant, members).klom


def floor_of(pool: Doubles, n_samples: int) -> Floor:
    """The floor of a split of `n_samples`, by resampling the sorted scores of a perfect method.

    A percentile needs only two order statistics, which are drawn directly, so the cost does not grow with the split.
    """
    # The pool's own error adds to the split's, and is the larger of the two on a large split.
    n = max(1, round(1 / (1 / n_samples + 1 / len(pool))))
    below, fraction = divmod(0.95 * (n - 1), 1)
    rng = np.random.default_rng(_SEED)
    lower = rng.beta(below + 1, n - below, _N_RESAMPLES)
    upper = lower + (1 - lower) * rng.beta(1, max(1, n - below - 1), _N_RESAMPLES)
    low, high = (pool[np.minimum((share * len(pool)).astype(int), len(pool) - 1)] for share in (lower, upper))
    p95 = percentile(pool, 95)
    return Floor(p95, max(p95, percentile(np.sort(low + fraction * (high - low)), 97.5)))


def percentile(ascending: Doubles, percent: float) -> float:
    """numpy.percentile's linear interpolation, for sorted values."""
    below, fraction = divmod(percent / 100 * (len(ascending) - 1), 1)
    low, high = ascending[int(below)], ascending[min(int(below) + 1, len(ascending) - 1)]
    return float(low + fraction * (high - low))
