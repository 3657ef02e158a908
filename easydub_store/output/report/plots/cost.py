"""Compute against KLOM."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from easydub_store.output.report.boards import Board, Entrant, board_of, title_of
from easydub_store.output.report.looks import GREY
from easydub_store.output.report.plots.canvas import Size, Style, add_legend, drawing_on, label
from easydub_store.output.report.plots.tags import add_tags
from easydub_store.query.scores import Scores
from easydub_store.storage.keys import PRETRAIN

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

SIZE: Size = (3.9, 2.7)
_WIDEST_LINEAR_RATIO = 30
_LEAST_WRITTEN_OUT = 1e-4  # longer decimals would run into each other
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class _Point(NamedTuple):
    cost: float
    p95: float
    entry: Entrant


def compute_against_klom(scores: Scores, forget_set: int, split: str = "forget", ax: "Axes | None" = None) -> "Axes":
    """Each method that has a cost, with its standard error, the Pareto front and the floor.

    `split` may be "average". A score that `table`'s warnings discredit is a cross, and is kept off the front.
    """
    board = board_of(scores, forget_set, split)
    points = [_Point(e.cost, e.p95(split), e) for e in board.entries_on(split) if e.cost is not None]
    points.sort(key=lambda point: (point.cost, point.p95))
    with drawing_on(ax, SIZE) as ax:
        label(ax, f"{title_of(split)}\n{board.counts}", "compute, relative to retraining", "p95 of KLOM")
        _scale_costs(ax, [point.cost for point in points])
        top = max([board.floor(split, "floor_high"), *(p.p95 + p.entry.error(split) for p in points)])
        ax.set_ylim(0, 1.08 * top)
        guides = [*_draw_front(ax, points, split), _draw_floor(ax, board, split)]
        add_legend(ax, guides + _draw_methods(ax, points, split))
    return ax


def _scale_costs(ax: "Axes", costs: list[float]) -> None:
    """Logarithmic where a linear axis would put the cheap methods on 0. Doing nothing stays at 0."""
    least, most = min((cost for cost in costs if cost > 0), default=1), max([1, *costs])
    if most <= _WIDEST_LINEAR_RATIO * least:
        ax.set_xlim(-0.04 * most, 1.05 * most)
        return
    first_decade = 10 ** np.floor(np.log10(least))
    ax.set_xscale("symlog", linthresh=first_decade, linscale=0.9)
    ax.set_xlim(-0.2 * first_decade, 1.4 * most)
    ax.xaxis.set_major_formatter("{x:g}" if first_decade >= _LEAST_WRITTEN_OUT else _as_a_power)
    ax.minorticks_off()


def _as_a_power(cost: float, _position: float) -> str:
    """In plain text, since matplotlib's mathematics is turned off for the names' sake."""
    return "10" + str(round(np.log10(cost))).translate(_RAISED) if cost > 0 else "0"


def _draw_front(ax: "Axes", points: list[_Point], split: str) -> "list[Artist]":
    front: list[_Point] = []
    for point in points:
        if not point.entry.is_misleading(split) and (not front or point.p95 < front[-1].p95):
            front.append(point)
    if not front:
        return []
    costs = [*(point.cost for point in front), ax.get_xlim()[1]]
    heights = [*(point.p95 for point in front), front[-1].p95]
    return list(ax.step(costs, heights, where="post", color=GREY, linewidth=1, label="Pareto front"))


def _draw_floor(ax: "Axes", board: Board, split: str) -> "Artist":
    ax.axhspan(board.floor(split), board.floor(split, "floor_high"), color=GREY, alpha=0.2, linewidth=0)
    return ax.axhline(board.floor(split), color=GREY, linestyle="--", linewidth=1, label="floor")


def _draw_methods(ax: "Axes", points: list[_Point], split: str) -> "list[Artist]":
    """One line for each method, through its epochs."""
    methods: dict[str, list[_Point]] = {}
    for point in sorted(points, key=lambda each: each.entry.key.order()):
        methods.setdefault(point.entry.key.method, []).append(point)
    needs_tags = not all(point.entry.look.is_distinct for point in points)
    lines: list[Artist] = []
    for method, own in methods.items():
        colour, tag = own[0].entry.look
        costs, heights = np.array([(point.cost, point.p95) for point in own]).T
        errors = np.array([point.entry.error(split) for point in own])
        is_warned = np.array([point.entry.is_misleading(split) for point in own])
        style: Style = {"color": colour, "markersize": 4 if needs_tags else 5, "linewidth": 1, "gid": f"tag-{tag}"}
        name = own[0].entry.name if method == PRETRAIN else method
        name = f"{tag}: {name}" if needs_tags else name
        ax.vlines(costs, heights - errors, heights + errors, color=colour, linewidth=0.8, gid=f"tag-{tag}")
        marker, marked = ("x", is_warned) if is_warned.all() else ("o", ~is_warned)
        lines += ax.plot(costs, heights, f"{marker}:", markevery=marked.tolist(), clip_on=False, label=name, **style)
        if is_warned.any() and not is_warned.all():
            ax.plot(costs[is_warned], heights[is_warned], "x", clip_on=False, **style)
    if needs_tags:
        add_tags(ax, [((own[-1].cost, own[-1].p95), own[-1].entry.look) for own in methods.values()])
    return lines
