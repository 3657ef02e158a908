"""One ensemble of a user's values, put together from labelled arrays and indexed by sample id, without a copy."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from easydub_store._base.arrays import Floats, Ints, as_float32, first_nan, is_consecutive, positions_in, selector
from easydub_store._base.limits import MAX_ID, MIB, check_model_count
from easydub_store._base.messages import FileError, StoreError, natural_order, plural, some, warn
from easydub_store.metrics.margins import PROBABILITIES, are_probabilities, for_both_classes, logarithms, margins_for
from easydub_store.sources.context import Context, Subsets
from easydub_store.sources.ids import out_of_range
from easydub_store.sources.labelled import Labelled, ModelName

NumberedArray = tuple[Ints, Labelled]  # with the number of the model in each of its rows

_WHOLE_SPLITS = "Each model needs every sample of a split, by id: the training set from 0, then the validation set."
_SAMPLES_COMPARED = 4096
_VALUES_AT_ONCE = 2**21
_LARGEST_IN_MEMORY = 128 * MIB
_SAMPLES_GLANCED = 2048


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Float32 margins (model, sample), with a column for each of the store's samples and NaN outside `splits`.

    `ensemble[models]` is an Ensemble, and `ensemble[models, samples]` is an array. Its `logits` are read the same way.
    """

    blocks: list[NumberedArray]
    models: Ints  # the numbers of those that it has
    subsets: Subsets
    splits: tuple[str, ...]
    names: tuple[str, ...] = ()  # by number, for messages
    model_ids: Ints | None = None  # ascending, where they came with the values
    epoch: int | None = None
    logits: "Ensemble | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.subsets.lengths["all"], *self.blocks[0][1].values.shape[2:]

    @property
    def held(self) -> list[str]:
        """The smallest subsets that make up its samples."""
        return self.subsets.smallest(self.splits)

    def __len__(self) -> int:
        return len(self.models)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, tuple):
            model_ids, logits = (None if each is None else each[index] for each in (self.model_ids, self.logits))
            return replace(self, models=self.models[index], model_ids=model_ids, logits=logits)
        models = self.models[index[0]]
        values = self._read(np.atleast_1d(models), index[1])
        return values if models.ndim else values[0]

    def name_of(self, rows: Any) -> str:
        """Some of its models, as a message names them."""
        names = [self.names[number] for number in np.atleast_1d(self.models[rows])]
        return f"model{'s' if names[1:] else ''} {some(names, 12)}"

    @property
    def when(self) -> str:
        return "" if self.epoch is None else f" at epoch {self.epoch}"

    def ranges(self, subset: str) -> Iterator[Ints]:
        """A subset's sample ids, as many at a time as are worth reading for all models."""
        size = max(1, _VALUES_AT_ONCE // (len(self) * prod(self.shape[2:])))
        return (self.subsets.block(subset, start, size) for start in range(0, self.subsets.lengths[subset], size))

    def _read(self, models: Ints, samples: slice | Ints) -> Floats:
        numbers, first = self.blocks[0]
        if len(self.blocks) == 1 and first.subset == "all" and self.splits == self.subsets.splits:
            own = samples if isinstance(samples, slice) else selector(samples)
            return _block_values(first, positions_in(numbers, models), own)
        ids = np.arange(*samples.indices(self.shape[1])) if isinstance(samples, slice) else samples
        out = np.full((len(models), len(ids), *self.shape[2:]), np.nan, np.float32)
        columns: dict[str, tuple[slice | Ints, slice | Ints]] = {}
        for at in sorted({at for model in models.tolist() for at in self._blocks_of[model]}):
            numbers, block = self.blocks[at]
            if block.subset not in columns:
                columns[block.subset] = self._columns(block.subset, ids)
            out_columns, own_columns = columns[block.subset]
            rows = positions_in(numbers, models)
            out_rows = np.flatnonzero(rows >= 0)
            out[_outer_index(out_rows, out_columns)] = _block_values(block, rows[out_rows], own_columns)
        return out

    @cached_property
    def _blocks_of(self) -> dict[int, list[int]]:
        """The blocks that hold each model, so that reading one model does not visit every file of a folder."""
        found = defaultdict(list)
        for at, (numbers, _) in enumerate(self.blocks):
            for model in numbers.tolist():
                found[model].append(at)
        return found

    def _columns(self, subset: str, ids: Ints) -> tuple[slice | Ints, slice | Ints]:
        """Which of the ids the subset supplies, and from which of its columns."""
        is_held = self.subsets.has(subset, ids)
        for split in self.subsets.splits_of(subset).difference(self.splits):
            is_held &= ~self.subsets.has(split, ids)
        return selector(np.flatnonzero(is_held)), selector(self.subsets.columns(subset, ids[is_held]))


def _outer_index(rows: Ints, columns: slice | Ints) -> tuple[Any, ...]:
    if is_consecutive(rows) or isinstance(columns, slice):
        return selector(rows), columns
    return np.ix_(rows, columns)


def _block_values(block: Labelled, rows: Ints, columns: slice | Ints) -> Floats:
    values = block.values[_outer_index(rows, columns)]
    return as_float32(logarithms(values) if block.are_probabilities else values)


def assemble(arrays: list[Labelled], epoch: int | None, context: Context, where: str) -> Ensemble:
    """Puts one epoch's arrays together, so that each model has each sample of some splits exactly once."""
    if len({array.values.shape[2:] for array in arrays}) > 1:
        raise FileError("mixes margins and logits", "Choose with `quantity='margins'` or `quantity='logits'`.")
    sources = {model: array.source for array in reversed(arrays) for model in array.names}
    models = sorted(sources, key=lambda model: [["", k] if isinstance(k, int) else natural_order(k) for k in model])
    check_model_count(len(models))
    are_files = len(set(sources.values())) > 1
    names = tuple(f"{_spelled(model[-1:])} ({sources[model]})" if are_files else _spelled(model) for model in models)
    numbers = {model: number for number, model in enumerate(models)}
    blocks = [(np.array([numbers[model] for model in array.names]), _by_subset(array, context)) for array in arrays]
    whole = [block for block in blocks if block[1].ids is None]
    if scattered := [block for block in blocks if block[1].ids is not None]:
        for subset in context.subsets.smallest(context.splits or context.subsets.splits):
            whole += _gathered(scattered, subset, names, context.subsets)
    whole, offered = _without_copies(whole, names, context)
    if absent := [split for split in context.splits if split not in offered]:
        raise FileError(f"has no values for the {some(absent)} split", f"It covers {some(offered)}.")
    ids = [model[0] for model in models if len(model) == 1 and isinstance(model[0], int) and 0 <= model[0] < MAX_ID]
    model_ids = np.array(ids, np.int64) if len(ids) == len(models) else None
    given = Ensemble(whole, np.arange(len(models)), context.subsets, context.splits or offered, names, model_ids, epoch)
    _check_no_nan(given)
    return given if len(given.shape) == 2 else _from_logits(given, context, where)


def _spelled(model: ModelName) -> str:
    return "/".join(str(part) for part in model if part not in ("row", "of"))


def check_ids(ids: Ints, n_samples: int) -> None:
    if len(outside := out_of_range(ids, n_samples)):
        fix = "If yours count from 1, subtract 1." if ids.min() > 0 and ids.max() == n_samples else _WHOLE_SPLITS
        raise FileError(f"has sample id {outside[0]}, but they run from 0 to {n_samples - 1}", fix)


def _by_subset(array: Labelled, context: Context) -> Labelled:
    """The array as one of a whole subset, if its ids are that subset in the usual order. It then needs no copy."""
    if array.ids is None:
        return array
    check_ids(array.ids, context.subsets.lengths["all"])
    subset = context.subsets.matching(array.ids)
    return array._replace(subset=subset, ids=None, came_by_id=True) if subset else array


def _gathered(
    scattered: list[NumberedArray], subset: str, names: tuple[str, ...], subsets: Subsets
) -> list[NumberedArray]:
    """The values on one subset, from arrays that each have some of them."""
    length = subsets.lengths[subset]
    found = []
    for rows, array in scattered:
        if array.ids is not None and len(own := np.flatnonzero(subsets.has(subset, array.ids))):
            found.append((rows, array, array.ids, own))
    if not found:
        return []
    models = np.unique(np.concatenate([rows for rows, *_ in found]))
    n_given = sum(len(rows) * len(own) for rows, *_, own in found)
    if len(models) * length > 100 * n_given + 10**6:
        raise FileError(f"has only {n_given:,} values for {plural(len(models), 'model')} on {subset}", _WHOLE_SPLITS)
    values = np.empty((len(models), length, *scattered[0][1].values.shape[2:]), np.float32)
    is_given = np.zeros(values.shape[:2], bool)
    for rows, array, ids, own in found:
        given = as_float32(array.values[:, own])
        cells = np.ix_(np.searchsorted(models, rows), subsets.columns(subset, ids[own]))
        was_given, before = is_given[cells], values[cells]
        values[cells] = given
        is_given[cells] = True
        if (differs := _differs(values[cells], given) | (was_given & _differs(before, given))).any():
            row, column = np.argwhere(differs)[0]
            place = f", the second in {array.source}" if array.source else ""
            raise FileError(
                f"has two values for model {names[rows[row]]} and sample {ids[own[column]]}{place}",
                "Keep one for each model and sample. If one is left from an earlier run, remove it.",
            )
    if not is_given.all():
        row, column = divmod(int(is_given.argmin()), length)
        raise FileError(
            f"has no row for model {names[models[row]]} and sample {subsets.block(subset, column, 1)[0]} ({subset})",
            f"{_WHOLE_SPLITS} Check `forget_set=`, or leave that split out with `split=`.",
        )
    return [(models, Labelled(values, subset, came_by_id=True))]


def _differs(a: Any, b: Any) -> Any:
    """Where two arrays differ, by model and sample. Two processes may round differently, so the test is loose."""
    with np.errstate(invalid="ignore"):
        return (np.abs(a - b) > 1e-2 + 1e-3 * np.abs(b)).reshape(*a.shape[:2], -1).any(axis=2)


def _without_copies(
    blocks: list[NumberedArray], names: tuple[str, ...], context: Context
) -> tuple[list[NumberedArray], tuple[str, ...]]:
    """The blocks without second copies, of which the widest counts, and the splits that every model has."""
    subsets = context.subsets
    kept: list[NumberedArray] = []
    has: dict[str, Any] = defaultdict(lambda: np.zeros(len(names), bool))
    for rows, array in sorted(blocks, key=lambda block: -len(subsets.splits_of(block[1].subset))):
        splits = subsets.splits_of(array.subset)
        is_copy = np.any([has[split][rows] for split in splits], axis=0)
        if is_copy.any():
            _check_copy((rows, array), Ensemble(kept, rows[is_copy], subsets, subsets.splits, names))
        if not is_copy.all():
            kept.append((rows[~is_copy], array._replace(values=array.values[~is_copy]) if is_copy.any() else array))
        for split in splits:
            has[split][rows] = True
    offered = tuple(split for split in subsets.splits if has[split].any())
    for split in set(offered).intersection(context.splits or offered):
        if lacking := [names[model] for model in np.flatnonzero(~has[split])]:
            raise FileError(
                f"has no values on the {split} split for model {some(lacking)}",
                "Give every model every split, under the same numbers.",
            )
    return kept, offered


def _check_copy(copy: NumberedArray, others: Ensemble) -> None:
    """Refuses a second copy of some samples that differs from the first."""
    subset = copy[1].subset
    source = copy[1].source or subset
    ids = others.subsets.probe(subset, _SAMPLES_COMPARED)
    first = others[:, ids]
    again = replace(others, blocks=[copy])[:, ids]
    if subset == "forget" and all(array.subset != "forget" for _, array in others.blocks):
        # The published models were evaluated on it a second time, with other rounding.
        if np.median(np.abs(np.nan_to_num(first - again))) > 0.5:
            warn(f"{source} is far from the same samples in the training set's values, which are the ones used.")
    elif (differs := _differs(first, again).any(axis=1)).any():
        raise FileError(
            f"has some samples twice with different values, for {others.name_of(differs.argmax())}: "
            f"the second time in {source}",
            "Keep one of each, or choose with `key=`.",
        )


def _check_no_nan(ensemble: Ensemble) -> None:
    """Refuses NaN on any sample that is wanted."""
    # One pass over the arrays as they lie is fastest, unless only a small split of them is wanted.
    if "retain" in ensemble.splits and not any(np.isnan(array.values.min()) for _, array in ensemble.blocks):
        return
    for subset in ensemble.held:
        for ids in ensemble.ranges(subset):
            if (at := first_nan(ensemble[:, ids])) is not None:
                raise FileError(
                    f"gives NaN for {ensemble.name_of(at[0])} and sample {ids[at[1]]}{ensemble.when}",
                    "Drop or retrain that model: the published formula would score NaN as a perfect 0.",
                )


def _from_logits(given: Ensemble, context: Context, where: str) -> Ensemble:
    """The margins of those logits, which go to a temporary file if they are large."""
    blocks = []
    for rows, array in given.blocks:
        values = for_both_classes(array.values)
        glance = values[0, :_SAMPLES_GLANCED]
        blocks.append((rows, array._replace(values=values, are_probabilities=are_probabilities(glance))))
    if any(array.are_probabilities for _, array in blocks):
        warn(f"{where} {PROBABILITIES}")
    logits = replace(given, blocks=blocks)
    subsets = given.subsets
    blocks = []
    n_correct = 0
    for subset in ["all"] if given.splits == subsets.splits else given.held:
        margins = _empty_margins((len(given), subsets.lengths[subset]))
        start = 0
        for ids in logits[:1].ranges(subset):
            labels = _labels(ids, logits.shape[2], context)
            for model in given.models:
                own = logits[model, ids]
                margins[model, start : start + len(ids)] = as_float32(margins_for(own, labels))
                n_correct += int((own.argmax(axis=1) == labels).sum())
            start += len(ids)
        blocks.append((given.models, Labelled(margins, subset)))
    context.accuracy = n_correct / sum(array.values.size for _, array in blocks)
    ensemble = replace(given, blocks=blocks, logits=logits)
    _check_no_nan(ensemble)
    return ensemble


def _empty_margins(shape: tuple[int, int]) -> Floats:
    if 4 * shape[0] * shape[1] <= _LARGEST_IN_MEMORY:
        return np.empty(shape, np.float32)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, np.float32, "w+", shape=shape))


def _labels(ids: Ints, n_classes: int, context: Context) -> Ints:
    catalog = context.catalog
    labels = catalog.samples.labels(ids)
    if (labels < 0).any():
        remedy = "`annotate()` it with a table of sample_id and label"
        if catalog.is_raw_tree:
            remedy = "run `build_store()` on it with `labels=`"
        raise StoreError(
            f"Logits need labels, and {catalog.where} has none for sample {ids[labels.argmin()]}. "
            f"Give margins, from margins_from_logits(logits, labels); or {remedy}."
        )
    if n_classes != (catalog.n_classes() or n_classes) or labels.max() >= n_classes:
        raise FileError(f"has logits for {n_classes} classes", "Give one logit for each of the store's classes.")
    return labels
