"""A plot as plain data, so that matplotlib and the page draw the same thing. Lengths are in points."""

from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from easydub_store._base.arrays import Doubles, Ints

Marker = Literal["dot", "ring", "cross"]
Size = tuple[float, float]

RADIUS, LABEL_SIZE = 2.6, 8
BREAK = r"(?<=[ _(/])|(?<=-)(?!\d)"  # where a long name may wrap, which is not inside 1e-05

_LETTER_WIDTH = 5.2
_MOST_LABELS, _MOST_RINGS = 100, 3
_NEAR = 6.5  # a label that is further from its point has a leader
_PER_FAULT = 5  # how much further a label would rather go than cross a line
# The places that a label may take, each as the gap between the point and the label's nearest side or corner.
_SIDES = np.array([(x, y) for x in (1, -1, 0) for y in (1, -1, 0, 0.5, -0.5) if 1 in (abs(x), abs(y))])
_GAPS = np.concatenate([distance * _SIDES for distance in (3, 4.5, 7, 10, 14, 19, 25, 32, 40, 50, 65)])


class ChartAxis(Struct, omit_defaults=True):
    label: str
    low: float
    high: float
    ticks: list[tuple[float, str]] | None = None
    linear_below: float | None = None  # if given, the axis is logarithmic above this, and 0 is one decade under it

    def share(self, value: float) -> float:
        """Return how far along the axis a value is, from 0 to 1."""
        places = np.array([self.low, self.high, value]) / (self.linear_below or 1)
        low, high, place = np.minimum(places, 1) + np.log10(places.clip(1)) if self.linear_below else places
        return float((place - low) / (high - low))


class Point(Struct):
    x: float
    y: float
    says: str  # to a reader who points at it
    error: float = 0
    marker: Marker = "dot"
    label: str = ""
    radius: float = RADIUS
    offset: Size | None = None  # of the label's centre, if there is room for it
    leader: Size | None = None  # the far end of a line to a distant label


class Series(Struct, omit_defaults=True):
    """A line through `x` and `y`; or bars of heights `y`, side by side between the two values of `x`."""

    name: str  # in the legend
    colour: str
    x: list[float] = []
    y: list[float] = []
    style: str = "-"  # matplotlib's dashes, or "bars"
    base: float = 0
    opacity: float = 1
    points: list[Point] = []
    marker: Marker | None = None  # in the legend


class Chart(Struct):
    name: str  # of its file
    title: str
    subtitle: str
    size: Size  # of the axes
    x: ChartAxis
    y: ChartAxis
    series: list[Series]


class HeatMap(NamedTuple):
    name: str
    title: str
    subtitle: str
    headings: list[str]
    rows: list[tuple[str, list[tuple[str, str]]]]  # each name, with a text and a colour under each heading


def place_labels(chart: Chart, size: Size) -> None:
    """Widen the markers that others would hide, and put each label in the best free place, on axes of that size."""
    if not (points := [point for series in chart.series for point in series.points]):
        return

    def position(x: float, y: float) -> Doubles:
        return np.multiply(size, [chart.x.share(x), chart.y.share(y)])

    centres = np.array([position(point.x, point.y) for point in points])
    for k, point in enumerate(points):
        n_covering = int((abs(centres[:k] - centres[k]).max(axis=1) < RADIUS).sum())
        point.radius = RADIUS + 2 * min(n_covering, _MOST_RINGS)
    taken = [(centre - point.radius, centre + point.radius) for point, centre in zip(points, centres, strict=True)]
    lines = [(position(each.x, each.y - each.error), position(each.x, each.y + each.error)) for each in points]
    for series in chart.series:
        if series.style != "bars":
            lines += pairwise(map(position, series.x, series.y))

    labelled = [k for k, point in enumerate(points) if point.label]
    for k in labelled[:_MOST_LABELS]:
        half = np.array([len(points[k].label) * _LETTER_WIDTH + 2, LABEL_SIZE + 1]) / 2
        middles = (centres[k] + _GAPS + half * _GAPS / abs(_GAPS).max(axis=1, keepdims=True)).clip(half, size - half)
        low = middles - half
        high = middles + half
        to_points = np.linalg.norm(middles[:, None] - centres, axis=2)
        gaps = centres[k].clip(low, high) - centres[k]
        is_mistakable = to_points.min(axis=1) < to_points[:, k] - RADIUS  # for the label of a point that is nearer
        n_faults = 2 * is_mistakable + _overlaps(low, high, lines)
        costs = np.hypot(*gaps.T) + 0.1 * to_points[:, k] + _PER_FAULT * n_faults
        if len(free := np.flatnonzero(_overlaps(low, high, taken) == 0)):
            best = free[costs[free].argmin()]
            points[k].offset = tuple((middles[best] - centres[k]).tolist())
            points[k].leader = tuple(gaps[best].tolist()) if np.hypot(*gaps[best]) > _NEAR else None
            taken.append((low[best], high[best]))


def _overlaps(low: Doubles, high: Doubles, boxes: list[tuple[Doubles, Doubles]]) -> Ints:
    """Count the boxes that each place overlaps. Both are given by two corners."""
    lowest, highest = np.sort(boxes, axis=1).transpose(1, 0, 2)
    return np.count_nonzero(((low[:, None] < highest) & (lowest < high[:, None])).all(axis=2), axis=1)
