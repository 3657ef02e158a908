"""`merge` and `rename`: two people's work in one store."""

import shutil
import warnings

import msgspec
import numpy as np
import pytest
from holdings import flip

from easydub_store import StoreError, StoreWarning, create_store, open_store
from easydub_store.storage.keys import EnsembleKey, parent_of, parent_text
from easydub_store.storage.manifest import Model
from easydub_store.write.append import save_checkpoint
from easydub_store.write.transaction import update

LABELS = np.arange(30) % 3
SETS = {"a": [4, 3, 9], "b": [1, 2], "c": [7, 8, 11, 12]}


def values(seed, *classes):
    rng = np.random.default_rng(seed)
    return (np.linspace(-9, 9, 30) + rng.normal(size=(3, 30)) if not classes else rng.normal(size=(3, 30, 3))).astype(
        "f4"
    )


def files_of(path):
    return {file: file.stat().st_mtime_ns for file in path.rglob("*") if file.is_file()}


@pytest.fixture
def ours(path):
    store = create_store(path, 20, 10, labels=LABELS)
    for name in "ab":
        store.add_forget_set(SETS[name])
    store.add(values(0), "oracle", 1)
    store.add(values(1), "ga", 1)
    return store


@pytest.fixture
def other(tmp_path):
    return tmp_path / "other.store"


@pytest.fixture
def theirs(other):
    """Their set 2 is our set 1 in another order, and their set 1 is new."""
    store = create_store(other, 20, 10, labels=LABELS, class_names=["x", "y", "z"])
    store.add_forget_set(SETS["c"], "the new one")
    store.add_forget_set(SETS["a"][::-1])
    return store


def test_methods_come_to_the_forget_set_with_the_same_samples(ours, theirs):
    theirs.add(values(2), "pretrain")
    theirs.add(values(3), "oracle", 1)
    theirs.add(values(4), "oracle", 2)
    theirs.add(values(5), "scrub", 2, epoch=3, cost=0.25, params={"lr": 0.1})
    theirs.add({"forget": values(6)[:, SETS["a"][::-1]]}, "partial", 2)
    theirs.add(values(7), "scrub", 1)
    version = ours.version
    for dry_run, verb in {True: "would come", False: "came"}.items():
        with pytest.warns(StoreWarning, match=rf"Oracles {verb} from .*: 3 models of oracle \(forget set 3\)\. Every"):
            moves = ours.merge(theirs, "lab2/", dry_run=dry_run)
    assert [tuple(row.values()) for row in moves.to_pylist()] == [
        ("pretrain", None, None, None, "added", 3),
        ("oracle", 1, None, 2, "left out", 0),
        ("oracle", 3, None, 1, "added", 3),
        ("lab2/partial", 1, None, 2, "added", 3),
        ("lab2/scrub", 3, None, 1, "added", 3),
        ("lab2/scrub(lr=0.1)", 1, 3, 2, "added", 3),
    ]
    assert ours.version == version + 1
    for (method, number), seed in {("oracle", 1): 0, ("oracle", 3): 3, ("lab2/scrub(lr=0.1)", 1): 5}.items():
        np.testing.assert_array_equal(ours.margins(method, number), values(seed))
    for method, seed in {"pretrain": 2, "lab2/scrub(lr=0.1)": 5, "lab2/partial": 6}.items():
        np.testing.assert_array_equal(ours.margins(method, 1, "forget"), values(seed)[:, SETS["a"]])
    assert ours.sql("SELECT DISTINCT cost FROM models WHERE epoch = 3").fetchall() == [(0.25,)]
    assert ours.sql("SELECT DISTINCT description FROM forget_sets WHERE forget_set = 3").fetchall() == [
        ("the new one",)
    ]
    ours.verify()


def test_merging_again_brings_only_the_models_added_since(ours, theirs, other):
    theirs.add(values(1)[:2], "ga", 2)
    version = ours.version
    assert ours.merge(other)["outcome"].to_pylist() == ["already here"]
    assert ours.version == version
    theirs.add(np.r_[values(1)[2:], values(2)], "ga", 2)
    assert ours.merge(other)["n_models_added"].to_pylist() == [3]
    np.testing.assert_array_equal(ours.margins("ga", 1), np.r_[values(1), values(2)])


