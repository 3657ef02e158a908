"""Trees that must be refused, in one report, with the store left as it was."""

import pickle
import re
import shutil

import numpy as np
import pytest
from project import REPOSITORY
from trap import Trap
from trees import SyntheticTree, contents

from easydub_store import StoreError, StoreWarning, build_store

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 200128\n"


FAULTS = {
    "git lfs pull": lambda p: p.write_text(POINTER),
    "is empty": lambda p: p.write_bytes(b""),
    "is cut off:": lambda p: p.write_bytes(p.read_bytes()[:-3]),
    "is cut off in its header": lambda p: p.write_bytes(p.read_bytes()[:40]),
    "longer than its header": lambda p: p.write_bytes(p.read_bytes() * 2),
    "damaged header": lambda p: p.write_bytes(p.read_bytes().replace(b"shape", b"sh(pe")),
    "HTML page": lambda p: p.write_text("<!DOCTYPE html><title>Sign in</title>"),
    "pickled": lambda p: np.save(p, np.array([Trap(p.with_name("trap"))])),
    "never loaded": lambda p: p.write_bytes(pickle.dumps(Trap(p.with_name("trap")))),
    "NaN at position 2": lambda p: np.save(p, np.where(np.arange(len(np.load(p))) == 2, np.nan, np.load(p))),
    "wrong length": lambda p: np.save(p, np.load(p)[:-1]),
    "not real numbers": lambda p: np.save(p, np.load(p).astype(complex)),
    "int64 values": lambda p: np.save(p, np.load(p).astype(int)),
    "--skip-incomplete": lambda p: p.unlink(),
    "broken link": lambda p: (p.unlink(), p.symlink_to("nowhere")),
}


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.parametrize("folder", ["pretrain/retain", "oracle/forget_2/forget"])
def test_a_bad_file_alone_is_blamed(run, tree, path, message, folder):
    file = tree.path(folder, 0)
    FAULTS[message](file)
    report = run.error("ingest", tree.root, path)
    assert "has 1 problem," in report
    assert str(file.relative_to(tree.root)) in report
    assert message in report
    assert not path.exists()
    assert not list(tree.root.rglob("trap"))


def test_one_report_lists_every_problem_and_the_store_is_untouched(run, tree, path):
    build_store(tree.root, path, n_models=1, forget_set=1)
    before = contents(path)
    folders = ["pretrain/val", "oracle/forget_1/retain", "oracle/forget_2/val"]
    files = [tree.path(folder, model) for folder in folders for model in range(1, 6)]
    for file, fault in zip(files, FAULTS.values(), strict=True):
        fault(file)
    np.save(tree.index_path(2), [60, *tree.forget[2][1:]])
    report = run.error("ingest", tree.root, path)
    for file in [*files[:10], *files[11:], tree.index_path(2)]:
        assert str(file.relative_to(tree.root)) in report
    assert str(files[10].relative_to(tree.root)) in report, "a val file's length does not depend on the bad index"
    assert contents(path) == before


def test_verify_counts_each_bad_file_of_its_source_once_and_gives_it_its_fix(run, tree, path):
    build_store(tree.root, path)
    files = [tree.path("oracle/forget_1/forget", 0), tree.path("oracle/forget_2/val", 1)]
    for file in files:
        FAULTS["git lfs pull"](file)
    report = run.error("verify", path, "--against", tree.root)
    assert [report.count(str(file.relative_to(tree.root))) for file in files] == [1, 1]
    assert sum(map(int, re.findall(r"has (\d+) problem", report))) == 2
    assert report.count("git lfs pull") == 2


def test_segments_written_before_a_late_problem_are_removed(run, tree, path):
    build_store(tree.root, path, n_models=1)
    before = contents(path)
    FAULTS["NaN at position 2"](tree.path("oracle/forget_2/val", 5))
    run.error("ingest", tree.root, path)
    assert contents(path) == before


def test_a_clone_without_lfs_gets_a_short_report(run, tmp_path, path):
    tree = SyntheticTree(tmp_path / "tree", n_models=25)
    for file in tree.root.rglob("*.npy"):
        file.write_text(POINTER)
    report = run.error("ingest", tree.root, path)
    assert report.count("git lfs pull") == 1
    assert "oracle/forget_2/val/net: each of 25 files" in report
    assert len(report.splitlines()) < 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids: [*ids[:-1], 60], "out of range (0 to 59): 60"),
        (lambda ids: [*ids[:-1], -1], "out of range (0 to 59): -1"),
        (lambda ids: [*ids[:-2], 7, 7], "repeated indices: 7"),
        (lambda ids: ids + 0.5, "whole numbers"),
        (lambda ids: [], "not empty"),
        (lambda ids: (ids + 1) % 60, "does not select pretrain's margins"),
        (lambda ids: np.roll(ids, 1), "does not select pretrain's margins"),
    ],
)
def test_a_bad_forget_index_is_named(run, tree, path, change, message):
    np.save(tree.index_path(2), change(tree.forget[2]))
    report = run.error("ingest", tree.root, path)
    assert "forget_set_2.npy" in report
    assert message in report
    run("ingest", tree.root, path, "--forget-set", 1)


