"""A filter that DuckDB pushed to a scan, asked about some of its columns at a time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints

Mask = NDArray[np.bool_]


class Coded(NamedTuple):
    """The column `values[codes]`, of strings or integers, with None for null."""

    codes: NDArray[np.integer[Any]]
    values: Sequence[Any]

    @staticmethod
    def constant(value: str | int | None) -> "Coded":
        return Coded(np.zeros(1, np.int8), [value])


Known = Mapping[str, Ints | Coded]  # the columns broadcast against each other


class Verdict(NamedTuple):
    """For each row of the known columns, whether some, and whether all, rows like it pass."""

    possible: Mask
    certain: Mask


class Predicate:
    """This one passes every row."""

    columns: Sequence[str] = ()

    def judge(self, known: Known) -> Verdict:
        passes = np.ones(shape_of(known), bool)
        return Verdict(passes, passes)


def shape_of(known: Known) -> tuple[int, ...]:
    return np.broadcast_shapes(*((c.codes if isinstance(c, Coded) else c).shape for c in known.values()))
