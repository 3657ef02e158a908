"""A user's columns into `samples`. Only the pages that they touch are written."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints, positions_in
from easydub_store._base.errors import FileError, naming
from easydub_store._base.notices import hint
from easydub_store._base.wording import plural, some
from easydub_store.sources.arrays.annotations import Annotations, read_annotations
from easydub_store.sources.arrays.sample_facts import check_classes
from easydub_store.sources.files.containers import name_of
from easydub_store.storage import tables
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.draft import Draft
from easydub_store.write.labels import fill_in_labels
from easydub_store.write.transaction import update


def annotate(base: Snapshot, source: Any) -> Snapshot:
    with naming(name_of(source, "The table")):
        given = read_annotations(source, base.dataset)
        snapshot, names = update(base.backend, "annotate", lambda draft: _apply(draft, given))
    hint(f"Annotated {plural(len(given.ids), given.key.removesuffix('_id'))} with: {some(names, 20)}.")
    return snapshot


def _apply(draft: Draft, given: Annotations) -> list[str]:
    """The store's own columns may come along, as when `samples` was exported and extended, but must agree."""
    base = draft.base
    held = {name.casefold(): name for name in base.samples.schema.names}
    columns = {held.get(name.casefold(), name): values for name, values in given.columns.items()}
    if "label" in columns:
        columns["label"] = _numbered(columns["label"], base.dataset.class_names)
    built_in = [name for name in columns if name in held.values() and name not in base.dataset.annotations]
    for name in built_in:
        _check_agrees(base, given, name, columns[name])
    own = {name: _as_stored(base, given, name, values) for name, values in columns.items() if name not in built_in}
    is_labelling = "label" in columns and _add_labels(draft, given, columns["label"])
    for name, values in own.items():
        _write_column(draft, given, name, values)
    return ["label"] * is_labelling + list(own)


def _numbered(labels: pa.ChunkedArray, class_names: tuple[str, ...]) -> pa.ChunkedArray:
    """Labels may be the classes' names, as when the store is created."""
    if labels.type != pa.string():
        return labels
    numbers = pc.index_in(labels, pa.array(class_names, pa.string()))
    return numbers if numbers.null_count == labels.null_count else labels


def _rows_of(base: Snapshot, given: Annotations, ids: Ints) -> Ints:
    """For consecutive sample ids, each one's row in the table, or -1."""
    keys = ids if given.key == "sample_id" else base.samples.sequence_of(ids)
    first, last = np.searchsorted(given.ids, [keys[0], keys[-1] + 1])
    rows = positions_in(given.ids[first:last], keys)
    return np.where(rows < 0, -1, rows + first)


def _rows_by_page(base: Snapshot, given: Annotations) -> Iterator[tuple[int, Ints, Ints]]:
    """For each page that is touched: its number, its sample ids, and their rows."""
    for page, ids in enumerate(base.runs(None, None).blocks(tables.PAGE)):
        if (rows := _rows_of(base, given, ids)).max() >= 0:
            yield page, ids, rows


def _at(values: pa.ChunkedArray, rows: Ints) -> pa.Array:
    return values.take(arrow.from_numpy(rows, rows >= 0)).combine_chunks()


def _check_agrees(base: Snapshot, given: Annotations, name: str, values: pa.ChunkedArray) -> None:
    for _, ids, rows in _rows_by_page(base, given):
        ours, theirs = base.samples.column(name, ids), _at(values, rows)
        is_lost = pc.and_(pc.is_null(ours), pc.is_valid(theirs)) if name != "label" else False
        differs = pc.or_kleene(pc.not_equal(ours.cast(pa.string()), theirs.cast(pa.string())), is_lost)
        if (at := pc.index(differs, True).as_py()) >= 0:
            raise FileError(
                f"gives sample {ids[at]} the {name} {theirs[at].as_py()!r}, but the store has {ours[at].as_py()!r}",
                f"Check the ids, or rename the column if it means something other than the store's own {name}.",
            )


def _add_labels(draft: Draft, given: Annotations, values: pa.ChunkedArray) -> bool:
    try:
        numbers = values.cast(pa.int64())
    except pa.ArrowException:
        raise FileError("has a label that is no whole number", "Number the classes, or rename the column.") from None

    def offered(ids: Ints) -> Ints:
        labels = pa.chunked_array([_at(numbers, _rows_of(draft.base, given, ids))])
        check_classes(arrow.to_numpy(labels.fill_null(0)), draft.dataset.n_classes, int(ids[0]))
        return arrow.to_numpy(labels)

    return fill_in_labels(draft, offered)


def _as_stored(base: Snapshot, given: Annotations, name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column that is only partly replaced keeps its type."""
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


def _write_column(draft: Draft, given: Annotations, name: str, values: pa.ChunkedArray) -> None:
    is_extended = draft.dataset.annotations.get(name) == str(values.type)
    draft.describe(annotations=draft.dataset.annotations | {name: str(values.type)})
    for page, ids, rows in _rows_by_page(draft.base, given):
        column = _at(values, rows)
        if is_extended:
            column = pc.if_else(arrow.from_numpy(rows >= 0), column, draft.base.samples.column(name, ids))
        draft.put_table(tables.page_name(name, page), tables.page_table(column))
