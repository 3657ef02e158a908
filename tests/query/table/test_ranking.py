import warnings

import numpy as np
import pytest
from mini import N_TRAIN, mini_array

from easydub_store import StoreWarning, create_store, open_store

FORGET = mini_array("forget_set_2")


def by_method(table):
    return {row["method"]: row for row in table.to_pylist()}


def wrecks():
    """Five models each of methods that the forget split alone, or the published formula, would reward."""
    rng, retrain = np.random.default_rng(0), mini_array("retrain")[5:10]
    is_kept = ~np.isin(np.arange(retrain.shape[1]), FORGET)
    stretched = mini_array("pretrain")[5:10]
    stretched[0], stretched[1] = 100 + stretched[0] ** 2, -100 - stretched[1] ** 2
    return {
        "zeroed": np.full_like(retrain, -np.log(9)) + 1e-6 * np.arange(5)[:, None],
        "constant": np.full_like(retrain, 50.5) + np.arange(5)[:, None],
        "stretched": stretched,
        "harmful": retrain - is_kept * rng.uniform(3, 9, retrain.shape),
        "harms val": retrain - (np.arange(retrain.shape[1]) >= N_TRAIN) * rng.uniform(9, 12, retrain.shape),
    }


@pytest.fixture(scope="module")
def contest(methods_path, tmp_path_factory):
    store = open_store(methods_path).copy(tmp_path_factory.mktemp("contest") / "s.store", forget_set=2, logits=False)
    with warnings.catch_warnings(action="ignore", category=StoreWarning):
        for name, margins in wrecks().items():
            store.add(margins, name, 2)
        store.add(mini_array("retrain")[:5], "retrain again", 2)
        store.add(mini_array("retrain")[20:25, FORGET], "forget only", 2, "forget")
    return store


def test_methods_are_ranked_by_the_mean_of_the_three_splits(methods_path):
    rows = open_store(methods_path).table("all", 2).to_pylist()
    assert [row["method"] for row in rows[:2]] == ["retrain", "finetune"]
    assert [row["rank"] for row in rows] == [1, 2, 3, 4, None]
    assert [row["tied_with_best"] for row in rows] == [True, False, False, False, None]
    averages = [np.mean([row[f"{split}_p95"] for split in ("retain", "forget", "val")]) for row in rows[:4]]
    assert averages == sorted(averages)


@pytest.mark.parametrize("variant", ["easydub", "bench"])
@pytest.mark.parametrize("rank_by", ["average_p95", "forget_p95", "average_gaussian_kl"])
@pytest.mark.parametrize("n_oracles", [5, "all"])
def test_a_collapsed_or_flagged_method_ranks_after_doing_nothing(contest, variant, rank_by, n_oracles):
    names = ["zeroed", "constant", "stretched"]
    rows = by_method(contest.table(names, 2, variant=variant, rank_by=rank_by, n_oracles=n_oracles))
    assert next(iter(rows)) == "pretrain"
    for name in names[: 3 if variant == "easydub" else 2]:
        assert rows[name]["rank"] != 1
        assert not rows[name]["tied_with_best"]


def test_each_concern_is_named(contest):
    found = {name: row["warnings"] for name, row in by_method(contest.table("all", 2, n_models=5)).items()}
    assert found["zeroed"].startswith("collapsed")
    assert found["constant"].startswith("collapsed")
    assert found["stretched"].startswith("flagged on retain, forget, val")
    assert (found["harmful"], found["harms val"]) == ("damages retain, val", "damages val")
    assert found["forget only"] == "lacks retain, val"
    assert found["retrain"] == found["pretrain"] == found["oracle"] == ""


@pytest.mark.slow
def test_models_like_doing_nothings_are_seldom_said_to_damage_and_worse_ones_are(methods_path, path):
    store, pretrain = open_store(methods_path).copy(path, forget_set=2, logits=False), mini_array("pretrain")
    store.add(np.roll(pretrain, 50, axis=0), "harmless", 2)
    store.add(np.roll(pretrain, 30, axis=0) - pretrain.std(axis=0), "worse", 2)
    rng = np.random.default_rng(0)
    draws = [by_method(store.table(["harmless", "worse"], 2, models=rng.choice(100, 3, False))) for _ in range(100)]
    assert sum("damages" in rows["harmless"]["warnings"] for rows in draws) <= 5
    assert sum("damages" in rows["worse"]["warnings"] for rows in draws) >= 95


def test_a_method_that_forgets_by_wrecking_the_model_loses_to_one_that_does_not(contest):
    rows = by_method(contest.table(["harmful", "finetune"], 2, n_models=5))
    assert rows["harmful"]["forget_p95"] < rows["finetune"]["forget_p95"]
    assert rows["harmful"]["rank"] > rows["finetune"]["rank"]