def test_every_clash_is_listed_before_anything_changes(run, ours, theirs, path, other):
    ours.add(values(2), "ft", 1, epoch=1)
    theirs.add(np.r_[values(1)[:1], values(3)[1:]], "ga", 2)
    theirs.add(values(4), "ft", 2, epoch=2)
    theirs.add(values(5), "new", 1)
    before = files_of(path)
    for flags in ([], ["--dry-run"]):
        message = run.error("merge", path, other, *flags)
        assert "ga (forget set 1) is in both, with different values for models 1, 2" in message
        assert "ft (forget set 1) is in both, with no model in common" in message
        assert "--prefix" in message
    rows = run.rows("merge", path, other, "--prefix", "b-", "--dry-run")
    assert [row["method"] for row in rows] == ["b-ft", "b-ga", "b-new"]
    assert files_of(path) == before
    assert run.rows("merge", path, other, "--prefix", "b-") == rows


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        (
            {"n_train": 21, "n_val": 9, "sequence_lengths": None},
            "21 training samples, not 20\n.*9 validation samples, not 10",
        ),
        ({"labels": np.roll(LABELS, 1)}, "labels differ on 30 samples: sample 0 is class 2, not 0"),
        ({"class_names": list("xyzw")}, "4 classes, not 3"),
        ({"class_names": list("xzy")}, "class 1 is called 'z', not 'y'"),
        ({"sequence_lengths": [10, 5, 5, 10]}, "4 sequences, not 3"),
        ({"sequence_lengths": [11, 9, 10]}, "sequence 0 has another length"),
    ],
)
def test_unlike_datasets_are_refused_with_nothing_written(path, other, facts, message):
    same = {"n_train": 20, "n_val": 10, "labels": LABELS, "class_names": list("xyz"), "sequence_lengths": [10] * 3}
    ours, theirs = create_store(path, **same), create_store(other, **same | facts)
    theirs.add(values(0), "pretrain")
    before = files_of(path)
    with pytest.raises(StoreError, match=message):
        ours.merge(theirs)
    assert files_of(path) == before


def test_logits_bring_their_labels_and_an_order_that_cannot_be_checked_is_said(path, theirs):
    theirs.add(values(0, 3), "ga", 1)
    ours = create_store(path, 20, 10)
    with pytest.warns(StoreWarning, match="only the numbers of samples could be compared"):
        ours.merge(theirs)
    np.testing.assert_array_equal(ours.logits("ga", 1), values(0, 3))
    assert ours.sql("SELECT label, class_name FROM samples WHERE sample_id = 4").fetchall() == [(1, "y")]


def test_damage_in_the_other_store_does_not_get_a_fresh_checksum(ours, theirs, path, other):
    theirs.add(values(2), "scrub", 2)
    [shard] = other.glob("segments/*/*.zarr/margins/c.0.0")
    flip(shard, at=0.1)
    with pytest.raises(StoreError, match=r"other\.store.*damaged"):
        ours.merge(other)
    assert open_store(path).version == ours.version


def test_rename_rewrites_no_values_and_older_versions_keep_the_name(run, ours, path):
    ours.add(values(2), "ga", 2, cost=0.5)
    before = files_of(path / "segments")
    run("rename", path, "ga", "ascent")
    renamed = open_store(path)
    assert files_of(path / "segments") == before
    assert renamed.info()["method"].to_pylist() == ["oracle", "ascent", "ascent"]
    assert renamed.sql("SELECT DISTINCT method FROM models WHERE cost = 0.5").fetchall() == [("ascent",)]
    np.testing.assert_array_equal(renamed.margins("ascent", 1), open_store(path, ours.version).margins("ga", 1))
    renamed.verify()


