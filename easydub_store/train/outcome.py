"""A finished model: its values on every sample, and its record."""

from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from easydub_store._base.arrays import Floats, as_float32
from easydub_store.metrics.margins import margins_for
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, ModelRow
from easydub_store.train.device import DeviceData, device_name

SECONDS_BETWEEN_COMMITS = 2  # tiny networks finish faster than a commit does

_SAMPLES_COMPARED = 100


class Outcome(NamedTuple):
    margins: Floats
    logits: Floats
    facts: ModelRow


def evaluate(data: DeviceData, model: nn.Module, facts: ModelRow) -> Outcome | None:
    """None if the model has diverged."""
    logits, labels = data.logits(model), data.labels.cpu().numpy()
    if not (np.abs(logits) < np.finfo(np.float32).max / 2).all():  # a margin is the difference of two
        return None
    is_right = logits.argmax(axis=1) == labels
    measured = {
        "accuracy": float(is_right[data.n_train :].mean()) if len(labels) > data.n_train else None,
        "device": device_name(data.device),
        "versions": f"easydub-store {version('easydub-store')}, torch {torch.__version__}",
    }
    return Outcome(as_float32(margins_for(logits, labels)), logits, measured | facts)


def gives_its_margins(catalog: Catalog, key: EnsembleKey, model_id: int, model: nn.Module, data: DeviceData) -> bool:
    """Whether a checkpoint, in this network and on this data, is the stored model."""
    logits = data.logits(model, n_samples=_SAMPLES_COMPARED)
    [stored] = catalog.read(key, "margins", np.array([model_id]), np.arange(len(logits)))
    margins = margins_for(logits, data.labels[: len(logits)].cpu().numpy())
    if catalog.models[key, model_id]["origin"] == "trained":
        return bool(np.allclose(margins, stored, atol=0.01, rtol=0.005))
    return bool(np.allclose(margins, stored, atol=0.25, rtol=0.05))  # others may have used half precision
