"""`unlearn`: run a method from each pretrain checkpoint, and append the chosen epochs."""

import inspect
import json
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

from easydub_store._base.errors import StoreError
from easydub_store._base.notices import hint, progress, warn
from easydub_store._base.wording import some
from easydub_store.metrics.margins import margins_for
from easydub_store.storage.backends import Location
from easydub_store.storage.keys import PRETRAIN, EnsembleKey
from easydub_store.storage.selection import Side
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.benchmark import store_recipe
from easydub_store.train.checkpoints import Checkpoints
from easydub_store.train.chosen_method import RETRAIN, Method
from easydub_store.train.cifar import images_for
from easydub_store.train.device import DeviceData, choose_devices
from easydub_store.train.loop import Speed, Trainer
from easydub_store.train.methods import COST_PER_IMAGE, Samples
from easydub_store.train.outcome import Outcome, append_outcome, evaluate
from easydub_store.train.recipe import Recipe, private_seed
from easydub_store.train.resnet9 import from_state
from easydub_store.write.draft import Draft
from easydub_store.write.transaction import latest_for_writing, update

Stage = tuple[int | None, nn.Module, float]  # an epoch, the model after it, and the cost so far


def unlearn(
    base: Snapshot,
    method: Method,
    forget_set: int,
    n_models: int,
    epochs: list[int],
    seed: int,
    data: Location | None,
    checkpoints: Location | None,
    device: str | None,
) -> Snapshot:
    """Each model keeps its pretrain model's id, so that a paired `compare` can match two methods."""
    pretrain, recipe = base.find(PRETRAIN, None), store_recipe(base)
    if method.function is None and recipe is None:
        raise StoreError(f"{base.where} does not record how its models were trained, so they cannot be retrained.")
    facts = {"method": getattr(method.function, "__name__", RETRAIN), **method.settings}
    text = json.dumps(facts, sort_keys=True, default=repr)
    family = [row for row in base.models.values() if (row["method"], row["forget_set"]) == (method.name, forget_set)]
    if other := next((row for row in family if row["recipe"] != text), None):
        raise StoreError(
            f"{method.name} already has models made by {other['recipe'] or 'other means'}, not {text}. "
            "Give these another `name=`."
        )
    held = {(row["model_id"], row["epoch"]) for row in family}
    wanted: list[int | None] = [*epochs] or [_last_epoch(method, recipe, [row["epoch"] for row in family])]
    model_ids = Side(pretrain, base.model_ids(pretrain)).lowest(n_models).model_ids.tolist()
    if not (left := [model for model in model_ids if any((model, epoch) not in held for epoch in wanted)]):
        hint(f"{method.name} already has these {n_models} models.")
        return base

    source = Checkpoints(base, pretrain, checkpoints)
    source.check(left if method.function else [])
    images = DeviceData(images_for(base, data), choose_devices(device)[0])
    runner = _Runner(base, method, forget_set, recipe or Recipe(), source, images)
    diverged = []
    with progress("Unlearning", len(left)) as advance:
        for model_id in left:
            start = time.perf_counter()
            outcomes = runner.outcomes(model_id, seed + model_id, epochs)
            if outcomes is None:
                diverged.append(model_id)
            else:
                update(base.backend, "unlearn", partial(_append, method.name, forget_set, model_id, text, outcomes))
            if model_id == left[0] and len(left) > 1:
                minutes = (time.perf_counter() - start) * (len(left) - 1) / 60
                hint(f"The other {len(left) - 1} models will take about {minutes:.1f} minutes.")
            advance(1)
    if diverged:
        raise StoreError(
            f"{method.name} diverged on models {some(diverged)}, which were not appended. Lower its rate, "
            "under a new `name=`."
        )
    return latest_for_writing(base.backend)


def _last_epoch(method: Method, recipe: Recipe | None, stored: list[int | None]) -> int | None:
    """As far as it can be known without running the method."""
    if isinstance(method.settings.get("epochs"), int) and inspect.isgeneratorfunction(method.function):
        return method.settings["epochs"] - 1
    if stored:
        return max(stored, key=lambda epoch: epoch or 0)
    return recipe.epochs - 1 if recipe and method.function is None else None


