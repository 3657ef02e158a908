"""Lazy views of one ensemble's margins or logits. Narrowing a view gives another; data moves only on conversion.

NumPy's rules of indexing are applied to the ids along a view's axes, and not to its values.
"""

import copy
import os
from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from easydub_store._base import arrow, display
from easydub_store._base.arguments import check_count
from easydub_store._base.arrays import Floats, Ints, positions_in
from easydub_store._base.messages import StoreError, require, some
from easydub_store.query.batches import schema_of, to_batch
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, Quantity
from easydub_store.storage.runs import Runs

if TYPE_CHECKING:
    import dask.array
    import torch
    import xarray

AXES = ("model_id", "sample_id", "class")

_VALUES_PER_BATCH = 2**21
_MODELS_PER_BATCH = 25
_SAMPLES_PER_READ = 2**19  # a read holds several ids and positions for each


class _RunIds:
    """Evenly spaced ids of some runs. It is indexed as their array would be, and takes no memory for each."""

    def __init__(self, runs: Runs, positions: range | None = None) -> None:
        self._runs = runs
        self._positions = range(len(runs)) if positions is None else positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _RunIds(self._runs, self._positions[index])
        _check_index((len(self),), index)
        chosen = np.flatnonzero(index) if np.asarray(index).dtype == bool else np.asarray(index, np.int64) % len(self)
        return self._runs.take(self._positions.start + self._positions.step * chosen)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        span = self._positions
        if span.step == 1:
            return self._runs.ids(span.start, span.stop)
        return self._runs.take(np.arange(span.start, span.stop, span.step))

    def positions_of(self, ids: Ints) -> Ints:
        steps, rest = np.divmod(self._runs.counts_below(ids) - self._positions.start, self._positions.step)
        return np.where(self._runs.has(ids) & (rest == 0) & (steps >= 0) & (steps < len(self)), steps, -1)


_AxisIds = Ints | _RunIds


