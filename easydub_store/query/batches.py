"""Results in Arrow: the type of each column, and grids of values, such as (model, sample), as rows."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.arrow import pa
from easydub_store.storage.keys import PRETRAIN, EnsembleKey, key_of

KEY_NAMES = (*EnsembleKey._fields, "ensemble_id")

_SHORT = 2**13  # rows
_TYPES = {
    **dict.fromkeys(["method", "method_a", "method_b", "family", "params", "recipe", "origin"], "string"),
    **dict.fromkeys(["warnings", "rank_by"], "string"),
    **dict.fromkeys(["ensemble_id", "split", "per", "variant", "metric", "statistic", "text", "shaded"], "string"),
    **dict.fromkeys(["forget_set", "epoch", "epoch_a", "epoch_b", "model_id"], "int32"),
    **dict.fromkeys(["sample_id", "sequence_id", "position", "version", "permutations"], "int64"),
    **dict.fromkeys(["n_models", "n_oracles", "n_with_logits", "baseline_n_models", "baseline_n_oracles"], "int64"),
    **dict.fromkeys(["n_samples", "n_tokens", "n_forget", "n_flagged", "n_forget_sets", "rank"], "int64"),
    **dict.fromkeys(["flagged", "paired", "tied_with_best", "is_estimate"], "bool"),
    "margin": "float32",
}


def schema_of(*names: str, **typed: pa.DataType) -> pa.Schema:
    """Return these columns with their usual types, or those in `typed`. Any other name is a score, and so float64."""
    types = _TYPES | typed
    return pa.schema([(name, types.get(name, "float64")) for name in names])


def stored_key(key: EnsembleKey) -> EnsembleKey:
    """Return the key that an ensemble has in the store. Scores name pretrain with the forget set that they are on."""
    return key._replace(forget_set=None) if key.method == PRETRAIN else key


def key_columns(key: EnsembleKey) -> dict[str, Any]:
    ensemble_id = "/".join("" if part is None else str(part) for part in stored_key(key))
    return key._asdict() | {"ensemble_id": ensemble_id}


def with_ensemble_ids(table: pa.Table) -> pa.Table:
    """Add `ensemble_id` to a small table whose rows name ensembles."""
    ids = [key_columns(key_of(row))["ensemble_id"] for row in table.select(EnsembleKey._fields).to_pylist()]
    return table.append_column("ensemble_id", arrow.from_list(ids, pa.string()))


def to_batch(schema: pa.Schema, columns: Mapping[str, Any], kept: NDArray[np.bool_] | None = None) -> pa.RecordBatch:
    """Return a row for each cell of a grid, or for those that are `kept`, with the columns that `schema` has.

    A column is a constant, ids that broadcast to the grid, values that fill it, or a finished Arrow array.
    """
    shape = np.broadcast_shapes(*(each.shape[:2] for each in columns.values() if isinstance(each, np.ndarray)))
    return pa.record_batch([_array(columns[field.name], field.type, shape, kept) for field in schema], schema=schema)


def _array(column: Any, kind: pa.DataType, shape: tuple[int, ...], kept: NDArray[np.bool_] | None) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    if not isinstance(column, np.ndarray):
        n_rows = prod(shape) if kept is None else int(np.count_nonzero(kept))
        is_short = n_rows <= _SHORT and kind != pa.string()  # a text may be a whole passage
        return _short_constant(column, kind)[:n_rows] if is_short else _constant(column, kind, n_rows)
    if pa.types.is_integer(kind):
        column = np.broadcast_to(column.astype(f"i{kind.byte_width}", copy=False), shape)
    values = column if kept is None else column[kept]
    if pa.types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(arrow.from_numpy(values), kind.list_size)
    # An undefined score is null, since a NaN would win every `max` and spoil every `avg`.
    return arrow.from_numpy(values, ~np.isnan(values).reshape(-1) if pa.types.is_float64(kind) else None)


def _constant(value: str | int | None, kind: pa.DataType, n_rows: int) -> pa.Array:
    if not pa.types.is_dictionary(kind):
        return arrow.repeat(value, kind, n_rows)
    codes = arrow.from_numpy(np.zeros(n_rows, np.int8))
    return pa.DictionaryArray.from_arrays(codes, arrow.from_list([value], pa.string()), safe=False)


# Scores come in many short batches with the same keys, and building those holds the GIL, which stalls the scoring.
_short_constant = lru_cache(partial(_constant, n_rows=_SHORT))
