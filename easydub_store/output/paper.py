"""A leaderboard in words, for a terminal, a paper or the report: `≈1.37 ± 0.04`, with the best in bold."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from math import floor, log10
from statistics import median
from typing import NamedTuple

from easydub_store._base import display
from easydub_store._base.messages import plural, some
from easydub_store.metrics.estimate import models_to_part
from easydub_store.metrics.shrinkage import N_BENCHMARK
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.query.table.columns import AT_100, COLUMNS, MEMORY_LEFT, OF_SEQUENCES, RAW_KLOM, Column, TableRequest
from easydub_store.query.table.ranking import Concern, Leaderboard, Row
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS
from easydub_store.storage.settings import family_of

WORDS = ("rank", "family", "method", "warnings")  # the columns that are not aligned as numbers

_NAMES = {PRETRAIN: "pretrain (do nothing)", ORACLE: "oracle (retraining)"}
_BOLD = {"table": "{}", "markdown": "**{}**", "latex": r"\textbf{{{}}}"}
_FOR_THE_PREAMBLE = r"Needs \usepackage{booktabs}. If it is too wide, use \resizebox{\linewidth}{!}{...} from graphicx."
_LINE_LENGTH = 100
_ROUNDING = 1e-6  # of float32 sums

_KLOMS = tuple(f"{split}_{AT_100}" for split in ("average", *SPLITS))
_MAIN = (*_KLOMS, MEMORY_LEFT, "cost")
_OTHERS = (*(f"{split}_accuracy" for split in SPLITS), "average_gaussian_kl", *OF_SEQUENCES)


class Cell(NamedTuple):
    text: str
    value: float | None = None
    is_best: bool = False
    reason: str = ""  # why it is empty


class Printout(NamedTuple):
    """A leaderboard's columns by name, each with a cell for every row, and the title and notes that go under them."""

    columns: dict[str, list[Cell]]
    notes: list[str]


def boards_to_print(
    make: Callable[[TableRequest], list[Leaderboard]], request: TableRequest, output_format: str
) -> list[Leaderboard]:
    """Make leaderboards with only the figures that `as_paper` shows. The main ones need no pass over the margins."""
    if output_format == "table":
        boards = make(replace(request, used=_MAIN))
        if request.columns or all(_with_figures(board, _KLOMS) for board in boards):
            return boards
    return make(replace(request, used=_MAIN + _OTHERS))


def as_paper(boards: list[Leaderboard], output_format: str) -> str:
    """Lay out leaderboards as "markdown", as "latex", or as a "table" that is narrow enough for a terminal."""
    return "\n".join(laid_out(printout(board, wide=output_format != "table"), output_format) for board in boards)


def laid_out(shown: Printout, output_format: str) -> str:
    """Lay out one printout's table, with its notes."""
    escape = display.ESCAPES[output_format]
    bold = _BOLD[output_format]
    lines = zip(*shown.columns.values(), strict=True)
    rows = [[bold.format(escape(cell.text)) if cell.is_best else escape(cell.text) for cell in line] for line in lines]
    headings = list(map(heading_of, shown.columns))
    notes = list(map(escape, shown.notes))
    is_right = [name not in WORDS for name in shown.columns]
    if output_format == "latex":
        comments = "".join(f"% {note}\n" for note in (_FOR_THE_PREAMBLE, *notes))
        return comments + display.lay_out(headings, rows, is_right, "booktabs")
    if output_format == "table":
        headings = [heading.replace(" ", "\n", 1) for heading in headings]
        notes = [textwrap.fill(note, _LINE_LENGTH) for note in notes]
    return "\n".join([display.lay_out(headings, rows, is_right, output_format), *notes, ""])


