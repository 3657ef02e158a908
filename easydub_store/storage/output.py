"""Single result files, at a path or a URL, that appear whole or not at all."""

import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from easydub_store.errors import StoreError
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
                parent = backend.at("..")
                parent.write(posixpath.basename(backend.root), temporary.read_bytes())
                parent.flush()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise StoreError(f"Cannot write {backend.where()}: {cause}. Choose another path.") from error


@contextmanager
def parquet_output(location: Location, schema: pa.Schema, **options: Any) -> Iterator[pq.ParquetWriter]:
    """Floats are byte-stream-split, which lets them compress; everything else repeats, and takes a dictionary."""
    floats = [field.name for field in schema if pa.types.is_floating(field.type)]
    floats += [f"{field.name}.list.element" for field in schema if pa.types.is_fixed_size_list(field.type)]
    repeated = [field.name for field in schema if not pa.types.is_floating(field.type)]
    encodings = {"use_byte_stream_split": floats, "use_dictionary": repeated, "compression": "zstd"}
    with (
        output_file(location) as path,
        path.open("wb") as file,
        pq.ParquetWriter(file, schema, **encodings, **options) as writer,
    ):
        yield writer
