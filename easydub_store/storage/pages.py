"""Pages: older changes that an entry of the log names, so that it need not repeat them.

Each page is more than twice the size of the next. So N commits leave about log N pages, and write each record about
log N times.
"""

import zlib
from collections.abc import Sequence

import msgspec

from easydub_store._base.errors import DamageError, StoreError
from easydub_store._base.guards import check_json_depth
from easydub_store._base.limits import MAX_MANIFEST_BYTES, in_units
from easydub_store._base.threads import run_threads
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.changes import combine, contents
from easydub_store.storage.files import read_checked
from easydub_store.storage.manifest import Changes, Content, LogEntry, Page, new_file_id
from easydub_store.storage.manifest_json import as_damage

GZIP_WINDOW = 31

_MOST_REPEATED_BYTES = 3000
_RATIO = 2


class Pages:
    """Remembers those of the version that it last dealt with, since the next one shares most of them."""

    def __init__(self) -> None:
        self._known: dict[Page, Changes] = {}

    def read(self, backend: Backend, pages: Sequence[Page]) -> list[Changes]:
        known = self._known
        read = run_threads(lambda page: known.get(page) or _read(backend, page), pages, backend.n_connections)
        self._known = dict(zip(pages, read, strict=True))
        return read

    def follow(self, backend: Backend, base: LogEntry, changes: Changes) -> tuple[tuple[Page, ...], Changes]:
        """The pages and the own changes of the entry after `base`. It may write one page."""
        n_bytes = len(msgspec.json.encode(contents(base)))
        if n_bytes <= _MOST_REPEATED_BYTES:
            return base.pages, combine([base, changes], is_whole=not base.pages)
        n_kept = len(base.pages)
        while n_kept and base.pages[n_kept - 1].n_bytes <= _RATIO * n_bytes:
            n_kept -= 1
            n_bytes += base.pages[n_kept].n_bytes
        merged = combine([*self.read(backend, base.pages)[n_kept:], base], is_whole=not n_kept)
        page = _write(backend, merged)
        self._known = self._known | {page: merged}
        return (*base.pages[:n_kept], page), changes


def _write(backend: Backend, changes: Changes) -> Page:
    text = msgspec.json.encode(changes)
    if len(text) > MAX_MANIFEST_BYTES:
        raise StoreError(f"{backend.where('pages')} would pass {in_units(MAX_MANIFEST_BYTES)}. Run `compact` first.")
    data = zlib.compress(text, level=1, wbits=GZIP_WINDOW)
    page = Page(new_file_id(), Content.of(data), len(text))
    for path in (page.path, page.spare_path):  # no source could make a lost page again
        backend.write(path, data)
    return page


def _read(backend: Backend, page: Page) -> Changes:
    try:
        data = read_checked(backend, page.path, page.content)
    except DamageError as error:
        try:
            data = read_checked(backend, page.spare_path, page.content)
        except DamageError:
            raise error from None
    with as_damage(backend.where(page.path)):
        try:
            text = zlib.decompressobj(GZIP_WINDOW).decompress(data, page.n_bytes)
        except zlib.error as error:
            raise ValueError(error) from None
        check_json_depth(text)
        return msgspec.json.decode(text, type=Changes)
