"""Training seeds on one device. Any number of these may work for one store."""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from easydub_store._base.arrays import Floats
from easydub_store._base.wording import plural
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.checkpoints import check_is_the_stores
from easydub_store.train.device import device_name
from easydub_store.train.loop import Speed, Trainer
from easydub_store.train.outcome import evaluate
from easydub_store.train.seeds import private_seed
from easydub_store.train.setup import Setup
from easydub_store.train.states import State
from easydub_store.write.finished import Finished
from easydub_store.write.transaction import latest_for_writing


@dataclass(frozen=True)
class Order:
    """All that another process needs to train for an ensemble."""

    backend: Backend
    key: EnsembleKey
    setup: Setup
    speed: Speed


def seeds_in(snapshot: Snapshot, key: EnsembleKey) -> dict[int, int]:
    """Model ids by seed."""
    rows = snapshot.models.items()
    return {row["seed"]: model for (its_key, model), row in rows if its_key == key and row["seed"] is not None}


class SeedWorker:
    def __init__(self, order: Order, device: str) -> None:
        self._order = order
        snapshot = latest_for_writing(order.backend)
        self._data = order.setup.on(device)
        if order.setup.recipe == order.setup.known_recipe:
            check_is_the_stores(snapshot, order.setup, self._data)
        self._sample_ids = snapshot.sample_ids("retain" if order.key.forget_set else "train", order.key.forget_set)
        self._trainer = Trainer(order.setup, self._data, order.speed)
        self._seconds_per_run = self._trainer.warm_up(self._sample_ids)

    def forecast(self, n_tasks: int) -> str:
        duration = _duration(max(1, round(self._seconds_per_run * n_tasks)))
        precision = "float16" if self._trainer.is_half else "float32"
        mode = "compiled" if self._trainer.is_compiled else "not compiled"
        device = device_name(self._data.device)
        return f"Training {self._order.key} on {device} ({precision}, {mode}): about {duration}."

    def run(self, task: list[int], after_step: Callable[[], None]) -> dict[int, Finished | None]:
        """At most one group of seeds. None stands for a model that diverged."""
        key = self._order.key
        done = seeds_in(latest_for_writing(self._order.backend), key)  # another job may have got there first
        if not (seeds := [seed for seed in task if seed not in done]):
            return {}
        start = time.perf_counter()
        states = self._trainer.train(self._sample_ids, [private_seed(seed, key) for seed in seeds], after_step)
        seconds = (time.perf_counter() - start) / len(seeds)
        return {seed: self._finish(seed, state, seconds) for seed, state in zip(seeds, states, strict=True)}

    def _finish(self, seed: int, state: State, seconds: float) -> Finished | None:
        setup = self._order.setup
        facts = {"seed": seed, "recipe": setup.recipe.text, "seconds": seconds, "cost": 1.0}
        outcome = evaluate(self._data, setup.network.load(state), facts)
        if outcome is None or _has_collapsed(outcome.logits[self._sample_ids]):
            return None
        checkpoint = io.BytesIO()
        torch.save(state, checkpoint)
        return Finished(self._order.key, *outcome, checkpoint=checkpoint.getvalue())


def _has_collapsed(logits: Floats) -> bool:
    """A network can also diverge to finite weights: all of its units die, and every sample gets the same logits."""
    return bool(len(logits) > 1 and np.ptp(logits, axis=0).max() <= 1e-4)


def _duration(seconds: int) -> str:
    if seconds > 2 * 3600:
        return f"{seconds / 3600:.0f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds > 2 * 60 else plural(seconds, "second")
