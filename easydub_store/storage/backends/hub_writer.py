"""Writes to the Hub. They wait in a temporary folder and go up in few commits, since commits are rationed."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

from easydub_store._base.errors import StoreError
from easydub_store.storage.backends.base import Data, RefusedError, without_secrets
from easydub_store.storage.backends.hub_repo import HubRepo
from easydub_store.storage.backends.retry import RETRIED_STATUSES, TransientError, retrying, status_error

Result = TypeVar("Result")

FILES_PER_COMMIT = 100
_BYTES_PER_COMMIT = 2 * 10**9


class MovedError(Exception):
    """The branch is no longer at the commit that a write expected."""


class HubWriter:
    def __init__(self, repo: HubRepo) -> None:
        self._repo, self._api = repo, HfApi(repo.endpoint, repo.token or False)
        self._folder = Path(tempfile.mkdtemp(prefix="easydub-store-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self.lock = threading.RLock()
        self.pending: dict[str, Path] = {}

    def create_repository(self, private: bool | None) -> None:
        repo = self._repo
        self._send(lambda: self._api.create_repo(repo.name, repo_type=repo.kind, private=private, exist_ok=True))

    def hold(self, path: str, data: Data) -> None:
        file = self._folder / os.urandom(8).hex()
        try:
            file.write_bytes(data)
        except OSError as error:
            raise StoreError(f"Cannot stage an upload in {self._folder}: {error.strerror}. Set TMPDIR.") from error
        with self.lock:
            self.drop(path)
            self.pending[path] = file

    def drop(self, path: str) -> bool:
        with self.lock:
            if file := self.pending.pop(path, None):
                file.unlink()
            return file is not None

    @property
    def is_full(self) -> bool:
        with self.lock:
            n_bytes = sum(file.stat().st_size for file in self.pending.values())
            return len(self.pending) >= FILES_PER_COMMIT or n_bytes >= _BYTES_PER_COMMIT

    def commit(
        self, paths: list[str], message: str, parent: str | None = None, extra: dict[str, bytes] | None = None
    ) -> None:
        """Upload these pending files, and `extra`, as one commit; with `parent`, only on top of that one."""

        def send() -> None:
            files: dict[str, Path | bytes] = {path: self.pending[path] for path in paths} | (extra or {})
            self._create_commit([CommitOperationAdd(path, file) for path, file in files.items()], message, parent)

        with self.lock:
            self._send(send)
            for path in paths:
                self.drop(path)

    def delete(self, paths: list[str]) -> None:
        self._send(lambda: self._create_commit([CommitOperationDelete(p, False) for p in paths], "Remove files", None))

    def _create_commit(self, operations: list[Any], message: str, parent: str | None) -> None:
        repo = self._repo
        self._api.create_commit(
            repo.name,
            operations,
            commit_message=message,
            repo_type=repo.kind,
            revision=repo.revision,
            parent_commit=parent,
        )

    def _send(self, action: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            try:
                return action()
            except Exception as error:
                raise self._explain(error) from None

        return retrying(attempt, self._repo.url)

    def _explain(self, error: BaseException) -> Exception:
        while not isinstance(error, HfHubHTTPError | httpx2.HTTPError) and error.__cause__:  # uploads wrap their errors
            error = error.__cause__
        url = self._repo.url
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            if status in (409, 412):
                return MovedError()
            if status in RETRIED_STATUSES:
                return status_error(status, error.response.headers)
            return RefusedError(
                f"Cannot write to {url}: HTTP {status}. It must be a branch, and your token must allow writing."
            )
        if isinstance(error, httpx2.TransportError):
            return TransientError(type(error).__name__, is_unreachable=isinstance(error, httpx2.ConnectError))
        return StoreError(without_secrets(f"Cannot write to {url}: {error}"))
