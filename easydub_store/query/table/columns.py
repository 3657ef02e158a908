"""The table's columns: those that say what a row is, and an estimate for each figure that the registry shows here."""

from typing import NamedTuple

import pyarrow as pa

from easydub_store.query.measures import REGISTRY
from easydub_store.query.measures.measure import AVERAGE, WHOLE, Better, Metric
from easydub_store.storage.tables import KEY_FIELDS

_NO_MOVEMENT = 1e-5
_NEEDS = {
    "p95": "margins on {splits}",
    "gaussian_kl": "2 models and 4 oracles, on {splits}",
    "mia": "margins on {splits}",
    "cost": "models that were added with `cost=`",
}


class Estimate(NamedTuple):
    split: str
    figure: str
    metric: Metric

    @property
    def name(self) -> str:
        return self.figure if self.split == WHOLE else f"{self.split}_{self.figure}"

    @property
    def error(self) -> str:
        """The name of its standard error's column."""
        return f"{self.name}_se"

    @property
    def better(self) -> Better:
        return self.metric.figures[self.figure]

    @property
    def depends_on_counts(self) -> bool:
        return self.figure == "p95"

    @property
    def fewest_for_an_error(self) -> int:
        """Of two models, leaving one out leaves a single one, whose p95 is KLOM's ceiling whatever the method."""
        return 3 if self.figure == "p95" else 2

    def is_unmeasured(self, error: float) -> bool:
        """Near its ceiling KLOM takes only a few values, so leaving out a model may not move a p95 that is noisy."""
        return self.figure == "p95" and error < _NO_MOVEMENT

    @property
    def needs(self) -> str:
        splits = "every split" if self.split in (AVERAGE, WHOLE) else f"the {self.split} split"
        return _NEEDS.get(self.figure, "logits and labels on {splits}").format(splits=splits)


LEADING = [
    *KEY_FIELDS,
    *((name, pa.int64()) for name in ("n_models", "n_oracles", "rank")),
    ("tied_with_best", pa.bool_()),
    ("warnings", pa.string()),
]
TRAILING = [
    *((name, pa.string()) for name in ("family", "params", "rank_by", "per", "variant")),
    ("version", pa.int64()),
]

# The distances, which are averaged over the splits, stand first.
_METRICS = sorted((each for each in REGISTRY if "table" in each.shown_in), key=lambda each: AVERAGE not in each.splits)
_ESTIMATES = (Estimate(split, figure, each) for each in _METRICS for figure in each.figures for split in each.splits)
ESTIMATES = {estimate.name: estimate for estimate in _ESTIMATES}


def schema_of(estimates: list[Estimate]) -> pa.Schema:
    numbers = [(name, pa.float64()) for estimate in estimates for name in (estimate.name, estimate.error)]
    return pa.schema([*LEADING, *numbers, *TRAILING])
