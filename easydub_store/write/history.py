"""A store's earlier versions, newest first."""

from collections.abc import Iterator

from easydub_store._base.errors import DamageError
from easydub_store._base.threads import map_threads
from easydub_store.storage import log
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.manifest import Manifest, Tombstone

Record = Manifest | Tombstone | DamageError


def records(backend: Backend, versions: range) -> Iterator[tuple[int, Record]]:
    """What stands under each number, or why it cannot be read."""

    def read(version: int) -> tuple[int, Record]:
        try:
            record = log.read_record(backend, version)
        except DamageError as error:
            return version, error
        return version, record or DamageError(backend.where(log.manifest_path(version)), "is missing")

    return map_threads(read, reversed(versions), backend.n_connections)
