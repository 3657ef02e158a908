"""The samples on a device, and evaluating models on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from easydub_store._base.arrays import Floats
from easydub_store._base.errors import StoreError
from easydub_store.train.data import Data
from easydub_store.train.network import Network

_NUMBERS_EVALUATED_AT_ONCE = 500 * 3 * 32 * 32


def choose_devices(name: str | torch.device | None) -> list[str]:
    """By default every visible GPU, or else Apple's, or else the CPU."""
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    apple = ["mps"] if torch.backends.mps.is_available() else []
    if name is None or (str(name) == "cuda" and gpus):
        return gpus or apple or ["cpu"]
    available = ["cpu", *gpus, *apple]
    if not set(str(name).split(",")) <= set(available):
        raise StoreError(
            f"There is no device {name!r} for this torch ({torch.__version__}). It has: {', '.join(available)}."
        )
    return str(name).split(",")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class DeviceData:
    """Serves batches in the form that a network takes."""

    def __init__(self, data: Data, network: Network, device: str) -> None:
        self.device, self.n_train, self._network = torch.device(device), data.n_train, network
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.fetch = data.on(self.device)
        self.labels = torch.tensor(data.labels, device=self.device)
        self._evaluated_at_once = min(500, max(16, _NUMBERS_EVALUATED_AT_ONCE // data.first_inputs[0].numel()))

    def split(self, sample_ids: Tensor, batch_size: int) -> list[Tensor]:
        """Batches of ids, on the device. A last one that is too small for the network joins the one before."""
        batches = list(sample_ids.to(self.device).split(batch_size)) if len(sample_ids) else []
        if len(batches) > 1 and len(batches[-1]) < min(batch_size, self._network.smallest_batch):
            batches[-2:] = [torch.cat(batches[-2:])]
        return batches

    def batch(self, sample_ids: Tensor) -> tuple[Tensor, Tensor]:
        return self._network.arrange(self.fetch(sample_ids)), self.labels[sample_ids]

    @torch.no_grad()
    def logits(self, model: nn.Module, batch_size: int | None = None, n_samples: int | None = None) -> Floats:
        """Of every sample, in eval mode and true float32, as the published ones are."""
        modes = {layer: layer.training for layer in model.modules()}
        model.to(self.device).eval()
        batches = self.split(torch.arange(len(self.labels))[:n_samples], batch_size or self._evaluated_at_once)
        with _in_true_float32():
            outputs = [model(self.batch(sample_ids)[0]) for sample_ids in batches]
        for layer, was_training in modes.items():  # a method may have frozen some
            layer.training = was_training
        return torch.cat(outputs).float().cpu().numpy()


@contextmanager
def _in_true_float32() -> Iterator[None]:
    """torch may otherwise round to 10 bits or fewer, by amounts that depend on the batch size.

    Not through `allow_tf32`, which raises in a program that has set `fp32_precision`.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operations = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    rounding = [(each, each.fp32_precision) for each in operations if each.fp32_precision in ("tf32", "bf16")]
    for operation, _ in rounding:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operation, precision in rounding:
            operation.fp32_precision = precision
