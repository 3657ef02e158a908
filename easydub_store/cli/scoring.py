"""Commands that score stored methods."""

from typing import TYPE_CHECKING, Any

import click

from easydub_store.cli import options
from easydub_store.cli.console import FOR_PROGRAMS, print_rows, print_scores

if TYPE_CHECKING:
    from easydub_store import Store


@click.command()
@options.together(options.selection, options.scoring, options.by, options.scheduler)
@options.readable_store
@options.output
def klom(store: "Store", per_sample: str | None, output_format: str, scheduler: str | None, **choices: Any) -> None:
    """Score stored methods against the oracles. The default is pretrain, and lower is better.

    \b
      easydub-store klom dub.store --forget-set 2 --n-models 100
    """
    from easydub_store._base.cluster import connected

    with connected(scheduler) as client:
        print_scores(store.klom(**choices, scheduler=client), output_format, per_sample)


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
    if output_format in FOR_PROGRAMS:
        print_rows(table, output_format)
    else:
        from easydub_store.output.audit import as_readable

        click.echo(as_readable(table, output_format), nl=False)
