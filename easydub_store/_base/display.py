"""Arrow tables for a person at a terminal or in a notebook. tabulate is slow to import, so JSON does without it."""

import html
import re
from collections.abc import Callable
from typing import Any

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


def as_text(table: pa.Table) -> str:
    from tabulate import SEPARATING_LINE, tabulate

    lines = [table.column_names, SEPARATING_LINE, *_cells(table, str)]  # a header proper would widen every column
    framed = tabulate(lines, disable_numparse=True, colalign=_alignments(table))
    return "".join(f"{line}\n" for line in framed.split("\n")[1:-1])


def as_html(table: pa.Table, caption: str = "") -> str:
    markup = laid_out(table, "unsafehtml", html.escape)
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}{html.escape(caption)}</div>'


def laid_out(table: pa.Table, style: str, escape: Callable[[str], str]) -> str:
    """In one of tabulate's styles."""
    from tabulate import tabulate

    names = [escape(name) for name in table.column_names]
    return str(tabulate(_cells(table, escape), names, style, disable_numparse=True, colalign=_alignments(table)))


def rows_of(table: pa.Table) -> list[tuple[Any, ...]]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def _cells(table: pa.Table, escape: Callable[[str], str]) -> list[list[str]]:
    return [[escape(cell(value)) for value in row] for row in rows_of(table)]


def _alignments(table: pa.Table) -> list[str]:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return ["right" if any(test(field.type) for test in tests) else "left" for field in table.schema]
