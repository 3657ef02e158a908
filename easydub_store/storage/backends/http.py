"""HTTP GET with exact ranges, and the backend of a static web host.

Redirects are followed here and not by the client, so that credentials go only to the host that they are for.
"""

import base64
import hashlib
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import httpx2

from easydub_store._base.limits import MAX_FILE_BYTES
from easydub_store._base.messages import StoreError
from easydub_store._base.threads import PerProcess, ProcessLock
from easydub_store.storage.backends import base
from easydub_store.storage.backends.base import Backend, RefusedError, cause_of, without_secrets
from easydub_store.storage.backends.retry import RETRIED_STATUSES, TransientError, cut_to_span, retrying, status_error

_MOST_REDIRECTS = 10
_SHORT_BODY = 2**16
_TIMEOUT = httpx2.Timeout(30, connect=5)

SpanOrLimit = range | int  # a span of a file's bytes, or the whole file up to that many


class HttpBackend(Backend):
    """A static web host, which can be read, but not listed or written."""

    can_list = False
    has_slow_listing = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        base.check_options(options, ["headers"], without_secrets(url))
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise StoreError(f"{without_secrets(url)} is not a valid URL.") from None
        self._host = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.root = unquote(parts.path).rstrip("/")
        self._query = parts.query and f"?{parts.query}"  # a signature for the whole folder
        headers = dict(options.get("headers") or {})
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"
        self._web = WebClient(self._host, headers)

    @property
    def identity(self) -> str:
        """The URL with a digest of the query string and the login, by which a host may choose what it serves."""
        access = repr((self._query, sorted(self._web.credentials.items())))
        return f"{self.where()} {hashlib.sha256(access.encode()).hexdigest()}"

    def where(self, path: str = "") -> str:
        return self._host + quote(f"{self.root.rstrip('/')}/{path}" if path else self.root)

    def read(self, path: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
        reply = self._web.get(self.where(path) + self._query, self.where(path), span, limit)
        if reply.status in (404, 410):
            raise self.missing(path)
        if reply.status >= 300:
            raise RefusedError(
                f"{self.where(path)} was refused with HTTP {reply.status}. Check the URL and your access."
            )
        return reply.body

    def begin_writing(self, is_append: bool) -> None:
        raise self.read_only()


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    url: httpx2.URL

    @property
    def redirect(self) -> httpx2.URL | None:
        is_redirect = self.status in (301, 302, 303, 307, 308) and "location" in self.headers
        return self.url.join(self.headers["location"]) if is_redirect else None


class WebClient:
    def __init__(self, home: str, credentials: Mapping[str, str], expects_redirects: bool = False) -> None:
        self.credentials = dict(credentials)
        self._home = home
        self._expects_redirects = expects_redirects
        self._client = PerProcess(_new_client)
        self._targets: dict[str, httpx2.URL | None] = {}  # where each file was last found
        self._first_requests: dict[str, ProcessLock] = {}

    def is_home(self, url: httpx2.URL) -> bool:
        home = httpx2.URL(self._home)
        return (url.scheme, url.host, url.port) == (home.scheme, home.host, home.port)

    def get(self, url: str, where: str, span: range | None = None, limit: int = MAX_FILE_BYTES) -> Reply:
        """Return a reply with either the bytes asked for, or a status that trying again would not change."""
        reply = retrying(lambda: self._get_range(url, span) if span else self._follow(httpx2.URL(url), limit), where)
        if reply.status == 416:  # the file ends before the range begins
            return reply._replace(status=206, body=b"")
        if reply.status < 300:
            base.refuse_html(reply.body, where, reply.headers.get("content-type", ""))
        if reply.status < 300 and not span:
            base.check_size(max(len(reply.body), _declared_length(reply.headers)), limit, where)
        return reply

    def _get_range(self, url: str, span: range) -> Reply:
        """Fetch a range straight from where the file's first range was redirected, which spares the Hub's quota."""
        with self._first_requests.setdefault(url, ProcessLock()) if self._expects_redirects else nullcontext():
            if url not in self._targets:
                reply = self._request(httpx2.URL(url), span)
                self._targets[url] = reply.redirect
                if not reply.redirect:
                    return reply
        if target := self._targets[url]:
            with suppress(TransientError):
                if (reply := self._follow(target, span)).status < 300:
                    self._targets[url] = reply.url
                    return reply
            self._targets[url] = None  # it has expired, or was signed for one range only
        return self._follow(httpx2.URL(url), span)

    def _follow(self, url: httpx2.URL, wanted: SpanOrLimit) -> Reply:
        for _ in range(_MOST_REDIRECTS):
            reply = self._request(url, wanted)
            if not reply.redirect:
                break
            url = reply.redirect
        return reply

    def _request(self, url: httpx2.URL, wanted: SpanOrLimit) -> Reply:
        headers = dict(self.credentials) if self.is_home(url) else {}
        if isinstance(wanted, range):
            headers["range"] = f"bytes={wanted.start}-{wanted.stop - 1}"
        try:
            with self._client.get().stream("GET", url, headers=headers) as response:
                reply = Reply(response.status_code, response.headers, _body(response, wanted), url)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            is_unreachable = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            raise TransientError(cause_of(error), is_unreachable=is_unreachable) from None
        if reply.status in RETRIED_STATUSES:
            raise status_error(reply.status, reply.headers, reply.body)
        return reply


def _new_client() -> httpx2.Client:
    try:
        return httpx2.Client(headers={"user-agent": "easydub-store", "accept-encoding": "identity"}, timeout=_TIMEOUT)
    except (ValueError, ImportError, OSError, httpx2.InvalidURL) as error:
        raise StoreError(f"Cannot set up HTTP ({cause_of(error)}). Check your proxy settings.") from None


def _body(response: httpx2.Response, wanted: SpanOrLimit) -> bytes:
    is_too_large = isinstance(wanted, int) and _declared_length(response.headers) > wanted
    if response.status_code not in (200, 206) or is_too_large:
        return _read(response, _SHORT_BODY)  # which may give the reason, or show a web page
    span = range(wanted + 1) if isinstance(wanted, int) else wanted
    content_range = response.headers.get("content-range", "") if response.status_code == 206 else None
    return cut_to_span(_read(response, span.stop), content_range, span)


def _declared_length(headers: Mapping[str, str]) -> int:
    length = headers.get("content-length", "")
    return int(length) if length.isdecimal() else 0


def _read(response: httpx2.Response, enough: int) -> bytes:
    """Read a body until it ends or has more than `enough` bytes."""
    pieces = []
    size = 0
    for piece in response.iter_bytes():
        pieces.append(piece)
        size += len(piece)
        if size > enough:  # one of just that size is read to its end, which lets the connection be used again
            break
    return b"".join(pieces)
