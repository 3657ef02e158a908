"""The command line. Commands are thin, and import the library only when they run, so that --help is instant."""

import atexit
import gc
import os
from collections import UserDict
from importlib import import_module
from typing import Any

import click

from easydub_store.cli.console import Application

_MODULES = {
    "demo": ["demo"],
    "adding": ["create", "score", "add", "add-forget-set", "annotate"],
    "scoring": ["klom", "audit"],
    "ranking": ["table", "choose", "compare", "report"],
    "sql": ["sql"],
    "training": ["train", "unlearn"],
    "copying": ["ingest", "copy", "merge", "export", "verify", "cache"],
    "maintenance": ["info", "history", "tag", "rename", "remove", "compact"],
}


class _Commands(UserDict[str, Any]):
    """Holds the name of each command's module, and imports it when the command is looked up."""

    def __getitem__(self, name: str) -> click.Command:
        module = import_module(f"{__name__}.{self.data[name]}")
        return getattr(module, name.replace("-", "_"))


@click.group(
    cls=Application,
    commands=_Commands({name: module for module, names in _MODULES.items() for name in names}),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="easydub-store")
def cli() -> None:
    """Store machine-unlearning margins, and score methods against oracles with KLOM.

    \b
      easydub-store demo
    """


def main() -> None:
    # Nothing here multiplies matrices in NumPy, and OpenBLAS's idle threads spin on the cores that the kernel needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    atexit.register(gc.freeze)  # the last collections would search every module, which takes longer than a score
    cli(prog_name="easydub-store")
