import shutil
import subprocess

import pytest
from project import COMMAND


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
