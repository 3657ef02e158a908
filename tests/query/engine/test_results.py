import math
import tempfile

import numpy as np
import pytest

from easydub_store import StoreError
from easydub_store.query.engine import executors, results
from easydub_store.query.engine.executors import LocalExecutor, ResultBlock, Spill
from easydub_store.query.engine.results import GroupKey, Results, on_first_units
from easydub_store.query.engine.tasks import Job
from easydub_store.query.engine.units import Sequences, SplitRange, Units

PERCENTS = (0, 5, 50, 82.51, 95, 100)


def results_of(values, n_ranked, n_blocks):
    units, keep, samples = Units(None), Spill().keep, SplitRange("val", 1, range(0))
    blocks = [ResultBlock(samples, keep(each), len(values)) for each in np.array_split(values, n_blocks, axis=1)]
    job = Job((), 1, ("val",), None, len(values), n_ranked, PERCENTS)
    return Results(units, [job], LocalExecutor(units, [{(0, "val"): [block]} for block in blocks]))


def summary_of(*arguments):
    return results_of(*arguments).summary(0, "val")


@pytest.fixture(params=["sorted", "searched"], autouse=True)
def size(request, monkeypatch):
    if request.param == "searched":
        monkeypatch.setattr(results, "_MOST_SORTED", 5)
        monkeypatch.setattr(executors, "MEMORY_BUDGET", 0)


def test_percentiles_are_exact_on_ties_neighbours_and_any_scale():
    rng = np.random.default_rng(0)
    tied = np.concatenate([rng.random(3000) ** 20, np.full(700, 11.5), np.zeros(300)])
    neighbours = 3 + rng.integers(9, size=4000) * 2.0**-51
    values = rng.permuted([tied, neighbours, 1e6 * rng.standard_normal(4000), np.zeros(4000)], axis=1)
    found = summary_of(values, 4, 9).percentiles
    np.testing.assert_allclose(found, np.percentile(values, PERCENTS, axis=1).T, rtol=1e-15, atol=0)


def test_a_mean_does_not_depend_on_where_the_blocks_were_cut():
    values = 11 * np.random.default_rng(1).random((3, 5000))
    first, second = (summary_of(values, 0, n_blocks).means.tolist() for n_blocks in (1, 37))
    assert first == second == pytest.approx([math.fsum(row) / 5000 for row in values], rel=1e-15)


def test_undefined_values_are_counted_and_left_out():
    values = np.array([[np.nan, 0, 2, 4], [np.nan] * 4, [np.inf, 1, 1, 1], [0, 0, 0, 0]]).repeat(30, axis=1)
    found = summary_of(values, 0, 7)
    np.testing.assert_array_equal(found.means, [2, np.nan, np.inf, 0])
    assert (found.n_units, found.n_defined.tolist(), found.n_nonzero.tolist()) == (
        120,
        [90, 0, 120, 120],
        [60, 0, 120, 0],
    )


def test_a_sequences_mean_leaves_out_its_undefined_tokens():
    sequences = Sequences(np.arange(3), np.array([3, 1, 2]), slice(None))
    np.testing.assert_array_equal(sequences.means(np.array([[1, np.nan, 3, np.nan, 4, 6]])), [[2, np.nan, 5]])


def test_a_spill_that_fails_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(executors, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(StoreError, match="Point TMPDIR at a larger disk"):
        summary_of(np.ones((1, 5)), 0, 1)


def test_a_function_gets_exactly_the_first_units_across_blocks():
    values = np.arange(60.0).reshape(2, 30)
    first = on_first_units(GroupKey(0, "val"), range(1, 2), 11, np.ndarray.tolist)
    assert results_of(values, 0, 7).aggregate([first]) == [[values[1, :11].tolist()]]
