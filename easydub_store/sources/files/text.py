"""Users' bytes as text."""

from easydub_store._base.errors import FileError


def decode_text(data: bytes) -> str:
    import charset_normalizer

    if (match := charset_normalizer.from_bytes(data).best()) is None:
        raise FileError("is not text", "Save it as UTF-8.")
    return str(match)