class View:
    """Float32 margins (model, sample) or logits (model, sample, class), indexed as a NumPy array is."""

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        catalog: Catalog,
        key: EnsembleKey,
        quantity: Quantity,
        split: str | None,
        forget_set: int | None,
        samples: Runs | None = None,
    ):
        self._catalog = catalog
        self._key = key
        self._quantity = quantity
        self._split = split
        self._copy_of = forget_set if split == "forget" else None
        held = catalog.held(key)
        if samples is None:
            samples = held if split is None else catalog.runs(split, forget_set)
        if samples - held:
            raise StoreError(f"{key} was added with only these splits: {some(catalog.splits(key))}.")
        sample_ids = _RunIds(samples) if self._copy_of is None else catalog.forget_indices(self._copy_of)
        self._ids: list[_AxisIds] = [catalog.model_ids(key, quantity), sample_ids]
        if not len(self._ids[0]):
            raise StoreError(
                f"{catalog.where} has no {quantity} for {key}. Run `build_store()` again with `logits=True`."
            )
        if quantity == "logits":
            self._ids.append(np.arange(catalog.n_classes() or 0))
        self._axes = list(range(len(self._ids)))  # those that no integer index has removed

    @property
    def model_ids(self) -> Ints:
        """The id of each row."""
        return np.array(self._ids[0])

    @property
    def sample_ids(self) -> Ints:
        """The id of each column."""
        return np.array(self._ids[1])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self._ids[axis]) for axis in self._axes)

    @property
    def ndim(self) -> int:
        return len(self._axes)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        step = max(1, _VALUES_PER_BATCH // max(1, prod(self.shape[1:])))
        for start in range(0, len(self), step):
            yield from np.asarray(self[start : start + step])

    def __getitem__(self, index: Any) -> Any:
        """Return a view, or an array where the result has no grid of ids, as when two lists are paired up."""
        parts = [_as_part(part) for part in (index if isinstance(index, tuple) else [index])]
        if _keeps_grid(parts, self.ndim):
            return self._narrowed({axis: parts[k] for k, axis in _axes_taken(parts, self._axes).items()})
        # Read the least grid that holds the index, and let NumPy index within that.
        _check_index(self.shape, tuple(parts))
        parts = [each for part in parts for each in (part.nonzero() if _is_mask(part) and part.ndim else [part])]
        grid: dict[int, Any] = {}
        for k, axis in _axes_taken(parts, self._axes).items():
            if isinstance(parts[k], slice):
                grid[axis] = parts[k]
                parts[k] = slice(None)
            else:
                grid[axis], places = np.unique(parts[k], return_inverse=True)
                parts[k] = places.reshape(np.shape(parts[k]))
        return self._narrowed(grid).to_numpy()[tuple(parts)]

    def sel(self, *, model_id: Any = None, sample_id: Any = None) -> Any:
        """Select by id in place of position.

        Args:
            model_id, sample_id: One id, which drops that axis, or several in any order.

        Returns:
            A view, or a number if no axis is left.
        """
        chosen = {}
        for axis, ids in enumerate([model_id, sample_id]):
            if ids is None:
                continue
            wanted = np.asarray(ids)
            if wanted.ndim > 1 or (wanted.size and wanted.dtype.kind not in "iu"):
                raise StoreError(f"{AXES[axis]} must be a whole number or a list of them, not {ids!r}.")
            held = self._ids[axis]
            listed = wanted.reshape(-1).astype(np.int64)
            found = held.positions_of(listed) if isinstance(held, _RunIds) else positions_in(held, listed)
            if (found < 0).any():
                raise StoreError(f"{self._title()} has no {AXES[axis]} {some(wanted.reshape(-1)[found < 0])}.")
            chosen[axis] = found if wanted.ndim else int(found[0])
        return self._narrowed(chosen)

    def to_numpy(self) -> Floats:
        """Read the values into an array."""
        model_ids = self.model_ids
        n_samples = len(self._ids[1])
        if n_samples <= _SAMPLES_PER_READ:
            return self._read(model_ids, self.sample_ids).reshape(self.shape)
        self._prepare()
        values = np.empty([len(ids) for ids in self._ids], self.dtype)
        for span, sample_ids in self._sample_blocks(_SAMPLES_PER_READ):
            values[:, span] = self._read(model_ids, sample_ids)
        return values.reshape(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.to_numpy(), dtype)

    def to_torch(self, device: Any = None) -> "torch.Tensor":
        """Read the values into a tensor.

        Args:
            device: Where to put it, such as "cuda". By default it stays on the CPU.
        """
        tensor: torch.Tensor = require("torch", "train").from_numpy(self.to_numpy()).to(device)
        return tensor

    def to_dask(self) -> "dask.array.Array":
        """Return a Dask array whose tasks each read their own block of the store."""
        block = (_MODELS_PER_BATCH, 20_000 if self._quantity == "margins" else 2000, -1)
        chunks = tuple(block[axis] for axis in self._axes)
        name = f"{self._quantity}-{os.urandom(8).hex()}"
        meta = np.empty((0,) * self.ndim, self.dtype)
        return require("dask.array", "cluster").from_array(self, chunks, name, asarray=True, fancy=False, meta=meta)

    def to_xarray(self) -> "xarray.DataArray":
        """Return a lazy xarray array, with the ids as coordinates."""
        ids = {AXES[axis]: np.array(ids) if axis in self._axes else ids[0] for axis, ids in enumerate(self._ids)}
        axes = [AXES[axis] for axis in self._axes]
        return require("xarray", "cluster").DataArray(self.to_dask(), ids, axes, self._quantity)

    def to_arrow(self) -> pa.Table:
        """Read a row for each model and sample: model_id, sample_id, and margin or logits."""
        return self.to_batches().read_all()

    def to_batches(self, max_rows: int | None = None) -> pa.RecordBatchReader:
        """Stream the rows of `to_arrow`, model by model, reading only as they are consumed.

        Args:
            max_rows: The most rows in a batch.
        """
        check_count("max_rows", max_rows)
        name = "margin" if self._quantity == "margins" else "logits"
        kind = pa.list_(pa.float32(), len(self._ids[2])) if 2 in self._axes else pa.float32()
        schema = schema_of("model_id", "sample_id", name, logits=kind)
        return pa.RecordBatchReader.from_batches(schema, self._batches(schema, max_rows))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_batches().__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        sizes = [f"{len(self._ids[axis]):,} {('models', 'samples', 'classes')[axis]}" for axis in self._axes]
        return f"<{self._title()}: {' × '.join(sizes)}, float32, not yet read>"

    def _repr_html_(self) -> str:
        rows = [{"axis": AXES[a], "size": len(self._ids[a]), "ids": _first_ids(self._ids[a])} for a in self._axes]
        schema = pa.schema({"axis": "string", "size": "int64", "ids": "string"})
        return display.as_html(arrow.from_rows(rows, schema), f"{self._title()}: float32, not yet read")

    def _title(self) -> str:
        return f"{self._quantity} of {self._key}" + (f", {self._split} split" if self._split else "")

    def _read(self, model_ids: Ints, sample_ids: Ints) -> Floats:
        values = self._catalog.read(self._key, self._quantity, model_ids, sample_ids, self._copy_of)
        is_whole = values.ndim == 2 or np.array_equal(self._ids[2], np.arange(values.shape[2]))
        return values if is_whole else values[:, :, np.asarray(self._ids[2])]

    def _sample_blocks(self, size: int) -> Iterator[tuple[slice, Ints]]:
        for start in range(0, len(self._ids[1]), size):
            span = slice(start, start + size)
            yield span, np.asarray(self._ids[1][span])

    def _prepare(self) -> None:
        """Announce the whole read, whose needs depend only on its lowest and highest sample."""
        ids = self._ids[1]
        ends = ids[[0, -1]] if isinstance(ids, _RunIds) and len(ids) else np.asarray(ids)
        self._catalog.prepare(self._catalog.needs_of(self._key, self._quantity, self.model_ids, ends, self._copy_of))

    def _batches(self, schema: pa.Schema, max_rows: int | None) -> Iterator[pa.RecordBatch]:
        """Yield several whole models at a time or, where one is too large, part of one."""
        self._prepare()
        n_read = (self._catalog.n_classes() or 1) if self._quantity == "logits" else 1  # values for each row
        n_samples = len(self._ids[1])
        most_rows = max(1, 4 * _VALUES_PER_BATCH // n_read)
        block = min(most_rows, _SAMPLES_PER_READ)
        step = next((n for n in (_MODELS_PER_BATCH, 5) if n * n_samples <= most_rows and n_samples <= block), 1)
        for start in range(0, len(self._ids[0]), step):
            models = self.model_ids[start : start + step]
            for _, sample_ids in self._sample_blocks(block):
                columns = models[:, None], sample_ids, self._read(models, sample_ids)
                batch = to_batch(schema, dict(zip(schema.names, columns, strict=True)))
                yield from (batch.slice(row, max_rows) for row in range(0, len(batch), max_rows or len(batch)))

    def _narrowed(self, by_axis: dict[int, Any]) -> Any:
        """Index the ids of some axes. Return a view or, if no axis is left, its one value."""
        dropped = [axis for axis, index in by_axis.items() if isinstance(index, int)]
        indices = by_axis | {axis: [by_axis[axis]] for axis in dropped}
        ids = [ids[indices.get(axis, slice(None))] for axis, ids in enumerate(self._ids)]
        axes = [axis for axis in self._axes if axis not in dropped]
        view = copy.copy(self)
        view._ids, view._axes = ids, axes  # noqa: SLF001
        return view if axes else view.to_numpy()[()]


def _first_ids(ids: _AxisIds) -> str:
    shown = np.asarray(ids).tolist() if len(ids) <= 6 else [*np.asarray(ids[:4]).tolist(), "…", int(ids[-1])]
    return ", ".join(map(str, shown))


def _check_index(shape: tuple[int, ...], index: Any) -> None:
    """Raise NumPy's own IndexError, on an array that takes no memory."""
    np.broadcast_to(False, shape)[index]


def _keeps_grid(parts: list[Any], ndim: int) -> bool:
    """Return whether applying an index axis by axis gives what NumPy would."""
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    n_gaps = sum(part is Ellipsis for part in parts)
    if any(part is None for part in parts) or n_gaps > 1 or len(parts) - n_gaps > ndim:
        return False
    # NumPy moves a list's axis to the front when something stands between it and an integer.
    fancy = [k for k, part in enumerate(parts) if isinstance(part, int | np.ndarray)]
    return not arrays or ([array.ndim for array in arrays] == [1] and fancy[-1] - fancy[0] < len(fancy))


def _axes_taken(parts: list[Any], axes: list[int]) -> dict[int, int]:
    """Return the axis of each part that takes one, by the part's place. Those after an ellipsis take the last axes."""
    takes_none = [part is None or part is Ellipsis or (_is_mask(part) and not part.ndim) for part in parts]
    places = [k for k in range(len(parts)) if not takes_none[k]]
    gap = next((k for k, part in enumerate(parts) if part is Ellipsis), len(parts))
    return {k: axes[n if k < gap else n - len(places)] for n, k in enumerate(places)}


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool


def _as_part(part: Any) -> Any:
    """Return one part of an index as None, an ellipsis, a slice, an int or an array."""
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    array = np.asarray(part)
    if not array.size and array.dtype != bool:  # NumPy takes an empty list for floats
        return array.astype(np.intp)
    return int(array) if not array.ndim and array.dtype.kind in "iu" else array
