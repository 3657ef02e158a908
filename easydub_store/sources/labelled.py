"""The labelled array that all of a user's values become, from an array or from a table.

An array's axes are told apart by their names, ids and lengths. A long table has a row for each model and sample, and a
wide one is an array whose index and header are its axes.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import compress, permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints, as_float32, as_numbers
from easydub_store._base.arrow import pa
from easydub_store._base.errors import FileError, StoreError
from easydub_store._base.limits import check_epoch_count, check_model_count
from easydub_store._base.wording import some
from easydub_store.sources.context import Context
from easydub_store.sources.names import (
    AXES,
    OTHER_MODELS,
    Kind,
    is_companion,
    is_row_index,
    is_statistic,
    kind_of,
    may_be_setting,
    words_in,
)
from easydub_store.sources.table import (
    Flags,
    Layout,
    Table,
    are_distinct_ids,
    are_whole,
    is_same,
    is_text,
    numbers_in,
    only_counts,
    row_filter,
)
from easydub_store.sources.text import column_name
from easydub_store.storage.keys import Quantity

ModelName = tuple[int | str, ...]  # what tells one model from the others: its id, or its file's number and its row

BY_ID, BATCH = "by id", "batch"
NUMBERED = re.compile(r"(\D*?)([0-9]{1,18})(?:[.,]0+)?")
ALL_ONE_METHOD = "If they are all one method's models, give `key='*'`."
SAY_QUANTITY = "Say which, with `quantity='margins'` or `quantity='logits'`."

_LAYOUTS = {1: ["s"], 2: ["ms", "sm", "sc"], 3: ["msc", "ems"], 4: ["emsc"]}
_SAMPLES_GLANCED, _COLUMNS_GLANCED = 2000, 100
_AUGMENTATIONS = "If an axis is augmentations, name every axis, as in `axes='sample,augmentation'`: the first is taken."

_COLUMNS_FIX = "Give it the columns model_id, sample_id and margin (or logit_0, logit_1, …), and optionally epoch."
_MARGINS = ("margin", "margins", "value")
_LOGITS = ("logits", "logit")
_DESCRIBING = ("method", "forget_set", "split", "epoch")
_FEWEST_TO_TELL = 4  # whole numbers that are no coincidence


class UnfitError(FileError):
    """Sound data that is not margins or logits of these samples. Beside some that are, it may be skipped."""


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
        """Ticks such as `sample_7` or `seed3` are numbers, and say what the axis is."""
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
        if not kind and (only_counts(numbers) or (prefix and only_counts(numbers, 1))):
            return cls()
        return cls(kind, numbers.astype(np.int64))

    def as_models(self) -> tuple[ModelName, ...] | None:
        """The ticks as the names of models. A row index that repeats, as joined data frames have, names nothing."""
        ticks = self.names if self.numbers is None else self.numbers.tolist()
        if ticks is None or len(set(ticks)) == len(ticks):
            return None if ticks is None else tuple((tick,) for tick in ticks)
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
    """One way to read a shape: a letter for each axis, and the samples."""

    axes: str
    subset: str

    @property
    def quantity(self) -> Quantity:
        return "logits" if "c" in self.axes else "margins"

    def __str__(self) -> str:
        names = ", ".join(name for axis in self.axes for kind, name in AXES.items() if kind == axis)
        return f"{'' if self.subset == BY_ID else self.subset} {self.quantity} ({names})".strip()


def as_array(value: Any, context: Context) -> tuple[NDArray[Any], list[Axis]]:
    """The numbers in a list, a tensor, an xarray or a view, with what it says of its axes. Most say nothing."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
        return _joined([_numbers(item) for item in value], context), []
    values = _numbers(value)
    if hasattr(value, "dims") and hasattr(value, "coords"):
        return values, [_xarray_axis(value, dimension) for dimension in value.dims]
    if hasattr(value, "sample_ids") and hasattr(value, "model_ids"):
        axes = [Axis("m", np.asarray(value.model_ids)), Axis("s", np.asarray(value.sample_ids)), Axis("c")]
        return values, axes[: values.ndim]
    return values, []


