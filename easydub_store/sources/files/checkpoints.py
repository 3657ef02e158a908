"""The state dict in a checkpoint, wherever a training script put it."""

import re
from collections.abc import Mapping
from typing import Any

from easydub_store._base.errors import FileError
from easydub_store._base.wording import some

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar", ".bin", ".safetensors")

_DEEPEST = 3
_PARAMETER = re.compile(r"\.(weight|bias)(_[a-z0-9_]+)?$|^(weight|bias)_(ih|hh)_")


def weights_in(contents: Any, key: str | None = None) -> dict[str, Any] | None:
    """With its keys as they were saved. None for anything else, or where `key` names something else."""
    if key is not None and isinstance(contents, Mapping) and key in contents:
        contents = contents[key]
    found = _state_dicts(contents, "", _DEEPEST)
    if len(found) > 1:
        raise FileError(f"has weights under {some(found)}", "Choose with `key=`, or save just the ones that are meant.")
    return next(iter(found.values()), None)


def _state_dicts(value: Any, path: str, depth: int) -> dict[str, dict[str, Any]]:
    if not isinstance(value, Mapping) or not depth:
        return {}
    names = {str(name): item for name, item in value.items()}
    has_layers = any(_PARAMETER.search(name) and hasattr(item, "shape") for name, item in names.items())
    is_marked = bool(names) and hasattr(value, "_metadata")  # as Module.state_dict() marks what it returns
    if has_layers or is_marked or _is_one_layer(names):
        return {path: names}
    inner = (_state_dicts(item, f"{path}/{name}".lstrip("/"), depth - 1) for name, item in names.items())
    return {name: state for found in inner for name, state in found.items()}


def _is_one_layer(names: dict[str, Any]) -> bool:
    return names.keys() in ({"weight"}, {"weight", "bias"}) and getattr(names["weight"], "ndim", 0) > 1
