"""Small synthetic trees in the EasyDUB layout, with the true arrays kept beside them."""

import numpy as np
from reference import plain_margins


class SyntheticTree:
    def __init__(self, root, n_models=6, n_train=60, n_val=15, sizes=(5, 12), n_classes=4, logits=True, seed=0):
        rng = np.random.default_rng(seed)
        self.root, self.n_models, self.n_train, self.n_samples = root, n_models, n_train, n_train + n_val
        self.labels = rng.integers(n_classes, size=self.n_samples)
        self.forget = {z: rng.choice(n_train, size, replace=False) for z, size in enumerate(sizes, 1)}
        self.margins, self.logits = {}, {}
        centre = 3 * rng.standard_normal((self.n_samples, n_classes))
        for z in (None, *self.forget):
            values = (centre + rng.standard_normal((n_models, self.n_samples, n_classes))).astype(np.float32)
            if z:
                values[:, self.forget[z], self.labels[self.forget[z]]] -= 3
            self.logits[z], self.margins[z] = values, plain_margins(values, self.labels).astype(np.float32)
        for z, indices in self.forget.items():
            self.save(self.index_path(z), indices)
        for quantity in ("margins", "logits")[: 1 + logits]:
            for z, values in getattr(self, quantity).items():
                for folder, ids in self.folders(z).items():
                    for model in range(n_models):
                        self.save(self.path(folder, model, quantity), values[model, ids])

    def ids(self, split, z):
        train = np.arange(self.n_train)
        if split in ("train", "val"):
            return train if split == "train" else np.arange(self.n_train, self.n_samples)
        return self.forget[z] if split == "forget" else np.setdiff1d(train, self.forget[z])

    def folders(self, z):
        if z:
            return {f"oracle/forget_{z}/{split}": self.ids(split, z) for split in ("retain", "forget", "val")}
        copies = {f"pretrain/forget_{z}": indices for z, indices in self.forget.items()}
        return {"pretrain/retain": self.ids("train", None), "pretrain/val": self.ids("val", None), **copies}

    def path(self, folder, model, quantity="margins"):
        return self.root / quantity / "toy" / folder / "net" / f"id_{model}_epoch_7.npy"

    def index_path(self, z):
        return self.root / "forget_sets" / "toy" / f"forget_set_{z}.npy"

    def save(self, path, array):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, array)

    def edit(self, folder, model, change, quantity="margins"):
        path = self.path(folder, model, quantity)
        np.save(path, change(np.load(path)))
        return path

    def assert_held_by(self, store, logits=False):
        for z in self.margins:
            method = "oracle" if z else "pretrain"
            np.testing.assert_array_equal(store.margins(method, z), self.margins[z], strict=False)
            if logits:
                np.testing.assert_array_equal(store.logits(method, z), self.logits[z])
            for copied in [z] if z else self.forget:
                view = store.margins(method, copied, "forget")
                np.testing.assert_array_equal(view, self.margins[z][:, view.sample_ids])
                assert sorted(view.sample_ids) == sorted(self.forget[copied])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def synthetic_images(folder, labels, n_train):
    """Random pixels, as `--data` takes them."""
    pixels = np.random.default_rng(0).integers(256, size=(len(labels), 32, 32, 3), dtype=np.uint8)
    folder.mkdir()
    for name, rows in {"train": slice(n_train), "test": slice(n_train, None)}.items():
        np.savez(folder / f"{name}.npz", images=pixels[rows], labels=labels[rows])
    return folder
