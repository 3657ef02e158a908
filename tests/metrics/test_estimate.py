"""The estimate at 100 against 100. Expected values are exact KLOM of whole ensembles, real or synthetic."""

import numpy as np
import pytest
from estimates import estimate, estimator_of
from mini import METHODS, N_TRAIN, mini_array

from easydub_store import klom
from easydub_store.metrics.estimate import Reason, models_to_part, subset_of
from easydub_store.metrics.figure import Figure, error_of_gap, mean_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

N_SAMPLES = 1000


def normal(seed, n_samples=N_SAMPLES, n_models=100):
    return np.random.default_rng(seed).standard_normal((n_models, n_samples), np.float32)


def real_p95(unlearned, oracle, variant="easydub", length=1):
    return np.percentile(klom(unlearned=unlearned, oracle=oracle, variant=variant).reshape(-1, length).mean(axis=1), 95)


def assert_near(found, real, widest=0.5):
    assert found.is_estimate
    assert abs(found.value - real) <= 2 * found.error < 2 * widest


def splits_of_mini(name, forget_set=2):
    margins, forget = mini_array(name), mini_array(f"forget_set_{forget_set}")
    return np.delete(margins[:, :N_TRAIN], forget, axis=1), margins[:, forget], margins[:, N_TRAIN:]


@pytest.mark.parametrize(("n_models", "n_oracles", "median"), [(5, 100, 0.15), (10, 20, 0.2), (5, 5, 0.35)])
def test_a_few_real_models_give_the_figure_of_a_hundred(n_models, n_oracles, median):
    rng, errors, ses = np.random.default_rng(0), [], []
    for method in METHODS:
        for own, oracle, pretrain in zip(*map(splits_of_mini, (method, "oracle_2", "pretrain")), strict=True):
            for ids in (rng.permutation(100) for _ in range(3)):
                found = estimate(own[ids[:n_models]], rng.permutation(oracle)[:n_oracles], pretrain=pretrain[ids])
                found = found if isinstance(found, Figure) else Figure(np.nan, np.nan)
                errors.append(abs(found.value - real_p95(own, oracle)))
                ses.append(found.error)

    assert np.nanmedian(errors) < median
    assert np.mean(np.array(errors) <= 2 * np.array(ses)) > 0.85
    assert np.nanmedian(ses) < 2 * np.sqrt(np.nanmean(np.square(errors)))


@pytest.mark.parametrize("counts", [(2, 100), (3, 3), (5, 5), (10, 20), (100, 5), (99, 100)])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1, 1), (0, 2), (4, 0.5)])
def test_every_count_is_on_one_scale(counts, shift, scale):
    own, oracle = shift + scale * normal(0), normal(1)

    assert_near(estimate(own[: counts[0]], oracle[: counts[1]]), real_p95(own, oracle), widest=1.5)


def test_the_variant_sets_the_direction():
    own, oracle = 0.3 * normal(0), normal(1)

    for variant in ("easydub", "bench"):
        assert_near(estimate(own[:5], oracle, variant), real_p95(own, oracle, variant))
    assert real_p95(own, oracle, "bench") > real_p95(own, oracle) + 2


@pytest.mark.parametrize(("share", "shift"), [(0.02, 15), (0.08, 2), (0.1, 15)])
def test_a_minority_of_shifted_samples_is_neither_shrunk_away_nor_spread_to_the_rest(share, shift):
    own, oracle = normal(0) + shift * (np.arange(N_SAMPLES) < share * N_SAMPLES), normal(1)

    assert_near(estimate(own[:5], oracle), real_p95(own, oracle), widest=0.5 if shift > 2 else 0.7)


@pytest.mark.parametrize("counts", [(5, 5), (5, 100), (10, 20)])
@pytest.mark.parametrize("share", [0.06, 0.08, 0.15])
def test_a_weak_effect_on_few_samples_is_within_the_error(share, counts):
    own, oracle = normal(0) + 2 * (np.arange(N_SAMPLES) < share * N_SAMPLES), normal(1)

    assert_near(estimate(own[: counts[0]], oracle[: counts[1]]), real_p95(own, oracle), widest=2)


def students(freedom, seed):
    return np.random.default_rng(seed).standard_t(freedom, (100, N_SAMPLES)).clip(-90, 90)


