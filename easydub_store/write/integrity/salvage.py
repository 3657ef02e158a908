"""A damaged table made again, from the store's segments, its earlier versions and a source."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import DamageError, StoreError
from easydub_store.storage import tables
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.inventory import forget_ids_in
from easydub_store.storage.keys import EnsembleKey, ModelRow, parse_array_name
from easydub_store.storage.manifest import ForgetSet, LogEntry
from easydub_store.storage.segments import FINGERPRINTED_COLUMNS
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.history import entries

Model = tuple[EnsembleKey, int]


def salvage_forget_sets(store: Snapshot, source: Catalog, lost: list[ForgetSet]) -> dict[int, Ints]:
    """Those that can still be found. A segment's own copy is best, since it fixes the order of its columns."""
    found = dict(_indices_in_segments(store, {record.number for record in lost}))
    for earlier in _earlier(store, "forget_sets"):
        with suppress(StoreError):
            stored = earlier.all_forget_indices
            found = {r.number: stored[r.number] for r in lost if r.number in stored} | found
            break
    for record in lost:
        could_be_theirs = record.origin == "ingested" or not source.is_raw_tree  # a tree's set 11 is not a user's
        if record.number not in found and could_be_theirs and record.number in source.forget_set_numbers():
            found[record.number] = source.forget_indices(record.number)
    return {r.number: found[r.number] for r in lost if len(found.get(r.number, ())) == r.size}


def salvage_labels(store: Snapshot, source: Catalog) -> Ints:
    held = np.full(store.dataset.n_samples, -1)
    for earlier in _earlier(store, "samples"):
        with suppress(StoreError):
            held = earlier.labels()
            break
    fits = source.dataset.n_samples == store.dataset.n_samples
    return np.where(held >= 0, held, source.labels()) if fits else held


def salvage_models(store: Snapshot, source: Catalog) -> tuple[pa.Table, list[Model]]:
    """The stored table, and the models of which no more is known than their ids and origin."""
    earlier, bare = _earlier_rows(store), []
    in_log = {(row.key, row.model_id) for row in store.manifest.models}
    rows: dict[Model, ModelRow] = {}
    for segment in store.manifest.segments:
        for model in ((segment.key, model_id) for model_id in segment.model_ids):
            if model in rows or model in in_log:
                continue
            rows[model] = earlier.get(model) or source.models.get(model, {})
            if rows[model].get("origin") != segment.origin:
                rows[model] = {**segment.key._asdict(), "model_id": model[1], "origin": segment.origin}
                bare.append(model)
    return tables.models_table(list(rows.values())), bare


def _indices_in_segments(store: Snapshot, wanted: set[int]) -> Iterator[tuple[int, Ints]]:
    for segment in store.manifest.segments:
        for number in wanted & {parse_array_name(name)[1] or 0 for name in segment.arrays}:
            with suppress(DamageError):
                yield number, forget_ids_in(store.backend, segment, number)
                wanted.remove(number)


def _earlier(store: Snapshot, name: str) -> Iterator[Snapshot]:
    """The last version of each older file of that table, back as far as the first that cannot be opened."""
    table, first_with = store.manifest.tables.get(name), store.version
    for entry in entries(store.backend, range(store.version - 1, 0, -1)):
        if not isinstance(entry, LogEntry):
            return
        if (listed := entry.tables.get(name)) and listed != table:
            try:
                yield from filter(None, [Snapshot.open(store.backend, first_with - 1)])
            except StoreError:
                return
        if listed:
            table, first_with = listed, entry.version


def _earlier_rows(store: Snapshot) -> dict[Model, ModelRow]:
    for earlier in _earlier(store, "models"):
        with suppress(StoreError):
            kept = {model for key in earlier.ensembles() for model in _unchanged(earlier, store, key)}
            return {model: row for model, row in earlier.models.items() if model in kept}
    return {}


def _unchanged(earlier: Snapshot, store: Snapshot, key: EnsembleKey) -> list[Model]:
    """An ensemble that was replaced has other models under the same ids. One that was merged has the same."""
    shared = np.intersect1d(earlier.model_ids(key), store.model_ids(key))
    if len(shared) and not {s.id for s in earlier.segments(key)} <= {s.id for s in store.segments(key)}:
        if earlier.splits(key) != store.splits(key):
            return []
        probe = store.held(key).ids(0, FINGERPRINTED_COLUMNS)
        shared = shared[np.equal(*(each.read(key, "margins", shared, probe) for each in (earlier, store))).all(axis=1)]
    return [(key, model) for model in shared.tolist()]
