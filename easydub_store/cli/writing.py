"""Commands that make a store or add to one."""

import shlex
import tempfile
from pathlib import Path
from typing import Any

import click

import easydub_store
from easydub_store.cli import options
from easydub_store.cli.reading import print_info, print_scores


@click.command()
@click.argument("folder", metavar="[DIR]", required=False)
@options.output
def demo(folder: str | None, output_format: str) -> None:
    """Make the bundled example store (kept, if DIR is given) and print its KLOM table.

    \b
      easydub-store demo demo.store
    """
    from easydub_store.demo import DESCRIPTION, NEXT_STEPS, build_demo

    is_data = output_format != "table"
    with tempfile.TemporaryDirectory() as temporary:
        store = build_demo(folder or Path(temporary, "demo.store"))
        click.echo(DESCRIPTION + "\n", err=is_data)
        print_scores(store.klom("all"), output_format)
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
@click.option("--layout", metavar="NAME|FILE", help="The tree's layout. By default it is detected.")
@click.option("--skip-incomplete", is_flag=True, help="Leave out models that lack a file; the others keep their ids.")
@options.output
def ingest(source: str, store: str, output_format: str, **choices: Any) -> None:
    """Turn a tree of per-model files into a store; run again, it resumes and adds only what is new.

    \b
      easydub-store ingest EasyDUB-dataset dub.store
    """
    print_info(easydub_store.build_store(source, store, **choices), output_format)
