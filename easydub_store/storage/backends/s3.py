"""S3 through s3fs, with exact ranges, our own retries, and a check that conditional writes hold."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fsspec.asyn import sync

from easydub_store._base.limits import MAX_FILE_BYTES
from easydub_store._base.messages import StoreError, require
from easydub_store.storage.backends import base, retry
from easydub_store.storage.backends.base import Buffer, RefusedError, Result, cause_of, without_secrets
from easydub_store.storage.backends.generic import UNSHARED, FsspecBackend, response_of, status_of
from easydub_store.storage.backends.retry import TransientError

_UNREACHABLE = {"EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError", "SSLError"}
_BROKEN = {"ClientPayloadError", "HTTPClientError", "IncompleteReadError", "ResponseParserError", "TimeoutError"}
_PERMISSIONS = {"read": "GetObject", "list": "ListBucket", "write": "PutObject", "delete": "DeleteObject"}


class _DeniedError(RefusedError):
    """The credentials are good, and their policy forbids this."""


class _NotImplementedError(RefusedError):
    """The server gave HTTP 501, as Backblaze B2 does to If-None-Match."""


@dataclass
class _Findings:
    """What is known of the server so far. A backend shares it with those that `at` and `uncached` make from it."""

    endpoint: str | None = None
    is_conditional: bool = False
    allows_reading: bool = False
    allows_listing: bool | None = None


class S3Backend(FsspecBackend):
    has_slow_listing = True
    _has_folders = False

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        root = url.partition("://")[2].strip("/")
        if not root or "@" in root.partition("/")[0]:
            raise StoreError(
                f"{without_secrets(url)} is not s3://bucket/folder. Credentials go in the usual AWS places."
            )
        require("s3fs", "s3")
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32, **options.get("config_kwargs", {})}
        self._options = options | UNSHARED | {"config_kwargs": config}
        self._found = _Findings()
        super().__init__(f"s3://{root}", self._options)

    @property
    def identity(self) -> str:
        """The root with the client's endpoint, which may come from an option, a variable or a profile."""
        if self._found.endpoint is None:
            self._found.endpoint = self._call("read", "", lambda _: self.fs.s3.meta.endpoint_url)
        return f"{self._found.endpoint} {self.root}"

    def read(self, path: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        return self._read(path, span, limit, {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {})

    def read_as_listed(self, path: str, stamp: str) -> bytes:
        etag = stamp.partition(":")[2]
        return self._read(path, None, MAX_FILE_BYTES, {"IfMatch": etag} if etag.startswith('"') else {})

    def put(self, path: str, data: Buffer, exclusive: bool) -> bool:
        try:
            return super().put(path, data, exclusive)
        except _NotImplementedError:
            if not exclusive or self._found.is_conditional:
                raise
        # Only a new store gets here, as on a server that ignores the condition: `begin_writing` refuses an append.
        return self.read_or_none(path) is None and super().put(path, data, exclusive=False)

    def begin_writing(self, is_append: bool) -> None:
        """Refuse an append if the server does not honour If-None-Match, since two writers could then both win."""
        if not is_append or self._found.is_conditional:
            return
        probe = f"staging/{os.urandom(8).hex()}.json"
        create = partial(super().put, probe, exclusive=True)
        try:
            create(b"first")
            is_ignored = create(b"second") and create(b"third")  # twice, since a prune may sweep the probe away
        except _NotImplementedError:
            raise self._unconditional("does not implement") from None
        with suppress(RefusedError):  # a writer may not be allowed to delete
            self.delete([probe])
        if is_ignored:
            raise self._unconditional("ignores")
        self._found.is_conditional = True

    def _unconditional(self, fault: str) -> RefusedError:
        return RefusedError(
            f"The server of {self.where()} {fault} conditional writes (If-None-Match), so an append could be lost. "
            "Use another server, or append to a local store and `copy` it to a new folder there."
        )

    def _read(self, path: str, span: range | None, limit: int, headers: dict[str, str]) -> bytes:
        try:
            data = self._call("read", path, lambda _: self._get(path, span, limit, headers))
        except _DeniedError:
            # To a reader who may not list the bucket, S3 denies a key that does not exist.
            if self._found.allows_reading and not self._allows_listing():
                raise self.missing(path) from None
            raise
        base.refuse_html(data, self.where(path))
        self._found.allows_reading = True
        return data

    def _allows_listing(self) -> bool:
        if self._found.allows_listing is None:
            try:
                self.entries("")
                self._found.allows_listing = True
            except _DeniedError:
                self._found.allows_listing = False
        return self._found.allows_listing

    def _get(self, path: str, span: range | None, limit: int, headers: dict[str, str]) -> bytes:
        bucket, _, key = self.full_path(path).partition("/")
        try:
            reply = self.fs.call_s3("get_object", Bucket=bucket, Key=key, **headers, **self.fs.req_kw)
        except OSError as error:
            if status_of(error) == 416:  # the object ends before the range begins
                return b""
            raise
        size = reply.get("ContentLength", 0)
        data: bytes = sync(self.fs.loop, _read_body, reply["Body"], size <= limit)
        base.check_size(size, limit, self.where(path))
        return retry.cut_to_span(data, reply.get("ContentRange"), span) if span else data

    def _call(self, verb: str, path: str, action: Callable[[str], Result]) -> Result:
        def attempt() -> Result:
            fs = self.fs
            fs.retries = 1  # which no option sets
            try:
                return action(self.full_path(path))
            except (TransientError, StoreError):
                raise
            except Exception as error:
                if type(error).__name__ == "NoCredentialsError" and not fs.anon:
                    if not self.fs.anon:  # another thread may have seen to it
                        self._connect_to(f"s3://{self.root}", self._options | {"anon": True})
                    return attempt()  # the bucket may be public
                raise self._explain(error, verb, path) from None

        return retry.retrying(attempt, self.where(path))

    def _explain(self, error: Exception, verb: str, path: str) -> Exception:
        status = status_of(error)
        kinds = retry.kinds_of(error)
        code = response_of(error).get("Error", {}).get("Code")
        cause = cause_of(error)
        if status in (*retry.RETRIED_STATUSES, 409):  # 409: a racing conditional write, which the next try settles
            return retry.status_error(status, response_of(error)["ResponseMetadata"].get("HTTPHeaders", {}))
        if kinds & (_UNREACHABLE | _BROKEN) or isinstance(error, ConnectionError):
            return TransientError(cause, is_unreachable=bool(kinds & _UNREACHABLE))
        if code == "NoSuchBucket":
            return self._no_bucket(path)
        if isinstance(error, FileNotFoundError) and verb != "write":
            return self.missing(path)
        if status == 412:
            return StoreError(f"{self.where(path)} has changed since its folder was listed. Open the tree again.")
        if status == 501:
            return _NotImplementedError(f"Cannot {verb} {self.where(path)}: HTTP 501 ({cause}). Use another server.")
        if status in (401, 403) or isinstance(error, PermissionError):
            fix = f"Check your AWS credentials, and that they allow s3:{_PERMISSIONS[verb]}"
            if verb == "read" and not self._found.allows_reading:
                fix += ". Without s3:ListBucket, a file that does not exist is denied too"
            if self.fs.anon:
                fix = "No AWS credentials were found; log in"
            kind = _DeniedError if code in ("AccessDenied", "403") else RefusedError
            # The server's own message may quote a key.
            return kind(f"Cannot {verb} {self.where(path)}: access denied (HTTP {status or 403}, {code}). {fix}.")
        return StoreError(f"Cannot {verb} {self.where(path)}: {cause}. Check the URL, the endpoint and the options.")


async def _read_body(body: Any, is_wanted: bool) -> bytes:
    try:
        return bytes(await body.read()) if is_wanted else b""
    finally:
        body.close()
