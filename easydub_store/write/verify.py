"""Verifying a store: every file against its checksum, the tables against the manifest, the values against a source."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.limits import MAX_MANIFEST_BYTES
from easydub_store._base.messages import (
    REPAIR,
    DamageError,
    StoreError,
    id_ranges,
    itemised,
    plural,
    progress,
    some,
    warn,
)
from easydub_store._base.threads import run_threads
from easydub_store.sources.tree.catalog import RawTree
from easydub_store.sources.tree.listing import Tree
from easydub_store.storage import files, log
from easydub_store.storage.backends import Location
from easydub_store.storage.backends.base import Backend, Listed, MissingError
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.files import FILES_AT_ONCE, HINT, SPARE
from easydub_store.storage.keys import ModelRow, key_of
from easydub_store.storage.manifest import Changes, Content, LogEntry, Manifest, Segment
from easydub_store.storage.reader import Shard, drop_cached
from easydub_store.storage.shards import damaged_rows
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.tables import SEQUENCES
from easydub_store.write.compare import compare_everything, models_only_in
from easydub_store.write.history import TrainedModels, additions


class File(NamedTuple):
    """One of a store's files as its manifest records it, and what it holds, in words."""

    path: str
    content: Content
    holds: str
    shard_of: Shard | None = None


class Fault(NamedTuple):
    file: File
    error: DamageError
    affects: str

    def __str__(self) -> str:
        return f"{_line(self.error)} It affects {self.affects}."


def open_source(backend: Backend, layout: Location | None, dataset: str | None) -> Snapshot | Tree:
    if source := Snapshot.open(backend) or Tree.find(backend, layout, dataset):
        return source
    raise StoreError(
        f"{backend.where()} is neither a store nor a tree in a known layout. Check the path, or use `layout=`."
    )


def verify(snapshot: Snapshot, source: Snapshot | Tree | None) -> pa.Table:
    sizes = [file.content.size for file in _check_files(snapshot)]
    catalog = RawTree(source, spare_labels=snapshot.labels()) if isinstance(source, Tree) else source
    n_values = _check_values(snapshot.uncached(), catalog) if catalog else 0
    return arrow.one_row_of_counts(
        version=snapshot.version, n_files=len(sizes), n_bytes=sum(sizes), n_values_compared=n_values
    )


def _check_files(opened: Snapshot) -> list[File]:
    """Check a version's files, and return them. Damage to it is an error, and damage to older ones only a warning."""
    backend = opened.backend.uncached()
    snapshot = Snapshot.open(backend, opened.version)
    if snapshot is None:
        raise StoreError(f"{opened.where} is no longer a store. Check that it was not moved or deleted.")
    wanted = table_files(snapshot.manifest) + files_of_segments(backend, snapshot.manifest.segments)
    wanted += log_pages(snapshot.manifest.entry)
    errors = _check_companions(backend)
    try:
        wanted += checkpoints(backend, snapshot.models.values())
        errors += _contradictions(snapshot)
    except DamageError as error:
        errors.append(error)
    faults = find_faults(opened, wanted)
    named = {fault.error.where for fault in faults}
    if lines := [*map(str, faults), *(_line(error) for error in errors if error.where not in named)]:
        raise StoreError(itemised(f"{snapshot.where} has {plural(len(lines), 'fault')}:", lines, REPAIR))
    _check_history(snapshot, {file.path for file in wanted})
    return wanted


def _check_values(snapshot: Snapshot, source: Catalog) -> int:
    """Compare every value with the source's, and return their number."""
    faults, n_values = compare_everything(snapshot, source)
    if faults:
        heading = f"{snapshot.where} is intact, but does not match {source.where}:"
        raise StoreError(itemised(heading, faults, "If the source is the right one, make a new store from it."))
    if not n_values:
        raise StoreError(f"{snapshot.where} and {source.where} have no model in common. Name the store's own source.")
    if models := models_only_in(snapshot, source):
        warn(f"Not compared, since {source.where} lacks them: {models}.")
    if models := models_only_in(source, snapshot):
        warn(f"{source.where} also has models that the store lacks: {models}.")
    return n_values


def _line(error: DamageError) -> str:
    return f"{error.where} {error.cause}."


def _check_companions(backend: Backend) -> list[DamageError]:
    """Warn if the hint or the spare is unreadable, and report a lost latest entry, which only the spare shows."""
    damaged = []
    latest = 0
    with suppress(MissingError):
        if not log.read_hint(backend)[0]:
            backend.read(HINT, range(1))
            damaged.append(HINT)
    try:
        latest, _ = read_spare(backend)
    except StoreError:
        damaged.append(SPARE)
    if damaged:
        warn(f"{some(map(backend.where, damaged))} cannot be read. No data is affected, and the next change mends it.")
    if latest and log.read_version(backend, latest) is None:
        return [DamageError(backend.where(log.manifest_path(latest)), "is missing, and with it the latest change")]
    return []


def _contradictions(snapshot: Snapshot) -> Iterator[DamageError]:
    """Yield an error for each way in which intact tables disagree with the manifest."""

    def fault(name: str, cause: str) -> DamageError:
        table = snapshot.manifest.tables.get(name)
        return DamageError(snapshot.backend.where(table.path if table else "tables"), cause)

    stored = {(s.key, model) for s in snapshot.manifest.segments for model in s.model_ids}
    if snapshot.models.keys() != stored:
        yield fault("models", "lists other models than the segments hold")
    dataset = snapshot.dataset
    samples = snapshot.sample_table("samples")
    if samples is not None and not np.array_equal(arrow.to_numpy(samples["sample_id"]), np.arange(dataset.n_samples)):
        yield fault("samples", "does not list the samples in order")
    if not _labels_fit(snapshot):
        yield fault("samples", "has labels that do not fit the manifest")
    if dataset.n_sequences and snapshot.samples.offsets[-1] != dataset.n_samples:
        yield fault(SEQUENCES, "has lengths that do not add up to the samples")
    for key in snapshot.ensembles():
        if lacking := set(snapshot.model_ids(key, "logits").tolist()) - set(snapshot.model_ids(key).tolist()):
            yield DamageError(snapshot.where, f"has logits but no margins for {key}, models {some(sorted(lacking))}")
    for number in snapshot.forget_set_numbers():
        snapshot.stored_indices(number)  # which checks it against the manifest


