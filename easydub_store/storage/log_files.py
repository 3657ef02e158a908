"""The numbered files of the log: where each lies, and which is the latest."""

import json
import re
from contextlib import suppress

from easydub_store._base.limits import MAX_MANIFEST_BYTES
from easydub_store.storage.backends.base import Backend, MissingError, OversizeError, RefusedError
from easydub_store.storage.files import HINT, SPARE
from easydub_store.storage.manifest import FORMAT, Content

_VERSIONS_IN_A_FOLDER = 5000  # which leaves log/ room for as many folders, within the Hub's 10,000 entries
_MAX_VERSION = 10**8 - 1
_MAX_HINT_BYTES = 4096
_FILE, _FOLDER = re.compile(r"[0-9]{8}\.json"), re.compile(r"[0-9]{8}")


def manifest_path(version: int, after_format: int = FORMAT) -> str:
    """The format of the version before it decides, so that all who race for a version race for one file."""
    first = version - version % _VERSIONS_IN_A_FOLDER
    return f"log/{first:08d}/{version:08d}.json" if first and after_format > 1 else f"log/{version:08d}.json"


def possible_paths(version: int) -> list[str]:
    return list(dict.fromkeys([manifest_path(version), manifest_path(version, after_format=1)]))


def read_version(backend: Backend, version: int) -> bytes | None:
    found = (backend.read_or_none(path, MAX_MANIFEST_BYTES) for path in possible_paths(version))
    return next((data for data in found if data is not None), None)


def stored_path(backend: Backend, version: int) -> str:
    """Where the version's file is or, if it is lost, belongs."""
    usual, *others = possible_paths(version)
    for path in others:
        with suppress(MissingError):
            backend.read(path, range(1))
            return path
    return usual


def last_listed(backend: Backend) -> int:
    names = backend.names("log")
    for folder in sorted((name for name in names if len(name) == 8 and _FOLDER.fullmatch(name)), reverse=True):
        if version := _highest(backend.names(f"log/{folder}")):
            return version
    return _highest(names)


def _highest(names: list[str]) -> int:
    while names:
        if _FILE.fullmatch(last := max(names)):
            return int(last[:8])
        names = [name for name in names if name != last and name[:1].isdigit()]
    return 0


def find_latest(backend: Backend, hinted: int) -> tuple[int, bytes | None]:
    """The latest version, or 0; and its file, if that was read on the way."""
    if backend.can_list and not (backend.has_slow_listing and hinted):
        return max(hinted, last_listed(backend)), None
    return _probe(backend, hinted)


def _probe(backend: Backend, version: int) -> tuple[int, bytes | None]:
    """Numbers have no gaps, so steps can double and then halve."""
    found, absent, step = None, _MAX_VERSION + 1, 1
    while version + 1 < absent:
        trial = min(version + step, (version + absent) // 2)
        try:
            data = read_version(backend, trial)
        except RefusedError:  # how a host that may not be listed says "no such file"
            if not version:
                raise
            data = None
        if data is None:
            absent = trial
        else:
            version, found, step = trial, data, 2 * step
    return version, found


def read_hint(backend: Backend) -> tuple[int, str]:
    """The version that the hint names and its checksum, or 0."""
    with suppress(ValueError, TypeError, KeyError, RecursionError, OversizeError):
        hint = json.loads(backend.read_or_none(HINT, _MAX_HINT_BYTES) or b"")
        if type(hint["version"]) is int and 0 < hint["version"] <= _MAX_VERSION:
            return hint["version"], str(hint.get("sha256", ""))
    return 0, ""


def companions(version: int, data: bytes) -> dict[str, bytes]:
    """The files that follow the latest entry: a pointer to it, and a copy from which to repair it."""
    return {HINT: json.dumps({"version": version, "sha256": Content.of(data).sha256}).encode(), SPARE: data}
