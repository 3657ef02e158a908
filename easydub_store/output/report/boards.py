"""The rows of `table`, each joined to its floor and its samples' scores, in groups of equal model counts."""

from collections import defaultdict
from dataclasses import replace
from math import inf
from statistics import fmean
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pyarrow as pa

from easydub_store._base.errors import StoreError
from easydub_store._base.wording import plural, some
from easydub_store.output.paper import name_of
from easydub_store.output.report.looks import Look, looks_in
from easydub_store.query.measures.measure import AVERAGE
from easydub_store.query.pairs import Pair
from easydub_store.query.scores import Scores, Workings, workings_of
from easydub_store.query.table.columns import ESTIMATES, Estimate
from easydub_store.query.table.concerns import ONE_MODEL, has_forfeited
from easydub_store.query.table.request import TableRequest
from easydub_store.query.table.rows import tabulate_pairs
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, EnsembleKey, key_of

Row = dict[str, Any]

_PLOTTED = (*(f"{split}_p95" for split in (*SPLITS, AVERAGE)), "cost")
_NEAR_THE_CEILING = 10
_boards: "WeakKeyDictionary[Scores, list[Board]]" = WeakKeyDictionary()  # every plot of a report asks


class Entrant(NamedTuple):
    scoring: Workings
    job: int
    name: str
    look: Look
    standing: Row  # its row of `table`
    rows: dict[str, Row]  # its row of the scores' summary for each split, and their average

    @property
    def pair(self) -> Pair:
        return self.scoring.pairs[self.job]

    @property
    def key(self) -> EnsembleKey:
        return self.pair.key

    @property
    def cost(self) -> float | None:
        return self.standing["cost"]

    @property
    def warnings(self) -> str:
        return self.standing["warnings"]

    def p95(self, split: str) -> float:
        return self.rows[split]["p95"]

    def error(self, split: str) -> float:
        return self.standing[f"{split}_p95_se"] or 0

    def is_within_noise(self, split: str) -> bool:
        return split in self.rows and self.p95(split) <= self.rows[split]["floor_high"]

    def is_misleading(self, split: str) -> bool:
        """All scores of a flagged, collapsed or single model are. Damage hides only in the forget split's."""
        is_discredited = has_forfeited(self.warnings) or ONE_MODEL in self.warnings
        return is_discredited or (split == "forget" and "damages" in self.warnings)


class Board(NamedTuple):
    forget_set: int
    n_models: int
    n_oracles: int
    entries: list[Entrant]  # by rank

    @property
    def splits(self) -> list[str]:
        return [split for split in (AVERAGE, *SPLITS) if self.entries_on(split)]

    @property
    def ranking(self) -> Estimate:
        return ESTIMATES[self.entries[0].standing["rank_by"]]

    @property
    def ranked_split(self) -> str:
        split = self.ranking.split
        return split if split in self.splits else self.splits[0]

    @property
    def counts(self) -> str:
        return f"{plural(self.n_models, 'model')} against {plural(self.n_oracles, 'oracle')}"

    @property
    def n_sound(self) -> int:
        return sum(not has_forfeited(entry.warnings) for entry in self.entries)

    @property
    def is_blind(self) -> bool:
        """Whether a useless method would pass for forgetting: the floor reaches doing nothing, or KLOM's ceiling."""
        return any(
            entry.rows["forget"]["floor_high"] > _NEAR_THE_CEILING
            or (entry.key.method == PRETRAIN and entry.is_within_noise("forget"))
            for entry in self.entries_on("forget")
        )

    def entries_on(self, split: str) -> list[Entrant]:
        return [entry for entry in self.entries if split in entry.rows]

    def floor(self, split: str, column: str = "floor_p95") -> float:
        return self.entries_on(split)[0].rows[split][column]


def title_of(split: str) -> str:
    return "average of the splits" if split == AVERAGE else f"{split} split"


def boards_of(scores: Scores, table: pa.Table | None = None) -> list[Board]:
    """By forget set, with the count that most methods share first. `table` is that of the same pairs, if it is made."""
    if scores not in _boards:
        scoring = workings_of(scores)
        if scoring.request.by is not None:
            raise StoreError("A plot shows whole splits, but these scores are in groups. Score again without `by=`.")
        if table is None:
            request = replace(TableRequest.like(scoring.request), columns=_PLOTTED)
            table = tabulate_pairs(scoring.catalog, scoring.pairs, request)
        _boards[scores] = _joined(scoring, [row for row in table.to_pylist() if row["method"] != ORACLE])
    return _boards[scores]


def main_boards(boards: list[Board]) -> dict[int, Board]:
    main: dict[int, Board] = {}
    for board in boards:
        main.setdefault(board.forget_set, board)
    return main


def board_of(scores: Scores, forget_set: int, split: str) -> Board:
    boards = main_boards(boards_of(scores))
    if forget_set not in boards or split not in boards[forget_set].splits:
        raise StoreError(
            f"These scores have no {split!r} split of forget set {forget_set}. Their sets are: {some(boards)}."
        )
    return boards[forget_set]


def _joined(scoring: Workings, standings: list[Row]) -> list[Board]:
    looks = looks_in(scoring.catalog)
    jobs = {(pair.key, *pair.sizes): job for job, pair in enumerate(scoring.pairs)}
    summaries: dict[int, dict[str, Row]] = defaultdict(dict)
    for job, row in scoring.rows:
        summaries[job][row["split"]] = row
    groups = defaultdict(list)
    for standing in sorted(standings, key=lambda row: row["rank"] or inf):
        counts = standing["n_models"], standing["n_oracles"]
        job = jobs[key_of(standing), *counts]
        rows = summaries[job]
        if standing.get("average_p95") is not None:
            average = {name: fmean(row[name] for row in rows.values()) for name in ("p95", "floor_p95", "floor_high")}
            rows[AVERAGE] = average
        entry = Entrant(scoring, job, name_of(standing, standings), looks[standing["method"]], standing, rows)
        groups[standing["forget_set"], *counts].append(entry)
    boards = [Board(*setting, entries) for setting, entries in groups.items()]
    return sorted(boards, key=lambda board: (board.forget_set, -board.n_sound))
