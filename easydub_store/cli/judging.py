"""Commands that judge a method: scoring files, comparing two, auditing one."""

from typing import TYPE_CHECKING, Any

import click

from easydub_store.cli import options
from easydub_store.cli.console import print_rows
from easydub_store.cli.reading import print_scores, say_written

if TYPE_CHECKING:
    import pyarrow as pa

    from easydub_store import Store


def _print_briefly(table: "pa.Table", output_format: str, always: list[str], if_varied: list[str], legend: str) -> None:
    """json and csv get every column; a person gets the few that matter."""
    if output_format not in ("json", "csv"):
        varied = [name for name in if_varied if len(table[name].unique()) > 1]
        table = table.select([name for name in table.column_names if name in always + varied])
    print_rows(table, output_format)
    if output_format == "table":
        click.echo("\n" + legend)


@click.command()
@options.readable_store
@options.together(
    click.argument("path"),
    options.one_forget_set,
    options.epochs,
    options.user_input,
    options.images,
    options.scoring,
    options.scheduler,
    options.output,
)
def score(store: "Store", path: str, per_sample: str | None, output_format: str, **choices: Any) -> None:
    """Score your method against the oracles. It takes margins, logits or checkpoints, and writes nothing.

    \b
      easydub-store score dub.store margins.npy --forget-set 2
    """
    print_scores(store.score(path, **choices), output_format, per_sample)


@click.command()
@options.readable_store
@options.together(
    click.argument("a"), click.argument("b"), options.one_forget_set, options.splits, options.counts, options.variant
)
@click.option("--epoch-a", type=options.INDEX, metavar="E", help="A's epoch; by default its last.")
@click.option("--epoch-b", type=options.INDEX, metavar="E", help="B's epoch; by default its last.")
@click.option("--permutations", type=options.COUNT, default=999, metavar="R", help="How many; by default 999.")
@click.option("--seed", type=options.INDEX, default=0, metavar="S", help="Seeds the permutations.")
@click.option("--paired", is_flag=True, help="Models with the same id began from the same pretrain model.")
@click.option(
    "--statistic", type=click.Choice(["p95", "mean"]), default="p95", help="What is compared; by default p95."
)
@options.together(options.scheduler, options.output)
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
    _print_briefly(table, output_format, ["split", "a", "b", "difference", "p_value"], [], legend)


@click.command()
@options.readable_store
@options.together(options.selection, options.counts, options.scheduler, options.output)
def audit(store: "Store", output_format: str, **choices: Any) -> None:
    """Measure a method by the other metrics. They are KS, Wasserstein, U-LiRA, LiRA, forgetting quality and accuracy.

    \b
      easydub-store audit dub.store --method scrub --forget-set 2
    """
    legend = "oracle_value is what disjoint sets of oracles score: a perfect method's value, up to noise."
    always = ["split", "metric", "value", "oracle_value"]
    _print_briefly(store.audit(**choices), output_format, always, ["method", "forget_set", "epoch", "n_models"], legend)


@click.command()
@options.readable_store
@click.argument("out", metavar="OUT.html")
@click.option("--figures", metavar="DIR", help="Also save each plot in this folder.")
@click.option("--figure-format", type=click.Choice(["pdf", "svg", "png"]), default="pdf", help="By default pdf.")
@options.together(options.selection, options.scoring, options.scheduler, options.quiet)
def report(store: "Store", out: str, per_sample: str | None, **choices: Any) -> None:
    """Write every method's scores as one HTML page. OUT.md or OUT.tex gets only the leaderboards.

    \b
      easydub-store report dub.store report.html --figures figures
    """
    scores = store.report(out, **choices)
    if per_sample:
        scores.write_per_sample(per_sample)
    say_written(out)
