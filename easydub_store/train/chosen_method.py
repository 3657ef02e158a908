"""From a user's method, name and settings to a function with checked settings."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easydub_store._base.errors import StoreError
from easydub_store._base.wording import some
from easydub_store.storage.keys import ORACLE, PRETRAIN
from easydub_store.train.methods import METHODS
from easydub_store.write.add import check_method_name

RETRAIN = "retrain"


@dataclass(frozen=True)
class Method:
    name: str
    function: Callable[..., Any] | None  # None retrains
    settings: dict[str, Any]

    @staticmethod
    def of(method: Any, name: str | None, settings: Mapping[str, Any]) -> "Method":
        function = None if method == RETRAIN else _find_function(method)
        name = name or (getattr(function, "__name__", "") if function else RETRAIN)
        check_method_name(name)
        if name in (PRETRAIN, ORACLE):
            raise StoreError(f"An unlearning method cannot be stored as {name}. Give another `name=`.")
        signature = inspect.signature(function or (lambda model, retain, forget: None))
        try:
            signature.bind(None, None, None, **settings)
        except TypeError as error:
            raise StoreError(
                f"{name} cannot run ({error}). Its settings are: {some(list(signature.parameters)[3:], 20)}."
            ) from None
        if function in METHODS.values():
            for key, value in settings.items():
                _check_setting(key, value, signature.parameters[key].annotation)
        optional = list(signature.parameters.values())[3:]
        defaults = {each.name: each.default for each in optional if each.default is not each.empty}
        return Method(name, function, defaults | dict(settings))


def _check_setting(key: str, value: Any, kind: Any) -> None:
    least = 1 if kind is int and key != "forget_epochs" else 0
    if not isinstance(value, int if kind is int else int | float) or not value >= least:
        raise StoreError(f"{key} is {value!r}, but must be a positive {'whole number' if kind is int else 'number'}.")


def _find_function(method: Any) -> Callable[..., Any]:
    if callable(method):
        return method
    module, is_own, name = str(method).partition(":")
    if not is_own:
        if function := METHODS.get(module.replace("-", "_")):
            return function
        raise StoreError(
            f"There is no method {method!r}. Use one of {some([*METHODS, RETRAIN])}, or package.module:function."
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as `python -m` has it
    try:
        function = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise StoreError(f"Cannot import {method}: {error}. It must be installed, or in the current folder.") from None
    if not callable(function):
        raise StoreError(f"{method} is not a function.")
    return function
