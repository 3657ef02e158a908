"""A store's tables and macros, and putting them on a DuckDB connection."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import duckdb
import pyarrow as pa

from easydub_store._base.errors import StoreError
from easydub_store.query.request import Request
from easydub_store.query.sql.macro import Function
from easydub_store.query.sql.macros import MACROS
from easydub_store.query.sql.margins_view import MARGINS_VIEW, margins_tables
from easydub_store.query.sql.predicate import Predicate
from easydub_store.query.sql.sample_tables import sample_tables
from easydub_store.query.sql.score_tables import score_tables
from easydub_store.query.sql.small_tables import keys_table, small_tables
from easydub_store.query.sql.table import LazyTable
from easydub_store.query.sql.value_tables import ValueScanner
from easydub_store.storage.catalog import Catalog

IS_DUCKDB_1 = duckdb.__version__.startswith("1.")


class Schema:
    """`catalog` may be swapped for a later version, and `n_oracles` is the default of its scores.

    DuckDB holds on to this where the garbage collector cannot see, so it must not hold a connection in turn.
    """

    def __init__(self, catalog: Catalog, n_oracles: int | str | None) -> None:
        self.catalog, self.n_oracles = catalog, n_oracles
        self.failure: StoreError | None = None  # DuckDB wraps our errors in its own, with a traceback in the text

    def describe(self) -> str:
        tables = [f"  {name}({', '.join(table.schema.names)})" for name, table in self.tables().items()]
        return "\n".join(["Tables:", *tables, "Macros:", *(f"  {macro.signature}" for macro in MACROS)])

    def tables(self) -> dict[str, LazyTable]:
        return {
            "margins": ValueScanner(self.catalog, "margins").table(),
            "logits": ValueScanner(self.catalog, "logits").table(),
            **score_tables(self.catalog, Request(n_oracles=self.n_oracles)),
            **sample_tables(self.catalog),
            **small_tables(self.catalog),
        }

    def add_tables(self, connection: duckdb.DuckDBPyConnection) -> None:
        if IS_DUCKDB_1:
            # It holds the GIL while it runs a query with parameters, so a scan on another thread would hang.
            connection.execute("SET threads = 1")
        tables = self.tables() | margins_tables(self.catalog) | {"_easydub_keys": keys_table(self.catalog)}
        del tables["margins"]
        for name, table in tables.items():
            _register(connection, name, self._watched_table(table))
        connection.execute(f"CREATE OR REPLACE TEMPORARY VIEW margins AS {MARGINS_VIEW}")
        for macro in MACROS:
            connection.execute(f"CREATE OR REPLACE TEMPORARY MACRO {macro.signature} AS TABLE {macro.body}")

    def add_functions(self, connection: duckdb.DuckDBPyConnection) -> None:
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
        from easydub_store.query.sql.dataset import LazyDataset

        connection.register(f"_easydub_raw_{name}", LazyDataset(table))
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
