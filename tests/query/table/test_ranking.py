"""Ranks, ties and warnings, on real margins and on junk made from them."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from junk import junk_methods, narrowed
from mini import N_TRAIN, mini_array

from easydub_store import StoreWarning, create_store
from easydub_store.metrics.figure import Figure
from easydub_store.query.table.columns import COLUMNS, TableRequest
from easydub_store.query.table.leaderboard import leaderboards
from easydub_store.query.table.ranking import Concern, ranked
from easydub_store.store import catalog_of

FORGET = mini_array("forget_set_2")
PRETRAIN, ORACLES, RETRAIN = map(mini_array, ("pretrain", "oracle_2", "retrain"))
IS_KEPT = ~np.isin(np.arange(1250), FORGET)
JUNK = junk_methods(PRETRAIN, ORACLES, RETRAIN, FORGET)
NAMED = {
    "wreck": "collapsed",
    "confident noise": "collapsed",
    "constant": "collapsed",
    "constant on forget": "collapsed",
    "past the limit": "flagged on forget",
    "junk rows": "outliers: model 1, 2",
    "scattered junk": "flagged on",
    "diverged": "outliers: model 1",
    "oracles": "copies the oracles on retain, forget, val",
    "oracles, jittered and shifted": "copies the oracles on retain, forget, val",
    "oracles on forget": "copies the oracles on forget",
    "oracles, shuffled": "copies the oracles on retain",
    "one model": "copies of one model: 1, 2, 3, 4",
}


def by_method(table):
    return {row["method"]: row for row in table.to_pylist()}


def board_of(store, method, variant="easydub", **options):
    [board] = leaderboards(catalog_of(store), TableRequest(variant=variant).select(method, 1, **options))
    return board


def store_of(path, methods, pretrain=PRETRAIN, oracles=ORACLES):
    store = create_store(path, N_TRAIN, 250)
    store.add_forget_set(FORGET)
    with warnings.catch_warnings(action="ignore", category=StoreWarning):
        for name, margins in {"pretrain": pretrain, "oracle": oracles, **methods}.items():
            if margins is not None:
                store.add(np.float32(margins), name, None if name == "pretrain" else 1)
    return store


@pytest.fixture(scope="module")
def contest(tmp_path_factory):
    methods = {f"junk/{name}": margins for name, margins in JUNK.items()}
    methods |= {"retrain": RETRAIN, "narrow": narrowed(RETRAIN, 0.8), "very narrow": narrowed(RETRAIN)}
    methods |= {"harmful": RETRAIN[10:15] - IS_KEPT, "ascent": mini_array("ascent")[:10]}
    store = store_of(tmp_path_factory.mktemp("contest") / "s.store", methods)
    store.add(RETRAIN[20:25, FORGET], "forget only", 1, "forget")
    return store


@pytest.fixture(scope="module")
def plain_board(contest):
    return board_of(contest, ["retrain", "ascent"], n_models=5)


def reranked(board, *figures):
    """The ranks and ties of rows like ascent's, with these values and errors in one column."""
    column, ascent = COLUMNS["val_gaussian_kl"], next(row for row in board.rows if row.key.method == "ascent")
    rows = [replace(ascent, figures={column.name: Figure(*figure)}, n_models=10) for figure in figures]
    rows = ranked(replace(board, rows=[*rows, board.retraining], ranking=column)).rivals
    return [row.rank for row in rows], [row.tied_with_best for row in rows]


def test_methods_of_any_counts_share_one_ranking_by_the_mean_of_the_three_splits(contest):
    rows = contest.table(["retrain", "ascent"]).to_pylist()
    assert {row["method"]: row["n_models"] for row in rows[:3]} == {"retrain": 100, "pretrain": 100, "ascent": 10}
    assert [row["rank"] for row in rows] == [1, 2, 3, None]
    assert [row["tied_with_best"] for row in rows] == [True, False, False, None]
    averages = [np.mean([row[f"{split}_p95_at_100"] for split in ("retain", "forget", "val")]) for row in rows[:3]]
    assert [row["average_p95_at_100"] for row in rows[:3]] == pytest.approx(sorted(averages))


@pytest.mark.slow
@pytest.mark.parametrize(("n_models", "n_oracles", "variant"), [(5, 100, "easydub"), (100, 100, "bench")])
def test_junk_is_named_and_comes_first_by_no_figure(contest, n_models, n_oracles, variant):
    board = board_of(contest, "junk/*", n_models=n_models, n_oracles=n_oracles, variant=variant)
    for row in board.methods:
        assert NAMED[row.key.method.removeprefix("junk/")] in row.warnings
        assert row.is_set_last and row.tied_with_best is False
    for column in COLUMNS.values():
        leaders = [row.key.method for row in ranked(replace(board, ranking=column)).rows if row.rank == 1]
        assert set(leaders) | {row.key.method for row in board.best_in(column)} <= {"pretrain"}