ODD_TAILS = {
    "heavy tails": (students(2, 0), students(2, 1)),
    "a method with heavy tails": (students(3, 0), normal(1)),
    "oracles with heavy tails": (normal(0) + 2, students(3, 1)),
    "two groups of runs, too near to show a gap": (normal(0) + normal(2)[0] * np.resize([1, -1], (100, 1)), normal(1)),
    "two humps on each sample": (0.5 * normal(0) + 2 * np.sign(normal(2)), normal(1)),
}


@pytest.mark.parametrize("counts", [(10, 20), (20, 100)])
@pytest.mark.parametrize("case", ODD_TAILS)
def test_tails_unlike_a_normals_widen_the_error(case, counts):
    own, oracle = ODD_TAILS[case]

    assert_near(estimate(own[: counts[0]], oracle[: counts[1]]), real_p95(own, oracle), widest=2.5)


def test_shifts_keep_their_real_spread_over_samples():
    own, oracle = normal(0, 2500) + 0.7 * normal(2, 2500)[0], normal(1, 2500)

    assert estimate(own[:5], oracle[:5]).value == pytest.approx(real_p95(own, oracle), abs=0.2)


def test_a_shift_that_whole_models_could_make_by_chance_does_not_count():
    own = normal(0)[:5] + np.array([[-1], [-0.5], [0], [0.5], [1]])

    assert estimate(own + 0.3, normal(1)).value == pytest.approx(estimate(own, normal(1)).value, abs=0.05)


def test_two_models_have_an_error_wide_enough_for_so_few():
    own, oracle = normal(0, 100) + 1.5 + 0.7 * normal(2, 1), normal(1, 100)

    found = [estimate(own[first : first + 2], oracle) for first in range(0, 100, 2)]

    assert sum(abs(each.value - real_p95(own, oracle)) <= 2 * each.error for each in found) >= 42


def test_margins_take_the_shape_of_the_oracles():
    own, oracle = np.random.default_rng(0).standard_t(3, (2, 100, N_SAMPLES))

    assert_near(estimate(own[:5], oracle), real_p95(own, oracle), widest=0.2)


@pytest.mark.parametrize("n_oracles", [20, 100])
def test_skewed_margins_widen_the_error(n_oracles):
    own, oracle = np.random.default_rng(0).exponential(size=(2, 100, N_SAMPLES))

    assert_near(estimate(own[:5], oracle[:n_oracles]), real_p95(own, oracle), widest=2.5)


def test_what_whole_models_add_to_their_samples_widens_the_error():
    oracle, offsets = normal(1), np.array([[-1], [-0.5], [0], [0.5], [1]])

    assert estimate(normal(0)[:5] + 1 + offsets, oracle).error > 2 * estimate(normal(0)[:5] + 1, oracle).error


def test_what_whole_oracles_add_to_their_samples_widens_the_error():
    own, offsets = normal(0) + 1, np.array([[-1], [-0.5], [0], [0.5], [1]])

    assert estimate(own, normal(1)[:5] + offsets).error > 1.5 * estimate(own, normal(1)[:5]).error


def test_parents_take_out_the_luck_of_the_models_that_were_run():
    pretrain, oracle = normal(0), normal(1)
    pretrain[:5] += 0.7
    own = pretrain + 0.5 + 0.1 * normal(2)
    real = real_p95(own, oracle)

    assert_near(estimate(own[:5], oracle, pretrain=pretrain), real, widest=0.2)
    assert estimate(own[:5], oracle).value > real + 1


@pytest.mark.parametrize("n_models", [2, 5])
@pytest.mark.parametrize("wrong", [normal(2), normal(2)[:6], 0 * normal(2), np.full((100, N_SAMPLES), np.inf, "f")])
def test_wrong_parents_do_no_harm(wrong, n_models):
    own, oracle = normal(0)[:n_models] + 0.5, normal(1)

    assert estimate(own, oracle, pretrain=wrong).value == pytest.approx(estimate(own, oracle).value, abs=0.1)


@pytest.mark.parametrize("together", [0, 0.7, 1])
@pytest.mark.parametrize("memorised", [0, 2])
def test_a_sequences_tokens_move_together(together, memorised):
    def tokens(seed):
        return together * normal(seed, 200).repeat(10, axis=1) + np.sqrt(1 - together**2) * normal(seed + 2, 2000)

    own, oracle = tokens(0) + memorised * (np.arange(2000) < 200), tokens(1)
    subset = subset_of(2000, np.full(200, 10))
    widest = 1.2 if together == 1 and memorised else 0.8  # a weak effect on 20 sequences, each in effect one sample

    assert_near(estimate(own[:5], oracle[:20], subset=subset), real_p95(own, oracle, length=10), widest=widest)
    floor = estimator_of(oracle[:10], subset=subset).floor
    reruns = [real_p95(tokens(seed), tokens(seed + 1), length=10) for seed in (4, 8, 12)]
    assert floor.value == pytest.approx(np.mean(reruns), abs=0.07)


