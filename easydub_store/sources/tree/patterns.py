"""Path patterns with {placeholders}, matched by listing only the folders that they leave open."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from urllib.parse import quote, unquote

from easydub_store.storage.backends.base import Listed

Bindings = Mapping[str, str | int | None]

NUMBERED = {"forget_set": "[0-9]{1,9}", "model_id": "[0-9]{1,9}", "epoch": "[0-9]{1,9}|none"}
PLACEHOLDERS = (*NUMBERED, "method", "samples", "quantity", "dataset", "architecture")

_PLACEHOLDER = re.compile(r"\{(\w*)\}")


def placeholders(pattern: str) -> set[str]:
    return set(_PLACEHOLDER.findall(pattern))


def as_folder_name(text: str) -> str:
    """Any text as one harmless path component, from which `unquote` restores it."""
    return re.sub(r"^\.|\.$", "%2E", quote(text, safe=""))


def fill(pattern: str, bindings: Bindings) -> str:
    """Replaces the placeholders that are bound. An ensemble with no epoch is written as epoch `none`."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in bindings:
            return match[0]
        text = "none" if bindings[match[1]] is None else str(bindings[match[1]])
        return as_folder_name(text) if match[1] == "method" else text

    return _PLACEHOLDER.sub(value, pattern)


def expand(
    pattern: str, bindings: Bindings, entries: Callable[[str], list[Listed]], folder: str = "", folders: bool = False
) -> Iterator[tuple[Bindings, str, Listed]]:
    """Each matching file (or folder), with its bindings and its path. Hidden names never match."""
    head, _, rest = pattern.partition("/")
    head = fill(head, bindings)
    if rest and not placeholders(head):
        yield from expand(rest, bindings, entries, posixpath.join(folder, head), folders)
        return
    regex = _regex(head)
    for entry in entries(folder):
        if entry.is_folder == (bool(rest) or folders) and (match := regex.fullmatch(entry.name)):
            found = {**bindings, **{name: _parse(name, text) for name, text in match.groupdict().items()}}
            path = posixpath.join(folder, entry.name)
            if rest:
                yield from expand(rest, found, entries, path, folders)
            else:
                yield found, path, entry


@lru_cache(maxsize=256)
def _regex(component: str) -> re.Pattern[str]:
    parts, seen = [r"(?!\.)"], set()
    for k, piece in enumerate(_PLACEHOLDER.split(component)):
        if k % 2 == 0:
            parts.append(re.escape(piece))
        elif piece in seen:
            parts.append(f"(?P={piece})")
        else:
            seen.add(piece)
            parts.append(f"(?P<{piece}>{NUMBERED.get(piece, '.+')})")
    return re.compile("".join(parts))


def _parse(name: str, text: str) -> str | int | None:
    if name in NUMBERED:
        return None if text == "none" else int(text)
    return unquote(text) if name == "method" else text
