"""Neighbouring chunks of one shard, from the cache or by one request, and checked before they are used or cached.

A sealed chunk is checked against the manifest, so it is cached under its shard's checksum and serves every copy of the
store. A format 1 chunk proves only that it is intact: it is cached under the place that it came from as well.
"""

from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Floats
from easydub_store._base.errors import DamageError
from easydub_store._base.wording import id_ranges
from easydub_store.storage.backends.base import Backend, MissingError
from easydub_store.storage.files import read_checked
from easydub_store.storage.manifest import Array, Content, Segment
from easydub_store.storage.shards import damaged_chunks

_FETCHED_WHOLE_BYTES = 2**20  # an unsealed shard this small costs one request either way, and can then be checked


class Shard(NamedTuple):
    segment: Segment
    name: str  # of its array
    number: int

    @property
    def array(self) -> Array:
        return self.segment.arrays[self.name]

    @property
    def path(self) -> str:
        return self.segment.shard_path(self.name, self.number)

    @property
    def content(self) -> Content:
        return self.array.shards[self.number]


def read_chunks(backend: Backend, segment: Segment, name: str, shard: int, slots: range) -> Floats:
    """Shaped (chunk, model, sample[, class])."""
    source, array = Shard(segment, name, shard), segment.arrays[name]
    stored = _through_cache(backend, source, slots) if backend.cache.limit else _fetch(backend, source, slots)
    return stored[:, : array.value_bytes].view("<f4").reshape(-1, *array.chunk_shape)


def check_whole(backend: Backend, shard: Shard) -> None:
    try:
        read_checked(backend, shard.path, shard.content, cached=False)
    except DamageError as error:
        drop_cached(backend, shard)
        raise _damage(backend, shard, error.cause, shard.array.rows_of(shard.number)) from None


def drop_cached(backend: Backend, shard: Shard) -> None:
    """For a shard that was found damaged, whose unsealed chunks may have passed for good ones."""
    for slot in range(shard.array.n_chunks(shard.number)):
        if not shard.array.seals and backend.cache.get(key := _key(backend, shard, slot)):
            backend.cache.put(key, b"")


def _key(backend: Backend, shard: Shard, slot: int) -> str:
    place = "" if shard.array.seals else f"{backend.identity} {shard.path}"
    return f"chunk {shard.content.sha256} {shard.array.chunk_bytes} {slot} {place}"


def _through_cache(backend: Backend, shard: Shard, slots: range) -> NDArray[np.uint8]:
    """Chunks are cached one by one, so any query can use what any other fetched."""
    array, cache = shard.array, backend.cache
    if not array.seals and shard.content.size <= _FETCHED_WHOLE_BYTES:
        data = read_checked(backend, shard.path, shard.content)
        return _as_chunks(data[slots.start * array.chunk_bytes : slots.stop * array.chunk_bytes], array)
    known = {slot: found for slot in slots if (found := cache.get(_key(backend, shard, slot)))}
    parts = []
    for is_known, group in groupby(slots, known.__contains__):
        run = list(group)
        if is_known:
            parts.append(_as_chunks(b"".join(map(known.pop, run)), array))
        else:
            parts.append(_fetch(backend, shard, range(run[0], run[-1] + 1)))
            for slot, chunk in zip(run, parts[-1], strict=True):
                cache.put(_key(backend, shard, slot), chunk.tobytes())
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _fetch(backend: Backend, shard: Shard, slots: range) -> NDArray[np.uint8]:
    array = shard.array
    span, rows = range(slots.start * array.chunk_bytes, slots.stop * array.chunk_bytes), array.rows_of(shard.number)
    try:
        data = backend.read(shard.path, span)
    except MissingError:
        raise _damage(backend, shard, "is missing", rows) from None
    if len(data) != len(span):
        raise _damage(backend, shard, "is cut short", rows)
    stored = _as_chunks(data, array)
    if bad := damaged_chunks(array, shard.number, slots.start, stored):
        first = bad[0] // array.shard_across * array.chunk[0]
        raise _damage(backend, shard, f"is damaged: chunk {bad[0]} fails its checksum", rows[first:][: array.chunk[0]])
    return stored


def _as_chunks(data: bytes, array: Array) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8).reshape(-1, array.chunk_bytes)


def _damage(backend: Backend, shard: Shard, cause: str, rows: range) -> DamageError:
    models = id_ranges(shard.segment.model_ids[rows.start : rows.stop])
    return DamageError(backend.where(shard.path), f"{cause} ({shard.name} of {shard.segment.key}, models {models})")
