"""How large input may be, and the checks that are made before a file is parsed or unpacked.

Each limit is far above real use, and docs/format.md lists them all. A later release may raise one, but never lower it:
a store within it must keep opening.
"""

import numpy as np

from easydub_store._base.messages import FileError

KIB, MIB, GIB = 2**10, 2**20, 2**30

MAX_ID = 2**31 - 1
MAX_SAMPLES = 2_000_000_000  # so that a sample id fits int32
MAX_CLASSES = 1_000_000
MAX_MODELS = 100_000  # in one file, array or segment
MAX_EPOCHS = 10_000  # in one input

MAX_NAME_LENGTH = 200
MAX_DESCRIPTION_LENGTH = 2_000
MAX_NESTING = 32  # of JSON, of the lists and dicts in a .pt file, and of a layout's folders

MAX_FILE_BYTES = 16 * GIB  # and of what a file unpacks to, or an input takes in memory
MAX_MANIFEST_BYTES = 128 * MIB
MAX_FORGET_TEXT_LENGTH = 64 * MIB
MAX_LAYOUT_BYTES = 64 * KIB
MAX_LAYOUT_LINE_LENGTH = 500

# Margins hardly compress, so a file that unpacks past both of these is not what it seems.
MAX_UNPACKING_RATIO = 200
ALWAYS_UNPACKED_BYTES = 256 * MIB

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def in_units(n_bytes: int) -> str:
    """Write one of the limits above for a message, as in 16 GiB."""
    names = {GIB: "GiB", MIB: "MiB", KIB: "KiB", 1: "bytes"}
    unit = max(unit for unit in names if n_bytes % unit == 0)
    return f"{n_bytes // unit:,} {names[unit]}"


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
    """Refuse JSON that nests so deeply that a parser would overflow its stack. Brackets in strings do not count."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depth, n_quotes = 0, 0
    for start in range(0, len(marks), MIB):
        block = np.frombuffer(marks[start : start + MIB], np.uint8)
        quotes = n_quotes + np.cumsum(block == ord('"'), dtype=np.int32)
        depths = depth + np.cumsum(_STEPS[block] * (quotes & 1 == 0), dtype=np.int32)
        if depths.max() > MAX_NESTING:
            raise FileError(f"is JSON that nests deeper than the limit of {MAX_NESTING}", "Save a plain list.")
        depth, n_quotes = int(depths[-1]), int(quotes[-1])
