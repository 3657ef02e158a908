"""A store's earlier versions, in time that grows with their number and not with its square."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import asdict

from easydub_store._base.errors import DamageError
from easydub_store._base.threads import map_threads
from easydub_store.storage import log
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.inventory import checkpoint_files
from easydub_store.storage.keys import ModelRow
from easydub_store.storage.log_files import manifest_path
from easydub_store.storage.manifest import LogEntry, Manifest, Tombstone
from easydub_store.storage.snapshot import Snapshot


def entries(backend: Backend, versions: Iterable[int]) -> Iterator[LogEntry | Tombstone | DamageError]:
    """What stands under each number, or why it cannot be read."""

    def read(version: int) -> LogEntry | Tombstone | DamageError:
        try:
            entry = log.read_entry(backend, version)
        except DamageError as error:
            return error
        return entry or DamageError(backend.where(manifest_path(version)), "is missing")

    return map_threads(read, versions, backend.n_connections)


def additions(backend: Backend, versions: range) -> Iterator[tuple[LogEntry, LogEntry | Manifest] | DamageError]:
    """Each version's entry, oldest first, with records of it that include all those that the one before lacks.

    An entry's own changes are enough, but for the first, and for one that follows a gap.
    """
    follows_known = False
    for entry in entries(backend, versions):
        found: LogEntry | Manifest | Tombstone | DamageError | None = entry
        if isinstance(entry, LogEntry) and entry.pages and not follows_known:
            try:
                found = log.read_record(backend, entry.version)
            except DamageError as error:
                found = error
        follows_known = isinstance(found, LogEntry | Manifest)
        if isinstance(found, DamageError):
            yield found
        elif isinstance(found, LogEntry | Manifest):
            yield (found.entry if isinstance(found, Manifest) else found), found


class TrainedModels:
    """Finds the rows that name checkpoints in a run of `additions`, and reads no table twice."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tables: set[str] = set()

    def new_in(self, entry: LogEntry, records: LogEntry | Manifest) -> list[ModelRow]:
        rows = [asdict(row) for row in records.models]
        if (table := records.tables.get("models")) and table.id not in self._tables:
            with suppress(log.PrunedError):  # by another job, just now
                snapshot = Snapshot.open(self._backend, entry.version)
                rows = list(snapshot.models.values()) if snapshot else []
                self._tables.add(table.id)
        return [row for row in rows if checkpoint_files(self._backend, [row])]
