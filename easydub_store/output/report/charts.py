"""The report's plots, each made from its contents as plain data."""

import re
from itertools import cycle, pairwise
from math import ceil, floor, log10

import numpy as np

from easydub_store._base import display
from easydub_store._base.messages import StoreError, plural
from easydub_store.metrics.floor import simulated_scores
from easydub_store.metrics.klom_numpy import CLIP, N_BINS
from easydub_store.output.paper import marked, name_of
from easydub_store.output.report.contents import DASHES, PALETTE, Contents, SplitScores
from easydub_store.output.report.spec import Chart, ChartAxis, HeatMap, Marker, Point, Series
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.query.scores import simulated_floor
from easydub_store.query.table.columns import COLUMNS, KLOM_ON, MEMORY_LEFT, Column
from easydub_store.query.table.ranking import Leaderboard, Row
from easydub_store.storage.keys import PRETRAIN

Curves = dict[str, list[tuple[float, Row]]]  # each method's rows in order, each after its place on the x axis

_KLOM_LABEL = "KLOM at 100 against 100"
_SMALL = (200, 140)
_LARGE = (290, 200)
_GREY = "#8b929c"  # of the floor and the oracles
_MARKER_MEANINGS: dict[Marker, str] = {"ring": "estimated from fewer models", "cross": "a misleading score"}
_MOST_NAMED, _LONGEST_NAMED = 12, 24  # rows and letters, beyond which points have tags in place of names
_MOST_CURVES = 7
_WIDEST_LINEAR_RATIO = 30
_SHARES = np.linspace(0, 1, 101)
_MODEL_COUNTS = (5, 7, 10, 15, 20, 30, 50, 100, 200)
_START = -1  # the place of the models that a run started from, since epoch 0 has ended one epoch
_HEAT = np.array([[255, 255, 217], [199, 233, 180], [127, 205, 187], [65, 182, 196], [29, 145, 192]])  # ColorBrewer's
_HEAT_AT = (0, 0.7, 2.9, 6.5, 11.5)  # the KLOM of each colour, up to the ceiling, with the good scores spread out


def scored_splits(board: Leaderboard) -> list[str]:
    """Return the splits on which some row has a KLOM, with the one that ranks first."""
    splits = [split for split, column in KLOM_ON.items() if _rows_with(board, column.name)]
    return sorted(splits, key=lambda split: split != board.ranking.split)


def costed_splits(board: Leaderboard) -> list[str]:
    """Return the splits on which some method, other than doing nothing, has both a KLOM and a cost."""
    costed = [row for row in _rows_with(board, "cost") if row.key.method != PRETRAIN]
    return [split for split in scored_splits(board) if any(KLOM_ON[split].name in row.figures for row in costed)]


def needs_tags(board: Leaderboard) -> bool:
    """Whether the rows are too many, or their names too long, to be named on a plot."""
    return len(board.rows) > _MOST_NAMED or any(len(row.key.method) > _LONGEST_NAMED for row in board.rows)


def scope_of(board: Leaderboard) -> str:
    """Return the part of a file's name that says which leaderboard it shows."""
    scope = "overall" if board.forget_set is None else f"set-{board.forget_set}"
    return f"{scope}-chosen" if board.is_choice else scope


def cost_chart(contents: Contents, board: Leaderboard, split: str) -> Chart:
    """Plot each row's cost against its KLOM, with the Pareto front and the floor."""
    subtitle = _split_title(split, scored_splits(board))
    column = KLOM_ON[split]
    rows = _rows_with(board, "cost", column.name)
    curves: Curves = {row.key.method: [] for row in rows}
    for row in sorted(rows, key=lambda row: row.key.order()):
        curves[row.key.method].append((row.figures["cost"].value, row))
    methods, points = _method_series(contents, board, column, curves, names_epochs=True)
    x = _cost_axis([point.x for point in points])

    guides = _pareto_front(points, x.high)
    top = max((point.y + point.error for point in points), default=1)
    if perfect := board.floor(column):
        noise = perfect.value + 2 * (perfect.error or 0)
        guides.append(Series("retraining (the floor)", _GREY, [x.low, x.high], [perfect.value] * 2, "--"))
        guides.append(Series("", _GREY, [x.low, x.high], [noise], "bars", base=perfect.value, opacity=0.2))
        top = max(top, noise)
    name = f"compute-{scope_of(board)}-{split}"
    y = ChartAxis(_KLOM_LABEL, 0, 1.12 * top)
    return Chart(name, _title(contents, board), subtitle, _LARGE, x, y, guides + methods)


