"""What the report needs of a split's scores, read a piece at a time, since a split may not fit in memory."""

from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles
from easydub_store.metrics.klom import score_samples
from easydub_store.output.report.boards import Entrant
from easydub_store.output.report.histograms import margins_of
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.query.summary import FLAGGED, KLOM

_N_WORST = 3
_MOST_KEPT = 2**17


class Worst(NamedTuple):
    """A sample; or a sequence, which the sample with its highest KLOM stands for."""

    sample_id: int
    klom: float
    is_flagged: bool


def quantiles(entry: Entrant, split: str, shares: Doubles) -> Doubles:
    """Exact for a small split. Of a large one, every k-th score in order stands for its neighbours."""
    sheet = entry.scoring.sheet
    step = -(-sheet.length(entry.job, split) // _MOST_KEPT)
    kept = [np.sort(piece)[::-step].copy() for piece in sheet.pieces(entry.job, split, KLOM)]
    return np.quantile(np.concatenate(kept), shares)


def worst_in(entry: Entrant, split: str) -> list[Worst]:
    """From the highest KLOM down. Of equal ones, the first."""
    sheet, candidates = entry.scoring.sheet, []
    for stretch, kept in sheet.whole_pieces(entry.job, split):
        values = kept[:]
        high = np.flatnonzero(values[KLOM] >= np.sort(values[KLOM])[-_N_WORST:][0])
        for position in high[np.argsort(-values[KLOM, high], kind="stable")[:_N_WORST]]:
            candidates.append((float(values[KLOM, position]), bool(values[FLAGGED, position]), stretch, position))
    worst = []
    for klom, is_flagged, stretch, position in sorted(candidates, key=lambda each: -each[0])[:_N_WORST]:
        if sheet.units.per == SEQUENCE:
            sample_id = _worst_of_sequence(entry, split, sheet.units.sequences(stretch).ids[position])
        else:
            sample_id = int(sheet.units.sample_ids(stretch)[position])
        worst.append(Worst(sample_id, klom, is_flagged))
    return worst


def _worst_of_sequence(entry: Entrant, split: str, sequence_id: int) -> int:
    catalog = entry.scoring.catalog
    sample_ids = catalog.samples.of_sequences(np.array([sequence_id]))
    sample_ids = sample_ids[catalog.runs(split, entry.pair.forget_set).has(sample_ids)]
    scores = score_samples(*margins_of(catalog, entry.pair, sample_ids), entry.scoring.request.variant)
    return int(sample_ids[scores.klom.argmax()])
