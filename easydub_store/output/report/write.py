"""Writing a report, in the form that its file name asks for."""

import os
from dataclasses import replace
from pathlib import Path

from easydub_store._base.arguments import check_choice
from easydub_store._base.errors import StoreError
from easydub_store._base.extras import require
from easydub_store.output.report.leaderboard import as_document, boards_of, main_boards
from easydub_store.query.pairs import choose_pairs, with_baselines
from easydub_store.query.request import Request
from easydub_store.query.scores import Scores, score_pairs
from easydub_store.storage.backends import Location
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.result_files import output_file
from easydub_store.storage.selection import ALL

_FORMS = {".html": "html", ".htm": "html", ".md": "markdown", ".tex": "latex"}


def _check_arguments(out: Location, figures: Location | None, figure_format: str) -> str:
    """Before any scoring, which may take long. Returns the form."""
    form = _FORMS.get(Path(out).suffix.lower())
    if form is None:
        raise StoreError(f"{os.fspath(out)} must end in .html for the report, or in .md or .tex for its leaderboards.")
    check_choice("figure_format", figure_format, ("pdf", "svg", "png"))
    if form == "html" or figures:
        require("matplotlib", "plot")
    return form


def _settings(request: Request) -> dict[str, object]:
    """As the page lists them."""
    return {
        "variant": request.variant,
        "floor": request.floor,
        "models": request.n_models or "as many as both sides have",
        "oracles": f"{request.n_oracles or 'as many as the models'}, of {request.origin or 'any'} origin",
    }


def write_report(
    catalog: Catalog, request: Request, out: Location, figures: Location | None, figure_format: str
) -> Scores:
    from easydub_store.output.report.figures import figures_of_set, overview_figures
    from easydub_store.output.report.page import render_page

    form = _check_arguments(out, figures, figure_format)
    pairs = choose_pairs(catalog, replace(request, methods=request.methods or (ALL,)))
    scores = score_pairs(catalog, with_baselines(catalog, pairs), request)
    text = render_page(scores, _settings(request)) if form == "html" else as_document(scores, form)
    with output_file(out) as path:
        path.write_text(text, encoding="utf-8")
    if figures:
        boards = boards_of(scores)
        drawn = list(overview_figures(scores, boards))
        for board in main_boards(boards).values():
            of_set = figures_of_set(scores, board)
            drawn += of_set.compute + of_set.distributions + of_set.worst
        for figure in drawn:
            figure.save(Path(figures), figure_format)
    return scores
