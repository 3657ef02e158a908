"""Text files as people save them."""

import codecs


def decode_text(data: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, or else Windows' Western code page."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data[:2] and not data[:4].count(0) > 2:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
