"""Figures as HTML. A legend is a list beside its plot, so that long names wrap on any screen."""

from typing import TYPE_CHECKING

from easydub_store.output.report.figures import INK, Figure
from easydub_store.output.report.names import name_as_html

if TYPE_CHECKING:
    from matplotlib.lines import Line2D

_PIXELS_PER_INCH = 125
_DASHES = {"-": "none", "--": "6 3", "-.": "9 2 2 2", ":": "2 2.5"}


def panels(figures: list[Figure], kind: str) -> str:
    """Figures that share one legend."""
    drawings = [figure.for_the_page() for figure in figures]
    markup = [
        f'<figure data-name="{figure.name}" style="width:{drawing.inches_wide * _PIXELS_PER_INCH:.0f}px">'
        f"{drawing.svg}</figure>"
        for figure, drawing in zip(figures, drawings, strict=True)
    ]
    lines = {str(line.get_label()): line for drawing in drawings for line in drawing.legend}
    legend = "".join(f"<li>{_sample(line)}<span>{name_as_html(name)}</span></li>" for name, line in lines.items())
    return f'<div class="panels {kind}">{"".join(markup)}<ul class="legend">{legend}</ul></div>'


def _sample(line: "Line2D") -> str:
    """The legend's picture of a line."""
    from matplotlib.colors import to_hex

    colour = to_hex(line.get_color()).replace(INK, "currentColor")
    if line.get_marker() == "o":
        shape = f'<circle cx="12" cy="6" r="3.5" fill="{colour}"/>'
    elif line.get_marker() == "x":
        shape = f'<path d="M8.5 2.5l7 7m0-7l-7 7" stroke="{colour}" stroke-width="1.5"/>'
    else:
        dashes = _DASHES[str(line.get_linestyle())]
        shape = f'<path d="M0 6h24" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>'
    return f'<svg viewBox="0 0 24 12" aria-hidden="true">{shape}</svg>'
