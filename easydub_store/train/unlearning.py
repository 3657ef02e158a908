"""`unlearn`: finding the models to start from, deciding which runs are still to do, and running them on devices.

An ensemble is one method. Each model records a fingerprint of the code, the settings, the seed and the start, and a
run that differs from those already under its name is refused.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from easydub_store._base import arrow
from easydub_store._base.arguments import check_amount, check_count
from easydub_store._base.arrays import Floats
from easydub_store._base.messages import StoreError, hint, plural, some, warn
from easydub_store.query.info import ensembles_table
from easydub_store.storage.backends import Location
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import (
    ORACLE,
    PRETRAIN,
    REFERENCES,
    EnsembleKey,
    ModelRow,
    key_of,
    parent_of,
    parent_text,
)
from easydub_store.storage.selection import Side
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.checkpoints import Checkpoints
from easydub_store.train.data import map_tensors, tensors_of
from easydub_store.train.device import Split, choose_devices, device_name
from easydub_store.train.loop import Speed, Trainer
from easydub_store.train.method import NETWORK, TARGETS, Method, WorkMeter
from easydub_store.train.recipe import RESNET9, Recipe
from easydub_store.train.setup import Setup
from easydub_store.train.user_code import digest, private_seed, seeded
from easydub_store.train.workers import SECONDS_BETWEEN_COMMITS, Workload, spread
from easydub_store.write.append import Finished
from easydub_store.write.spool import Spool, deliver_kept
from easydub_store.write.transaction import follow, read_following

N_TARGET_ORACLES = 10


@dataclass(frozen=True)
class UnlearnOptions:
    """The arguments of `Store.unlearn` that say which models to start from, and what to store."""

    forget_set: int
    n_models: int
    epochs: list[int]
    seed: int
    seed_name: str | None
    keep_checkpoints: bool
    replace: bool
    cost: float | None
    start_from: str | None
    from_forget_set: int | None
    checkpoints: Location | None

    def __post_init__(self) -> None:
        check_count("n_models", self.n_models)
        check_count("seed", self.seed, least=0)
        for epoch in self.epochs:
            check_count("epoch", epoch, least=0)
        check_amount("cost", 0 if self.cost is None else self.cost)
        if self.seed_name in REFERENCES:
            raise StoreError(f"With {self.seed_name}'s random numbers, retraining would copy its models. Give another.")


class Run(NamedTuple):
    """One method, from one model. The result keeps that model's id, so that `compare` can pair two methods."""

    name: str
    model_id: int


def unlearn(base: Snapshot, setup: Setup, methods: list[Method], options: UnlearnOptions) -> tuple[Snapshot, pa.Table]:
    """Append the models that are lacking. Returns the latest version, and a row for each of the run's ensembles."""
    is_grid = methods[0].is_in_grid
    if not is_grid and setup.device_name is None and setup.scheduler is None:
        setup = replace(setup, device_name=choose_devices(None)[0])  # here, where it can use the program's variables
    base, setup = read_following(deliver_kept(base), setup.for_store)
    base, plan = read_following(base, partial(Plan, methods, options))
    if not plan.runs:
        subject = f"Each of the {len(methods)} settings" if len(methods) > 1 else methods[0].name
        hint(f"{subject} already has these {options.n_models} models. `replace=True` makes them again.")
        return read_following(follow(base), partial(_summary, plan, Counter()))
    setup.read(partial(plan.check_can_run, setup))

    job = Workload("Unlearning", partial(Unlearner, plan), plan.runs)
    diverged = defaultdict(list)
    with Spool(base, "unlearn", SECONDS_BETWEEN_COMMITS) as spool:
        if options.replace:
            for name in plan.methods:
                spool.replace(name, plan.forget_set)
        for n_done, (run, finished) in enumerate(spread(job, setup, base.backend), 1):
            if not finished:
                diverged[run.name].append(run.model_id)
                continue
            spool.put(*finished)
            minutes = finished[-1].facts["seconds"] * (len(plan.runs) - 1) / 60
            if n_done == 1 and minutes >= 1:
                hint(f"At this pace, the other {len(plan.runs) - 1} would take one device {minutes:.1f} minutes.")

    for name, models in diverged.items():
        report = f"{name} diverged on {len(models)} of {plural(options.n_models, 'model')} ({some(sorted(models))})"
        if not is_grid:
            raise StoreError(f"{report}, which were not appended. Lower its rate, with `replace=True`.")
        has_others = len(models) < options.n_models
        warn(f"{report}. {'Its scores rest on the others, which flatters it.' if has_others else 'It is left out.'}")
    if sum(map(len, diverged.values())) == len(plan.methods) * options.n_models:
        raise StoreError("Every setting of the grid diverged, so nothing was appended. Try lower rates.")
    n_new = Counter(receipt.key for receipt in spool.receipts.values() if receipt.is_new)
    return read_following(follow(base), partial(_summary, plan, n_new))


