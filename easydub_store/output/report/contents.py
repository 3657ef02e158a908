"""What a report shows: the table's leaderboards, each sample's score, and each method's colour and tag."""

import warnings
from collections import defaultdict
from dataclasses import replace
from itertools import cycle, product
from math import ceil
from statistics import mode
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints
from easydub_store._base.messages import StoreError, StoreWarning, some
from easydub_store.metrics.klom import score_samples
from easydub_store.query.engine.results import Results
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.query.pairs import Pair
from easydub_store.query.scores import FLAGGED, KLOM, ScoreDetails, Scores, details_of, score_pairs
from easydub_store.query.table.columns import TableRequest
from easydub_store.query.table.leaderboard import leaderboards_of
from easydub_store.query.table.ranking import Leaderboard, Row, overall
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, EnsembleKey
from easydub_store.storage.settings import family_of

# Legible on white and on black.
PALETTE = ("#2a7de1", "#e8710a", "#1a9e77", "#c2479c", "#8a63d2", "#b59a00", "#d9453d", "#119db8", "#97704a", "#6a9c1c")
DASHES = ("-", "--", ":", "-.")

_LETTERS = "ABCDEFGHKLMNOPQRSTUVWXYZ"  # I and J would pass for error bars, and digits for ranks
_N_WORST = 3
_MOST_KEPT = 2**17  # scores of one split, for its quantiles
_PLOTTED = (*(f"{split}_p95_at_100" for split in (*SPLITS, "average")), "memory_left", "cost")
_known: "WeakKeyDictionary[Scores, Contents]" = WeakKeyDictionary()  # so that several plots rank once


class Look(NamedTuple):
    dashes: str  # with the colour, of the method's family
    colour: str
    tag: str  # a letter or two, for a plot with no room for names


class SplitScores(NamedTuple):
    """One pair's score for each sample or sequence of one split."""

    pair: Pair
    split: str
    floor_p95: float
    results: Results
    job: int

    def quantiles(self, shares: Doubles) -> Doubles:
        """Return quantiles of the scores. In a large split, every k-th score stands for its neighbours."""
        step = ceil(self.results.summary(self.job, self.split).n_units / _MOST_KEPT)
        kept = [np.sort(values[KLOM])[::-step].copy() for _, values in self.results.blocks(self.job, self.split)]
        return np.quantile(np.concatenate(kept), shares)

    def worst(self) -> list[tuple[int, float, bool]]:
        """Return the few samples or sequences with the highest KLOM: the id, the KLOM, and whether it is flagged."""
        worst = []
        units = self.results.units
        for samples, values in self.results.blocks(self.job, self.split):
            ids = units.sequences(samples).ids if units.per == SEQUENCE else units.sample_ids(samples)
            high = np.flatnonzero(values[KLOM] >= np.sort(values[KLOM])[-_N_WORST:][0])
            for k in high[np.argsort(-values[KLOM, high], kind="stable")[:_N_WORST]]:
                worst.append((int(ids[k]), float(values[KLOM, k]), bool(values[FLAGGED, k])))
        return sorted(worst, key=lambda each: -each[1])[:_N_WORST]


