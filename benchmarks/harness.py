"""Shared by the benchmarks: timing calls and whole processes, and printing a table of ratios."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

COMMAND = [sys.executable, "-m", "easydub_store"]

_WITH_AVX2 = """
from easydub_store.cli import main
from easydub_store.metrics import _kernel
_kernel.kernels = lambda: ["avx2"]
main()
"""

# A small parent, since a child's peak memory starts from its parent's. Linux keeps no peak of the memory that is not
# mapped from files, so that is sampled.
_LAUNCHER = """
import json, re, resource, subprocess, sys, threading, time
own = [0]
def watch():
    try:
        while True:
            time.sleep(0.02)
            own.append(int(re.search(r"RssAnon:\\s*(\\d+)", open(f"/proc/{child.pid}/status").read())[1]) * 1024)
    except (OSError, TypeError):
        pass
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
threading.Thread(target=watch, daemon=True).start()
stdout, stderr = child.communicate()
seconds = time.perf_counter() - start
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([seconds, peak / 1e6, stdout, (max(own) or peak) / 1e6, stderr, child.returncode]))
"""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    stdout: str
    own_megabytes: float  # apart from mapped files


def arguments(description: str | None, *, authors: bool = False, **counts: int) -> argparse.Namespace:
    """`counts` are further options, with their defaults."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in counts.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("tree", type=Path, help="a tree in the EasyDUB layout, at the published size")
    if authors:
        parser.add_argument("--authors", type=Path, required=True, help="a checkout of easydub/EasyDUB-code")
    return parser.parse_args()


def run_process(command: Sequence[object], repeats: int = 1, before: Callable[[], object] = lambda: None) -> Run:
    """The median time and the highest peak memory."""
    runs = []
    for _ in range(repeats):
        before()
        os.sync()  # or writing back what was just made would take a core
        output = subprocess.check_output([sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)])
        *figures, stderr, status = json.loads(output)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{stderr}")
        runs.append(Run(*figures))
    seconds, megabytes, stdouts, own_megabytes = zip(*runs, strict=True)
    return Run(statistics.median(seconds), max(megabytes), stdouts[-1], max(own_megabytes))


def processor() -> str:
    details = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores"


def commands_by_kernel() -> dict[str, list[str]]:
    """The command as it runs here and, on a processor with AVX-512, as it would with only AVX2."""
    from easydub_store.metrics.klom import KERNELS

    narrower = {"avx2": [sys.executable, "-c", _WITH_AVX2]} if KERNELS[0] == "avx512" else {}
    return {KERNELS[0]: COMMAND} | narrower


def run_authors(checkout: Path, tree: Path, forget_set: int, n_models: int) -> Run:
    if not (tree / "margins").is_dir():  # their tool would start downloading the dataset
        sys.exit(f"{tree} has no margins folder.")
    options = ["--data-dir", tree, "--forget-set", forget_set, "--n-models", n_models]
    return run_process([sys.executable, checkout / "eval_pretrain.py", *options])


def time_call(call: Callable[[], Any], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Report:
    """The table goes to stdout, as the docs have it. A missed target goes to stderr, and into the exit status."""

    def __init__(self) -> None:
        self.all_met = True
        print("| What | Measured | From |\n|---|---|---|")

    def row(
        self,
        what: str,
        value: float,
        unit: str,
        detail: str = "",
        least: float | None = None,
        most: float | None = None,
    ) -> None:
        print(f"| {what} | {_shown(value)}{unit} | {detail} |", flush=True)
        if least is not None and value < least:
            self._miss(f"{what}: {_shown(value)}{unit}, under the target of {least:g}{unit}")
        if most is not None and value > most:
            self._miss(f"{what}: {_shown(value)}{unit}, over the target of {most:g}{unit}")

    def _miss(self, message: str) -> None:
        self.all_met = False
        print(f"Missed: {message}", file=sys.stderr, flush=True)

    def speedup(self, what: str, theirs: float, ours: float, least: float | None = None) -> None:
        self.row(what, theirs / ours, "×", f"{_shown(ours)} s against {_shown(theirs)} s", least=least)

    def slowdown(self, what: str, ours: float, baseline: float, most: float | None = None) -> None:
        self.row(what, ours / baseline, "×", f"{_shown(ours)} s against {_shown(baseline)} s", most=most)

    def exit(self) -> None:
        sys.exit(not self.all_met)
