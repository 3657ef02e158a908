"""The report: one HTML file that needs nothing else."""

import json
from html import escape
from importlib.metadata import version
from pathlib import Path
from string import Template

import pyarrow as pa

from easydub_store._base.notices import progress
from easydub_store._base.wording import plural
from easydub_store.output.report import figures
from easydub_store.output.report.boards import Board, boards_of, main_boards, title_of
from easydub_store.output.report.html_figures import panels
from easydub_store.output.report.html_overview import overview_table
from easydub_store.output.report.html_table import table_block
from easydub_store.output.report.overview import overview_of
from easydub_store.output.report.worst import worst_of
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.query.scores import Scores, workings_of
from easydub_store.storage.keys import PRETRAIN, SPLITS

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("state.js", "table.js", "worst.js", "figures.js")
_FEW_MODELS = 20
_CAVEAT = (
    "Few models can order methods that differ widely. They cannot show that a method equals retraining, "
    "or separate close ones: a tie means only that the gap is too small to see."
)


def render_page(scores: Scores, table: pa.Table) -> str:
    boards, dataset = boards_of(scores, table), workings_of(scores).catalog.dataset
    main = main_boards(boards)
    opening = max(main, key=lambda number: len(main[number].entries))
    sections = []
    with progress("Drawing forget sets", len(main)) as advance:
        for number in main:
            on_set = [board for board in boards if board.forget_set == number]
            sections.append(_section(scores, _rows_on(table, number), on_set, is_open=number == opening))
            advance(1)
    facts = _facts(scores)
    n_methods = len({entry.key.method for board in boards for entry in board.entries} - {PRETRAIN})
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script="\n".join(map(_asset, _SCRIPTS)),
        store=escape(str(facts["store"])),
        scope=f"{plural(n_methods, 'method')} on {plural(len(main), 'forget set')}, with {dataset.n_train:,} training "
        f"and {dataset.n_val:,} validation samples. {escape(dataset.description or '')}",
        choices="".join(f'<button data-set="{number}">{number}</button>' for number in main),
        sections="\n".join(sections),
        overview=_overview(scores) if len(main) > 1 else "",
        floor=panels([figures.floor_figure(scores)], "beside"),
        facts="".join(f"<dt>{name}</dt><dd>{escape(str(value))}</dd>" for name, value in facts.items()),
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _rows_on(table: pa.Table, forget_set: int) -> pa.Table:
    numbers = table["forget_set"].to_pylist()
    return table.slice(numbers.index(forget_set), numbers.count(forget_set))


def _overview(scores: Scores) -> str:
    split = boards_of(scores)[0].ranked_split
    return Template(_asset("overview.html")).substitute(
        split=title_of(split),
        table=overview_table(overview_of(scores, split)),
        figure=panels([figures.heat_map_figure(scores)], "only-to-download"),
    )


def _facts(scores: Scores) -> dict[str, object]:
    catalog, request = workings_of(scores).catalog, workings_of(scores).request
    return {
        "store": catalog.where if "://" in catalog.where else Path(catalog.where).name,
        "dataset": catalog.dataset.name,
        "version": "none: a raw tree" if catalog.is_raw_tree else catalog.version,
        "variant": request.variant,
        "floor": request.floor,
        "oracles' origin": request.origin or "any",
        f"flagged {request.per}s": f"{sum(scores.summary['n_flagged'].to_pylist()):,}",
        "easydub-store": version("easydub-store"),
    }


def _section(scores: Scores, table: pa.Table, boards: list[Board], is_open: bool) -> str:
    board, catalog, unit = boards[0], workings_of(scores).catalog, workings_of(scores).request.per
    sets = catalog.table("forget_sets")
    description = sets["description"][sets["forget_set"].to_pylist().index(board.forget_set)].as_py()
    n_samples = plural(catalog.forget_set_size(board.forget_set), "sample")
    worst = [worst_of(entry) for each in boards for entry in each.entries]
    sample_splits = [split for split in SPLITS if any(split in each.splits for each in boards)]
    return Template(_asset("section.html")).substitute(
        number=board.forget_set,
        unit=unit,
        Unit=unit.title(),
        of_a_sequence="Each sequence is shown at its worst position." if unit == SEQUENCE else "",
        do_nothing=", and doing nothing" if any(entry.key.method == PRETRAIN for entry in board.entries) else "",
        hidden="" if is_open else " hidden",
        about=escape(f"{n_samples}: {description}" if description else n_samples),
        notices="".join(map(_as_notice, _notices(boards))),
        caveat=_as_notice(_CAVEAT) if board.n_models < _FEW_MODELS else "",
        table=table_block(table, boards),
        cost=_cost(scores, board),
        distributions=panels(figures.distribution_figures(scores, board), "row"),
        split_choices=_buttons("split", sample_splits),
        worst=escape(json.dumps(worst, separators=(",", ":")), quote=False),
    )


def _cost(scores: Scores, board: Board) -> str:
    methods = [entry for entry in board.entries if entry.key.method != PRETRAIN]
    n_uncosted = sum(entry.cost is None for entry in methods)
    if n_uncosted == len(methods):
        return "<p>No method on this forget set was added with a cost, so there is nothing to draw.</p>"
    plots = {split: panels([figures.cost_figure(scores, board, split)], "beside") for split in board.splits}
    return Template(_asset("cost.html")).substitute(
        uncosted=f"{plural(n_uncosted, 'method')} added with no cost cannot be drawn." if n_uncosted else "",
        choices=_buttons("plot", sorted(board.splits, key=lambda split: split != board.ranked_split)),
        plots="".join(f'<div data-plot="{split}">{plot}</div>' for split, plot in plots.items()),
    )


def _buttons(name: str, values: list[str]) -> str:
    return "".join(f'<button data-{name}="{value}">{value}</button>' for value in values)


def _as_notice(text: str) -> str:
    return f'<p class="notice">{text}</p>'


def _notices(boards: list[Board]) -> list[str]:
    board, notices = boards[0], []
    if board.is_blind:
        notices.append(
            f"At {board.counts}, even a method that forgets nothing is within noise of the floor, "
            "so KLOM cannot show that one forgets. Add models or oracles."
        )
    if len(boards) > 1:
        apart = "each count is ranked apart, and " if board.ranking.depends_on_counts else ""
        notices.append(
            f"These methods have different numbers of models. Fewer models raise KLOM, so {apart}"
            f"the plots of several methods show only {board.counts}."
        )
    return notices
