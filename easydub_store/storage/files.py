"""Small files read whole and checked against the manifest, and the error for any that fail."""

from easydub_store.errors import StoreError
from easydub_store.storage.backends.base import Backend, MissingError
from easydub_store.storage.manifest import Content


class DamageError(StoreError):
    def __init__(self, where: str, cause: str) -> None:
        super().__init__(where, cause)
        self.where, self.cause = where, cause

    def __str__(self) -> str:
        return f"{self.where} {self.cause}. Restore the file, or `copy` over it from a good copy of the store."


def read_checked(backend: Backend, path: str, content: Content, cached: bool = True) -> bytes:
    if cached and (known := backend.cache.get(content.sha256)) is not None:
        return known
    try:
        data = backend.read(path)
    except MissingError:
        raise DamageError(backend.where(path), "is missing") from None
    if len(data) != content.size:
        raise DamageError(backend.where(path), f"is damaged: it has {len(data):,} bytes, not {content.size:,}")
    if Content.of(data) != content:
        raise DamageError(backend.where(path), "is damaged: its checksum is wrong")
    if cached:
        backend.cache.put(content.sha256, data)
    return data
