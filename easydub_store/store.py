"""The Store that users hold.

A method is a docstring and a call. It imports what it needs, so that none waits for another's libraries.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

from easydub_store._base.arguments import as_list, check_amount, check_choice, check_count
from easydub_store._base.limits import MAX_ID
from easydub_store._base.messages import StoreError, require
from easydub_store.query.request import Request
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import PRETRAIN, EnsembleKey, Quantity
from easydub_store.storage.selection import Names, Numbers, Selection
from easydub_store.storage.snapshot import Snapshot

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa

    from easydub_store.query.scores import Scores
    from easydub_store.query.sql.session import Session
    from easydub_store.query.table.columns import TableRequest
    from easydub_store.query.views import View
    from easydub_store.sources.context import Context
    from easydub_store.sources.ensemble import Ensemble
    from easydub_store.write.writer import Writer


class Store:
    """One version of a store. Get one from `open_store`, `create_store` or `build_store`."""

    def __init__(self, catalog: Catalog, n_oracles: int | str | None = None) -> None:
        self._catalog = catalog
        self._n_oracles = Selection(n_oracles=n_oracles).n_oracles

    @property
    def version(self) -> int:
        """The version being read, whatever others commit meanwhile."""
        return self._catalog.version

    def info(self) -> "pa.Table":
        """List what the store holds, a row for each ensemble."""
        from easydub_store.query.info import info

        return info(self._catalog)

    def margins(
        self, method: str, forget_set: int | None = None, split: str | None = None, *, epoch: int | None = None
    ) -> "View":
        """Look at an ensemble's margins.

        Args:
            method: "pretrain", "oracle" or a method's name.
            forget_set: Its forget set. Pretrain needs one only for the retain and forget splits.
            split: "retain", "forget", "train" or "val". By default, all the samples that it has.
            epoch: By default, the last.

        Returns:
            A view shaped (model, sample), which reads nothing until it is converted.
        """
        return self._view("margins", method, forget_set, split, epoch)

    def logits(
        self, method: str, forget_set: int | None = None, split: str | None = None, *, epoch: int | None = None
    ) -> "View":
        """Look at the logits of those of an ensemble's models that have any.

        Args:
            method, forget_set, split, epoch: Which ensemble and samples, as for `margins`.

        Returns:
            A view shaped (model, sample, class), which reads nothing until it is converted.
        """
        return self._view("logits", method, forget_set, split, epoch)

    def klom(
        self,
        method: Names = PRETRAIN,
        forget_set: Numbers = None,
        split: Names = None,
        *,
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
    ) -> "Scores":
        """Score stored methods by KLOM against the oracles. Lower is better.

        Args:
            method: A name, a family, a glob or "all"; or a list of them.
            forget_set, split, epoch: One or several. By default, all that there are.
            n_models: How many models to use on each side, lowest ids first. By default, all of the method's, up to
                the number of oracles.
            n_oracles: How many oracles to use, or "all". With neither count given, it is 100, or as many as the
                models if those are more, or all if there are fewer.
            origin: Keep to the oracles that were "ingested", "added" or "trained".
            models, oracles: The ids to use on each side. A count then takes the lowest of those.
            scheduler: A Dask scheduler's address, or a `distributed.Client`. By default the work runs on threads.
            variant: "easydub" is KL(unlearned || oracle), as EasyDUB-code has it. "bench" is the papers' direction.
            floor: How to find what a perfect method scores: "normal" simulates it, and "oracles" measures it.
            by: A column of `samples`. Each of its values gets a row.
            per: "sample", or "sequence" to average each sequence's tokens first.

        Returns:
            The summary of each ensemble and split, and the per-sample scores behind it.
        """
        from easydub_store.query.scores import score_stored

        request = Request(n_oracles=self._n_oracles, variant=variant, floor=floor, scheduler=scheduler, by=by, per=per)
        request = request.select(method, forget_set, split, epoch, n_models, n_oracles, origin, models, oracles)
        return score_stored(self._catalog, request)

    def score(
        self,
        values: Any,
        forget_set: int,
        split: Names = None,
        *,
        quantity: Quantity | None = None,
        key: str | None = None,
        data: Any = None,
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

        Args:
            values: An array, a tensor, a table, a dict of them, or the path of a file, a folder or a glob. For a
                store of texts, also the folder of a Hugging Face model or adapter, or a folder of such folders.
            forget_set: The forget set's number.
            split: The splits to score. By default, all that the values cover.
            quantity: "margins" or "logits", where the shape and the names leave that open.
            key: The file, key or column to take: a name, a pattern, or `COLUMN=VALUE`. `"*"` takes all as one method.
            axes: Each axis's name, such as "sample,model", from epoch, model, sample, class and augmentation.
            network: A function that makes the network for checkpoints. By default it is ResNet9.
            data, device: The samples that checkpoints are evaluated on, as for `train_models`, and where.
            epoch: The epochs to take, where the values have several.
            n_models, n_oracles, origin, models, oracles: Which models and oracles are used, as for `klom`.
            variant, floor, scheduler, by, per: How they are scored and summarised, as for `klom`.

        Returns:
            The scores, as from `klom`.
        """
        from easydub_store.query.overlay import score_ensembles
        from easydub_store.sources.values import read_and_tell

        request = Request(n_oracles=self._n_oracles, variant=variant, floor=floor, scheduler=scheduler, by=by, per=per)
        request = request.select(None, forget_set, split, epoch, n_models, n_oracles, origin, models, oracles)
        self._catalog.oracles(forget_set)
        context = _context(self._catalog, request, quantity, key, axes)
        _allow_checkpoints(context, data, device, network)
        ensembles = read_and_tell(values, context, list(map(int, request.epochs)), n_models)
        return score_ensembles(self._catalog, ensembles, request)

    def table(
        self,
        method: Names = "all",
        forget_set: Numbers = None,
        split: Names = None,
        *,
        epoch: Numbers = None,
        n_models: int | None = None,
        n_oracles: int | str | None = None,
        origin: str | None = None,
        models: Numbers = None,
        oracles: Numbers = None,
        variant: str = "easydub",
        columns: Names = None,
        rank_by: str | None = None,
        per: str | None = None,
        scheduler: Any = None,
        overall: bool = False,
        min_k: float = 0.2,
    ) -> "pa.Table":
        """Rank methods in a table for a paper, beside doing nothing and retraining.

        KLOM is given at 100 models against 100 oracles, as the benchmark has it, and is estimated from fewer.

        Args:
            method, forget_set, split, epoch: What is shown. A method is a name, a family, a glob or "all".
            n_models, n_oracles: How many to use, from the lowest id; by default all.
            models, oracles: The ids to use, such as `range(5)`.
            origin: Keep to the oracles that were "ingested", "added" or "trained".
            variant: "easydub", or "bench" for the papers' direction of KL.
            columns: Only these figures. The slow "mia" and "average_gap" are computed only if they are named.
            rank_by: The figure that ranks; by default "average_p95_at_100", or "memory_left" for a store of
                sequences with one model a side.
            per: "sample", or "sequence" to average each sequence's tokens first: the default where there are any.
            min_k: The share of a sequence's tokens that Min-K% takes.
            scheduler: A Dask client or address, to run there and not on threads.
            overall: Give one row for each method, with its mean over the forget sets.

        Returns:
            A row for each method and forget set, with its rank, its warnings, and each figure with its standard error.
        """
        from easydub_store.query.table.leaderboard import as_arrow, explained, leaderboards

        request = table_request(self, variant, per, scheduler, columns, rank_by, overall, min_k)
        request = request.select(method, forget_set, split, epoch, n_models, n_oracles, origin, models, oracles)
        return as_arrow(explained(self._catalog, leaderboards(self._catalog, request)))

    def choose(
        self,
        method: Names = "all",
        forget_set: Numbers = None,
        split: Names = None,
        *,
        choose_on: Numbers = None,
        report_on: Numbers = None,
        epoch: Numbers = None,
        n_models: int | None = None,
        n_oracles: int | str | None = None,
        origin: str | None = None,
        models: Numbers = None,
        oracles: Numbers = None,
        variant: str = "easydub",
        columns: Names = None,
        rank_by: str | None = None,
        per: str | None = None,
        scheduler: Any = None,
        overall: bool = False,
        min_k: float = 0.2,
    ) -> "pa.Table":
        """Pick each family's best setting on some of its models, and report it on the others.

        A family's epochs count as settings. A glob makes one family of the names that have no settings.

        Args:
            choose_on, report_on: The ids of the models that choose, by default the lower half, and that are reported.
            overall: Pick one setting for all the forget sets, and give its mean over them.
            method, forget_set, split, epoch: What is shown, as for `table`.
            n_models, n_oracles, origin, models, oracles: Which models and oracles are used, as for `table`.
            variant, columns, rank_by, per, min_k, scheduler: How they are scored and ranked, as for `table`.

        Returns:
            The rows of `table` for the chosen settings, with `family` and `params` first.
        """
        from easydub_store.query.table.choose import choose
        from easydub_store.query.table.leaderboard import as_arrow, explained

        request = table_request(self, variant, per, scheduler, columns, rank_by, overall, min_k)
        request = request.select(method, forget_set, split, epoch, n_models, n_oracles, origin, models, oracles)
        return as_arrow(explained(self._catalog, choose(self._catalog, request, choose_on, report_on)))

    def compare(
        self,
        a: str,
        b: str,
        forget_set: int | Sequence[int],
        split: Names = None,
        *,
        epoch_a: int | None = None,
        epoch_b: int | None = None,
        n_models: int | None = None,
        n_oracles: int | str | None = None,
        origin: str | None = None,
        permutations: int = 999,
        seed: int = 0,
        paired: bool = False,
        statistic: str = "p95",
        variant: str = "easydub",
        scheduler: Any = None,
        models: Numbers = None,
        oracles: Numbers = None,
        per: str = "sample",
    ) -> "pa.Table":
        """Test whether two methods differ by more than chance, or whether one can be told from retraining.

        Args:
            a, b: The methods. `b` may be "oracle". A family means the setting that `choose` picks.
            forget_set, split: Where they are compared: on one forget set or several.
            epoch_a, epoch_b: Their epochs; by default the last.
            permutations, seed: How often the models are permuted, and the seed for that.
            paired: Swap only models with the same id, which began from the same pretrain model.
            statistic: Compare the "p95" of KLOM, or its "mean".
            n_models, n_oracles, origin, models, oracles: Which models and oracles are used, as for `klom`.
            variant, per, scheduler: How they are scored, as for `klom`.

        Returns:
            A row for each forget set and split, with A's KLOM minus B's and its p-value. Unless one set's splits were
            named, a last row tests the figure that ranks a table.
        """
        from easydub_store.query.compare import Contender, PermutationTest, compare

        for number in as_list(forget_set) or [None]:
            self._catalog.check_forget_set(number)
        test = PermutationTest(permutations, seed, paired, statistic)
        request = Request(n_oracles=self._n_oracles, variant=variant, per=per, scheduler=scheduler)
        request = request.select(None, forget_set, split, None, n_models, n_oracles, origin, models, oracles)
        return compare(self._catalog, Contender(a, epoch_a), Contender(b, epoch_b), test, request)

    def audit(
        self,
        method: Names = PRETRAIN,
        forget_set: Numbers = None,
        split: Names = None,
        *,
        epoch: Numbers = None,
        n_models: int | None = None,
        n_oracles: int | str | None = None,
        origin: str | None = None,
        scheduler: Any = None,
        models: Numbers = None,
        oracles: Numbers = None,
        rmia_a: float = 0.3,
    ) -> "pa.Table":
        """Measure stored methods by the metrics other than KLOM, such as membership attacks.

        Args:
            rmia_a: Offline RMIA's setting, from 0 to 1. The lower, the more that training is taken to help a sample.
            method, forget_set, split, epoch, scheduler: What is measured, and where, as for `klom`.
            n_models, n_oracles, origin, models, oracles: Which models and oracles are used, as for `klom`.

        Returns:
            A row for each ensemble, split and metric, with what oracles score against oracles beside it.
        """
        from easydub_store.query.audit import audit

        request = Request(n_oracles=self._n_oracles, scheduler=scheduler, rmia_a=rmia_a)
        request = request.select(method, forget_set, split, epoch, n_models, n_oracles, origin, models, oracles)
        return audit(self._catalog, request)

    def report(
        self,
        out: Location,
        method: Names = "all",
        forget_set: Numbers = None,
        split: Names = None,
        *,
        epoch: Numbers = None,
        n_models: int | None = None,
        n_oracles: int | str | None = None,
        origin: str | None = None,
        variant: str = "easydub",
        floor: str = "normal",
        figures: Location | None = None,
        figure_format: str = "pdf",
        scheduler: Any = None,
        models: Numbers = None,
        oracles: Numbers = None,
        rank_by: str | None = None,
        per: str | None = None,
    ) -> "Scores":
        """Write the tables of `table` and `choose`, with plots, as one HTML page that needs nothing else.

        Args:
            out: The file. It ends in .html for the page, or in .md or .tex for only the tables of `table`.
            figures: A folder that also gets each plot as a file. This needs matplotlib.
            figure_format: Those files' format: "pdf", "svg" or "png".
            floor: "oracles" measures the floor of the returned scores, on oracles that are then left out of the tables.
            method, forget_set, split, epoch: What is shown, as for `table`.
            n_models, n_oracles, origin, models, oracles: Which models and oracles are used, as for `table`.
            variant, rank_by, per, scheduler: How they are scored and ranked, as for `table`.

        Returns:
            The measured scores of the models in the tables, from which `plots` draws the report's figures.
        """
        from easydub_store.output.report import write_report

        request = table_request(self, variant, per, scheduler, rank_by=rank_by)
        request = request.select(method, forget_set, split, epoch, n_models, n_oracles, origin, models, oracles)
        return write_report(self._catalog, request, out, floor, figures, figure_format)

    def sql(
        self, query: str | None = None, parameters: Any = None, *, named: str | None = None
    ) -> "duckdb.DuckDBPyRelation":
        """Run SQL over the store's tables, and your own files and data frames.

        Args:
            query: One or more statements, in DuckDB's dialect.
            parameters: A list for `?`, or a dict for `$name`.
            named: A bundled query to run in place of `query`, such as "leaderboard".

        Returns:
            A DuckDB relation, which reads the store only when its rows are fetched.
        """
        from easydub_store.query.sql.named import find_named

        if named is not None and query is None:
            found = find_named(named)
            query = found.text
            parameters = found.bind(self._catalog, parameters or {})
        elif named is not None or not isinstance(query, str):
            raise StoreError("Give either a query, as a string, or named=.")
        return self._session.sql(query, parameters)

    def register(self, connection: "duckdb.DuckDBPyConnection") -> None:
        """Put the store's tables and macros on a DuckDB connection of your own.

        Args:
            connection: Where to put them. They replace those of any store that was registered there before.
        """
        from easydub_store.query.sql.session import Schema

        schema = Schema(self._catalog, self._n_oracles)
        schema.add_functions(connection)
        schema.add_tables(connection)

    def add(
        self,
        values: Any,
        method: str,
        forget_set: int | None = None,
        split: Names = None,
        *,
        quantity: Quantity | None = None,
        key: str | None = None,
        data: Any = None,
        device: str | None = None,
        epoch: int | None = None,
        cost: float | None = None,
        replace: bool = False,
        params: Mapping[str, Any] | None = None,
        axes: Names = None,
        network: Any = None,
        keep_suspect: bool = False,
        dry_run: bool = False,
    ) -> list["View"]:
        """Store a method's models, and move to the new version.

        Args:
            values: An array, a table, a file or a folder: anything that `score` takes.
            method: The name to store them under: `pretrain`, `oracle` or your own.
            forget_set: The forget set's number. `pretrain` needs none.
            split: The splits to keep. By default, all that the values cover.
            quantity, key, axes, network, data, device: How the values are read, as for `score`.
            epoch: The epoch that they are of, or the one to take where the values have several.
            cost: The compute that each model took, relative to retraining.
            replace: Drop the method's models on this forget set first. Otherwise these extend them.
            params: The method's settings, which become part of its name.
            keep_suspect: Also take rows that look like no model, such as whole numbers.
            dry_run: Make every check and return the same views, but write nothing.

        Returns:
            A view of these models for each epoch, with the ids that they were given.
        """
        from easydub_store.query.overlay import as_if_added
        from easydub_store.query.views import View
        from easydub_store.sources.values import read_and_tell
        from easydub_store.write.add import Extent, add_ensembles, name_and_set
        from easydub_store.write.transaction import read_following

        check_amount("cost", 0 if cost is None else cost)
        base = self._latest()
        name, number = name_and_set(base, method, params, forget_set)
        selection = Selection().select(None, number, split, epoch)
        values = list(values) if isinstance(values, Iterator) else values  # a prune may make us read them again

        def read(latest: Catalog) -> "list[Ensemble]":
            context = _context(latest, selection, quantity, key, axes)
            _allow_checkpoints(context, data, device, network)
            context.method = name
            context.keep_suspect = keep_suspect
            return read_and_tell(values, context, list(map(int, selection.epochs)), insists=dry_run)

        base, ensembles = read_following(base, read)
        extent: Extent = "nothing"
        if replace:
            extent = "method" if epoch is None else "epoch"
        is_in_memory = not isinstance(values, str | os.PathLike)
        after, added = add_ensembles(base, name, number, ensembles, {"cost": cost}, extent, dry_run, is_in_memory)
        if dry_run:
            catalog: Catalog = as_if_added(after, ensembles, added)
        else:
            catalog = self._catalog = after
        return [View(catalog, each, "margins", None, None).sel(model_id=ids) for each, ids in added.items()]

    def add_forget_set(
        self,
        samples: Any = None,
        description: str | None = None,
        *,
        key: str | None = None,
        classes: Any = None,
        sequences: Any = None,
        share: float | None = None,
        seed: int = 0,
    ) -> int:
        """Add a forget set, which is given in one way: as samples, classes, sequences or a share.

        Args:
            samples: Indices, a 0/1 mask or a table, in memory or in a file.
            description: How the set was chosen.
            key: The list or column to take, or `COLUMN=VALUE` for some rows.
            classes: Forget these classes' training samples, by number or name.
            sequences: Forget these sequences' tokens. They are given as `samples` are.
            share, seed: Forget this share at random: of `classes`, or else of the training set.

        Returns:
            The set's number.
        """
        from easydub_store.sources.forget_choice import forget_set_of
        from easydub_store.write.add import add_forget_set
        from easydub_store.write.transaction import read_following

        base, (indices, how_chosen) = read_following(
            self._latest(), lambda latest: forget_set_of(latest, samples, key, classes, sequences, share, seed)
        )
        self._catalog, number = add_forget_set(base, indices, how_chosen if description is None else description)
        return number

    def annotate(self, table: Any) -> None:
        """Add your own columns to `samples`, and move to the new version.

        Args:
            table: A data frame, an Arrow table, a dict of columns or a file, with `sample_id` or `sequence_id`. Its
                rows replace those that a column had. A column `label` fills in labels that the store lacks.
        """
        from easydub_store.write.annotate import annotate

        self._catalog = annotate(self._latest(), table)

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

        Each is checked, kept on the local disk, and committed in a batch.

        Args:
            method: The name to store them under: `pretrain`, `oracle` or your own.
            forget_set: The forget set's number. `pretrain` needs none.
            epoch: The epoch that they are of, counting from 0.
            cost: The compute that each took, relative to retraining.
            params: The method's settings, which become part of its name.
            quantity: "margins" or "logits", where the shape leaves that open, as for a binary classifier's one logit.
            keep_suspect: Also take values that look like no model, such as a constant.

        Returns:
            A writer, to use in a `with` block.
        """
        from easydub_store.write.add import name_and_set
        from easydub_store.write.spool import Spool, deliver_kept
        from easydub_store.write.writer import PATIENCE, Writer

        check_count("epoch", epoch, least=0)
        if (epoch or 0) > MAX_ID:
            raise StoreError(f"epoch is {epoch}, which is past the limit of {MAX_ID:,}.")
        check_amount("cost", 0 if cost is None else cost)
        check_choice("quantity", quantity or "margins", ("margins", "logits"))
        base = deliver_kept(self._snapshot())
        name, number = name_and_set(base, method, params, forget_set)
        key = EnsembleKey(name, number, None if epoch is None else int(epoch))
        return Writer(Spool(base, "add", PATIENCE, self._advance_to), key, {"cost": cost}, quantity, keep_suspect)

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
        data: Any = None,
        checkpoints: Location | None = None,
        device: str | None = None,
        grid: Mapping[str, Any] | None = None,
        network: Any = None,
        recipe: Mapping[str, Any] | None = None,
        scheduler: Any = None,
        replace: bool = False,
        keep_checkpoints: bool = False,
        start_from: str | None = None,
        from_forget_set: int | None = None,
        seed_name: str | None = None,
        cost: float | None = None,
    ) -> "pa.Table":
        """Run an unlearning method from the pretrain checkpoints, and append each model as it finishes.

        Run again, it resumes. A run with other code, settings or seeds than the models under its name is refused.

        Args:
            method: A baseline's name, a function of (model, retain, forget), or "package.module:function".
            forget_set: The forget set. For a later request, it holds the earlier requests' samples too.
            n_models: How many models to start from, lowest ids first. Each result keeps the id of its start.
            name: The name to store it under; by default the method's.
            settings: The method's keyword arguments, such as {"lr": 0.01}.
            epoch: The epochs to keep, counting from 0; by default the last.
            seed: Model i uses the seed `seed + i`.
            network, data, recipe: The network, the data and your functions in the recipe, as `train_models` had them.
            checkpoints: A folder or glob of the weights to start from, where the store does not know of them.
            device: "cpu", "mps", "cuda" or a list such as "cuda:0,cuda:2"; by default the best that there is.
            grid: A list of values for each setting. Every combination is stored under a name such as "salun(lr=0.1)".
            scheduler: A Dask client or address, to run on its workers.
            replace: Drop the models under this name and forget set, in the commit that adds the first new one.
            keep_checkpoints: Store the weights too, so that another run can start from them.
            start_from: Start from this method's last epoch, model by model, and add its cost to the run's.
            from_forget_set: The forget set of `start_from`; by default this one, or else the largest within it.
            seed_name: Draw the random numbers that a method of this name would, so that runs can share them.
            cost: The cost relative to retraining, in place of the work that is counted.

        Returns:
            The rows of `info` for this run's ensembles, with `n_new`, `parent` and the mean `cost`.
        """
        from easydub_store.train.method import choose_methods
        from easydub_store.train.recipe import RecipeChanges
        from easydub_store.train.setup import Setup
        from easydub_store.train.unlearning import UnlearnOptions, unlearn

        options = UnlearnOptions(
            forget_set=forget_set,
            n_models=n_models,
            epochs=as_list(epoch),
            seed=seed,
            seed_name=seed_name,
            keep_checkpoints=keep_checkpoints,
            replace=replace,
            cost=cost,
            start_from=start_from,
            from_forget_set=from_forget_set,
            checkpoints=checkpoints,
        )
        methods = choose_methods(method, name, settings, grid)
        setup = Setup(network, data, RecipeChanges(recipe), device, scheduler)
        self._catalog, done = unlearn(self._snapshot(), setup, methods, options)
        return done

    def rename(self, old: str, new: str) -> None:
        """Give a method another name in a new version. No values are rewritten.

        Args:
            old: A method's name, or a family, whose members keep their settings.
            new: A name that the store does not have.
        """
        from easydub_store.write.methods import rename

        self._catalog = rename(self._snapshot(), old, new)

    def remove(self, method: str, forget_set: Numbers = None, *, epoch: Numbers = None) -> None:
        """Leave a method, or some of its ensembles, out of a new version. Older versions keep it.

        Args:
            method: A method's name, a family or a glob.
            forget_set, epoch: Remove only these; by default all.
        """
        from easydub_store.write.methods import remove

        self._catalog = remove(self._snapshot(), method, as_list(forget_set), as_list(epoch))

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
        """Write this version's values to a new folder, for tools that do not have this package.

        Args:
            out: The folder's path or URL.
            kind: "parquet" (the default) for a Hive-partitioned dataset with the ranking and the per-sample scores,
                or "npy" for the EasyDUB tree.
            method, forget_set, split, epoch: Only these. By default everything is written.
            n_models: Only this many of each ensemble's models, lowest ids first.
            n_oracles: Another number for the oracles, or "all".
            origin: Only the oracles that were "ingested", "added" or "trained".
            as_published: Name one method's .npy files, and its oracles', as the authors' eval_pretrain.py expects.
        """
        from easydub_store.output.export import export

        selection = Selection().select(method, forget_set, split, epoch, n_models, n_oracles, origin)
        export(self._catalog, selection, out, kind, as_published)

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
        """Copy this version to a new store, or into an earlier copy. Run again, it resumes, adds and repairs.

        A whole copy also gets the tags up to this version, each with the version that it names. A subset gets none.

        Args:
            destination: A path or a URL.
            method: Only these methods, with their forget sets. Name "oracle" too, if the copy is to score them.
            forget_set: Only these forget sets.
            n_models: Only this many of each ensemble's models, lowest ids first.
            logits: Whether to copy logits as well as margins.
            storage_options: For the destination's file system.

        Returns:
            The copy.
        """
        from easydub_store.output.card import write_card
        from easydub_store.write.copy import copy_into

        selection = Selection().select(method, forget_set, n_models=n_models)
        target = open_backend(destination, storage_options)
        copied = copy_into(target, self._catalog, selection, logits)
        write_card(copied, self._catalog)
        return type(self)(copied)

    def merge(
        self,
        other: "Location | Store",
        prefix: str = "",
        *,
        dry_run: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "pa.Table":
        """Bring in the methods of another store of the same dataset, as one new version.

        Forget sets are matched by their samples. Pretrain models and oracles come only where this store has none.
        Any clash is a StoreError that lists them all, and changes nothing.

        Args:
            other: A Store, at its version; or a path or a URL, which is followed if it is pruned meanwhile.
            prefix: Text to put before the names of its methods.
            dry_run: Check everything and return the same rows, but change nothing.
            storage_options: For the other store's file system.

        Returns:
            A row for each of the other store's ensembles, with its key here and what became of it.
        """
        from easydub_store.write.merge import merge
        from easydub_store.write.transaction import read_following

        bring = partial(merge, self._snapshot(), prefix=prefix, dry_run=dry_run)
        if isinstance(other, Store):
            snapshot, moves = bring(other._snapshot())  # noqa: SLF001
        else:
            _, (snapshot, moves) = read_following(_open(other, storage_options), bring)
        if not dry_run:
            self._advance_to(snapshot)
        return moves

    def history(self) -> "pa.Table":
        """List the store's versions, oldest first, whichever of them this Store reads. Pruned ones are left out.

        Returns:
            A row for each: `version`, `created`, `operation`, what `changed` since the row before, and its `tags`.
        """
        from easydub_store.write.history import history

        return history(self._snapshot("which has no versions"))

    def tag(self, name: str, *, delete: bool = False) -> None:
        """Name the version that this Store reads, so that no prune frees it and `open_store(version=name)` opens it.

        The Store stays at that version.

        Args:
            name: Any text but a whole number.
            delete: Take the tag away, from whichever version has it.
        """
        from easydub_store.write.history import delete_tag, set_tag

        if delete:
            delete_tag(self._snapshot(), name)
        else:
            set_tag(self._snapshot(), name, self.version)

    def verify(
        self,
        against: Location | None = None,
        *,
        layout: Location | None = None,
        dataset: str | None = None,
        source_options: Mapping[str, Any] | None = None,
    ) -> "pa.Table":
        """Check every file against its checksum. Damage is a StoreError that names the files and their models.

        Args:
            against: A tree or another store, with which every value is also compared.
            layout, dataset, source_options: How to read that source, as for `build_store`.

        Returns:
            One row, with the version and the numbers of files, bytes and compared values.
        """
        from easydub_store.write.verify import open_source, verify

        snapshot = self._snapshot("which has no checksums. `build_store()` checks all of its files")
        source = None if against is None else open_source(open_backend(against, source_options), layout, dataset)
        return verify(snapshot, source)

    def compact(self, *, prune: bool = False, keep_days: float = 7, upgrade: bool = False) -> "pa.Table":
        """Merge each ensemble into one segment, and move to the new version. No id or value changes.

        Args:
            prune: Also free, for good, the versions that have no tag and the stray files, once they are out of use.
            keep_days: The days for which they must have been out of use.
            upgrade: Also check all that was written in format 1, and write it again in the present format.

        Returns:
            One row of counts.
        """
        from easydub_store.write.compact import compact

        check_amount("keep_days", keep_days)
        self._catalog, counts = compact(self._snapshot(), keep_days if prune else None, upgrade)
        return counts

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self._catalog, self._n_oracles)

    def __repr__(self) -> str:
        from easydub_store.query.info import as_text

        return as_text(self._catalog)

    def _snapshot(self, refusal: str = "which is only read. Ingest it first, with `build_store()`") -> Snapshot:
        if not isinstance(self._catalog, Snapshot):
            raise StoreError(f"{self._catalog.where} is a raw tree, {refusal}.")
        return self._catalog

    def _latest(self) -> Snapshot:
        """Return the version that a write goes on top of. The Store moves only once the write is made."""
        from easydub_store.write.transaction import follow

        return follow(self._snapshot())

    def _advance_to(self, snapshot: Snapshot) -> None:
        """Move to this version, unless another of the Store's open writers has moved it to a later one."""
        if snapshot.version > self._catalog.version:
            self._catalog = snapshot

    @property
    def _session(self) -> "Session":
        from easydub_store.query.sql.session import Session

        if "_sql" not in self.__dict__:
            self.__dict__.setdefault("_sql", Session(self._catalog, self._n_oracles))  # atomic, so threads share one
        session: Session = self.__dict__["_sql"]
        session.schema.catalog = self._catalog
        return session

    def _repr_html_(self) -> str:
        from easydub_store.query.info import as_html

        return as_html(self._catalog)

    def _view(
        self, quantity: Quantity, method: str, forget_set: int | None, split: str | None, epoch: int | None
    ) -> "View":
        from easydub_store.query.views import View

        return View(self._catalog, self._catalog.find(method, forget_set, epoch), quantity, split, forget_set)


