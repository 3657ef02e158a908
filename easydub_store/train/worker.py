"""Training seeds on one device and committing each model as it finishes. Any number of these may share a store."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np

from easydub_store._base.notices import hint, warn
from easydub_store.storage.backends import Location
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.cifar import images_for
from easydub_store.train.device import DeviceData, choose_devices, device_name
from easydub_store.train.loop import Speed, Trainer
from easydub_store.train.outcome import Outcome, append_outcome, evaluate, save_checkpoint
from easydub_store.train.recipe import Recipe, private_seed
from easydub_store.train.resnet9 import State, from_state
from easydub_store.write.draft import Draft
from easydub_store.write.transaction import latest_for_writing, update


@dataclass(frozen=True)
class Order:
    """All that another process needs to train for an ensemble."""

    backend: Backend
    key: EnsembleKey
    recipe: Recipe
    data: Location | None
    speed: Speed
    token: str  # tells one run's orders from another's


def seeds_in(snapshot: Snapshot, key: EnsembleKey) -> dict[int, int]:
    """Model ids by seed."""
    rows = snapshot.models.items()
    return {row["seed"]: model for (its_key, model), row in rows if its_key == key and row["seed"] is not None}


class Worker:
    def __init__(self, order: Order, device: str | None) -> None:
        self._order = order
        snapshot = latest_for_writing(order.backend)
        images = images_for(snapshot, order.data)
        self._data = DeviceData(images, choose_devices(device)[0])
        self._sample_ids = snapshot.sample_ids("retain" if order.key.forget_set else "train", order.key.forget_set)
        n_classes = snapshot.dataset.n_classes or len(snapshot.dataset.class_names) or int(images.labels.max()) + 1
        self._trainer = Trainer(self._data, order.recipe, n_classes, order.speed)
        self._seconds_per_run = self._trainer.warm_up(self._sample_ids)

    def announce(self, n_seeds: int) -> None:
        seconds = max(1, round(self._seconds_per_run * ceil(n_seeds / self._order.speed.group)))
        precision = "float16" if self._trainer.is_half else "float32"
        mode = "compiled" if self._trainer.is_compiled else "not compiled"
        device = device_name(self._data.device)
        hint(f"Training {n_seeds} of {self._order.key} on {device} ({precision}, {mode}): about {_duration(seconds)}.")

    def run(self, seeds: list[int], after_epoch: Callable[[], None] = lambda: None) -> list[int]:
        """At most one group of seeds. Returns those whose models diverged."""
        key = self._order.key
        done = seeds_in(latest_for_writing(self._order.backend), key)  # another job may have got there first
        if not (seeds := [seed for seed in seeds if seed not in done]):
            return []
        start = time.perf_counter()
        states = self._trainer.train(self._sample_ids, [private_seed(seed, key) for seed in seeds], after_epoch)
        seconds, diverged = (time.perf_counter() - start) / len(seeds), []
        for seed, state in zip(seeds, states, strict=True):
            outcome = evaluate(self._data, from_state(state))
            if outcome is None or not self._has_learnt(outcome):
                diverged.append(seed)
            else:
                self._commit(seed, state, outcome, seconds)
        return diverged

    def _has_learnt(self, outcome: Outcome) -> bool:
        """A network can also diverge to finite weights: all of its units die, and every image gets the same logits."""
        return bool(len(self._sample_ids) < 2 or np.ptp(outcome.logits[self._sample_ids], axis=0).max() > 1e-4)

    def _commit(self, seed: int, state: State, outcome: Outcome, seconds: float) -> None:
        backend, key, recipe = self._order.backend, self._order.key, self._order.recipe
        facts = {"seed": seed, "recipe": recipe.text, "seconds": seconds, "cost": 1.0}

        def change(draft: Draft) -> bool:
            if seed in seeds_in(draft.base, key):
                return False
            checkpoint = draft.once("checkpoint", lambda: save_checkpoint(backend, state))
            append_outcome(draft, key, draft.next_model_id(key), outcome, facts | checkpoint)
            return True

        if not update(backend, "train", change)[1]:
            warn(f"Another job trained seed {seed} at the same time. Give each job its own range of seeds.")


def _duration(seconds: int) -> str:
    if seconds > 2 * 3600:
        return f"{seconds / 3600:.0f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds > 2 * 60 else f"{seconds} seconds"


_resident: dict[str, Worker] = {}
_busy = threading.Lock()


def resident_worker(order: Order, device: str | None) -> Worker:
    """A helper process keeps its data and its compiled network from one task to the next."""
    if order.token not in _resident:
        _resident.clear()
        _resident[order.token] = Worker(order, device)
    return _resident[order.token]


def run_in_resident_worker(order: Order, seeds: list[int], device: str | None) -> list[int]:
    with _busy:
        return resident_worker(order, device).run(seeds)
