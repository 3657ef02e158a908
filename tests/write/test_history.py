"""`history` and tags: any past result can be found again."""

import json

import numpy as np
import pytest
from holdings import UPGRADED, delete, flip, holdings, shrink_log, store_of_format
from trees import contents

from easydub_store import StoreError, create_store, open_store
from easydub_store.storage.keys import EnsembleKey, parent_text
from easydub_store.write import compact
from easydub_store.write.append import Finished
from easydub_store.write.spool import Spool

MARGINS = np.random.default_rng(0).normal(size=(8, 30)).astype(np.float32)


@pytest.fixture
def store(path, monkeypatch):
    """Version 3, with two models."""
    shrink_log(monkeypatch)
    store = create_store(path, 20, 10)
    store.add(MARGINS[:2], "mine", store.add_forget_set([4, 3, 9]))
    return store


def test_history_says_what_each_version_changed(run, store, path):
    store.tag("first")
    store.add(MARGINS[2:3], "mine", 1)
    store.compact()
    store.add(MARGINS[3:], "mine", 1, replace=True)
    store.rename("mine", "scrub")
    store.annotate({"sample_id": [0], "site": ["north"]})
    store.remove("scrub")
    rows = run.rows("history", path)
    assert [(row["version"], row["operation"], row["changed"], row["tags"]) for row in rows] == [
        (1, "create", "custom, with 30 samples", ""),
        (2, "add-forget-set", "added forget set 1", ""),
        (3, "add", "added 2 models to mine (forget set 1)", "first"),
        (4, "tag", "tagged version 3 as first", ""),
        (5, "add", "added 1 model to mine (forget set 1)", ""),
        (6, "compact", "merged 2 segments into 1", ""),
        (7, "add", "replaced mine (forget set 1) with 5 models", ""),
        (8, "rename", "renamed mine to scrub", ""),
        (9, "annotate", "annotated site", ""),
        (10, "remove", "removed 5 models of scrub (forget set 1)", ""),
    ]
    assert open_store(path, 1).history().to_pylist() == rows


def test_history_leaves_out_pruned_versions_and_names_damaged_ones(store, path):
    store.tag("first")
    for model in range(2, 4):
        store.add(MARGINS[[model]], f"m{model}", 1)
    store.compact(prune=True, keep_days=0)
    assert store.history()["version"].to_pylist() == [3, store.version - 1, store.version]
    assert store.history()["changed"][1].as_py().startswith("added 1 model to m2 (forget set 1), 1 model to m3")
    flip(path / "log/00000003.json")
    assert "cannot be read" in store.history()["changed"][0].as_py()


def test_a_tagged_version_survives_every_prune_anywhere_until_its_tag_goes(run, writable, store, path):
    url, before = writable.hold(path), holdings(store)
    version = open_store(url).version
    run("remove", url, "--method", "mine")
    run("tag", url, "submitted", "--at", version)
    for _ in range(2):
        [row] = run.rows("compact", url, "--prune", "--keep-days", 0)
        assert row["n_bytes_held_back"] == 0
    assert holdings(open_store(url, "submitted", cache=False)) == before
    assert run.rows("verify", url, "--at", "submitted")[0]["version"] == version
    run("tag", url, "submitted", "--delete")
    assert run.rows("compact", url, "--prune", "--keep-days", 0)[0]["n_files_freed"]
    assert "was pruned" in run.error("info", url, "--at", version)


def test_a_tag_can_be_renamed_after_a_prune(store, path):
    store.tag("draft")
    open_store(path).compact(prune=True, keep_days=0)
    store.tag("draft", delete=True)
    store.tag("final")
    assert open_store(path, "final").version == store.version == 3


def test_a_version_that_a_running_prune_has_given_up_gets_no_tag(store, path, monkeypatch):
    def tag_and_go_on(*arguments):
        with pytest.raises(StoreError, match="cannot be tagged"):
            store.tag("late")
        return free(*arguments)

    free, other = compact._Prune.free, open_store(path)
    other.remove("mine")
    monkeypatch.setattr(compact._Prune, "free", tag_and_go_on)
    assert other.compact(prune=True, keep_days=0)["n_versions_pruned"][0].as_py() >= 3


