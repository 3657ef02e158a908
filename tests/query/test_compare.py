from itertools import combinations

import numpy as np
import pytest
from trees import SyntheticTree

from easydub_store import StoreError, build_store, create_store, klom, open_store


@pytest.mark.parametrize(("method", "is_told"), [("retrain", False), ("finetune", True), ("ascent", True)])
def test_only_retraining_passes_for_retraining(run, methods_path, method, is_told):
    rows = run.rows("compare", methods_path, method, "oracle", "--forget-set", 2, "--permutations", 199)
    assert [row["split"] for row in rows] == ["retain", "forget", "val", "average"]
    assert all(row["p_value"] <= 0.02 if is_told else row["p_value"] > 0.05 for row in rows)
    [in_table] = (row for row in run.rows("table", methods_path, "--method", method) if row["method"] == method)
    assert {rows[-1]["p_value"], *(row["p_retrained"] for row in rows)} == {in_table["p_retrained"]}
    assert all(
        (row["p95"] > row["floor_high"]) == is_told for row in run.rows("klom", methods_path, "--method", method)
    )


def test_the_difference_is_that_of_the_scores_and_the_seed_fixes_p(methods_path):
    store = open_store(methods_path)
    options = {"n_models": 40, "permutations": 50, "statistic": "mean"}
    table = store.compare("finetune", "ascent", 2, **options)
    a, b = (store.klom(method, n_models=40).summary["mean"].to_numpy() for method in ("finetune", "ascent"))
    np.testing.assert_allclose(table["difference"][:3], a - b)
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


def exact_p_value(pooled, oracles, paired):
    """The share of all ways to part six models in two that give a difference as large as the true one."""

    def difference(first):
        a, b = (klom(unlearned=pooled[side], oracle=oracles).mean() for side in (first, ~first))
        return abs(a - b)

    ways = [np.isin(range(6), first) for first in combinations(range(6), 3)]
    ways = [first for first in ways if not paired or (first[:3] != first[3:]).all()]
    return np.mean([difference(first) >= difference(ways[0]) - 1e-12 for first in ways])


@pytest.mark.filterwarnings("ignore::easydub_store.StoreWarning")
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("split", ["forget", "val"])
def test_the_p_value_is_that_of_an_exact_enumeration(methods_path, split, paired):
    store = open_store(methods_path)
    a, b, oracles = (np.asarray(store.margins(name, 2, split)) for name in ("finetune", "ascent", "oracle"))
    options = {"n_models": 3, "n_oracles": 20, "statistic": "mean", "paired": paired, "permutations": 4000}
    [p_value] = store.compare("finetune", "ascent", 2, split, **options)["p_value"].to_pylist()
    assert p_value == pytest.approx(exact_p_value(np.vstack([a[:3], b[:3]]), oracles[:20], paired), abs=0.025)


@pytest.mark.parametrize("b", ["retrain", "oracle"])
def test_the_observed_order_counts_as_one_of_the_permutations(methods_path, b):
    table = open_store(methods_path).compare("ascent", b, 2, "forget", n_models=30, permutations=19)
    assert table["p_value"].to_pylist() == [1 / 20]


@pytest.fixture(scope="module")
def relatives(tmp_path_factory):
    """Synthetic methods whose runs differ far more than the methods do, but alike for one id."""
    store, rng = create_store(tmp_path_factory.mktemp("relatives") / "s.store", 400, 200), np.random.default_rng(0)
    store.add_forget_set(range(200))
    usual, luck = rng.normal(5, 3, 600), rng.normal(0, 0.4, (12, 1))
    runs = usual + luck + rng.standard_normal((12, 600))
    store.add(usual + rng.standard_normal((40, 600)), "oracle", 1)
    store.add(usual + 3 + rng.standard_normal((12, 600)), "pretrain")
    for name, margins in {"near": runs[:10] + 1, "twin": runs[:10] + 1, "far": runs + 1.4}.items():
        store.add(margins, name, 1)
    return store


def test_the_last_row_is_paired_too(relatives):
    apart, paired = (relatives.compare("near", "far", 1, paired=each, permutations=9) for each in (False, True))
    apart, paired = apart.to_pylist()[-1], paired.to_pylist()[-1]
    assert (apart["paired"], paired["paired"]) == (False, True)
    assert paired["p_value"] < 0.05 < apart["p_value"]
    [far] = (row for row in relatives.table("far", n_models=10).to_pylist() if row["method"] == "far")
    assert paired["b"] == pytest.approx(far["average_p95_at_100"])
    assert relatives.compare("near", "pretrain", 1, paired=True, permutations=9)["paired"][-1].as_py() is False


@pytest.mark.parametrize("paired", [False, True])
def test_the_same_models_under_two_names_do_not_differ(relatives, paired):
    table = relatives.compare("near", "twin", 1, paired=paired, permutations=9)
    assert (table["difference"].to_pylist(), table["p_value"].to_pylist()) == ([0] * 4, [1] * 4)
    near, twin = relatives.table(["near", "twin"]).to_pylist()[:2]
    assert (near["rank"], near["tied_with_best"], near["warnings"]) == (1, True, "")
    assert twin == near | {"method": "twin", "family": "twin"}


def test_methods_with_nothing_in_common_are_refused(store, tree):
    models = tree.margins[None][:3]
    store.add(models[:, tree.forget[1]], "on forget", 1, "forget")
    store.add(models[:, tree.n_train :], "on val", 1, "val")
    with pytest.raises(StoreError, match="share none of the splits"):
        store.compare("on forget", "on val", 1)
    with pytest.raises(StoreError, match="no model pairs with one"):
        store.compare("on val", "oracle", 1, paired=True)
