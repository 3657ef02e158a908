"""What the report needs of a split's per-sample scores, read a piece at a time, since a split may not fit in memory."""

import numpy as np

from easydub_store._base.arrays import Doubles, Ints
from easydub_store.output.report.boards import Entry
from easydub_store.query.scores import FLAGGED, KLOM

_N_WORST = 3
_MOST_KEPT = 2**17


def quantiles(entry: Entry, split: str, shares: Doubles) -> Doubles:
    """Exact for a small split. Of a large one, every k-th score in order stands for its neighbours."""
    sheet = entry.scoring.sheet
    step = -(-sheet.length(entry.job, split) // _MOST_KEPT)
    kept = [np.sort(piece)[::-step].copy() for piece in sheet.pieces(entry.job, split, KLOM)]
    return np.quantile(np.concatenate(kept), shares)


def worst_positions(entry: Entry, split: str) -> Ints:
    """In the split, from the highest KLOM down. Of equal ones, the first."""
    candidates, start = [], 0
    for piece in entry.scoring.sheet.pieces(entry.job, split, KLOM):
        high = np.flatnonzero(piece >= np.sort(piece)[-_N_WORST:][0])
        best = high[np.argsort(-piece[high], kind="stable")[:_N_WORST]]
        candidates += zip(-piece[best], start + best, strict=True)
        start += len(piece)
    return np.array([position for _, position in sorted(candidates)[:_N_WORST]])


def sample_ids_at(entry: Entry, split: str, positions: Ints) -> Ints:
    catalog, forget_set = entry.scoring.catalog, entry.pair.forget_set
    if split == "forget":
        return catalog.forget_indices(forget_set)[positions]
    return catalog.runs(split, forget_set).take(positions)


def score_at(entry: Entry, split: str, position: int) -> tuple[float, bool]:
    """One sample's KLOM, and whether it is flagged."""
    [klom], [flagged] = (entry.scoring.sheet.get(entry.job, split, k, position, position + 1) for k in (KLOM, FLAGGED))
    return float(klom), bool(flagged)
