"""One suite over local disk, S3, static HTTP and the Hub."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
from hub import SIGNATURE, TOKEN
from servers import RESET, Relay, Reply
from trees import SyntheticTree, contents

from easydub_store import StoreError, StoreWarning, build_store, open_store


def test_every_read_gives_the_same_answers(run, place, tree, store, path, tmp_path):
    url = place.hold(path)
    tree.assert_held_by(open_store(url), logits=True)
    for command, *options in (["klom"], ["info"], ["sql", "--named", "accuracy"], ["klom", "--at", 1, "--no-cache"]):
        assert run.rows(command, url, *options) == run.rows(command, path, *options)
    run("export", url, tmp_path / "out", "--as", "npy")
    assert contents(tmp_path / "out") == contents(tree.root)
    run("copy", url, tmp_path / "download")
    assert contents(tmp_path / "download/segments") == contents(path / "segments")


def test_ingest_writes_and_extends_a_store_anywhere(writable, tree):
    url = writable.new_url()
    build_store(tree.root, url, forget_set=1, n_models=3)
    reader = open_store(url)
    build_store(tree.root, url, logits=True)
    tree.assert_held_by(open_store(url), logits=True)
    assert (reader.version, len(reader.margins("pretrain"))) == (1, 3)
    np.testing.assert_array_equal(reader.margins("oracle", 1), tree.margins[1][:3])


def test_a_copy_grows_from_a_subset_to_the_whole(run, writable, tree, store, path):
    url = writable.new_url()
    rows = run.rows("copy", path, url, "--forget-set", 2, "--n-models", 4, "--no-logits")
    assert [(row["forget_set"], row["n_models"], row["n_with_logits"]) for row in rows] == [(None, 4, 0), (2, 4, 0)]
    assert run.rows("klom", url) == run.rows("klom", path, "--forget-set", 2, "--n-models", 4)
    tree.assert_held_by(store.copy(url), logits=True)
    assert store.copy(url).version == 2
    assert open_store(url).sql("SELECT count(*) FROM models").fetchall() == [(18,)]


def test_a_copy_never_mixes_stores_or_takes_a_folder(run, store, path, tmp_path):
    other = SyntheticTree(tmp_path / "other", seed=1)
    build_store(other.root, tmp_path / "other.store")
    before = contents(tmp_path)
    assert "differs from" in run.error("copy", path, tmp_path / "other.store")
    assert "is not a store" in run.error("copy", path, other.root)
    assert contents(tmp_path) == before


def test_a_damaged_source_is_not_copied(run, store, path, tmp_path):
    file = next(path.glob("segments/**/model_id/c.0"))
    file.write_bytes(file.read_bytes()[::-1])
    assert str(file) in run.error("copy", path, tmp_path / "copy")
    assert "interrupted" in run.error("info", tmp_path / "copy")


def test_an_interrupted_upload_resumes(s3, store, tree):
    def puts():
        return [request.path for request, _ in s3.log if request.method == "PUT" and "/segments/" in request.path]

    s3.fault = lambda request, answer: Reply(403) if request.method == "PUT" and len(puts()) >= 30 else answer(request)
    with pytest.raises(StoreError, match="access denied"):
        store.copy("s3://private/resumed")
    done, s3.fault = set(puts()[:26]), None
    s3.log.clear()
    tree.assert_held_by(store.copy("s3://private/resumed"), logits=True)
    assert puts()
    assert not done & set(puts())


def test_publishing_takes_few_commits_and_writes_a_card(hub, full_path):
    open_store(full_path).copy("hf://datasets/lab/dub", n_models=2)
    files = hub.files("lab/dub")
    assert len(hub.history["lab/dub"]) <= 5
    assert len(files) < 200
    assert not [name for name in files if name.startswith("staging")]
    card = files["README.md"].read_text()
    assert card.startswith("---\n")
    assert "easydub-store klom hf://datasets/lab/dub" in card


def test_a_hub_revision_is_pinned_once(hub, tree, store):
    store.copy("hf://datasets/lab/dub/in a folder", n_models=2)
    first = hub.history["lab/dub"][-1]
    hub.log.clear()
    reader = open_store("hf://datasets/lab/dub/in a folder")
    hub.commit("lab/dub", {"README.md": hub.blob(b"emptied")})
    np.testing.assert_array_equal(reader.margins("pretrain"), tree.margins[None][:2])
    assert [first in request.path for request, _ in hub.log] == [False] + [True] * (len(hub.log) - 1)
    assert open_store(f"hf://datasets/lab/dub@{first}/in a folder").version == 1


APPENDER = """
import json, sys, warnings, numpy as np, easydub_store
warnings.simplefilter("ignore")
store, writer = easydub_store.open_store(sys.argv[1]), int(sys.argv[2])
for k in range(int(sys.argv[3])):
    value = 100 * writer + k + 0.5
    print(json.dumps([store.add(np.full(75, value / 16), method="racing", forget_set=1)[0].model_ids[0].item(), value]))
