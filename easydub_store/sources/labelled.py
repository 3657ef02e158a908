"""The labelled array that all of a user's values become. Its axes are told apart by their names, ids and lengths."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import compress, permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints, as_numbers
from easydub_store._base.limits import check_epoch_count, check_model_count
from easydub_store._base.messages import FileError, StoreError, some
from easydub_store.sources.context import Context
from easydub_store.sources.ids import (
    are_whole,
    is_permutation,
    is_range,
)
from easydub_store.sources.names import OTHER_MODELS, Kind, is_statistic, kind_of, words_in
from easydub_store.sources.table import Flags
from easydub_store.storage.keys import Quantity

ModelName = tuple[int | str, ...]  # what tells one model from the others: its id, or its file's number and its row
AxisOrder = tuple[Kind, ...]

BY_ID, BATCH = "by id", "batch"
NUMBERED = re.compile(r"(\D*?)([0-9]{1,18})(?:[.,]0+)?")
ALL_ONE_METHOD = "If they are all one method's models, give `key='*'`."
EACH_EPOCH = "Give each epoch (model, sample)."
SAY_QUANTITY = "Say which, with `quantity='margins'` or `quantity='logits'`."

_MARGINS: AxisOrder = ("model", "sample")
_TRANSPOSED: AxisOrder = ("sample", "model")
_LOGITS: AxisOrder = ("model", "sample", "class")
_LOGITS_OF_ONE: AxisOrder = ("sample", "class")
_ALL_AXES: AxisOrder = ("epoch", *_LOGITS)
_USUAL: list[AxisOrder] = [("sample",), _MARGINS, _TRANSPOSED, _LOGITS_OF_ONE, _LOGITS, ("epoch", *_MARGINS), _ALL_AXES]
_EPOCHS_OF_ONE: list[AxisOrder] = [("epoch", "sample"), ("epoch", *_LOGITS_OF_ONE)]
_SAMPLES_GLANCED, _COLUMNS_GLANCED = 2000, 100
_AUGMENTATIONS = "If an axis is augmentations, name every axis, as in `axes='sample,augmentation'`: the first is taken."


class UnfitError(FileError):
    """Readable data is not margins or logits of these samples. Beside some that are, it may be skipped."""


class Labelled(NamedTuple):
    """Margins (model, sample) or logits (model, sample, class), with the models and the samples that they are of."""

    values: NDArray[Any]
    subset: str  # or BY_ID, or BATCH for a writer's next samples
    ids: Ints | None = None
    epoch: int | None = None
    models: tuple[ModelName, ...] | None = None  # None where the rows have no names
    source: str = ""  # the file or key, where there are several
    came_by_id: bool = False  # so that its columns cannot be in the wrong order
    are_probabilities: bool = False
    folder: str = ""  # of a language model that is still to be evaluated

    @property
    def names(self) -> tuple[ModelName, ...]:
        return self.models or tuple(("row", row) for row in range(len(self.values)))


class Axis(NamedTuple):
    """What came with one axis of an array: a dimension's name, and coordinates, a header or an index."""

    kind: Kind = ""
    numbers: Ints | None = None  # never the 0, 1, 2 that a library gives to what has no name
    names: list[str] | None = None

    @classmethod
    def of(cls, name: str, ticks: Sequence[Any] | NDArray[Any] | None) -> Axis:
        """Reads an axis from its name and its ticks. Ticks such as `sample_7` are numbers, and say what the axis is."""
        kind = kind_of(name)
        prefix = ""
        if ticks is None:
            return cls(kind)
        numbers = np.asarray(ticks)
        if numbers.dtype.kind == "U" and all(re.fullmatch("-?[0-9]{1,18}", tick) for tick in numbers.tolist()):
            numbers = numbers.astype(np.int64)
        if not are_whole(numbers):
            texts = [str(tick) for tick in numbers.tolist()]
            matches = [match for text in texts if (match := NUMBERED.fullmatch(text))]
            if len(matches) < len(texts) or len({match[1] for match in matches}) != 1:
                return cls(kind, None, texts)
            numbers = np.array([int(match[2]) for match in matches])
            prefix = matches[0][1]
            kind = kind or kind_of(prefix)
        if not kind and (is_range(numbers) or (prefix and is_range(numbers, 1))):
            return cls()
        return cls(kind, numbers.astype(np.int64))

    def as_models(self) -> tuple[ModelName, ...] | None:
        """The ticks as the names of models. A row index that repeats, as joined data frames have, names nothing."""
        ticks = self.names if self.numbers is None else self.numbers.tolist()
        if ticks is None:
            return None
        if len(set(ticks)) == len(ticks):
            return tuple((tick,) for tick in ticks)
        if self.kind:
            raise FileError(f"has model {max(ticks, key=ticks.count)} more than once", "Give each model its own id.")
        return None


