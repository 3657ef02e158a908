"""The images on a device, and evaluating models on them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from easydub_store._base.arrays import Floats
from easydub_store._base.errors import StoreError
from easydub_store.train.cifar import Images

MEAN, DEVIATION = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


def choose_devices(name: str | None) -> list[str]:
    """By default every visible GPU, or else Apple's, or else the CPU."""
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    apple = ["mps"] if torch.backends.mps.is_available() else []
    if name is None or (name == "cuda" and gpus):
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
    """Normalised once, and kept channels-last, so that a batch is one gather."""

    def __init__(self, images: Images, device: str) -> None:
        self.device, self.n_train = torch.device(device), images.n_train
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        pixels = torch.tensor(images.pixels, device=self.device).permute(0, 2, 3, 1).contiguous().float()
        self.pixels = pixels.div_(255).sub_(pixels.new_tensor(MEAN)).div_(pixels.new_tensor(DEVIATION))
        self.labels = torch.tensor(images.labels, device=self.device)

    def batch(self, sample_ids: Tensor) -> tuple[Tensor, Tensor]:
        """For ids (sample, copy), each copy's images lie side by side on the channel axis."""
        pixels = self.pixels[sample_ids]
        if sample_ids.ndim == 2:
            pixels = pixels.permute(0, 2, 3, 1, 4).flatten(3)
        return pixels.permute(0, 3, 1, 2), self.labels[sample_ids]

    @torch.no_grad()
    def logits(self, model: nn.Module, batch_size: int = 500, n_samples: int | None = None) -> Floats:
        """Of every sample, in eval mode and true float32, as the published ones are."""
        was_training = model.training
        model.to(self.device).eval()
        with _without_tf32():
            outputs = [model(pixels.permute(0, 3, 1, 2)) for pixels in self.pixels[:n_samples].split(batch_size)]
        model.train(was_training)
        return torch.cat(outputs).float().cpu().numpy()


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN otherwise rounds float32 to 10 bits, by amounts that depend on the batch size."""
    previous, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = previous
