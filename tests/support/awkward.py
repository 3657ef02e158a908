"""Margins on which a kernel that finds bins by arithmetic could go wrong. Each sample has a range of its own."""

import numpy as np

KINDS = ("edges", "tiny ranges", "ties", "limits")
EXTREMES = np.float32([-np.inf, -3e38, -100, -99.99999, -0.0, 1e-45, 99.99999, 100, 100.00001, np.inf])


def awkward_margins(kind, seed, n_models, n_samples):
    rng, shape = np.random.default_rng(seed), (n_models, n_samples)
    if kind == "ties":
        return np.float32(rng.integers(-3, 4, shape) * rng.choice([0, 0.1, 1, 30], n_samples))
    if kind == "limits":
        is_extreme = rng.random(shape) < rng.random(n_samples) ** 3
        return np.where(is_extreme, rng.choice(EXTREMES, shape), 30 * rng.standard_normal(shape, np.float32))
    lo = np.float32(rng.uniform(-1, 1, n_samples) * 10.0 ** rng.choice([2, 1, 0, -3, -30, -39, -44], n_samples))
    if kind == "tiny ranges":  # around where edges begin to coincide
        hi = lo + np.abs(np.spacing(lo)) * np.float32(2 ** rng.uniform(0, 12, n_samples))
    else:
        hi = lo + np.float32(np.abs(lo) * 10 ** rng.uniform(-4, 2, n_samples))
    edges = rng.integers(21, size=shape).astype(np.float32) * ((hi - lo) / np.float32(20)) + lo
    values = np.clip(edges + np.spacing(edges) * rng.integers(-2, 3, shape).astype(np.float32), lo, hi)
    values[0], values[-1] = lo, hi
    return rng.permuted(values, axis=0)
