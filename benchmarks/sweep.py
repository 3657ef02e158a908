"""A sweep of 10 methods on 10 forget sets at 100 models; how scoring scales; and Dask beside threads.

The methods, and the larger stores, are synthetic.
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster
from easydub_store.query.selection import Counts, choose_ensembles, pair_up
from harness import COMMAND, Report, arguments, run_authors, run_process, time_call

from easydub_store import Store, build_store
from easydub_store._base.cluster import cluster_map
from easydub_store.query.engine.runner import prepared_tasks
from easydub_store.query.pairs import choose_pairs
from easydub_store.query.scores import klom_job
from easydub_store.storage.backends import open_backend
from easydub_store.storage.keys import SPLITS, EnsembleKey
from easydub_store.storage.manifest import Dataset, ForgetSet
from easydub_store.storage.selection import Selection
from easydub_store.write.draft import Draft
from easydub_store.write.transaction import write_models

rng = np.random.default_rng(0)


def synthetic_store(path: Path, n_models: int, n_samples: int) -> Path:
    """Pretrain, oracles and four methods for one forget set."""
    draft = Draft.of_new_store(open_backend(path), Dataset("synthetic", n_samples * 5 // 6, n_samples // 6))
    draft.add_forget_set(ForgetSet(1, 100, "added"), np.arange(0, 10_000, 100))
    margins = rng.standard_normal((n_models, n_samples), np.float32)
    for method in ("pretrain", "oracle", *"abcd"):
        key, margins = EnsembleKey(method, None if method == "pretrain" else 1, None), np.roll(margins, 1, axis=1)
        draft.add_segment(write_models(draft, key, "added", margins).finish(range(n_models)))
    draft.commit("benchmark")
    return path


def measure_scaling(report: Report, folder: Path) -> None:
    def score(name: str, n_models: int, n_samples: int):
        return run_process(
            [*COMMAND, "klom", synthetic_store(folder / name, n_models, n_samples), "--method", "all"], 3
        )

    base = score("base", 100, 60_000)
    for name, run in {"samples": score("samples", 100, 600_000), "models": score("models", 1000, 60_000)}.items():
        report.slowdown(f"ten times the {name}, time", run.seconds, base.seconds, 12)
        report.row(
            "the same, peak memory",
            run.megabytes / base.megabytes,
            "×",
            f"{run.megabytes:.0f} MB against {base.megabytes:.0f} MB",
            most=1.5,
        )


def measure_dask(report: Report, store: Store) -> None:
    place = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **place) as cluster, Client(cluster) as client:
        assert store.klom("all", scheduler=client).summary.equals(store.klom("all").summary)
        on_dask, on_threads = (
            time_call(lambda: store.klom("all", scheduler=client)),
            time_call(lambda: store.klom("all")),
        )
        report.slowdown("two Dask workers, time against threads", on_dask, on_threads, 1.5)
        catalog = store._catalog
        pairs = choose_pairs(catalog, Selection(methods=("all",)))
        wide = [
            task
            for task in prepared_tasks(catalog, [klom_job(p, SPLITS, "easydub") for p in pairs])
            if not task.forget_set
        ]
        report.row(
            "a worker's time for one task",
            2000 * on_dask / len(wide),
            " ms",
            f"{len(wide[0].span):,} samples of {len(pairs)} ensembles",
        )
        idle = time_call(lambda: list(cluster_map(client, max, 0, range(500))), 3)
        report.row("Dask's time for an empty task", 1000 * idle / 500, " ms")


def main() -> None:
    options, report = arguments(__doc__, authors=True), Report()
    warnings.filterwarnings("ignore", module="distributed")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sweep.store")
        store = build_store(options.tree, path, n_models=100)
        pretrain = np.asarray(store.margins("pretrain"))
        for method in range(9):  # the tenth is pretrain
            margins = pretrain + 0.1 * (method + 1) * rng.standard_normal(pretrain.shape, np.float32)
            for forget_set in range(1, 11):
                store.add(margins, f"synthetic-{method}", forget_set)
        ours, theirs = (
            run_process([*COMMAND, "klom", path, "--method", "all"], 5),
            run_authors(options.authors, options.tree, 2, 100),
        )
        report.speedup(
            "the sweep, against 100 times one run of the authors' tool", 100 * theirs.seconds, ours.seconds, 600
        )
        report.row("the sweep, peak memory", ours.megabytes, " MB", most=500)
        measure_dask(report, store)
        measure_scaling(report, Path(folder))
    report.exit()


if __name__ == "__main__":
    main()
