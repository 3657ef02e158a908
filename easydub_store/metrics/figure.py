"""A figure and its standard error, from folds of the models. A bootstrap repeats models, which inflates KLOM."""

from collections.abc import Sequence
from math import erfc, hypot, log1p, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles

Members = NDArray[np.bool_]  # (group, model)

ORACLE_FOLDS = 5
_MOST_FOLDS = 10


class Figure(NamedTuple):
    """A value, and its standard error if that is known.

    Figures that share models err together, so each keeps what every fold of the models and of the oracles adds to its
    error. Any further error is chance or bias.
    """

    value: float
    error: float | None = None
    is_estimate: bool = False
    n_models: int = 1
    model_folds: Doubles = np.zeros(0)
    oracle_folds: Doubles = np.zeros(ORACLE_FOLDS)

    def error_without(self, *folds: float) -> float:
        """Return the error that is left when these folds' parts are taken out."""
        return sqrt(max(0, (self.error or 0) ** 2 - hypot(*folds) ** 2))


def groups_of(n_models: int) -> Members:
    """Return groups of models: first all of them and then, where there are several, all but each of up to ten folds."""
    n_folds = min(n_models, _MOST_FOLDS) if n_models > 1 else 0
    folds = np.arange(n_models) % _MOST_FOLDS
    return folds != np.arange(-1, n_folds)[:, None]


def jackknifed(values: Doubles) -> Figure:
    """Make a figure from its value for each of `groups_of`."""
    value = float(values[0])
    left_out = values[1:]
    if not len(left_out) or not np.isfinite(left_out).all():
        return Figure(value)
    folds = (left_out - left_out.mean()) * sqrt(1 - 1 / len(left_out))
    return Figure(value, hypot(*folds), model_folds=folds)


def mean_of(figures: Sequence[Figure]) -> Figure:
    """Average over splits or forget sets. Errors are added fold by fold, and further ones may all lean one way."""
    values, errors, are_estimates, counts, model_folds, oracle_folds = zip(*figures, strict=True)
    mean = Figure(float(np.mean(values)), None, any(are_estimates), min(counts))
    if None in errors:
        return mean
    if len(set(map(len, model_folds))) > 1:
        return mean._replace(error=float(np.mean(errors)))
    mean = mean._replace(model_folds=np.mean(model_folds, axis=0), oracle_folds=np.mean(oracle_folds, axis=0))
    further = np.mean([each.error_without(*each.model_folds, *each.oracle_folds) for each in figures])
    return mean._replace(error=hypot(*mean.model_folds, *mean.oracle_folds, further))


def error_of_gap(a: Figure, b: Figure, n_models: int = 1) -> float:
    """Return the error of the gap between two methods that share oracles, if each had at least `n_models`."""
    own = [each.error_without(*each.oracle_folds) * sqrt(min(1, each.n_models / n_models)) for each in (a, b)]
    return hypot(*own, *(a.oracle_folds - b.oracle_folds))


def error_of_paired_gap(a: Figure, b: Figure) -> float:
    """Return the error of the gap between methods that share oracles and model ids, so that folds cancel."""
    further = [each.error_without(*each.model_folds, *each.oracle_folds) for each in (a, b)]
    return hypot(*further, *(a.model_folds - b.model_folds), *(a.oracle_folds - b.oracle_folds))


def degrees_of_freedom(errors: tuple[float, float], counts: tuple[int, int]) -> float:
    """Return Welch's degrees of freedom for two figures with these standard errors and numbers of models."""
    parts = [error**4 / max(1, min(n, _MOST_FOLDS) - 1) for error, n in zip(errors, counts, strict=True)]
    return sum(error**2 for error in errors) ** 2 / sum(parts) if sum(parts) else 1


def p_of_difference(difference: float, error: float, freedom: float) -> float:
    """Return Student's two-sided p-value, by Wallace's approximation."""
    if not error:
        return float(not difference)
    z = (8 * freedom + 1) / (8 * freedom + 3) * sqrt(freedom * log1p((difference / error) ** 2 / freedom))
    return erfc(z / sqrt(2))
