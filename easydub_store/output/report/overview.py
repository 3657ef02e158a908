"""Every method on every forget set, in an order that is fair to methods which were run on different sets."""

from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles
from easydub_store._base.errors import StoreError
from easydub_store.output.report.boards import Board, Entrant, boards_of, main_boards
from easydub_store.query.scores import Scores

_COLOUR_MAP = "YlGnBu"
_CEILING = 11.52
_DARK_ABOVE = 6
_DARK_INK, _DISCREDITED = "#1b1f24", "#d5d8dc"


class Tile(NamedTuple):
    value: float
    is_discredited: bool = False

    @property
    def text(self) -> str:
        return f"{self.value:.2f} !" if self.is_discredited else f"{self.value:.2f}"

    @property
    def paint(self) -> str:
        from matplotlib import colormaps, colors

        return _DISCREDITED if self.is_discredited else colors.to_hex(colormaps[_COLOUR_MAP](self.value / _CEILING))

    @property
    def ink(self) -> str:
        return "white" if self.value > _DARK_ABOVE and not self.is_discredited else _DARK_INK


class Overview(NamedTuple):
    boards: list[Board]  # one for each column
    rows: list[tuple[str, dict[int, Tile]]]  # the floor, then each method, with its tiles by column


def overview_of(scores: Scores, split: str) -> Overview:
    boards = [board for board in main_boards(boards_of(scores)).values() if split in board.splits]
    if not boards:
        raise StoreError(f"These scores have no {split!r} split.")
    methods: dict[str, dict[int, Tile]] = {}
    for column, board in enumerate(boards):
        for entry in board.entries_on(split):
            methods.setdefault(entry.name, {})[column] = _tile(entry, split)
    discredited = [name for name, tiles in methods.items() if any(tile.is_discredited for tile in tiles.values())]
    sound = [name for name in methods if name not in discredited]
    rows = [("the floor", {column: Tile(board.floor(split)) for column, board in enumerate(boards)})]
    for names in filter(None, (sound, discredited)):
        values = np.array([[methods[name].get(k, Tile(np.nan)).value for k in range(len(boards))] for name in names])
        rows += [(names[row], methods[names[row]]) for row in _best_first(values)]
    return Overview(boards, rows)


def _tile(entry: Entrant, split: str) -> Tile:
    return Tile(entry.p95(split), entry.is_misleading(split))


def _best_first(values: Doubles) -> list[int]:
    """Of (method, set) scores with gaps. A plain mean would favour the methods that were run on easy sets.

    One method beats another if it is lower on the sets that they share. Next in the order comes the one that the
    fewest of the rest beat; of several, the one furthest under its sets' means.
    """
    values = values[:, ~np.isnan(values).all(axis=0)]
    beats = np.nansum(values[:, None] - values, axis=2) < 0
    offsets = np.nanmean(values - np.nanmean(values, axis=0), axis=1)
    left, order = np.argsort(offsets, kind="stable").tolist(), []
    n_defeats = beats.sum(axis=0)
    while left:
        order.append(left.pop(int(np.argmin(n_defeats[left]))))
        n_defeats -= beats[order[-1]]
    return order
