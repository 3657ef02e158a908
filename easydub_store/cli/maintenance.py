"""Commands that look after a store."""

from typing import TYPE_CHECKING, Any

import click

import easydub_store
from easydub_store._base.messages import as_size, hint, plural
from easydub_store.cli import options
from easydub_store.cli.console import print_counts, print_info, print_rows

if TYPE_CHECKING:
    from easydub_store import Store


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
@options.together(options.store, options.output)
def history(store: str, output_format: str) -> None:
    """List a store's versions, changes and tags.

    \b
      easydub-store history dub.store
    """
    print_rows(easydub_store.open_store(store).history(), output_format)


@click.command()
@options.together(options.store, click.argument("name"), options.version_option("Name this version, not the latest."))
@click.option("--delete", is_flag=True, help="Take the tag away, so that a prune may free its version.")
def tag(store: str, name: str, version: int | str | None, delete: bool) -> None:
    """Name the latest version, or an older one. No prune frees it, and --at takes the name.

    \b
      easydub-store tag dub.store submitted
    """
    opened = easydub_store.open_store(store, version)
    opened.tag(name, delete=delete)
    click.echo(f"Deleted the tag {name}." if delete else f"Version {opened.version} has the tag {name}.")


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


@click.command()
@options.store
@click.option("--method", required=True, metavar="NAME", help="The method to remove.")
@options.together(options.forget_sets, options.epochs, options.output)
def remove(store: str, output_format: str, **choices: Any) -> None:
    """Remove a method in a new version. Older versions keep it until they are pruned.

    \b
      easydub-store remove dub.store --method scrub
    """
    opened = easydub_store.open_store(store)
    opened.remove(**choices)
    print_info(opened, output_format)


@click.command()
@options.store
@click.option("--prune", is_flag=True, help="Also free old versions and stray files, for good.")
@click.option(
    "--keep-days", type=click.FloatRange(min=0), metavar="D", help="Spare what was in use in the last D days (7)."
)
@click.option("--upgrade", is_flag=True, help="Also check what is in format 1, and write it in the present format.")
@options.output
def compact(store: str, prune: bool, keep_days: float | None, upgrade: bool, output_format: str) -> None:
    """Merge each ensemble into one segment. No id or value changes, and others may read and write meanwhile.

    \b
      easydub-store compact dub.store --prune
    """
    if keep_days is not None and not prune:
        raise click.UsageError("--keep-days goes with --prune.")
    window = {} if keep_days is None else {"keep_days": keep_days}
    counts = easydub_store.open_store(store).compact(prune=prune, upgrade=upgrade, **window)
    [row] = counts.to_pylist()
    is_merged = row["n_segments"] < row["n_segments_before"]
    was = f", down from {row['n_segments_before']:,}" if is_merged else ", and none to merge"
    lines = [f"Version {row['version']} has {plural(row['n_segments'], 'segment')}{was}."]
    if prune:
        freed = f"{plural(row['n_files_freed'], 'file')} ({as_size(row['n_bytes_freed'])})"
        lines.append(f"Pruned {plural(row['n_versions_pruned'], 'version')}, and freed {freed}.")
    print_counts(counts, output_format, lines)
    if held_back := row["n_bytes_held_back"]:
        hint(
            f"{as_size(held_back)} more was in use too recently. If no job has the store open, --keep-days 0 frees it."
        )
    elif is_merged and not prune:
        hint("Older versions still hold the small segments. --prune frees them.")
