"""Arrays from the bytes of .npy files, never unpickled, with the likely cause when they are something else."""

import io
import re
import tokenize
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from easydub_store._base.errors import FETCH_AGAIN, FileError
from easydub_store._base.limits import MAX_MODELS
from easydub_store.storage.backends.base import looks_like_html

MAGIC = b"\x93NUMPY"

_MAX_HEADER_BYTES = 10_000


def check_is_data(start: bytes) -> None:
    """Recognises what a failed download leaves in a file's place."""
    if not start:
        raise FileError("is empty", FETCH_AGAIN)
    if start.startswith(b"version https://git-lfs"):
        raise FileError("is a Git LFS pointer, not the data", "Run `git lfs pull` in the clone.")
    if looks_like_html(start):
        raise FileError("is an HTML page, not the data", FETCH_AGAIN)


def parse_npy(data: bytes) -> NDArray[Any]:
    """A read-only array over `data`, in the file's own type and order."""
    if not data.startswith(MAGIC):
        check_is_data(data)
        if data.startswith(b"\x80"):
            raise _pickled()
        if not MAGIC.startswith(data):
            raise FileError("is not a .npy file", FETCH_AGAIN)
    length_bytes = 2 if data[6:7] == b"\x01" else 4
    start = 8 + length_bytes
    end = start + int.from_bytes(data[8:start], "little")
    if len(data) < end:
        raise FileError("is cut off in its header", FETCH_AGAIN)
    if end - start > _MAX_HEADER_BYTES:
        raise FileError("has a header of over 10,000 bytes", FETCH_AGAIN)
    shape, fortran_order, dtype = _parse_header(data[start:end])
    n_bytes = prod(shape) * dtype.itemsize
    if len(data) - end != n_bytes:
        state = "is cut off" if len(data) - end < n_bytes else "is longer than its header says"
        raise FileError(f"{state}: it has {len(data) - end:,} bytes of data, not {n_bytes:,}", FETCH_AGAIN)
    return with_shape(np.frombuffer(data, dtype, offset=end), shape, "F" if fortran_order else "C")


def with_shape(values: NDArray[Any], shape: tuple[int, ...], order: Literal["C", "F"] = "C") -> NDArray[Any]:
    """An empty array can claim any length on its other axes, and NumPy takes -1 for "whatever fits"."""
    if all(0 <= length <= (len(values) or MAX_MODELS) for length in shape):
        with suppress(ValueError, TypeError):
            return values.reshape(shape, order=order)
    raise FileError(f"has the impossible shape {shape}", FETCH_AGAIN)


@lru_cache(maxsize=256)  # thousands of files share a few headers
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    header = re.sub(rb"(?<=[0-9])L", b"", header)  # Python 2 wrote 10 as 10L
    try:
        shape, fortran_order, dtype = npy_format.read_array_header_2_0(
            io.BytesIO(len(header).to_bytes(4, "little") + header)
        )
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        raise FileError("has a damaged header", FETCH_AGAIN) from None
    if dtype.hasobject:
        raise _pickled()
    if dtype.kind not in "fiub":
        raise FileError(f"holds {dtype} values, not real numbers", "Save a plain array of numbers.")
    return shape, fortran_order, dtype


def _pickled() -> FileError:
    return FileError(
        "holds pickled Python objects, which could run code and are never loaded",
        "Save a plain array of numbers, with np.save(path, values, allow_pickle=False).",
    )
