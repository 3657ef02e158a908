"""Merging the small segments that appends leave. Ids, values and tables stay as they are."""

from collections import defaultdict
from functools import partial

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.limits import MIB
from easydub_store._base.notices import progress
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.log import PrunedError
from easydub_store.storage.manifest import Segment
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.draft import Draft
from easydub_store.write.prune import Freed, prune
from easydub_store.write.rewrite import Extract, rewrite
from easydub_store.write.staging import Staging
from easydub_store.write.transaction import latest_for_writing, update

# A segment this large, and this many times all the others together, is not worth writing again for their sake.
_LARGE_BYTES = 32 * MIB
_DOMINANCE = 4


def compact(backend: Backend, keep_days: float | None) -> tuple[Snapshot, pa.Table]:
    """Merge, and with `keep_days`, prune."""
    snapshot, n_saved = _merge(backend)
    n_segments = len(snapshot.manifest.segments)
    snapshot, freed = (snapshot, Freed()) if keep_days is None else prune(backend, keep_days)
    counts = {"n_segments_before": n_segments + n_saved, "n_segments": n_segments, **freed._asdict()}
    return snapshot, arrow.one_row_of_counts(version=snapshot.version, **counts)


def _merge(backend: Backend) -> tuple[Snapshot, int]:
    """Returns the new version, and how many fewer segments it has."""
    while True:
        base = latest_for_writing(backend)
        if not (groups := mergeable(base)):
            return base, 0
        try:
            snapshot, n_saved = _attempt(base, groups)
        except PrunedError:
            continue
        if n_saved:
            return snapshot, n_saved


def mergeable(snapshot: Snapshot) -> list[list[Segment]]:
    """Segments merge if they differ only in their models: the same ensemble, origin, arrays and samples."""
    alike: dict[Extract, list[Segment]] = defaultdict(list)
    for segment in snapshot.manifest.segments:
        alike[Extract.of(segment)._replace(model_ids=())].append(segment)
    groups = [sorted(group, key=lambda segment: segment.n_bytes) for group in alike.values()]
    for group in groups:
        while group and group[-1].n_bytes > max(_LARGE_BYTES, _DOMINANCE * sum(each.n_bytes for each in group[:-1])):
            group.pop()
    return [group for group in groups if len(group) > 1]


def _attempt(base: Snapshot, groups: list[list[Segment]]) -> tuple[Snapshot, int]:
    """The merging is done before the commit, so that busy writers cannot starve it."""
    backend, staging = base.backend, Staging(base.backend, base, "compact")
    staging.begin()
    merged = []
    with progress("Merging segments", sum(map(len, groups))) as advance:
        for group in groups:
            model_ids = tuple(sorted(model for segment in group for model in segment.model_ids))
            extract = Extract.of(group[0])._replace(model_ids=model_ids)
            merged.append(staging.resume_or_write(sorted(map(repr, group)), partial(rewrite, base, extract, backend)))
            advance(len(group))

    def change(draft: Draft) -> int:
        if draft.base.manifest.last_prune != base.manifest.last_prune:
            return 0
        live = {segment.id: segment for segment in draft.manifest.segments}
        for group, segment in zip(groups, merged, strict=True):
            if all(live.get(old.id) == old for old in group):  # and not removed or replaced meanwhile
                draft.replace_segments(group, segment)
        return len(live) - len(draft.manifest.segments)

    result = update(backend, "compact", change)
    staging.end()
    return result