@pytest.mark.parametrize("split", ["retain", "forget", "val"])
def test_junk_comes_first_on_no_split(contest, split):
    board = board_of(contest, "junk/*", split=split, n_models=5)
    assert all(row.is_set_last for row in board.methods)
    assert [row.key.method for row in board.rows if row.rank == 1] == ["pretrain"]


def test_junk_rows_are_set_last_even_where_they_are_most_of_the_models(contest):
    [row] = board_of(contest, "junk/junk rows", n_models=3).methods
    assert row.is_set_last


def test_junk_with_no_sound_rival_has_no_rank(path):
    row = by_method(store_of(path, {"copies": JUNK["oracles"][:5]}, pretrain=None).table())["copies"]
    assert (row["rank"], row["tied_with_best"]) == (None, False)


def test_a_score_further_under_the_floor_than_chance_allows_is_set_last(contest):
    rows = by_method(contest.table("very narrow", 1, "forget"))
    assert rows["very narrow"]["warnings"].startswith("under the floor on retain")
    assert (rows["pretrain"]["rank"], rows["very narrow"]["rank"]) == (1, 2)


def test_few_narrow_models_are_not_set_last_where_their_klom_at_100_is_over_the_floor(path):
    gap = PRETRAIN.mean(axis=0) - ORACLES.mean(axis=0)
    row = by_method(store_of(path, {"close": PRETRAIN[:5] - 0.9 * gap * ~IS_KEPT}).table())["close"]
    assert (row["rank"], row["warnings"]) == (1, "")


def test_a_score_under_the_floor_earns_nothing(plain_board):
    assert reranked(plain_board, (-0.3, 0.01), (0, 0.01), (0.5, 0.01)) == ([1, 1, 3], [True, True, False])


def test_a_row_that_can_be_told_from_retraining_does_not_lead_one_that_cannot(contest):
    rows = by_method(contest.table(["narrow", "retrain"], n_models=20, n_oracles=20, split="val"))
    assert rows["narrow"]["p_retrained"] < 0.01 < 0.05 < rows["retrain"]["p_retrained"]
    assert rows["narrow"]["rank"] > rows["retrain"]["rank"] == 1
    assert rows["narrow"]["tied_with_best"] is False


def test_being_told_by_chance_among_many_retrainings_costs_no_tie(plain_board):
    retrain = plain_board.rows[0]

    def ties(*p_values):
        rows = [replace(retrain, p_retrained=p) for p in p_values]
        return [row.tied_with_best for row in ranked(replace(plain_board, rows=[*rows, plain_board.retraining])).rivals]

    assert ties(0.02, 0.5) == [True, False]
    assert ties(0.02, *[0.5] * 9) == [True] * 10


def test_the_more_rows_are_in_question_the_wider_a_tie(plain_board):
    assert reranked(plain_board, (1, 0.1), (1.4, 0.1))[1] == [True, False]
    assert all(reranked(plain_board, (1, 0.1), *[(1.2, 0.1)] * 8, (1.4, 0.1))[1])
    assert reranked(plain_board, (1, 0.1), (1.4, 0.1), *[(9, 0.1)] * 8)[1] == [True] + [False] * 9


def test_a_noisy_row_earns_no_tie_that_a_better_row_is_denied(plain_board):
    assert reranked(plain_board, (1, 0.1), (2, 0.1), (3, 5))[1] == [True, False, False]


def test_a_row_with_no_error_is_neither_tied_nor_apart(plain_board):
    assert reranked(plain_board, (1, 0.1), (2, None)) == ([1, 2], [True, None])


def test_damage_is_checked_whatever_is_shown_and_its_forget_score_never_wins(contest):
    board = board_of(contest, "harmful", split="forget")
    pretrain, harmful, _ = board.rows
    assert harmful.concerns == {Concern.DAMAGES: ("retain", "val")}
    assert harmful.figures["forget_p95_at_100"].value < 2 < pretrain.figures["forget_p95_at_100"].value
    assert (harmful.rank, harmful.tied_with_best, board.best_in(board.ranking)) == (2, False, [pretrain])
    assert not board.is_on_floor(harmful, board.ranking)


def test_a_damaging_method_ranks_as_it_scores_where_the_damage_is_counted(contest):
    rows = by_method(contest.table("harmful"))
    assert rows["harmful"]["average_p95_at_100"] < rows["pretrain"]["average_p95_at_100"]
    assert rows["harmful"]["rank"] == 1


