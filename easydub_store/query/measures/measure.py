"""The kinds of metric in the registry. Each gives figures, and each figure is an array with a value for each group.

The first group is all of a method's models. `table` adds others for its standard errors; `audit` has only that one.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal, NamedTuple

from easydub_store._base.arrays import Doubles, Floats
from easydub_store.metrics.jackknife import Members
from easydub_store.query.engine.sheet import Sheet
from easydub_store.query.engine.summaries import Summary
from easydub_store.query.engine.tasks import Job
from easydub_store.query.measures.needs import Needs, both_sides
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import SPLITS
from easydub_store.storage.selection import Side

Better = Literal["lower", "higher", "as the oracles"]
Figures = dict[tuple[str, str], Doubles]  # by split and name

AVERAGE, WHOLE = "average", ""  # in a split's place: the mean of the splits, and a figure that belongs to none


class Work(NamedTuple):
    """What one measure is asked of one pair."""

    catalog: Catalog
    request: Request
    sides: tuple[Side, ...]
    forget_set: int
    members: Members  # of the first side

    def margins(self, side: Side, split: str, n_samples: int | None = None) -> Floats:
        sample_ids = self.catalog.runs(split, self.forget_set).ids(0, n_samples)
        copy_of = self.forget_set if split == "forget" else None
        return self.catalog.read(side.key, "margins", side.model_ids, sample_ids, copy_of)

    def group_means(self, by_model: Doubles) -> Doubles:
        return self.members @ by_model / self.members.sum(axis=1)


class Values(NamedTuple):
    """What a measure's job left on a sheet for one split: a row for each column and group, and then any others."""

    sheet: Sheet
    number: int
    split: str
    measure: "Measure"
    work: Work

    @property
    def summary(self) -> Summary:
        return self.sheet.summary(self.number, self.split)

    def mean(self, column: str) -> Doubles:
        """For each group, over the samples on which it is defined."""
        return self.summary.means[self._rows(column)]

    def pieces(self, column: str) -> Iterator[Doubles]:
        return self.sheet.pieces(self.number, self.split, self._rows(column).start)

    def other_row(self, row: int) -> Doubles:
        return self.sheet.get(self.number, self.split, len(self.measure.columns) * len(self.work.members) + row)

    def _rows(self, column: str) -> slice:
        position, n_groups = self.measure.columns.index(column), len(self.work.members)
        return slice(position * n_groups, (position + 1) * n_groups)


def means(values: Values) -> dict[str, Doubles]:
    return {column: values.mean(column) for column in values.measure.columns}


@dataclass(frozen=True)
class Metric:
    figures: Mapping[str, Better]
    _: KW_ONLY
    splits: tuple[str, ...] = SPLITS
    shown_in: tuple[str, ...] = ("audit",)
    only_when_asked: bool = False


@dataclass(frozen=True)
class Measure(Metric):
    """Worked out sample by sample, in blocks, on threads or on Dask."""

    per_sample: Callable[..., Doubles]  # a (model, sample) block for each side in, a row for each column out
    needs: Needs = both_sides
    summary: Callable[[Values], Mapping[str, Doubles | float]] = means
    named_rows: tuple[str, ...] = ()  # where they differ from the figures
    n_other_rows: Callable[[tuple[Side, ...]], int] = lambda sides: 0
    percents: tuple[float, ...] = ()  # the percentiles that `summary` needs of every row
    takes_groups: bool = False  # as `table` needs: `per_sample` first gets the members and the variant

    @property
    def columns(self) -> tuple[str, ...]:
        """The per-sample values, as SQL names them."""
        return self.named_rows or tuple(self.figures)

    def job(self, work: Work, splits: tuple[str, ...]) -> Job:
        function = self.per_sample
        if self.takes_groups:
            function = partial(function, work.members, work.request.variant)
        n_rows = len(self.columns) * len(work.members) + self.n_other_rows(work.sides)
        its_splits = tuple(split for split in splits if split in self.splits)
        n_ranked = n_rows if self.percents else 0
        return Job(work.sides, work.forget_set, its_splits, function, n_rows, n_ranked, self.percents)


@dataclass(frozen=True)
class ModelMeasure(Metric):
    """Worked out model by model, since it needs several splits at once. Its figures belong to its one split."""

    function: Callable[[Work], Mapping[str, Doubles | float]]
    needs: Needs


@dataclass(frozen=True)
class Derived(Metric):
    """One figure, from a method's other figures and the oracles'. It is left out where one that it uses is lacking."""

    function: Callable[[Figures, Figures], Doubles]
    uses: tuple[str, ...]
