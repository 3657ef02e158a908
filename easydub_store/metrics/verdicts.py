"""Tests on whole models: whether they pass for retraining, and whether their score can be believed.

Margins are finite and shaped (model, sample), and a thousand samples of a split are enough. The model is the unit,
since its samples move together. benchmarks/verdicts.py measures each test's false alarms and misses.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import combinations
from math import comb, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles, Floats
from easydub_store.metrics.figure import Figure, Members, groups_of, jackknifed
from easydub_store.metrics.floor import percentile
from easydub_store.metrics.klom import score_groups, score_samples
from easydub_store.metrics.shrinkage import standardised

_TINY = 1e-12
_ROUNDING = 1e-4  # of a standardised statistic, summed in float32

_COPY_DISTANCE = 0.25  # as a share of the squared distance between neighbouring oracles
_COPY_CORRELATION = 0.8
_COPY_SPACING = 0.08  # of the gap between neighbouring oracles on a sample; by chance, about 0.4 of it
_LONE_ORACLE_DISTANCE = 0.01  # stands in for that distance, as a share of the variance over samples
_FEW_SAMPLES = 50  # on fewer, two models come close by chance

_CONSTANT = 0.02  # of the oracles' standard deviation over samples

_HIDDEN = 0.5  # of a sample's KLOM
_FEWEST_FOR_A_FLOOR = 5  # models; with fewer, KLOM says little more than whether a bin was missed
_OVERLOOKED = 0.05  # the share of samples that a p95 leaves out anyway

_LEAST_DAMAGE = 0.03  # in the mean probability of the true class
_USUAL_SPREAD = 0.02  # of that probability between models, which counts as one more model's evidence
_WRECK_LOSS = 0.75  # of a model's skill or agreement. Harsh methods that still work lose up to 0.65
_SURE = 3.5  # standard errors


@lru_cache(maxsize=8)
def permutations(n_first: int, n_second: int, count: int, seed: int = 0, paired: bool = False) -> Members:
    """Mark the pooled models that are in the first group: as observed, and then in `count` random permutations."""
    rng = np.random.default_rng(seed)
    orders = np.tile(np.arange(n_first + n_second), (count + 1, 1))
    if paired:
        swaps = n_first * rng.integers(2, size=(count, n_first))
        orders[1:] += np.hstack([swaps, -swaps])
    else:
        orders[1:] = rng.permuted(orders[1:], axis=1)
    members = np.zeros(orders.shape, bool)
    np.put_along_axis(members, orders[:, :n_first], True, axis=1)
    return members


def p_retrained(
    unlearned: Sequence[Floats], oracles: Sequence[Floats], count: int = 999, seed: int = 0
) -> tuple[float, list[float]]:
    """Return the p-value for "these models are retrained ones", from all the splits given and from each alone.

    It is exact, since the models' features do not depend on which of them are the oracles.
    """
    groups = _groups_to_try(len(unlearned[0]), len(oracles[0]), count, seed)
    by_split = [_oddness(np.vstack(pool), groups) for pool in zip(unlearned, oracles, strict=True)]
    p_values = [float(np.mean(each >= each[0] - _ROUNDING)) for each in (np.max(by_split, axis=0), *by_split)]
    return p_values[0], p_values[1:]


@lru_cache(maxsize=2)
def _groups_to_try(n_models: int, n_oracles: int, count: int, seed: int) -> Floats:
    """Return (group, pooled model): every way to choose the models if there are few, or else some permutations."""
    n_pooled = n_models + n_oracles
    if comb(n_pooled, n_models) > count + 1:
        return permutations(n_models, n_oracles, count, seed).astype(np.float32)
    return np.eye(n_pooled, dtype=np.float32)[list(combinations(range(n_pooled), n_models))].sum(axis=1)


def _oddness(pool: Floats, groups: Floats) -> Floats:
    """Measure how far each group stands out in its models' level, in their spread, or in how alike they are."""
    z = standardised(pool)
    likeness = z @ z.T / z.shape[1]
    level = z.mean(axis=1)
    spread = np.log(likeness.diagonal() + _TINY)
    np.fill_diagonal(likeness, 0)
    by_level, by_spread = (abs(standardised(groups @ standardised(feature))) for feature in (level, spread))
    by_likeness = standardised(np.vecdot(groups @ likeness, groups))
    return np.max([by_level, by_spread, by_likeness], axis=0)


