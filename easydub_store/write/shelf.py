"""A folder on the local disk where one job keeps its finished models until they are committed.

Values are plain .npy files. The job holds a lock on its folder, so another can tell when it has been abandoned.
"""

import hashlib
import mmap
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import msgspec
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from easydub_store.storage.backends.base import Backend
from easydub_store.storage.cache import cache_folder
from easydub_store.storage.manifest import new_id
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.finished import Finished

_ARRAYS = ("margins", "logits", "checkpoint")


class _Record(msgspec.Struct):
    """`version` and `commit` tell the store from another that is later made in its place."""

    version: int
    commit: str
    models: list[Finished]  # each with a checksum in an array's place


class Parcel(NamedTuple):
    """Models that must be committed together. `record` is None where they are only in memory."""

    record: Path | None
    models: Sequence[Finished]

    def drop(self) -> None:
        if self.record:
            self.record.unlink(missing_ok=True)
            for number, model in enumerate(self.models):
                for name, _ in _arrays(model):
                    _array_path(self.record, number, name).unlink(missing_ok=True)


class _Saved:
    """An array that is mapped only while it is being read, so that thousands hold no memory and no open files."""

    def __init__(self, path: Path, values: NDArray[Any]) -> None:
        """`values` are those that the file ends with."""
        self._path, self._dtype = path, values.dtype
        self.shape, self.nbytes = values.shape, values.nbytes
        raw = values.reshape(-1).view(np.uint8)
        raw.flags.writeable = False
        self.checksum = google_crc32c.value(raw)

    def __getitem__(self, index: Any) -> Any:
        with self._path.open("rb", buffering=0) as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.shape, self._dtype, mapped, len(mapped) - self.nbytes)[index]


def _shelves_of(backend: Backend) -> Path:
    place = hashlib.sha256(backend.identity.encode(errors="replace")).hexdigest()[:16]
    return cache_folder() / "outbox" / place


class Shelf:
    def __init__(self, folder: Path) -> None:
        """Raises OSError if the folder cannot be made, or another job holds it."""
        self.folder = folder
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # it may hold private data
        folder.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder.with_suffix(".lock"), thread_local=False)
        self._lock.acquire(timeout=0)
        self._n_kept = 0

    @staticmethod
    def new(backend: Backend) -> "Shelf":
        return Shelf(_shelves_of(backend) / f"{new_id()}.models")

    @staticmethod
    def abandoned(backend: Backend) -> Iterator["Shelf"]:
        for folder in sorted(_shelves_of(backend).glob("*.models")):
            try:
                shelf = Shelf(folder)
            except OSError:
                continue
            yield shelf

    def keep(self, base: Snapshot, models: Sequence[Finished]) -> Parcel:
        """The record comes last, so a parcel that was cut short is never delivered."""
        self.folder.mkdir(parents=True, exist_ok=True)
        record = self.folder / f"{self._n_kept:08d}.json"
        self._n_kept += 1
        saved = [model._replace(**_save_arrays(record, number, model)) for number, model in enumerate(models)]
        summaries = [model._replace(**{name: each.checksum for name, each in _arrays(model)}) for model in saved]
        record.write_bytes(msgspec.json.encode(_Record(base.version, base.manifest.commit, summaries), enc_hook=_plain))
        return Parcel(record, saved)

    def contents(self) -> tuple[list[Parcel], set[tuple[int, str]], bool]:
        """What an earlier job left; the versions and commits that it was made for; and whether more is damaged."""
        parcels, versions, is_damaged = [], set(), False
        for path in sorted(self.folder.glob("*.json")):
            try:
                record = msgspec.json.decode(path.read_bytes(), type=_Record)
                parcels.append(Parcel(path, [_load(path, number, model) for number, model in enumerate(record.models)]))
                versions.add((record.version, record.commit))
            except (OSError, ValueError, EOFError, msgspec.MsgspecError):
                is_damaged = True
        return parcels, versions, is_damaged

    def set_aside(self) -> None:
        """The files stay for the user, but no job will deliver them."""
        self.folder = self.folder.rename(self.folder.with_suffix(".aside"))

    def release(self) -> None:
        if not any(self.folder.glob("*.json")):
            shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            Path(self._lock.lock_file).unlink()
        self._lock.release()


def _arrays(model: Finished) -> Iterator[tuple[str, Any]]:
    return ((name, getattr(model, name)) for name in _ARRAYS if getattr(model, name) is not None)


def _array_path(record: Path, number: int, name: str) -> Path:
    return record.with_name(f"{record.stem}-{number}.{name}.npy")


def _save_arrays(record: Path, number: int, model: Finished) -> dict[str, Any]:
    saved = {}
    for name, values in _arrays(model):
        array = np.frombuffer(values, np.uint8) if name == "checkpoint" else np.ascontiguousarray(values, np.float32)
        np.save(path := _array_path(record, number, name), array)
        saved[name] = _Saved(path, array)
    return saved


def _load(record: Path, number: int, summary: Finished) -> Finished:
    paths = {name: _array_path(record, number, name) for name, _ in _arrays(summary)}
    arrays: dict[str, Any] = {name: _Saved(path, np.load(path, mmap_mode="r")) for name, path in paths.items()}
    if any(arrays[name].checksum != checksum for name, checksum in _arrays(summary)):
        raise ValueError("wrong checksum")
    return summary._replace(**arrays)


def _plain(number: Any) -> Any:
    return number.item()
