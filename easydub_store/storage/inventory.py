"""Every file that a version of a store consists of, with its size and checksum."""

import re
from collections.abc import Iterable

from easydub_store.storage.backends.base import Backend, Entry, MissingError
from easydub_store.storage.draft import ModelRow
from easydub_store.storage.files import DamageError
from easydub_store.storage.manifest import Content, Segment
from easydub_store.storage.segments import shard_files, small_files

_CHECKPOINT = re.compile(r"checkpoints/[0-9a-f]{16}\.pt")


def segment_files(backend: Backend, segment: Segment) -> dict[str, Content]:
    return shard_files(segment) | small_files(backend, segment)


def checkpoint_files(backend: Backend, models: Iterable[ModelRow]) -> dict[str, Content]:
    """The checkpoints that the store itself holds, not those that stay in a source tree."""
    files = {}
    for model in models:
        if model["checkpoint_sha256"] is not None:
            if not _CHECKPOINT.fullmatch(model["checkpoint"] or ""):
                raise DamageError(
                    backend.where("tables"), f"names a checkpoint outside the store: {model['checkpoint']!r}"
                )
            files[model["checkpoint"]] = Content(model["checkpoint_size"], model["checkpoint_sha256"])
    return files


def is_intact(backend: Backend, path: str, content: Content, entry: Entry | None) -> bool:
    """`entry` is the file's line in a listing, which on the Hub has its checksum."""
    if entry is None or entry.size != content.size:
        return False
    if entry.stamp.startswith("sha256:"):
        return entry.stamp == f"sha256:{content.sha256}"
    try:
        return Content.of(backend.read(path)) == content
    except MissingError:
        return False
