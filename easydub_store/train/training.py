"""`train`: starting a store, refusing to mix recipes, training the seeds that are lacking, and testing the result."""

import json
import random
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from easydub_store._base.arguments import check_count
from easydub_store._base.messages import StoreError, hint, logger, plural, some, warn
from easydub_store.query.compare import PermutationTest, permutation_rows
from easydub_store.query.request import Request
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey
from easydub_store.storage.manifest import Dataset
from easydub_store.storage.selection import Side
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.cifar import CifarFiles
from easydub_store.train.device import device_name
from easydub_store.train.loop import Speed, Trainer
from easydub_store.train.networks import State
from easydub_store.train.recipe import Recipe, has_references, recorded_recipe
from easydub_store.train.setup import Setup
from easydub_store.train.user_code import private_seed
from easydub_store.train.workers import SECONDS_BETWEEN_COMMITS, Workload, spread
from easydub_store.write.append import Finished
from easydub_store.write.spool import NOT_TAKEN, Spool, deliver_kept
from easydub_store.write.transaction import Transaction, create, follow, latest_for_writing, read_following, update

_FEWEST_TO_TEST = 5
_TEST = PermutationTest(permutations=199, statistic="mean")
_LEVEL = 0.015  # for each of three splits
_MIXING = (
    "{} has models of another recipe ({}), and mixing them would distort every score. "
    "Train as they were trained, start a new store, or insist with `mix_recipes=True`."
)


@dataclass(frozen=True)
class TrainOptions:
    """The arguments of `train_models` that say which models to train, and how fast."""

    forget_set: int | None
    n_models: int
    seed: int | None
    mix_recipes: bool
    speed: Speed

    def __post_init__(self) -> None:
        check_count("n_models", self.n_models)
        check_count("seed", self.seed, least=0)
        if (self.seed or 0) + self.n_models >= 2**63:
            raise StoreError(f"seed is {self.seed}, but seeds must be below 2**63.")


def train(backend: Backend, setup: Setup, options: TrainOptions) -> Snapshot:
    """Append the models that are lacking, and return the latest version."""
    base = None if Snapshot.open_for_writing(backend) else _start_store(backend, setup, options)
    if base is None:
        base, setup = read_following(deliver_kept(latest_for_writing(backend)), setup.for_store)
        options.speed.check_suits(setup)
    base, key = read_following(base, partial(_ensemble_to_join, setup, options))
    if was_empty := not has_references(base):
        base = update(base, "train", partial(_record_recipe, setup))[0]

    if (first := options.seed) is None:
        first = random.SystemRandom().randrange(10**9, 10**12)
        logger.warning(f"Drew fresh seeds. To resume, run the same again with `seed={first}`.")
    seeds = range(first, first + options.n_models)
    base, done = read_following(base, partial(_model_ids_by_seed, key))
    if not (left := [seed for seed in seeds if seed not in done]):
        hint(f"{key} already has seeds {seeds[0]} to {seeds[-1]}.")
        return base
    if setup.network.starts_alike:
        warn(
            f"{setup.network.name} gives every model the same first weights, so they will differ less than retrained "
            "models do. Unless those are pretrained weights, take the fixed seed out of it."
        )

    groups = [left[start : start + options.speed.group] for start in range(0, len(left), options.speed.group)]
    job = Workload("Training epochs", partial(SeedWorker, base, key, options), groups, setup.recipe.epochs)
    diverged = []
    with Spool(base, "train", SECONDS_BETWEEN_COMMITS) as spool:
        for models in spread(job, setup, backend):
            if finished := [model for model in models.values() if model]:
                spool.put(*finished)
            if was_empty and not options.mix_recipes:
                _withdraw_if_mixed(spool, key, setup.recipe, len(left))
            diverged += [seed for seed, model in models.items() if model is None]
    if diverged:
        raise StoreError(
            f"The models of seeds {some(sorted(diverged))} diverged, and were not appended; any others were. "
            "Use other seeds, `precision='float32'`, or in a new store a lower `recipe={'learning_rate': …}`."
        )
    return read_following(follow(base), partial(_test_against_existing, key, seeds))[0]


