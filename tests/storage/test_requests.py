"""Requests and bytes, counted at the server, cold and opening included, at the published size."""

import pytest

ONE_SAMPLE = "FROM margins WHERE method = 'oracle' AND forget_set = 2 AND sample_id = 31337"
BUDGETS = [
    (["info"], 6, 300_000),
    (["klom", "--forget-set", 3, "--split", "forget"], 12, 2 * 1_600_000 + 1_000_000),
    (["klom", "--forget-set", 2, "--n-models", 100], 40, 1.15 * 48_000_000),
    (["sql", ONE_SAMPLE], 16, 1_500_000),
]


def test_a_store_is_read_within_its_budgets(run, remote, full_path, monkeypatch, tmp_path):
    url = remote.hold(full_path)
    for number, ((command, *options), most_requests, most_bytes) in enumerate(BUDGETS):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache{number}"))
        expected = run.rows(command, full_path, *options)
        for limits in ((most_requests, most_bytes), (3, 100_000)):
            remote.forget()
            assert run.rows(command, url, *options) == expected
            print(remote.kind, command, options, len(remote.log), remote.n_bytes)
            assert 0 < len(remote.log) <= limits[0]
            assert remote.n_bytes <= limits[1]


@pytest.mark.parametrize(
    ("options", "most_files", "most_bytes"), [([], 620, 1.15 * 48_000_000), (["--split", "forget"], 220, 2_000_000)]
)
def test_the_raw_hub_tree_is_read_within_its_budget(run, hub, full_tree, full_path, options, most_files, most_bytes):
    hub.serve_folder("easydub/EasyDUB-dataset", full_tree)
    options = ["--forget-set", 2, "--n-models", 100, *options]
    expected = [row | {"version": 0} for row in run.rows("klom", full_path, *options)]
    for limits in ((most_files, 20, most_bytes), (0, 1, 1000)):
        assert run.rows("klom", "hf://datasets/easydub/EasyDUB-dataset", *options) == expected
        paths = [request.path for request, _ in hub.log]
        n_api, n_bytes = sum(path.startswith("/api/") for path in paths), sum(size for _, size in hub.log + hub.cdn.log)
        print("raw", options, len(paths) - n_api, n_api, n_bytes)
        assert len(paths) - n_api <= limits[0]
        assert 0 < n_api <= limits[1]
        assert n_bytes <= limits[2]
        assert not [path for path in paths if "forget_3/" in path or "/models" in path]
        hub.log.clear()
        hub.cdn.log.clear()
