"""Commands for a study of your own: start a store, describe its samples, and join or rename its methods."""

from typing import Any

import click

import easydub_store
from easydub_store.cli import options
from easydub_store.cli.console import print_rows
from easydub_store.cli.reading import print_info


@click.command()
@options.store
@click.option("--n-train", required=True, type=options.COUNT, metavar="N", help="The number of training samples.")
@click.option("--n-val", required=True, type=options.INDEX, metavar="N", help="The number of validation samples.")
@click.option("--labels", metavar="FILE", help="Every sample's class: the training set, then the validation set.")
@click.option("--class-names", metavar="FILE", help="The classes' names, one on each line.")
@click.option("--sequence-lengths", metavar="FILE", help="Each sequence's number of samples, where those are tokens.")
@options.output
def create(store: str, output_format: str, **choices: Any) -> None:
    """Start an empty store for a dataset of your own.

    \b
      easydub-store create digits.store --n-train 1500 --n-val 297 --labels labels.npy
    """
    print_info(easydub_store.create_store(store, **choices), output_format)


@click.command()
@options.together(options.store, click.argument("file"), options.quiet)
def annotate(store: str, file: str) -> None:
    """Add your own columns to the samples. FILE is a table with sample_id.

    \b
      easydub-store annotate digits.store subgroups.csv
    """
    easydub_store.open_store(store).annotate(file)


@click.command()
@options.together(options.store, click.argument("other"))
@click.option("--prefix", default="", metavar="TEXT", help="Put this before the names of OTHER's methods.")
@click.option("--dry-run", is_flag=True, help="Check everything and show what would come, but change nothing.")
@options.output
def merge(store: str, other: str, prefix: str, dry_run: bool, output_format: str) -> None:
    """Bring in another store's methods. It must be of the same dataset; forget sets are matched by their samples.

    \b
      easydub-store merge ours.store theirs.store --prefix lab2/
    """
    print_rows(easydub_store.open_store(store).merge(other, prefix, dry_run=dry_run), output_format)
    if dry_run:
        click.echo("This was a dry run: nothing was changed.", err=True)


@click.command()
@options.together(options.store, click.argument("old"), click.argument("new"), options.output)
def rename(store: str, old: str, new: str, output_format: str) -> None:
    """Rename a method, or a family with all its settings. No values are rewritten.

    \b
      easydub-store rename dub.store scrub scrub-v1
    """
    opened = easydub_store.open_store(store)
    opened.rename(old, new)
    print_info(opened, output_format)
