"""The small tables, each read whole when a query first scans it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store.query.info import INFO, ensembles_table
from easydub_store.query.sql import pruning
from easydub_store.query.sql.dataset import TYPICAL_MODELS, LazyTable
from easydub_store.query.sql.predicate import Predicate
from easydub_store.storage import tables
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import key_of

KEYS = pa.schema(tables.KEY_FIELDS)
ENSEMBLES = pa.schema([*INFO.remove(INFO.get_field_index("version")), ("recipe", pa.string()), ("cost", pa.float64())])


def small_tables(catalog: Catalog) -> dict[str, LazyTable]:
    n_samples, n_families = catalog.dataset.n_samples, len(catalog.families()) + 1
    sizes = {"samples": n_samples, "forget_sets": n_samples // 20 + 1, "models": TYPICAL_MODELS * n_families}
    stored = {
        name: LazyTable(tables.SCHEMAS[name], partial(scan_whole, partial(catalog.table, name)), n_rows)
        for name, n_rows in sizes.items()
    }
    ensembles = LazyTable(ENSEMBLES, partial(scan_whole, partial(ensembles_with_costs, catalog)), n_families)
    return stored | {"ensembles": ensembles}


def keys_table(catalog: Catalog) -> LazyTable:
    return LazyTable(KEYS, partial(scan_keys, catalog), len(catalog.families()) + 1)


def scan_whole(load: Callable[[], pa.Table], columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
    for batch in load().to_batches():
        yield from (passed.select(columns) for passed in predicate.apply(batch))


def scan_keys(catalog: Catalog, columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
    families = pruning.possible(predicate, catalog.families())
    rows = [{"method": m, "forget_set": z, "epoch": epoch} for m, z in families for epoch in catalog.epochs(m, z)]
    yield from scan_whole(lambda: arrow.from_rows(rows, KEYS), columns, predicate)


def ensembles_with_costs(catalog: Catalog) -> pa.Table:
    """`recipe` is null unless every model has the same one; `cost` is the mean of those known."""
    models = defaultdict(list)
    for model in catalog.models.values():
        models[key_of(model)].append(model)
    rows = ensembles_table(catalog).to_pylist()
    for row in rows:
        recipes = {model["recipe"] for model in models[key_of(row)]}
        costs = [model["cost"] for model in models[key_of(row)] if model["cost"] is not None]
        row |= {"recipe": recipes.pop() if len(recipes) == 1 else None, "cost": fmean(costs) if costs else None}
    return arrow.from_rows(rows, ENSEMBLES)
