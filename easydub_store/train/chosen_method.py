"""From a user's method, name, settings and grid to functions with checked settings."""

import inspect
import json
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from easydub_store._base.arguments import is_integer
from easydub_store._base.errors import StoreError
from easydub_store._base.wording import some
from easydub_store.storage.keys import ORACLE, PRETRAIN
from easydub_store.storage.settings import as_json, name_with
from easydub_store.train.methods import METHODS, Share
from easydub_store.train.user_code import find_function
from easydub_store.write.add import check_method_name

RETRAIN = "retrain"
NETWORK, TARGETS = "network", "targets"  # arguments that a method is supplied with, if it gives them no default


@dataclass(frozen=True)
class Method:
    name: str
    function: Callable[..., Any] | None  # None retrains
    settings: dict[str, Any]
    needs: tuple[str, ...] = ()  # of the arguments that are supplied

    @property
    def text(self) -> str:
        """As the `models` table records it."""
        facts = {"method": getattr(self.function, "__name__", RETRAIN), **self.settings}
        return json.dumps(facts, sort_keys=True, default=repr)

    @property
    def trains_oracles(self) -> bool:
        return TARGETS in self.needs and TARGETS not in self.settings

    def lacks(self, epochs: list[int], last: int | None) -> StoreError:
        reached = "has no epochs" if last is None else f"ends at epoch {last}"
        return StoreError(f"{self.name} {reached}, so {some(epochs)} cannot all be kept. Epochs count from 0.")


def choose_methods(method: Any, name: str | None, settings: Any, grid: Any) -> list[Method]:
    """One for each combination of the grid, with its settings in its name. Without a grid, the name stays as it is."""
    function = None if method == RETRAIN else _find_method(method)
    name = name or (getattr(function, "__name__", "") if function else RETRAIN)
    check_method_name(name)
    if name in (PRETRAIN, ORACLE):
        raise StoreError(f"An unlearning method cannot be stored as {name}. Give another `name=`.")
    if not isinstance(settings, Mapping | None) or not isinstance(grid, Mapping | None):
        raise StoreError("`settings=` and `grid=` must be dicts, such as {'epochs': 3} and {'lr': [0.01, 0.1]}.")
    fixed = dict(settings or {})
    if not grid:
        return [_with_settings(name, function, fixed)]
    if twice := fixed.keys() & grid.keys():
        raise StoreError(f"{some(sorted(twice))} is in both `settings=` and `grid=`. Give it once.")
    combinations = product(*(_values_of(key, values) for key, values in grid.items()))
    points = [fixed | dict(zip(grid, values, strict=True)) for values in combinations]
    methods = [_with_settings(name_with(name, point), function, point) for point in points]
    for each in methods:
        check_method_name(each.name)
    return methods


def _values_of(key: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, list | tuple | range | set | np.ndarray) else [given]
    if not values:
        raise StoreError(f"`grid=` has no values for {key}. Give one or more.")
    plain = json.loads(as_json({key: values}))[key]  # as the name will have them, and not as NumPy's types
    return [value for number, value in enumerate(plain) if value not in plain[:number]]


def _with_settings(name: str, function: Callable[..., Any] | None, settings: dict[str, Any]) -> Method:
    signature = inspect.signature(function or (lambda model, retain, forget: None))
    others = list(signature.parameters.values())[3:]
    needs = [each.name for each in others if each.name in (NETWORK, TARGETS) and each.default is each.empty]
    if function not in METHODS.values():  # for a user's function, a setting of that name is passed as it is
        needs = [need for need in needs if need not in settings]
    try:
        signature.bind(None, None, None, **(dict.fromkeys(needs) | settings))
    except TypeError as error:
        names = [each.name for each in others if each.name != NETWORK or NETWORK not in needs]
        raise StoreError(f"{name} cannot run ({error}). Its settings are: {some(names, 20)}.") from None
    if function in METHODS.values():
        settings = {key: _checked(key, value, signature.parameters[key].annotation) for key, value in settings.items()}
    defaults = {each.name: each.default for each in others if each.default is not each.empty}
    return Method(name, function, defaults | settings, tuple(needs))


def _checked(key: str, value: Any, kind: Any) -> Any:
    if key == NETWORK:
        raise StoreError("network is not a setting. Give it as `network=`.")
    if key == TARGETS:
        is_valid, wanted = isinstance(value, str), "the name of a stored method that has logits"
    elif kind is int:
        is_valid, wanted = is_integer(value) and value >= (key != "forget_epochs"), "a positive whole number"
    elif kind is Share:
        is_valid, wanted = isinstance(value, numbers.Real) and 0 <= float(value) <= 1, "a number from 0 to 1"
    else:
        is_valid, wanted = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf, "a positive number"
    if not is_valid:
        raise StoreError(f"{key} is {str(value)[:60]!r}, but must be {wanted}.")
    return value.item() if isinstance(value, np.integer) else value


def _find_method(method: Any) -> Callable[..., Any]:
    if callable(method) or ":" in str(method):
        return find_function(method)
    if function := METHODS.get(str(method).replace("-", "_")):
        return function
    raise StoreError(
        f"There is no method {method!r}. Use one of {some([*METHODS, RETRAIN], 20)}, or package.module:function."
    )
