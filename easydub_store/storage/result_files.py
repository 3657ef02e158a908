"""Result files and folders, at a path or a URL, that appear only once they are whole."""

import errno
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from easydub_store._base.errors import StoreError
from easydub_store._base.wording import some
from easydub_store.storage.backends import Location, open_backend


@contextmanager
def output_file(location: Location) -> Iterator[Path]:
    """A temporary path to write, which then takes the location's place."""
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
                parent, name = backend.at(".."), posixpath.basename(backend.root)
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
    """A new folder to write in from several places at once. It is not left half written."""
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
    """A folder for the machines that can write a shareable location, which is removed afterwards."""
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
def parquet_output(location: Location, schema: pa.Schema, **options: Any) -> Iterator[pq.ParquetWriter]:
    with output_file(location) as path, parquet_writer(path, schema, **options) as writer:
        yield writer


@contextmanager
def parquet_writer(path: Path, schema: pa.Schema, **options: Any) -> Iterator[pq.ParquetWriter]:
    """Floats are byte-stream-split, which lets them compress. Sample ids count up, and all else repeats."""
    floats = [field.name for field in schema if pa.types.is_floating(field.type)]
    floats += [f"{field.name}.list.element" for field in schema if pa.types.is_fixed_size_list(field.type)]
    encoded = dict.fromkeys(floats, "BYTE_STREAM_SPLIT") | {"sample_id": "DELTA_BINARY_PACKED"}
    repeated = [name for name in schema.names if name not in encoded]
    encodings = {"column_encoding": encoded, "use_dictionary": repeated, "compression": "zstd"}
    with path.open("wb") as file, pq.ParquetWriter(file, schema, **encodings, **options) as writer:
        yield writer
