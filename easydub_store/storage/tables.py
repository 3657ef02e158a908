"""The store's Parquet tables: three with fixed names, the sequences' lengths, and pages of columns of `samples`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store._base.errors import DamageError
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.files import read_checked
from easydub_store.storage.manifest import Content, Dataset, ForgetSet, Manifest, TableFile, new_file_id
from easydub_store.storage.manifest_checks import held_models, shared_forget_sets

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

SAMPLE_IDS = pa.schema([("sample_id", pa.int64())])

SEQUENCES = "sequences"
LENGTHS = pa.schema([("length", pa.int64())])
SEQUENCE_FIELDS = [("sequence_id", pa.int64()), ("position", pa.int64())]
PAGE = 2**20  # samples in one file of a column; part of the format


def page_name(column: str, page: int) -> str:
    return f"label/{page}" if column == "label" else f"annotation/{page}/{column}"


def page_length(dataset: Dataset, page: int) -> int:
    return min(PAGE, dataset.n_samples - page * PAGE)


def n_pages(dataset: Dataset) -> int:
    return -(-dataset.n_samples // PAGE)


def page_table(values: pa.Array) -> pa.Table | None:
    """A page with nothing in it is not stored."""
    return pa.Table.from_arrays([values], ["value"]) if values.null_count < len(values) else None


def label_tables(dataset: Dataset, labels: NDArray[Any] | None) -> Iterator[tuple[str, pa.Table | None]]:
    """What holds these labels, -1 where unknown, by name. None stands for a table that must not be there."""
    if dataset.n_samples <= PAGE:
        yield "samples", samples_table(dataset, np.full(dataset.n_samples, -1) if labels is None else labels)
        return
    yield "samples", None
    if labels is None:
        return
    for page in range(n_pages(dataset)):
        values = labels[page * PAGE : (page + 1) * PAGE].astype(np.int32)
        yield page_name("label", page), page_table(arrow.from_numpy(values, values >= 0))


def samples_table(dataset: Dataset, labels: Ints) -> pa.Table:
    """`labels` has -1 where unknown."""
    ids, labels = np.arange(dataset.n_samples), labels.astype(np.int32)
    named = (labels >= 0) & (labels < len(dataset.class_names))
    columns = [
        arrow.from_numpy(ids),
        arrow.from_codes(ids >= dataset.n_train, ["train", "val"]),
        arrow.from_numpy(labels, labels >= 0),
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


def write_table(backend: Backend, table: pa.Table) -> TableFile:
    data = as_parquet(table)
    record = TableFile(new_file_id(), Content.of(data), len(table))
    backend.write(record.path, data)
    return record


def read_table(backend: Backend, manifest: Manifest, name: str) -> pa.Table:
    """Its footer must fit the manifest before any row is unpacked. A later release may add columns."""
    record = manifest.tables.get(name)
    if record is None:
        return pa.Table.from_batches([], SCHEMAS[name])
    data = read_checked(backend, record.path, record.content)
    with suppress(pa.ArrowException, OSError, LookupError, ValueError):
        schema, n_rows = _expected(manifest, name)
        file = pq.ParquetFile(arrow.as_file(data))
        if file.metadata.num_rows == n_rows and set(schema) <= set(file.schema_arrow):
            return file.read(schema.names, use_threads=False)
    raise DamageError(backend.where(record.path), f"is not the {name} table that the manifest describes")


def _expected(manifest: Manifest, name: str) -> tuple[pa.Schema, int]:
    """A table's columns, and its number of rows."""
    dataset = manifest.dataset
    match name.split("/", 2):
        case ["samples"]:
            return SAMPLES, dataset.n_samples
        case ["forget_sets"]:
            return FORGET_SETS, sum(record.size for record in shared_forget_sets(manifest))
        case ["forget_set", number]:
            return SAMPLE_IDS, {record.number: record.size for record in manifest.forget_sets}[int(number)]
        case ["models"]:
            n_rows = manifest.tables[name].n_rows
            return MODELS, len(held_models(manifest)) if n_rows is None else n_rows
        case ["sequences"]:
            return LENGTHS, dataset.n_sequences
        case ["label", page]:
            return pa.schema([("value", pa.int32())]), page_length(dataset, int(page))
        case ["annotation", page, column]:
            kind = pa.type_for_alias(dataset.annotations[column])
            return pa.schema([("value", kind)]), page_length(dataset, int(page))
    raise LookupError(name)
