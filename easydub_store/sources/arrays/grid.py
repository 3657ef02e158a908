"""One ensemble of a user's values, indexed by model and sample id, without a copy of them."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Floats, Ints, as_float32, is_consecutive, positions_in, selector
from easydub_store.metrics.margins import logarithms
from easydub_store.sources.arrays.context import Portion
from easydub_store.sources.arrays.covers import Covers

_VALUES_AT_ONCE = 2**21


class Placed(NamedTuple):
    portion: Portion
    models: Ints  # the number of the model in each of its rows


class Grid:
    """Float32 (model, sample[, class]), with a column for each of the store's samples and NaN outside `splits`.

    `grid[models]` is a Grid. `grid[models, samples]` is an array, of every one of those models on those samples.
    """

    def __init__(self, placed: Sequence[Placed], models: Ints, covers: Covers, splits: tuple[str, ...]) -> None:
        self.placed, self._models, self.covers, self.splits = placed, models, covers, splits
        self.shape = (len(models), covers.lengths["all"], *placed[0].portion.values.shape[2:])

    def __len__(self) -> int:
        return len(self._models)

    def __iter__(self) -> Iterator[Floats]:
        return (self[model, :] for model in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, tuple):
            return Grid(self.placed, self._models[index], self.covers, self.splits)
        models = self._models[index[0]]
        values = self._read(np.atleast_1d(models), index[1])
        return values if models.ndim else values[0]

    def blocks(self, cover: str) -> Iterator[Ints]:
        """A cover's sample ids, as many at a time as are worth reading for all models."""
        size = max(1, _VALUES_AT_ONCE // (len(self) * prod(self.shape[2:])))
        return (self.covers.block(cover, start, size) for start in range(0, self.covers.lengths[cover], size))

    def _read(self, models: Ints, samples: slice | Ints) -> Floats:
        first, numbers = self.placed[0]
        if len(self.placed) == 1 and first.cover == "all" and self.splits == self.covers.splits:
            chosen = samples if isinstance(samples, slice) else selector(samples)
            return _taken(first, positions_in(numbers, models), chosen)
        ids = np.arange(*samples.indices(self.shape[1])) if isinstance(samples, slice) else samples
        out = np.full((len(models), len(ids), *self.shape[2:]), np.nan, np.float32)
        columns: dict[str, tuple[slice | Ints, slice | Ints]] = {}
        for portion, numbers in self.placed:
            rows = positions_in(numbers, models)
            if len(out_rows := np.flatnonzero(rows >= 0)):
                if portion.cover not in columns:
                    columns[portion.cover] = self._columns(portion.cover, ids)
                out_columns, own_columns = columns[portion.cover]
                out[_outer(out_rows, out_columns)] = _taken(portion, rows[out_rows], own_columns)
        return out

    def _columns(self, cover: str, ids: Ints) -> tuple[slice | Ints, slice | Ints]:
        """Which of the ids the cover supplies, and from which of its columns."""
        is_held = self.covers.has(cover, ids)
        for split in self.covers.splits_of(cover).difference(self.splits):
            is_held &= ~self.covers.has(split, ids)
        return selector(np.flatnonzero(is_held)), selector(self.covers.columns(cover, ids[is_held]))


def _outer(rows: Ints, columns: slice | Ints) -> tuple[Any, ...]:
    if is_consecutive(rows) or isinstance(columns, slice):
        return selector(rows), columns
    return np.ix_(rows, columns)


def _taken(portion: Portion, rows: Ints, columns: slice | Ints) -> Floats:
    values: NDArray[Any] = portion.values[_outer(rows, columns)]
    return as_float32(logarithms(values) if portion.are_probabilities else values)
