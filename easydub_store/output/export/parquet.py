"""A Hive-partitioned Parquet dataset with the columns of the SQL tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from easydub_store._base import arrow
from easydub_store._base.notices import Advance, progress
from easydub_store._base.threads import n_cores, run_threads
from easydub_store.output.export.chosen import Chosen
from easydub_store.output.export.names import NULL_PARTITION, stand_ins
from easydub_store.query.views import View
from easydub_store.sources.tree.patterns import as_folder_name
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import SPLITS, EnsembleKey, Quantity
from easydub_store.storage.result_files import parquet_writer
from easydub_store.storage.runs import Runs

_ROW_GROUP = 2**18
_MOST_THREADS = 4
_KEY_TYPES = {"method": pa.string(), "forget_set": pa.int32(), "epoch": pa.int32()}


class _File(NamedTuple):
    path: Path
    key: EnsembleKey
    view: View
    key_columns: list[str]  # that its path does not give


def export_parquet(catalog: Catalog, chosen: Chosen, folder: Path) -> None:
    quantities: list[Quantity] = ["margins", "logits"]
    files = [file for quantity in quantities for file in _files(catalog, chosen, quantity, folder / quantity)]
    with progress("Exporting models", sum(len(file.view) for file in files)) as advance:
        run_threads(lambda file: _write_values(catalog, file, advance), files, min(n_cores(), _MOST_THREADS))
    _write_tables(catalog, chosen, folder)


def _files(catalog: Catalog, chosen: Chosen, quantity: Quantity, folder: Path) -> Iterator[_File]:
    """A key is a column of every file, and no partition, if a name cannot be a folder or pyarrow would find no type."""
    views = {}
    for key, model_ids, _ in chosen.sides:
        if len(model_ids := np.intersect1d(model_ids, catalog.model_ids(key, quantity))):
            samples = _samples(catalog, chosen, key)
            views[key] = View(catalog, key, quantity, None, None, samples).sel(model_id=model_ids)
    renamed = stand_ins(key.method for key in views)
    columns = ["method"] if renamed else []
    columns += [name for name in _KEY_TYPES if all(getattr(key, name) is None for key in views)]
    for key, view in views.items():
        partitions = [_partition(name, value) for name, value in key._asdict().items() if name not in columns]
        above = [as_folder_name(renamed.get(key.method, key.method))] if renamed else []
        yield _File(folder.joinpath(*above, *partitions, "data.parquet"), key, view, columns)


def _partition(name: str, value: object) -> str:
    return f"{name}={NULL_PARTITION if value is None else as_folder_name(str(value))}"


def _samples(catalog: Catalog, chosen: Chosen, key: EnsembleKey) -> Runs:
    """Pretrain has no forget set, so it keeps whatever is in a chosen split of any chosen set."""
    numbers: list[int | None] = [key.forget_set] if key.forget_set else [*chosen.forget_sets] or [None]
    wanted = [catalog.runs(split if z or split == "val" else "train", z) for split in chosen.splits for z in numbers]
    held = catalog.held(key)
    edges = np.unique(np.concatenate([runs.edges for runs in (held, *wanted)]))
    is_kept = held.has(edges) & np.any([runs.has(edges) for runs in wanted], axis=0)
    return Runs(edges[np.diff(is_kept, prepend=False)])


def _write_values(catalog: Catalog, file: _File, advance: Advance) -> None:
    batches = file.view.to_batches(_ROW_GROUP)
    model, sample, value = batches.schema
    keys = [pa.field(name, _KEY_TYPES[name]) for name in file.key_columns]
    schema = pa.schema([model, pa.field("split", pa.string()), sample, value, *keys])
    order = [pq.SortingColumn(schema.get_field_index(name)) for name in ("model_id", "sample_id")]
    n_rows, n_samples = 0, file.view.shape[1]
    file.path.parent.mkdir(parents=True, exist_ok=True)
    with parquet_writer(file.path, schema, sorting_columns=order) as writer:
        for batch in batches:
            model_ids, sample_ids, values = batch.columns
            splits = _splits(catalog, file.key.forget_set, sample_ids)
            constants = [arrow.repeat(getattr(file.key, key.name), key.type, len(batch)) for key in keys]
            writer.write_batch(pa.record_batch([model_ids, splits, sample_ids, values, *constants], schema=schema))
            advance((n_rows + len(batch)) // n_samples - n_rows // n_samples)
            n_rows += len(batch)


def _splits(catalog: Catalog, forget_set: int | None, sample_ids: pa.Array) -> pa.Array:
    ids = arrow.to_numpy(pa.chunked_array([sample_ids]))
    is_val = ids >= catalog.dataset.n_train
    if forget_set is None:
        return arrow.from_codes(is_val, ["train", "val"])
    return arrow.from_codes(np.where(is_val, 2, catalog.runs("forget", forget_set).has(ids)), SPLITS)


def _write_tables(catalog: Catalog, chosen: Chosen, folder: Path) -> None:
    with parquet_writer(folder / "samples.parquet", catalog.samples.schema) as writer:
        for page in catalog.samples.pages():
            writer.write_table(page.cast(catalog.samples.schema))
    exported = {(side.key, model_id) for side in chosen.sides for model_id in side.model_ids.tolist()}
    models, sets = catalog.table("models"), catalog.table("forget_sets")
    is_exported = np.array([model in exported for model in catalog.models], bool)
    tables = {
        "forget_sets": sets.filter(arrow.from_numpy(np.isin(arrow.to_numpy(sets["forget_set"]), chosen.forget_sets))),
        "models": models.filter(arrow.from_numpy(is_exported)),
    }
    for name, table in tables.items():
        pq.write_table(table, folder / f"{name}.parquet", compression="zstd")
