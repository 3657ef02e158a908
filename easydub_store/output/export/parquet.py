"""A Hive-partitioned Parquet dataset with the columns of the SQL tables."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store._base.notices import Advance, progress
from easydub_store._base.threads import n_cores, run_threads
from easydub_store.output.export.chosen import Chosen
from easydub_store.query.sql.pruning import SPLIT_NAMES, split_codes
from easydub_store.query.views import View
from easydub_store.sources.tree.patterns import as_folder_name
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import Quantity
from easydub_store.storage.result_files import parquet_output
from easydub_store.storage.selection import Side

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_ROW_GROUP = 2**18


def export_parquet(catalog: Catalog, chosen: Chosen, folder: Path) -> None:
    views = []
    quantities: list[Quantity] = ["margins", "logits"]
    for quantity in quantities:
        for side in chosen.sides:
            if len(model_ids := np.intersect1d(side.model_ids, catalog.model_ids(side.key, quantity))):
                view = View(catalog, side.key, quantity, None, None)
                views.append((side, quantity, view.sel(model_id=model_ids, sample_id=_samples(catalog, chosen, side))))
    with progress("Exporting models", sum(len(view) for _, _, view in views)) as advance:
        run_threads(lambda job: _write(catalog, *job, folder, advance), views, min(n_cores(), 4))

    exported = {(side.key, model_id) for side in chosen.sides for model_id in side.model_ids.tolist()}
    models, sets = catalog.table("models"), catalog.table("forget_sets")
    is_exported = np.array([model in exported for model in catalog.models], bool)
    tables = {
        "samples": catalog.table("samples"),
        "forget_sets": sets.filter(arrow.from_numpy(np.isin(arrow.to_numpy(sets["forget_set"]), chosen.forget_sets))),
        "models": models.filter(arrow.from_numpy(is_exported)),
    }
    for name, table in tables.items():
        pq.write_table(table, folder / f"{name}.parquet", compression="zstd")


def _samples(catalog: Catalog, chosen: Chosen, side: Side) -> Ints:
    """Pretrain has no forget set, so it keeps whatever is in a chosen split of any chosen set."""
    keep = np.zeros(catalog.dataset.n_samples, bool)
    numbers: list[int | None] = [side.key.forget_set] if side.key.forget_set else [*chosen.forget_sets]
    for split in chosen.splits:
        for number in numbers or [None]:
            keep[catalog.sample_ids(split if number or split == "val" else "train", number)] = True
    return np.intersect1d(np.flatnonzero(keep), catalog.held_sample_ids(side.key))


def _write(catalog: Catalog, side: Side, quantity: Quantity, view: View, folder: Path, advance: Advance) -> None:
    values = (_NULL_PARTITION if value is None else as_folder_name(str(value)) for value in side.key)
    partition = folder.joinpath(
        quantity, *(f"{name}={value}" for name, value in zip(side.key._fields, values, strict=True))
    )
    codes, batches = split_codes(catalog, side.key.forget_set), view.to_batches()
    schema = batches.schema.insert(1, pa.field("split", pa.string()))
    order = [pq.SortingColumn(schema.get_field_index(name)) for name in ("model_id", "sample_id")]
    with parquet_output(partition / "data.parquet", schema, sorting_columns=order) as writer:
        for batch in batches:
            splits = arrow.from_codes(codes[arrow.to_numpy(pa.chunked_array([batch["sample_id"]]))], SPLIT_NAMES)
            writer.write_batch(batch.add_column(1, "split", splits), row_group_size=_ROW_GROUP)
            advance(len(batch) // max(1, view.shape[1]))
