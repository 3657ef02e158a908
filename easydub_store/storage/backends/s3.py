"""S3 through s3fs, with exact ranges, our own retries, and a check that conditional writes hold."""

import os
import re
from collections.abc import Callable
from typing import Any

from fsspec.asyn import sync

from easydub_store._base.errors import StoreError
from easydub_store._base.extras import require
from easydub_store._base.limits import MAX_FILE_BYTES
from easydub_store.storage.backends.base import Data, RefusedError, Result, check_size, looks_like_html, without_secrets
from easydub_store.storage.backends.generic import FsspecBackend
from easydub_store.storage.backends.retry import RETRIED_STATUSES, TransientError, kinds_of, retrying, status_error

_UNREACHABLE = {"EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError", "SSLError"}
_BROKEN = {"ClientPayloadError", "HTTPClientError", "IncompleteReadError", "ResponseParserError", "TimeoutError"}


class S3Backend(FsspecBackend):
    has_slow_listing = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._options = options
        self._is_conditional = False
        root = url.partition("://")[2].strip("/")
        if not root or "@" in root.partition("/")[0]:
            raise StoreError(
                f"{without_secrets(url)} is not s3://bucket/folder. Credentials go in the usual AWS places."
            )
        super().__init__(self._connect(options), root)

    @property
    def identity(self) -> str:
        endpoint = self.fs.endpoint_url or self.fs.client_kwargs.get("endpoint_url")
        return f"{endpoint or os.environ.get('AWS_ENDPOINT_URL_S3') or os.environ.get('AWS_ENDPOINT_URL')} {self.root}"

    def read(self, path: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        data = self._call("read", path, lambda _: self._get(path, span, limit))
        if looks_like_html(data):
            raise RefusedError(
                f"{self.where(path)} gave an HTML page in place of data. Check the endpoint and any proxy."
            )
        return data

    def begin_writing(self, is_append: bool) -> None:
        """A server that ignores If-None-Match would let two writers both win, and one lose its models."""
        if not is_append or self._is_conditional:
            return
        probe = f"staging/{os.urandom(8).hex()}.json"
        self.create(probe, b"first")
        # Twice, since a prune may sweep the probe away in between.
        was_overwritten = self.create(probe, b"second") and self.create(probe, b"third")
        self.delete([probe])
        if was_overwritten:
            raise StoreError(
                f"The server of {self.where()} ignores conditional writes (If-None-Match), so an append could be lost. "
                "Upgrade the server, or append to a local store and `copy` it to a new folder there."
            )
        self._is_conditional = True

    @staticmethod
    def _connect(options: dict[str, Any]) -> Any:
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32, **options.get("config_kwargs", {})}
        fixed = {"config_kwargs": config, "use_listings_cache": False, "skip_instance_cache": True}
        fs = require("s3fs", "s3").S3FileSystem(**(options | fixed))
        fs.retries = 1
        return fs

    def _get(self, path: str, span: range | None, limit: int) -> bytes:
        bucket, _, key = self.full_path(path).partition("/")
        ends = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        try:
            reply = self.fs.call_s3("get_object", Bucket=bucket, Key=key, **ends, **self.fs.req_kw)
        except OSError as error:
            if _status(error) == 416:  # the object ends before the range begins
                return b""
            raise
        size = reply.get("ContentLength", 0)
        data: bytes = sync(self.fs.loop, _read_body, reply["Body"], size <= limit)
        check_size(size, limit, self.where(path))
        if not span or looks_like_html(data):
            return data
        match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.get("ContentRange", ""))
        start, size = map(int, match.groups()) if match else (0, len(data))  # no match: the server ignored the range
        if start > span.start or start + len(data) < min(span.stop, size):
            raise TransientError("the reply did not hold the range asked for")
        return data[span.start - start : span.stop - start]

    def _put(self, full_path: str, data: Data, mode: str) -> bool:
        try:
            self.fs.pipe_file(full_path, bytes(data), mode=mode)
        except OSError as error:
            if isinstance(error, FileExistsError) or _status(error) == 412:
                return False
            raise
        return True

    def _call(self, verb: str, path: str, action: Callable[[str], Result]) -> Result:
        def attempt() -> Result:
            fs = self.fs
            try:
                return action(self.full_path(path))
            except (TransientError, StoreError):
                raise
            except Exception as error:
                if type(error).__name__ == "NoCredentialsError" and not fs.anon:
                    self.fs = self.fs if self.fs.anon else self._connect(self._options | {"anon": True})
                    return attempt()  # the bucket may be public
                raise self._explain(error, verb, path) from None

        return retrying(attempt, self.where(path))

    def _explain(self, error: Exception, verb: str, path: str) -> Exception:
        status, kinds = _status(error), kinds_of(error)
        code = _response(error).get("Error", {}).get("Code")
        cause = without_secrets(str(error)).rstrip(".") or type(error).__name__
        if status in (*RETRIED_STATUSES, 409):  # 409: a racing conditional write, whose outcome the next try learns
            return status_error(status, _response(error)["ResponseMetadata"].get("HTTPHeaders", {}))
        if kinds & (_UNREACHABLE | _BROKEN) or isinstance(error, ConnectionError):
            return TransientError(cause, is_unreachable=bool(kinds & _UNREACHABLE))
        if code == "NoSuchBucket":
            return StoreError(f"The bucket of {self.where(path)} does not exist. Create it, or check its name.")
        if isinstance(error, FileNotFoundError) and verb != "write":
            return self.missing(path)
        if status in (401, 403) or isinstance(error, PermissionError):
            fix = "No AWS credentials were found; log in" if self.fs.anon else "Check your AWS credentials"
            # The server's own message may quote a key.
            return RefusedError(
                f"Cannot {verb} {self.where(path)}: access denied (HTTP {status or 403}, {code}). {fix}."
            )
        return StoreError(f"Cannot {verb} {self.where(path)}: {cause}. Check the URL, the endpoint and the options.")


async def _read_body(body: Any, is_wanted: bool) -> bytes:
    try:
        return bytes(await body.read()) if is_wanted else b""
    finally:
        body.close()


def _response(error: BaseException) -> dict[str, Any]:
    found = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    return found if isinstance(found, dict) else {}


def _status(error: BaseException) -> int:
    return int(_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
