"""How a benchmark's models are trained. The defaults are the published recipe."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from easydub_store._base.errors import StoreError
from easydub_store.storage.keys import EnsembleKey

Positive = Annotated[int, Meta(ge=1)]


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    architecture: Literal["resnet9"] = "resnet9"
    width: Annotated[int, Meta(ge=1, le=1024)] = 64
    epochs: Positive = 24
    batch_size: Positive = 256
    learning_rate: float = 0.4
    peak_epoch: Annotated[float, Meta(gt=0)] = 5.0
    momentum: float = 0.9
    weight_decay: float = 5e-4

    @staticmethod
    def of(facts: Mapping[str, Any]) -> "Recipe":
        try:
            return msgspec.convert(facts, Recipe)
        except msgspec.ValidationError as error:
            raise StoreError(f"Cannot train by the recipe {dict(facts)}: {error}.") from None

    def changed(self, **changes: int | None) -> "Recipe":
        """Another number of epochs keeps the schedule's shape."""
        facts = self.facts | {name: value for name, value in changes.items() if value is not None}
        if Recipe.of(facts).epochs != self.epochs:
            facts["peak_epoch"] = self.peak_epoch * facts["epochs"] / self.epochs
        return Recipe.of(facts)

    @property
    def facts(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)

    @property
    def text(self) -> str:
        return json.dumps(self.facts, sort_keys=True)

    def rate(self, step: int, steps_per_epoch: int) -> float:
        """Up in a line from 0, then down to 0."""
        epoch = step / steps_per_epoch
        rise, fall = epoch / self.peak_epoch, (self.epochs - epoch) / (self.epochs - self.peak_epoch)
        return self.learning_rate * min(rise, fall)


def private_seed(seed: int, key: EnsembleKey) -> int:
    """The same seed in two ensembles must give unrelated models, or their margins would agree too well."""
    digest = hashlib.sha256(json.dumps([seed, key.method, key.forget_set]).encode()).digest()
    return int.from_bytes(digest[:7], "little")
