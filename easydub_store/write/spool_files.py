"""The spool's files, in the cache's folder. Each is written whole and then renamed into place.

spool/<id>/store.json    the store that the job belongs to. The job holds <id>.lock while it runs
spool/<id>/<n>.models    a line of JSON, and then the arrays that it describes
spool/<id>.aside/        store.json, and a folder for each method and forget set, which `add` reads
"""

import hashlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import IO, TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import google_crc32c
import msgspec
import numpy as np

from easydub_store._base.messages import StoreError, plural, some, warn
from easydub_store.storage import log
from easydub_store.storage.backends import open_backend
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.cache import cache_folder
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.manifest import new_id
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.append import Finished, Lazy

if TYPE_CHECKING:
    from filelock import FileLock

_MOST_OPEN_FILES = 100
_JOB_FOLDERS = "?" * 16
_SECONDS_WORTH_A_SYNC = 1  # a model that took less to make is not worth waiting for the disk
_DAMAGED = (ValueError, TypeError, msgspec.MsgspecError)
_TYPES = {"margins": "<f4", "logits": "<f4", "checkpoint": "u1"}


@dataclass(eq=False)
class ModelGroup:
    """Models of one method and forget set, which are committed together or not at all."""

    models: list[Finished]
    since: int  # the version of the store that they were made for
    is_replacement: bool = False


class _Home(msgspec.Struct):
    """The store that a folder's models are for: where it was, and one of its commits."""

    place: str
    is_local: bool
    version: int
    commit: str

    @staticmethod
    def of(base: Snapshot) -> "_Home":
        return _Home(_place_of(base.backend), base.backend.is_local, base.version, base.manifest.commit)

    def is_of(self, base: Snapshot) -> bool:
        return log.has_commit(base.backend, self.version, self.commit)

    def is_at(self, backend: Backend) -> bool:
        """Whether this is the same place, by any path, or the one that the store was moved to. A copy is neither."""
        if self.place == _place_of(backend):
            return True
        if not (self.is_local and backend.is_local and log.has_commit(backend, self.version, self.commit)):
            return False
        has_moved = not log.has_commit(open_backend(self.place), self.version, self.commit)
        return has_moved or Path(self.place).samefile(backend.root)


class _Place(NamedTuple):
    """Where an array is in a file, counting from the end of its line of JSON."""

    offset: int
    shape: tuple[int, ...]
    checksum: int


class _SpooledFile(NamedTuple):
    path: Path
    size: int = 0
    opened: IO[bytes] | None = None  # so that the job can commit its models even if the folder is deleted


class Folder:
    """One job's waiting models, and the lock by which others can tell whether it is still running."""

    def __init__(self, path: Path, home: _Home) -> None:
        self.path, self.home = path, home
        self._files: dict[ModelGroup, _SpooledFile | None] = {}  # None for a group that is only in memory
        self._lock = _lock_of(path)
        self._n_written = 0
        self._written_at = monotonic()

    @staticmethod
    def new(base: Snapshot) -> "Folder":
        """A folder for a new job. Nothing is written until there is a model to keep."""
        return Folder(_spool_folder() / new_id(), _Home.of(base))

    @staticmethod
    def abandoned(base: Snapshot) -> Iterator["Folder"]:
        """Yield the folders of this store's jobs that have ended. Each is locked until the next is asked for."""
        for path, home in _folders_of(base.backend, _JOB_FOLDERS):
            folder = Folder(path, home)
            try:
                folder._lock.acquire()
            except OSError:
                continue
            with closing(folder):
                yield folder

    @property
    def groups(self) -> list[ModelGroup]:
        return list(self._files)

    @property
    def n_bytes(self) -> int:
        return sum(file.size for file in self._files.values() if file)

    def keep(self, group: ModelGroup) -> None:
        """Write a group's file, from which its arrays are then read. After an OSError it waits in memory."""
        self._files[group] = None
        try:
            self._files[group] = self._write(group)
        except OSError:
            group.models = deepcopy(group.models)
            raise

    def read(self) -> list[ModelGroup]:
        """Read the groups that an earlier job left. Those that fail their checksum are deleted, with a warning."""
        self._files = {}
        n_damaged = 0
        for path in sorted(self.path.glob("*.models")):
            try:
                group, start = _read_line(path)
                group.models = [_checked(model, path, start) for model in group.models]
                self._files[group] = _SpooledFile(path)
            except _DAMAGED:
                path.unlink()
                n_damaged += 1
        if n_damaged:
            warn(f"Of the models that an earlier run kept on disk, {n_damaged:,} turned out damaged. Make them again.")
        return self.groups

    def discard(self, groups: Iterable[ModelGroup]) -> None:
        for group in groups:
            if file := self._files.pop(group, None):
                if file.opened:
                    file.opened.close()
                file.path.unlink(missing_ok=True)

    def set_aside(self, groups: Collection[ModelGroup]) -> str:
        whereabouts = set_aside(self.home, models_of(groups))
        self.discard(groups)
        return whereabouts

    def try_to_set_aside(self, groups: Collection[ModelGroup]) -> str:
        """Set groups aside, and return a sentence that says where, or why they have to go on waiting."""
        try:
            return self.set_aside(groups)
        except StoreError as error:
            return str(error)

    def whereabouts(self) -> str:
        """After a failed commit, say where the models are. Those that are only in memory are set aside."""
        sentences = []
        if kept := models_of(group for group, file in self._files.items() if file):
            sentences.append(
                f"Nothing is lost: {self.path} keeps {plural(len(kept), 'model')}, and the next job on this machine "
                "that adds to this store will try again to commit what is there."
            )
        if unkept := [group for group, file in self._files.items() if not file]:
            sentences.append(self.try_to_set_aside(unkept))
        return " ".join(sentences)

    def close(self) -> None:
        for file in self._files.values():
            if file and file.opened:
                file.opened.close()
        if not any(self.path.glob("*.models")):
            shutil.rmtree(self.path, ignore_errors=True)
        _unlock(self._lock)

    def _write(self, group: ModelGroup) -> _SpooledFile:
        if not (self.path / "store.json").exists():
            _private_folder(self.path)
            self._lock.acquire()
            _write_whole(self.path / "store.json", [msgspec.json.encode(self.home)], is_synced=True)
        arrays = []
        placed = []
        offset = 0
        for model in group.models:
            places: dict[str, Any] = {}
            for name, values in _arrays(model):
                array = np.frombuffer(values, "u1") if name == "checkpoint" else np.ascontiguousarray(values[:], "<f4")
                places[name] = _Place(offset, array.shape, _checksum(array))
                arrays.append(array.data)
                offset += array.nbytes
            placed.append(model._replace(**places))
        line = msgspec.json.encode(replace(group, models=placed), enc_hook=np.generic.item) + b"\n"
        path = self.path / f"{self._n_written:09d}.models"
        took_time = not self._n_written or monotonic() > self._written_at + _SECONDS_WORTH_A_SYNC
        _write_whole(path, [line, *arrays], is_synced=took_time)
        self._n_written += 1
        self._written_at = monotonic()
        opened = path.open("rb", 0) if len(self._files) <= _MOST_OPEN_FILES else None
        group.models = [_mapped(model, opened or path, len(line)) for model in placed]
        return _SpooledFile(path, offset, opened)


