"""`export` of 10 oracles at two numbers of tokens, with synthetic margins: time should follow them, and memory not."""

import argparse
import shutil
import tempfile
from pathlib import Path

from harness import COMMAND, Report, Run, run_process
from tokens import LENGTH, MOST_MEGABYTES, write_margins

from easydub_store import create_store


def measure(n_samples: int) -> dict[str, Run]:
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), {}
        write_margins(folder, n_samples)
        lengths = [LENGTH] * (n_samples // LENGTH)
        store = create_store(folder / "store", n_samples - LENGTH, LENGTH, sequence_lengths=lengths)
        store.add_forget_set(sequences=range(0, 100, 2))
        store.add(folder / "oracle.npy", "oracle", 1)
        for kind in ("parquet", "npy"):
            runs[kind] = run_process([*COMMAND, "export", folder / "store", folder / kind, "--as", kind])
            shutil.rmtree(folder / kind)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=20, help="the larger size; the smaller is a tenth of it")
    millions, report = parser.parse_args().millions, Report()
    small, large = measure(millions * 100_000), measure(millions * 1_000_000)
    for kind, run in large.items():
        report.slowdown(f"`export --as {kind}`, time on ten times the tokens", run.seconds, small[kind].seconds, 12)
        detail = f"against {small[kind].own_megabytes:.0f} MB"
        report.row("the same, memory apart from mapped files", run.own_megabytes, " MB", detail, most=MOST_MEGABYTES)
    report.exit()


if __name__ == "__main__":
    main()
