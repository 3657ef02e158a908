"""The report's plots. Each takes `Scores` and an optional matplotlib `ax`, and returns the axes.

Where a forget set has scores at several model counts, a plot shows the commonest and names it.
"""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from easydub_store._base.errors import StoreError
from easydub_store._base.extras import require
from easydub_store._base.wording import some
from easydub_store.metrics.floor import normal_floor, simulated_scores
from easydub_store.output.report.leaderboard import Board, boards_of, main_boards, per_sample
from easydub_store.query.scores import Scores, scoring_of
from easydub_store.storage.keys import PRETRAIN

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_COLOURS = ("#2a7de1", "#e8710a", "#1a9e77", "#c2479c", "#8a63d2", "#b59a00", "#d9453d")  # legible on white and black
_GREY = "#8b929c"
_CEILING = 11.52
_MOST_CURVES, _MOST_ROWS = 5, 30


def _names_as_text(plot: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @wraps(plot)
    def wrapped(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with require("matplotlib", "plot").rc_context({"text.parse_math": False, "text.usetex": False}):
            return plot(*arguments, **options)

    return wrapped


@_names_as_text
def heat_map(scores: Scores, split: str = "forget", ax: "Axes | None" = None) -> "Axes":
    """The p95 of each method (the best 30) on each forget set."""
    boards = [board for board in main_boards(boards_of(scores)).values() if split in board.splits]
    if not boards:
        raise StoreError(f"These scores have no {split!r} split.")
    cells = {(e.name, k): e.p95(split) for k, board in enumerate(boards) for e in board.entries if split in e.rows}
    grid = {name: [cells.get((name, k), np.nan) for k in range(len(boards))] for name, _ in cells}
    names = sorted(grid, key=lambda name: np.nanmean(np.array(grid[name])))[:_MOST_ROWS]
    values = np.array([[board.floor(split) for board in boards], *(grid[name] for name in names)], float)
    ax = _axes(ax, f"p95 of KLOM, {split} split", "forget set, and models a side", "")
    ax.pcolormesh(values, cmap="YlGnBu", vmin=0, vmax=_CEILING)
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            ink = "white" if value > 6 else "#1b1f24"
            ax.text(column + 0.5, row + 0.5, f"{value:.2f}", ha="center", va="center", color=ink)
    ax.set_xticks(np.arange(len(boards)) + 0.5, [f"{board.forget_set}\nn={board.n_models}" for board in boards])
    ax.set_yticks(np.arange(len(values)) + 0.5, ["floor", *map(_short, names)])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.invert_yaxis()
    return ax


@_names_as_text
def compute_against_klom(scores: Scores, forget_set: int, split: str = "forget", ax: "Axes | None" = None) -> "Axes":
    """Each method that has a cost, with the Pareto front and the floor."""
    board, colours = _board(scores, forget_set, split), _colours(scores)
    ax = _axes(ax, f"{split} split, {board.n_models} models", "compute, relative to retraining", "p95 of KLOM")
    points = sorted(
        (e.cost, e.rows[split]["p95"], e.key.method) for e in board.entries if e.cost is not None and split in e.rows
    )
    ax.axhspan(board.floor(split), board.floor(split, "floor_high"), color=_GREY, alpha=0.2, linewidth=0)
    shown: dict[str, Any] = {}
    front = [point for k, point in enumerate(points) if all(point[1] < earlier[1] for earlier in points[:k])]
    right = 1.05 * max([1, *(cost for cost, _, _ in points)])
    if front:
        costs, heights, _ = zip(*front, *[(right, *front[-1][1:])], strict=True)
        [shown["Pareto front"]] = ax.step(costs, heights, where="post", color=_GREY, linewidth=1)
    shown["floor"] = ax.axhline(board.floor(split), color=_GREY, linestyle="--", linewidth=1)
    # With too many methods to name, those on the front come first.
    methods = list(dict.fromkeys([method for _, _, method in front + points]))
    methods = [method for method in colours if method in methods] or methods
    for number, method in enumerate(methods):
        costs, heights, _ = zip(*(point for point in points if point[2] == method), strict=True)
        is_named = number < len(_COLOURS)
        colour = colours.get(method, _COLOURS[number % len(_COLOURS)]) if is_named else _GREY
        [line] = ax.plot(costs, heights, "o:", color=colour, ms=5 if is_named else 2, linewidth=1, clip_on=False)
        if is_named:
            shown[_short(method)] = line
    top = max([board.floor(split, "floor_high"), *(p95 for _, p95, _ in points)])
    ax.set(xlim=(-0.03 * right, right), ylim=(0, 1.08 * top))
    _legend(ax, shown)
    return ax


@_names_as_text
def distribution(scores: Scores, forget_set: int, split: str = "forget", ax: "Axes | None" = None) -> "Axes":
    """The share of samples at or under each KLOM, for the best methods, pretrain and a perfect method."""
    board, colours = _board(scores, forget_set, split), _colours(scores)
    ax = _axes(ax, f"{split} split, {board.n_models} models", "KLOM of a sample", "share of samples at or under it")
    best = {entry.key.method: entry for entry in board.entries[::-1] if split in entry.rows}
    chosen = [e for e in board.entries if best.get(e.key.method) is e]
    chosen = chosen[:_MOST_CURVES] + [entry for entry in chosen[_MOST_CURVES:] if entry.key.method == PRETRAIN]
    shares, variant = np.linspace(0, 1, 201), scores.summary["variant"][0].as_py()
    perfect = np.quantile(simulated_scores(board.n_models, board.n_oracles, variant), np.minimum(shares, 0.999))
    shown = {"floor": ax.plot(perfect, shares, "--", color=_GREY, linewidth=1)[0]}
    for number, entry in enumerate(chosen):
        colour = colours.get(entry.key.method, _COLOURS[number])
        quantiles = np.quantile(per_sample(scores, entry, split), shares)
        [shown[_short(entry.name)]] = ax.plot(quantiles, shares, color=colour)
    ax.set(xlim=(0, None), ylim=(0, 1.02))
    _legend(ax, shown)
    return ax


@_names_as_text
def margin_histograms(
    scores: Scores,
    forget_set: int,
    sample_id: int,
    method: str = PRETRAIN,
    epoch: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """One sample's margins under a method and under the oracles, in KLOM's own 20 bins."""
    catalog = scoring_of(scores).catalog
    key, rows = catalog.find(method, forget_set, epoch), scores.summary.to_pylist()
    row = next((r for r in rows if (r["method"], r["forget_set"], r["epoch"]) == (method, forget_set, key.epoch)), None)
    if row is None or sample_id not in catalog.held_sample_ids(key):
        raise StoreError(f"These scores have no sample {sample_id} for {key}.")
    copy_of = forget_set if sample_id in catalog.forget_indices(forget_set) else None
    oracles = catalog.oracles(forget_set)
    sides = [
        (key, catalog.model_ids(key)[: row["n_models"]]),
        (oracles, catalog.model_ids(oracles, origin=scoring_of(scores).request.origin)[: row["n_oracles"]]),
    ]
    margins = [
        np.clip(catalog.read(each, "margins", ids, np.array([sample_id]), copy_of)[:, 0], -100, 100)
        for each, ids in sides
    ]
    [sample] = catalog.table("samples").slice(sample_id, 1).to_pylist()
    label = sample["class_name"] or (None if sample["label"] is None else f"class {sample['label']}")
    ax = _axes(ax, f"sample {sample_id}: {label}" if label else f"sample {sample_id}", "margin", "models")
    bins = np.histogram_bin_edges(np.concatenate(margins).astype(float), 20)
    colours = _colours(scores).get(method, _COLOURS[0]), _GREY
    bars = [
        ax.stairs(np.histogram(values, bins)[0], bins, fill=True, color=colour, alpha=0.7)
        for values, colour in zip(margins, colours, strict=True)
    ]
    ax.locator_params(axis="y", integer=True, nbins=4)
    _legend(ax, dict(zip((_short(method), "oracles"), bars, strict=True)))
    return ax


@_names_as_text
def floor_against_models(scores: Scores, ax: "Axes | None" = None) -> "Axes":
    """What a perfect method scores with equally many models on each side, and where these scores stand."""
    ax = _axes(ax, "a perfect method", "models a side", "p95 of KLOM")
    variant, boards = scores.summary["variant"][0].as_py(), boards_of(scores)
    counts = sorted({5, 7, 10, 15, 20, 30, 50, 70, 100, 150, 200, 300, 500, *(board.n_models for board in boards)})
    [curve] = ax.plot(counts, [normal_floor(n, n, variant, 1).p95 for n in counts], color=_GREY)
    floors = [board.floor(board.main_split) for board in boards]
    [used] = ax.plot([board.n_models for board in boards], floors, "o", color=_COLOURS[0])
    ax.set(xscale="log", ylim=(0, None))
    ax.set_xticks([5, 10, 20, 50, 100, 200, 500], ["5", "10", "20", "50", "100", "200", "500"])
    ax.minorticks_off()
    _legend(ax, {"simulated": curve, "these scores": used})
    return ax


def _board(scores: Scores, forget_set: int, split: str) -> Board:
    boards = main_boards(boards_of(scores))
    if forget_set not in boards or split not in boards[forget_set].splits:
        raise StoreError(
            f"These scores have no {split!r} split of forget set {forget_set}. Their sets are: {some(boards)}."
        )
    return boards[forget_set]


def _colours(scores: Scores) -> dict[str, str]:
    """One colour for each method in every plot, where there are few enough."""
    methods = scores.summary["method"].unique().to_pylist()
    return dict(zip(methods, _COLOURS, strict=False)) if len(methods) <= len(_COLOURS) else {}


def _axes(ax: "Axes | None", title: str, xlabel: str, ylabel: str) -> "Axes":
    axes: Axes = ax or require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.set_title(title, loc="left", fontweight="bold", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _legend(ax: "Axes", shown: dict[str, Any]) -> None:
    """Under the axes, where it hides no data."""
    from matplotlib.transforms import offset_copy

    below = offset_copy(ax.transAxes, ax.figure.figure, y=-38, units="points")
    place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": below, "borderaxespad": 0, "borderpad": 0}
    look = {"ncols": 2, "frameon": False, "fontsize": "small", "handlelength": 1.5, "columnspacing": 1}
    ax.legend(list(shown.values()), list(shown), **place, **look)


def _short(name: str) -> str:
    return name if len(name) <= 26 else f"{name[:12]}…{name[-13:]}"