def models_of(groups: Iterable[ModelGroup]) -> list[Finished]:
    return [model for group in groups for model in group.models]


def set_aside(home: _Home, models: Sequence[Finished]) -> str:
    """Save models as files that `add` reads, and return a sentence that says where."""
    for parent in (_spool_folder(), Path(tempfile.gettempdir())):
        folder = parent / f"{new_id()}.aside"
        try:
            _save_for_add(_private_folder(folder), models)
            _write_whole(folder / "store.json", [msgspec.json.encode(home)], is_synced=True)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            cause = error.strerror
        else:
            return f"Not in the store, but set aside for you to add again: {plural(len(models), 'model')}, in {folder}."
    raise StoreError(f"{plural(len(models), 'model')} could not be set aside on disk ({cause}). Set XDG_CACHE_HOME.")


def _save_for_add(folder: Path, models: Sequence[Finished]) -> None:
    counts: Counter[EnsembleKey] = Counter()
    for model in models:
        method, forget_set, epoch = model.key
        own = quote(f"{method} {forget_set or ''}".strip(), safe=" =,()").lstrip(".")
        own = own if len(own) <= 200 else f"{own[:180]} {hashlib.sha256(own.encode()).hexdigest()[:16]}"
        number = counts[model.key] if model.model_id is None else model.model_id
        counts[model.key] += 1
        name = f"model_{number}" + ("" if epoch is None else f"_epoch_{epoch}")
        quantity, values = ("margins", model.margins) if model.logits is None else ("logits", model.logits)
        np.save(_private_folder(folder / own) / f"{quantity}_{name}.npy", values[:])
        if model.checkpoint is not None:
            (_private_folder(folder / "checkpoints" / own) / f"{name}.pt").write_bytes(bytes(model.checkpoint[:]))


def set_aside_outbox(base: Snapshot) -> None:
    """Set aside what release 0.1 kept for this store. It did not record whether their method was removed since."""
    names = {base.backend.identity, _place_of(base.backend)}
    places = [hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16] for name in names]
    for records in [path for place in places for path in cache_folder().glob(f"outbox/{place}/*/records.jsonl")]:
        with suppress(OSError):  # such as the lock of a job that is still running
            lock = _lock_of(records.parent)
            models = []
            lock.acquire()
            for line in records.read_bytes().split(b"\n")[1:]:
                try:
                    recorded = msgspec.convert(msgspec.json.decode(line)["models"], list[Finished])
                    models += [_checked(model, records.with_name("values"), 0) for model in recorded]
                except _DAMAGED:
                    warn(f"A model in {records.parent} turned out damaged. Make it again.")
            whereabouts = set_aside(_Home.of(base), models)
            shutil.rmtree(records.parent)
            _unlock(lock)
            warn(f"A run of an earlier release left models that it had not committed. {whereabouts}")


