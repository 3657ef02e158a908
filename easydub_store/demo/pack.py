"""Bundles a store's margins and records as the demo: python -m easydub_store.demo.pack STORE"""

import sys

import msgspec
import numpy as np

from easydub_store.demo import BUNDLE, Records
from easydub_store.storage.backends import open_backend
from easydub_store.storage.snapshot import Snapshot


def pack(location: str) -> None:
    store = Snapshot.open(open_backend(location))
    assert store, f"{location} is not a store"
    keys = store.ensembles()
    rows = store.models.values()
    models = [{name: value for name, value in row.items() if not name.startswith("checkpoint")} for row in rows]
    indices = {number: store.forget_indices(number).tolist() for number in store.forget_sets}
    records = Records(store.dataset, store.labels().tolist(), store.manifest.forget_sets, indices, keys, models)
    margins = [store.read(key, "margins", store.model_ids(key), store.sample_ids(None, None)) for key in keys]
    np.savez_compressed(BUNDLE, *margins, records=np.frombuffer(msgspec.json.encode(records), np.uint8))


if __name__ == "__main__":
    pack(sys.argv[1])
