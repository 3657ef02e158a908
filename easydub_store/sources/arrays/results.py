"""A user's ensembles, with every value under its sample id."""

import os
from collections import defaultdict
from math import prod
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.arrays import Floats, Ints, as_float32, first_nan
from easydub_store._base.errors import FileError, StoreError, naming
from easydub_store._base.guards import check_model_count
from easydub_store._base.limits import MAX_FILE_BYTES, MAX_ID, in_units
from easydub_store._base.notices import hint, logger, warn
from easydub_store._base.wording import plural, some
from easydub_store.metrics.margins import margins_for
from easydub_store.sources.arrays.portions import portions_of, portions_of_files
from easydub_store.sources.arrays.shapes import SPLITS_OF, Clues, Context, Portion
from easydub_store.sources.files.containers import name_of as name_of
from easydub_store.sources.files.finding import find_files
from easydub_store.storage.keys import SPLITS


class Results(NamedTuple):
    """One ensemble. Columns are all the store's samples, and NaN outside `splits`."""

    epoch: int | None
    splits: tuple[str, ...]
    margins: Floats
    logits: Floats | None
    covers: tuple[str, ...]  # how the columns came


def read_results(source: Any, context: Context, epochs: list[int]) -> list[Results]:
    """`epochs` chooses among those that the input has; where it has none, it names the one."""
    where = name_of(source)
    with naming(where):
        is_path = isinstance(source, str | os.PathLike)
        portions = portions_of_files(find_files(where), context) if is_path else portions_of(source, context, Clues())
        by_epoch: dict[int | None, list[Portion]] = defaultdict(list)
        for portion in portions:
            by_epoch[epochs[0] if portion.epoch is None and len(epochs) == 1 else portion.epoch].append(portion)
        if absent := [epoch for epoch in epochs if epoch not in by_epoch]:
            raise FileError(f"has no epoch {some(absent)}", f"Its epochs are: {some(by_epoch, 20)}.")
        if wrong := [epoch for epoch in by_epoch if not 0 <= (epoch or 0) <= MAX_ID]:
            raise FileError(f"has epoch {wrong[0]}", "Count epochs from 0.")
        chosen = sorted(epochs or by_epoch, key=lambda epoch: -1 if epoch is None else epoch)
        _check_size([by_epoch[epoch][0] for epoch in chosen], context)
        results = [_assemble(by_epoch[epoch], epoch, context, where) for epoch in chosen]
    for note in context.notes:
        logger.warning(note)
    last = results[-1]
    when = f", at epochs {some(chosen)}" if len(chosen) > 1 else ""
    quantity = "margins" if last.logits is None else "logits"
    hint(f"Read {quantity} of {plural(len(last.margins), 'model')} on {', '.join(last.splits)}{when}.")
    return results


def _check_size(ensembles: list[Portion], context: Context) -> None:
    """Every ensemble is held with a column for each of the store's samples, even if it covers a small split."""
    check_model_count(max(len(portion.values) for portion in ensembles))
    n_rows = sum(len(portion.values) * prod(portion.values.shape[2:]) for portion in ensembles)
    if (n_bytes := 4 * n_rows * context.catalog.dataset.n_samples) > MAX_FILE_BYTES:
        raise FileError(
            f"would take {n_bytes:,} bytes on all samples, which is past the limit of {in_units(MAX_FILE_BYTES)}",
            "Give fewer models or epochs at a time, or margins in place of logits.",
        )


def _assemble(portions: list[Portion], epoch: int | None, context: Context, where: str) -> Results:
    first, dataset = portions[0], context.catalog.dataset
    for portion in portions[1:]:
        if portion.values.shape[2:] != first.values.shape[2:]:
            raise FileError(
                "mixes margins and logits", "Choose with `quantity='margins'` or `quantity='logits'`, or use a glob."
            )
        if len(portion.values) != len(first.values) or portion.models != first.models:
            raise FileError(
                f"has {plural(len(first.values), 'model')} on {first.cover}, "
                f"and {len(portion.values):,} that are not the same on {portion.cover}",
                "Give every model every split, under the same numbers.",
            )
    offered = [split for portion in portions for split in SPLITS_OF[portion.cover] if split != "val" or dataset.n_val]
    if len(offered) != len(set(offered)) and not {"train", "forget"} >= {p.cover for p in portions} - {"val"}:
        raise FileError(f"has some samples twice, in {some(p.cover for p in portions)}", "Keep one of each.")
    if absent := [split for split in context.splits if split not in offered]:
        raise FileError(f"has no values for the {some(absent)} split", f"It covers {some(offered)}.")
    splits = tuple(split for split in SPLITS if split in offered and (split in context.splits or not context.splits))

    # The training set goes last, so that a separate copy of its forget columns does not overwrite it.
    placed = [(context.sample_ids(p.cover), p) for p in sorted(portions, key=lambda portion: portion.cover == "train")]
    for ids, portion in placed:
        if (at := first_nan(portion.values)) is not None:
            raise _nan(at[0], int(ids[at[1]]), epoch)
    if first.cover == "all" and len(splits) == len(offered):
        values = as_float32(first.values)
    else:
        values = np.full((len(first.values), dataset.n_samples, *first.values.shape[2:]), np.nan, np.float32)
        for ids, portion in placed:
            values[:, ids] = portion.values
        for split in set(offered) - set(splits):
            values[:, context.sample_ids(split)] = np.nan
    covers = tuple(portion.cover for portion in portions)
    if values.ndim == 2:
        return Results(epoch, splits, values, None, covers)
    held = np.flatnonzero(~np.isnan(values[0, :, 0]))
    logits = _as_logits(values, held, where)
    return Results(epoch, splits, _margins(logits, held, epoch, context), logits, covers)


def _as_logits(values: Floats, held: Ints, where: str) -> Floats:
    sample = values[0, held]
    if sample.min() < 0 or not np.allclose(sample.sum(axis=1), 1, atol=0.02):
        return values
    warn(f"{where} holds probabilities, not logits. Their logarithms are used, which are less precise near 0 and 1.")
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(values)


def _margins(logits: Floats, held: Ints, epoch: int | None, context: Context) -> Floats:
    labels = context.catalog.labels()[held]
    if (labels < 0).any():
        raise StoreError(
            f"Logits need labels, and {context.catalog.where} has none for sample {held[labels.argmin()]}. "
            "Give margins (see margins_from_logits), or run `build_store()` again with `labels=`."
        )
    if logits.shape[2] != (context.catalog.n_classes() or logits.shape[2]) or labels.max() >= logits.shape[2]:
        raise FileError(f"has logits for {logits.shape[2]} classes", "Give one logit for each of the store's classes.")
    margins = np.full(logits.shape[:2], np.nan, np.float32)
    for model, row in enumerate(logits):
        margins[model, held] = as_float32(margins_for(row[held], labels))
        if (at := first_nan(margins[model, held])) is not None:
            raise _nan(model, int(held[at[0]]), epoch)
    accuracy = np.mean([(row[held].argmax(axis=1) == labels).mean() for row in logits])
    hint(f"These logits classify {accuracy:.2%} of their samples correctly.")
    return margins


def _nan(model: int, sample_id: int, epoch: int | None) -> FileError:
    when = "" if epoch is None else f" at epoch {epoch}"
    return FileError(
        f"gives NaN for model {model} and sample {sample_id}{when}",
        "Drop or retrain that model: the published formula would score NaN as a perfect 0.",
    )
