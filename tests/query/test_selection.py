"""Which models and oracles a score uses."""

import numpy as np
import pytest
from mini import mini_array

from easydub_store import StoreError, StoreWarning, create_store, klom, open_store

FORGET = np.sort(mini_array("forget_set_2"))


def forget_scores(models, oracles):
    return klom(unlearned=mini_array("ascent")[models][:, FORGET], oracle=mini_array("oracle_2")[oracles][:, FORGET])


@pytest.mark.parametrize(
    ("flags", "models", "oracles"),
    [
        ("--n-models 5 --n-oracles all", range(5), range(100)),
        ("--n-models 20", range(20), range(20)),
        ("--models 10:15 --oracles 50:100", range(10, 15), range(50, 100)),
        ("--models 8,3,5 --n-oracles 40", [3, 5, 8], range(40)),
        ("--models 30:60", range(30, 60), range(100)),
        ("--oracles 1,2,90", range(100), [1, 2, 90]),
        ("--models 10:50 --n-models 4 --oracles 20:99 --n-oracles 30", range(10, 14), range(20, 50)),
    ],
)
def test_flags_choose_ids_and_counts(run, methods_path, flags, models, oracles):
    [row] = run.rows("klom", methods_path, "--method", "ascent", "--split", "forget", *flags.split())
    assert (row["n_models"], row["n_oracles"]) == (len(models), len(oracles))
    assert row["mean"] == pytest.approx(forget_scores(list(models), list(oracles)).mean())


def test_every_kind_of_score_takes_all_the_oracles(methods_path):
    mine = mini_array("ascent")[:5]
    for store, choices in (
        (open_store(methods_path), {"n_oracles": "all"}),
        (open_store(methods_path, n_oracles="all"), {}),
    ):
        tables = [
            store.klom("ascent", 2, "forget", n_models=5, **choices).summary,
            store.score(mine, 2, "forget", **choices).summary,
            store.audit("ascent", 2, "val", n_models=5, **choices),
            store.compare("ascent", "finetune", 2, "forget", n_models=5, permutations=9, **choices),
        ]
        for table in tables:
            assert {(row["n_models"], row["n_oracles"]) for row in table.to_pylist()} == {(5, 100)}


def test_a_call_overrides_the_stores_default(methods_path):
    store = open_store(methods_path, n_oracles=30)
    for choices, count in (({}, 30), ({"n_oracles": 40}, 40), ({"oracles": range(50, 100)}, 50)):
        assert store.klom("ascent", 2, "forget", **choices).summary["n_oracles"].to_pylist() == [count]


@pytest.mark.parametrize(
    ("held", "options", "counts"),
    [
        ((5, 130), {}, (5, 100)),
        ((120, 130), {}, (120, 120)),
        ((5, 20), {}, (5, 20)),
        ((30, 20), {}, (20, 20)),
        ((30, 130), {"n_models": 5}, (5, 5)),
        ((5, 20), {"floor": "oracles"}, (5, 15)),
        ((5, 130), {"floor": "oracles"}, (5, 100)),
    ],
)
def test_with_no_count_there_are_100_oracles_or_as_many_as_the_models_or_all(path, held, options, counts):
    models, oracles = (np.random.default_rng(count).normal(size=(count, 12)) for count in held)
    store = create_store(path, 10, 2)
    store.add_forget_set([1, 2])
    store.add(oracles, "oracle", 1)
    store.add(models, "pretrain")
    [row] = store.klom(split="val", **options).summary.to_pylist()
    assert (row["n_models"], row["n_oracles"]) == counts
    expected = klom(unlearned=models[: counts[0], 10:], oracle=oracles[: counts[1], 10:])
    assert row["mean"] == pytest.approx(expected.mean())


def test_an_explicit_count_of_few_gets_a_hint_and_no_warning(run, methods_path):
    stderr = run("klom", methods_path, "--n-models", 5).stderr
    assert "--n-oracles all uses all 100" in stderr
    assert "Warning" not in stderr


@pytest.mark.parametrize("variant", ["easydub", "bench"])
def test_one_model_against_one_oracle_has_no_klom(methods_path, variant):
    with pytest.warns(StoreWarning, match="left empty for ascent.*one model against one oracle"):
        scores = open_store(methods_path).klom("ascent", 2, n_models=1, variant=variant)
    assert {row[name] for row in scores.summary.to_pylist() for name in ("mean", "p50", "p95", "p99")} == {None}
    assert "0.00" not in repr(scores)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--models 98:103", "has no model 100, 101, 102. Choose among its ids: 0"),
        ("--oracles 0:9999999999", "has no model 100, 101, 102, …"),
        ("--models 5:5", "is not a range or a list of ids"),
        ("--models 1-4", "Write 0:5 for ids 0 to 4"),
        ("--n-oracles every", "neither a whole number from 1, nor all"),
        ("--method scrub*", "ascent"),
    ],
)
def test_a_choice_that_names_nothing_is_refused(run, methods_path, flags, message):
    assert message in run.error("klom", methods_path, "--forget-set", 2, *flags.split())


def test_a_glob_names_methods_and_an_exact_name_wins_over_it(store, tree):
    for shift, name in enumerate(["scrub[ab]", "scruba", "scrubb", "other"]):
        store.add(tree.margins[1] + 0.1 * (shift + 1), name, 1)

    def named(pattern):
        return store.klom(pattern, 1, "forget").summary["method"].to_pylist()

    assert named("scrub?") == ["scruba", "scrubb"]
    assert named("scrub[ab]") == ["scrub[ab]"]
    assert named("o*") == ["other"]


def test_a_choice_that_cannot_be_scored_says_why(store, tree):
    store.add(tree.margins[None][:3, tree.forget[1]], "part", 1, "forget")
    with pytest.raises(StoreError, match="added with only these splits: forget"):
        store.klom("part", 1, "val")
    n_oracles = len(tree.margins[1])
    with pytest.raises(StoreError, match=f"or `n_oracles={n_oracles - 2}`"):
        store.klom(forget_set=1, n_models=2, n_oracles="all", floor="oracles")


@pytest.mark.parametrize(("n_pretrain", "lack"), [(0, "no pretrain models"), (2, "fewer than 3 pretrain models")])
def test_your_models_are_scored_without_enough_pretrain_models(path, n_pretrain, lack):
    pretrain, oracles, yours = np.random.default_rng(0).normal(size=(3, 3, 30))
    store = create_store(path, 20, 10)
    store.add_forget_set([1, 2, 3])
    store.add(oracles, "oracle", 1)
    if n_pretrain:
        store.add(pretrain[:n_pretrain], "pretrain")
    with pytest.warns(StoreWarning, match=lack):
        assert set(store.score(yours, 1).summary["method"].to_pylist()) == {"yours"}
