"""Fitting the mean and deviation that 100 models would have on each sample, from fewer. Margins are (model, sample).

Samples' estimates are shrunk until only their real spread is left. The usual shrinkage, which is best for each sample
alone, leaves too little spread for a 95th percentile.

Arrays here have a row for each trial. Trial 0 is the fit itself. In each other trial one fold of the models has more
weight, and how far that moves the result shows its error.
"""

from functools import lru_cache
from math import sqrt
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints
from easydub_store.metrics.sequences import sequence_means

N_BENCHMARK = 100

_TINY = 1e-12
# A sample further out than this is left as it is, and does not hide the noise of the rest.
_FAR, _VERY_FAR = 4.5, 7.5  # in median deviations, which make 3 and 5 standard ones
_HIDDEN_TAILS = 90  # n standardised values show about 1 / (1 + 90 / n²) of the noise that heavy tails add


class Noisy(NamedTuple):
    values: Floats  # (trial, sample)
    noise: Floats  # (row, sample). Trial 0 differs from the 100 models' value like a sum of these, with random signs.


class Moments(NamedTuple):
    mean: Noisy
    log_variance: Noisy
    standard: Floats  # the margins, with mean 0 and variance 1 on each sample


class Fit(NamedTuple):
    """One side's fit, shaped (trial, sample). The trials of the models' folds come before the oracles'."""

    mean: Floats
    deviation: Floats

    def scale(self, standard: Floats, trial: int) -> Floats:
        margins: Floats = standard * self.deviation[trial]
        margins += self.mean[trial]
        return margins


def standardised(values: Floats) -> Floats:
    """Scale values to mean 0 and variance 1 over the first axis."""
    centred: Floats = values - values.mean(axis=0)
    centred /= np.sqrt(np.einsum("i...,i...->...", centred, centred) / len(values) + _TINY)
    return centred


def moments(margins: Floats, n_folds: int, gain: float) -> Moments:
    """Estimate what 100 models would give. The trials' changes, divided by `gain`, add up to the standard error."""
    n = len(margins)
    standard = standardised(margins)
    deviation = np.sqrt(margins.var(axis=0) + _TINY)
    in_fold = np.arange(-1, n_folds)[:, None] == np.arange(n) % n_folds  # (trial, model); trial 0 has no fold
    weights = in_fold * np.float32(gain * sqrt(n_folds / (n_folds - 1) / n))
    noisy = slice(n if n < N_BENCHMARK else 0)  # 100 models are the benchmark itself, and so have no noise

    means = margins.mean(axis=0) + weights @ standard * (deviation / sqrt(n))
    mean_noise = standard[noisy] * (deviation * sqrt((1 / n - 1 / N_BENCHMARK) / (n - 1)))

    bias, noise = _log_chi_square(n)
    full_bias, full_noise = _log_chi_square(N_BENCHMARK)
    excess = _excess_squares(standard)
    log_variances = 2 * np.log(deviation) - (bias - full_bias) + weights @ excess * sqrt(noise * (n - 1))
    log_variance_noise = excess[noisy] * sqrt(noise - full_noise)
    return Moments(Noisy(means, mean_noise), Noisy(log_variances, log_variance_noise), standard)


def corrected(own: Moments, parents: Moments, pretrain: Moments) -> Moments:
    """Take out of a method's moments the luck of its models' parents, which are some of the pretrain models."""
    scale = np.exp(pretrain.log_variance.values[0] / 2)
    slope = _slope(own.mean.noise / scale, parents.mean.noise / scale)
    mean = Noisy(
        own.mean.values - slope * (parents.mean.values - pretrain.mean.values),
        np.concatenate([own.mean.noise - slope * parents.mean.noise, slope * pretrain.mean.noise]),
    )
    luck = parents.log_variance.values - pretrain.log_variance.values
    share = min(1, max(0, _slope(own.log_variance.values[0] - pretrain.log_variance.values[0], luck[0])))
    log_variance = Noisy(
        own.log_variance.values - share * luck,
        np.concatenate([sqrt(1 - share**2) * own.log_variance.noise, share * pretrain.log_variance.noise]),
    )
    return Moments(mean, log_variance, own.standard)