def _numbers(value: Any) -> NDArray[Any]:
    try:
        return as_numbers(value, "its value")
    except StoreError as error:
        raise UnfitError(f"is not an array of numbers: {str(error).rstrip('.')}", "Give margins or logits.") from None


def _xarray_axis(array: Any, dimension: Any) -> Axis:
    along = [name for name, coordinate in array.coords.items() if coordinate.dims == (dimension,)]
    kinds = kind_of(str(dimension)) or "ms"
    known = [name for name in along if kind_of(str(name)) in list(kinds)]
    name = max(known, key=lambda name: str(name).endswith("id"), default=dimension)
    if str(name) in ("method", "forget_set", "split"):
        raise FileError(f"has the dimension {name}", f"Choose one, with .sel({name}=…).")
    return Axis.of(str(name), array.coords[name].to_numpy() if name in along else None)


def _joined(arrays: list[NDArray[Any]], context: Context) -> NDArray[Any]:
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
    if context.is_batch and "s" not in kinds and "" in kinds:
        axes[kinds.index("")] = axes[kinds.index("")]._replace(kind="s")
    if "a" not in kinds:
        return values, axes
    at = kinds.index("a")
    if values.shape[at] > 1 and not context.axes:
        names = ",".join(AXES.get(kind, "…") for kind in kinds)
        raise FileError(f"has {values.shape[at]:,} augmentations", f"To take the first, give `axes='{names}'`.")
    if values.shape[at] > 1:
        context.skipped.append("all but the first augmentation")
    return np.moveaxis(values, at, 0)[0], axes[:at] + axes[at + 1 :]


def _only_models(values: NDArray[Any], axes: list[Axis], context: Context) -> tuple[NDArray[Any], list[Axis]]:
    for at, axis in enumerate(axes):
        if axis.names and axis.kind in ("", "m") and not (is_model := are_models(axis.names, context)).all():
            values = values.compress(is_model, at)
            axes[at] = Axis.of(AXES.get(axis.kind, ""), list(compress(axis.names, is_model)))
    return values, axes


def are_models(names: Sequence[str], context: Context) -> Flags:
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


def _has_one_logit(shape: tuple[int, ...], axes: list[Axis], context: Context, clues: Clues) -> bool:
    """Whether these are a binary classifier's logits, one for each sample. Their shape is that of margins too."""
    said = context.quantity or clues.quantity
    is_column = len(shape) > 1 and shape[-1] == 1 and axes[-1].kind in ("", "c")
    is_column = is_column and bool(readings(shape[:-1], axes[:-1], context, clues, "margins"))
    if said == "margins" or not (said or is_column) or context.n_classes != 2:
        return False
    if is_column and not said and not axes[-1].kind:
        raise FileError(f"has shape {shape}, which could be a binary classifier's one logit, or margins", SAY_QUANTITY)
    return is_column or not readings(shape, axes, context, clues, "logits")


def _oriented(
    values: NDArray[Any], given: list[Axis], context: Context, clues: Clues, quantity: Quantity | None
) -> list[Labelled]:
    reading = _choose_reading(values.shape, given, context, clues, quantity)
    if reading.axes == "sc" and not (quantity or clues.quantity or given[1].kind or context.is_batch):
        _check_not_models(values)
    axes = dict(zip(reading.axes, given, strict=True))
    values = values.transpose([reading.axes.index(kind) for kind in "emsc" if kind in axes])
    values = np.expand_dims(values, [k for k, kind in enumerate("em") if kind not in axes])
    check_epoch_count(len(values))
    check_model_count(values.shape[1])
    if (classes := axes.get("c", Axis()).numbers) is not None:
        if not only_counts(np.sort(classes)):
            raise FileError(f"has logits for the classes {some(classes)}", "Number the classes from 0, without gaps.")
        values = values[..., np.argsort(classes)]
    numbered = axes["e"].numbers if "e" in axes else [None]
    epochs = range(len(values)) if numbered is None else np.array(numbered).tolist()
    models = axes.get("m", Axis()).as_models()
    ids = axes["s"].numbers
    return [Labelled(rows, reading.subset, ids, epoch, models) for epoch, rows in zip(epochs, values, strict=True)]