class Clues(NamedTuple):
    """What a name, or an array beside this one, suggests. A clue only chooses among the readings that fit."""

    subset: str | None = None
    quantity: Quantity | None = None
    is_one_model: bool = False
    n_ids: int | None = None  # the length of a list of sample ids that came with it


class Reading(NamedTuple):
    """One way to read a shape: what each axis counts, and which samples it holds."""

    axes: AxisOrder
    subset: str

    @property
    def quantity(self) -> Quantity:
        return "logits" if "class" in self.axes else "margins"

    def __str__(self) -> str:
        return f"{'' if self.subset == BY_ID else self.subset} {self.quantity} ({', '.join(self.axes)})".strip()


def as_array(value: Any, context: Context) -> tuple[NDArray[Any], list[Axis]]:
    """The numbers in a list, a tensor, an xarray or a view, with what it says of its axes. Most say nothing."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
        return _stacked_or_joined([_numbers(item) for item in value], context), []
    values = _numbers(value)
    if hasattr(value, "dims") and hasattr(value, "coords"):
        return values, [_xarray_axis(value, dimension) for dimension in value.dims]
    if hasattr(value, "sample_ids") and hasattr(value, "model_ids"):
        axes = [Axis("model", np.asarray(value.model_ids)), Axis("sample", np.asarray(value.sample_ids)), Axis("class")]
        return values, axes[: values.ndim]
    return values, []


def _numbers(value: Any) -> NDArray[Any]:
    try:
        return as_numbers(value, "its value")
    except StoreError as error:
        raise UnfitError(f"is not an array of numbers: {str(error).rstrip('.')}", "Give margins or logits.") from None


def _xarray_axis(array: Any, dimension: Any) -> Axis:
    along = [name for name, coordinate in array.coords.items() if coordinate.dims == (dimension,)]
    kinds = [kind] if (kind := kind_of(str(dimension))) else ["model", "sample"]
    known = [name for name in along if kind_of(str(name)) in kinds]
    name = max(known, key=lambda name: str(name).endswith("id"), default=dimension)
    if str(name) in ("method", "forget_set", "split"):
        raise FileError(f"has the dimension {name}", f"Choose one, with .sel({name}=…).")
    return Axis.of(str(name), array.coords[name].to_numpy() if name in along else None)


def _stacked_or_joined(arrays: list[NDArray[Any]], context: Context) -> NDArray[Any]:
    """Stacks one array for each model; or, where that fits nothing, joins one model's batches."""
    lengths = context.subsets.lengths.values()
    if len({array.shape for array in arrays}) == 1 and (not arrays[0].ndim or len(arrays[0]) in lengths):
        if arrays[0].ndim and len(arrays) > 1 and len(arrays) * len(arrays[0]) in lengths:
            context.note(f"A list is read as {len(arrays):,} models. If it is batches, concatenate them.")
        return np.stack(arrays)
    if len({array.shape[1:] for array in arrays}) == 1 and all(array.ndim for array in arrays):
        return np.concatenate(arrays)
    raise UnfitError(f"is a list of arrays with the shapes {some(array.shape for array in arrays)}", "Stack them.")


