"""Each method's worst samples, as data: the page draws those of the method that the reader picks."""

from typing import Any

from easydub_store.output.report.boards import Entry
from easydub_store.output.report.histograms import histograms_of
from easydub_store.output.report.split_scores import sample_ids_at, score_at, worst_positions
from easydub_store.storage.keys import SPLITS


def worst_of(entry: Entry) -> dict[str, Any]:
    splits = {split: _on_split(entry, split) for split in SPLITS if split in entry.rows}
    return {"name": entry.name, "colour": entry.look.colour, "warnings": entry.warnings, "splits": splits}


def _on_split(entry: Entry, split: str) -> list[dict[str, Any]]:
    positions = worst_positions(entry, split)
    histograms = histograms_of(entry.scoring.catalog, entry.pair, sample_ids_at(entry, split, positions))
    samples = []
    for position, histogram in zip(positions.tolist(), histograms, strict=True):
        klom, is_flagged = score_at(entry, split, position)
        counts = {"method": histogram.unlearned.tolist(), "oracles": histogram.oracle.tolist()}
        about = {"title": histogram.title, "klom": f"{klom:.2f}", "isFlagged": is_flagged}
        samples.append(about | counts | {"range": histogram.edges[[0, -1]].tolist()})
    return samples
