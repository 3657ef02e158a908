"""A user's ensemble, with every value under its sample id."""

import tempfile
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints, as_float32, first_nan
from easydub_store._base.errors import FileError, StoreError
from easydub_store._base.limits import MAX_ID, MIB
from easydub_store._base.notices import warn
from easydub_store.metrics.margins import PROBABILITIES, are_probabilities, margins_for
from easydub_store.sources.arrays.context import Context, Label, Portion
from easydub_store.sources.arrays.grid import Grid, Placed
from easydub_store.sources.arrays.placing import name_of_model, place

_LARGEST_IN_MEMORY = 128 * MIB
_SAMPLES_GLANCED = 2048


class Results(NamedTuple):
    """Columns are all the store's samples, and NaN outside `splits`."""

    epoch: int | None
    splits: tuple[str, ...]
    margins: Grid
    logits: Grid | None
    model_ids: Ints | None  # ascending, where they came with the values
    names: list[str]  # of the models, for messages

    def only(self, is_kept: Any) -> "Results":
        return self._replace(
            margins=self.margins[is_kept],
            logits=None if self.logits is None else self.logits[is_kept],
            model_ids=None if self.model_ids is None else self.model_ids[is_kept],
            names=[name for name, kept in zip(self.names, is_kept, strict=True) if kept],
        )


def assemble(portions: list[Portion], epoch: int | None, context: Context, where: str) -> Results:
    grid, labels = place(portions, context)
    names = _names(portions, labels)
    _check_no_nan(grid, names, epoch)
    results = Results(epoch, grid.splits, grid, None, _model_ids(labels), names)
    if len(grid.shape) == 2:
        return results
    logits = _as_logits(grid, where)
    margins = _margins(logits, context)
    _check_no_nan(margins, names, epoch)
    return results._replace(margins=margins, logits=logits)


def _model_ids(labels: list[Label]) -> Ints | None:
    ids = [label[0] for label in labels if len(label) == 1 and isinstance(label[0], int) and 0 <= label[0] < MAX_ID]
    return np.array(ids, np.int64) if len(ids) == len(labels) else None


def _names(portions: list[Portion], labels: list[Label]) -> list[str]:
    sources = {label: portion.source for portion in reversed(portions) for label in portion.labels}
    are_files = len(set(sources.values())) > 1
    return [
        f"{name_of_model(label[-1:])} ({sources[label]})" if are_files else name_of_model(label) for label in labels
    ]


def _check_no_nan(grid: Grid, names: list[str], epoch: int | None) -> None:
    """One pass over the arrays as they lie is fastest, unless only a small split of them is wanted."""
    if "retain" in grid.splits and not any(np.isnan(portion.values.min()) for portion, _ in grid.placed):
        return
    for cover in grid.covers.smallest(grid.splits):
        for ids in grid.blocks(cover):
            if (at := first_nan(grid[:, ids])) is not None:
                when = "" if epoch is None else f" at epoch {epoch}"
                raise FileError(
                    f"gives NaN for model {names[at[0]]} and sample {ids[at[1]]}{when}",
                    "Drop or retrain that model: the published formula would score NaN as a perfect 0.",
                )


def _as_logits(grid: Grid, where: str) -> Grid:
    placed = [
        Placed(portion._replace(are_probabilities=are_probabilities(portion.values[0, :_SAMPLES_GLANCED])), models)
        for portion, models in grid.placed
    ]
    if any(portion.are_probabilities for portion, _ in placed):
        warn(f"{where} {PROBABILITIES}")
    return Grid(placed, np.arange(len(grid)), grid.covers, grid.splits)


def _margins(logits: Grid, context: Context) -> Grid:
    covers, models = logits.covers, np.arange(len(logits))
    placed, n_correct = [], 0
    for cover in ["all"] if logits.splits == covers.splits else covers.smallest(logits.splits):
        margins, start = _room_for((len(logits), covers.lengths[cover])), 0
        for ids in logits[:1].blocks(cover):
            labels = _labels(ids, logits.shape[2], context)
            for model in models:
                own = logits[model, ids]
                margins[model, start : start + len(ids)] = as_float32(margins_for(own, labels))
                n_correct += int((own.argmax(axis=1) == labels).sum())
            start += len(ids)
        placed.append(Placed(Portion(margins, cover), models))
    accuracy = n_correct / sum(portion.values.size for portion, _ in placed)
    context.accuracy = accuracy
    return Grid(placed, models, covers, logits.splits)


def _room_for(shape: tuple[int, int]) -> Floats:
    if 4 * shape[0] * shape[1] <= _LARGEST_IN_MEMORY:
        return np.empty(shape, np.float32)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, np.float32, "w+", shape=shape))


def _labels(ids: Ints, n_classes: int, context: Context) -> Ints:
    catalog = context.catalog
    labels = catalog.samples.labels(ids)
    if (labels < 0).any():
        remedy = (
            "run `build_store()` on it with `labels=`"
            if catalog.is_raw_tree
            else "`annotate()` it with a table of sample_id and label"
        )
        raise StoreError(
            f"Logits need labels, and {catalog.where} has none for sample {ids[labels.argmin()]}. "
            f"Give margins, from margins_from_logits(logits, labels); or {remedy}."
        )
    if n_classes != (catalog.n_classes() or n_classes) or labels.max() >= n_classes:
        raise FileError(f"has logits for {n_classes} classes", "Give one logit for each of the store's classes.")
    return labels
