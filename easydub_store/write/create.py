"""An empty store, made from the sizes of its dataset."""

from typing import Any

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arguments import check_count
from easydub_store._base.errors import StoreError
from easydub_store._base.limits import MAX_SAMPLES
from easydub_store.sources.arrays.sample_facts import read_class_names, read_labels, read_sequence_lengths
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.manifest import Dataset
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.tables import LENGTHS, SEQUENCES
from easydub_store.write.draft import Draft
from easydub_store.write.staging import Staging


def create(
    backend: Backend, n_train: int, n_val: int, labels: Any, class_names: Any, sequence_lengths: Any
) -> Snapshot:
    """Everything is checked before anything is written."""
    _check_sizes(n_train, n_val)
    n_train, n_val = int(n_train), int(n_val)
    names = () if class_names is None else read_class_names(class_names)
    labels = None if labels is None else read_labels(labels, n_train + n_val, names)
    lengths = None if sequence_lengths is None else read_sequence_lengths(sequence_lengths, n_train, n_val)
    if Snapshot.open_for_writing(backend):
        raise _taken(backend)

    staging = Staging(backend, None, "create")
    staging.begin()
    draft = Draft.of_new_store(backend, Dataset("custom", n_train, n_val, len(names) or None, class_names=names))
    if labels is not None:
        draft.set_labels(labels)
    if lengths is not None:
        draft.describe(n_sequences=len(lengths))
        draft.put_table(SEQUENCES, pa.Table.from_arrays([arrow.from_numpy(lengths)], schema=LENGTHS))
    snapshot = draft.commit("create")
    staging.end()
    if snapshot is None:
        raise _taken(backend)
    return snapshot


def _check_sizes(n_train: Any, n_val: Any) -> None:
    if n_train is None or n_val is None:
        raise StoreError("A store needs both `n_train=` and `n_val=`, which may be 0.")
    check_count("n_train", n_train, least=2)  # one to forget, and one to retain
    check_count("n_val", n_val, least=0)
    if (n_samples := int(n_train) + int(n_val)) > MAX_SAMPLES:
        raise StoreError(
            f"{n_samples:,} samples are past the limit of {MAX_SAMPLES:,}. Keep a subset, or make several stores."
        )


def _taken(backend: Backend) -> StoreError:
    return StoreError(f"{backend.where()} is already a store. Add to it as it is, or choose a new folder.")
