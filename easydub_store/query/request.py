"""The options of a score. They are checked once, where the user calls, and passed whole."""

from dataclasses import dataclass
from typing import Any, Self

from easydub_store._base.arguments import check_amount, check_choice
from easydub_store.metrics.floor import FLOORS
from easydub_store.metrics.klom import VARIANTS
from easydub_store.query.engine.units import SAMPLE, UNITS
from easydub_store.storage.selection import Selection, Side


@dataclass(frozen=True)
class Request(Selection):
    """A selection, and how to score it."""

    variant: str = "easydub"
    floor: str = "normal"
    scheduler: Any = None
    rmia_a: float = 0.3
    min_k: float = 0.2
    per: str = SAMPLE
    by: str | None = None  # a column of `samples`

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("variant", self.variant, VARIANTS)
        check_choice("floor", self.floor, FLOORS)
        check_choice("per", self.per, UNITS)
        check_amount("rmia_a", self.rmia_a, most=1)
        check_amount("min_k", self.min_k, most=1)

    @classmethod
    def like(cls, selection: Selection) -> Self:
        return cls(**vars(selection))

    def counts(self, models: Side, oracles: Side) -> tuple[int, int]:
        """Return the two counts. By default, a measured floor is left enough oracles to stand in for the models."""
        n_models, n_oracles = super().counts(models, oracles)
        if self.floor == "oracles" and self.matches_oracles_to_models and n_oracles > n_models:
            n_oracles = max(n_models, min(n_oracles, oracles.size - n_models))
        return n_models, n_oracles
