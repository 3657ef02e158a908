"""The forget sets and the `models` table of one version, put together from where they are stored."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import asdict

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import DamageError
from easydub_store._base.forks import cached_property
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.inventory import forget_ids_in
from easydub_store.storage.keys import ORACLE, EnsembleKey, array_name
from easydub_store.storage.manifest import Manifest
from easydub_store.storage.manifest_checks import forget_set_table, held_models

if TYPE_CHECKING:
    import pyarrow as pa


class Members:
    """The samples of one forget set."""

    def __init__(self, ids: Ints) -> None:
        self.ids = ids
        ids.flags.writeable = False

    @cached_property
    def order(self) -> Ints:
        return np.argsort(self.ids, kind="stable")

    @cached_property
    def ascending(self) -> Ints:
        return self.ids[self.order]

    def positions(self, sample_ids: Ints) -> Ints:
        """Where each stands in the set's own order, or -1."""
        nearest = np.minimum(np.searchsorted(self.ascending, sample_ids), len(self.ids) - 1)
        return np.where(self.ascending[nearest] == sample_ids, self.order[nearest], -1)


class ForgetSets(Mapping[int, Ints]):
    """Each set's sample ids by its number, read when they are first asked for."""

    def __init__(self, backend: Backend, manifest: Manifest, load: Callable[[str], "pa.Table"]) -> None:
        self._backend, self._manifest, self._load = backend, manifest, load
        self.records = {record.number: record for record in manifest.forget_sets}
        self._ids: dict[int, Ints] = {}
        self._members: dict[int, Members] = {}

    def __getitem__(self, number: int) -> Ints:
        if number not in self._ids:
            self._ids[number] = self.read(number).ids
        return self._ids[number]

    def __contains__(self, number: object) -> bool:
        return number in self.records

    def __iter__(self) -> Iterator[int]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def members(self, number: int) -> Members:
        """For queries. A write goes by the table, and so meets any damage to it."""
        if number not in self._members:
            self._members[number] = self._from_copy(number) or self.read(number)
        return self._members[number]

    def read(self, number: int) -> Members:
        """Checked against the manifest, and not kept."""
        from easydub_store._base import arrow

        stored = self._manifest.tables
        name = forget_set_table(number) if forget_set_table(number) in stored else "forget_sets"
        table = self._load(name)
        ids = arrow.to_numpy(table["sample_id"])
        members = Members(ids[arrow.to_numpy(table["forget_set"]) == number] if name == "forget_sets" else ids)
        if not self._fits(members, number):
            where = self._backend.where(stored[name].path)
            raise DamageError(where, f"has samples for forget set {number} that do not fit the manifest")
        return members

    def _from_copy(self, number: int) -> Members | None:
        """From a disk, reading the oracles' copy takes less time than importing Arrow for the table."""
        name, ensembles = array_name("margins", number), self._manifest.ensembles
        keys = [(ORACLE, number, epoch) for epoch in ensembles.epochs.get((ORACLE, number), ())]
        holders = [segment for key in keys for segment in ensembles.segments[key] if name in segment.arrays]
        if holders and self._backend.is_local:
            with suppress(DamageError, zlib.error, ValueError):
                members = Members(forget_ids_in(self._backend, holders[0], number))
                return members if self._fits(members, number) else None
        return None

    def _fits(self, members: Members, number: int) -> bool:
        ids, n_train = members.ascending, self._manifest.dataset.n_train
        is_whole = len(ids) == self.records[number].size
        return bool(is_whole and ids[0] >= 0 and ids[-1] < n_train and (ids[1:] > ids[:-1]).all())


def models_table(backend: Backend, manifest: Manifest, stored: "pa.Table") -> "pa.Table":
    """The stored rows that still count, and then the manifest's own."""
    import pyarrow as pa

    from easydub_store._base import arrow
    from easydub_store.storage import tables

    held = held_models(manifest)
    if not manifest.models and len(stored) == len(held):
        return stored
    newer = {(*row.key, row.model_id): row for row in manifest.models}
    names = zip(*(stored[column].to_pylist() for column in (*EnsembleKey._fields, "model_id")), strict=True)
    kept = stored.filter(arrow.from_numpy(np.array([name in held and name not in newer for name in names], bool)))
    table = pa.concat_tables([kept, tables.models_table([asdict(row) for name, row in newer.items() if name in held])])
    if len(table) != len(held):
        where = backend.where(manifest.tables["models"].path if "models" in manifest.tables else "log")
        raise DamageError(where, "lists other models than the segments hold")
    return table.combine_chunks()