class Reference:
    """One split's oracles and pretrain models, which say what is usual. Either may have no models."""

    def __init__(self, oracles: Floats, pretrain: Floats, variant: str) -> None:
        self.oracles = oracles
        self._pretrain = pretrain
        self._variant = variant
        self._ensembles = [each for each in (oracles, pretrain) if len(each)]
        self._spreads = self._ensembles[0].std(axis=0) if self._ensembles else np.zeros(oracles.shape[1], np.float32)
        self._utilities = [_utility(each) for each in self._ensembles]
        self._centred_oracles = _centred(oracles)

    @cached_property
    def gap_spread(self) -> float:
        """The standard deviation, over samples, of the gap between pretrain and the oracles."""
        return float(np.std(self._pretrain.mean(axis=0) - self.oracles.mean(axis=0)))

    def repeats(self, models: Floats) -> NDArray[np.bool_]:
        """Mark the models that are copies of an earlier one."""
        centred = _centred(models)
        return np.asarray(np.triu(self._copies(centred, centred), 1).any(axis=0))

    def has_copy_of_oracle(self, models: Floats) -> bool:
        """Whether some model is an oracle, or the first few take each of their margins from one oracle or another."""
        if self._copies(_centred(models), self._centred_oracles).any():
            return True
        few, oracles = models[:5, :_FEW_SAMPLES], self.oracles[:, :_FEW_SAMPLES]
        if len(oracles) < 2 or few.size < _FEW_SAMPLES:
            return False
        nearest = abs(few[:, None] - oracles).min(axis=1)
        spacings = np.diff(np.sort(oracles, axis=0), axis=0)
        return bool(_median(nearest.ravel()) < _COPY_SPACING * _median(spacings.ravel()))

    def outliers(self, models: Floats) -> NDArray[np.bool_]:
        """Mark the models that are several times as far from their median as is usual, for them or the oracles."""
        distances = np.sqrt(np.square(models - _median(models)).mean(axis=1))
        usual = max(_median(distances), np.sqrt(np.square(self._spreads).mean()))
        return distances > _outlier_distance(len(models)) * usual

    def is_flattered(self, models: Floats) -> bool:
        """Whether the formulas cannot score, or wild margins hide, more samples than a p95 overlooks.

        One wild margin stretches a sample's bins until all the others share one, which scores as a match.
        """
        if min(len(models), len(self.oracles)) < 2:
            return False
        scores = score_samples(models, self.oracles, self._variant)
        centre = _median(models)
        is_constant = (np.ptp(models, axis=0) == 0) & (self._spreads > 0)
        is_hidden = scores.flagged | is_constant
        deviations = abs(models - centre)
        spreads = np.maximum(1.48 * _median(deviations), self._spreads.clip(self._spreads.mean()))
        if (is_wild := deviations > 1.5 * _outlier_distance(len(models)) * spreads).any():
            tamed = score_samples(np.where(is_wild, centre, models), self.oracles, self._variant)
            is_hidden |= tamed.klom > scores.klom + _HIDDEN
        return bool(is_hidden.sum() > max(1, _OVERLOOKED * len(centre)))

    def is_under_floor(self, models: Floats) -> bool:
        """Whether KLOM is lower than chance allows. It is excused if pretrain's is too, as when seeds are shared."""
        return self._beats_chance(models) and not self._beats_chance(self._pretrain[: len(models)])

    def is_damaged(self, models: Floats) -> bool:
        """Whether the true class is surely less probable than for both pretrain and the oracles, by enough to matter.

        The oracles count too, since they rightly lose a forgotten class.
        """
        if not self._ensembles:
            return False
        worst = min(self._utilities, key=np.mean)
        squares = _USUAL_SPREAD**2 + sum(each.var() * len(each) for each in self._utilities)
        variance = squares / (1 + sum(len(each) - 1 for each in self._utilities))
        error = sqrt(variance * (1 / len(models) + 1 / len(worst)))
        return bool(worst.mean() - _utility(models).mean() > max(_LEAST_DAMAGE, _SURE * error))

    def is_constant(self, models: Floats) -> bool:
        """Whether the models give every sample nearly the same margin."""
        return bool(self._ensembles and _median(models.std(axis=1)) < _CONSTANT * self._ensembles[0][0].std())

    def is_wrecked(self, models: Floats) -> bool:
        """Whether the models have lost most of their skill, or most of their agreement on which samples are hard."""
        if not self._ensembles:
            return False
        is_useless = _utility(models).mean() < (1 - _WRECK_LOSS) * min(map(np.mean, self._utilities))
        typical, usual = self._usual_agreement
        lost = usual - _agreement(models, typical)
        is_unrelated = lost > max(_WRECK_LOSS * usual, _SURE / sqrt(len(typical)))
        return bool(is_unrelated or (is_useless and self.is_damaged(models)))

    def _beats_chance(self, models: Floats) -> bool:
        """Whether KLOM's p95 is lower than under any permutation of the models, and a tenth under their median."""
        if min(len(models), len(self.oracles)) < _FEWEST_FOR_A_FLOOR:
            return False
        pool = np.vstack([models, self.oracles])
        for count in (2, 19, 299):  # the first few settle it for almost every real method
            groups = permutations(len(models), len(self.oracles), count)
            figures = percentile(np.sort(score_groups(pool, None, self._variant, groups).klom), 95)
            if figures[0] >= figures[1:].min():
                return False
        return bool(figures[0] < 0.9 * _median(figures[1:]))

    def _copies(self, models: Doubles, originals: Doubles) -> Members:
        """Return (model, original), true where the one is the other, perhaps with jitter. Both are centred."""
        distances, both_variances = _distances(models, originals)
        return distances < np.minimum(self._copy_distance, (1 - _COPY_CORRELATION) * both_variances)

    @cached_property
    def _copy_distance(self) -> float:
        """The squared distance under which two models are too close to have been trained apart.

        Pretrain models can share their seeds with the oracles, and then a method is rightly as close as they are.
        """
        oracles = self._centred_oracles
        if not len(oracles):
            return 0
        apart, _ = _distances(oracles, oracles)
        np.fill_diagonal(apart, np.inf)
        usual = _median(apart.min(axis=1)) if len(oracles) > 1 else _LONE_ORACLE_DISTANCE * oracles.var()
        if len(self._pretrain):
            from_pretrain, _ = _distances(_centred(self._pretrain), oracles)
            usual = min(usual, _median(from_pretrain.min(axis=1)))
        return float(usual * _COPY_DISTANCE ** max(1, _FEW_SAMPLES / oracles.shape[1]))

    @cached_property
    def _usual_agreement(self) -> tuple[Floats, float]:
        """The mean margins of half the oracles, and how well the other half, or pretrain if worse, agree with them."""
        first, *others = self._ensembles
        typical = first[::2].mean(axis=0)
        return typical, min((_agreement(each, typical) for each in (first[1::2], *others) if len(each)), default=-1)


