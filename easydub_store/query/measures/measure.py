"""What a measure is: the models that it needs, a function of their margins, and a summary of that function's values."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles
from easydub_store.query.engine import summary
from easydub_store.query.engine.sheet import Sheet
from easydub_store.query.engine.tasks import Job
from easydub_store.query.measures.needs import Needs, both_sides
from easydub_store.storage.keys import SPLITS
from easydub_store.storage.selection import Side

Better = Literal["lower", "higher", "as the oracles"]
Figures = dict[tuple[str, str], float]  # by split and name


class Values(NamedTuple):
    """What one job of a measure left on a sheet."""

    sheet: Sheet
    number: int
    job: Job
    columns: tuple[str, ...]

    def pieces(self, split: str, column: str) -> Iterator[Doubles]:
        return self.sheet.pieces(self.number, split, self.columns.index(column))

    def mean(self, split: str, column: str, function: Callable[[Doubles], Doubles] = np.asarray) -> float:
        return summary.mean(lambda: map(function, self.pieces(split, column)), self.sheet.length(self.number, split))

    def by_model(self, split: str) -> Doubles:
        """The rows that follow the named ones."""
        return np.array(
            [self.sheet.get(self.number, split, row) for row in range(len(self.columns), self.job.n_values)]
        )


def means(values: Values, split: str) -> list[float]:
    return [values.mean(split, column) for column in values.columns]


@dataclass(frozen=True)
class Measure:
    figures: Mapping[str, Better]  # what `summary` gives for a split, in order
    per_sample: Callable[..., Doubles]  # a (model, sample) block for each side in, a row for each column out
    needs: Needs = both_sides
    summary: Callable[[Values, str], list[float]] = means
    splits: tuple[str, ...] = SPLITS
    named_rows: tuple[str, ...] = ()  # where they differ from the figures
    n_more_rows: Callable[[tuple[Side, ...]], int] | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The per-sample values, as SQL names them."""
        return self.named_rows or tuple(self.figures)

    def job(self, sides: tuple[Side, ...], forget_set: int, splits: tuple[str, ...]) -> Job:
        n_rows = len(self.columns) + (self.n_more_rows(sides) if self.n_more_rows else 0)
        return Job(sides, forget_set, tuple(split for split in splits if split in self.splits), self.per_sample, n_rows)


class Derived(NamedTuple):
    """A figure worked out from a method's other figures and the oracles'. It raises KeyError where one is lacking."""

    name: str
    better: Better
    split: str
    function: Callable[[Figures, Figures], float]