def _cost_axis(costs: list[float]) -> ChartAxis:
    """Make the axis logarithmic where a linear one would put the cheap methods on 0. Doing nothing stays at 0."""
    label = "compute, relative to retraining"
    least = min((cost for cost in costs if cost > 0), default=1)
    most = max([1, *costs])
    if most <= _WIDEST_LINEAR_RATIO * least:
        return ChartAxis(label, -0.05 * most, 1.05 * most)
    decades = [10.0**power for power in range(floor(log10(least)), floor(log10(most)) + 1)]
    ticks = [(cost, f"{cost:g}") for cost in (0, *decades)]
    return ChartAxis(label, -0.25 * decades[0], 1.6 * most, ticks, linear_below=decades[0])


def _pareto_front(points: list[Point], right: float) -> list[Series]:
    """Return the steps through the points that no cheaper one beats, if there are any. A cross beats nothing."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.x, point.y)):
        if point.marker != "cross" and (not front or point.y < front[-1].y):
            front.append(point)
    xs = [x for step in pairwise([*(point.x for point in front), right]) for x in step]
    ys = [y for point in front for y in (point.y, point.y)]
    return [Series("Pareto front", _GREY, xs, ys)] if front else []


def memory_charts(contents: Contents, board: Leaderboard) -> list[Chart]:
    """Plot the memory left after each epoch of the relearning runs, or else of any methods with several epochs."""
    rows = {row.pair.unlearned.key: row for row in _rows_with(board, MEMORY_LEFT)}
    curves: Curves = {}
    relearning = set()
    for key in sorted(rows, key=lambda key: key.order()):
        if key.epoch is not None:
            parent = contents.catalog.parent(key)
            curve = curves.setdefault(key.method, [(_START, rows[parent])] if parent in rows else [])
            curve.append((key.epoch, rows[key]))
            if parent and parent.forget_set == board.forget_set:
                relearning.add(key.method)
    shown = relearning or {method for method in curves if board.n_epochs[method] > 1}
    if not (curves := {method: curve for method, curve in curves.items() if method in shown}):
        return []
    methods, points = _method_series(contents, board, COLUMNS[MEMORY_LEFT], curves, names_epochs=False)

    epochs = range(int(min(point.x for point in points)), int(max(point.x for point in points)) + 1)
    ticks = [(float(epoch), "start" if epoch == _START else str(epoch)) for epoch in epochs[:: ceil(len(epochs) / 10)]]
    x = ChartAxis("epoch", epochs[0] - len(epochs) / 20, epochs[-1] + len(epochs) / 20, ticks)
    low = min(0, *(point.y - point.error for point in points))
    high = max(1, *(point.y + point.error for point in points))
    y = ChartAxis("memory left", low - (high - low) / 10, high + (high - low) / 10)
    untouched = Series("doing nothing", _GREY, [x.low, x.high], [1, 1], "-.")
    retrained = Series("retraining", _GREY, [x.low, x.high], [0, 0], "--")
    name = f"memory-{scope_of(board)}"
    subtitle = "relearning after unlearning" if relearning else "each method's epochs"
    return [Chart(name, _title(contents, board), subtitle, _LARGE, x, y, [untouched, retrained, *methods])]


def _method_series(
    contents: Contents, board: Leaderboard, column: Column, curves: Curves, names_epochs: bool
) -> tuple[list[Series], list[Point]]:
    """Make a dotted line of each method's points, after the markers' legend. Its last point has its name or tag."""
    lines = []
    is_tagged = needs_tags(board)
    for method, curve in curves.items():
        _, colour, tag = contents.looks[method]
        name = "do nothing" if method == PRETRAIN else display.cell(method)
        points = [_point(x, row, board, column) for x, row in curve]
        points[-1].label = tag if is_tagged and method != PRETRAIN else name
        if names_epochs and len(curve) > 1:
            for point, (_, row) in zip(points, curve, strict=True):
                in_words = f"{name}, epoch " if point.label else "epoch "
                point.label = f"{tag if is_tagged else in_words}{row.key.epoch}"
        if is_tagged:
            name = f"{tag}: {name}"
        if warned := [row for _, row in curve if row.warnings and row.key.method == method]:
            is_ring_hidden = warned[-1].is_misleading(column) and warned[-1].figures[column.name].is_estimate
            name += f" ({'estimated; ' if is_ring_hidden else ''}{warned[-1].warnings})"
        xs = [point.x for point in points]
        ys = [point.y for point in points]
        lines.append(Series(name, colour, xs, ys, ":", points=points, marker=points[-1].marker))
    points = [point for line in lines for point in line.points]
    used = {point.marker for point in points}
    legend = [Series(meaning, _GREY, marker=marker) for marker, meaning in _MARKER_MEANINGS.items() if marker in used]
    return legend + lines, points


def _point(x: float, row: Row, board: Leaderboard, column: Column) -> Point:
    figure = row.figures[column.name]
    marker: Marker = "ring" if figure.is_estimate else "dot"
    if row.is_misleading(column):
        marker = "cross"
    value = marked(row, column) + (f" ± {figure.error:.2f}" if figure.error else "")
    return Point(x, figure.value, f"{_with_warnings(row, board)}: {value}", figure.error or 0, marker)


def distribution_chart(contents: Contents, board: Leaderboard, split: str) -> Chart:
    """Plot the share of samples up to each KLOM, for the best families, doing nothing and a perfect method."""
    subtitle = _split_title(split, contents.splits(board))
    request = contents.request
    best: dict[str, tuple[Row, SplitScores]] = {}
    for row, scores in contents.at_equal_counts(board, split):
        if len(best) < _MOST_CURVES or row.key.method == PRETRAIN:
            best.setdefault(row.family, (row, scores))
    _, first = next(iter(best.values()))

    if request.per == SEQUENCE or request.floor == "oracles":
        name = f"the floor's p95 ({'measured' if request.floor == 'oracles' else 'simulated'})"
        series = [Series(name, _GREY, [first.floor_p95] * 2, [0, 1], "--")]
    else:
        perfect = np.quantile(simulated_scores(*first.pair.sizes, request.variant), _SHARES.clip(0, 0.999))
        series = [Series("floor (simulated)", _GREY, perfect.tolist(), _SHARES.tolist(), "--")]
    for row, scores in best.values():
        name = _with_warnings(row, board)
        look = contents.looks[row.key.method]
        series.append(Series(name, look.colour, scores.quantiles(_SHARES).tolist(), _SHARES.tolist(), look.dashes))
    x = ChartAxis(f"raw KLOM of a {request.per}", 0, 1.04 * max(each.x[-1] for each in series))
    y = ChartAxis(f"share of {request.per}s up to it", 0, 1.02)
    name = f"distribution-{scope_of(board)}-{split}"
    subtitle = f"{subtitle}, {_counts(*first.pair.sizes)}"
    return Chart(name, _title(contents, board), subtitle, _SMALL, x, y, series)


def worst_charts(contents: Contents, row: Row, split: str) -> list[Chart]:
    """Plot the margins on the samples where the row is furthest from the oracles."""
    ids, kloms, flags = zip(*contents.scored(row.pair)[split].worst(), strict=True)
    measure = "raw KLOM"
    if contents.request.per == SEQUENCE:
        measure = "the sequence's mean KLOM"
        ids = tuple(contents.worst_of_sequence(row.pair, split, sequence_id) for sequence_id in ids)
    charts = histogram_charts(contents, row, list(ids))
    for chart, klom, is_flagged in zip(charts, kloms, flags, strict=True):
        chart.subtitle += f", {measure} {klom:.2f}" + (", flagged" if is_flagged else "")
    return charts


def histogram_charts(contents: Contents, row: Row, sample_ids: list[int]) -> list[Chart]:
    """Plot the row's and the oracles' margins on some samples of one split, in KLOM's own bins."""
    board = contents.board(row.key.forget_set)
    ids = np.array(sample_ids)
    look = contents.looks[row.key.method]
    ours, theirs = (np.clip(side, -CLIP, CLIP).astype(float) for side in contents.margins(row.pair, ids))
    # The tag tells apart names that differ only in what a file's name cannot hold.
    stem = re.sub(r"[\W_]+", "-", f"margins-{scope_of(board)}-{look.tag}-{row.key.method[:40]}").strip("-")
    stem += "" if row.key.epoch is None else f"-epoch-{row.key.epoch}"
    title = _title(contents, board)
    charts = []
    for k, sample_name in enumerate(contents.sample_names(ids)):
        sides = [("oracles", _GREY, theirs[:, k]), (_with_warnings(row, board), look.colour, ours[:, k])]
        edges = np.histogram_bin_edges(np.concatenate([ours[:, k], theirs[:, k]]), N_BINS)
        ends = edges[[0, -1]].tolist()
        series = []
        for name, colour, margins in sides:
            shares = np.histogram(margins, edges)[0] / len(margins)
            series.append(Series(name, colour, ends, shares.tolist(), "bars", opacity=0.7))
        x = ChartAxis("margin", *ends)
        y = ChartAxis("share of models", 0, 1.05 * max(max(each.y) for each in series))
        charts.append(Chart(f"{stem}-sample-{ids[k]}", title, sample_name, _SMALL, x, y, series))
    return charts