def label(values: NDArray[Any], axes: Sequence[Axis], context: Context, clues: Clues) -> list[Labelled]:
    """Settles which axis is which, and returns one labelled array for each epoch."""
    values, axes = _with_named_axes(values, list(axes) or [Axis()] * values.ndim, context)
    values, axes = _only_models(values, axes, context)
    if _has_one_logit(values.shape, axes, context, clues):
        n_axes = values.ndim - (values.ndim > 1 and values.shape[-1] == 1)
        blocks = _oriented(values.reshape(values.shape[:n_axes]), axes[:n_axes], context, clues, "margins")
        return [block._replace(values=block.values[..., None]) for block in blocks]
    is_column = values.shape[2:] == (1,) and 1 not in context.subsets.lengths.values()
    if is_column and (context.quantity or clues.quantity) == "margins":
        values, axes = values[..., 0], axes[:2]
    return _oriented(values, axes, context, clues, context.quantity)


def _with_named_axes(values: NDArray[Any], axes: list[Axis], context: Context) -> tuple[NDArray[Any], list[Axis]]:
    """Applies `axes=`, and takes the first of any augmentations. A batch has its samples first."""
    if context.axes:
        if len(context.axes) != values.ndim:
            raise UnfitError(f"has shape {values.shape}, but `axes=` names {some(context.axes)}", "Name each axis.")
        axes = [axis._replace(kind=kind_of(name)) for axis, name in zip(axes, context.axes, strict=True)]
    kinds = [axis.kind for axis in axes]
    if context.is_batch and "sample" not in kinds and "" in kinds:
        axes[kinds.index("")] = axes[kinds.index("")]._replace(kind="sample")
    if "augmentation" not in kinds:
        return values, axes
    at = kinds.index("augmentation")
    if values.shape[at] > 1 and not context.axes:
        names = ",".join(kind or "…" for kind in kinds)
        raise FileError(f"has {values.shape[at]:,} augmentations", f"To take the first, give `axes='{names}'`.")
    if values.shape[at] > 1:
        context.skipped.append("all but the first augmentation")
    return np.moveaxis(values, at, 0)[0], axes[:at] + axes[at + 1 :]


def _only_models(values: NDArray[Any], axes: list[Axis], context: Context) -> tuple[NDArray[Any], list[Axis]]:
    for at, axis in enumerate(axes):
        if axis.names and axis.kind in ("", "model") and not (is_model := are_models(axis.names, context)).all():
            values = values.compress(is_model, at)
            axes[at] = Axis.of(axis.kind, list(compress(axis.names, is_model)))
    return values, axes


def are_models(names: Sequence[str], context: Context) -> Flags:
    """Tells which named rows are the user's models. A mean of them is skipped, and oracles among them are refused."""
    is_model = np.array([not is_statistic(name) for name in names], bool)
    if not is_model.any():
        return ~is_model
    context.skipped += [f"the row {name}" for name in compress(names, ~is_model)]
    kinds = {OTHER_MODELS.intersection(words_in(name)): name for name in compress(names, is_model)}
    if len(kinds) > 1 and not context.takes_all:
        raise FileError(
            f"has the models {some(kinds.values())}, which are of different kinds", f"Keep one. {ALL_ONE_METHOD}"
        )
    return is_model


def _has_one_logit(shape: tuple[int, ...], axes: list[Axis], context: Context, clues: Clues) -> bool:
    """Whether an array is a binary classifier's logits, one for each sample. Margins have the same shape."""
    said = context.quantity or clues.quantity
    is_column = len(shape) > 1 and shape[-1] == 1 and axes[-1].kind in ("", "class")
    is_column = is_column and bool(readings(shape[:-1], axes[:-1], context, clues, "margins"))
    if said == "margins" or not (said or is_column) or context.n_classes != 2:
        return False
    if is_column and not said and not axes[-1].kind:
        raise FileError(f"has shape {shape}, which could be a binary classifier's one logit, or margins", SAY_QUANTITY)
    return is_column or not readings(shape, axes, context, clues, "logits")


