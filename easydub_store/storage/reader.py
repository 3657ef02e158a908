"""The direct reader: the chunks that a selection touches, in merged byte ranges, each checked as it is placed."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints, is_consecutive, selector
from easydub_store._base.threads import n_cores, run_threads
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.chunks import read_chunks
from easydub_store.storage.manifest import Segment

Selector = slice | Ints

_LOCAL_RANGE_BYTES = 2**20  # stays in the processor's cache between the read, the check and the copy
_REMOTE_RANGE_BYTES = 8 * 2**20
_WORTH_THREADS_BYTES = 16 * 2**20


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


class _Run(NamedTuple):
    """Neighbouring chunks of one shard: one request."""

    segment: Segment
    name: str
    shard: int
    chunks: list[_Chunk]


def read_into(backend: Backend, placements: Iterable[Placement], out: Floats) -> None:
    runs = [run for placement in placements for run in _runs(backend, placement)]
    n_threads = n_cores() if backend.is_local and out.nbytes > _WORTH_THREADS_BYTES else backend.n_connections
    run_threads(lambda run: _read_run(backend, run, out), runs, n_threads)


def _runs(backend: Backend, placement: Placement) -> Iterator[_Run]:
    array = placement.segment.arrays[placement.name]
    longest = max(1, (_LOCAL_RANGE_BYTES if backend.is_local else _REMOTE_RANGE_BYTES) // array.chunk_bytes)
    column_bands = _bands(placement.columns, placement.out_columns, array.chunk[1])
    run = None
    for rows in _bands(placement.rows, placement.out_rows, array.chunk[0]):
        for columns in column_bands:
            shard, slot = array.locate(rows.number, columns.number)
            chunk = _Chunk(slot, rows, columns)
            if run and run.shard == shard and run.chunks[-1].slot + 1 == chunk.slot and len(run.chunks) < longest:
                run.chunks.append(chunk)
                continue
            if run:
                yield run
            run = _Run(placement.segment, placement.name, shard, [chunk])
    if run:
        yield run


def _bands(stored: Ints, out: Ints, size: int) -> list[_Band]:
    if not len(stored):
        return []
    if is_consecutive(stored) and is_consecutive(out):
        start, stop, shift = int(stored[0]), int(stored[-1]) + 1, int(out[0] - stored[0])
        cuts = [start, *range(start - start % size + size, stop, size), stop]
        return [
            _Band(a // size, slice(a % size, a % size + b - a), slice(a + shift, b + shift)) for a, b in pairwise(cuts)
        ]
    order = np.argsort(stored, kind="stable")
    numbers, inside = np.divmod(stored[order], size)
    out = out[order]
    cuts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
    return [_Band(int(numbers[a]), selector(inside[a:b]), selector(out[a:b])) for a, b in pairwise(cuts)]


def _read_run(backend: Backend, run: _Run, out: Floats) -> None:
    slots = range(run.chunks[0].slot, run.chunks[-1].slot + 1)
    _place(read_chunks(backend, run.segment, run.name, run.shard, slots), run.chunks, out)


def _place(values: Floats, chunks: list[_Chunk], out: Floats) -> None:
    """Whole chunks that land side by side go in one copy, since each copy hands over the GIL."""
    width = values.shape[2]

    def strip(numbered: tuple[int, _Chunk]) -> object:
        k, (_, rows, columns) = numbered
        is_whole = (
            isinstance(rows.out, slice) and isinstance(columns.inside, slice) and columns.inside == slice(0, width)
        )
        return (rows.number, columns.out.start - k * width) if is_whole and isinstance(columns.out, slice) else k

    for _, group in groupby(enumerate(chunks), strip):
        (first, (_, rows, columns)), *others = group
        if others:
            assert isinstance(columns.out, slice)
            source = values[first : first + 1 + len(others), rows.inside].swapaxes(0, 1)
            target = out[rows.out, columns.out.start : columns.out.start + source.shape[1] * width]
            target.reshape(source.shape)[...] = source  # splitting an axis of a slice gives a view
        elif isinstance(rows.out, slice) or isinstance(columns.out, slice):
            out[rows.out, columns.out] = values[first, rows.inside][:, columns.inside]
        else:
            out[rows.out[:, None], columns.out] = values[first, rows.inside][:, columns.inside]
