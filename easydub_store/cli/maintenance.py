"""Commands that look after stores and the cache."""

from typing import TYPE_CHECKING, Any

import click

import easydub_store
from easydub_store._base.notices import hint
from easydub_store._base.wording import as_size, plural
from easydub_store.cli import options
from easydub_store.cli.console import print_rows
from easydub_store.cli.reading import print_info

if TYPE_CHECKING:
    import pyarrow as pa

    from easydub_store import Store


@click.command()
@options.readable_store
@click.argument("dest")
@options.together(options.methods, options.forget_sets, options.n_models)
@click.option("--logits/--no-logits", default=True, help="Whether to copy logits. By default they are copied.")
@click.option("--private", is_flag=True, help="If DEST is a new Hub repository, make it private.")
@options.output
def copy(store: "Store", dest: str, private: bool, output_format: str, **choices: Any) -> None:
    """Download, publish or subset a store. Run again, it resumes, adds what is new and repairs damage.

    \b
      easydub-store copy dub.store s3://bucket/dub.store --forget-set 2
    """
    if private and not dest.startswith("hf://"):
        raise click.UsageError("--private is for an hf:// destination.")
    print_info(store.copy(dest, storage_options={"private": True} if private else None, **choices), output_format)


@click.command()
@click.option("--clear", is_flag=True, help="Empty the cache.")
@options.output
def cache(clear: bool, output_format: str) -> None:
    """Show what the cache holds, or empty it. EASYDUB_STORE_CACHE_SIZE sets its limit.

    \b
      easydub-store cache --clear
    """
    import pyarrow as pa

    from easydub_store._base import arrow
    from easydub_store.storage.cache import Cache, size_limit

    held = Cache(size_limit() or 1)
    if clear:
        held.clear()
    items = held.items()
    rows = [("chunks and files", sum(item.size for item in items if not item.is_tree), str(held.folder / "data"))]
    for tree in (item for item in items if item.is_tree and (item.path / "source").is_file()):
        rows.append(((tree.path / "source").read_text("utf-8"), tree.size, str(tree.path)))
    schema = pa.schema({"what": pa.string(), "n_bytes": pa.int64(), "path": pa.string()})
    print_rows(arrow.from_rows([dict(zip(schema.names, row, strict=True)) for row in rows], schema), output_format)
    hint(f"{as_size(sum(item.size for item in items))} in use, of a limit of {as_size(size_limit())}.")


@click.command()
@options.readable_store
@click.option("--against", metavar="SOURCE", help="Also compare every value with this tree or store.")
@options.together(options.tree_layout, options.output)
def verify(store: "Store", output_format: str, **choices: Any) -> None:
    """Check every file of a store. It names any damage, and the models that it affects.

    \b
      easydub-store verify dub.store --against EasyDUB-dataset
    """
    if choices["against"] is None and any(choices.values()):
        raise click.UsageError("--layout and --dataset describe the tree given as --against.")
    counts = store.verify(**choices)
    [row] = counts.to_pylist()
    lines = [f"All {row['n_files']:,} files of version {row['version']} are intact ({as_size(row['n_bytes'])})."]
    if row["n_values_compared"]:
        lines.append(f"All {row['n_values_compared']:,} values that it shares with {choices['against']} are equal.")
    _print_counts(counts, output_format, lines)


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
    _print_counts(counts, output_format, lines)
    if held_back := row["n_bytes_held_back"]:
        hint(
            f"{as_size(held_back)} more was in use too recently. If no job has the store open, --keep-days 0 frees it."
        )
    elif is_merged and not prune:
        hint("Older versions still hold the small segments. --prune frees them.")


def _print_counts(counts: "pa.Table", output_format: str, sentences: list[str]) -> None:
    if output_format == "table":
        click.echo("\n".join(sentences))
    else:
        print_rows(counts, output_format)
