"""Every command that takes a scheduler, on real workers."""

import shutil
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clusters import cluster

from easydub_store import StoreError, build_store, open_store, train_models
from easydub_store.query.engine import tasks
from easydub_store.storage.backends import open_backend

pytestmark = pytest.mark.slow

WITHOUT_US = "import sys; sys.modules['easydub_store'] = None; from dask.__main__ import main; main()"


def test_workers_on_s3_give_the_same_bits_even_when_one_is_killed(run, s3, methods_path, tree, monkeypatch):
    monkeypatch.setenv("EASYDUB_STORE_CACHE_SIZE", "0")
    monkeypatch.setattr(tasks, "_REMOTE_BLOCK_BYTES", 1)
    local = open_store(methods_path)
    store, expected = local.copy("s3://private/cluster", logits=False), local.klom("all")
    with cluster() as (client, workers):
        address = client.scheduler.address
        s3.log.clear()
        store.klom("all")
        by_threads = len(s3.log)
        assert store.klom("all", scheduler=client).per_sample.equals(expected.per_sample)
        assert len(s3.log) >= 2 * by_threads - 2, "the workers read the store themselves"
        for name in ("s3://private/scores/all.parquet", "s3://private/scores/parts/"):
            store.klom("all", scheduler=client).write_per_sample(name)
        written = open_backend("s3://private/scores")
        tables = [pq.read_table(pa.BufferReader(written.read(name))) for name in sorted(written.walk(""))]
        assert tables[0].equals(expected.per_sample)
        assert pa.concat_tables(tables[1:]).equals(expected.per_sample)
        for command in (["audit", "--method", "ascent"], ["compare", "ascent", "retrain", "--permutations", 20]):
            arguments = [command[0], "s3://private/cluster", *command[1:], "--forget-set", 2]
            assert run.rows(*arguments, "--scheduler", address) == run.rows(*arguments)
        tree.assert_held_by(
            build_store(tree.root, "s3://private/by-workers", logits=True, scheduler=address), logits=True
        )

        reading, killed = threading.Semaphore(0), threading.Event()

        def hold_both_workers(request, answer):
            if "/margins/" in request.path and not killed.is_set():
                reading.release()
                killed.wait(60)
            return answer(request)

        def kill_one():
            for _ in range(3):  # a worker has at most two reads under way
                reading.acquire(timeout=60)
            workers[0].kill()
            killed.set()

        s3.fault = hold_both_workers
        threading.Thread(target=kill_one).start()
        scores = store.klom("all", scheduler=address)
        assert workers[0].wait(1) == -9
        assert scores.per_sample.equals(expected.per_sample)
        assert scores.summary.drop_columns("version").equals(expected.summary.drop_columns("version"))


def test_workers_report_bad_files_train_models_and_compute_views(run, tree, path, tmp_path, demo_path, shared):
    with cluster() as (client, _):
        file = tree.path("oracle/forget_2/val", 3)
        file.write_bytes(b"")
        assert "id_3_epoch_7.npy is empty" in run.error(
            "ingest", tree.root, path, "--scheduler", client.scheduler.address
        )
        assert not path.exists()
        view = open_store(demo_path).margins("oracle", 1, "val")
        np.testing.assert_array_equal(client.compute(view.to_dask()[::2, 5:]).result(), np.asarray(view)[::2, 5:])
        pytest.importorskip("torch")
        shutil.copytree(demo_path, path)
        store = train_models(path, 1, 2, seed=50, data=shared / "data/cifar10", scheduler=client)
        assert store.sql("SELECT seed FROM models WHERE model_id >= 50 ORDER BY seed").fetchall() == [(50,), (51,)]


def test_xarray_gets_ids_and_stays_lazy(full_path, counter):
    array = open_store(counter.url(full_path)).margins("oracle", 2, "val").to_xarray()
    assert (array.dims, counter.n_bytes("segments")) == (("model_id", "sample_id"), 0)
    assert array.sel(model_id=7, sample_id=50_003).compute() == open_store(full_path).margins("oracle", 2)[7, 50_003]
    assert counter.n_bytes("segments") == 10 * 100_008


def test_a_cluster_that_cannot_work_gets_a_clear_error(run, store, path):
    assert "Cannot reach a Dask scheduler" in run.error("klom", path, "--scheduler", "tcp://127.0.0.1:1")
    with cluster(1, ("-c", WITHOUT_US)) as (client, _), pytest.raises(StoreError, match="have easydub-store none"):
        store.klom(scheduler=client)