"""


@pytest.mark.slow
def test_eight_processes_append_at_once(writable, store):
    url, n_each = writable.new_url(), 2 if writable.kind == "hub" else 5
    store.copy(url)
    commands = [[sys.executable, "-c", APPENDER, url, str(writer), str(n_each)] for writer in range(8)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    acknowledged = sorted(json.loads(line) for process in processes for line in process.communicate()[0].splitlines())
    view = open_store(url).margins("racing", 1)
    assert [model for model, _ in acknowledged] == view.model_ids.tolist() == list(range(8 * n_each))
    np.testing.assert_array_equal(16 * np.asarray(view), [[value] * 75 for _, value in acknowledged])


@pytest.mark.parametrize("writable", ["s3", "hub"], indirect=True)
def test_a_commit_whose_reply_is_lost_lands_once(writable, store, tree):
    target, lost = store.copy(writable.new_url()), []

    def lose_reply(request, answer):
        reply = answer(request)
        if not lost and (request.method, "/log/" in request.path or "/commit/" in request.path) in [
            ("PUT", True),
            ("POST", True),
        ]:
            lost.append(request)
            return RESET
        return reply

    writable.set_fault(lose_reply)
    target.add(tree.margins[1][:2], method="mine", forget_set=1)
    assert lost
    assert (target.version, target.margins("mine", 1).model_ids.tolist()) == (2, [0, 1])


def test_a_server_that_ignores_conditional_writes_takes_no_append(s3, store, tree):
    def unconditional(request, answer):
        reply = answer(request)
        return Reply(200) if reply.status == 412 else reply

    s3.fault = unconditional
    copied = store.copy("s3://private/careless")
    with pytest.raises(StoreError, match="ignores conditional writes"):
        copied.add(tree.margins[1], method="mine", forget_set=1)
    assert open_store("s3://private/careless").version == 1


def test_a_public_bucket_needs_no_credentials(run, s3, store, path, monkeypatch):
    for bucket in ("public", "private"):
        store.copy(f"s3://{bucket}/open")
    options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": s3.url}
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert run.rows("klom", "s3://public/open") == run.rows("klom", path)
    assert "No AWS credentials" in run.error("klom", "s3://private/open")
    assert open_store("s3://private/open", storage_options=options).version == 1


def test_places_that_hold_no_store_are_explained(run, s3, hub, web, store, path):
    assert "bucket" in run.error("info", "s3://nowhere/x", "--no-cache")
    assert "is not a store" in run.error("info", "s3://private/nothing")
    assert "does not exist, or is private" in run.error("info", "hf://datasets/lab/nothing")
    assert "owner/name" in run.error("info", "hf://nothing")
    assert "latest.json does not exist" in run.error("info", f"{web.url}/nothing")
    assert "read-only" in run.error("copy", path, f"{web.url}/new")
    assert "Cannot reach http://127.0.0.1:1/x" in run.error("info", "http://127.0.0.1:1/x")
    store.copy("hf://datasets/lab/dub")
    assert "no revision 'v9'" in run.error("info", "hf://datasets/lab/dub@v9")


@pytest.mark.parametrize("hint", [None, {"version": 1}])
def test_a_static_host_is_read_past_a_stale_hint(web, tree, path, hint):
    for count in range(1, 7):
        build_store(tree.root, path, n_models=count)
    (path / "latest.json").write_text(json.dumps(hint)) if hint else (path / "latest.json").unlink()
    assert open_store(web.url_of(path)).version == 6


def test_a_host_that_says_403_for_no_such_file_is_read(web, store, path):
    web.fault = lambda request, answer: Reply(403) if answer(request).status == 404 else answer(request)
    assert open_store(web.url_of(path)).version == 1


def is_shard(request):
    return "range" in request.headers


def short_range(request, answer):
    reply = answer(request)
    return (
        reply._replace(body=reply.body[:-9], headers={**reply.headers, "content-length": len(reply.body) - 9})
        if reply.status == 206
        else reply
    )


PASSING = {
    "429": lambda request, answer: Reply(429),
    "500": lambda request, answer: Reply(500),
    "503": lambda request, answer: Reply(503, headers={"retry-after": "0"}),
    "reset": lambda request, answer: RESET,
    "cut body": lambda request, answer: answer(request)._replace(sent=20),
    "short range": short_range,
}


@pytest.mark.parametrize("fault", PASSING)
def test_passing_faults_are_retried(remote, store, path, fault):
    url, seen = remote.hold(path), []

    def twice(request, answer):
        seen.append(name := (request.path, request.headers.get("range")))
        return PASSING[fault](request, answer) if seen.count(name) <= 2 else answer(request)

    remote.set_fault(twice)
    assert open_store(url).klom().summary.equals(store.klom().summary)


def test_a_server_that_ignores_range_gives_right_answers(remote, methods_path):
    url = remote.hold(methods_path)

    def whole(request, answer):
        if remote.kind != "s3" or not is_shard(request):
            return answer(request._replace(headers={k: v for k, v in request.headers.items() if k != "range"}))
        return Reply(
            200, (methods_path / request.path.split("/", 3)[3]).read_bytes()
        )  # the range is part of what is signed

    remote.set_fault(whole)
    np.testing.assert_array_equal(
        open_store(url).margins("ascent", 2)[60:, 700:], open_store(methods_path).margins("ascent", 2)[60:, 700:]
    )


def corrupt(request, answer):
    reply = answer(request)
    return reply._replace(
        body=reply.body[::-1], headers={k: v for k, v in reply.headers.items() if "checksum" not in k}
    )


LASTING = {
    "403": lambda request, answer: Reply(403),
    "is missing": lambda request, answer: Reply(404),
    "checksum": corrupt,
    "HTML page": lambda request, answer: Reply(200, b"<!DOCTYPE html><h1>Sign in</h1>", {"content-type": "text/html"}),
    "attempt 7: HTTP 502": lambda request, answer: Reply(502),
}


@pytest.mark.parametrize("cause", LASTING)
def test_lasting_faults_name_the_url_and_the_cause(run, remote, store, path, cause):
    url = remote.hold(path)
    remote.set_fault(lambda request, answer: LASTING[cause](request, answer) if is_shard(request) else answer(request))
    message = run.error("klom", url)
    assert f"{url}/segments/" in message
    assert cause in message
    remote.set_fault(None)
    assert run.rows("klom", url) == run.rows("klom", path), "nothing bad was cached"


def test_secrets_reach_no_message_no_store_and_no_other_host(run, hub, web, tree, store, path, tmp_path, cache_home):
    hub.serve_folder("lab/tree", tree.root)
    run("ingest", "hf://datasets/lab/tree", tmp_path / "from-hub")
    assert not any("authorization" in request.headers for request, _ in hub.cdn.log)
    hub.serve_folder("lab/store", path)
    hub.cdn.fault = lambda request, answer: Reply(403)
    messages = run.error("klom", "hf://datasets/lab/store")

    signed = web.url_of(path).replace("://", "://me:secret-password@") + "?sig=secret-query"
    messages += run("copy", signed, tmp_path / "from-web").output + run("info", signed).output
    assert all(
        request.query == {"sig": "secret-query"} and "authorization" in request.headers for request, _ in web.log
    )
    web.fault = lambda request, answer: Reply(302, headers={"location": f"{hub.cdn.url}/x?signature={SIGNATURE}"})
    with pytest.raises(StoreError, match="403") as caught:
        open_store(signed, storage_options={"headers": {"x-api-key": "secret-key"}})
    assert "secret" not in str([request.headers for request, _ in hub.cdn.log])
    written = [contents(folder) for folder in (tmp_path / "from-hub", tmp_path / "from-web", cache_home)]
    assert "secret" in TOKEN
    assert "secret" not in (messages + str(caught.value) + str(written)).replace("test_secrets", "")


def test_a_download_url_signed_for_one_range_is_not_reused(hub, methods_path):
    hub.serve_folder("lab/dub", methods_path)
    hub.cdn.signs_range = True
    np.testing.assert_array_equal(
        open_store("hf://datasets/lab/dub").margins("pretrain")[:, 3],
        open_store(methods_path).margins("pretrain")[:, 3],
    )


def test_proxies_are_used(remote, store, path, monkeypatch):
    url, proxy = remote.hold(path), Relay(remote.servers[0].url)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert open_store(url).info().equals(store.info())
    assert len(proxy.log) == len(remote.log) > 0
    proxy.stop()


def test_a_manifest_cannot_point_outside_the_store(store, path):
    file = path / "log/00000001.json"
    body = file.read_bytes()[79:].replace(
        json.loads(file.read_bytes())["segments"][0]["id"].encode(), b"../../../etc/abc"
    )
    file.write_bytes(b'{"checksum":"%s",' % hashlib.sha256(body).hexdigest().encode() + body)
    with pytest.raises(StoreError, match=r"is damaged.*segments\[0\].id"):
        open_store(path)


def test_offline_a_repeated_query_comes_from_the_cache(remote, store, path):
    url = remote.hold(path)
    expected = open_store(url).klom(forget_set=1).summary
    for server in remote.servers:
        server.stop()
    with pytest.warns(StoreWarning, match="offline"):
        offline = open_store(url)
    assert offline.klom(forget_set=1).summary.equals(expected)
    with pytest.raises(StoreError, match="Cannot reach"):
        offline.klom(forget_set=2)
    with pytest.raises(StoreError, match="Cannot reach"):
        open_store(url, cache=False)