def _start_store(backend: Backend, setup: Setup, options: TrainOptions) -> Snapshot | None:
    """Make a new store for this data and recipe. Returns None if another job made it first."""
    if options.forget_set is not None:
        raise StoreError(
            f"{backend.where()} is new and has no forget sets. Begin with `forget_set=None`, then `add_forget_set()`."
        )
    check_count("n_train", setup.sizes[0])
    check_count("n_val", setup.sizes[1])
    options.speed.check_suits(setup)
    data = setup.data
    facts = _dataset_facts(setup)
    if isinstance(data, CifarFiles) and not data.is_cifar:
        warn(f"{data.where} is not CIFAR-10 in its original order, so published forget sets do not apply to it.")
    dataset = Dataset(data.name, data.n_train, data.n_val, class_names=data.class_names, **facts)
    return create(backend, dataset, "train", lambda transaction: transaction.set_labels(data.labels))


def _dataset_facts(setup: Setup) -> dict[str, Any]:
    setup.check()
    return {"n_classes": setup.n_classes, "architecture": setup.recipe.architecture, "recipe": setup.recipe.facts}


def _record_recipe(setup: Setup, transaction: Transaction) -> None:
    """Give a store with no models yet its recipe, and any labels that it lacks."""
    if has_references(transaction.base):  # another job's, since this one looked
        return
    if not transaction.dataset.recipe or Recipe.of(transaction.dataset.recipe) != setup.recipe:
        transaction.describe(**_dataset_facts(setup))
    if transaction.dataset.n_labelled < transaction.dataset.n_samples:
        transaction.set_labels(setup.data.labels)


def _ensemble_to_join(setup: Setup, options: TrainOptions, base: Snapshot) -> EnsembleKey:
    """Choose the new models' ensemble, and refuse models that do not belong with those that are there."""
    recipe = setup.recipe
    forget_set = None if options.forget_set is None else base.check_forget_set(options.forget_set)
    key = EnsembleKey(PRETRAIN if forget_set is None else ORACLE, forget_set, recipe.epochs - 1)
    if (differences := _differences(key, recipe, base)) and not options.mix_recipes:
        raise StoreError(_MIXING.format(base.where, differences))
    last_epoch = (base.epochs(key.method, forget_set) or [key.epoch])[-1]
    if last_epoch is not None and recipe.epochs > last_epoch + 1:  # scores use the last epoch
        raise StoreError(
            f"Models of {recipe.epochs} epochs would take the place of {key._replace(epoch=last_epoch)} in every "
            f"score. Train for `epochs={last_epoch + 1}`, or start a new store."
        )
    if differences:
        warn(f"Mixing recipes in {base.where}: {differences}.")
    elif has_references(base) and setup.recorded is None:
        warn(f"{base.where} does not record how its models were trained. The new ones follow {recipe.text}.")
    return key._replace(epoch=None) if last_epoch is None else key


def _differences(key: EnsembleKey, recipe: Recipe, base: Snapshot) -> str:
    """Say how a recipe differs from the store's, and from those of the models that the new ones would join."""
    if not has_references(base):
        return ""
    texts = {row["recipe"] for (its_key, _), row in base.models.items() if its_key[:2] == key[:2]}
    others = [Recipe.of(json.loads(text)) for text in texts if text] + [recorded_recipe(base) or recipe]
    found = {", ".join(other.differences(recipe)) for other in others} - {""}
    if None in texts:
        found.add("theirs is not recorded")
    return "; ".join(sorted(found))


def _withdraw_if_mixed(spool: Spool, key: EnsembleKey, recipe: Recipe, n_models: int) -> None:
    """Take this job's models back if another job, since this one began, gave the empty store a different recipe."""
    with suppress(*NOT_TAKEN):
        latest, differences = read_following(follow(spool.snapshot), partial(_differences, key, recipe))
        if differences:
            raise StoreError(f"{_MIXING.format(latest.where, differences)} {spool.withdraw(range(n_models))}")


def _model_ids_by_seed(key: EnsembleKey, snapshot: Snapshot) -> dict[int, int]:
    rows = snapshot.models.items()
    return {row["seed"]: model for (its_key, model), row in rows if its_key == key and row["seed"] is not None}


