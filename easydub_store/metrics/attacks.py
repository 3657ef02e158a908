"""Membership attacks on margins (model, sample): U-LiRA, LiRA, offline RMIA and MIA, and their ROC figures."""

from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Floats
from easydub_store._base.messages import require
from easydub_store.metrics.klom import KERNELS, measure

_LEAST_DEVIATION = 1e-6


def _log_density(values: Floats | Doubles, centre: Doubles, deviation: Doubles) -> Doubles:
    deviation = np.maximum(deviation, _LEAST_DEVIATION)
    return -0.5 * ((values - centre) / deviation) ** 2 - np.log(deviation * np.sqrt(2 * np.pi))


def _fit(margins: Floats) -> tuple[Doubles, Doubles]:
    return margins.mean(axis=0, dtype=np.float64), margins.std(axis=0, dtype=np.float64, ddof=1)


def held_out_hit_rates(unlearned: Floats, oracle: Floats, *, kernel: str = KERNELS[0]) -> Doubles:
    """Return (side, sample): the share of a side's models that fit the rest of it better than they fit the other side.

    The first row is the true-positive rate of U-LiRA on a fixed forget set.
    """
    return measure(kernel, "hit_rates", lambda a, b: np.array([_hit_rate(a, b), _hit_rate(b, a)]), unlearned, oracle, 2)


def _hit_rate(own: Floats, other: Floats) -> Doubles:
    n = len(own)
    mean = own.mean(axis=0, dtype=np.float64)
    mean_of_rest = mean - (own - mean) / (n - 1)
    variance_of_rest = own.var(axis=0, dtype=np.float64) * n / (n - 1) - (own - mean_of_rest) ** 2 / n
    as_own = _log_density(own, mean_of_rest, np.sqrt(variance_of_rest.clip(0)))
    as_other = _log_density(own, other.mean(axis=0, dtype=np.float64), other.std(axis=0, dtype=np.float64))
    return (as_own > as_other + 1e-9).mean(axis=0)


def single_model_log_ratio(targets: Floats, pretrain: Floats, oracle: Floats) -> Doubles:
    """Return (model, sample), positive where a margin is likelier from a model that trained on the sample."""
    return _log_density(targets, *_fit(pretrain)) - _log_density(targets, *_fit(oracle))


def lira_scores(targets: Floats, trained_with: Floats, trained_without: Floats) -> tuple[Doubles, Doubles]:
    """Return online and offline scores (model, sample), as tensorflow/privacy codes them. Higher means member."""
    inside, outside = (
        _log_density(targets, np.median(side.astype(np.float64), axis=0), side.std(axis=0, dtype=np.float64))
        for side in (trained_with, trained_without)
    )
    return inside - outside, -outside


def rmia_scores(attacked: tuple[Floats, Floats], references: tuple[Floats, Floats], a: float) -> Doubles:
    """Return (model, sample): the share of validation samples whose likelihood ratio the sample's exceeds.

    Each pair has margins (model, sample) on the attacked samples, and on the validation set. References saw neither.
    """
    own, population = (_ratios(*margins, a) for margins in zip(attacked, references, strict=True))
    population.sort(axis=1)
    n_below = [np.searchsorted(sorted_ratios, ratios) for sorted_ratios, ratios in zip(population, own, strict=True)]
    return np.array(n_below) / population.shape[1]


def share_called_unseen(members: Floats, non_members: Floats, forgotten: Floats) -> float:
    """Fit a classifier to one model's margins on samples that it saw and others, and apply it to the forget set."""
    classifier = require("sklearn.svm", "mia").SVC(C=3, gamma="auto")
    is_member = np.arange(len(members) + len(non_members)) < len(members)
    classifier.fit(_probabilities(np.concatenate([members, non_members]))[:, None], is_member)
    return float(np.mean(~classifier.predict(_probabilities(forgotten)[:, None])))


def _ratios(margins: Floats, references: Floats, a: float) -> Doubles:
    expected = ((1 + a) * _probabilities(references).mean(axis=0) + (1 - a)) / 2
    return _probabilities(margins) / np.maximum(expected, np.finfo(float).tiny)


def _probabilities(margins: Floats) -> Doubles:
    """Return the probability of the true class."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(np.negative(margins, dtype=np.float64)))


class Roc(NamedTuple):
    fpr: Doubles
    tpr: Doubles

    @staticmethod
    def of(positives: Doubles, negatives: Doubles) -> "Roc":
        positives, negatives = np.sort(positives, axis=None), np.sort(negatives, axis=None)
        thresholds = np.unique(np.concatenate([positives, negatives]))[::-1]

        def shares_reaching(ascending: Doubles) -> Doubles:
            return np.append(0, len(ascending) - np.searchsorted(ascending, thresholds)) / len(ascending)

        return Roc(fpr=shares_reaching(negatives), tpr=shares_reaching(positives))

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.tpr, self.fpr))

    def tpr_below(self, fpr: float) -> float:
        return float(self.tpr[self.fpr < fpr][-1])
