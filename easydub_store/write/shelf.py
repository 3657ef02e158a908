"""A folder on the local disk where one job keeps its finished models until they are committed.

Arrays are appended to one file, and then a line that describes them to another: a file for each model would cost a
quick loop more than its commits do. The job holds a lock, so another can tell when the folder has been abandoned.
"""

import hashlib
import mmap
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote

import google_crc32c
import msgspec
import numpy as np
from filelock import FileLock

from easydub_store.storage.backends.base import Backend
from easydub_store.storage.cache import cache_folder
from easydub_store.storage.manifest import new_id
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.finished import Finished

_TYPES = {"margins": "<f4", "logits": "<f4", "checkpoint": "u1"}
_ALIGNMENT = 64


class _Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    checksum: int


class _Record(msgspec.Struct):
    """Models that are committed together or not at all."""

    version: int
    commit: str  # that version's, which tells the store from another that is later made in its place
    models: list[Finished]  # each with a `_Place` for an array


class Leftovers(NamedTuple):
    models: list[Finished]
    made_for: set[tuple[int, str]]  # versions, with their commits
    n_damaged: int


class _Saved:
    """An array that is mapped only while it is being read, so that any number of them hold no memory."""

    def __init__(self, file: IO[bytes], dtype: str, place: _Place) -> None:
        self._file, self._dtype, self._offset, self.shape = file, dtype, place.offset, place.shape
        self.nbytes = prod(place.shape) * np.dtype(dtype).itemsize

    def __getitem__(self, index: Any) -> Any:
        lead = self._offset % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(self._file.fileno(), lead + self.nbytes, access=mmap.ACCESS_READ, offset=self._offset - lead)
        return np.ndarray(self.shape, self._dtype, mapped, lead)[index]


class Shelf:
    def __init__(self, folder: Path) -> None:
        """Raises OSError if the folder cannot be made, or another job holds it."""
        self.folder, self._values_path, self._records_path = folder, folder / "values", folder / "records.jsonl"
        _make_folder(folder.parent)
        self._lock = FileLock(folder.with_suffix(".lock"), thread_local=False)
        self._lock.acquire(timeout=0)
        self._values: IO[bytes] | None = None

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

    def keep(self, base: Snapshot, models: Sequence[Finished]) -> list[Finished]:
        """Returns the same models, with arrays that are read from the disk."""
        self.folder.mkdir(parents=True, exist_ok=True)
        placed = [self._placed(model) for model in models]
        line = msgspec.json.encode(_Record(base.version, base.manifest.commit, placed), enc_hook=np.generic.item)
        with self._records_path.open("ab") as records:
            records.write(b"\n" + line)  # so that one which was cut short spoils no other
        return [self._opened(model) for model in placed]

    def leftovers(self) -> Leftovers:
        models, made_for, n_damaged = [], set(), 0
        for line in self._records_path.read_bytes().split(b"\n")[1:] if self._records_path.exists() else []:
            try:
                record = msgspec.json.decode(line, type=_Record)
                models += [self._checked(model) for model in record.models]
                made_for.add((record.version, record.commit))
            except (OSError, ValueError, TypeError, msgspec.MsgspecError):
                n_damaged += 1
        return Leftovers(models, made_for, n_damaged)

    def clear(self) -> None:
        self._close_file()
        self._records_path.unlink(missing_ok=True)
        self._values_path.unlink(missing_ok=True)

    def close(self) -> None:
        self._close_file()
        if not self._records_path.exists():
            shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            Path(self._lock.lock_file).unlink()
        self._lock.release()

    def _file(self) -> IO[bytes]:
        """It stays open, so that the job can commit its models even if the folder is deleted."""
        self._values = self._values or self._values_path.open("a+b", buffering=0)
        return self._values

    def _close_file(self) -> None:
        if self._values:
            self._values.close()
            self._values = None

    def _append(self, name: str, values: Any) -> _Place:
        array = np.frombuffer(values, "u1") if name == "checkpoint" else np.ascontiguousarray(values, _TYPES[name])
        file, unwritten = self._file(), array.data.cast("B")
        file.write(bytes(-file.seek(0, os.SEEK_END) % _ALIGNMENT))
        place = _Place(file.tell(), array.shape, _checksum(array))
        while unwritten:
            unwritten = unwritten[file.write(unwritten) :]
        return place

    def _placed(self, model: Finished) -> Finished:
        places: dict[str, Any] = {name: self._append(name, values) for name, values in _arrays(model)}
        return model._replace(**places)

    def _opened(self, placed: Finished) -> Finished:
        saved: dict[str, Any] = {name: _Saved(self._file(), _TYPES[name], place) for name, place in _arrays(placed)}
        return placed._replace(**saved)

    def _checked(self, recorded: Finished) -> Finished:
        places: dict[str, Any] = {name: msgspec.convert(place, _Place) for name, place in _arrays(recorded)}
        model = self._opened(recorded._replace(**places))
        if any(_checksum(values[:]) != places[name].checksum for name, values in _arrays(model)):
            raise ValueError("wrong checksum")
        return model


def set_aside(backend: Backend, models: Sequence[Finished]) -> Path:
    """Saves models that no job may deliver by itself as files that `add` reads, and returns their folder."""
    _make_folder(folder := _shelves_of(backend) / f"{new_id()}.aside")
    counts: Counter[object] = Counter()
    for model in models:
        name, values = ("margins", model.margins) if model.logits is None else ("logits", model.logits)
        epoch = "" if model.key.epoch is None else f"_epoch_{model.key.epoch}"
        own = folder / quote(f"{model.key.method} {model.key.forget_set or ''}".strip(), safe=" =,()")[:200].lstrip(".")
        own.mkdir(exist_ok=True)
        np.save(own / f"{name}_model_{counts[own, epoch]}{epoch}.npy", values[:])
        counts[own, epoch] += 1
    return folder


def _shelves_of(backend: Backend) -> Path:
    place = hashlib.sha256(backend.identity.encode(errors="replace")).hexdigest()[:16]
    return cache_folder() / "outbox" / place


def _make_folder(folder: Path) -> None:
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # it may hold private data
    folder.mkdir(parents=True, exist_ok=True)


def _arrays(model: Finished) -> Iterator[tuple[str, Any]]:
    return ((name, getattr(model, name)) for name in _TYPES if getattr(model, name) is not None)


def _checksum(array: Any) -> int:
    raw = array.reshape(-1).view(np.uint8)
    raw.flags.writeable = False  # as the library demands
    return int(google_crc32c.value(raw))
