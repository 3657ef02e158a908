import resource

import duckdb
import numpy as np
import polars as pl
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard
from trees import contents

from easydub_store import StoreError, StoreWarning, build_store, create_store, open_store
from easydub_store.query import views

COLUMNS = "method, forget_set, epoch, model_id, split, sample_id, ensemble_id"


def test_the_npy_export_is_the_source_again(run, tree, path, tmp_path):
    for model in range(6):
        tree.edit("pretrain/forget_2", model, lambda values: values + np.float32(0.001))
    build_store(tree.root, path, logits=True)
    run("export", path, tmp_path / "out", "--as", "npy")
    assert contents(tmp_path / "out") == contents(tree.root)


def test_methods_survive_a_trip_through_npy(methods_path, tmp_path, path):
    store = open_store(methods_path)
    store.export(tmp_path / "out", "npy", forget_set=2, n_models=10, n_oracles="all")
    expected = store.klom("all", 2, n_models=10, n_oracles="all").per_sample
    assert build_store(tmp_path / "out", path).klom("all", n_oracles="all").per_sample.equals(expected)


def test_a_method_can_stand_where_the_authors_script_looks(run, methods_path, tmp_path):
    run(
        "export", methods_path, tmp_path / "out", "--as", "npy", "--as-published", "--method", "ascent", "--n-models", 3
    )
    margins, root = np.asarray(open_store(methods_path).margins("ascent", 2)), tmp_path / "out/margins/cifar10"
    np.testing.assert_array_equal(np.load(root / "pretrain/retain/resnet9/id_2_epoch_23.npy"), margins[2, :1000])
    assert sorted(folder.name for folder in root.glob("*/*")) == ["forget_2", "forget_2", "retain", "val"]


def test_duckdb_polars_and_pyarrow_read_the_parquet_export(run, store, path, tmp_path):
    run("export", path, tmp_path / "out", "--as", "parquet")
    for table, value in (("margins", "margin"), ("logits", "logits::FLOAT[]")):
        expected = store.sql(f"SELECT {COLUMNS}, {value} FROM {table} ORDER BY ALL").fetchall()
        folder, bare = tmp_path / "out" / table, duckdb.connect()
        bare.register("by_polars", pl.scan_parquet(folder, hive_partitioning=True).collect())
        bare.register("by_pyarrow", ds.dataset(folder, partitioning="hive").to_table())
        for source in (f"'{folder}/**/*.parquet'", "by_polars", "by_pyarrow"):
            assert bare.sql(f"SELECT {COLUMNS}, {value} FROM {source} ORDER BY ALL").fetchall() == expected
        file = next(folder.rglob("*.parquet"))
        group, rows = pq.read_metadata(file).row_group(0), pq.ParquetFile(file).read()
        assert {str(rows[name].type) for name in ("split", "ensemble_id")} == {"string"}
        assert pl.read_parquet_schema(file)["split"] == pl.String
        assert table == "margins" or rows["logits"].type.list_size
        assert "BYTE_STREAM_SPLIT" in group.column(3).encodings
        assert all(group.column(k).statistics.has_min_max for k in range(4))
        assert rows.equals(rows.sort_by([("model_id", "ascending"), ("sample_id", "ascending")]))
    assert pq.read_table(tmp_path / "out/samples.parquet").num_rows == 75


@pytest.mark.filterwarnings("ignore::easydub_store.StoreWarning")
@pytest.mark.parametrize("choice", [{}, {"method": "mine", "forget_set": 2, "split": "forget", "n_models": 4}], ids=str)
def test_the_export_has_the_ranking_and_the_scores_of_its_selection(store, tree, tmp_path, choice):
    store.add(tree.margins[2] + 1, "mine", 2)
    store.export(tmp_path / "out", **choice)
    ranking, scores = (pq.read_table(tmp_path / f"out/{name}.parquet") for name in ("ranking", "klom"))
    choice = {"method": "all"} | choice
    assert ranking.drop_columns("ensemble_id").equals(store.table(**choice))
    assert scores.drop_columns("ensemble_id").equals(store.klom(**choice).per_sample)
    mine = "SELECT DISTINCT ensemble_id FROM {} WHERE method = 'mine'"
    for name in ("ranking", "klom", "models"):
        exported = duckdb.sql(mine.format(f"'{tmp_path}/out/{name}.parquet'")).fetchall()
        assert exported == store.sql(mine.format("models")).fetchall()