def _oriented(
    values: NDArray[Any], given: list[Axis], context: Context, clues: Clues, quantity: Quantity | None
) -> list[Labelled]:
    """Chooses a reading of the axes, and returns each epoch's array with its axes in the standard order."""
    reading = _choose_reading(values.shape, given, context, clues, quantity)
    is_said = quantity or clues.quantity or context.is_batch
    if reading.axes == _LOGITS_OF_ONE and not is_said and not given[1].kind:
        _check_not_models(values)
    axes = dict(zip(reading.axes, given, strict=True))
    values = values.transpose([reading.axes.index(kind) for kind in _ALL_AXES if kind in axes])
    values = np.expand_dims(values, [k for k, kind in enumerate(("epoch", "model")) if kind not in axes])
    check_epoch_count(len(values))
    check_model_count(values.shape[1])
    if (classes := axes.get("class", Axis()).numbers) is not None:
        if not is_permutation(classes):
            raise FileError(f"has logits for the classes {some(classes)}", "Number the classes from 0, without gaps.")
        values = values[..., np.argsort(classes)]
    numbered = axes["epoch"].numbers if "epoch" in axes else [None]
    epochs = range(len(values)) if numbered is None else np.array(numbered).tolist()
    models = axes.get("model", Axis()).as_models()
    ids = axes["sample"].numbers
    return [Labelled(rows, reading.subset, ids, epoch, models) for epoch, rows in zip(epochs, values, strict=True)]


def _check_not_models(values: NDArray[Any]) -> None:
    """Refuses one model's logits if all columns agree, as models do. Some two classes always go against each other."""
    glance = np.nan_to_num(values[:_SAMPLES_GLANCED, :_COLUMNS_GLANCED].astype(np.float64)).clip(-100, 100)
    if len(glance) >= 10 and glance.std(axis=0).all() and np.corrcoef(glance.T).min() > 0.3:
        doubt = "like one model's logits, but its columns rise and fall together, like models'"
        raise FileError(f"has shape {values.shape}, {doubt}", SAY_QUANTITY)


def _choose_reading(
    shape: tuple[int, ...], axes: list[Axis], context: Context, clues: Clues, quantity: Quantity | None
) -> Reading:
    fits = readings(shape, axes, context, clues, quantity)
    fits = fits or readings(shape, _with_longest_as_samples(shape, axes), context, clues, quantity)
    if not fits:
        raise _nothing_fits(shape, context)
    # Nobody has as many models as training samples.
    large = {length for subset, length in context.subsets.lengths.items() if subset in ("all", "train", "retain")}
    preferences: list[Callable[[Reading], bool]] = [
        lambda r: r.subset in (clues.subset, BY_ID) and clues.subset is not None,
        lambda r: r.quantity == clues.quantity,
        lambda r: clues.is_one_model and r.axes == _LOGITS_OF_ONE,
        lambda r: "model" not in r.axes or shape[r.axes.index("model")] not in large,
    ]
    for prefers in preferences:
        fits = [reading for reading in fits if prefers(reading)] or fits
    usual = [reading for reading in fits if reading.axes in (_MARGINS, _LOGITS)]
    usual = usual or [reading for reading in fits if reading.axes != _TRANSPOSED] or fits
    if len(usual) > 1:
        raise FileError(f"has shape {shape}, which could be {' or '.join(map(str, usual))}", _say_which(usual))
    [chosen] = usual
    is_named = any(axis.kind for axis in axes)
    is_transposed = chosen.axes == _TRANSPOSED and not is_named and shape[1] > 1
    if is_transposed and clues.is_one_model:
        raise FileError(
            f"has shape {shape}, so it holds {shape[1]:,} values for each sample, in a file named for one model",
            f"{_AUGMENTATIONS} If they are models, give `axes='sample,model'`.",
        )
    others = [str(reading) for reading in fits if reading != chosen]
    is_said = quantity or clues.quantity or is_named
    if chosen.axes == _MARGINS and not is_said and shape[1] == context.catalog.n_classes():
        others = others or ["logits (sample, class)"]
    if others:
        context.note(f"Shape {shape} is read as {chosen} by convention, not as {some(others)}.")
    elif is_transposed:
        context.note(f"Shape {shape} fits only when transposed, so it is read as {chosen}.")
    return chosen


