"""The report: one HTML file that needs nothing else."""

from collections.abc import Iterable
from html import escape
from importlib.metadata import version
from pathlib import Path
from string import Template

from easydub_store._base.notices import progress
from easydub_store._base.wording import plural
from easydub_store.output.report.figures import Figure, figures_of_set, overview_figures
from easydub_store.output.report.leaderboard import FLOOR, Board, Entry, boards_of, main_boards
from easydub_store.query.scores import Scores, scoring_of
from easydub_store.storage.keys import PRETRAIN


def render_page(scores: Scores, settings: dict[str, object]) -> str:
    catalog, boards = scoring_of(scores).catalog, boards_of(scores)
    dataset, main = catalog.dataset, main_boards(boards)
    sections = {}
    with progress("Drawing forget sets", len(main)) as advance:
        for number in main:
            sections[number] = _section(scores, [board for board in boards if board.forget_set == number])
            advance(1)
    opening = max(main, key=lambda number: len(main[number].entries))
    facts = {
        "store": catalog.where if "://" in catalog.where else Path(catalog.where).name,
        "version": catalog.version or "none: a raw tree",
        **settings,
        "flagged samples": sum(scores.summary["n_flagged"].to_pylist()),
        "easydub-store": version("easydub-store"),
    }
    heat_map, floor = overview_figures(scores, boards)
    n_methods = len({entry.key.method for board in boards for entry in board.entries} - {PRETRAIN})
    return Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).substitute(
        dataset=escape(dataset.name),
        scope=f"{plural(n_methods, 'method')} on {plural(len(main), 'forget set')}, with {dataset.n_train:,} training "
        f"and {dataset.n_val:,} validation samples. {escape(dataset.description or '')}",
        choices="".join(
            f'<button data-set="{z}" aria-pressed="{str(z == opening).lower()}">{z}</button>' for z in main
        ),
        sections="\n".join(
            f'<section data-set="{z}"{"" if z == opening else " hidden"}>{sections[z]}</section>' for z in main
        ),
        heat_map=heat_map.as_svg(),
        floor=floor.as_svg(),
        facts="".join(f"<dt>{name}</dt><dd>{escape(str(value))}</dd>" for name, value in facts.items()),
    )


def _section(scores: Scores, boards: list[Board]) -> str:
    board, catalog = boards[0], scoring_of(scores).catalog
    figures, number = figures_of_set(scores, board), board.forget_set
    sets = catalog.table("forget_sets")
    description = sets["description"][sets["forget_set"].to_pylist().index(number)].as_py()
    chosen_by = f": {escape(description)}" if description else ""
    parts = [
        f"<h2>Forget set {number}</h2>",
        f"<p>{plural(catalog.forget_set_size(number), 'sample')}{chosen_by}.</p>",
    ]
    if len(boards) > 1:
        parts.append(
            '<p class="notice">These methods have different numbers of models. Fewer models raise every score, '
            f"so each count is ranked apart, and the plots show only {board.counts}.</p>"
        )
    uncosted = sum(entry.cost is None for entry in board.entries)
    left_out = f" {plural(uncosted, 'ensemble')} added with no cost left out." if uncosted else ""
    parts += [
        *map(_table, boards),
        "<h3>Compute against KLOM</h3><p>Lower and further left is better. "
        f"The band runs from the floor to where noise ends.{left_out}</p>",
        _grid(figures.compute),
        "<h3>Sample by sample</h3><p>A curve that lies on the floor's cannot be told from retraining.</p>",
        _grid(figures.distributions),
        f"<h3>The worst samples</h3><p>Where <b>{escape(figures.worst_of.name)}</b> is furthest from the oracles "
        f"on the {board.main_split} split.</p>",
        _grid(figures.worst),
    ]
    return "\n".join(parts)


def _grid(figures: Iterable[Figure]) -> str:
    return f'<div class="grid">{"".join(figure.as_svg() for figure in figures)}</div>'


def _table(board: Board) -> str:
    def number(value: float | None, is_noise: bool = False) -> str:
        if value is None:
            return "<td>&ndash;</td>"
        return f'<td data-value="{value!r}" class="{"noise" if is_noise else ""}">{value:.2f}</td>'

    def row(rank: int, entry: Entry) -> str:
        cells = [number(entry.p95(split), entry.is_within_noise(split)) for split in board.splits]
        kind = "baseline" if entry.key.method == PRETRAIN else ""
        heading = f'<td data-value="{rank}">{rank}</td><th scope="row">{escape(entry.name)}</th>'
        return f'<tr class="{kind}">{heading}{"".join(cells)}{number(entry.cost)}</tr>'

    head = "".join(f'<th scope="col"><button>{name}</button></th>' for name in ("#", "method", *board.splits, "cost"))
    floor = "".join(number(board.floor(split)) for split in board.splits)
    return (
        f'<div class="scroll"><table><caption>p95 of KLOM, {board.counts}, ranked by the {board.main_split} split. '
        '<span class="noise">Marked</span> scores are within noise of the floor.</caption>'
        f'<thead><tr>{head}</tr><tr class="baseline"><td></td><th scope="row">{FLOOR}</th>{floor}<td></td></tr></thead>'
        f"<tbody>{''.join(row(rank, entry) for rank, entry in enumerate(board.entries, 1))}</tbody></table></div>"
    )
