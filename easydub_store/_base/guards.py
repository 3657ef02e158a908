"""Checks of what a file would grow to, made before it is parsed or unpacked."""

import numpy as np

from easydub_store._base.errors import FileError
from easydub_store._base.limits import (
    ALWAYS_UNPACKED_BYTES,
    MAX_EPOCHS,
    MAX_FILE_BYTES,
    MAX_MODELS,
    MAX_NESTING,
    MAX_UNPACKING_RATIO,
    MIB,
)

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def check_growth(packed: int, unpacked: int) -> None:
    if unpacked > min(MAX_FILE_BYTES, max(ALWAYS_UNPACKED_BYTES, MAX_UNPACKING_RATIO * packed)):
        raise FileError(
            f"would unpack from {packed:,} to {unpacked:,} bytes, which is past the limit",
            "Save it as uncompressed .npy, or as several files in one folder.",
        )


def check_model_count(n_models: int) -> None:
    if n_models > MAX_MODELS:
        raise FileError(
            f"holds {n_models:,} models, which is past the limit of {MAX_MODELS:,}",
            "Check that the model axis comes first, or give the models in parts.",
        )


def check_epoch_count(n_epochs: int) -> None:
    if n_epochs > MAX_EPOCHS:
        raise FileError(
            f"holds {n_epochs:,} epochs, which is past the limit of {MAX_EPOCHS:,}",
            "Keep those that you want to score.",
        )


def check_json_depth(data: bytes) -> None:
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depth, n_quotes = 0, 0
    for start in range(0, len(marks), MIB):
        block = np.frombuffer(marks[start : start + MIB], np.uint8)
        quotes = n_quotes + np.cumsum(block == ord('"'), dtype=np.int32)
        depths = depth + np.cumsum(_STEPS[block] * (quotes & 1 == 0), dtype=np.int32)
        if depths.max() > MAX_NESTING:
            raise FileError(f"is JSON that nests deeper than the limit of {MAX_NESTING}", "Save a plain list.")
        depth, n_quotes = int(depths[-1]), int(quotes[-1])
