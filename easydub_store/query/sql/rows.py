"""A block of an ensemble's (model, sample) grid as rows, with only the columns that a scan asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store.query.sql.predicate import Coded, Predicate
from easydub_store.query.sql.pruning import Cut

NAME = pa.dictionary(pa.int8(), pa.string())  # DuckDB groups these faster than plain strings
KEY_FIELDS = [("method", NAME), ("forget_set", pa.int32()), ("epoch", pa.int32())]


def rows_of(cut: Cut, values: NDArray[Any] | None, fields: Sequence[pa.Field], predicate: Predicate) -> pa.RecordBatch:
    """`values`, shaped (model, sample[, class]), fill the one field that is not a key."""
    grid, shape = cut.grid(), (len(cut.model_ids), len(cut.sample_ids))
    passing = ... if cut.is_exact else predicate.judge(grid).possible
    n_rows = shape[0] * shape[1] if passing is ... else int(np.count_nonzero(passing))

    def key_column(column: Ints | Coded, kind: pa.DataType) -> pa.Array:
        if not isinstance(column, Coded):
            return arrow.from_numpy(np.broadcast_to(column.astype(f"i{kind.byte_width}"), shape)[passing])
        if kind != NAME:
            [value] = column.values
            return pa.nulls(n_rows, kind) if value is None else arrow.from_numpy(np.full(n_rows, value, np.int32))
        codes = arrow.from_numpy(np.zeros(n_rows, np.int8))
        return pa.DictionaryArray.from_arrays(codes, arrow.from_list(column.values, pa.string()), safe=False)

    def value_column(kind: pa.DataType) -> pa.Array:
        assert values is not None
        if pa.types.is_float64(kind):
            return scores_column(values[passing])
        flat = arrow.from_numpy(values[passing])
        return flat if kind == flat.type else pa.FixedSizeListArray.from_arrays(flat, kind.list_size)

    columns = [key_column(grid[f.name], f.type) if f.name in grid else value_column(f.type) for f in fields]
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


def scores_column(scores: NDArray[np.float64]) -> pa.Array:
    """An undefined score is null, since a NaN would win every `max` and spoil every `avg`."""
    return arrow.from_numpy(scores, valid=~np.isnan(scores).reshape(-1))