def fit(own: Moments, oracle: Moments, lengths: Ints | None) -> tuple[Fit, Fit]:
    """Shrink both sides' variances, and then the shift between them. `lengths` are those of any sequences."""
    mean, oracle_mean = _in_all_trials(own.mean, oracle.mean)
    # A sample's level is its mean margin. Weighting by precision leaves its noise unrelated to that of the shift.
    weight, oracle_weight = (1 / (_TINY + float(np.sum(side.noise**2))) for side in (mean, oracle_mean))
    share = weight / (weight + oracle_weight)
    level = share * mean.values[0] + (1 - share) * oracle_mean.values[0]

    # The variance of two or three models is often near 0 by chance.
    far = _FAR if min(len(own.standard), len(oracle.standard)) > 3 else _VERY_FAR
    log_variances = _in_all_trials(own.log_variance, oracle.log_variance)
    (own_spread, oracle_spread), (_, oracle_likeliest) = _shrunk(log_variances, level, lengths, far)
    deviation, oracle_deviation = np.exp(own_spread / 2), np.exp(oracle_spread / 2)

    # The shift is in units of the oracles' deviation. Doubt about that adds noise in proportion to the shift.
    unit = np.exp(oracle_likeliest / 2)
    raw = Noisy((mean.values - oracle_mean.values) / unit, np.concatenate([mean.noise, oracle_mean.noise]) / unit[0])
    doubt = max(0, oracle_spread[0].var() - oracle_likeliest[0].var()) / _log_chi_square(len(oracle.standard))[1]
    noise = np.concatenate([raw.noise, sqrt(doubt) / 2 * raw.values[0] * oracle.log_variance.noise])
    [shift], _ = _shrunk([Noisy(raw.values, noise)], level, lengths, _FAR)
    shifted = oracle_mean.values + (shift - _chance_shift(raw)) * oracle_deviation
    return Fit(shifted, deviation), Fit(oracle_mean.values, oracle_deviation)


def tails(standard: Floats) -> float:
    """Measure how noisy a variance is: 1 for normal margins, more for heavy tails, and less for two humps."""
    n = len(standard)
    return 1 + (_seen_tails(standard**2 - 1) - 1) * (1 + _HIDDEN_TAILS / n**2)


def _seen_tails(excess: Floats) -> float:
    n = len(excess)
    return float(np.vdot(excess, excess)) / excess.size * (n + 1) / (2 * (n - 2)) if n > 2 else 1


def _excess_squares(standard: Floats) -> Floats:
    """Give what each model adds to the noise of the log variance, as a share of the noise of normal margins."""
    n = len(standard)
    if n == 2:  # two squares are equal, and show nothing
        return standard * sqrt(1 / 2)
    excess = standard**2 - 1
    size = float(np.vdot(excess, excess)) / excess.size
    return excess * sqrt(max(_seen_tails(excess), tails(standard)) / (n * size + _TINY))


def _in_all_trials(own: Noisy, oracle: Noisy) -> list[Noisy]:
    """Give each side a row for every trial. It stays at trial 0 while the other side's folds are tried."""
    own_values = np.concatenate([own.values, own.values[[0] * (len(oracle.values) - 1)]])
    oracle_values = np.concatenate([oracle.values[[0] * len(own.values)], oracle.values[1:]])
    return [Noisy(own_values, own.noise), Noisy(oracle_values, oracle.noise)]


def _chance_shift(shift: Noisy) -> Floats:
    """Find how much of the mean shift is chance, where whole models differ. Either sign of it would raise KLOM."""
    weights = _usual_samples(shift.values[:1], _FAR)
    mean = shift.values @ weights
    noise = np.sum((shift.noise @ weights) ** 2) + (mean - mean[0]) ** 2
    real_share = np.sqrt(np.maximum(0, 1 - noise / (mean**2 + _TINY)))
    return (mean * (1 - real_share))[:, None]


