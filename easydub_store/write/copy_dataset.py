"""What a copy carries besides models: labels, sequences, annotations and forget sets, a page at a time."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import warn
from easydub_store._base.wording import some
from easydub_store.storage.manifest import Content
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.tables import PAGE, SEQUENCES, n_pages, page_length, page_name, page_table
from easydub_store.write.draft import Draft

Write = Callable[[], None]


def clash(source: Snapshot, target: Snapshot, what: str) -> StoreError:
    return StoreError(f"{target.where} differs from {source.where} in {what}. Copy to a new place.")


def merge_dataset(source: Snapshot, draft: Draft, numbers: Sequence[int]) -> list[Write]:
    """Refuses any clash, and writes nothing. Returns what writes the tables that the draft still lacks."""
    ours, theirs = draft.dataset, source.dataset
    class_counts = {ours.n_classes, theirs.n_classes} - {None}
    if (ours.n_train, ours.n_val) != (theirs.n_train, theirs.n_val) or len(class_counts) > 1:
        raise clash(source, draft.base, "its numbers of samples or classes")
    if theirs.n_classes and not ours.n_classes:
        draft.describe(n_classes=theirs.n_classes, class_names=theirs.class_names)
    _merge_labels(source, draft)
    for number in numbers:
        indices = source.forget_indices(number)
        if number not in draft.forget_indices:
            draft.add_forget_set(source.all_forget_indices.records[number], indices)
        elif not np.array_equal(draft.forget_indices[number], indices):
            raise clash(source, draft.base, f"forget set {number}")
    return [*_merge_sequences(source, draft), *_merge_annotations(source, draft)]


def _content(store: Snapshot, name: str) -> Content | None:
    table = store.manifest.tables.get(name)
    return table.content if table else None


def _ids(store: Snapshot, page: int) -> Ints:
    return page * PAGE + np.arange(page_length(store.dataset, page))


def _merge_labels(source: Snapshot, draft: Draft) -> None:
    target, pages = draft.base, range(n_pages(source.dataset))
    names = ["samples", *(page_name("label", page) for page in pages)]
    if not source.dataset.n_labelled or all(_content(source, name) == _content(target, name) for name in names):
        return
    with tempfile.TemporaryFile() as file:
        merged = np.memmap(file, np.int32, "w+", shape=source.dataset.n_samples)
    is_new = False
    for ids in map(partial(_ids, source), pages):
        held, offered = target.samples.labels(ids), source.samples.labels(ids)
        if ((held >= 0) & (offered >= 0) & (held != offered)).any():
            raise clash(source, target, "its labels")
        merged[ids[0] : ids[-1] + 1] = np.maximum(held, offered)
        is_new |= bool((offered > held).any())
    if is_new:
        draft.set_labels(merged)


def _merge_sequences(source: Snapshot, draft: Draft) -> Iterator[Write]:
    target = draft.base
    if not source.dataset.n_sequences or _content(source, SEQUENCES) == _content(target, SEQUENCES):
        return
    if _content(target, SEQUENCES) is None:
        draft.describe(n_sequences=source.dataset.n_sequences)
        yield lambda: draft.put_table(SEQUENCES, source.stored_table(SEQUENCES))
    elif not np.array_equal(source.samples.offsets, target.samples.offsets):
        raise clash(source, target, "its sequences")


def _merge_annotations(source: Snapshot, draft: Draft) -> Iterator[Write]:
    """Where both give a sample a value, the source's is taken, since annotations may be corrected."""
    target, overwritten = draft.base, set()
    for column, kind in source.dataset.annotations.items():
        if draft.dataset.annotations.get(column, kind) != kind:
            raise clash(source, target, f"the type of the column {column!r}")
        draft.describe(annotations=draft.dataset.annotations | {column: kind})
        for page in range(n_pages(source.dataset)):
            offered, held = (_content(store, page_name(column, page)) for store in (source, target))
            if offered in (None, held):
                continue
            if held:
                ours = target.samples.column(column, _ids(target, page))
                merged = _merged_page(source, target, column, page)
                if merged.equals(ours):
                    continue
                if not merged.filter(ours.is_valid()).equals(ours.drop_null()):
                    overwritten.add(column)
            yield partial(_put_page, source, draft, column, page)
    if overwritten:
        warn(f"{target.where} had other values of {some(sorted(overwritten))}, which its older versions keep.")


def _merged_page(source: Snapshot, target: Snapshot, column: str, page: int) -> pa.Array:
    offered = source.samples.column(column, _ids(source, page))
    if _content(target, page_name(column, page)) is None:
        return offered
    return offered.fill_null(target.samples.column(column, _ids(target, page)))


def _put_page(source: Snapshot, draft: Draft, column: str, page: int) -> None:
    draft.put_table(page_name(column, page), page_table(_merged_page(source, draft.base, column, page)))
