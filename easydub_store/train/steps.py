"""The parts of a recipe that are code: the optimizer, the schedule and the augmentation, ours or the user's."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from easydub_store._base.errors import StoreError
from easydub_store.train.recipe import OPTIMIZER_DEFAULTS, Recipe
from easydub_store.train.seeds import seeded
from easydub_store.train.user_code import fingerprint, trying

_PADDING = 4


def flip(images: Tensor) -> Tensor:
    is_flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(is_flipped, images.flip(3), images)


def crop_flip(images: Tensor) -> Tensor:
    """Each image shifted by up to four pixels each way, its edges reflected, and flipped half of the time."""
    n_images, _, height, width = images.shape
    padded = nn.functional.pad(images, [_PADDING] * 4, mode="reflect")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * _PADDING + 1, (2, n_images), device=images.device)
    return flip(windows[torch.arange(n_images, device=images.device), :, top, left])


def _triangular(recipe: Recipe, epoch: float) -> float:
    return min(epoch / recipe.peak_epoch, (recipe.epochs - epoch) / (recipe.epochs - recipe.peak_epoch))


_SCHEDULES: dict[str, Callable[[Recipe, float], float]] = {
    "triangular": _triangular,
    "cosine": lambda recipe, epoch: (1 + math.cos(math.pi * epoch / recipe.epochs)) / 2,
    "constant": lambda recipe, epoch: 1.0,
}
_AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda inputs: inputs,
    "flip": flip,
    "crop_flip": crop_flip,
}
BUILT_IN = {"optimizer": tuple(OPTIMIZER_DEFAULTS), "schedule": tuple(_SCHEDULES), "augment": tuple(_AUGMENTATIONS)}


class Steps:
    """`own` has the user's functions, by the part that each replaces."""

    def __init__(self, recipe: Recipe, own: Mapping[str, Callable[..., Any]]) -> None:
        self._recipe, self._own = recipe, own
        self.augment = own["augment"] if "augment" in own else _AUGMENTATIONS[recipe.augment]

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        recipe, weights = self._recipe, list(parameters)
        if "optimizer" in self._own:
            return self._own["optimizer"](weights)
        settings: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
        settings["fused"] = weights[0].device.type != "mps"
        if recipe.optimizer != "sgd":
            kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
            return kind(weights, betas=(recipe.momentum or 0.0, 0.999), **settings)
        optimizer = torch.optim.SGD(weights, momentum=recipe.momentum or 0.0, **settings)
        # Fused SGD leaves these uninitialised when the scaler skips the first step, which it often does.
        for weight in weights:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return optimizer

    def factor(self, epoch: float) -> float:
        """What the optimizer's rates are multiplied by, after so many epochs."""
        if "schedule" in self._own:
            return float(self._own["schedule"](epoch / self._recipe.epochs))
        return _SCHEDULES[self._recipe.schedule](self._recipe, epoch)

    def fingerprints(self, model: nn.Module, inputs: Tensor) -> dict[str, str]:
        """Tries each part, and says what those of the user's do."""
        found = {
            "optimizer": self._try_optimizer(model),
            "schedule": self._try_schedule(),
            "augment": self._try_augment(inputs),
        }
        return {part: fingerprint(found[part]) for part in self._own}

    def _try_optimizer(self, model: nn.Module) -> object:
        fix = "It must take a list of parameters, and return a torch.optim.Optimizer."
        with trying(f"The optimizer {self._recipe.optimizer}", fix):
            optimizer = self.optimizer(model.parameters())
            # Not the settings that are off, to which each version of torch adds some.
            groups = [{k: v for k, v in group.items() if k != "params" and v} for group in optimizer.param_groups]
        return type(optimizer).__name__, [sorted(group.items()) for group in groups]

    def _try_schedule(self) -> object:
        fix = "It must take the share of training that is done, from 0 to 1, and return a factor for the rate."
        with trying(f"The schedule {self._recipe.schedule}", fix):
            factors = [round(self.factor(self._recipe.epochs * k / 101), 6) for k in range(101)]
        if not all(0 <= factor < math.inf for factor in factors):
            raise StoreError(f"The schedule {self._recipe.schedule} gives a negative or endless factor. {fix}")
        return factors

    def _try_augment(self, inputs: Tensor) -> object:
        name = f"The augmentation {self._recipe.augment}"
        fix = "It must take a batch of inputs, and return one of the same length. Ours take images, channels first."
        with trying(name, fix), seeded(0):
            batches = [self.augment(inputs.clone()) for _ in range(8)]
            if any(not isinstance(batch, Tensor) or len(batch) != len(inputs) for batch in batches):
                raise StoreError(f"{name} does not return a batch. {fix}")
        values = torch.cat([batch.flatten() for batch in batches]).double()
        weights = torch.arange(len(values), dtype=torch.float64).sin()
        return f"{values.square().sum():.3g} {values @ weights:.3g}"  # few digits, which any machine agrees on
