"""Arrow tables as text. In every format a user's string stays a string, never markup or a formula."""

import csv
import html
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import count
from typing import Any

import pyarrow as pa

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # these would be read as part of a preceding \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def cell(value: Any) -> str:
    """A value for people to read."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e9 else f"{value:.2e}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(cell, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value))


def as_text(table: pa.Table) -> str:
    lines = _aligned(table, [table.column_names, *_cells(table)])
    widths = [_width(text) for text in lines[0]]
    lines.insert(1, ["-" * width for width in widths])
    return "".join("  ".join(line).rstrip() + "\n" for line in lines)


def as_markdown(table: pa.Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", html.escape(text, quote=False))

    lines = _aligned(table, [list(map(escape, table.column_names)), *_cells(table, escape)])
    widths = [max(3, _width(text)) for text in lines[0]]
    lines.insert(1, ["-" * (w - 1) + (":" if right else "-") for w, right in zip(widths, numeric(table), strict=True)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_latex(table: pa.Table) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in text)

    lines = [" & ".join(line) + r" \\" for line in [list(map(escape, table.column_names)), *_cells(table, escape)]]
    columns = "".join("r" if right else "l" for right in numeric(table))
    rule = r"\hline"
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", rule, lines[0], rule, *lines[1:], rule, r"\end{tabular}", ""])


def as_html(table: pa.Table, caption: str = "") -> str:
    def row(tag: str, texts: list[str]) -> str:
        sides = ("right" if right else "left" for right in numeric(table))
        cells = (f'<{tag} style="text-align:{side}">{text}</{tag}>' for text, side in zip(texts, sides, strict=True))
        return f"<tr>{''.join(cells)}</tr>"

    head = row("th", list(map(html.escape, table.column_names)))
    body = "".join(row("td", texts) for texts in _cells(table, html.escape))
    markup = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{html.escape(caption)}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def as_csv(table: pa.Table, header: bool = True) -> str:
    def text(value: Any) -> Any:
        if isinstance(value, list | dict):
            return json.dumps(_plain(value), default=str)
        # A spreadsheet would run such a cell as a formula.
        return "'" + value if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    out = io.StringIO()
    rows = [table.column_names] * header + _rows(table)
    csv.writer(out, lineterminator="\n").writerows(map(text, row) for row in rows)
    return out.getvalue()


def as_json(table: pa.Table) -> str:
    return "".join(stream(table.to_reader(), "json"))


def stream(batches: pa.RecordBatchReader, name: str) -> Iterator[str]:
    """CSV and JSON come a batch at a time; the other formats need every row to lay any out."""
    if name not in ("csv", "json"):
        yield FORMATS[name](batches.read_all())
        return
    keys: list[str] = []
    for column in batches.schema.names:  # a join can repeat a name, and JSON would keep only one
        keys.append(next(key for k in count() if (key := f"{column}_{k}" if k else column) not in keys))
    is_first = True
    for batch in filter(len, batches):
        if name == "csv":
            yield as_csv(batch, header=is_first)
        else:
            objects = (json.dumps(dict(zip(keys, _plain(row), strict=True)), default=str) for row in _rows(batch))
            yield ("[" if is_first else ",\n ") + ",\n ".join(objects)
        is_first = False
    if name == "json":
        yield "[]\n" if is_first else "]\n"
    elif is_first:
        yield as_csv(pa.Table.from_batches([], batches.schema))


FORMATS: dict[str, Callable[[pa.Table], str]] = {
    "table": as_text,
    "json": as_json,
    "csv": as_csv,
    "markdown": as_markdown,
    "latex": as_latex,
}


def numeric(table: pa.Table) -> list[bool]:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return [any(test(field.type) for test in tests) for field in table.schema]


def _rows(table: pa.Table) -> list[tuple[Any, ...]]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def _cells(table: pa.Table, escape: Callable[[str], str] = str) -> list[list[str]]:
    return [[escape(cell(value)) for value in row] for row in _rows(table)]


def _plain(value: Any) -> Any:
    """What strict JSON can hold: it has no infinity."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _aligned(table: pa.Table, lines: list[list[str]]) -> list[list[str]]:
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    return [
        [
            " " * (width - _width(text)) + text if right else text + " " * (width - _width(text))
            for text, width, right in zip(line, widths, numeric(table), strict=True)
        ]
        for line in lines
    ]
