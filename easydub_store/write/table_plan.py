"""Which tables a commit writes, so that none is written again and again as the store grows."""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from easydub_store._base.arrays import Ints
from easydub_store.storage.manifest import Manifest
from easydub_store.storage.manifest_checks import (
    SPARE_MODEL_ROWS,
    forget_set_table,
    held_models,
    most_model_rows,
    shared_forget_sets,
)

if TYPE_CHECKING:
    import pyarrow as pa

# Small forget sets share a table, which is one request. It takes more of them only while it is cheap to write again.
_MOST_SHARED_ROWS = 2**18
_OPEN_ROWS, _OPEN_SETS = 2**14, 64


def is_models_table_stale(manifest: Manifest) -> bool:
    """Whether the models have doubled or halved since it was written."""
    n_rows = _n_model_rows(manifest) or 0
    return len(manifest.models) > max(SPARE_MODEL_ROWS, n_rows) or n_rows > most_model_rows(manifest)


def is_models_table_exact(manifest: Manifest) -> bool:
    return not manifest.models and _n_model_rows(manifest) == len(held_models(manifest))


def _n_model_rows(manifest: Manifest) -> int | None:
    return manifest.tables["models"].n_rows if "models" in manifest.tables else 0


def forget_set_tables(
    old: Manifest, new: Manifest, changed: Collection[int], indices: Mapping[int, Ints]
) -> Iterator[tuple[str, "pa.Table"]]:
    """What must be written for the sets that are new, or in a new order, by name."""
    from easydub_store.storage import tables

    shared = {record.number for record in shared_forget_sets(old)}
    known, n_rows = {record.number for record in old.forget_sets}, sum(r.size for r in shared_forget_sets(old))
    is_open = n_rows <= _OPEN_ROWS and len(shared) < _OPEN_SETS
    for record in new.forget_sets:
        if record.number not in known and is_open and n_rows + record.size <= _MOST_SHARED_ROWS:
            shared.add(record.number)
            n_rows += record.size
        elif record.number in changed and record.number not in shared:
            yield forget_set_table(record.number), own_table(indices[record.number])
    if not shared.isdisjoint(changed):
        yield "forget_sets", tables.forget_sets_table([r for r in new.forget_sets if r.number in shared], indices)


def own_table(indices: Ints) -> "pa.Table":
    import pyarrow as pa

    from easydub_store._base import arrow
    from easydub_store.storage.tables import SAMPLE_IDS

    return pa.Table.from_arrays([arrow.from_numpy(indices.astype("int64", copy=False))], schema=SAMPLE_IDS)
