"""Arrow arrays to and from NumPy, by their buffers.

`pyarrow.array` and `to_numpy` import pandas wherever it is installed, which takes longer than scoring a forget set.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray


class _LazyArrow:
    """Imports Arrow at its first use, since scoring an array needs none of it."""

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, getattr(import_module("pyarrow"), name))  # so that it is looked up only once
        return getattr(self, name)


if TYPE_CHECKING:
    import pyarrow as pa
else:
    pa = _LazyArrow()

__all__ = ["pa"]  # so that mypy lets other modules import it from here


def _validity(valid: NDArray[np.bool_] | None) -> pa.Buffer | None:
    return None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))


def from_numpy(values: NDArray[Any], valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """Make a flat array of numbers, null where `valid` is false. Contiguous values are not copied."""
    values = np.ascontiguousarray(values).reshape(-1)
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else values
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [_validity(valid), pa.py_buffer(data)])


def from_list(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Make an array of Python's strings, numbers or dates, with None for null."""
    if kind == pa.date32():
        return from_list([day and (day - date(1970, 1, 1)).days for day in values], pa.int32()).view(kind)
    valid = np.array([value is not None for value in values], bool)
    if kind == pa.bool_():
        return from_numpy(np.array(values, bool), valid)
    if kind != pa.string():
        return from_numpy(np.array([value or 0 for value in values], _dtype(kind)), valid)
    encoded = [(value or "").encode() for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [_validity(valid), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(kind, len(values), buffers)


def from_rows(rows: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    columns = [from_list([row.get(field.name) for row in rows], field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def one_row_of_counts(**counts: int) -> pa.Table:
    return from_rows([counts], pa.schema(dict.fromkeys(counts, pa.int64())))


def from_codes(codes: NDArray[Any], names: Sequence[str], valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """Make an array of the strings `names[code]`."""
    return from_list(names, pa.string()).take(from_numpy(codes.astype(np.int32), valid))


def repeat(value: str | int | None, kind: pa.DataType, length: int) -> pa.Array:
    return pa.repeat(from_list([value], kind)[0], length)


def to_numpy(array: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Read a column of numbers, with -1 for null."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks() if array.num_chunks else from_list([], array.type)
    validity, data = array.buffers()
    span = slice(array.offset, array.offset + len(array))
    values = np.frombuffer(data, _dtype(array.type), span.stop)[span]
    if not array.null_count:
        return values
    return np.where(np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")[span], values, -1)


def _dtype(kind: pa.DataType) -> np.dtype[Any]:
    return np.dtype(f"{'f' if pa.types.is_floating(kind) else 'i'}{kind.byte_width}")


def as_file(data: bytes) -> pa.BufferReader:
    """Copy bytes into a file in memory that Arrow owns."""
    # Arrow's threads need the GIL to let go of Python's own bytes, and can hang a process's exit.
    sink = pa.BufferOutputStream()
    sink.write(data)
    return pa.BufferReader(sink.getvalue())
