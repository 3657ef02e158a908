"""Reading values from shards: only the chunks that are needed, in merged byte ranges, each checked before it is used.

A sealed chunk is checked against the manifest, so it is cached under its shard's checksum and serves every copy of the
store. A format 1 chunk proves only that it is intact, so it is also cached under the place that it came from.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Floats, Ints, is_consecutive, selector
from easydub_store._base.messages import DamageError, id_ranges
from easydub_store._base.threads import n_cores, run_threads
from easydub_store.storage.backends.base import Backend, MissingError
from easydub_store.storage.files import read_checked
from easydub_store.storage.manifest import Array, Content, Segment
from easydub_store.storage.shards import damaged_chunks

Selector = slice | Ints

_LOCAL_RANGE_BYTES = 2**20  # stays in the processor's cache between the read, the check and the copy
_REMOTE_RANGE_BYTES = 8 * 2**20
_FETCHED_WHOLE_BYTES = 2**20  # an unsealed shard this small costs one request either way, and can then be checked
_WORTH_THREADS_BYTES = 16 * 2**20


class Shard(NamedTuple):
    """One file of one of a segment's arrays."""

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


class Placement(NamedTuple):
    """Rows and columns of one stored array, and where they go in the result."""

    segment: Segment
    name: str
    rows: Ints
    columns: Ints
    out_rows: Ints
    out_columns: Ints


class _Band(NamedTuple):
    """The part of a selection that falls in one row or column of chunks."""

    number: int
    inside: Selector
    out: Selector


class _Chunk(NamedTuple):
    slot: int  # its place in the shard
    rows: _Band
    columns: _Band


class _ChunkRun(NamedTuple):
    """Neighbouring chunks of one shard, which one request reads."""

    shard: Shard
    chunks: list[_Chunk]


def read_into(backend: Backend, placements: Iterable[Placement], out: Floats) -> None:
    runs = [run for placement in placements for run in _runs(backend, placement)]
    n_threads = n_cores() if backend.is_local and out.nbytes > _WORTH_THREADS_BYTES else backend.n_connections
    run_threads(lambda run: _read_run(backend, run, out), runs, n_threads)


def _runs(backend: Backend, placement: Placement) -> Iterator[_ChunkRun]:
    array = placement.segment.arrays[placement.name]
    longest = max(1, (_LOCAL_RANGE_BYTES if backend.is_local else _REMOTE_RANGE_BYTES) // array.chunk_bytes)
    column_bands = _bands(placement.columns, placement.out_columns, array.chunk[1])
    run = None
    for rows in _bands(placement.rows, placement.out_rows, array.chunk[0]):
        for columns in column_bands:
            shard, slot = array.locate(rows.number, columns.number)
            chunk = _Chunk(slot, rows, columns)
            if run and run.shard.number == shard and run.chunks[-1].slot + 1 == slot and len(run.chunks) < longest:
                run.chunks.append(chunk)
                continue
            if run:
                yield run
            run = _ChunkRun(Shard(placement.segment, placement.name, shard), [chunk])
    if run:
        yield run


def _bands(stored: Ints, out: Ints, size: int) -> list[_Band]:
    """Divide the positions in `stored`, and their places in `out`, among chunks of `size`."""
    if not len(stored):
        return []
    if is_consecutive(stored) and is_consecutive(out):
        start = int(stored[0])
        stop = int(stored[-1]) + 1
        shift = int(out[0]) - start
        cuts = [start, *range(start - start % size + size, stop, size), stop]
        return [
            _Band(a // size, slice(a % size, a % size + b - a), slice(a + shift, b + shift)) for a, b in pairwise(cuts)
        ]
    order = np.argsort(stored, kind="stable")
    numbers, inside = np.divmod(stored[order], size)
    out = out[order]
    cuts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
    return [_Band(int(numbers[a]), selector(inside[a:b]), selector(out[a:b])) for a, b in pairwise(cuts)]


def _read_run(backend: Backend, run: _ChunkRun, out: Floats) -> None:
    array = run.shard.array
    slots = range(run.chunks[0].slot, run.chunks[-1].slot + 1)
    stored = _through_cache(backend, run.shard, slots) if backend.cache.limit else _fetch(backend, run.shard, slots)
    chunks = stored[:, : array.value_bytes].view("<f4").reshape(-1, *array.chunk_shape)
    for values, (_, rows, columns) in zip(chunks, run.chunks, strict=True):
        wanted = values[rows.inside][:, columns.inside]
        if isinstance(rows.out, slice) or isinstance(columns.out, slice):
            out[rows.out, columns.out] = wanted
        else:
            out[np.ix_(rows.out, columns.out)] = wanted


def check_whole(backend: Backend, shard: Shard) -> None:
    """Read a whole shard, and raise if it does not have the manifest's checksum."""
    try:
        read_checked(backend, shard.path, shard.content, cached=False)
    except DamageError as error:
        drop_cached(backend, shard)
        raise _damage(backend, shard, error.cause, shard.array.rows_of(shard.number)) from None


def drop_cached(backend: Backend, shard: Shard) -> None:
    """Forget the cached chunks of a damaged shard. Unsealed ones may have passed for good."""
    for slot in range(shard.array.n_chunks(shard.number)):
        key = _cache_key(backend, shard, slot)
        if not shard.array.seals and backend.cache.get(key):
            backend.cache.put(key, b"")


def _cache_key(backend: Backend, shard: Shard, slot: int) -> str:
    place = "" if shard.array.seals else f"{backend.identity} {shard.path}"
    return f"chunk {shard.content.sha256} {shard.array.chunk_bytes} {slot} {place}"


def _through_cache(backend: Backend, shard: Shard, slots: range) -> NDArray[np.uint8]:
    """Read chunks through the cache, which keeps each alone, so any query can use what any other fetched."""
    array = shard.array
    cache = backend.cache
    if not array.seals and shard.content.size <= _FETCHED_WHOLE_BYTES:
        data = read_checked(backend, shard.path, shard.content)
        return _as_chunks(data[slots.start * array.chunk_bytes : slots.stop * array.chunk_bytes], array)
    known = {slot: found for slot in slots if (found := cache.get(_cache_key(backend, shard, slot)))}
    parts = []
    for is_known, group in groupby(slots, known.__contains__):
        run = list(group)
        if is_known:
            parts.append(_as_chunks(b"".join(map(known.pop, run)), array))
        else:
            parts.append(_fetch(backend, shard, range(run[0], run[-1] + 1)))
            for slot, chunk in zip(run, parts[-1], strict=True):
                cache.put(_cache_key(backend, shard, slot), chunk.tobytes())
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _fetch(backend: Backend, shard: Shard, slots: range) -> NDArray[np.uint8]:
    array = shard.array
    span = range(slots.start * array.chunk_bytes, slots.stop * array.chunk_bytes)
    rows = array.rows_of(shard.number)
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
