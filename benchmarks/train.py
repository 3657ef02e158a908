"""The full-width trainer beside a plain loop, and what counting work adds to a method, on synthetic pixels."""

import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import Report, time_call

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from textbook import normalised, plain_loop

from easydub_store.train.baselines import finetune
from easydub_store.train.device import Split, choose_devices, device_name
from easydub_store.train.loop import Speed, Trainer
from easydub_store.train.method import WorkMeter
from easydub_store.train.networks import ResNet9, resnet9
from easydub_store.train.recipe import RecipeChanges
from easydub_store.train.setup import Setup


def slowdown_by_counting(setup: Setup, width: int, n_images: int) -> float:
    """An epoch of `finetune` with its work counted, over one without: the median of many turns."""
    model = ResNet9().untrained(resnet9(width), torch.Generator()).to(setup.device)
    retain, seconds = Split(setup.on_device, np.arange(n_images)), {True: [], False: []}
    clock = time.process_time if setup.device.type == "cpu" else time.perf_counter
    for is_counted in (True, False, False, True) * (5 if width == 64 else 25):
        start = clock()
        with WorkMeter().counting() if is_counted else nullcontext():
            list(finetune(model, retain, retain, epochs=1))
        next(model.parameters()).sum().item()
        seconds[is_counted].append(clock() - start)
    return float(np.median(np.divide(seconds[True], seconds[False])))


def main() -> None:
    device, report, rng = choose_devices(None)[0], Report(), np.random.default_rng(0)
    is_cuda = device.startswith("cuda")
    n_images, epochs = (50_000, 24) if is_cuda else (512, 1)
    images, labels = rng.integers(256, size=(n_images, 3, 32, 32), dtype=np.uint8), rng.integers(10, size=n_images)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "train.npz"), images=images, labels=labels)
        np.savez(Path(folder, "test.npz"), images=images[:1], labels=labels[:1])
        setup = Setup(None, folder, RecipeChanges(epochs=epochs), device)
        data = setup.on_device
    ids, pixels, name = np.arange(n_images), normalised(images).to(device), device_name(data.device)

    def plain() -> None:
        *_, model = plain_loop(pixels, torch.tensor(labels, device=device), 64, epochs, 256, 0, half=is_cuda)
        next(model.parameters()).sum().item()

    baseline = time_call(plain, 3)
    for group in (1, 4) if is_cuda else (1, 2):
        trainer = Trainer(setup, Speed(group=group))
        trainer.warm_up(ids)
        seconds = time_call(partial(trainer.train, ids, list(range(group))), 3) / group
        rates = (
            f"{n_images * epochs / seconds:,.0f} against {n_images * epochs / baseline:,.0f} images/s, "
            f"torch {torch.__version__}"
        )
        least = None if group > 1 else 2 if is_cuda else 1
        report.row(
            f"training on {name}, `--group {group}`, against a plain loop", baseline / seconds, "×", rates, least=least
        )
        if is_cuda:
            report.row(
                f"one model, `--group {group}`", seconds, " s", most=6 if "H100" in name and group == 1 else None
            )
    for width, n_on_cpu in ((64, 64), (8, 128)):
        ratio = slowdown_by_counting(setup, width, n_images // 10 if is_cuda else n_on_cpu)
        report.row(f"`finetune` at width {width}, with its work counted", ratio, "×", "against not counting", most=1.05)
    report.exit()


if __name__ == "__main__":
    main()
