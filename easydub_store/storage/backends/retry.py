"""Reading a server's refusals, and trying again: with bounded backoff, and after as long as a rate limit asks."""

import json
import random
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from math import ceil
from time import monotonic, time
from typing import cast

import tenacity

from easydub_store._base.messages import logger
from easydub_store._base.threads import ProcessLock, pause
from easydub_store.storage.backends.base import BusyError, Result, UnreachableError, looks_like_html, without_secrets

FIRST_BACKOFF = 0.25
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
TRY_LATER = "Run the same command later; it keeps finished work."

_MOST_ATTEMPTS = 7
_MOST_TO_CONNECT = 3
_MOST_ATTEMPTS_AFTER = {
    409: 13,  # another commit is in progress: about two minutes, where the Hub gives a commit up to one
    412: 20,  # another commit came first. One that loses still counts against the quota
}
_LONGEST_BACKOFF = 30
_LONGEST_WAIT = 3600
_COUNTDOWN_STEP = 15
_LONGEST_REASON = 400
_SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}

_counting_down = ProcessLock()


class TransientError(Exception):
    """A fault that may pass. `wait` is the seconds that the server asks for."""

    def __init__(self, cause: str, wait: float = 0, is_unreachable: bool = False, status: int = 0) -> None:
        super().__init__(cause)
        self.wait = wait
        self.is_unreachable = is_unreachable
        self.most_attempts = _MOST_TO_CONNECT if is_unreachable else _MOST_ATTEMPTS_AFTER.get(status, _MOST_ATTEMPTS)


def status_error(status: int, headers: Mapping[str, str], body: bytes = b"") -> TransientError:
    """Make the error for a reply that is worth trying again. `headers` must have lower-case names."""
    refusal = refusal_in(status, headers, body)
    return TransientError(refusal, max(_wait_in_headers(headers), _wait_in_words(refusal)), status=status)


def refusal_in(status: int, headers: Mapping[str, str], body: bytes) -> str:
    """Put the status and the server's reason on one line. Markup is left out, since S3's may quote a signature."""
    said = body.decode(errors="replace").strip()
    with suppress(ValueError, AttributeError, RecursionError):
        fields = json.loads(said)
        said = str(fields.get("error") or fields.get("message") or "")
    header = headers.get("x-error-message", "")
    if said.startswith("<") or said in header:
        said = ""
    words = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", f"{header} {said}").split()
    reason = without_secrets(" ".join(words))[:_LONGEST_REASON].rstrip(".") or ("rate limit" if status == 429 else "")
    return f"HTTP {status} ({reason})" if reason else f"HTTP {status}"


def cut_to_span(data: bytes, content_range: str | None, span: range) -> bytes:
    """Cut a reply down to the span of the file that was asked for."""
    if content_range is None:  # the server ignored the range, and began where the file does
        return data if looks_like_html(data) else data[span.start : span.stop]
    match = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", content_range)
    if not match or (start := int(match[1])) > span.start:
        raise TransientError("the server sent another range than the one asked for")
    if start + len(data) < min(span.stop, int(match[2] or span.stop)):
        raise TransientError("the reply was cut short")
    return data[span.start - start : span.stop - start]


def _wait_in_headers(headers: Mapping[str, str]) -> float:
    if match := re.search(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("ratelimit", "")):
        return int(match[1]) + 1
    after = headers.get("retry-after", "").strip()
    with suppress(ValueError):
        return int(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time()
    return 0


def _wait_in_words(reason: str) -> float:
    """Read the seconds in "You can retry this action in about 1 hour", since the Hub's commit limit has no header."""
    match = re.search(r"\b(?:retry|try again)\b[^.]*?\b([0-9]{1,9}|an?) (second|minute|hour|day)", reason.lower())
    if not match:
        return 0
    return (int(match[1]) if match[1].isdigit() else 1) * _SECONDS_IN[match[2]]


def kinds_of(error: BaseException) -> set[str]:
    """Name the classes of an error and its cause, which tell a client's faults apart without importing it."""
    return {kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__}


def _backoff(state: tenacity.RetryCallState) -> float:
    """Choose the seconds to wait after a failure. The random part keeps jobs that collided from colliding again."""
    return random.uniform(0.5, 1) * min(FIRST_BACKOFF * 2.0 ** (state.attempt_number - 1), _LONGEST_BACKOFF)


def retrying(action: Callable[[], Result], where: str) -> Result:
    n_failures: Counter[int] = Counter()  # by their limit, so that lost races leave the attempts after other faults

    def wait_or_give_up(state: tenacity.RetryCallState) -> None:
        fault = cast(TransientError, state.outcome and state.outcome.exception())
        limit = fault.most_attempts
        n_failures[limit] += 1
        if fault.is_unreachable and n_failures[limit] == limit:
            raise UnreachableError(f"Cannot reach {where}: {fault}. Check the address and your network.")
        if n_failures[limit] == limit or fault.wait > _LONGEST_WAIT:
            raise BusyError(f"{where} failed on attempt {state.attempt_number}: {fault}. {TRY_LATER}")
        _wait_as_asked(fault)

    is_transient = tenacity.retry_if_exception_type(TransientError)
    return tenacity.Retrying(retry=is_transient, after=wait_or_give_up, wait=_backoff, sleep=pause)(action)


def _wait_as_asked(fault: TransientError) -> None:
    """Wait as long as the server asks, with a countdown."""
    end = monotonic() + fault.wait
    with _counting_down:  # many threads meet a limit at once: one counts, and the others find that the time has passed
        while (left := end - monotonic()) > 0:
            if left > 0.5:
                logger.warning(f"{fault}: waiting as the server asks, and resuming in {ceil(left)} s.")
            pause(min(left, max(_COUNTDOWN_STEP, left / 4)))
