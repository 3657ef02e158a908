"""Looking at what a store holds, and taking it out."""

from typing import TYPE_CHECKING

from easydub_store.storage.backends import Location
from easydub_store.storage.keys import Quantity
from easydub_store.storage.selection import Selection
from easydub_store.store.base import Base, Names, Numbers

if TYPE_CHECKING:
    import pyarrow as pa

    from easydub_store.query.views import View


class Reading(Base):
    def info(self) -> "pa.Table":
        """One row for each ensemble."""
        from easydub_store.query.info import ensembles_table

        self._catalog.advise()
        return ensembles_table(self._catalog)

    def margins(
        self, method: str, forget_set: int | None = None, split: str | None = None, *, epoch: int | None = None
    ) -> "View":
        """A lazy (model, sample) view of an ensemble, by default of all samples at its last epoch."""
        return self._view("margins", method, forget_set, split, epoch)

    def logits(
        self, method: str, forget_set: int | None = None, split: str | None = None, *, epoch: int | None = None
    ) -> "View":
        """A lazy (model, sample, class) view of the models that have logits."""
        return self._view("logits", method, forget_set, split, epoch)

    def export(
        self,
        out: Location,
        kind: str | None = None,
        *,
        method: Names = None,
        forget_set: Numbers = None,
        split: Names = None,
        epoch: Numbers = None,
        n_models: int | None = None,
        n_oracles: int | str | None = None,
        origin: str | None = None,
        as_published: bool = False,
    ) -> None:
        """Write a new folder: a Hive-partitioned "parquet" dataset (the default), or the EasyDUB tree of "npy" files.

        `as_published` names one method's .npy files, and its oracles', as the authors' eval_pretrain.py expects.
        """
        from easydub_store.output.export.folder import export

        export(self._catalog, Selection.of(locals()), out, kind, as_published)

    def __repr__(self) -> str:
        from easydub_store._base.display import as_text
        from easydub_store.query.info import describe

        return f"{describe(self._catalog)}\n\n{as_text(self.info().drop_columns(['n_samples', 'version']))}".rstrip()

    def _repr_html_(self) -> str:
        from easydub_store._base.display import as_html
        from easydub_store.query.info import describe

        return as_html(self.info().drop_columns(["n_samples", "version"]), describe(self._catalog))

    def _view(
        self, quantity: Quantity, method: str, forget_set: int | None, split: str | None, epoch: int | None
    ) -> "View":
        from easydub_store.query.views import View

        return View(self._catalog, self._catalog.find(method, forget_set, epoch), quantity, split, forget_set)
