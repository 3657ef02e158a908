"""From a path to what the file holds: an array, dicts and lists of arrays, a table, or text.

No file can run code, and no size in one is trusted unchecked. A format's library is imported only when it is met.
"""

from __future__ import annotations

import io
import json
import mmap
import os
import re
import tokenize
import warnings
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.arrays import as_numbers
from easydub_store._base.arrow import pa
from easydub_store._base.limits import MAX_FILE_BYTES, MAX_MODELS, MAX_NESTING, MIB, check_growth, in_units
from easydub_store._base.messages import FETCH_AGAIN, FileError, StoreError, require, some
from easydub_store._base.threads import ProcessLock
from easydub_store.sources.paths import CHECKPOINT_SUFFIXES, is_path, is_plain_list, name_of
from easydub_store.sources.table import Table, TableHints, as_table, decoded
from easydub_store.sources.text import decode_text, is_printed, parse_printed, without_markup
from easydub_store.storage.backends import read_file
from easydub_store.storage.backends.base import looks_like_html

_SMALLEST_MAPPED = 16 * MIB  # a map holds a file descriptor, and a folder may have thousands of small files
_NPY_MAGIC = b"\x93NUMPY"
_TORCH_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_OPEN_HDF = "Open it with h5py or xarray, and give the array, or save it with np.save."
_OTHER_FORMATS: dict[bytes | tuple[bytes, ...], tuple[str, str]] = {
    b"\x1f\x8b": ("is compressed", "Unpack it first."),
    (b"\x89HDF", b"CDF\x01", b"CDF\x02"): ("is an HDF5 or netCDF file", _OPEN_HDF),
    b"ARROW1": ("is an Arrow file", "Give pyarrow.feather.read_table(path), or save it as Parquet."),
}

_MAX_HEADER_BYTES = 10_000
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OverflowError)

_DEEPEST = 3
_PARAMETER = re.compile(r"\.(weight|bias)(_[a-z0-9_]+)?$|^(weight|bias)_(ih|hh)_")
_loading = ProcessLock()  # torch's list of allowed names is global

_ROWS_AT_ONCE = 2**20
_ROWS_OF_UNKNOWN_SIZE = 256  # of text that Parquet stores as each value's difference from the last


def read_source(source: Any, hints: TableHints, longest_text: int = MAX_FILE_BYTES) -> Any:
    """The one way in for a file or a value in memory. Whatever is a table comes back as a `Table`."""
    contents = open_file(os.fspath(source), longest_text) if is_path(source) else source
    if isinstance(contents, str) and not is_printed(contents):
        from easydub_store.sources.delimited import parse_table

        table = parse_table(contents, hints)
        if not hints.has_summary:
            table.tell_skipped(name_of(source))
        begins_with_zero = re.match(r'\s*"?0"?\s*\n', contents) and not is_plain_list(name_of(source))
        return replace(table, begins_with_zero=bool(begins_with_zero))
    contents = parse_printed(contents) if isinstance(contents, str) else contents
    return as_table(contents) or contents


def open_file(location: str, longest_text: int = MAX_FILE_BYTES) -> Any:
    """Reads a file's contents. A large .npy on a disk is mapped, and Parquet's columns are read when asked for."""
    path = Path(location).expanduser()
    if os.access(path, os.R_OK) and path.is_file() and path.stat().st_size >= _SMALLEST_MAPPED:
        with path.open("rb") as file:
            start = file.read(len(_NPY_MAGIC))
            if start == _NPY_MAGIC:
                return parse_npy(_mapped(file.fileno()))
        if start.startswith(b"PAR1"):
            return _parquet_table(partial(pa.OSFile, str(path)))
    return parse_file(location, read_file(location), longest_text)


def _mapped(descriptor: int) -> mmap.mmap:
    try:
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise FileError(
            f"has {os.fstat(descriptor).st_size:,} bytes, and cannot be mapped ({error.strerror})",
            "Raise the limit on address space (ulimit -v), or save it as several files in one folder.",
        ) from None


