"""The command line. Commands are thin, and import the library only when they run, so that --help is instant."""

import atexit
import gc
import os
from itertools import chain

import click

from easydub_store.cli import demo, judging, maintenance, ranking, reading, sql, study, training, writing
from easydub_store.cli.console import Application


@click.group(cls=Application, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="easydub-store")
def cli() -> None:
    """Store machine-unlearning margins, and score methods against oracles with KLOM.

    \b
      easydub-store demo
    """


_COMMANDS = (
    [demo.demo, writing.ingest, study.create, reading.info],
    [reading.klom, judging.score, ranking.table, ranking.choose, judging.compare, judging.audit, judging.report],
    [sql.sql, reading.export],
    [writing.add, writing.add_forget_set, study.annotate, study.merge, study.rename, writing.remove],
    [training.train, training.unlearn],
    [maintenance.copy, maintenance.verify, maintenance.compact, maintenance.cache],
)
for command in chain(*_COMMANDS):
    cli.add_command(command)


def main() -> None:
    # Nothing here multiplies matrices in NumPy, and OpenBLAS's idle threads spin on the cores that the kernel needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    atexit.register(gc.freeze)  # the last collections would search every module, which takes longer than a score
    cli(prog_name="easydub-store")
