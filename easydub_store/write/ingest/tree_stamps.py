"""The record of what a raw tree's folders held when its cached store was made from them.

Labels, the number of classes and a forget set's order each come from several files, or from a file's absence. So the
record covers every folder that was listed, and any change in one of them gives the store up.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from easydub_store._base.threads import run_threads
from easydub_store.storage.backends.base import Backend


class TreeStamps(msgspec.Struct):
    build: str = msgspec.field(default_factory=lambda: os.urandom(8).hex())  # tells a store from its rebuilt successor
    folders: dict[str, str] = msgspec.field(default_factory=dict)

    @staticmethod
    def load(file: Path) -> "TreeStamps | None":
        with suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(file.read_bytes(), type=TreeStamps)
        return None

    def holds_for(self, tree: Backend) -> bool:
        digests = run_threads(lambda folder: _digest(tree, folder), self.folders, tree.n_connections)
        return digests == list(self.folders.values())

    def save(self, file: Path, tree: Backend) -> None:
        """With every folder that has been listed since."""
        self.folders |= {folder: _digest(tree, folder) for folder in list(tree.listings)}
        file.write_bytes(msgspec.json.encode(self))


def _digest(tree: Backend, folder: str) -> str:
    """Layouts match no hidden name. A subfolder counts by its name, since it has a digest of its own if it matters."""
    entries = [entry for entry in tree.source_entries(folder) if not entry.name.startswith(".")]
    stamps = sorted((entry.name, "" if entry.is_folder else entry.stamp) for entry in entries)
    return hashlib.sha256(json.dumps(stamps).encode()).hexdigest()
