"""The margins behind a sample's KLOM, counted in its 20 bins."""

from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints
from easydub_store.metrics.klom_numpy import CLIP, N_BINS
from easydub_store.query.pairs import Pair
from easydub_store.storage.catalog import Catalog


class Histogram(NamedTuple):
    title: str
    edges: Doubles
    unlearned: Ints
    oracle: Ints


def margins_of(catalog: Catalog, pair: Pair, sample_ids: Ints) -> tuple[Floats, Floats]:
    """The method's and the oracles', on samples of one split."""
    copy_of = pair.forget_set if catalog.runs("forget", pair.forget_set).has(sample_ids).all() else None
    unlearned, oracle = (catalog.read(side.key, "margins", side.model_ids, sample_ids, copy_of) for side in pair[:2])
    return unlearned, oracle


def histograms_of(catalog: Catalog, pair: Pair, sample_ids: Ints) -> list[Histogram]:
    unlearned, oracle = (np.clip(side, -CLIP, CLIP).astype(float) for side in margins_of(catalog, pair, sample_ids))
    histograms = []
    for title, ours, theirs in zip(_titles(catalog, sample_ids), unlearned.T, oracle.T, strict=True):
        edges = np.histogram_bin_edges(np.concatenate([ours, theirs]), N_BINS)
        counts = (np.histogram(margins, edges)[0] for margins in (ours, theirs))
        histograms.append(Histogram(title, edges, *counts))
    return histograms


def _titles(catalog: Catalog, sample_ids: Ints) -> list[str]:
    if catalog.dataset.n_sequences:
        rows = catalog.samples.table(sample_ids, ["sequence_id", "position"]).to_pylist()
        return [f"sequence {row['sequence_id']}, position {row['position']}" for row in rows]
    rows = catalog.samples.table(sample_ids, ["sample_id", "label", "class_name"]).to_pylist()
    return [_title(**row) for row in rows]


def _title(sample_id: int, label: int | None, class_name: str | None) -> str:
    if label is None:
        return f"sample {sample_id}"
    return f"sample {sample_id}: " + (class_name or f"class {label}")