def floor_charts(contents: Contents) -> list[Chart]:
    """Plot what a perfect method scores with each number of models, against as many oracles and against those used."""
    if not (pairs := [row.pair for board in contents.boards for row in board.rivals if row.n_oracles]):
        return []
    used = sorted({pair.sizes for pair in pairs})
    counts = sorted({*_MODEL_COUNTS, *(n_models for n_models, _ in used)})
    *_, scores = contents.scored(pairs[0]).values()  # a sequence's floor depends on the lengths in its split
    summary = scores.results.summary(scores.job, scores.split)

    def floor_at(n_models: int, n_oracles: int) -> float:
        return simulated_floor(summary, (n_models, n_oracles), contents.request).p95

    series = [Series("against as many oracles", _GREY, list(counts), [floor_at(n, n) for n in counts])]
    others = sorted({n_oracles for n_models, n_oracles in used if n_oracles != n_models})
    for n_oracles, dashes in zip(others, cycle(DASHES[1:])):
        heights = [floor_at(n, n_oracles) for n in counts]
        series.append(Series(f"against {plural(n_oracles, 'oracle')}", _GREY, list(counts), heights, dashes))
    points = [Point(sizes[0], floor_at(*sizes), _counts(*sizes)) for sizes in used]
    series.append(Series("these scores", PALETTE[0], points=points, marker="dot"))
    ticks = [(float(n), str(n)) for n in (1, 2, 5, 10, 20, 50, 100, 200) if n >= counts[0]]
    x = ChartAxis("number of its models", 0.9 * counts[0], 1.1 * counts[-1], ticks, linear_below=0.5)
    y = ChartAxis("raw KLOM", 0, 1.08 * max(height for each in series for height in each.y))
    return [Chart("floor-against-models", "What a perfect method scores", "simulated", _SMALL, x, y, series)]


