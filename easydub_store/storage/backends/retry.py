"""Trying a request again: with bounded backoff after a fault, and for as long as a rate limit asks."""

import random
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from math import ceil
from typing import TypeVar

from easydub_store._base.errors import StoreError
from easydub_store._base.notices import logger
from easydub_store._base.threads import pause
from easydub_store.storage.backends.base import UnreachableError

Result = TypeVar("Result")

FIRST_BACKOFF = 0.25
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)

_MOST_ATTEMPTS = 7
_MOST_ATTEMPTS_TO_CONNECT = 3
_LONGEST_WAIT = 3600
_COUNTDOWN_STEP = 15

_counting_down = threading.Lock()


class TransientError(Exception):
    def __init__(self, cause: str, wait: float | None = None, is_unreachable: bool = False) -> None:
        super().__init__(cause)
        self.wait, self.is_unreachable = wait, is_unreachable


def status_error(status: int, headers: Mapping[str, str]) -> TransientError:
    """`headers` has lower-case names."""
    wait = None
    if match := re.search(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("ratelimit", "")):
        wait = int(match[1]) + 1.0
    elif after := headers.get("retry-after", "").strip():
        with suppress(ValueError):
            wait = int(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time.time()
    return TransientError(f"HTTP {status}" + (" (rate limit)" if status == 429 else ""), wait)


def retrying(action: Callable[[], Result], where: str) -> Result:
    attempt = 0
    while True:
        attempt += 1
        try:
            return action()
        except TransientError as error:
            if error.is_unreachable and attempt >= _MOST_ATTEMPTS_TO_CONNECT:
                raise UnreachableError(f"Cannot reach {where}: {error}. Check the address and your network.") from None
            if attempt >= _MOST_ATTEMPTS or (error.wait or 0) > _LONGEST_WAIT:
                raise StoreError(
                    f"{where} failed on attempt {attempt}: {error}. Run the same command later; it keeps finished work."
                ) from None
            if error.wait and error.wait > 0:
                _count_down(str(error), error.wait)
            else:
                pause(FIRST_BACKOFF * 2 ** (attempt - 1) * random.uniform(0.5, 1))


def _count_down(cause: str, seconds: float) -> None:
    """Many threads meet a limit at once; one of them speaks."""
    end = time.monotonic() + seconds
    speaks = _counting_down.acquire(blocking=False)
    try:
        while (left := end - time.monotonic()) > 0:
            if speaks:
                logger.warning(f"{cause}: waiting as the server asks, and resuming in {ceil(left)} s.")
            pause(min(left, _COUNTDOWN_STEP))
    finally:
        if speaks:
            _counting_down.release()