class Contents:
    """Some scores, and the leaderboards of the same models: one for each forget set."""

    def __init__(self, scores: Scores, boards: list[Leaderboard]) -> None:
        details = details_of(scores)
        self.catalog = details.catalog
        self.request = details.request
        self.boards = boards
        self.looks = _looks(self.catalog.methods())
        self.n_flagged = sum(row["n_flagged"] for _, row in details.rows)
        self._scored: dict[tuple[EnsembleKey, tuple[int, int]], dict[str, SplitScores]] = defaultdict(dict)
        self._keep(details)
        # The mean over the forget sets that have methods; or, if only one has, that set's own leaderboard.
        mean = overall(boards)
        self.overall: Leaderboard = mean if mean.n_forget_sets > 1 else self.board(mean.rows[0].pair.forget_set)
        self.overall_first = [self.overall, *(board for board in boards if board is not self.overall)]
        _known[scores] = self

    @staticmethod
    def of(scores: Scores) -> "Contents":
        """Return the contents of a report on `scores`, whose models are ranked on the first call."""
        if not (details := details_of(scores)).pairs:
            raise details.catalog.lacks("oracles to score against")
        if scores in _known:
            return _known[scores]
        if details.request.by is not None:
            raise StoreError("A plot shows whole splits, but these scores are in groups. Score again without `by=`.")
        largest = {pair.key: pair for pair in sorted(details.pairs, key=lambda pair: pair.sizes)}
        request = replace(TableRequest.like(details.request), columns=_PLOTTED)
        return Contents(scores, leaderboards_of(details.catalog, list(largest.values()), request))

    def board(self, forget_set: int | None) -> Leaderboard:
        boards = {board.forget_set: board for board in self.boards}
        if forget_set is not None and forget_set not in boards:
            raise StoreError(f"These scores have no forget set {forget_set}. Their sets are: {some(boards)}.")
        return self.overall if forget_set is None else boards[forget_set]

    def scored(self, pair: Pair) -> dict[str, SplitScores]:
        """Return the pair's scores by split. There are none where it has no oracles."""
        return self._scored[pair.key, pair.sizes]

    def splits(self, board: Leaderboard) -> list[str]:
        """Return the splits on which some row's samples have scores to show."""
        held = {split for row in with_sample_scores(board.rivals) for split in self.scored(row.pair)}
        return [split for split in SPLITS if split in held]

    def at_equal_counts(self, board: Leaderboard, split: str) -> list[tuple[Row, SplitScores]]:
        """Return the rows whose samples' scores can be compared: those at the commonest counts, and doing nothing.

        Doing nothing has all its models in the table, so it is scored again on as many as the methods have.
        """
        rows = [row for row in with_sample_scores(board.rivals) if split in self.scored(row.pair)]
        methods = [row.pair for row in rows if row.key.method != PRETRAIN] or [rows[0].pair]
        sizes = mode(pair.sizes for pair in methods)
        comparable = []
        for row in rows:
            pair = row.pair
            if row.key.method == PRETRAIN:
                usual = next(each for each in methods if each.sizes == sizes)
                pair = usual._replace(unlearned=pair.unlearned.take(slice(sizes[0])))
            if pair.sizes != sizes:
                continue
            if not self.scored(pair):
                with warnings.catch_warnings(action="ignore", category=StoreWarning):  # all its models gave them
                    self._keep(details_of(score_pairs(self.catalog, [pair], replace(self.request, floor="normal"))))
            comparable.append((row, self.scored(pair)[split]))
        return comparable

    def worst_of_sequence(self, pair: Pair, split: str, sequence_id: int) -> int:
        """Return the sample that stands for a sequence: the one with the highest KLOM."""
        sample_ids = self.catalog.samples.of_sequences(np.array([sequence_id]))
        sample_ids = sample_ids[self.catalog.runs(split, pair.forget_set).has(sample_ids)]
        scores = score_samples(*self.margins(pair, sample_ids), self.request.variant)
        return int(sample_ids[scores.klom.argmax()])

    def margins(self, pair: Pair, sample_ids: Ints) -> tuple[Floats, Floats]:
        """Read the method's and the oracles' margins on samples of one split, each shaped (model, sample)."""
        copy_of = pair.forget_set if self.catalog.runs("forget", pair.forget_set).has(sample_ids).all() else None
        sides = pair.unlearned, pair.oracle
        ours, theirs = (self.catalog.read(side.key, "margins", side.model_ids, sample_ids, copy_of) for side in sides)
        return ours, theirs

    def sample_names(self, sample_ids: Ints) -> list[str]:
        if self.catalog.dataset.n_sequences:
            rows = self.catalog.samples.table(sample_ids, ["sequence_id", "position"]).to_pylist()
            return [f"sequence {row['sequence_id']}, position {row['position']}" for row in rows]
        names = []
        for row in self.catalog.samples.table(sample_ids, ["sample_id", "label", "class_name"]).to_pylist():
            class_name = row["class_name"] or f"class {row['label']}"
            names.append(f"sample {row['sample_id']}" + ("" if row["label"] is None else f": {class_name}"))
        return names

    def _keep(self, details: ScoreDetails) -> None:
        for job, row in details.rows:
            pair = details.pairs[job]
            split = row["split"]
            self.scored(pair)[split] = SplitScores(pair, split, row["floor_p95"], details.results, job)


def has_several_settings(board: Leaderboard) -> bool:
    """Whether some family has several settings or epochs."""
    return len({row.family for row in board.rows}) < len(board.rows)


def with_sample_scores(rows: list[Row]) -> list[Row]:
    """Return the rows whose samples' scores are shown. With one model on a side, those would be only noise."""
    return [row for row in rows if min(row.pair.sizes) > 1]


def _looks(methods: list[str]) -> dict[str, Look]:
    """Give each method its look. That follows from the store's list of methods alone, so that all plots agree."""
    methods = [method for method in methods if method != ORACLE]
    lines = dict(zip(dict.fromkeys(map(family_of, methods)), cycle(product(DASHES, PALETTE))))
    return {method: Look(*lines[family_of(method)], _tag(number)) for number, method in enumerate(methods)}


def _tag(number: int) -> str:
    """Name a number by A to Z and then AA, as a spreadsheet names its columns."""
    rest, last = divmod(number, len(_LETTERS))
    return (_tag(rest - 1) if rest else "") + _LETTERS[last]