class Plan:
    """The runs that a store lacks, and all that another process needs to do them."""

    def __init__(self, methods: list[Method], options: UnlearnOptions, base: Snapshot) -> None:
        self.options = options
        self.forget_set = base.check_forget_set(options.forget_set)
        self.methods = {base.spelling(method.name, self.forget_set): method for method in methods}
        self.parent = self._find_parent(base)
        self.checkpoints = Checkpoints(base, self.parent, options.checkpoints)
        model_ids = Side(self.parent, base.model_ids(self.parent)).lowest(options.n_models).model_ids.tolist()
        self.earlier_costs = {model_id: _earlier_cost(base.models[self.parent, model_id]) for model_id in model_ids}
        self.retained = base.sample_ids("retain", self.forget_set)
        self.forgotten = base.sample_ids("forget", self.forget_set)
        if (earlier := self.parent.forget_set) not in (None, self.forget_set):  # hand over only what is new
            self.forgotten = self.forgotten[~base.runs("forget", earlier).has(self.forgotten)]

        stored: dict[str, list[ModelRow]] = defaultdict(list)
        for (key, _), row in base.models.items():
            if key.forget_set == self.forget_set and not options.replace:
                stored[key.method].append(row)
        self.facts = {name: self._shared_facts(base, name, stored[name]) for name in self.methods}
        self.runs = [run for name in self.methods for run in self._runs_left(name, model_ids, stored[name])]

    def _find_parent(self, base: Snapshot) -> EnsembleKey:
        """Find the ensemble to start from: on the same forget set, or else on the largest that is a part of it."""
        start_from, from_forget_set = self.options.start_from, self.options.from_forget_set
        if start_from is None and from_forget_set is not None:
            raise StoreError("`from_forget_set=` is the forget set of `start_from=`. Give that too.")
        if start_from in (None, PRETRAIN):
            return base.find(PRETRAIN, None)
        name = base.check_method(base.spelling(str(start_from), self.forget_set))
        numbers = [number for method, number in base.method_sets() if method == name and number]
        if from_forget_set is not None:
            base.find(name, from_forget_set)
            numbers = [from_forget_set]
        if self.forget_set in numbers and name not in (*self.methods, ORACLE):
            return base.find(name, self.forget_set)
        if numbers == [self.forget_set]:
            raise StoreError(
                f"{name} cannot be the start of its own ensemble, or of one that it scores. Give another `name=`, or "
                "start from `retrain`."
            )
        forgotten = set(base.forget_indices(self.forget_set).tolist())
        if not (parts := [number for number in numbers if set(base.forget_indices(number).tolist()) < forgotten]):
            raise StoreError(
                f"{name} has forgotten forget set {some(numbers)}, and not a part of forget set {self.forget_set}. A "
                "later request is scored against oracles that never saw either, so add a forget set of both with "
                "`add_forget_set()`, and give that. The method is handed only the samples that are new."
            )
        size = max(map(base.forget_set_size, parts))
        if len(largest := [number for number in parts if base.forget_set_size(number) == size]) > 1:
            raise StoreError(f"{name} has models for forget sets {some(largest)}. Choose with `from_forget_set=`.")
        return base.find(name, largest[0])

    def _shared_facts(self, base: Snapshot, name: str, stored: list[ModelRow]) -> ModelRow:
        """Return the `recipe` and `fingerprint` of a method's models. Refuses a run unlike that of the stored ones."""
        method = self.methods[name]
        options = self.options
        sources = [self.parent, base.find(method.targets, self.forget_set)] if method.targets else [self.parent]
        seed_name = None if options.seed_name == name else options.seed_name
        start = digest((int(options.seed), seed_name, [_identity(base, key) for key in sources]))
        digests = method.code_digests()
        n_forget = base.forget_set_size(self.forget_set)

        def difference_from(row: ModelRow) -> str:
            if row["origin"] != "trained":
                return "that were made by other means"
            if of_code := method.difference_from(row, digests, n_forget):
                return of_code
            if start in (row["fingerprint"] or ""):
                return ""
            if (seed := row["seed"] - row["model_id"]) != options.seed:
                return f"from `seed={seed}`"
            if not row["fingerprint"] and self.parent.method == PRETRAIN and seed_name is None:  # as in release 0.1
                return ""
            return "that started from other models, matched other targets, or had another `seed_name=`"

        facts = {"recipe": method.record, "fingerprint": "-".join([*digests, start])}
        for row in stored:
            if difference := difference_from(row):
                fix = "Give these another `name=`, or drop those with `replace=True`."
                raise StoreError(f"{name} already has models {difference}. {fix}")
            facts |= {column: row[column] for column in facts if row[column]}  # so that the ensemble has one of each
        return facts

    def _runs_left(self, name: str, model_ids: list[int], stored: list[ModelRow]) -> list[Run]:
        held = {(row["model_id"], row["epoch"]): row for row in stored}
        last_epoch = self.methods[name].last_epoch
        if last_epoch is None:
            last_epoch = max((row["epoch"] for row in stored), key=lambda epoch: epoch or 0, default=None)
        wanted: list[int | None] = [*self.options.epochs] or [last_epoch]
        without_weights = {model for (model, epoch), row in held.items() if epoch in wanted and not row["checkpoint"]}
        if self.options.keep_checkpoints and without_weights.intersection(model_ids):
            raise StoreError(
                f"{name} already has models whose weights were not kept ({some(sorted(without_weights))}). "
                "Make them again with `replace=True`, or leave out `keep_checkpoints=`."
            )
        return [Run(name, model) for model in model_ids if any((model, epoch) not in held for epoch in wanted)]

    def check_can_run(self, setup: Setup, store: Catalog) -> None:
        """Refuse at once what would fail only after other runs, and warn of what a replacement leaves behind."""
        lacking = sorted({run.model_id for run in self.runs} - self.checkpoints.paths.keys())
        for method in self.methods.values():
            last = method.last_epoch
            if method.is_baseline and last is not None and any(epoch > last for epoch in self.options.epochs):
                raise method.missing_epochs(self.options.epochs, last)
            if method.retrains:
                setup.check_is_as_recorded("they cannot be retrained")
                continue
            if method.trains_oracles:
                setup.check_is_as_recorded("no oracles can be trained. Give logits as `settings={'targets': …}`")
            if method.targets:
                _check_targets(store, method, store.find(method.targets, self.forget_set))
            if lacking:
                again = "" if self.parent.method in REFERENCES else ", or run it with `keep_checkpoints=True`"
                raise StoreError(
                    f"There is no checkpoint of {self.parent} for model {some(lacking)}. Give their folder as "
                    f"`checkpoints=`{again}."
                )
        replaced = {(name, self.forget_set) for name in self.methods if self.options.replace}
        parents = {key.method: parent[0] for (key, _), row in store.models.items() if (parent := parent_of(row))}
        if orphans := [name for name, parent in parents.items() if parent[:2] in replaced]:
            warn(f"{some(orphans)} started from models that are now being replaced. Run it with `replace=True` too.")


