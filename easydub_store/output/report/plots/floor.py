"""The floor against the number of models."""

from itertools import cycle
from typing import TYPE_CHECKING

from easydub_store.output.report.boards import Board, boards_of
from easydub_store.output.report.looks import GREY
from easydub_store.output.report.plots.canvas import PANEL, add_legend, drawing_on, label
from easydub_store.query import floors
from easydub_store.query.scores import Scores

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_COUNTS = (5, 7, 10, 15, 20, 30, 50, 100, 200)
_TICKS = (5, 10, 20, 50, 100, 200)


def floor_against_models(scores: Scores, ax: "Axes | None" = None) -> "Axes":
    """What a perfect method scores with each number of models, and where these scores stand.

    One curve has as many oracles as models. Where these scores have another number of oracles, it gets a curve too.
    """
    boards = boards_of(scores)
    counts = sorted({*_COUNTS, *(board.n_models for board in boards)})
    with drawing_on(ax, PANEL) as ax:
        label(ax, "a perfect method", "number of its models", "p95 of KLOM")
        heights = [_floor(boards[0], n, n) for n in counts]
        shown: list[Artist] = [*ax.plot(counts, heights, color=GREY, label="against as many oracles")]
        oracle_counts = sorted({board.n_oracles for board in boards if board.n_oracles != board.n_models})
        for n_oracles, dashes in zip(oracle_counts, cycle(("--", "-.", ":"))):
            heights = [_floor(boards[0], n, n_oracles) for n in counts]
            shown += ax.plot(counts, heights, color=GREY, linestyle=dashes, label=f"against {n_oracles} oracles")
        used = [(board.n_models, board.floor(board.ranked_split)) for board in boards]
        shown += ax.plot(*zip(*used, strict=True), "o", color=ax.xaxis.label.get_color(), label="these scores")
        ax.set(xscale="log", ylim=(0, None))
        ax.set_xticks(_TICKS, list(map(str, _TICKS)))
        ax.minorticks_off()
        add_legend(ax, shown)
    return ax


def _floor(board: Board, n_models: int, n_oracles: int) -> float:
    """For units like those of the board's last split, since the floor of a sequence depends on its length."""
    split = board.splits[-1]
    entry = board.entries_on(split)[0]
    sheet, variant = entry.scoring.sheet, entry.scoring.request.variant
    return floors.normal(sheet, entry.job, split, (n_models, n_oracles), variant).p95
