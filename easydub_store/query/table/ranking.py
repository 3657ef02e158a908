"""A leaderboard, with its rows, ranks and ties: the verdicts that the table, the report and SQL all show."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum
from functools import cached_property
from math import comb, hypot, inf
from typing import NamedTuple

from easydub_store._base.messages import some
from easydub_store.metrics.figure import (
    Figure,
    degrees_of_freedom,
    error_of_gap,
    error_of_paired_gap,
    mean_of,
    p_of_difference,
)
from easydub_store.query.evaluation import AVERAGE
from easydub_store.query.pairs import Pair
from easydub_store.query.table.columns import AT_100, RAW_KLOM, Column, TableRequest
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, EnsembleKey
from easydub_store.storage.settings import Params

LEVEL = 0.05  # of each kind of test, for a whole leaderboard
_LEAST_P = 0.001  # that 999 permutations can give
_DIGITS = 9  # scores that agree this far differ only in the order of a sum
# Near its ceiling a raw KLOM takes only a few values, so leaving out a model may not move a p95 that is noisy.
_SATURATED, _NO_MOVEMENT = 10, 1e-5


class Concern(Enum):
    """What is wrong with a row. Each value is its wording, with a place for the splits, models or sets concerned."""

    COLLAPSED = "collapsed"
    FLAGGED = "flagged on {}"
    COPIES_ORACLES = "copies the oracles on {}"
    REPEATS_MODELS = "copies of one model: {}"
    OUTLIERS = "outliers: model {}"
    UNDER_FLOOR = "under the floor on {}"
    DAMAGES = "damages {}"
    LACKS = "lacks {}"
    SKIPS = "skips forget set {}"
    ONE_MODEL = "one model"
    ONE_ORACLE = "one oracle"
    NO_ORACLES = "no oracles"
    NO_ESTIMATE = "no estimate: {}"
    NEEDS_ORACLES = "a ceiling: needs oracles"


Concerns = dict[Concern, tuple[str | int, ...]]

_NOT_REAL = {Concern.COLLAPSED, Concern.COPIES_ORACLES, Concern.REPEATS_MODELS}
_FLATTERED = {Concern.FLAGGED, Concern.OUTLIERS, Concern.UNDER_FLOOR}


@dataclass(frozen=True)
class Row:
    """One method's figures on one forget set, or their means over several. Then `pair` is the first set's."""

    key: EnsembleKey
    pair: Pair
    n_models: int
    n_oracles: int
    family: str
    params: Params
    figures: dict[str, Figure]  # by column name; an empty cell has none
    concerns: Concerns = field(default_factory=dict)
    p_retrained: float | None = None
    n_forget_sets: int = 1
    rank: int | None = None
    tied_with_best: bool | None = None

    @property
    def key_over_sets(self) -> EnsembleKey:
        """The key that a method's rows share on every forget set. It has no epoch for the oracles."""
        return EnsembleKey(self.key.method, None, None if self.key.method == ORACLE else self.key.epoch)

    @property
    def warnings(self) -> str:
        return "; ".join(each.value.format(some(self.concerns[each], 5)) for each in Concern if each in self.concerns)

    @property
    def is_estimate(self) -> bool:
        """Whether its KLOM at 100 is estimated."""
        return any(figure.is_estimate for name, figure in self.figures.items() if name.endswith(AT_100))

    @property
    def is_set_last(self) -> bool:
        """Whether it ranks last whatever it scores, since its models are not real or its score is flattered."""
        return not (_NOT_REAL | _FLATTERED).isdisjoint(self.concerns)

    @property
    def could_be_told(self) -> bool:
        """Whether there are enough models and oracles, and every split, for a large `p_retrained` to mean something."""
        n_orders = comb(self.n_models + self.n_oracles, self.n_models)
        return n_orders >= 2 / LEVEL and Concern.LACKS not in self.concerns

    def is_told(self, level: float = LEVEL) -> bool:
        """Whether it can be told from retraining."""
        return self.p_retrained is not None and self.p_retrained <= level

    def is_misleading(self, column: Column) -> bool:
        """Whether a concern discredits the row's score in a column. Damage flatters only the scores of forgetting."""
        is_damage_hidden = column.is_about_forgetting and Concern.DAMAGES in self.concerns
        return self.is_set_last or Concern.SKIPS in self.concerns or is_damage_hidden


class Tier(IntEnum):
    """A class of rows. Each ranks ahead of the next, whatever the scores."""

    SOUND, DAMAGING, UNRANKED, LAST = range(4)


class Standing(NamedTuple):
    """How a row does in one column."""

    row: Row
    tier: Tier
    loss: float = inf
    is_outdone: bool = False  # it can be told from retraining, and a row on the floor cannot

    @property
    def place(self) -> tuple[Tier, float, bool]:
        """What it is sorted by. Lower is better."""
        return self.tier, self.loss, self.is_outdone

    def behind(self, loss: float) -> "Standing":
        """Return this standing, placed after any row with that loss."""
        return self._replace(loss=max(self.loss, loss), is_outdone=True)


