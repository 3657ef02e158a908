"""The contents of a .pt file, loaded so that it cannot run code: tensors, plain containers and NumPy arrays only."""

import io
import pickle
import re
import threading
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store.arrays import as_numbers
from easydub_store.errors import StoreError
from easydub_store.extras import require
from easydub_store.ingest.archives import check_unpacked_size
from easydub_store.ingest.npy import FETCH_AGAIN, check_is_data
from easydub_store.ingest.problems import FileError

_loading = threading.Lock()  # torch's list of allowed names is global


def parse_pt(data: bytes) -> Any:
    check_is_data(data)
    check_unpacked_size(data)
    torch = require("torch", "train")
    try:
        with _loading, torch.serialization.safe_globals(_numpy_names()), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in too many ways to list
        name = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and (name or "ObjectDType" in str(error)):
            raise FileError(
                f"holds a Python object ({name[1] if name else 'in an array'}), "
                "which could run code and is never loaded",
                "Save only tensors or NumPy arrays, or a dict or list of them.",
            ) from None
        raise FileError("is cut off, or is not a file of plain tensors from torch.save", FETCH_AGAIN) from None


def _numpy_names() -> list[Any]:
    """What pickled arrays of numbers refer to, under NumPy 2's names and NumPy 1's."""
    builders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float32(0).__reduce__()[0]}
    named = [
        (builder, f"numpy.{core}.multiarray.{name}") for name, builder in builders.items() for core in ("core", "_core")
    ]
    return [*named, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]


def pt_array(data: bytes) -> NDArray[Any]:
    contents = parse_pt(data)
    try:
        return as_numbers(contents, "it")
    except StoreError:
        raise FileError(f"holds a {type(contents).__name__}, not one array of numbers", "Save one tensor.") from None
