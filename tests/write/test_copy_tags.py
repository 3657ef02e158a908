"""A tag goes with a copy only where it names the same contents there."""

import warnings

import numpy as np
import pytest
from holdings import flip, holdings, store_of_format

from easydub_store import StoreError, StoreWarning, create_store, open_store
from easydub_store.write.transaction import Transaction

MARGINS = np.random.default_rng(0).normal(size=(4, 30)).astype(np.float32)


@pytest.fixture
def study(path):
    store = create_store(path, 20, 10, labels=np.arange(30) % 3)
    store.add_forget_set([4, 3, 9])
    store.add(MARGINS, "oracle", 1)
    store.add(MARGINS[:2] + 1, "mine", 1, cost=0.5)
    store.annotate({"sample_id": [0, 5], "site": ["north", "south"]})
    return store


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


def everything(path, version=None):
    store = open_store(path, version)
    return holdings(store), store.sql("FROM samples ORDER BY sample_id").fetchall(), store._catalog.dataset


def tags(path):
    return set(open_store(path)._catalog.manifest.tags)


CHANGES = {
    "nothing": lambda store: None,
    "more models": lambda store: store.add(MARGINS[2:] + 1, "mine", 1),
    "replaced": lambda store: store.add(MARGINS + 2, "mine", 1, replace=True),
    "another cost": lambda store: store.add(MARGINS[:2] + 1, "mine", 1, cost=0.25, replace=True),
    "removed": lambda store: store.remove("mine"),
    "renamed": lambda store: store.rename("mine", "ours"),
    "a forget set": lambda store: store.add(MARGINS + 3, "oracle", store.add_forget_set([1, 2])),
    "annotated": lambda store: store.annotate({"sample_id": [5], "site": ["east"], "age": [3]}),
    "pruned": lambda store: (store.remove("mine"), store.compact(prune=True, keep_days=0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tag_names_the_same_contents_in_the_copy_whatever_came_after_it(study, path, target, change):
    study.tag("submitted")
    CHANGES[change](study)
    version = study.copy(target).version
    assert study.copy(target).version == version
    open_store(target).compact(prune=True, keep_days=0)
    for name in ("submitted", None):
        assert everything(target, name) == everything(path, name)
        open_store(target, name).verify()


def test_the_history_of_a_copy_shows_what_was_replaced_after_the_tag(study, target):
    study.tag("submitted")
    study.add(MARGINS[:2] + 2, "mine", 1, replace=True)
    assert "replaced mine" in study.copy(target).history()["changed"][-1].as_py()


def test_a_backup_gets_each_new_tag_and_a_copy_of_an_older_version_only_the_earlier_ones(study, path, target, tmp_path):
    study.copy(target)
    for name, change in {"first": "more models", "second": "a forget set", "third": "replaced"}.items():
        CHANGES[change](study)
        study.tag(name)
        if name != "second":
            study.copy(target)
    open_store(path, "second").copy(tmp_path / "older")
    assert (tags(target), tags(tmp_path / "older")) == ({"first", "second", "third"}, {"first", "second"})
    for name in (*tags(path), None):
        assert everything(target, name) == everything(path, name)
    assert everything(tmp_path / "older") == everything(path, "second")


@pytest.mark.filterwarnings("ignore:.*cannot score these models")
@pytest.mark.parametrize("subset", [{"n_models": 1}, {"method": "mine"}, {"forget_set": 1}, {"logits": False}], ids=str)
def test_a_subset_gets_no_tag(study, target, subset):
    study.tag("submitted")
    with pytest.warns(StoreWarning, match="tag submitted was not copied, since a subset"):
        study.copy(target, **subset)
    with pytest.raises(StoreError, match="submitted"):
        open_store(target, "submitted")


OWN_WORK = {
    "a method": lambda store: store.add(MARGINS + 5, "theirs", 1),
    "an oracle": lambda store: store.add(MARGINS[:1] + 5, "oracle", 1),
    "a forget set": lambda store: store.add_forget_set([7]),
    "an annotation": lambda store: store.annotate({"sample_id": [1], "site": ["west"]}),
    "a column": lambda store: store.annotate({"sample_id": [1], "age": [3]}),
    "a cost": CHANGES["another cost"],
}


@pytest.mark.parametrize("work", OWN_WORK)
def test_a_destination_with_work_of_its_own_keeps_it_and_gets_no_tag(study, target, work):
    OWN_WORK[work](study.copy(target))
    before = everything(target)
    study.tag("submitted")
    with pytest.warns(StoreWarning, match="tag submitted was not copied"):
        study.copy(target)
    assert (tags(target), everything(target)) == (set(), before)


def test_a_tag_that_was_moved_in_the_source_stays_as_it_was_in_the_copy(study, path, target):
    study.tag("submitted")
    study.copy(target)
    before = everything(target, "submitted")
    study.tag("submitted", delete=True)
    CHANGES["more models"](study)
    study.tag("submitted")
    with pytest.warns(StoreWarning, match="tag submitted was not copied"):
        study.copy(target)
    assert (everything(target, "submitted"), everything(target)) == (before, everything(path))


def test_nothing_is_dropped_from_a_destination_that_has_moved_on_from_the_tag(study, target):
    study.tag("submitted")
    OWN_WORK["a method"](study.copy(target))
    before = everything(target)
    study.remove("mine")
    study.copy(target)
    assert everything(target) == before


def test_a_copy_that_stopped_after_a_tagged_version_goes_on_from_it(study, path, target, monkeypatch):
    study.tag("submitted")
    CHANGES["replaced"](study)
    commit = Transaction.commit

    def only_the_first(transaction, operation):
        if transaction.version > 1:
            raise KeyboardInterrupt
        return commit(transaction, operation)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Transaction, "commit", only_the_first)
        study.copy(target)
    study.copy(target)
    for name in ("submitted", None):
        assert everything(target, name) == everything(path, name)


@pytest.mark.parametrize("number", [1, 2])
def test_a_tag_on_a_version_that_an_earlier_release_wrote_is_copied(path, target, number):
    store = open_store(store_of_format(number, path))
    with warnings.catch_warnings(action="ignore", category=StoreWarning):  # of the upgrade
        store.tag("old")
    store.remove(store.info()["method"][-1].as_py())
    store.copy(target)
    for name in ("old", None):
        assert everything(target, name) == everything(path, name)
        open_store(target, name).verify()


@pytest.mark.parametrize("kind", ["shard", "table"])
def test_a_copy_repairs_what_only_a_tagged_version_holds(study, path, target, kind):
    study.tag("submitted")
    CHANGES["replaced"](study)
    CHANGES["annotated"](study)
    study.copy(target)
    manifest = open_store(path, "submitted")._catalog.manifest
    files = {
        "shard": manifest.segments[-1].shard_path("margins", 0),
        "table": manifest.tables["annotation/0/site"].path,
    }
    flip(path / files[kind])
    with pytest.raises(StoreError, match="checksum"):
        open_store(path, "submitted").verify()
    open_store(target).copy(path)
    open_store(path, "submitted").verify()


def test_a_tag_survives_the_merging_of_its_segments(study, path, target):
    study.add(MARGINS[2:] + 1, "mine", 1)
    study.tag("submitted")
    study.compact()
    study.copy(target).verify(path)
    for name in ("submitted", None):
        assert everything(target, name) == everything(path, name)
