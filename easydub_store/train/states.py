"""State dicts: fitting a saved one to a network, and stacking those of networks that train side by side."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from easydub_store._base.errors import FileError
from easydub_store._base.wording import some

State = dict[str, Tensor]

_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_BESIDE_THE_NETWORK = re.compile(r"(^|[._])(criterion|loss|metrics?|acc|accuracy|n_averaged)([._]|$)")


def find_weights(saved: Mapping[str, Any], keys: Collection[str], name: str, fix: str) -> dict[str, Any]:
    """What was saved under `keys`, behind whatever prefix a wrapper gave them all."""
    plain = {_COMPILED.sub("", str(key)): value for key, value in saved.items()}
    wanted = {_COMPILED.sub("", key): key for key in keys}
    first = next(iter(wanted))
    prefixes = [key.removesuffix(first) for key in plain if f".{key}".endswith(f".{first}")]
    complete = [prefix for prefix in prefixes if all(prefix + key in plain for key in wanted)]
    if not complete:
        lacking = min(([key for key in wanted if prefix + key not in plain] for prefix in [*prefixes, ""]), key=len)
        raise FileError(f"is a state dict without {some(lacking, 3)}, which {name} has", fix)
    if len(complete) > 1:
        cause = f"is a larger network than {name}, or several: its keys occur under {some(map(repr, complete))}"
        raise FileError(cause, f"{fix} Of several, save only one.")
    weights = {key: plain.pop(complete[0] + short) for short, key in wanted.items()}
    if extra := [key for key in plain if not _BESIDE_THE_NETWORK.search(key)]:
        raise FileError(f"also holds {some(extra, 3)}, which {name} lacks", fix)
    return weights


def load_state(model: nn.Module, saved: Mapping[str, Any], name: str, fix: str) -> nn.Module:
    weights = find_weights(saved, model.state_dict(), name, fix)
    try:
        model.load_state_dict({key: torch.tensor(w) if isinstance(w, np.ndarray) else w for key, w in weights.items()})
    except (RuntimeError, TypeError) as error:
        raise FileError(f"does not fit {name} ({' '.join(str(error).split())[:250]})", fix) from None
    return model


def stack_states(states: list[State]) -> State:
    if len(states) == 1:
        return states[0]
    return {
        key: torch.cat([state[key] for state in states]) if first.ndim else first for key, first in states[0].items()
    }


def split_state(state: State, copies: int) -> list[State]:
    """As copies on the CPU."""

    def part(value: Any, number: int) -> Any:
        if not isinstance(value, Tensor):  # a layer's extra state
            return value
        tensor = value.chunk(copies)[number] if value.ndim else value
        return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)

    return [{key: part(value, number) for key, value in state.items()} for number in range(copies)]