def readings(
    shape: tuple[int, ...], axes: Sequence[Axis], context: Context, clues: Clues, quantity: Quantity | None
) -> list[Reading]:
    """Every way in which the shape fits the store. The sample axis is known by its length, or by its ids."""
    lengths = context.subsets.lengths if clues.subset else context.wanted_lengths

    def subsets_along(axis: Axis, length: int) -> list[str]:
        if axis.numbers is not None:
            return [BY_ID] if axis.kind == "sample" or context.subsets.are_whole_splits(axis.numbers) else []
        if length == clues.n_ids:
            return [BY_ID]
        return [BATCH] if context.is_batch else [subset for subset in lengths if lengths[subset] == length]

    def has_classes(order: AxisOrder) -> bool:
        length = shape[order.index("class")]
        # Until the store has seen logits, two axes are taken for them only if the labels, or the user, say so.
        is_said = quantity == "logits" or order != _LOGITS_OF_ONE or axes[1].kind == "class"
        return length > 1 and ((is_said and not context.catalog.n_classes()) or length == context.n_classes)

    found = [
        Reading(order, subset)
        for order in _orders([axis.kind for axis in axes] if all(shape) else [])
        for subset in subsets_along(axes[order.index("sample")], shape[order.index("sample")])
    ]
    wanted = [reading for reading in found if quantity in (None, reading.quantity)]
    return [reading for reading in wanted if reading.quantity == "margins" or has_classes(reading.axes)]


def _orders(kinds: list[Kind]) -> list[AxisOrder]:
    """The usual orders of axes that agree with the named ones; or, where none does, the same axes in any order."""

    def agrees(order: AxisOrder) -> bool:
        return len(order) == len(kinds) and all(kind in ("", own) for kind, own in zip(kinds, order, strict=True))

    known = _USUAL + _EPOCHS_OF_ONE if "epoch" in kinds else _USUAL
    reordered = (order for usual in known for order in permutations(usual))
    return list(filter(agrees, _USUAL)) or list(filter(agrees, dict.fromkeys(reordered)))


def _with_longest_as_samples(shape: tuple[int, ...], axes: list[Axis]) -> list[Axis]:
    """Takes the longest axis for samples if it has ids. They make up no whole split, but may be one part of a table."""
    for at, axis in enumerate(axes):
        if axis.numbers is not None and not axis.kind and shape[at] == max(shape):
            return [*axes[:at], axis._replace(kind="sample"), *axes[at + 1 :]]
    return axes


def _say_which(fits: list[Reading]) -> str:
    if len({reading.quantity for reading in fits}) > 1:
        return SAY_QUANTITY
    return f"Say which, with {'`split=`' if len({reading.axes for reading in fits}) == 1 else '`axes=`'}."


def _nothing_fits(shape: tuple[int, ...], context: Context) -> UnfitError:
    lengths = context.wanted_lengths
    catalog = context.catalog
    sizes = set(shape)
    set_sizes = {z: catalog.forget_set_size(z) for z in catalog.forget_set_numbers() if z != context.forget_set}
    others = [z for z, size in set_sizes.items() if sizes & {size, catalog.dataset.n_train - size}]
    axes = {"margins": "model, sample", "logits": f"model, sample, {catalog.n_classes() or 'class'}"}
    needed = " or ".join(f"{name} ({axes[name]})" for name in axes if not context.quantity or context.quantity == name)
    counts = ", ".join(f"{length:,} ({subset})" for subset, length in lengths.items())
    fix = "Evaluate each model on a whole split."
    if len(shape) > 2 and not sizes.isdisjoint(lengths.values()):
        fix = f"Name the axes with `axes=`. {_AUGMENTATIONS}"
    elif others:
        fix = f"Check `forget_set=`: an axis fits set {some(others)}."
    return UnfitError(f"has shape {shape}, but {needed} are needed, with this many samples: {counts}", fix)
