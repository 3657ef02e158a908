"""Commands that need torch."""

from contextlib import suppress
from typing import Any

import click

import easydub_store
from easydub_store.cli import options
from easydub_store.cli.console import FOR_PROGRAMS, print_info, print_rows

_SHOWN = ["method", "forget_set", "epoch", "parent", "n_models", "n_new", "cost"]


def _forget_set(context: click.Context, parameter: click.Parameter, text: str) -> int | None:
    return None if text.lower() == "none" else options.COUNT(text, parameter, context)


def _number_or_text(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _setting(text: str) -> Any:
    """Read a value as `add` does, but with Python's numbers, since a function may need inf."""
    from easydub_store.storage.settings import read_value

    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    value = _number_or_text(text)
    return read_value(value) if isinstance(value, str) else value


def _settings(context: click.Context, parameter: click.Parameter, pairs: list[str]) -> dict[str, Any]:
    return {key: _setting(text) for key, text in options.by_key(pairs).items()}


def _recipe(context: click.Context, parameter: click.Parameter, pairs: list[str]) -> dict[str, Any]:
    """None stays text and is refused: a recipe would take it for "as usual", where a person may mean "off"."""
    return {key: _number_or_text(text) for key, text in options.by_key(pairs, "--recipe").items()}


def _grid(context: click.Context, parameter: click.Parameter, pairs: list[str]) -> dict[str, list[Any]]:
    """Read each setting's list of values. One that is given twice takes both lists."""
    grid: dict[str, list[Any]] = {}
    for pair in pairs:
        [(key, text)] = options.by_key([pair], "--grid").items()
        grid.setdefault(key, []).extend(_setting(each.strip()) for each in text.split(",") if each.strip())
    return grid


def _pairs_option(*names: str, callback: Any, help: str) -> options.Decorator[Any]:
    return click.option(*names, multiple=True, metavar="KEY=VALUE", callback=callback, help=f"{help} Repeatable.")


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
@click.option("--width", type=options.COUNT, metavar="W", help="For a new store: ResNet9's first channels (64).")
@click.option("--epochs", type=options.COUNT, metavar="E", help="For a new store: the number of epochs (24).")
@click.option("--batch-size", type=options.COUNT, metavar="B", help="For a new store: the batch size (ResNet9: 256).")
@click.option("--n-train", type=options.COUNT, metavar="N", help="For a new store: only the first N training images.")
@click.option("--n-val", type=options.COUNT, metavar="N", help="For a new store: only the first N validation images.")
@click.option("--mix-recipes", is_flag=True, help="Append even though the recipe differs from the store's.")
@click.option(
    "--precision", type=click.Choice(["float16", "float32"]), help="By default float16 only for ResNet9 on CUDA."
)
@click.option("--compile/--no-compile", default=None, help="Use torch.compile; by default only for ResNet9 on CUDA.")
@click.option("--group", type=options.COUNT, default=1, metavar="G", help="Train G ResNet9s at once on each device.")
@_pairs_option(
    "--recipe",
    callback=_recipe,
    help="For a new store: optimizer, learning_rate, momentum, weight_decay, schedule, peak_epoch, augment, loss or "
    "label_smoothing.",
)
@options.together(options.scheduler, options.output)
def train(store: str, output_format: str, **choices: Any) -> None:
    """Train new oracles or pretrain models. Each is appended as it finishes, and the same --seed resumes.

    Pretrain models leave nothing out: --forget-set none.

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
    help="noisy_descent, finetune, ascent, ascent_descent, scrub, neggrad_plus, salun, ssd, bad_teacher, "
    "oracle_matching (a ceiling: it trains oracles), retrain, or package.module:function.",
)
@options.one_forget_set
@click.option(
    "--n-models", required=True, type=options.COUNT, metavar="N", help="Start from the N models of lowest id."
)
@click.option("--name", metavar="NAME", help="The name to store it under; by default the method's.")
@_pairs_option("--param", "settings", callback=_settings, help="A setting, such as lr=0.01 or epochs=3.")
@click.option(
    "--grid",
    multiple=True,
    metavar="KEY=V1,V2,…",
    callback=_grid,
    help="A setting's values. Every combination is run, and named for them. Repeatable.",
)
@click.option(
    "--epoch",
    multiple=True,
    type=options.INDEX,
    metavar="E",
    help="Keep this epoch, counting from 0; by default the last. Repeatable.",
)
@click.option("--seed", type=options.INDEX, default=0, metavar="S", help="Model i uses seed S+i.")
@click.option("--seed-name", metavar="NAME", help="Draw the random numbers that a method of this name would.")
@click.option("--replace", is_flag=True, help="Drop the models under this name, once the first new one is made.")
@click.option("--keep-checkpoints", is_flag=True, help="Store the weights too, so that --from can start from them.")
@click.option("--from", "start_from", metavar="METHOD", help="Start from this method's models, not from pretrain's.")
@click.option("--from-forget-set", type=options.COUNT, metavar="Z", help="That method's forget set, if it has several.")
@click.option("--checkpoints", metavar="PATH", help="The weights to start from, where the store does not know of them.")
@click.option("--cost", type=float, metavar="X", help="The cost relative to retraining; by default it is counted.")
@_pairs_option("--recipe", callback=_recipe, help="For retraining: your functions in the store's recipe.")
@options.together(options.images, options.scheduler, options.output)
def unlearn(store: str, output_format: str, **choices: Any) -> None:
    """Run an unlearning method and append its models. It starts from the pretrain checkpoints, and can resume.

    \b
      easydub-store unlearn dub.store --method noisy_descent --forget-set 1 --n-models 100
    """
    done = easydub_store.open_store(store).unlearn(**choices)
    print_rows(done if output_format in FOR_PROGRAMS else done.select(_SHOWN), output_format)