@dataclass(frozen=True)
class Leaderboard:
    """The rows of one forget set, or of several: the methods and doing nothing by rank, and last retraining."""

    forget_set: int | None
    rows: list[Row]
    ranking: Column
    columns: list[Column]
    request: TableRequest
    version: int
    choices: tuple[str, ...] | None = None  # what `choose` did, in sentences

    @property
    def is_choice(self) -> bool:
        return self.choices is not None

    @property
    def n_forget_sets(self) -> int:
        return max(row.n_forget_sets for row in self.rows)

    @cached_property
    def retraining(self) -> Row | None:
        """The oracles' row. Its distances are the floor."""
        return next((row for row in self.rows if row.key.method == ORACLE), None)

    @cached_property
    def rivals(self) -> list[Row]:
        """The rows that compete for a rank, which are all but retraining's."""
        return [row for row in self.rows if row.key.method != ORACLE]

    @cached_property
    def methods(self) -> list[Row]:
        """The rivals but for doing nothing, unless that is the only one."""
        return [row for row in self.rivals if row.key.method != PRETRAIN] or self.rivals

    @cached_property
    def n_epochs(self) -> Counter[str]:
        """How many rows each method has."""
        return Counter(row.key.method for row in self.rows)

    def floor(self, column: Column) -> Figure | None:
        return self.retraining.figures.get(column.name) if self.retraining else None

    def loss(self, row: Row, column: Column) -> float:
        """Return a row's score such that lower is better. Being under the floor earns nothing."""
        figure = row.figures.get(column.name)
        floor = self.floor(column)
        if figure is None:
            return inf
        if column.split == AVERAGE:
            losses = [self.loss(row, part) for part in map(column.on, SPLITS) if part.name in row.figures]
            return round(sum(losses) / len(losses), _DIGITS)
        if column.better == "as the oracles":
            return round(abs(figure.value - floor.value), _DIGITS) if floor else inf
        if column.is_distance and floor:
            return round(max(figure.value, floor.value), _DIGITS)
        return round(figure.value if column.better == "lower" else -figure.value, _DIGITS)

    def is_on_floor(self, row: Row, column: Column) -> bool:
        """Whether a cell can be believed, and is within two standard errors of retraining's."""
        figure = row.figures.get(column.name)
        floor = self.floor(column)
        if not (figure and floor and self.retraining) or row.is_misleading(column) or column.name == "cost":
            return False
        gap = self.loss(row, column) - self.loss(self.retraining, column)
        return gap <= 2 * hypot(figure.error or 0, floor.error or 0)

    def best_in(self, column: Column) -> list[Row]:
        """Return the rows that lead a column, and are shown in bold. There are none if all are equal."""
        standings = self.standings(column)
        if column.name == "cost":  # doing nothing is not the cheapest method
            standings = [each for each in standings if each.row.key.method != PRETRAIN]
        best = [each.row for each in standings if each.tier == Tier.SOUND and each.place == standings[0].place]
        return best if len(best) < len(standings) else []

    def standings(self, column: Column) -> list[Standing]:
        """Return the standings of `rivals` in a column, from the best to the worst."""
        standings = [self._standing(row, column) for row in self.rivals]
        near = [each for each in standings if each.tier == Tier.SOUND and self._may_pass(each.row, column)]
        # Of many true retrainings, some are told from the oracles by chance.
        level = max(LEVEL / max(1, len(near)), _LEAST_P)
        if passing := [each.loss for each in near if each.row.could_be_told and not each.row.is_told(level)]:
            standings = [each.behind(max(passing)) if each.row.is_told(level) else each for each in standings]
        return sorted(standings, key=lambda each: (each.place, self.loss(each.row, column)))

    def p_of_gap(self, first: Row, second: Row, paired: bool = False) -> float | None:
        """Test the gap between two rows in the ranking column. Return None where its noise is unknown."""
        column = self.ranking
        ours = first.figures[column.name]
        theirs = second.figures[column.name]
        floor = self.floor(column)
        if ours.error is None or theirs.error is None:
            return None
        error = error_of_paired_gap(ours, theirs) if paired else error_of_gap(ours, theirs)
        is_saturated = error < _NO_MOVEMENT or (floor and floor.value > _SATURATED)
        if column.figure == RAW_KLOM and is_saturated:
            return None
        freedom = degrees_of_freedom((ours.error, theirs.error), (first.n_models, second.n_models))
        freedom = freedom / 2 if paired else freedom  # a pair of folds is one fact
        return p_of_difference(self.loss(first, column) - self.loss(second, column), error, freedom)

    def _standing(self, row: Row, column: Column) -> Standing:
        if row.is_set_last:
            return Standing(row, Tier.LAST)
        loss = self.loss(row, column)
        usual = self.retraining or row
        is_off_scale = column.figure == RAW_KLOM and (row.n_models, row.n_oracles) != (usual.n_models, usual.n_oracles)
        if loss == inf or is_off_scale or Concern.SKIPS in row.concerns:
            return Standing(row, Tier.UNRANKED)
        is_damage_hidden = Concern.DAMAGES in row.concerns and column.split != AVERAGE
        return Standing(row, Tier.DAMAGING if is_damage_hidden else Tier.SOUND, loss)

    def _may_pass(self, row: Row, column: Column) -> bool:
        """Whether a row is on the floor, or has no error that could show otherwise."""
        return self.is_on_floor(row, column) or (row.figures[column.name].error is None and column.name != "cost")


