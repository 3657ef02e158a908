"""Arrow tables in each `format`. A user's string stays a string, never markup or a formula."""

import csv
import html
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa

from easydub_store._base.display import as_text, laid_out, rows_of


def _greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return name.lower() if letter.islower() else name.title()


# tabulate's escapes lack Greek, the bar, and the brackets and star that would be read as part of a preceding \\.
_LATEX = {
    **{letter: rf"\ensuremath{{\{_greek_command(letter)}}}" for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"},
    "±": r"$\pm$",
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_MARKDOWN = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is not markup
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", html.escape(text, quote=False))


def latex_text(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def as_markdown(table: pa.Table) -> str:
    return laid_out(table, "pipe", markdown_text) + "\n"


def as_latex(table: pa.Table) -> str:
    return laid_out(table, "latex_raw", latex_text) + "\n"


def stream(batches: pa.RecordBatchReader, name: str) -> Iterator[str]:
    """CSV and JSON come a batch at a time; the other formats need every row to lay any out."""
    if name in _LAID_OUT:
        return iter([_LAID_OUT[name](batches.read_all())])
    return _csv_pieces(batches) if name == "csv" else _json_pieces(batches)


def formatted(table: pa.Table, name: str) -> str:
    return "".join(stream(table.to_reader(), name))


def _csv_pieces(batches: pa.RecordBatchReader) -> Iterator[str]:
    def text(value: Any) -> Any:
        if isinstance(value, list | dict):
            return json.dumps(_plain(value), default=str)
        return "'" + value if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(text, batches.schema.names))
    for batch in batches:
        writer.writerows(map(text, row) for row in rows_of(batch))
        yield out.getvalue()
        out.seek(0)
        out.truncate()
    yield out.getvalue()


def _json_pieces(batches: pa.RecordBatchReader) -> Iterator[str]:
    keys: list[str] = []
    for column in batches.schema.names:  # a join can repeat a name, and JSON would keep only one
        candidates = [column, *(f"{column}_{k + 1}" for k in range(len(keys)))]
        keys.append(next(key for key in candidates if key not in keys))
    opening = "["
    for batch in filter(len, batches):
        objects = (dict(zip(keys, _plain(row), strict=True)) for row in rows_of(batch))
        yield opening + ",\n ".join(json.dumps(each, default=str) for each in objects)
        opening = ",\n "
    yield "[]\n" if opening == "[" else "]\n"


def _plain(value: Any) -> Any:
    """What strict JSON can hold: it has no infinity."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


_LAID_OUT: dict[str, Callable[[pa.Table], str]] = {"table": as_text, "markdown": as_markdown, "latex": as_latex}
