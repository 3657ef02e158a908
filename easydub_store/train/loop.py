"""The training loop. Nothing in a step waits for the device, and one compiled network is reset between runs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from easydub_store._base.arrays import Ints
from easydub_store._base.notices import warn
from easydub_store.train.device import DeviceData
from easydub_store.train.recipe import Recipe
from easydub_store.train.resnet9 import State, initial_state, resnet9, split_state, stack_states


@dataclass(frozen=True)
class Speed:
    """Choices that change how long training takes, and its result only by rounding. None suits the device."""

    half: bool | None = None
    compile: bool | None = None
    group: int = 1


class Trainer:
    def __init__(self, data: DeviceData, recipe: Recipe, n_classes: int, speed: Speed) -> None:
        self.data, self.recipe, self.n_classes, self.copies = data, recipe, n_classes, speed.group
        self._kind = data.device.type
        is_cuda = self._kind == "cuda"
        self.is_half = is_cuda if speed.half is None else speed.half
        self._model = resnet9(recipe.width, n_classes, self.copies).to(data.device)
        if self._kind != "mps":  # its backward pass fails on channels-last weights
            self._model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._loss: Callable[[Tensor, Tensor], Tensor] = self._plain_loss
        self.is_compiled = is_cuda if speed.compile is None else speed.compile
        if is_cuda:
            torch.backends.cudnn.benchmark = True

    def warm_up(self, sample_ids: Ints) -> float:
        """Compile, or fall back to plain steps. Returns about how many seconds one run will take."""
        if self.is_compiled:
            try:
                # On CUDA this mode replays CUDA graphs: one for full batches, one for the short last batch.
                self._loss = torch.compile(self._plain_loss, mode="reduce-overhead", dynamic=False)
                self._trial(sample_ids, 3)
            except Exception as error:  # a missing compiler or Triton, an old GPU, and more
                self._loss, self.is_compiled = self._plain_loss, False
                warn(f"torch.compile failed ({str(error).strip().splitlines()[0][:200]}). Training goes on without it.")
        self._trial(sample_ids, 1)
        seconds, n_images = self._trial(sample_ids, 10 if self._kind == "cuda" else 1)
        return seconds / n_images * (self.recipe.epochs * len(sample_ids) + len(self.data.labels) / 3)

    def train(self, sample_ids: Ints, seeds: list[int], after_epoch: Callable[[], None] = lambda: None) -> list[State]:
        """One model for each seed. A seed alone fixes its model's first weights and its shuffles."""
        recipe = self.recipe
        generators = [torch.Generator().manual_seed(seed) for seed in islice(cycle(seeds), self.copies)]
        optimizer, scaler = self._reset(generators)
        ids, steps_per_epoch = torch.tensor(sample_ids), ceil(len(sample_ids) / recipe.batch_size)
        for epoch in range(recipe.epochs):
            order = torch.stack([ids[torch.randperm(len(ids), generator=each)] for each in generators], dim=1)
            for step, batch in enumerate(order.to(self.data.device).split(recipe.batch_size), epoch * steps_per_epoch):
                self._step(batch, recipe.rate(step, steps_per_epoch), optimizer, scaler)
            after_epoch()
        return split_state(self._model.state_dict(), self.copies)[: len(seeds)]

    def _reset(self, generators: list[torch.Generator]) -> tuple[Any, Any]:
        recipe, model = self.recipe, self._model
        model.load_state_dict(stack_states([initial_state(recipe.width, self.n_classes, each) for each in generators]))
        settings = {"lr": 0.0, "momentum": recipe.momentum, "weight_decay": recipe.weight_decay}
        optimizer = torch.optim.SGD(model.parameters(), **settings, fused=self._kind != "mps")  # type: ignore[arg-type]
        # Fused SGD leaves these uninitialised when the scaler skips the first step, which it often does.
        for parameter in model.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer, torch.amp.GradScaler(self._kind, enabled=self.is_half)

    def _step(self, batch: Tensor, rate: float, optimizer: Any, scaler: Any) -> None:
        if self.is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad(set_to_none=True)
        scaler.scale(self._loss(*self.data.batch(batch))).backward()
        scaler.step(optimizer)
        scaler.update()

    def _plain_loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """The sum of each copy's mean loss, so that each gets the gradient that it would get alone."""
        with torch.autocast(self._kind, torch.float16, enabled=self.is_half):
            logits = self._model(pixels)
        return self.copies * nn.functional.cross_entropy(logits.float().reshape(-1, self.n_classes), labels.flatten())

    def _trial(self, sample_ids: Ints, repeats: int) -> tuple[float, int]:
        """Steps on both sizes of batch, on weights that the next run replaces."""
        optimizer, scaler = self._reset([torch.Generator() for _ in range(self.copies)])
        ids = torch.tensor(sample_ids, device=self.data.device)
        batches = ids[:, None].repeat(1, self.copies).split(self.recipe.batch_size)
        start = time.perf_counter()
        for batch in [batches[0], batches[-1]] * repeats:
            self._step(batch, 0.0, optimizer, scaler)
        next(self._model.parameters()).sum().item()  # waits for the device
        return time.perf_counter() - start, repeats * (len(batches[0]) + len(batches[-1]))
