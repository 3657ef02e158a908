"""The forget sets and the `models` table of one version, put together from where they are stored."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import asdict

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import DamageError
from easydub_store._base.forks import cached_property
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.manifest import Manifest
from easydub_store.storage.manifest_checks import forget_set_table, held_models

if TYPE_CHECKING:
    import pyarrow as pa


class Members:
    """The samples of one forget set."""

    def __init__(self, ids: Ints) -> None:
        self.ids = ids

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
        self._members: dict[int, Members] = {}

    def __getitem__(self, number: int) -> Ints:
        return self.members(number).ids

    def __contains__(self, number: object) -> bool:
        return number in self.records

    def __iter__(self) -> Iterator[int]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def members(self, number: int) -> Members:
        if number not in self._members:
            self._members[number] = self.read(number)
        return self._members[number]

    def read(self, number: int) -> Members:
        """Checked against the manifest, and not kept."""
        from easydub_store._base import arrow

        size, stored = self.records[number].size, self._manifest.tables
        name = forget_set_table(number) if forget_set_table(number) in stored else "forget_sets"
        table = self._load(name)
        ids = arrow.to_numpy(table["sample_id"])
        members = Members(ids[arrow.to_numpy(table["forget_set"]) == number] if name == "forget_sets" else ids)
        members.ids.flags.writeable = False
        if len(members.ids) != size or not _rises_within(members.ascending, self._manifest.dataset.n_train):
            where = self._backend.where(stored[name].path)
            raise DamageError(where, f"has samples for forget set {number} that do not fit the manifest")
        return members


def _rises_within(ids: Ints, stop: int) -> bool:
    return bool(ids[0] >= 0 and ids[-1] < stop and (ids[1:] > ids[:-1]).all())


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
