"""Devices, the samples on one of them, and evaluating a model there."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from easydub_store._base.arrays import Floats, Ints, as_float32
from easydub_store._base.messages import StoreError
from easydub_store.metrics.margins import margins_for
from easydub_store.storage.keys import EnsembleKey, ModelRow
from easydub_store.train.data import Data, Inputs, to_device
from easydub_store.train.networks import Network, split_state
from easydub_store.train.user_code import trying
from easydub_store.write.append import Finished


def choose_devices(name: str | torch.device | None) -> list[str]:
    """List the devices that the user named: by default every visible GPU, or else Apple's, or else the CPU."""
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    apple = ["mps"] if torch.backends.mps.is_available() else []
    if name is None or (str(name) == "cuda" and gpus):
        return gpus or apple or ["cpu"]
    available = ["cpu", *gpus, *apple]
    chosen = str(name).split(",")
    if not set(chosen) <= set(available):
        raise StoreError(
            f"There is no device {name!r} for this torch ({torch.__version__}). It has: {', '.join(available)}."
        )
    return chosen


def start_device(name: str | None) -> torch.device:
    """Make sure that the first of the chosen devices works. torch also lists a GPU whose driver is too old to start."""
    device = torch.device(choose_devices(name)[0])
    if device.type == "cuda":
        with trying(f"Starting {device}", "Install a driver that suits this torch, or use `device='cpu'`."):
            torch.cuda.set_device(device)
            torch.zeros(1, device=device)
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class Batch(NamedTuple):
    inputs: Inputs
    labels: Tensor
    sample_ids: Tensor


class DeviceData:
    """Serves batches on a device without waiting for it, and evaluates models there."""

    def __init__(self, data: Data, network: Network, device: torch.device, batch_size: int) -> None:
        self.device = device
        self.network = network
        self.n_train = data.n_train
        self.n_samples = len(data.labels)
        self._data = data
        self._fetch = data.on(device)
        self._labels = torch.tensor(data.labels, device=device)
        self._evaluated_at_once = max(batch_size, network.smallest_batch)  # training shows that so many fit

    def batch_sizes(self, n_samples: int, batch_size: int) -> list[int]:
        """Cut so many samples into batches. A last one that is too small for the network joins the one before."""
        sizes = [min(batch_size, n_samples - start) for start in range(0, n_samples, batch_size)]
        if len(sizes) > 1 and sizes[-1] < min(batch_size, self.network.smallest_batch):
            sizes[-2:] = [sum(sizes[-2:])]
        return sizes

    def batches(self, sample_ids: Tensor, batch_size: int) -> Iterator[Batch]:
        """Yield batches of these ids, which are on the CPU and shaped (sample,) or (sample, copy), before `arrange`."""
        if not (sizes := self.batch_sizes(len(sample_ids), batch_size)):
            return
        ids = [batch.flatten() for batch in to_device(sample_ids, self.device).split(sizes)]
        loaded = map(self._fetch, ids) if self._fetch else self._data.stream(sample_ids.split(sizes), self.device)
        for inputs, batch in zip(loaded, ids, strict=True):
            yield Batch(inputs, self._labels[batch], batch)

    @torch.no_grad()
    def logits(self, model: nn.Module, n_samples: int | None = None) -> Floats:
        """Evaluate the first samples, or all, in eval mode and true float32, as the published models were."""
        modes = {layer: layer.training for layer in model.modules()}
        model.to(self.device).eval()
        outputs = None
        while outputs is None:
            batches = self.batches(torch.arange(self.n_samples)[:n_samples], self._evaluated_at_once)
            try:
                with in_true_float32():
                    outputs = [model(self.network.arrange(batch.inputs)) for batch in batches]
            except torch.OutOfMemoryError:  # which must not cost a finished model
                if self._evaluated_at_once < 2 * self.network.smallest_batch:
                    raise
                self._evaluated_at_once //= 2
        for layer, was_training in modes.items():  # a method may have frozen some
            layer.training = was_training
        return torch.cat(outputs).float().cpu().numpy()

    def margins(self, logits: Floats) -> Floats:
        return as_float32(margins_for(logits, self._data.labels[: len(logits)]))

    def finish(self, model: nn.Module, key: EnsembleKey, facts: ModelRow, keep_checkpoint: bool) -> Finished | None:
        """Evaluate a model and pack it for the store. Returns None if it has diverged."""
        logits = self.logits(model)
        if not (np.abs(logits) < np.finfo(np.float32).max / 2).all():  # a margin is the difference of two
            return None
        is_right = (logits.argmax(axis=1) == self._data.labels)[self.n_train :]
        measured = {
            "accuracy": float(is_right.mean()) if len(is_right) else None,
            "device": device_name(self.device),
            "versions": f"easydub-store {version('easydub-store')}, torch {torch.__version__}",
        }
        checkpoint = io.BytesIO()
        if keep_checkpoint:
            torch.save(split_state(model.state_dict())[0], checkpoint)
        return Finished(key, self.margins(logits), logits, measured | facts, checkpoint=checkpoint.getvalue() or None)


@contextmanager
def in_true_float32() -> Iterator[None]:
    """Stop torch from rounding to 10 bits or fewer, by amounts that depend on the batch size.

    torch has an old and a new set of switches, and reading the old raises once the two disagree. A network may read
    them, as `cudnn.flags` does, so the old ones are used unless the program has already made them unreadable.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    rounding = [(each, each.fp32_precision) for each in switches if each.fp32_precision in ("tf32", "bf16")]
    with ExitStack() as restore:
        for switch, precision in rounding:
            restore.callback(setattr, switch, "fp32_precision", precision)
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                restore.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        for switch, _ in rounding:
            switch.fp32_precision = "ieee"
        yield


class Split:
    """Some of the training set, as an unlearning method gets `retain` and `forget`. `a + b` joins two splits."""

    def __init__(self, data: DeviceData, sample_ids: Ints | Tensor) -> None:
        self._data = data
        self.sample_ids = torch.asarray(sample_ids, copy=True)

    def __len__(self) -> int:
        return len(self.sample_ids)

    def __add__(self, other: "Split") -> "Split":
        return Split(self._data, torch.cat([self.sample_ids, other.sample_ids]))

    def subset(self, n_samples: int) -> "Split":
        """Draw so many samples at random, or all if there are fewer."""
        return Split(self._data, self._shuffled()[:n_samples])

    def has(self, sample_ids: Tensor) -> Tensor:
        """Whether each of these samples is one of the split's."""
        return self._is_member[sample_ids].to(sample_ids.device)

    def batches(self, batch_size: int, shuffle: bool = True) -> Iterator[tuple[Inputs, Tensor]]:
        """Yield one epoch's batches of inputs and labels, on the model's device."""
        for inputs, labels, _ in self.batches_with_ids(batch_size, shuffle):
            yield inputs, labels

    def batches_with_ids(self, batch_size: int, shuffle: bool = True) -> Iterator[Batch]:
        """Yield one epoch's batches of inputs, labels and sample ids."""
        for batch in self._data.batches(self._shuffled() if shuffle else self.sample_ids, batch_size):
            yield batch._replace(inputs=self._data.network.arrange(batch.inputs))

    @cached_property
    def _is_member(self) -> Tensor:
        return to_device(torch.isin(torch.arange(self._data.n_samples), self.sample_ids), self._data.device)

    def _shuffled(self) -> Tensor:
        return self.sample_ids[torch.randperm(len(self))]
