"""The baseline unlearning methods. Each changes a model in place, and yields after every epoch.

A user's own method has the same form. Models arrive in train mode, so BatchNorm's statistics move at any rate.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

from easydub_store._base.arrays import Ints
from easydub_store.train.device import DeviceData


class Samples:
    """A split's images, on the model's device. What it serves is counted as the method's cost."""

    def __init__(self, data: DeviceData, sample_ids: Ints) -> None:
        self._data, self._ids = data, torch.tensor(sample_ids)
        self.n_served = 0

    def __len__(self) -> int:
        return len(self._ids)

    def batches(self, batch_size: int, shuffle: bool = True) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass, as normalised images and labels."""
        order = self._ids[torch.randperm(len(self))] if shuffle else self._ids
        for ids in order.to(self._data.device).split(batch_size):
            self.n_served += len(ids)
            yield self._data.batch(ids)


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _with_momentum(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=5e-4)


def noisy_descent(
    model: nn.Module,
    retain: Samples,
    forget: Samples,
    epochs: int = 5,
    lr: float = 1e-3,
    batch_size: int = 256,
    noise: float = 0.01,
    clip: float = 1.0,
) -> Iterator[None]:
    for _ in range(epochs):
        for images, labels in retain.batches(batch_size):
            model.zero_grad()
            cross_entropy(model(images), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip)
            with torch.no_grad():
                for weight in model.parameters():
                    assert weight.grad is not None
                    weight.sub_(lr * (weight.grad + noise * torch.randn_like(weight)))
        yield


def finetune(
    model: nn.Module, retain: Samples, forget: Samples, epochs: int = 5, lr: float = 1e-3, batch_size: int = 64
) -> Iterator[None]:
    optimizer = _with_momentum(model, lr)
    for _ in range(epochs):
        for images, labels in retain.batches(batch_size):
            _descend(optimizer, cross_entropy(model(images), labels))
        yield


def ascent(
    model: nn.Module, retain: Samples, forget: Samples, epochs: int = 5, lr: float = 1e-3, batch_size: int = 64
) -> Iterator[None]:
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(epochs):
        for images, labels in forget.batches(batch_size, shuffle=False):
            _descend(optimizer, -cross_entropy(model(images), labels))
        yield


def ascent_descent(
    model: nn.Module,
    retain: Samples,
    forget: Samples,
    epochs: int = 10,
    lr: float = 1e-3,
    batch_size: int = 64,
    forget_batch_size: int = 32,
    forget_epochs: int = 3,
) -> Iterator[None]:
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for epoch in range(epochs):
        for images, labels in forget.batches(forget_batch_size, shuffle=False) if epoch < forget_epochs else ():
            _descend(optimizer, -cross_entropy(model(images), labels))
        for images, labels in retain.batches(batch_size, shuffle=False):
            _descend(optimizer, cross_entropy(model(images), labels))
        yield


def scrub(
    model: nn.Module,
    retain: Samples,
    forget: Samples,
    epochs: int = 5,
    lr: float = 0.01,
    batch_size: int = 64,
    forget_batch_size: int = 16,
    forget_epochs: int = 5,
    temperature: float = 4.0,
) -> Iterator[None]:
    teacher, optimizer = copy.deepcopy(model).eval().requires_grad_(False), _with_momentum(model, lr)

    def distance(logits: Tensor, images: Tensor) -> Tensor:
        student, target = ((each / temperature).log_softmax(1) for each in (logits, teacher(images)))
        return temperature**2 * kl_div(student, target, reduction="batchmean", log_target=True)

    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = lr * 0.1 ** sum(epoch >= done for done in (3, 5, 9))
        for images, _ in forget.batches(forget_batch_size) if epoch < forget_epochs else ():
            _descend(optimizer, -distance(model(images), images))
        for images, labels in retain.batches(batch_size):
            logits = model(images)
            _descend(optimizer, 0.99 * cross_entropy(logits, labels) + 0.1 * distance(logits, images))
        yield


METHODS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (noisy_descent, finetune, ascent, ascent_descent, scrub)
}

# The teacher's forward pass adds a third to each image's forward and backward pass.
COST_PER_IMAGE = {scrub: 4 / 3}
