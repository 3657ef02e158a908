"""Where a long name may break across lines. It is never cut, since two may differ in any one letter."""

import re
from html import escape

_AFTER_A_SEPARATOR = re.compile(r"(?<=[ _(/])|(?<=-)(?!\d)")  # but not inside 1e-05
_LINE_LENGTH = 40


def name_as_html(name: str) -> str:
    return "<wbr>".join(escape(part) for part in _AFTER_A_SEPARATOR.split(name) if part)


def wrapped(name: str) -> str:
    lines = [""]
    for part in _AFTER_A_SEPARATOR.split(name):
        for start in range(0, len(part), _LINE_LENGTH):
            piece = part[start : start + _LINE_LENGTH]
            if len(lines[-1] + piece) > _LINE_LENGTH:
                lines.append("")
            lines[-1] += piece
    return "\n".join(lines)
