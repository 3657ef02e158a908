"""The state dict in a checkpoint, wherever a training script put it."""

from collections.abc import Mapping
from typing import Any

from easydub_store._base.errors import FileError
from easydub_store._base.wording import some

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar", ".bin", ".safetensors")

_DEEPEST = 3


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
    has_layer = any(name.endswith(".weight") and hasattr(item, "shape") for name, item in names.items())
    if has_layer or (names.keys() in ({"weight"}, {"weight", "bias"}) and getattr(names["weight"], "ndim", 0) > 1):
        return {path: names}
    inner = (_state_dicts(item, f"{path}/{name}".lstrip("/"), depth - 1) for name, item in names.items())
    return {name: state for found in inner for name, state in found.items()}
