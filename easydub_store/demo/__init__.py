"""The bundled example: real margins from small networks, made into a store offline."""

from pathlib import Path

import numpy as np

from easydub_store.arrays import Floats
from easydub_store.errors import StoreError
from easydub_store.storage.append import write_models
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.draft import Draft
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.manifest import Dataset, ForgetSet
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.staging import Staging
from easydub_store.store import Store

DESCRIPTION = """\
Real margins from narrow ResNet9s, trained on 1,000 CIFAR-10 images and validated on 250 more. They are not the
published EasyDUB models. pretrain does nothing to forget; retrain starts afresh without the forget set."""

NEXT_STEPS = [
    ("info {store}", "what it holds"),
    ("klom {store} --n-models 50 --floor oracles", "fewer models raise the floor"),
    ("sql {store} --named worst_samples --param forget_set=2", "where doing nothing fails most"),
    ("ingest EasyDUB-dataset dub.store", "your own download of the dataset"),
]

_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_DATASET = Dataset("cifar10", 1000, 250, len(_CLASSES), class_names=_CLASSES, description=DESCRIPTION)
_FORGET_SETS = {1: "10 at random", 2: "100 at random", 3: "the top 50 on the pixels' first principal component"}
_ENSEMBLES = [
    EnsembleKey("pretrain", None, 23),
    *(EnsembleKey("oracle", number, 23) for number in _FORGET_SETS),
    *(EnsembleKey(method, 2, None) for method in ("ascent", "finetune", "retrain")),
]


def build_demo(location: Location) -> Store:
    backend = open_backend(location)
    if existing := Snapshot.open_for_writing(backend):
        if existing.dataset.description != DESCRIPTION:
            raise StoreError(f"{backend.where()} is another store. Choose a new folder for the demo.")
        return Store(existing)
    staging = Staging(backend, "demo")
    staging.begin()
    draft = Draft.of_new_store(backend, _DATASET)
    with np.load(Path(__file__).with_name("margins.npz")) as packed:
        draft.set_labels(packed["labels"].astype(np.int64))
        for number, description in _FORGET_SETS.items():
            indices = packed[f"forget_set_{number}"].astype(np.int64)
            draft.add_forget_set(ForgetSet(number, len(indices), "ingested", description), indices)
        for key in _ENSEMBLES:
            margins = _from_byte_planes(packed[f"{key.method}_{key.forget_set}"])
            draft.add_segment(write_models(draft, key, "ingested", margins).finish(range(len(margins))))
    snapshot = draft.commit("demo")
    staging.end()
    return Store(snapshot) if snapshot else build_demo(location)


def _from_byte_planes(planes: np.ndarray[tuple[int, ...], np.dtype[np.uint8]]) -> Floats:
    """The file holds (byte, sample, model), which compresses a sixth better than the floats do."""
    return np.ascontiguousarray(planes.T).view("<f4")[:, :, 0]