def ranked(board: Leaderboard) -> Leaderboard:
    """Sort the rows, and give each its rank and its tie. Equal places share a rank, and an empty cell gets none."""
    name = board.ranking.name
    standings = board.standings(board.ranking)
    sound = [each for each in standings if each.tier == Tier.SOUND]
    believed = [row for row in board.methods if not row.is_set_last]
    no_method_competes = believed and all(name not in row.figures for row in believed)
    if not sound or no_method_competes:
        sound = []  # so that doing nothing does not win by default
        standings.sort(key=lambda each: (each.row.is_set_last, each.row.key.method == PRETRAIN))
    ties = dict(enumerate(_ties(board, sound)))
    rows = []
    places = []  # of the rows that have a rank so far
    for position, each in enumerate(standings):
        rank = None
        if sound and each.tier != Tier.UNRANKED and name in each.row.figures:
            places.append(each.place)
            rank = 1 + bisect_left(places, each.place)
        is_behind = rank is not None or each.row.is_set_last or Concern.SKIPS in each.row.concerns
        tie = ties.get(position, False if is_behind else None)
        rows.append(replace(each.row, rank=rank, tied_with_best=tie))
    return replace(board, rows=[*rows, board.retraining] if board.retraining else rows)


def _ties(board: Leaderboard, sound: list[Standing]) -> list[bool | None]:
    """Return True for each row before the first that is apart from the best, or None where its noise is unknown.

    The best is the least of many, so the level is shared among all the pairs of rows that are still in question.
    """

    def p_value(standing: Standing) -> float | None:
        if standing.place == sound[0].place:
            return 1
        return 0 if standing.is_outdone else board.p_of_gap(standing.row, sound[0].row)

    p_values = [p_value(each) for each in sound]
    while len(p_values) > 1:
        level = LEVEL / comb(len(p_values), 2)
        apart = [position for position, p in enumerate(p_values) if p is not None and p <= level]
        if not apart:
            break
        del p_values[apart[0] :]
    return [None if p is None else True for p in p_values]


def overall(boards: list[Leaderboard]) -> Leaderboard:
    """Give each method its mean over the forget sets that have oracles and on which some method was run."""
    boards = [board for board in boards if board.retraining] or boards
    boards = [board for board in boards if board.methods[0].key.method != PRETRAIN] or boards
    by_method: dict[EnsembleKey, list[Row]] = defaultdict(list)
    for board in boards:
        for row in board.rows:
            by_method[row.key_over_sets].append(row)
    numbers = [board.rows[0].pair.forget_set for board in boards]
    rows = [over_sets(key, rows, numbers) for key, rows in by_method.items()]
    return ranked(replace(boards[0], forget_set=None, rows=rows))


def over_sets(key: EnsembleKey, rows: list[Row], numbers: list[int]) -> Row:
    """Join one method's rows, and their p-values by Simes's rule. `numbers` are the sets that it should have."""
    shared = [name for name in rows[0].figures if all(name in row.figures for row in rows)]
    concerns: Concerns = {}
    for row in rows:
        for concern, details in row.concerns.items():
            concerns[concern] = tuple(dict.fromkeys(concerns.get(concern, ()) + details))
    if skipped := sorted(set(numbers) - {row.pair.forget_set for row in rows}):
        concerns[Concern.SKIPS] = tuple(skipped)
    p_values = sorted(row.p_retrained for row in rows if row.p_retrained is not None)
    simes = min((len(p_values) * p / place for place, p in enumerate(p_values, 1)), default=None)
    return replace(
        rows[0],
        key=key,
        n_models=min(row.n_models for row in rows),
        n_oracles=min(row.n_oracles for row in rows),
        figures={name: mean_of([row.figures[name] for row in rows]) for name in shared},
        concerns=concerns,
        p_retrained=simes,
        n_forget_sets=len(rows),
    )
