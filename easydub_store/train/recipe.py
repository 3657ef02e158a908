"""How a benchmark's models are made: the record that a store keeps, and the code that carries it out.

The defaults are the published recipe. The record holds no code: for each function of the user's it has a name, and a
fingerprint of what the function gives.
"""

import copy
import json
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct
from torch import Tensor, nn
from torch.optim import Optimizer

from easydub_store._base.arguments import check_count
from easydub_store._base.messages import StoreError, some
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import REFERENCES
from easydub_store.train.data import Checksum, Inputs, map_tensors, tensors_of
from easydub_store.train.user_code import digest, find_function, name_of_function, seeded, trying

Positive = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0, le=1e38)]

RESNET9 = "resnet9"
OPTIMIZER_DEFAULTS = {
    "sgd": {"learning_rate": 0.05, "momentum": 0.9, "weight_decay": 5e-4},
    "adam": {"learning_rate": 1e-3, "momentum": 0.9, "weight_decay": 0.0},
    "adamw": {"learning_rate": 1e-3, "momentum": 0.9, "weight_decay": 0.01},
}
_SETTINGS_OF = {"optimizer": ("learning_rate", "momentum", "weight_decay"), "loss": ("label_smoothing",)}
_IDENTITIES = ("data", "data_checksum", "fingerprints")
# Recorded only where they are used, so that the published recipe reads the same in every store.
_OPTIONAL = ("optimizer", "schedule", "augment", "loss", "label_smoothing", *_IDENTITIES)
_PADDING = 4


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of training, with what identifies the user's code and data."""

    architecture: str = RESNET9
    width: Annotated[int, Meta(ge=1, le=1024)] | None = 64
    epochs: Positive = 24
    batch_size: Positive = 256
    learning_rate: Amount | None = 0.4  # None, as the next two, with an optimizer of the user's
    peak_epoch: Annotated[float, Meta(gt=0)] = 5.0
    momentum: Annotated[float, Meta(ge=0, lt=1)] | None = 0.9
    weight_decay: Amount | None = 5e-4
    optimizer: str = "sgd"
    schedule: str = "triangular"
    augment: str = "none"
    loss: str = "cross_entropy"
    label_smoothing: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    data: str | None = None  # None for CIFAR-10's files
    data_checksum: Checksum | None = None
    fingerprints: dict[str, str] = {}

    def __post_init__(self) -> None:
        if self.peak_epoch >= self.epochs:
            raise ValueError("peak_epoch must be less than epochs")

    @staticmethod
    def of(facts: Mapping[str, Any]) -> "Recipe":
        try:
            return msgspec.convert(facts, Recipe)
        except msgspec.ValidationError as error:
            raise StoreError(f"Cannot train by this recipe: {str(error).replace('$.', '')}.") from None

    @staticmethod
    def usual_for(architecture: str) -> "Recipe":
        """Return the published recipe for ResNet9. A user's network gets AdamW, which needs less tuning than SGD."""
        return Recipe() if architecture == RESNET9 else Recipe().changed(width=None, batch_size=64, optimizer="adamw")

    def changed(self, **changes: Any) -> "Recipe":
        """Return a changed copy. New epochs keep the schedule's shape, and a new optimizer brings its own settings."""
        implied: dict[str, Any] = {}
        if (epochs := changes.get("epochs", self.epochs)) != self.epochs:
            implied["peak_epoch"] = self.peak_epoch * epochs / self.epochs
        if (optimizer := changes.get("optimizer", self.optimizer)) != self.optimizer:
            implied |= OPTIMIZER_DEFAULTS.get(optimizer, dict.fromkeys(_SETTINGS_OF["optimizer"]))
        return Recipe.of(self.facts | implied | changes)

    @property
    def facts(self) -> dict[str, Any]:
        facts, usual = msgspec.structs.asdict(self), msgspec.structs.asdict(Recipe())
        return {name: value for name, value in facts.items() if name not in _OPTIONAL or value != usual[name]}

    @property
    def text(self) -> str:
        return json.dumps(self.facts, sort_keys=True)

    @property
    def fingerprint(self) -> str:
        """A digest that recipes with no `differences` share."""
        value, tolerance = self.data_checksum or (0, 0)
        # Rounded far beyond its tolerance, so that machines agree on it.
        data = (round(value / (100 * tolerance)), f"{tolerance:.2g}") if tolerance else None
        settings = {name: self.facts[name] for name in ("architecture", *SETTINGS) if name in self.facts}
        return digest((sorted((settings | self.fingerprints).items()), data))

    def differences(self, asked: "Recipe") -> list[str]:
        """Put each difference in words, this recipe's side first. Renaming a function makes no difference."""
        found = []
        for name in ("architecture", *SETTINGS):
            ours, theirs = getattr(self, name), getattr(asked, name)
            if self.fingerprints.get(name, ours) != asked.fingerprints.get(name, theirs):
                found.append(f"{name} {ours}, not {theirs}" if ours != theirs else f"{name} {ours} has changed")
        if not self.is_of_data(asked.data_checksum):
            found.append(f"data {self.data or 'from files'}, not {asked.data or 'from files'}")
        return found

    def is_of_data(self, checksum: Checksum | None) -> bool:
        if not (self.data_checksum and checksum):
            return self.data_checksum == checksum
        return abs(self.data_checksum.value - checksum.value) <= self.data_checksum.tolerance


