"""The real gcsfs against a stand-in."""

import logging

import numpy as np
import pytest
from gcs import gcs_error
from servers import Reply

from easydub_store import StoreError, open_store
from easydub_store.storage.backends import open_backend

pytestmark = pytest.mark.slow
URL = "gs://bucket/dub.store"


def test_a_store_is_copied_read_cached_and_pruned(run, gcs, tree, store, path):
    tree.assert_held_by(store.copy(URL), logits=True)
    assert run.rows("klom", URL) == run.rows("klom", path)
    gcs.log.clear()
    run("klom", URL)
    assert not [request for request, _ in gcs.log if "/segments/" in request.path]
    open_store(URL).add(tree.margins[1], "mine", 1)
    open_store(URL).compact(prune=True, keep_days=0)
    assert run.rows("verify", URL)[0]["version"] > 2


def test_the_loser_of_a_race_appends_after_the_winner(gcs, tree, store):
    loser, winner = store.copy(URL), open_store(URL)

    def overtake(request, answer):
        if request.query.get("ifGenerationMatch") == "0":
            gcs.fault = None
            winner.add(tree.margins[1][:2], "mine", 1)
        return answer(request)

    gcs.fault = overtake
    loser.add(tree.margins[1][2:5], "mine", 1)
    assert (winner.version, loser.version) == (2, 3)
    np.testing.assert_array_equal(open_store(URL).margins("mine", 1), tree.margins[1][:5])


def test_a_file_that_came_after_a_listing_is_seen(gcs):
    reader, writer = open_backend(URL), open_backend(URL)
    writer.write("log/first", b"1")
    assert reader.names("log") == ["first"]
    assert writer.create("log/second", b"2")
    assert not reader.create("log/second", b"other")
    assert reader.read("log/second") == b"2"


@pytest.mark.parametrize(
    ("status", "reason", "fix"),
    [
        (401, "Anonymous caller does not have storage.objects.get access", "gcloud auth"),
        (403, "The billing account is disabled", "Check your access"),
        (400, "Bucket is a requester pays bucket", "requester_pays"),
        (409, "The object is under a hold", "Fix that"),
    ],
)
def test_a_refusal_is_one_message_with_no_traceback(run, gcs, monkeypatch, status, reason, fix):
    monkeypatch.setattr(logging.root, "handlers", [])  # as outside pytest
    gcs.fault = lambda request, answer: gcs_error(status, reason)
    message = run.error("info", URL)
    assert "bucket/dub.store" in message
    assert fix in message
    assert reason in message or status == 400
    assert "Traceback" not in message


def test_a_shard_that_ends_before_a_range_is_damage(gcs, store):
    store.copy(URL)
    gcs.fault = lambda request, answer: Reply(416) if "range" in request.headers else answer(request)
    with pytest.raises(StoreError, match="cut short"):
        open_store(URL).klom()


def test_a_missing_bucket_is_named(run, gcs, store, path):
    assert "bucket of" in run.error("copy", path, "gs://nowhere/dub.store")
