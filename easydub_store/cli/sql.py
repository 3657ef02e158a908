"""The `sql` command, and its prompt."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from easydub_store._base.messages import StoreError, hint
from easydub_store.cli import options
from easydub_store.cli.console import in_own_flags, print_rows

if TYPE_CHECKING:
    from easydub_store import Store
    from easydub_store.query.sql.session import Session

_TABLE_ROWS = 1000


@click.command()
@options.readable_store
@click.argument("query", required=False)
@click.option("--named", metavar="NAME", help="Run a bundled query. `--named list` lists them.")
@click.option("--param", "pairs", multiple=True, metavar="KEY=VALUE", help="Bind $KEY; 1 is the first ?. Repeatable.")
@options.n_oracles
@options.output
def sql(
    store: "Store",
    query: str | None,
    named: str | None,
    pairs: list[str],
    n_oracles: int | str | None,
    output_format: str,
) -> None:
    """Query margins, logits and KLOM in SQL. Give QUERY, a .sql file or standard input; or none, for a prompt.

    \b
      easydub-store sql dub.store "SELECT method, forget_set, avg(margin) FROM margins GROUP BY ALL"
    """
    from easydub_store.query.sql.named import find_named, list_named
    from easydub_store.store import session_of

    if named and query:
        raise click.UsageError("Give a QUERY or --named, not both.")
    if named == "list":
        click.echo(list_named())
        return
    parameters = {name: _value(text) for name, text in options.by_key(pairs).items()}
    session = session_of(store)
    session.schema.n_oracles = n_oracles
    session.connection.execute("SET python_enable_replacements = false")
    if named:
        found = find_named(named)
        _run(session, found.text, found.bind(session.schema.catalog, parameters), output_format)
    elif query is None and sys.stdin.isatty():
        _prompt(session, parameters, output_format)
    else:
        _run(session, _query_text(query), parameters, output_format)


def _value(text: str) -> Any:
    """Read a parameter as a number if that prints as the same text. DuckDB casts any other where it must."""
    for kind in (int, float):
        with suppress(ValueError):
            if str(kind(text)) == text and text[-1].isdigit():
                return kind(text)
    return text


def _query_text(query: str | None) -> str:
    from easydub_store.sources.text import decode_text
    from easydub_store.storage.backends import read_file

    if query is None or query == "-":
        return decode_text(sys.stdin.buffer.read())
    with suppress(OSError, ValueError):  # most queries are not valid paths
        if Path(query).is_file() or (query.lower().endswith(".sql") and len(query.split()) == 1):
            return decode_text(read_file(query))
    return query


def _run(session: "Session", text: str, parameters: dict[str, Any], output_format: str) -> None:
    import duckdb

    connection = session.connection
    try:
        statements = session.statements(text)
        if not statements:
            raise StoreError("The query is empty. Give one, or run `sql` in a terminal for a prompt.")
        if missing := {name for statement in statements for name in statement.named_parameters} - set(parameters):
            raise StoreError(f"The query needs a value for ${min(missing)}. Give it as --param {min(missing)}=VALUE.")
        with session.noting_tables(statements):
            for statement in statements:
                given = {name: parameters[name] for name in statement.named_parameters}
                relation = partial(connection.sql, session.narrowed(statement, given), params=given or None)
                _interruptibly(connection, partial(_print_result, relation, statement.type, output_format))
    except (duckdb.Error, OSError) as error:  # Arrow reports a failure part-way through a result as an OSError
        if getattr(error, "errno", None):
            raise
        raise session.schema.explain(error) from None


def _interruptibly(connection: Any, work: Callable[[], None]) -> None:
    """Work on another thread, so that Ctrl-C reaches this one and not a scan's Python code."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            if future.set_running_or_notify_cancel():
                work()
                future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run).start()
        future.result()
    except KeyboardInterrupt:
        # One interrupt would be lost if the query had not quite begun.
        while not future.cancel() and wait([future], timeout=0.02).not_done:
            connection.interrupt()
        raise


def _print_result(run: Callable[[], Any], kind: Any, output_format: str) -> None:
    import pyarrow as pa
    from duckdb import StatementType

    from easydub_store._base import display

    relation = run()
    if relation is None or kind in (StatementType.CREATE, StatementType.SET):
        return
    if kind == StatementType.EXPLAIN:
        click.echo("\n".join(plan for _, plan in relation.fetchall()))
    elif output_format == "table":
        table = relation.limit(_TABLE_ROWS + 1).to_arrow_table()
        print_rows(table.slice(0, _TABLE_ROWS), output_format)
        if table.num_rows > _TABLE_ROWS:
            hint(f"These are the first {_TABLE_ROWS:,} rows. --format csv prints them all.")
    else:
        for piece in display.stream(pa.RecordBatchReader.from_stream(relation), output_format):
            click.echo(piece, nl=False)


def _prompt(session: "Session", parameters: dict[str, Any], output_format: str) -> None:
    from easydub_store.query.sql.named import list_named

    helps = {".tables": session.schema.describe, ".named": list_named}
    click.echo(f"{session.schema.describe()}\nEnd a query with ;  Other commands: .tables  .named  .quit", err=True)
    remember = _history()
    lines: list[str] = []
    while True:
        try:
            line = input("...> " if lines else "sql> ")
            remember()
            if not lines and line.strip(" ;") in (".quit", ".exit", "quit", "exit"):
                return
            if not lines and line.startswith("."):
                click.echo(helps.get(line.strip(" ;"), session.schema.describe)())
            elif line.rstrip().endswith(";"):
                text = "\n".join([*lines, line])
                lines = []
                _run(session, text, parameters, output_format)
            elif lines or line.strip():
                lines.append(line)
        except StoreError as error:
            click.echo(f"Error: {in_own_flags(error)}", err=True)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            lines = []
        except EOFError:
            click.echo()
            return


def _history() -> Callable[[], None]:
    """Load earlier lines, and return a function that saves them again."""
    from easydub_store.storage.cache import cache_folder

    try:
        import readline
    except ImportError:  # Windows has none
        return lambda: None
    path = cache_folder() / "sql_history"
    readline.set_history_length(1000)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        readline.read_history_file(path)

    def save() -> None:
        with suppress(OSError):
            readline.write_history_file(path)

    return save