SETTINGS = [name for name in Recipe.__struct_fields__ if name not in ("architecture", *_IDENTITIES)]


class RecipeChanges:
    """What the user changes in a recipe: `settings` as a recipe records them, and the `functions` among them."""

    def __init__(self, recipe: Any = None, **shorthands: int | None) -> None:
        """Check the user's `recipe=`, and join it with `shorthands`: the settings that are arguments of their own."""
        if not isinstance(recipe, Mapping | None):
            raise StoreError(f"`recipe=` is a {type(recipe).__name__}. Give a dict of any of {some(SETTINGS, 20)}.")
        given = dict(recipe or {})
        if unknown := [name for name in given if name not in SETTINGS]:
            raise StoreError(f"A recipe has no setting {some(unknown)}. Its settings are: {some(SETTINGS, 20)}.")
        for name, value in shorthands.items():
            if value is not None and given.setdefault(name, value) != value:
                raise StoreError(f"`{name}=` is {value}, but the recipe has {given[name]}. Give it once.")
            check_count(name, value)
        check_count("epochs", given.get("epochs"))
        if "augment" in given and given["augment"] is None:
            given["augment"] = "none"
        given |= {name: value.item() for name, value in given.items() if isinstance(value, np.generic)}
        self.settings = {name: value for name, value in given.items() if value is not None}
        self.functions: dict[str, Callable[..., Any]] = {}
        for part, built_in in BUILT_IN.items():
            if (code := self.settings.get(part)) is None or code in built_in:
                continue
            if not callable(code) and ":" not in str(code):
                raise StoreError(
                    f"There is no {part} {code!r}. Use one of {some(built_in)}, or a function of your own."
                )
            if unused := self.settings.keys() & _SETTINGS_OF.get(part, ()):
                raise StoreError(f"Your {part} has its own settings, so set {some(sorted(unused))} where it is made.")
            self.functions[part] = find_function(code)
            self.settings[part] = name_of_function(self.functions[part])


def has_references(catalog: Catalog) -> bool:
    """Whether the store has pretrain models or oracles, which are what its recipe describes."""
    return any(method in REFERENCES for method, _ in catalog.method_sets())


def recorded_recipe(catalog: Catalog) -> Recipe | None:
    """Return the store's recipe. If its first models came with none, it is that of the models last trained into it."""
    if facts := catalog.dataset.recipe:
        names_code = "fingerprints" in facts or "data" in facts
        is_binding = not names_code or has_references(catalog)  # code that made no model may still be changed
        return Recipe.of(facts) if is_binding else None
    rows = [] if catalog.is_raw_tree else catalog.models.values()
    texts = [row["recipe"] for row in rows if row["origin"] == "trained" and row["method"] in REFERENCES]
    return Recipe.of(json.loads(texts[-1])) if texts and texts[-1] else None


