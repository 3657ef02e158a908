"""The kinds of network that can be trained: the published ResNet9, and whatever a user's function makes.

With `copies`, one ResNet9 holds several independent ones side by side: every weight is theirs stacked on axis 0.
"""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from easydub_store._base.messages import FileError, StoreError, plural, some
from easydub_store.train.data import Inputs, in_words, map_tensors, tensors_of
from easydub_store.train.recipe import RESNET9, Recipe
from easydub_store.train.user_code import digest, name_of_function, seeded, trying

State = dict[str, Tensor]

_SMALLEST_SIDE = 11
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_BESIDE_THE_NETWORK = re.compile(r"(^|[._])(criterion|loss|metrics?|acc|accuracy|n_averaged)([._]|$)")


class Residual(nn.Module):
    def __init__(self, *blocks: nn.Module) -> None:
        super().__init__()
        self.module = nn.Sequential(*blocks)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.module(x)


class GlobalMaxPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.max_pool2d(x, x.shape[-1])


class Head(nn.Module):
    def __init__(self, n_features: int, n_classes: int, copies: int) -> None:
        super().__init__()
        self.copies = copies
        self.weight = nn.Parameter(torch.empty(copies * n_classes, n_features))

    def forward(self, x: Tensor) -> Tensor:
        if self.copies == 1:
            return nn.functional.linear(x, self.weight)
        weights = self.weight.unflatten(0, (self.copies, -1))
        return torch.einsum("bmf,mcf->bmc", x.unflatten(1, (self.copies, -1)), weights).flatten(1)


