"""How often a few models give the verdict that a hundred do, on the real margins of tests/data/mini.npz."""

import sys
import tempfile
from itertools import combinations
from pathlib import Path

import numpy as np
from harness import Report

from easydub_store import Store, build_store

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from mini import METHODS, mini_array, unpack_mini

N_DRAWS = 200
FIGURES = ["forget_p95", "average_p95", "forget_gaussian_kl"]


def rows_of(store: Store, methods: object, **choices: object) -> dict[str, dict]:
    return {row["method"]: row for row in store.table(methods, 2, columns=FIGURES, **choices).to_pylist()}


def orders(store: Store, **choices: object) -> list[list[float]]:
    """Equal scores give 0, which is never the order that a hundred models give."""
    rows, pairs = rows_of(store, METHODS, **choices), list(combinations([*METHODS, "pretrain"], 2))
    return [[np.sign(round(rows[a][figure] - rows[b][figure], 9)) for a, b in pairs] for figure in FIGURES]


def are_tied(a: dict, b: dict) -> bool:
    return abs(a["average_p95"] - b["average_p95"]) < 2 * np.hypot(a["average_p95_se"], b["average_p95_se"])


def main() -> None:
    report, rng = Report(), np.random.default_rng(0)
    draws = [rng.choice(100, 10, replace=False) for _ in range(N_DRAWS)]
    with tempfile.TemporaryDirectory() as folder:
        store = build_store(unpack_mini(Path(folder)) / "tree", Path(folder, "mini.store"), forget_set=2)
        for method in METHODS:
            store.add(mini_array(method), method, 2)
        for n_oracles, targets in ((5, [None] * 3), (100, [90, None, 99])):
            found = [orders(store, models=ids[:5], n_oracles=n_oracles) for ids in draws]
            shares = 100 * (np.array(found) == orders(store)).mean(axis=(0, 2))
            for figure, share, least in zip(FIGURES, shares, targets, strict=True):
                report.row(f"pairs in order by `{figure}`", share, "%", f"5 models, {n_oracles} oracles", least=least)
        halves = [(rows_of(store, METHODS, models=ids[:5]), rows_of(store, METHODS, models=ids[5:])) for ids in draws]
        tied = [are_tied(a[method], b[method]) for a, b in halves for method in METHODS]
        report.row("two halves of one method are tied", 100 * np.mean(tied), "%", "5 models, 100 oracles", least=90)
    report.exit()


if __name__ == "__main__":
    main()