def kept_keys(base: Snapshot) -> list[EnsembleKey]:
    """The ensemble of each model that waits on this machine for this store."""
    return [key for path, home in _folders_of(base.backend, _JOB_FOLDERS) if home.is_of(base) for key in _keys_in(path)]


def describe_kept(base: Snapshot) -> list[str]:
    """A sentence for each folder on this machine with models that were made for this store and are not in it."""
    lines = []
    for path, _ in _folders_of(base.backend, "*/"):
        if path.suffix == ".aside":
            names = some(sorted(each.name for each in path.glob("*/") if each.name != "checkpoints"), 3)
            if n_models := len(list(path.glob("*/*.npy"))):
                lines.append(f"Set aside, to `add()` or delete: {plural(n_models, 'model')} of {names}, in {path}.")
        elif keys := _keys_in(path):
            what = f"{plural(len(keys), 'model')} of {some(dict.fromkeys(keys), 3)}"
            lines.append(f"Kept on this machine, and not yet committed: {what}, in {path}.")
    return lines


def scratch_file() -> IO[bytes]:
    """A file without a name, if possible beside the kept models: the system's temporary folder may be in memory."""
    try:
        return tempfile.TemporaryFile(dir=_private_folder(_spool_folder()))
    except OSError:
        return tempfile.TemporaryFile()


def _spool_folder() -> Path:
    return cache_folder() / "spool"


def _folders_of(backend: Backend, pattern: str) -> list[tuple[Path, _Home]]:
    """The folders that were made for a store at this place, oldest first."""
    found = []
    for path in _spool_folder().glob(pattern):
        with suppress(OSError, StoreError, msgspec.MsgspecError):
            home = msgspec.json.decode((record := path / "store.json").read_bytes(), type=_Home)
            if home.is_at(backend):
                found.append((record.stat().st_mtime, path, home))
    return [(path, home) for _, path, home in sorted(found)]


def _place_of(backend: Backend) -> str:
    return os.path.realpath(backend.root) if backend.is_local else backend.identity


def _keys_in(folder: Path) -> list[EnsembleKey]:
    keys = []
    for path in sorted(folder.glob("*.models")):
        with suppress(OSError, msgspec.MsgspecError):  # a running job may just have committed it
            keys += [model.key for model in _read_line(path)[0].models]
    return keys


def _private_folder(folder: Path) -> Path:
    if folder.is_relative_to(cache_folder()):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # it may hold private data
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _lock_of(folder: Path) -> "FileLock":
    """A job's lock. Acquiring it raises OSError if another job holds it."""
    from filelock import FileLock  # `info` only lists the folders, and this is slow to import

    return FileLock(folder.with_suffix(".lock"), timeout=0, thread_local=False)


def _unlock(lock: "FileLock") -> None:
    with suppress(OSError):
        Path(lock.lock_file).unlink()
    lock.release(force=True)


def _write_whole(path: Path, parts: Iterable[Any], is_synced: bool) -> None:
    temporary = path.with_suffix(".tmp")
    try:
        with temporary.open("wb") as file:
            file.writelines(parts)
            if is_synced:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise


def _read_line(path: Path) -> tuple[ModelGroup, int]:
    """A file's group, with a `_Place` for each array, and where the arrays start."""
    with path.open("rb") as file:
        line = file.readline()
    return msgspec.json.decode(line, type=ModelGroup), len(line)


def _arrays(model: Finished) -> Iterator[tuple[str, Any]]:
    return ((name, getattr(model, name)) for name in _TYPES if getattr(model, name) is not None)


def _mapped(placed: Finished, file: Path | IO[bytes], start: int) -> Finished:
    """The model, with each `_Place` turned into the array that is there. It is mapped only while it is being read."""

    def array(dtype: str, place: _Place) -> Lazy:
        offset = start + place.offset
        return Lazy(lambda index: np.asarray(np.memmap(file, dtype, "r", offset, place.shape))[index], place.shape)

    arrays: dict[str, Any] = {name: array(_TYPES[name], place) for name, place in _arrays(placed)}
    return placed._replace(**arrays)


def _checked(recorded: Finished, file: Path, start: int) -> Finished:
    """Like `_mapped`, for a model from JSON. Raises ValueError if its arrays are not as they were written."""
    places: dict[str, Any] = {name: msgspec.convert(place, _Place) for name, place in _arrays(recorded)}
    model = _mapped(recorded._replace(**places), file, start)
    if any(_checksum(values[:]) != places[name].checksum for name, values in _arrays(model)):
        raise ValueError("wrong checksum")
    return model


def _checksum(array: Any) -> int:
    raw = array.reshape(-1).view(np.uint8)
    raw.flags.writeable = False  # as the library demands
    return int(google_crc32c.value(raw))
