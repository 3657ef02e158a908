"""The report as one HTML file that needs nothing else. Its tables are plain HTML, and its script draws the charts.

Every row of a table has every cell and no cell holds a block, so that a selected table pastes in line.
"""

import json
import re
from collections import defaultdict
from html import escape
from importlib.metadata import version
from pathlib import Path
from string import Template

import msgspec

from easydub_store._base import display
from easydub_store._base.messages import plural, progress, some
from easydub_store.output.paper import WORDS, Cell, Printout, heading_of, laid_out, name_of, printout
from easydub_store.output.report import charts
from easydub_store.output.report.contents import Contents, has_several_settings, with_sample_scores
from easydub_store.output.report.spec import BREAK, Chart, HeatMap, place_labels
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.query.passages import FULL_SHADE, Passage, most_remembered
from easydub_store.query.table.columns import AT_100, COLUMNS, Column
from easydub_store.query.table.leaderboard import as_arrow
from easydub_store.query.table.ranking import Concern, Leaderboard, Row
from easydub_store.storage.keys import ORACLE, PRETRAIN

_LABELS = {"all": "Overall", "chosen": "Chosen settings", "every": "Every setting"}
_NO_CHOICE = (
    "<p>There are too few models to choose a setting on some and report it on others, so every setting is shown. "
    "The best of several looks a little better than it is.</p>"
)
_BASELINES = {PRETRAIN: "doing nothing", ORACLE: "retraining"}
_MOST_WITH_PASSAGES = 20
_N_PASSAGES = 5
_TOKENS_SHOWN = 200
_LETTERS_BEFORE = 400


def render_page(contents: Contents, chosen: list[Leaderboard]) -> str:
    """Make a section of each leaderboard. Where `chosen` has one for the same forget set, the section opens on that."""
    sections = []
    choices = {board.forget_set: board for board in chosen}
    with progress("Laying out forget sets", len(contents.overall_first)) as advance:
        for board in contents.overall_first:
            sections.append(_section(contents, board, choices.get(board.forget_set)))
            advance(1)
    catalog = contents.catalog
    request = contents.request
    dataset = catalog.dataset
    facts = {
        "store": catalog.where if "://" in catalog.where else Path(catalog.where).name,
        "dataset": dataset.name,
        "version": "none: a raw tree" if catalog.is_raw_tree else str(catalog.version),
        "variant": request.variant,
        "oracles' origin": request.origin or "any",
        f"flagged {request.per}s": f"{contents.n_flagged:,}",
        "easydub-store": version("easydub-store"),
    }
    n_methods = len({row.key.method for board in contents.boards for row in board.rivals} - {PRETRAIN})
    sets = sorted(board.forget_set or 0 for board in contents.overall_first)
    about_floor = (
        "Even a perfect method scores above 0, and much higher with few models. That is why the tables put every "
        "method at 100 against 100."
    )
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=_asset("charts.js") + _asset("page.js"),
        store=escape(facts["store"]),
        scope=f"{plural(n_methods, 'method')} on {plural(len(contents.boards), 'forget set')}, with "
        f"{dataset.n_train:,} training and {dataset.n_val:,} validation samples. {escape(dataset.description or '')}",
        sets=_buttons("set", [str(number or "all") for number in sets]),
        sections="\n".join(sections),
        unit=request.per,
        sequence_terms=_asset("sequence_terms.html") if dataset.n_sequences else "",
        floor=_part("The floor", about_floor, _panel(charts.floor_charts(contents))),
        facts="".join(f"<dt>{name}</dt><dd>{escape(value)}</dd>" for name, value in facts.items()),
    )


