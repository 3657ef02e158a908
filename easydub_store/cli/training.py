"""Commands that need torch."""

from contextlib import suppress
from typing import Any

import click

import easydub_store
from easydub_store.cli import options
from easydub_store.cli.reading import print_info


def _forget_set(context: click.Context, parameter: click.Parameter, text: str) -> int | None:
    return None if text.lower() == "none" else options.COUNT(text, parameter, context)


@click.command()
@options.store
@click.option(
    "--forget-set",
    required=True,
    callback=_forget_set,
    metavar="Z|none",
    help="What to leave out; none trains pretrain models.",
)
@click.option("--n-models", required=True, type=options.COUNT, metavar="N", help="How many: seeds S to S+N-1.")
@click.option("--seed", type=options.INDEX, metavar="S", help="The first seed; by default a fresh one.")
@options.images
@click.option("--width", type=options.COUNT, metavar="W", help="For a new store: the first layer's channels (64).")
@click.option("--epochs", type=options.COUNT, metavar="E", help="For a new store: the number of epochs (24).")
@click.option("--batch-size", type=options.COUNT, metavar="B", help="For a new store: the batch size (256).")
@click.option("--n-train", type=options.COUNT, metavar="N", help="For a new store: only the first N training images.")
@click.option("--n-val", type=options.COUNT, metavar="N", help="For a new store: only the first N validation images.")
@click.option("--mix-recipes", is_flag=True, help="Append even though the recipe differs from the store's.")
@click.option(
    "--precision", type=click.Choice(["float16", "float32"]), help="By default float16 on CUDA, and float32 elsewhere."
)
@click.option("--compile/--no-compile", default=None, help="Use torch.compile; by default only on CUDA.")
@click.option("--group", type=options.COUNT, default=1, metavar="G", help="Train G models at once on each device.")
@options.together(options.scheduler, options.output)
def train(store: str, output_format: str, **choices: Any) -> None:
    """Train new oracles or pretrain models. Each is appended as it finishes, and the same --seed resumes.

    \b
      easydub-store train dub.store --forget-set 11 --n-models 200 --seed 0
    """
    print_info(easydub_store.train_models(store, **choices), output_format)


@click.command()
@options.store
@click.option(
    "--method",
    required=True,
    metavar="NAME",
    help="noisy_descent, finetune, ascent, ascent_descent, scrub, retrain, or package.module:function.",
)
@options.one_forget_set
@click.option(
    "--n-models", required=True, type=options.COUNT, metavar="N", help="Start from the lowest N pretrain ids."
)
@click.option("--name", metavar="NAME", help="The name to store it under; by default the method's.")
@click.option(
    "--param", "pairs", multiple=True, metavar="KEY=VALUE", help="A setting, such as lr=0.01 or epochs=3. Repeatable."
)
@click.option(
    "--epoch",
    multiple=True,
    type=options.INDEX,
    metavar="E",
    help="Keep this epoch, counting from 0; by default the last. Repeatable.",
)
@click.option("--seed", type=options.INDEX, default=0, metavar="S", help="Model i uses seed S+i.")
@click.option("--checkpoints", metavar="PATH", help="The pretrain checkpoints, where the store does not know of them.")
@options.together(options.images, options.output)
def unlearn(store: str, pairs: list[str], output_format: str, **choices: Any) -> None:
    """Run an unlearning method and append its models. It starts from the pretrain checkpoints, and can resume.

    \b
      easydub-store unlearn dub.store --method noisy_descent --forget-set 1 --n-models 100
    """
    opened = easydub_store.open_store(store)
    opened.unlearn(settings={name: _setting(text) for name, text in map(options.key_and_value, pairs)}, **choices)
    print_info(opened, output_format)


def _setting(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)
