"""Records of segments that are written but not yet committed, by which an interrupted job resumes."""

import hashlib
from contextlib import suppress

import msgspec

from easydub_store.errors import StoreError
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.log import STAGING
from easydub_store.storage.manifest import Segment, segment_folder
from easydub_store.storage.segments import shard_files


class Staging:
    """`job` is any text that fixes every byte that the job will write, so the same job gets the same segment ids."""

    def __init__(self, backend: Backend, job: str) -> None:
        self._backend = backend
        self._id = _digest(job)
        self._segment_ids: set[str] = set()
        self._earlier: set[str] = set()

    def begin(self) -> None:
        self._earlier = {entry.name for entry in self._backend.entries(STAGING)}
        self._backend.write(f"{STAGING}/{self._id}.json", b"{}")  # also marks a new store's folder as ours

    def segment_id(self, number: int) -> str:
        segment_id = _digest(f"{self._id} {number}")
        self._segment_ids.add(segment_id)
        return segment_id

    def finished(self, segment_id: str) -> Segment | None:
        """The segment, if an earlier run wrote it and its files are still there."""
        if f"{segment_id}.json" not in self._earlier:
            return None
        try:
            segment = msgspec.json.decode(self._backend.read(f"{STAGING}/{segment_id}.json"), type=Segment)
        except (msgspec.MsgspecError, StoreError):
            return None
        sizes = {path: entry.size for path, entry in self._backend.walk(segment.folder).items()}
        expected = shard_files(segment) | {f"{segment.folder}/zarr.json": segment.metadata}
        return segment if all(sizes.get(path) == content.size for path, content in expected.items()) else None

    def record(self, segment: Segment) -> None:
        self._backend.write(f"{STAGING}/{segment.id}.json", msgspec.json.encode(segment))

    def end(self) -> None:
        with suppress(StoreError):  # leftovers do no harm
            self._backend.delete(f"{STAGING}/{name}.json" for name in (*self._segment_ids, self._id))

    def discard(self) -> None:
        for segment_id in self._segment_ids:
            self._backend.delete(self._backend.walk(segment_folder(segment_id)))
        self.end()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
