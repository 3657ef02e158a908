"""What it costs to fill a store piece by piece, against one `add` of the same synthetic margins."""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from harness import Report, run_process

from easydub_store import Store, create_store, open_store

N_REFERENCES, MODELS_IN_A_SETTING = 25, 5


def synthetic_models(n_models: int, n_samples: int, seed: int) -> Iterator[np.ndarray]:
    """They agree on which samples are easy, as real models do."""
    ease, rng = 4 * np.random.default_rng(0).standard_normal(n_samples, np.float32), np.random.default_rng(seed)
    return (ease + rng.standard_normal(n_samples, np.float32) for _ in range(n_models))


def start_benchmark(path: Path, n_samples: int) -> None:
    store = create_store(path, n_samples - n_samples // 6, n_samples // 6)
    store.add_forget_set(np.arange(0, n_samples // 6, 10))
    for seed, method in enumerate(["pretrain", "oracle"], 1):
        store.add(np.stack(list(synthetic_models(N_REFERENCES, n_samples, seed))), method, 1)


def through_writer(store: Store, models: Iterator[np.ndarray]) -> None:
    with store.writer("mine", 1) as writer:
        for margins in models:
            writer.append(margins)


def setting_by_setting(store: Store, margins: np.ndarray) -> None:
    for number, start in enumerate(range(0, len(margins), MODELS_IN_A_SETTING)):
        store.add(margins[start : start + MODELS_IN_A_SETTING], "mine", 1, params={"lr": (number + 1) / 1000})


def in_turns(path: Path, repeats: int, *jobs: Callable[[Store], object]) -> list[float]:
    """Each job's median time, always on a fresh copy of the store."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(repeats):
        for job, its_times in zip(jobs, times, strict=True):
            store = open_store(path).copy(path.with_name("copy"))
            start = time.perf_counter()
            job(store)
            its_times.append(time.perf_counter() - start)
            shutil.rmtree(path.with_name("copy"))
    return [statistics.median(each) for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=60_000)
    parser.add_argument("--models", type=int, default=200, help="through the writer")
    parser.add_argument("--settings", type=int, default=167, help=f"of {MODELS_IN_A_SETTING} models each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only-write-to", type=Path, help=argparse.SUPPRESS)  # the process whose memory is measured
    options = parser.parse_args()
    if options.only_write_to:
        through_writer(open_store(options.only_write_to), synthetic_models(options.models, options.samples, 3))
        return

    report, n_in_settings = Report(), options.settings * MODELS_IN_A_SETTING
    margins = np.stack(list(synthetic_models(max(options.models, n_in_settings), options.samples, 3)))
    looped, swept = margins[: options.models], margins[:n_in_settings]
    with tempfile.TemporaryDirectory() as folder:
        start_benchmark(path := Path(folder, "study.store"), options.samples)
        what = f"{options.models} models of {options.samples:,} samples through `writer`"
        jobs = (lambda store: through_writer(store, iter(looped)), lambda store: store.add(looped, "mine", 1))
        report.slowdown(f"{what}, against one `add`", *in_turns(path, options.repeats, *jobs), most=2)
        jobs = (lambda store: setting_by_setting(store, swept), lambda store: store.add(swept, "mine", 1))
        sweep = f"{options.settings} settings of {MODELS_IN_A_SETTING} models, each by its own `add`"
        report.slowdown(f"{sweep}, against one `add` of {len(swept)}", *in_turns(path, options.repeats, *jobs), most=3)
        alone = run_process([sys.executable, __file__, *sys.argv[1:], "--only-write-to", path])
        report.row(f"{what}: peak memory of the process", alone.megabytes, " MB", most=300)
    report.exit()


if __name__ == "__main__":
    main()