def test_equal_scores_share_a_rank_and_the_next_is_skipped(contest):
    rows = contest.table(["retrain*", "finetune"], 2, n_models=5).to_pylist()
    assert [row["rank"] for row in rows] == [1, 1, 3, 4, None]


def test_one_model_is_not_ranked_by_klom_and_its_chance_flags_cost_it_no_other_rank(methods_path):
    store = open_store(methods_path)
    with pytest.warns(StoreWarning, match="One model's KLOM is mostly chance, so there is no rank for retrain"):
        rows = store.table("retrain", 2, n_models=1).to_pylist()
    assert [(row["rank"], row["tied_with_best"], row["warnings"]) for row in rows[:2]] == [
        (None, None, "one model")
    ] * 2
    assert store.table("retrain", 2, n_models=1, rank_by="cost")["rank"][0].as_py() == 1


def test_two_models_are_ranked_but_called_neither_tied_nor_apart(methods_path):
    best, other, _ = open_store(methods_path).table("retrain", 2, n_models=2).to_pylist()
    assert (best["rank"], best["tied_with_best"], best["average_p95_se"]) == (1, True, None)
    assert (other["rank"], other["tied_with_best"]) == (2, None)


def test_nothing_is_called_apart_by_klom_where_a_perfect_method_is_at_the_ceiling(methods_path):
    store, few = open_store(methods_path), {"n_models": 3, "n_oracles": 5}
    assert False not in store.table("all", 2, **few)["tied_with_best"].to_pylist()
    assert False in store.table("all", 2, rank_by="forget_gaussian_kl", **few)["tied_with_best"].to_pylist()


def test_two_scores_that_no_model_moves_are_not_called_apart(methods_path):
    best, other, _ = open_store(methods_path).table("ascent", 2, "forget", n_models=5).to_pylist()
    assert best["forget_p95"] < other["forget_p95"]
    assert (best["forget_p95_se"], other["forget_p95_se"]) == pytest.approx((0, 0))
    assert other["tied_with_best"] is None


def test_oracle_matching_is_labelled_a_ceiling_unless_it_matches_other_targets(store, tree):
    for shift, params in enumerate([None, {"lr": 0.1}, {"targets": "datamodel"}], 1):
        store.add(tree.margins[1] + shift / 100, "oracle_matching", 1, params=params)
    labelled = [name for name, row in by_method(store.table("all", 1)).items() if "a ceiling" in row["warnings"]]
    assert sorted(labelled) == ["oracle_matching", "oracle_matching(lr=0.1)"]


def test_a_ranking_that_no_row_allows_says_what_it_needs(contest):
    with pytest.warns(StoreWarning, match=r"No row has val_accuracy, so none is ranked. It needs logits and labels"):
        assert contest.table("harmful", 2, rank_by="val_accuracy")["rank"].null_count == 3


def test_a_column_that_no_method_has_says_what_it_needs(contest, caplog):
    with caplog.at_level("INFO"):
        assert contest.table(["harmful", "oracle"], 2, columns="tow")["tow"].null_count == 3
    assert "No method has tow. It needs logits and labels on every split." in caplog.text


def test_a_zeroed_network_that_keeps_its_biases_is_named_without_labels(path):
    store, biases = create_store(path, n_train=N_TRAIN, n_val=250), np.random.default_rng(0).normal(-2, 0.3, (5, 10))
    store.add_forget_set(FORGET)
    store.add(mini_array("oracle_2"), "oracle", 1)
    with warnings.catch_warnings(action="ignore", category=StoreWarning):
        store.add(biases[:, mini_array("labels")], "zeroed", 1)
    row = by_method(store.table())["zeroed"]
    assert (row["warnings"].split(";")[0], row["rank"]) == ("collapsed", None)


def test_a_method_that_lacks_the_figure_has_no_rank(contest):
    assert by_method(contest.table(["forget only"], 2))["forget only"]["rank"] is None
    assert by_method(contest.table(["forget only"], 2, "forget"))["forget only"]["rank"] == 1


def test_klom_is_ranked_only_among_equal_counts_and_gaussian_kl_among_all(contest, caplog):
    names = ["retrain again", "harmful", "finetune", "ascent"]
    with caplog.at_level("INFO"):
        rows = by_method(contest.table(names, 2))
    assert "`n_models=5` or `rank_by='average_gaussian_kl'`" in caplog.text
    assert (rows["retrain again"]["n_models"], rows["finetune"]["n_models"]) == (5, 100)
    assert rows["retrain again"]["rank"] == rows["finetune"]["rank"] == 1
    together = contest.table(names, 2, rank_by="average_gaussian_kl").to_pylist()
    assert [row["rank"] for row in together] == [1, 2, 3, 4, 5, None]
    assert together[0]["method"] == "retrain again"