def parse_file(name: str, data: bytes, longest_text: int = MAX_FILE_BYTES) -> Any:
    """Tells the format by its first bytes, or else by the name. Text comes back as a string."""
    check_is_data(data)
    suffix = "." + name.lower().rpartition(".")[2]
    if data.startswith(b"PK"):
        archive = _open_archive(data)
        return _parse_pt(data) if any(name.endswith("data.pkl") for name in archive.namelist()) else _parse_npz(archive)
    if data.startswith(_NPY_MAGIC) or suffix in (".npy", ".npz"):
        return parse_npy(data)
    if suffix == ".safetensors":
        return _parse_safetensors(data)
    if data.startswith(b"\x80") and _TORCH_MAGIC not in data[:32]:
        raise _pickled("pickle.load(open(path, 'rb'))")
    if data.startswith(b"\x80") or suffix in CHECKPOINT_SUFFIXES:
        return _parse_pt(data)
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return _parquet_table(partial(arrow.as_file, data))
    for magic, problem in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise FileError(*problem)
    if len(data) > longest_text:
        raise FileError(f"is text past the limit of {in_units(longest_text)}", "Save it as .npy.")
    return without_markup(decode_text(data.removesuffix(b"\x1a"), name))  # DOS's end of file


def check_is_data(start: bytes) -> None:
    """Recognises what a failed download leaves in a file's place."""
    if not start:
        raise FileError("is empty", FETCH_AGAIN)
    if start.startswith(b"version https://git-lfs"):
        raise FileError("is a Git LFS pointer, not the data", "Run `git lfs pull` in the clone.")
    if looks_like_html(start):
        raise FileError("is an HTML page, not the data", FETCH_AGAIN)


def parse_npy(data: bytes | mmap.mmap) -> NDArray[Any]:
    """A read-only array over `data`, in the file's own type and order."""
    shape, fortran_order, dtype, end = _npy_header(data, 0)
    n_bytes = prod(shape) * dtype.itemsize
    if (n_found := len(data) - end) != n_bytes:
        state = "is cut off" if n_found < n_bytes else "is longer than its header says"
        fix = FETCH_AGAIN if n_found < n_bytes else _after_appending(data, shape, dtype, end)
        raise FileError(f"{state}: it has {n_found:,} bytes of data, not {n_bytes:,}", fix)
    return _with_shape(np.frombuffer(data, dtype, offset=end), shape, "F" if fortran_order else "C")


def _npy_header(data: bytes | mmap.mmap, offset: int) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """The header of the array at that offset, and where its values start."""
    head = data[offset : offset + _MAX_HEADER_BYTES + 12]
    if not head.startswith(_NPY_MAGIC):
        check_is_data(head)
        if re.match(b"\x80[\x02-\x05]", head) and data[-1:] == b".":
            raise _pickled("pickle.load(open(path, 'rb'))")
        if not _NPY_MAGIC.startswith(head):
            raise FileError(
                "is not a .npy file: it has no header",
                "If np.memmap or tofile wrote it, give it one, with the type and the number of models that it has: "
                "np.save('new.npy', np.fromfile(path, 'float32').reshape(n_models, -1)). "
                f"If not: {FETCH_AGAIN.lower()}",
            )
    start = 10 if head[6:7] == b"\x01" else 12
    end = start + int.from_bytes(head[8:start], "little")
    if len(data) < offset + end:
        raise FileError("is cut off in its header", FETCH_AGAIN)
    if end - start > _MAX_HEADER_BYTES:
        raise FileError("has a header of over 10,000 bytes", FETCH_AGAIN)
    return *_parse_header(head[start:end]), offset + end


