"""The record of how a benchmark's models are made. Its defaults are the published recipe.

It holds no code. For each function of the user's it has a name, and a fingerprint of what the function gives.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from easydub_store._base.errors import StoreError
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN

Positive = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0, le=1e38)]

RESNET9 = "resnet9"
OPTIMIZER_DEFAULTS = {
    "sgd": {"learning_rate": 0.05, "momentum": 0.9, "weight_decay": 5e-4},
    "adam": {"learning_rate": 1e-3, "momentum": 0.9, "weight_decay": 0.0},
    "adamw": {"learning_rate": 1e-3, "momentum": 0.9, "weight_decay": 0.01},
}
OPTIMIZER_SETTINGS = ("learning_rate", "momentum", "weight_decay")
SETTINGS = ("epochs", "batch_size", "optimizer", *OPTIMIZER_SETTINGS, "schedule", "peak_epoch", "augment", "width")

# Recorded only where they are used, so that the published recipe reads the same in every store.
_OPTIONAL = ("optimizer", "schedule", "augment", "data", "data_checksum", "fingerprints")


class Checksum(NamedTuple):
    """Of a dataset's inputs in their order. Not a hash, since another machine may round their last bits otherwise."""

    value: float
    tolerance: float

    def matches(self, other: "Checksum") -> bool:
        return abs(self.value - other.value) <= self.tolerance


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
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
    def for_any_network() -> "Recipe":
        """AdamW asks for less tuning than SGD does."""
        return Recipe().changed(width=None, batch_size=64, optimizer="adamw")

    def changed(self, **changes: Any) -> "Recipe":
        """Another number of epochs keeps the schedule's shape, and another optimizer brings its own settings."""
        implied: dict[str, Any] = {}
        epochs, optimizer = changes.get("epochs", self.epochs), changes.get("optimizer", self.optimizer)
        if epochs != self.epochs:
            implied["peak_epoch"] = self.peak_epoch * epochs / self.epochs
        if optimizer != self.optimizer:
            implied |= OPTIMIZER_DEFAULTS.get(optimizer, dict.fromkeys(OPTIMIZER_SETTINGS))
        return Recipe.of(self.facts | implied | changes)

    @property
    def facts(self) -> dict[str, Any]:
        facts, usual = msgspec.structs.asdict(self), msgspec.structs.asdict(Recipe())
        return {name: value for name, value in facts.items() if name not in _OPTIONAL or value != usual[name]}

    @property
    def text(self) -> str:
        return json.dumps(self.facts, sort_keys=True)

    def differences(self, asked: "Recipe") -> list[str]:
        """In words, this recipe's side first. A function that was only renamed is no difference."""
        found = []
        for name in ("architecture", *SETTINGS):
            ours, theirs = getattr(self, name), getattr(asked, name)
            if self.fingerprints.get(name, ours) != asked.fingerprints.get(name, theirs):
                found.append(f"{name} {ours}, not {theirs}" if ours != theirs else f"{name} {ours} has changed")
        if self.data_checksum and asked.data_checksum:
            is_same_data = self.data_checksum.matches(asked.data_checksum)
        else:
            is_same_data = self.data_checksum == asked.data_checksum
        if not is_same_data:
            found.append(f"data {self.data or 'from files'}, not {asked.data or 'from files'}")
        return found


def has_references(catalog: Catalog) -> bool:
    """Whether there are models that a recipe answers for."""
    return any(method in (PRETRAIN, ORACLE) for method, _ in catalog.families())


def recorded_facts(catalog: Catalog) -> dict[str, Any]:
    """The benchmark's recipe; or, where its first models came with none, that of the models last trained into it."""
    if facts := catalog.dataset.recipe:
        names_code = "fingerprints" in facts or "data" in facts
        return {} if names_code and not has_references(catalog) else facts  # a run that made no model binds nobody
    rows = [] if catalog.is_raw_tree else catalog.models.values()
    trained = [row for row in rows if row["origin"] == "trained" and row["method"] in (PRETRAIN, ORACLE)]
    return json.loads(trained[-1]["recipe"] or "{}") if trained else {}