def _shrunk(features: list[Noisy], level: Floats, lengths: Ints | None, far: float) -> Floats:
    """Shrink the features. Sequences' means are shrunk apart from their tokens, since their shares of noise differ."""
    if lengths is None:
        return _shrunk_together(features, level, far)

    def between(values: Floats) -> Floats:
        return np.repeat(sequence_means(values, lengths), lengths, axis=-1)

    means = [Noisy(between(values), between(noise)) for values, noise in features]
    rests = [Noisy(a.values - b.values, a.noise - b.noise) for a, b in zip(features, means, strict=True)]
    # Few tokens count as far out, since the noise that is let through adds up over a sequence.
    return _shrunk_together(means, between(level), far) + _shrunk_together(rests, level - between(level), _VERY_FAR)


def _shrunk_together(features: list[Noisy], level: Floats, far: float) -> Floats:
    """Shrink features towards a line in the samples' level, since easy and hard samples differ.

    Returns:
        Two arrays (feature, trial, sample): values that have the real spread, and each sample's likeliest values.
    """
    values = np.stack([feature.values for feature in features], axis=1)  # (trial, feature, sample)
    weights = _usual_samples(values[0], far)
    own_noise = [_variance(feature.noise, weights).sum() for feature in features]
    noise = own_noise + _variance(values - values[0], weights)  # a trial's change is noise too
    units = np.sqrt(np.maximum(noise, 1e-6), dtype=np.float64)[..., None]

    # In units of the noise, it makes up 1 of the residuals' variance along each of their axes. The rest is real.
    residuals = _residuals(values, level, weights)
    variances, axes = np.linalg.eigh(residuals * weights @ residuals.mT / (units * units.mT))
    real_share = 1 - 1 / np.maximum(variances[:, None], 1)
    kept = np.array([np.sqrt(real_share), real_share])
    removed = units * (axes * (1 - kept) @ axes.mT) / units.mT
    shrunk: Floats = values - removed.astype(np.float32) @ residuals
    return shrunk.swapaxes(1, 2)


def _residuals(values: Floats, level: Floats, weights: Floats) -> Floats:
    """Return how far the usual samples are from their line in `level`, and 0 for the others."""
    centred = level - level @ weights
    basis = np.array([np.ones_like(level), centred / np.sqrt(centred**2 @ weights + _TINY)])
    residuals: Floats = values - values @ (basis * weights).T @ basis
    return residuals * np.sign(weights)


def _usual_samples(values: Floats, far: float) -> Floats:
    """Weigh equally the samples that are far out in no row of `values`, and give the rest no weight."""
    middle = [values.shape[1] // 2]
    offsets = np.abs(values - np.sort(values)[:, middle])
    is_usual = (offsets <= far * np.sort(offsets)[:, middle]).all(axis=0)
    return is_usual / np.float32(max(1, is_usual.sum()))


def _variance(values: Floats, weights: Floats) -> Floats:
    return values**2 @ weights - (values @ weights) ** 2


def _slope(y: Floats, x: Floats) -> float:
    """Regress y on x. What a model adds to all its samples is left out, since among few it can agree by chance."""
    x, y = (values - values.mean(axis=-1, keepdims=True) for values in (x, y))
    return float(np.vdot(x, y) / (np.vdot(x, x) + 1e-6 * x.size))


@lru_cache(maxsize=N_BENCHMARK)
def _log_chi_square(n_models: int) -> tuple[float, float]:
    """Give the mean and variance of the log of standard normals' mean squared residual (digamma and trigamma)."""
    terms = (n_models - 1) / 2 + np.arange(1000)
    rest = terms[-1] + 0.5
    return float(np.log(2 * rest / n_models) - np.sum(1 / terms)), float(np.sum(1 / terms**2) + 1 / rest)
