"""KLOM sample by sample, and the margins behind one sample's."""

from typing import TYPE_CHECKING

import numpy as np

from easydub_store._base.errors import StoreError
from easydub_store.metrics.floor import simulated_scores
from easydub_store.output.report.boards import Board, Entrant, board_of, boards_of, title_of
from easydub_store.output.report.histograms import histograms_of
from easydub_store.output.report.looks import GREY
from easydub_store.output.report.plots.canvas import PANEL, add_legend, drawing_on, label
from easydub_store.output.report.split_scores import quantiles
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.query.request import Request
from easydub_store.query.scores import Scores, workings_of
from easydub_store.storage.keys import PRETRAIN, SPLITS

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_SHARES = np.linspace(0, 1, 201)
_DASHES = ("-", "-.", ":", "--")


def distribution(scores: Scores, forget_set: int, split: str = "forget", ax: "Axes | None" = None) -> "Axes":
    """The share of samples at or under each KLOM, for the best methods, pretrain and a perfect method."""
    if split not in SPLITS:
        raise StoreError(f"These scores have no {split!r} split with samples of its own.")
    board = board_of(scores, forget_set, split)
    request = workings_of(scores).request
    with drawing_on(ax, PANEL) as ax:
        axis_names = f"KLOM of a {request.per}", f"share of {request.per}s at or under it"
        label(ax, f"{title_of(split)}\n{board.counts}", *axis_names)
        curves = [_draw_floor(ax, board, split, request)]
        for entry, dashes in _told_apart(board):
            if split in entry.rows:
                name = f"{entry.name} ({entry.warnings})" if entry.warnings else entry.name
                values = quantiles(entry, split, _SHARES)
                curves += ax.plot(values, _SHARES, color=entry.look.colour, linestyle=dashes, label=name)
        ax.set(xlim=(0, None), ylim=(0, 1.02))
        add_legend(ax, curves)
    return ax


def _draw_floor(ax: "Axes", board: Board, split: str, request: Request) -> "Artist":
    if request.per == SEQUENCE:
        return ax.plot(board.floor(split), 0.95, "o", color=GREY, label="the floor's p95", zorder=3)[0]
    perfect = np.quantile(simulated_scores(board.n_models, board.n_oracles, request.variant), _SHARES.clip(0, 0.999))
    return ax.plot(perfect, _SHARES, "--", color=GREY, linewidth=1, label="floor")[0]


def _told_apart(board: Board) -> list[tuple[Entrant, str]]:
    """Each method's best epoch, with its dashes: all where colours tell them apart, or else one for each dash."""
    best: dict[str, Entrant] = {}
    for entry in board.entries:
        best.setdefault(entry.key.method, entry)
    if all(entry.look.is_distinct for entry in best.values()):
        return [(entry, "-") for entry in best.values()]
    do_nothing = [(best.pop(PRETRAIN), "-")] if PRETRAIN in best else []
    return [*zip(best.values(), _DASHES, strict=False), *do_nothing]


def margin_histograms(
    scores: Scores,
    forget_set: int,
    sample_id: int,
    method: str = PRETRAIN,
    epoch: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """One sample's margins under a method and under the oracles, in KLOM's own 20 bins."""
    catalog = workings_of(scores).catalog
    key = catalog.find(method, forget_set, epoch)
    entries = (entry for board in boards_of(scores) for entry in board.entries)
    entry = next((each for each in entries if each.key == key._replace(forget_set=forget_set)), None)
    if entry is None or not catalog.held(key).has(np.array(sample_id)):
        raise StoreError(f"These scores have no sample {sample_id} for {key}.")
    [histogram] = histograms_of(catalog, entry.pair, np.array([sample_id]))
    with drawing_on(ax, PANEL) as ax:
        label(ax, histogram.title, "margin", "share of models")
        sides = [(histogram.unlearned, entry.look.colour, entry.name), (histogram.oracle, GREY, "oracles")]
        bars: list[Artist] = [
            ax.stairs(counts / counts.sum(), histogram.edges, fill=True, color=colour, alpha=0.7, label=name)
            for counts, colour, name in sides
        ]
        add_legend(ax, bars)
    return ax
