"""Tables with one row for each model and sample, in any order."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints, positions_in
from easydub_store._base.errors import FileError
from easydub_store._base.guards import check_epoch_count
from easydub_store._base.wording import natural_order, some
from easydub_store.sources.arrays.indices import whole_numbers
from easydub_store.sources.arrays.shapes import Context, Portion
from easydub_store.sources.files import delimited

_ROLES = {
    "sample": ("sample_id", "sample", "sample_idx", "sample_index", "example_id", "example", "idx", "index"),
    "model": ("model_id", "model", "model_idx", "model_index", "run", "seed"),
    "margin": ("margin", "margins", "value"),
    "logits": ("logits",),
    "epoch": ("epoch",),
    "split": ("split",),
    "forget_set": ("forget_set",),
}
_WHOLE_SPLITS = "Each model needs every sample of a split, by id: the training set from 0, then the validation set."
_COLUMNS_FIX = "Give it the columns model_id, sample_id and margin (or logit_0, logit_1, …), and optionally epoch."


def roles_of(names: list[str]) -> dict[str, int]:
    """The position of each column that means something; class K's logit has the role `K`."""
    bare = [name.replace("_", "") for name in names]
    found = {
        role: [bare.index(key) for a in known if (key := a.replace("_", "")) in bare] for role, known in _ROLES.items()
    }
    roles = {role: positions[0] for role, positions in found.items() if positions}
    roles |= {
        str(int(match[1])): k for k, name in enumerate(bare) if (match := re.fullmatch(r"logits?([0-9]{1,6})", name))
    }
    if repeated := [names[k] for k in roles.values() if bare.count(bare[k]) > 1]:
        raise FileError(f"has two columns named {repeated[0]}", "Keep one of them.")
    return roles if "sample" in roles and roles.keys() & {"margin", "logits", "0"} else {}


def from_text(text: str, context: Context) -> list[Portion] | NDArray[Any]:
    """Long form, or else a bare grid of numbers as np.savetxt writes an array."""
    if header := delimited.find_header(text, lambda names: bool(roles_of(names))):
        roles = roles_of(header.names)
        return _portions(
            dict(zip(roles, delimited.read_columns(text, header, list(roles.values())), strict=True)), context
        )
    lines = [line for line in text.split("\n") if line.strip(" \t,;") and not line.startswith("#")]
    mark = next((mark for mark in ";\t|, " if lines and mark in lines[0].strip()), ",")
    rows = [delimited.cells_of(line, mark) for line in lines]
    if not rows or len({len(row) for row in rows}) > 1 or not all(map(delimited.is_number, rows[0])):
        raise FileError(
            "has no header that names a sample and a margin, and is not a plain grid of numbers", _COLUMNS_FIX
        )
    grid = delimited.to_numbers(pa.array([cell for row in rows for cell in row]), "margins").reshape(len(rows), -1)
    return grid[:, 0] if grid.shape[1] == 1 else grid


def from_table(table: pa.Table, context: Context) -> list[Portion]:
    if not (roles := roles_of([delimited.column_name(name) for name in table.column_names])):
        raise FileError(f"has the columns {some(table.column_names)}", _COLUMNS_FIX)
    return _portions({role: table.column(k).combine_chunks() for role, k in roles.items()}, context)


def _portions(columns: dict[str, pa.Array], context: Context) -> list[Portion]:
    columns = {role: column for role, column in columns.items() if role == "sample" or not _is_blank(column)}
    if not len(columns["sample"]) or columns.keys().isdisjoint({"margin", "logits", "0"}):
        raise FileError("has no rows of margins or logits", _COLUMNS_FIX)
    if "forget_set" in columns and context.forget_set:
        numbers = _whole(columns["forget_set"], "forget sets")
        if context.forget_set not in numbers:
            raise FileError(f"has rows for forget set {some(np.unique(numbers))} only", "Check `forget_set=`.")
        columns = {role: column.filter(pa.array(numbers == context.forget_set)) for role, column in columns.items()}
    sample_ids, values = _sample_ids(columns, context), _values(columns, context)
    names, models = _models(columns["model"]) if "model" in columns else ((0,), np.zeros(len(values), np.int64))
    epochs = _whole(columns["epoch"], "epochs") if "epoch" in columns else None
    distinct = [None] if epochs is None else np.unique(epochs).tolist()
    check_epoch_count(len(distinct))
    portions = []
    for epoch in distinct:
        rows = slice(None) if epochs is None else epochs == epoch
        portions += _grids(names, models[rows], sample_ids[rows], values[rows], epoch, context)
    return portions