def printout(board: Leaderboard, wide: bool) -> Printout:
    """Word a leaderboard. Unless it is `wide`, warnings become notes, and only named columns have their errors."""
    rows = board.rows
    has_tie = sum(bool(row.tied_with_best) for row in board.rows) > 1
    columns = {"rank": [_rank_cell(row, has_tie) for row in rows]}
    if any(row.family != family_of(row.key.method) for row in rows):
        columns["family"] = [Cell(display.cell(row.family)) for row in rows]
    columns["method"] = [Cell(name_of(row, board)) for row in rows]
    if len({row.n_models for row in board.methods}) > 1:
        columns["models"] = _rival_cells(board, "d", lambda row: row.n_models)
    for column in _shown_columns(board, wide):
        has_errors = wide or column in (board.ranking, *board.request.named())
        columns[column.name] = _figure_cells(board, column, has_errors)
    # One model against one oracle always gets a p of 1.
    if any(row.p_retrained is not None and row.n_models + row.n_oracles > 2 for row in board.rivals):
        columns["p_retrained"] = _rival_cells(board, ".3f", lambda row: row.p_retrained)
    if wide and any(row.concerns for row in rows):
        columns["warnings"] = [Cell(row.warnings) for row in rows]
    notes = [_title(board), *_legend(board, columns), _on_ties(board), *([] if wide else _warnings(board))]
    return Printout(columns, list(filter(None, notes)))


def heading_of(name: str) -> str:
    return COLUMNS[name].heading if name in COLUMNS else name.replace("_", " ")


def name_of(row: Row, board: Leaderboard) -> str:
    method, _, epoch = row.key
    name = _NAMES.get(method, display.cell(method))
    has_epochs = board.n_epochs[method] > 1 or (board.is_choice and method not in _NAMES)
    return f"{name}, epoch {epoch}" if epoch is not None and has_epochs else name


def marked(row: Row, column: Column, decimals: int = 2) -> str:
    """Write a figure, after † if it is misleading and ≈ if it is an estimate."""
    figure = row.figures[column.name]
    return f"{'†' * row.is_misleading(column)}{'≈' * figure.is_estimate}{figure.value:z.{decimals}f}"


def _shown_columns(board: Leaderboard, wide: bool) -> list[Column]:
    """Pick the columns that some method has: those that were named, or else the main ones."""
    names = [column.name for column in board.columns]
    has_every_column = COLUMNS.keys() - OF_SEQUENCES <= set(names)
    if has_every_column:
        others = _OTHERS if wide or not _with_figures(board, _KLOMS) else ()
        names = [board.ranking.name, *_KLOMS, MEMORY_LEFT, *others, "cost"]
    return _with_figures(board, names)


def _with_figures(board: Leaderboard, names: Sequence[str]) -> list[Column]:
    return [COLUMNS[name] for name in dict.fromkeys(names) if any(name in row.figures for row in board.methods)]


def _rank_cell(row: Row, has_tie: bool) -> Cell:
    if row.rank is None:
        return Cell("" if row.key.method == ORACLE else "none")
    return Cell(f"{row.rank} (tied)" if has_tie and row.tied_with_best else str(row.rank), row.rank)


def _rival_cells(board: Leaderboard, form: str, value_of: Callable[[Row], float | None]) -> list[Cell]:
    values = (None if row is board.retraining else value_of(row) for row in board.rows)
    return [Cell("" if value is None else format(value, form), value) for value in values]


def _figure_cells(board: Leaderboard, column: Column, has_errors: bool) -> list[Cell]:
    """Write a column with as many decimals, from two to four, as show its usual error."""
    figures = [row.figures.get(column.name) for row in board.rows]
    errors = [each.error for each in figures if each and each.error and each.error > _ROUNDING]
    follows_errors = errors and column.figure not in (AT_100, MEMORY_LEFT)
    decimals = min(4, max(2, -floor(log10(median(errors))))) if follows_errors else 2
    cells = []
    best = {row.key for row in board.best_in(column)}
    for row, figure in zip(board.rows, figures, strict=True):
        if figure is None:
            cells.append(Cell("", reason=_why_empty(row, column)))
        elif column.name == "cost":  # which spans orders of magnitude, and hardly varies between models
            text = f"{figure.value:.2g}" if figure.value < 10 else f"{figure.value:,.0f}"
            cells.append(Cell(text, figure.value, row.key in best))
        else:
            error = _plus_or_minus(figure.error, column, decimals) if has_errors else ""
            cells.append(Cell(marked(row, column, decimals) + error, figure.value, row.key in best))
    return cells


