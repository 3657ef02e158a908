"""A store's versions: what each changed, their tags, and the records that each brought."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
from msgspec.structs import asdict

from easydub_store._base import arrow
from easydub_store._base.limits import MAX_NAME_LENGTH
from easydub_store._base.messages import DamageError, StoreError, plural, some
from easydub_store._base.threads import map_threads
from easydub_store.storage import log
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.changes import as_whole_entry
from easydub_store.storage.files import checkpoint_files
from easydub_store.storage.keys import EnsembleKey, ModelRow
from easydub_store.storage.manifest import LogEntry, Manifest, Tombstone, model_ids_in
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.transaction import Transaction, latest_for_reading, update

_COLUMNS = {"version": "int64", "created": "string", "operation": "string", "changed": "string", "tags": "string"}


def history(snapshot: Snapshot) -> pa.Table:
    """A row for each version of the store that no prune has taken, with what changed since the row before."""
    backend = snapshot.backend
    latest = latest_for_reading(snapshot).manifest
    versions = [version for version in range(1, latest.version + 1) if latest.keeps(version)]
    rows: list[dict[str, Any]] = []
    before = None
    for version, entry in zip(versions, entries(backend, versions), strict=True):
        row = {"version": version, "tags": ", ".join(name for name, each in latest.tags.items() if each == version)}
        try:
            if isinstance(entry, DamageError):
                raise entry
            manifest = log.with_pages(backend, entry, before)
        except DamageError as error:
            rows.append(row | {"changed": f"cannot be read: {error.where} {error.cause}"})
            continue
        if isinstance(manifest, Manifest):
            row |= {"created": manifest.entry.created, "operation": manifest.entry.operation}
            rows.append(row | {"changed": "; ".join(_changes(before, manifest))})
            before = manifest
    return arrow.from_rows(rows, pa.schema(_COLUMNS))


def tags_of(snapshot: Snapshot) -> dict[str, int]:
    """The store's tags as they are now, with the version that each names."""
    return latest_for_reading(snapshot).manifest.tags


def set_tag(base: Snapshot, name: str, version: int) -> Snapshot:
    """Name a version, in a commit of its own, which races with any prune that would give the version up."""
    is_text = isinstance(name, str) and name.isprintable() and name == name.strip()
    if not is_text or not 0 < len(name) <= MAX_NAME_LENGTH or _is_number(name):
        raise StoreError(
            f"{str(name)[:80]!r} cannot be a tag. Use 1 to {MAX_NAME_LENGTH} printable characters with no space at "
            "either end, other than a whole number, which would mean that version."
        )

    def change(transaction: Transaction) -> None:
        if (named := transaction.manifest.tags.get(name, version)) != version:
            raise StoreError(
                f"The tag {name!r} of {base.where} already names version {named}. Choose another name, or first "
                "delete it with `tag(delete=True)`."
            )
        if not transaction.manifest.keeps(version) or log.tombstone_of(base.backend, version):
            raise StoreError(f"Version {version} of {base.where} was pruned, so it cannot be tagged.")
        transaction.tag(name, version)

    return update(base, "tag", change)[0]


def delete_tag(base: Snapshot, name: str) -> Snapshot:
    """Take a tag away, so that the next prune may free its version."""

    def change(transaction: Transaction) -> None:
        transaction.base.tagged(name)  # which refuses an unknown one
        transaction.set(tags={other: version for other, version in transaction.manifest.tags.items() if other != name})

    return update(base, "tag", change)[0]


def _is_number(text: str) -> bool:
    with suppress(ValueError):
        int(text)
        return True
    return False