def _after_appending(data: bytes | mmap.mmap, shape: tuple[int, ...], dtype: np.dtype[Any], start: int) -> str:
    """How to recover a file that was opened for appending, and written to by np.save or by tofile."""
    n_arrays = 1
    end = start + prod(shape) * dtype.itemsize
    while end >= start and data[end : end + len(_NPY_MAGIC)] == _NPY_MAGIC:
        own_shape, _, own_dtype, values_start = _npy_header(data, end)
        n_arrays += 1
        end = values_start + abs(prod(own_shape)) * own_dtype.itemsize
    if n_arrays > 1:
        return (
            f"It is {n_arrays:,} arrays, saved one after another. Make one of them: file = open(path, 'rb'); "
            f"np.save('new.npy', np.vstack([np.load(file) for _ in range({n_arrays})]))"
        )
    rows = ", ".join(map(str, (-1, *(shape[1:] or shape))))
    return (
        f"If rows were appended to it: np.save('new.npy', np.fromfile(path, '{dtype.str}', offset={start})"
        f".reshape({rows})). If not: {FETCH_AGAIN.lower()}"
    )


def _with_shape(values: NDArray[Any], shape: tuple[int, ...], order: Literal["C", "F"] = "C") -> NDArray[Any]:
    """Reshapes to a shape from a file, with care: an empty array can claim any length, and -1 fits anything."""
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
        raise _pickled("np.load(path, allow_pickle=True).tolist()")
    if dtype.kind not in "fiub":
        raise FileError(f"holds {dtype} values, not real numbers", "Save a plain array of numbers.")
    return shape, fortran_order, dtype


def _pickled(loading: str) -> FileError:
    return FileError(
        "holds pickled Python objects, which could run code and are never loaded",
        f"If you trust it, load it yourself, with values = {loading}, and save plain arrays: "
        "np.save('new.npy', np.stack(values)), or for a dict, np.savez('new.npz', **values).",
    )


def _open_archive(data: bytes) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except _DAMAGE:
        raise FileError("is cut off or damaged", FETCH_AGAIN) from None
    check_growth(len(data), sum(member.file_size for member in archive.infolist()))
    # zipfile unpacks the other kinds whole, whatever size they declare.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise FileError("is packed by a method that NumPy and torch do not use", "Save it with np.savez or torch.save.")
    return archive


