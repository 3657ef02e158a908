"""What the trainer needs of a kind of network, and the kind that a user's function makes."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from easydub_store._base.errors import StoreError
from easydub_store._base.wording import plural
from easydub_store.train.recipe import Recipe
from easydub_store.train.seeds import seeded
from easydub_store.train.states import State, load_state
from easydub_store.train.user_code import fingerprint, name_of_function, trying


class Network(ABC):
    name: str
    fingerprint: str | None = None  # of a user's network
    is_tuned = False  # for float16, compilation, channels-last weights and several copies side by side
    smallest_batch = 1

    @abstractmethod
    def build(self, recipe: Recipe, n_classes: int, copies: int = 1) -> nn.Module:
        """With any weights."""

    @abstractmethod
    def initial_state(self, recipe: Recipe, n_classes: int, generator: torch.Generator) -> State:
        """Drawn on the CPU, so that a seed means the same on every device."""

    @abstractmethod
    def load(self, state: Mapping[str, Any]) -> nn.Module:
        """A FileError if the weights are another network's."""

    @abstractmethod
    def untrained(self, model: nn.Module) -> nn.Module:
        """A new one of this model's size, drawn from torch's own stream."""

    @abstractmethod
    def arrange(self, inputs: Tensor, copies: int = 1) -> Tensor:
        """A batch as the network takes it. With `copies`, each sample is followed by those of the other copies."""

    def starts_alike(self) -> bool:
        """Whether two seeds give the same first weights."""
        return False

    @abstractmethod
    def check(self, inputs: Tensor, n_classes: int) -> None:
        """That it can classify such inputs."""


class OwnNetwork(Network):
    smallest_batch = 2  # BatchNorm cannot train on one row, and `squeeze()` drops its axis

    def __init__(self, factory: Callable[..., Any], inputs: Tensor) -> None:
        if isinstance(factory, nn.Module):
            raise StoreError(
                f"`network=` is one {type(factory).__name__}, but each model needs a new one. "
                "Give the class, or a function that makes the network."
            )
        self.name, self._factory, self._inputs = name_of_function(factory), factory, inputs.contiguous()
        self.fingerprint = fingerprint([_describe(*layer) for layer in self._make(0).named_modules()])

    def build(self, recipe: Recipe, n_classes: int, copies: int = 1) -> nn.Module:
        return self._make(0)

    def initial_state(self, recipe: Recipe, n_classes: int, generator: torch.Generator) -> State:
        return self._make(int(torch.randint(2**62, (), generator=generator))).state_dict()

    def load(self, state: Mapping[str, Any]) -> nn.Module:
        return load_state(self._make(0), state, self.name, "Give the network that it was saved from as `network=`.")

    def untrained(self, model: nn.Module) -> nn.Module:
        return self._make(int(torch.randint(2**62, ())))

    def arrange(self, inputs: Tensor, copies: int = 1) -> Tensor:
        return inputs.contiguous()  # which `view` needs

    def starts_alike(self) -> bool:
        return all(map(torch.equal, self._make(0).parameters(), self._make(1).parameters()))

    @torch.no_grad()
    def check(self, inputs: Tensor, n_classes: int) -> None:
        model, other = self._make(0).eval(), self._make(1).eval()
        logits = model(self._inputs.clone())
        if not isinstance(logits, Tensor):
            raise StoreError(f"{self.name} returns a {type(logits).__name__}. It must return one tensor of logits.")
        if logits.shape != (len(inputs), n_classes):
            found = plural(logits.shape[1], "output") if logits.ndim == 2 else f"outputs of shape {tuple(logits.shape)}"
            raise StoreError(
                f"{self.name} gives {found} for a batch of {len(inputs)}, but the data has {n_classes} classes. "
                "It must give one logit for each class, also where there are only two, and classes count from 0."
            )
        if logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-5:
            raise StoreError(f"{self.name} gives probabilities, but margins need logits. Leave out its last softmax.")
        other.load_state_dict(model.state_dict())
        if not torch.allclose(other(self._inputs.clone()), logits, rtol=1e-3, atol=1e-5, equal_nan=True):
            raise StoreError(
                f"{self.name} gives other outputs from the same weights, so a checkpoint would not be its model. "
                "Turn dropout off in eval mode, and keep random constants with register_buffer."
            )
        in_other_company = model(self._inputs[1:].flip(0)).flip(0)
        if not torch.allclose(in_other_company, logits[1:], rtol=1e-3, atol=1e-3, equal_nan=True):
            raise StoreError(
                f"{self.name} gives a sample other outputs in another batch, so its margins would mean nothing. "
                "Give attention and recurrent layers batch_first=True, and let BatchNorm track running statistics."
            )

    @torch.no_grad()
    def _make(self, seed: int) -> nn.Module:
        fix = "It must take no arguments, and return a torch.nn.Module that is not scripted."
        with seeded(seed):
            with trying(self.name, fix):
                model = self._factory()
            if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
                raise StoreError(f"{self.name} returns a {type(model).__name__}. {fix}")
            inputs = f"{str(self._inputs.dtype).removeprefix('torch.')} inputs of shape {tuple(self._inputs.shape)}"
            with trying(f"Running {self.name} on {inputs}", "Check `network=` and `data=`."):
                model.cpu().eval()(self._inputs.clone())  # which also gives lazy layers their weights
                model = copy.deepcopy(model)  # the function may hand out one backbone, which must stay untrained
        model.register_forward_hook(_only_logits)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise StoreError(f"{self.name} has no weights to train.")
        return model.train()


def _only_logits(model: nn.Module, inputs: Any, output: Any) -> Any:
    """A transformers model wraps them."""
    return getattr(output, "logits", output)


def _describe(path: str, layer: nn.Module) -> object:
    """Its kind, sizes and numbers, such as a dropout rate. Not its repr, which changes with torch's version."""
    settings = {name: value for name, value in vars(layer).items() if not name.startswith("_") and _is_numeric(value)}
    weights = [(name, tuple(w.shape), w.requires_grad) for name, w in layer.named_parameters(recurse=False)]
    return path, type(layer).__name__, sorted(settings.items()), weights


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else type(value) in (int, float)
