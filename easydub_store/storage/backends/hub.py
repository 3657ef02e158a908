"""A folder of a Hub repository. A reader stays at the commit that it opened; only a writer moves on."""

import json
import posixpath
from collections.abc import Iterable
from typing import Any

from easydub_store._base.errors import StoreError
from easydub_store._base.limits import MAX_FILE_BYTES
from easydub_store.storage.backends.base import Backend, Data, Entry, check_options
from easydub_store.storage.backends.hub_repo import HubRepo, NoRepositoryError
from easydub_store.storage.backends.hub_writer import FILES_PER_COMMIT, HubWriter, MovedError

_MOST_RACES = 100


class _Shared:
    """What the backends of one open share, whichever folder they are rooted at."""

    commit: str | None = None
    writer: HubWriter | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"commit": self.commit}


class HubBackend(Backend):
    has_slow_listing = True
    seconds_between_commits = 120.0  # four jobs at this pace stay within the quota of 128 an hour
    ignorable_names = ("README.md", "LICENSE")

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        check_options(options, ["token", "endpoint", "private"], "the Hub")
        self._repo = HubRepo(url, options.get("token"), options.get("endpoint"))
        self._private = options.get("private")
        self._shared = _Shared()
        self.root = self._repo.folder

    @property
    def identity(self) -> str:
        return f"{self._repo.endpoint} {self._repo.kind} {self._repo.name}@{self._repo.revision} {self.root}"

    def where(self, path: str = "") -> str:
        return posixpath.join(self._repo.url, self.full_path(path)).rstrip("/")

    def read(self, path: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        full, writer = self.full_path(path), self._shared.writer
        if writer and (held := writer.held(full)) is not None:
            return held[span.start : span.stop] if span else held
        return self._repo.read(self._commit, full, span, limit)

    def read_or_none(self, path: str, limit: int = MAX_FILE_BYTES) -> bytes | None:
        """Nothing changes under a commit, so an absence can be cached too."""
        key = f"hub file {self._repo.endpoint} {self._commit} {self.full_path(path)}"
        if self._shared.writer:
            return super().read_or_none(path, limit)
        if (known := self.cache.get(key)) is None:
            data = super().read_or_none(path, limit)
            self.cache.put(key, known := b"-" if data is None else b"+" + data)
        return known[1:] if known[:1] == b"+" else None

    def entries(self, folder: str) -> list[Entry]:
        key = f"hub folder {self._repo.endpoint} {self._commit} {self.full_path(folder)}"
        if (known := self.cache.get(key)) is None:
            entries = list(self._repo.entries(self._commit, self.full_path(folder)).values())
            self.cache.put(key, known := json.dumps(entries).encode())
        return [Entry(*fields) for fields in json.loads(known)]

    def walk(self, folder: str, dated: bool = False) -> dict[str, Entry]:
        found = self._repo.entries(self._commit, self.full_path(folder), recursive=True, dated=dated)
        if writer := self._shared.writer:
            found |= writer.entries_under(posixpath.join(self.full_path(folder), ""))
        return {
            posixpath.relpath(path, self.root or "."): entry for path, entry in found.items() if not entry.is_folder
        }

    def refresh(self) -> None:
        self._shared.commit = self._repo.head()

    def begin_writing(self, is_append: bool) -> None:
        if self._shared.writer:
            return
        self._shared.writer = HubWriter(self._repo)
        try:
            self.refresh()
        except NoRepositoryError:
            self._shared.writer.create_repository(self._private)
            self.refresh()

    def put(self, path: str, data: Data, exclusive: bool) -> bool:
        if exclusive:
            return self.publish(path, bytes(data), {})
        self._writer.hold(self.full_path(path), data)
        with self._writer.lock:
            if self._writer.is_full:
                self.flush()
        return True

    def flush(self) -> None:
        with self._writer.lock:
            for _ in range(_MOST_RACES):
                if not self._writer.pending:
                    return
                try:
                    self._writer.commit(list(self._writer.pending), "Upload files")
                    self.refresh()
                except MovedError:
                    continue
        raise self._too_busy()

    def publish(self, path: str, data: bytes, hints: dict[str, bytes]) -> bool:
        extra = {self.full_path(name): content for name, content in (hints | {path: data}).items()}
        with self._writer.lock:
            paths = [held for held in self._writer.pending if not held.startswith(self.full_path("staging/"))]
            for _ in range(_MOST_RACES):
                self.refresh()
                if (found := super().read_or_none(path)) is not None:
                    for held in paths if found == data else []:  # it landed, and the reply was lost
                        self._writer.drop(held)
                    return False
                try:
                    self._writer.commit(paths, f"Add {path}", self._commit, extra)
                except MovedError:
                    continue
                self.refresh()
                return True
        raise self._too_busy()

    def delete(self, paths: Iterable[str]) -> None:
        wanted = [path for path in paths if not self._writer.drop(self.full_path(path))]
        present = {path for top in {path.partition("/")[0] for path in wanted} for path in self.walk(top)}
        doomed = [self.full_path(path) for path in wanted if path in present]
        for start in range(0, len(doomed), 10 * FILES_PER_COMMIT):  # deletions carry no data
            self._writer.delete(doomed[start : start + 10 * FILES_PER_COMMIT])
            self.refresh()

    @property
    def _commit(self) -> str:
        if self._shared.commit is None:
            repo = self._repo
            key = f"hub head {repo.endpoint} {repo.kind} {repo.name} {repo.revision}"
            self._shared.commit = self.or_as_last_seen(key, lambda: repo.head().encode()).decode()
        return self._shared.commit

    @property
    def _writer(self) -> HubWriter:
        self.begin_writing(False)
        assert self._shared.writer
        return self._shared.writer

    def _too_busy(self) -> StoreError:
        return StoreError(
            f"{self.where()} changed under {_MOST_RACES} commits in a row. Try when fewer jobs write to it."
        )
