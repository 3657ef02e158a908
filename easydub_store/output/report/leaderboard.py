"""Rankings. Scores at different model counts are not comparable, so each count is ranked apart."""

from collections import defaultdict
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Doubles
from easydub_store.output import tables
from easydub_store.query.scores import KLOM, Scores, scoring_of
from easydub_store.storage.keys import PRETRAIN, SPLITS, EnsembleKey, key_of

FLOOR, DO_NOTHING = "the floor", "pretrain (do nothing)"


class Entry(NamedTuple):
    key: EnsembleKey
    name: str
    cost: float | None
    rows: dict[str, dict[str, Any]]  # its summary row for each split

    def p95(self, split: str) -> float | None:
        return self.rows[split]["p95"] if split in self.rows else None

    def is_within_noise(self, split: str) -> bool:
        return split in self.rows and self.rows[split]["p95"] <= self.rows[split]["floor_high"]


class Board(NamedTuple):
    forget_set: int
    n_models: int
    n_oracles: int
    splits: list[str]
    entries: list[Entry]  # best first

    @property
    def main_split(self) -> str:
        return "forget" if "forget" in self.splits else self.splits[0]

    @property
    def counts(self) -> str:
        return f"{self.n_models} models against {self.n_oracles} oracles"

    def floor(self, split: str, column: str = "floor_p95") -> float:
        return next(entry.rows[split][column] for entry in self.entries if split in entry.rows)

    def table(self) -> pa.Table:
        rows = [{"method": FLOOR, **{split: self.floor(split) for split in self.splits}}]
        for rank, entry in enumerate(self.entries, 1):
            scores = {split: entry.p95(split) for split in self.splits}
            rows.append({"rank": rank, "method": entry.name, "cost": entry.cost, **scores})
        numbers = [(name, pa.float64()) for name in (*self.splits, "cost")]
        return arrow.from_rows(rows, pa.schema([("rank", pa.int64()), ("method", pa.string()), *numbers]))


@lru_cache(maxsize=1)  # every plot of a report asks
def boards_of(scores: Scores) -> list[Board]:
    """By forget set, with the count that most methods share first."""
    costs: dict[EnsembleKey, list[float]] = defaultdict(list)
    catalog = scoring_of(scores).catalog
    for model in [] if catalog.is_raw_tree else catalog.table("models").to_pylist():
        if model["cost"] is not None:
            costs[key_of(model)].append(model["cost"])
    grouped: dict[tuple[int, int, int], dict[EnsembleKey, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    epochs = defaultdict(set)
    for row in scores.summary.to_pylist():
        grouped[row["forget_set"], row["n_models"], row["n_oracles"]][key_of(row)][row["split"]] = row
        epochs[row["method"]].add(row["epoch"])

    def entry(key: EnsembleKey, rows: dict[str, Any]) -> Entry:
        epoch = f", epoch {key.epoch}" if len(epochs[key.method]) > 1 else ""
        if key.method == PRETRAIN:
            return Entry(key, DO_NOTHING + epoch, 0.0, rows)
        return Entry(key, key.method + epoch, fmean(costs[key]) if costs[key] else None, rows)

    boards = []
    for setting, ensembles in grouped.items():
        splits = [split for split in SPLITS if any(split in rows for rows in ensembles.values())]
        board = Board(*setting, splits, [entry(key, rows) for key, rows in ensembles.items()])
        board.entries.sort(key=lambda each: each.rows.get(board.main_split, {"p95": float("inf")})["p95"])
        boards.append(board)
    return sorted(boards, key=lambda board: (board.forget_set, -len(board.entries), -board.n_models))


def main_boards(boards: list[Board]) -> dict[int, Board]:
    main: dict[int, Board] = {}
    for board in boards:
        main.setdefault(board.forget_set, board)
    return main


def per_sample(scores: Scores, entry: Entry, split: str) -> Doubles:
    return next(
        scoring_of(scores).sheet.get(job, split, KLOM)
        for job, row in scoring_of(scores).rows
        if row == entry.rows[split]
    )


def as_document(scores: Scores, name: str) -> str:
    """Every board, in "markdown" or "latex", each under a line that says what it ranks."""
    [row] = scores.summary.slice(0, 1).to_pylist()
    return "\n".join(
        f"Forget set {board.forget_set}: p95 of KLOM ({row['variant']}), {board.counts}, "
        f"store version {row['version']}.\n\n{tables.formatted(board.table(), name)}"
        for board in boards_of(scores)
    )
