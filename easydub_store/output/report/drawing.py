"""Drawing charts and heat maps with matplotlib."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from easydub_store._base.messages import require
from easydub_store.output.report.spec import BREAK, LABEL_SIZE, RADIUS, Chart, HeatMap, Marker, Series, place_labels

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Style = dict[str, Any]

_MOST_METHODS = 30  # in a heat map
_LINE_LENGTH = 40
_PADDING, _TEXT_SLACK = 0.06, 0.08  # the same label is wider or narrower on a screen and in a PDF
_AS_TEXT: Style = {"parse_math": False, "usetex": False}  # for users' words


def draw(plot: Chart | HeatMap, ax: "Axes | None") -> "Axes":
    """Draw on the caller's axes, or on new ones in a figure that fits around them."""
    if ax is None:
        return _draw_alone(plot, require("matplotlib.pyplot", "plot").figure(layout="none"))
    return _draw_chart(plot, ax) if isinstance(plot, Chart) else _draw_heat_map(plot, ax)


def save(plot: Chart | HeatMap, path: Path, kind: str) -> None:
    with require("matplotlib", "plot").rc_context({"font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = require("matplotlib.figure", "plot").Figure(layout="none")
        _draw_alone(plot, figure)
        figure.savefig(path, format=kind, dpi=200, bbox_inches="tight")


def _draw_alone(plot: Chart | HeatMap, figure: "Figure") -> "Axes":
    """Give the axes their size and grow the figure around them, so that no label is clipped or squeezes the data."""
    if isinstance(plot, Chart):
        width, height = np.divide(plot.size, 72)
    else:
        n_lines = [1 + _wrapped(name).count("\n") for name, _ in plot.rows[:_MOST_METHODS]]
        width = 0.72 * len(plot.headings)
        height = 0.135 * (1 + max(n_lines)) * len(n_lines)
    figure.set_size_inches(width, height)
    ax = draw(plot, figure.add_axes((0, 0, 1, 1)))
    tight = figure.get_tightbbox()
    whole = tight.padded(_PADDING + _TEXT_SLACK * (tight.width - width), _PADDING)
    figure.set_size_inches(whole.width, whole.height)
    ax.set_position((-whole.x0 / whole.width, -whole.y0 / whole.height, width / whole.width, height / whole.height))
    return ax


def _draw_chart(chart: Chart, ax: "Axes") -> "Axes":
    x, y = chart.x, chart.y
    size = ax.bbox.width * 72 / ax.figure.dpi, ax.bbox.height * 72 / ax.figure.dpi
    if x.linear_below:
        ax.set_xscale("symlog", linthresh=x.linear_below, linscale=0.9)
    if x.ticks:
        ax.set_xticks([at for at, _ in x.ticks], [text for _, text in x.ticks])
        ax.minorticks_off()
    ax.set(xlabel=x.label, xlim=(x.low, x.high), ylabel=y.label, ylim=(y.low, y.high))
    lines = (_wrapped(line, max(_LINE_LENGTH, int(size[0] / 4.5))) for line in (chart.title, chart.subtitle))
    ax.set_title("\n".join(lines), loc="left", fontsize="medium", **_AS_TEXT)
    ax.spines[["top", "right"]].set_visible(False)
    place_labels(chart, size)
    artists = [_draw_series(series, ax) for series in chart.series]
    _add_legend(ax, [artist for artist, series in zip(artists, chart.series, strict=True) if series.name])
    return ax


def _draw_series(series: Series, ax: "Axes") -> "Artist":
    """Draw a series, and return what stands for it in the legend."""
    colour = series.colour
    if series.style == "bars":
        edges = np.linspace(series.x[0], series.x[1], len(series.y) + 1)
        paint: Style = {"fill": True, "color": colour, "alpha": series.opacity, "linewidth": 0}
        return ax.stairs(series.y, edges, baseline=series.base, label=series.name, **paint)
    [line] = ax.plot(series.x, series.y, linestyle=series.style, color=colour, linewidth=1.2, label=series.name)
    halo = require("matplotlib.patheffects", "plot").withStroke(linewidth=2.5, foreground="white")
    text: Style = dict(_AS_TEXT, color=colour, size=LABEL_SIZE, ha="center", va="center", path_effects=[halo])
    for point in series.points:
        place = point.x, point.y
        ax.plot([point.x] * 2, [point.y - point.error, point.y + point.error], color=colour, linewidth=0.7)
        ax.plot(*place, clip_on=False, zorder=3 + 1 / point.radius, **_marker(point.marker, point.radius, colour))
        if point.offset:
            leader = {"arrowstyle": "-", "color": colour, "linewidth": 0.4, "shrinkA": 0} if point.leader else None
            ax.annotate(point.label, place, point.offset, textcoords="offset points", arrowprops=leader, **text)
    return type(line)([], [], label=series.name, **_marker(series.marker, RADIUS, colour)) if series.marker else line


def _marker(kind: Marker, radius: float, colour: str) -> Style:
    shape = {"marker": "x" if kind == "cross" else "o", "markersize": 2 * radius, "markeredgewidth": 1.2}
    return {"linestyle": "none", "color": colour, "markerfacecolor": "white" if kind == "ring" else colour, **shape}


def _add_legend(ax: "Axes", artists: "list[Artist]") -> None:
    """Put the legend under the axes, where it hides no data."""
    names = [str(artist.get_label()) for artist in artists]
    n_columns = 2 if max(map(len, names)) <= _LINE_LENGTH / 2 or len(names) > 12 else 1
    below = require("matplotlib.transforms", "plot").offset_copy(ax.transAxes, ax.figure.figure, y=-38, units="points")
    place: Style = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": below, "ncols": n_columns}
    plain: Style = {"frameon": False, "fontsize": "small", "borderaxespad": 0, "borderpad": 0, "columnspacing": 1}
    legend = ax.legend(artists, ["name"] * len(names), **place, **plain)  # it may drop a name that starts with _
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=_wrapped(name), **_AS_TEXT)


def _draw_heat_map(heat_map: HeatMap, ax: "Axes") -> "Axes":
    rows = heat_map.rows[:_MOST_METHODS]
    columns = range(len(heat_map.headings))
    for y, (_, tiles) in enumerate(rows):
        for x, (text, colour) in enumerate(tiles):
            if text:
                ax.bar(x, 1, width=1, bottom=y - 0.5, color=colour)
                ax.text(x, y, text, ha="center", va="center")
    ax.set_xticks(columns, heat_map.headings)
    ax.set_yticks(range(len(rows)), [_wrapped(name) for name, _ in rows], **_AS_TEXT)
    ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    best_of = f"\nthe best {len(rows)} of {len(heat_map.rows)}" if len(rows) < len(heat_map.rows) else ""
    ax.set_title(f"{heat_map.title}\n{heat_map.subtitle}{best_of}", loc="right", fontsize="medium")
    ax.tick_params(length=0, labelsize="small", labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return ax


def _wrapped(name: str, length: int = _LINE_LENGTH) -> str:
    """Break a long name into lines. It is never cut, since two may differ in any one letter."""
    return "\n".join(re.findall(f".{{1,{length}}}(?:$|{BREAK})|.{{{length}}}", name))
