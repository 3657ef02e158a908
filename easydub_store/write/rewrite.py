"""Stored values taken out again by array, to be written as another segment or compared with another store's."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, parse_array_name
from easydub_store.storage.manifest import Dataset, Origin, Segment
from easydub_store.storage.segments import SegmentWriter
from easydub_store.storage.snapshot import Snapshot

_BYTES_AT_A_TIME = 32 * 2**20


class Extract(NamedTuple):
    """Some arrays of some models of an ensemble."""

    key: EnsembleKey
    origin: Origin
    model_ids: tuple[int, ...]
    names: tuple[str, ...]
    samples: range  # of `margins` and `logits`
    splits: tuple[str, ...]

    @staticmethod
    def of(segment: Segment) -> "Extract":
        width = max([0, *(array.shape[1] for name, array in segment.arrays.items() if name in ("margins", "logits"))])
        samples = range(segment.first_sample, segment.first_sample + width)
        names = tuple(sorted(segment.arrays))
        return Extract(segment.key, segment.origin, segment.model_ids, names, samples, segment.splits)


def models_at_a_time(dataset: Dataset, has_logits: bool) -> int:
    """Whole rows of chunks, where they fit."""
    per_model = 4 * dataset.n_samples * (1 + has_logits * (dataset.n_classes or 0))
    fitting = max(1, _BYTES_AT_A_TIME // per_model)
    return next(fitting - fitting % size for size in (25, 5, 1) if fitting >= size)


def read_models(snapshot: Snapshot, extract: Extract) -> Iterator[dict[str, Floats]]:
    """Each model's row of each array."""
    step = models_at_a_time(snapshot.dataset, any(name.endswith("logits") for name in extract.names))
    for start in range(0, len(extract.model_ids), step):
        ids = np.array(extract.model_ids[start : start + step])
        blocks = {name: read_array(snapshot, extract, name, ids) for name in extract.names}
        for row in range(len(ids)):
            yield {name: block[row] for name, block in blocks.items()}


def rewrite(snapshot: Snapshot, extract: Extract, backend: Backend, segment_id: str | None = None) -> Segment:
    key, origin, model_ids, _, samples, splits = extract
    indices = snapshot.all_forget_indices
    writer = SegmentWriter(backend, key, len(model_ids), origin, indices, samples.start, segment_id, splits)
    for rows in read_models(snapshot, extract):
        writer.append(rows)
    return writer.finish(model_ids)


def differing_models(a: Snapshot, b: Snapshot, extract: Extract) -> Sequence[int]:
    pairs = zip(extract.model_ids, read_models(a, extract), read_models(b, extract), strict=True)
    same = partial(np.array_equal, equal_nan=True)
    return [model for model, one, other in pairs if not all(same(one[name], other[name]) for name in one)]


def read_array(catalog: Catalog, extract: Extract, name: str, model_ids: Ints) -> Floats:
    quantity, number = parse_array_name(name)
    ids = catalog.forget_indices(number) if number else np.arange(extract.samples.start, extract.samples.stop)
    return catalog.read(extract.key, quantity, model_ids, ids, number)
