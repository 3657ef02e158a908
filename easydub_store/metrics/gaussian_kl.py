"""KL(unlearned || oracle) between normals fitted to each sample's margins, without the bias of few models.

Being unbiased, it can be negative on one sample. Its mean over samples is 0 for a perfect method at any model count.
"""

from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles, Floats, first_nan
from easydub_store._base.messages import StoreError, plural, warn
from easydub_store.metrics.klom import KERNELS, checked_ensembles, measure

FEWEST_MODELS, FEWEST_ORACLES = 2, 4
_ROUNDING = 1e-12


def gaussian_kl(*, unlearned: Any, oracle: Any) -> Doubles:
    """Compute each sample's Gaussian KL. Summarise it by its mean, which is 0 for a perfect method.

    Args:
        unlearned, oracle: Margins shaped (model, sample), of at least 2 and 4 models.

    Returns:
        One float64 for each sample. It is NaN, with a warning, where one side does not vary.
    """
    unlearned, oracle = checked_ensembles(unlearned, oracle)
    if len(unlearned) < FEWEST_MODELS or len(oracle) < FEWEST_ORACLES:
        raise StoreError(
            f"Gaussian KL needs {FEWEST_MODELS} models and {FEWEST_ORACLES} oracles, but these are {len(unlearned)} "
            f"and {len(oracle)}. Give more, shaped (model, sample)."
        )
    for name, margins in (("unlearned", unlearned), ("oracle", oracle)):
        if (where := first_nan(margins)) is not None:
            raise StoreError(f"{name} is NaN at (model, sample) = {where}. Drop or retrain that model.")
    [values] = divergences(unlearned, oracle)
    if n_undefined := int(np.isnan(values).sum()):
        warn(f"Flagged {plural(n_undefined, 'sample')}: one side's margins are all equal, so Gaussian KL is NaN.")
    return values


def divergences(
    unlearned: Floats, oracle: Floats, members: NDArray[np.bool_] | None = None, *, kernel: str = KERNELS[0]
) -> Doubles:
    """Return the KL (group, sample), or NaN where undefined. `members` is (group, model), and by default one group."""
    members = np.ones((1, len(unlearned)), bool) if members is None else members
    values = measure(kernel, "gaussian_kl", partial(_divergences, members), unlearned, oracle, members)
    biases = np.array([[_log_variance_bias(count)] for count in members.sum(axis=1).tolist()])
    values += (biases - _log_variance_bias(len(oracle))) / 2
    return values


@np.errstate(divide="ignore", invalid="ignore")
def _divergences(members: NDArray[np.bool_], unlearned: Floats, oracle: Floats) -> Doubles:
    """Compute the divergences in NumPy, but for the bias of the log variances, which is the same on every sample."""
    n = members.sum(axis=1, keepdims=True)
    m = len(oracle)
    mean, variance = _moments(unlearned, members)
    oracle_mean, oracle_variance = _moments(oracle, np.ones((1, m), bool))
    precision = (m - 3) / ((m - 1) * oracle_variance)
    squared_shift = (mean - oracle_mean) ** 2 - variance / n
    return ((variance + squared_shift) * precision - np.log(variance / oracle_variance) - 1 - 1 / m) / 2


def _moments(margins: Floats, members: NDArray[np.bool_]) -> tuple[Doubles, Doubles]:
    """Return each group's mean and variance. A variance of 0 is given as NaN."""
    offsets = margins.astype(np.float64) - margins[0]  # so that the sums of squares do not cancel
    n = members.sum(axis=1, keepdims=True)
    sums = members @ offsets
    squares = members @ offsets**2
    spread = squares - sums**2 / n
    return margins[0] + sums / n, np.where(spread > _ROUNDING * squares, spread / (n - 1), np.nan)


@lru_cache(maxsize=64)
def _log_variance_bias(n_models: int) -> float:
    """Return the expected error of a sample variance's logarithm: digamma(h) - ln h, at h = (n - 1) / 2."""
    if n_models < FEWEST_MODELS:
        return np.nan
    half = (n_models - 1) / 2
    start, digamma = (1.0, -np.euler_gamma) if n_models % 2 else (0.5, -np.euler_gamma - 2 * np.log(2))
    return float(digamma + (1 / np.arange(start, half)).sum() - np.log(half))
