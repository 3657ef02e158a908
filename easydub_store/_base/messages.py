"""What the library tells a person: errors, warnings, hints and progress, and how they word counts and lists.

The command line decides how they look.
"""

import logging
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from types import FrameType, ModuleType

FETCH_AGAIN = "Download or write the file again."
REPAIR = "To repair the store, run `build_store()` or `copy` into it from a good source, or restore from a backup."

Advance = Callable[[int], None]
ProgressDisplay = Callable[[str, int], AbstractContextManager[Advance]]

logger = logging.getLogger("easydub_store")


class StoreError(Exception):
    """Bad input or a damaged store. The message names the file, the cause and the fix."""


class StoreWarning(UserWarning):
    """A result or an input that may not mean what it seems to."""


class FileError(StoreError):
    """What is wrong with a file, said by code that does not know the file's name."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix


class DamageError(StoreError):
    """One of a store's own files is not as it was written."""

    def __init__(self, where: str, cause: str) -> None:
        super().__init__(where, cause)
        self.where, self.cause = where, cause

    def __str__(self) -> str:
        return f"{self.where} {self.cause}. {REPAIR}"


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Put the file's name into any FileError that the block raises."""
    try:
        yield
    except FileError as error:
        raise StoreError(f"{where} {error.cause}. {error.fix}") from None


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise StoreError(
            f"This needs {module.partition('.')[0]}, which did not import ({error}). "
            f"In your clone of easydub-store, run: pip install '.[{extra}]' (the extra is easydub-store[{extra}])."
        ) from None


def warn(message: str) -> None:
    """Issue a StoreWarning that points at the user's own line."""
    frame: FrameType | None = sys._getframe()
    depth = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("easydub_store"):
        frame = frame.f_back
        depth += 1
    warnings.warn(message, StoreWarning, stacklevel=depth)


def hint(message: str) -> None:
    logger.info(message)


@contextmanager
def _no_display(description: str, total: int) -> Iterator[Advance]:
    yield lambda steps: None


_display: ProgressDisplay = _no_display


def progress(description: str, total: int) -> AbstractContextManager[Advance]:
    return _display(description, total)


@contextmanager
def showing_progress(display: ProgressDisplay) -> Iterator[None]:
    global _display
    previous, _display = _display, display
    try:
        yield
    finally:
        _display = previous


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_size(n_bytes: int) -> str:
    names = {10**9: "GB", 10**6: "MB", 10**3: "kB", 1: "bytes"}
    unit = max(unit for unit in names if unit <= max(n_bytes, 1))
    return f"{round(n_bytes / unit, 1):,g} {names[unit]}"


def some(items: Iterable[object], limit: int = 8) -> str:
    """List the first few items, and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest if names else "none"


def itemised(heading: str, lines: Iterable[str], fix: str) -> str:
    return "\n".join([heading, *(textwrap.indent(line, "  ") for line in lines), fix])


def id_ranges(ids: Iterable[int]) -> str:
    """List every id, with runs as "3 to 17"."""
    runs: list[list[int]] = []
    for number in sorted(ids):
        if not runs or number != runs[-1][-1] + 1:
            runs.append([])
        runs[-1].append(number)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def natural_order(text: str) -> list[str | int]:
    """Return a key that sorts id_9 before id_10."""
    return [int(piece) if k % 2 else piece for k, piece in enumerate(re.split(r"([0-9]{1,18})", text))]
