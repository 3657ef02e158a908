"""Places that hold files. Everything above this package sees only `Backend`."""

import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from easydub_store._base.messages import StoreError
from easydub_store.storage.backends.base import Backend, MissingError
from easydub_store.storage.cache import Cache, size_limit

Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None

_HUB_PAGE = re.compile(r"https://huggingface\.co/(datasets/[\w.-]+/[\w.-]+)(?:/tree/([^/]+)(/.*)?)?/?")


def open_backend(location: Location, storage_options: Options = None, cache: bool = True) -> Backend:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise StoreError(f"{location!r} is not a path or a URL.")
    url = os.fspath(location)
    options = dict(storage_options or {})
    if page := _HUB_PAGE.fullmatch(url):  # copied from a browser
        url = f"hf://{page[1]}@{page[2] or 'main'}{page[3] or ''}"
    scheme = url.partition("://")[0].lower() if "://" in url else "file"
    if scheme == "file":
        from easydub_store.storage.backends.local import LocalBackend

        return LocalBackend(url.removeprefix("file://"))
    backend: Backend
    if scheme in ("s3", "s3a"):
        from easydub_store.storage.backends.s3 import S3Backend

        backend = S3Backend(url, options)
    elif scheme in ("gs", "gcs"):
        from easydub_store.storage.backends.generic import GcsBackend

        backend = GcsBackend(url, options)
    elif scheme in ("http", "https"):
        from easydub_store.storage.backends.http import HttpBackend

        backend = HttpBackend(url, options)
    elif scheme == "hf" and not url.startswith("hf://buckets/"):
        from easydub_store.storage.backends.hub import HubBackend

        backend = HubBackend(url, options)
    else:
        from easydub_store.storage.backends.generic import FsspecBackend

        return FsspecBackend(url, options)  # not cached: it may be in memory or an archive, or cache itself
    backend.cache = Cache(size_limit() if cache else 0)
    return backend


def read_file(location: Location) -> bytes:
    """Read one of the user's files, from a path or a URL."""
    backend = open_backend(location)
    try:
        return backend.at("..").read(posixpath.basename(backend.root))
    except MissingError as error:
        raise StoreError(f"{error} Check the path.") from None
