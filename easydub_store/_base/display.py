"""Tables for a person at a terminal or in a notebook. Plain text does without Arrow and tabulate, slow imports."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa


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


def as_text(table: "pa.Table") -> str:
    return in_columns(table.column_names, rows_of(table))


def in_columns(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    columns = [_padded(name, [row[number] for row in rows]) for number, name in enumerate(names)]
    return "".join("  ".join(line).rstrip() + "\n" for line in zip(*columns, strict=True))


def _padded(name: str, values: list[Any]) -> list[str]:
    """A heading, a rule and the cells, all of one width. Numbers go to the right."""
    texts = [cell(value).strip() for value in (name, *values)]
    width = max(map(_width, texts))
    texts.insert(1, "-" * width)
    if any(isinstance(value, Number) and not isinstance(value, bool) for value in values):
        return [" " * (width - _width(text)) + text for text in texts]
    return [text + " " * (width - _width(text)) for text in texts]


def _width(text: str) -> int:
    """In a terminal, where an accent takes no room and a Chinese character two places."""
    if text.isascii():
        return len(text)
    shown = (letter for letter in text if unicodedata.category(letter) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in shown)


def as_html(table: "pa.Table", caption: str = "") -> str:
    import html

    markup = laid_out(table, "unsafehtml", html.escape)
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}{html.escape(caption)}</div>'


def laid_out(table: "pa.Table", style: str, escape: Callable[[str], str]) -> str:
    """In one of tabulate's styles."""
    from tabulate import tabulate

    names = [escape(name) for name in table.column_names]
    return str(tabulate(_cells(table, escape), names, style, disable_numparse=True, colalign=_alignments(table)))


def rows_of(table: "pa.Table") -> list[tuple[Any, ...]]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def _cells(table: "pa.Table", escape: Callable[[str], str]) -> list[list[str]]:
    return [[escape(cell(value)) for value in row] for row in rows_of(table)]


def _alignments(table: "pa.Table") -> list[str]:
    import pyarrow as pa

    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return ["right" if any(test(field.type) for test in tests) else "left" for field in table.schema]
