"""DuckDB connections with a store's tables and macros on them."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import duckdb
import pyarrow as pa
from duckdb.func import FunctionNullHandling, PythonUDFType

from easydub_store._base.errors import StoreError
from easydub_store.query.sql import klom_table, small_tables
from easydub_store.query.sql.dataset import LazyDataset, Scan, with_size
from easydub_store.query.sql.macros import MACROS, Macro
from easydub_store.query.sql.predicate import Predicate
from easydub_store.query.sql.value_tables import ValuesTable
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.tables import SCHEMAS

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_scan_all_frames": True,  # finds the caller's data frames by name, as duckdb.sql does
}
_KEY_TYPES = ("VARCHAR", "INTEGER", "INTEGER")
_MOST_BRANCHES = 16
_TYPICAL_MODELS = 100  # the planner needs only orders of magnitude, and counting would list a raw tree


class Session:
    """One in-memory database, with a connection for each thread. `catalog` may be swapped for a later version."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.failure: StoreError | None = None  # DuckDB wraps our errors in its own, with a traceback in the text
        self._database: duckdb.DuckDBPyConnection | None = None
        self._threads = threading.local()
        self._lock = threading.Lock()

    @property
    def connection(self) -> duckdb.DuckDBPyConnection:
        with self._lock:
            if self._database is None:
                self._database = duckdb.connect(config=_SETTINGS)
                self._add_functions(self._database)
            if not hasattr(self._threads, "connection"):
                self._threads.connection, self._threads.catalog = self._database.cursor(), None
                self._threads.connection.execute("SET enable_progress_bar = false")
            if self._threads.catalog is not self.catalog:
                self._add_tables(self._threads.connection)
                self._threads.catalog = self.catalog
        connection: duckdb.DuckDBPyConnection = self._threads.connection
        return connection

    def register(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._add_functions(connection)
        self._add_tables(connection)

    def statements(self, text: str) -> list[duckdb.Statement]:
        found = self.connection.extract_statements(text)
        if any(statement.type == duckdb.StatementType.LOAD for statement in found):  # INSTALL too
            raise StoreError(
                "Extensions are never installed or loaded here. Use Store.register on your own connection."
            )
        return found

    def explain(self, error: Exception) -> StoreError:
        """A failed query as one of our errors. A name that DuckDB does not know brings the list of tables."""
        failure, self.failure = self.failure, None
        if failure:
            return failure
        is_typo = isinstance(error, duckdb.CatalogException | duckdb.BinderException | duckdb.ParserException)
        return StoreError(f"{error}\n\n{self.describe()}" if is_typo else str(error))

    def describe(self) -> str:
        lines = [
            f"  {name}({', '.join(schema.names)})" for name, (schema, _, _) in self._tables().items() if name[0] != "_"
        ]
        return "\n".join(["Tables:", *lines, "Macros:", *(f"  {macro.signature}" for macro in MACROS)])

    def _tables(self) -> dict[str, tuple[pa.Schema, Scan, int]]:
        """Each table's schema, scan and rough number of rows."""
        catalog = self.catalog
        n_samples, n_families = catalog.dataset.n_samples, len(catalog.families()) + 1
        margins, logits = ValuesTable(catalog, "margins"), ValuesTable(catalog, "logits")
        sizes = {"samples": n_samples, "forget_sets": n_samples // 20 + 1, "models": _TYPICAL_MODELS * n_families}
        return {
            "margins": (margins.schema, margins.scan, _TYPICAL_MODELS * n_families * n_samples),
            "logits": (logits.schema, logits.scan, _TYPICAL_MODELS * n_families * n_samples),
            "klom": (klom_table.SCHEMA, partial(klom_table.scan_klom, catalog), n_families * n_samples),
            **{
                name: (SCHEMAS[name], partial(small_tables.scan_whole, partial(catalog.table, name)), sizes[name])
                for name in sizes
            },
            "ensembles": (
                small_tables.ENSEMBLES,
                partial(small_tables.scan_whole, partial(small_tables.ensembles_with_costs, catalog)),
                n_families,
            ),
            "_easydub_keys": (small_tables.KEYS, partial(small_tables.scan_keys, catalog), n_families),
        }

    def _add_tables(self, connection: duckdb.DuckDBPyConnection) -> None:
        for name, (schema, scan, n_rows) in self._tables().items():
            dataset = with_size(LazyDataset(schema, partial(self._watched_scan, scan)), n_rows)
            connection.register("_easydub_margins" if name == "margins" else name, dataset)
        connection.execute(f"CREATE OR REPLACE TEMPORARY VIEW margins AS {_margins_view(self.catalog)}")
        for macro in MACROS:
            body = macro.body.format(function=f"_easydub_{macro.name}")
            connection.execute(f"CREATE OR REPLACE TEMPORARY MACRO {macro.signature} AS TABLE {body}")

    def _add_functions(self, connection: duckdb.DuckDBPyConnection) -> None:
        for macro in MACROS:
            with suppress(duckdb.InvalidInputException):
                connection.remove_function(f"_easydub_{macro.name}")
            connection.create_function(
                f"_easydub_{macro.name}",
                self._watched_function(macro),
                [duckdb.sqltype(kind) for kind in macro.parameters],
                duckdb.sqltype(macro.return_type),
                type=PythonUDFType.ARROW,
                null_handling=FunctionNullHandling.SPECIAL,
            )

    def _watched_scan(self, scan: Scan, columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
        try:
            yield from scan(columns, predicate)
        except StoreError as error:
            self.failure = error
            raise

    def _watched_function(self, macro: Macro) -> Any:
        def function(*arguments: pa.ChunkedArray) -> pa.Array:
            try:
                return macro.call(self.catalog, *arguments)
            except StoreError as error:
                self.failure = error
                raise

        # DuckDB counts a function's parameters, and takes *arguments for one.
        names = (inspect.Parameter(f"_{k}", inspect.Parameter.POSITIONAL_ONLY) for k in range(len(macro.parameters)))
        function.__signature__ = inspect.Signature(list(names))  # type: ignore[attr-defined]
        return function


def _margins_view(catalog: Catalog) -> str:
    """One branch for each ensemble, with its keys as constants, which DuckDB groups three times faster.

    Every branch adds to every query's planning, so a store of many ensembles gets the plain table. So does a raw tree,
    whose ensembles are not known until they are listed.
    """
    keys = [] if catalog.is_raw_tree else catalog.ensembles()
    if not 0 < len(keys) <= _MOST_BRANCHES:
        return "FROM _easydub_margins"
    branches = []
    for key in keys:
        # A view cannot take parameters, so DuckDB's own quoting keeps a method's name text.
        constants = {name: duckdb.ConstantExpression(value) for name, value in key._asdict().items()}
        columns = [f"{constants[name]}::{kind} AS {name}" for name, kind in zip(constants, _KEY_TYPES, strict=True)]
        tests = [f"{n} IS NULL" if getattr(key, n) is None else f"{n} = {value}" for n, value in constants.items()]
        branches.append(f"SELECT * REPLACE ({', '.join(columns)}) FROM _easydub_margins WHERE {' AND '.join(tests)}")
    return " UNION ALL ".join(branches)
