"""Margins or logits in a table, as labelled arrays.

A long table has a row for each model and sample. A wide one is an array whose index and header are its axes.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints, as_float32
from easydub_store._base.arrow import pa
from easydub_store._base.limits import check_epoch_count, check_model_count
from easydub_store._base.messages import FileError, some
from easydub_store.sources.context import Context
from easydub_store.sources.ids import (
    are_distinct_ids,
    are_whole,
    is_range,
    repeats_in,
)
from easydub_store.sources.labelled import (
    ALL_ONE_METHOD,
    BY_ID,
    NUMBERED,
    Axis,
    Clues,
    Labelled,
    ModelName,
    UnfitError,
    are_models,
    label,
)
from easydub_store.sources.names import is_companion, is_row_index, kind_of, may_be_setting, words_in
from easydub_store.sources.table import NAME_THE_IDS, Table, TableHints, is_same, is_text, numbers_in, row_filter
from easydub_store.sources.text import column_name

_COLUMNS_FIX = "Give it the columns model_id, sample_id and margin (or logit_0, logit_1, …), and optionally epoch."
_MARGINS = ("margin", "margins", "value")
_LOGITS = ("logits", "logit")
_DESCRIBING = ("method", "forget_set", "split", "epoch")
_FEWEST_TO_TELL = 4  # whole numbers that are no coincidence


def _is_header(names: list[str]) -> bool:
    has_values = any(name in (*_MARGINS, *_LOGITS) or _class_of(name) is not None for name in names)
    return has_values or any(kind_of(name) in ("sample", "model") for name in names if len(names) > 1)


VALUES = TableHints(_is_header, has_summary=True)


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
    """Keeps the rows that `key=` asks for and that are of this forget set. They must be one method's."""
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
    """Refuses models that differ in a setting: a column that is constant in each model, and is not its name."""
    others = [k for k, name in enumerate(table.names) if k not in used and may_be_setting(name)]
    if context.takes_all or not others or (at := table.find_ids("model")) is None:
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
    """The columns that hold a long table's margins, lists or logits. A wide table has none."""
    if context.key and not context.takes_all and (at := table.find(column_name(context.key))) is not None:
        return [at]
    classes = {number: k for k, name in enumerate(table.names) if (number := _class_of(name)) is not None}
    lists = table.find(*(_LOGITS if "logit" in table.names and context.n_classes == 2 else _LOGITS[:1]))
    logits = [classes[number] for number in sorted(classes)] or ([] if lists is None else [lists])
    margins = table.find(*_MARGINS)
    if margins is not None and not (context.quantity == "logits" and logits):
        return [margins]
    if not is_range(np.array(sorted(classes)), min(classes, default=0)):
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
    is_index = samples is not None and is_row_index(table.names[samples])
    if values.ndim == 2 and not is_logits:  # a list of margins for each model
        if samples is not None and not is_index:
            raise FileError("has a list of margins for each sample", "Give one row for each model and sample.")
        down = Axis("model") if names is None else Axis.of("model", [names[model][0] for model in models])
        return label(values, [down, Axis("sample")], context, clues)
    ids = None if samples is None else table.integers(samples, "sample ids")
    are_row_numbers = is_index and ids is not None and is_range(ids)
    is_one_model = names is None or len(names) == 1
    if is_one_model and table.find("split") is None and (ids is None or are_row_numbers):
        clues = clues._replace(quantity="margins") if is_margins else clues
        [block] = label(values, [Axis("sample"), Axis("class")][: values.ndim], context, clues)
        epochs, _ = _epochs(table)
        if len(epochs) > 1:
            raise FileError(f"has the columns {some(table.titles)}, and none is the sample", _COLUMNS_FIX)
        return [block._replace(models=None if names is None else tuple(names), epoch=epochs[0])]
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
    if (at := table.find_ids("model")) is None or not is_text(table.column(at)):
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
    if (named := table.find_ids("sample")) is not None:
        return named
    others = {k: name for k, name in enumerate(table.names) if k not in values}
    indexes = [k for k, name in others.items() if is_row_index(name)]
    unknown = [k for k, name in others.items() if k not in indexes and not _is_known(name)]
    for k, found in table.numeric(unknown).items():
        if are_whole(found) and len(np.unique(found)) == n_rows_of_a_model > 1:
            raise FileError(f"has no column sample_id, though {table.titles[k]} may be it", NAME_THE_IDS)
    numbers = table.numeric(indexes)
    rivals = [k for k, found in numbers.items() if not is_range(found)]
    rivals = [k for k in rivals if table.names[k]] or rivals
    if any(not np.array_equal(numbers[k], numbers[rivals[0]]) for k in rivals):
        titles = some(table.titles[k] or "an index" for k in rivals)
        raise FileError(f"has no column sample_id, though {titles} may be it", NAME_THE_IDS)
    return next(iter(rivals or numbers), None)


def _is_known(name: str) -> bool:
    """Whether a column's name says what it counts, or that it is something saved beside margins."""
    return bool(kind_of(name)) or is_companion(words_in(name))


def _models(table: Table) -> tuple[list[ModelName] | None, Ints]:
    """The models' names, and each row's place among them."""
    if (at := table.find_ids("model")) is None:
        return None, np.zeros(len(table.column(len(table.titles) - 1)), np.int64)
    texts, codes = table.distinct(at)
    if "" in texts:
        raise FileError("has a row with no model", "Fill in the model on every row.")
    check_model_count(len(texts))
    numbers = Axis.of("model", texts).numbers
    distinct, merged = np.unique(texts if numbers is None else numbers, return_inverse=True)  # 3 and 3.0 are one
    return [(name,) for name in distinct.tolist()], merged[codes]


