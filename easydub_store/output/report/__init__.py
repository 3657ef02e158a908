"""The report: one HTML page or its tables alone, and its figures as files.

`charts.py` makes each plot as plain data. `drawing.py` draws that for a file, and the reader's browser for `page.py`.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from easydub_store._base.arguments import check_choice
from easydub_store._base.messages import StoreError, require
from easydub_store.output.paper import as_paper
from easydub_store.output.report import charts, drawing
from easydub_store.output.report.contents import Contents, has_several_settings, with_sample_scores
from easydub_store.output.report.page import render_page
from easydub_store.output.report.spec import Chart, HeatMap
from easydub_store.query.scores import Scores, score_pairs
from easydub_store.query.table.choose import choose
from easydub_store.query.table.columns import TableRequest
from easydub_store.query.table.leaderboard import explained, leaderboards_of, table_pairs
from easydub_store.query.table.ranking import Leaderboard
from easydub_store.storage.backends import Location
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import PRETRAIN
from easydub_store.storage.result_files import output_file

_FORMS = {".html": "html", ".htm": "html", ".md": "markdown", ".tex": "latex"}


def write_report(
    catalog: Catalog, request: TableRequest, out: Location, floor: str, figures: Location | None, figure_format: str
) -> Scores:
    """Write the report on a table, and return the scores of its models. Arguments are checked before any scoring."""
    if (form := _FORMS.get(Path(out).suffix.lower())) is None:
        raise StoreError(f"{out} must end in .html for the report, or in .md or .tex for its tables.")
    check_choice("figure_format", figure_format, ("pdf", "svg", "png"))
    if figures:
        require("matplotlib", "plot")

    request = replace(request, floor=floor)
    pairs = table_pairs(catalog, request)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "KLOM is left empty")  # as the report's own tables say
        scores = score_pairs(catalog, [pair for pair in pairs if pair.oracle.size], request)
    request = replace(request, row_cache={})  # the table and the choices, by set and overall, have many rows in common
    contents = Contents(scores, explained(catalog, leaderboards_of(catalog, pairs, request)))
    if form == "html":
        text = render_page(contents, _chosen(contents, request))
    else:
        text = as_paper(contents.overall_first, form)
    with output_file(out) as path:
        path.write_text(text, encoding="utf-8")
    if figures:
        for plot in _plots(contents):
            with output_file(Path(figures, f"{plot.name}.{figure_format}")) as path:
                drawing.save(plot, path, figure_format)
    return scores


def _chosen(contents: Contents, request: TableRequest) -> list[Leaderboard]:
    """Return `choose`'s leaderboards, or none where no family has several settings or models are too few to choose."""
    if any(map(has_several_settings, contents.overall_first)):
        with suppress(StoreError):
            scopes = (False, True) if contents.overall.forget_set is None else (False,)
            return [board for each in scopes for board in choose(contents.catalog, replace(request, overall=each))]
    return []


def _plots(contents: Contents) -> Iterator[Chart | HeatMap]:
    yield from charts.floor_charts(contents)
    if splits := charts.scored_splits(contents.overall):
        yield charts.heat_map(contents, contents.overall, splits[0])
    for board in contents.overall_first:
        yield from (charts.cost_chart(contents, board, split) for split in charts.costed_splits(board))
    for board in contents.boards:
        yield from charts.memory_charts(contents, board)
        yield from (charts.distribution_chart(contents, board, split) for split in contents.splits(board))
        # The worst samples of a method on the floor are only noise, so these are of the best one that is not.
        if rows := with_sample_scores(board.rivals):
            row = min(rows, key=lambda row: (board.is_on_floor(row, board.ranking), row.key.method == PRETRAIN))
            split = min(contents.scored(row.pair), key=lambda split: split != "forget")
            yield from charts.worst_charts(contents, row, split)