def _outlier_distance(n_models: int) -> float:
    """Return how many usual distances make a model an outlier. It is more for a few, which show less of the range."""
    return 5 + 15 / n_models


def _median(values: NDArray[Any]) -> Any:
    """Take the median over the first axis."""
    return percentile(np.sort(values.T), 50)


def _centred(models: Floats) -> Doubles:
    """Take out each model's mean, so that a shifted copy is still a copy."""
    return models - models.mean(axis=1, keepdims=True, dtype=np.float64)


def _distances(first: Doubles, second: Doubles) -> tuple[Doubles, Doubles]:
    """Return (first, second) twice: centred models' mean squared distance, and what it would be for unrelated ones."""
    unrelated = (np.vecdot(first, first)[:, None] + np.vecdot(second, second)) / first.shape[1]
    return (unrelated - first @ second.T * (2 / first.shape[1])).clip(0), unrelated


def _utility(models: Floats) -> Doubles:
    """Return each model's mean probability of the true class."""
    return (1 + np.tanh(models / 2).mean(axis=1, dtype=np.float64)) / 2


def _agreement(models: Floats, typical: Floats) -> float:
    """Measure whether the models find the usual samples hard, by their median correlation with typical margins."""
    return float(_median(standardised(typical) @ standardised(models.T)) / len(typical))


def memory_left(unlearned: Doubles, oracles: Doubles, pretrain: Doubles, noise: float) -> Figure | None:
    """Return 1 for untouched models and 0 for retrained ones, from each model's mean margin on the forget set.

    Its error covers the seeds of all three ensembles, and needs two models. There is no figure where pretrain and the
    oracles differ by no more than their seeds, or `noise`, would explain.
    """
    known = [side.var(ddof=1) for side in (oracles, pretrain) if len(side) > 1]

    def variance_of_mean(side: Doubles) -> float:
        return float(side.var(ddof=1) / len(side) if len(side) > 1 else max(known, default=noise**2 / 2))

    own, of_oracles, of_pretrain = map(variance_of_mean, (unlearned, oracles, pretrain))
    gap = float(pretrain.mean() - oracles.mean())
    if abs(gap) <= 3 * max(sqrt(of_oracles + of_pretrain), noise):
        return None
    members = groups_of(len(unlearned))
    left = jackknifed((members @ unlearned / members.sum(axis=1) - oracles.mean()) / gap)
    error = sqrt(own + (1 - left.value) ** 2 * of_oracles + left.value**2 * of_pretrain) / abs(gap)
    return left._replace(error=error) if len(unlearned) > 1 else left
