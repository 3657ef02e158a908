"""Rows that may be no model: whole numbers, one value throughout, or a repeat of another row.

A few samples clear nearly every row, so only the others are read to the end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Floats
from easydub_store._base.errors import FileError
from easydub_store._base.notices import warn
from easydub_store._base.wording import some
from easydub_store.sources.arrays.grid import Grid
from easydub_store.sources.arrays.results import Results
from easydub_store.storage.keys import ORACLE, PRETRAIN

Flags = NDArray[np.bool_]

_SAMPLES_PROBED = 64
_FEWEST_SAMPLES = 4  # on fewer, half-precision margins are whole or equal by chance
_LARGE_SPLIT = 16
_KEEP = "or give `keep_suspect=True` if they are real"


class Storing(NamedTuple):
    method: str
    keep_suspect: bool = False


def checked_models(results: Results, where: str, storing: Storing | None) -> Results:
    """Without the repeats. `storing` is None for models that are only scored."""
    keep_suspect = bool(storing and storing.keep_suspect)
    margins, when = results.margins, "" if results.epoch is None else f" at epoch {results.epoch}"
    covers = margins.covers.smallest(results.splits)
    n_samples = sum(margins.covers.lengths[cover] for cover in covers)

    def named(flags: Flags) -> str:
        names = [results.names[row] for row in np.flatnonzero(flags)]
        return f"model{'s' if names[1:] else ''} {some(names, 12)}{when}"

    given = results.logits or margins
    is_whole = _throughout(given, covers, _are_whole if n_samples >= _FEWEST_SAMPLES else _are_zero)
    for cover in (cover for cover in covers if covers[1:] and margins.covers.lengths[cover] >= _LARGE_SPLIT):
        is_whole |= _throughout(given, [cover], _are_whole)
    if is_whole.any() and not keep_suspect:
        cause = f"has a split of only whole numbers for {named(is_whole)}, like labels, a header or unwritten zeros"
        if storing:
            raise FileError(cause, f"Leave them out, {_KEEP}.")
        warn(f"{where} {cause}. Each is scored as a model, so leave out any that is none.")
    if n_samples < _FEWEST_SAMPLES:
        return results
    is_repeat = _repeats(margins, covers)
    if is_repeat.any():
        verb = "stored" if storing else "scored"
        warn(f"{where} repeats earlier rows in {named(is_repeat)}. That would bias scores, so each is {verb} once.")
    is_constant = _constant(margins, covers) & ~is_whole & ~is_repeat
    if is_constant.any() and not keep_suspect:
        cause = f"has one value on every sample for {named(is_constant)}"
        if storing and storing.method in (ORACLE, PRETRAIN):
            raise FileError(cause, f"Every method is judged by the {storing.method} models. Leave them out, {_KEEP}.")
        warn(f"{where} {cause}. A network that collapsed is a real result, so it is kept.")
    return results.only(~is_repeat) if is_repeat.any() else results


def _are_whole(values: Floats) -> Any:
    return (values == np.floor(values)) & np.isfinite(values)


def _are_zero(values: Floats) -> Any:
    return values == 0


def _throughout(grid: Grid, covers: list[str], holds: Callable[[Floats], Any]) -> Flags:
    """For each model, whether something holds of every value."""
    rows = np.arange(len(grid))
    probes = [grid.covers.probe(cover, _SAMPLES_PROBED) for cover in covers]
    for blocks in (probes, *map(grid.blocks, covers)):
        for ids in blocks:
            rows = rows[holds(grid[rows, ids]).reshape(len(rows), -1).all(axis=1)]
            if not len(rows):
                return np.zeros(len(grid), bool)
    return np.isin(np.arange(len(grid)), rows)


def _constant(grid: Grid, covers: list[str]) -> Flags:
    ids = grid.covers.probe(covers[0], _SAMPLES_PROBED)
    probe = grid[:, ids]
    is_constant: Flags = (probe == probe[:, :1]).all(axis=1)
    for row in np.flatnonzero(is_constant):
        is_constant[row] = _throughout(grid[[row]], covers, probe[row, 0].__eq__)[0]
    return is_constant


def _repeats(grid: Grid, covers: list[str]) -> Flags:
    """Rows are sorted into groups that agree so far, block by block, until each is alone or the samples end."""
    rows, groups = np.arange(len(grid)), np.zeros(len(grid), np.int64)
    probes = [grid.covers.probe(cover, _SAMPLES_PROBED) for cover in covers]
    for blocks in (probes, *map(grid.blocks, covers)):
        for ids in blocks:
            firsts: dict[tuple[int, bytes], int] = {}
            for row, values in zip(rows.tolist(), grid[rows, ids], strict=True):
                groups[row] = firsts.setdefault((groups[row], values.tobytes()), row)
            rows = rows[np.bincount(groups[rows])[groups[rows]] > 1]
            if not len(rows):
                return np.zeros(len(grid), bool)
    is_repeat: Flags = groups != np.arange(len(grid))
    return is_repeat
