"""Commands that judge a method: scoring files, comparing two, auditing one."""

from typing import TYPE_CHECKING, Any

import click

from easydub_store.cli import options
from easydub_store.cli.console import print_rows
from easydub_store.cli.reading import check_per_sample, print_scores, say_written

if TYPE_CHECKING:
    from easydub_store import Store


@click.command()
@options.readable_store
@options.together(
    click.argument("path"),
    options.one_forget_set,
    options.epochs,
    options.user_input,
    options.images,
    options.scoring,
    options.by,
    options.scheduler,
    options.output,
)
def score(store: "Store", path: str, per_sample: str | None, output_format: str, **choices: Any) -> None:
    """Score your method against the oracles. It takes margins, logits or checkpoints, and writes nothing.

    \b
      easydub-store score dub.store margins.npy --forget-set 2
    """
    check_per_sample(per_sample)
    print_scores(store.score(path, **choices), output_format, per_sample)


@click.command()
@options.readable_store
@options.together(
    click.argument("a"), click.argument("b"), options.one_forget_set, options.splits, options.sides, options.variant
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
    row = table.to_pylist()[0]
    b = "what oracles score among themselves" if row["method_b"] == "oracle" else row["method_b"]
    counts = f"{row['n_models']} models and {row['n_oracles']} oracles"
    legend = (
        f"{row['statistic']} of KLOM at {counts}: a is {row['method_a']}, b is {b}.\n"
        f"A small p_value means that the difference is not chance ({row['permutations']} permutations of models)."
    )
    is_for_a_program = output_format in ("json", "csv")
    print_rows(table if is_for_a_program else table.select(["split", "a", "b", "difference", "p_value"]), output_format)
    if output_format == "table":
        click.echo("\n" + legend)


@click.command()
@options.readable_store
@options.together(
    options.selection,
    options.sides,
    click.option("--rmia-a", type=click.FloatRange(0, 1), default=0.3, metavar="A", help="Offline RMIA's a (0.3)."),
    options.scheduler,
    options.output,
)
def audit(store: "Store", output_format: str, **choices: Any) -> None:
    """Measure a method by the other metrics. They are Gaussian KL, KS, U-LiRA, LiRA, RMIA, accuracy and more.

    \b
      easydub-store audit dub.store --method scrub --forget-set 2
    """
    table = store.audit(**choices)
    if output_format in ("json", "csv"):
        print_rows(table, output_format)
    else:
        from easydub_store.output.audit import as_readable

        click.echo(as_readable(table, output_format), nl=False)


@click.command()
@options.readable_store
@click.argument("out", metavar="OUT.html")
@click.option("--figures", metavar="DIR", help="Also save each plot in this folder.")
@click.option("--figure-format", type=click.Choice(["pdf", "svg", "png"]), default="pdf", help="By default pdf.")
@options.together(options.selection, options.scoring, options.rank_by, options.scheduler, options.quiet)
def report(store: "Store", out: str, per_sample: str | None, **choices: Any) -> None:
    """Write every method's scores as one HTML page. OUT.md or OUT.tex gets only the tables.

    \b
      easydub-store report dub.store report.html --figures figures
    """
    check_per_sample(per_sample)
    needs_the_default = per_sample or choices["floor"] == "oracles"
    if not (choices["n_oracles"] or needs_the_default):  # the page uses them all, and nothing else is written
        choices["n_oracles"] = "all"
    scores = store.report(out, **choices)
    if per_sample:
        scores.write_per_sample(per_sample)
    say_written(out)
