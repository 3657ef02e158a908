"""Commands that rank methods, compare them, and report on them."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from easydub_store._base.messages import plural
from easydub_store.cli import options
from easydub_store.cli.console import FOR_PROGRAMS, print_rows, say_written

if TYPE_CHECKING:
    from easydub_store import Store
    from easydub_store.query.table.ranking import Leaderboard


def _names(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()


_forget_sets = click.option(
    "--forget-set", required=True, multiple=True, type=options.COUNT, metavar="Z", help="A forget set. Repeatable."
)
_table_options = options.together(
    options.selection,
    options.sides,
    options.variant,
    click.option("--columns", callback=_names, metavar="A,B", help="Only these figures, such as forget_p95,mia,tow."),
    options.rank_by,
    click.option("--overall", is_flag=True, help="One row for each method, with its mean over the forget sets."),
    options.table_per,
    click.option(
        "--min-k", type=click.FloatRange(0, 1), default=0.2, metavar="K", help="Min-K%'s share; by default 0.2."
    ),
    options.scheduler,
    options.output,
)


def print_table(
    store: "Store", output_format: str, rank: "Callable[..., list[Leaderboard]] | None" = None, **choices: Any
) -> None:
    """Print the leaderboards that `rank` makes: by default those of `table`."""
    from easydub_store.output.paper import as_paper, boards_to_print
    from easydub_store.query.table.leaderboard import as_arrow, explained, leaderboards
    from easydub_store.store import catalog_of, table_request

    catalog = catalog_of(store)
    request = table_request(store, **choices)
    make = partial(rank or leaderboards, catalog)
    if output_format in FOR_PROGRAMS:
        print_rows(as_arrow(explained(catalog, make(request))), output_format)
    else:
        click.echo(as_paper(explained(catalog, boards_to_print(make, request, output_format)), output_format), nl=False)


@click.command()
@options.readable_store
@_table_options
def table(store: "Store", output_format: str, **choices: Any) -> None:
    """Rank methods, with errors and ties. The benchmark's KLOM is estimated from as few as five models.

    \b
      easydub-store table dub.store --forget-set 2 --format latex
    """
    print_table(store, output_format, **choices)


@click.command()
@options.readable_store
@options.ids_option("--choose-on", "The ids of the models that choose; by default the lower half.")
@options.ids_option("--report-on", "The ids of the models that are reported; by default the rest.")
@_table_options
def choose(store: "Store", output_format: str, choose_on: Any, report_on: Any, **choices: Any) -> None:
    """Pick each family's best setting on some models. It is reported on the others.

    \b
      easydub-store choose dub.store --method scrub --forget-set 2
    """
    from easydub_store.query.table.choose import choose

    print_table(store, output_format, partial(choose, choose_on=choose_on, report_on=report_on), **choices)


@click.command()
@options.readable_store
@options.together(
    click.argument("a"), click.argument("b"), _forget_sets, options.splits, options.sides, options.variant
)
@click.option("--epoch-a", type=options.INDEX, metavar="E", help="A's epoch; by default its last.")
@click.option("--epoch-b", type=options.INDEX, metavar="E", help="B's epoch; by default its last.")
@click.option("--permutations", type=options.COUNT, default=999, metavar="R", help="How many; by default 999.")
@click.option("--seed", type=options.INDEX, default=0, metavar="S", help="Seeds the permutations.")
@click.option("--paired", is_flag=True, help="Models with the same id began from the same pretrain model.")
@click.option(
    "--statistic", type=click.Choice(["p95", "mean"]), default="p95", help="What is compared; by default p95."
)
@options.together(options.per, options.scheduler, options.output)
def compare(store: "Store", output_format: str, **choices: Any) -> None:
    """Test whether two methods' KLOM differ. With `oracle` as B: can A be told from retraining?

    \b
      easydub-store compare dub.store scrub finetune --forget-set 2
    """
    table = store.compare(**choices)
    if output_format in FOR_PROGRAMS:
        print_rows(table, output_format)
        return
    sets = ["forget_set"] if len(choices["forget_set"]) > 1 else []
    print_rows(table.select([*sets, "split", "a", "b", "difference", "p_value"]), output_format)
    if output_format == "table":
        click.echo("\n" + _legend(table.to_pylist()))


def _legend(rows: list[dict[str, Any]]) -> str:
    first = rows[0]
    last = rows[-1]
    is_against_oracles = first["method_b"] == "oracle"
    b = "what oracles score among themselves" if is_against_oracles else first["method_b"]
    counts = f"{plural(first['n_models'], 'model')} and {plural(first['n_oracles'], 'oracle')}"
    finding = "a can be told from retraining" if is_against_oracles else "the difference is not chance"
    lines = [
        f"{first['statistic']} of KLOM at {counts}: a is {first['method_a']}, b is {b}.",
        f"A small p_value means that {finding} ({first['permutations']} permutations of models).",
    ]
    if last["statistic"] != first["statistic"]:
        figure = "KLOM at 100 a side, estimated if there are fewer" if last["split"] else "memory left"
        lines.append(f"The last row has the figure that ranks a table: {figure}.")
        if last["paired"] != first["paired"]:
            lines.append("It is not paired, since doing nothing uses all its models.")
    return "\n".join(lines)


@click.command()
@options.readable_store
@click.argument("out", metavar="OUT.html")
@click.option("--figures", metavar="DIR", help="Also save each plot in this folder.")
@click.option("--figure-format", type=click.Choice(["pdf", "svg", "png"]), default="pdf", help="By default pdf.")
@options.together(options.selection, options.sides, options.variant, options.table_per, options.floor_and_samples)
@options.together(options.rank_by, options.scheduler, options.quiet)
def report(store: "Store", out: str, per_sample: str | None, **choices: Any) -> None:
    """Write every method's scores as one HTML page. OUT.md or OUT.tex gets only the tables.

    \b
      easydub-store report dub.store report.html --figures figures
    """
    scores = store.report(out, **choices)
    if per_sample:
        scores.write_per_sample(per_sample)
    say_written(out)
