"""A method's settings are part of its name, as in `scrub(epochs=5, lr=0.01)`, so they go wherever its models go."""

import json
import math
import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import numpy as np

from easydub_store._base.arguments import as_python
from easydub_store._base.messages import StoreError

Params = dict[str, Any]

_KEY = r"[^\W\d][\w.-]*"
_WORD = r"""[^\s,=()\[\]{}"']+"""
_NAME = re.compile(rf"(?P<family>.+?)\((?P<settings>{_KEY}=.*)\)")
_SETTING = re.compile(rf"({_KEY})=")
_SEPARATOR = re.compile(r", ?|\Z")
_DECIMAL = re.compile(r"[+-]?((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")  # JSON has no .5, 5. or +0.5
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def name_with(method: str, params: Mapping[str, Any] | None) -> str:
    """A method's name with these settings and any that it already has, in alphabetical order."""
    if params is not None and not isinstance(params, Mapping):
        raise StoreError(f"params is {params!r}, but must be a dict of settings, such as {{'lr': 0.1}}.")
    if not params:
        return method
    family, settings = split_name(method)
    for key, value in params.items():
        if not isinstance(key, str) or not re.fullmatch(_KEY, key):
            raise StoreError(f"{key!r} cannot name a setting. Start with a letter, and use no spaces or brackets.")
        plain = _plain(key, value)
        if settings.setdefault(key, plain) != plain:
            raise StoreError(f"{method} already has {key} in its name, and cannot also have {key}={_spelled(plain)}.")
    listed = ", ".join(f"{key}={_spelled(settings[key])}" for key in sorted(settings, key=_alphabetical))
    return f"{family}({listed})"


def split_name(method: str) -> tuple[str, Params]:
    """Split a method's name into its family and its settings. Brackets with anything else belong to the family."""
    name = _NAME.fullmatch(method)
    settings = name and _read_settings(name["settings"])
    return (name["family"].rstrip(), settings) if name and settings else (method, {})


def family_of(method: str) -> str:
    return split_name(method)[0]


def spellings_of(method: str, held: Iterable[str]) -> list[str]:
    """The held names that mean this method: its family, with settings of the same values, as 1e-3 and 0.001 are."""
    wanted = _meaning(method)
    return [name for name in held if _meaning(name) == wanted]


def matching(name: Any, held: Collection[str]) -> list[str]:
    """The held methods that a name means. An exact name wins over a family, and a family over a glob."""
    if not isinstance(name, Hashable):  # a list's text would pass for a glob
        return []
    return (
        ([str(name)] if name in held else spellings_of(str(name), held))
        or [method for method in held if family_of(method) == name]
        or [method for method in held if fnmatchcase(method, str(name))]
    )


def as_held(method: str, held: Iterable[str]) -> str:
    """The name under which a store has this method, or else `method` itself. An older store may have two spellings."""
    spellings = spellings_of(method, held)
    return method if method in spellings or not spellings else spellings[0]


def as_json(params: Mapping[str, Any]) -> str:
    return json.dumps({key: _plain(key, params[key]) for key in sorted(params, key=_alphabetical)}, ensure_ascii=False)


def read_value(text: str) -> Any:
    """Read a setting as a person types it: JSON, Python's True, False and None, or else just text."""
    try:
        return _plain("", json.loads(text))
    except (ValueError, RecursionError):
        return _plain("", float(text)) if _DECIMAL.fullmatch(text) else _PYTHON_WORDS.get(text, text)


@lru_cache(maxsize=2**14)  # each add of a sweep compares its name with all the others
def _meaning(method: str) -> Hashable:
    return _frozen(list(split_name(method)))


def _frozen(value: Any) -> Hashable:
    """A hashable form of a value. Equal values have equal forms, except that true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else (value, isinstance(value, bool))


def _alphabetical(key: str) -> tuple[str, str]:
    return key.casefold(), key


def _plain(key: str, value: Any) -> Any:
    """The value as JSON holds it."""
    match value:
        case np.generic():
            return _plain(key, as_python(value))
        case float() if not math.isfinite(value):
            return str(value)
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray() if not value.ndim:
            return _plain(key, value[()])
        case list() | tuple() | np.ndarray():
            return [_plain(key, each) for each in value]
        case Mapping():
            return {str(name): _plain(key, value[name]) for name in sorted(value, key=str)}
    raise StoreError(
        f"The setting {key} is a {type(value).__name__}, which cannot be recorded. Use numbers, text, or lists of them."
    )


def _spelled(value: Any) -> str:
    is_word = isinstance(value, str) and re.fullmatch(_WORD, value) and read_value(value) == value
    return value if is_word else json.dumps(value, ensure_ascii=False)


def _read_settings(text: str) -> Params | None:
    settings = {}
    at = 0
    while at < len(text):
        key = _SETTING.match(text, at)
        end = key and _end_of_value(text, key.end())
        separator = end and _SEPARATOR.match(text, end)
        if not key or not separator or key[1] in settings:
            return None
        settings[key[1]] = read_value(text[key.end() : end])
        at = separator.end()
    return settings


def _end_of_value(text: str, start: int) -> int | None:
    if word := re.compile(_WORD).match(text, start):
        return word.end()
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None
