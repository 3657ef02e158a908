import numpy as np
import pytest
from trees import SyntheticTree

from easydub_store import StoreError, build_store, open_store


@pytest.mark.parametrize(("method", "is_told"), [("retrain", False), ("finetune", True), ("ascent", True)])
def test_only_retraining_passes_for_retraining(run, methods_path, method, is_told):
    rows = run.rows("compare", methods_path, method, "oracle", "--forget-set", 2, "--permutations", 199)
    assert [row["split"] for row in rows] == ["retain", "forget", "val"]
    assert all(row["p_value"] <= 0.02 if is_told else row["p_value"] > 0.05 for row in rows)
    assert all(
        (row["p95"] > row["floor_high"]) == is_told for row in run.rows("klom", methods_path, "--method", method)
    )


def test_the_difference_is_that_of_the_scores_and_the_seed_fixes_p(methods_path):
    store = open_store(methods_path)
    options = {"n_models": 40, "permutations": 50, "statistic": "mean"}
    table = store.compare("finetune", "ascent", 2, **options)
    a, b = (store.klom(method, n_models=40).summary["mean"].to_numpy() for method in ("finetune", "ascent"))
    np.testing.assert_allclose(table["difference"], a - b)
    assert table.equals(store.compare("finetune", "ascent", 2, **options))
    assert not table.equals(store.compare("finetune", "ascent", 2, seed=1, **options))
    for arguments in (("oracle", "ascent"), ("ascent", "ascent")):
        with pytest.raises(StoreError, match="two different"):
            store.compare(*arguments, 2)


@pytest.mark.filterwarnings("ignore::easydub_store.StoreWarning")
@pytest.mark.slow
@pytest.mark.parametrize("paired", [False, True])
def test_identical_methods_with_shared_offsets_are_rejected_at_about_the_level(tmp_path, paired):
    tree = SyntheticTree(tmp_path / "tree", n_models=30, n_val=100, logits=False)
    store, rng, n_trials = build_store(tree.root, f"memory://{tmp_path.name}"), np.random.default_rng(0), 150
    shape = (n_trials, 30, 100)
    origin = tree.margins[1][:, 60:].mean(0) + paired * rng.standard_normal(shape)
    for name in "ab":
        offsets = 0.5 * rng.standard_normal((n_trials, 30, 1))
        store.add({"margins_val": origin + offsets + rng.standard_normal(shape)}, name, 1)
    tests = (
        store.compare("a", "b", 1, epoch_a=k, epoch_b=k, permutations=39, seed=k, paired=paired)
        for k in range(n_trials)
    )
    p_values = np.array([test["p_value"][0].as_py() for test in tests])
    assert 2 <= (p_values <= 0.05).sum() <= 15
    assert p_values.mean() == pytest.approx(0.5, abs=0.08)
