"""The margins behind a sample's KLOM, counted in its 20 bins."""

from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Ints
from easydub_store.metrics.klom_numpy import CLIP, N_BINS
from easydub_store.query.pairs import Pair
from easydub_store.storage.catalog import Catalog


class Histogram(NamedTuple):
    title: str
    edges: Doubles
    unlearned: Ints
    oracle: Ints


def histograms_of(catalog: Catalog, pair: Pair, sample_ids: Ints) -> list[Histogram]:
    """For samples of one split."""
    copy_of = pair.forget_set if catalog.runs("forget", pair.forget_set).has(sample_ids).all() else None
    unlearned, oracle = (
        np.clip(catalog.read(side.key, "margins", side.model_ids, sample_ids, copy_of), -CLIP, CLIP).astype(float)
        for side in (pair.unlearned, pair.oracle)
    )
    histograms = []
    for title, ours, theirs in zip(_titles(catalog, sample_ids), unlearned.T, oracle.T, strict=True):
        edges = np.histogram_bin_edges(np.concatenate([ours, theirs]), N_BINS)
        counts = (np.histogram(margins, edges)[0] for margins in (ours, theirs))
        histograms.append(Histogram(title, edges, *counts))
    return histograms


def _titles(catalog: Catalog, sample_ids: Ints) -> list[str]:
    if catalog.dataset.n_sequences:
        rows = catalog.samples.table(sample_ids, ["sequence_id", "position"]).to_pylist()
        details = [f"sequence {row['sequence_id']}, position {row['position']}" for row in rows]
    else:
        rows = catalog.samples.table(sample_ids, ["label", "class_name"]).to_pylist()
        details = [None if row["label"] is None else row["class_name"] or f"class {row['label']}" for row in rows]
    return [f"sample {k}: {detail}" if detail else f"sample {k}" for k, detail in zip(sample_ids, details, strict=True)]
