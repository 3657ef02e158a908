"""What a store needs from a place that holds files. Paths are relative, with forward slashes."""

import copy
import json
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple, Self, TypeVar

from easydub_store._base.limits import MAX_FILE_BYTES, in_units
from easydub_store._base.messages import StoreError, some, warn
from easydub_store.storage.cache import NO_CACHE, Cache

Buffer = bytes | memoryview
Result = TypeVar("Result")


class MissingError(StoreError):
    """No file is at that path."""


class RefusedError(StoreError):
    """The server answered, but not with the file. Some say the same of a file that does not exist."""


class BusyError(StoreError):
    """The server went on failing, or asked for a longer wait than a job should make. Later it may answer."""


class UnreachableError(StoreError):
    """No server answered."""


class OversizeError(StoreError):
    """The file is larger than its reader allows, and was not read."""


def check_size(size: int, limit: int, where: str) -> None:
    if size > limit:
        raise OversizeError(f"{where} is larger than the limit of {in_units(limit)}. Check that it is the right file.")


def without_secrets(text: str) -> str:
    """Drop the login and the query string from every URL in `text`."""
    without_logins = re.sub(r"://[^/\s]*@", "://", text)
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*", r"\1", without_logins)


def cause_of(error: BaseException) -> str:
    """Word a client's error as part of a sentence."""
    text = getattr(error, "strerror", None) or without_secrets(str(error))
    return " ".join(text.split()).rstrip(".") or type(error).__name__


def looks_like_html(data: bytes, content_type: str = "") -> bool:
    start = data[:200].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    is_declared = content_type.startswith("text/html") and re.match(rb"<[a-z!?][\s -~]{6}", start)
    return bool(is_declared) or start.startswith((b"<!doctype html", b"<html"))


def refuse_html(data: bytes, where: str, content_type: str = "") -> None:
    if looks_like_html(data, content_type):
        raise RefusedError(f"{where} gave an HTML page in place of data. Check the URL, and any proxy or sign-in page.")


def check_options(options: dict[str, Any], known: list[str], place: str) -> None:
    if unknown := sorted(options.keys() - known):
        raise StoreError(f"storage_options for {place} cannot have {some(unknown)}. They are: {some(known)}.")


class Listed(NamedTuple):
    """A file or a folder in a listing."""

    name: str
    is_folder: bool
    size: int
    stamp: str  # changes whenever the content does. One that begins "sha256:" or "git:" is its checksum
    modified: float = inf  # in seconds since 1970, where the listing says