def _check_not_models(values: NDArray[Any]) -> None:
    """Models agree on which samples are easy, whereas some two classes' logits always go against each other."""
    glance = np.nan_to_num(values[:_SAMPLES_GLANCED, :_COLUMNS_GLANCED].astype(np.float64)).clip(-100, 100)
    if len(glance) >= 10 and glance.std(axis=0).all() and np.corrcoef(glance.T).min() > 0.3:
        raise FileError(
            f"has shape {values.shape}, like one model's logits, but its columns rise and fall together, like models'",
            SAY_QUANTITY,
        )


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
        lambda r: clues.is_one_model and r.axes == "sc",
        lambda r: "m" not in r.axes or shape[r.axes.index("m")] not in large,
    ]
    for prefers in preferences:
        fits = [reading for reading in fits if prefers(reading)] or fits
    usual = [reading for reading in fits if reading.axes in ("ms", "msc")]
    usual = usual or [reading for reading in fits if reading.axes != "sm"] or fits
    if len(usual) > 1:
        raise FileError(f"has shape {shape}, which could be {' or '.join(map(str, usual))}", _say_which(usual))
    [chosen] = usual
    is_named = any(axis.kind for axis in axes)
    is_transposed = chosen.axes == "sm" and not is_named and shape[1] > 1
    if is_transposed and clues.is_one_model:
        raise FileError(
            f"has shape {shape}, so it holds {shape[1]:,} values for each sample, in a file named for one model",
            f"{_AUGMENTATIONS} If they are models, give `axes='sample,model'`.",
        )
    others = [str(reading) for reading in fits if reading != chosen]
    if chosen.axes == "ms" and not (quantity or clues.quantity or is_named) and shape[1] == context.catalog.n_classes():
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
            return [BY_ID] if axis.kind == "s" or context.subsets.are_whole_splits(axis.numbers) else []
        if length == clues.n_ids:
            return [BY_ID]
        return [BATCH] if context.is_batch else [subset for subset in lengths if lengths[subset] == length]

    def has_classes(layout: str) -> bool:
        length = shape[layout.index("c")]
        # Until the store has seen logits, two axes are taken for them only if the labels, or the user, say so.
        is_said = quantity == "logits" or layout != "sc" or axes[1].kind == "c"
        return length > 1 and ((is_said and not context.catalog.n_classes()) or length == context.n_classes)

    found = [
        Reading(layout, subset)
        for layout in _layouts([axis.kind for axis in axes] if all(shape) else [])
        for subset in subsets_along(axes[layout.index("s")], shape[layout.index("s")])
    ]
    wanted = [reading for reading in found if quantity in (None, reading.quantity)]
    return [reading for reading in wanted if reading.quantity == "margins" or has_classes(reading.axes)]


def _layouts(kinds: list[Kind]) -> list[str]:
    """The usual orders of axes that agree with the named ones; or, where none does, the same axes in any order."""

    def agrees(layout: str) -> bool:
        return len(layout) == len(kinds) and all(kind in ("", own) for kind, own in zip(kinds, layout, strict=True))

    usual = _LAYOUTS.get(len(kinds), [])
    others = ("".join(order) for layout in [*usual, *["es", "esc"] * ("e" in kinds)] for order in permutations(layout))
    return list(filter(agrees, usual)) or list(filter(agrees, dict.fromkeys(others)))


def _with_longest_as_samples(shape: tuple[int, ...], axes: list[Axis]) -> list[Axis]:
    """Ids that make up no whole split may be one part of a table. If not, the error names a sample that is lacking."""
    longest = [
        k for k, axis in enumerate(axes) if axis.numbers is not None and not axis.kind and shape[k] == max(shape)
    ]
    return [axis._replace(kind="s") if [k] == longest[:1] else axis for k, axis in enumerate(axes)]


def _say_which(fits: list[Reading]) -> str:
    if len({reading.quantity for reading in fits}) > 1:
        return SAY_QUANTITY
    return f"Say which, with {'`split=`' if len({reading.axes for reading in fits}) == 1 else '`axes=`'}."


