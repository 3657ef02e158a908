"""A finished model: its values on every sample, its record, and its way into the store."""

import io
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from easydub_store._base.arrays import Floats, as_float32
from easydub_store.metrics.margins import margins_for
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import EnsembleKey, ModelRow
from easydub_store.storage.manifest import Content, new_id
from easydub_store.train.device import DeviceData, device_name
from easydub_store.train.resnet9 import State
from easydub_store.write.draft import Draft
from easydub_store.write.transaction import write_models


class Outcome(NamedTuple):
    margins: Floats
    logits: Floats
    facts: ModelRow


def evaluate(data: DeviceData, model: nn.Module) -> Outcome | None:
    """None if the model has diverged."""
    logits, labels = data.logits(model), data.labels.cpu().numpy()
    if not np.isfinite(logits).all():
        return None
    is_right = logits.argmax(axis=1) == labels
    facts = {
        "accuracy": float(is_right[data.n_train :].mean()) if len(labels) > data.n_train else None,
        "device": device_name(data.device),
        "versions": f"easydub-store {version('easydub-store')}, torch {torch.__version__}",
    }
    return Outcome(as_float32(margins_for(logits, labels)), logits, facts)


def append_outcome(draft: Draft, key: EnsembleKey, model_id: int, outcome: Outcome, facts: ModelRow) -> None:
    writer = draft.once(key, lambda: write_models(draft, key, "trained", outcome.margins[None], outcome.logits[None]))
    draft.describe(n_classes=outcome.logits.shape[1])
    draft.add_segment(writer.finish([model_id]), lambda _: outcome.facts | facts)


def save_checkpoint(backend: Backend, state: State) -> ModelRow:
    """Returns its columns for the `models` table."""
    path, file = f"checkpoints/{new_id()}.pt", io.BytesIO()
    torch.save(state, file)
    backend.write(path, file.getbuffer())
    content = Content.of(file.getbuffer())
    return {"checkpoint": path, "checkpoint_size": content.size, "checkpoint_sha256": content.sha256}
