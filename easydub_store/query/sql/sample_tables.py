"""The `samples` and `forget_sets` tables, made a window at a time."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store.query.sql import pruning
from easydub_store.query.sql.predicate import Predicate, constants
from easydub_store.query.sql.table import LazyTable
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.tables import FORGET_SETS

_BATCH_ROWS = 2**16  # each of DuckDB's threads holds a batch, and a row may hold long texts


def sample_tables(catalog: Catalog) -> dict[str, LazyTable]:
    n_samples = catalog.dataset.n_samples
    keys = ("split", "sample_id", *(["sequence_id"] if catalog.dataset.n_sequences else []))
    return {
        "samples": LazyTable(catalog.samples.schema, partial(_scan_samples, catalog), n_samples, keys),
        "forget_sets": LazyTable(
            FORGET_SETS, partial(_scan_forget_sets, catalog), n_samples // 20 + 1, ("forget_set",)
        ),
    }


def _scan_samples(catalog: Catalog, columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
    def rising(ids: Ints) -> dict[str, Ints]:
        is_asked = catalog.dataset.n_sequences and "sequence_id" in predicate.columns
        return {"sample_id": ids} | ({"sequence_id": catalog.samples.sequence_of(ids)} if is_asked else {})

    for (split,) in predicate.passing([("train",), ("val",)], ["split"]):
        known = constants(split=split)
        for window in pruning.windows(predicate, known, catalog.runs(split, None), rising):
            ids = window[predicate.judge({**known, **rising(window)}).possible]
            for start in range(0, len(ids), _BATCH_ROWS):
                yield from catalog.samples.table(ids[start : start + _BATCH_ROWS], columns).to_batches()


def _scan_forget_sets(catalog: Catalog, columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
    for (number,) in predicate.passing([(number,) for number in catalog.forget_set_numbers()], ["forget_set"]):
        sample_ids, description = catalog.forget_indices(number), catalog.forget_set_description(number)
        for start in range(0, len(sample_ids), _BATCH_ROWS):
            ids = sample_ids[start : start + _BATCH_ROWS]
            arrays = [
                arrow.repeat(number, pa.int32(), len(ids)),
                arrow.from_numpy(np.arange(start, start + len(ids))),
                arrow.from_numpy(ids),
                arrow.repeat(description, pa.string(), len(ids)),
            ]
            yield pa.record_batch(arrays, schema=FORGET_SETS).select(columns)
