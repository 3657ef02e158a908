import duckdb
import numpy as np
import polars as pl
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from trees import contents

from easydub_store import build_store, open_store

COLUMNS = "method, forget_set, epoch, model_id, split, sample_id"


def test_the_npy_export_is_the_source_again(run, tree, path, tmp_path):
    for model in range(6):
        tree.edit("pretrain/forget_2", model, lambda values: values + np.float32(0.001))
    build_store(tree.root, path, logits=True)
    run("export", path, tmp_path / "out", "--as", "npy")
    assert contents(tmp_path / "out") == contents(tree.root)


def test_methods_survive_a_trip_through_npy(methods_path, tmp_path, path):
    store = open_store(methods_path)
    store.export(tmp_path / "out", "npy", forget_set=2, n_models=10)
    assert (
        build_store(tmp_path / "out", path).klom("all").per_sample.equals(store.klom("all", 2, n_models=10).per_sample)
    )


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
        assert "BYTE_STREAM_SPLIT" in group.column(3).encodings
        assert all(group.column(k).statistics.has_min_max for k in range(4))
        assert rows.equals(rows.sort_by([("model_id", "ascending"), ("sample_id", "ascending")]))
    assert pq.read_table(tmp_path / "out/samples.parquet").num_rows == 75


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