def _section(contents: Contents, board: Leaderboard, choice: Leaderboard | None) -> str:
    """Make one leaderboard's part of the page: its table and plots and, for one forget set, its samples."""
    catalog = contents.catalog
    number = board.forget_set
    if choice and has_several_settings(board) and _keeps_its_scores(choice, board):
        views = _tabs("view", {"chosen": _view(contents, choice), "every": _view(contents, board)})
    else:
        note = _NO_CHOICE if has_several_settings(board) else ""
        views = f'{note}<div data-view="every">{_view(contents, board)}</div>'
    if number is None:
        return f'<section data-set="all"><h2>Over {board.n_forget_sets} forget sets</h2>{views}</section>'
    about = filter(None, [plural(catalog.forget_set_size(number), "sample"), catalog.forget_set(number).description])
    title = f"<h2>Forget set {number} <small>{_breakable(': '.join(about))}</small></h2>"
    details = "".join(part(contents, board) for part in (_passages, _memory, _distributions, _worst))
    hidden = "" if board is contents.overall else " hidden"
    return f'<section data-set="{number}"{hidden}>{title}{views}{details}</section>'


def _keeps_its_scores(choice: Leaderboard, board: Leaderboard) -> bool:
    """Whether the models that took no part in the choice are enough for the figure that ranks."""
    scored = {row.key for row in board.rows if board.ranking.name in row.figures}
    return all(board.ranking.name in row.figures for row in choice.rows if row.key in scored)


def _view(contents: Contents, board: Leaderboard) -> str:
    shown = printout(board, wide=True)
    notes = "<br>".join(map(escape, shown.notes + _notes_on_empty_cells(board, shown)))
    parts = [f'<p class="answer">{_answer(board, shown)}</p>', _table(contents, board, shown)]
    parts += [_downloads(board, shown), f'<p class="notes">{notes}</p>']
    if board.forget_set is None and (splits := charts.scored_splits(board)):
        parts.append(_heat_map(charts.heat_map(contents, board, splits[0])))
    return "".join([*parts, _cost(contents, board)])


def _answer(board: Leaderboard, shown: Printout) -> str:
    """Say who leads and by how much, who ties, and whether the leader can be told from retraining."""
    best = board.rows[0]
    ranking = board.ranking
    if best.rank is None or ranking.name not in shown.columns:
        why = "The warnings and the notes under the table say why." if board.retraining else "There are no oracles yet."
        return f"No method can be ranked by {ranking.heading}. {why}"
    scores = {row.key: cell.text for row, cell in zip(board.rows, shown.columns[ranking.name], strict=True)}
    names = {row.key: _breakable(name_of(row, board)) for row in board.rows}
    tied = [row for row in board.rivals[1:] if row.tied_with_best]

    if best.key.method == PRETRAIN:
        opening = f"<b>No method beats doing nothing</b>, whose {ranking.heading} is"
    elif any(row.key.method == PRETRAIN for row in tied):
        opening = f"<b>No method clearly beats doing nothing.</b> The best, {names[best.key]}, has {ranking.heading}"
    else:
        opening = f"<b>{names[best.key]}</b> leads, with {ranking.heading}"
    baselines = [row for row in board.rows[1:] if row.key.method in _BASELINES and ranking.name in row.figures]
    against = " and ".join(f"{scores[row.key].split()[0]} for {_BASELINES[row.key.method]}" for row in baselines)
    score = scores[best.key].replace(" ", "&nbsp;")
    sentences = [f"{opening} {score}, against {against}." if against else f"{opening} {score}."]
    if rivals := [names[row.key] for row in tied if row.key.method != PRETRAIN]:
        sentences.append(f"It is tied with {_few_of(rivals)}.")
    if best.is_told() or (best.p_retrained is not None and best.could_be_told):
        can = "can" if best.is_told() else "cannot"
        sentences.append(f"It {can} be told from retraining (p&nbsp;=&nbsp;{best.p_retrained:.2g}).")
    if best.warnings:
        sentences.append(f"It has a warning: {escape(best.warnings)}.")
    if skipping := [names[row.key] for row in board.rows if Concern.SKIPS in row.concerns]:
        sentences.append(f"A forget set was skipped by {_few_of(skipping)}, which cannot lead.")
    return " ".join(sentences)


