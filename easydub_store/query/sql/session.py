"""DuckDB connections with a store's tables and macros on them."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import duckdb
import pyarrow as pa

from easydub_store._base.errors import StoreError
from easydub_store._base.forks import PerProcess
from easydub_store._base.notices import hint, warn
from easydub_store._base.wording import some
from easydub_store.query.request import Request
from easydub_store.query.sql.macro import Function
from easydub_store.query.sql.macros import MACROS
from easydub_store.query.sql.margins_view import margins_view
from easydub_store.query.sql.predicate import Predicate
from easydub_store.query.sql.sample_tables import sample_tables
from easydub_store.query.sql.score_tables import score_tables
from easydub_store.query.sql.small_tables import keys_table, small_tables
from easydub_store.query.sql.table import LazyTable
from easydub_store.query.sql.value_tables import values_table
from easydub_store.storage.catalog import Catalog

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_scan_all_frames": True,  # finds the caller's data frames by name, as duckdb.sql does
}
_IN_MEMORY = "SELECT table_name FROM information_schema.tables WHERE table_catalog = 'memory' ORDER BY ALL"


class _Database:
    """One in-memory database, with a connection for each thread."""

    def __init__(self) -> None:
        self.first: duckdb.DuckDBPyConnection | None = None
        self.threads = threading.local()
        self.lock = threading.Lock()


class Session:
    """A store's SQL. `catalog` may be swapped for a later version, and `n_oracles` is the default of its scores."""

    def __init__(self, catalog: Catalog, n_oracles: Any = None) -> None:
        self.catalog, self.n_oracles = catalog, n_oracles
        self.failure: StoreError | None = None  # DuckDB wraps our errors in its own, with a traceback in the text
        self._database = PerProcess(_Database)

    @property
    def connection(self) -> duckdb.DuckDBPyConnection:
        database = self._database.get()
        own = database.threads
        with database.lock:
            if database.first is None:
                database.first = duckdb.connect(config=_SETTINGS)
                self._add_functions(database.first)
            if not hasattr(own, "connection"):
                own.connection, own.state = database.first.cursor(), None
                own.connection.execute("SET enable_progress_bar = false")
            if own.state != (self.catalog, self.n_oracles):
                self._add_tables(own.connection)
                own.state = self.catalog, self.n_oracles
        connection: duckdb.DuckDBPyConnection = own.connection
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

    def sql(self, text: str, parameters: Any) -> duckdb.DuckDBPyRelation:
        """A script stays text, which is the only form in which DuckDB takes several statements."""
        try:
            parsed = self.statements(text)
            with self.noting_tables(parsed):
                return self.connection.sql(parsed[0] if len(parsed) == 1 else text, params=parameters or None)
        except duckdb.Error as error:
            raise self.explain(error) from None

    @contextmanager
    def noting_tables(self, statements: list[duckdb.Statement]) -> Iterator[None]:
        """Says of any table or view that these leave in memory that the store does not keep it."""
        if all(statement.type != duckdb.StatementType.CREATE for statement in statements):
            yield
            return
        # A cursor of its own, since a query on this thread's would end the result that the user is to get.
        with self.connection.cursor() as cursor:
            before = cursor.execute(_IN_MEMORY).fetchall()
            yield
            created = [row[0] for row in cursor.execute(_IN_MEMORY).fetchall() if row not in before]
        if hidden := [name for name in created if name.lower() in self._tables()]:
            warn(f"The store's own {some(hidden)} hides yours. Choose another name, or write memory.{hidden[0]}.")
        if created:
            hint(
                f"The store does not keep {some(created)}: what SQL creates is in memory, and is lost when this run "
                f"ends. To keep it, write COPY (FROM {created[0]}) TO 'FILE.parquet', or ATTACH a database file."
            )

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
            **score_tables(self.catalog, Request(n_oracles=self.n_oracles)),
            **sample_tables(self.catalog),
            **small_tables(self.catalog),
        }

    def _add_tables(self, connection: duckdb.DuckDBPyConnection) -> None:
        if duckdb.__version__.startswith("1."):
            # It holds the GIL while it runs a query with parameters, so a scan on another thread would hang.
            connection.execute("SET threads = 1")
        for name, table in (self._tables() | {"_easydub_keys": keys_table(self.catalog)}).items():
            _register(connection, "_easydub_margins" if name == "margins" else name, self._watched_table(table))
        view = margins_view(self.catalog, "_easydub_margins")
        connection.execute(f"CREATE OR REPLACE TEMPORARY VIEW margins AS {view}")
        for macro in MACROS:
            connection.execute(f"CREATE OR REPLACE TEMPORARY MACRO {macro.signature} AS TABLE {macro.body}")

    def _add_functions(self, connection: duckdb.DuckDBPyConnection) -> None:
        for function in (function for macro in MACROS for function in macro.functions):
            with suppress(duckdb.InvalidInputException):
                connection.remove_function(function.name)
            connection.create_function(
                function.name,
                self._watched_function(function),
                [connection.sqltype(kind) for kind in function.parameters],
                connection.sqltype(function.return_type),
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

    def _watched_table(self, table: LazyTable) -> LazyTable:
        def scan(columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
            with self._watching():
                yield from table.scan(columns, predicate)

        return table._replace(scan=scan)

    def _watched_function(self, function: Function) -> Any:
        def call(*arguments: pa.ChunkedArray) -> pa.Array:
            with self._watching():
                return function.call(self.catalog, self.n_oracles, *arguments)

        # DuckDB counts a function's parameters, and takes *arguments for one.
        names = [inspect.Parameter(f"_{k}", inspect.Parameter.POSITIONAL_ONLY) for k in range(len(function.parameters))]
        call.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
        return call


def _register(connection: duckdb.DuckDBPyConnection, name: str, table: LazyTable) -> None:
    try:
        from easydub_store.query.sql.source import Source
    except ImportError:
        from easydub_store.query.sql.dataset import Dataset

        connection.register(f"_easydub_raw_{name}", Dataset(table))
        # DuckDB 1 hands over comparisons of floats that mishandle NaN. A product keeps it from handing over any.
        floats = [_quoted(field.name) for field in table.schema if pa.types.is_floating(field.type)]
        replaced = f"REPLACE ({', '.join(f'{column} * 1 AS {column}' for column in floats)})" if floats else ""
        view = f"SELECT * {replaced} FROM _easydub_raw_{name}"
        connection.execute(f"CREATE OR REPLACE TEMPORARY VIEW {name} AS {view}")
    else:
        connection.register(name, Source(table))


def _quoted(name: str) -> str:
    """An annotation's name is a user's text."""
    return '"' + name.replace('"', '""') + '"'
