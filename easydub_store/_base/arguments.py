"""Checks of the arguments that users pass."""

import numbers
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from easydub_store._base.messages import StoreError, some


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise StoreError(f"`{name}=` is {value!r}, but must be one of {some(choices)}.")


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_count(name: str, value: Any, least: int = 1, otherwise: str = "") -> None:
    if value is not None and not (is_integer(value) and value >= least):
        alternative = otherwise and f", or {otherwise}"
        raise StoreError(f"`{name}=` is {value!r}, but must be a whole number of at least {least}{alternative}.")


def check_amount(name: str, value: Any, most: float | None = None) -> None:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= (most or sys.float_info.max)):
        raise StoreError(f"`{name}=` is {value!r}, but must be a number from 0{f' to {most}' if most else ''}.")


def as_python(value: Any) -> Any:
    """Turn a NumPy scalar into Python's, and return anything else as it is."""
    if isinstance(value, np.floating):
        return float(str(value))  # float32's 0.1 is 0.10000000149 to `float`
    return value.item() if isinstance(value, np.generic) else value


def as_list(value: Any) -> list[Any]:
    """Turn one value, several or None into a list without repeats."""
    if value is None:
        return []
    is_sequence = isinstance(value, Sequence | set | frozenset) and not isinstance(value, str)
    values = list(value) if is_sequence or np.ndim(value) else [value]
    try:
        return list(dict.fromkeys(values))
    except TypeError:
        raise StoreError(
            f"{value!r:.80} is neither one value nor a flat list, such as 3, [3, 5] or range(5)."
        ) from None