def test_a_shift_that_a_whole_sequence_shares_is_not_taken_for_noise():
    own, oracle = normal(0, 4000) + 1.5 * (np.arange(4000) < 400), normal(1, 4000)

    found = estimate(own[:4], oracle[:4], subset=subset_of(4000, np.full(100, 40)))

    assert found.value == pytest.approx(real_p95(own, oracle, length=40), abs=0.2)


@pytest.mark.parametrize("n_oracles", [2, 5, 100])
def test_retraining_is_on_the_benchmarks_floor_from_any_oracles(n_oracles):
    assert_near(estimator_of(normal(0)[:n_oracles]).floor, 0.66, widest=0.05)


def test_two_parts_of_someone_elses_ensemble_are_on_the_floor(shared):
    margins = np.load(shared / "data/kronfluence/rte_margins.npy")

    for own, oracle in ((margins[:10], margins[10:30]), (margins[:50], margins[50:])):
        assert estimate(own, oracle).value == pytest.approx(0.66, abs=0.15)


@pytest.mark.parametrize("whole", [0, 1])
def test_a_measured_figure_is_kept_and_its_error_is_that_of_other_seeds(whole):
    reruns = [(normal(seed, 100) + 1 + whole * normal(seed + 20, 1), normal(seed + 40, 100)) for seed in range(20)]
    figures = [real_p95(*pair) for pair in reruns]

    found = [estimate(*pair, measured=figure) for pair, figure in zip(reruns, figures, strict=True)]

    assert [(each.value, each.is_estimate) for each in found] == [(figure, False) for figure in figures]
    assert 0.7 < np.median([each.error for each in found]) / np.std(figures) < 1.6


@pytest.mark.parametrize("own", [0 * normal(0), normal(0) * np.inf, normal(0) * 1e30, normal(0, 1), normal(0, 2)])
def test_a_measured_figure_always_has_an_error(own):
    assert 0 < estimate(own, normal(1, own.shape[1]), measured=1.0).error < 5


def test_it_is_the_same_on_every_run_and_leaves_its_input_alone():
    own, oracle, pretrain = normal(0)[:5], normal(1), normal(2)

    first, second = (estimate(own, oracle, pretrain=pretrain) for _ in range(2))

    assert (first.value, first.error) == (second.value, second.error)
    np.testing.assert_array_equal([oracle, pretrain], [normal(1), normal(2)])


def test_models_past_the_first_hundred_are_not_used():
    own, oracle = normal(0, n_models=150), normal(1)[:20]
    own[100:] += 50

    assert estimate(own, oracle).value == estimate(own[:100], oracle).value


def test_a_large_split_is_estimated_from_a_bounded_part():
    n_samples = 12_000
    own, oracle = normal(0, n_samples) + np.linspace(0, 2, n_samples, dtype=np.float32), normal(1, n_samples)
    subset = subset_of(n_samples)

    assert len(subset_of(10**9).columns) == len(subset.columns) < 3000
    assert_near(estimate(own[:5, subset.columns], oracle[:, subset.columns], subset=subset), real_p95(own, oracle))


def test_reading_only_part_of_a_split_adds_to_the_error():
    own, oracle = normal(0)[:50] + normal(2)[0], normal(1)
    whole = subset_of(N_SAMPLES)

    assert (
        estimate(own, oracle, subset=whole._replace(n_units=10**6)).error
        > 1.3 * estimate(own, oracle, subset=whole).error
    )


def test_a_subset_holds_whole_sequences():
    lengths = np.random.default_rng(0).integers(1, 200, 5000)
    sequence_of = np.repeat(np.arange(5000), lengths)

    subset = subset_of(lengths.sum(), lengths)

    chosen, counts = np.unique(sequence_of[subset.columns], return_counts=True)
    assert counts.tolist() == lengths[chosen].tolist() == subset.lengths.tolist()
    assert len(subset.columns) < 50_000
    assert subset.n_units == 5000


def changed(margins, rows, by):
    margins = margins.copy()
    margins[rows] += by
    return margins