def _context(catalog: Catalog, selection: Selection, quantity: Quantity | None, key: Any, axes: Any) -> "Context":
    from easydub_store.sources.context import Context

    for epoch in selection.epochs:
        check_count("epoch", epoch, least=0)
    names = axes.split(",") if isinstance(axes, str) and axes else axes or ()
    return Context(
        catalog,
        forget_set=next(map(int, selection.forget_sets), None),
        splits=selection.splits_in(catalog) if selection.splits else (),
        quantity=quantity,
        key=None if key is None else str(key),
        axes=tuple(str(name).strip() for name in names),
    )


def _allow_checkpoints(context: "Context", data: Any, device: str | None, network: Any) -> None:
    """Let the reader evaluate state dicts and language models' folders. torch is imported only if one turns up."""
    catalog = context.catalog

    @cache
    def of_states() -> Callable[[Any], Any]:
        if catalog.dataset.n_sequences and network is None:
            raise StoreError("These are weights alone. Give the model's whole folder, as save_pretrained writes it.")
        from easydub_store.train.setup import Setup

        return Setup(network, data, device_name=device).for_store(catalog).evaluator()

    @cache
    def of_folders() -> Callable[[str], Any]:
        if not catalog.dataset.has_texts:
            raise StoreError(
                f"That is a Hugging Face model, but {catalog.where} has no texts to run it on. For a language model, "
                "make the store with `create_store(texts=, tokenizer=)`. For a classifier, give `network=`."
            )
        require("transformers", "language")
        from easydub_store.train.language import LanguageEvaluator

        return LanguageEvaluator(catalog, device)

    context.evaluate = lambda state: of_states()(state)
    if network is None:
        context.evaluate_folder = lambda folder: of_folders()(folder)


