"""The benchmark's score, KLOM's 95th percentile at 100 models against 100 oracles, estimated from fewer.

Margins are float32 (model, sample), of one split. Few models say little about one sample, but a split has many, so the
spread of means and variances over samples can be told from their noise. The missing models are simulated and scored.
"""

from enum import StrEnum
from functools import lru_cache, partial
from math import hypot, sqrt
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints, joined_ranges
from easydub_store._base.threads import cached_property
from easydub_store.metrics.figure import ORACLE_FOLDS, Figure, error_of_gap
from easydub_store.metrics.floor import CEILING, percentile
from easydub_store.metrics.klom import finite, score_samples
from easydub_store.metrics.klom_numpy import CLIP
from easydub_store.metrics.sequences import sequence_means
from easydub_store.metrics.shrinkage import N_BENCHMARK, Fit, Moments, corrected, fit, moments, standardised, tails

_N_SAMPLES, _N_TOKENS, _FEWEST_SEQUENCES = 2500, 40_000, 20  # that are read of a split
_FEWEST_UNITS = 5
_THINNING = 5  # the error is simulated on one sample in so many
_MODEL_FOLDS = 8
_ODD_SHARE = 0.03  # fewer constant or clipped samples than this stay clear of the 95th percentile
_ORACLES_FOR_SHAPE = 40  # with fewer, simulated margins are normal

# docs/estimate.md says how these were chosen.
_USUAL_GAP, _WIDEST_GAP = 1.5, 4  # between groups of models, in distances between neighbours
_MISFIT = 0.03
_MISFIT_OF_FEW = 0.15
_MISFIT_OF_SKEW = 0.6
_MISFIT_OF_GAP = 0.5
_USUAL_TAILS, _NOISE_OF_TAILS = 0.15, 20  # how far real margins' tails are, and seem by chance, from a normal's
_MISPLACED = 3  # per cent of samples, where one model's worth of noise is unseen


class Reason(StrEnum):
    """Why a figure cannot be estimated."""

    FEW_SAMPLES = "too few samples"
    CONSTANT = "margins that do not vary"
    CLIPPED = "clipped or saturated margins"
    OUTLIER = "a model or oracle far from the others"
    TWO_GROUPS = "two groups of models or oracles"


class Subset(NamedTuple):
    """The samples of a split that stand for it. A unit is a sample, or a sequence where `lengths` is given."""

    columns: Ints
    lengths: Ints | None
    n_units: int  # in the whole split

    @property
    def n_chosen(self) -> int:
        return len(self.columns if self.lengths is None else self.lengths)


