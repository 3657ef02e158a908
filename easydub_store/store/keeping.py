"""Looking after a store."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from easydub_store._base.arguments import as_list, check_amount
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.selection import Selection
from easydub_store.store.base import Base, Names, Numbers

if TYPE_CHECKING:
    import pyarrow as pa


class Keeping(Base):
    def verify(
        self,
        against: Location | None = None,
        *,
        layout: Location | None = None,
        dataset: str | None = None,
        source_options: Mapping[str, Any] | None = None,
    ) -> "pa.Table":
        """Check every file, and every value `against` a tree or another store. Damage is a StoreError that lists it.

        Returns one row of counts. The other arguments say how to read the source, as for `build_store`.
        """
        from easydub_store.write.integrity.verify import open_source, verify

        snapshot = self._snapshot("which has no checksums. `build_store()` checks all of its files")
        source = None if against is None else open_source(open_backend(against, source_options), layout, dataset)
        return verify(snapshot, source)

    def compact(self, *, prune: bool = False, keep_days: float = 7, upgrade: bool = False) -> "pa.Table":
        """Merge each ensemble into one segment, and move to the new version. Returns one row of counts.

        `prune` also frees for good the old versions and stray files that have been out of use for `keep_days`.
        `upgrade` checks all that was written in format 1, and writes it again in the present format.
        """
        from easydub_store.write.compact import compact

        check_amount("keep_days", keep_days)
        self._catalog, counts = compact(self._snapshot().backend, keep_days if prune else None, upgrade)
        return counts

    def remove(self, method: str, forget_set: Numbers = None, *, epoch: Numbers = None) -> None:
        """Leave a method, or some of its ensembles, out of a new version. Older versions keep it."""
        from easydub_store.write.add import remove_ensembles

        self._catalog = remove_ensembles(self._snapshot().backend, method, as_list(forget_set), as_list(epoch))

    def copy(
        self,
        destination: Location,
        *,
        method: Names = None,
        forget_set: Numbers = None,
        n_models: int | None = None,
        logits: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Copy this version, or a subset, to a new store or into an earlier copy. Run again, it resumes and repairs."""
        from easydub_store.output.card import write_card
        from easydub_store.write.copy import copy_into

        selection, target = Selection.of(locals()), open_backend(destination, storage_options)
        return type(self)(copy_into(target, self._catalog, selection, logits, write_card))
