"""The bundled example: real margins from small networks, made into a store offline."""

from operator import itemgetter
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from easydub_store._base.messages import StoreError
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.keys import EnsembleKey, ModelRow, key_of
from easydub_store.storage.manifest import Dataset, ForgetSet
from easydub_store.storage.snapshot import Snapshot
from easydub_store.store import Store
from easydub_store.write.append import Finished, append
from easydub_store.write.transaction import Transaction, create

BUNDLE = Path(__file__).with_name("margins.npz")

DESCRIPTION = """\
Real margins from narrow ResNet9s, trained on 200 CIFAR-10 images and validated on 200 more. They are not the
published EasyDUB models. pretrain does nothing to forget; retrain starts afresh without the forget set."""


class Records(Struct):
    """What the bundle holds beside its arrays of margins, of which there is one for each ensemble."""

    dataset: Dataset
    labels: list[int]
    forget_sets: tuple[ForgetSet, ...]
    indices: dict[int, list[int]]
    ensembles: list[EnsembleKey]
    models: list[ModelRow]


def build_demo(location: Location) -> Store:
    """Make the demo's store, or open it if it is there already."""
    backend = open_backend(location)
    if existing := Snapshot.open_for_writing(backend):
        if existing.dataset.description != DESCRIPTION:
            raise StoreError(f"{backend.where()} is another store. Choose a new folder for the demo.")
        return Store(existing)
    with np.load(BUNDLE) as bundle:
        records = msgspec.json.decode(bundle["records"].tobytes(), type=Records)
        margins = [bundle[f"arr_{number}"] for number in range(len(records.ensembles))]

    def fill(transaction: Transaction) -> None:
        transaction.set_labels(np.array(records.labels))
        for record in records.forget_sets:
            transaction.add_forget_set(record, np.array(records.indices[record.number]))
        for key, values in zip(records.ensembles, margins, strict=True):
            rows = sorted((row for row in records.models if key_of(row) == key), key=itemgetter("model_id"))
            facts = [{"created": None} | row for row in rows]  # they were not made just now
            pairs = zip(values, facts, strict=True)
            append(transaction, [Finished(key, each, None, row, model_id=row["model_id"]) for each, row in pairs])

    first = create(backend, replace(records.dataset, description=DESCRIPTION), "demo", fill)
    return Store(first) if first else build_demo(location)
