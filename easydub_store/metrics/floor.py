"""The noise floor: what a perfect method scores, since two finite ensembles never have equal histograms."""

from functools import lru_cache
from math import hypot, log, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles, Floats
from easydub_store.metrics.klom import score_groups, score_samples

FLOORS = ("normal", "oracles")
CEILING = log(1e5)  # the score of two ensembles that share no bin

_SEED = 0
_N_RESAMPLES = 4000
_N_SIMULATED = 30_000
_N_SIMULATED_TOKENS = 300_000
_LONGEST_DRAWN = 64  # the spread of a longer mean is scaled from that of this many
_N_MEASURED = 5000
_MOST_PERMUTATIONS = 200


class Floor(NamedTuple):
    p95: float
    high: float  # a perfect method's p95 stays under this 97.5% of the time


@lru_cache(maxsize=64)
def simulated_scores(n_models: int, n_oracles: int, variant: str) -> Doubles:
    """Simulate, and sort, the scores of samples whose margins are independent and normal on both sides."""
    return np.sort(_simulate(n_models, n_oracles, variant, _N_SIMULATED, 10 * _N_SIMULATED))


def _simulate(n_models: int, n_oracles: int, variant: str, n_samples: int, n_draws: int) -> Doubles:
    """Score normal margins. Each model is a window on one run of draws, which is far cheaper than drawing them all."""
    rng = np.random.default_rng(_SEED)
    draws = rng.standard_normal(n_draws + n_models + n_oracles, np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(draws, n_samples)
    rows = rng.choice(len(windows), n_models + n_oracles, replace=False)
    return score_samples(windows, windows, variant, unlearned_rows=rows[:n_models], oracle_rows=rows[n_models:]).klom


@lru_cache(maxsize=1024)
def normal_floor(n_models: int, n_oracles: int, variant: str, n_samples: int) -> Floor:
    """Simulate the floor of a split whose margins are independent and normal."""
    return floor_of(simulated_scores(n_models, n_oracles, variant), n_samples)


@lru_cache(maxsize=1024)
def normal_floor_of_means(n_models: int, n_oracles: int, variant: str, lengths: tuple[tuple[int, int], ...]) -> Floor:
    """Simulate the floor for sequences of independent tokens. `lengths` has each length, and how many have it."""
    sums, mean, error = _running_sums(n_models, n_oracles, variant)
    sizes, counts = np.transpose(lengths)
    quantiles = (np.arange(_N_SIMULATED) + 0.5) / _N_SIMULATED
    whole = sizes[np.searchsorted(counts.cumsum(), quantiles * counts.sum())]
    drawn = np.minimum(whole, _LONGEST_DRAWN)
    starts = np.arange(_N_SIMULATED) * _LONGEST_DRAWN
    means = mean + ((sums[starts + drawn] - sums[starts]) / drawn - mean) * np.sqrt(drawn / whole)
    p95, high = floor_of(np.sort(means), int(counts.sum()))
    return Floor(p95, p95 + hypot(high - p95, 1.96 * error))


@lru_cache(maxsize=2)
def _running_sums(n_models: int, n_oracles: int, variant: str) -> tuple[Doubles, float, float]:
    """Give running sums of simulated scores, their mean, and its standard error, which no long sequence loses."""
    scores = _simulate(n_models, n_oracles, variant, _N_SIMULATED_TOKENS, 3 * _N_SIMULATED_TOKENS)
    drawn = np.random.default_rng(_SEED).choice(scores, _N_SIMULATED * _LONGEST_DRAWN)
    return np.append(0, drawn.cumsum()), float(scores.mean()), float(scores.std() / sqrt(len(scores)))


def permutations_needed(n_samples: int) -> int:
    """Return how many permutations of the oracles give enough scores on a split of this size."""
    return min(_MOST_PERMUTATIONS, -(-_N_MEASURED // n_samples))


def disjoint_oracle_scores(oracles: Floats, n_models: int, variant: str, n_permutations: int) -> Doubles:
    """Score `n_models` oracles against the rest, first in order and then permuted. The result is (order, sample)."""
    rng = np.random.default_rng(_SEED)
    orders = [np.arange(len(oracles)), *(rng.permutation(len(oracles)) for _ in range(n_permutations - 1))]
    members = np.argsort(orders, axis=1) < n_models
    return score_groups(oracles, None, variant, members).klom


def floor_of(pool: Doubles, n_samples: int) -> Floor:
    """Find the floor of a split of `n_samples`, by resampling the sorted scores of a perfect method.

    A percentile needs only two order statistics, which are drawn directly, so the cost does not grow with the split.
    """
    # The pool's own error adds to the split's, and is the larger of the two on a large split.
    n = max(1, round(1 / (1 / n_samples + 1 / len(pool))))
    below, fraction = divmod(0.95 * (n - 1), 1)
    rng = np.random.default_rng(_SEED)
    lower = rng.beta(below + 1, n - below, _N_RESAMPLES)
    upper = lower + (1 - lower) * rng.beta(1, max(1, n - below - 1), _N_RESAMPLES)
    low, high = (pool[np.minimum((share * len(pool)).astype(int), len(pool) - 1)] for share in (lower, upper))
    p95 = float(percentile(pool, 95))
    resampled = np.sort(low + fraction * (high - low))
    return Floor(p95, max(p95, float(percentile(resampled, 97.5))))


def percentile(ascending: NDArray[Any], percent: float) -> Any:
    """Take a percentile of values that are sorted along the last axis, several times as fast as numpy.percentile."""
    below, above, fraction = between_ranks(ascending.shape[-1], percent)
    return ascending[..., below] + fraction * (ascending[..., above] - ascending[..., below])


def between_ranks(count: int, percent: float) -> tuple[int, int, float]:
    """Give the two ranks between which a percentile lies, and how far it is from the first."""
    below, fraction = divmod(percent / 100 * (count - 1), 1)
    return int(below), min(int(below) + 1, count - 1), fraction
