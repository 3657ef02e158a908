"""A static web host: it can be read, but not listed or written."""

import base64
import hashlib
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from easydub_store._base.errors import StoreError
from easydub_store._base.limits import MAX_FILE_BYTES
from easydub_store.storage.backends.base import Backend, RefusedError, check_options, without_secrets
from easydub_store.storage.backends.web import WebClient


class HttpBackend(Backend):
    can_list = False
    has_slow_listing = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        check_options(options, ["headers"], without_secrets(url))
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise StoreError(f"{without_secrets(url)} is not a valid URL.") from None
        self._host, self.root = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", unquote(parts.path).rstrip("/")
        self._query = parts.query and f"?{parts.query}"  # a signature for the whole folder
        headers = dict(options.get("headers") or {})
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"
        self._web = WebClient(self._host, headers)

    @property
    def identity(self) -> str:
        """A host may choose what it serves by the query string or the login."""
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
