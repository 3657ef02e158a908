"""A block of an ensemble's (model, sample) grid as rows, with only the columns that a scan asked for."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store.query.sql.predicate import Predicate
from easydub_store.query.sql.pruning import Cut, key_columns, split_column


def needed_columns(cut: Cut, columns: list[str], predicate: Predicate) -> list[str]:
    return columns if cut.is_exact else list(dict.fromkeys(columns + predicate.columns))


def rows_of(
    cut: Cut, values: dict[str, pa.Array], columns: list[str], predicate: Predicate
) -> Iterator[pa.RecordBatch]:
    """`values` are flat, model by model."""
    names = needed_columns(cut, columns, predicate)
    n_models, n_samples = len(cut.model_ids), len(cut.sample_ids)
    arrays = values | key_columns(cut.key, n_models * n_samples, names)
    if "model_id" in names:
        arrays["model_id"] = arrow.from_numpy(cut.model_ids.astype(np.int32).repeat(n_samples))
    if "sample_id" in names:
        arrays["sample_id"] = arrow.from_numpy(np.tile(cut.sample_ids, n_models))
    if "split" in names:
        arrays["split"] = split_column(np.tile(cut.splits, n_models))
    batch = pa.record_batch([arrays[name] for name in names], names=names)
    for passed in [batch] if cut.is_exact else predicate.apply(batch):
        yield passed.select(columns)
