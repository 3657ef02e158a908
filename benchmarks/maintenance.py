"""A store after 2,000 one-model appends of synthetic margins, with no `compact`, beside a fresh one with the same."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import COMMAND, Report, arguments, run_process, time_call

from easydub_store import build_store, open_store

FORGET_SET = 2
N_COMPARED = 50


def append(path: str, n_appends: int, n_ensembles: int) -> list[float]:
    """The seconds of each append. This runs in a process of its own, for its peak memory."""
    store, random = open_store(path), np.random.default_rng(0)
    oracles = store.margins("oracle", FORGET_SET)[:10].to_numpy()
    seconds = []
    for number in range(-1, n_appends):
        model = oracles[[number % 10]] + random.standard_normal(oracles.shape[1], np.float32) / 10
        method = "for the imports" if number < 0 else f"mine{number % n_ensembles}"
        start = time.perf_counter()
        store.add(model, method, FORGET_SET)
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def megabytes(*folders: Path) -> float:
    return sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file()) / 1e6


def in_turn(call: Callable[[Path], object], stores: tuple[Path, Path], n_rounds: int) -> list[float]:
    """Alternating, so that a drift in the machine's speed falls on both."""
    rounds = [[time_call(lambda store=store: call(store), 1) for store in stores] for _ in range(n_rounds)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure(report: Report, tree: Path, folder: Path, n_appends: int, n_ensembles: int) -> None:
    what = f"{n_appends:,} appends to {n_ensembles:,} ensemble{'s' if n_ensembles > 1 else ''}"
    appended, fresh = folder / "appended.store", folder / "fresh.store"
    build_store(tree, appended, forget_set=FORGET_SET)
    run = run_process([sys.executable, __file__, "append", appended, n_appends, n_ensembles])
    seconds = json.loads(run.stdout)
    last, first = sum(seconds[-N_COMPARED:]), sum(seconds[:N_COMPARED])
    report.slowdown(f"{what}: the last {N_COMPARED} against the first", last, first, most=1.5)
    report.row(f"{what}: peak memory", run.megabytes, " MB", f"{run.seconds:.3g} s", most=400)
    records = megabytes(*(appended / name for name in ("log", "pages", "tables")))
    report.row(f"{what}: the log, its pages and the tables", records, " MB", most=20)

    # Compacting a copy leaves the files that one `add` for each ensemble would have written.
    open_store(appended).copy(fresh)
    run = run_process([*COMMAND, "compact", fresh, "--prune", "--keep-days", 0])
    report.row(f"{what}: `compact --prune`, peak memory", run.megabytes, " MB", f"{run.seconds:.3g} s", most=400)
    sizes = megabytes(appended), megabytes(fresh)
    report.row(
        f"{what}: size until it is pruned", sizes[0] / sizes[1], "×", "{:,.0f} MB against {:,.0f} MB".format(*sizes)
    )

    choices = {"one ensemble": ("mine0", 9)} | ({"a tenth of them": ("mine*0", 3)} if n_ensembles > 1 else {})
    for scored, (method, n_rounds) in choices.items():
        options = {"method": method, "n_models": n_appends // n_ensembles, "n_oracles": "all"}
        times = in_turn(
            lambda store, options=options: open_store(store).klom(**options).summary, (appended, fresh), n_rounds
        )
        report.slowdown(f"{what}: `open_store` and scoring {scored}, against a fresh store", *times, most=1.5)


def main() -> None:
    options, report = arguments(__doc__, n_appends=2000), Report()
    for n_ensembles in (1, options.n_appends // 2):
        with tempfile.TemporaryDirectory() as folder:
            measure(report, options.tree, Path(folder), options.n_appends, n_ensembles)
    report.exit()


if __name__ == "__main__":
    if sys.argv[1:2] == ["append"]:
        print(json.dumps(append(sys.argv[2], *map(int, sys.argv[3:]))))
    else:
        main()
