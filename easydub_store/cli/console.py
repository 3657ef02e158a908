"""What the terminal sees: results on stdout; progress, warnings and errors on stderr."""

import errno
import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

import click

from easydub_store._base import messages
from easydub_store._base.messages import StoreError, StoreWarning
from easydub_store.cli.spelling import in_flags

if TYPE_CHECKING:
    import pyarrow as pa

    from easydub_store import Scores, Store

FOR_PROGRAMS = ("json", "csv")  # the formats that have every column, at full precision

_QUIET_SECONDS = 0.5  # shorter work shows no bar
_SECONDS_BETWEEN_LINES = 10  # where stderr is a log file


class Application(click.Group):
    """Turns the library's errors, warnings and hints into plain lines."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        if command:
            _refuse_repeats(click.Context(command, ctx, name), words)
        return name, command, words

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            click.ClickException(_explained(error)).show()
            with suppress(OSError):  # what it still holds would fail again as Python exits
                sys.stdout.close()
            sys.exit(1)

    def invoke(self, ctx: click.Context) -> Any:
        handler = _Notes(self)
        level = messages.logger.level
        messages.logger.addHandler(handler)
        messages.logger.setLevel(logging.INFO)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("default", StoreWarning)
                warnings.showwarning = lambda message, *_, **__: _say("Warning", "yellow", in_flags(message, self))
                return super().invoke(ctx)
        except StoreError as error:
            raise click.ClickException(in_flags(error, self)) from error
        except MemoryError as error:
            raise click.ClickException(f"Out of memory ({error}). Ask for fewer models or samples.") from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Running the same command again picks up any finished work.", err=True)
            sys.exit(130)
        finally:
            messages.logger.removeHandler(handler)
            messages.logger.setLevel(level)


def _refuse_repeats(context: click.Context, words: list[str]) -> None:
    """Refuse an option that is given twice. Click would keep the last value, and say nothing."""
    *_, given = context.command.make_parser(context).parse_args(list(words))
    seen: dict[str | None, click.Option] = {}
    for option in given:
        if not isinstance(option, click.Option) or option.multiple:
            continue
        earlier = seen.get(option.name)
        seen[option.name] = option
        if earlier is option and not option.is_flag:
            raise click.UsageError(f"{option.opts[0]} is given twice, but takes one value. Keep one.", context)
        if earlier and (earlier is not option or option.secondary_opts):
            flags = dict.fromkeys([earlier.opts[0], option.opts[0], *option.secondary_opts])
            raise click.UsageError(f"Give only one of {' and '.join(flags)}, once.", context)


def _explained(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"Cannot write {error.filename or 'the output'}: {error.strerror}. Free some space, or write elsewhere."
    return f"{error}. Check the path and your rights to it."


class _Notes(logging.Handler):
    def __init__(self, application: click.Group) -> None:
        super().__init__()
        self._application = application

    def emit(self, record: logging.LogRecord) -> None:
        _say("Note", "cyan", in_flags(record.getMessage(), self._application))


def _say(label: str, colour: str, message: str) -> None:
    click.echo(f"{click.style(label + ':', fg=colour)} {message}", file=sys.stderr)


def print_rows(table: "pa.Table", output_format: str) -> None:
    from easydub_store._base.display import formatted

    click.echo(formatted(table, output_format), nl=False)


def print_scores(scores: "Scores", output_format: str, per_sample: str | None = None) -> None:
    from easydub_store.query.scores import for_reading

    if per_sample:
        scores.write_per_sample(per_sample)
    if output_format == "table":
        click.echo(repr(scores))
    elif output_format in FOR_PROGRAMS:
        print_rows(scores.summary, output_format)
    else:
        print_rows(for_reading(scores.summary), output_format)


def print_info(store: "Store", output_format: str) -> None:
    if output_format == "table":
        click.echo(in_own_flags(repr(store)))
    else:
        print_rows(store.info(), output_format)


def print_counts(counts: "pa.Table", output_format: str, sentences: list[str]) -> None:
    if output_format == "table":
        click.echo("\n".join(sentences))
    else:
        print_rows(counts, output_format)


def say_written(out: str) -> None:
    from easydub_store.storage.backends.base import without_secrets

    messages.hint(f"Wrote {without_secrets(out)}.")


def in_own_flags(message: object) -> str:
    """Respell a message in the flags of the application that is running."""
    return in_flags(message, cast(click.Group, click.get_current_context().find_root().command))


class ProgressBars:
    """A bar on a terminal, and a line now and then elsewhere. Only the outermost piece of work is shown."""

    def __init__(self) -> None:
        self._is_busy = False

    @contextmanager
    def __call__(self, description: str, total: int) -> Iterator[messages.Advance]:
        if self._is_busy or not total:
            yield lambda steps: None
            return
        self._is_busy = True
        try:
            with ExitStack() as stack:
                yield _Bar(description, total, stack).advance
        finally:
            self._is_busy = False


class _Bar:
    def __init__(self, description: str, total: int, stack: ExitStack) -> None:
        self._description = description
        self._total = total
        self._stack = stack
        self._done = 0
        self._next_time = time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None
        self._lock = threading.Lock()

    def advance(self, steps: int) -> None:
        with self._lock:
            self._done += steps
            if self._bar:
                self._bar.update(self._bar.task_ids[0], completed=self._done)
            elif time.monotonic() >= self._next_time:
                self._show()

    def _show(self) -> None:
        if not sys.stderr.isatty():
            click.echo(f"{self._description}: {self._done:,} of {self._total:,}", err=True)
            self._next_time = time.monotonic() + _SECONDS_BETWEEN_LINES
            return
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._bar.add_task(self._description, total=self._total, completed=self._done)
        self._stack.enter_context(self._bar)
