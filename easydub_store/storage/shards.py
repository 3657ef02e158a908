"""One array as Zarr v3 shards: writing them in row order, and checking their chunks.

Chunks lie in row order at fixed offsets, so the first N models are one byte range and a reader needs no index.
zarr-python writes them in Morton order, and takes longer over it than the rest of an ingest.

After each chunk's CRC lies a tag, which Zarr's index skips. It ties the CRC to the chunk's slot and to the shard's seal
in the manifest, so that an intact chunk in another's place fails too.
"""

from collections.abc import Callable, Iterable
from math import prod

import google_crc32c
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from easydub_store._base.arrays import Floats
from easydub_store.storage.manifest import CRC_BYTES, Array, Content

# About 100 kB a chunk serves "the first N models", "one model" and "one sample" alike.
_MARGIN_CHUNK = (25, 1000)
_MANY_SAMPLES, _WIDE_CHUNK = 500_000, (4, 16_000)  # so many come with few models
_LOGIT_CHUNK_ROWS, _LOGIT_CHUNK_VALUES = 5, 5000
_SHARD_BYTES = 48 * 2**20


def plan_array(shape: tuple[int, ...]) -> Array:
    """Choose the chunks and shards of an array of (model, sample[, class])."""
    n_models, n_samples = shape[:2]
    if len(shape) == 3:
        rows = _LOGIT_CHUNK_ROWS
        width = _even_share(n_samples, max(1, _LOGIT_CHUNK_VALUES // shape[2]))
    else:
        rows = (_WIDE_CHUNK if n_samples > _MANY_SAMPLES else _MARGIN_CHUNK)[0]
        width = margin_chunk_width(n_samples)
    if models_that_fit := _SHARD_BYTES // (4 * prod(shape[1:])):
        rows = _even_share(n_models, min(rows, models_that_fit))
        array = Array(shape, (rows, width), shard_rows=rows * min(models_that_fit // rows, -(-n_models // rows)))
    else:
        chunks_that_fit = max(1, _SHARD_BYTES // (4 * width * prod(shape[2:])))
        array = Array(shape, (1, width), 1, shard_chunks=_even_share(-(-n_samples // width), chunks_that_fit))
    return replace(array, seals=(0,) * array.n_shards)  # the writer sets them


def margin_chunk_width(n_samples: int) -> int:
    return _WIDE_CHUNK[1] if n_samples > _MANY_SAMPLES else _even_share(n_samples, _MARGIN_CHUNK[1])


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`, since Zarr pads the last chunk to full size."""
    return -(-total // -(-total // most))


class ArrayWriter:
    """Writes an array's shards in order. It holds one in memory, laid out as it will be stored."""

    def __init__(self, array: Array, store_shard: Callable[[str, memoryview], None]) -> None:
        self._array = array
        self._store_shard = store_shard
        self._buffer = np.empty(array.shard_bytes(0), np.uint8)
        self._shards: list[Content] = []
        self._seals: list[int] = []
        self._row = self.column = 0  # where the next value goes
        self._chunks = self._buffer[: array.n_chunks(0) * array.chunk_bytes].reshape(-1, array.chunk_bytes)
        values = self._chunks[:, : array.value_bytes].view("<f4")
        self._values = values.reshape(-(-len(array.rows_of(0)) // array.chunk[0]), -1, *array.chunk_shape)

    @property
    def is_full(self) -> bool:
        return self._row == self._array.shape[0]

    def extend(self, block: Floats) -> None:
        """Add the next values of the current model, which may be only part of its row."""
        array = self._array
        assert not self.is_full
        assert self.column + len(block) <= array.shape[1]
        assert block.shape[1:] == array.shape[2:]
        while len(block):
            columns = array.columns_of(len(self._shards))
            part, block = block[: columns.stop - self.column], block[columns.stop - self.column :]
            band, line = divmod(self._row % array.shard_rows, array.chunk[0])
            _lay(part, self._values[band, :, line], self.column - columns.start)
            self.column += len(part)
            if self.column == columns.stop:
                self._end_line(band, line, len(columns))

    def finish(self) -> Array:
        assert self.is_full
        return replace(self._array, shards=tuple(self._shards), seals=tuple(self._seals))

    def _end_line(self, band: int, line: int, width: int) -> None:
        array = self._array
        n_whole, n_left = divmod(width, array.chunk[1])
        if n_left:
            self._values[band, n_whole, line, n_left:] = np.nan
        is_last = self._row + 1 == array.rows_of(len(self._shards)).stop
        if self.column == array.shape[1]:
            self._row += 1
            self.column = 0
        if is_last:
            self._values[band, :, line + 1 :] = np.nan
            self._flush()

    def _flush(self) -> None:
        array = self._array
        shard = len(self._shards)
        chunks = self._chunks[: array.n_chunks(shard)]
        crcs = _crcs(array, chunks)
        checks = chunks[:, array.value_bytes :].view("<u4")
        checks[:, 0] = crcs
        if array.seals:  # made from the values, so that the same values always give the same bytes
            self._seals.append(google_crc32c.value(crcs.tobytes()))
            checks[:, 1] = _tags(crcs, self._seals[-1], 0)
        index = np.full((array.index_entries, 2), 2**64 - 1, "<u8")
        index[: len(chunks), 0] = np.arange(len(chunks)) * array.chunk_bytes
        index[: len(chunks), 1] = array.value_bytes + CRC_BYTES
        trailer = index.tobytes() + google_crc32c.value(index.tobytes()).to_bytes(CRC_BYTES, "little")
        data = self._buffer[: array.shard_bytes(shard)]
        data[chunks.size :] = np.frombuffer(trailer, np.uint8)
        self._shards.append(Content.of(data.data))
        self._store_shard(array.shard_key(shard), data.data)


def _lay(values: Floats, target: Floats, start: int) -> None:
    """Copy values into `target`, which is (chunk, column[, class]). `start` counts columns across all its chunks."""
    width = target.shape[1]
    chunk, column = divmod(start, width)
    if column:
        head, values = values[: width - column], values[width - column :]
        target[chunk, column : column + len(head)] = head
        chunk += 1
    n_whole, n_left = divmod(len(values), width)
    target[chunk : chunk + n_whole] = values[: n_whole * width].reshape(n_whole, *target.shape[1:])
    if n_left:
        target[chunk + n_whole, :n_left] = values[-n_left:]


def encode_shard(array: Array, shard: int, rows: Iterable[Floats]) -> memoryview:
    """Make one shard's bytes again, from each of its models' values in the shard's columns."""
    encoded: list[memoryview] = []
    alone = replace(array, shape=(len(array.rows_of(shard)), len(array.columns_of(shard)), *array.shape[2:]))
    writer = ArrayWriter(alone, lambda key, data: encoded.append(data))
    for row in rows:
        writer.extend(row)
    return encoded[0]


def _crcs(array: Array, stored: NDArray[np.uint8]) -> NDArray[np.uint32]:
    return np.array([google_crc32c.value(values) for values in stored[:, : array.value_bytes]], "<u4")


def _tags(crcs: NDArray[np.uint32], seal: int, first_slot: int) -> NDArray[np.uint32]:
    return crcs ^ np.arange(seal + first_slot, seal + first_slot + len(crcs)).astype("<u4")


def damaged_chunks(array: Array, shard: int, first_slot: int, stored: NDArray[np.uint8]) -> list[int]:
    """The slots of the chunks that fail their checksum or their tag. `stored` is (chunk, byte)."""
    crcs = _crcs(array, stored)
    checks = stored[:, array.value_bytes :].view("<u4")
    is_bad = checks[:, 0] != crcs
    if array.seals:
        is_bad |= checks[:, 1] != _tags(crcs, array.seals[shard], first_slot)
    return [first_slot + k for k in is_bad.nonzero()[0].tolist()]


def damaged_rows(array: Array, shard: int, data: bytes) -> list[int]:
    """The rows that have a chunk which fails its checksum, or is past the end of `data`."""
    n_present = min(array.n_chunks(shard), len(data) // array.chunk_bytes)
    stored = np.frombuffer(data, np.uint8, n_present * array.chunk_bytes).reshape(n_present, array.chunk_bytes)
    bands = {slot // array.shard_across for slot in damaged_chunks(array, shard, 0, stored)}
    first_cut = n_present // array.shard_across if n_present < array.n_chunks(shard) else array.shard_rows
    rows = enumerate(array.rows_of(shard))
    return [row for k, row in rows if k // array.chunk[0] in bands or k // array.chunk[0] >= first_cut]