@pytest.mark.parametrize("method", ["pretrain", "oracle"])
def test_a_store_that_cannot_be_ranked_is_exported_and_published_without(run, hub, tree, path, tmp_path, method):
    store = create_store(path, tree.n_train, tree.n_samples - tree.n_train)
    store.add_forget_set(tree.forget[1])
    store.add(tree.margins[1], method, 1 if method == "oracle" else None)
    assert "The ranking could not be written" in run("export", path, tmp_path / "out").stderr
    assert {file.stem for file in (tmp_path / "out").iterdir()} == {"margins", "models", "samples", "forget_sets"}
    store.copy("hf://datasets/lab/bare")
    assert "ranking.parquet" not in hub.files("lab/bare")
    assert "viewer: false" in hub.files("lab/bare")["README.md"].read_text()


@pytest.mark.filterwarnings("ignore::easydub_store.StoreWarning")
@pytest.mark.parametrize("n_models", [None, 5])
def test_a_copy_to_the_hub_names_its_own_ranking_for_the_viewer(hub, store, tree, n_models):
    for shift in (1, 2):
        store.add(tree.margins[2] + shift, f"shift {shift}", 2)
        copied = store.copy("hf://datasets/lab/dub", n_models=n_models)
        files = hub.files("lab/dub")
        [config] = DatasetCard(files["README.md"].read_text()).data["configs"]
        assert pq.read_table(files[config["data_files"]]).drop_columns("ensemble_id").equals(copied.table())
    n_commits = len(hub.history["lab/dub"])
    store.copy("hf://datasets/lab/dub", n_models=n_models)
    assert len(hub.history["lab/dub"]) == n_commits


def test_an_export_takes_a_selection_and_never_overwrites(run, store, path, tmp_path):
    command = [
        "export",
        path,
        tmp_path / "out",
        "--as",
        "parquet",
        "--forget-set",
        2,
        "--split",
        "forget",
        "--n-models",
        2,
    ]
    run(*command)
    query = f"SELECT method, count(*) FROM '{tmp_path}/out/margins/**/*.parquet' GROUP BY ALL ORDER BY ALL"
    assert duckdb.sql(query).fetchall() == [("oracle", 24), ("pretrain", 24)]
    before = contents(tmp_path / "out")
    assert "already holds" in run.error(*command)
    assert "no method 'x'" in run.error("export", path, tmp_path / "other", "--as", "npy", "--method", "x")
    assert contents(tmp_path / "out") == before


ODD_NAMES = ["scrub(epochs=5, lr=0.01)", "lab2/x", "../up", "50% 'off'"]
UNFIT_NAMES = ["é" * 200, "é" * 199 + "e", "Ascent", "ascent", "null"]


@pytest.mark.parametrize("names", [ODD_NAMES, ODD_NAMES + UNFIT_NAMES], ids=["odd", "unfit for a folder"])
def test_every_reader_gets_each_methods_name_back(tree, store, tmp_path, names):
    for shift, name in enumerate(names):
        store.add(tree.margins[1][:1] + shift, name, 1)
    store.export(tmp_path / "out", method=names)
    folder, bare = tmp_path / "out/margins", duckdb.connect()
    bare.register("by_polars", pl.scan_parquet(folder, hive_partitioning=True).collect())
    bare.register("by_pyarrow", ds.dataset(folder, partitioning="hive").to_table())
    expected = {(name, 1): tree.margins[1][0, 0] + shift for shift, name in enumerate(names)}
    for source in (f"'{folder}/**/*.parquet'", "by_polars", "by_pyarrow"):
        rows = bare.sql(f"SELECT method, forget_set, margin FROM {source} WHERE sample_id = 0").fetchall()
        assert {row[:2]: row[2] for row in rows} == expected
    assert len({each.name.lower() for each in folder.iterdir()}) == len(names)


