"""`copy`, `verify` and `compact` of labelled tokens in sequences, with synthetic margins: memory, and time by size."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from harness import COMMAND, Report, Run, run_process

from easydub_store import create_store

N_MODELS, LENGTH = 3, 500
MOST_MEGABYTES = 600


def measure(folder: Path, n_samples: int) -> dict[str, Run]:
    random, path, n_sequences = np.random.default_rng(0), folder / "tokens.store", n_samples // LENGTH
    labels = random.integers(50_000, size=n_samples, dtype=np.int32)
    store = create_store(path, n_samples, 0, labels, sequence_lengths=[LENGTH] * n_sequences)
    store.add_forget_set(sequences=np.arange(0, n_sequences, 25))
    for _ in range(N_MODELS):
        store.add(random.standard_normal((1, n_samples), np.float32), "oracle", 1)
    commands = {
        "`compact --prune`": ["compact", path, "--prune", "--keep-days", 0],
        "`copy`": ["copy", path, folder / "whole.store"],
        "`copy --n-models 1`": ["copy", path, folder / "part.store", "--n-models", 1],
        "`verify`": ["verify", path],
        "`verify --against`": ["verify", folder / "part.store", "--against", path],
    }
    return {name: run_process([*COMMAND, *words]) for name, words in commands.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n-samples", type=int, default=50_000_000)
    n_samples, report, runs = parser.parse_args().n_samples, Report(), []
    for size in (n_samples // 10, n_samples):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(measure(Path(folder), size))
    for name, large in runs[1].items():
        what = f"{name} of {N_MODELS} models on {n_samples:,} samples"
        report.row(f"{what}, memory apart from mapped files", large.own_megabytes, " MB", most=MOST_MEGABYTES)
        report.slowdown(f"{what}, time against a tenth as many", large.seconds, runs[0][name].seconds, most=12)
    report.exit()


if __name__ == "__main__":
    main()
