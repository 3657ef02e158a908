"""The small tables, each read whole when a query first scans it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store.query.info import INFO, ensembles_table
from easydub_store.query.sql import pruning
from easydub_store.query.sql.predicate import Predicate
from easydub_store.query.sql.table import TYPICAL_MODELS, LazyTable
from easydub_store.storage import tables
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, key_of

KEYS = pa.schema(tables.KEY_FIELDS)
ENSEMBLES = pa.schema([*INFO.remove(INFO.get_field_index("version")), ("recipe", pa.string()), ("cost", pa.float64())])


def small_tables(catalog: Catalog) -> dict[str, LazyTable]:
    n_samples, n_families = catalog.dataset.n_samples, len(catalog.families()) + 1
    sizes = {"samples": n_samples, "forget_sets": n_samples // 20 + 1, "models": TYPICAL_MODELS * n_families}
    stored = {name: _whole(tables.SCHEMAS[name], partial(catalog.table, name), n) for name, n in sizes.items()}
    return stored | {"ensembles": _whole(ENSEMBLES, partial(ensembles_with_costs, catalog), n_families)}


def keys_table(catalog: Catalog) -> LazyTable:
    def scan(columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
        rows = [key._asdict() for key in pruning.stored_keys(catalog, predicate)]
        yield from arrow.from_rows(rows, KEYS).select(columns).to_batches()

    return LazyTable(KEYS, scan, len(catalog.families()) + 1, EnsembleKey._fields)


def ensembles_with_costs(catalog: Catalog) -> pa.Table:
    """`recipe` is null unless every model has the same one; `cost` is the mean of those known."""
    from statistics import fmean

    models = defaultdict(list)
    for model in catalog.models.values():
        models[key_of(model)].append(model)
    rows = ensembles_table(catalog).to_pylist()
    for row in rows:
        recipes = {model["recipe"] for model in models[key_of(row)]}
        costs = [model["cost"] for model in models[key_of(row)] if model["cost"] is not None]
        row |= {"recipe": recipes.pop() if len(recipes) == 1 else None, "cost": fmean(costs) if costs else None}
    return arrow.from_rows(rows, ENSEMBLES)


def _whole(schema: pa.Schema, load: Callable[[], pa.Table], n_rows: int) -> LazyTable:
    def scan(columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
        yield from load().select(columns).to_batches()

    return LazyTable(schema, scan, n_rows)