def _grids(
    names: tuple[Any, ...], models: Ints, sample_ids: Ints, values: NDArray[Any], epoch: int | None, context: Context
) -> list[Portion]:
    present = np.flatnonzero(np.bincount(models))
    models, names = np.searchsorted(present, models), tuple(names[k] for k in present)
    portions = []
    for cover in [c for c in ("retain", "forget", "val") if c in context.lengths] if context.forget_set else ["all"]:
        ids = context.sample_ids(cover)
        columns = positions_in(ids, np.arange(context.catalog.dataset.n_samples))[sample_ids]
        if not (inside := columns >= 0).any():
            continue
        cells = models[inside] * len(ids) + columns[inside]
        if len(names) * len(ids) > 100 * len(cells) + 10**6:
            raise FileError(
                f"has only {len(cells):,} rows for {len(names):,} models on the {cover} split", _WHOLE_SPLITS
            )
        counts = np.bincount(cells, minlength=len(names) * len(ids))
        if (counts != 1).any():
            is_repeated = counts.max() > 1
            model, column = divmod(int(counts.argmax() if is_repeated else counts.argmin()), len(ids))
            raise FileError(
                f"has {'several rows' if is_repeated else 'no row'} for model {names[model]} and sample "
                f"{ids[column]} ({cover})",
                "Keep one row for each model and sample, and one method in a file." if is_repeated else _WHOLE_SPLITS,
            )
        grid = np.empty((len(counts), *values.shape[1:]), values.dtype)
        grid[cells] = values[inside]
        portions.append(Portion(grid.reshape(len(names), len(ids), *values.shape[1:]), cover, epoch, names))
    return portions


def _sample_ids(columns: dict[str, pa.Array], context: Context) -> Ints:
    dataset, ids = context.catalog.dataset, _whole(columns["sample"], "sample ids")
    if "split" in columns:
        split = pc.utf8_lower(columns["split"].cast(pa.string()))
        is_val = pc.is_in(split, pa.array(["val", "test", "validation", "valid"])).to_numpy(zero_copy_only=False)
        if is_val.any() and ids[is_val].min() == 0:
            context.note(f"The val rows count from 0, so {dataset.n_train:,} is added to their sample ids.")
            ids = ids + dataset.n_train * is_val
        is_forget = pc.equal(split, "forget").fill_null(False).to_numpy(zero_copy_only=False)
        if context.forget_set and len(strangers := np.setdiff1d(ids[is_forget], context.sample_ids("forget"))):
            cause = (
                f"has forget rows for samples {some(strangers, 3)}, which are not in forget set {context.forget_set}"
            )
            raise FileError(cause, "Check `forget_set=`, and give sample ids, not positions in the split.")
    if len(outside := ids[(ids < 0) | (ids >= dataset.n_samples)]):
        raise FileError(f"has sample id {outside[0]}, but they run from 0 to {dataset.n_samples - 1}", _WHOLE_SPLITS)
    return ids


def _values(columns: dict[str, pa.Array], context: Context) -> NDArray[Any]:
    classes = sorted(int(role) for role in columns if role.isdigit())
    if "margin" in columns and not (context.quantity == "logits" and (classes or "logits" in columns)):
        return _numbers(columns["margin"], "margins")
    if classes:
        return np.stack([_numbers(columns[str(k)], "logits") for k in classes], axis=1)
    logits = columns["logits"]
    if not pa.types.is_nested(logits.type) or logits.null_count or len(pc.unique(pc.list_value_length(logits))) > 1:
        raise FileError("has a logits column that is not lists of one length", _COLUMNS_FIX)
    return _numbers(logits.flatten(), "logits").reshape(len(logits), -1)


def _models(column: pa.Array) -> tuple[tuple[Any, ...], Ints]:
    """The models' names in natural order, and each row's place among them."""
    coded = column.cast(pa.string()).fill_null("").dictionary_encode()
    names = coded.dictionary.to_pylist()
    if "" in names:
        raise FileError("has a row with no model", "Fill in the model on every row.")
    order = sorted(range(len(names)), key=lambda k: natural_order(names[k]))
    return tuple(names[k] for k in order), np.argsort(order)[coded.indices.to_numpy()]


def _is_text(column: pa.Array) -> bool:
    tests: list[Callable[[pa.DataType], bool]] = [pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view]
    return any(test(column.type) for test in tests)


def _is_blank(column: pa.Array) -> bool:
    return bool(column.null_count == len(column) or (_is_text(column) and not pc.any(pc.not_equal(column, "")).as_py()))


def _numbers(column: pa.Array, what: str, whole: bool = False) -> NDArray[Any]:
    if _is_text(column):
        return delimited.to_numbers(column.cast(pa.large_string()).fill_null(""), what, whole)
    try:
        numbers: NDArray[Any] = column.cast(pa.float64()).to_numpy(zero_copy_only=False)  # a null becomes NaN
    except pa.ArrowException:
        raise FileError(f"has {what} of type {column.type}", "Store them as numbers.") from None
    return numbers


def _whole(column: pa.Array, what: str) -> Ints:
    return whole_numbers(_numbers(column, what, whole=True), what)
