import shutil
import subprocess

import numpy as np
import pytest
from project import COMMAND
from servers import Reply

from easydub_store import StoreError, margins_from_logits, open_store
from easydub_store.storage.backends import open_backend


def held_bytes(cache_home):
    return sum(file.stat().st_size for file in cache_home.rglob("*") if file.is_file())


def test_the_cache_is_inspected_bypassed_and_cleared(run, web, methods_path, cache_home):
    url = web.url_of(methods_path)
    run("klom", url, "--no-cache")
    assert held_bytes(cache_home) == 0
    run("klom", url)
    assert 2_000_000 < run.rows("cache")[0]["n_bytes"] < 2_500_000
    run("cache", "--clear")
    assert held_bytes(cache_home) == 0


@pytest.mark.slow
def test_several_processes_share_a_cache_that_is_too_small(run, web, methods_path, cache_home, monkeypatch):
    monkeypatch.setenv("EASYDUB_STORE_CACHE_SIZE", "1MB")
    command = [*COMMAND, "klom", web.url_of(methods_path), "--method", "all"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert {process.communicate()[0] for process in processes} == {run("klom", methods_path, "--method", "all").stdout}
    run("klom", web.url_of(methods_path), "--method", "all")
    assert 100_000 < held_bytes(cache_home) <= 1_000_000


def test_a_damaged_or_unwritable_cache_is_only_a_miss(run, web, methods_path, cache_home, monkeypatch):
    url = web.url_of(methods_path)
    expected = run.rows("klom", url)
    for file in cache_home.glob("*/data/*/*"):
        file.write_bytes(b"\x01" + file.read_bytes()[1:])
    assert run.rows("klom", url) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/cache")
    assert run.rows("klom", url) == expected


def test_a_store_rebuilt_at_the_same_url_is_not_mistaken_for_the_old(run, web, tree, path):
    for n_models in (2, 3):
        shutil.rmtree(path, ignore_errors=True)
        run("ingest", tree.root, path, "--n-models", n_models)
        assert run.rows("klom", web.url_of(path)) == run.rows("klom", path)


def test_a_bad_limit_is_explained(run, monkeypatch):
    monkeypatch.setenv("EASYDUB_STORE_CACHE_SIZE", "lots")
    assert "such as 500MB" in run.error("cache")


def labels_of(root):
    return open_store(root).sql("SELECT label FROM samples ORDER BY sample_id").fetchnumpy()["label"]


def test_corrected_labels_change_the_margins_that_a_raw_trees_logits_give(tree):
    shutil.rmtree(tree.root / "margins")
    for labels in ((tree.labels + 1) % tree.logits[1].shape[-1], tree.labels):
        np.save(tree.root / "labels.npy", labels)
        expected = margins_from_logits(tree.logits[1], labels)
        np.testing.assert_array_equal(open_store(tree.root).margins("oracle", 1), expected)
        np.testing.assert_array_equal(labels_of(tree.root), labels)


def test_labels_that_were_recovered_follow_the_files_that_gave_them(tree):
    np.testing.assert_array_equal(labels_of(tree.root), tree.labels)
    for file in (tree.root / "logits").rglob("*.npy"):
        np.save(file, np.roll(np.load(file), 1, axis=1))
    np.testing.assert_array_equal(labels_of(tree.root), (tree.labels + 1) % tree.logits[1].shape[-1])


def test_labels_do_not_outlive_their_file(tree):
    shutil.rmtree(tree.root / "logits")
    np.save(tree.root / "labels.npy", tree.labels)
    np.testing.assert_array_equal(labels_of(tree.root), tree.labels)
    (tree.root / "labels.npy").unlink()
    assert labels_of(tree.root).mask.all()


def test_an_unchanged_raw_tree_is_not_ingested_again(tree, cache_home):
    tree.assert_held_by(open_store(tree.root))
    shards = {file: file.stat().st_mtime_ns for file in cache_home.rglob("c.0.0")}
    (tree.root / ".DS_Store").touch()
    tree.assert_held_by(open_store(tree.root))
    assert {file: file.stat().st_mtime_ns for file in cache_home.rglob("c.0.0")} == shards != {}


def test_an_open_tree_survives_another_making_its_cached_store_anew(run, tree):
    first = open_store(tree.root)
    first.margins("oracle", 1)[0].to_numpy()
    run("cache", "--clear")
    for model in range(6):
        open_store(tree.root).margins("oracle", 2)[model].to_numpy()
    tree.assert_held_by(first)


@pytest.mark.parametrize("name", ["latest.json", "00000001.json"])
@pytest.mark.parametrize("remote", ["web", "hub"], indirect=True)
@pytest.mark.parametrize("fault", ["damage", "404"])
def test_a_bad_reply_is_not_remembered(run, remote, store, path, name, fault):
    def spoil(request, answer):
        reply = answer(request)
        if not request.path.endswith(name):
            return reply
        return Reply(404) if fault == "404" else reply._replace(body=reply.body.replace(b"1", b"7"))

    url = remote.hold(path)
    remote.set_fault(spoil)
    run.run("klom", url)
    remote.set_fault(None)
    assert run.rows("klom", url) == run.rows("klom", path)


def test_a_small_file_of_a_tree_on_the_hub_is_checked_before_it_is_cached(hub, tmp_path):
    (tmp_path / "labels.txt").write_text("0 1 2")
    hub.serve_folder("lab/tree", tmp_path)
    backend = open_backend("hf://datasets/lab/tree")
    [entry] = backend.source_entries("")
    hub.fault = lambda request, answer: Reply(200, b"0 1 3")
    with pytest.raises(StoreError, match="wrong checksum"):
        backend.read_source(entry.name, entry.size, entry.stamp)
    hub.fault = None
    assert backend.read_source(entry.name, entry.size, entry.stamp) == b"0 1 2"


def test_offline_one_query_string_does_not_get_anothers_store(web, store, path):
    open_store(web.url_of(path) + "?lab=1").info()
    web.stop()
    with pytest.raises(StoreError, match="Cannot reach"):
        open_store(web.url_of(path) + "?lab=2")
