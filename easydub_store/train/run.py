"""`train`: which seeds are still to do, appending their models, and testing the new models against the old."""

import random
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from easydub_store._base.arguments import check_choice, check_count
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import hint, logger, warn
from easydub_store._base.wording import plural, some
from easydub_store.query.compare import Test, permutation_rows
from easydub_store.query.request import Request
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.selection import Side
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.benchmark import differences, ensemble_for, record, refuse_to_mix, start
from easydub_store.train.device import choose_devices
from easydub_store.train.loop import Speed
from easydub_store.train.outcome import SECONDS_BETWEEN_COMMITS
from easydub_store.train.recipe import has_references
from easydub_store.train.setup import Setup, with_options
from easydub_store.train.spread import DeviceJob, spread
from easydub_store.train.worker import Order, SeedWorker, seeds_in
from easydub_store.write.outbox import NOT_TAKEN, Outbox, deliver_kept
from easydub_store.write.transaction import latest_for_writing

_FEWEST_TO_TEST = 5
_TEST = Test(permutations=199, statistic="mean")
_LEVEL = 0.015  # for each of three splits


@dataclass(frozen=True)
class Choices:
    """The arguments of `train_models`."""

    forget_set: int | None
    n_models: int
    seed: int | None
    data: Any
    device: str | None
    width: int | None
    epochs: int | None
    batch_size: int | None
    n_train: int | None
    n_val: int | None
    mix_recipes: bool
    precision: str | None
    compile: bool | None
    group: int
    scheduler: Any
    network: Any
    recipe: Mapping[str, Any] | None

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> "Choices":
        return Choices(**{field.name: arguments[field.name] for field in fields(Choices)})

    def __post_init__(self) -> None:
        for name in ("n_models", "group", "width", "epochs", "batch_size", "n_train", "n_val"):
            check_count(name, getattr(self, name))
        check_count("seed", self.seed, least=0)
        if (self.seed or 0) + self.n_models >= 2**63:
            raise StoreError(f"seed is {self.seed}, but seeds must be below 2**63.")
        check_choice("precision", self.precision or "float32", ("float16", "float32"))
        if self.scheduler is None:
            choose_devices(self.device)

    @property
    def speed(self) -> Speed:
        return Speed(None if self.precision is None else self.precision == "float16", self.compile, self.group)

    def setup(self, base: Snapshot | None) -> Setup:
        settings = with_options(self.recipe, width=self.width, epochs=self.epochs, batch_size=self.batch_size)
        setup = Setup(base, self.network, self.data, settings, (self.n_train, self.n_val))
        if self.group > 1 and (setup.recipe.fingerprints or setup.recipe.augment != "none"):
            raise StoreError("`group=` is for ResNet9, with no augmentation and no code of your own. Leave it out.")
        return setup


def train_ensemble(backend: Backend, choices: Choices) -> Snapshot:
    base, setup = _open_or_start(backend, choices)
    number = None if choices.forget_set is None else base.check_forget_set(choices.forget_set)
    if not choices.mix_recipes:
        refuse_to_mix(base, number, setup.recipe)
    key = ensemble_for(base, number, setup.recipe)
    if not has_references(base):
        base = record(base, setup)
    elif found := differences(base, number, setup.recipe):
        warn(f"Mixing recipes in {base.where}: {found}.")
    elif setup.known_recipe is None:
        warn(f"{base.where} does not record how its models were trained. The new ones follow {setup.recipe.text}.")

    seeds, done = _seeds(choices), seeds_in(base, key)
    if not (left := [seed for seed in seeds if seed not in done]):
        hint(f"{key} already has seeds {seeds[0]} to {seeds[-1]}.")
        return base
    if choices.scheduler is None:
        setup.check()  # so that several devices do not each download the data
    if setup.network.starts_alike():
        warn(
            f"{setup.network.name} gives every model the same first weights, so they will differ less than retrained "
            "models do. Unless those are pretrained weights, take the fixed seed out of it."
        )
    if diverged := _append(base, Order(backend, key, setup, choices.speed), left, choices):
        raise StoreError(
            f"The models of seeds {some(sorted(diverged))} diverged, and were not appended; any others were. "
            "Use other seeds, `precision='float32'`, or in a new store a lower `recipe={'learning_rate': …}`."
        )
    result = latest_for_writing(backend)
    _test_against_existing(result, key, [model for seed, model in seeds_in(result, key).items() if seed in seeds])
    return result


def _open_or_start(backend: Backend, choices: Choices) -> tuple[Snapshot, Setup]:
    while Snapshot.open_for_writing(backend) is None:  # several jobs may start it at once
        if choices.forget_set is not None:
            raise StoreError(
                f"{backend.where()} is new and has no forget sets. "
                "Begin with `forget_set=None`, then `add_forget_set()`."
            )
        setup = choices.setup(None)
        if started := start(backend, setup):
            return started, setup
    deliver_kept(backend)
    base = latest_for_writing(backend)
    for option in ("n_train", "n_val"):
        asked, held = getattr(choices, option), getattr(base.dataset, option)
        if asked not in (None, held):
            raise StoreError(
                f"`{option}=` is {asked:,}, but {base.where} has {held:,}. Leave it out, or start a new store."
            )
    return base, choices.setup(base)


def _seeds(choices: Choices) -> range:
    if (seed := choices.seed) is None:
        seed = random.SystemRandom().randrange(10**9, 10**12)
        logger.warning(f"Drew fresh seeds. To resume, run the same again with `seed={seed}`.")
    return range(seed, seed + choices.n_models)


def _append(base: Snapshot, order: Order, seeds: list[int], choices: Choices) -> list[int]:
    """Returns the seeds whose models diverged."""
    recipe, size = order.setup.recipe, order.speed.group
    groups = [seeds[first : first + size] for first in range(0, len(seeds), size)]
    job = DeviceJob("Training epochs", partial(SeedWorker, order), groups, recipe.epochs)
    may_have_a_rival = not has_references(base) and not choices.mix_recipes  # a job that began with another recipe
    diverged = []
    with Outbox(order.backend, "train", SECONDS_BETWEEN_COMMITS) as outbox:
        for _, models in spread(job, order.backend, choices.device, choices.scheduler):
            if may_have_a_rival:
                with suppress(*NOT_TAKEN):  # which must not cost a finished model
                    refuse_to_mix(latest_for_writing(order.backend), order.key.forget_set, recipe)
            diverged += [seed for seed, model in models.items() if model is None]
            if finished := [model for model in models.values() if model]:
                outbox.put(*finished)
    return diverged


def _test_against_existing(snapshot: Snapshot, key: EnsembleKey, new_ids: list[int]) -> None:
    new = np.sort(new_ids)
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
        rows = permutation_rows(snapshot, (Side(key, new), Side(key, old)), _TEST, request).to_pylist()
    p_values = ", ".join(f"{row['split']} p = {row['p_value']:.3f}" for row in rows)
    if min(row["p_value"] for row in rows) <= _LEVEL:
        warn(
            f"{counts}: they can be told apart ({p_values}). Score with `origin='ingested'` to leave the new ones out."
        )
    else:
        logger.warning(f"{counts}: no difference found by permuting models ({p_values}).")
