"""A filter that DuckDB pushed to a scan, asked about some of its columns at a time."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints

Mask = NDArray[np.bool_]
Item = TypeVar("Item", bound=tuple[Any, ...])


class Coded(NamedTuple):
    """The column `values[codes]`, of strings or integers, with None for null."""

    codes: NDArray[np.integer[Any]]
    values: Sequence[Any]


class Between(NamedTuple):
    """Of some stretches of rows, the least and the greatest that one column holds in each."""

    least: Ints
    greatest: Ints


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

    def may_pass(self, constants: Known, stretches: Mapping[str, Between]) -> Mask:
        """For each stretch, False only if none of its rows can pass."""
        return np.ones(len(next(iter(stretches.values())).least), bool)

    def passing(self, rows: Sequence[Item], names: Sequence[str]) -> list[Item]:
        """Those that can pass, of some tuples that begin with these columns."""
        if not rows:
            return []
        columns = (Coded(np.arange(len(rows)), values) for values in zip(*rows, strict=True))
        verdict = self.judge(dict(zip(names, columns, strict=False)))
        return list(compress(rows, verdict.possible))


def constants(**values: str | int | None) -> Known:
    return {name: Coded(np.zeros(1, np.int8), [value]) for name, value in values.items()}


def shape_of(known: Known) -> tuple[int, ...]:
    return np.broadcast_shapes(*((c.codes if isinstance(c, Coded) else c).shape for c in known.values()))
