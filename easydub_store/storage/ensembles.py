"""A version's segments by ensemble. The next version's are made from these without a pass over the unchanged ones."""

from bisect import insort
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING

from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey

if TYPE_CHECKING:
    from easydub_store.storage.manifest import Segment

Family = tuple[str, int | None]
Key = tuple[str, int | None, int | None]  # equal to an EnsembleKey, and quicker to make

_key_of = attrgetter(*EnsembleKey._fields)


@dataclass(frozen=True)
class Ensembles:
    segments: dict[Key, Sequence["Segment"]] = field(default_factory=dict)
    epochs: dict[Family, list[int | None]] = field(default_factory=dict)  # ascending, None first
    families: list[Family] = field(default_factory=list)  # in the order of EnsembleKey
    n_rows: int = 0  # of all segments together: a model counts once for each that holds part of it

    @staticmethod
    def of(segments: Iterable["Segment"]) -> "Ensembles":
        groups: dict[Key, list[Segment]] = {}
        for segment in segments:
            groups.setdefault(_key_of(segment), []).append(segment)
        return Ensembles().replacing(groups)

    def replacing(self, changed: Mapping[Key, Sequence["Segment"]]) -> "Ensembles":
        """An ensemble that is given no segments is gone."""
        segments, epochs, families, n_rows = dict(self.segments), dict(self.epochs), list(self.families), self.n_rows
        for key, new in changed.items():
            n_rows += _count_rows(new) - _count_rows(segments.get(key, ()))
            family, segments[key] = key[:2], new
            if family not in epochs:
                insort(families, family, key=_family_order)
            others = [epoch for epoch in epochs.get(family, ()) if epoch != key[2]]
            epochs[family] = sorted([*others, key[2]], key=_epoch_order) if new else others
            if not new:
                del segments[key]
            if not epochs[family]:
                del epochs[family]
                families.remove(family)
        return Ensembles(segments, epochs, families, n_rows)

    def changed_since(self, old: "Ensembles") -> list[EnsembleKey]:
        """Those that are new, gone, or have other segments."""
        before = old.segments
        keys = [key for key, segments in self.segments.items() if before.get(key) is not segments]
        return [EnsembleKey(*key) for key in (*keys, *(before.keys() - self.segments.keys()))]


def _count_rows(segments: Sequence["Segment"]) -> int:
    return sum([len(segment.model_ids) for segment in segments])


def _family_order(family: Family) -> tuple[bool, bool, str, int]:
    return family[0] != PRETRAIN, family[0] != ORACLE, family[0], family[1] or 0


def _epoch_order(epoch: int | None) -> int:
    return -1 if epoch is None else epoch