def _nothing_fits(shape: tuple[int, ...], context: Context) -> UnfitError:
    lengths = context.wanted_lengths
    catalog = context.catalog
    sizes = set(shape)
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
    fix = "Evaluate each model on a whole split."
    if len(shape) > 2 and not sizes.isdisjoint(lengths.values()):
        fix = f"Name the axes with `axes=`. {_AUGMENTATIONS}"
    elif others:
        fix = f"Check `forget_set=`: an axis fits set {some(others)}."
    return UnfitError(
        f"has shape {shape}, but {needed.get(context.quantity or '') or ' or '.join(needed.values())} are needed, "
        f"with this many samples: {', '.join(f'{length:,} ({subset})' for subset, length in lengths.items())}",
        fix,
    )


def _is_header(names: list[str]) -> bool:
    has_values = any(name in (*_MARGINS, *_LOGITS) or _class_of(name) is not None for name in names)
    return has_values or any(kind_of(name) in ("s", "m") for name in names if len(names) > 1)


VALUES = Layout(_is_header, has_summary=True)


def label_table(table: Table, context: Context, clues: Clues) -> list[Labelled]:
    """The values in a table that has a header."""
    table = _chosen_rows(table, context)
    if columns := _named_values(table, context):
        return _from_long(table, columns, context, clues)
    if (at := table.find("epoch")) is None:
        return label(*_grid(table, context), context, clues)
    epochs = table.integers(at, "epochs")
    return [
        block._replace(epoch=epoch)
        for epoch in np.unique(epochs).tolist()
        for block in label(*_grid(table.where(epochs == epoch), context), context, clues)
    ]


def _chosen_rows(table: Table, context: Context) -> Table:
    """The rows that `key=` asks for, of this forget set. They must be one method's."""
    if wanted := row_filter(context.key):
        table = table.where(table.rows_with(*wanted))
    if context.forget_set and (at := table.find("forget_set")) is not None:
        texts, codes = table.distinct(at)
        if not (matching := [k for k, text in enumerate(texts) if is_same(text, str(context.forget_set))]):
            raise FileError(f"has rows for forget set {some(sorted(texts))} only", "Check `forget_set=`.")
        if others := sorted(text or "none" for k, text in enumerate(texts) if k not in matching):
            context.skipped.append(f"the rows of forget set {some(others)}")
            table = table.where(np.isin(codes, matching))
    if (at := table.find("method")) is not None and len(methods := table.distinct(at)[0]) > 1:
        raise FileError(f"has rows of the methods {some(methods)}", f"Choose one, as in `key='method={methods[0]}'`.")
    return table


def _check_one_setting(table: Table, used: Collection[int | None], context: Context) -> None:
    """A setting is the same throughout a model, and differs between models. Text that is each model's own is a name."""
    others = [k for k, name in enumerate(table.names) if k not in used and may_be_setting(name)]
    if context.takes_all or not others or (at := table.find_ids("m")) is None:
        return
    names, models = table.distinct(at)
    for k in others:
        n_values = 0
        with suppress(FileError, pa.ArrowException):  # an unused column may hold anything
            n_values = len(table.column(k).unique())
        if not 1 < n_values <= len(names) or (n_values == len(names) and table.numbers_if_any(k) is None):
            continue
        texts, codes = table.distinct(k)
        if len(np.unique(models * len(texts) + codes)) == len(names):
            fix = f"Choose one, as in `key='{table.names[k]}={texts[0]}'`. {ALL_ONE_METHOD}"
            raise FileError(f"has models that differ in {table.titles[k]}: {some(texts)}", fix)


def _named_values(table: Table, context: Context) -> list[int]:
    """A long table's column of margins, of lists, or of each class's logits. A wide table has none."""
    if context.key and not context.takes_all and (at := table.find(column_name(context.key))) is not None:
        return [at]
    classes = {number: k for k, name in enumerate(table.names) if (number := _class_of(name)) is not None}
    lists = table.find(*(_LOGITS if "logit" in table.names and context.n_classes == 2 else _LOGITS[:1]))
    logits = [classes[number] for number in sorted(classes)] or ([] if lists is None else [lists])
    margins = table.find(*_MARGINS)
    if margins is not None and not (context.quantity == "logits" and logits):
        return [margins]
    if not only_counts(np.array(sorted(classes)), min(classes, default=0)):
        raise FileError(f"has logits for the classes {some(sorted(classes))}", "Give one for each class.")
    return logits


