"""The real margins of tests/data/mini.npz, as arrays and as files. tests/data/README.md describes them."""

import shutil

import numpy as np
from project import TEST_DATA
from published_layout import TreeWriter

METHODS = ("ascent", "finetune", "retrain")
N_TRAIN, N_CLASSES = 1000, 10


def mini_array(name):
    """Such as `labels`, `forget_set_2`, or the float32 margins (100, 1250) of `pretrain`, `oracle_2` or `ascent`."""
    with np.load(TEST_DATA / "mini.npz") as packed:
        array = packed[name]
    return array if array.ndim == 1 else array.T.copy().view("<f4")[..., 0]


def synthetic_logits(margins, labels, rng):
    """Random logits (model, sample, class) that have these margins."""
    is_label = np.arange(N_CLASSES) == labels[:, None]
    logits = np.where(is_label, -np.inf, rng.normal(scale=2, size=(*margins.shape, N_CLASSES)))
    logits[:, is_label] = margins + np.log(np.exp(logits).sum(axis=-1))
    return logits.astype(np.float32)


def unpack_mini(folder):
    """Writes tree/, methods/*.npy, labels.npy and expected.json."""
    labels, rng = mini_array("labels"), np.random.default_rng(0)
    writer = TreeWriter(folder / "tree", N_TRAIN, {number: mini_array(f"forget_set_{number}") for number in (1, 2, 3)})
    for forget_set in (None, *writer.forget_sets):
        margins = mini_array(f"oracle_{forget_set}" if forget_set else "pretrain")
        writer.write(margins, forget_set)
        writer.write(synthetic_logits(margins, labels, rng), forget_set, "logits")
    (folder / "methods").mkdir()
    for method in METHODS:
        np.save(folder / f"methods/{method}.npy", mini_array(method))
    np.save(folder / "labels.npy", labels)
    shutil.copy(TEST_DATA / "expected.json", folder)
    return folder
