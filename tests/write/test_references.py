"""Which oracles and pretrain models count, whoever writes."""

import shutil

import numpy as np
import pytest

from easydub_store import StoreError, StoreWarning, build_store, open_store

TAKE_OVER = r"1 model at epoch 8 would take the place of the 6 of oracle \(forget set 1, epoch 7\)"


def other_epoch(tree, epoch, n_models):
    for file in list(tree.root.rglob("oracle/forget_1/*/net/id_*_epoch_7.npy")):
        if int(file.name.split("_")[1]) < n_models:
            shutil.copyfile(file, file.with_name(file.name.replace("epoch_7", f"epoch_{epoch}")))


def by_writer(store, tree, tmp_path):
    with store.writer("oracle", 1, epoch=8) as writer:
        writer.append(tree.margins[1][0] + 1)


def by_ingest(store, tree, tmp_path):
    other_epoch(tree, 8, 1)
    build_store(tree.root, tmp_path / "test.store")


def by_copy(store, tree, tmp_path):
    other = build_store(tree.root, tmp_path / "other")
    other.remove("oracle", 1)
    other.add(tree.margins[1][:1] + 1, "oracle", 1, epoch=8)
    other.copy(tmp_path / "test.store")


def by_add(store, tree, tmp_path):
    store.add(tree.margins[1][:1] + 1, "oracle", 1, epoch=8)


@pytest.mark.parametrize("write", [by_add, by_writer, by_ingest, by_copy])
def test_one_longer_run_cannot_take_the_oracles_place(store, tree, path, tmp_path, write):
    with pytest.raises(StoreError, match=TAKE_OVER):
        write(store, tree, tmp_path)
    assert open_store(path).version == 1


def test_nor_that_of_the_pretrain_models(store, tree):
    with pytest.raises(StoreError, match=r"the 6 of pretrain \(epoch 7\)"):
        store.add(tree.margins[None][:5] + 1, "pretrain", epoch=8)


def test_an_earlier_epoch_changes_no_score(store, tree):
    before = store.klom().per_sample
    store.add(tree.margins[1][:1] + 1, "oracle", 1, epoch=6)
    assert store.klom().per_sample == before


def test_as_many_models_take_over_with_a_warning_and_so_does_their_removal(store, tree):
    with pytest.warns(StoreWarning, match="take their place in scores"):
        store.add(tree.margins[1] + 1, "oracle", 1, epoch=8)
    np.testing.assert_array_equal(store.margins("oracle", 1), tree.margins[1] + 1)
    with pytest.warns(StoreWarning, match=r"scores use the 6 models of oracle \(forget set 1, epoch 7\)"):
        store.remove("oracle", 1, epoch=8)


def test_a_new_store_whose_last_epoch_has_fewer_oracles_says_so(tree, path):
    other_epoch(tree, 8, 1)
    with pytest.warns(StoreWarning, match=r"epoch 8\), which has 1 model where oracle .* has 6"):
        build_store(tree.root, path)
