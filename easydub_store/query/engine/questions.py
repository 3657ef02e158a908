"""Questions about a sheet's values, answered piece by piece where they are kept, and many in one pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from easydub_store._base.arrays import Doubles, Ints
from easydub_store.query.engine.keepers import Fold, Keeper
from easydub_store.query.engine.pieces import Part, Piece
from easydub_store.query.engine.units import SEQUENCE, Group, Stretch, Units

PASS_BYTES = 32 * 2**20  # what one pass may collect
_ROWS_KEPT = 4  # reads of one piece, for the questions that share them

Census = dict["Cell", Counter[int]]  # how many units there are of each length


class Cell(NamedTuple):
    job: int
    split: str
    group: Group = None


class Question(Protocol):
    @property
    def cell(self) -> Cell: ...
    @property
    def rows(self) -> range: ...
    @property
    def n_bytes(self) -> int:
        """The most that it collects."""

    def visit(self, values: Doubles) -> Any:
        """Of one piece's (row, unit). What it returns holds no view of them."""

    def merge(self, earlier: Any, later: Any) -> Any: ...
    def finish(self, found: Any) -> Any: ...


@dataclass(frozen=True)
class Gather:
    """`function` of a cell's first units, shaped (row, unit)."""

    cell: Cell
    rows: range
    n_units: int
    function: Callable[[Doubles], Any]

    @property
    def n_bytes(self) -> int:
        return 8 * len(self.rows) * self.n_units

    def visit(self, values: Doubles) -> tuple[int, list[Doubles]]:
        return values.shape[1], [values[:, : self.n_units].copy()]

    def merge(self, earlier: tuple[int, list[Doubles]], later: tuple[int, list[Doubles]]) -> tuple[int, list[Doubles]]:
        return earlier if earlier[0] >= self.n_units else (earlier[0] + later[0], earlier[1] + later[1])

    def finish(self, found: tuple[int, list[Doubles]]) -> Any:
        return self.function(np.concatenate(found[1], axis=1)[:, : self.n_units])


def answer(keeper: Keeper, questions: Sequence[Question]) -> list[Any]:
    answers = []
    for lot in _lots(questions):
        answers += keeper.fold(Fold(partial(_visit, lot), partial(_merge, lot), partial(_finish, lot)))
    return answers


def take_census(keeper: Keeper) -> Census:
    return keeper.fold(Fold(_count, _add_counts, dict))


def _lots(questions: Sequence[Question]) -> Iterator[list[Question]]:
    lot: list[Question] = []
    room = PASS_BYTES
    for question in questions:
        if lot and question.n_bytes > room:
            yield lot
            lot, room = [], PASS_BYTES
        lot.append(question)
        room -= question.n_bytes
    if lot:
        yield lot


def _visit(lot: list[Question], units: Units, part: Part) -> dict[int, Any]:
    asked: dict[tuple[int, str], dict[int, Question]] = {}
    for number, question in enumerate(lot):
        asked.setdefault(question.cell[:2], {})[number] = question
    found: dict[int, Any] = {}
    for key in asked.keys() & part.keys():
        for piece in part[key]:
            groups, read = piece.columns(), lru_cache(maxsize=_ROWS_KEPT)(partial(_rows_of, piece))
            present = {number: question for number, question in asked[key].items() if question.cell.group in groups}
            visited = {number: q.visit(read(q.rows)[:, groups[q.cell.group]]) for number, q in present.items()}
            found = _merge(lot, found, visited)
    return found


def _rows_of(piece: Piece, rows: range) -> Doubles:
    return piece.grouped[rows.start : rows.stop]


def _merge(lot: list[Question], earlier: dict[int, Any], later: dict[int, Any]) -> dict[int, Any]:
    both = {number: lot[number].merge(earlier[number], later[number]) for number in earlier.keys() & later.keys()}
    return earlier | later | both


def _finish(lot: list[Question], found: dict[int, Any]) -> list[Any]:
    return [question.finish(found[number]) for number, question in enumerate(lot)]


def _count(units: Units, part: Part) -> Census:
    census: Census = {}
    lengths_of = cache(partial(_lengths_by_group, units))
    for (job, split), pieces in part.items():
        for piece in pieces:
            for group, columns in piece.columns().items():
                counts = census.setdefault(Cell(job, split, group), Counter())
                if units.per == SEQUENCE:
                    counts.update(lengths_of(piece.stretch)[columns].tolist())
                else:
                    counts[1] += columns.stop - columns.start
    return census


def _lengths_by_group(units: Units, stretch: Stretch) -> Ints:
    lengths = units.sequences(stretch).lengths
    return lengths if units.by is None else lengths[units.grouped(stretch)[1]]


def _add_counts(earlier: Census, later: Census) -> Census:
    return earlier | later | {cell: earlier[cell] + later[cell] for cell in earlier.keys() & later.keys()}
