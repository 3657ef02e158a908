"""What five models can show, on real margins, and whether the standard errors tell the truth."""

from itertools import combinations

import numpy as np
import pytest
from mini import METHODS, mini_array
from trees import SyntheticTree

from easydub_store import build_store, open_store

FOUR = (*METHODS, "pretrain")


def by_method(table):
    return {row["method"]: row for row in table.to_pylist()}


@pytest.mark.slow
def test_five_models_order_methods_as_a_hundred_do(methods_path):
    store, rng = open_store(methods_path), np.random.default_rng(0)
    columns = ["forget_p95", "forget_gaussian_kl"]

    def orders(**choices):
        rows = by_method(store.table("all", 2, "forget", columns=columns, **choices))
        return [
            [np.sign(round(rows[a][column] - rows[b][column], 9)) for a, b in combinations(FOUR, 2)]
            for column in columns
        ]

    draws = [orders(models=rng.choice(100, 5, replace=False)) for _ in range(100)]
    by_p95, by_gaussian_kl = (np.array(draws) == orders()).mean(axis=(0, 2))
    assert by_p95 >= 0.9
    assert by_gaussian_kl >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_two_halves_of_one_method_are_tied(mini_path, path, method):
    store, rng, n_draws = open_store(mini_path).copy(path, forget_set=2, logits=False), np.random.default_rng(0), 40
    margins, rows = mini_array(method), np.arange(100).reshape(2, 50)
    for name, half in zip("ab", rows, strict=True):
        store.add(margins[half], name, 2)
    n_tied = 0
    for _ in range(n_draws):
        found = by_method(store.table(["a", "b"], 2, models=rng.choice(50, 5, replace=False), columns="average_p95"))
        a, b = found["a"], found["b"]
        is_within_noise = abs(a["average_p95"] - b["average_p95"]) < 2 * np.hypot(
            a["average_p95_se"], b["average_p95_se"]
        )
        if 1 in (a["rank"], b["rank"]):
            assert (a["tied_with_best"] and b["tied_with_best"]) == is_within_noise
        n_tied += is_within_noise
    assert n_tied >= 0.9 * n_draws


@pytest.mark.slow
@pytest.mark.parametrize("n_models", [6, 20])
def test_standard_errors_match_the_spread_between_independent_ensembles(tmp_path, path, n_models):
    n_ensembles, rng = 60, np.random.default_rng(0)
    tree = SyntheticTree(tmp_path / "tree", n_models=40, n_train=300, n_val=100, sizes=(100,), logits=False)
    store = build_store(tree.root, path)
    shared_by_a_models_samples = rng.normal(0.5, 0.3, (n_ensembles * n_models, 1))
    noise = rng.standard_normal((n_ensembles * n_models, tree.n_samples))
    store.add(tree.margins[1].mean(axis=0) + shared_by_a_models_samples + noise, "mine", 1)
    ensembles = np.arange(n_ensembles * n_models).reshape(n_ensembles, n_models)
    rows = [by_method(store.table("mine", 1, models=ids))["mine"] for ids in ensembles]

    def error_over_spread(column):
        return np.sqrt(np.mean([row[f"{column}_se"] ** 2 for row in rows])) / np.std(
            [row[column] for row in rows], ddof=1
        )

    for split in ("retain", "forget", "val", "average"):
        assert 1 / 1.5 < error_over_spread(f"{split}_gaussian_kl") < 1.5
        assert 0.8 < error_over_spread(f"{split}_p95") < 3.5
