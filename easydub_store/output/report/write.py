"""Writing a report, in the form that its file name asks for."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

from easydub_store._base.arguments import check_choice
from easydub_store._base.errors import StoreError, StoreWarning
from easydub_store._base.extras import require
from easydub_store.output.paper import as_paper
from easydub_store.output.report.boards import boards_of
from easydub_store.output.report.figures import all_figures
from easydub_store.output.report.page import render_page
from easydub_store.query.pairs import Pair, choose_pairs, with_baselines
from easydub_store.query.request import Request
from easydub_store.query.scores import Scores, score_pairs
from easydub_store.query.table.request import TableRequest
from easydub_store.query.table.rows import table_pairs, tabulate_pairs
from easydub_store.storage.backends import Location
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.result_files import output_file
from easydub_store.storage.selection import ALL

_FORMS = {".html": "html", ".htm": "html", ".md": "markdown", ".tex": "latex"}


def write_report(
    catalog: Catalog,
    request: Request,
    out: Location,
    figures: Location | None,
    figure_format: str,
    rank_by: str | None = None,
) -> Scores:
    """The report has `table`'s default counts. The scores that are returned have `klom`'s, as they always had."""
    form = _check_arguments(out, figures, figure_format)
    request = replace(request, methods=request.methods or (ALL,))
    table_request = replace(TableRequest.like(request), rank_by=rank_by)
    klom_pairs = with_baselines(catalog, choose_pairs(catalog, request))
    returned = score_pairs(catalog, klom_pairs, request)
    # A floor that is measured on oracles needs some of them to be left over.
    pairs = klom_pairs if request.floor == "oracles" else table_pairs(catalog, table_request)
    table = tabulate_pairs(catalog, pairs, table_request)
    drawn = returned
    if (form == "html" or figures) and _settings(pairs) != _settings(klom_pairs):
        with warnings.catch_warnings(action="ignore", category=StoreWarning):  # of flagged samples, a second time
            drawn = score_pairs(catalog, pairs, request)
    text = render_page(drawn, table) if form == "html" else as_paper(table, form)
    with output_file(out) as path:
        path.write_text(text, encoding="utf-8")
    if figures:
        boards_of(drawn, table)
        for figure in all_figures(drawn):
            figure.save(Path(figures), figure_format)
    return returned


def _check_arguments(out: Location, figures: Location | None, figure_format: str) -> str:
    """Before any scoring, which may take long. Returns the form."""
    form = _FORMS.get(Path(out).suffix.lower())
    if form is None:
        raise StoreError(f"{os.fspath(out)} must end in .html for the report, or in .md or .tex for its tables.")
    check_choice("figure_format", figure_format, ("pdf", "svg", "png"))
    if form == "html" or figures:
        require("matplotlib", "plot")
    return form


def _settings(pairs: list[Pair]) -> set[object]:
    return {(pair.key, pair.sizes) for pair in pairs}
