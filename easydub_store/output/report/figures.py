"""Which plots a report has, drawn as inline SVG for the page or saved as files for a paper."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from easydub_store._base.extras import require
from easydub_store.output.report.boards import Board, boards_of, main_boards
from easydub_store.output.report.overview import overview_of
from easydub_store.output.report.plots import cost
from easydub_store.output.report.plots.canvas import PANEL, Size, blank_axes, fit_figure_around
from easydub_store.output.report.plots.floor import floor_against_models
from easydub_store.output.report.plots.heat_map import heat_map, heat_map_size
from easydub_store.output.report.plots.samples import distribution, margin_histograms
from easydub_store.output.report.split_scores import worst_in
from easydub_store.query.scores import Scores
from easydub_store.storage.keys import PRETRAIN, SPLITS
from easydub_store.storage.result_files import output_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

INK = "#010101"  # stands for the page's text colour, so that a plot follows light and dark
_PAGE_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "easydub-store",
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


class Drawing(NamedTuple):
    """A figure without its legend, which the page lays out for itself."""

    svg: str
    inches_wide: float
    legend: "list[Line2D]"


class Figure(NamedTuple):
    name: str
    size: Size
    draw: Callable[..., Any]

    def save(self, folder: Path, kind: str) -> None:
        with self._drawn({}) as ax, output_file(folder / f"{self.name}.{kind}") as path:
            fit_figure_around(ax)
            ax.figure.figure.savefig(path, format=kind, dpi=200)

    def for_the_page(self) -> Drawing:
        file, handles = io.StringIO(), []
        with self._drawn(_PAGE_STYLE) as ax:
            if legend := ax.get_legend():
                handles = legend.get_lines()
                legend.remove()
            fit_figure_around(ax)
            ax.figure.figure.savefig(file, format="svg", transparent=True, metadata=_NO_METADATA)
        svg = file.getvalue().partition("<svg")[2].replace(f": {INK}", ": currentColor")
        svg = re.sub(r' (width|height)="[^"]*"', "", svg, count=2).replace('<g id="tag-', '<g data-tag="')
        svg = re.sub(r'<g id="[^"]*"', "<g", svg)
        opening = f'<svg role="img" aria-label="{self.name.replace("-", " ")}"'
        return Drawing(opening + svg, ax.figure.figure.get_figwidth(), handles)

    @contextmanager
    def _drawn(self, style: dict[str, Any]) -> Iterator["Axes"]:
        with require("matplotlib", "plot").rc_context({"font.size": 9, **style}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            ax = blank_axes(require("matplotlib.figure", "plot").Figure(layout="none"), self.size)
            yield self.draw(ax=ax)


def heat_map_figure(scores: Scores) -> Figure:
    split = boards_of(scores)[0].ranked_split
    return Figure("heat-map", heat_map_size(overview_of(scores, split)), partial(heat_map, scores, split))


def floor_figure(scores: Scores) -> Figure:
    return Figure("floor-against-models", PANEL, partial(floor_against_models, scores))


def cost_figure(scores: Scores, board: Board, split: str) -> Figure:
    draw = partial(cost.compute_against_klom, scores, board.forget_set, split)
    return Figure(f"compute-set-{board.forget_set}-{split}", cost.SIZE, draw)


def distribution_figures(scores: Scores, board: Board) -> list[Figure]:
    number, splits = board.forget_set, [split for split in board.splits if split in SPLITS]
    return [Figure(f"distribution-set-{number}-{s}", PANEL, partial(distribution, scores, number, s)) for s in splits]


def all_figures(scores: Scores) -> Iterator[Figure]:
    yield from (heat_map_figure(scores), floor_figure(scores))
    for board in main_boards(boards_of(scores)).values():
        yield from (cost_figure(scores, board, split) for split in board.splits)
        yield from distribution_figures(scores, board)
        yield from _worst_figures(scores, board)


def _worst_figures(scores: Scores, board: Board) -> Iterator[Figure]:
    """The worst samples of a method on the floor are only noise, so these are of the best that is not."""
    split = "forget" if "forget" in board.splits else board.splits[-1]
    ranked = board.entries_on(split)
    failing = [entry for entry in ranked if not entry.is_within_noise(split)]
    entry = min(failing, key=lambda each: each.key.method == PRETRAIN, default=ranked[0])
    for sample_id, _, _ in worst_in(entry, split):
        draw = partial(margin_histograms, scores, board.forget_set, sample_id, entry.key.method, entry.key.epoch)
        yield Figure(f"margins-set-{board.forget_set}-sample-{sample_id}", PANEL, draw)
