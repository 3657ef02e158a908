"""The kernels and forgetting quality on one thread, beside those of the first release, on synthetic margins."""

import argparse
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from harness import Report, processor

TARGETS = {"avx512": 1.5, "avx2": 2}

# Run by each version in a process of its own. The least processor time of several is the one least disturbed.
PROGRAM = """
import pickle, sys, time, timeit
import numpy as np
from easydub_store.metrics.forgetting_quality import epsilons
from easydub_store.metrics.klom import KERNELS, score_samples

if KERNELS == ("numpy",):
    sys.exit("This checkout's kernel is not built. Run `pip install -e .` in it.")

def measure(call, number=1, repeat=7):
    return min(timeit.repeat(call, timer=time.thread_time, number=number, repeat=repeat)) / number, call()

u, o = np.random.default_rng(0).standard_normal((2, 200, 60_000), np.float32)
block = u[:, :1000].copy(), o[:, :1000].copy()
found = {"forgetting quality": measure(lambda: epsilons(u[:, :50], o[:, :50]), repeat=2)}
for kernel in KERNELS[:-1]:
    found[kernel, "from memory"] = measure(lambda: score_samples(u, o, "easydub", kernel=kernel).klom)
    found[kernel, "in the cache"] = measure(lambda: score_samples(*block, "easydub", kernel=kernel).klom, 20)
found["reading"] = measure(lambda: (u.max(), o.max()))
sys.stdout.buffer.write(pickle.dumps(found))
"""


def run_version(checkout: Path) -> dict[Any, tuple[float, Any]]:
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute()), "OPENBLAS_NUM_THREADS": "1"}
    return pickle.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=checkout, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, required=True, help="a checkout of 7194fe2, with its kernel built")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rounds = [(run_version(options.release), run_version(Path(__file__).parent.parent)) for _ in range(options.repeats)]
    print(f"On {processor()}.\n")
    report = Report()

    def compare(what: str, case: Any, least: float | None) -> None:
        np.testing.assert_array_equal(*(version[case][1] for version in rounds[0]))
        report.speedup(what, *(min(both[k][case][0] for both in rounds) for k in (0, 1)), least)

    for kernel, place in (case for case in rounds[0][0] if isinstance(case, tuple) and case in rounds[0][1]):
        size = "60,000" if place == "from memory" else "1,000"
        compare(f"{kernel}, 200 + 200 models on {size} samples {place}", (kernel, place), TARGETS.get(kernel))
    report.row("reading those 60,000 samples once", 1000 * min(ours["reading"][0] for _, ours in rounds), " ms")
    compare("forgetting quality, 200 + 200 models on 50 samples", "forgetting quality", 100)
    report.exit()


if __name__ == "__main__":
    main()
