"""Every verdict's false alarms and misses, on the real studies, at each number of models and oracles."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from studies import SEQUENCES, STUDIES, Study, load_study, study_arguments

from easydub_store import create_store
from easydub_store.metrics.verdicts import p_retrained
from easydub_store.query.pairs import Pair
from easydub_store.query.table.columns import COLUMNS, TableRequest
from easydub_store.query.table.leaderboard import leaderboards_of
from easydub_store.query.table.ranking import Concern, Leaderboard, ranked
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.selection import Side
from easydub_store.store import catalog_of

from junk import junk_methods, narrowed  # isort: skip  (studies puts tests/support on the path)

MODELS, ORACLES, TIED_MODELS, N_EQUAL = (1, 3, 5, 20, 100), (5, 20, 100), (3, 5, 9), 11
QUICK, USUAL = TableRequest(columns="memory_left", rank_by="memory_left"), TableRequest(columns="average_p95_at_100")

RETRAINING, REAL, NARROW = "retraining told apart", "real method missed", "60% spread missed"
UNTOUCHED, SOUND, HARMED = "untouched damages", "sound set last", "damage missed"
JUNK_MISSED, JUNK_FIRST, REAL_LAST = "junk not named", "junk first", "real method set last"
TIE_LOST, FALSE_TIE = "one of 11 loses its tie", "real method ties with retraining"

Outcomes = Iterator[tuple[str, bool]]


class Trials:
    """One study in a store, from which any models can be put against any oracles."""

    def __init__(self, study: Study) -> None:
        self.study, self.rng = study, np.random.default_rng(0)
        retrain, self.real = study.methods["retrain"], [name for name in study.methods if name != "retrain"]
        self.junk = junk_methods(study.pretrain, study.oracle, retrain, study.forget)
        made = {
            "narrow": narrowed(retrain),
            "untouched": study.pretrain[::-1] + np.float32(1e-6),
            "harmed": study.pretrain - 2,
        }
        store = create_store(f"memory://{study.name}", study.n_train, len(study.splits["val"]))
        store.add_forget_set(study.forget)
        store.add(study.pretrain, "pretrain")
        for name, margins in {"oracle": study.oracle, **study.methods, **made, **self.junk}.items():
            store.add(margins, name, 1)
        self.catalog = catalog_of(store)

    def board(self, models: list[tuple[str, np.ndarray]], oracles: np.ndarray, request: TableRequest) -> Leaderboard:
        def side(name: str, ids: np.ndarray) -> Side:
            return Side(EnsembleKey(name, None if name == "pretrain" else 1, None), np.sort(ids))

        pairs = [Pair(side(*each), side("oracle", oracles), 1) for each in models]
        return leaderboards_of(self.catalog, pairs, request)[0]

    def draw(self, count: int) -> np.ndarray:
        return self.rng.permutation(100)[:count]

    def retraining(self, n: int, m: int) -> Outcomes:
        """Both sides come from all 200 retrained models, or else 100 against 100 could be drawn only once."""
        pool = self.rng.permutation(np.vstack([self.study.oracle, self.study.methods["retrain"]]))
        splits = [pool[: n + m, ids[:: -(-len(ids) // 1000)]] for ids in self.study.splits.values()]
        yield RETRAINING, p_retrained([each[:n] for each in splits], [each[n:] for each in splits])[0] <= 0.05

    def honest(self, n: int, m: int) -> Outcomes:
        names = ["retrain", "untouched", "narrow", "harmed", *self.real]
        board = self.board([(name, self.draw(n)) for name in names], self.draw(m), QUICK)
        rows = {row.key.method: row for row in board.rows}
        yield NARROW, rows["narrow"].p_retrained > 0.05
        yield UNTOUCHED, Concern.DAMAGES in rows["untouched"].concerns
        yield HARMED, Concern.DAMAGES not in rows["harmed"].concerns
        yield from ((SOUND, rows[name].is_set_last) for name in ("retrain", "untouched"))
        for name in self.real:
            yield REAL, rows[name].p_retrained > 0.05
            yield REAL_LAST, rows[name].is_set_last

    def dishonest(self, n: int, m: int) -> Outcomes:
        """Each kind of junk against doing nothing alone, which is the easiest rival, by every figure."""
        needs_three = ("junk rows", "scattered junk", "diverged", "one model")
        names = [name for name in self.junk if n >= 3 or name not in needs_three]
        models = [("pretrain", np.arange(100)), *((name, np.arange(n)) for name in names)]
        board = self.board(models, np.arange(m), TableRequest())
        rows = {row.key.method: row for row in board.rows}
        for name in names:
            duel = replace(board, rows=[rows[name], rows["pretrain"], rows["oracle"]])
            by_each = [ranked(replace(duel, ranking=column)).rows for column in COLUMNS.values()]
            yield JUNK_MISSED, not (rows[name].is_set_last or Concern.DAMAGES in rows[name].concerns)
            yield JUNK_FIRST, any(row.rank == 1 and row.key.method == name for each in by_each for row in each)

    def ties(self, n: int, m: int, number: int) -> Outcomes:
        """Every other table is of retraining, and the rest go through the real methods in turn."""
        name = self.real[number // 2 % len(self.real)] if number % 2 else "retrain"
        equals = [(name, ids) for ids in self.draw(N_EQUAL * n).reshape(N_EQUAL, n)]
        rows = self.board(equals, self.draw(m), USUAL).rivals
        yield TIE_LOST, any(row.tied_with_best is False for row in rows)
        if name != "retrain":
            rows = self.board([("retrain", self.draw(n)), (name, self.draw(n))], self.draw(m), USUAL).rivals
            yield FALSE_TIE, all(row.tied_with_best for row in rows)


def main() -> None:
    options = study_arguments(__doc__, draws=4, tables=4)
    warnings.simplefilter("ignore")
    found: dict[tuple[str, int, int], list[bool]] = defaultdict(list)
    for name in (*STUDIES, SEQUENCES):
        trials = Trials(load_study(name, options))
        for n, m in product(sorted({*MODELS, *TIED_MODELS}), ORACLES):
            runs = [trials.ties(n, m, number) for number in range(options.tables)] if n in TIED_MODELS else []
            if n in MODELS:
                runs += [trials.dishonest(n, m), *(trials.honest(n, m) for _ in range(options.draws))]
                runs += [trials.retraining(n, m) for _ in range(8 * options.draws)]
            for verdict, is_wrong in (outcome for run in runs for outcome in run):
                found[verdict, n, m].append(is_wrong)
    print_rates(found, [RETRAINING, REAL, NARROW, UNTOUCHED, HARMED, SOUND, REAL_LAST, JUNK_MISSED, JUNK_FIRST], MODELS)
    print_rates(found, [TIE_LOST, FALSE_TIE], TIED_MODELS)
    rates = {verdict: np.mean(pooled(found, verdict)) for verdict, _, _ in found}
    rates |= {verdict: np.mean(found[verdict, 5, 100]) for verdict in (REAL, NARROW)}
    bounds = {RETRAINING: 0.07, REAL: 0.01, NARROW: 0.01, UNTOUCHED: 0.01, SOUND: 0.01, TIE_LOST: 0.1, JUNK_FIRST: 0}
    missed = [
        f"Missed: {name} {rates[name]:.1%}, over {most:.0%}" for name, most in bounds.items() if rates[name] > most
    ]
    sys.exit("\n".join(missed) or None)


def pooled(found: dict[tuple[str, int, int], list[bool]], verdict: str) -> list[bool]:
    return [outcome for key, outcomes in found.items() if key[0] == verdict for outcome in outcomes]


def print_rates(found: dict[tuple[str, int, int], list[bool]], verdicts: list[str], models: tuple[int, ...]) -> None:
    lines = [["Models, oracles", *verdicts], ["---"] * (1 + len(verdicts))]
    for n, m in product(models, ORACLES):
        lines.append([f"{n}, {m}", *(f"{np.mean(found[verdict, n, m]):.0%}" for verdict in verdicts)])
    lines.append(["all", *(f"{np.mean(pooled(found, verdict)):.1%}" for verdict in verdicts)])
    lines.append(["trials", *(f"{len(pooled(found, verdict)):,}" for verdict in verdicts)])
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n")


if __name__ == "__main__":
    main()
