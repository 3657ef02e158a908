"""Writing stored values again as a new segment, a block at a time, for a compaction, a copy or a merge."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.limits import MIB
from easydub_store._base.threads import run_threads
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.files import FILES_AT_ONCE
from easydub_store.storage.keys import EnsembleKey, array_name, parse_array_name
from easydub_store.storage.manifest import Origin, Segment, model_ids_in
from easydub_store.storage.reader import Shard, check_whole
from easydub_store.storage.segments import SegmentWriter
from easydub_store.storage.snapshot import Snapshot

_VALUES_AT_A_TIME = 2**23
_SAMPLES_AT_A_TIME = 2**20  # whose ids take more room than their margins
_FAN_IN = 5
_MOST_MERGED_BYTES = 128 * MIB  # in one merge, so that a backlog is worked off over several appends


class Extract(NamedTuple):
    """Some arrays of some models of an ensemble."""

    key: EnsembleKey
    origin: Origin
    model_ids: tuple[int, ...]
    names: tuple[str, ...]
    samples: range  # of `margins` and `logits`
    splits: tuple[str, ...]

    @staticmethod
    def of(segment: Segment, *others: Segment) -> "Extract":
        """All that a segment holds, with the models of any others that are `alike`."""
        model_ids = tuple(sorted(model_ids_in([segment, *others])))
        width = max([0, *(array.shape[1] for name, array in segment.arrays.items() if name in ("margins", "logits"))])
        samples = range(segment.first_sample, segment.first_sample + width)
        names = tuple(sorted(segment.arrays))
        return Extract(segment.key, segment.origin, model_ids, names, samples, segment.splits)


def alike(segments: Iterable[Segment]) -> list[list[Segment]]:
    """Groups of segments that can merge, since they differ only in their models: not in origin, arrays or samples."""
    groups: dict[Extract, list[Segment]] = defaultdict(list)
    for segment in segments:
        groups[Extract.of(segment)._replace(model_ids=())].append(segment)
    return list(groups.values())


def full_tiers(segments: list[Segment]) -> Iterator[list[Segment]]:
    """Yield the groups that an append merges: five small segments of 1 to 4 models, five of 5 to 24, and so on."""
    tiers = defaultdict(list)
    for segment in segments:
        if segment.is_small:
            n_digits = len(np.base_repr(len(segment.model_ids), _FAN_IN))
            tiers[n_digits].append(segment)
    for tier in tiers.values():
        for group in alike(tier):
            if len(group) >= _FAN_IN:
                totals = accumulate(segment.n_bytes for segment in group)
                yield group[: sum(total <= _MOST_MERGED_BYTES for total in totals)]


def spans(columns: range, n_classes: int) -> Iterator[range]:
    """Cut one model's columns into ranges that are small enough to hold in memory."""
    step = max(1, min(_SAMPLES_AT_A_TIME, _VALUES_AT_A_TIME // n_classes))
    return (columns[start : start + step] for start in range(0, len(columns), step))


def blocks(model_ids: Ints, width: int, n_classes: int) -> Iterator[tuple[Ints, range]]:
    """Cut an array into blocks, in row order: whole rows of chunks where they fit, or else parts of one model."""
    fitting = max(1, _VALUES_AT_A_TIME // (width * n_classes)) if width <= _SAMPLES_AT_A_TIME else 1
    step = next(fitting - fitting % size for size in (25, 5, 1) if fitting >= size)
    for start in range(0, len(model_ids), step):
        for columns in spans(range(width), n_classes):
            yield model_ids[start : start + step], columns


def rewrite(
    source: Snapshot,
    extract: Extract,
    backend: Backend,
    segment_id: str | None = None,
    key: EnsembleKey | None = None,
    forget_sets: Mapping[int, tuple[int, Ints]] | None = None,
) -> Segment:
    """Write an extract as a segment. Its values get new checksums, so each is first checked against the source's.

    For another store, `key` is the ensemble there, and `forget_sets` gives each set's number and order there.
    """
    source = _checked(source, extract)
    numbers = {parse_array_name(name)[1] for name in extract.names}
    forget_sets = forget_sets or {number: (number, source.forget_indices(number)) for number in numbers if number}
    key = key or extract.key
    n_models = len(extract.model_ids)
    indices = dict(forget_sets.values())
    first_sample = extract.samples.start
    writer = SegmentWriter(backend, key, n_models, extract.origin, indices, first_sample, segment_id, extract.splits)
    for name in extract.names:
        quantity, number = parse_array_name(name)
        new_number, sample_ids = forget_sets[number] if number else (None, extract.samples)
        n_classes = (source.dataset.n_classes or 1) if quantity == "logits" else 1
        for model_ids, columns in blocks(np.array(extract.model_ids), len(sample_ids), n_classes):
            for row in read_array(source, extract.key, name, model_ids, sample_ids[columns.start : columns.stop]):
                writer.extend(array_name(quantity, new_number), row, len(sample_ids))
    return writer.finish(extract.model_ids)


def read_array(catalog: Catalog, key: EnsembleKey, name: str, model_ids: Ints, sample_ids: Ints | range) -> Floats:
    quantity, number = parse_array_name(name)
    ids = np.arange(sample_ids.start, sample_ids.stop) if isinstance(sample_ids, range) else sample_ids
    return catalog.read(key, quantity, model_ids, ids, number)


def _checked(source: Snapshot, extract: Extract) -> Snapshot:
    """Check the extract's shards of format 1 whole, and return the source to read. Sealed chunks are checked later."""
    own_copies = (array_name(parse_array_name(name)[0], extract.key.forget_set) for name in extract.names)
    names = {*extract.names, *own_copies}
    wanted = set(extract.model_ids)
    unsealed = [
        Shard(segment, name, number)
        for segment in source.segments(extract.key)
        for name, array in segment.arrays.items()
        if name in names and not array.seals
        for number in range(array.n_shards)
        if any(segment.model_ids[row] in wanted for row in array.rows_of(number))
    ]
    if not unsealed:
        return source
    with source.reading():
        run_threads(lambda shard: check_whole(source.backend, shard), unsealed, FILES_AT_ONCE)
    return source.uncached()
