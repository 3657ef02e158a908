"""Merging each ensemble into one segment, and the log into one entry. Ids and values stay as they are."""

from contextlib import suppress
from functools import partial

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.limits import MIB
from easydub_store._base.notices import progress
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.log import PrunedError
from easydub_store.storage.manifest import FORMAT, Segment
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.draft import Draft
from easydub_store.write.prune import Freed, prune
from easydub_store.write.rewrite import rewrite
from easydub_store.write.staging import Staging
from easydub_store.write.tiers import alike, extract_of_all
from easydub_store.write.transaction import latest_for_writing, update

# A segment this large, and this many times all the others together, is not worth writing again for their sake.
_LARGE_BYTES = 32 * MIB
_DOMINANCE = 4


def compact(backend: Backend, keep_days: float | None, upgrade: bool = False) -> tuple[Snapshot, pa.Table]:
    """Merge, and with `keep_days`, prune. With `upgrade`, every segment of format 1 is written again."""
    snapshot, n_saved = _merge(backend, upgrade)
    n_segments = len(snapshot.manifest.segments)
    snapshot, freed = (snapshot, Freed()) if keep_days is None else prune(backend, keep_days)
    counts = {"n_segments_before": n_segments + n_saved, "n_segments": n_segments, **freed._asdict()}
    return snapshot, arrow.one_row_of_counts(version=snapshot.version, **counts)


def _merge(backend: Backend, upgrade: bool) -> tuple[Snapshot, int]:
    """Returns the new version, and how many fewer segments it has."""
    while True:
        base = latest_for_writing(backend)
        groups, entry = mergeable(base, upgrade), base.manifest.entry
        with suppress(PrunedError):
            if groups:
                snapshot, n_saved = _attempt(base, groups)
                if n_saved is not None:
                    return snapshot, n_saved
            elif not entry.pages and not (upgrade and entry.format < FORMAT):
                return base, 0
            elif gathered := Draft(base).commit("compact"):  # which needs no pages
                return gathered, 0


def mergeable(snapshot: Snapshot, upgrade: bool) -> list[list[Segment]]:
    groups = []
    for group in alike(snapshot.manifest.segments):
        group.sort(key=lambda segment: segment.n_bytes)
        while group and group[-1].n_bytes > max(_LARGE_BYTES, _DOMINANCE * sum(each.n_bytes for each in group[:-1])):
            groups.append([group.pop()])
        groups.append(group)
    return [group for group in groups if len(group) > 1 or (upgrade and group and not group[0].is_sealed)]


def _attempt(base: Snapshot, groups: list[list[Segment]]) -> tuple[Snapshot, int | None]:
    """The merging is done before the commit, so that busy writers cannot starve it. None if they made it useless."""
    backend, staging = base.backend, Staging(base.backend, base, "compact")
    staging.begin()
    merged = []
    with progress("Merging segments", sum(map(len, groups))) as advance:
        for group in groups:
            write = partial(rewrite, base, extract_of_all(group), backend)
            merged.append(staging.resume_or_write(sorted(map(repr, group)), write))
            advance(len(group))

    def change(draft: Draft) -> int | None:
        if draft.base.manifest.last_prune != base.manifest.last_prune:
            return None
        live = {segment.id: segment for segment in draft.manifest.segments}
        for group, segment in zip(groups, merged, strict=True):
            if all(live.get(old.id) == old for old in group):  # and not removed or replaced meanwhile
                draft.replace_segments(group, segment)
        return len(live) - len(draft.manifest.segments) if draft.is_changed else None

    result = update(backend, "compact", change)
    staging.end()
    return result
