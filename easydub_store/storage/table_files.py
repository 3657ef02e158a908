"""Rows streamed to a result file, in the format that its suffix names."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from easydub_store._base import arrow
from easydub_store._base.errors import StoreError
from easydub_store.storage.backends import Location, open_backend, read_file
from easydub_store.storage.result_files import output_file, parquet_output

Batches = Iterable[pa.RecordBatch]

_ROWS_PER_GROUP = 2**18
_LINES_AT_ONCE = 10_000
_NOT_WRITTEN = ".npy .npz .pt .pkl .h5 .xls .xlsx .txt .md .tex .html .zip .gz .bz2 .xz .zst".split()  # noqa: SIM905


def check_suffix(location: Location) -> None:
    """A name that promises no format at all gets Parquet."""
    if _suffix(location) in _NOT_WRITTEN:
        raise StoreError(
            f"Cannot write {open_backend(location).where()} in the format that its name says. "
            "End it in .parquet, .csv, .csv.gz, .tsv, .json, .jsonl or .arrow."
        )


def write_batches(location: Location, schema: pa.Schema, batches: Batches) -> None:
    if write := _WRITERS.get(_suffix(location)):
        with output_file(location) as path, pa.output_stream(path.open("wb"), _compression(location)) as file:
            write(file, schema, batches)
        return
    with parquet_output(location, schema) as writer:
        for group in _row_groups(batches):
            writer.write_table(pa.Table.from_batches(group))


def read_batches(parquet_files: Iterable[str]) -> Iterator[pa.RecordBatch]:
    for location in parquet_files:
        yield from pq.ParquetFile(arrow.as_file(read_file(location))).iter_batches(use_threads=False)


def _compression(location: Location) -> str | None:
    return "gzip" if str(location).lower().endswith(".gz") else None


def _suffix(location: Location) -> str:
    name = PurePosixPath(open_backend(location).root.lower())
    inner = PurePosixPath(name.stem).suffix
    return inner if name.suffix == ".gz" and inner in _WRITERS else name.suffix


def _row_groups(batches: Batches) -> Iterator[list[pa.RecordBatch]]:
    group, n_rows = [], 0
    for batch in batches:
        group.append(batch)
        n_rows += len(batch)
        if n_rows >= _ROWS_PER_GROUP:
            yield group
            group, n_rows = [], 0
    if group:
        yield group


def _write_delimited(delimiter: str, file: pa.NativeFile, schema: pa.Schema, batches: Batches) -> None:
    from pyarrow import compute, csv

    def as_text(column: pa.Array) -> pa.Array:
        """So that a spreadsheet does not take it for a formula."""
        is_text = pa.types.is_string(column.type)
        return compute.replace_substring_regex(column, r"^([=+\-@\t\r])", r"'\1") if is_text else column

    names = as_text(arrow.from_list(schema.names, pa.string())).to_pylist()
    shown = pa.schema(zip(names, schema.types, strict=True))
    with csv.CSVWriter(file, shown, write_options=csv.WriteOptions(delimiter=delimiter)) as writer:
        for batch in batches:
            writer.write_batch(pa.record_batch([as_text(column) for column in batch.columns], schema=shown))


def _write_json(opening: str, between: str, closing: str, file: pa.NativeFile, _: pa.Schema, batches: Batches) -> None:
    before = opening
    for batch in batches:
        for start in range(0, len(batch), _LINES_AT_ONCE):
            lines = (json.dumps(row, default=str) for row in batch.slice(start, _LINES_AT_ONCE).to_pylist())
            file.write((before + between.join(lines)).encode())
            before = between
    file.write(closing.encode())


def _write_arrow(file: pa.NativeFile, schema: pa.Schema, batches: Batches) -> None:
    with pa.ipc.new_file(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


_WRITERS: dict[str, Callable[[pa.NativeFile, pa.Schema, Batches], None]] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".json": partial(_write_json, "[", ",\n ", "]\n"),
    **dict.fromkeys([".jsonl", ".ndjson"], partial(_write_json, "", "\n", "\n")),
    **dict.fromkeys([".arrow", ".feather"], _write_arrow),
}