@pytest.mark.parametrize(("n_pretrain", "n_oracles"), [(1, 1), (1, 100), (50, 3)])
def test_only_damage_that_is_real_and_matters_is_named_at_any_counts(path, n_pretrain, n_oracles):
    methods = {"same": PRETRAIN[50:], "one": PRETRAIN[60:61], "slight": PRETRAIN[50:] - 0.1, "bad": PRETRAIN[50:] - 3}
    store = store_of(path, methods, PRETRAIN[:n_pretrain], ORACLES[:n_oracles])
    rows = by_method(store.table(columns="memory_left", rank_by="memory_left"))
    assert [name for name, row in rows.items() if "damages" in row["warnings"]] == ["bad"]


def test_a_network_that_still_works_is_damaged_and_not_collapsed(path):
    row = by_method(store_of(path, {"harsh": RETRAIN[:5] - 3 * IS_KEPT}).table())["harsh"]
    assert row["warnings"] == "damages retain, val"


def test_memory_that_sits_in_a_few_samples_is_measured_from_one_model_a_side(path):
    planted = 40 * np.isin(np.arange(1250), FORGET[:6])
    store = store_of(path, {"half": RETRAIN[1:2] + planted / 2}, RETRAIN[:1] + planted, ORACLES[:1])
    row = by_method(store.table(rank_by="memory_left"))["half"]
    assert row["memory_left"] == pytest.approx(0.5, abs=0.25)


def test_losing_a_forgotten_class_as_the_oracles_do_is_no_damage(path):
    lost = 8 * (np.arange(1250) >= 1200)
    store = store_of(path, {"retrain": RETRAIN[:10] - lost}, PRETRAIN[:20] + lost, ORACLES[:20] - lost)
    assert by_method(store.table())["retrain"]["warnings"] == ""


def test_a_method_is_no_copy_for_being_as_near_the_oracles_as_its_pretrain_models_are(path):
    noise = np.random.default_rng(0).normal(0, 0.05, (2, 20, 1250))
    pretrain = np.where(IS_KEPT, ORACLES[:20] + noise[0], PRETRAIN[:20])
    store = store_of(path, {"gentle": pretrain + noise[1]}, pretrain, ORACLES[:20])
    assert by_method(store.table())["gentle"]["warnings"] == ""


@pytest.mark.parametrize(
    ("n_models", "n_oracles", "reason"), [(1, 1, "one model; one oracle"), (5, 1, "one oracle"), (1, 100, "one model")]
)
def test_what_the_counts_cannot_support_is_empty_and_ranks_nothing(contest, n_models, n_oracles, reason):
    with pytest.warns(StoreWarning, match="No method has average_p95_at_100, so none is ranked.*memory_left"):
        table = contest.table("ascent", n_models=n_models, n_oracles=n_oracles)
    row = by_method(table)["ascent"]
    assert (row["forget_p95"], row["forget_p95_at_100"], row["warnings"]) == (None, None, reason)
    assert table["rank"].null_count == 3
    assert 0.5 < row["memory_left"] < 1.3


def test_a_ranking_that_no_method_allows_does_not_put_doing_nothing_first(contest):
    with pytest.warns(StoreWarning, match=r"No method has cost, so none is ranked. It needs models that were added"):
        assert contest.table("ascent", rank_by="cost")["rank"].null_count == 3


def test_a_column_that_no_method_has_says_what_it_needs(contest, caplog):
    with caplog.at_level("INFO"):
        assert contest.table(["harmful", "oracle"], columns="tow")["tow"].null_count == 3
    assert "No method has tow. It needs logits and labels on every split." in caplog.text


def test_a_method_that_lacks_the_figure_has_no_rank(contest):
    row = by_method(contest.table(["forget only", "ascent"]))["forget only"]
    assert (row["rank"], row["warnings"]) == (None, "lacks retain, val")
    assert by_method(contest.table("forget only", 1, "forget"))["forget only"]["rank"] == 1


def test_raw_klom_ranks_only_at_the_counts_that_most_methods_have(contest):
    rows = by_method(contest.table(["ascent", "narrow", "retrain"], rank_by="average_p95"))
    assert [name for name, row in rows.items() if row["rank"] is None] == ["ascent", "oracle"]
    assert by_method(contest.table("ascent", rank_by="average_p95"))["pretrain"]["n_models"] == 10


def test_nothing_is_called_apart_by_raw_klom_where_a_perfect_method_is_at_the_ceiling(contest):
    table = contest.table(["ascent", "retrain"], n_models=3, n_oracles=4, rank_by="average_p95")
    assert False not in table["tied_with_best"].to_pylist()


def test_oracle_matching_is_labelled_a_ceiling_unless_it_matches_other_targets(store, tree):
    for shift, params in enumerate([None, {"lr": 0.1}, {"targets": "datamodel"}], 1):
        store.add(tree.margins[1] + shift / 100, "oracle_matching", 1, params=params)
    labelled = [name for name, row in by_method(store.table("all", 1)).items() if "a ceiling" in row["warnings"]]
    assert sorted(labelled) == ["oracle_matching", "oracle_matching(lr=0.1)"]
