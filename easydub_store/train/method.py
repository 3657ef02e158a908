"""An unlearning method: from the user's name, function, settings and grid to checked runs; and what a run costs."""

import inspect
import json
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count, product
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from easydub_store._base.arguments import as_python, is_integer
from easydub_store._base.messages import StoreError, some, warn
from easydub_store.storage.keys import REFERENCES, ModelRow
from easydub_store.storage.settings import name_with, split_name
from easydub_store.train.baselines import BASELINES, Share, read_old_record
from easydub_store.train.device import Split
from easydub_store.train.fingerprint import fingerprint
from easydub_store.train.user_code import find_function, name_of_function, trying
from easydub_store.write.add import check_method_name

NETWORK, TARGETS = "network", "targets"  # arguments that a method is supplied with, if it gives them no default
_FINGERPRINTED = (numbers.Number, Collection, type, Tensor, nn.Module)  # by value, where a repr could mislead
_ENDED = object()


def _retrain(model: object, retain: object, forget: object) -> None:
    """Stands for retraining, which the trainer does in its place. Stored fingerprints hold this function's name."""


class Method:
    """A function with one value for each of its settings, and the name that its models are stored under."""

    def __init__(self, name: str, function: Callable[..., Any], given: dict[str, Any], is_in_grid: bool) -> None:
        self.name = name
        self.function = function
        self.is_in_grid = is_in_grid
        self.is_baseline = function in BASELINES.values()
        self.retrains = function is _retrain
        others = list(inspect.signature(function).parameters.values())[3:]
        self.settings = {each.name: each.default for each in others if each.default is not each.empty} | given
        self.needs = {each.name for each in others if each.name in (NETWORK, TARGETS) and each.default is each.empty}
        if not self.is_baseline:  # for a user's function, a setting of that name is passed as it is
            self.needs -= given.keys()
        self._check(given)
        self.targets: str | None = given.get(TARGETS) if TARGETS in self.needs else None  # a stored method
        self.trains_oracles = TARGETS in self.needs and self.targets is None
        has_epochs = isinstance(self.settings.get("epochs"), int) and inspect.isgeneratorfunction(function)
        self.last_epoch: int | None = self.settings["epochs"] - 1 if has_epochs else None  # as far as is known
        self.record = json.dumps({"method": _short_name(function), **self.settings}, sort_keys=True, default=_as_text)

    def _check(self, given: dict[str, Any]) -> None:
        check_method_name(self.name)
        signature = inspect.signature(self.function)
        try:
            signature.bind(None, None, None, **(dict.fromkeys(self.needs) | given))
        except TypeError as error:
            names = [name for name in list(signature.parameters)[3:] if name not in self.needs - {TARGETS}]
            raise StoreError(f"{self.name} cannot run ({error}). Its settings are: {some(names, 20)}.") from None
        if self.is_baseline:
            for key, value in given.items():
                _check_setting(key, value, signature.parameters[key].annotation)
        for key, claimed in split_name(self.name)[1].items():
            if key not in given and (default := self.settings.get(key, claimed)) != claimed:
                warn(f"{self.name} runs with {key}={default}: a name sets nothing. Give {key} in `settings=` too.")

    def code_digests(self) -> tuple[str, str]:
        """Fingerprint the function with its settings. Those that are a library's objects count by their repr."""
        reprs = {key: repr(value) for key, value in self.settings.items() if not isinstance(value, _FINGERPRINTED)}
        lasting = {key: text for key, text in reprs.items() if " at 0x" not in text}
        return fingerprint(self.function, [self.settings, lasting])

    def difference_from(self, stored: ModelRow, digests: tuple[str, str], n_forget: int) -> str:
        """Say how a stored model's code or settings differ, if they do. Release 0.1 recorded only the settings."""
        theirs, ours = json.loads(stored["recipe"] or "{}"), json.loads(self.record)
        if stored["fingerprint"]:
            if not set(digests).isdisjoint(stored["fingerprint"].split("-")):
                return ""
        elif ours == (read_old_record(theirs, n_forget) if self.is_baseline else theirs):
            return ""
        if changed := [key for key in ours if key in theirs and theirs[key] != ours[key]]:
            settings = some(f"{key} {theirs[key]}, not {ours[key]}" for key in changed)
            return f"made with {settings} (`grid=` puts settings in the name)"
        if self.is_baseline:
            return "from an earlier version of this baseline"
        return "made by other code: the function has changed, or a default, helper or variable that it uses"

    def missing_epochs(self, epochs: list[int], last: int | None) -> StoreError:
        reached = "has no epochs" if last is None else f"ends at epoch {last}"
        return StoreError(f"{self.name} {reached}, so {some(epochs)} cannot all be kept. Epochs count from 0.")

    def run(
        self, model: nn.Module, retain: Split, forget: Split, supplied: dict[str, Any]
    ) -> Iterator[tuple[int | None, nn.Module, int]]:
        """Yield each epoch, its model, and the work so far. What the caller does between epochs is not counted."""
        meter = WorkMeter()
        if NETWORK in supplied:  # a new network is tried on a few samples, which is not the method's work
            supplied = supplied | {NETWORK: partial(meter.call_uncounted, supplied[NETWORK])}
        fix = "Check that the network can train on batches of this size, which a small forget set makes smaller."
        # A fault in the user's own method is theirs to debug, with its traceback.
        with trying(self.name, fix) if self.is_baseline else nullcontext():
            with meter.counting():
                result = self.function(model, retain, forget, **(self.settings | supplied))
            epochs, results = (count(), result) if inspect.isgenerator(result) else ([None], iter([result]))
            for epoch in epochs:
                with meter.counting():
                    if (current := next(results, _ENDED)) is _ENDED:
                        return
                yield epoch, current if isinstance(current, nn.Module) else model, meter.done