class Scale(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 0.2 * x


def resnet9(width: int = 64, n_classes: int = 10, copies: int = 1) -> nn.Sequential:
    def block(n_in: int, n_out: int, kernel: int = 3, stride: int = 1, padding: int = 1) -> nn.Module:
        convolution = nn.Conv2d(copies * n_in, copies * n_out, kernel, stride, padding, groups=copies, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(copies * n_out), nn.ReLU(inplace=True))

    return nn.Sequential(
        block(3, width),
        block(width, 2 * width, kernel=5, stride=2, padding=2),
        Residual(block(2 * width, 2 * width), block(2 * width, 2 * width)),
        block(2 * width, 4 * width),
        nn.MaxPool2d(2),
        Residual(block(4 * width, 4 * width), block(4 * width, 4 * width)),
        block(4 * width, 2 * width, padding=0),
        GlobalMaxPool(),
        nn.Flatten(),
        Head(2 * width, n_classes, copies),
        Scale(),
    )


class ResNet9:
    """The published network. It is tuned for float16, compilation, channels-last weights and copies side by side."""

    name = RESNET9
    fingerprint = None
    smallest_batch = 1
    starts_alike = False

    def build(self, recipe: Recipe, n_classes: int, copies: int = 1) -> nn.Module:
        """Make a model with any weights."""
        assert recipe.width
        return resnet9(recipe.width, n_classes, copies)

    def untrained(self, like: nn.Module, generator: torch.Generator, copies: int = 1) -> nn.Module:
        """Draw PyTorch's default weights for one model of that size, on the CPU, so that a seed suits any device."""
        width, n_classes = (len(like.get_parameter(name)) // copies for name in ("0.0.weight", "9.weight"))
        state = resnet9(width, n_classes).state_dict()
        for weight in state.values():
            if weight.ndim > 1:
                bound = weight[0].numel() ** -0.5
                weight.uniform_(-bound, bound, generator=generator)
        return self.load(state)

    def load(self, state: Mapping[str, Any]) -> nn.Module:
        """Make the model with these weights, of whatever width. Raises FileError if they are another network's."""
        fix = "For another network, give the function that makes it as `network=`."
        weights = _find_weights(state, resnet9(1), "ResNet9", fix)
        first, last = (list(getattr(weights[key], "shape", [])) for key in ("0.0.weight", "9.weight"))
        if len(first) != 4 or len(last) != 2 or last[1] != 2 * first[0]:
            raise FileError("does not fit ResNet9 (its first and last layers have other shapes)", fix)
        return _load_state(resnet9(first[0], last[0]), weights, "ResNet9", fix)

    def arrange(self, inputs: Inputs, copies: int = 1) -> Inputs:
        """Lay the copies' images, which take turns in `inputs`, side by side on the channel axis, last in memory."""
        assert isinstance(inputs, Tensor)
        images = inputs.unflatten(0, (-1, copies)).permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2)
        # On MPS, BatchNorm's gradients are wrong for channels-last input: pytorch/pytorch#175189.
        return images.contiguous() if images.device.type == "mps" else images

    def check(self, inputs: Inputs) -> None:
        if isinstance(inputs, Tensor) and inputs.is_floating_point():
            side = inputs.shape[-1]
            if inputs.shape[1:] == (3, side, side) and side >= _SMALLEST_SIDE:
                return
        raise StoreError(
            f"ResNet9 takes square float images of shape (3, {_SMALLEST_SIDE} or more, the same), but a batch is "
            f"{in_words(inputs)}. Give a network for them as `network=`."
        )


class OwnNetwork:
    """A user's network, with ResNet9's methods. Hooks let a model be called as `model(inputs)`, for a logit a class."""

    smallest_batch = 2  # BatchNorm cannot train on one row, and `squeeze()` drops its axis

    def __init__(self, factory: Callable[..., Any], inputs: Inputs, n_classes: int, device: torch.device) -> None:
        if isinstance(factory, nn.Module):
            raise StoreError(
                f"`network=` is one {type(factory).__name__}, but each model needs a new one. "
                "Give the class, or a function that makes the network."
            )
        self.name = name_of_function(factory)
        self._factory = factory
        self._device = device
        self._inputs = map_tensors(lambda tensor: tensor.contiguous().to(device), inputs)
        self._n_tried = len(tensors_of(inputs)[0])
        self._n_classes = n_classes
        self._has_one_logit = False
        model, other = self._make(0), self._make(1)
        self.fingerprint = digest([_describe(*layer) for layer in model.named_modules()])
        self.starts_alike = all(map(torch.equal, model.parameters(), other.parameters()))  # whatever the seed
        self._check(model.eval(), other.eval())

    def build(self, recipe: Recipe, n_classes: int, copies: int = 1) -> nn.Module:
        return self._make(0)

    def untrained(self, like: nn.Module, generator: torch.Generator, copies: int = 1) -> nn.Module:
        return self._make(int(torch.randint(2**62, (), generator=generator)))

    def load(self, state: Mapping[str, Any]) -> nn.Module:
        return _load_state(self._make(0), state, self.name, "Give the network that it was saved from as `network=`.")

    def arrange(self, inputs: Inputs, copies: int = 1) -> Inputs:
        return map_tensors(lambda tensor: tensor.contiguous(), inputs)  # which `view` needs

    @torch.no_grad()
    def _check(self, model: nn.Module, other: nn.Module) -> None:
        """Refuse a network whose outputs would give no margins, or meaningless ones."""
        logits = model(self._trial_batch())
        n_classes = self._n_classes
        if not isinstance(logits, Tensor):
            raise StoreError(f"{self.name} returns a {type(logits).__name__}. It must return one tensor of logits.")
        if logits.shape != (self._n_tried, n_classes):
            found = plural(logits.shape[1], "output") if logits.ndim == 2 else f"outputs of shape {tuple(logits.shape)}"
            raise StoreError(
                f"{self.name} gives {found} for a batch of {self._n_tried}, but the data has {n_classes} classes. "
                "It must give one logit for each class, or one in all for two classes, and classes count from 0."
            )
        ends_in_a_softmax = logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-5
        gives_probabilities = self._ends_in_a_sigmoid() if self._has_one_logit else ends_in_a_softmax
        if gives_probabilities:
            last = "sigmoid" if self._has_one_logit else "softmax"
            raise StoreError(f"{self.name} gives probabilities, but margins need logits. Leave out its last {last}.")
        other.load_state_dict(model.state_dict())
        if not torch.allclose(other(self._trial_batch()), logits, rtol=1e-3, atol=1e-5, equal_nan=True):
            raise StoreError(
                f"{self.name} gives other outputs from the same weights, so a checkpoint would not be its model. "
                "Turn dropout off in eval mode, and keep random constants with register_buffer."
            )
        in_another_batch = model(map_tensors(lambda tensor: tensor[1:].flip(0), self._inputs)).flip(0)
        if not torch.allclose(in_another_batch, logits[1:], rtol=1e-3, atol=1e-3, equal_nan=True):
            raise StoreError(
                f"{self.name} gives a sample other outputs in another batch, so its margins would mean nothing. "
                "Give attention and recurrent layers batch_first=True, and let BatchNorm track running statistics."
            )

    def _ends_in_a_sigmoid(self) -> bool:
        """Whether the one output stays from 0 to 1 under many sets of large weights, as no logit would by chance."""
        model = self._make(0).eval()
        with seeded(0):
            for attempt in range(30):
                for weight in model.parameters():
                    weight.normal_(std=2 ** (attempt // 3))
                if ((model(self._trial_batch())[:, 1] - 0.5).abs() > 0.5).any():
                    return False
        return True

    def _trial_batch(self) -> Inputs:
        return map_tensors(torch.clone, self._inputs)

    @torch.no_grad()
    def _make(self, seed: int) -> nn.Module:
        """Make a model in train mode. It only ever runs on its device, since it may cache a tensor there."""
        fix = "It must take no arguments, and return a torch.nn.Module that is not scripted."
        with seeded(seed):
            with trying(self.name, fix):
                model = self._factory()
            if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
                raise StoreError(f"{self.name} returns a {type(model).__name__}. {fix}")
            with trying(f"Running {self.name} on {in_words(self._inputs)}", "Check `network=` and `data=`."):
                arguments, keywords = _unpack(model, (self._trial_batch(),), {})
                output = model.to(self._device).eval()(*arguments, **keywords)  # which gives lazy layers their weights
                model = copy.deepcopy(model)  # the function may hand out one backbone, which must stay untrained
        if not any(weight.requires_grad for weight in model.parameters()):
            raise StoreError(f"{self.name} has no weights to train.")
        shape = getattr(_logits(model, (), output), "shape", None)
        self._has_one_logit = self._n_classes == 2 and shape in [(self._n_tried,), (self._n_tried, 1)]
        model.register_forward_hook(_two_logits if self._has_one_logit else _logits)
        if not isinstance(self._inputs, Tensor):
            model.register_forward_pre_hook(_unpack, with_kwargs=True)
        return model.train()


Network = ResNet9 | OwnNetwork


def _unpack(model: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Spread a tuple or a dict of inputs over the arguments of `forward`, unless it takes them as one."""
    if len(arguments) != 1 or not isinstance(inputs := arguments[0], tuple | dict):
        return arguments, keywords
    signature = inspect.signature(model.forward)
    if isinstance(inputs, tuple):
        ways = [(inputs, keywords)]
    else:  # a dataset may have columns that the network has no use for
        named = {name: tensor for name, tensor in inputs.items() if name in signature.parameters}
        ways = [((), each | keywords) for each in (inputs, named) if each]
    for way in ways:
        with suppress(TypeError):
            signature.bind(*way[0], **way[1])
            return way
    return arguments, keywords


def _logits(model: nn.Module, inputs: Any, output: Any) -> Any:
    """Take the logits out of a transformers model's output, or out of a dict."""
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def _two_logits(model: nn.Module, inputs: Any, output: Any) -> Tensor:
    """Turn a binary classifier's logit z into the logits (0, z), whose cross-entropy is the binary one."""
    return nn.functional.pad(_logits(model, inputs, output).reshape(-1, 1), (1, 0))


def _describe(path: str, layer: nn.Module) -> object:
    """Describe a layer by its kind, sizes and numbers, such as a dropout rate. Its repr changes with torch."""
    settings = {name: value for name, value in vars(layer).items() if not name.startswith("_") and _is_numeric(value)}
    weights = [(name, tuple(w.shape), w.requires_grad) for name, w in layer.named_parameters(recurse=False)]
    return path, type(layer).__name__, sorted(settings.items()), weights


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else type(value) in (int, float)


def _find_weights(saved: Mapping[str, Any], model: nn.Module, name: str, fix: str) -> dict[str, Any]:
    """Find the saved value for each of the model's keys, behind whatever prefix a wrapper gave them all."""
    plain = {_COMPILED.sub("", str(key)): value for key, value in saved.items()}
    plain |= {key: torch.tensor(value) for key, value in plain.items() if isinstance(value, np.ndarray)}
    tied: dict[object, dict[str, str]] = {}  # the keys of each weight, plain and as the model has them
    for key, value in model.state_dict(keep_vars=True).items():
        tied.setdefault(id(value) if isinstance(value, Tensor) else key, {})[_COMPILED.sub("", key)] = key

    def lacking(prefix: str) -> list[str]:
        return [next(iter(keys)) for keys in tied.values() if not any(prefix + key in plain for key in keys)]

    firsts = next(iter(tied.values()))
    prefixes = sorted({key.removesuffix(first) for key in plain for first in firsts if f".{key}".endswith(f".{first}")})
    complete = [prefix for prefix in prefixes if not lacking(prefix)]
    if not complete:
        fewest = min(map(lacking, [*prefixes, ""]), key=len)
        raise FileError(f"is a state dict without {some(fewest, 3)}, which {name} has", fix)
    if len(complete) > 1:
        cause = f"is a larger network than {name}, or several: its keys occur under {some(map(repr, complete))}"
        raise FileError(cause, f"{fix} Of several, save only one.")
    weights: dict[str, Any] = {}
    for keys in tied.values():
        first, *others = [plain.pop(complete[0] + key) for key in keys if complete[0] + key in plain]
        if not all(torch.equal(first, other) for other in others):
            raise FileError(f"has different weights under {some(keys)}, which are one tied weight in {name}", fix)
        weights |= dict.fromkeys(keys.values(), first)
    if extra := [key for key in plain if not _BESIDE_THE_NETWORK.search(key)]:
        raise FileError(f"also holds {some(extra, 3)}, which {name} lacks", fix)
    return weights


def _load_state(model: nn.Module, saved: Mapping[str, Any], name: str, fix: str) -> nn.Module:
    try:
        model.load_state_dict(_find_weights(saved, model, name, fix))
    except (RuntimeError, TypeError) as error:
        raise FileError(f"does not fit {name} ({' '.join(str(error).split())[:250]})", fix) from None
    return model


def stack_states(states: list[State]) -> State:
    """Stack the weights of several models into those of one with so many copies."""
    if len(states) == 1:
        return states[0]
    return {
        key: torch.cat([state[key] for state in states]) if first.ndim else first for key, first in states[0].items()
    }


def split_state(state: State, copies: int = 1) -> list[State]:
    """Split a model's weights into those of each copy, on the CPU."""

    def part(value: Any, number: int) -> Any:
        if not isinstance(value, Tensor):  # a layer's extra state
            return value
        tensor = value.chunk(copies)[number] if value.ndim else value
        return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)

    return [{key: part(value, number) for key, value in state.items()} for number in range(copies)]
