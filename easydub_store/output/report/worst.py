"""Each method's worst samples, as data: the page draws those of the method that the reader picks."""

from typing import Any

import numpy as np

from easydub_store.output.report.boards import Entrant
from easydub_store.output.report.histograms import histograms_of
from easydub_store.output.report.split_scores import worst_in
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.storage.keys import SPLITS


def worst_of(entry: Entrant) -> dict[str, Any]:
    splits = {split: _on_split(entry, split) for split in SPLITS if split in entry.rows}
    return {"name": entry.name, "colour": entry.look.colour, "warnings": entry.warnings, "splits": splits}


def _on_split(entry: Entrant, split: str) -> list[dict[str, Any]]:
    worst = worst_in(entry, split)
    histograms = histograms_of(entry.scoring.catalog, entry.pair, np.array([each.sample_id for each in worst]))
    measure = "the sequence's mean KLOM" if entry.scoring.request.per == SEQUENCE else "KLOM"
    return [
        {
            "id": sample_id,
            "title": histogram.title,
            "score": f"{measure} {klom:.2f}" + (", flagged" if is_flagged else ""),
            "range": histogram.edges[[0, -1]].tolist(),
            "method": histogram.unlearned.tolist(),
            "oracles": histogram.oracle.tolist(),
        }
        for (sample_id, klom, is_flagged), histogram in zip(worst, histograms, strict=True)
    ]
