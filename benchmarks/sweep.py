"""A sweep of 10 methods on 10 forget sets at 100 models; how scoring scales; and Dask beside threads.

The methods, and the larger stores, are synthetic.
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster
from harness import COMMAND, Report, arguments, commands_by_kernel, processor, run_authors, run_process, time_call

from easydub_store import Store, build_store, create_store

rng = np.random.default_rng(0)


def synthetic_store(path: Path, n_models: int, n_samples: int) -> Path:
    """Pretrain, oracles and four methods for one forget set."""
    store = create_store(path, n_samples * 5 // 6, n_samples // 6)
    store.add_forget_set(np.arange(0, 10_000, 100))
    centres = 4 * rng.standard_normal(n_samples, np.float32)
    noise = rng.standard_normal((n_models, n_samples), np.float32)
    for shift, method in enumerate(["pretrain", "oracle", *"abcd"]):
        store.add(centres + np.roll(noise, shift, axis=1), method, None if method == "pretrain" else 1)
    return path


def measure_scaling(report: Report, folder: Path) -> None:
    def score(name: str, n_models: int, n_samples: int):
        return run_process(
            [*COMMAND, "klom", synthetic_store(folder / name, n_models, n_samples), "--method", "all"], 3
        )

    base = score("base", 100, 60_000)
    for name, run in {"samples": score("samples", 100, 600_000), "models": score("models", 1000, 60_000)}.items():
        report.slowdown(f"ten times the {name}, time", run.seconds, base.seconds, 12)
        report.row("the same, peak memory", run.megabytes, " MB", f"against {base.megabytes:.0f} MB", most=140)


def measure_dask(report: Report, store: Store) -> None:
    place = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **place) as cluster, Client(cluster) as client:
        assert store.klom("all", scheduler=client).summary.equals(store.klom("all").summary)
        on_dask, on_threads = (
            time_call(lambda: store.klom("all", scheduler=client)),
            time_call(lambda: store.klom("all")),
        )
        report.slowdown("two Dask workers, time against threads", on_dask, on_threads)


def main() -> None:
    options = arguments(__doc__, authors=True)
    print(f"On {processor()}.\n")
    report = Report()
    warnings.filterwarnings("ignore", module="distributed")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sweep.store")
        store = build_store(options.tree, path, n_models=100)
        pretrain = np.asarray(store.margins("pretrain"))
        for method in range(9):  # the tenth is pretrain
            margins = pretrain + 0.1 * (method + 1) * rng.standard_normal(pretrain.shape, np.float32)
            for forget_set in range(1, 11):
                store.add(margins, f"synthetic-{method}", forget_set)
        theirs = run_authors(options.authors, options.tree, 2, 100)
        for kernel, command in commands_by_kernel().items():
            ours = run_process([*command, "klom", path, "--method", "all"], 5)
            what = f"the sweep, against 100 times one run of the authors' tool, {kernel}"
            report.speedup(what, 100 * theirs.seconds, ours.seconds, 1400)
        report.row("the sweep, peak memory", ours.megabytes, " MB", most=140)
        measure_dask(report, store)
        measure_scaling(report, Path(folder))
    report.exit()


if __name__ == "__main__":
    main()
