"""One forget set's part of `table` as HTML, with its notes and its downloads.

Every row has every cell and no cell holds a block, so that a selected table pastes in line.
"""

import base64
from html import escape

import pyarrow as pa

from easydub_store.output import paper
from easydub_store.output.report.boards import Board, Entrant, Row
from easydub_store.output.report.names import name_as_html
from easydub_store.output.tables import formatted
from easydub_store.query.measures.measure import AVERAGE
from easydub_store.query.table.columns import ESTIMATES
from easydub_store.query.table.concerns import has_forfeited
from easydub_store.storage.keys import ORACLE, PRETRAIN, key_of

_ESTIMATES = {paper.heading_of(estimate): estimate for estimate in ESTIMATES.values()}
_HOW_TO_USE = "Bold is the best of a column. Click a heading to sort, or a method for its worst samples."
_NOTHING = "–"  # noqa: RUF001


def table_block(table: pa.Table, boards: list[Board]) -> str:
    [shown], standings = paper.printouts(table), table.to_pylist()
    headings = _in_order(shown.headings, standings[0]["rank_by"])
    entries = {(entry.key, *entry.pair.sizes): (board, entry) for board in boards for entry in board.entries}
    ranked = [entry.job for _, entry in entries.values()]
    rows = []
    for standing, cells in zip(standings, shown.rows, strict=True):
        found = entries.get((key_of(standing), standing["n_models"], standing["n_oracles"]))
        by_heading = dict(zip(shown.headings, cells, strict=True))
        if found and standing["rank"] and found[0].ranking.depends_on_counts:  # each count's ranks sort apart
            by_heading["rank"] = by_heading["rank"]._replace(value=ranked.index(found[1].job))
        markup = _row(by_heading, headings, found)
        rows.append(f'<tr class="{_kind(standing)}">{markup}</tr>')
    floors = "".join(_floor_row(board, headings, names_counts=len(boards) > 1) for board in boards)
    summary, *notes = escape(shown.caption).removeprefix(f"Forget set {shown.forget_set}: ").splitlines()
    return (
        f'<p class="summary">{summary[0].upper()}{summary[1:]}</p><div class="scroll"><table class="ranking">'
        f"<thead><tr>{''.join(map(_heading, headings))}</tr></thead>"
        f"<tbody>{''.join(rows)}</tbody><tfoot>{floors}</tfoot></table></div>"
        f'{_downloads(table, shown.forget_set)}<p class="notes">{" ".join(notes)} {_HOW_TO_USE}</p>'
    )


def _row(cells: dict[str, paper.Printed], headings: list[str], found: tuple[Board, Entrant] | None) -> str:
    marked = _indistinguishable(*found) if found else set()
    markup = {heading: _cell(heading, cells[heading], heading in marked) for heading in headings}
    if found:
        markup["method"] = _method_cell(found[1])
    return "".join(markup.values())


def _method_cell(entry: Entrant) -> str:
    """The style sheet draws the colour and the tag, so that they are not copied."""
    look = f'<span class="look" style="color:{entry.look.colour}" data-tag="{entry.look.tag}"></span>'
    button = f'<a role="button" tabindex="0" title="Show its worst samples">{name_as_html(entry.name)}</a>'
    return f'<th scope="row" class="method">{look}{button}</th>'


def _in_order(headings: list[str], rank_by: str) -> list[str]:
    """A phone shows few columns, so the ranked one and the warnings move up beside the names."""
    first = ["rank", "method", paper.heading_of(ESTIMATES[rank_by]), "warnings"]
    return list(dict.fromkeys(heading for heading in first + headings if heading in headings))


def _indistinguishable(board: Board, entry: Entrant) -> set[str]:
    """The headings under which the entry is within noise of the floor, where that says something."""
    if entry.warnings or board.is_blind:
        return set()
    splits = [split for split in entry.rows if split != AVERAGE]
    within = [split for split in splits if entry.is_within_noise(split)]
    marked = entry.rows if within == splits else within
    return {paper.heading_of(ESTIMATES[f"{split}_p95"]) for split in marked}


def _kind(standing: Row) -> str:
    if standing["method"] in (PRETRAIN, ORACLE):
        return "baseline"
    if has_forfeited(standing["warnings"]):
        return "forfeits"
    return "damages" if "damages" in standing["warnings"] else ""


def _heading(heading: str) -> str:
    column = _ESTIMATES[heading].name if heading in _ESTIMATES else heading
    return f'<th scope="col" tabindex="0" data-column="{column}" class="{_class_of(heading)}">{escape(heading)}</th>'


def _class_of(heading: str) -> str:
    return heading if heading in ("rank", "method", "warnings") else "number"


def _cell(heading: str, cell: paper.Printed, is_marked: bool = False) -> str:
    if heading == "method":
        return f'<th scope="row" class="method">{escape(cell.text)}</th>'
    value, plus_minus, error = escape(cell.text or _NOTHING).partition(" ± ")
    text = f"<b>{value}</b>" if cell.is_best else value
    if plus_minus:
        text += f'<span class="error"> ± {error}</span>'
    is_empty = cell.value is None if heading == "rank" else not cell.text
    classes = [_class_of(heading), "noise" if is_marked else "", "empty" if is_empty else ""]
    sort_key = "" if cell.value is None else f' data-value="{cell.value!r}"'
    return f'<td class="{" ".join(filter(None, classes))}"{sort_key}>{text}</td>'


def _floor_row(board: Board, headings: list[str], names_counts: bool) -> str:
    floors = {paper.heading_of(ESTIMATES[f"{split}_p95"]): f"{board.floor(split):.2f}" for split in board.splits}
    texts = floors | {"method": f"the floor at {board.counts}" if names_counts else "the floor"}
    return f'<tr class="baseline">{"".join(_cell(each, paper.Printed(texts.get(each, ""))) for each in headings)}</tr>'


def _downloads(table: pa.Table, forget_set: int) -> str:
    files = {
        ("CSV", "csv"): formatted(table, "csv"),
        ("Markdown", "md"): paper.as_paper(table, "markdown"),
        ("LaTeX", "tex"): paper.as_paper(table, "latex"),
    }
    links = [
        f'<a download="table-set-{forget_set}.{suffix}" '
        f'href="data:application/octet-stream;base64,{base64.b64encode(text.encode()).decode()}">{name}</a>'
        for (name, suffix), text in files.items()
    ]
    return f'<div class="tools"><button class="copy">Copy</button><span>Download</span>{"".join(links)}</div>'
