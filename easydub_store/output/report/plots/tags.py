"""Writes a short tag by each point of a crowded plot, where it covers no other."""

from typing import TYPE_CHECKING

import numpy as np

from easydub_store.output.report.looks import Look
from easydub_store.output.report.plots.canvas import Style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FONT_SIZE = 7
_ROOM = np.array([13, 8])  # in points: what a tag of two letters takes, and so the spacing of the candidate places
_NEEDS_A_LEADER = 14


def add_tags(ax: "Axes", points: list[tuple[tuple[float, float], Look]]) -> None:
    """Each tag takes the nearest free place. The axes' limits must be final."""
    points_per_pixel = 72 / ax.figure.dpi
    anchors = ax.transData.transform([point for point, _ in points]) * points_per_pixel
    low, high = ax.bbox.get_points() * points_per_pixel
    steps = np.mgrid[-24:25, -24:25].reshape(2, -1).T * _ROOM / 2
    offsets = steps[np.argsort(np.hypot(*steps.T), kind="stable")]
    tags = np.empty((0, 2))
    for anchor, (point, look) in zip(anchors, points, strict=True):
        places = anchor + offsets
        is_inside = ((places > low + _ROOM / 2) & (places < high)).all(axis=1)
        covers_a_point = (abs(places[:, None] - anchors) < _ROOM / 2 + 2).all(axis=2).any(axis=1)
        covers_a_tag = (abs(places[:, None] - tags) < _ROOM).all(axis=2).any(axis=1)
        offset = offsets[np.argmax(is_inside & ~covers_a_point & ~covers_a_tag)]
        tags = np.vstack([tags, anchor + offset])
        style: Style = {"color": look.colour, "gid": f"tag-{look.tag}"}
        if np.hypot(*offset) > _NEEDS_A_LEADER:
            end = anchor + offset * (1 - 6 / np.hypot(*offset))
            leader = np.array([point, ax.transData.inverted().transform(end / points_per_pixel)])
            ax.plot(*leader.T, linewidth=0.4, alpha=0.6, **style)
        text: Style = {"fontsize": _FONT_SIZE, "fontweight": "bold", "ha": "center", "va": "center_baseline"}
        ax.annotate(look.tag, point, tuple(offset), textcoords="offset points", **text, **style)
