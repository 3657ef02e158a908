"""The published ResNet9, under the published state-dict keys.

With `copies`, one network holds several independent ones side by side: every weight is theirs stacked on axis 0.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from easydub_store._base.errors import FileError
from easydub_store._base.wording import some

State = dict[str, Tensor]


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
    """PyTorch's default initialisation, drawn on the CPU so that a seed means the same on every device."""
    state = resnet9(width, n_classes).state_dict()
    for weight in (tensor for tensor in state.values() if tensor.ndim > 1):
        bound = weight[0].numel() ** -0.5
        weight.uniform_(-bound, bound, generator=generator)
    return state


def stack_states(states: list[State]) -> State:
    return {
        key: torch.cat([state[key] for state in states]) if first.ndim else first for key, first in states[0].items()
    }


def split_state(state: State, copies: int) -> list[State]:
    parts = {key: tensor.chunk(copies) if tensor.ndim else [tensor] * copies for key, tensor in state.items()}
    fresh = {"device": "cpu", "memory_format": torch.contiguous_format, "copy": True}
    return [{key: tensors[k].to(**fresh) for key, tensors in parts.items()} for k in range(copies)]  # type: ignore[call-overload]


def from_state(state: Mapping[str, Any]) -> nn.Sequential:
    """A network of whatever width these weights have."""
    fix = "Only ResNet9 checkpoints can be evaluated here; for another network, give its margins or logits."
    if lacking := {"0.0.weight", "9.weight"} - state.keys():
        raise FileError(f"is a state dict without {some(sorted(lacking))}", fix)
    try:
        model = resnet9(len(state["0.0.weight"]), len(state["9.weight"]))
        model.load_state_dict({key: torch.asarray(value, copy=True) for key, value in state.items()})
    except (RuntimeError, TypeError) as error:
        raise FileError(f"does not fit ResNet9 ({' '.join(str(error).split())[:200]})", fix) from None
    return model
