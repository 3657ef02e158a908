"""Merging small segments as appends leave them: five of 1 to 4 models into one, five of 5 to 24, and so on.

It is part of the append's own commit, and takes only segments that were committed before. So it adds no version, and
what it wrote still serves after a lost race.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate

from easydub_store._base.errors import DamageError
from easydub_store._base.limits import MIB
from easydub_store._base.notices import warn
from easydub_store.storage.manifest import Segment
from easydub_store.write.draft import Draft
from easydub_store.write.rewrite import Extract, rewrite

_FAN_IN = 5
_MOST_BYTES = 128 * MIB  # of one merge, so that a backlog is worked off over several appends


def merge_small_segments(draft: Draft) -> None:
    for key in draft.touched:
        committed = {segment.id for segment in draft.base.segments(key)}
        candidates = [segment for segment in draft.segments(key) if segment.id in committed and segment.is_small]
        for group in _full_tiers(candidates):
            write = partial(rewrite, draft.base, extract_of_all(group), draft.base.backend)
            try:
                draft.replace_segments(group, draft.once(("merge", key, *(each.id for each in group)), write))
            except DamageError as error:  # which is no reason to turn new models away
                warn(f"{error}")


def alike(segments: Iterable[Segment]) -> list[list[Segment]]:
    """Segments can merge if they differ only in their models: the same ensemble, origin, arrays and samples."""
    groups: dict[Extract, list[Segment]] = defaultdict(list)
    for segment in segments:
        groups[Extract.of(segment)._replace(model_ids=())].append(segment)
    return list(groups.values())


def extract_of_all(group: list[Segment]) -> Extract:
    model_ids = tuple(sorted(model for segment in group for model in segment.model_ids))
    return Extract.of(group[0])._replace(model_ids=model_ids)


def _full_tiers(segments: list[Segment]) -> Iterator[list[Segment]]:
    for group in alike(segments) if len(segments) >= _FAN_IN else ():
        tiers: dict[int, list[Segment]] = defaultdict(list)
        for segment in group:
            tiers[_tier(len(segment.model_ids))].append(segment)
        for tier in tiers.values():
            if len(tier) >= _FAN_IN:
                n_fitting = sum(total <= _MOST_BYTES for total in accumulate(segment.n_bytes for segment in tier))
                yield tier[:n_fitting]


def _tier(n_models: int) -> int:
    return 0 if n_models < _FAN_IN else 1 + _tier(n_models // _FAN_IN)