def test_a_tree_keeps_odd_names_and_says_what_it_calls_one_that_is_too_long(tree, store, tmp_path):
    for name in [*ODD_NAMES, "é" * 200]:
        store.add(tree.margins[1][:1], name, 1)
    with pytest.warns(StoreWarning, match="the tree calls it 'é+~[0-9a-f]{8}'") as caught:
        store.export(tmp_path / "out", "npy")
    for name in [*ODD_NAMES, str(caught[0].message).split("'")[-2]]:
        np.testing.assert_array_equal(open_store(tmp_path / "out").margins(name, 1), tree.margins[1][:1])


@pytest.mark.parametrize("kind", ["parquet", "npy"])
def test_a_full_disk_is_named_and_leaves_nothing(store, tmp_path, kind):
    before, limits = set(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        with pytest.raises(StoreError, match=f"Cannot write {tmp_path}/out: File too large"):
            store.export(tmp_path / "out", kind)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("n_val", [0, 9])
def test_a_store_of_ones_own_is_exported_in_pieces(tmp_path, path, monkeypatch, n_val):
    monkeypatch.setattr(views, "_SAMPLES_PER_READ", 7)
    lengths, forget = [4, 6, 10] + [n_val] * bool(n_val), [13, 2, 3]
    margins = np.random.default_rng(0).normal(size=(2, 20 + n_val)).astype(np.float32)
    store = create_store(path, n_train=20, n_val=n_val, sequence_lengths=lengths)
    with pytest.raises(StoreError, match="has no models yet"):
        store.export(tmp_path / "empty")
    store.annotate({"sample_id": [5], "weight": [0.5]})
    store.add(margins, "pretrain")
    store.export(tmp_path / "early")
    early = pq.read_table(tmp_path / "early/margins")
    assert (early["forget_set"].null_count, early["epoch"].null_count, len(early)) == (margins.size,) * 3
    store.add_forget_set(forget)
    store.add(margins, "oracle", 1)

    store.export(tmp_path / "tree", "npy")
    np.testing.assert_array_equal(np.load(next(tmp_path.glob("tree/**/pretrain/retain/*/id_1_*"))), margins[1, :20])
    np.testing.assert_array_equal(np.load(next(tmp_path.glob("tree/**/forget/*/id_1_*"))), margins[1, forget])
    store.export(tmp_path / "out", split="retain")
    rows = pl.read_parquet(tmp_path / "out/margins", hive_partitioning=True)
    assert rows["margin"].to_list() == 2 * np.delete(margins[:, :20], forget, axis=1).ravel().tolist()
    samples = pl.read_parquet(tmp_path / "out/samples.parquet")
    assert samples["sequence_id"].to_list() == np.repeat(range(len(lengths)), lengths).tolist()
    assert (samples["label"].count(), samples["weight"].count(), samples["weight"][5]) == (0, 1, 0.5)


@pytest.fixture
def two_epochs(path):
    store = create_store(path, 30, 10)
    store.add_forget_set(np.arange(5))
    rng = np.random.default_rng(0)
    store.add(rng.normal(size=(3, 40)), "oracle", 1, epoch=23)
    for epoch in (0, 1):
        store.add(rng.normal(size=(3, 40)), "step", 1, epoch=epoch)
    return store


def test_the_oracles_are_exported_whichever_epoch_is_selected(two_epochs, tmp_path):
    two_epochs.export(tmp_path / "out", epoch=0)
    models = pq.read_table(tmp_path / "out/models.parquet").to_pylist()
    assert {(row["method"], row["epoch"]) for row in models} == {("oracle", 23), ("step", 0)}


def test_only_one_ensemble_can_stand_in_pretrains_place(two_epochs, tmp_path):
    with pytest.raises(StoreError, match="puts one ensemble in pretrain's place"):
        two_epochs.export(tmp_path / "out", method="step", as_published=True)


def test_an_export_of_nothing_is_refused(two_epochs, tmp_path):
    with pytest.raises(StoreError, match="matches that selection"):
        two_epochs.export(tmp_path / "out", method="oracle", origin="trained")
