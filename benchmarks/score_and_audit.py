"""Scoring a user's file, permutation tests and the bin-free metrics, at 200 models by 60,000 samples."""

import tempfile
from pathlib import Path

import numpy as np
from harness import COMMAND, Report, arguments, run_authors, run_process, time_call
from scipy import stats

from easydub_store import build_store
from easydub_store.metrics.two_sample import ks_and_wasserstein, ks_p_values

LOOPED_SAMPLES = 3000


def main() -> None:
    options, report = arguments(__doc__, authors=True), Report()
    with tempfile.TemporaryDirectory() as folder:
        path, file = Path(folder, "full.store"), Path(folder, "mine.npy")
        store = build_store(options.tree, path, forget_set=2)
        pretrain, oracle = (np.asarray(store.margins(method, 2)) for method in ("pretrain", "oracle"))
        np.save(file, pretrain + np.random.default_rng(0).normal(0, 0.3, pretrain.shape).astype(np.float32))
        store.add(file, "mine", 2)

        def run(command: str, *others: object, repeats: int = 1):
            return run_process([*COMMAND, command, path, *others, "--forget-set", 2], repeats)

        klom, score = run("klom", repeats=9), run("score", file, repeats=9)
        compare, audit = run("compare", "mine", "pretrain", "--permutations", 200), run("audit", "--method", "mine")
        report.slowdown("`score`, time against `klom`", score.seconds, klom.seconds, 1.5)
        theirs = run_authors(options.authors, options.tree, 2, 200)
        report.slowdown(
            "200 permutations, time against one score by the authors' tool", compare.seconds, theirs.seconds, 1
        )

        def loop() -> None:
            for u, o in zip(pretrain.T[:LOOPED_SAMPLES], oracle.T[:LOOPED_SAMPLES], strict=True):
                stats.ks_2samp(u, o), stats.wasserstein_distance(u, o)

        ours = time_call(lambda: ks_p_values(ks_and_wasserstein(pretrain, oracle)[0], 200, 200), 3)
        scaled = time_call(loop, 1) * pretrain.shape[1] / LOOPED_SAMPLES
        report.speedup(
            f"KS and Wasserstein, against a SciPy loop ({LOOPED_SAMPLES:,} samples, scaled)", scaled, ours, 20
        )
        peak = max(score.megabytes, compare.megabytes, audit.megabytes)
        report.row(
            "`score`, `compare` and `audit`, peak memory",
            peak,
            " MB",
            f"`audit` takes {audit.seconds:.1f} s",
            most=1000,
        )
    report.exit()


if __name__ == "__main__":
    main()
