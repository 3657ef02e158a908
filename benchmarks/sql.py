"""The lazy tables beside DuckDB on our own Parquet export of the same store, and `sql` beside a bare DuckDB process."""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import duckdb
import numpy as np
from harness import COMMAND, Report, run_process, time_call

from easydub_store import Store, StoreWarning, build_store, create_store

ONE = "method = 'oracle' AND forget_set = 2"
IDS = ", ".join(map(str, np.random.default_rng(0).choice(60_000, 5000, replace=False)))
GROUP_BY = "SELECT method, forget_set, split, avg(margin) FROM margins GROUP BY ALL ORDER BY ALL"
ONE_VALUE = f"SELECT margin FROM margins WHERE {ONE} AND model_id = 7 AND sample_id = 31337"
MEAN = "SELECT avg(margin) FROM margins WHERE "
JOIN = "SELECT sample_id, avg(margin) FROM {} GROUP BY ALL ORDER BY ALL"
FORGET_JOIN = JOIN.format(f"margins JOIN forget_sets USING (forget_set, sample_id) WHERE {ONE}")
MACRO = JOIN.format(f"margins_of((SELECT list(sample_id) FROM forget_sets WHERE forget_set = 2)) WHERE {ONE}")
QUERIES = [  # with the most that the ratio should be, and the repeats
    ("GROUP BY ensemble and split", GROUP_BY, 1, 3),
    ("GROUP BY ensemble", GROUP_BY.replace(" split,", ""), None, 3),
    ("a 5,000-value `IN` on one model", f"{MEAN} {ONE} AND model_id = 7 AND sample_id IN ({IDS})", 2, 5),
    ("a 5,000-value `IN` on one ensemble", f"{MEAN} {ONE} AND sample_id IN ({IDS})", 2, 3),
    ("one value", ONE_VALUE, 2, 15),
    ("one sample of every ensemble", f"{MEAN} sample_id = 31337", 2, 3),
    ("one model", f"{MEAN} {ONE} AND model_id = 7", 2, 15),
    ("the forget-set join", FORGET_JOIN, 3, 5),
]


def in_turns(calls: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Each call's median time. They take turns, so that a busy machine slows them alike."""
    return list(np.median([[time_call(call, 1) for call in calls] for _ in range(repeats)], axis=0))


class Rivals:
    """A store, and DuckDB on its export."""

    def __init__(self, store: Store, export: Path, report: Report) -> None:
        store.export(export)
        self.store, self.report = store, report
        self.bare = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.bare.execute("SET enable_progress_bar = false")
        self.bare.read_parquet(f"{export}/margins/**/*.parquet", hive_partitioning=True).create_view("margins")
        self.bare.read_parquet(f"{export}/forget_sets.parquet").create_view("forget_sets")

    def compare(self, name: str, query: str, most: float | None, repeats: int, theirs: str | None = None) -> None:
        """The two take turns, so that a busy machine slows both alike."""
        calls = [lambda: self.store.sql(query).fetchall(), lambda: self.bare.sql(theirs or query).fetchall()]
        if not np.allclose(*([row[-1] for row in call()] for call in calls)):
            sys.exit(f"The two sides disagree on {name}.")
        times = in_turns(calls, repeats)
        self.report.slowdown(f"{name}, time against Parquet", *times, most)


def published_size(tree: Path, folder: Path, report: Report) -> None:
    path = folder / "full.store"
    store = build_store(tree, path)
    rivals = Rivals(store, folder / "full", report)
    for row in QUERIES:
        rivals.compare(*row)
    rivals.compare("the forget-set join by `margins_of`", MACRO, 3, 5, FORGET_JOIN)
    calls = [
        lambda: store.sql("FROM klom").to_arrow_table(),
        lambda: store.sql("SELECT avg(klom) FROM klom").fetchall(),
        store.klom,
        lambda: store.klom().per_sample,
    ]
    all_rows, mean, scores, per_sample = in_turns(calls, repeats=21)
    report.slowdown("all of `klom`, time against `Store.klom`", all_rows, scores)
    report.slowdown("the same, against `Scores.per_sample`", all_rows, per_sample)
    report.slowdown("the mean of `klom`, time against `Store.klom`", mean, scores)
    commands = [
        [*COMMAND, "sql", path, ONE_VALUE],
        [sys.executable, "-c", "import duckdb; duckdb.sql('SELECT 1').show()"],
    ]
    times = np.median([[run_process(command).seconds for command in commands] for _ in range(9)], axis=0)
    report.slowdown("`sql` for one value, time against a bare DuckDB process", *times, 2.5)
    report.row("GROUP BY, peak memory", run_process([*COMMAND, "sql", path, GROUP_BY]).megabytes, " MB", most=1000)


def many_ensembles(tree: Path, folder: Path, report: Report, n_ensembles: int) -> None:
    """Ten models each: the oracles, and methods that are synthetic shifts of them, on every forget set."""
    store = build_store(tree, folder / "many.store", n_models=10)
    for number in range(n_ensembles - len(store.info())):
        method, forget_set = number // 10, number % 10 + 1
        store.add(np.asarray(store.margins("oracle", forget_set)) + 0.1 * (method + 1), f"shift_{method}", forget_set)
    Rivals(store, folder / "many", report).compare(
        f"GROUP BY ensemble and split, {n_ensembles} of them", GROUP_BY, 1.5, 3
    )


def many_tokens(folder: Path, report: Report, n_tokens: int) -> None:
    """Synthetic margins of five models and five oracles, in sequences of 500 tokens."""
    path, random = folder / "tokens.store", np.random.default_rng(0)
    n_tokens -= n_tokens % 5000
    store = create_store(path, n_tokens // 10 * 9, n_tokens // 10, sequence_lengths=np.full(n_tokens // 500, 500))
    store.add_forget_set(np.arange(100_000))
    usual = 3 * random.standard_normal(n_tokens, np.float32)
    for method in ("oracle", "pretrain"):
        with store.writer(method, forget_set=1 if method == "oracle" else None) as writer:
            for _ in range(5):
                writer.append(usual + random.standard_normal(n_tokens, np.float32))
    worst = ["--named", "worst_sequences", "--param", "forget_set=1", "--param", "split=retain"]
    for name, arguments in {
        "one sequence's tokens": ["FROM tokens_of('pretrain', 1) WHERE sequence_id = 300"],
        "every row of `samples`": ["SELECT max(position), count(label) FROM samples"],
        "every row of `margins`": [GROUP_BY],
        "every row of `klom`": ["SELECT avg(klom) FROM klom"],
        "`leaderboard`": ["--named", "leaderboard"],
        "`worst_sequences` of retain": worst,
    }.items():
        run = run_process([*COMMAND, "sql", path, *arguments])
        report.row(f"{name}, {n_tokens:,} tokens, peak memory", run.megabytes, " MB", f"{run.seconds:.1f} s", most=600)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a tree in the EasyDUB layout, at the published size")
    parser.add_argument("--ensembles", type=int, default=100, help="in the store of many ensembles")
    parser.add_argument("--tokens", type=int, default=50_000_000, help="in the store of sequences")
    parser.add_argument("--only", choices=["published", "ensembles", "tokens"], help="run one part")
    options, report = parser.parse_args(), Report()
    warnings.simplefilter("ignore", StoreWarning)  # the margins are synthetic
    parts = {
        "published": lambda folder: published_size(options.tree, folder, report),
        "ensembles": lambda folder: many_ensembles(options.tree, folder, report, options.ensembles),
        "tokens": lambda folder: many_tokens(folder, report, options.tokens),
    }
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
    report.exit()


if __name__ == "__main__":
    main()