def _parse_npz(archive: zipfile.ZipFile) -> dict[str, Any]:
    """The arrays by name. A member that is no array of numbers stands as its error, in case it is not wanted."""
    if not all(member.endswith(".npy") for member in archive.namelist()):
        raise FileError("is a spreadsheet or another archive", "Save it as CSV, or unpack it.")
    arrays: dict[str, Any] = {}
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        packed = _read_member(archive, member)
        try:
            arrays[name] = parse_npy(packed)
        except FileError as error:
            arrays[name] = error
    return arrays


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Reads a member of an archive, but no more than the size that it declares."""
    try:
        with archive.open(member) as file:
            return file.read(member.file_size + 1)
    except _DAMAGE:
        raise FileError(f"is damaged in {member.filename!r}", FETCH_AGAIN) from None


def _parse_safetensors(data: bytes) -> dict[str, Any]:
    import safetensors

    try:
        tensors = safetensors.deserialize(data)  # type: ignore[no-untyped-call, unused-ignore]
    except safetensors.SafetensorError as error:
        raise FileError(f"is cut off or damaged ({error})", FETCH_AGAIN) from None
    arrays: dict[str, Any] = {}
    for name, tensor in tensors:
        if tensor["dtype"] == "BF16":  # the upper half of a float32
            values = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
        elif tensor["dtype"] == "BOOL":
            values = np.frombuffer(tensor["data"], bool)
        elif kind := re.fullmatch("([FIU])(8|16|32|64)", tensor["dtype"]):
            values = np.frombuffer(tensor["data"], f"<{kind[1].lower()}{int(kind[2]) // 8}")
        else:
            raise FileError(f"holds {name} as {tensor['dtype']}", "Save it as float32.")
        arrays[name] = _with_shape(values, tuple(tensor["shape"]))
    return arrays


def _parse_pt(data: bytes) -> Any:
    """Loads tensors, NumPy arrays and plain containers. Any other object is never built, and stands as an error."""
    check_is_data(data)
    if is_zip := data.startswith(b"PK"):
        _open_archive(data)
    torch = require("torch", "train")
    left_out: dict[int, tuple[Any, str]] = {}
    try:
        with _loading, torch.serialization.safe_globals(_numpy_names()), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            others = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)) if is_zip else []
            with torch.serialization.safe_globals([(_stand_in(name, left_out), name) for name in others]):
                contents = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in too many ways to list
        name = re.search(r"GLOBAL (\S+)", str(error))
        names = [*(name.groups() if name else ()), *(own for _, own in left_out.values())]
        if names or "ObjectDType" in str(error):
            raise _object_error(names[0] if names else "in an array") from None
        raise FileError("is cut off, or is not a file of plain tensors from torch.save", FETCH_AGAIN) from None
    check_growth(len(data), _spelled_out_bytes(contents, {}))
    if left_out:
        contents = _with_errors(contents, left_out)
    if isinstance(contents, FileError):
        raise contents
    return contents


def pt_array(data: bytes) -> NDArray[Any]:
    contents = _parse_pt(data)
    try:
        return as_numbers(contents, "it")
    except StoreError:
        raise FileError(f"holds a {type(contents).__name__}, not one array of numbers", "Save one tensor.") from None


def _stand_in(name: str, made: dict[int, tuple[Any, str]]) -> type:
    """A class that only makes an empty OrderedDict, which the loader is willing to fill."""

    def make(*_: Any, **__: Any) -> Any:
        empty: OrderedDict[Any, Any] = OrderedDict()
        made[id(empty)] = empty, name
        return empty

    return type("StandIn", (), {"__new__": make})


def _with_errors(value: Any, left_out: dict[int, tuple[Any, str]], depth: int = _DEEPEST) -> Any:
    """Puts an error in the place of each object that was left out, down through nested dicts."""
    if id(value) in left_out and not value:  # one with items was some kind of dict, and may stay one
        return _object_error(left_out[id(value)][1])
    if isinstance(value, dict) and depth:
        value.update({key: _with_errors(item, left_out, depth - 1) for key, item in value.items()})
    return value


def _object_error(name: str) -> FileError:
    return FileError(
        f"holds a Python object ({name}), which could run code and is never loaded",
        "Save only tensors or NumPy arrays, or a dict or list of them; of a network, save model.state_dict().",
    )


def _spelled_out_bytes(value: Any, known: dict[int, int], depth: int = 0) -> int:
    """The size once expanded: a tensor can repeat one number over any shape, and a list can repeat another."""
    if depth > MAX_NESTING:
        raise FileError(f"nests deeper than the limit of {MAX_NESTING}", "Save one tensor, or a dict of them.")
    if not isinstance(value, dict | list | tuple | set):
        return 4 * prod(getattr(value, "shape", ()))
    if id(value) not in known:
        items = value.values() if isinstance(value, dict) else value
        known[id(value)] = 8 + sum(_spelled_out_bytes(item, known, depth + 1) for item in items)
    return known[id(value)]


def _numpy_names() -> list[Any]:
    """What pickled arrays of numbers refer to, under NumPy 2's names and NumPy 1's."""
    builders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float32(0).__reduce__()[0]}
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")
    named = [(builder, f"{module}.{name}") for name, builder in builders.items() for module in modules]
    return [*named, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]


def weights_in(contents: Any, key: str | None = None) -> dict[str, Any] | None:
    """The one state dict in a file's contents, or under `key`. None if there is none."""
    if key is not None and isinstance(contents, Mapping) and key in contents:
        contents = contents[key]
    found = _state_dicts(contents, "", _DEEPEST)
    if len(found) > 1:
        raise FileError(f"has weights under {some(found)}", "Choose with `key=`, or save just the ones that are meant.")
    return next(iter(found.values()), None)


