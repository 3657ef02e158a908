"""Each query of queries/, against NumPy."""

import itertools

import duckdb
import numpy as np
import pytest
from reference import plain_klom

from easydub_store import open_store
from easydub_store.sql.named import named_queries


@pytest.fixture(scope="module")
def demo(demo_path):
    store = open_store(demo_path)
    store.labels = store.sql("SELECT label FROM samples").fetchnumpy()["label"]
    store.arrays = {
        (row["method"], row["forget_set"]): np.asarray(store.margins(row["method"], row["forget_set"]), float)
        for row in store.info().to_pylist()
    }
    store.ids = lambda split, z: store.margins("oracle", z, split).sample_ids
    return store


def ask(store, name, **parameters):
    return store.sql(named=name, parameters=parameters).df()


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found, float), expected, rtol=1e-9, atol=1e-9)


def scores(demo, method, z=2):
    return plain_klom(demo.arrays[method, None if method == "pretrain" else z], demo.arrays["oracle", z])


def test_leaderboard(demo):
    found = ask(demo, "leaderboard")
    assert found.method.tolist() == ["pretrain", "retrain", "finetune", "ascent", "pretrain", "pretrain"]
    assert found["rank"].tolist() == [1, 1, 2, 3, 4, 1]
    for row in found.itertuples():
        klom = scores(demo, row.method, row.forget_set)
        expected = [np.percentile(klom[demo.ids(split, row.forget_set)], 95) for split in ("retain", "forget", "val")]
        close([row.retain_p95, row.forget_p95, row.val_p95, row.n_models], [*expected, 100])


@pytest.mark.parametrize("method", ["pretrain", "finetune"])
def test_worst_samples(demo, method):
    found, klom = ask(demo, "worst_samples", forget_set=2, method=method, limit=7), scores(demo, method)
    close(found.klom, np.sort(klom)[::-1][:7])
    close(found.klom, klom[found.sample_id])
    close(found.label, demo.labels[found.sample_id])
    close(found.method_margin, demo.arrays[method, None if method == "pretrain" else 2].mean(0)[found.sample_id])
    close(found.oracle_margin, demo.arrays["oracle", 2].mean(0)[found.sample_id])


def test_klom_by_class(demo):
    found, klom = ask(demo, "klom_by_class", forget_set=2, method="ascent"), scores(demo, "ascent")
    assert found.n_samples.sum() == 1250
    for row in found.itertuples():
        ids = demo.ids(row.split, 2)
        chosen = klom[ids[demo.labels[ids] == row.label]]
        close([row.mean, row.p95], [chosen.mean(), np.percentile(chosen, 95)])


def test_klom_by_epoch(demo):
    found, klom = ask(demo, "klom_by_epoch", forget_set=3), scores(demo, "pretrain", 3)
    close(found["mean"], [klom[demo.ids(split, 3)].mean() for split in ("forget", "retain", "val")])


def gap(demo, z):
    return demo.arrays["pretrain", None].mean(0) - demo.arrays["oracle", z].mean(0)


def test_most_memorised(demo):
    found, ids = ask(demo, "most_memorised", forget_set=3), demo.ids("forget", 3)
    close(found.sample_id, ids[np.argsort(-gap(demo, 3)[ids])[:20]])
    close(found.margin_gap, gap(demo, 3)[found.sample_id])


def test_most_moved(demo):
    found = ask(demo, "most_moved", forget_set=2, limit=4)
    splits = [demo.ids(split, 2) for split in ("retain", "val")]
    close(found.sample_id, np.concatenate([ids[np.argsort(-abs(gap(demo, 2)[ids]))[:4]] for ids in splits]))
    close(found["shift"], -gap(demo, 2)[found.sample_id])


def test_forget_set_overlap(full_path):
    store = open_store(full_path)
    sets = {z: set(store.margins("oracle", z, "forget").sample_ids) for z in range(1, 11)}
    pairs = [(a, b, sets[a] & sets[b]) for a, b in itertools.combinations(sets, 2)]
    expected = [
        (a, b, len(sets[a]), len(sets[b]), len(both), both in (sets[a], sets[b])) for a, b, both in pairs if both
    ]
    assert store.sql(named="forget_set_overlap").fetchall() == expected != []


def test_forget_set_classes(demo):
    found = ask(demo, "forget_set_classes").query("forget_set == 2").sort_values("label")
    close(found.n_samples, np.unique(demo.labels[demo.ids("forget", 2)], return_counts=True)[1])


def test_accuracy(store, tree):
    found = store.sql(named="accuracy").fetchall()
    assert len(found) == 8
    for _, z, _, split, n_models, accuracy in found:
        close([n_models, accuracy], [6, (tree.logits[z].argmax(-1) == tree.labels)[:, tree.ids(split, z)].mean()])


def test_outlier_models(demo):
    means = [margins[:, 1000:].mean(1) for margins in demo.arrays.values()]
    z = np.concatenate([(mean - mean.mean()) / mean.std(ddof=1) for mean in means])
    close(ask(demo, "outlier_models", limit=5).z, z[np.argsort(-abs(z))[:5]])


def test_sample_profile(demo):
    found = demo.sql(named="sample_profile", parameters={"sample_id": 1003}).fetchall()
    assert len(found) == len(demo.arrays)
    for method, z, _, _, *summary in found:
        column = demo.arrays[method, z][:, 1003]
        close(summary, [100, column.mean(), column.std(ddof=1), column.min(), column.max()])


def test_hardest_samples(demo):
    close(ask(demo, "hardest_samples").sample_id, 1000 + np.argsort(demo.arrays["pretrain", None].mean(0)[1000:])[:20])


@pytest.mark.parametrize("name", named_queries())
def test_every_query_is_described_and_tested(name):
    query = named_queries()[name]
    assert f"test_{name}" in globals()
    assert query.purpose.endswith(".")
    assert set(duckdb.extract_statements(query.text)[0].named_parameters) == set(query.defaults)


def test_the_command_binds_parameters_and_explains_mistakes(run, demo_path):
    named = ["sql", demo_path, "--named", "worst_samples"]
    assert len(run.rows(*named, "--param", "forget_set=2", "--param", "limit=3")) == 3
    assert "--param forget_set=VALUE" in run.error(*named)
    assert "no parameter limt" in run.error(*named, "--param", "limt=3")
    assert "no forget set 9" in run.error(*named, "--param", "forget_set=9")
    assert "leaderboard" in run.error("sql", demo_path, "--named", "nope")
