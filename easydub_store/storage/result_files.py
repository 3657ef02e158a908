"""Result files and folders, at a path or a URL, that appear only once they are whole."""

import errno
import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from easydub_store._base import arrow, display
from easydub_store._base.messages import StoreError, some
from easydub_store._base.threads import batched
from easydub_store.storage.backends import Location, open_backend, read_file

Batches = Iterable[pa.RecordBatch]

_ROWS_PER_GROUP = 2**18
_LINES_AT_ONCE = 10_000
_NOT_WRITTEN = ".npy .npz .pt .pkl .h5 .xls .xlsx .txt .md .tex .html .zip .gz .bz2 .xz .zst".split()  # noqa: SIM905


@contextmanager
def output_file(location: Location) -> Iterator[Path]:
    """Yield a temporary path to write, which then takes the place of `location`."""
    backend = open_backend(location)
    target = Path(backend.root)
    try:
        if backend.is_local:
            target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent if backend.is_local else None) as folder:
            temporary = Path(folder, "partial" + target.suffix)
            yield temporary
            if backend.is_local:
                temporary.replace(target)
            else:
                parent = backend.at("..")
                name = posixpath.basename(backend.root)
                for file in filter(Path.is_file, [temporary, *temporary.rglob("*")]):
                    parent.write(Path(name, file.relative_to(temporary)).as_posix(), file.read_bytes())
                parent.flush()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        fix = "Free some space, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
        raise StoreError(f"Cannot write {backend.where()}: {cause}. {fix} another path.") from error


@contextmanager
def output_folder(location: Location) -> Iterator[Path]:
    _check_is_new(location)
    with output_file(location) as folder:
        folder.mkdir()
        yield folder


@contextmanager
def shared_folder(location: Location) -> Iterator[str]:
    """Yield a new folder that several machines may write in at once. After an error nothing is left in it."""
    if not _is_bucket(location):
        with output_folder(location) as folder:
            yield str(folder)
        return
    _check_is_new(location)
    try:
        yield os.fspath(location)
    except BaseException:
        _empty(os.fspath(location))
        raise


def is_shareable(location: Location) -> bool:
    """Whether other machines might write there: not in this process's memory, nor where each write is a commit."""
    return _is_bucket(location) or open_backend(location).is_local


@contextmanager
def scratch_beside(location: Location) -> Iterator[str]:
    """Yield a temporary folder beside a shareable location, which the same machines can write."""
    name = f".parts-{os.urandom(8).hex()}"
    with ExitStack() as stack:
        if _is_bucket(location):
            folder = posixpath.join(posixpath.dirname(os.fspath(location)), name)
            stack.callback(_empty, folder)
        else:
            folder = str(Path(open_backend(location).root).with_name(name))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            with suppress(OSError):  # writing the location itself says why
                Path(folder).mkdir(parents=True)
        yield folder


def _is_bucket(location: Location) -> bool:
    return os.fspath(location).lower().startswith(("s3://", "s3a://", "gs://", "gcs://"))


def _empty(folder: str) -> None:
    with suppress(StoreError):
        backend = open_backend(folder)
        backend.delete(backend.names(""))


def _check_is_new(location: Location) -> None:
    backend = open_backend(location)
    if held := backend.entries(""):
        raise StoreError(
            f"{backend.where()} already holds {some(sorted(e.name for e in held), 3)}. Choose a new folder."
        )


@contextmanager
def parquet_writer(path: Path, schema: pa.Schema, **options: Any) -> Iterator[pq.ParquetWriter]:
    """Open a Parquet file, with floats byte-stream-split so that they compress, and sample ids as differences."""
    floats = [field.name for field in schema if pa.types.is_floating(field.type)]
    floats += [f"{field.name}.list.element" for field in schema if pa.types.is_fixed_size_list(field.type)]
    encoded = dict.fromkeys(floats, "BYTE_STREAM_SPLIT") | {"sample_id": "DELTA_BINARY_PACKED"}
    repeated = [name for name in schema.names if name not in encoded]
    encodings = {"column_encoding": encoded, "use_dictionary": repeated, "compression": "zstd"}
    with path.open("wb") as file, pq.ParquetWriter(file, schema, **encodings, **options) as writer:
        yield writer


def check_suffix(location: Location) -> None:
    """Refuse a name that promises a format that we do not write. One that promises none gets Parquet."""
    if _suffix(location) in _NOT_WRITTEN:
        raise StoreError(
            f"Cannot write {open_backend(location).where()} in the format that its name says. "
            "End it in .parquet, .csv, .csv.gz, .tsv, .json, .jsonl or .arrow."
        )


def write_batches(location: Location, schema: pa.Schema, batches: Batches) -> None:
    """Stream rows to a file, in the format that its suffix names."""
    if write := _WRITERS.get(_suffix(location)):
        with output_file(location) as path, pa.output_stream(path.open("wb"), _compression(location)) as file:
            write(file, schema, batches)
        return
    with output_file(location) as path, parquet_writer(path, schema) as writer:
        for group in batched(batches, len, _ROWS_PER_GROUP):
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


def _write_delimited(delimiter: str, file: pa.NativeFile, schema: pa.Schema, batches: Batches) -> None:
    from pyarrow import compute, csv

    def as_text(column: pa.Array) -> pa.Array:
        """Put a quote before text that a spreadsheet would take for a formula."""
        is_text = pa.types.is_string(column.type)
        return compute.replace_substring_regex(column, display.FORMULA.pattern, r"'\1") if is_text else column

    names = as_text(arrow.from_list(schema.names, pa.string())).to_pylist()
    shown = pa.schema(zip(names, schema.types, strict=True))
    with csv.CSVWriter(file, shown, write_options=csv.WriteOptions(delimiter=delimiter)) as writer:
        for batch in batches:
            writer.write_batch(pa.record_batch([as_text(column) for column in batch.columns], schema=shown))


def _write_json(file: pa.NativeFile, schema: pa.Schema, batches: Batches) -> None:
    for text in display.stream(pa.RecordBatchReader.from_batches(schema, _in_short_batches(batches)), "json"):
        file.write(text.encode())


def _write_json_lines(file: pa.NativeFile, schema: pa.Schema, batches: Batches) -> None:
    for batch in _in_short_batches(batches):
        file.write("".join(f"{line}\n" for line in display.json_objects(batch)).encode())


def _in_short_batches(batches: Batches) -> Batches:
    """Cut batches into short ones, since rows take far more room as text."""
    return (batch.slice(start, _LINES_AT_ONCE) for batch in batches for start in range(0, len(batch), _LINES_AT_ONCE))


def _write_arrow(file: pa.NativeFile, schema: pa.Schema, batches: Batches) -> None:
    with pa.ipc.new_file(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


_WRITERS: dict[str, Callable[[pa.NativeFile, pa.Schema, Batches], None]] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".json": _write_json,
    **dict.fromkeys([".jsonl", ".ndjson"], _write_json_lines),
    **dict.fromkeys([".arrow", ".feather"], _write_arrow),
}
