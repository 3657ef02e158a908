"""The store's Parquet tables, and `samples`, which is put together for the ids that are asked for.

Of `samples`, only labels, annotations and the sequences' lengths are stored: a file for each column and 2**20 samples.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import asdict
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints, is_consecutive, joined_ranges
from easydub_store._base.messages import DamageError, StoreError, some
from easydub_store._base.threads import cached_property
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.files import read_checked
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.manifest import (
    Content,
    Dataset,
    ForgetSet,
    Manifest,
    Model,
    TableFile,
    held_models,
    new_file_id,
    shared_forget_sets,
)
from easydub_store.storage.runs import Runs

KEY_FIELDS = [("method", pa.string()), ("forget_set", pa.int32()), ("epoch", pa.int32())]
SAMPLES = pa.schema(
    [("sample_id", pa.int64()), ("split", pa.string()), ("label", pa.int32()), ("class_name", pa.string())]
)
FORGET_SETS = pa.schema(
    [("forget_set", pa.int32()), ("position", pa.int64()), ("sample_id", pa.int64()), ("description", pa.string())]
)
_NUMBERS_OF_A_MODEL = {
    **dict.fromkeys(["forget_set", "epoch", "model_id"], pa.int32()),
    **dict.fromkeys(["seed", "checkpoint_size"], pa.int64()),
    **dict.fromkeys(["cost", "seconds", "accuracy"], pa.float64()),
}
MODELS = pa.schema([(name, _NUMBERS_OF_A_MODEL.get(name, pa.string())) for name in Model.__struct_fields__])
SCHEMAS = {"samples": SAMPLES, "forget_sets": FORGET_SETS, "models": MODELS}

SAMPLE_IDS = pa.schema([("sample_id", pa.int64())])

SEQUENCES = "sequences"
LENGTHS = pa.schema([("length", pa.int64())])
SEQUENCE_FIELDS = [("sequence_id", pa.int64()), ("position", pa.int64())]
# The annotations of a store of texts. A sequence's first token has its context: what is read before it, and not scored.
TEXT_COLUMNS = pa.schema(
    [("token_id", pa.int64()), ("token", pa.string()), ("context", pa.string()), ("context_ids", pa.string())]
)
SAMPLES_PER_FILE = 2**20  # of a column of `samples`; part of the format

_LATER_COLUMNS = ("parent", "created", "fingerprint", "cost_basis")  # of `models`, which older stores lack
_FILES_KEPT = 8


def column_file(column: str, number: int) -> str:
    return f"label/{number}" if column == "label" else f"annotation/{number}/{column}"


def file_length(dataset: Dataset, number: int) -> int:
    return min(SAMPLES_PER_FILE, dataset.n_samples - number * SAMPLES_PER_FILE)


def n_files(dataset: Dataset) -> int:
    return -(-dataset.n_samples // SAMPLES_PER_FILE)


def column_table(values: pa.Array) -> pa.Table | None:
    """The file for these values of a column, or None if all are null."""
    return pa.Table.from_arrays([values], ["value"]) if values.null_count < len(values) else None


def label_tables(dataset: Dataset, labels: NDArray[Any] | None) -> Iterator[tuple[str, pa.Table | None]]:
    """The tables that hold these labels (-1 where unknown), by name. None stands for one that must not be there."""
    if dataset.n_samples <= SAMPLES_PER_FILE:
        yield "samples", samples_table(dataset, np.full(dataset.n_samples, -1) if labels is None else labels)
        return
    yield "samples", None
    if labels is None:
        return
    for number in range(n_files(dataset)):
        values = labels[number * SAMPLES_PER_FILE : (number + 1) * SAMPLES_PER_FILE].astype(np.int32)
        yield column_file("label", number), column_table(arrow.from_numpy(values, values >= 0))


def samples_table(dataset: Dataset, labels: Ints) -> pa.Table:
    """The stored `samples` table of a small store. `labels` has -1 where unknown."""
    ids = np.arange(dataset.n_samples)
    labels = labels.astype(np.int32)
    names = dict(enumerate(dataset.class_names))  # not by `from_codes`, whose import would be 4% of an ingest
    columns = [
        arrow.from_numpy(ids),
        arrow.from_list(["train"] * dataset.n_train + ["val"] * dataset.n_val, pa.string()),
        arrow.from_numpy(labels, labels >= 0),
        arrow.from_list([names.get(label) for label in labels.tolist()], pa.string()),
    ]
    return pa.Table.from_arrays(columns, schema=SAMPLES)


def forget_sets_table(forget_sets: Iterable[ForgetSet], indices_of: Callable[[int], Ints]) -> pa.Table:
    batches = []
    for record in forget_sets:
        number = arrow.repeat(record.number, pa.int32(), record.size)
        description = arrow.repeat(record.description, pa.string(), record.size)
        positions, sample_ids = arrow.from_numpy(np.arange(record.size)), arrow.from_numpy(indices_of(record.number))
        batches.append(pa.record_batch([number, positions, sample_ids, description], schema=FORGET_SETS))
    return pa.Table.from_batches(batches, FORGET_SETS)


def models_table(rows: Sequence[dict[str, Any]]) -> pa.Table:
    return arrow.from_rows(rows, MODELS)


def own_table(indices: Ints) -> pa.Table:
    """The table of a forget set that does not share one."""
    return pa.Table.from_arrays([arrow.from_numpy(indices.astype("int64", copy=False))], schema=SAMPLE_IDS)


def live_models(backend: Backend, manifest: Manifest, stored: pa.Table) -> pa.Table:
    """The `models` table of a version: the stored rows that still count, and then those in the log."""
    held = held_models(manifest)
    if not manifest.models and len(stored) == len(held):
        return stored
    newer = {(row.key, row.model_id): row for row in manifest.models}
    keys = zip(*(stored[column].to_pylist() for column in EnsembleKey._fields), strict=True)
    names = zip(keys, stored["model_id"].to_pylist(), strict=True)
    is_kept = np.array([name in held and name not in newer for name in names], bool)
    kept = stored if is_kept.all() else stored.filter(arrow.from_numpy(is_kept))  # which imports pyarrow.compute
    table = pa.concat_tables([kept, models_table([asdict(row) for name, row in newer.items() if name in held])])
    if len(table) != len(held):
        where = backend.where(manifest.tables["models"].path if "models" in manifest.tables else "log")
        raise DamageError(where, "lists other models than the segments hold")
    return table.combine_chunks()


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
    """Read a stored table, whose footer must first fit the manifest. Columns that it does not know are ignored."""
    record = manifest.tables.get(name)
    if record is None:
        return pa.Table.from_batches([], SCHEMAS[name])
    data = read_checked(backend, record.path, record.content)
    with suppress(pa.ArrowException, OSError, LookupError, ValueError):
        schema, n_rows = _expected(manifest, name)
        file = pq.ParquetFile(arrow.as_file(data))
        lacking = {field.name for field in set(schema) - set(file.schema_arrow)}
        if file.metadata.num_rows == n_rows and lacking.issubset(_LATER_COLUMNS):
            table = file.read([column for column in schema.names if column not in lacking], use_threads=False)
            columns = [pa.nulls(n_rows, each.type) if each.name in lacking else table[each.name] for each in schema]
            return pa.Table.from_arrays(columns, schema=schema)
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
        case ["label", number]:
            return pa.schema([("value", pa.int32())]), file_length(dataset, int(number))
        case ["annotation", number, column]:
            kind = pa.type_for_alias(dataset.annotations[column])
            return pa.schema([("value", kind)]), file_length(dataset, int(number))
    raise LookupError(name)


class Samples:
    """The `samples` table, for any ids. `load` gives a stored table by name, or None if there is none."""

    def __init__(self, dataset: Dataset, load: Callable[[str], pa.Table | None], where: str) -> None:
        self._dataset, self._load, self._where = dataset, load, where
        self._files: dict[tuple[str, int], pa.Array] = {}

    @cached_property
    def schema(self) -> pa.Schema:
        own = [(name, pa.type_for_alias(kind)) for name, kind in self._dataset.annotations.items()]
        return pa.schema([*SAMPLES, *(SEQUENCE_FIELDS if self._dataset.n_sequences else []), *own])

    def check_column(self, name: object) -> str:
        if not isinstance(name, str) or name not in self.schema.names:
            raise StoreError(
                f"The samples of {self._where} have no column {name!r}. They have: {some(self.schema.names, 20)}. "
                "Add your own with `annotate()`."
            )
        return name

    def column(self, name: str, ids: Ints) -> pa.Array:
        """One column on these samples, null where one has no such label or annotation."""
        match self.check_column(name):
            case "sample_id":
                return arrow.from_numpy(ids.astype(np.int64, copy=False))
            case "split":
                return arrow.from_codes(ids >= self._dataset.n_train, ["train", "val"])
            case "class_name":
                labels = self.labels(ids)
                has_name = (labels >= 0) & (labels < len(self._class_names))
                return self._class_names.take(arrow.from_numpy(labels, has_name))
            case "sequence_id" if self._dataset.n_sequences:
                return arrow.from_numpy(self.sequence_of(ids))
            case "position" if self._dataset.n_sequences:
                return arrow.from_numpy(ids - self.offsets[self.sequence_of(ids)])
        return self._stored(name, ids)

    def table(self, ids: Ints, names: Sequence[str] | None = None) -> pa.Table:
        names = self.schema.names if names is None else names
        return pa.Table.from_arrays([self.column(name, ids) for name in names], list(names))

    def blocks(self, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows of all samples in order, a block at a time."""
        return (self.table(ids, names) for ids in Runs.of_span(range(self._dataset.n_samples)).blocks(SAMPLES_PER_FILE))

    def labels(self, ids: Ints) -> Ints:
        """These samples' labels, with -1 where there is none."""
        return arrow.to_numpy(self._stored("label", ids)).astype(np.int64)

    @cached_property
    def offsets(self) -> Ints:
        """Where each sequence starts, and then where the last one ends."""
        stored = self._load(SEQUENCES) if self._dataset.n_sequences else None
        if stored is None:
            raise StoreError(f"{self._where} has no sequences. They are set by `create_store(sequence_lengths=)`.")
        offsets = np.zeros(len(stored) + 1, np.int64)
        np.cumsum(arrow.to_numpy(stored["length"]), out=offsets[1:])
        offsets.flags.writeable = False
        return offsets

    def sequence_of(self, ids: Ints) -> Ints:
        return np.searchsorted(self.offsets, ids, side="right") - 1

    def of_sequences(self, sequence_ids: Ints) -> Ints:
        """The ids of these sequences' samples, sequence after sequence."""
        starts = self.offsets[sequence_ids]
        return joined_ranges(starts, self.offsets[sequence_ids + 1] - starts)

    @cached_property
    def _class_names(self) -> pa.Array:
        return arrow.from_list(self._dataset.class_names, pa.string())

    @cached_property
    def _labels_in_one_table(self) -> pa.ChunkedArray | None:
        stored = self._load("samples")
        return None if stored is None else stored["label"]

    def _stored(self, name: str, ids: Ints) -> pa.Array:
        if not len(ids):
            return pa.nulls(0, self.schema.field(name).type)
        if is_consecutive(ids):
            first = int(ids[0])
            stop = int(ids[-1]) + 1
            starts = [first, *range(first - first % SAMPLES_PER_FILE + SAMPLES_PER_FILE, stop, SAMPLES_PER_FILE)]
            return pa.concat_arrays(
                [self._file(name, at // SAMPLES_PER_FILE).slice(at % SAMPLES_PER_FILE, stop - at) for at in starts]
            )
        order = np.argsort(ids // SAMPLES_PER_FILE, kind="stable")
        groups = np.split(ids[order], np.flatnonzero(np.diff(ids[order] // SAMPLES_PER_FILE)) + 1)
        found = [
            self._file(name, int(group[0]) // SAMPLES_PER_FILE).take(arrow.from_numpy(group % SAMPLES_PER_FILE))
            for group in groups
        ]
        return pa.concat_arrays(found).take(arrow.from_numpy(np.argsort(order)))

    def _file(self, name: str, number: int) -> pa.Array:
        if (values := self._files.get((name, number))) is None:
            values = self._read_file(name, number)
            recent = list(self._files.items())[1 - _FILES_KEPT :]
            self._files = dict([*recent, ((name, number), values)])  # replaced whole, so threads need no lock
        return values

    def _read_file(self, name: str, number: int) -> pa.Array:
        if name == "label" and self._labels_in_one_table is not None:
            return self._labels_in_one_table.slice(number * SAMPLES_PER_FILE, SAMPLES_PER_FILE).combine_chunks()
        if (stored := self._load(column_file(name, number))) is not None:
            return stored.column(0).combine_chunks()
        return pa.nulls(file_length(self._dataset, number), self.schema.field(name).type)
