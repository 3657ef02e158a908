"""The twin of the C kernel in NumPy, for machines with no C compiler. It compares each value with every edge."""

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles, Floats, Ints

N_BINS = 20
CLIP = np.float32(100)
MIN_PROBABILITY = 1e-5
EMPTY_SIDE, CLIPPED, NAN = 1, 2, 4

_BLOCK = 2048  # samples at a time, to stay in the processor's cache


def blocks(n_samples: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, n_samples, _BLOCK)]


def run(
    unlearned: Floats,
    unlearned_rows: Ints,
    oracle: Floats,
    oracle_rows: Ints,
    members: NDArray[np.bool_],
    log_count: Doubles,
    is_bench: bool,
    scores: Doubles,
    flags: NDArray[np.uint8],
) -> None:
    """Fill `scores` and `flags`, both (group, sample). The arguments are those of the C kernel's `klom`."""
    for block in blocks(unlearned.shape[1]):
        models = np.clip(unlearned[unlearned_rows, block], -CLIP, CLIP)
        oracles = np.clip(oracle[oracle_rows, block], -CLIP, CLIP)
        for group, is_member in enumerate(members):
            own = models[is_member]
            others = oracles if len(oracles) else models[~is_member]
            p, q = (others, own) if is_bench else (own, others)
            scores[group, block], flags[group, block] = _score(p, q, log_count, rescale=is_bench)


def _score(p: Floats, q: Floats, log_count: Doubles, rescale: bool) -> tuple[Doubles, Ints]:
    lo = np.minimum(p.min(axis=0), q.min(axis=0))
    hi = np.maximum(p.max(axis=0), q.max(axis=0))
    edges = upper_edges(lo, hi)
    p_counts, q_counts = _histograms(p, edges), _histograms(q, edges)
    is_empty = ~p_counts.any(axis=0) | ~q_counts.any(axis=0)
    flags = np.select([np.isnan(lo), (hi >= CLIP) | (lo <= -CLIP), is_empty], [NAN, CLIPPED, EMPTY_SIDE])
    return _divergence(p_counts, q_counts, log_count, rescale), flags


def upper_edges(lo: Floats, hi: Floats) -> Floats:
    """Return the bins' upper edges (bin, sample), rounded step by step as numpy.linspace rounds float32."""
    hi = np.where(lo >= hi, lo + np.float32(1), hi)
    k = np.arange(1, N_BINS + 1, dtype=np.float32)[:, None]
    step = (hi - lo) / np.float32(N_BINS)
    edges: Floats = np.minimum(np.where(step == 0, k / np.float32(N_BINS) * (hi - lo), k * step) + lo, hi)
    edges[-1] = hi
    return edges


def _histograms(values: Floats, edges: Floats) -> Ints:
    counter = np.min_scalar_type(len(values))  # narrow sums are several times faster
    below = np.array([(values < edge).view(np.uint8).sum(axis=0, dtype=counter) for edge in edges], np.int64)
    return np.diff(below, axis=0, prepend=0)


def _divergence(p: Ints, q: Ints, log_count: Doubles, rescale: bool) -> Doubles:
    p_total, q_total = np.maximum(p.sum(axis=0), 1), np.maximum(q.sum(axis=0), 1)
    log_q = np.maximum(log_count[q] - log_count[q_total], np.log(MIN_PROBABILITY))
    scores: Doubles = (p * ((log_count[p] - log_count[p_total]) - log_q)).sum(axis=0) / p_total
    if rescale:
        q_mass = np.maximum(q / q_total, np.where(p > 0, MIN_PROBABILITY, 0)).sum(axis=0)
        scores += np.log(np.where(p.any(axis=0), q_mass, 1))
    return scores
