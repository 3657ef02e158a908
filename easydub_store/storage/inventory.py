"""Every file that a version of a store consists of, with its size and checksum."""

import json
import re
import zlib
from collections.abc import Iterable
from typing import Annotated

import msgspec
import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import DamageError
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.files import read_checked
from easydub_store.storage.keys import ModelRow
from easydub_store.storage.manifest import ID, Content, LogEntry, Segment
from easydub_store.storage.pages import GZIP_WINDOW

_CHECKPOINT = re.compile(rf"checkpoints/{ID}\.pt")
_SMALL_FILE = r"\A[a-z0-9_]+/(zarr\.json|c\.0)\Z"


def page_files(entry: LogEntry) -> dict[str, Content]:
    return {path: page.content for page in entry.pages for path in (page.path, page.spare_path)}


def shard_files(segment: Segment) -> dict[str, Content]:
    return {
        segment.shard_path(name, shard): content
        for name, array in segment.arrays.items()
        for shard, content in enumerate(array.shards)
    }


def small_files(backend: Backend, segment: Segment) -> dict[str, Content]:
    """The group's zarr.json, and the files that it lists."""
    path = f"{segment.folder}/zarr.json"
    data = read_checked(backend, path, segment.metadata)
    try:
        listed = json.loads(data)["attributes"]["easydub_store"]["files"]
        files = msgspec.convert(listed, dict[Annotated[str, msgspec.Meta(pattern=_SMALL_FILE)], Content])
    except (msgspec.MsgspecError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamageError(backend.where(path), f"has no valid list of files ({error})") from None
    return {f"{segment.folder}/{name}": content for name, content in files.items()} | {path: segment.metadata}


def forget_ids_in(backend: Backend, segment: Segment, forget_set: int) -> Ints:
    """The sample ids of the columns of its copy of that set."""
    path = f"{segment.folder}/forget_{forget_set}_sample_id/c.0"
    if not (content := small_files(backend, segment).get(path)):
        raise DamageError(backend.where(path), "is not listed")
    return np.frombuffer(zlib.decompress(read_checked(backend, path, content), GZIP_WINDOW), "<i4").astype(np.int64)


def segment_files(backend: Backend, segment: Segment) -> dict[str, Content]:
    return shard_files(segment) | small_files(backend, segment)


def checkpoint_files(backend: Backend, models: Iterable[ModelRow]) -> dict[str, Content]:
    """The checkpoints that the store itself holds, not those that stay in a source tree."""
    files = {}
    for model in models:
        if model["checkpoint_sha256"] is not None:
            if not _CHECKPOINT.fullmatch(path := model["checkpoint"] or ""):
                raise DamageError(backend.where("tables"), f"names a checkpoint outside the store: {path!r}")
            files[path] = Content(model["checkpoint_size"], model["checkpoint_sha256"])
    return files
