"""The next version of a store while it is being put together."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints
from easydub_store._base.notices import warn
from easydub_store.storage import log
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.ensembles import Key
from easydub_store.storage.files import tidy_away
from easydub_store.storage.keys import EnsembleKey, ModelRow
from easydub_store.storage.manifest import FORMAT, Dataset, ForgetSet, Manifest, Model, Reservation, Segment
from easydub_store.storage.manifest_json import as_refusal
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.version_tables import models_table
from easydub_store.write import table_plan
from easydub_store.write.references import check_references

if TYPE_CHECKING:
    import pyarrow as pa

Written = TypeVar("Written")

_LABELS_AT_A_TIME = 2**20
# What these leave is opened with the fewest requests. Each takes far longer than writing the whole state does.
_WHOLE_AFTER = ("ingest", "copy", "compact", "prune", "repair")


class Draft:
    """Changes on top of `base`. Nothing is visible to readers until `commit` succeeds."""

    def __init__(self, base: Snapshot, loser: "Draft | None" = None) -> None:
        """`loser` is this change's draft that lost the last race. A prune since then may have swept its files away."""
        self.base = base
        self.manifest = base.manifest
        self.is_cache = False  # of a raw tree: nobody's store, and filled in any order
        self._labels: NDArray[Any] | None = None
        self._new_sets: dict[int, Ints] = {}
        self._table_paths: list[str] = []
        self._written: dict[Hashable, Any] = {}
        if loser and loser.base.manifest.last_prune == base.manifest.last_prune:
            self._written = loser._written  # noqa: SLF001

    @staticmethod
    def of_new_store(backend: Backend, dataset: Dataset) -> "Draft":
        return Draft(Snapshot(backend, Manifest(dataset)))

    @property
    def dataset(self) -> Dataset:
        return self.manifest.dataset

    @property
    def is_changed(self) -> bool:
        has_tables = self._labels is not None or bool(self._new_sets)
        return has_tables or not self.base.version or self.manifest != self.base.manifest

    @property
    def forget_indices(self) -> Mapping[int, Ints]:
        """A set is read only when its number is looked up."""
        stored: Any = self.base.all_forget_indices
        return ChainMap(self._new_sets, stored)

    @property
    def labels(self) -> Ints:
        return self.base.labels() if self._labels is None else self._labels

    @property
    def touched(self) -> list[EnsembleKey]:
        return self.manifest.ensembles.changed_since(self.base.manifest.ensembles)

    def segments(self, key: EnsembleKey) -> Sequence[Segment]:
        return self.manifest.ensembles.segments.get(key, ())

    def once(self, name: Hashable, write: Callable[[], Written]) -> Written:
        """Write files for this change, unless an earlier draft of it has."""
        if name not in self._written:
            self._written[name] = write()
        return self._written[name]

    def describe(self, **facts: Any) -> None:
        self._set(dataset=replace(self.dataset, **facts))

    def set_labels(self, labels: NDArray[np.integer[Any]]) -> None:
        """-1 where unknown. They are read again at the commit, a page at a time."""
        self._labels = labels
        parts = (labels[start : start + _LABELS_AT_A_TIME] for start in range(0, len(labels), _LABELS_AT_A_TIME))
        self.describe(n_labelled=sum(int(np.count_nonzero(part >= 0)) for part in parts))

    def put_table(self, name: str, table: "pa.Table | None") -> None:
        """Its file is written at once. None drops the name."""
        from easydub_store.storage.tables import write_table

        tables = {other: record for other, record in self.manifest.tables.items() if other != name}
        if table is not None:
            tables[name] = write_table(self.base.backend, table)
            self._table_paths.append(tables[name].path)
        self._set(tables=tables)

    def add_forget_set(self, record: ForgetSet, indices: Ints) -> None:
        self._new_sets = self._new_sets | {record.number: indices}
        records = {forget_set.number: forget_set for forget_set in (*self.manifest.forget_sets, record)}
        self._set(forget_sets=tuple(records[number] for number in sorted(records)))
        self.reserve_forget_sets(record.number)

    def reserve_forget_sets(self, highest: int) -> None:
        self._set(next_forget_set=max(self.manifest.next_forget_set, highest + 1))

    def next_model_id(self, key: EnsembleKey) -> int:
        reserved = [reservation.next_id for reservation in self.manifest.reservations if reservation.key == key]
        return max([0, *reserved, *(segment.model_ids[-1] + 1 for segment in self.segments(key))])

    def reserve_models(self, highest: Mapping[EnsembleKey, int]) -> None:
        reserved = {reservation.key: reservation.next_id for reservation in self.manifest.reservations}
        reserved |= {key: max(reserved.get(key, 0), model + 1) for key, model in highest.items()}
        self._set(reservations=tuple(Reservation(*key, next_id) for key, next_id in reserved.items()))

    def add_segment(self, segment: Segment, facts: Callable[[int], ModelRow] = lambda model_id: {}) -> None:
        """`facts` gives the `models` columns of each model that the store does not have yet."""
        others = self.segments(segment.key)
        new_ids = set(segment.model_ids).difference(*(other.model_ids for other in others))
        common = {**segment.key._asdict(), "origin": segment.origin}
        rows = [self._row({**facts(model), **common, "model_id": model}) for model in sorted(new_ids)]
        self._set_segments({segment.key: [*others, segment]})
        self._set(models=(*self.manifest.models, *rows))

    def replace_segments(self, old: Iterable[Segment], new: Segment) -> None:
        """`new` holds the same models as the old ones, so the tables stay."""
        gone = {segment.id for segment in old}
        self._set_segments({new.key: [*(each for each in self.segments(new.key) if each.id not in gone), new]})

    def remove(self, keys: Iterable[EnsembleKey]) -> None:
        gone = set(keys)
        self._set_segments(dict.fromkeys(gone, ()))
        methods = {key.method for key in gone}  # which is quicker to ask first
        self._set(models=tuple(row for row in self.manifest.models if row.method not in methods or row.key not in gone))

    def rename(self, old: str, new: str) -> None:
        """Give one of the base's methods another name. No file of a segment changes."""
        keys = [key for key in self.base.ensembles() if key.method == old]
        segments = [segment for key in keys for segment in self.base.segments(key)]
        self.remove(keys)
        for segment in segments:
            rows = {model: self.base.models[segment.key, model] for model in segment.model_ids}
            self.add_segment(replace(segment, method=new, written_as=segment.written_as or old), rows.__getitem__)
        reservations = [each for each in self.manifest.reservations if each.method == old]
        self.reserve_models({each.key._replace(method=new): each.next_id - 1 for each in reservations})

    def commit(self, operation: str) -> Snapshot | None:
        """None if another writer made the next version first."""
        base, backend = self.base, self.base.backend
        notices = list(check_references(base, Snapshot(backend, self.manifest), () if self.is_cache else self.touched))
        is_upgrade = base.manifest.entry.format < FORMAT
        is_whole = is_upgrade or not base.version or operation in _WHOLE_AFTER
        is_whole = is_whole or table_plan.is_models_table_stale(self.manifest)
        with base.reading():
            self._write_tables(is_whole)
            committed = log.commit(backend, base.manifest, self.manifest, operation, is_whole)
        if committed is None:
            tidy_away(backend, self._table_paths)
            return None
        if is_upgrade and not self.is_cache:
            notices.append(
                f"{base.where} is in store format {FORMAT} from version {committed.version} on, which a release "
                "that knows only format 1 cannot read. Upgrade easydub-store wherever the store is used, or open "
                f"`version={base.version}` there."
            )
        for notice in notices:
            warn(notice)
        return Snapshot(backend, committed)

    def _write_tables(self, is_whole: bool) -> None:
        base = self.base
        if self._labels is not None or not base.version:
            from easydub_store.storage.tables import label_tables

            for name, table in label_tables(self.dataset, self._labels):
                self.put_table(name, table)
        if self._new_sets:
            planned = table_plan.forget_set_tables(base.manifest, self.manifest, self._new_sets, self.forget_indices)
            for name, table in planned:
                self.put_table(name, table)
        if is_whole and not table_plan.is_models_table_exact(self.manifest):
            models = models_table(base.backend, self.manifest, base.stored_table("models"))
            self.put_table("models", models if len(models) else None)
            self._set(models=())

    def _row(self, row: ModelRow) -> Model:
        plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in row.items()}
        with as_refusal(self.base.backend.where("log")):
            return msgspec.convert(plain, Model)

    def _set_segments(self, changed: Mapping[Key, Sequence[Segment]]) -> None:
        self._set(ensembles=self.manifest.ensembles.replacing(changed))

    def _set(self, **fields: Any) -> None:
        self.manifest = replace(self.manifest, **fields)
