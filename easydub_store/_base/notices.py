"""How the library talks to a person: warnings, hints and progress. The command line decides how they look."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

from easydub_store._base.errors import StoreWarning

Advance = Callable[[int], None]
ProgressDisplay = Callable[[str, int], AbstractContextManager[Advance]]

logger = logging.getLogger("easydub_store")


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
