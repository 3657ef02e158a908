"""Ingest and KLOM beside the authors' eval_pretrain.py, which must print the same numbers. Takes about 8 minutes."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import COMMAND, Report, arguments, run_authors, run_process, time_call

import easydub_store
from easydub_store.metrics.klom import KERNELS, score_samples

N_MODELS = 200

PLAIN_COPY = """
import pathlib, sys, numpy
with open(sys.argv[2], "wb") as out:
    for path in pathlib.Path(sys.argv[1], "margins").rglob("*.npy"):
        out.write(numpy.load(path).tobytes())
"""


def files_in(folder: Path) -> list[int]:
    return [path.stat().st_size for path in folder.rglob("*") if path.is_file()]


def measure_ingest(report: Report, tree: Path, store: Path) -> None:
    def clear() -> None:
        shutil.rmtree(store, ignore_errors=True)

    if (tree / "logits").is_dir():
        run = run_process([*COMMAND, "ingest", tree, store, "--logits"], before=clear)
        report.row("`ingest --logits`, peak memory", run.megabytes, " MB", f"{run.seconds:.0f} s", most=600)
    copy = store.with_name("copy.bin")
    plain = run_process([sys.executable, "-c", PLAIN_COPY, tree, copy], 5, lambda: copy.unlink(missing_ok=True))
    copy.unlink()
    ours = run_process([*COMMAND, "ingest", tree, store], 5, clear)
    report.slowdown("`ingest`, time against loading each file and writing its bytes", ours.seconds, plain.seconds, 3)
    report.row("store size against the source", sum(files_in(store)) / sum(files_in(tree / "margins")), "×", most=1.05)
    report.row("files in the store", len(files_in(store)), "", most=199)


def measure_commands(report: Report, tree: Path, store: Path, authors: Path) -> None:
    command = [*COMMAND, "klom", store, "--n-models", N_MODELS, "--format", "json"]
    every, one = run_process(command, 9), run_process([*command, "--forget-set", 2], 9)
    rows = json.loads(every.stdout)
    theirs = {number: run_authors(authors, tree, number, N_MODELS) for number in {row["forget_set"] for row in rows}}
    for row in rows:
        printed = [line.split() for line in theirs[row["forget_set"]].stdout.splitlines()]
        if [row["split"], f"{row['p95']:.4f}"] not in printed:
            sys.exit(f"The authors' tool printed {printed}, but we have {row}.")
    report.row("scores that both tools print alike", len(rows), "", "every one")
    report.speedup("`klom`, all ten forget sets", sum(run.seconds for run in theirs.values()), every.seconds, 250)
    report.speedup("`klom`, one forget set", theirs[2].seconds, one.seconds, 30)
    report.row("`klom`, peak memory", every.megabytes, " MB", most=400)
    report.row("`--help`", run_process([*COMMAND, "--help"], 9).seconds, " s", most=0.2)


def measure_kernel(report: Report, store: Path, authors: Path) -> None:
    os.environ["TQDM_DISABLE"] = "1"
    import torch

    sys.path.insert(0, str(authors))
    from easydub.eval import klom_from_margins

    opened = easydub_store.open_store(store)
    pretrain, oracle = (np.asarray(opened.margins(method, 2)) for method in ("pretrain", "oracle"))
    expected = []
    loop = time_call(lambda: expected.append(klom_from_margins(torch.tensor(oracle), torch.tensor(pretrain))), 1)
    np.testing.assert_allclose(score_samples(pretrain, oracle, "easydub").klom, expected[0], rtol=0, atol=1e-9)
    ours, twin = (
        time_call(lambda name=name: score_samples(pretrain, oracle, "easydub", kernel=name), 9)
        for name in (KERNELS[0], "numpy")
    )
    report.speedup(f"the {KERNELS[0]} kernel on one thread, against their loop", loop, ours, 500)
    report.speedup("the same, against our NumPy path", twin, ours, 5)


def main() -> None:
    options = arguments(__doc__, authors=True)
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "full.store")
        measure_ingest(report, options.tree, store)
        measure_commands(report, options.tree, store, options.authors)
        measure_kernel(report, store, options.authors)
    report.exit()


if __name__ == "__main__":
    main()
