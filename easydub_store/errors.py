"""The error and the warning that users catch, the kinds that we tell apart, and the wording that they share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

FETCH_AGAIN = "Download or write the file again."
REPAIR = "To repair the store, `ingest` or `copy` into it from a good source, or restore from a backup."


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
    try:
        yield
    except FileError as error:
        raise StoreError(f"{where} {error.cause}. {error.fix}") from None


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_size(n_bytes: int) -> str:
    unit, name = next(((u, n) for u, n in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")) if n_bytes >= u), (1, "bytes"))
    return f"{round(n_bytes / unit, 1):,g} {name}"


def some(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest if names else "none"


def id_ranges(ids: Iterable[int]) -> str:
    """Every id, with runs as "3 to 17"."""
    runs = [[id_ for _, id_ in run] for _, run in groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise StoreError(f"{name} is {value!r}, but must be one of {some(choices)}.")
