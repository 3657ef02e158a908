"""Tables as text, Markdown, LaTeX, HTML, CSV or JSON. A user's string stays a string, never markup or a formula.

The layout is ours because importing tabulate takes longer than scoring a forget set.
"""

from __future__ import annotations

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from numbers import Number
from typing import Any

from easydub_store._base.arrow import pa

Rows = Sequence[Sequence[Any]]


def _greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return name.lower() if letter.islower() else name.title()


# A bracket or a star that opens a row would be read as part of the preceding \\.
_LATEX = {
    **{letter: rf"\ensuremath{{\{_greek_command(letter)}}}" for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"},
    "±": r"$\pm$",
    "≈": r"$\approx$",
    "†": r"$\dagger$",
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
FORMULA = re.compile(r"^([=+\-@\t\r])")  # how a cell begins that a spreadsheet would run


def cell(value: Any) -> str:
    """Write a value for people to read."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e9 else f"{value:.2e}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(cell, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value))


def _html_text(text: str) -> str:
    import html  # its table of entities is slow to import

    return html.escape(text)


def _markdown_text(text: str) -> str:
    without_tags = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKDOWN.sub(r"\\\g<0>", without_tags)


def _latex_text(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def formatted(table: pa.Table, output_format: str) -> str:
    return "".join(stream(table.to_reader(), output_format))


def stream(batches: pa.RecordBatchReader, output_format: str) -> Iterator[str]:
    """Yield rows as text: CSV and JSON a batch at a time, and the other formats whole, since they align columns."""
    if output_format == "csv":
        return _csv_lines(batches)
    if output_format == "json":
        return _json_lines(batches)
    table = batches.read_all()
    return iter([in_columns(table.column_names, rows_of(table), output_format)])


def as_html(table: pa.Table, caption: str = "") -> str:
    """Write a table for a notebook, where MathJax must not take a name's dollar signs for mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{formatted(table, "html")}{_html_text(caption)}</div>'


def rows_of(table: pa.Table) -> list[tuple[Any, ...]]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def in_columns(names: Sequence[str], rows: Rows, style: str = "table") -> str:
    """Escape plain values and lay them out, with numbers to the right."""
    escape = ESCAPES[style]
    is_right = [any(_is_number(row[column]) for row in rows) for column in range(len(names))]
    headings, *cells = ([escape(cell(value).strip()) for value in row] for row in (names, *rows))
    return lay_out(headings, cells, is_right, style)


def lay_out(headings: Sequence[str], cells: Rows, is_right: Sequence[bool], style: str) -> str:
    """Lay out escaped text as "table", "markdown", "latex", "booktabs" or "html".

    In a "table", a heading may take several lines.
    """
    n_lines = 1 + max(heading.count("\n") for heading in headings)
    stacked = [([""] * n_lines + heading.split("\n"))[-n_lines:] for heading in headings]
    lines = [*zip(*stacked, strict=True), *cells]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    padded = [list(map(_padded, line, widths, is_right)) for line in lines]
    head, body = padded[:n_lines], padded[n_lines:]

    if style == "table":
        rule = ["-" * width for width in widths]
        text = ["  ".join(line).rstrip() for line in (*head, rule, *body)]
    elif style == "markdown":
        rule = [f"-{'-' * n}:" if right else f":{'-' * n}-" for n, right in zip(widths, is_right, strict=True)]
        text = [f"| {' | '.join(line)} |" for line in padded]
        text.insert(1, f"|{'|'.join(rule)}|")
    elif style == "html":
        text = ["<table>", _html_row(head[0], "th", is_right), *(_html_row(line, "td", is_right) for line in body)]
        text.append("</table>")
    else:
        top, middle, bottom = (r"\toprule", r"\midrule", r"\bottomrule") if style == "booktabs" else [r"\hline"] * 3
        columns = "".join("r" if right else "l" for right in is_right)
        heading, *rows = (rf" {' & '.join(line)} \\" for line in padded)
        text = [rf"\begin{{tabular}}{{{columns}}}", top, heading, middle, *rows, bottom, r"\end{tabular}"]
    return "\n".join(text) + "\n"


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, bool)


def _padded(text: str, width: int, is_right: bool) -> str:
    padding = " " * (width - _width(text))
    return padding + text if is_right else text + padding


def _width(text: str) -> int:
    """Count places in a terminal, where an accent takes none and a Chinese character two."""
    if text.isascii():
        return len(text)
    shown = (letter for letter in text if unicodedata.category(letter) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in shown)


def _html_row(line: Sequence[str], tag: str, is_right: Sequence[bool]) -> str:
    sides = ["right" if right else "left" for right in is_right]
    cells = (
        f'<{tag} style="text-align: {side}">{text.strip()}</{tag}>' for text, side in zip(line, sides, strict=True)
    )
    return f"<tr>{''.join(cells)}</tr>"


def _csv_lines(batches: pa.RecordBatchReader) -> Iterator[str]:
    def text(value: Any) -> Any:
        if isinstance(value, list | dict):
            return json.dumps(_plain(value), default=str)
        return FORMULA.sub(r"'\1", value) if isinstance(value, str) else value

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(text, batches.schema.names))
    for batch in batches:
        writer.writerows(map(text, row) for row in rows_of(batch))
        yield out.getvalue()
        out.seek(0)
        out.truncate()
    yield out.getvalue()


def _json_lines(batches: pa.RecordBatchReader) -> Iterator[str]:
    opening = "["
    for batch in filter(len, batches):
        yield opening + ",\n ".join(json_objects(batch))
        opening = ",\n "
    yield "[]\n" if opening == "[" else "]\n"


def json_objects(batch: pa.RecordBatch) -> Iterator[str]:
    keys: list[str] = []
    for column in batch.schema.names:  # a join can repeat a name, and JSON would keep only one
        candidates = [column, *(f"{column}_{k + 1}" for k in range(len(keys)))]
        keys.append(next(key for key in candidates if key not in keys))
    encode = json.JSONEncoder(default=str).encode
    rows = zip(*map(_plain_column, batch.columns), strict=True)
    return (encode(dict(zip(keys, row, strict=True))) for row in rows)


def _plain_column(column: pa.Array) -> list[Any]:
    values = column.to_pylist()
    is_plain = pa.types.is_integer(column.type) or column.type in (pa.string(), pa.bool_())
    return values if is_plain else _plain(values)


def _plain(value: Any) -> Any:
    """Turn a value into what strict JSON can hold, which has no infinity."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


ESCAPES: dict[str, Callable[[str], str]] = {
    "table": str,
    "markdown": _markdown_text,
    "latex": _latex_text,
    "booktabs": _latex_text,
    "html": _html_text,
}
