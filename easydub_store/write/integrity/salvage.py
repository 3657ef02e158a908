"""A damaged table made again, from the store's segments, its earlier versions and a source."""

import gzip
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import DamageError, StoreError
from easydub_store.storage import tables
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.files import read_checked
from easydub_store.storage.inventory import small_files
from easydub_store.storage.keys import EnsembleKey, ModelRow, parse_array_name
from easydub_store.storage.manifest import Manifest
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.history import records

Model = tuple[EnsembleKey, int]


def salvage_forget_sets(store: Snapshot, source: Catalog) -> dict[int, Ints]:
    """Those that can still be found. A segment's own copy is best, since it fixes the order of its columns."""
    found = dict(_indices_in_segments(store))
    if earlier := _last_with_intact(store, "forget_sets"):
        found = earlier.all_forget_indices | found
    for record in store.manifest.forget_sets:
        could_be_theirs = record.origin == "ingested" or not source.is_raw_tree  # a tree's set 11 is not a user's
        if record.number not in found and could_be_theirs and record.number in source.forget_set_numbers():
            found[record.number] = source.forget_indices(record.number)
    return {r.number: found[r.number] for r in store.manifest.forget_sets if len(found.get(r.number, ())) == r.size}


def salvage_labels(store: Snapshot, source: Catalog) -> Ints:
    earlier = _last_with_intact(store, "samples")
    held = earlier.labels() if earlier else np.full(store.dataset.n_samples, -1)
    fits = source.dataset.n_samples == store.dataset.n_samples
    return np.where(held >= 0, held, source.labels()) if fits else held


def salvage_models(store: Snapshot, source: Catalog) -> tuple[pa.Table, list[Model]]:
    """The table, and the models of which no more is known than their ids and origin."""
    earlier, bare = _earlier_rows(store), []
    rows: dict[Model, ModelRow] = {}
    for segment in store.manifest.segments:
        for model in ((segment.key, model_id) for model_id in segment.model_ids):
            known = earlier.get(model) or source.models.get(model, {})
            if model not in rows and known.get("origin") != segment.origin:
                known = {**segment.key._asdict(), "model_id": model[1], "origin": segment.origin}
                bare.append(model)
            rows.setdefault(model, known)
    return tables.models_table(list(rows.values())), bare


def _indices_in_segments(store: Snapshot) -> Iterator[tuple[int, Ints]]:
    wanted = set(store.forget_set_numbers())
    for segment in store.manifest.segments:
        for number in wanted & {parse_array_name(name)[1] or 0 for name in segment.arrays}:
            path = f"{segment.folder}/forget_{number}_sample_id/c.0"
            with suppress(DamageError):
                data = read_checked(store.backend, path, small_files(store.backend, segment)[path])
                yield number, np.frombuffer(gzip.decompress(data), "<i4").astype(np.int64)
                wanted.remove(number)


def _earlier(store: Snapshot) -> Iterator[Snapshot]:
    """Back as far as the first version that cannot be opened."""
    for _, record in records(store.backend, range(1, store.version)):
        if not isinstance(record, Manifest):
            return
        yield Snapshot(store.backend, record)


def _has_intact(snapshot: Snapshot, name: str) -> bool:
    with suppress(StoreError):
        return snapshot.table(name) is not None
    return False


def _last_with_intact(store: Snapshot, name: str) -> Snapshot | None:
    return next((earlier for earlier in _earlier(store) if _has_intact(earlier, name)), None)


def _earlier_rows(store: Snapshot) -> dict[Model, ModelRow]:
    """Those of ensembles that have only grown since: one that was replaced has other models under the same ids."""
    newer, replaced = store.manifest, set()
    for earlier in _earlier(store):
        if newer.operation not in ("compact", "repair"):
            kept = {segment.id for segment in newer.segments}
            replaced |= {segment.key for segment in earlier.manifest.segments if segment.id not in kept}
        if _has_intact(earlier, "models"):
            return {model: row for model, row in earlier.models.items() if model[0] not in replaced}
        newer = earlier.manifest
    return {}