def _test_against_existing(key: EnsembleKey, seeds: range, snapshot: Snapshot) -> None:
    """Say whether the models of these seeds can be told from the ensemble's others."""
    new = np.sort([model for seed, model in _model_ids_by_seed(key, snapshot).items() if seed in seeds])
    old = np.setdiff1d(snapshot.model_ids(key), new)
    if not len(old):
        return
    counts = f"{plural(len(new), 'new model')} against {len(old):,} existing"
    # Pretrain models are tested on the validation set, which is the same under any forget set.
    number = key.forget_set or next(iter(snapshot.forget_set_numbers()), None)
    splits = tuple(split for split in Request().splits_in(snapshot) if key.forget_set or split == "val")
    if min(len(new), len(old)) < _FEWEST_TO_TEST or number is None or not splits:
        logger.warning(f"{counts}: too few models, or no forget set yet, to tell whether they differ.")
        return
    request = Request(forget_sets=(number,), splits=splits)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Flagged")
        rows = permutation_rows(snapshot, (Side(key, new), Side(key, old)), _TEST, request)
    p_values = ", ".join(f"{row['split']} p = {row['p_value']:.3f}" for row in rows)
    if min(row["p_value"] for row in rows) <= _LEVEL:
        warn(
            f"{counts}: they can be told apart ({p_values}). Score with `origin='ingested'` to leave the new ones out."
        )
    else:
        logger.warning(f"{counts}: no difference found by permuting models ({p_values}).")


class SeedWorker:
    """Trains seeds on one device. Any number of these may work for one store."""

    def __init__(self, base: Snapshot, key: EnsembleKey, options: TrainOptions, setup: Setup) -> None:
        self._key = key
        self._options = options
        self._setup = setup
        split = "retain" if key.forget_set else "train"
        self._latest, self._sample_ids = read_following(base, lambda store: store.sample_ids(split, key.forget_set))
        if setup.recipe == setup.recorded:
            setup.check_is_the_stores_network()
        self._trainer = Trainer(setup, options.speed)
        self._seconds_per_run = self._trainer.warm_up(self._sample_ids)

    def forecast(self, n_tasks: int) -> str:
        precision = "float16" if self._trainer.is_half else "float32"
        mode = "compiled" if self._trainer.is_compiled else "not compiled"
        duration = _duration(max(1, round(self._seconds_per_run * n_tasks)))
        return f"Training {self._key} on {device_name(self._setup.device)} ({precision}, {mode}): about {duration}."

    def run(self, group: list[int], after_epoch: Callable[[], None] = lambda: None) -> dict[int, Finished | None]:
        """Return the model of each seed, or None for one that diverged."""
        done: dict[int, int] = {}
        with suppress(*NOT_TAKEN):  # a store that is out of reach is no reason to stop training
            self._latest, done = read_following(follow(self._latest), partial(_model_ids_by_seed, self._key))
        if not (seeds := [seed for seed in group if seed not in done]):  # another job got there first
            return {}
        start = time.perf_counter()
        states = self._trainer.train(self._sample_ids, [private_seed(seed, self._key) for seed in seeds], after_epoch)
        seconds = (time.perf_counter() - start) / len(seeds)
        return {seed: self._finish(seed, state, seconds) for seed, state in zip(seeds, states, strict=True)}

    def _finish(self, seed: int, state: State, seconds: float) -> Finished | None:
        setup = self._setup
        facts = {"seed": seed, "recipe": setup.recipe.text, "seconds": seconds, "cost": 1.0}
        if not self._options.mix_recipes:  # so that the commit refuses it, should a job with another recipe have got in
            facts["fingerprint"] = setup.recipe.fingerprint
        model = setup.on_device.finish(setup.network.load(state), self._key, facts, keep_checkpoint=True)
        # A network can also diverge to finite weights: all of its units die, and every sample gets the same logits.
        if model and len(self._sample_ids) > 1 and np.ptp(model.logits[self._sample_ids], axis=0).max() <= 1e-4:
            return None
        return model


def _duration(seconds: int) -> str:
    if seconds > 2 * 3600:
        return f"{seconds / 3600:.0f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds > 2 * 60 else plural(seconds, "second")