def _identity(base: Snapshot, key: EnsembleKey) -> object:
    """Identify an ensemble that a run depends on, in a way that outlasts its being renamed."""
    if key.method == PRETRAIN:
        return PRETRAIN
    fingerprint = base.models[key, int(base.model_ids(key)[0])]["fingerprint"]
    return fingerprint or key.method, key.epoch, base.forget_set_size(key.forget_set or 0)


def _earlier_cost(parent: ModelRow) -> float | None:
    """Return what was spent on a model since pretraining. Release 0.1's costs are in another unit, and so unknown."""
    if parent["method"] in REFERENCES:
        return float(parent["method"] == ORACLE)
    return parent["cost"] if parent["cost_basis"] or parent["origin"] != "trained" else None


def _check_targets(store: Catalog, method: Method, key: EnsembleKey) -> None:
    if key.method == ORACLE:
        raise StoreError(
            f"{method.name} would be scored against the very oracles that it matches. Leave out {TARGETS}, or "
            "add other oracles' logits under a name of their own."
        )
    if not len(store.model_ids(key, "logits")) or not {"retain", "forget"} <= set(store.splits(key)):
        raise StoreError(f"{key} has no logits on the whole training set to match. Add them with `add()`.")


def _summary(plan: Plan, n_new: Counter[EnsembleKey], latest: Snapshot) -> pa.Table:
    """Return the rows of `info` for the run's ensembles, with what it added, what they started from, and their cost."""
    info = ensembles_table(latest)
    rows = [row for row in info.to_pylist() if row["method"] in plan.methods and row["forget_set"] == plan.forget_set]
    for row in rows:
        key = key_of(row)
        models = [latest.models[key, model] for model in latest.model_ids(key).tolist()]
        costs = [model["cost"] for model in models if model["cost_basis"]]
        parent = latest.parent(key)
        row |= {"n_new": n_new[key], "parent": parent and str(parent), "cost": np.mean(costs) if costs else None}
    added = [("n_new", pa.int64()), ("parent", pa.string()), ("cost", pa.float64())]
    return arrow.from_rows(rows, pa.schema([*info.schema, *added]))