def heat_map(contents: Contents, overall: Leaderboard, split: str) -> HeatMap:
    """Give each row of `overall`, in its order, its KLOM on each forget set."""
    notes = [_split_title(split, scored_splits(overall))]
    rows = []
    by_set = [{row.key_over_sets: row for row in board.rows} for board in contents.boards]
    for row in overall.rows:
        tiles = [_tile(on_set.get(row.key_over_sets), KLOM_ON[split]) for on_set in by_set]
        if any(text for text, _ in tiles):
            rows.append((name_of(row, overall), tiles))
    texts = "".join(text for _, tiles in rows for text, _ in tiles)
    notes += [meaning for meaning in ("≈ is estimated", "† is misleading") if meaning[0] in texts]
    if overall.is_choice:
        notes.append("from all their models")
    name = "heat-map-chosen" if overall.is_choice else "heat-map"
    return HeatMap(name, _KLOM_LABEL, "; ".join(notes), [f"set {board.forget_set}" for board in contents.boards], rows)


def _tile(row: Row | None, column: Column) -> tuple[str, str]:
    if row is None or column.name not in row.figures:
        return "", "none"
    channels = (round(np.interp(row.figures[column.name].value, _HEAT_AT, channel)) for channel in _HEAT.T)
    return marked(row, column), "#d5d8dc" if row.is_misleading(column) else f"#{bytes(channels).hex()}"


def _rows_with(board: Leaderboard, *names: str) -> list[Row]:
    return [row for row in board.rivals if all(name in row.figures for name in names)]


def _with_warnings(row: Row, board: Leaderboard) -> str:
    return f"{name_of(row, board)} ({row.warnings})" if row.warnings else name_of(row, board)


def _title(contents: Contents, board: Leaderboard) -> str:
    if board.forget_set is None:
        return f"Mean over {board.n_forget_sets} forget sets"
    description = contents.catalog.forget_set(board.forget_set).description
    return f"Forget set {board.forget_set}" + (f": {description}" if description else "")


def _split_title(split: str, held: list[str]) -> str:
    if split not in held:
        raise StoreError(f"These scores have no {split!r} split to plot. They have: {', '.join(held) or 'none'}.")
    return "average of the splits" if split == "average" else f"{split} split"


def _counts(n_models: int, n_oracles: int) -> str:
    return f"{plural(n_models, 'model')} against {plural(n_oracles, 'oracle')}"
