"""Which plots a report has, drawn as inline SVG for the page or saved as files for a paper."""

import io
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.extras import require
from easydub_store.output.report import plots
from easydub_store.output.report.leaderboard import Board, Entry, main_boards, per_sample
from easydub_store.query.scores import Scores, scoring_of
from easydub_store.storage.keys import PRETRAIN
from easydub_store.storage.result_files import output_file

_INK = "#010101"  # stands for the page's text colour, so that a plot follows light and dark
_PAGE_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "easydub-store",
    "font.size": 9,
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_N_WORST = 3


class Figure(NamedTuple):
    name: str
    size: tuple[float, float]
    draw: Callable[..., Any]

    def save(self, folder: Path, kind: str) -> None:
        with output_file(folder / f"{self.name}.{kind}") as path:
            self._render(path, {"font.size": 9}, format=kind, dpi=200)

    def as_svg(self) -> str:
        file = io.StringIO()
        self._render(file, _PAGE_STYLE, format="svg", transparent=True, metadata=_NO_METADATA)
        svg = file.getvalue().partition("<svg")[2].replace(f": {_INK}", ": currentColor")
        svg = re.sub(r'<g id="[^"]*"', "<g", re.sub(r' (width|height)="[^"]*"', "", svg, count=2))
        label, width = self.name.replace("-", " "), round(104 * self.size[0])
        return f'<svg role="img" aria-label="{label}" style="max-width:{round(1.2 * width)}px"{svg}'

    def _render(self, target: Any, style: dict[str, Any], **options: Any) -> None:
        with require("matplotlib", "plot").rc_context(style), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = require("matplotlib.figure", "plot").Figure(self.size, layout="constrained")
            self.draw(ax=figure.add_subplot())
            figure.savefig(target, **options)


class SetFigures(NamedTuple):
    compute: list[Figure]
    distributions: list[Figure]
    worst: list[Figure]
    worst_of: Entry


def overview_figures(scores: Scores, boards: list[Board]) -> tuple[Figure, Figure]:
    main = list(main_boards(boards).values())
    n_rows = 1 + min(30, len({entry.name for board in main for entry in board.entries}))
    size = (max(3.3, 1.9 + 0.55 * len(main)), 1.0 + 0.27 * n_rows)
    heat_map = Figure("heat-map", size, partial(plots.heat_map, scores, main[0].main_split))
    return heat_map, Figure("floor-against-models", (3.3, 2.9), partial(plots.floor_against_models, scores))


def figures_of_set(scores: Scores, board: Board) -> SetFigures:
    number, split = board.forget_set, board.main_split

    def by_split(name: str, plot: Callable[..., Any]) -> list[Figure]:
        return [Figure(f"{name}-set-{number}-{s}", (3.3, 3.2), partial(plot, scores, number, s)) for s in board.splits]

    # The worst samples of a method on the floor are only noise, so take the best that is not.
    ranked = [entry for entry in board.entries if split in entry.rows]
    failing = [entry for entry in ranked if not entry.is_within_noise(split)]
    entry = min(failing, key=lambda each: each.key.method == PRETRAIN, default=ranked[0])
    worst_first = np.argsort(-per_sample(scores, entry, split), kind="stable")
    worst = scoring_of(scores).catalog.sample_ids(split, number)[worst_first[:_N_WORST]]
    draw = partial(plots.margin_histograms, scores, number, method=entry.key.method, epoch=entry.key.epoch)
    histograms = [Figure(f"margins-set-{number}-sample-{k}", (3.3, 2.4), partial(draw, k)) for k in worst.tolist()]
    compute = by_split("compute", plots.compute_against_klom)
    return SetFigures(compute, by_split("distribution", plots.distribution), histograms, entry)