def flip(images: Tensor) -> Tensor:
    is_flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(is_flipped, images.flip(3), images)


def crop_flip(images: Tensor) -> Tensor:
    """Shift each image by up to four pixels each way, reflecting its edges, and flip it half of the time."""
    n_images, _, height, width = images.shape
    padded = nn.functional.pad(images, [_PADDING] * 4, mode="reflect")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * _PADDING + 1, (2, n_images), device=images.device)
    return flip(windows[torch.arange(n_images, device=images.device), :, top, left])


_AUGMENTATIONS: dict[str, Callable[[Any], Any]] = {"none": lambda inputs: inputs, "flip": flip, "crop_flip": crop_flip}
BUILT_IN = {
    "optimizer": tuple(OPTIMIZER_DEFAULTS),
    "schedule": ("triangular", "cosine", "constant"),
    "augment": tuple(_AUGMENTATIONS),
    "loss": ("cross_entropy",),
}


class Steps:
    """The parts of a recipe that are code. `own` has the user's functions, by the part that each replaces."""

    def __init__(self, recipe: Recipe, own: Mapping[str, Callable[..., Any]], device: torch.device) -> None:
        self._recipe = recipe
        self._own = own
        self._device = device
        self.loss = own.get("loss") or partial(nn.functional.cross_entropy, label_smoothing=recipe.label_smoothing)
        if isinstance(self.loss, nn.Module):  # which may hold the classes' weights
            self.loss = copy.deepcopy(self.loss).to(device)
        self.augment = own["augment"] if "augment" in own else _AUGMENTATIONS[recipe.augment]

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        recipe = self._recipe
        weights = list(parameters)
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
        """Return the factor on the optimizer's rates after so many epochs."""
        schedule, peak, n_epochs = self._recipe.schedule, self._recipe.peak_epoch, self._recipe.epochs
        if schedule == "triangular":
            return min(epoch / peak, (n_epochs - epoch) / (n_epochs - peak))
        if schedule == "cosine":
            return (1 + math.cos(math.pi * epoch / n_epochs)) / 2
        return 1.0 if schedule == "constant" else float(self._own["schedule"](epoch / n_epochs))

    def fingerprints(self, model: nn.Module, inputs: Inputs, n_classes: int) -> dict[str, str]:
        """Try each part, and return a digest of what each of the user's does."""
        found = {
            "optimizer": self._try_optimizer(model),
            "schedule": self._try_schedule(),
            "augment": self._try_augment(inputs),
            "loss": self._try_loss(n_classes),
        }
        return {part: digest(found[part]) for part in self._own}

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

    def _try_augment(self, inputs: Inputs) -> object:
        name = f"The augmentation {self._recipe.augment}"
        n_samples = len(tensors_of(inputs)[0])
        fix = "It must take a batch of inputs, and return one of the same length. Ours take images, channels first."
        with trying(name, fix), seeded(0):
            tensors = [each for _ in range(8) for each in tensors_of(self.augment(map_tensors(torch.clone, inputs)))]
            if any(not isinstance(each, Tensor) or len(each) != n_samples for each in tensors):
                raise StoreError(f"{name} does not return a batch. {fix}")
        values = torch.cat([each.flatten() for each in tensors]).double()
        weights = torch.arange(len(values), dtype=torch.float64).sin()
        return f"{values.square().sum():.3g} {values @ weights:.3g}"  # few digits, which any machine agrees on

    def _try_loss(self, n_classes: int) -> object:
        """Return the loss of a made-up batch, at three scales of logits."""
        n_rows = min(max(n_classes, 16), 1000)
        logits = torch.arange(n_rows * n_classes).sin().reshape(n_rows, -1).to(self._device)
        labels = (torch.arange(n_rows) % n_classes).to(self._device)
        fix = "It must take a batch's logits and labels, and return their mean loss as a tensor of one number."
        with trying(f"The loss {self._recipe.loss}", fix), seeded(0):
            return [f"{self.loss(scale * logits, labels).item():.4g}" for scale in (1, 3, 10)]
