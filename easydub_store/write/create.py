"""An empty store, made from the sizes of its dataset or from its texts."""

from typing import Any

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arguments import check_count
from easydub_store._base.arrays import Ints
from easydub_store._base.limits import MAX_SAMPLES
from easydub_store._base.messages import StoreError
from easydub_store.sources.samples import ClassNames, read_class_names, read_labels, read_sequence_lengths
from easydub_store.sources.texts import TextOptions, read_texts
from easydub_store.storage import tables
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.manifest import Dataset
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.transaction import Transaction, create


def create_empty(
    backend: Backend, n_train: Any, n_val: Any, labels: Any, class_names: Any, sequence_lengths: Any
) -> Snapshot:
    """Create a store from its dataset's sizes. Everything is checked before anything is written."""
    _check_sizes(n_train, n_val)
    n_train, n_val = int(n_train), int(n_val)
    classes = ClassNames() if class_names is None else read_class_names(class_names)
    dataset = Dataset("custom", n_train, n_val, len(classes.names) or None, class_names=classes.names)
    if labels is not None:
        labels = read_labels(labels, dataset)
    classes.check_first(labels)
    lengths = None if sequence_lengths is None else read_sequence_lengths(sequence_lengths, n_train, n_val)
    return _create(backend, dataset, labels, lengths, {})


def create_from_texts(backend: Backend, texts: Any, options: TextOptions) -> Snapshot:
    tokens, lengths, n_train, tokenizer = read_texts(texts, options)
    _check_sizes(n_train, len(tokens) - n_train)
    columns = {field.name: str(field.type) for field in tokens.schema}
    dataset = Dataset("custom", n_train, len(tokens) - n_train, annotations=columns, tokenizer=tokenizer)
    return _create(backend, dataset, None, lengths, {name: tokens[name] for name in columns})


def _create(
    backend: Backend, dataset: Dataset, labels: Any, lengths: Ints | None, columns: dict[str, pa.ChunkedArray]
) -> Snapshot:
    def change(transaction: Transaction) -> None:
        if labels is not None:
            transaction.set_labels(labels)
        if lengths is not None:
            transaction.describe(n_sequences=len(lengths))
            transaction.put_table(tables.SEQUENCES, pa.table([arrow.from_numpy(lengths)], schema=tables.LENGTHS))
        for name, column in columns.items():
            for number in range(tables.n_files(dataset)):
                values = column.slice(number * tables.SAMPLES_PER_FILE, tables.SAMPLES_PER_FILE)
                transaction.put_table(tables.column_file(name, number), tables.column_table(values.combine_chunks()))

    if Snapshot.open_for_writing(backend) or not (snapshot := create(backend, dataset, "create", change)):
        raise StoreError(f"{backend.where()} is already a store. Add to it as it is, or choose a new folder.")
    return snapshot


def _check_sizes(n_train: Any, n_val: Any) -> None:
    if n_train is None or n_val is None:
        raise StoreError("A store needs both `n_train=` and `n_val=`, which may be 0; or else `texts=`.")
    check_count("n_train", n_train, least=2)  # one to forget, and one to retain
    check_count("n_val", n_val, least=0)
    if (n_samples := int(n_train) + int(n_val)) > MAX_SAMPLES:
        raise StoreError(
            f"{n_samples:,} samples are past the limit of {MAX_SAMPLES:,}. Keep a subset, or make several stores."
        )