def _class_of(name: str) -> int | None:
    match = re.fullmatch(r"logits?_?([0-9]{1,6})", name)
    return int(match[1]) if match else None


def _from_long(table: Table, columns: list[int], context: Context, clues: Clues) -> list[Labelled]:
    table = _without_summaries(table, context)
    _check_one_setting(table, columns, context)
    values = _values(table, columns)
    title = table.names[columns[0]]
    if not len(values):
        raise FileError("has no rows of margins or logits", _COLUMNS_FIX)
    is_margins = title in ("margin", "margins")
    is_logits = len(columns) > 1 or title.startswith("logit") or context.quantity == "logits"
    context.is_quantity_named |= is_margins
    if is_logits and not is_margins and values.ndim == 1 and context.n_classes == 2:
        values = values[:, None]  # a binary classifier's one logit
    names, models = _models(table)
    samples = _sample_column(table, columns, np.bincount(models).max())
    if values.ndim == 2 and not is_logits:  # a list of margins for each model
        if samples is not None and not is_row_index(table.names[samples]):
            raise FileError("has a list of margins for each sample", "Give one row for each model and sample.")
        down = Axis("m") if names is None else Axis.of("model", [names[model][0] for model in models])
        return label(values, [down, Axis("s")], context, clues)
    ids = None if samples is None else table.integers(samples, "sample ids")
    are_row_numbers = (
        samples is not None and ids is not None and is_row_index(table.names[samples]) and only_counts(ids)
    )
    is_one_model = names is None or len(names) == 1
    if is_one_model and table.find("split") is None and (ids is None or are_row_numbers):
        clues = clues._replace(quantity="margins") if is_margins else clues
        [block] = label(values, [Axis("s"), Axis("c")][: values.ndim], context, clues)
        return [block._replace(models=None if names is None else tuple(names), epoch=_one_epoch(table))]
    if ids is None or (are_row_numbers and not is_one_model):
        raise FileError(f"has the columns {some(filter(None, table.titles))}, and none is the sample", _COLUMNS_FIX)
    ids = context.subsets.checked_ids(ids, table, context.note)
    blocks = []
    for epoch, model, rows in _groups(table, models):
        name = None if names is None else names[model]
        _check_once_each(table, rows, ids, name, [*columns, samples])
        blocks.append(Labelled(values[rows][None], BY_ID, ids[rows], epoch, (name,) if name else None))
    return blocks


def _without_summaries(table: Table, context: Context) -> Table:
    if (at := table.find_ids("m")) is None or not is_text(table.column(at)):
        return table
    names, codes = table.distinct(at)
    is_model = are_models(names, context)
    return table if is_model.all() else table.where(is_model[codes])


def _values(table: Table, columns: list[int]) -> NDArray[Any]:
    if len(columns) > 1:
        return as_float32(table.matrix(columns, "logits"))
    column = table.column(columns[0])
    if not pa.types.is_nested(column.type):
        return as_float32(numbers_in(column, "margins"))
    if not hasattr(column, "value_lengths") or column.null_count or len(column.value_lengths().unique()) != 1:
        raise FileError(f"has a column {table.titles[columns[0]]} that is not lists of one length", _COLUMNS_FIX)
    return as_float32(numbers_in(column.flatten(), "logits")).reshape(len(column), -1)


def _sample_column(table: Table, values: list[int], n_rows_of_a_model: int) -> int | None:
    """The column of sample ids. A row index serves only if no column with a name could."""
    if (named := table.find_ids("s")) is not None:
        return named
    others = {k: name for k, name in enumerate(table.names) if k not in values}
    unknown = [
        k for k, name in others.items() if not (is_row_index(name) or kind_of(name) or is_companion(words_in(name)))
    ]
    for k in unknown:
        found = table.numbers_if_any(k, whole=True)
        if found is not None and are_whole(found) and len(np.unique(found)) == n_rows_of_a_model > 1:
            raise FileError(
                f"has no column sample_id, though {table.titles[k]} may be it", "Call the right one sample_id."
            )
    indexes = [k for k, name in others.items() if is_row_index(name)]
    numbers = {k: found for k in indexes if (found := table.numbers_if_any(k, whole=True)) is not None}
    telling = [k for k, found in numbers.items() if not only_counts(found)]
    telling = [k for k in telling if table.names[k]] or telling
    if any(not np.array_equal(numbers[k], numbers[telling[0]]) for k in telling):
        titles = some(table.titles[k] or "an index" for k in telling)
        raise FileError(f"has no column sample_id, though {titles} may be it", "Call the right one sample_id.")
    return next(iter(telling or numbers), None)