class Backend(ABC):
    """A place that holds files.

    A new kind needs `where` and `read`, and to be writable `entries`, `put` and `delete`. The rest is built on those
    five, and is overridden only to save requests.
    """

    root: str
    is_local = False
    can_list = True
    has_slow_listing = False  # so the latest version is found from latest.json
    n_connections = 8
    seconds_between_commits = 0.0  # that a long job should leave, where commits are rationed
    ignorable_names: tuple[str, ...] = ()  # files that may lie in the folder of a new store
    cache: Cache = NO_CACHE
    _is_offline = False

    @abstractmethod
    def where(self, path: str = "") -> str:
        """Return the path or URL for a message. It never holds a secret."""

    @abstractmethod
    def read(self, path: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        """Read a whole file of at most `limit` bytes, or a span of its bytes, cut short if the file ends early."""

    def entries(self, folder: str) -> list[Listed]:
        """List what a folder holds, which is nothing if there is no such folder."""
        return []

    def put(self, path: str, data: Buffer, exclusive: bool) -> bool:
        """Write a whole file. An `exclusive` write is atomic, follows all earlier ones, and is False if it exists."""
        raise self.read_only()

    def delete(self, paths: Iterable[str]) -> None:
        """Remove files, where they exist."""
        raise self.read_only()

    def read_only(self) -> StoreError:
        return StoreError(f"{self.where()} is read-only. `copy` the store to a disk, S3 or the Hub, and write there.")

    def write(self, path: str, data: Buffer) -> None:
        self.put(path, data, exclusive=False)

    def write_unsynced(self, path: str, data: Buffer) -> None:
        """Write a file that no version names yet. Until `sync`, a power cut may leave it incomplete."""
        self.write(path, data)

    def sync(self, paths: Iterable[str]) -> None:  # noqa: B027
        """Make files from `write_unsynced` durable, which takes less time together than one by one."""

    def create(self, path: str, data: bytes) -> bool:
        return self.put(path, data, exclusive=True)

    def begin_writing(self, is_append: bool) -> None:  # noqa: B027
        """Refuse early if this place cannot be written, or cannot take an append safely."""

    def flush(self) -> None:  # noqa: B027
        """Make earlier writes visible, where they are sent in batches."""

    def refresh(self) -> None:  # noqa: B027
        """See what others have written since, where a view is pinned."""

    def publish(self, path: str, data: bytes, hints: dict[str, bytes]) -> bool:
        """Create a file unless it exists, and then write `hints`, which may be lost without harm."""
        if not self.create(path, data):
            return False
        self.write_if_possible(hints)
        return True

    def write_if_possible(self, files: dict[str, bytes]) -> None:
        for path, data in files.items():
            with suppress(StoreError):
                self.write(path, data)

    @property
    def identity(self) -> str:
        """A name that no other place has, for the keys of the cache."""
        return self.where()

    def or_as_last_seen(self, key: str, fetch: Callable[[], bytes]) -> bytes:
        """Return what `fetch` gives now or, offline, what it gave last time. `fetch` must check what it returns."""
        last_seen = self.cache.get(key)
        if self._is_offline and last_seen is not None:
            return last_seen
        try:
            data = fetch()
        except UnreachableError:
            if last_seen is None:
                raise
            self._is_offline = True
            warn(f"{self.where()} is unreachable. Working offline from the cache, as it was last seen.")
            return last_seen
        if data != last_seen:
            self.cache.put(key, data)
        return data

    def source_entries(self, folder: str) -> list[Listed]:
        """List a folder of a source tree, in a way that also works offline."""
        if not self.cache.limit:
            return self.entries(folder)
        key = f"folder {self.identity} {folder}"
        known = self.or_as_last_seen(key, lambda: json.dumps(self.entries(folder)).encode())
        return [Listed(*fields) for fields in json.loads(known)]

    def read_source(self, path: str, size: int, stamp: str) -> bytes:
        """Read a listed file of a source tree through the cache, so that a download resumes file by file."""
        key = f"source {stamp}" if stamp.startswith(("sha256:", "git:")) else f"source {self.identity} {path} {stamp}"
        if (data := self.cache.get(key)) is None:
            data = self.read_as_listed(path, stamp)
            if len(data) == size:
                self.cache.put(key, data)
        return data

    def read_as_listed(self, path: str, stamp: str) -> bytes:
        """Read a whole file. Where its stamp can be checked, another content is an error."""
        return self.read(path)

    def read_or_none(self, path: str, limit: int = MAX_FILE_BYTES) -> bytes | None:
        try:
            return self.read(path, limit=limit)
        except MissingError:
            return None

    def names(self, folder: str) -> list[str]:
        return [entry.name for entry in self.entries(folder)]

    def walk(self, folder: str, dated: bool = False) -> dict[str, Listed]:
        """List every file under a folder, by path. `dated` asks for `modified` even where that costs more requests."""
        files: dict[str, Listed] = {}
        for entry in self.entries(folder):
            path = posixpath.join(folder, entry.name)
            files |= self.walk(path) if entry.is_folder else {path: entry}
        return files

    def walk_tops(self, paths: Iterable[str]) -> dict[str, Listed]:
        """List every file under the top-level folders of these paths, which takes few requests."""
        tops = {path.partition("/")[0] for path in paths}
        return {path: entry for top in tops for path, entry in self.walk(top).items()}

    def uncached(self) -> Self:
        """Return the same place with no cache, for work that must see the files themselves."""
        direct = copy.copy(self)
        direct.cache = NO_CACHE
        return direct

    def at(self, folder: str) -> Self:
        """Return a backend on the same connection, rooted at a subfolder or at `..`."""
        moved = copy.copy(self)
        moved.root = posixpath.dirname(self.root) if folder == ".." else self.full_path(folder)
        return moved

    def full_path(self, path: str) -> str:
        return posixpath.join(self.root, path) if path else self.root

    def missing(self, path: str) -> MissingError:
        return MissingError(f"{self.where(path)} does not exist.")

    def _list(self, folder: str, action: Callable[[str], list[Result]]) -> list[Result]:
        try:
            return self._call("list", folder, action)
        except MissingError:
            return []

    def _call(self, verb: str, path: str, action: Callable[[str], Result]) -> Result:
        """Run `action` on the full path, and turn its errors into ours."""
        try:
            return action(self.full_path(path))
        except StoreError:
            raise
        except Exception as error:  # each file system has errors of its own
            raise self._explain(error, verb, path) from error

    def _explain(self, error: Exception, verb: str, path: str) -> Exception:
        if verb != "write" and isinstance(error, FileNotFoundError | NotADirectoryError | KeyError):
            return self.missing(path)
        return StoreError(f"Cannot {verb} {self.where(path)}: {cause_of(error)}. Fix that, then run again.")
