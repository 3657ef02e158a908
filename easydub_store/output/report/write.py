"""Writing a report, in the form that its file name asks for."""

import os
from pathlib import Path

from easydub_store._base.arguments import check_choice
from easydub_store._base.errors import StoreError
from easydub_store._base.extras import require
from easydub_store.output.report.leaderboard import as_document, boards_of, main_boards
from easydub_store.query.scores import Scores
from easydub_store.query.selection import Counts
from easydub_store.storage.backends import Location
from easydub_store.storage.result_files import output_file

_FORMS = {".html": "html", ".htm": "html", ".md": "markdown", ".tex": "latex"}


def check_request(out: Location, figures: Location | None, figure_format: str) -> str:
    """Before any scoring, which may take long. Returns the form."""
    form = _FORMS.get(Path(out).suffix.lower())
    if form is None:
        raise StoreError(f"{os.fspath(out)} must end in .html for the report, or in .md or .tex for its leaderboards.")
    check_choice("figure_format", figure_format, ("pdf", "svg", "png"))
    if form == "html" or figures:
        require("matplotlib", "plot")
    return form


def settings_of(variant: str, floor: str, counts: Counts) -> dict[str, object]:
    """As the page lists them."""
    return {
        "variant": variant,
        "floor": floor,
        "models": counts.n_models or "as many as both sides have",
        "oracles": f"{counts.n_oracles or 'as many as the models'}, of {counts.origin or 'any'} origin",
    }


def write_report(
    scores: Scores, settings: dict[str, object], out: Location, form: str, figures: Location | None, figure_format: str
) -> None:
    from easydub_store.output.report.figures import figures_of_set, overview_figures
    from easydub_store.output.report.page import render_page

    text = render_page(scores, settings) if form == "html" else as_document(scores, form)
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
