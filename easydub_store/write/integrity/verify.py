"""`verify`: every file against its checksum, the tables against the manifest, and the values against a source."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.errors import REPAIR, DamageError, StoreError
from easydub_store._base.notices import warn
from easydub_store._base.wording import plural, some
from easydub_store.sources.tree.folders import Tree
from easydub_store.sources.tree.reader import TreeReader
from easydub_store.storage import log
from easydub_store.storage.backends import Location
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.log_files import manifest_path
from easydub_store.storage.manifest import Segment
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.tables import PAGE, SEQUENCES
from easydub_store.write.history import TrainedModels, additions
from easydub_store.write.integrity import damage
from easydub_store.write.integrity.against import compare_with
from easydub_store.write.integrity.damage import File


def open_source(backend: Backend, layout: Location | None, dataset: str | None) -> Snapshot | Tree:
    if source := Snapshot.open(backend) or Tree.find(backend, layout, dataset):
        return source
    raise StoreError(
        f"{backend.where()} is neither a store nor a tree in a known layout. Check the path, or use `layout=`."
    )


def verify(snapshot: Snapshot, source: Snapshot | Tree | None) -> pa.Table:
    files = _check_files(snapshot)
    catalog = TreeReader(source, spare_labels=snapshot.labels()) if isinstance(source, Tree) else source
    return arrow.one_row_of_counts(
        version=snapshot.version,
        n_files=len(files),
        n_bytes=sum(file.content.size for file in files),
        n_values_compared=_check_values(snapshot, catalog) if catalog else 0,
    )


def _check_files(opened: Snapshot) -> list[File]:
    """Damage to this version is an error. Damage that only older ones suffer is a warning."""
    backend = opened.backend.uncached()
    snapshot = Snapshot.open(backend, opened.version)
    if snapshot is None:
        raise StoreError(f"{opened.where} is no longer a store. Check that it was not moved or deleted.")
    files = damage.table_files(snapshot.manifest) + damage.files_of_segments(backend, snapshot.manifest.segments)
    files += damage.log_pages(snapshot.manifest.entry)
    contradictions, unreadable = list(_lost_latest(backend)), []
    try:
        files += damage.checkpoints(backend, snapshot.models.values())
        contradictions += _contradictions(snapshot)
    except DamageError as error:
        unreadable.append(error)
    faults = damage.find_faults(backend, files)
    damage.forget_cached(opened.backend, faults)
    named = {fault.error.where for fault in faults}
    contradictions += [f"{error.where} {error.cause}." for error in unreadable if error.where not in named]
    if lines := [*map(str, faults), *contradictions]:
        raise StoreError(_report(f"{snapshot.where} has {plural(len(lines), 'fault')}:", lines, REPAIR))
    _check_history(snapshot, {file.path for file in files})
    return files


def _check_values(snapshot: Snapshot, source: Catalog) -> int:
    """Returns the number of values compared."""
    found = compare_with(snapshot.uncached(), source)
    if found.faults:
        heading = f"{snapshot.where} is intact, but does not match {source.where}:"
        raise StoreError(_report(heading, found.faults, "If the source is the right one, make a new store from it."))
    if not found.n_values:
        raise StoreError(f"{snapshot.where} and {source.where} have no model in common. Name the store's own source.")
    if found.only_in_store:
        warn(f"Not compared, since {source.where} lacks them: {'; '.join(found.only_in_store)}.")
    if found.only_in_source:
        warn(f"{source.where} also has models that the store lacks: {'; '.join(found.only_in_source)}.")
    return found.n_values


def _report(heading: str, lines: list[str], fix: str) -> str:
    return "\n".join([heading, *(f"  {line}" for line in lines), fix])


def _lost_latest(backend: Backend) -> Iterator[str]:
    """With its manifest and the hint both gone, a store would quietly open at the version before."""
    with suppress(DamageError):
        if (spare := damage.read_spare(backend)) and log.read_entry(backend, spare[0]) is None:
            yield f"{backend.where(manifest_path(spare[0]))} is missing, and with it the latest change."


def _contradictions(snapshot: Snapshot) -> Iterator[str]:
    def fault(name: str, cause: str) -> str:
        table = snapshot.manifest.tables.get(name)
        return f"{snapshot.backend.where(table.path if table else 'tables')} {cause}."

    stored = {(s.key, model) for s in snapshot.manifest.segments for model in s.model_ids}
    if snapshot.models.keys() != stored:
        yield fault("models", "lists other models than the segments hold")
    dataset, samples = snapshot.dataset, snapshot.sample_table("samples")
    if samples is not None and not np.array_equal(arrow.to_numpy(samples["sample_id"]), np.arange(dataset.n_samples)):
        yield fault("samples", "does not list the samples in order")
    if not _labels_fit(snapshot):
        yield fault("samples", "has labels that do not fit the manifest")
    if dataset.n_sequences and snapshot.samples.offsets[-1] != dataset.n_samples:
        yield fault(SEQUENCES, "has lengths that do not add up to the samples")
    for key in snapshot.ensembles():
        if lacking := set(snapshot.model_ids(key, "logits").tolist()) - set(snapshot.model_ids(key).tolist()):
            yield f"{snapshot.where} has logits but no margins for {key}, models {some(sorted(lacking))}."
    for number in snapshot.forget_set_numbers():
        snapshot.all_forget_indices.read(number)  # which checks it against the manifest


def _labels_fit(snapshot: Snapshot) -> bool:
    dataset, n_labelled, highest = snapshot.dataset, 0, -1
    has_labels = any(name == "samples" or name.startswith("label/") for name in snapshot.manifest.tables)
    for ids in snapshot.runs(None, None).blocks(PAGE) if has_labels else ():
        labels = snapshot.samples.labels(ids)
        n_labelled, highest = n_labelled + int((labels >= 0).sum()), max(highest, labels.max())
    return n_labelled == dataset.n_labelled and not (dataset.n_classes and highest >= dataset.n_classes)


def _check_history(snapshot: Snapshot, checked: set[str]) -> None:
    backend, lines = snapshot.backend, []
    files: dict[str, File] = {}
    segments: dict[str, Segment] = {}
    live, trained = {segment.id for segment in snapshot.manifest.segments}, TrainedModels(backend)
    for found in additions(backend, range(1, snapshot.version)):
        if isinstance(found, DamageError):
            lines.append(f"{found.where} {found.cause}.")
            continue
        entry, records = found
        gone = [segment for segment in records.segments if segment.id not in live]
        segments |= {segment.id: segment for segment in gone}
        files |= {file.path: file for file in damage.table_files(records) + damage.log_pages(entry)}
        if any(segment.origin == "trained" for segment in gone):
            with suppress(StoreError):  # a damaged table is reported as a file
                files |= {file.path: file for file in damage.checkpoints(backend, trained.new_in(entry, records))}
    older = [file for file in files.values() if file.path not in checked]
    lines += map(str, damage.find_faults(backend, older + damage.files_of_segments(backend, segments.values())))
    if lines:
        heading = f"Version {snapshot.version} is intact, but older ones are not:"
        warn(_report(heading, lines, "Restore those files, or give the old versions up with `compact(prune=True)`."))
    if damaged := damage.damaged_companions(backend):
        warn(f"{some(map(backend.where, damaged))} cannot be read. No data is affected, and the next change mends it.")