def _changes(old: Manifest | None, new: Manifest) -> list[str]:
    """What a version changed, in a few phrases. Without `old` it is all that the version holds."""
    phrases = [] if old else [f"{new.dataset.name}, with {plural(new.dataset.n_samples, 'sample')}"]
    old = old or Manifest(new.dataset)
    numbers = [record.number for record in new.forget_sets if record not in old.forget_sets]
    if numbers:
        phrases.append(f"added forget set{'s' if len(numbers) > 1 else ''} {some(numbers)}")
    phrases += [f"{verb} {some(what, 3)}" for verb, what in _ensemble_changes(old, new).items() if what]
    names = [name for name, table in new.tables.items() if old.tables.get(name) != table]
    columns = dict.fromkeys(name.split("/", 2)[2] for name in names if name.startswith("annotation/"))
    if columns:
        phrases.append(f"annotated {some(columns)}")
    if new.dataset.n_labelled != old.dataset.n_labelled:
        phrases.append("set labels")
    if new.dataset.recipe != old.dataset.recipe:
        phrases.append("recorded the recipe")
    phrases += [f"deleted the tag {name}" for name in old.tags if name not in new.tags]
    phrases += [f"tagged version {version} as {name}" for name, version in new.tags.items() if name not in old.tags]
    if new.last_prune == new.version:
        phrases.append("freed old versions and unused files")
    if not phrases and (n_before := len(old.segments)) > len(new.segments):
        phrases.append(f"merged {n_before:,} segments into {len(new.segments):,}")
    return phrases or ["only how it is stored"]


def _ensemble_changes(old: Manifest, new: Manifest) -> dict[str, list[str]]:
    """The ensembles that changed, under the verb for each kind of change."""
    found: dict[str, list[str]] = {"added": [], "added logits to": [], "replaced": [], "renamed": [], "removed": []}
    before, after = old.ensembles, new.ensembles
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    methods = {segment.id: key.method for key in keys for segment in before.get(key, ())}
    renamed = {methods[each.id]: key.method for key in keys for each in after.get(key, ()) if each.id in methods}
    renamed = {was: name for was, name in renamed.items() if was != name}
    found["renamed"] = [f"{was} to {name}" for was, name in renamed.items()]
    removals = [removal for removal in new.removals if removal.version > old.version]
    is_one_add = new.entry.operation == "add" and new.version == old.version + 1
    for key in sorted(keys, key=EnsembleKey.order):
        if key.method in renamed or key.method in renamed.values():
            continue
        had, has = model_ids_in(before.get(key, ())), model_ids_in(after.get(key, ()))
        is_recorded = had and has and any(removal.covers(key) for removal in removals)
        if is_recorded or (is_one_add and had == has):  # release 0.1 recorded no removals
            found["replaced"].append(f"{key} with {plural(len(has), 'model')}")
        elif has - had:
            found["added"].append(f"{plural(len(has - had), 'model')} to {key}")
        elif had - has:
            found["removed"].append(f"{plural(len(had - has), 'model')} of {key}")
        elif len(after[key]) > len(before[key]):
            found["added logits to"].append(str(key))
    return found


def entries(backend: Backend, versions: Iterable[int]) -> Iterator[LogEntry | Tombstone | DamageError]:
    """Yield each version's entry or tombstone, or the error that says why it cannot be read."""

    def read(version: int) -> LogEntry | Tombstone | DamageError:
        try:
            entry = log.read_entry(backend, version)
        except DamageError as error:
            return error
        return entry or DamageError(backend.where(log.manifest_path(version)), "is missing")

    return map_threads(read, versions, backend.n_connections)


def additions(backend: Backend, versions: Iterable[int]) -> Iterator[LogEntry | DamageError]:
    """Each unpruned version's entry, oldest first, with at least the records that the one before lacks.

    An entry's own changes are enough, but for the first and for one after a gap, so the time is linear.
    """
    known = 0
    for entry in entries(backend, versions):
        if isinstance(entry, LogEntry) and entry.pages and entry.version != known + 1:
            try:
                whole = log.with_pages(backend, entry)
                entry = whole if isinstance(whole, Tombstone) else as_whole_entry(whole)
            except DamageError as error:
                entry = error
        if isinstance(entry, LogEntry):
            known = entry.version
        if not isinstance(entry, Tombstone):
            yield entry


class TrainedModels:
    """Finds the rows that name checkpoints in a run of `additions`, and reads no table twice."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tables: set[str] = set()

    def new_in(self, entry: LogEntry) -> list[ModelRow]:
        rows = [asdict(row) for row in entry.models]
        if (table := entry.tables.get("models")) and table.id not in self._tables:
            snapshot = Snapshot.open(self._backend, entry.version)
            rows = list(snapshot.models.values()) if snapshot else []
            self._tables.add(table.id)
        return [row for row in rows if checkpoint_files(self._backend, [row])]
