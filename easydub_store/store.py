"""The Store that users hold. Each method imports what it needs, so that none waits for another's libraries."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from easydub_store._base.arguments import as_list, check_amount, check_choice, check_count
from easydub_store._base.errors import StoreError
from easydub_store._base.extras import require
from easydub_store.query.request import Request
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import PRETRAIN, Quantity
from easydub_store.storage.selection import Selection
from easydub_store.storage.snapshot import Snapshot

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa

    from easydub_store.query.scores import Scores
    from easydub_store.query.sql.session import Session
    from easydub_store.query.views import View
    from easydub_store.sources.arrays.results import Results

Numbers = int | Sequence[int] | None
Names = str | Sequence[str] | None


class Store:
    """One version of a store. Get one from `open_store` or `build_store`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @property
    def version(self) -> int:
        """The version being read, whatever others commit meanwhile."""
        return self._catalog.version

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

    def klom(
        self,
        method: Names = PRETRAIN,
        forget_set: Numbers = None,
        split: Names = None,
        *,
        epoch: Numbers = None,
        n_models: int | None = None,
        n_oracles: int | None = None,
        origin: str | None = None,
        variant: str = "easydub",
        floor: str = "normal",
        scheduler: Any = None,
    ) -> "Scores":
        """Score methods (or "all") against the oracles, by default on every forget set and split.

        Both sides use their lowest `n_models` ids, by default as many as the smaller has; `n_oracles` sets the
        oracles' side apart, and `origin` keeps to those that were "ingested", "added" or "trained".
        """
        from easydub_store.query.scores import score_stored

        return score_stored(self._catalog, Request.of(locals()))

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
        n_oracles: int | None = None,
        origin: str | None = None,
        variant: str = "easydub",
        floor: str = "normal",
        scheduler: Any = None,
    ) -> "Scores":
        """Score your margins or logits, as the method "yours", beside pretrain. Nothing is written.

        `values` is an array, a tensor, a dict of them, a long-form table, or a path to a file, a folder or a glob.
        `quantity` ("margins" or "logits"), `split` and `key` settle what the shapes and names leave open. ResNet9
        checkpoints are evaluated on the images at `data`.
        """
        from easydub_store.query.overlay import score_results

        request = Request.of(locals())
        self._catalog.oracles(forget_set)
        return score_results(self._catalog, self._read(values, request, quantity, key, data, device), request)

    def compare(
        self,
        a: str,
        b: str,
        forget_set: int,
        split: Names = None,
        *,
        epoch_a: int | None = None,
        epoch_b: int | None = None,
        n_models: int | None = None,
        n_oracles: int | None = None,
        origin: str | None = None,
        permutations: int = 999,
        seed: int = 0,
        paired: bool = False,
        statistic: str = "p95",
        variant: str = "easydub",
        scheduler: Any = None,
    ) -> "pa.Table":
        """For each split, A's KLOM minus B's, with a p-value from permuting models. B may be "oracle"."""
        from easydub_store.query.compare import Test, compare

        number = self._catalog.check_forget_set(forget_set)
        keys = self._catalog.find(a, number, epoch_a), self._catalog.find(b, number, epoch_b)
        return compare(self._catalog, *keys, Test(permutations, seed, paired, statistic), Request.of(locals()))

    def audit(
        self,
        method: Names = PRETRAIN,
        forget_set: Numbers = None,
        split: Names = None,
        *,
        epoch: Numbers = None,
        n_models: int | None = None,
        n_oracles: int | None = None,
        origin: str | None = None,
        scheduler: Any = None,
    ) -> "pa.Table":
        """The metrics other than KLOM, one row each, with what oracles score against oracles beside it."""
        from easydub_store.query.audit import audit

        return audit(self._catalog, Request.of(locals()))

    def report(
        self,
        out: Location,
        method: Names = "all",
        forget_set: Numbers = None,
        split: Names = None,
        *,
        epoch: Numbers = None,
        n_models: int | None = None,
        n_oracles: int | None = None,
        origin: str | None = None,
        variant: str = "easydub",
        floor: str = "normal",
        figures: Location | None = None,
        figure_format: str = "pdf",
        scheduler: Any = None,
    ) -> "Scores":
        """Write one self-contained .html page, or the leaderboards as .md or .tex, and return the scores behind it.

        `figures` is a folder that also gets each plot, as "pdf", "svg" or "png".
        """
        from easydub_store.output.report.write import write_report

        return write_report(self._catalog, Request.of(locals()), out, figures, figure_format)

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
    ) -> list["View"]:
        """Store a method's models, given as for `score`, and move to the new version.

        They extend the method, or with `replace` take its place. `cost` is compute relative to retraining.
        Returns a view of these models for each epoch, which has the ids that they were given.
        """
        from easydub_store.query.views import View
        from easydub_store.write.add import add_results, check_method_name

        check_method_name(method)
        check_amount("cost", 0 if cost is None else cost)
        backend = self._latest().backend
        number = None if method == PRETRAIN else self._catalog.check_forget_set(forget_set)
        results = self._read(values, Selection.of(locals() | {"forget_set": number}), quantity, key, data, device)
        extent = "method" if epoch is None else "epoch"
        self._catalog, added = add_results(
            backend, method, number, results, {"cost": cost}, extent if replace else "nothing"
        )
        return [View(self._catalog, each, "margins", None, None).sel(model_id=ids) for each, ids in added.items()]

    def unlearn(
        self,
        method: str | Callable[..., Any],
        forget_set: int,
        n_models: int,
        *,
        name: str | None = None,
        settings: Mapping[str, Any] | None = None,
        epoch: Numbers = None,
        seed: int = 0,
        data: Location | None = None,
        checkpoints: Location | None = None,
        device: str | None = None,
    ) -> None:
        """Run a baseline method, or your own function, from the lowest `n_models` pretrain checkpoints.

        The given epochs, by default the last, are appended model by model. Run again, it resumes.
        """
        require("torch", "train")
        from easydub_store.train.chosen_method import Method
        from easydub_store.train.unlearn import unlearn

        check_count("n_models", n_models)
        check_count("seed", seed, least=0)
        chosen = Method.of(method, name, settings or {})
        base = self._latest()
        number = base.check_forget_set(forget_set)
        self._catalog = unlearn(base, chosen, number, n_models, as_list(epoch), seed, data, checkpoints, device)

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

    def compact(self, *, prune: bool = False, keep_days: float = 7) -> "pa.Table":
        """Merge the small segments that appends leave, and move to the new version. Returns one row of counts.

        `prune` also frees for good the old versions and stray files that have been out of use for `keep_days`.
        """
        from easydub_store.write.compact import compact

        check_amount("keep_days", keep_days)
        self._catalog, counts = compact(self._snapshot().backend, keep_days if prune else None)
        return counts

    def remove(self, method: str, forget_set: Numbers = None, *, epoch: Numbers = None) -> None:
        """Leave a method, or some of its ensembles, out of a new version. Older versions keep it."""
        from easydub_store.write.add import remove_ensembles

        self._catalog = remove_ensembles(self._snapshot().backend, method, as_list(forget_set), as_list(epoch))

    def add_forget_set(self, samples: Any, description: str | None = None) -> int:
        """Add a forget set from indices or a 0/1 mask, in memory or in a file, and return its number."""
        from easydub_store.sources.arrays.forget_set import read_forget_set
        from easydub_store.write.add import add_forget_set

        backend = self._snapshot().backend
        self._catalog, number = add_forget_set(backend, read_forget_set(samples, self._catalog.dataset), description)
        return number

    def sql(
        self, query: str | None = None, parameters: Any = None, *, named: str | None = None
    ) -> "duckdb.DuckDBPyRelation":
        """Run a query, or one of the named ones, over the store's tables and your own files and data frames.

        `parameters` is a list for `?` or a dict for `$name`. Data is read when the relation is.
        """
        import duckdb

        from easydub_store.query.sql.named import find_named

        if named is not None and query is None:
            found = find_named(named)
            query, parameters = found.text, found.bind(parameters or {})
        elif named is not None or not isinstance(query, str):
            raise StoreError("Give either a query, as a string, or named=.")
        try:
            self._session.statements(query)
            return self._session.connection.sql(query, params=parameters or None)
        except duckdb.Error as error:
            raise self._session.explain(error) from None

    def register(self, connection: "duckdb.DuckDBPyConnection") -> None:
        """Put the store's tables and macros on a DuckDB connection of your own."""
        from easydub_store.query.sql.session import Session

        Session(self._catalog).register(connection)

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
        n_oracles: int | None = None,
        origin: str | None = None,
        as_published: bool = False,
    ) -> None:
        """Write a new folder: a Hive-partitioned "parquet" dataset (the default), or the EasyDUB tree of "npy" files.

        `as_published` names one method's .npy files, and its oracles', as the authors' eval_pretrain.py expects.
        """
        from easydub_store.output.export.folder import export

        export(self._catalog, Selection.of(locals()), out, kind, as_published)

    def copy(
        self,
        destination: Location,
        *,
        method: Names = None,
        forget_set: Numbers = None,
        n_models: int | None = None,
        logits: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Store":
        """Copy this version, or a subset, to a new store or into an earlier copy. Run again, it resumes and repairs."""
        from easydub_store.output.card import write_card
        from easydub_store.write.copy import copy_into

        selection, target = Selection.of(locals()), open_backend(destination, storage_options)
        return Store(copy_into(target, self._catalog, selection, logits, write_card))

    def _snapshot(self, refusal: str = "which is only read. Ingest it first, with `build_store()`") -> Snapshot:
        if not isinstance(self._catalog, Snapshot):
            raise StoreError(f"{self._catalog.where} is a raw tree, {refusal}.")
        return self._catalog

    def _latest(self) -> Snapshot:
        """Input is checked against the version that it will go on top of, so this moves to it."""
        from easydub_store.write.transaction import latest_for_writing

        self._catalog = latest_for_writing(self._snapshot().backend)
        return self._catalog

    def _read(
        self,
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
        splits = list(selection.splits_in(self._catalog)) if selection.splits else []
        forget_set = next(map(int, selection.forget_sets), None)
        context = Context(self._catalog, forget_set, splits, quantity, key, Evaluator(self._catalog, data, device))
        results = read_results(values, context, [int(number) for number in selection.epochs])
        check_plausible(results[0], context, name_of(values), selection.n_models)
        return results

    @property
    def _session(self) -> "Session":
        from easydub_store.query.sql.session import Session

        if "_sql" not in self.__dict__:
            self.__dict__.setdefault("_sql", Session(self._catalog))  # atomic, so threads share one database
        session: Session = self.__dict__["_sql"]
        session.catalog = self._catalog
        return session

    def __reduce__(self) -> tuple[type["Store"], tuple[Catalog]]:
        return Store, (self._catalog,)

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


def session_of(store: Store) -> "Session":
    """For the `sql` command. A function, so that it stays out of the class's public interface."""
    return store._session  # noqa: SLF001
