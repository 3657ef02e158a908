"""Options that several commands share, each declared once."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

import easydub_store
from easydub_store._base import messages
from easydub_store.cli.console import ProgressBars

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Command], Command]

COUNT = click.IntRange(min=1)
INDEX = click.IntRange(min=0)


def _count_or_all(value: str) -> int | str:
    text = value.strip().lower()
    if text != "all" and not (text.isdecimal() and int(text)):
        raise click.BadParameter(f"{value!r} is neither a whole number from 1, nor all.")
    return text if text == "all" else int(text)


def parse_ids(text: str) -> Sequence[int]:
    if (match := re.fullmatch(r"([0-9]{0,10}):([0-9]{1,10})", text)) and int(match[1] or 0) < int(match[2]):
        return range(int(match[1] or 0), int(match[2]))
    if not re.fullmatch(r"[0-9]{1,10}(, ?[0-9]{1,10})*", text):
        raise click.BadParameter(
            f"{text!r} is not a range or a list of ids. Write 0:5 for ids 0 to 4, or list them as 3,5,8."
        )
    return [int(each) for each in text.split(",")]


def ids_option(flag: str, help: str) -> Decorator[Any]:
    return click.option(flag, type=parse_ids, metavar="A:B", help=help)


def _number_or_tag(text: str) -> int | str:
    return int(text) if re.fullmatch(r"[+-]?[0-9]{1,18}", text) else text


def version_option(help: str) -> Decorator[Any]:
    return click.option("--at", "version", type=_number_or_tag, metavar="VERSION", help=help)


def together(*decorators: Decorator[Any]) -> Decorator[Any]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def by_key(pairs: Sequence[str], flag: str = "--param") -> dict[str, str]:
    """Read the KEY=VALUE pairs of a repeatable option."""
    found: dict[str, str] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.", param_hint=flag)
        if key in found:
            raise click.BadParameter(
                f"{key} is given twice, as {found[key]!r} and {text!r}. Keep one.", param_hint=flag
            )
        found[key] = text
    return found


def _result_file(path: str) -> str:
    """Check a file's suffix as the command is parsed, and not after the scoring, which can be long."""
    from easydub_store.storage.result_files import check_suffix

    if path:
        check_suffix(path)
    return path


def _show_progress(context: click.Context, _: click.Parameter, is_quiet: bool) -> None:
    if not is_quiet:
        context.with_resource(messages.showing_progress(ProgressBars()))


quiet = click.option("--quiet", "-q", is_flag=True, expose_value=False, callback=_show_progress, help="Hide progress.")
output_format = click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "json", "csv", "markdown", "latex"]),
    default="table",
    help="How to print rows. json and csv have every column, at full precision.",
)
output = together(output_format, quiet)

store = click.argument("store")


def readable_store(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command its STORE argument as an open Store."""

    @functools.wraps(command)
    def opening(store: str, version: int | None, no_cache: bool, **others: Any) -> None:
        command(easydub_store.open_store(store, version, cache=not no_cache), **others)

    at = version_option("Read an older version, by its number or tag.")
    no_cache = click.option("--no-cache", is_flag=True, help="Neither read nor write the disk cache.")
    return store(at(no_cache(opening)))


methods = click.option("--method", multiple=True, metavar="NAME", help="A method, family or glob, or all. Repeatable.")
forget_sets = click.option(
    "--forget-set", multiple=True, type=COUNT, metavar="Z", help="Only this forget set. Repeatable."
)
epochs = click.option("--epoch", multiple=True, type=INDEX, metavar="E", help="Only this epoch. Repeatable.")
splits = click.option(
    "--split", multiple=True, type=click.Choice(["retain", "forget", "val"]), help="Only this split. Repeatable."
)
selection = together(methods, forget_sets, epochs, splits)
one_forget_set = click.option("--forget-set", required=True, type=COUNT, metavar="Z", help="The forget set.")
user_input = together(
    splits,
    click.option("--margins", "quantity", flag_value="margins", help="PATH holds margins."),
    click.option("--logits", "quantity", flag_value="logits", help="PATH holds logits."),
    click.option("--key", metavar="NAME", help="The key or column to take, a pattern of keys, or COLUMN=VALUE."),
    click.option("--axes", metavar="A,B", help="PATH's axes, from epoch, model, sample, class and augmentation."),
)
images = together(
    click.option("--network", metavar="MODULE:FUNCTION", help="What makes your network; by default ResNet9."),
    click.option(
        "--data",
        metavar="PATH|MODULE:FUNCTION",
        help="CIFAR-10's files, or a function that returns (train_set, val_set); by default CIFAR-10 is downloaded.",
    ),
    click.option("--device", metavar="D", help="cpu, mps, cuda or cuda:0,cuda:2; by default the best that there is."),
)
tree_layout = together(
    click.option("--layout", metavar="NAME|FILE", help="The tree's layout. By default it is detected."),
    click.option("--dataset", metavar="NAME", help="The dataset to take, where the tree holds several."),
)
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers, not on threads.")
n_models = click.option("--n-models", type=COUNT, metavar="N", help="Use the lowest N model ids of each ensemble.")
n_oracles = click.option(
    "--n-oracles",
    type=_count_or_all,
    metavar="N|all",
    help="Use N oracles, or all; by default 100 or the models' number.",
)
counts = together(
    n_models,
    n_oracles,
    click.option("--origin", type=click.Choice(["ingested", "added", "trained"]), help="Use only such oracles."),
)
sides = together(
    counts,
    ids_option("--models", "Use the models with ids A to B-1, or with those of a list: 3,5,8."),
    ids_option("--oracles", "Use the oracles with these ids."),
)
variant = click.option(
    "--variant",
    type=click.Choice(["easydub", "bench"]),
    default="easydub",
    help="easydub (the default) is KL(method || oracle); bench is the papers' direction.",
)
per = click.option(
    "--per",
    type=click.Choice(["sample", "sequence"]),
    default="sample",
    help="sequence averages each sequence's tokens before the summary.",
)
table_per = click.option(
    "--per",
    type=click.Choice(["sample", "sequence"]),
    help="What gets a score; by default sequences, if there are any.",
)
by = click.option("--by", metavar="COLUMN", help="Score each value of this column of samples, such as class_name.")
rank_by = click.option("--rank-by", metavar="COLUMN", help="The figure that ranks; by default average_p95_at_100.")
floor_and_samples = together(
    click.option(
        "--floor",
        type=click.Choice(["normal", "oracles"]),
        default="normal",
        help="Simulate the noise floor (the default), or measure it on disjoint oracles.",
    ),
    click.option(
        "--per-sample",
        type=_result_file,
        metavar="OUT",
        help="Also write each sample's score: .parquet, .csv, .json, .arrow or DIR/.",
    ),
)
scoring = together(sides, variant, per, floor_and_samples)
