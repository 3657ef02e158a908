"""Adding a user's columns to `samples`. Only the files that they touch are written."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints, positions_in
from easydub_store._base.messages import FileError, hint, naming, plural, some
from easydub_store.sources.annotations import Annotations, read_annotations
from easydub_store.sources.paths import name_of
from easydub_store.sources.samples import check_classes
from easydub_store.storage import tables
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.transaction import Transaction, update


def annotate(base: Snapshot, source: Any) -> Snapshot:
    with naming(name_of(source, "The table")):
        given = read_annotations(source, base.dataset)
        snapshot, names = update(base, "annotate", lambda transaction: _apply(transaction, given))
    hint(f"Annotated {plural(len(given.ids), given.key.removesuffix('_id'))} with: {some(names, 20)}.")
    return snapshot


def _apply(transaction: Transaction, given: Annotations) -> list[str]:
    """Write the given columns, and return their names. Any that the store itself provides must agree with it."""
    base = transaction.base
    held = {name.casefold(): name for name in base.samples.schema.names}
    columns = {held.get(name.casefold(), name): values for name, values in given.columns.items()}
    if "label" in columns:
        columns["label"] = _numbered(columns["label"], base.dataset.class_names)
    free = base.dataset.annotations.keys() - set(tables.TEXT_COLUMNS.names if base.dataset.has_texts else ())
    built_in = [name for name in columns if name in held.values() and name not in free]
    for name in built_in:
        _check_agrees(base, given, name, columns[name])
    own = {name: _as_stored(base, given, name, values) for name, values in columns.items() if name not in built_in}
    is_labelling = "label" in columns and _add_labels(transaction, given, columns["label"])
    for name, values in own.items():
        _write_column(transaction, given, name, values)
    return ["label", *own] if is_labelling else list(own)


def _numbered(labels: pa.Array, class_names: tuple[str, ...]) -> pa.Array:
    """Turn labels that are all class names into class numbers, and leave any others as they are."""
    if labels.type != pa.string():
        return labels
    numbers = pc.index_in(labels, pa.array(class_names, pa.string()))
    return numbers if numbers.null_count == labels.null_count else labels


def _rows_of(base: Snapshot, given: Annotations, ids: Ints) -> Ints:
    """The row of the given table for each of these consecutive sample ids, or -1."""
    keys = ids if given.key == "sample_id" else base.samples.sequence_of(ids)
    first, last = np.searchsorted(given.ids, [keys[0], keys[-1] + 1])
    rows = positions_in(given.ids[first:last], keys)
    return np.where(rows < 0, -1, rows + first)


def _rows_by_file(base: Snapshot, given: Annotations) -> Iterator[tuple[int, Ints, Ints]]:
    """Yield the number, the sample ids and the table's rows for each file of a column that the table touches."""
    for number, ids in enumerate(base.runs(None, None).blocks(tables.SAMPLES_PER_FILE)):
        if (rows := _rows_of(base, given, ids)).max() >= 0:
            yield number, ids, rows


def _at(values: pa.Array, rows: Ints) -> pa.Array:
    return values.take(arrow.from_numpy(rows, rows >= 0))


def _check_agrees(base: Snapshot, given: Annotations, name: str, values: pa.Array) -> None:
    for _, ids, rows in _rows_by_file(base, given):
        ours = base.samples.column(name, ids)
        theirs = _at(values, rows)
        is_lost = pc.and_(pc.is_null(ours), pc.is_valid(theirs)) if name != "label" else False
        differs = pc.or_kleene(pc.not_equal(ours.cast(pa.string()), theirs.cast(pa.string())), is_lost)
        if (at := pc.index(differs, True).as_py()) >= 0:
            raise FileError(
                f"gives sample {ids[at]} the {name} {theirs[at].as_py()!r}, but the store has {ours[at].as_py()!r}",
                f"Check the ids, or rename the column if it means something other than the store's own {name}.",
            )


def _add_labels(transaction: Transaction, given: Annotations, values: pa.Array) -> bool:
    try:
        numbers = values.cast(pa.int64())
    except pa.ArrowException:
        raise FileError("has a label that is no whole number", "Number the classes, or rename the column.") from None

    def offered(ids: Ints) -> Ints:
        labels = _at(numbers, _rows_of(transaction.base, given, ids))
        check_classes(arrow.to_numpy(labels.fill_null(0)), transaction.dataset.n_classes, int(ids[0]))
        return arrow.to_numpy(labels)

    return fill_in_labels(transaction, offered)


def fill_in_labels(transaction: Transaction, offered: Callable[[Ints], Ints]) -> bool:
    """Set the labels that the store lacks, and return whether any was. `offered` maps consecutive ids to labels."""
    base = transaction.base
    if base.dataset.n_labelled == base.dataset.n_samples:
        return False
    is_new = False
    with tempfile.TemporaryFile() as file:
        labels: NDArray[Any] = np.memmap(file, np.int32, "w+", shape=base.dataset.n_samples)
    for ids in base.runs(None, None).blocks():
        held = base.samples.labels(ids)
        filled = np.where(held < 0, offered(ids), held)
        labels[ids[0] : ids[-1] + 1] = filled
        is_new |= bool((filled != held).any())
    if is_new:
        transaction.set_labels(labels)
    return is_new


def _as_stored(base: Snapshot, given: Annotations, name: str, values: pa.Array) -> pa.Array:
    """Cast values to the stored column's type, unless they replace all of it."""
    kind = base.dataset.annotations.get(name, str(values.type))
    n_keys = base.dataset.n_samples if given.key == "sample_id" else base.dataset.n_sequences
    if kind == str(values.type) or len(given.ids) == n_keys:
        return values
    try:
        return values.cast(kind)
    except pa.ArrowException:
        raise FileError(
            f"has {values.type} values for {name}, but the store's are {kind}",
            "Give the column for all samples, or under another name.",
        ) from None


def _write_column(transaction: Transaction, given: Annotations, name: str, values: pa.Array) -> None:
    is_extended = transaction.dataset.annotations.get(name) == str(values.type)
    transaction.describe(annotations=transaction.dataset.annotations | {name: str(values.type)})
    for number, ids, rows in _rows_by_file(transaction.base, given):
        column = _at(values, rows)
        if is_extended:
            column = pc.if_else(arrow.from_numpy(rows >= 0), column, transaction.base.samples.column(name, ids))
        transaction.put_table(tables.column_file(name, number), tables.column_table(column))
