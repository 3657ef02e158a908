"""What a store needs from a place that holds files. Paths are relative, with forward slashes."""

import copy
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self

from easydub_store.errors import StoreError

Data = bytes | memoryview


class MissingError(StoreError):
    """No file is at that path."""


class Entry(NamedTuple):
    name: str
    is_folder: bool
    size: int
    stamp: str  # changes whenever the content does
    modified: float | None = None


class Backend(ABC):
    root: str
    is_local = False
    n_connections = 8

    @abstractmethod
    def where(self, path: str = "") -> str:
        """The path or URL for a message. It never holds a secret."""

    @abstractmethod
    def read(self, path: str, span: range | None = None) -> bytes:
        """The file, or that span of its bytes. A file that ends early gives fewer."""

    @abstractmethod
    def entries(self, folder: str) -> list[Entry]:
        """What a folder holds; nothing, if there is no such folder."""

    @abstractmethod
    def write(self, path: str, data: Data) -> None:
        """Replace a file whole."""

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool:
        """Write a file only if it is absent, atomically and after all earlier writes. False if it was there."""

    @abstractmethod
    def delete(self, paths: Iterable[str]) -> None:
        """Remove files, where they exist."""

    def flush(self) -> None:  # noqa: B027 (most backends hold nothing back)
        """Make earlier writes visible, where they are sent in batches."""

    def read_source(self, path: str, size: int, stamp: str) -> bytes:
        """A listed file of a source tree."""
        return self.read(path)

    def read_or_none(self, path: str) -> bytes | None:
        try:
            return self.read(path)
        except MissingError:
            return None

    def walk(self, folder: str) -> dict[str, Entry]:
        """Every file under a folder, by path."""
        files: dict[str, Entry] = {}
        for entry in self.entries(folder):
            path = posixpath.join(folder, entry.name)
            files |= self.walk(path) if entry.is_folder else {path: entry}
        return files

    def at(self, folder: str) -> Self:
        """The same connection, rooted at a subfolder or at `..`."""
        moved = copy.copy(self)
        moved.root = posixpath.dirname(self.root) if folder == ".." else self.full_path(folder)
        return moved

    def full_path(self, path: str) -> str:
        return posixpath.join(self.root, path) if path else self.root

    def missing(self, path: str) -> MissingError:
        return MissingError(f"{self.where(path)} does not exist.")
