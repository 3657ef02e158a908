"""Putting a store's tables and macros on a DuckDB connection, and the store's own database to run queries on."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from easydub_store._base.messages import StoreError, hint, some, warn
from easydub_store._base.threads import PerProcess
from easydub_store.query.request import Request
from easydub_store.query.sql.joins import narrowed, quoted
from easydub_store.query.sql.macros import MACROS, Function
from easydub_store.query.sql.scan import FAILURES, LazyTable, noted
from easydub_store.query.sql.tables import Tables
from easydub_store.query.sql.values import MARGINS_VIEW
from easydub_store.storage.catalog import Catalog

_IS_DUCKDB_1 = duckdb.__version__.startswith("1.")
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_scan_all_frames": True,  # finds the caller's data frames by name, as duckdb.sql does
}
_IN_MEMORY = "SELECT table_name FROM information_schema.tables WHERE table_catalog = 'memory' ORDER BY ALL"
# A cursor's first connection owns the functions, and so must last as long: a relation may outlive its Store.
_OWNERS: WeakKeyDictionary[Connection, Connection] = WeakKeyDictionary()


class Schema:
    """A store's tables and macros. `catalog` may be swapped for a later version, and `n_oracles` is a default.

    DuckDB holds on to this where the garbage collector cannot see, so it must not hold a connection in turn.
    """

    def __init__(self, catalog: Catalog, n_oracles: int | str | None) -> None:
        self.catalog, self.n_oracles = catalog, n_oracles

    def tables(self) -> Tables:
        return Tables(self.catalog, Request(n_oracles=self.n_oracles))

    def describe(self) -> str:
        tables = [f"  {name}({', '.join(table.schema.names)})" for name, table in self.tables().public.items()]
        return "\n".join(["Tables:", *tables, "Macros:", *(f"  {macro.signature}" for macro in MACROS)])

    def add_tables(self, connection: Connection, has_hook: bool | None = None) -> None:
        """Put the tables and macros on a connection. Unless `has_hook` is given, it is tried on a spare database."""
        has_hook = private_hook_works(duckdb.connect()) if has_hook is None else has_hook
        if _IS_DUCKDB_1:
            # It holds the GIL while it runs a query with parameters, so a scan on another thread would hang.
            connection.execute("SET threads = 1")
        tables = self.tables()
        for name, table in (tables.public | tables.private).items():
            if name != "margins":
                _register(connection, name, table, has_hook)
        connection.execute(f"CREATE OR REPLACE TEMPORARY VIEW margins AS {MARGINS_VIEW}")
        for macro in MACROS:
            connection.execute(f"CREATE OR REPLACE TEMPORARY MACRO {macro.signature} AS TABLE {macro.body}")

    def add_functions(self, connection: Connection) -> None:
        arrow: Any = "arrow"  # the enum moved between versions of DuckDB
        for macro in MACROS:
            for function in macro.functions:
                with suppress(duckdb.InvalidInputException):
                    connection.remove_function(function.name)
                takes = connection.sqltype(f"STRUCT({function.parameters})")
                gives = connection.sqltype(function.return_type)
                connection.create_function(function.name, partial(self._call, function), [takes], gives, type=arrow)

    def explain(self, error: Exception) -> StoreError:
        """Return a failed query's error as one of ours. A name that DuckDB does not know brings the list of tables."""
        for failure in reversed(FAILURES.copy()):  # some may be of other threads, or of relations that users read
            if str(failure) in str(error):
                return failure
        is_typo = isinstance(error, duckdb.CatalogException | duckdb.BinderException | duckdb.ParserException)
        return StoreError(f"{error}\n\n{self.describe()}" if is_typo else str(error))

    def _call(self, function: Function, calls: pa.ChunkedArray) -> pa.Array:
        try:
            return function.call(self.catalog, Request(n_oracles=self.n_oracles), calls)
        except StoreError as error:
            noted(error)
            raise


class _Database:
    """One in-memory database, with a connection for each thread."""

    def __init__(self, schema: Schema) -> None:
        self.first = duckdb.connect(config=_SETTINGS)
        self.has_hook = private_hook_works(self.first)
        if not (self.has_hook or _IS_DUCKDB_1):  # an internal error would have spoilt the database
            self.first = duckdb.connect(config=_SETTINGS)
        schema.add_functions(self.first)
        self.threads = threading.local()