class Stage(NamedTuple):
    """A model after one epoch of its method, with what the method has spent so far."""

    epoch: int | None
    model: nn.Module
    cost: float | None  # relative to retraining
    seconds: float


class Unlearner:
    """Does a plan's runs on one device."""

    def __init__(self, plan: Plan, setup: Setup) -> None:
        self._plan = plan
        self._options = plan.options
        self._setup = setup
        self._data = setup.on_device
        self._targets: dict[str | None, Tensor] = {}
        setup.check_is_the_stores_network()

    def forecast(self, n_tasks: int) -> str:
        plan = self._plan
        what = f"Unlearning {plural(n_tasks, 'model')} on {device_name(self._data.device)}"
        if plan.parent.method == PRETRAIN:
            return f"{what}."
        return f"{what}, starting from {plan.parent}, with {plural(len(plan.forgotten), 'sample')} to forget."

    def run(self, run: Run, after_run: Callable[[], None] = lambda: None) -> tuple[Run, list[Finished]]:
        """Return the model at each epoch that is kept, or none at all if it diverges."""
        wanted = self._options.epochs
        kept = []
        stage = None
        with closing(self._stages(run)) as stages:
            for stage in stages:
                if stage.epoch in wanted:
                    kept.append(self._finish(run, stage))
                    if len(kept) == len(wanted):
                        break
        if stage and not wanted:
            kept.append(self._finish(run, stage))
        if not kept or len(kept) < len(wanted):
            raise self._plan.methods[run.name].missing_epochs(wanted, stage.epoch if stage else None)
        after_run()
        return run, [model for model in kept if model] if all(kept) else []

    def _stages(self, run: Run) -> Generator[Stage, None, None]:
        plan = self._plan
        setup = self._setup
        method = plan.methods[run.name]
        seed = self._private_seed(self._options.seed_name or run.name, run.model_id)
        if method.retrains:
            start = time.perf_counter()
            yield Stage(setup.recipe.epochs - 1, self._retrained(seed), 1.0, time.perf_counter() - start)
            return
        model = plan.checkpoints.load(run.model_id, setup.network).to(setup.device)
        if not setup.gives_stored_margins(model, plan.parent, run.model_id):
            parent = plan.parent.method
            warn(f"A checkpoint does not give its {parent} model's stored margins. Check `checkpoints=` and `data=`.")
        supplied: dict[str, Any] = {}
        if NETWORK in method.needs:
            supplied[NETWORK] = lambda: setup.network.untrained(model, torch.default_generator).to(setup.device)
        if TARGETS in method.needs:
            supplied[TARGETS] = self._target_logits(method.targets)
        retraining = self._work_of_retraining(model)
        oracles = N_TARGET_ORACLES if method.trains_oracles else 0
        retain, forget = Split(self._data, plan.retained), Split(self._data, plan.forgotten)
        start = time.perf_counter()
        with seeded(seed):
            for epoch, current, work in method.run(model.train(), retain, forget, supplied):
                cost = oracles + work / retraining if retraining else None
                yield Stage(epoch, current, cost, time.perf_counter() - start)

    def _finish(self, run: Run, stage: Stage) -> Finished | None:
        plan, options = self._plan, self._options
        facts = plan.facts[run.name] | {"seed": options.seed + run.model_id, "seconds": stage.seconds}
        if options.start_from or not plan.methods[run.name].retrains:  # which has a parent only in a later request
            facts["parent"] = parent_text(plan.parent, run.model_id)
        cost = stage.cost
        basis = "work"
        if options.cost is not None:  # which is that of the last epoch kept, and is shared evenly among the epochs
            share = ((stage.epoch or 0) + 1) / (max(options.epochs) + 1) if options.epochs else 1
            cost = share * options.cost
            basis = "given"
        if cost is not None and (earlier := plan.earlier_costs[run.model_id]) is not None:
            facts |= {"cost": earlier + cost, "cost_basis": basis}
        key = EnsembleKey(run.name, plan.forget_set, stage.epoch)
        finished = self._data.finish(stage.model, key, facts, options.keep_checkpoints)
        return finished and finished._replace(model_id=run.model_id)

    def _private_seed(self, name: str, number: int) -> int:
        return private_seed(int(self._options.seed) + number, EnsembleKey(name, self._plan.forget_set, None))

    def _work_of_retraining(self, model: nn.Module) -> float:
        """Return what a WorkMeter would count for one oracle, or 0 where the number of epochs is not known."""
        setup = self._setup
        meter = WorkMeter()
        recipe = setup.recorded or (Recipe() if setup.network.name == RESNET9 else None)
        inputs = map_tensors(lambda tensor: tensor.to(setup.device, copy=True), setup.data.first_inputs)
        with torch.enable_grad(), meter.counting():
            model.eval()(setup.network.arrange(inputs))
        per_sample = meter.if_differentiated / len(tensors_of(inputs)[0])
        return per_sample * recipe.epochs * len(self._plan.retained) if recipe else 0

    @cached_property
    def _trainer(self) -> Trainer:
        trainer = Trainer(self._setup, Speed())
        trainer.warm_up(self._plan.retained)
        return trainer

    def _retrained(self, seed: int) -> nn.Module:
        return self._setup.network.load(self._trainer.train(self._plan.retained, [seed])[0])

    def _target_logits(self, stored: str | None) -> Tensor:
        """Return the mean logits of a stored method, or of oracles trained here, which enter no store or score."""

        def read(catalog: Catalog) -> Floats:
            key = catalog.find(str(stored), self._plan.forget_set)
            model_ids = catalog.model_ids(key, "logits")[:N_TARGET_ORACLES]
            return catalog.read(key, "logits", model_ids, np.arange(catalog.dataset.n_train))

        if stored not in self._targets:
            if stored is None:
                hint(f"Training {N_TARGET_ORACLES} oracles to match. That makes this a ceiling, not a usable method.")
                seeds = [self._private_seed(f"{ORACLE} {TARGETS}", number) for number in range(N_TARGET_ORACLES)]
                logits = np.array([self._data.logits(self._retrained(seed)) for seed in seeds])
            else:
                logits = self._setup.read(read)
            self._targets[stored] = torch.tensor(logits.mean(axis=0), device=self._data.device)
        return self._targets[stored]