def _labels_fit(snapshot: Snapshot) -> bool:
    dataset = snapshot.dataset
    n_labelled = 0
    highest = -1
    has_labels = any(name == "samples" or name.startswith("label/") for name in snapshot.manifest.tables)
    if has_labels:
        for ids in snapshot.runs(None, None).blocks():
            labels = snapshot.samples.labels(ids)
            n_labelled += int((labels >= 0).sum())
            highest = max(highest, labels.max())
    return n_labelled == dataset.n_labelled and not (dataset.n_classes and highest >= dataset.n_classes)


def _check_history(snapshot: Snapshot, checked: set[str]) -> None:
    backend = snapshot.backend
    lines = []
    older: dict[str, File] = {}
    segments: dict[str, Segment] = {}
    live = {segment.id for segment in snapshot.manifest.segments}
    trained = TrainedModels(backend)
    for entry in additions(backend, filter(snapshot.manifest.keeps, range(1, snapshot.version))):
        if isinstance(entry, DamageError):
            lines.append(_line(entry))
            continue
        gone = [segment for segment in entry.segments if segment.id not in live]
        segments |= {segment.id: segment for segment in gone}
        older |= {file.path: file for file in table_files(entry) + log_pages(entry)}
        if any(segment.origin == "trained" for segment in gone):
            with suppress(StoreError):  # a damaged table is reported as a file
                older |= {file.path: file for file in checkpoints(backend, trained.new_in(entry))}
    unchecked = [file for file in older.values() if file.path not in checked]
    lines += map(str, find_faults(snapshot, unchecked + files_of_segments(backend, segments.values())))
    if lines:
        heading = f"Version {snapshot.version} is intact, but older ones are not:"
        fix = "Restore those files, or give up the old versions that have no tag with `compact(prune=True)`."
        warn(itemised(heading, lines, fix))


def table_files(manifest: Manifest | Changes) -> list[File]:
    return [File(table.path, table.content, f"the {name} table") for name, table in manifest.tables.items()]


def log_pages(entry: LogEntry) -> list[File]:
    holds = "one of two copies of a page of the log, which `compact` writes anew"
    return [File(path, content, holds) for path, content in files.page_files(entry).items()]


def checkpoints(backend: Backend, models: Iterable[ModelRow]) -> list[File]:
    return [
        File(path, content, f"the checkpoint of {key_of(row)}, model {row['model_id']}")
        for row in models
        for path, content in files.checkpoint_files(backend, [row]).items()
    ]


def files_of_segments(backend: Backend, segments: Iterable[Segment]) -> list[File]:
    def files_of(segment: Segment) -> list[File]:
        listed = {f"{segment.folder}/zarr.json": segment.metadata}
        with suppress(DamageError):  # which the check of zarr.json itself then reports
            listed = files.small_files(backend, segment)
        holds = f"{segment.key}, models {id_ranges(segment.model_ids)}, as zarr reads them"
        return [File(path, content, holds) for path, content in listed.items()] + [
            File(segment.shard_path(name, shard), content, f"{name} of {segment.key}", Shard(segment, name, shard))
            for name, array in segment.arrays.items()
            for shard, content in enumerate(array.shards)
        ]

    return list(chain(*run_threads(files_of, segments, backend.n_connections)))


def find_faults(store: Snapshot, wanted: list[File], listing: dict[str, Listed] | None = None) -> list[Fault]:
    """Find the files that are not as recorded. Each is read, past the cache, unless `listing` has its checksum."""
    backend = store.backend

    def check(file: File) -> Fault | None:
        try:
            if listing is None or not files.is_intact(backend, file.path, file.content, listing.get(file.path)):
                files.read_checked(backend, file.path, file.content, cached=False)
        except DamageError as error:
            if file.shard_of:
                drop_cached(backend, file.shard_of)  # whatever was cached while it passed for sound
            return Fault(file, error, _affected(backend, file))
        finally:
            advance(1)
        return None

    with progress("Checking files", len(wanted)) as advance:
        faults = [fault for fault in run_threads(check, wanted, FILES_AT_ONCE) if fault]
    if faults and log.tombstone_of(backend.uncached(), store.version):
        raise log.PrunedError(f"Version {store.version} of {store.where} was pruned meanwhile. Open the store again.")
    return faults


def _affected(backend: Backend, file: File) -> str:
    if file.shard_of is None:
        return file.holds
    segment, name, shard = file.shard_of
    array = segment.arrays[name]
    data = b""
    with suppress(StoreError):
        data = backend.read(file.path, range(file.content.size))
    rows = damaged_rows(array, shard, data) or array.rows_of(shard)  # if only its index is hit, zarr can read none
    return f"{file.holds}, models {id_ranges(segment.model_ids[row] for row in rows)}"


def read_spare(backend: Backend) -> tuple[int, bytes]:
    """Return the version of the spare entry, or 0 if there is none, and its bytes."""
    data = backend.read_or_none(SPARE, MAX_MANIFEST_BYTES)
    return (0, b"") if data is None else (log.decode(data, backend.where(SPARE)).version, data)