def _few_of(names: list[str]) -> str:
    return " and ".join(names) if len(names) <= 2 else f"{len(names)} methods"


def _notes_on_empty_cells(board: Leaderboard, shown: Printout) -> list[str]:
    """Say why the methods' empty cells are empty, since a phone shows no tooltips. One split stands for the others."""
    names = defaultdict(list)
    explained = set()
    for name, cells in shown.columns.items():
        for row, cell in zip(board.rows, cells, strict=True):
            if cell.reason and row.key.method not in _BASELINES and (row.key, COLUMNS[name].figure) not in explained:
                explained.add((row.key, COLUMNS[name].figure))
                names[heading_of(name), cell.reason].append(name_of(row, board))
    return [f"{some(rows, 3)}: no {heading}. {reason}" for (heading, reason), rows in names.items()]


def _table(contents: Contents, board: Leaderboard, shown: Printout) -> str:
    """Lay out the table for a phone too: the figure that ranks is beside the names, and warnings are under them."""
    order = dict.fromkeys(["rank", "method", board.ranking.name, *shown.columns])
    names = [name for name in order if name in shown.columns and name != "warnings"]
    headings = "".join(
        f'<th scope="col" tabindex="0" data-column="{name}" class="{_class_of(name)}">{escape(heading_of(name))}</th>'
        for name in names
    )
    lines = []
    for k, row in enumerate(board.rows):
        cells = {name: _cell(board, row, name, shown.columns[name][k]) for name in names}
        cells["method"] = _method_cell(contents, board, row)
        kind = ' class="baseline"' if row.key.method in _BASELINES else ""
        lines.append(f"<tr{kind}>{''.join(cells.values())}</tr>")
    return _scrolling(f'class="ranking{" tagged" * charts.needs_tags(board)}"', headings, lines)


def _class_of(name: str) -> str:
    return name if name in WORDS else "number"


def _cell(board: Leaderboard, row: Row, name: str, cell: Cell) -> str:
    column = COLUMNS.get(name)
    value, _, error = escape(cell.text or "\N{EN DASH}").partition(" ± ")
    text = f"<b>{value}</b>" if cell.is_best else value
    if error:
        text += f'<span class="error"> ± {error}</span>'
    marks = {
        "empty": not cell.text if name in WORDS else cell.value is None,
        "misleading": column and cell.text.startswith("†"),
        "last": name not in WORDS and row.is_set_last,
        "on-floor": column and _is_green(board, row, column),
    }
    classes = " ".join([_class_of(name), *(mark for mark, applies in marks.items() if applies)])
    sort_key = "" if cell.value is None else f' data-value="{cell.value:.9g}"'
    reason = f' title="{escape(cell.reason)}"' if cell.reason else ""
    return f'<td class="{classes}"{sort_key}{reason}>{text}</td>'


def _is_green(board: Leaderboard, row: Row, column: Column) -> bool:
    """Whether a KLOM is on the floor. With an error larger than the floor itself, a useless method's would be too."""
    floor = board.floor(column)
    if column.figure != AT_100 or row.key.method == ORACLE or not floor or not board.is_on_floor(row, column):
        return False
    return (row.figures[column.name].error or 0) <= floor.value


def _method_cell(contents: Contents, board: Leaderboard, row: Row) -> str:
    """Name the method, with its warnings. The style sheet draws its colour and tag, so that they are not copied."""
    name = _breakable(name_of(row, board))
    if row.key.method == ORACLE:
        return f'<th scope="row" class="method">{name}</th>'
    if board.forget_set is not None and with_sample_scores([row]):
        name = f'<a role="button" tabindex="0" data-method="{_link_to(row)}">{name}</a>'
    _, colour, tag = contents.looks[row.key.method]
    warnings = f'<span class="warnings"> {escape(row.warnings)}</span>' if row.warnings else ""
    return f'<th scope="row" class="method" style="--look:{colour}" data-tag="{tag}">{name}{warnings}</th>'


