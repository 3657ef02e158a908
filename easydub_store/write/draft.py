"""The next version of a store while it is being put together."""

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from msgspec.structs import replace

from easydub_store._base.arrays import Ints
from easydub_store.storage import log
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import EnsembleKey, ModelRow, key_of
from easydub_store.storage.manifest import Dataset, ForgetSet, Manifest, Reservation, Segment
from easydub_store.storage.snapshot import Snapshot

if TYPE_CHECKING:
    import pyarrow as pa

Written = TypeVar("Written")


class Draft:
    """Changes on top of `base`. Nothing is visible to readers until `commit` succeeds."""

    def __init__(self, base: Snapshot, loser: "Draft | None" = None) -> None:
        """`loser` is this change's draft that lost the last race. A prune since then may have swept its files away."""
        self.base = base
        self.manifest = base.manifest
        self._labels: Ints | None = None
        self._forget_indices: dict[int, Ints] | None = None
        self._models: list[ModelRow] | None = None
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
        tables = (self._labels, self._forget_indices, self._models)
        return (
            not self.base.version or self.manifest != self.base.manifest or any(table is not None for table in tables)
        )

    @property
    def forget_indices(self) -> dict[int, Ints]:
        return self.base.all_forget_indices if self._forget_indices is None else self._forget_indices

    @property
    def labels(self) -> Ints:
        return self.base.labels() if self._labels is None else self._labels

    def once(self, name: Hashable, write: Callable[[], Written]) -> Written:
        """Write files for this change, unless an earlier draft of it has."""
        if name not in self._written:
            self._written[name] = write()
        return self._written[name]

    def describe(self, **facts: Any) -> None:
        self.manifest = replace(self.manifest, dataset=replace(self.dataset, **facts))

    def set_labels(self, labels: Ints) -> None:
        self._labels = labels
        blocks = (labels[start : start + 2**20] for start in range(0, len(labels), 2**20))
        self.describe(n_labelled=sum(int(np.count_nonzero(block >= 0)) for block in blocks))

    def put_table(self, name: str, table: "pa.Table | None") -> None:
        """Its file is written at once. None drops the name."""
        from easydub_store.storage import tables

        others = {other: record for other, record in self.manifest.tables.items() if other != name}
        written = {} if table is None else {name: tables.write_table(self.base.backend, table)}
        self.manifest = replace(self.manifest, tables=others | written)

    def rename(self, old: str, new: str) -> None:
        """Give a method another name. No file of a segment changes."""
        segments = [
            replace(s, method=new, written_as=s.written_as or old) if s.method == old else s
            for s in self.manifest.segments
        ]
        self._models = [row | {"method": new} if row["method"] == old else row for row in self._model_rows()]
        self.manifest = replace(self.manifest, segments=tuple(segments))
        for reservation in self.manifest.reservations:
            if reservation.method == old:
                self.reserve_models(reservation.key._replace(method=new), reservation.next_id - 1)

    def add_forget_set(self, record: ForgetSet, indices: Ints) -> None:
        self._forget_indices = self.forget_indices | {record.number: indices}
        records = {forget_set.number: forget_set for forget_set in (*self.manifest.forget_sets, record)}
        self.manifest = replace(self.manifest, forget_sets=tuple(records[number] for number in sorted(records)))
        self.reserve_forget_sets(record.number)

    def reserve_forget_sets(self, highest: int) -> None:
        self.manifest = replace(self.manifest, next_forget_set=max(self.manifest.next_forget_set, highest + 1))

    def next_model_id(self, key: EnsembleKey) -> int:
        reserved = [reservation.next_id for reservation in self.manifest.reservations if reservation.key == key]
        return max([0, *reserved, *(s.model_ids[-1] + 1 for s in self.manifest.segments if s.key == key)])

    def reserve_models(self, key: EnsembleKey, highest: int) -> None:
        reserved = {reservation.key: reservation.next_id for reservation in self.manifest.reservations}
        reserved[key] = max(reserved.get(key, 0), highest + 1)
        self.manifest = replace(self.manifest, reservations=tuple(Reservation(*k, n) for k, n in reserved.items()))

    def add_segment(self, segment: Segment, facts: Callable[[int], ModelRow] = lambda model_id: {}) -> None:
        """`facts` gives the `models` columns of each model that the store does not have yet."""
        known = {model for other in self.manifest.segments if other.key == segment.key for model in other.model_ids}
        common = {**segment.key._asdict(), "origin": segment.origin}
        if rows := [{**facts(model), **common, "model_id": model} for model in segment.model_ids if model not in known]:
            self._model_rows().extend(rows)
        self.manifest = replace(self.manifest, segments=(*self.manifest.segments, segment))

    def rewrite_table(self, name: str) -> None:
        """Write the base's table again, as a new file."""
        if name == "samples":
            self._labels = self.labels
        elif name == "forget_sets":
            self._forget_indices = self.forget_indices
        else:
            self._model_rows()

    def replace_segments(self, old: Iterable[Segment], new: Segment) -> None:
        """`new` holds the same models as the old ones, so the tables stay."""
        gone = {segment.id for segment in old}
        self.manifest = replace(self.manifest, segments=(*(s for s in self.manifest.segments if s.id not in gone), new))

    def remove(self, keys: Iterable[EnsembleKey]) -> None:
        gone = set(keys)
        self._models = [row for row in self._model_rows() if key_of(row) not in gone]
        self.manifest = replace(self.manifest, segments=tuple(s for s in self.manifest.segments if s.key not in gone))

    def commit(self, operation: str) -> Snapshot | None:
        """None if another writer made the next version first."""
        from easydub_store.storage import tables

        backend = self.base.backend
        changed: dict[str, pa.Table] = {}
        if self._labels is not None or not self.base.version:
            for name, table in tables.label_tables(self.dataset, self._labels):
                self.put_table(name, table)
        if self._forget_indices is not None:
            changed["forget_sets"] = tables.forget_sets_table(self.manifest.forget_sets, self._forget_indices)
        if self._models is not None:
            changed["models"] = tables.models_table(self._models)
        written = {name: tables.write_table(backend, table) for name, table in changed.items()}
        committed = log.commit(backend, replace(self.manifest, tables=self.manifest.tables | written), operation)
        if committed is None:
            backend.delete(table.path for table in written.values())
            return None
        return Snapshot(backend, committed)

    def _model_rows(self) -> list[ModelRow]:
        if self._models is None:
            self._models = list(self.base.models.values())
        return self._models
