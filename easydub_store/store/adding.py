"""Bringing your own values: scoring them, or storing them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from easydub_store._base.arguments import check_amount, check_choice, check_count
from easydub_store.storage.backends import Location
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import PRETRAIN, Quantity
from easydub_store.storage.selection import Selection
from easydub_store.storage.settings import name_with
from easydub_store.store.base import Base, Names, Numbers

if TYPE_CHECKING:
    from easydub_store.query.scores import Scores
    from easydub_store.query.views import View
    from easydub_store.sources.arrays.results import Results


class Adding(Base):
    def score(
        self,
        values: Any,
        forget_set: int,
        split: Names = None,
        *,
        quantity: Quantity | None = None,
        key: str | None = None,
        data: Location | None = None,
        device: str | None = None,
        epoch: Numbers = None,
        n_models: int | None = None,
        n_oracles: int | str | None = None,
        origin: str | None = None,
        variant: str = "easydub",
        floor: str = "normal",
        scheduler: Any = None,
        models: Numbers = None,
        oracles: Numbers = None,
        by: str | None = None,
        per: str = "sample",
        axes: Names = None,
        network: Any = None,
    ) -> "Scores":
        """Score your margins or logits, as the method "yours", beside pretrain. Nothing is written.

        `values` is an array, a tensor, a dict of them, a long-form table, or a path to a file, a folder or a glob.
        `quantity` ("margins" or "logits"), `split` and `key` settle what the shapes and names leave open. ResNet9
        checkpoints are evaluated on the images at `data`.
        """
        from easydub_store.query.overlay import score_results

        request = self._request(locals())
        self._catalog.oracles(forget_set)
        results = self._read(self._catalog, values, request, quantity, key, data, device)
        return score_results(self._catalog, results, request)

    def add(
        self,
        values: Any,
        method: str,
        forget_set: int | None = None,
        split: Names = None,
        *,
        quantity: Quantity | None = None,
        key: str | None = None,
        data: Location | None = None,
        device: str | None = None,
        epoch: int | None = None,
        cost: float | None = None,
        replace: bool = False,
        params: Mapping[str, Any] | None = None,
        axes: Names = None,
        network: Any = None,
    ) -> list["View"]:
        """Store a method's models, given as for `score`, and move to the new version.

        They extend the method, or with `replace` take its place. `cost` is compute relative to retraining.
        Returns a view of these models for each epoch, which has the ids that they were given.
        """
        from easydub_store.query.views import View
        from easydub_store.write.add import add_results, check_method_name

        check_method_name(method)
        method = name_with(method, params)
        check_method_name(method)
        check_amount("cost", 0 if cost is None else cost)
        base = self._latest()
        number = None if method == PRETRAIN else base.check_forget_set(forget_set)
        selection = Selection.of(locals() | {"forget_set": number})
        results = self._read(base, values, selection, quantity, key, data, device)
        extent = "method" if epoch is None else "epoch"
        self._catalog, added = add_results(
            base.backend, method, number, results, {"cost": cost}, extent if replace else "nothing"
        )
        return [View(self._catalog, each, "margins", None, None).sel(model_id=ids) for each, ids in added.items()]

    def add_forget_set(self, samples: Any, description: str | None = None) -> int:
        """Add a forget set from indices or a 0/1 mask, in memory or in a file, and return its number."""
        from easydub_store.sources.arrays.forget_set import read_forget_set
        from easydub_store.write.add import add_forget_set

        backend = self._snapshot().backend
        self._catalog, number = add_forget_set(backend, read_forget_set(samples, self._catalog.dataset), description)
        return number

    def _read(
        self,
        catalog: Catalog,
        values: Any,
        selection: Selection,
        quantity: Quantity | None,
        key: str | None,
        data: Location | None,
        device: str | None,
    ) -> list["Results"]:
        from easydub_store.sources.arrays.plausibility import check_plausible
        from easydub_store.sources.arrays.results import read_results
        from easydub_store.sources.arrays.shapes import Context
        from easydub_store.sources.files.containers import name_of
        from easydub_store.train.checkpoints import Evaluator

        check_choice("quantity", quantity or "margins", ("margins", "logits"))
        for number in selection.epochs:
            check_count("epoch", number, least=0)
        splits = list(selection.splits_in(catalog)) if selection.splits else []
        forget_set = next(map(int, selection.forget_sets), None)
        context = Context(catalog, forget_set, splits, quantity, key, Evaluator(catalog, data, device))
        results = read_results(values, context, [int(number) for number in selection.epochs])
        check_plausible(results[0], context, name_of(values), selection.n_models)
        return results
