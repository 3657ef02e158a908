"""What a file holds, before any meaning is given to it: an array, or dicts and lists of arrays, or a table."""

import json
import os
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from easydub_store._base.errors import FETCH_AGAIN, FileError
from easydub_store._base.guards import check_json_depth
from easydub_store.sources.files.archives import open_archive, read_member
from easydub_store.sources.files.delimited import tidy
from easydub_store.sources.files.npy import MAGIC, check_is_data, parse_npy, with_shape
from easydub_store.sources.files.parquet import parse_parquet
from easydub_store.sources.files.pt import parse_pt
from easydub_store.sources.files.text import decode_text
from easydub_store.storage.backends import read_file

SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors", ".csv", ".tsv", ".parquet")


def name_of(source: Any, otherwise: str = "The input") -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else otherwise


def contents_of(source: Any) -> Any:
    """What a path holds. Anything else is in memory already."""
    return parse_file(os.fspath(source), read_file(source)) if isinstance(source, str | os.PathLike) else source


def parse_file(name: str, data: bytes) -> Any:
    """By content where that is telling, and otherwise by name. Text comes back as a string."""
    check_is_data(data)
    suffix = "." + name.lower().rpartition(".")[2]
    if data.startswith(b"PK"):
        archive = open_archive(data)
        members = archive.namelist()
        if any(member.endswith("data.pkl") for member in members):
            return parse_pt(data)
        if not all(member.endswith(".npy") for member in members):
            raise FileError("is a spreadsheet or another archive", "Save it as CSV, or unpack it.")
        return _parse_npz(archive)
    if data.startswith(MAGIC) or suffix in (".npy", ".npz"):
        return parse_npy(data)
    if suffix in (".pt", ".pth", ".pkl") or (data.startswith(b"\x80") and suffix != ".safetensors"):
        return parse_pt(data)
    if suffix == ".safetensors":
        return _parse_safetensors(data)
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return parse_parquet(data)
    if data.startswith(b"\x1f\x8b"):
        raise FileError("is compressed", "Unpack it first.")
    return tidy(decode_text(data))


def _parse_npz(archive: zipfile.ZipFile) -> dict[str, Any]:
    """A member that is not an array of numbers stands as its error, which matters only if that member is wanted."""
    arrays: dict[str, Any] = {}
    for member in archive.infolist():
        name, data = member.filename.removesuffix(".npy"), read_member(archive, member)
        try:
            arrays[name] = parse_npy(data)
        except FileError as error:
            arrays[name] = error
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
        elif tensor["dtype"] == "BOOL":
            values = np.frombuffer(tensor["data"], bool)
        elif kind := re.fullmatch("([FIU])(8|16|32|64)", tensor["dtype"]):
            values = np.frombuffer(tensor["data"], f"<{kind[1].lower()}{int(kind[2]) // 8}")
        else:
            raise FileError(f"holds {name} as {tensor['dtype']}", "Save it as float32.")
        arrays[name] = with_shape(values, tuple(tensor["shape"]))
    return arrays


def parse_json(text: str) -> Any:
    check_json_depth(text.encode(errors="replace"))
    try:
        return json.loads(text)
    except ValueError as error:
        raise FileError(f"is not valid JSON ({error})", "Save a plain list, such as [3, 17, 42].") from None


def weights_in(contents: Any) -> dict[str, Any] | None:
    """A checkpoint's state dict, without the prefixes that wrapping a network adds; None for anything else."""
    if not isinstance(contents, Mapping):
        return None
    nested = (contents.get(key) for key in ("state_dict", "model_state_dict", "model"))
    inner = next((value for value in nested if isinstance(value, Mapping)), contents)
    # Only at the front: `module` is also a part of ResNet9's own keys.
    state = {re.sub(r"^(model\.|module\.|_orig_mod\.)+", "", str(key)): value for key, value in inner.items()}
    return state if any(key.endswith(".weight") for key in state) else None