def _models(table: Table) -> tuple[list[ModelName] | None, Ints]:
    """The models' names, and each row's place among them."""
    if (at := table.find_ids("m")) is None:
        return None, np.zeros(len(table.column(len(table.titles) - 1)), np.int64)
    texts, codes = table.distinct(at)
    if "" in texts:
        raise FileError("has a row with no model", "Fill in the model on every row.")
    check_model_count(len(texts))
    numbers = Axis.of("model", texts).numbers
    distinct, merged = np.unique(texts if numbers is None else numbers, return_inverse=True)  # 3 and 3.0 are one
    return [(name,) for name in distinct.tolist()], merged[codes]


def _one_epoch(table: Table) -> int | None:
    at = table.find("epoch")
    epochs = [None] if at is None else np.unique(table.integers(at, "epochs")).tolist()
    if len(epochs) > 1:
        raise FileError(f"has the columns {some(table.titles)}, and none is the sample", _COLUMNS_FIX)
    return epochs[0]


def _groups(table: Table, models: Ints) -> Iterator[tuple[int | None, int, Ints]]:
    """The rows of each model at each epoch."""
    epochs = [None]
    groups = models
    n_models = int(models.max()) + 1
    if (at := table.find("epoch")) is not None:
        distinct, codes = np.unique(table.integers(at, "epochs"), return_inverse=True)
        check_epoch_count(len(distinct))
        epochs = distinct.tolist()
        groups = codes * n_models + models
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")  # short integers sort fastest
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        epoch, model = divmod(int(groups[rows[0]]), n_models)
        yield epochs[epoch], model, rows


def _check_once_each(table: Table, rows: Ints, ids: Ints, model: ModelName | None, used: list[int | None]) -> None:
    ordered = np.sort(ids[rows])
    if not len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        return
    twins = rows[ids[rows] == repeated[0]][:2].tolist()
    fix = "Keep one row for each model and sample."
    for k, name in enumerate(table.names):
        if k not in used and not is_row_index(name) and not is_companion(words_in(name)):
            first, second = (table.column(k)[row].as_py() for row in twins)
            if first != second:
                fix = f"They differ in {table.titles[k]}, so choose one, as in `key='{name}={first}'`."
                break
    raise FileError(f"has several rows for {f'model {model[0]} and ' if model else ''}sample {repeated[0]}", fix)


def _grid(table: Table, context: Context) -> tuple[NDArray[Any], list[Axis]]:
    """A wide table's numbers, with its index and its header as their axes."""
    columns = _numbered_columns(table)
    used = set(columns)
    ids = [at for kind in ("s", "m") if (at := table.find_ids(kind)) is not None]
    indexes = [
        k for k, name in enumerate(table.names) if k not in used and is_row_index(name) and not table.is_blank(k)
    ]
    _check_one_setting(table, used, context)
    context.skipped += _unused(table, {*used, *ids, *indexes})
    if ids and kind_of(table.names[ids[0]]) == "s":
        down = Axis("s", context.subsets.checked_ids(table.integers(ids[0], "sample ids"), table, context.note))
    elif ids:
        down = Axis.of("model", table.texts(ids[0]))
    else:
        axes = [Axis.of("", table.texts(k)) for k in sorted(indexes, key=lambda k: not table.names[k])]
        down = next((axis for axis in axes if axis.numbers is not None or axis.names), Axis())
    across = Axis.of(table.across, [table.names[k] for k in columns]) if table.names[columns[0]] else Axis()
    if len(columns) == 1 and pa.types.is_nested(table.column(columns[0]).type):
        return _values(table, columns), [down, Axis()]
    values = table.matrix(columns, "margins")
    if len(columns) == 1 and not across.kind and across.numbers is None and down.kind != "m":
        return values[:, 0], [down]
    if down.kind == "s" and len(ids) == 2:
        raise FileError(f"has the columns {some(table.titles)}, but no margin", "Name the right one with `key=`.")
    return values, [down, across]


