"""Every method on every forget set."""

from typing import TYPE_CHECKING

import numpy as np

from easydub_store._base.arrays import Doubles
from easydub_store.output.report.boards import title_of
from easydub_store.output.report.names import wrapped
from easydub_store.output.report.overview import Overview, overview_of
from easydub_store.output.report.plots.canvas import Size, drawing_on
from easydub_store.query.scores import Scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_METHODS = 30


def heat_map(scores: Scores, split: str = "forget", ax: "Axes | None" = None) -> "Axes":
    """The p95 of each method (the best 30) on each forget set. `split` may be "average".

    A score that `table`'s warnings discredit is grey and marked "!", and its method goes below the others.
    """
    overview = overview_of(scores, split)
    boards, rows, edges = overview.boards, overview.rows[: 1 + _MOST_METHODS], _row_edges(overview)
    middles = (edges[:-1] + edges[1:]) / 2
    title = f"p95 of KLOM, {title_of(split)}"
    if len(rows) < len(overview.rows):
        title += f"\nthe best {_MOST_METHODS} of {len(overview.rows) - 1}"
    with drawing_on(ax, heat_map_size(overview)) as ax:
        from matplotlib.patches import Rectangle

        for row, (_, tiles) in enumerate(rows):
            for column, tile in tiles.items():
                ax.add_artist(Rectangle((column, edges[row]), 1, edges[row + 1] - edges[row], facecolor=tile.paint))
                ax.text(column + 0.5, middles[row], tile.text, ha="center", va="center", color=tile.ink)
        headings = [f"set {board.forget_set}\n{board.n_models} v {board.n_oracles}" for board in boards]
        ax.set_xticks(np.arange(len(boards)) + 0.5, headings)
        ax.set_yticks(middles, [wrapped(name) for name, _ in rows], parse_math=False, usetex=False)
        ax.set(xlim=(0, len(boards)), ylim=(edges[-1], 0))
        ax.set_title(title, loc="right", fontweight="bold", fontsize="medium")
        ax.tick_params(length=0, labelsize="small", labeltop=True, labelbottom=False)
        ax.spines[:].set_visible(False)
    return ax


def heat_map_size(overview: Overview) -> Size:
    return 0.72 * len(overview.boards), float(_row_edges(overview)[-1])


def _row_edges(overview: Overview) -> Doubles:
    """In inches: a row is as tall as its name."""
    heights = [0.26 + 0.13 * wrapped(name).count("\n") for name, _ in overview.rows[: 1 + _MOST_METHODS]]
    return np.cumsum([0, *heights])
