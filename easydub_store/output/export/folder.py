"""Writing an export's folder, in the kind that was asked for."""

from dataclasses import replace

from easydub_store._base.arguments import check_choice
from easydub_store.output.export.chosen import choose
from easydub_store.output.export.npy import export_npy
from easydub_store.output.export.parquet import export_parquet
from easydub_store.storage.backends import Location
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN
from easydub_store.storage.result_files import output_folder
from easydub_store.storage.selection import Selection


def export(catalog: Catalog, selection: Selection, out: Location, kind: str | None, as_published: bool) -> None:
    kinds = ("npy",) if as_published else ("parquet", "npy")
    check_choice("kind", kind or kinds[0], kinds)
    if as_published:
        methods = dict.fromkeys([*(selection.methods or [PRETRAIN]), ORACLE])
        selection = replace(selection, methods=tuple(methods))
    chosen = choose(catalog, selection)
    with output_folder(out) as folder:
        if as_published or kind == "npy":
            export_npy(catalog, chosen, folder, as_published)
        else:
            export_parquet(catalog, chosen, folder)