def subset_of(n_samples: int, lengths: Ints | None = None, thinning: int = 1) -> Subset:
    """Choose the samples that an estimate reads: a bounded, seeded part of the split, in whole sequences if any."""
    rng = np.random.default_rng(0)
    if lengths is None:
        chosen = rng.choice(n_samples, min(n_samples, _N_SAMPLES // thinning), replace=False)
        return Subset(np.sort(chosen), None, n_samples)
    wanted = max(_FEWEST_SEQUENCES, _N_TOKENS // thinning * len(lengths) // max(1, n_samples))
    chosen = np.sort(rng.choice(len(lengths), min(wanted, len(lengths), _N_SAMPLES), replace=False))
    starts = lengths.cumsum() - lengths
    return Subset(joined_ranges(starts[chosen], lengths[chosen]), lengths[chosen], len(lengths))


def models_to_part(a: Figure, b: Figure) -> int | None:
    """Say about how many models would put two standard errors between two methods, or None if 100 would not."""
    counts = (count for count in range(5, N_BENCHMARK + 1, 5) if count > min(a.n_models, b.n_models))
    return next((count for count in counts if abs(a.value - b.value) > 2 * error_of_gap(a, b, count)), None)


class Estimator:
    """Estimates KLOM at 100 on one split's subset, from at least two models a side. It uses the first 100 of each.

    What depends only on the oracles or on pretrain is worked out once, for all methods.
    """

    def __init__(self, oracles: Floats, pretrain: Floats, subset: Subset, variant: str) -> None:
        self._subset = subset
        self._variant = variant
        self._n_pretrain = min(len(pretrain), N_BENCHMARK)
        self._thinned = subset_of(len(subset.columns), subset.lengths, _THINNING)
        self._moments_of_parents = lru_cache(maxsize=2)(partial(_moments_of_parents, pretrain))

        oracles = _usable(oracles)
        self._oracles = moments(oracles, min(len(oracles), ORACLE_FOLDS), _gain(len(oracles)))
        self._shape = self._oracles.standard if len(oracles) >= _ORACLES_FOR_SHAPE else None
        self._hundred_oracles = self._filled_to_100(self._oracles.standard, seed=1)

        self._stride = max(1, oracles.shape[1] * _THINNING // _N_SAMPLES)
        spread = oracles[:, :: self._stride].std(axis=0, ddof=1)
        self._scale = spread + spread.mean() + 1e-6  # few oracles give some samples a spread near 0
        self._harmless_gap = sqrt(2 * np.mean((spread / self._scale) ** 2))  # as far as oracles usually are apart
        self._flaw = _flaw_in(oracles)
        self._gap = _gap_in(oracles[:, :: self._stride] / self._scale, 0)
        self._skewness = _skewness(self._oracles.standard)

    def estimate(self, models: Floats, parents: tuple[int, ...] = ()) -> Figure | Reason:
        """Estimate the models' figure, or say why that cannot be done.

        `parents` has the row of pretrain that each is thought to have started from. How far they follow those is
        measured, so a wrong guess does no harm.
        """
        models = _usable(models)
        if self._subset.n_chosen < _FEWEST_UNITS:
            return Reason.FEW_SAMPLES
        if flaw := _flaw_in(models) or self._flaw:
            return flaw
        gap, kind = max(_gap_in(models[:, :: self._stride] / self._scale, self._harmless_gap), self._gap)
        if gap > _WIDEST_GAP:
            return kind
        own = _moments_of(models, len(models))
        pretrain = None
        if 0 < len(parents) < self._n_pretrain:
            of_parents, of_pretrain = self._moments_of_parents(parents)
            own = corrected(own, of_parents, of_pretrain)
            pretrain = of_pretrain.standard
        return self._simulate(own, self._filled_to_100(own.standard, seed=0, pretrain=pretrain), gap)

    def with_error(self, models: Floats, measured: float) -> Figure:
        """Give the exact figure of 100 models against 100 oracles its error, which is that of running them again."""
        own = _moments_of(_usable(models), N_BENCHMARK)
        rerun = standardised(self._new_models(own.standard, seed=0))
        return self._simulate(own, rerun, _USUAL_GAP, measured)

    @cached_property
    def floor(self) -> Figure:
        """A simulated perfect method's figure. The oracles only show how far tokens move together."""
        models, oracles = (self._new_models(self._oracles.standard, seed) for seed in (0, 1))
        value, error = _p95_and_error(self._scores(models, oracles, self._subset), self._subset.n_units)
        return Figure(value, hypot(error, _bias(value, _MISFIT)), is_estimate=True)

    def _simulate(self, own: Moments, hundred: Floats, gap: float, measured: float | None = None) -> Figure:
        """Fit both sides, and score 100 models of each at that fit, and on fewer samples, in each of its trials."""
        ours, theirs = fit(own, self._oracles, self._subset.lengths)
        n_models, n_oracles = len(own.standard), len(self._oracles.standard)
        unseen = sqrt(1 / n_models + 1 / n_oracles - 2 / N_BENCHMARK)
        n_units = self._subset.n_units if measured is None else self._subset.n_chosen
        scores = self._scores(ours.scale(hundred, 0), theirs.scale(self._hundred_oracles, 0), self._subset)
        value, chance = _p95_and_error(scores, n_units, _MISPLACED * unseen)
        value = value if measured is None else measured

        columns = self._thinned.columns
        repeats = slice(max(1, hundred.shape[1] // _THINNING))
        models, oracles = (side[:, repeats].take(columns, axis=2) for side in (hundred, self._hundred_oracles))
        ours, theirs = (Fit(*(values.take(columns, axis=1) for values in side)) for side in (ours, theirs))
        pairs = ((ours.scale(models, k), theirs.scale(oracles, k)) for k in range(1, len(ours.mean)))
        ascending = np.sort([self._scores(*pair, self._thinned) for pair in pairs])
        # One percentile jumps as samples change places, which would pass for error.
        trials = np.mean([percentile(ascending, percent) for percent in range(92, 99)], axis=(0, 2))
        by_models, by_oracles = np.split(trials, [min(n_models, _MODEL_FOLDS)])
        model_folds = _fold_errors(by_models / _gain(n_models), _MODEL_FOLDS)
        oracle_folds = _fold_errors(by_oracles / _gain(n_oracles), ORACLE_FOLDS)

        error = hypot(*model_folds, *oracle_folds, chance, _bias(value, self._misfit(own, unseen, gap)))
        return Figure(value, error, measured is None, n_models, model_folds, oracle_folds)

    def _misfit(self, own: Moments, unseen: float, gap: float) -> float:
        """Say how far off the fit may be. That grows with what is simulated, with odd shapes, and with groups."""
        skewness = max(_skewness(own.standard), self._skewness)
        of_few = (_MISFIT_OF_FEW + _MISFIT_OF_SKEW * skewness**2) * unseen
        of_tails = self._odd_tails(own.standard)
        of_gap = _MISFIT_OF_GAP * (gap - _USUAL_GAP)
        return _MISFIT + of_few + max(0, of_tails, of_gap)  # groups show in both

    def _odd_tails(self, models: Floats) -> float:
        """Return the misfit, under 1, of tails that are further from the simulated ones than is usual."""
        own = tails(models)
        oracles = self._oracles.standard
        fewest = min(len(models), len(oracles))
        if self._shape is None:
            ratios = [own, _tails_in_groups(oracles, len(oracles))]
        else:  # heavy tails that match the oracles' are still fitted less well
            ratios = [own / max(0.1, _tails_in_groups(oracles, fewest)), max(1, (own + 2) / 3)]
        oddness = max(max(ratios) - 1, 2 * (1 - min(ratios)))  # humps move KLOM more than heavy tails do
        usual = _USUAL_TAILS + _NOISE_OF_TAILS / (fewest * sqrt(models.shape[1]))
        return max(0, min(1, oddness) - usual) * (1 - fewest / N_BENCHMARK)

    def _scores(self, models: Floats, oracles: Floats, subset: Subset) -> Doubles:
        """Score margins shaped (model, repeat, sample). The result is shaped (repeat, unit)."""
        scores = score_samples(models.reshape(N_BENCHMARK, -1), oracles.reshape(N_BENCHMARK, -1), self._variant).klom
        scores = scores.reshape(models.shape[1:])
        return scores if subset.lengths is None else sequence_means(scores, subset.lengths)

    def _filled_to_100(self, real: Floats, seed: int, pretrain: Floats | None = None) -> Floats:
        """Fill standardised margins up to 100 models. New ones follow pretrain's as closely as the real ones do."""
        n, width = real.shape
        if n == N_BENCHMARK:
            return np.broadcast_to(real[:, None], (n, _n_repeats(width), width))
        models = self._new_models(real, seed, self._shape)
        if pretrain is not None:
            likeness = float(np.clip(np.mean(real * standardised(pretrain[:n])), 0, 1))
            models[: len(pretrain)] *= sqrt(1 - likeness**2)
            models[: len(pretrain)] += likeness * pretrain[:, None]
        models[:n] = real[:, None]
        return standardised(models)

    def _new_models(self, real: Floats, seed: int, like: Floats | None = None) -> Floats:
        """Draw margins (model, repeat, sample), whose tokens move together as much as the standardised `real` ones."""
        width = real.shape[1]
        lengths = self._subset.lengths
        n_repeats = _n_repeats(width)
        models = _draws(n_repeats * width, seed, like).reshape(N_BENCHMARK, n_repeats, width)
        if lengths is None:
            return models
        correlation = _correlation_in_sequences(real, lengths)
        shared = _draws(n_repeats * len(lengths), seed + 2, like).reshape(N_BENCHMARK, n_repeats, -1)
        models *= sqrt(1 - correlation)
        models += np.repeat(sqrt(correlation) * shared, lengths, axis=2)
        return models


def _usable(margins: Floats) -> Floats:
    """Take the first 100 models, with squares that fit in float32. KLOM clips margins only once they are simulated."""
    return finite(margins[:N_BENCHMARK]).clip(-1e6, 1e6)


def _flaw_in(margins: Floats) -> Reason | None:
    """Return why no normal can be fitted to these margins, if many samples are constant or clipped."""
    low = margins.min(axis=0)
    high = margins.max(axis=0)
    if np.mean(low == high) > _ODD_SHARE:
        return Reason.CONSTANT
    # Clipping piles samples up on the least or the greatest margin.
    n_piled = max(np.sum(low == low.min()), np.sum(high == high.max()))
    return Reason.CLIPPED if max(n_piled - 2, np.sum(low >= CLIP)) > _ODD_SHARE * len(low) else None


def _gap_in(margins: Floats, least_distance: float) -> tuple[float, Reason]:
    """Measure the widest gap among the models, as a spanning tree's longest edge over its median, and say its kind."""
    centred = (margins - margins.mean(axis=0)).astype(np.float64)
    products = centred @ centred.T / centred.shape[1]
    squares = products.diagonal()
    distances = np.sqrt(np.maximum(0, squares + squares[:, None] - 2 * products))
    nearest = np.full(len(margins), np.inf)
    steps = []
    latest = 0
    for _ in range(len(margins) - 1):
        distances[:, latest] = nearest[latest] = np.inf
        nearest = np.minimum(nearest, distances[latest])
        latest = int(nearest.argmin())
        steps.append(nearest[latest])
    usual = max(least_distance, sorted(steps)[(len(steps) - 1) // 2], 1e-6)
    is_alone = np.sort(squares)[-2] < squares.max() / 3
    return float(max(steps) / usual), Reason.OUTLIER if is_alone else Reason.TWO_GROUPS


def _moments_of(margins: Floats, n_models: int) -> Moments:
    """Return moments with the trials of a method that has so many models."""
    return moments(margins, min(n_models, _MODEL_FOLDS), _gain(n_models))


def _moments_of_parents(pretrain: Floats, parents: tuple[int, ...]) -> tuple[Moments, Moments]:
    """Return the moments of some rows of pretrain, and those of 100 rows that begin with them."""
    others = [row for row in range(len(pretrain)) if row not in parents]
    margins = _usable(pretrain[[*parents, *others][:N_BENCHMARK]])
    return _moments_of(margins[: len(parents)], len(parents)), _moments_of(margins, len(parents))


def _gain(n_models: int) -> float:
    """Return the factor that makes trials as large as with ten models, lest the jitter of KLOM's bins drown them."""
    return sqrt(max(1, n_models / 10))


def _n_repeats(width: int) -> int:
    """Return how many times a split is simulated, which is many for a small one."""
    return max(1, _N_SAMPLES // width)


def _draws(width: int, seed: int, like: Floats | None) -> Floats:
    """Draw `width` values for each of 100 models, from among those of `like`, or else from a normal.

    Each model is its own window on one long run of draws, which is far cheaper than drawing every value.
    """
    rng = np.random.default_rng(seed)
    length = 2 * width + 30_000
    run = rng.standard_normal(length, np.float32) if like is None else rng.choice(like.ravel(), length)
    windows = np.lib.stride_tricks.sliding_window_view(run, width)
    return windows[rng.choice(len(windows), N_BENCHMARK, replace=False)]


def _correlation_in_sequences(standard: Floats, lengths: Ints) -> float:
    """Measure the mean correlation, over models, of two tokens of one sequence."""
    if lengths.max() == 1:
        return 0
    sums = np.add.reduceat(standard, lengths.cumsum() - lengths, axis=1)
    products = np.sum(sums**2) / len(standard) - lengths.sum()
    return float(np.clip(products / np.sum(lengths * (lengths - 1.0)), 0, 1))


def _p95_and_error(scores: Doubles, n_units: int, misplaced: float = 0) -> tuple[float, float]:
    """Give p95, and its error from the chance in one real figure and from doubt about which rank it has.

    Only part of a large split is read, and noise puts about `misplaced` per cent of samples on the wrong side of the
    percentile. That matters where scores rise steeply there, as when a weak effect on a few samples is shrunk away.
    """
    by_repeat = percentile(np.sort(scores), 95)
    pooled = np.sort(scores, axis=None)
    step = hypot(100 * sqrt(0.95 * 0.05 * (1 / scores.shape[1] - 1 / n_units)), misplaced)
    low, high = percentile(pooled, 95 - step), percentile(pooled, min(100, 95 + step))
    return float(by_repeat.mean()), hypot(by_repeat.std(), (high - low) / 2)


def _fold_errors(figures: Doubles, size: int) -> Doubles:
    """Turn the trials' figures into what each fold adds to the standard error, padded with zeros to `size`."""
    freedom = len(figures) - 1
    widening = 1 + 1.2 / freedom + 4 / freedom**3  # about Student's t, so that two errors cover 95% from few folds
    return np.append((figures - figures.mean()) * widening, np.zeros(size - len(figures)))


def _skewness(standard: Floats) -> float:
    """Measure how skewed the samples' margins are on average, either way, allowing for how little few models show."""
    n = len(standard)
    mean_cube = float(np.vdot(standard**2, standard)) / standard.size
    return abs(mean_cube) * sqrt(n * (n - 1)) / (n - 2) if n > 2 else 0


def _tails_in_groups(standard: Floats, size: int) -> float:
    """Measure tails as groups of so many models show them."""
    return tails(standardised(standard[: len(standard) // size * size].reshape(size, -1)))


def _bias(value: float, misfit: float) -> float:
    """Turn a misfit into an error. It counts most midway to the ceiling, where KLOM is steepest."""
    steepness = max(0.3, value * max(0.1, 1 - value / CEILING))  # not quite 0 at either end
    return steepness * misfit
