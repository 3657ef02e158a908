"""A store after 1,000 one-model appends, and after `compact`, beside one that took the same models at once."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import COMMAND, Report, arguments, run_process, time_call

from easydub_store import build_store, open_store

N_APPENDS = 1000
FORGET_SET = 2


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def in_turn(measure: Callable[[Path], float], stores: tuple[Path, Path]) -> list[float]:
    """Alternating, so that a drift in the machine's speed falls on both."""
    rounds = [[measure(store) for store in stores] for _ in range(9)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compare(report: Report, when: str, stores: tuple[Path, Path], most: tuple[float | None, ...]) -> None:
    scoring = ["--method", "mine", "--n-models", N_APPENDS, "--n-oracles", 200]
    measures: dict[str, Callable[[Path], float]] = {
        "`open_store`": lambda store: time_call(lambda: open_store(store)),
        "`info`": lambda store: run_process([*COMMAND, "info", store]).seconds,
        "`klom` of them all": lambda store: run_process([*COMMAND, "klom", store, *scoring]).seconds,
    }
    for (name, measure), limit in zip(measures.items(), most, strict=True):
        appended, fresh = in_turn(measure, stores)
        report.slowdown(f"{when}: {name}, time against a fresh store", appended, fresh, limit)
    sizes = [megabytes(store) for store in stores]
    report.row(f"{when}: size", sizes[0] / sizes[1], "×", f"{sizes[0]:,.0f} MB against {sizes[1]:,.0f} MB")


def main() -> None:
    options, report = arguments(__doc__), Report()
    with tempfile.TemporaryDirectory() as folder:
        appended = Path(folder, "appended.store")
        stores = appended, Path(folder, "fresh.store")
        growing, whole = (build_store(options.tree, store, forget_set=FORGET_SET) for store in stores)
        oracles = np.asarray(whole.margins("oracle", FORGET_SET))
        models = np.resize(oracles, (N_APPENDS, oracles.shape[1]))
        models += np.random.default_rng(0).standard_normal(models.shape, np.float32) / 10
        whole.add(models, "mine", FORGET_SET)
        seconds = []
        for model in models:
            start = time.perf_counter()
            growing.add(model[None], "mine", FORGET_SET)
            seconds.append(time.perf_counter() - start)
        report.slowdown(
            "the last 50 appends, time against the first 50", *map(np.median, (seconds[-50:], seconds[:50]))
        )

        compare(report, "appended", stores, (None, 1.5, None))
        run = run_process([*COMMAND, "compact", appended, "--prune", "--keep-days", 0])
        report.row("`compact --prune`, peak memory", run.megabytes, " MB", f"{run.seconds:.3g} s", most=400)
        np.testing.assert_array_equal(open_store(appended).margins("mine", FORGET_SET), models)
        compare(report, "compacted", stores, (None, 1.1, 1.1))
    report.exit()


if __name__ == "__main__":
    main()
