"""Finding and loading the weights of an ensemble's models, in the store or in a user's folder."""

import os
import re
from pathlib import Path

from torch import nn

from easydub_store._base.messages import FileError, StoreError, naming
from easydub_store.sources.formats import parse_file, weights_in
from easydub_store.sources.paths import CHECKPOINT_SUFFIXES, find_files
from easydub_store.storage.backends import Location, read_file
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.files import checkpoint_files, read_checked
from easydub_store.storage.keys import EnsembleKey
from easydub_store.train.networks import Network

_EPOCH = re.compile(r"epoch[_=]?([0-9]+)(?!.*/)")
_PROGRESS = re.compile(r"(epoch|step|loss|acc)[_=]?[0-9]+(\.[0-9]+)?")


class Checkpoints:
    """An ensemble's checkpoints by model id: the files in `folder`, or else those that the store names."""

    def __init__(self, catalog: Catalog, key: EnsembleKey, folder: Location | None = None) -> None:
        rows = {model: row for (its_key, model), row in catalog.models.items() if its_key == key and row["checkpoint"]}
        self.paths = _paths_in(folder, key) if folder else {model: row["checkpoint"] for model, row in rows.items()}
        self._backend = catalog.backend
        self._in_store = {} if folder else checkpoint_files(catalog.backend, rows.values())

    def load(self, model_id: int, network: Network) -> nn.Module:
        path = self.paths[model_id]
        content = self._in_store.get(path)
        with naming(self._backend.where(path) if content else path):
            if content:  # the trainer's own, which is just the state dict
                state = parse_file(path, read_checked(self._backend, path, content))
            elif (state := weights_in(parse_file(path, read_file(path)))) is None:
                raise FileError("is not a state dict", "Save model.state_dict().")
            return network.load(state)


def _paths_in(folder: Location, key: EnsembleKey) -> dict[int, str]:
    """Find each model's file of this epoch. Of a whole published tree, only the pretrain folder is searched."""
    root = Path(folder)
    inside_tree = [*root.glob("models/*/pretrain"), *root.glob("*/pretrain"), *root.glob("pretrain")]
    paths: dict[int, str] = {}
    for name, path in find_files(os.fspath(inside_tree[0] if inside_tree else folder)).items():
        epoch = _EPOCH.search(name)
        model_id = _model_id(name)
        is_of_another_epoch = epoch and key.epoch not in (None, int(epoch[1]))
        if model_id is None or is_of_another_epoch or not name.lower().endswith(CHECKPOINT_SUFFIXES):
            continue
        if (other := paths.setdefault(model_id, path)) != path:
            raise StoreError(
                f"{other} and {path} both look like model {model_id}. Give a folder or glob with one of them."
            )
    return paths


def _model_id(name: str) -> int | None:
    """Read the id in a file's name, or else in its nearest folder's. A number on its own beats the 9 of resnet9."""
    for part in reversed(_PROGRESS.sub("", name).split("/")):
        if number := re.search(r"(?<![a-z0-9])([0-9]+)", part) or re.search("([0-9]+)", part):
            return int(number[1])
    return None
