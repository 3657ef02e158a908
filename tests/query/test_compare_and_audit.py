import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve
from trees import SyntheticTree

from easydub_store import StoreError, StoreWarning, build_store, open_store
from easydub_store.metrics import attacks, forgetting_quality, two_sample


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


@pytest.mark.parametrize(("m", "n"), [(1, 9), (7, 7), (30, 47), (100, 200), (600, 600)])
def test_ks_and_wasserstein_agree_with_scipy(m, n):
    rng = np.random.default_rng(0)
    a, b = (
        rng.standard_normal((m, 40), np.float32) + np.linspace(0, 2, 40, dtype="f4"),
        rng.standard_normal((n, 40), np.float32),
    )
    a[:, ::2], b[:, ::2] = a[:, ::2].round(1), b[:, ::2].round(1)
    ks, area = two_sample.ks_and_wasserstein(a, b)
    expected = stats.ks_2samp(a.astype(float), b.astype(float), axis=0, method="exact")
    np.testing.assert_allclose(ks, expected.statistic, atol=1e-12)
    p_values = two_sample.ks_p_values(ks, m, n)
    np.testing.assert_allclose(p_values, expected.pvalue, rtol=1e-7, atol=0.02 * (m > 500))
    np.testing.assert_allclose(
        area, [stats.wasserstein_distance(u, o) for u, o in zip(a.T, b.T, strict=True)], rtol=1e-9
    )
    share = two_sample.share_significant(*np.unique(p_values, return_counts=True))
    assert share == (stats.false_discovery_control(p_values) <= 0.05).mean()


def test_roc_figures_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    positives, negatives = (rng.standard_normal(3000) + 1).round(1), rng.standard_normal(5000).round(1)
    roc, truth, scores = attacks.Roc.of(positives, negatives), np.arange(8000) < 3000, np.append(positives, negatives)
    fpr, tpr, _ = roc_curve(truth, scores, drop_intermediate=False)
    assert (roc.auc, roc.tpr_below(0.001)) == pytest.approx((roc_auc_score(truth, scores), tpr[fpr < 0.001][-1]))


def column(*values):
    return np.array(values, np.float32)[:, None]


def test_the_attacks_on_hand_worked_cases():
    # Held out, 9 and 11 lie near the rest; 0 lies 10 deviations from them, and at the oracles' mean.
    assert attacks.held_out_hit_rate(column(0, 9, 11), column(-1, 1)) == pytest.approx([2 / 3])
    # IN has median 4 and deviation 1, OUT median 0 and deviation 2. At 3: -1/2 + 9/8 + ln 2.
    online, offline = attacks.lira_scores(column(3), column(3, 5), column(-2, 2))
    assert (online[0, 0], offline[0, 0]) == pytest.approx((0.625 + math.log(2), 1.125 + math.log(2 * math.tau**0.5)))
    # With divisor n - 1 the variances are 2 and 8: -1/4 + 9/16 + ln 2.
    assert attacks.single_model_log_ratio(column(3), column(3, 5), column(-2, 2))[0, 0] == pytest.approx(
        0.3125 + math.log(2)
    )


def test_forgetting_quality_on_hand_worked_cases():
    def epsilon(u, o):
        return forgetting_quality.epsilons(column(*u), column(*o))[0]

    assert epsilon([0, 1, 2], [5, 6, 7]) == 50, "a threshold separates them"
    assert epsilon([3, 3, 3], [0, 3, 7]) == 50, "one range is under 1% of the other"
    assert epsilon([0, 10, 20, 30], [0, 10, 20, 30]) == 0
    # A threshold between 10 and 20 errs on one model in four on each side; every sharper attack has a rate of 0.
    assert epsilon([0, 20, 30, 41], [-1, 5, 10, 40]) == pytest.approx(math.log((1 - 1e-5 - 0.25) / 0.25))
    assert forgetting_quality.points(np.array([0.49, 0.5, 1.2, 4.9, 5]), 100).tolist() == [1, 0.5, 0.25, 2**-9, 0]


def test_an_audit_tells_methods_apart_and_matches_its_per_sample_values(methods_path):
    store = open_store(methods_path)
    table = store.audit("all", 2, n_models=50).to_pandas().set_index(["method", "split", "metric"]).sort_index()
    assert not table.oracle_value.isna().any()
    good, bad = table.loc["retrain", "forget"], table.loc["ascent", "forget"]
    assert (good.value - good.oracle_value).abs().max() < 0.06
    for metric in (
        "ks",
        "ks_significant",
        "ulira_fixed_accuracy",
        "ulira_single_tpr",
        "lira_online_auc",
        "lira_offline_auc",
    ):
        assert bad.value[metric] > bad.oracle_value[metric] + 0.3
    assert bad.value["forgetting_quality"] < bad.oracle_value["forgetting_quality"] / 3

    samples = store.sql("FROM audit_of('pretrain', 2, n_models := 50) WHERE split = 'forget'").df()
    views = [store.margins(method, 2, "forget")[:50] for method in ("pretrain", "oracle")]
    np.testing.assert_allclose(
        samples.ks, stats.ks_2samp(*(np.asarray(view, float) for view in views), axis=0).statistic
    )
    labels = store.sql("SELECT label FROM samples").fetchnumpy()["label"][samples.sample_id]
    seen, unseen = (
        (np.asarray(store.logits(m, 2, "forget")[:50]).argmax(-1) == labels).mean(0) for m in ("pretrain", "oracle")
    )
    np.testing.assert_allclose(samples.memorisation, seen - unseen)
    for metric in ("ks", "wasserstein", "ulira_fixed_tpr", "accuracy", "memorisation"):
        assert table.value["pretrain", "forget", metric] == pytest.approx(samples[metric].mean())


@pytest.mark.filterwarnings("ignore:.*(does not follow|Flagged)")
def test_real_models_get_their_stated_accuracy(shared, tmp_path, path):
    tree = SyntheticTree(tmp_path / "tree", n_models=2, n_val=10_000, n_classes=10, logits=False)
    store = build_store(
        tree.root, path, labels=np.append(tree.labels[:60], np.load(shared / "data/cifar10/test_labels.npy"))
    )
    store.add(shared / "data/logits/resnet50_test_logits.npy", "resnet50", 1)
    with pytest.warns(StoreWarning, match="probabilities, not logits"):
        store.add(shared / "data/logits/cleanlab_test_probs.npy", "cleanlab", 1)
    rows = store.audit(["resnet50", "cleanlab"]).to_pylist()
    assert [row["value"] for row in rows if row["metric"] == "accuracy"] == pytest.approx([0.9502, 0.9294])
