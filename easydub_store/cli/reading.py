"""Commands that only read a store."""

from typing import TYPE_CHECKING, Any

import click

from easydub_store._base.notices import hint
from easydub_store.cli import options
from easydub_store.cli.console import print_rows
from easydub_store.cli.spelling import in_flags

if TYPE_CHECKING:
    from easydub_store import Scores, Store


def print_info(store: "Store", output_format: str) -> None:
    if output_format == "table":
        application = click.get_current_context().find_root().command
        assert isinstance(application, click.Group)
        click.echo(in_flags(repr(store), application))
    else:
        print_rows(store.info(), output_format)


def check_per_sample(per_sample: str | None) -> None:
    """Before the scoring, which can be long."""
    if per_sample:
        from easydub_store.storage.table_files import check_suffix

        check_suffix(per_sample)


def print_scores(scores: "Scores", output_format: str, per_sample: str | None = None) -> None:
    from easydub_store.query.summary import for_reading

    if per_sample:
        scores.write_per_sample(per_sample)
    if output_format == "table":
        click.echo(repr(scores))
    elif output_format in ("json", "csv"):
        print_rows(scores.summary, output_format)
    else:
        print_rows(for_reading(scores.summary), output_format)


def say_written(out: str) -> None:
    from easydub_store.storage.backends.base import without_secrets

    hint(f"Wrote {without_secrets(out)}.")


@click.command()
@options.readable_store
@options.output
def info(store: "Store", output_format: str) -> None:
    """List the ensembles in a store.

    \b
      easydub-store info dub.store
    """
    print_info(store, output_format)


@click.command()
@options.together(options.selection, options.scoring, options.by, options.scheduler)
@options.readable_store
@options.output
def klom(store: "Store", per_sample: str | None, output_format: str, scheduler: str | None, **choices: Any) -> None:
    """Score stored methods against the oracles. The default is pretrain, and lower is better.

    \b
      easydub-store klom dub.store --forget-set 2 --n-models 100
    """
    from easydub_store._base.cluster import connected

    check_per_sample(per_sample)
    with connected(scheduler) as client:
        print_scores(store.klom(**choices, scheduler=client), output_format, per_sample)


@click.command()
@options.readable_store
@click.argument("out")
@click.option("--as", "kind", type=click.Choice(["parquet", "npy"]), help="A dataset (the default), or the tree again.")
@click.option("--as-published", is_flag=True, help="Write one method as .npy files that eval_pretrain.py reads.")
@options.together(options.selection, options.counts, options.quiet)
def export(store: "Store", out: str, **choices: Any) -> None:
    """Write Parquet or .npy files for other tools. By default all of the store goes to the new folder OUT.

    \b
      easydub-store export dub.store dub-parquet --forget-set 2
    """
    store.export(out, **choices)
    say_written(out)
