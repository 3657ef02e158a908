"""The command that a new user runs first."""

import shlex
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from easydub_store._base.messages import StoreError
from easydub_store.cli import options
from easydub_store.cli.console import print_scores
from easydub_store.cli.ranking import print_table

if TYPE_CHECKING:
    from easydub_store import Store

_FORGET_SET = 2
_CHECKED = ["retrain", "ascent", "pretrain"]
_NEXT_STEPS = [
    ("info {store}", "what it holds"),
    ("table {store} --format latex", "the same from all 50 models, for a paper"),
    ("compare {store} retrain oracle --forget-set 2", "can it be told from the oracles?"),
    ("sql {store} --named worst_samples --param forget_set=2", "where doing nothing fails most"),
    ("ingest EasyDUB-dataset dub.store", "your own download of the dataset"),
]
_BESIDE_ALL_MODELS = """\
Were five enough? Here is that average beside those from all 50 models. The exact one is at 50 a side, whose floor is
{floor:.2f}. A few of ascent's 50 runs go far from the rest: five runs cannot show a failure that none of them had."""


@click.command()
@click.argument("folder", metavar="[DIR]", required=False)
@options.output
def demo(folder: str | None, output_format: str) -> None:
    """Rank the bundled example's methods from five models. With DIR, its store is kept there.

    \b
      easydub-store demo demo.store
    """
    from easydub_store.demo import DESCRIPTION, build_demo

    is_data = output_format != "table"
    with tempfile.TemporaryDirectory() as temporary:
        store = build_demo(folder or Path(temporary, "demo.store"))
        click.echo(DESCRIPTION + "\n", err=is_data)
        if is_data:
            print_scores(store.klom("all"), output_format)
        else:
            print_table(store, output_format, forget_set=_FORGET_SET, n_models=5)
            click.echo(_beside_all_models(store))
        if report := _written_report(store, folder):
            click.echo(f"A report with plots: {report}", err=is_data)
    click.echo(_next_steps(folder), err=is_data)


def _beside_all_models(store: "Store") -> str:
    from easydub_store._base.display import lay_out

    def by_method(n_models: int | None) -> dict[str, dict[str, Any]]:
        rows = store.table(_CHECKED, _FORGET_SET, n_models=n_models).to_pylist()
        return {row["method"]: row for row in rows}

    def estimate(row: dict[str, Any]) -> str:
        return f"≈{row['average_p95_at_100']:.2f} ± {row['average_p95_at_100_se']:.2f}"

    few, every = by_method(5), by_method(None)
    cells = [
        [name, estimate(few[name]), estimate(every[name]), f"{every[name]['average_p95']:.2f}"] for name in _CHECKED
    ]
    table = lay_out(["method", "from 5", "from 50", "exact, at 50"], cells, [False, True, True, True], "table")
    return f"\n{_BESIDE_ALL_MODELS.format(floor=every['oracle']['average_p95'])}\n\n{table}"


def _written_report(store: "Store", folder: str | None) -> Path | None:
    from easydub_store.storage.cache import cache_folder

    report = Path(folder, "report.html") if folder and "://" not in folder else cache_folder() / "demo-report.html"
    with suppress(StoreError):  # the demo is whole without it
        store.report(report)
        return report
    return None


def _next_steps(folder: str | None) -> str:
    steps = _NEXT_STEPS if folder else [("demo {store}", "keep this store"), *_NEXT_STEPS]
    store = shlex.quote(folder or "demo.store")
    commands = {f"easydub-store {step.format(store=store)}": purpose for step, purpose in steps}
    width = max(map(len, commands))
    return "\n".join(["\nTry next:", *(f"  {command:{width}}  # {purpose}" for command, purpose in commands.items())])
