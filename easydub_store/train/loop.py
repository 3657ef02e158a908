"""The training loop. Nothing in a step waits for the device, and one compiled network is reset between runs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from types import FunctionType

import torch
from torch import Tensor, nn

from easydub_store._base.arguments import check_choice, check_count
from easydub_store._base.arrays import Ints
from easydub_store._base.messages import StoreError, warn
from easydub_store.train.data import Inputs
from easydub_store.train.device import Batch
from easydub_store.train.networks import ResNet9, State, split_state, stack_states
from easydub_store.train.setup import Setup
from easydub_store.train.user_code import first_line, seeded, trying


@dataclass(frozen=True)
class Speed:
    """Choices that change how long training takes, and its result only by rounding. None lets the device decide."""

    precision: str | None = None
    compile: bool | None = None
    group: int = 1

    def __post_init__(self) -> None:
        check_choice("precision", self.precision or "float32", ("float16", "float32"))
        check_count("group", self.group)

    def check_suits(self, setup: Setup) -> None:
        if self.group > 1 and (setup.recipe.fingerprints or setup.recipe.augment != "none"):
            raise StoreError("`group=` is for ResNet9, with no augmentation and no code of your own. Leave it out.")


class Trainer:
    """Trains models by a setup's recipe, `speed.group` of them at a time."""

    def __init__(self, setup: Setup, speed: Speed) -> None:
        self._setup = setup
        self._data = setup.on_device
        self._copies = speed.group
        self._device_type = setup.device.type
        is_tuned = isinstance(setup.network, ResNet9)
        is_fast_by_default = is_tuned and self._device_type == "cuda"
        self.is_half = is_fast_by_default if speed.precision is None else speed.precision == "float16"
        self.is_compiled = is_fast_by_default if speed.compile is None else speed.compile
        self._loss: Callable[..., Tensor] = _loss
        self._model = setup.network.build(setup.recipe, setup.n_classes, self._copies).to(setup.device)
        if is_tuned and self._device_type != "mps":  # see ResNet9.arrange
            self._model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self._device_type == "cuda":
            torch.backends.cudnn.benchmark = True

    def warm_up(self, sample_ids: Ints) -> float:
        """Compile, or fall back to plain steps. Returns about how many seconds one run will take."""
        if self.is_compiled:
            try:
                self._loss = _compiled_loss()
                self._trial(sample_ids, 3)
            except Exception as error:  # a missing compiler or Triton, an old GPU, and more
                self._loss = _loss
                self.is_compiled = False
                warn(f"torch.compile failed ({first_line(error)}). Training goes on without it.")
        with trying(f"A training step of {self._setup.network.name}", "Check the network, or lower `batch_size=`."):
            self._trial(sample_ids, 1)
        seconds_per_sample = self._trial(sample_ids, 10 if self._device_type == "cuda" else 1)
        return seconds_per_sample * (self._setup.recipe.epochs * len(sample_ids) + self._data.n_samples / 3)

    def train(self, sample_ids: Ints, seeds: list[int], after_epoch: Callable[[], None] = lambda: None) -> list[State]:
        """Train one model for each seed. A seed alone fixes its model's first weights, shuffles and dropout."""
        recipe = self._setup.recipe
        ids = torch.tensor(sample_ids)
        n_steps = len(self._data.batch_sizes(len(ids), recipe.batch_size))
        generators = [torch.Generator().manual_seed(seed) for seed in islice(cycle(seeds), self._copies)]
        self._reset(generators)
        with seeded(seeds[0] + 1):  # not the stream of the shuffles
            for epoch in range(recipe.epochs):
                order = torch.stack([ids[torch.randperm(len(ids), generator=each)] for each in generators], dim=1)
                for step, batch in enumerate(self._data.batches(order, recipe.batch_size), epoch * n_steps):
                    self._step(batch, self._setup.steps.factor(step / n_steps))
                after_epoch()
        return split_state(self._model.state_dict(), self._copies)[: len(seeds)]

    def _reset(self, generators: list[torch.Generator]) -> None:
        states = [self._setup.network.untrained(self._model, each, self._copies).state_dict() for each in generators]
        self._model.load_state_dict(stack_states(states))
        self._optimizer = self._setup.steps.optimizer(self._model.parameters())
        self._rates = [group["lr"] for group in self._optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(self._device_type, enabled=self.is_half)

    def _step(self, batch: Batch, factor: float) -> None:
        if self.is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        self._optimizer.zero_grad(set_to_none=True)
        inputs = self._setup.network.arrange(self._setup.steps.augment(batch.inputs), self._copies)
        loss = self._loss(self._model, inputs, batch.labels, self._setup.steps.loss, self.is_half)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def _trial(self, sample_ids: Ints, repeats: int) -> float:
        """Take steps on both sizes of batch, on weights that the next run replaces. Returns the seconds a sample."""
        self._reset([torch.Generator() for _ in range(self._copies)])
        ids = torch.tensor(sample_ids)[:, None].repeat(1, self._copies)
        sizes = self._data.batch_sizes(len(ids), self._setup.recipe.batch_size)
        tried = [sizes[0], sizes[-1]] * repeats
        start = time.perf_counter()
        with seeded(0):
            for size in tried:
                self._step(next(self._data.batches(ids[:size], size)), 0.0)
        next(self._model.parameters()).sum().item()  # waits for the device
        return (time.perf_counter() - start) / sum(tried)


def _loss(model: nn.Module, inputs: Inputs, labels: Tensor, mean_loss: Callable[..., Tensor], is_half: bool) -> Tensor:
    """The sum of each copy's mean loss, so that each gets the gradient that it would get alone."""
    with torch.autocast(labels.device.type, torch.float16, enabled=is_half):
        logits = model(inputs)
    copies = len(labels) // len(logits)
    return copies * mean_loss(logits.float().reshape(len(labels), -1), labels)


def _compiled_loss() -> Callable[..., Tensor]:
    """Compile a copy of the code: torch compiles one function for at most 8 shapes, and each forget set adds one."""
    own_copy = FunctionType(_loss.__code__.replace(), globals())
    # On CUDA this mode replays CUDA graphs: one for full batches, one for the short last batch.
    return torch.compile(own_copy, mode="reduce-overhead", dynamic=False)
