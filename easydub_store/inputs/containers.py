"""What a file holds, before any meaning is given to it: an array, or dicts and lists of arrays, or a table."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from easydub_store.ingest.archives import MAX_UNPACKED_BYTES, check_unpacked_size
from easydub_store.ingest.npy import FETCH_AGAIN, MAGIC, check_is_data, parse_npy
from easydub_store.ingest.problems import FileError
from easydub_store.ingest.pt import parse_pt
from easydub_store.inputs.delimited import tidy
from easydub_store.inputs.text import decode_text

SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors", ".csv", ".tsv", ".parquet")

_SAFETENSORS_TYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U8": "u1",
    "BOOL": "?",
}


def parse_file(name: str, data: bytes) -> Any:
    """By content where that is telling, and otherwise by name. Text comes back as a string."""
    check_is_data(data)
    suffix = "." + name.lower().rpartition(".")[2]
    if data.startswith(b"PK"):
        check_unpacked_size(data)
        members = zipfile.ZipFile(io.BytesIO(data)).namelist()
        if any(member.endswith("data.pkl") for member in members):
            return parse_pt(data)
        if not all(member.endswith(".npy") for member in members):
            raise FileError("is a spreadsheet or another archive", "Save it as CSV, or unpack it.")
        return _parse_npz(data)
    if data.startswith(MAGIC) or suffix in (".npy", ".npz"):
        return parse_npy(data)
    if suffix in (".pt", ".pth", ".pkl") or (data.startswith(b"\x80") and suffix != ".safetensors"):
        return parse_pt(data)
    if suffix == ".safetensors":
        return _parse_safetensors(data)
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return _parse_parquet(data)
    text = tidy(decode_text(data))
    if "\0" in text or data.startswith(b"\x1f\x8b"):
        raise FileError(
            "is compressed, or in no format that is read here", f"Save it as one of: {', '.join(SUFFIXES)}."
        )
    return text


def _parse_npz(data: bytes) -> dict[str, Any]:
    """A member that cannot be read stands as its error, which matters only if that member is wanted."""
    arrays: dict[str, Any] = {}
    archive = zipfile.ZipFile(io.BytesIO(data))
    for member in archive.namelist():
        try:
            arrays[member.removesuffix(".npy")] = parse_npy(archive.read(member))
        except FileError as error:
            arrays[member.removesuffix(".npy")] = error
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError):
            raise FileError(f"is damaged in {member}", FETCH_AGAIN) from None
    return arrays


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
        elif tensor["dtype"] in _SAFETENSORS_TYPES:
            values = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]])
        else:
            raise FileError(f"holds {name} as {tensor['dtype']}", "Save it as float32.")
        arrays[name] = values.reshape(tensor["shape"])
    return arrays


def _parse_parquet(data: bytes) -> pa.Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        if 8 * file.metadata.num_rows * file.metadata.num_columns > MAX_UNPACKED_BYTES:
            raise FileError(f"has {file.metadata.num_rows:,} rows, which is past the limit", "Save the values as .npy.")
        return file.read()
    except (pa.ArrowException, OSError):
        raise FileError("is cut off, or is not Parquet", FETCH_AGAIN) from None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise FileError("is JSON that nests too deeply", "Save a plain list.") from None
    except ValueError as error:
        raise FileError(f"is not valid JSON ({error})", "Save a plain list, such as [3, 17, 42].") from None


def weights_in(contents: Any) -> dict[str, Any] | None:
    """A checkpoint's state dict, without the prefixes that wrapping a network adds; None for anything else."""
    if not isinstance(contents, Mapping):
        return None
    inner = next(
        (
            contents[key]
            for key in ("state_dict", "model_state_dict", "model")
            if isinstance(contents.get(key), Mapping)
        ),
        contents,
    )
    # Only at the front: `module` is also a part of ResNet9's own keys.
    state = {re.sub(r"^(model\.|module\.|_orig_mod\.)+", "", str(key)): value for key, value in inner.items()}
    return state if any(key.endswith(".weight") for key in state) else None
