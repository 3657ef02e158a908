"""Trying a request again: with bounded backoff after a fault, and for as long as a rate limit asks."""

import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from math import ceil
from typing import NoReturn, cast

import tenacity

from easydub_store._base.errors import StoreError
from easydub_store._base.notices import logger
from easydub_store._base.threads import pause
from easydub_store.storage.backends.base import Result, UnreachableError

FIRST_BACKOFF = 0.25
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)

_MOST_ATTEMPTS = 7
_MOST_ATTEMPTS_TO_CONNECT = 3
_LONGEST_WAIT = 3600
_COUNTDOWN_STEP = 15

_counting_down = threading.Lock()


class TransientError(Exception):
    def __init__(self, cause: str, wait: float = 0, is_unreachable: bool = False) -> None:
        super().__init__(cause)
        self.wait, self.is_unreachable = wait, is_unreachable


def status_error(status: int, headers: Mapping[str, str]) -> TransientError:
    """`headers` has lower-case names."""
    wait = 0.0
    if match := re.search(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("ratelimit", "")):
        wait = int(match[1]) + 1.0
    elif after := headers.get("retry-after", "").strip():
        with suppress(ValueError):
            wait = int(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time.time()
    return TransientError(f"HTTP {status}" + (" (rate limit)" if status == 429 else ""), wait)


def kinds_of(error: BaseException) -> set[str]:
    """The names of the classes of an error and its cause, which tell a client's faults apart without importing it."""
    return {kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__}


def retrying(action: Callable[[], Result], where: str) -> Result:
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=_is_hopeless,
        before_sleep=_wait_as_asked,
        wait=tenacity.wait_exponential(FIRST_BACKOFF / 2) + tenacity.wait_random_exponential(FIRST_BACKOFF / 2),
        sleep=pause,
        retry_error_callback=partial(_give_up, where),
    )(action)


def _fault(state: tenacity.RetryCallState) -> TransientError:
    return cast(TransientError, state.outcome and state.outcome.exception())


def _is_hopeless(state: tenacity.RetryCallState) -> bool:
    most = _MOST_ATTEMPTS_TO_CONNECT if _fault(state).is_unreachable else _MOST_ATTEMPTS
    return state.attempt_number >= most or _fault(state).wait > _LONGEST_WAIT


def _give_up(where: str, state: tenacity.RetryCallState) -> NoReturn:
    if (fault := _fault(state)).is_unreachable:
        raise UnreachableError(f"Cannot reach {where}: {fault}. Check the address and your network.")
    advice = "Run the same command later; it keeps finished work"
    raise StoreError(f"{where} failed on attempt {state.attempt_number}: {fault}. {advice}.")


def _wait_as_asked(state: tenacity.RetryCallState) -> None:
    """Many threads meet a limit at once. One counts down, and the others find that the time has passed."""
    end = time.monotonic() + _fault(state).wait
    with _counting_down:
        while (left := end - time.monotonic()) > 0:
            if left > 0.5:
                logger.warning(f"{_fault(state)}: waiting as the server asks, and resuming in {ceil(left)} s.")
            pause(min(left, _COUNTDOWN_STEP))
