"""SQL's tables and macros of scores, against plain NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
from reference import plain_klom

from easydub_store import StoreWarning, build_store, gaussian_kl, open_store
from easydub_store.query.sql import macros


def test_macros_agree_with_the_tables(twins):
    store, native, tree = twins
    ids = "(SELECT list(sample_id) FROM forget_sets WHERE forget_set = 2)"
    expected = native.sql(f"FROM margins WHERE sample_id IN (SELECT unnest({ids})) ORDER BY ALL")
    assert store.sql(f"FROM margins_of({ids}) ORDER BY ALL").fetchall() == expected.fetchall()
    assert (
        store.sql("FROM margins_of([-1, NULL, 99999])").fetchall()
        == store.sql("FROM margins_of(NULL)").fetchall()
        == []
    )
    default = store.sql("FROM klom_of('pretrain', 2) ORDER BY ALL")
    assert default.fetchall() == store.sql("FROM klom WHERE forget_set = 2 ORDER BY ALL").fetchall()
    assert default.columns == store.sql("FROM klom").columns
    query = "SELECT klom FROM klom_of(?, ?, n_models := ?, variant := ?) ORDER BY sample_id"
    found = store.sql(query, ["pretrain", 1, 12, "bench"]).fetchnumpy()["klom"]
    np.testing.assert_allclose(found, plain_klom(tree.margins[None][:12], tree.margins[1][:12], "bench"), atol=1e-9)


def test_klom_uses_pretrains_own_forget_files_however_it_is_asked(tree, path):
    for model in range(6):
        tree.edit("pretrain/forget_2", model, lambda values: values + 0.4)
    store = build_store(tree.root, path)
    expected = store.klom(forget_set=2).per_sample.to_pandas().set_index("sample_id").klom
    for condition in ("true", "split = 'forget'", f"sample_id IN ({tree.forget[2][0]}, 61)"):
        found = store.sql(f"FROM klom WHERE forget_set = 2 AND {condition}").df()
        np.testing.assert_array_equal(found.klom, expected[found.sample_id])


def column(store, query):
    return (
        store.sql(f"{query} ORDER BY sample_id")
        .df()
        .drop(columns="ensemble_id", errors="ignore")
        .iloc[:, -1]
        .to_numpy(float)
    )


@pytest.fixture(scope="module")
def five(twins, tmp_path_factory):
    """Five models of `few` against 28 oracles, one of `lone`, and `part` on the forget split alone."""
    store, _, tree = twins
    path = tmp_path_factory.mktemp("five") / "store"
    store = store.copy(path, forget_set=2)
    models = tree.margins[None][:5] + np.float32(0.25)
    store.add(models, "few", 2, params={"lr": 0.1})
    store.add(models[:1], "lone", 2)
    store.add(models[:, tree.forget[2]], "part", 2, "forget")
    return SimpleNamespace(path=path, models=models, oracles=tree.margins[2], tree=tree)


FEW = "method = 'few(lr=0.1)'"
SOURCES = [f"FROM klom WHERE {FEW}", "FROM klom_of('few(lr=0.1)', 2)"]


@pytest.mark.parametrize(("n_oracles", "count"), [("all", 28), (7, 7)])
def test_n_oracles_governs_every_score(five, run, connect, n_oracles, count):
    store, expected = open_store(five.path, n_oracles=n_oracles), plain_klom(five.models, five.oracles[:count])
    for source in SOURCES:
        np.testing.assert_allclose(column(store, source), expected, atol=1e-9)
    np.testing.assert_allclose(column(connect(store), SOURCES[0]), expected, atol=1e-9)
    rows = run.rows("sql", five.path, "--named", "leaderboard", "--n-oracles", n_oracles)
    [row] = [row for row in rows if row["method"] == "few(lr=0.1)"]
    assert row["val_p95"] == pytest.approx(np.percentile(expected[five.tree.n_train :], 95))


def test_a_macros_own_count_wins(five):
    found = column(open_store(five.path, n_oracles=7), "FROM klom_of('few(lr=0.1)', 2, n_oracles := 'all')")
    np.testing.assert_allclose(found, plain_klom(five.models, five.oracles), atol=1e-9)


@pytest.mark.parametrize("source", SOURCES)
def test_five_models_are_scored_against_more_than_five_oracles(five, source):
    np.testing.assert_allclose(column(open_store(five.path), source), plain_klom(five.models, five.oracles), atol=1e-9)


@pytest.mark.parametrize("source", ["klom", "klom_of('lone', 2)", "(SELECT method, p95 AS klom FROM klom_summary)"])
def test_one_model_against_one_oracle_has_no_klom(five, source):
    with pytest.warns(StoreWarning, match="(null|empty) for lone"):
        found = (
            open_store(five.path, n_oracles=1)
            .sql(f"SELECT DISTINCT klom FROM {source} WHERE method = 'lone'")
            .fetchall()
        )
    assert found == [(None,)]


@pytest.mark.parametrize("source", ["klom WHERE method = 'wild'", "klom_of('wild', 1)"])
def test_the_flagged_samples_of_all_splits_are_counted_in_one_warning(store, tree, source):
    models = tree.margins[None] + np.float32(0.5)
    models[0, [tree.ids(split, 1)[0] for split in ("retain", "forget", "val")]] = 150
    store.add(models, "wild", 1)
    with pytest.warns(StoreWarning, match="Flagged 3 samples") as seen:
        store.sql(f"SELECT klom FROM {source}").fetchall()
    assert len(seen) == 1


def test_gaussian_kl_is_null_where_it_is_undefined(five):
    store = open_store(five.path, n_oracles="all")
    expected = gaussian_kl(unlearned=five.models, oracle=five.oracles)
    np.testing.assert_allclose(column(store, f"FROM gaussian_kl WHERE {FEW}"), expected)
    np.testing.assert_allclose(column(store, f"FROM gaussian_kl WHERE {FEW} AND sample_id < 9"), expected[:9])
    audited = column(store, "SELECT gaussian_kl FROM audit_of('few(lr=0.1)', 2) WHERE split = 'val'")
    np.testing.assert_allclose(audited, expected[five.tree.n_train :])
    with pytest.warns(StoreWarning, match="null for lone"):
        assert store.sql("SELECT count(*), count(gaussian_kl) FROM gaussian_kl WHERE method = 'lone'").fetchall() == [
            (1140, 0)
        ]


def test_a_sample_without_spread_has_no_gaussian_kl(store, tree):
    models = tree.margins[None] + np.float32(0.5)
    models[:, 4] = 1.5
    store.add(models, "stuck", 1)
    query = "SELECT sample_id FROM gaussian_kl WHERE method = 'stuck' AND gaussian_kl IS NULL"
    assert store.sql(query).fetchall() == [(4,)]


def test_the_summary_has_only_the_splits_that_a_method_has(five):
    store = open_store(five.path, n_oracles="all")
    query = "SELECT family, split, n_models, n_oracles, params.lr::DOUBLE, p95 FROM klom_summary"
    found = store.sql(f"{query} WHERE family IN ('few', 'part') AND split <> 'val' ORDER BY ALL").fetchall()
    klom = plain_klom(five.models, five.oracles)
    p95 = {split: pytest.approx(np.percentile(klom[five.tree.ids(split, 2)], 95)) for split in ("forget", "retain")}
    rows = [("few", "forget", 0.1), ("few", "retain", 0.1), ("part", "forget", None)]
    assert found == [(family, split, 5, 28, lr, p95[split]) for family, split, lr in rows]


def test_ensembles_have_their_settings_as_json(five):
    found = open_store(five.path).sql("SELECT family, params FROM ensembles WHERE n_models = 5 ORDER BY ALL")
    assert found.fetchall() == [("few", '{"lr": 0.1}'), ("part", "{}")]
    assert str(found.types[1]) == "JSON"


@pytest.mark.parametrize("size", [512, 1])
def test_tokens_come_with_their_sequence_however_they_are_cut(passages, monkeypatch, size):
    monkeypatch.setattr(macros, "_RANGE", size)
    expected = passages.scores("bench")
    found = passages.store.sql("FROM tokens_of('npo', 1, variant := 'bench') ORDER BY epoch, sample_id").df()
    assert found[expected.columns[:-1]].values.tolist() == expected.values[:, :-1].tolist()
    np.testing.assert_allclose(found.klom, expected.klom, atol=1e-9)


def test_a_macro_takes_its_arguments_from_other_rows(twins):
    store = twins[0]
    query = "SELECT s.forget_set, round(sum(klom), 6) FROM {} GROUP BY ALL ORDER BY ALL"
    lateral = "(VALUES (1), (2)) AS sets(z), klom_of('pretrain', z) AS s"
    assert store.sql(query.format(lateral)).fetchall() == store.sql(query.format("klom AS s")).fetchall()