def _numbered_columns(table: Table) -> list[int]:
    """The largest family of numbered columns: 0, 1, 2 or seed_0, seed_1. A lone column needs no name."""
    prefixes = {k: match[1] for k, name in enumerate(table.names) if (match := NUMBERED.fullmatch(name))}
    if not prefixes and table.names == [""]:
        return [0]
    if not prefixes and kind_of(table.across):  # pivoted on names
        return [k for k, name in enumerate(table.names) if not (is_row_index(name) or kind_of(name))]
    [(prefix, count)] = Counter(prefixes.values()).most_common(1) or [("", 0)]
    is_default = prefix.strip("_") in ("", "column", "f", "v", "x")
    if (
        not count
        or (is_companion(words_in(prefix)) and prefix.strip("_") != "class")
        or (count == 1 and not (is_default or kind_of(prefix)))
    ):
        raise UnfitError(
            f"has the columns {some(filter(None, table.titles))}", f"Name the margins with `key=`. {_COLUMNS_FIX}"
        )
    return [k for k, own in prefixes.items() if own == prefix]


def _unused(table: Table, used: set[int]) -> list[str]:
    """The columns that are skipped. One of other numbers is refused: it could be one more model, or the ids."""
    unused = [k for k, name in enumerate(table.names) if k not in used and name not in _DESCRIBING and name]
    for k in unused:
        is_known = is_companion(words_in(table.names[k])) or kind_of(table.names[k])
        numbers = None if is_known else table.numbers_if_any(k)
        if (
            numbers is not None
            and len(np.unique(numbers)) > 1
            and (not are_whole(numbers) or are_distinct_ids(numbers))
        ):
            raise FileError(
                f"has the column {table.titles[k]} beside its numbered ones",
                "Remove it, or call it sample_id or model_id if that is what it holds.",
            )
    return [f"the column {table.titles[k]}" for k in unused]


def headless_grid(table: Table, context: Context) -> tuple[NDArray[Any], list[Axis]]:
    """A table with no names. A first row or column of distinct whole numbers is its header or its index."""
    columns = list(range(len(table.titles)))
    for end in (-1, 0):
        while len(columns) > 1 and table.is_blank(columns[end]):
            columns.pop(end)
    names = table.texts(columns[0]) if len(columns) > 1 else []
    if names and not any(text[-1:].isdigit() and text[0] in "+-.0123456789" for text in names):
        values, across = _without_first_row(table.matrix(columns[1:], "margins"), context)
        return values, [Axis.of("", names[len(names) - len(values) :]), across]
    values = table.matrix(columns, "margins")
    if len(columns) == 1:
        has_header = values[0, 0] == 0 and len(values) not in context.subsets.lengths.values()
        return values[int(has_header) :, 0], []
    if _are_ticks(values[0], values[1:]):  # files that were joined repeat their header
        values = np.delete(values, 1 + np.flatnonzero((values[1:] == values[0]).all(axis=1)), axis=0)
    if len(values) > 2 and _are_ticks(values[0, 1:], values[1:, 1:]) and _are_ticks(values[1:, 0], values[1:, 1:]):
        return values[1:, 1:], [Axis.of("", values[1:, 0]), Axis.of("", values[0, 1:])]
    values, across = _without_first_row(values, context)
    turned, down = _without_first_row(values.T, context)
    return turned.T, [down, across]


def _without_first_row(values: NDArray[Any], context: Context) -> tuple[NDArray[Any], Axis]:
    first, rest = values[0], values[1:]
    is_needed = len(values) in context.subsets.lengths.values()
    if len(rest) and are_distinct_ids(first) and first.min() >= 0 and (not is_needed or _are_ticks(first, rest)):
        return rest, Axis.of("", first)
    return values, Axis()


def _are_ticks(numbers: NDArray[Any], values: NDArray[Any]) -> bool:
    are_ids = len(numbers) >= _FEWEST_TO_TELL and are_distinct_ids(numbers) and numbers.min() >= 0
    return are_ids and not are_whole(values[:8, :8])
