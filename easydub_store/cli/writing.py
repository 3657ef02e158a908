"""Commands that make a store or add to one."""

import shlex
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import easydub_store
from easydub_store._base.errors import StoreError
from easydub_store.cli import options
from easydub_store.cli.reading import print_info, print_scores


@click.command()
@click.argument("folder", metavar="[DIR]", required=False)
@options.output
def demo(folder: str | None, output_format: str) -> None:
    """Print the KLOM table of the bundled example. With DIR, its store is kept there.

    \b
      easydub-store demo demo.store
    """
    from easydub_store.demo import DESCRIPTION, NEXT_STEPS, build_demo
    from easydub_store.storage.cache import cache_folder

    is_data = output_format != "table"
    with tempfile.TemporaryDirectory() as temporary:
        store = build_demo(folder or Path(temporary, "demo.store"))
        click.echo(DESCRIPTION + "\n", err=is_data)
        print_scores(store.klom("all"), output_format)
        if find_spec("matplotlib"):
            report = (
                Path(folder) / "report.html" if folder and "://" not in folder else cache_folder() / "demo-report.html"
            )
            with suppress(StoreError):  # the demo is whole without it
                store.report(report)
                click.echo(f"The same as a report, with plots: {report}", err=is_data)
    steps = ([] if folder else [("demo {store}", "keep this store")]) + NEXT_STEPS
    commands = [f"easydub-store {step.format(store=shlex.quote(folder or 'demo.store'))}" for step, _ in steps]
    click.echo("\nTry next:", err=is_data)
    for command, (_, purpose) in zip(commands, steps, strict=True):
        click.echo(f"  {command:{max(map(len, commands))}}  # {purpose}", err=is_data)


@click.command()
@click.argument("source")
@options.together(options.store, options.forget_sets, options.n_models)
@click.option("--logits", is_flag=True, help="Store logits as well as margins.")
@click.option("--labels", metavar="FILE.npy", help="Every sample's class: the training set, then the validation set.")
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
@options.together(options.store, click.argument("path"))
@click.option("--method", required=True, metavar="NAME", help="The name to store it under.")
@click.option("--forget-set", type=options.COUNT, metavar="Z", help="The forget set; only pretrain needs none.")
@click.option("--epoch", type=options.INDEX, metavar="E", help="Its epoch, or the one to take where PATH has several.")
@click.option("--cost", type=click.FloatRange(min=0), metavar="C", help="Its compute, where retraining costs 1.")
@click.option("--replace", is_flag=True, help="Replace the method's models on this forget set, not extend them.")
@options.together(options.user_input, options.images, options.output)
def add(store: str, path: str, output_format: str, **choices: Any) -> None:
    """Store your method's models under a name. Run with more models, it extends the method.

    \b
      easydub-store add dub.store margins.npy --method scrub --forget-set 2
    """
    if choices["forget_set"] is None and choices["method"] != "pretrain":
        raise click.UsageError("Missing option '--forget-set'.")
    opened = easydub_store.open_store(store)
    opened.add(path, **choices)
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


@click.command("add-forget-set")
@options.together(options.store, click.argument("file"))
@click.option("--description", metavar="TEXT", help="How the set was chosen.")
@options.quiet
def add_forget_set(store: str, file: str, description: str | None) -> None:
    """Add a forget set, and print its number. FILE holds indices or a 0/1 mask.

    \b
      easydub-store add-forget-set dub.store indices.npy
    """
    click.echo(easydub_store.open_store(store).add_forget_set(file, description))
