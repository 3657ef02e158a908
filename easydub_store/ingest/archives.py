"""A limit on what a zip file (.npz, .pt) may unpack to, checked before anything is unpacked."""

import io
import zipfile

from easydub_store.ingest.npy import FETCH_AGAIN
from easydub_store.ingest.problems import FileError

MAX_UNPACKED_BYTES = 16 * 2**30
MAX_RATIO = 200  # margins hardly compress; a file past this and ALWAYS_ALLOWED is not what it seems
ALWAYS_ALLOWED = 256 * 2**20


def check_unpacked_size(data: bytes) -> None:
    if not data.startswith(b"PK"):
        return
    try:
        size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise FileError("is cut off or damaged", FETCH_AGAIN) from None
    if size > min(MAX_UNPACKED_BYTES, max(ALWAYS_ALLOWED, MAX_RATIO * len(data))):
        raise FileError(
            f"would unpack from {len(data):,} to {size:,} bytes, which is past the limit",
            "Save it uncompressed, or as several files in one folder.",
        )
