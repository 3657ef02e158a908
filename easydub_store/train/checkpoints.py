"""Pretrain checkpoints, fetched one at a time, and users' checkpoints turned into logits."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from easydub_store._base.arrays import Floats
from easydub_store._base.errors import FileError, StoreError, naming
from easydub_store._base.extras import require
from easydub_store._base.wording import some
from easydub_store.sources.files.containers import parse_file, weights_in
from easydub_store.sources.files.finding import find_files
from easydub_store.storage.backends import Location, read_file
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.files import read_checked
from easydub_store.storage.inventory import checkpoint_files
from easydub_store.storage.keys import EnsembleKey
from easydub_store.train.cifar import images_for

if TYPE_CHECKING:
    from torch import nn

    from easydub_store.train.device import DeviceData


class Checkpoints:
    """Those in a folder, by the model id in their names; or else those that the `models` table names."""

    def __init__(self, catalog: Catalog, key: EnsembleKey, folder: Location | None) -> None:
        self._catalog, self._key = catalog, key
        rows = catalog.models.items()
        self._rows = {model: row for (its_key, model), row in rows if its_key == key and row["checkpoint"]}
        named = {model: row["checkpoint"] for model, row in self._rows.items()}
        self._paths = _by_model_id(folder, key) if folder else named
        self._is_own = folder is None

    def check(self, model_ids: list[int]) -> None:
        if lacking := [model for model in model_ids if model not in self._paths]:
            raise StoreError(
                f"There is no checkpoint of {self._key} for model {some(lacking)}. Give their folder as `checkpoints=`."
            )

    def load(self, model_id: int) -> "nn.Module":
        from easydub_store.train.resnet9 import from_state

        path, backend = self._paths[model_id], self._catalog.backend
        held = checkpoint_files(backend, [self._rows[model_id]]) if self._is_own else {}
        with naming(backend.where(path) if held else path):
            state = weights_in(parse_file(path, read_checked(backend, path, held[path]) if held else read_file(path)))
            if state is None:
                raise FileError("is not a state dict", "Save model.state_dict().")
            return from_state(state)


def _by_model_id(folder: Location, key: EnsembleKey) -> dict[int, str]:
    root = Path(folder)
    inside_tree = [*root.glob("models/*/pretrain"), *root.glob("*/pretrain"), *root.glob("pretrain")]
    paths: dict[int, str] = {}
    for name, path in find_files(os.fspath(inside_tree[0] if inside_tree else folder)).items():
        name = name.rpartition("/")[2]
        epoch = re.search(r"epoch_?([0-9]+)", name)
        number = re.search(r"(?<![a-z0-9])([0-9]+)", name) or re.search("([0-9]+)", name)
        is_of_another_epoch = epoch and key.epoch not in (None, int(epoch[1]))
        if not number or is_of_another_epoch or not name.endswith((".pt", ".pth", ".safetensors")):
            continue
        if (other := paths.setdefault(int(number[1]), path)) != path:
            raise StoreError(
                f"{other} and {path} both look like model {number[1]}. Give a folder or glob with one of them."
            )
    return paths


class Evaluator:
    """Called with a state dict, gives its logits. Images and torch are loaded only if a checkpoint turns up."""

    def __init__(self, catalog: Catalog, data: Location | None, device: str | None) -> None:
        self._catalog, self._source, self._device = catalog, data, device

    def __call__(self, state: Any) -> Floats:
        require("torch", "train")
        from easydub_store.train.resnet9 import from_state

        model = from_state(state)  # before the images, which may need a download
        return self._data.logits(model)

    @cached_property
    def _data(self) -> "DeviceData":
        from easydub_store.train.device import DeviceData, choose_devices

        return DeviceData(images_for(self._catalog, self._source), choose_devices(self._device)[0])