@pytest.mark.parametrize("damage", [flip, delete])
def test_nothing_is_pruned_while_a_tagged_version_cannot_be_read(store, path, damage):
    store.tag("first")
    store.remove("mine")
    damage(path / "log/00000003.json")
    before = contents(path / "segments")
    with pytest.raises(StoreError, match=r"Nothing was pruned.* delete its tag"):
        store.compact(prune=True, keep_days=0)
    assert contents(path / "segments") == before


def test_wrong_tags_are_explained(store, path):
    store.tag("first")
    store.tag("first")
    for name in ("7", "", " first", "a\nb", 7):
        with pytest.raises(StoreError, match="cannot be a tag"):
            store.tag(name)
    with pytest.raises(StoreError, match="already names version 3"):
        open_store(path).tag("first")
    for ask in (lambda: open_store(path, "frist"), lambda: store.tag("frist", delete=True)):
        with pytest.raises(StoreError, match=r"no tag 'frist'\. Its tags are: first"):
            ask()
    assert open_store(path).version == 4


def test_a_list_in_place_of_a_name_is_refused_and_is_no_glob(store):
    store.rename("mine", "m")
    with pytest.raises(StoreError, match=r"no such ensemble of \['m'\]"):
        store.remove(["m"])
    with pytest.raises(StoreError, match=r"no tag \['first'\]"):
        store.tag(["first"], delete=True)


def test_only_a_version_with_tags_has_the_format_that_release_0_1_refuses(store, path):
    store.tag("first")
    store.add(MARGINS[2:3], "mine", 1)
    store.tag("first", delete=True)
    assert [json.loads(file.read_bytes())["format"] for file in sorted(path.glob("log/*.json"))] == [2, 2, 2, 3, 3, 2]


@pytest.mark.filterwarnings(UPGRADED.replace("2", "3"))
@pytest.mark.parametrize("number", [1, 2])
def test_a_released_store_has_a_history_and_takes_a_tag(path, number):
    old = open_store(store_of_format(number, path))
    before, rows = holdings(old), old.history().to_pylist()
    assert rows[-1]["version"] == old.version
    assert all(row["created"] for row in rows)
    old.tag("released")
    latest = open_store(path)
    latest.remove("oracle")
    latest.compact(prune=True, keep_days=0, upgrade=True)
    tagged = open_store(path, "released")
    tagged.verify()
    assert holdings(tagged) == before


def test_a_models_parent_follows_a_rename_and_not_a_replacement(store, path, monkeypatch):
    parent, child = EnsembleKey("mine", 1, None), EnsembleKey("relearned", 1, None)
    with Spool(store._catalog, "unlearn") as spool:
        spool.put(Finished(child, MARGINS[2], None, {"parent": parent_text(parent, 0)}, model_id=0))
    store.rename("mine", "salun")
    assert store._catalog.parent(child) == parent._replace(method="salun")
    monkeypatch.setattr("easydub_store.storage.log.now", lambda: "2999-01-01T00:00:00+00:00")
    store.add(MARGINS[3:], "salun", 1, replace=True)
    assert store._catalog.parent(child) is None


def test_each_of_several_tagged_versions_keeps_its_pages_and_checkpoints(store, path):
    expected = {}
    for name in ("a", "b"):
        with Spool(store._catalog, "unlearn") as spool:
            for row, margins in enumerate(MARGINS):
                spool.put(Finished(EnsembleKey(name, 1, None), margins, None, {}, checkpoint=b"weights"))
                if row >= 3 and spool.snapshot.manifest.entry.pages:
                    break
        store = open_store(path)
        assert store._catalog.manifest.entry.pages
        expected[name] = holdings(store)
        store.tag(name)
        store.remove(name)
    store.compact(prune=True, keep_days=0)
    for name, held in expected.items():
        open_store(path, name).verify()
        assert holdings(open_store(path, name)) == held


def test_a_reader_of_a_tagged_version_reads_on_through_a_prune(store, path):
    store.tag("first")
    reader = open_store(path, "first")
    store.add(MARGINS[2:], "mine", store.add_forget_set([1, 2]))
    store.remove("mine")
    store.compact(prune=True, keep_days=0)
    np.testing.assert_array_equal(reader.margins("mine", 1, "forget"), MARGINS[:2, [4, 3, 9]])
