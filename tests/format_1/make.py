"""How the synthetic store beside this file was made. It is never made again: a new format gets a new folder.

PYTHONPATH=tests python tests/format_1/make.py
"""

import hashlib
import json
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
from reference import plain_klom
from trees import SyntheticTree, synthetic_images

from easydub_store import build_store, train_models

HERE = Path(__file__).parent


def record(method, forget_set, epoch, values, sample_ids=range(26), model_ids=None, quantity="margins"):
    return {
        "ensemble": {"method": method, "forget_set": forget_set, "epoch": epoch},
        "quantity": quantity,
        "model_ids": model_ids or list(range(len(values))),
        "sample_ids": list(map(int, sample_ids)),
        "sha256": hashlib.sha256(np.ascontiguousarray(values, "<f4")).hexdigest(),
    }


def make(folder):
    tree = SyntheticTree(folder / "tree", n_models=5, n_train=20, n_val=6, sizes=(4,), n_classes=3)
    for file in tree.root.rglob("id_2_*"):
        file.unlink()
    ids, mine, forget = [0, 1, 3, 4], tree.margins[1] + np.float32(0.5), tree.forget[1]
    store = build_store(tree.root, folder / "store", logits=True)
    store.add(mine[:2], "née SCRUB", 1, epoch=3, cost=0.25)
    store.add(mine[2:4], "née SCRUB", 1, epoch=3, cost=0.25)
    store.compact(prune=True, keep_days=0)
    store.add(mine[:3, forget], "removed", 1, "forget")
    old_version = store.version
    store.remove("removed")
    store.add(mine[:2, 20:], "val only", 1, "val")
    store.add_forget_set([9, 2, 14], "three synthetic samples")
    images = synthetic_images(folder / "images", tree.labels, tree.n_train)
    store = train_models(folder / "store", 2, 1, seed=7, data=images, device="cpu", width=1, epochs=1, mix_recipes=True)
    shutil.copytree(folder / "store", HERE / "store")
    return {
        "version": store.version,
        "labels": tree.labels.tolist(),
        "forget_sets": {1: forget.tolist(), 2: [9, 2, 14]},
        "arrays": [
            *(
                record(method, z, 7, getattr(tree, quantity)[z][ids], model_ids=ids, quantity=quantity)
                for method, z in (("pretrain", None), ("oracle", 1))
                for quantity in ("margins", "logits")
            ),
            record("née SCRUB", 1, 3, mine[:4]),
            record("val only", 1, None, mine[:2, 20:], range(20, 26)),
            record("oracle", 2, 0, store.margins("oracle", 2).to_numpy()),
        ],
        "old_version": old_version,
        "old_array": record("removed", 1, None, mine[:3, np.sort(forget)], np.sort(forget)),
        "klom": plain_klom(unlearned=mine[:4], oracle=tree.margins[1][ids]).tolist(),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings(action="ignore"):
        answers = make(Path(temporary))
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in answers.items()]
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