def test_one_misordered_pretrain_copy_is_found(run, tree, path):
    file = tree.edit("pretrain/forget_2", 5, lambda values: values[::-1])
    assert f"{file.relative_to(tree.root)} does not match" in run.error("ingest", tree.root, path)


def test_logits_in_another_order_than_their_margins_bring_a_warning(tree, path):
    tree.edit("oracle/forget_2/forget", 0, lambda values: values[::-1], "logits")
    with pytest.warns(StoreWarning, match="do not give its margins"):
        build_store(tree.root, path, logits=True)


def test_skipping_an_incomplete_model_keeps_the_others_ids(tree, path):
    tree.path("oracle/forget_1/val", 2).unlink()
    with pytest.warns(StoreWarning, match=r"Skipped 1 incomplete model of oracle \(forget set 1, epoch 7\): 2"):
        view = build_store(tree.root, path, skip_incomplete=True).margins("oracle", 1)
    assert view.model_ids.tolist() == [0, 1, 3, 4, 5]
    np.testing.assert_array_equal(view, tree.margins[1][view.model_ids])


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        ("forget_sets", "forget_set_1.npy is missing"),
        ("margins/toy/oracle/forget_1/val", "val/net/id_5_epoch_7.npy is missing"),
    ],
)
def test_a_missing_folder_is_reported(run, tree, path, gone, message):
    shutil.rmtree(tree.root / gone)
    assert message in run.error("ingest", tree.root, path)


def test_a_changed_file_clashes_with_the_store(run, tree, store, path):
    file = tree.edit("oracle/forget_1/val", 4, lambda values: values + 1)
    report = run.error("ingest", tree.root, path)
    assert f"{file.relative_to(tree.root)} differs from what the store holds" in report
    assert "has 1 problem," in report


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seed": 1}, "differs from the store's forget set"), ({"n_val": 16}, "16 validation samples")],
)
def test_another_tree_never_joins_a_store(run, store, path, tmp_path, options, message):
    other = SyntheticTree(tmp_path / "other", **options)
    before = contents(path)
    assert message in run.error("ingest", other.root, path)
    assert contents(path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda labels: labels[:60], "60 labels for 75"),
        (lambda labels: labels + 1, "the label 4, but there are 4 classes"),
        (np.flip, "contradicts"),
    ],
)
def test_wrong_labels_are_refused(tree, path, change, message):
    with pytest.raises(StoreError, match=message):
        build_store(tree.root, path, labels=change(tree.labels))
    assert not path.exists()


def test_wrong_places_are_explained(run, tree, store, path, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.tex").write_text("mine")
    assert "already holds thesis.tex" in run.error("ingest", tree.root, tmp_path / "notes")
    assert "thesis.tex" in run.error("ingest", tree.root, tmp_path / "notes" / "thesis.tex")
    assert contents(tmp_path / "notes") == {"thesis.tex": b"mine"}
    assert "no tree in a known layout" in run.error("ingest", tmp_path / "notes", path)
    assert "not a folder" in run.error("ingest", tmp_path / "nowhere", path)
    assert "already a store" in run.error("ingest", path, tree.root)
    assert "no such folder" in run.error("info", tmp_path / "nowhere")
    assert "forget sets are: 1, 2" in run.error("ingest", tree.root, path, "--forget-set", 3)
    assert "Cannot open" in run.error("info", "nonsense://x")


def test_two_architectures_are_never_mixed(run, tree, path):
    folder = tree.path("pretrain/retain", 0).parent
    shutil.copytree(folder, folder.with_name("vit"))
    assert "more than one architecture" in run.error("ingest", tree.root, path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{epoch}", "{era}", "{era} is not a placeholder"),
        ('"forget_sets/', '"../forget_sets/', "inside the tree"),
        ("labels =", "lables =", "unknown field `lables`"),
        ('samples = "val"', 'samples = "test"', "'test'"),
        ('samples = "val"', "samples = val", "line 13"),
        ('"forget", "val"]', '"forget"]', "needs a path for val"),
        ('"forget", "val"]', '"val"]', "one each for retain and forget"),
        ('method = "oracle"', "", "either the key `method` or a {method}"),
        ("/{samples}/", "/", "need a {samples}"),
        ('samples = "train"', 'samples = "retain"', "pretrain models have no retain split"),
        ("oracle/forget_{forget_set}", "oracle", "{forget_set} belongs in every path"),
        ("forget_set_{forget_set}", "forget_set", "`forget_sets` needs a {forget_set}"),
    ],
)
def test_a_bad_layout_is_explained(run, tree, path, tmp_path, old, new, message):
    layout = tmp_path / "mine.toml"
    layout.write_text((REPOSITORY / "ingest/easydub.toml").read_text().replace(old, new))
    report = run.error("ingest", tree.root, path, "--layout", layout)
    assert "mine.toml" in report
    assert message in report
