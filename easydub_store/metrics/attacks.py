"""Likelihood-ratio attacks on margins (model, sample): U-LiRA and LiRA, and the ROC figures that sum them up."""

from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Floats

_LEAST_DEVIATION = 1e-6


def log_density(values: Floats | Doubles, centre: Doubles, deviation: Doubles) -> Doubles:
    deviation = np.maximum(deviation, _LEAST_DEVIATION)
    return -0.5 * ((values - centre) / deviation) ** 2 - np.log(deviation * np.sqrt(2 * np.pi))


def _fit(margins: Floats, ddof: int = 0) -> tuple[Doubles, Doubles]:
    return margins.mean(axis=0, dtype=np.float64), margins.std(axis=0, dtype=np.float64, ddof=ddof)


def held_out_hit_rate(own: Floats, other: Floats) -> Doubles:
    """Per sample, the share of `own` models that a normal fitted to the rest of them explains better than `other`'s.

    With the unlearned models as `own`, this is the true-positive rate of U-LiRA on a fixed forget set.
    """
    n = len(own)
    offsets = own - own.mean(axis=0, dtype=np.float64)
    squares = offsets**2
    variance = np.maximum(squares.sum(axis=0) - squares * (n / (n - 1)), 0) / (n - 1)
    as_own = log_density(offsets, -offsets / (n - 1), np.sqrt(variance))
    as_other = log_density(own, *_fit(other))
    return (as_own > as_other + 1e-9).mean(axis=0)


def single_model_log_ratio(targets: Floats, pretrain: Floats, oracle: Floats) -> Doubles:
    """(model, sample): positive where a margin is likelier from a model that trained on the sample."""
    return log_density(targets, *_fit(pretrain, ddof=1)) - log_density(targets, *_fit(oracle, ddof=1))


def lira_scores(targets: Floats, trained_with: Floats, trained_without: Floats) -> tuple[Doubles, Doubles]:
    """Online and offline scores (model, sample), as tensorflow/privacy codes them. Higher means member."""
    inside, outside = (
        log_density(targets, np.median(side.astype(np.float64), axis=0), side.std(axis=0, dtype=np.float64))
        for side in (trained_with, trained_without)
    )
    return inside - outside, -outside


class Roc(NamedTuple):
    fpr: Doubles
    tpr: Doubles

    @staticmethod
    def of(positives: Doubles, negatives: Doubles) -> "Roc":
        positives, negatives = np.sort(positives, axis=None), np.sort(negatives, axis=None)
        thresholds = np.unique(np.concatenate([positives, negatives]))[::-1]
        tpr, fpr = (
            np.append(0, len(side) - np.searchsorted(side, thresholds)) / len(side) for side in (positives, negatives)
        )
        return Roc(fpr, tpr)

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.tpr, self.fpr))

    def tpr_below(self, fpr: float) -> float:
        return float(self.tpr[self.fpr < fpr][-1])
