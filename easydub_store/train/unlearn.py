"""`unlearn`: which settings and models are still to do, appending them, and reporting those that diverge."""

import inspect
from collections import defaultdict
from functools import partial
from typing import Any

from easydub_store._base.errors import StoreError
from easydub_store._base.notices import hint, warn
from easydub_store._base.wording import plural, some
from easydub_store.storage.keys import ORACLE, PRETRAIN
from easydub_store.storage.selection import Side
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.checkpoints import Checkpoints
from easydub_store.train.chosen_method import TARGETS, Method
from easydub_store.train.device import choose_devices
from easydub_store.train.methods import METHODS
from easydub_store.train.outcome import SECONDS_BETWEEN_COMMITS
from easydub_store.train.runner import Attempt, Runner, Sweep
from easydub_store.train.spread import DeviceJob, spread
from easydub_store.write.outbox import Outbox
from easydub_store.write.transaction import latest_for_writing


def unlearn(sweep: Sweep, n_models: int, is_grid: bool, device: str | None, scheduler: Any) -> Snapshot:
    """Each model keeps its pretrain model's id, so that a paired `compare` can match two methods."""
    base, methods = sweep.base, sweep.methods
    pretrain = base.find(PRETRAIN, None)
    model_ids = Side(pretrain, base.model_ids(pretrain)).lowest(n_models).model_ids.tolist()
    tasks = [Attempt(k, model) for k, method in enumerate(methods) for model in _models_left(sweep, method, model_ids)]
    if not tasks:
        subject = f"Each of the {len(methods)} settings" if len(methods) > 1 else methods[0].name
        hint(f"{subject} already has these {n_models} models.")
        return base
    for method in methods:
        _check_can_run(sweep, method)
    if methods[0].function:
        Checkpoints(base, pretrain, sweep.checkpoints).check(sorted({task.model_id for task in tasks}))
    if scheduler is None:
        sweep.setup.check()  # so that several devices do not each download the data
    if device is None and scheduler is None and not is_grid:
        device = choose_devices(None)[0]  # one method stays in this process, where it can use the program's variables

    diverged = _append(sweep, tasks, device, scheduler)
    for name, models in diverged.items():
        report = f"{name} diverged on {len(models)} of {plural(n_models, 'model')} ({some(sorted(models))})"
        if not is_grid:
            raise StoreError(f"{report}, which were not appended. Lower its rate, under a new `name=`.")
        rest = "Its scores rest on the others, which flatters it." if len(models) < n_models else "It is left out."
        warn(f"{report}. {rest}")
    if sum(map(len, diverged.values())) == len(methods) * n_models:
        raise StoreError("Every setting of the grid diverged, so nothing was appended. Try lower rates.")
    return latest_for_writing(base.backend)


def _append(sweep: Sweep, tasks: list[Attempt], device: str | None, scheduler: Any) -> dict[str, list[int]]:
    """Returns the models that diverged, by method."""
    backend, diverged = sweep.base.backend, defaultdict(list)
    job = DeviceJob("Unlearning", partial(Runner, sweep), tasks)
    with Outbox(backend, "unlearn", SECONDS_BETWEEN_COMMITS) as outbox:
        for n_done, (task, finished) in enumerate(spread(job, backend, device, scheduler), 1):
            if finished is None:
                diverged[sweep.methods[task.method].name].append(task.model_id)
            else:
                outbox.put(*finished)
                if n_done == 1 and (minutes := finished[-1].facts["seconds"] * (len(tasks) - 1) / 60) >= 1:
                    hint(f"At this pace, the other {len(tasks) - 1} would take one device {minutes:.1f} minutes.")
    return diverged


def _models_left(sweep: Sweep, method: Method, model_ids: list[int]) -> list[int]:
    family = [row for (key, _), row in sweep.base.models.items() if key[:2] == (method.name, sweep.forget_set)]
    if other := next((row for row in family if row["recipe"] != method.text), None):
        raise StoreError(
            f"{method.name} already has models made by {other['recipe'] or 'other means'}, not {method.text}. "
            "Give these another `name=`, or use `grid=`, which puts the settings in the name."
        )
    held = {(row["model_id"], row["epoch"]) for row in family}
    wanted: list[int | None] = [*sweep.epochs] or [_last_epoch(method, [row["epoch"] for row in family])]
    return [model for model in model_ids if any((model, epoch) not in held for epoch in wanted)]


def _last_epoch(method: Method, stored: list[int | None]) -> int | None:
    """As far as it can be known without running the method."""
    if isinstance(method.settings.get("epochs"), int) and inspect.isgeneratorfunction(method.function):
        return method.settings["epochs"] - 1
    return max(stored, key=lambda epoch: epoch or 0, default=None)


def _check_can_run(sweep: Sweep, method: Method) -> None:
    n_epochs = method.settings.get("epochs") if method.function in METHODS.values() else None
    if n_epochs and any(epoch >= n_epochs for epoch in sweep.epochs):
        raise method.lacks(sweep.epochs, n_epochs - 1)
    if method.function is None:
        sweep.setup.check_is_as_recorded("they cannot be retrained")
    elif method.trains_oracles:
        sweep.setup.check_is_as_recorded("no oracles can be trained to match. Give logits as `settings={'targets': …}`")
    elif TARGETS in method.needs:
        key = sweep.base.find(method.settings[TARGETS], sweep.forget_set)
        if key.method == ORACLE:
            raise StoreError(
                f"{method.name} would be scored against the very oracles that it matches. Leave out {TARGETS}, or "
                "add other oracles' logits under a name of their own."
            )
        if not len(sweep.base.model_ids(key, "logits")) or not {"retain", "forget"} <= set(sweep.base.splits(key)):
            raise StoreError(f"{key} has no logits on the whole training set to match. Add them with `add()`.")
