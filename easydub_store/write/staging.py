"""Records of segments that are written but not yet committed, by which an interrupted job resumes."""

from collections.abc import Callable

import msgspec

from easydub_store._base.limits import MAX_MANIFEST_BYTES
from easydub_store._base.messages import StoreError
from easydub_store.storage.files import STAGING, shard_files, tidy_away
from easydub_store.storage.manifest import Segment, derived_id, segment_folder
from easydub_store.storage.snapshot import Snapshot


class Staging:
    """Gives the same job the same segment ids on every run. `job` is anything that fixes each byte that it writes.

    The ids change with each prune, which may still be deleting the files of the run before.
    """

    def __init__(self, base: Snapshot, job: object) -> None:
        self.backend = base.backend
        self._is_new_store = not base.version
        self._id = derived_id(base.manifest.last_prune, job)
        self._segment_ids: set[str] = set()
        self._earlier: set[str] = set()
        self._folders_before: set[str] = set()

    def begin(self) -> None:
        self._earlier = set(self.backend.walk(STAGING))
        self._folders_before = {path.partition(".zarr")[0] + ".zarr" for path in self.backend.walk("segments")}
        self.backend.write(_record_path(self._id), b"{}")  # also marks a new store's folder as ours

    def segment_id(self, name: object) -> str:
        segment_id = derived_id(self._id, name)
        self._segment_ids.add(segment_id)
        return segment_id

    def resume_or_write(self, name: object, write: Callable[[str], Segment]) -> Segment:
        """Return the segment that an earlier run wrote under this name, or else call `write(segment_id)` for it."""
        segment_id = self.segment_id(name)
        if not (segment := self.finished(segment_id)):
            segment = write(segment_id)
            self.record(segment)
        return segment

    def finished(self, segment_id: str) -> Segment | None:
        """Return the segment, if an earlier run wrote it and its files are still there."""
        if _record_path(segment_id) not in self._earlier:
            return None
        try:
            data = self.backend.read(_record_path(segment_id), limit=MAX_MANIFEST_BYTES)
            segment = msgspec.json.decode(data, type=Segment)
        except (msgspec.MsgspecError, StoreError, RecursionError):
            return None
        sizes = {path: entry.size for path, entry in self.backend.walk(segment.folder).items()}
        expected = shard_files(segment) | {f"{segment.folder}/zarr.json": segment.metadata}
        return segment if all(sizes.get(path) == content.size for path, content in expected.items()) else None

    def record(self, segment: Segment) -> None:
        self.backend.write(_record_path(segment.id), msgspec.json.encode(segment))

    def is_lost(self) -> bool:
        """Whether a new store's folder was emptied since `begin`. In an existing store the commit itself notices."""
        return self._is_new_store and self.backend.read_or_none(_record_path(self._id)) is None

    def end(self) -> None:
        tidy_away(self.backend, map(_record_path, (*self._segment_ids, self._id)))

    def discard(self) -> None:
        """Delete the segments that this run began. A version may name those that the same job wrote before."""
        for folder in set(map(segment_folder, self._segment_ids)) - self._folders_before:
            self.backend.delete(self.backend.walk(folder))
        self.end()


def _record_path(record_id: str) -> str:
    return f"{STAGING}/{record_id}.json"