def _open(url: Location, storage_options: Mapping[str, Any] | None) -> Snapshot:
    backend = open_backend(url, storage_options)
    if snapshot := Snapshot.open(backend):
        return snapshot
    raise StoreError(f"{backend.where()} is not a store. Check the path. A raw tree first needs `build_store()`.")


def table_request(
    store: Store,
    variant: str = "easydub",
    per: str | None = None,
    scheduler: Any = None,
    columns: Names = None,
    rank_by: str | None = None,
    overall: bool = False,
    min_k: float = 0.2,
    **selected: Any,
) -> "TableRequest":
    """Make the request for a table of this Store, for its methods and for the commands that print one."""
    from easydub_store.query.table.columns import TableRequest, unit_of

    request = TableRequest(
        n_oracles=store._n_oracles,  # noqa: SLF001
        variant=variant,
        per=unit_of(catalog_of(store), per),
        scheduler=scheduler,
        columns=columns,
        rank_by=rank_by,
        overall=overall,
        min_k=min_k,
    )
    return request.select(**selected)


def session_of(store: Store) -> "Session":
    """Return a Store's SQL session, for the `sql` command. As a method it would be part of the public interface."""
    return store._session  # noqa: SLF001


def catalog_of(store: Store) -> Catalog:
    """Return a Store's catalog, for the commands that print more than Arrow holds."""
    return store._catalog  # noqa: SLF001
