"""What the plots share: axes, a legend, and a figure that grows to hold its labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from easydub_store._base.extras import require
from easydub_store.output.report.names import wrapped

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Size = tuple[float, float]  # of the axes alone, in inches
Style = dict[str, Any]

PANEL: Size = (2.75, 2.1)
_PADDING = 0.06
_TEXT_SLACK = 0.08  # the same label is wider or narrower on a screen, in a PDF and in a browser
_SHORT_NAME = 20
_LEGEND: Style = {"frameon": False, "fontsize": "small", "borderaxespad": 0, "borderpad": 0, "columnspacing": 1}
_NAMES_AS_TEXT = {"text.parse_math": False, "text.usetex": False}


@contextmanager
def drawing_on(ax: "Axes | None", size: Size) -> Iterator["Axes"]:
    """The caller's axes, or new ones of that size in a figure that fits around them."""
    with require("matplotlib", "plot").rc_context(_NAMES_AS_TEXT):
        axes = ax or blank_axes(require("matplotlib.pyplot", "plot").figure(layout="none"), size)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes
        if ax is None:
            fit_figure_around(axes)


def blank_axes(figure: "Figure", size: Size) -> "Axes":
    figure.set_size_inches(size)
    return figure.add_axes((0, 0, 1, 1))


def fit_figure_around(ax: "Axes") -> None:
    """Grows the figure of `blank_axes`, so that no label is clipped and none squeezes the data."""
    figure = ax.figure.figure
    width, height = figure.get_size_inches()
    tight = figure.get_tightbbox()
    whole = tight.padded(_PADDING + _TEXT_SLACK * (tight.width - width), _PADDING)
    figure.set_size_inches(whole.width, whole.height)
    ax.set_position((-whole.x0 / whole.width, -whole.y0 / whole.height, width / whole.width, height / whole.height))


def label(ax: "Axes", title: str, x: str, y: str) -> None:
    ax.set(xlabel=x, ylabel=y)
    ax.set_title(title, loc="left", fontweight="bold", fontsize="medium")


def add_legend(ax: "Axes", artists: "list[Artist]") -> None:
    """Under the axes, where it hides no data."""
    from matplotlib.transforms import offset_copy

    names = [str(artist.get_label()) for artist in artists]
    fit_side_by_side = max(map(len, names)) <= _SHORT_NAME
    n_columns = 2 if fit_side_by_side or len(names) > 12 else 1
    below = offset_copy(ax.transAxes, ax.figure.figure, y=-38, units="points")
    place: Style = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": below, "ncols": n_columns}
    legend = ax.legend(artists, ["name"] * len(names), **place, **_LEGEND)  # it may drop a name that starts with _
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(wrapped(name))