def _plus_or_minus(error: float | None, column: Column, decimals: int) -> str:
    """Write an error, as 0 only where the models agree exactly. A raw KLOM that no model moves has none."""
    if error is None or (error <= _ROUNDING and column.figure == RAW_KLOM):
        return ""
    return f" ± {max(error, 10**-decimals) if error > _ROUNDING else 0:.{decimals}f}"


def _why_empty(row: Row, column: Column) -> str:
    if column.figure == AT_100 and Concern.NO_ESTIMATE in row.concerns:
        return f"No estimate: {some(row.concerns[Concern.NO_ESTIMATE])}."
    return f"It needs {column.needs}."


def _title(board: Leaderboard) -> str:
    sets = plural(board.n_forget_sets, "forget set")
    where = f"The mean of {sets}" if board.forget_set is None else f"Forget set {board.forget_set}"
    ranked = "ranked" if any(row.rank for row in board.rows) else "with no ranks"
    counts = {row.n_models for row in board.methods}
    models = plural(min(counts), "model") if len(counts) == 1 else "each method's models"
    oracles = plural(board.methods[0].n_oracles, "oracle")
    source = f"store version {board.version}" if board.version else "a raw tree"
    return f"{where}, {ranked} by {board.ranking.heading}: {models} against {oracles} ({source})."


def _legend(board: Leaderboard, columns: dict[str, list[Cell]]) -> list[str]:
    """Say what the figures and marks that are shown mean. Sentences that belong together share a line."""
    names = columns.keys() & COLUMNS
    figures = {COLUMNS[name].figure for name in names}
    text = "".join(cell.text for name in names for cell in columns[name])
    p95 = "p95 over sequences" if board.request.per == SEQUENCE else "p95"
    klom = "KLOM" if board.request.variant == "easydub" else f"KLOM ({board.request.variant})"
    lines = [
        {
            f"{klom} is the {p95} at {N_BENCHMARK} models a side; lower is better.": AT_100 in figures,
            f"Raw {klom} is the {p95} at the row's own counts.": RAW_KLOM in figures,
            "≈ is an estimate.": "≈" in text,
            "± is a standard error.": "±" in text,
        },
        {
            "Memory left is 1 if untouched and 0 if retrained.": MEMORY_LEFT in figures,
            "A p under 0.05 tells a row from retraining.": "p_retrained" in columns,
        },
        {"A loss, an AUC or PrivLeak is best when it is the oracles'.": not names.isdisjoint(OF_SEQUENCES)},
        {"Each family has its best setting, on models that took no part in the choice.": bool(board.choices)},
        {"† marks a score that its row's warning discredits.": "†" in text},
    ]
    return [" ".join(compress(line, line.values())) for line in lines]


def _on_ties(board: Leaderboard) -> str:
    """Write the note on ties, with about how many models would part the best two."""
    if any(row.rank and row.tied_with_best is None for row in board.rows):
        return "There are too few models or oracles to say whether every gap is more than noise."
    tied = [row for row in board.rows if row.tied_with_best][:2]
    by = board.ranking
    if len(tied) < 2:
        return ""
    note = "A tie is within noise of the best."
    if all(board.is_on_floor(row, by) for row in tied):
        return f"{note} More models may never part two rows on the floor."
    if by.figure != AT_100:
        return note
    if count := models_to_part(tied[0].figures[by.name], tied[1].figures[by.name]):
        return f"{note} At their gap, about {count} models of each would part the best two."
    return f"{note} At their gap, {N_BENCHMARK} models of each would not part the best two."


def _warnings(board: Leaderboard) -> list[str]:
    names: dict[str, list[str]] = {}
    for row in board.rows:
        if row.concerns:
            names.setdefault(row.warnings + " (set last)" * row.is_set_last, []).append(name_of(row, board))
    return [f"{'; '.join(rows)}: {warnings}." for warnings, rows in names.items()]
