"""`retain` and `forget`, as an unlearning method gets them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from easydub_store._base.arrays import Ints
from easydub_store.train.device import DeviceData


@dataclass
class Meter:
    """How many samples a method was served, which is its cost."""

    n_served: int = 0


class Split:
    """Some of the training set, on the model's device. `a + b` holds the samples of both."""

    def __init__(self, data: DeviceData, sample_ids: Ints | Tensor, meter: Meter) -> None:
        self._data, self._meter = data, meter
        self.sample_ids = torch.asarray(sample_ids, copy=True)

    def __len__(self) -> int:
        return len(self.sample_ids)

    def __add__(self, other: "Split") -> "Split":
        return Split(self._data, torch.cat([self.sample_ids, other.sample_ids]), self._meter)

    def subset(self, n_samples: int) -> "Split":
        """Drawn at random; all of them, if there are fewer."""
        return Split(self._data, self._shuffled()[:n_samples], self._meter)

    def has(self, sample_ids: Tensor) -> Tensor:
        return torch.isin(sample_ids, self.sample_ids.to(sample_ids.device))

    def batches(self, batch_size: int, shuffle: bool = True) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass, as inputs and labels."""
        for inputs, labels, _ in self.batches_with_ids(batch_size, shuffle):
            yield inputs, labels

    def batches_with_ids(self, batch_size: int, shuffle: bool = True) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for sample_ids in self._data.split(self._shuffled() if shuffle else self.sample_ids, batch_size):
            self._meter.n_served += len(sample_ids)
            yield *self._data.batch(sample_ids), sample_ids

    def _shuffled(self) -> Tensor:
        return self.sample_ids[torch.randperm(len(self))]
