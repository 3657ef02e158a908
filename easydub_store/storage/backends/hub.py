"""A folder of a Hugging Face repository. A reader stays at the commit that it opened; only a writer moves on.

HfFileSystem is not used: it reads 5 MiB ahead, spends API quota on every folder, and takes a 429 for "no such file".
"""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from math import inf
from typing import Any
from urllib.parse import quote, unquote

import huggingface_hub as hf  # which loads its parts only as they are used
from huggingface_hub import constants, get_token
from huggingface_hub.errors import HfHubHTTPError

from easydub_store._base.limits import MAX_FILE_BYTES
from easydub_store._base.messages import StoreError
from easydub_store._base.threads import PerProcess, ProcessLock, scratch_folder
from easydub_store.storage.backends import base, retry
from easydub_store.storage.backends.base import Backend, Buffer, Listed, MissingError, RefusedError, Result
from easydub_store.storage.backends.http import Reply, WebClient
from easydub_store.storage.backends.local import LocalBackend

_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(?P<folder>.*))?"
)
_SHA = re.compile(r"[0-9a-f]{40}")
_MAX_REPLY_BYTES = 64 * 2**20
_FILES_PER_COMMIT = 100
_DELETIONS_PER_COMMIT = 10 * _FILES_PER_COMMIT  # they carry no data
_BYTES_PER_COMMIT = 2 * 10**9
# huggingface_hub sends by httpx2, by httpx or by requests, as its version is 2, 1 or 0.
_BROKEN = {"TransportError", "ConnectionError", "Timeout", "ChunkedEncodingError"}
# Below version 1 it says this after a commit has landed, unless the endpoint is the one that it was imported with.
_FOREIGN_RECEIPT = "Unable to retrieve user and repo ID"
_FIXES = {
    401: "Run `hf auth login` with a token that allows writing",
    403: "Check that your token allows writing there, and that the owner has storage left",
    404: "Check the name, and that the revision is a branch",
}


class NoRepositoryError(RefusedError):
    """The repository does not exist, or is private."""


class NoEntryError(MissingError):
    """The Hub itself says that the commit has no such path, which a proxy's or a download server's 404 does not."""


