"""Keeping a whole study in one store: a training loop's models, facts about samples, and others' methods."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from easydub_store._base.arguments import check_amount, check_choice, check_count
from easydub_store._base.errors import StoreError
from easydub_store._base.limits import MAX_ID
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.keys import EnsembleKey, Quantity
from easydub_store.storage.snapshot import Snapshot
from easydub_store.store.base import Base

if TYPE_CHECKING:
    import pyarrow as pa

    from easydub_store.write.writer import Writer


class Study(Base):
    def writer(
        self,
        method: str,
        forget_set: int | None = None,
        *,
        epoch: int | None = None,
        cost: float | None = None,
        params: Mapping[str, Any] | None = None,
        quantity: Quantity | None = None,
        keep_suspect: bool = False,
    ) -> "Writer":
        """Add models one at a time from a training loop: `with store.writer(...) as writer: writer.append(margins)`.

        Each is checked, kept on the local disk, and committed in a batch. The arguments are those of `add`.
        """
        from easydub_store.write.add import name_and_set
        from easydub_store.write.outbox import Outbox, deliver_kept
        from easydub_store.write.writer import PATIENCE, Writer

        check_count("epoch", epoch, least=0)
        if (epoch or 0) > MAX_ID:
            raise StoreError(f"epoch is {epoch}, which is past the limit of {MAX_ID:,}.")
        check_amount("cost", 0 if cost is None else cost)
        check_choice("quantity", quantity or "margins", ("margins", "logits"))
        backend = self._snapshot().backend
        deliver_kept(backend)
        outbox = Outbox(backend, "add", PATIENCE)
        name, number = name_and_set(outbox.snapshot, method, params, forget_set)
        key = EnsembleKey(name, number, None if epoch is None else int(epoch))
        return Writer(outbox, key, {"cost": cost}, quantity, keep_suspect, self._move_on)

    def annotate(self, table: Any) -> None:
        """Add your own columns to `samples`, and move to the new version.

        `table` is a data frame, an Arrow table, a dict of columns or a file, with `sample_id` or `sequence_id`.
        The rows given replace those that a column had. A column `label` fills in labels that the store lacks.
        """
        from easydub_store.write.annotate import annotate

        self._catalog = annotate(self._latest(), table)

    def merge(
        self,
        other: "Location | Study",
        prefix: str = "",
        *,
        dry_run: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "pa.Table":
        """Bring in the methods of another store of the same dataset, with `prefix` before their names.

        Forget sets are matched by their samples. Pretrain models and oracles come only where this store has none.
        Any clash is a StoreError that lists them all, and changes nothing. Returns one row for each of its ensembles.
        """
        from easydub_store.write.merge import merge

        theirs = other._snapshot() if isinstance(other, Study) else _open(other, storage_options)  # noqa: SLF001
        snapshot, moves = merge(self._latest(), theirs, prefix, dry_run)
        if not dry_run:
            self._move_on(snapshot)
        return moves

    def rename(self, old: str, new: str) -> None:
        """Give a method, or all the settings of a family, another name in a new version. No values are rewritten."""
        from easydub_store.write.rename import rename

        self._catalog = rename(self._snapshot().backend, old, new)

    def _move_on(self, snapshot: Snapshot) -> None:
        """Never back: this Store may have other writers open."""
        if snapshot.version > self._catalog.version:
            self._catalog = snapshot


def _open(url: Location, storage_options: Mapping[str, Any] | None) -> Snapshot:
    backend = open_backend(url, storage_options)
    if snapshot := Snapshot.open(backend):
        return snapshot
    raise StoreError(f"{backend.where()} is not a store. Check the path. A raw tree first needs `build_store()`.")