def choose_methods(method: Any, name: str | None, settings: Any, grid: Any) -> list[Method]:
    """Make a method for each combination of the grid, with its settings in its name. With no grid, the name is kept."""
    function = _find_method(method)
    name = name or _short_name(function)
    check_method_name(name)
    if name in REFERENCES:
        raise StoreError(f"An unlearning method cannot be stored as {name}. Give another `name=`.")
    if not isinstance(settings, Mapping | None) or not isinstance(grid, Mapping | None):
        raise StoreError("`settings=` and `grid=` must be dicts, such as {'epochs': 3} and {'lr': [0.01, 0.1]}.")
    fixed = {key: as_python(value) for key, value in (settings or {}).items()}
    if not grid:
        return [Method(name, function, fixed, is_in_grid=False)]
    if twice := fixed.keys() & grid.keys():
        raise StoreError(f"{some(sorted(twice))} is in both `settings=` and `grid=`. Give it once.")
    combinations = product(*(_values_of(key, values) for key, values in grid.items()))
    points = [fixed | dict(zip(grid, values, strict=True)) for values in combinations]
    named = {name_with(name, point): point for point in points}  # a value that is listed twice runs once
    return [Method(each, function, point, is_in_grid=True) for each, point in named.items()]


def _find_method(method: Any) -> Callable[..., Any]:
    if callable(method) or ":" in str(method):
        return find_function(method)
    built_in = {**BASELINES, "retrain": _retrain}
    if (name := str(method).replace("-", "_")) not in built_in:
        raise StoreError(f"There is no method {method!r}. Use one of {some(built_in, 20)}, or package.module:function.")
    return built_in[name]


def _short_name(function: Callable[..., Any]) -> str:
    return "retrain" if function is _retrain else name_of_function(function).rpartition(":")[2]


def _as_text(value: Any) -> str:
    """Write a setting for the record. A function goes by name, since its repr has an address that changes."""
    return name_of_function(value) if inspect.isfunction(value) else repr(value)


def _values_of(key: str, given: Any) -> list[Any]:
    if hasattr(given, "__array__"):
        given = np.atleast_1d(given)
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    if not (values := [given] if is_one else list(given)):
        raise StoreError(f"`grid=` has no values for {key}. Give one or more.")
    return [as_python(value) for value in values]


def _check_setting(key: str, value: Any, kind: Any) -> None:
    if key == NETWORK:
        raise StoreError("network is not a setting. Give it as `network=`.")
    if key == TARGETS:
        is_valid = isinstance(value, str)
        wanted = "the name of a stored method that has logits"
    elif kind is int:
        is_valid = is_integer(value) and value >= (0 if key == "forget_epochs" else 1)
        wanted = "a positive whole number"
    elif kind is Share:
        is_valid = isinstance(value, numbers.Real) and 0 <= float(value) <= 1
        wanted = "a number from 0 to 1"
    else:
        is_valid = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        wanted = "a positive number"
    if not is_valid:
        raise StoreError(f"{key} is {str(value)[:60]!r}, but must be {wanted}.")


class WorkMeter:
    """Counts the multiplications of every torch layer that runs. A backward pass through one counts twice its forward.

    Layers are counted, and not whole models, so that a teacher, a frozen backbone and a call of one part all show.
    """

    def __init__(self) -> None:
        self.done = 0
        self.if_differentiated = 0  # what would be done, had each forward pass one backward pass
        self._per_output: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()

    @contextmanager
    def counting(self) -> Iterator[None]:
        was_fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # a fused transformer layer does not call its parts
        try:
            with register_module_forward_hook(self._after_forward):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fused)

    def call_uncounted(self, make_network: Callable[[], nn.Module]) -> nn.Module:
        done = self.done
        network = make_network()
        self.done = done
        return network

    def _after_forward(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if (per_output := self._per_output.get(layer)) is None:
            per_output = self._per_output[layer] = _multiplications_per_output(layer)
        if not per_output or not inputs:
            return
        while isinstance(output, tuple):  # of a recurrent or attention layer
            output = output[0]
        if not isinstance(output, Tensor):
            return
        work = per_output * torch.func.debug_unwrap(output).numel()  # `vmap` would hide the batch's axis
        self.done += work
        self.if_differentiated += 3 * work if output.grad_fn else work

        def before_backward(gradients: object) -> None:
            self.done += 2 * work

        if output.grad_fn:
            output.grad_fn.register_prehook(before_backward)


def _multiplications_per_output(layer: nn.Module) -> int:
    """Count a layer's multiplications by its matrices, for one output. Linear layers and convolutions are exact."""
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return 1
    is_attention = isinstance(layer, nn.MultiheadAttention)  # which uses its output layer without calling it
    matrices = [weight for weight in layer.parameters(recurse=is_attention) if weight.ndim > 1]
    if matrices and (is_attention or isinstance(layer, nn.RNNBase)):
        return sum(weight.numel() for weight in matrices) // matrices[-1].shape[1]
    return max((math.prod(weight.shape[1:]) for weight in matrices), default=0)
