"""The one error and the one warning that users see, and the wording that they share."""

from collections.abc import Iterable


class StoreError(Exception):
    """Bad input or a damaged store. The message names the file, the cause and the fix."""


class StoreWarning(UserWarning):
    """A result or an input that may not mean what it seems to."""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest if names else "none"


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise StoreError(f"{name} is {value!r}, but must be one of {some(choices)}.")
