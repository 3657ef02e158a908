"""Writes ensembles as the published tree has them, and makes a synthetic tree of the published size."""

import numpy as np

PUBLISHED_FORGET_SIZES = (10, 100, 1000, 10, 100, 500, 10, 100, 500, 100)


class TreeWriter:
    def __init__(self, root, n_train, forget_sets):
        self.root, self.n_train, self.forget_sets = root, n_train, forget_sets
        (root / "forget_sets/cifar10").mkdir(parents=True)
        for number, indices in forget_sets.items():
            np.save(root / f"forget_sets/cifar10/forget_set_{number}.npy", indices)

    def folders(self, forget_set):
        val = slice(self.n_train, None)
        if forget_set is None:
            copies = {f"pretrain/forget_{number}": indices for number, indices in self.forget_sets.items()}
            return {"pretrain/retain": slice(self.n_train), "pretrain/val": val, **copies}
        forget = self.forget_sets[forget_set]
        splits = {"retain": np.delete(np.arange(self.n_train), forget), "forget": forget, "val": val}
        return {f"oracle/forget_{forget_set}/{split}": samples for split, samples in splits.items()}

    def write(self, values, forget_set, quantity="margins"):
        """`values` are (model, sample, …): the oracles' of a forget set, or the pretrain models' for None."""
        for name, samples in self.folders(forget_set).items():
            folder = self.root / quantity / "cifar10" / name / "resnet9"
            folder.mkdir(parents=True)
            for model_id, row in enumerate(values):
                np.save(folder / f"id_{model_id}_epoch_23.npy", row[samples])


def write_full_size_tree(root, n_models=200, n_train=50_000, n_val=10_000):
    """Normal margins, which are higher for the samples that a model was trained on."""
    rng = np.random.default_rng(0)
    forget_sets = {
        number: rng.choice(n_train, size, replace=False) for number, size in enumerate(PUBLISHED_FORGET_SIZES, 1)
    }
    writer = TreeWriter(root, n_train, forget_sets)
    held_out = 4 + 4 * rng.standard_normal(n_train + n_val, dtype=np.float32)
    memorised = np.maximum(held_out + 1, 5)
    for forget_set in (None, *forget_sets):
        is_trained_on = np.arange(n_train + n_val) < n_train
        is_trained_on[forget_sets.get(forget_set, [])] = False
        margins = rng.standard_normal((n_models, n_train + n_val), dtype=np.float32)
        margins += np.where(is_trained_on, memorised, held_out)
        writer.write(margins, forget_set)
    return root
