"""Each method's colour and tag. They follow from the store's methods alone, so every plot of a store agrees."""

import colorsys
from math import cos, sin, tau
from string import ascii_uppercase
from typing import NamedTuple

from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE

GREY = "#8b929c"  # of the floor and the oracles
PALETTE = ("#2a7de1", "#e8710a", "#1a9e77", "#c2479c", "#8a63d2", "#b59a00", "#d9453d")  # legible on white and black
_GOLDEN_ANGLE = 0.381966
_BRIGHTNESS = (0.42, 0.52)


class Look(NamedTuple):
    colour: str
    tag: str  # a letter or two, for a plot with more methods than colours can tell apart

    @property
    def is_distinct(self) -> bool:
        """Beyond the palette, two colours may be alike."""
        return self.colour in PALETTE


def looks_in(catalog: Catalog) -> dict[str, Look]:
    methods = [method for method in catalog.methods() if method != ORACLE]
    return {method: Look(_colour(number), _tag(number)) for number, method in enumerate(methods)}


def _colour(number: int) -> str:
    if number < len(PALETTE):
        return PALETTE[number]
    angle = tau * number * _GOLDEN_ANGLE
    channels = colorsys.yiq_to_rgb(_BRIGHTNESS[number % len(_BRIGHTNESS)], 0.22 * cos(angle), 0.22 * sin(angle))
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _tag(number: int) -> str:
    """A to Z, then AA, as a spreadsheet names columns. Digits would be read as ranks."""
    rest, last = divmod(number, len(ascii_uppercase))
    return (_tag(rest - 1) if rest else "") + ascii_uppercase[last]
