"""The tests on whole models, against cases worked by hand and their own error rates."""

from itertools import combinations

import numpy as np
import pytest
from junk import narrowed
from mini import mini_array
from scipy import stats

from easydub_store.metrics.figure import degrees_of_freedom, p_of_difference
from easydub_store.metrics.verdicts import Reference, memory_left, p_retrained

ORACLES, RETRAIN, PRETRAIN = (mini_array(name)[:, 1000:] for name in ("oracle_2", "retrain", "pretrain"))


def test_the_p_value_is_exact_over_all_ways_to_part_the_models():
    pool = RETRAIN[:8]
    firsts = [np.isin(range(8), first) for first in combinations(range(8), 3)]
    p_values = [p_retrained([pool[first]], [pool[~first]])[0] for first in firsts]
    assert sorted(p_values) == pytest.approx(np.arange(1, 57) / 56, abs=1.01 / 56)  # two may tie
    assert min(p_values) == 1 / 56


def test_one_model_can_reach_the_least_p_value():
    assert p_retrained([RETRAIN[:1] + 2], [ORACLES])[0] == pytest.approx(1 / 101)


@pytest.mark.parametrize(
    "models",
    [
        RETRAIN[:5] - 0.6,
        narrowed(RETRAIN)[:5],
        narrowed(RETRAIN, 1.4)[:5],
    ],
    ids=["shifted", "narrow", "wide"],
)
def test_five_models_that_differ_in_any_one_way_are_told_apart(models):
    assert p_retrained([models], [ORACLES])[0] <= 0.01 < p_retrained([RETRAIN[:5]], [ORACLES])[0]


def test_models_that_are_each_like_an_oracle_but_too_like_one_another_are_told_apart():
    rng = np.random.default_rng(0)
    oracles, own, shared = (rng.standard_normal((count, 1000), np.float32) for count in (100, 5, 1))
    models = np.sqrt(0.9) * own + np.sqrt(0.1) * shared
    models = np.float32((models - models.mean(axis=1, keepdims=True)) / models.std(axis=1, keepdims=True))
    assert p_retrained([models], [oracles])[0] <= 0.01


def test_a_drop_that_the_seeds_explain_is_no_damage_until_enough_models_show_it():
    seeds = np.linspace(-0.3, 0.3, 20, dtype=np.float32)[:, None] + np.zeros(100, np.float32)
    reference = Reference(seeds, seeds, "easydub")
    assert not reference.is_damaged(seeds[:1])
    assert reference.is_damaged(seeds - 0.3)


def test_a_difference_on_one_split_shows_there_and_in_the_whole():
    whole, (same, shifted) = p_retrained([RETRAIN[:5], RETRAIN[:5] + 1], [ORACLES, ORACLES])
    assert max(whole, shifted) < 0.01 < 0.05 < same


def test_memory_left_and_its_error_equal_a_case_worked_by_hand():
    left = memory_left(np.array([2.0, 4]), np.array([0.0, 2]), np.array([8.0, 10]), noise=0)
    assert left.value == 0.25
    assert left.model_folds == pytest.approx(np.array([0.375 - 0.25, 0.125 - 0.25]) / np.sqrt(2))
    assert left.error == pytest.approx(np.sqrt(1 + 0.75**2 + 0.25**2) / 8)


def test_memory_left_is_undefined_where_pretrain_and_the_oracles_differ_only_by_noise():
    assert memory_left(np.array([1.0]), np.array([0.0, 2]), np.array([1.0, 3]), noise=0) is None
    assert memory_left(np.array([1.0]), np.array([0.0]), np.array([2.0]), noise=1) is None
    assert memory_left(np.array([-1.0]), np.array([0.0]), np.array([2.0]), noise=0.1)[:2] == (-0.5, None)


@pytest.mark.parametrize("n_samples", [3, 10, 250])
@pytest.mark.parametrize("n_oracles", [1, 2, 100])
def test_copies_are_found_among_any_oracles_and_independent_models_are_not(n_samples, n_oracles):
    oracles = ORACLES[:n_oracles, :n_samples]
    reference = Reference(oracles, PRETRAIN[:0, :n_samples], "easydub")
    assert not reference.has_copy_of_oracle(RETRAIN[:, :n_samples])
    assert n_samples == 3 or reference.has_copy_of_oracle(oracles[-1:] + 1)


@pytest.mark.parametrize("freedom", [2, 4, 9, 18])
@pytest.mark.parametrize("t", [0.5, 2, 4])
def test_the_p_value_of_a_difference_is_students(t, freedom):
    assert p_of_difference(-3 * t, 3, freedom) == pytest.approx(2 * stats.t.sf(t, freedom), rel=0.12)


def test_the_degrees_of_freedom_are_welchs_with_at_most_ten_folds():
    assert degrees_of_freedom((1, 2), (5, 100)) == pytest.approx(25 / (1 / 4 + 16 / 9))


def test_with_no_error_any_difference_is_sure():
    assert p_of_difference(0.1, 0, 4) == 0
    assert p_of_difference(0, 0, 4) == 1
