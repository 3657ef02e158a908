"""An array with whatever came with it to say what its axes are: dimensions, coordinates, a header, an index."""

import re
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints, as_numbers
from easydub_store._base.errors import FileError, StoreError
from easydub_store._base.wording import some
from easydub_store.sources.arrays.context import Context, Label, UnfitError
from easydub_store.sources.arrays.vocabulary import AXES, OTHER_MODELS, Kind, is_statistic, kind_of, words_in

NUMBERED = re.compile(r"(\D*?)([0-9]{1,18})(?:[.,]0+)?")
ALL_ONE_METHOD = "If they are all one method's models, give `key='*'`."


class Axis(NamedTuple):
    kind: Kind = ""
    numbers: Ints | None = None  # never the 0, 1, 2 that a library gives to what has no name
    names: list[str] | None = None

    @classmethod
    def of(cls, name: str, ticks: Sequence[Any] | NDArray[Any] | None) -> "Axis":
        """Ticks such as `sample_7` or `seed3` are numbers, and say what the axis is."""
        kind, prefix = kind_of(name), ""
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
            numbers, prefix = np.array([int(match[2]) for match in matches]), matches[0][1]
            kind = kind or kind_of(prefix)
        firsts = (0, 1) if prefix else (0,)
        if not kind and numbers[0] in firsts and np.array_equal(numbers, numbers[0] + np.arange(len(numbers))):
            return cls()
        return cls(kind, numbers.astype(np.int64))


class Labelled(NamedTuple):
    values: NDArray[Any]
    axes: tuple[Axis, ...]

    @classmethod
    def bare(cls, values: NDArray[Any]) -> "Labelled":
        return cls(values, (Axis(),) * values.ndim)


def are_whole(values: NDArray[Any]) -> bool:
    if values.dtype.kind != "f":
        return values.dtype.kind in "iub"
    return bool(((np.abs(values) < np.float64(2**53)) & (values == np.floor(values))).all())


def as_labelled(value: Any, context: Context) -> Labelled:
    if isinstance(value, Labelled):
        return value
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
        return Labelled.bare(_joined([_numbers(item) for item in value], context))
    values = _numbers(value)
    if hasattr(value, "dims") and hasattr(value, "coords"):
        return _of_xarray(value, values)
    if hasattr(value, "sample_ids") and hasattr(value, "model_ids"):  # a view
        axes = (Axis("m", np.asarray(value.model_ids)), Axis("s", np.asarray(value.sample_ids)), Axis("c"))
        return Labelled(values, axes[: values.ndim])
    return Labelled.bare(values)


def with_axes(array: Labelled, context: Context) -> Labelled:
    """As `axes=` names them, and without the augmentations."""
    values, axes = array
    if context.axes:
        if len(context.axes) != values.ndim:
            raise UnfitError(f"has shape {values.shape}, but `axes=` names {some(context.axes)}", "Name each axis.")
        axes = tuple(axis._replace(kind=kind_of(name)) for axis, name in zip(axes, context.axes, strict=True))
    kinds = [axis.kind for axis in axes]
    if "a" not in kinds:
        return Labelled(values, axes)
    at = kinds.index("a")
    if values.shape[at] > 1 and not context.axes:
        names = ",".join(AXES.get(kind, "…") for kind in kinds)
        raise FileError(f"has {values.shape[at]:,} augmentations", f"To take the first, give `axes='{names}'`.")
    context.skipped += ["all but the first augmentation"] if values.shape[at] > 1 else []
    return Labelled(np.moveaxis(values, at, 0)[0], axes[:at] + axes[at + 1 :])


def are_models(names: Sequence[str], context: Context) -> NDArray[np.bool_]:
    """Which of the named rows are the user's models. A mean of them is none, and oracles among them are refused."""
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


def only_models(array: Labelled, context: Context) -> Labelled:
    values, axes = array.values, list(array.axes)
    for at, axis in enumerate(axes):
        if axis.names and axis.kind in ("", "m") and not (is_model := are_models(axis.names, context)).all():
            values = values.compress(is_model, at)
            axes[at] = Axis.of(AXES.get(axis.kind, ""), list(compress(axis.names, is_model)))
    return Labelled(values, tuple(axes))


def as_models(axis: Axis) -> tuple[Label, ...] | None:
    """A row index that repeats, as joined data frames have, names nothing."""
    ticks = axis.names if axis.numbers is None else axis.numbers.tolist()
    if ticks is None:
        return None
    if len(set(ticks)) == len(ticks):
        return tuple((tick,) for tick in ticks)
    if axis.kind:
        raise FileError(f"has model {max(ticks, key=ticks.count)} more than once", "Give each model its own id.")
    return None


def _numbers(value: Any) -> NDArray[Any]:
    try:
        return as_numbers(value, "its value")
    except StoreError as error:
        raise UnfitError(f"is not an array of numbers: {str(error).rstrip('.')}", "Give margins or logits.") from None


def _of_xarray(array: Any, values: NDArray[Any]) -> Labelled:
    axes = []
    for dimension in array.dims:
        along = [name for name, coordinate in array.coords.items() if coordinate.dims == (dimension,)]
        known = [
            name for name in along if kind_of(str(name)) in (kind_of(str(dimension)) or "ms") and kind_of(str(name))
        ]
        name = max(known, key=lambda name: str(name).endswith("id"), default=dimension)
        if str(name) in ("method", "forget_set", "split"):
            raise FileError(f"has the dimension {name}", f"Choose one, with .sel({name}=…).")
        axes.append(Axis.of(str(name), array.coords[name].to_numpy() if name in along else None))
    return Labelled(values, tuple(axes))


def _joined(arrays: list[NDArray[Any]], context: Context) -> NDArray[Any]:
    """A list is one array for each model; or, where that fits nothing, one model's batches."""
    lengths = context.covers.lengths.values()
    if len({array.shape for array in arrays}) == 1 and (not arrays[0].ndim or len(arrays[0]) in lengths):
        if arrays[0].ndim and len(arrays) > 1 and len(arrays) * len(arrays[0]) in lengths:
            context.note("list", f"The list is read as {len(arrays):,} models. If it is batches, concatenate them.")
        return np.stack(arrays)
    if len({array.shape[1:] for array in arrays}) == 1 and all(array.ndim for array in arrays):
        return np.concatenate(arrays)
    raise UnfitError(f"is a list of arrays with the shapes {some(array.shape for array in arrays)}", "Stack them.")
