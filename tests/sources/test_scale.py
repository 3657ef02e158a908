"""What reading costs does not grow with the samples that are not wanted, and a large file is not copied."""

import tracemalloc

import numpy as np
import pytest

from easydub_store import StoreError, create_store, open_store
from easydub_store._base.limits import MIB
from easydub_store.storage.snapshot import Snapshot

pytestmark = pytest.mark.filterwarnings("ignore:Against only", "ignore:Flagged")


def peak_of(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_forget_split_costs_nothing_for_two_billion_other_samples(path):
    store = create_store(path, n_train=1_999_999_000, n_val=1000)
    ids, margins = [1_999_000_000, 7, 123_456_789], np.float32([[0.5, 1.5, 2.5], [3.5, 4.5, 5.5]])
    [view], peak = peak_of(lambda: store.add(margins, "mine", store.add_forget_set(ids), dry_run=True))
    np.testing.assert_array_equal(view.sel(sample_id=ids), margins)
    assert peak < 100 * MIB


@pytest.mark.slow
def test_a_large_file_is_mapped_and_still_checked_to_its_end(path, tmp_path):
    store, file = create_store(path, n_train=4_000_000, n_val=0), tmp_path / "m.npy"
    margins = np.random.default_rng(0).random((4, 4_000_000), np.float32) * 9
    np.save(file, margins)
    _, peak = peak_of(lambda: store.add(file, "pretrain", dry_run=True))
    assert peak < margins.nbytes / 4
    margins[3, -2] = np.nan
    np.save(file, margins)
    with pytest.raises(StoreError, match="NaN for model 3 and sample 3999998"):
        store.add(file, "pretrain")


def test_scores_do_not_change_with_the_array_that_they_came_from(known):
    margins = known.margins + 0.5
    scores, expected = known.store.score(margins, 2), known.store.score(margins, 2).per_sample
    margins[:] = 0
    assert scores.per_sample.equals(expected)


def test_a_sweep_reads_the_references_once(store, tree, path, monkeypatch):
    store.add(tree.margins[1], "mine", 1, params={"lr": 0.1})
    monkeypatch.setattr(Snapshot, "read", None)
    store.add(tree.margins[1], "mine", 1, params={"lr": 0.2, "depth": 3})
    assert open_store(path).info()["method"].to_pylist()[-2:] == ["mine(depth=3, lr=0.2)", "mine(lr=0.1)"]
