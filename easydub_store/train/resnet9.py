"""The published ResNet9, under the published state-dict keys.

With `copies`, one network holds several independent ones side by side: every weight is theirs stacked on axis 0.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from easydub_store._base.errors import FileError, StoreError
from easydub_store.train.network import Network
from easydub_store.train.recipe import RESNET9, Recipe
from easydub_store.train.states import State, find_weights, load_state

_SMALLEST_SIDE = 11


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
        self.copies, self.weight = copies, nn.Parameter(torch.empty(copies * n_classes, n_features))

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


def initial_state(width: int, n_classes: int, generator: torch.Generator) -> State:
    """PyTorch's default initialisation, from a generator."""
    state = resnet9(width, n_classes).state_dict()
    for weight in (tensor for tensor in state.values() if tensor.ndim > 1):
        bound = weight[0].numel() ** -0.5
        weight.uniform_(-bound, bound, generator=generator)
    return state


class ResNet9(Network):
    name = RESNET9
    is_tuned = True

    def build(self, recipe: Recipe, n_classes: int, copies: int = 1) -> nn.Module:
        assert recipe.width
        return resnet9(recipe.width, n_classes, copies)

    def initial_state(self, recipe: Recipe, n_classes: int, generator: torch.Generator) -> State:
        assert recipe.width
        return initial_state(recipe.width, n_classes, generator)

    def load(self, state: Mapping[str, Any]) -> nn.Module:
        """Of whatever width these weights have."""
        fix = "For another network, give the function that makes it as `network=`."
        weights = find_weights(state, resnet9(1).state_dict(), "ResNet9", fix)
        first, last = (list(getattr(weights[key], "shape", [])) for key in ("0.0.weight", "9.weight"))
        if len(first) != 4 or len(last) != 2 or last[1] != 2 * first[0]:
            raise FileError("does not fit ResNet9 (its first and last layers have other shapes)", fix)
        return load_state(resnet9(first[0], last[0]), weights, "ResNet9", fix)

    def untrained(self, model: nn.Module) -> nn.Module:
        weights = model.state_dict()
        return self.load(initial_state(len(weights["0.0.weight"]), len(weights["9.weight"]), torch.default_generator))

    def arrange(self, inputs: Tensor, copies: int = 1) -> Tensor:
        """The copies' images side by side on the channel axis, which comes last in memory."""
        return inputs.unflatten(0, (-1, copies)).permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2)

    def check(self, inputs: Tensor, n_classes: int) -> None:
        side = inputs.shape[-1]
        if inputs.shape[1:] != (3, side, side) or side < _SMALLEST_SIDE or not inputs.is_floating_point():
            raise StoreError(
                f"ResNet9 takes square float images of shape (3, {_SMALLEST_SIDE} or more, the same), but these are "
                f"{inputs.dtype} of shape {tuple(inputs.shape[1:])}. Give a network for them as `network=`."
            )