class HubRepo:
    """The requests to a repository, and the state that the backends for its folders share."""

    def __init__(self, url: str, token: str | bool | None, endpoint: str | None) -> None:
        match = _URL.fullmatch(url)
        if not match or ".." in re.split(r"[/\\]", match["folder"] or ""):
            raise StoreError(f"{base.without_secrets(url)} is not hf://datasets/owner/name[@revision][/folder].")
        self.kind = match["kind"] or "model"
        self.name = match["name"]
        self.folder = (match["folder"] or "").strip("/")
        self.revision = unquote(match["revision"] or "main")
        self.url = url[: match.end("revision") if match["revision"] else match.end("name")]
        self.endpoint = (endpoint or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self.identity = f"{self.endpoint} {self.kind} {self.name}@{self.revision}"
        self.pinned: str | None = None  # the commit that is being read
        self.is_writing = False
        self.lock = ProcessLock()
        self.pending = PerProcess(self._new_folder)  # files wait there, since commits are rationed
        self._token = token
        self._web = WebClient(self.endpoint, {}, expects_redirects=True)
        self._api = f"{self.endpoint}/api/{self.kind}s/{self.name}"
        if token or not _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            self.log_in()

    @property
    def token(self) -> str | None:
        return self._web.credentials.get("authorization", "").removeprefix("Bearer ") or None

    def log_in(self) -> None:
        if token := get_token() if self._token in (None, True) else self._token:
            self._web.credentials["authorization"] = f"Bearer {token}"

    def head(self) -> str:
        """Ask for the commit that the revision names now."""
        if _SHA.fullmatch(self.revision):
            return self.revision
        # Without `expand` the reply lists every file.
        reply = self._get(f"{self._api}/revision/{quote(self.revision, safe='')}?expand=sha", self.url)
        with _parsing(self.url):
            commit = json.loads(reply.body)["sha"]
            if not _SHA.fullmatch(commit):
                raise ValueError
        return str(commit)

    def read(self, commit: str, path: str, span: range | None, limit: int) -> Reply:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        url = f"{self.endpoint}/{prefix}{self.name}/resolve/{commit}/{quote(path)}"
        return self._get(url, f"{self.url}/{path}", span, limit)

    def entries(self, commit: str, folder: str, recursive: bool = False, dated: bool = False) -> dict[str, Listed]:
        """List a folder. `dated` cuts a page of the reply from 1,000 entries to 50."""
        where = f"{self.url}/{folder}"
        entries: dict[str, Listed] = {}
        url = f"{self._api}/tree/{commit}/{quote(folder, safe='')}".rstrip("/")
        url += f"?recursive={str(recursive).lower()}" + ("&expand=true" if dated else "")
        while url:
            try:
                reply = self._get(url, where)
            except NoEntryError:
                if entries:
                    raise
                break
            with _parsing(where):
                entries |= {item["path"]: _entry(item) for item in json.loads(reply.body)}
            match = re.search(r'<([^>]+)>;\s*rel="?next', reply.headers.get("link", ""))
            url = str(reply.url.join(match[1])) if match else ""
        return entries

    def create(self, private: bool | None) -> None:
        with self._sending() as api:
            api.create_repo(self.name, repo_type=self.kind, private=private, exist_ok=True)

    def commit(self, files: Mapping[str, str | bytes | None], message: str, parent: str | None) -> None:
        """Upload these files or bytes, and delete those given as None. With `parent`, only on top of that commit."""
        with self._sending() as api:
            operations = [
                hf.CommitOperationDelete(path, is_folder=False) if file is None else hf.CommitOperationAdd(path, file)
                for path, file in files.items()
            ]
            on_branch = partial(api.create_commit, self.name, repo_type=self.kind, revision=self.revision)
            on_branch(operations, commit_message=message, parent_commit=parent)
        self.pending.get().delete(files)
        self.pinned = self.head()

    def _new_folder(self) -> LocalBackend:
        return LocalBackend(str(scratch_folder(self)))

    def _get(self, url: str, where: str, span: range | None = None, limit: int = _MAX_REPLY_BYTES) -> Reply:
        if _is_set("HF_HUB_OFFLINE"):
            raise base.UnreachableError(f"Cannot reach {where}: HF_HUB_OFFLINE is set.")
        reply = self._web.get(url, where, span, limit)
        if reply.status < 300:
            return reply
        code = reply.headers.get("x-error-code")
        is_from_hub = self._web.is_home(reply.url)
        refusal = self._refusal(reply.status, reply.headers, reply.body)
        log_in = "run `hf auth login`"
        if not self.token and _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            log_in = "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps your token from reads"
        if code == "RevisionNotFound":
            raise StoreError(f"{self.url} has no revision {self.revision!r}. Check the branch, tag or commit.")
        if code == "GatedRepo":
            raise RefusedError(f"{where} was refused with {refusal}. Accept its terms on the Hub, and {log_in}.")
        # So as not to give a private name away, the Hub answers a stranger with a bare 401.
        is_hidden = reply.status == 401 or (reply.status == 404 and url.startswith(f"{self._api}/revision/"))
        if code == "RepoNotFound" or (is_from_hub and is_hidden):
            fix = f"Check the name, or {log_in}."
            raise NoRepositoryError(f"{self.url} does not exist, or is private: {refusal}. {fix}")
        if reply.status == 404:
            raise (NoEntryError if code == "EntryNotFound" else MissingError)(f"{where} does not exist.")
        by = "" if is_from_hub else " by the Hub's download server"
        raise RefusedError(f"{where} was refused{by} with {refusal}. Check your access, or {log_in}.")

    @contextmanager
    def _sending(self) -> Iterator["hf.HfApi"]:
        try:
            yield hf.HfApi(self.endpoint, self.token or False)
        except Exception as error:
            if _FOREIGN_RECEIPT not in str(error):
                raise self._explain(error) from None

    def _explain(self, error: BaseException) -> Exception:
        if isinstance(error, HfHubHTTPError):
            status, headers, body = error.response.status_code, error.response.headers, error.response.content
            if status in (*retry.RETRIED_STATUSES, 409, 412):  # another commit is in progress, or came first
                return retry.status_error(status, headers, body)
            fix = _FIXES.get(status, "Fix that, then run again")
            return RefusedError(f"Cannot write to {self.url}: {self._refusal(status, headers, body)}. {fix}.")
        if (kinds := retry.kinds_of(error)) & _BROKEN:
            return retry.TransientError(type(error).__name__, is_unreachable="ConnectError" in kinds)
        if error.__cause__:  # uploads wrap their errors
            return self._explain(error.__cause__)
        return StoreError(f"Cannot write to {self.url}: {base.cause_of(error)}. Fix that, then run again.")

    def _refusal(self, status: int, headers: Mapping[str, str], body: bytes) -> str:
        refusal = retry.refusal_in(status, headers, body)
        return refusal.replace(self.token, "…") if self.token else refusal


class HubBackend(Backend):
    has_slow_listing = True
    seconds_between_commits = 120.0  # four jobs at this pace stay within the quota of 128 an hour
    ignorable_names = ("README.md", "LICENSE")

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        base.check_options(options, ["token", "endpoint", "private"], "the Hub")
        self._repo = HubRepo(url, options.get("token"), options.get("endpoint"))
        self._private = options.get("private")
        self.root = self._repo.folder

    @property
    def identity(self) -> str:
        return f"{self._repo.identity} {self.root}"

    def where(self, path: str = "") -> str:
        return posixpath.join(self._repo.url, self.full_path(path)).rstrip("/")

    def read(self, path: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        if self._repo.is_writing:
            with self._repo.lock, suppress(MissingError):
                return self._pending.read(self.full_path(path), span)
        return self._repo.read(self._commit, self.full_path(path), span, limit).body

    def read_as_listed(self, path: str, stamp: str) -> bytes:
        data = self.read(path)
        if not _has_stamp(data, stamp):
            raise StoreError(f"{self.where(path)} arrived with the wrong checksum. Run the same command again.")
        return data

    def read_or_none(self, path: str, limit: int = MAX_FILE_BYTES) -> bytes | None:
        """Read a file, or None. A commit never changes, so an absence is cached, as is a file with the right git id."""
        if self._repo.is_writing:
            return super().read_or_none(path, limit)
        key = f"hub checked file {self._repo.endpoint} {self._commit} {self.full_path(path)}"
        if (known := self.cache.get(key)) is not None:
            return known[1:] if known[:1] == b"+" else None
        try:
            reply = self._repo.read(self._commit, self.full_path(path), None, limit)
        except MissingError as error:
            if isinstance(error, NoEntryError):
                self.cache.put(key, b"-")
            return None
        if _has_stamp(reply.body, "git:" + reply.headers.get("etag", "").removeprefix("W/").strip('"')):
            self.cache.put(key, b"+" + reply.body)
        return reply.body

    def entries(self, folder: str) -> list[Listed]:
        key = f"hub folder {self._repo.endpoint} {self._commit} {self.full_path(folder)}"
        if (known := self.cache.get(key)) is None:
            entries = self._repo.entries(self._commit, self.full_path(folder))
            known = json.dumps(list(entries.values())).encode()
            self.cache.put(key, known)
        return [Listed(*fields) for fields in json.loads(known)]

    def walk(self, folder: str, dated: bool = False) -> dict[str, Listed]:
        found = self._repo.entries(self._commit, self.full_path(folder), recursive=True, dated=dated)
        if self._repo.is_writing:
            with self._repo.lock:
                found |= self._pending.walk(self.full_path(folder))
        files = {path: entry for path, entry in found.items() if not entry.is_folder}
        return {posixpath.relpath(path, self.root or "."): entry for path, entry in files.items()}

    def refresh(self) -> None:
        self._repo.pinned = self._repo.head()

    def begin_writing(self, is_append: bool) -> None:
        if self._repo.is_writing:
            return
        self._repo.log_in()  # also where the token is kept from readers, since a writer must see its own repository
        try:
            self.refresh()
        except NoRepositoryError:
            retry.retrying(partial(self._repo.create, self._private), self._repo.url)
            self.refresh()
        self._repo.is_writing = True

    def put(self, path: str, data: Buffer, exclusive: bool) -> bool:
        if exclusive:
            return self.publish(path, bytes(data), {})
        self.begin_writing(is_append=False)
        with self._repo.lock:
            try:
                self._pending.write_unsynced(self.full_path(path), data)
            except (OSError, StoreError) as error:
                cause = f"Cannot stage an upload to {self._repo.url}: {base.cause_of(error.__cause__ or error)}."
                raise StoreError(f"{cause} Set TMPDIR to a disk with room.") from error
            sizes = [entry.size for entry in self._pending.walk("").values()]
            if len(sizes) >= _FILES_PER_COMMIT or sum(sizes) >= _BYTES_PER_COMMIT:
                self.flush()
        return True

    def flush(self) -> None:
        def upload() -> None:
            if files := self._pending_files():
                self._repo.commit(files, "Upload files", None)

        self._committing(upload)

    def publish(self, path: str, data: bytes, hints: dict[str, bytes]) -> bool:
        def create() -> bool:
            staging = self.full_path("staging/")
            files = {name: file for name, file in self._pending_files().items() if not name.startswith(staging)}
            self.refresh()
            if (found := self.read_or_none(path)) is None:
                new = {self.full_path(name): content for name, content in (hints | {path: data}).items()}
                self._repo.commit({**files, **new}, f"Add {path}", self._commit)
            elif found == data:  # it landed, and the reply was lost
                self._pending.delete(files)
            return found is None

        return self._committing(create)

    def delete(self, paths: Iterable[str]) -> None:
        paths = list(paths)
        with self._repo.lock:
            pending = self._pending_files()
            self._pending.delete(map(self.full_path, paths))
        if uploaded := [path for path in paths if self.full_path(path) not in pending]:
            self._committing(partial(self._delete_uploaded, uploaded))

    def _delete_uploaded(self, paths: list[str]) -> None:
        # The Hub refuses to delete what is not there, so each commit is tied to the listing before it.
        self.refresh()
        present = self.walk_tops(paths)
        doomed = [self.full_path(path) for path in paths if path in present]
        for start in range(0, len(doomed), _DELETIONS_PER_COMMIT):
            batch = doomed[start : start + _DELETIONS_PER_COMMIT]
            self._repo.commit(dict.fromkeys(batch), "Remove files", self._commit)

    @property
    def _commit(self) -> str:
        repo = self._repo
        if repo.pinned is None:
            repo.pinned = self.or_as_last_seen(f"hub head {repo.identity}", lambda: repo.head().encode()).decode()
        return repo.pinned

    @property
    def _pending(self) -> LocalBackend:
        return self._repo.pending.get()

    def _pending_files(self) -> dict[str, str]:
        """List the files that wait to be uploaded, by their paths in the repository."""
        return {path: self._pending.where(path) for path in self._pending.walk("")}

    def _committing(self, write: Callable[[], Result]) -> Result:
        """Call `write`, and call it again after a fault or another's commit, so that it sees what has landed."""
        self.begin_writing(is_append=False)
        with self._repo.lock:
            return retry.retrying(write, self._repo.url)


def _is_set(variable: str) -> bool:
    """Whether one of the Hub's switches is on. The client reads them only on import, so we look again."""
    return getattr(constants, variable) or os.environ.get(variable, "").upper() in constants.ENV_VARS_TRUE_VALUES


def _has_stamp(data: bytes, stamp: str) -> bool:
    if stamp.startswith("sha256:"):
        return stamp == f"sha256:{hashlib.sha256(data).hexdigest()}"
    blob = b"blob %d\0" % len(data) + data
    return stamp == f"git:{hashlib.sha1(blob, usedforsecurity=False).hexdigest()}"


def _entry(item: dict[str, Any]) -> Listed:
    stamp = f"sha256:{item['lfs']['oid']}" if item.get("lfs") else f"git:{item.get('oid')}"
    date = (item.get("lastCommit") or {}).get("date")
    modified = datetime.fromisoformat(date).timestamp() if date else inf
    name = posixpath.basename(item["path"])
    return Listed(name, item["type"] == "directory", int(item.get("size", 0)), stamp, modified)


@contextmanager
def _parsing(where: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError):
        raise StoreError(f"The Hub's reply about {where} is malformed. Check HF_ENDPOINT and any proxy.") from None
