"""DuckDB connections with a store's tables and macros on them."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import duckdb
import pyarrow as pa

from easydub_store._base.errors import StoreError
from easydub_store.query.sql.dataset import LazyTable, for_duckdb
from easydub_store.query.sql.klom_table import klom_table
from easydub_store.query.sql.macros import MACROS, Macro
from easydub_store.query.sql.small_tables import keys_table, small_tables
from easydub_store.query.sql.value_tables import values_table
from easydub_store.storage.catalog import Catalog

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_scan_all_frames": True,  # finds the caller's data frames by name, as duckdb.sql does
}
_KEY_TYPES = ("VARCHAR", "INTEGER", "INTEGER")
_MOST_BRANCHES = 16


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
        tables = [f"  {name}({', '.join(table.schema.names)})" for name, table in self._tables().items()]
        return "\n".join(["Tables:", *tables, "Macros:", *(f"  {macro.signature}" for macro in MACROS)])

    def _tables(self) -> dict[str, LazyTable]:
        return {
            "margins": values_table(self.catalog, "margins"),
            "logits": values_table(self.catalog, "logits"),
            "klom": klom_table(self.catalog),
            **small_tables(self.catalog),
        }

    def _add_tables(self, connection: duckdb.DuckDBPyConnection) -> None:
        if duckdb.__version__.startswith("1."):
            # It holds the GIL while it runs a query with parameters, so a scan on another thread would hang.
            connection.execute("SET threads = 1")
        connection.register("_easydub_keys", for_duckdb(keys_table(self.catalog), self._watching))
        for name, table in self._tables().items():
            connection.register(f"_easydub_{name}", for_duckdb(table, self._watching))
            connection.execute(f"CREATE OR REPLACE TEMPORARY VIEW {name} AS {_view(self.catalog, name, table)}")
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
                type=cast(Any, "arrow"),  # the enums moved between versions of DuckDB
                null_handling=cast(Any, "special"),
            )

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.failure = error
            raise

    def _watched_function(self, macro: Macro) -> Any:
        def function(*arguments: pa.ChunkedArray) -> pa.Array:
            with self._watching():
                return macro.call(self.catalog, *arguments)

        # DuckDB counts a function's parameters, and takes *arguments for one.
        names = (inspect.Parameter(f"_{k}", inspect.Parameter.POSITIONAL_ONLY) for k in range(len(macro.parameters)))
        function.__signature__ = inspect.Signature(list(names))  # type: ignore[attr-defined]
        return function


def _view(catalog: Catalog, name: str, table: LazyTable) -> str:
    """`margins` has a branch for each ensemble, with its keys as constants, which DuckDB groups three times faster.

    Every branch adds to every query's planning, so a store of many ensembles gets the plain table. So does a raw tree,
    whose ensembles are not known until they are listed.
    """
    # DuckDB 1 hands over comparisons that lose NaN. A product keeps it from handing over any.
    columns = [f"{f.name} * 1 AS {f.name}" if pa.types.is_floating(f.type) else f.name for f in table.schema]
    rows = f"SELECT {', '.join(columns)} FROM _easydub_{name}"
    keys = catalog.ensembles() if name == "margins" and not catalog.is_raw_tree else []
    if not 0 < len(keys) <= _MOST_BRANCHES:
        return rows
    branches = []
    for key in keys:
        # A view cannot take parameters, so DuckDB's own quoting keeps a method's name text.
        constants = {name: duckdb.ConstantExpression(value) for name, value in key._asdict().items()}
        columns = [f"{constants[name]}::{kind} AS {name}" for name, kind in zip(constants, _KEY_TYPES, strict=True)]
        tests = [f"{n} IS NULL" if getattr(key, n) is None else f"{n} = {value}" for n, value in constants.items()]
        branches.append(f"SELECT * REPLACE ({', '.join(columns)}) FROM ({rows}) WHERE {' AND '.join(tests)}")
    return " UNION ALL ".join(branches)
