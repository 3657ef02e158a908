"""Slow, plain versions of the metrics, written from their definitions, to judge the fast ones."""

import math

import numpy as np


def plain_klom(unlearned, oracle, variant="easydub"):
    return np.array([_one_sample(u, o, variant) for u, o in zip(unlearned.T, oracle.T, strict=True)])


def _one_sample(unlearned, oracle, variant):
    sides = [np.clip(side.astype(np.float32), -100, 100) for side in (unlearned, oracle)]
    lo, hi = min(side.min() for side in sides), max(side.max() for side in sides)
    edges = np.linspace(lo, hi if hi > lo else lo + np.float32(1), 21, dtype=np.float32)
    edges = np.minimum(edges, edges[-1])
    shares = []
    for side in sides:
        counts = [int(((edges[k] <= side) & (side < edges[k + 1])).sum()) for k in range(20)]
        shares.append([count / max(1, sum(counts)) for count in counts])
    p, q = shares if variant == "easydub" else shares[::-1]
    q = [max(q_bin, 1e-5) if p_bin else q_bin for p_bin, q_bin in zip(p, q, strict=True)]
    scale = sum(q) if variant == "bench" else 1
    return sum(p_bin * math.log(p_bin / (q_bin / scale)) for p_bin, q_bin in zip(p, q, strict=True) if p_bin)


def plain_margins(logits, labels):
    logits = np.asarray(logits, np.float64)
    is_true = np.arange(logits.shape[-1]) == np.asarray(labels)[:, None]
    return np.where(is_true, logits, 0).sum(-1) - np.log(np.where(is_true, 0, np.exp(logits)).sum(-1))