def test_a_family_is_renamed_with_its_settings(ours):
    for seed, rate in enumerate([0.1, 0.2], 2):
        ours.add(values(seed), "scrub", 1, params={"lr": rate})
    ours.rename("scrub", "v1")
    assert ours.info()["method"].to_pylist() == ["oracle", "ga", "v1(lr=0.1)", "v1(lr=0.2)"]
    refusals = {
        ("v1(lr=0.1)", "ga"): "already has ga",
        ("nothing", "x"): "no method 'nothing'",
        ("ga", "oracle"): "neither given nor taken",
        ("oracle", "x"): "neither given nor taken",
        ("ga", "all"): "cannot name a method",
    }
    for names, message in refusals.items():
        with pytest.raises(StoreError, match=message):
            ours.rename(*names)


def with_lineage(store, forget_set, parents):
    """Adds a method for each parent, whose models have checkpoints and started from that ensemble's of the same id."""

    def change(transaction):
        rows = [
            row
            | {"parent": parent_text(parents[key.method], model)}
            | save_checkpoint(store._catalog.backend, b"%d" % model)
            for (key, model), row in transaction.base.models.items()
            if key.method in parents
        ]
        transaction.set(models=(*transaction.manifest.models, *(msgspec.convert(row, Model) for row in rows)))

    for seed, method in enumerate(parents, 10):
        store.add(values(seed), method, forget_set)
    return open_store(update(store._catalog, "add", change)[0].where)


def lineage(store):
    found = {(key.method, model): parent_of(row) for (key, model), row in store._catalog.models.items()}
    return {method: parent for (method, model), parent in found.items() if model == 2 and parent}


@pytest.mark.parametrize("our_pretrain", ["none", "the same", "others"])
def test_a_parent_follows_its_method_and_never_becomes_one_of_our_unrelated_models(ours, theirs, our_pretrain):
    if our_pretrain != "none":
        ours.add(values(2 if our_pretrain == "the same" else 3), "pretrain")
    theirs.add(values(2), "pretrain")
    theirs.add(values(4), "ga", 1)
    pretrain = EnsembleKey("pretrain", None, None)
    ours.merge(with_lineage(theirs, 2, {"first": pretrain, "second": EnsembleKey("ga", 1, None)}), "b/")
    from_pretrain = {} if our_pretrain == "others" else {"b/first": (pretrain, 2)}
    assert lineage(ours) == {"b/second": (("b/ga", 3, None), 2)} | from_pretrain


def test_checkpoints_and_parents_are_merged_copied_verified_and_repaired(ours, theirs, path, other, tmp_path):
    theirs.add(values(4), "ga", 1)
    ours.merge(with_lineage(theirs, 2, {"second": EnsembleKey("ga", 1, None)}), "b/")
    shutil.rmtree(other)
    part = ours.copy(tmp_path / "part", method=["b/second", "oracle"], n_models=3)
    assert lineage(part) == lineage(ours) == {"b/second": (("b/ga", 3, None), 2)}
    [(name,)] = ours.sql("SELECT checkpoint FROM models WHERE method = 'b/second' AND model_id = 1").fetchall()
    flip(path / name)
    with pytest.raises(StoreError, match=r"checkpoint of b/second \(forget set 1\), model 1"):
        ours.verify()
    part.copy(path, method="b/second").verify()
    assert (path / name).read_bytes() == b"1"


@pytest.mark.parametrize("fact", ["architecture", "recipe"])
def test_another_network_or_recipe_is_warned_of(ours, theirs, other, fact):
    for store, word in ((ours, "ours"), (theirs, "theirs")):
        facts = {fact: word if fact == "architecture" else {"optimizer": word}}
        update(store._catalog, "train", lambda transaction, facts=facts: transaction.describe(**facts))
    theirs.add(values(5), "scrub", 2)
    with pytest.warns(StoreWarning, match="another network or recipe"):
        ours.merge(other)


def test_a_shared_pretrain_model_shows_that_unlabelled_samples_are_the_same(path, theirs):
    unlabelled = create_store(path, 20, 10)
    for store in (unlabelled, theirs):
        store.add(values(2), "pretrain")
    theirs.add(values(3), "scrub", 1)
    with warnings.catch_warnings(action="error"):
        unlabelled.merge(theirs)


def test_one_name_on_different_splits_is_a_clash(ours, theirs):
    theirs.add({"val": values(1)[:, 20:]}, "ga", 2)
    with pytest.raises(StoreError, match=r"ga \(forget set 1\) is in both, on different splits"):
        ours.merge(theirs)
