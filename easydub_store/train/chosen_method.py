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
        function = method if callable(method) else None if method == RETRAIN else _find_function(method)
        name = name or (getattr(function, "__name__", "") if function else RETRAIN)
        check_method_name(name)
        if name in (PRETRAIN, ORACLE):
            raise StoreError(f"An unlearning method cannot be stored as {name}. Give another `name=`.")
        signature = inspect.signature(function or (lambda model, retain, forget: None))
        try:
            bound = signature.bind(None, None, None, **settings)
        except TypeError as error:
            raise StoreError(
                f"{name} cannot run ({error}). Its settings are: {some(list(signature.parameters)[3:], 20)}."
            ) from None
        bound.apply_defaults()
        for key, value in settings.items() if function in METHODS.values() else ():
            is_count = signature.parameters[key].annotation is int
            if not isinstance(value, int if is_count else int | float) or not value >= (
                is_count and key != "forget_epochs"
            ):
                raise StoreError(f"{key} is {value!r}, but must be a positive {'whole ' * is_count}number.")
        named = {
            key: value
            for key, value in list(bound.arguments.items())[3:]
            if signature.parameters[key].default is not signature.empty
        }
        return Method(name, function, named | dict(settings))


def _find_function(method: Any) -> Callable[..., Any]:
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
