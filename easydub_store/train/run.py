"""`train`: which seeds are still to do, spreading them over devices, and testing the new models against the old."""

import logging
import multiprocessing
import random
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from easydub_store._base.cluster import cluster_map
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import hint, logger, progress, warn
from easydub_store._base.threads import run_threads
from easydub_store._base.wording import plural, some
from easydub_store.query.compare import Test, permutation_rows
from easydub_store.query.request import Request
from easydub_store.storage.backends import Location
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey
from easydub_store.storage.manifest import new_id
from easydub_store.storage.selection import Side
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.benchmark import Design, open_or_start, settle_recipe
from easydub_store.train.cifar import images_for
from easydub_store.train.device import choose_devices
from easydub_store.train.loop import Speed
from easydub_store.train.worker import Order, Worker, resident_worker, run_in_resident_worker, seeds_in
from easydub_store.write.transaction import latest_for_writing

_FEWEST_TO_TEST = 5
_TEST = Test(permutations=199, statistic="mean")
_LEVEL = 0.015  # for each of three splits


def train(
    backend: Backend,
    forget_set: int | None,
    n_models: int,
    seed: int | None,
    design: Design,
    data: Location | None,
    device: str | None,
    speed: Speed,
    mix_recipes: bool,
    scheduler: Any,
) -> Snapshot:
    devices = choose_devices(device) if scheduler is None else []
    base = open_or_start(backend, forget_set, design, data)
    number = None if forget_set is None else base.check_forget_set(forget_set)
    recipe = settle_recipe(base, number, design, mix_recipes)
    key = EnsembleKey(PRETRAIN if number is None else ORACLE, number, recipe.epochs - 1)
    if seed is None:
        seed = random.SystemRandom().randrange(10**9, 10**12)
        logger.warning(f"Drew fresh seeds. To resume, run the same again with `seed={seed}`.")
    seeds, done = range(seed, seed + n_models), seeds_in(base, key)
    if not (left := [each for each in seeds if each not in done]):
        hint(f"{key} already has seeds {seeds[0]} to {seeds[-1]}.")
        return base

    order = Order(backend, key, recipe, data, speed, new_id())
    groups = [left[start : start + speed.group] for start in range(0, len(left), speed.group)]
    if scheduler is not None:
        diverged = _on_cluster(order, groups, device, scheduler)
    elif len(devices) > 1 and len(groups) > 1:
        images_for(base, data)  # downloads once, and fails here if it is going to
        diverged = _on_devices(order, groups, devices)
    else:
        diverged = _here(order, groups, devices[0])
    result = latest_for_writing(backend)
    if diverged:
        raise StoreError(
            f"The models of seeds {some(sorted(diverged))} diverged, and were not appended; the others were. "
            "Use other seeds, or `precision='float32'`."
        )
    _test_against_existing(result, key, [model for each, model in seeds_in(result, key).items() if each in seeds])
    return result


def _here(order: Order, groups: list[list[int]], device: str) -> list[int]:
    worker = Worker(order, device)
    worker.announce(sum(map(len, groups)))
    with progress("Training epochs", len(groups) * order.recipe.epochs) as advance:
        return [seed for group in groups for seed in worker.run(group, lambda: advance(1))]


def _announce(order: Order, n_seeds: int, device: str) -> None:
    logging.basicConfig(format="Note: %(message)s")
    logger.setLevel(logging.INFO)
    resident_worker(order, device).announce(n_seeds)


def _on_devices(order: Order, groups: list[list[int]], devices: list[str]) -> list[int]:
    """One process for each device, each taking the next group when it is free."""
    queue, context = iter(groups), multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    share = ceil(sum(map(len, groups)) / len(devices))

    def serve(device: str) -> list[int]:
        with ProcessPoolExecutor(1, context) as process:
            process.submit(_announce, order, share, device).result()
            diverged = []
            for group in queue:
                diverged += process.submit(run_in_resident_worker, order, group, device).result()
                advance(len(group))
            return diverged

    try:
        with progress("Training models", sum(map(len, groups))) as advance:
            return [seed for seeds in run_threads(serve, devices[: len(groups)], len(devices)) for seed in seeds]
    except BrokenProcessPool:
        raise StoreError(
            "A training process died, perhaps for lack of memory. Run again with the same `seed=` to resume."
        ) from None


def _on_cluster(order: Order, groups: list[list[int]], device: str | None, scheduler: Any) -> list[int]:
    task, diverged = partial(run_in_resident_worker, device=device), []
    with progress("Training models", sum(map(len, groups))) as advance:
        for group, seeds in cluster_map(scheduler, task, order, groups, order.backend):
            diverged += seeds
            advance(len(group))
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
