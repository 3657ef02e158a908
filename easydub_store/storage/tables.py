"""The store's three Parquet tables."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store._base.errors import DamageError
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.files import read_checked
from easydub_store.storage.manifest import Content, Dataset, ForgetSet, Manifest, Table, new_id

KEY_FIELDS = [("method", pa.string()), ("forget_set", pa.int32()), ("epoch", pa.int32())]
SAMPLES = pa.schema(
    [("sample_id", pa.int64()), ("split", pa.string()), ("label", pa.int32()), ("class_name", pa.string())]
)
FORGET_SETS = pa.schema(
    [("forget_set", pa.int32()), ("position", pa.int64()), ("sample_id", pa.int64()), ("description", pa.string())]
)
MODELS = pa.schema(
    [
        *KEY_FIELDS,
        ("model_id", pa.int32()),
        ("origin", pa.string()),
        ("recipe", pa.string()),
        ("seed", pa.int64()),
        ("cost", pa.float64()),
        ("seconds", pa.float64()),
        ("accuracy", pa.float64()),
        ("device", pa.string()),
        ("versions", pa.string()),
        ("checkpoint", pa.string()),
        ("checkpoint_size", pa.int64()),
        ("checkpoint_sha256", pa.string()),
    ]
)
SCHEMAS = {"samples": SAMPLES, "forget_sets": FORGET_SETS, "models": MODELS}


def samples_table(dataset: Dataset, labels: Ints) -> pa.Table:
    """`labels` has -1 where unknown."""
    ids = np.arange(dataset.n_samples)
    named = (labels >= 0) & (labels < len(dataset.class_names))
    columns = [
        arrow.from_numpy(ids),
        arrow.from_codes(ids >= dataset.n_train, ["train", "val"]),
        arrow.from_numpy(labels.astype(np.int32), labels >= 0),
        arrow.from_codes(labels, dataset.class_names, named),
    ]
    return pa.Table.from_arrays(columns, schema=SAMPLES)


def forget_sets_table(forget_sets: Iterable[ForgetSet], indices: Mapping[int, Ints]) -> pa.Table:
    batches = []
    for record in forget_sets:
        number = arrow.repeat(record.number, pa.int32(), record.size)
        description = arrow.repeat(record.description, pa.string(), record.size)
        positions, sample_ids = arrow.from_numpy(np.arange(record.size)), arrow.from_numpy(indices[record.number])
        batches.append(pa.record_batch([number, positions, sample_ids, description], schema=FORGET_SETS))
    return pa.Table.from_batches(batches, FORGET_SETS)


def models_table(rows: Sequence[dict[str, Any]]) -> pa.Table:
    return arrow.from_rows(rows, MODELS)


def as_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    counters = {name: "DELTA_BINARY_PACKED" for name in ("sample_id", "position") if name in table.column_names}
    repeated = [name for name in table.column_names if name not in counters]
    pq.write_table(table, sink, compression="zstd", use_dictionary=repeated, column_encoding=counters)
    return bytes(sink.getvalue().to_pybytes())


def write_table(backend: Backend, table: pa.Table) -> Table:
    data = as_parquet(table)
    record = Table(new_id(), Content.of(data))
    backend.write(record.path, data)
    return record


def read_table(backend: Backend, manifest: Manifest, name: str) -> pa.Table:
    """Its footer must fit the manifest before any row is unpacked. A later release may add columns."""
    record, schema = manifest.tables.get(name), SCHEMAS[name]
    if record is None:
        return pa.Table.from_batches([], schema)
    data = read_checked(backend, record.path, record.content)
    with suppress(pa.ArrowException, OSError):
        file = pq.ParquetFile(arrow.as_file(data))
        if file.metadata.num_rows == _count_rows(manifest, name) and set(schema) <= set(file.schema_arrow):
            return file.read(schema.names, use_threads=False)
    raise DamageError(backend.where(record.path), f"is not the {name} table that the manifest describes")


def _count_rows(manifest: Manifest, name: str) -> int:
    if name == "samples":
        return manifest.dataset.n_samples
    if name == "forget_sets":
        return sum(record.size for record in manifest.forget_sets)
    return len({(segment.key, model) for segment in manifest.segments for model in segment.model_ids})
