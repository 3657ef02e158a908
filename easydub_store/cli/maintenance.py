"""Commands that look after stores and the cache."""

from typing import TYPE_CHECKING, Any

import click

from easydub_store.cli import options
from easydub_store.cli.console import print_rows
from easydub_store.cli.reading import print_info

if TYPE_CHECKING:
    from easydub_store import Store


@click.command()
@options.readable_store
@click.argument("dest")
@options.together(options.methods, options.forget_sets, options.n_models)
@click.option("--logits/--no-logits", default=True, help="Whether to copy logits. By default they are copied.")
@click.option("--private", is_flag=True, help="If DEST is a new Hub repository, make it private.")
@options.output
def copy(store: "Store", dest: str, private: bool, output_format: str, **choices: Any) -> None:
    """Download, publish or subset a store; run again, it resumes and adds what is new.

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

    from easydub_store import arrow
    from easydub_store.notices import hint
    from easydub_store.storage.cache import Cache, size_limit

    held = Cache(size_limit() or 1)
    if clear:
        held.clear()
    items = held.items()
    rows = [
        {
            "what": "chunks and files",
            "n_bytes": sum(i.size for i in items if not i.is_tree),
            "path": str(held.folder / "data"),
        }
    ]
    for tree in (item for item in items if item.is_tree and (item.path / "source").is_file()):
        rows.append({"what": (tree.path / "source").read_text("utf-8"), "n_bytes": tree.size, "path": str(tree.path)})
    print_rows(
        arrow.from_rows(rows, pa.schema({"what": pa.string(), "n_bytes": pa.int64(), "path": pa.string()})),
        output_format,
    )
    hint(f"{sum(item.size for item in items) / 1e6:,.0f} MB in use, of a limit of {size_limit() / 1e6:,.0f} MB.")


@click.command()
@options.together(options.readable_store, options.quiet)
def verify(store: "Store") -> None:
    """Check every file of a store against its size and checksum, and name any damage.

    \b
      easydub-store verify dub.store
    """
    click.echo(f"All {store.verify():,} files of version {store.version} are intact.")