def _link_to(row: Row) -> str:
    return escape(display.cell(row.key.method) + ("" if row.key.epoch is None else f", epoch {row.key.epoch}"))


def _downloads(board: Leaderboard, shown: Printout) -> str:
    """Make the buttons to copy and download a table. A file's `start` lets the page sort its rows as the reader did."""
    stem = f"table-{charts.scope_of(board)}"
    csv = display.formatted(as_arrow([board]), "csv")
    files = {"CSV": {"name": f"{stem}.csv", "lines": csv.split("\n"), "start": 1}}
    for label, suffix, rule in (("Markdown", "md", "|:-"), ("LaTeX", "tex", r"\midrule")):
        lines = laid_out(shown, label.lower()).split("\n")
        start = 1 + next(number for number, line in enumerate(lines) if line.startswith(rule))
        files[label] = {"name": f"{stem}.{suffix}", "lines": lines, "start": start}
    buttons = "".join(f'<button data-file="{label}">{label}</button>' for label in files)
    return f'<div class="tools"><button class="copy">Copy</button><span>Download</span>{buttons}{_data(files)}</div>'


def _heat_map(heat_map: HeatMap) -> str:
    name, title, subtitle, sets, rows = heat_map
    headings = '<th scope="col" class="method">method</th>' + "".join(f'<th scope="col">{each}</th>' for each in sets)
    lines = []
    for method, tiles in rows:
        cells = "".join(f'<td style="background:{colour}">{text}</td>' for text, colour in tiles)
        lines.append(f'<tr><th scope="row" class="method">{_breakable(method)}</th>{cells}</tr>')
    attributes = f'class="heat" data-name="{name}" data-title="{title}" data-subtitle="{subtitle}"'
    return _part("Set by set", f"{title}, {subtitle}.", _scrolling(attributes, headings, lines))


def _cost(contents: Contents, board: Leaderboard) -> str:
    about = "Lower and further left is better. Bars are one standard error, and the band is the floor's noise."
    if uncosted := [name_of(row, board) for row in board.rivals if "cost" not in row.figures]:
        about += f" Not drawn, for lack of a cost: {_breakable(some(uncosted, 3))}."
    panels = {split: _panel([charts.cost_chart(contents, board, split)]) for split in charts.costed_splits(board)}
    return _part("Compute against KLOM", about, _tabs("plot", panels) if panels else "")


def _passages(contents: Contents, board: Leaderboard) -> str:
    """Show the words that the best methods, and doing nothing, remember most."""
    catalog = contents.catalog
    if not catalog.dataset.has_texts or not board.retraining:
        return ""
    rows = [row for row in board.rivals if "forget" in catalog.splits(row.pair.unlearned.key)]
    lists = []
    for place, row in enumerate(rows):
        if place < _MOST_WITH_PASSAGES or row.key.method == PRETRAIN:
            items = "".join(map(_passage, most_remembered(catalog, row.pair, _N_PASSAGES)))
            is_open = " open" if place == 0 or row.key.method == PRETRAIN else ""
            lists.append(f"<details{is_open}><summary>{_breakable(name_of(row, board))}</summary>{items}</details>")
    about = (
        f"A token's memory is its margin minus the oracles'. The shade is darkest at {FULL_SHADE} or more, and grey "
        "words are not scored. From few oracles, a rare word can be shaded by chance."
    )
    return _part("The most remembered passages", about, "".join(lists))


