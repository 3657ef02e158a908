"""Which samples an array covers and which axis is which, worked out from its shape. docs/score.md states the rules."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import FileError
from easydub_store._base.guards import check_epoch_count
from easydub_store._base.wording import some
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import Quantity

SPLITS_OF = {
    "all": ("retain", "forget", "val"),
    "train": ("retain", "forget"),
    "retain": ("retain",),
    "forget": ("forget",),
    "val": ("val",),
}


class Portion(NamedTuple):
    """Values (model, sample[, class]) for the samples of one cover, in that cover's order."""

    values: NDArray[Any]
    cover: str
    epoch: int | None = None
    models: tuple[Any, ...] | None = None  # whatever names the rows, so that portions can be matched

    @property
    def quantity(self) -> Quantity:
        return "margins" if self.values.ndim == 2 else "logits"


@dataclass
class Context:
    """What is known before the input is looked at."""

    catalog: Catalog
    forget_set: int | None
    splits: list[str]
    quantity: Quantity | None
    key: str | None = None
    evaluate: Callable[[Any], NDArray[Any]] | None = None  # a state dict's logits on every sample
    notes: list[str] = field(default_factory=list)

    def sample_ids(self, cover: str) -> Ints:
        return self.catalog.sample_ids(None if cover == "all" else cover, self.forget_set)

    @property
    def lengths(self) -> dict[str, int]:
        n_train, n_val = self.catalog.dataset.n_train, self.catalog.dataset.n_val
        lengths = {"all": n_train + n_val}
        if n_val:
            lengths |= {"train": n_train, "val": n_val}
        if self.forget_set:
            n_forget = self.catalog.forget_set_size(self.forget_set)
            lengths |= {"retain": n_train - n_forget, "forget": n_forget}
        return {cover: lengths[cover] for cover in SPLITS_OF if cover in lengths}

    @property
    def wanted_lengths(self) -> dict[str, int]:
        """Those of the covers that hold a split that was asked for."""
        asked = set(self.splits or SPLITS_OF["all"])
        return {cover: length for cover, length in self.lengths.items() if asked.intersection(SPLITS_OF[cover])}

    def without_splits(self) -> "Context":
        """For a value whose key says what it covers."""
        return replace(self, splits=[])

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Clues(NamedTuple):
    """What a key's or a file's name suggests. A clue only chooses among readings that fit."""

    cover: str | None = None
    quantity: Quantity | None = None
    is_one_model: bool = False


# One letter an axis: epoch, model, sample, class.
_LAYOUTS = {1: ["s"], 2: ["ms", "sm", "sc"], 3: ["msc", "ems"], 4: ["emsc"]}
_AXIS_NAMES = {"e": "epoch", "m": "model", "s": "sample", "c": "class"}


class _Reading(NamedTuple):
    axes: str
    cover: str

    @property
    def quantity(self) -> Quantity:
        return "logits" if "c" in self.axes else "margins"

    def __str__(self) -> str:
        return f"{self.cover} {self.quantity} ({', '.join(_AXIS_NAMES[axis] for axis in self.axes)})"


def read_shape(array: NDArray[Any], context: Context, clues: Clues) -> list[Portion]:
    """One portion, or one for each epoch."""
    reading = _choose(array.shape, context, clues)
    if reading.axes == "sm":
        return [Portion(array.T, reading.cover)]
    if reading.axes[0] == "e":
        check_epoch_count(len(array))
        return [Portion(values, reading.cover, epoch) for epoch, values in enumerate(array)]
    return [Portion(array if "m" in reading.axes else array[None], reading.cover)]


def _choose(shape: tuple[int, ...], context: Context, clues: Clues) -> _Reading:
    fits = _fitting(shape, context)
    if not fits:
        raise _nothing_fits(shape, context)
    # Nobody has as many models as training samples.
    large = {length for cover, length in context.lengths.items() if cover in ("all", "train", "retain")}
    preferences: list[Callable[[_Reading], bool]] = [
        lambda r: r.cover == clues.cover,
        lambda r: r.quantity == clues.quantity,
        lambda r: clues.is_one_model and r.axes == "sc",
        lambda r: "m" not in r.axes or shape[r.axes.index("m")] not in large,
    ]
    for prefers in preferences:
        fits = [reading for reading in fits if prefers(reading)] or fits
    usual = [reading for reading in fits if reading.axes in ("ms", "msc")]
    usual = usual or [reading for reading in fits if reading.axes != "sm"] or fits
    if len(usual) > 1:
        quantities = {reading.quantity for reading in usual}
        flag = "`quantity='margins'` or `quantity='logits'`" if len(quantities) > 1 else "`split=`"
        raise FileError(f"has shape {shape}, which could be {' or '.join(map(str, usual))}", f"Say which, with {flag}.")
    [chosen] = usual
    others = [str(reading) for reading in fits if reading != chosen]
    if chosen.axes == "ms" and shape[1] == context.catalog.n_classes() and not (context.quantity or clues.quantity):
        others = others or ["logits (sample, class)"]
    if others:
        context.note(f"Shape {shape} is read as {chosen} by convention, not as {some(others)}.")
    elif chosen.axes == "sm":
        context.note(f"Shape {shape} fits only when transposed, so it is read as {chosen}.")
    return chosen


def _fitting(shape: tuple[int, ...], context: Context) -> list[_Reading]:
    def has_classes(axes: str) -> bool:
        if n_classes := context.catalog.n_classes():
            return shape[-1] == n_classes
        # The store has seen no logits yet. Two axes are taken for logits only if the labels, or the user, say so.
        is_said = context.quantity == "logits" or axes != "sc"
        return shape[-1] > 1 and (is_said or shape[-1] == context.catalog.labels().max() + 1)

    readings = [
        _Reading(axes, cover)
        for axes in (_LAYOUTS.get(len(shape), []) if all(shape) else [])
        for cover, length in context.wanted_lengths.items()
        if shape[axes.index("s")] == length and ("c" not in axes or has_classes(axes))
    ]
    return [reading for reading in readings if context.quantity in (None, reading.quantity)]


def _nothing_fits(shape: tuple[int, ...], context: Context) -> FileError:
    lengths = context.wanted_lengths
    catalog, sizes = context.catalog, set(shape)
    others = [
        z
        for z in catalog.forget_set_numbers()
        if z != context.forget_set
        and sizes & {catalog.forget_set_size(z), catalog.dataset.n_train - catalog.forget_set_size(z)}
    ]
    needed = {
        "margins": "margins (model, sample)",
        "logits": f"logits (model, sample, {catalog.n_classes() or 'class'})",
    }
    return FileError(
        f"has shape {shape}, but {needed.get(context.quantity or '') or ' or '.join(needed.values())} are needed, "
        f"with this many samples: {', '.join(f'{length:,} ({cover})' for cover, length in lengths.items())}",
        f"Check `forget_set=`: an axis fits set {some(others)}." if others else "Evaluate each model on a whole split.",
    )


def stack_rows(arrays: list[NDArray[Any]], context: Context) -> NDArray[Any]:
    """A list is one array for each model; or, where that fits nothing, one model's batches."""
    if len({array.shape for array in arrays}) == 1 and (
        not arrays[0].ndim or len(arrays[0]) in context.lengths.values()
    ):
        return np.stack(arrays)
    if arrays and len({array.shape[1:] for array in arrays}) == 1 and all(array.ndim for array in arrays):
        return np.concatenate(arrays)
    raise FileError(
        f"is a list of arrays with the shapes {some(array.shape for array in arrays)}", "Stack them into one."
    )