FIVE, ORACLES = normal(0)[:5], normal(1)
BROKEN = {
    "four samples": (FIVE[:, :4], ORACLES[:, :4], Reason.FEW_SAMPLES),
    "a constant": (0 * FIVE, ORACLES, Reason.CONSTANT),
    "copies of one model": (FIVE[[0] * 5], ORACLES, Reason.CONSTANT),
    "copies of one oracle": (FIVE, ORACLES[[0] * 5], Reason.CONSTANT),
    "saturated margins": (FIVE.clip(max=1.5), ORACLES, Reason.CLIPPED),
    "saturated oracles": (FIVE, ORACLES.clip(min=-2), Reason.CLIPPED),
    "margins past 100": (FIVE + 300, ORACLES, Reason.CLIPPED),
    "an infinite model": (changed(FIVE, 2, -np.inf), ORACLES, Reason.CLIPPED),
    "a diverged model": (changed(FIVE, 2, 20 * normal(2)[0]), ORACLES, Reason.OUTLIER),
    "a diverged model of three": (changed(FIVE[:3], 0, -10), ORACLES, Reason.OUTLIER),
    "a diverged model of fifty": (changed(normal(0)[:50], 7, 1e30), ORACLES, Reason.CLIPPED),
    "a diverged oracle": (FIVE, changed(ORACLES, 50, -20), Reason.OUTLIER),
    "two groups": (changed(FIVE, [0, 3], 10), ORACLES, Reason.TWO_GROUPS),
    "two groups of oracles": (FIVE, changed(ORACLES[:20], slice(10), 10), Reason.TWO_GROUPS),
}


@pytest.mark.parametrize("case", BROKEN)
def test_broken_assumptions_give_a_reason_and_no_number(case):
    own, oracle, reason = BROKEN[case]

    assert estimate(own, oracle) is reason


def test_groups_too_near_to_refuse_widen_the_error():
    own = normal(0) + 2 * normal(2)[0] * np.resize(np.float32([1, -1]), (100, 1))

    assert_near(estimate(own[:10], ORACLES), real_p95(own, ORACLES), widest=3)


def test_margins_far_below_the_clip_reach_the_ceiling():
    assert estimate(30 * FIVE - 300, ORACLES).value == pytest.approx(np.log(1e5))


def test_a_real_forget_set_of_ten_has_an_error_that_covers_it():
    own, oracle = (splits_of_mini(name, forget_set=1)[1] for name in ("pretrain", "oracle_1"))

    found = [estimate(own[first : first + 5], oracle[first : first + 5]) for first in range(0, 100, 5)]

    assert sum(abs(each.value - real_p95(own, oracle)) <= 2 * each.error for each in found) >= 17


def figure(value, models=(0, 0), oracles=(0, 0), other=0, n_models=5):
    return Figure(
        value, np.linalg.norm([*models, *oracles, other]), True, n_models, np.array(models), np.array(oracles)
    )


def test_an_average_adds_errors_that_share_models_and_cancels_opposite_ones():
    up, down = figure(1, models=(0.3, -0.4)), figure(3, models=(-0.3, 0.4))

    assert (mean_of([up, up]).value, mean_of([up, up]).error) == (1, 0.5)
    assert (mean_of([up, down]).value, mean_of([up, down]).error) == (2, 0)


def test_an_average_is_measured_only_if_every_part_is():
    measured, estimated = estimate(normal(0), ORACLES, measured=0.66), estimate(FIVE, ORACLES)

    assert not mean_of([measured, measured]).is_estimate
    assert mean_of([measured, estimated]).is_estimate


def test_the_oracles_error_cancels_between_two_methods():
    a, b = figure(1, oracles=(1, -1), other=0.3), figure(2, oracles=(1, -1), models=(0.4, 0))

    assert error_of_gap(a, b) == pytest.approx(0.5)


def test_halving_an_error_takes_four_times_the_models():
    a, b = figure(1, other=0.3), figure(1.51, other=0.4)

    assert models_to_part(a, b) == 20
    assert models_to_part(a, figure(1.51, other=0.2, n_models=100)) == 20
    assert models_to_part(a, figure(1.1, other=0.4)) is None
    assert models_to_part(a, figure(np.nan)) is None


def test_errors_are_averaged_whole_where_the_folds_do_not_match():
    few = Figure(1, 0.2, model_folds=np.array([0.1, -0.1]))
    many = Figure(3, 0.4, model_folds=np.array([0.2, 0, -0.2]))
    assert mean_of([few, many])[:2] == pytest.approx((2, 0.3))
