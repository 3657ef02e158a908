"""New models' values, which may come in pieces, into a segment with its copies of the forget columns."""

from collections.abc import Sequence

import numpy as np

from easydub_store._base.arrays import Floats, Ints
from easydub_store.storage.keys import SPLITS, EnsembleKey, Quantity, array_name
from easydub_store.storage.manifest import Origin, Segment
from easydub_store.storage.segments import FINGERPRINTED_COLUMNS, SegmentWriter, fingerprint
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.version_tables import Members
from easydub_store.write.draft import Draft

# Pretrain gets a copy for the first forget sets that fit within these. Any other is read from its whole rows.
_MOST_COPIES = 64
_MOST_COPIED_SAMPLES = 2**20


class ModelWriter:
    """Holds one shard of each array, and one model's forget columns."""

    def __init__(
        self, draft: Draft, key: EnsembleKey, origin: Origin, n_models: int, splits: tuple[str, ...] = SPLITS
    ) -> None:
        dataset, is_only_forget = draft.dataset, splits == ("forget",)
        first = dataset.n_train if splits == ("val",) else 0
        stop = dataset.n_samples if "val" in splits else dataset.n_train
        self._samples = range(first, first if is_only_forget else stop)
        self._n_samples, self._next_sample = dataset.n_samples, 0
        indices = {number: draft.forget_indices[number] for number in _copied(draft, key, splits)}
        self._copies: dict[Quantity, list[_Copy]] = {
            "margins": [_Copy(*each) for each in indices.items()],
            "logits": [_Copy(*each) for each in indices.items() if is_only_forget],  # where it is all there is
        }
        some_splits = splits if len(splits) < len(dataset.splits) else ()
        self.segment = SegmentWriter(draft.base.backend, key, n_models, origin, indices, first, splits=some_splits)

    def extend(self, margins: Floats, logits: Floats | None = None) -> None:
        """The present model's next samples, whichever splits it has. Its last sample ends a piece."""
        start, samples = self._next_sample, self._samples
        assert start + len(margins) <= self._n_samples
        self._next_sample = (start + len(margins)) % self._n_samples
        given: dict[Quantity, Floats] = {"margins": margins}
        if logits is not None:
            given["logits"] = logits
        for quantity, values in given.items():
            if len(held := values[max(0, samples.start - start) : max(0, samples.stop - start)]):
                self.segment.extend(quantity, held, len(samples))
            for copy in self._copies[quantity]:
                if (row := copy.gather(values, start)) is not None:
                    self.segment.extend(array_name(quantity, copy.number), row, len(row))

    def finish(self, model_ids: Sequence[int]) -> Segment:
        return self.segment.finish(model_ids)


class _Copy:
    def __init__(self, number: int, indices: Ints) -> None:
        self.number, self._members = number, Members(indices)

    def gather(self, values: Floats, start: int) -> Floats | None:
        """Takes the set's samples from a piece, and returns the model's row with the last of them."""
        order, ascending = self._members.order, self._members.ascending
        low, high = np.searchsorted(ascending, [start, start + len(values)])
        if low == high:
            return None
        if low == 0:
            self._row = np.empty((len(order), *values.shape[1:]), np.float32)
        self._row[order[low:high]] = values[ascending[low:high] - start]
        return self._row if high == len(order) else None


def lookalikes(base: Snapshot, key: EnsembleKey, margins: Floats) -> list[list[int]]:
    """For each row of `margins`, which is indexed [model, sample ids], the stored models that it may repeat."""
    number = key.forget_set if base.splits(key) == ("forget",) else None
    name = array_name("margins", number)
    if not (segments := base.segments(key, name)):
        return [[] for _ in range(len(margins))]
    if number:
        probe = base.forget_indices(number)[:FINGERPRINTED_COLUMNS]
    else:
        probe = segments[0].first_sample + np.arange(min(FINGERPRINTED_COLUMNS, segments[0].arrays[name].shape[1]))
    offered = [fingerprint(margins[row, probe]) for row in range(len(margins))]
    alike: dict[int, list[int]] = {each: [] for each in offered}
    for segment in segments:
        stored = segment.fingerprints or tuple(
            map(fingerprint, base.read(key, "margins", np.array(segment.model_ids), probe, number))
        )
        if not alike.keys().isdisjoint(stored):
            for model, each in zip(segment.model_ids, stored, strict=True):
                alike.get(each, []).append(model)
    return [sorted(alike[each]) for each in offered]


def _copied(draft: Draft, key: EnsembleKey, splits: tuple[str, ...]) -> list[int]:
    if key.forget_set is not None:
        return [key.forget_set] if "forget" in splits else []
    numbers, room = [], _MOST_COPIED_SAMPLES
    for record in draft.manifest.forget_sets:
        if record.size <= room:
            numbers.append(record.number)
            room -= record.size
    return numbers[:_MOST_COPIES]