def _passage(passage: Passage) -> str:
    """Show a passage with its tokens shaded: of a long one, the part around its most remembered token."""
    first = max(0, int(passage.shades.argmax()) - _TOKENS_SHOWN // 2) if len(passage.tokens) > _TOKENS_SHOWN else 0
    tokens = list(zip(passage.tokens, passage.shades, passage.memory, strict=True))[first : first + _TOKENS_SHOWN]
    before = passage.context + "".join(passage.tokens[:first])
    marks = (f'<mark style="--shade:{shade:.0%}" title="{m:z.1f}">{escape(token)}</mark>' for token, shade, m in tokens)
    return (
        f'<p class="passage"><small>sequence {passage.sequence_id}</small>{"…" * (len(before) > _LETTERS_BEFORE)}'
        f"{escape(before[-_LETTERS_BEFORE:])}{''.join(marks)}{'…' * (first + len(tokens) < len(passage.tokens))}</p>"
    )


def _memory(contents: Contents, board: Leaderboard) -> str:
    about = (
        "1 is untouched and 0 is retrained. If it rises under training on the retain set alone, the forget set was "
        "hidden, not forgotten."
    )
    return _part("Memory left, epoch by epoch", about, _panel(charts.memory_charts(contents, board)))


def _distributions(contents: Contents, board: Leaderboard) -> str:
    unit = contents.request.per
    about = (
        f"Each {unit}'s raw KLOM, for the best setting of the best methods. The closer a curve lies to the floor, the "
        "better. These scores depend on the numbers of models, so a plot keeps to the commonest."
    )
    plots = [charts.distribution_chart(contents, board, split) for split in contents.splits(board)]
    return _part(f"{unit.title()} by {unit}", about, _panel(plots))


def _worst(contents: Contents, board: Leaderboard) -> str:
    if not (rows := with_sample_scores(board.rivals)):
        return ""
    unit = contents.request.per
    about = "Where the method that you pick is furthest from the oracles."
    if unit == SEQUENCE:
        about += " Each sequence is shown at its worst position."
    options = "".join(f'<option value="{_link_to(row)}">{escape(name_of(row, board))}</option>' for row in rows)
    splits = sorted(contents.splits(board), key=lambda split: split != "forget")
    choices = f'<div class="choices"><select aria-label="Method">{options}</select>{_buttons("split", splits)}</div>'
    plots = [{split: charts.worst_charts(contents, row, split) for split in contents.scored(row.pair)} for row in rows]
    part = _part(f"The worst {unit}s", about, choices)
    return f'<div class="worst">{part}<div class="panel several"></div>{_data(plots)}</div>'


def _asset(name: str) -> str:
    return (Path(__file__).with_name("assets") / name).read_text(encoding="utf-8")


def _part(title: str, about: str, body: str) -> str:
    return f"<h3>{title}</h3><p>{about}</p>{body}" if body else ""


def _scrolling(attributes: str, headings: str, rows: list[str]) -> str:
    table = f"<table {attributes}><thead><tr>{headings}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    return f'<div class="scroll">{table}</div>'


def _panel(plots: list[Chart]) -> str:
    for chart in plots:
        place_labels(chart, chart.size)
    return f'<div class="panel {"several" if len(plots) > 1 else "single"}">{_data(plots)}</div>' if plots else ""


def _data(value: object) -> str:
    """Embed JSON for the script, with no more digits than a plot can show."""
    rounded = json.loads(msgspec.json.encode(value), parse_float=lambda text: float(f"{float(text):.6g}"))
    return f"<template>{escape(msgspec.json.encode(rounded).decode(), quote=False)}</template>"


def _tabs(name: str, bodies: dict[str, str]) -> str:
    """Make tabs, with a button for each body. The first is shown."""
    tabs = (f'<div data-{name}="{key}"{" hidden" if k else ""}>{bodies[key]}</div>' for k, key in enumerate(bodies))
    return f'<div class="choices" role="group">{_buttons(name, list(bodies))}</div>{"".join(tabs)}'


def _buttons(name: str, values: list[str]) -> str:
    return "".join(f'<button data-{name}="{value}">{_LABELS.get(value, value)}</button>' for value in values)


def _breakable(name: str) -> str:
    return "<wbr>".join(escape(part) for part in re.split(BREAK, name) if part)
