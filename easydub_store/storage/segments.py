"""Writing a segment: some models of one ensemble, as a Zarr v3 group that zarr and xarray open."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.threads import run_threads
from easydub_store.storage.backends.base import Backend, Buffer
from easydub_store.storage.files import GZIP_WINDOW
from easydub_store.storage.keys import EnsembleKey, array_name, parse_array_name
from easydub_store.storage.manifest import Array, Content, Origin, Segment, new_file_id, segment_folder
from easydub_store.storage.shards import ArrayWriter, plan_array

FINGERPRINTED_COLUMNS = 256

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC32C = {"name": "crc32c"}
_MOST_LISTED_IDS = 2**20  # consecutive sample ids past this are not written out


class SegmentWriter:
    """Writes a segment, one model after another. Its models may be renumbered until a manifest names it."""

    def __init__(
        self,
        backend: Backend,
        key: EnsembleKey,
        n_models: int,
        origin: Origin,
        forget_indices: Mapping[int, Ints],
        first_sample: int = 0,
        segment_id: str | None = None,
        splits: tuple[Any, ...] = (),
    ) -> None:
        self._backend = backend
        self._key = key
        self._n_models = n_models
        self._origin = origin
        self._forget_indices, self._first_sample, self._splits = forget_indices, first_sample, splits
        self._id = segment_id or new_file_id()
        self._writers: dict[str, ArrayWriter] = {}
        self._arrays: dict[str, Array] = {}
        self._written: dict[str, bytes] = {}
        self._unsynced: list[str] = []
        self._fingerprints: dict[str, list[int]] = defaultdict(list)

    def extend(self, name: str, block: Floats, width: int) -> None:
        """Add the next values of an array that has `width` samples. A block lies within one model's row."""
        assert name not in self._arrays
        if name not in self._writers:
            array = plan_array((self._n_models, width, *block.shape[1:]))
            self._writers[name] = ArrayWriter(array, lambda key, data: self._put(f"{name}/{key}", data))
        if block.ndim == 1 and self._origin != "ingested":  # a tree's many models would swell the manifest
            self._take_fingerprint(name, block)
        self._writers[name].extend(block)
        if self._writers[name].is_full:
            self._arrays[name] = self._writers.pop(name).finish()

    def finish(self, model_ids: Sequence[int], sources: Mapping[str, str] | None = None) -> Segment:
        """Write the ids and the metadata. Called again, it rewrites only what the new ids change."""
        assert len(model_ids) == self._n_models
        assert not self._writers
        arrays = {name: replace(array, source=(sources or {}).get(name)) for name, array in self._arrays.items()}
        files = metadata_files(self._key, arrays, model_ids, self._first_sample, self._forget_indices)
        changed = [path for path, data in files.items() if self._written.get(path) != data]
        run_threads(lambda path: self._put(path, files[path]), changed, self._backend.n_connections)
        self._backend.sync(self._unsynced)
        self._unsynced = []
        self._written = files
        main = "margins" if "margins" in arrays else array_name("margins", self._key.forget_set)
        return Segment(
            *self._key,
            id=self._id,
            origin=self._origin,
            model_ids=tuple(map(int, model_ids)),
            metadata=Content.of(files["zarr.json"]),
            arrays=arrays,
            first_sample=self._first_sample,
            splits=self._splits,
            fingerprints=tuple(self._fingerprints[main]),
        )

    def _take_fingerprint(self, name: str, block: Floats) -> None:
        column = self._writers[name].column
        taken = self._fingerprints[name]
        if column < FINGERPRINTED_COLUMNS:
            taken.append(fingerprint(block[: FINGERPRINTED_COLUMNS - column], taken.pop() if column else 0))

    def _put(self, name: str, data: Buffer) -> None:
        path = f"{segment_folder(self._id)}/{name}"
        self._backend.write_unsynced(path, data)
        self._unsynced.append(path)


def fingerprint(margins: Floats, so_far: int = 0) -> int:
    """A checksum that is the same for equal values, whatever the bits of a zero or a NaN."""
    plain = np.where(np.isnan(margins) | (margins == 0), 0, margins).astype("<f4")
    return zlib.crc32(plain.tobytes(), so_far)


def metadata_files(
    key: EnsembleKey,
    arrays: Mapping[str, Array],
    model_ids: Sequence[int],
    first_sample: int,
    forget_indices: Mapping[int, Ints],
) -> dict[str, bytes]:
    """Every file of a segment except its shards, by path within the segment."""
    is_sealed = all(array.seals for array in arrays.values())
    ours: dict[str, Any] = {"format": 2 if is_sealed else 1}
    nodes = {"model_id": _ids_node("model_id", len(model_ids))}
    files = {"model_id/c.0": _gzipped(np.array(model_ids))}
    for name, array in arrays.items():
        number = parse_array_name(name)[1]
        width = array.shape[1]
        axis = f"forget_{number}_sample_id" if number else "sample_id"
        if number or width <= _MOST_LISTED_IDS or not is_sealed:
            nodes[axis] = _ids_node(axis, width)
            files[f"{axis}/c.0"] = _gzipped(forget_indices[number]) if number else _gzipped_span(first_sample, width)
        elif first_sample:  # xarray would take a column's number for its id
            axis = "column"
            ours["first_sample"] = first_sample
        nodes[name] = _values_node(array, ["model_id", axis, "class"][: len(array.shape)])

    files |= {f"{name}/zarr.json": _json(node) for name, node in nodes.items()}
    ours["files"] = {path: Content.of(data) for path, data in files.items()}
    group = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {**key._asdict(), "easydub_store": ours},
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes},
    }
    return files | {"zarr.json": _json(group)}


def _gzipped(ids: Ints) -> bytes:
    """Gzip ids with zlib. The gzip module's header varies with Python's version, and a repair needs the same bytes."""
    return zlib.compress(ids.astype("<i4").tobytes(), level=1, wbits=GZIP_WINDOW)


@lru_cache(maxsize=2)
def _gzipped_span(first: int, length: int) -> bytes:
    return _gzipped(np.arange(first, first + length))


def _json(node: dict[str, Any]) -> bytes:
    return msgspec.json.encode(node, order="sorted")


def _node(
    shape: Sequence[int], outer: Sequence[int], data_type: str, fill: object, codecs: list[Any], axes: list[str]
) -> dict[str, Any]:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": outer}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": fill,
        "codecs": codecs,
        "dimension_names": axes,
        "attributes": {},
    }


def _ids_node(axis: str, length: int) -> dict[str, Any]:
    return _node([length], [length], "int32", -1, [_BYTES, {"name": "gzip", "configuration": {"level": 1}}], [axis])


def _values_node(array: Array, axes: list[str]) -> dict[str, Any]:
    sharding = {
        "chunk_shape": array.chunk_shape,
        "codecs": [_BYTES, _CRC32C],
        "index_codecs": [_BYTES, _CRC32C],
        "index_location": "end",
    }
    shard = (array.shard_rows, array.shard_across * array.chunk[1], *array.shape[2:])
    node = _node(array.shape, shard, "float32", "NaN", [{"name": "sharding_indexed", "configuration": sharding}], axes)
    node["chunk_key_encoding"]["configuration"]["separator"] = array.separator
    return node