class _Runner:
    def __init__(
        self, base: Snapshot, method: Method, forget_set: int, recipe: Recipe, source: Checkpoints, data: DeviceData
    ) -> None:
        self._base, self._method, self._recipe, self._source, self._data = base, method, recipe, source, data
        self._key = EnsembleKey(method.name, forget_set, None)
        self._ids = {split: base.sample_ids(split, forget_set) for split in ("retain", "forget")}
        self._trainer: Trainer | None = None

    def outcomes(self, model_id: int, seed: int, epochs: list[int]) -> dict[int | None, Outcome] | None:
        """At the given epochs, or else at the last. None if the model diverges."""
        outcomes: dict[int | None, Outcome | None] = {}

        def keep(epoch: int | None, model: nn.Module, cost: float) -> None:
            seconds, outcome = time.perf_counter() - start, evaluate(self._data, model)
            facts = {"seed": seed, "cost": cost, "seconds": seconds}
            outcomes[epoch] = outcome._replace(facts=outcome.facts | facts) if outcome else None

        with torch.random.fork_rng([self._data.device] if self._data.device.type == "cuda" else []):
            start, stage = time.perf_counter(), None
            for stage in self._stages(model_id, private_seed(seed, self._key)):
                if stage[0] in epochs:
                    keep(*stage)
                    if stage[0] == max(epochs):
                        break
            if stage and not epochs:
                keep(*stage)
        if stage is None or not outcomes.keys() >= set(epochs):
            reached = "has no epochs" if stage is None or stage[0] is None else f"ends at epoch {stage[0]}"
            raise StoreError(
                f"{self._method.name} {reached}, so {some(epochs)} cannot all be kept. Epochs count from 0."
            )
        return {epoch: outcome for epoch, outcome in outcomes.items() if outcome} if all(outcomes.values()) else None

    def _stages(self, model_id: int, seed: int) -> Iterator[Stage]:
        function, retained = self._method.function, self._ids["retain"]
        if function is None:
            if self._trainer is None:
                self._trainer = Trainer(self._data, self._recipe, self._base.dataset.n_classes or 10, Speed())
                self._trainer.warm_up(retained)
            yield self._recipe.epochs - 1, from_state(self._trainer.train(retained, [seed])[0]), 1.0
            return
        model = self._source.load(model_id).to(self._data.device)
        self._check_origin(model, model_id)
        splits = [Samples(self._data, ids) for ids in self._ids.values()]
        per_image = COST_PER_IMAGE.get(function, 1) / (self._recipe.epochs * len(retained))
        torch.manual_seed(seed)
        result = function(model.train(), *splits, **self._method.settings)
        for epoch, current in enumerate(result) if inspect.isgenerator(result) else [(None, result)]:
            cost = per_image * sum(split.n_served for split in splits)
            yield epoch, current if isinstance(current, nn.Module) else model, cost

    def _check_origin(self, model: nn.Module, model_id: int) -> None:
        logits, pretrain = self._data.logits(model, n_samples=100), self._base.find(PRETRAIN, None)
        [stored] = self._base.read(pretrain, "margins", np.array([model_id]), np.arange(len(logits)))
        margins = margins_for(logits, self._data.labels[: len(logits)].cpu().numpy())
        if not np.allclose(margins, stored, atol=0.25, rtol=0.05):
            warn("A checkpoint does not give its pretrain model's stored margins. Check `checkpoints=` and `data=`.")


def _append(
    name: str, forget_set: int, model_id: int, recipe: str, outcomes: dict[int | None, Outcome], draft: Draft
) -> None:
    for epoch, outcome in outcomes.items():
        key = EnsembleKey(name, forget_set, epoch)
        if model_id not in draft.base.model_ids(key):
            append_outcome(draft, key, model_id, outcome, {"recipe": recipe})
