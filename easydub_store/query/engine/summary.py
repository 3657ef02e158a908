"""The mean and exact percentiles of more values than memory holds."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from easydub_store._base.arrays import Doubles
from easydub_store.metrics.floor import percentile

Pieces = Callable[[], Iterable[Doubles]]

_MOST_SORTED = 2**20
_N_BINS = 4096


def mean(pieces: Pieces, count: int) -> float:
    return float(sum(piece.sum() for piece in pieces())) / count


def percentiles(pieces: Pieces, count: int, percents: Sequence[float]) -> list[float]:
    """As numpy.percentile gives them."""
    if count <= _MOST_SORTED:
        ascending = np.sort(np.concatenate(list(pieces())))
        return [percentile(ascending, percent) for percent in percents]
    results = []
    for percent in percents:
        below, fraction = divmod(percent / 100 * (count - 1), 1)
        low, high = (_at_rank(pieces, min(int(below) + step, count - 1)) for step in (0, 1))
        results.append(low + fraction * (high - low))
    return results


def _at_rank(pieces: Pieces, rank: int) -> float:
    """Narrows a range of values by histograms until what lies in it can be sorted."""
    low, high = min(piece.min() for piece in pieces()), max(piece.max() for piece in pieces())

    def inside() -> Iterable[Doubles]:
        return (piece[(piece >= low) & (piece <= high)] for piece in pieces())

    def bins(values: Doubles) -> np.ndarray[tuple[int], np.dtype[np.intp]]:
        return ((values - low) / (high - low) * _N_BINS).astype(np.intp)

    while low < high:
        counts = np.sum([np.bincount(bins(values), minlength=_N_BINS + 1) for values in inside()], axis=0)
        chosen = int(np.searchsorted(counts.cumsum(), rank, side="right"))
        rank -= int(counts[:chosen].sum())
        members = (values[bins(values) == chosen] for values in inside())
        if counts[chosen] <= _MOST_SORTED:
            return float(np.partition(np.concatenate(list(members)), rank)[rank])
        ends = [(values.min(), values.max()) for values in members if len(values)]
        low, high = min(end for end, _ in ends), max(end for _, end in ends)
    return float(low)
