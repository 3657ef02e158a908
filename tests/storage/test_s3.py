"""Narrow policies and other makers' servers, played by a relay in front of a real S3 server."""

import numpy as np
import pytest
from servers import Reply

from easydub_store import StoreError, build_store, open_store
from easydub_store.storage.backends import open_backend


def s3_error(status, code, message):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


DENIED = s3_error(403, "AccessDenied", "Access Denied")


def as_backblaze(request, answer):
    if "if-none-match" in request.headers:
        return s3_error(501, "NotImplemented", "A header you provided implies functionality that is not implemented")
    return answer(request)


def without_delete(request, answer):
    return DENIED if request.method == "DELETE" or "delete" in request.target else answer(request)


def without_list(request, answer):
    """Without ListBucket, S3 does not say that a key is missing either."""
    if "list-type" in request.query:
        return DENIED
    reply = answer(request)
    return DENIED if reply.status == 404 else reply


@pytest.fixture
def url(s3, tmp_path):
    return f"s3://private/{tmp_path.name}"


def test_backblaze_takes_a_new_store_and_refuses_an_append_before_any_upload(s3, url, tree):
    s3.fault = as_backblaze
    tree.assert_held_by(build_store(tree.root, url, logits=True), logits=True)
    s3.log.clear()
    with pytest.raises(StoreError, match="does not implement conditional writes"):
        open_store(url).add(tree.margins[1], "mine", 1)
    assert [request.path.split("/")[3] for request, _ in s3.log if request.method == "PUT"] == ["staging"]
    assert not open_backend(url).create("latest.json", b"{}")


def test_a_writer_needs_no_right_to_delete(s3, url, tree, store):
    s3.fault = without_delete
    loser, winner = store.copy(url), open_store(url)

    def overtake(request, answer):
        if request.method == "PUT" and "/log/" in request.path:
            s3.fault = without_delete
            winner.add(tree.margins[1][:2], "mine", 1)
        return without_delete(request, answer)

    s3.fault = overtake
    loser.add(tree.margins[1][2:5], "mine", 1)
    np.testing.assert_array_equal(open_store(url).margins("mine", 1), tree.margins[1][:5])
    with pytest.raises(StoreError, match="s3:DeleteObject"):
        loser.compact(prune=True, keep_days=0)


def test_a_reader_needs_no_right_to_list(run, s3, url, tree, store, tmp_path):
    store.copy(url).add(tree.margins[1], "mine", 1)
    s3.fault = without_list
    assert run.rows("verify", url)[0]["version"] == 2
    tree.assert_held_by(open_store(url).copy(tmp_path / "download"), logits=True)
    assert "a file that does not exist is denied too" in run.error("info", url, "--at", 9)

    shard = next(name for name in open_backend(str(tmp_path / "download")).walk("segments") if name.endswith("c.0.0"))
    open_backend(url).delete([shard])
    assert f"{shard} is missing" in run.error("verify", url)


def test_a_tree_cannot_be_read_without_listing_and_the_right_is_named(run, s3, url, path):
    s3.fault = without_list
    assert "s3:ListBucket" in run.error("ingest", url, path)


def test_a_file_that_changed_since_it_was_listed_is_not_cached_as_the_old_one(url):
    backend = open_backend(url)
    backend.write("labels.npy", b"old")
    [entry] = backend.entries("")
    backend.write("labels.npy", b"new")
    with pytest.raises(StoreError, match="has changed since"):
        backend.read_source(entry.name, entry.size, entry.stamp)
    backend.write("labels.npy", b"old")
    assert backend.read_source(entry.name, entry.size, entry.stamp) == b"old"


def test_the_cache_tells_apart_the_endpoints_of_two_profiles(s3, url, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("".join(f"[profile p{n}]\nendpoint_url = http://127.0.0.1:{n}\n" for n in (1, 2)))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    identities = set()
    for profile in ("p1", "p2"):
        monkeypatch.setenv("AWS_PROFILE", profile)
        identities.add(open_backend(url).identity)
    assert len(identities) == 2
