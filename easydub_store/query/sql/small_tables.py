"""The small tables, each read whole when a query first scans it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store.query.info import INFO, ensembles_table
from easydub_store.query.sql import pruning
from easydub_store.query.sql.predicate import Predicate
from easydub_store.query.sql.table import TYPICAL_MODELS, LazyTable
from easydub_store.storage import tables
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, key_of
from easydub_store.storage.settings import as_json, family_of

_JSON = {"ARROW:extension:name": "arrow.json", "ARROW:extension:metadata": ""}

KEYS = pa.schema(tables.KEY_FIELDS)
SETTINGS = [pa.field("family", pa.string()), pa.field("params", pa.string(), metadata=_JSON)]
ENSEMBLES = pa.schema(
    [*INFO.remove(INFO.get_field_index("version")), ("recipe", pa.string()), ("cost", pa.float64()), *SETTINGS]
)


def small_tables(catalog: Catalog) -> dict[str, LazyTable]:
    def scan_ensembles(columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
        yield from batches_of(_ensembles(catalog), ENSEMBLES, columns)

    def scan_models(columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
        yield from catalog.table("models").select(columns).to_batches()

    n_families = len(catalog.families()) + 1
    return {
        "ensembles": LazyTable(ENSEMBLES, scan_ensembles, n_families),
        "models": LazyTable(tables.MODELS, scan_models, TYPICAL_MODELS * n_families),
    }


def keys_table(catalog: Catalog) -> LazyTable:
    def scan(columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
        yield from batches_of([key._asdict() for key in pruning.stored_keys(catalog, predicate)], KEYS, columns)

    return LazyTable(KEYS, scan, len(catalog.families()) + 1, EnsembleKey._fields)


def batches_of(rows: list[dict[str, Any]], schema: pa.Schema, columns: list[str]) -> Iterator[pa.RecordBatch]:
    yield from arrow.from_rows(rows, schema).select(columns).to_batches()


def settings_of(catalog: Catalog, key: EnsembleKey) -> dict[str, str]:
    return {"family": family_of(key.method), "params": as_json(catalog.params(key))}


def _ensembles(catalog: Catalog) -> list[dict[str, Any]]:
    """`recipe` is null unless every model has the same one; `cost` is the mean of those known."""
    from statistics import fmean

    models = defaultdict(list)
    for model in catalog.models.values():
        models[key_of(model)].append(model)
    rows: list[dict[str, Any]] = ensembles_table(catalog).to_pylist()
    for row in rows:
        recipes = {model["recipe"] for model in models[key_of(row)]}
        costs = [model["cost"] for model in models[key_of(row)] if model["cost"] is not None]
        row |= {"recipe": recipes.pop() if len(recipes) == 1 else None, "cost": fmean(costs) if costs else None}
        row |= settings_of(catalog, key_of(row))
    return rows