def _epochs(table: Table) -> tuple[list[int | None], Ints | int]:
    """The epochs, and each row's place among them."""
    if (at := table.find("epoch")) is None:
        return [None], 0
    distinct, codes = np.unique(table.integers(at, "epochs"), return_inverse=True)
    return distinct.tolist(), codes


def _groups(table: Table, models: Ints) -> Iterator[tuple[int | None, int, Ints]]:
    """The rows of each model at each epoch."""
    epochs, codes = _epochs(table)
    check_epoch_count(len(epochs))
    n_models = int(models.max()) + 1
    groups = codes * n_models + models
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")  # short integers sort fastest
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        epoch, model = divmod(int(groups[rows[0]]), n_models)
        yield epochs[epoch], model, rows


def _check_once_each(table: Table, rows: Ints, ids: Ints, model: ModelName | None, used: list[int | None]) -> None:
    if not len(repeated := repeats_in(ids[rows])):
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
    ids = [at for kind in ("sample", "model") if (at := table.find_ids(kind)) is not None]
    indexes = [k for k, name in enumerate(table.names) if k not in used and is_row_index(name)]
    indexes = [k for k in indexes if not table.is_blank(k)]
    _check_one_setting(table, used, context)
    context.skipped += _unused(table, {*used, *ids, *indexes})
    if ids and kind_of(table.names[ids[0]]) == "sample":
        down = Axis("sample", context.subsets.checked_ids(table.integers(ids[0], "sample ids"), table, context.note))
    elif ids:
        down = Axis.of("model", table.texts(ids[0]))
    else:
        axes = [Axis.of("", table.texts(k)) for k in sorted(indexes, key=lambda k: not table.names[k])]
        down = next((axis for axis in axes if axis.numbers is not None or axis.names), Axis())
    across = Axis.of(table.across, [table.names[k] for k in columns]) if table.names[columns[0]] else Axis()
    if len(columns) == 1 and pa.types.is_nested(table.column(columns[0]).type):
        return _values(table, columns), [down, Axis()]
    values = table.matrix(columns, "margins")
    if len(columns) == 1 and not across.kind and across.numbers is None and down.kind != "model":
        return values[:, 0], [down]
    if down.kind == "sample" and len(ids) == 2:
        raise FileError(f"has the columns {some(table.titles)}, but no margin", "Name the right one with `key=`.")
    return values, [down, across]


def _numbered_columns(table: Table) -> list[int]:
    """The largest family of numbered columns: 0, 1, 2 or seed_0, seed_1. A lone column needs no name."""
    prefixes = {k: match[1] for k, name in enumerate(table.names) if (match := NUMBERED.fullmatch(name))}
    if table.names == [""]:
        return [0]
    if not prefixes and kind_of(table.across):  # pivoted on names
        return [k for k, name in enumerate(table.names) if not (is_row_index(name) or kind_of(name))]
    [(prefix, count)] = Counter(prefixes.values()).most_common(1) or [("", 0)]
    is_default = prefix.strip("_") in ("", "column", "f", "v", "x")
    is_other_data = is_companion(words_in(prefix)) and prefix.strip("_") != "class"
    is_lone_name = count == 1 and not is_default and not kind_of(prefix)
    if not count or is_other_data or is_lone_name:
        if blank := [name for name in table.names if name in _MARGINS]:
            raise UnfitError(f"has nothing in its column {blank[0]}", "Fill it in.")
        fix = f"Name the margins with `key=`. {_COLUMNS_FIX}"
        raise UnfitError(f"has the columns {some(filter(None, table.titles))}", fix)
    return [k for k, own in prefixes.items() if own == prefix]


def _unused(table: Table, used: set[int]) -> list[str]:
    """Names the columns that are skipped. One of unknown numbers is refused: it could be a model, or the ids."""
    unused = [k for k, name in enumerate(table.names) if k not in used and name not in _DESCRIBING and name]
    for k in unused:
        numbers = None if _is_known(table.names[k]) else table.numbers_if_any(k)
        if numbers is None or len(np.unique(numbers)) <= 1:
            continue
        if not are_whole(numbers) or are_distinct_ids(numbers):
            fix = "Remove it, or call it sample_id or model_id if that is what it holds."
            raise FileError(f"has the column {table.titles[k]} beside its numbered ones", fix)
    return [f"the column {table.titles[k]}" for k in unused]


def headless_grid(table: Table, context: Context) -> tuple[NDArray[Any], list[Axis]]:
    """Reads a table with no names. A first row or column of distinct whole numbers is its header or its index."""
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
    """Takes the first row for a header of ids, if it can be one, and returns the rest with that axis."""
    first, rest = values[0], values[1:]
    is_needed = len(values) in context.subsets.lengths.values()
    if len(rest) and are_distinct_ids(first) and first.min() >= 0 and (not is_needed or _are_ticks(first, rest)):
        return rest, Axis.of("", first)
    return values, Axis()


def _are_ticks(numbers: NDArray[Any], values: NDArray[Any]) -> bool:
    """Whether the numbers are clearly ids: enough of them, distinct, and beside values that are not whole."""
    are_ids = len(numbers) >= _FEWEST_TO_TELL and are_distinct_ids(numbers) and numbers.min() >= 0
    return are_ids and not are_whole(values[:8, :8])