def _state_dicts(value: Any, path: str, depth: int) -> dict[str, dict[str, Any]]:
    if not isinstance(value, Mapping) or not depth:
        return {}
    names = {str(name): item for name, item in value.items()}
    has_layers = any(_PARAMETER.search(name) and hasattr(item, "shape") for name, item in names.items())
    is_marked = bool(names) and hasattr(value, "_metadata")  # as Module.state_dict() marks what it returns
    if has_layers or is_marked or _is_one_layer(names):
        return {path: names}
    inner = (_state_dicts(item, f"{path}/{name}".lstrip("/"), depth - 1) for name, item in names.items())
    return {name: state for found in inner for name, state in found.items()}


def _is_one_layer(names: dict[str, Any]) -> bool:
    return names.keys() in ({"weight"}, {"weight", "bias"}) and getattr(names["weight"], "ndim", 0) > 1


def _parquet_table(open_file: Callable[[], pa.NativeFile]) -> Table:
    """A Parquet file, with its pandas index first. Its rows are counted before any is unpacked."""
    import pyarrow.parquet as pq

    with _opened(open_file) as file:
        size = file.size()
        metadata = pq.read_metadata(file)
        stored = metadata.schema.to_arrow_schema().names
        pandas = json.loads((metadata.metadata or {}).get(b"pandas", "{}"))
        indexes = pandas.get("index_columns", [])
        ranges = [index for index in indexes if isinstance(index, dict) and index["name"] not in stored]
        ranges = [index for index in ranges if (index["name"], index["start"], index["step"]) != (None, 0, 1)]
        across = str((pandas.get("column_indexes") or [{}])[0].get("name") or "")
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(k) for group in groups for k in range(group.num_columns)]
    check_growth(size, sum(8 * chunk.num_values for chunk in chunks if chunk.physical_type != "BYTE_ARRAY"))
    titles = [*(str(index["name"] or "") for index in ranges), *sorted(stored, key=lambda name: name not in indexes)]

    def counted(index: dict[str, Any]) -> pa.Array:
        check_growth(size, 8 * metadata.num_rows)
        return arrow.from_numpy(index["start"] + index["step"] * np.arange(metadata.num_rows))

    def read(positions: list[int]) -> list[pa.Array]:
        wanted = {titles[k] for k in positions if k >= len(ranges)}
        with _opened(open_file) as file:
            columns = _parquet_columns(file, metadata, chunks, wanted) if wanted else {}
            return [counted(ranges[k]) if k < len(ranges) else columns[titles[k]] for k in positions]

    return Table(titles, read, across=across)


def _parquet_columns(file: pa.NativeFile, metadata: Any, chunks: list[Any], wanted: set[str]) -> dict[str, pa.Array]:
    """Reads columns in batches, with text still coded, so that its size is known before it is unpacked."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    chunks = [chunk for chunk in chunks if {chunk.path_in_schema, chunk.path_in_schema.partition(".")[0]} & wanted]
    check_growth(file.size(), sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks))
    deltas = {chunk.path_in_schema for chunk in chunks if any("BYTE_ARRAY" in name for name in chunk.encodings)}
    coded = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"} & wanted - deltas
    reader = pq.ParquetFile(file, metadata=metadata, read_dictionary=coded, page_checksum_verification=True)
    parts: dict[str, list[pa.Array]] = {title: [] for title in wanted}
    n_bytes = 0
    for batch in reader.iter_batches(_ROWS_OF_UNKNOWN_SIZE if deltas else _ROWS_AT_ONCE, columns=list(parts)):
        for title, column in zip(batch.schema.names, batch.columns, strict=True):
            if title in coded and pa.types.is_dictionary(column.type):
                n_bytes += pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
            else:
                n_bytes += column.nbytes
            check_growth(file.size(), n_bytes)
            parts[title].append(decoded(column))
    return {title: pa.concat_arrays(found) if found else pa.nulls(0) for title, found in parts.items()}


@contextmanager
def _opened(open_file: Callable[[], pa.NativeFile]) -> Iterator[pa.NativeFile]:
    try:
        with open_file() as file:
            yield file
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = "has a page that fails its checksum" if "CRC" in str(error) else "is cut off, or is not Parquet"
        raise FileError(cause, FETCH_AGAIN) from None