class Session:
    """Runs queries on a store's own database."""

    def __init__(self, catalog: Catalog, n_oracles: int | str | None = None) -> None:
        self.schema = Schema(catalog, n_oracles)
        self._database = PerProcess(partial(_Database, self.schema))

    @property
    def connection(self) -> Connection:
        database = self._database.get()
        schema = self.schema
        own = database.threads
        if not hasattr(own, "connection"):
            own.connection = database.first.cursor()
            own.state = None
            own.connection.execute("SET enable_progress_bar = false")
            _OWNERS[own.connection] = database.first
            if _IS_DUCKDB_1:  # whose relations do not hold on to their cursor
                _never_close(own.connection)
        if own.state != (state := (schema.catalog, schema.n_oracles)):
            schema.add_tables(own.connection, database.has_hook)
            own.state = state
        return cast(Connection, own.connection)

    def statements(self, text: str) -> list[duckdb.Statement]:
        found = self.connection.extract_statements(text)
        if any(statement.type == duckdb.StatementType.LOAD for statement in found):  # INSTALL too
            raise StoreError(
                "Extensions are never installed or loaded here. Use Store.register on your own connection."
            )
        return found

    def narrowed(self, statement: duckdb.Statement, parameters: Any) -> duckdb.Statement | str:
        """Return a statement whose joins and subqueries read only what they need."""
        if _IS_DUCKDB_1:  # which runs a query with parameters as soon as it is made
            return statement
        n_samples = self.schema.catalog.dataset.n_samples
        return narrowed(self.connection, statement.query, parameters, n_samples) or statement

    def sql(self, query: str, parameters: Any) -> duckdb.DuckDBPyRelation:
        # DuckDB looks for a user's data frames among this frame's variables first, so they must not have likely names.
        try:
            parsed_query = self.statements(query)
            with self.noting_tables(parsed_query):
                # A script stays text, which is the only form in which DuckDB takes several statements.
                return self.connection.sql(
                    self.narrowed(parsed_query[0], parameters) if len(parsed_query) == 1 else query,
                    params=parameters or None,
                )
        except duckdb.Error as error:
            raise self.schema.explain(error) from None

    @contextmanager
    def noting_tables(self, statements: list[duckdb.Statement]) -> Iterator[None]:
        """Tell the user of any table or view that the statements create, since the store does not keep it."""
        if all(statement.type != duckdb.StatementType.CREATE for statement in statements):
            yield
            return
        # A cursor of its own, since a query on this thread's would end the result that the user is to get.
        with self.connection.cursor() as cursor:
            before = cursor.execute(_IN_MEMORY).fetchall()
            yield
            created = [row[0] for row in cursor.execute(_IN_MEMORY).fetchall() if row not in before]
        if hidden := [name for name in created if name.lower() in self.schema.tables().public]:
            warn(f"The store's own {some(hidden)} hides yours. Choose another name, or write memory.{hidden[0]}.")
        if created:
            hint(
                f"The store does not keep {some(created)}: what SQL creates is in memory, and is lost when this run "
                f"ends. To keep it, write COPY (FROM {created[0]}) TO 'FILE.parquet', or ATTACH a database file."
            )


def private_hook_works(connection: Connection) -> bool:
    try:
        from easydub_store.query.sql.hook import works

        return works(connection)
    except Exception:  # a private interface may be missing, or fail in any way
        return False


def _register(connection: Connection, name: str, table: LazyTable, has_hook: bool) -> None:
    if has_hook:
        from easydub_store.query.sql.hook import Source

        connection.register(name, Source(table))
        return
    from easydub_store.query.sql.dataset import LazyDataset

    connection.register(f"_easydub_raw_{name}", LazyDataset(table))
    # DuckDB 1 hands over comparisons of floats that mishandle NaN. A product keeps it from handing over any.
    floats = [quoted(field.name) for field in table.schema if pa.types.is_floating(field.type)]
    replaced = f"REPLACE ({', '.join(f'{column} * 1 AS {column}' for column in floats)})" if floats else ""
    connection.execute(f"CREATE OR REPLACE TEMPORARY VIEW {name} AS SELECT * {replaced} FROM _easydub_raw_{name}")


def _never_close(*connections: Connection) -> None:
    """Keep connections open even at exit, when Python drops every reference that it can see."""
    for connection in connections:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))


# To close its parent's database, a fork would wait for threads that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _never_close(*_OWNERS.keys(), *_OWNERS.values()))
