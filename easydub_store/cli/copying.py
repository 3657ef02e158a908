"""Commands that copy a store or a tree, and check the copy."""

from typing import TYPE_CHECKING, Any

import click

import easydub_store
from easydub_store._base.messages import as_size, hint
from easydub_store.cli import options
from easydub_store.cli.console import print_counts, print_info, print_rows, say_written

if TYPE_CHECKING:
    from easydub_store import Store


@click.command()
@click.argument("source")
@options.together(options.store, options.forget_sets, options.n_models)
@click.option("--logits", is_flag=True, help="Store logits as well as margins.")
@click.option("--labels", metavar="FILE", help="Every sample's class: the training set, then the validation set.")
@options.tree_layout
@click.option("--skip-incomplete", is_flag=True, help="Leave out models that lack a file; the others keep their ids.")
@options.together(options.scheduler, options.output)
def ingest(source: str, store: str, output_format: str, **choices: Any) -> None:
    """Turn a tree of per-model files into a store. Run again, it resumes, adds what is new and repairs damage.

    \b
      easydub-store ingest EasyDUB-dataset dub.store
    """
    print_info(easydub_store.build_store(source, store, **choices), output_format)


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
    print_counts(counts, output_format, lines)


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
    for item in items:
        if item.is_tree and (item.path / "source").is_file():
            rows.append(((item.path / "source").read_text("utf-8"), item.size, str(item.path)))
    schema = pa.schema({"what": pa.string(), "n_bytes": pa.int64(), "path": pa.string()})
    print_rows(arrow.from_rows([dict(zip(schema.names, row, strict=True)) for row in rows], schema), output_format)
    hint(f"{as_size(sum(item.size for item in items))} in use, of a limit of {as_size(size_limit())}.")
