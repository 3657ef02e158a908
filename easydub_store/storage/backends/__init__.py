"""Places that hold files. Everything above this package sees only `Backend`."""

import os
import posixpath
from collections.abc import Mapping
from typing import Any

from easydub_store.errors import StoreError
from easydub_store.storage.backends.base import Backend, MissingError

Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None


def open_backend(location: Location, storage_options: Options = None) -> Backend:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise StoreError(f"{location!r} is not a path or a URL.")
    url, options = os.fspath(location), dict(storage_options or {})
    scheme = url.partition("://")[0].lower() if "://" in url else "file"
    if scheme == "file":
        from easydub_store.storage.backends.local import LocalBackend

        return LocalBackend(url.removeprefix("file://"))
    from easydub_store.storage.backends.generic import FsspecBackend

    return FsspecBackend.from_url(url, options)


def read_file(location: Location) -> bytes:
    """One file of the user's, from a path or a URL."""
    backend = open_backend(location)
    try:
        return backend.at("..").read(posixpath.basename(backend.root))
    except MissingError as error:
        raise StoreError(f"{error} Check the path.") from None
