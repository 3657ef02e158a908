"""Copying a store, or part of one, into a new store or into an earlier copy. Nothing there is ever removed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from easydub_store.errors import StoreError, some
from easydub_store.notices import progress
from easydub_store.parallel import run_threads
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.catalog import as_list, check_count
from easydub_store.storage.draft import Draft, key_of
from easydub_store.storage.files import read_checked
from easydub_store.storage.inventory import checkpoint_files, is_intact, segment_files
from easydub_store.storage.keys import parse_array_name
from easydub_store.storage.manifest import Content, Segment
from easydub_store.storage.rewrite import Extract, differing_models, rewrite
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.staging import Staging

_FILES_AT_ONCE = 4  # a shard is held in memory whole


class Subset(NamedTuple):
    method: Any = None
    forget_set: Any = None
    n_models: int | None = None
    logits: bool = True


def copy_store(source: Snapshot, backend: Backend, subset: Subset, before_commit: Callable[[Draft], None]) -> Snapshot:
    numbers = sorted(map(source.check_forget_set, as_list(subset.forget_set))) or source.forget_set_numbers()
    chosen = _choose(source, subset, numbers)
    while True:
        base = Snapshot.open_for_writing(backend)
        if result := _attempt(source, backend, base, numbers, chosen, before_commit):
            return result


def _choose(source: Snapshot, subset: Subset, numbers: list[int]) -> list[tuple[Segment, Extract]]:
    check_count("n_models", subset.n_models)
    methods = [name for name in as_list(subset.method) if "all" not in as_list(subset.method)]
    if unknown := [name for name in methods if name not in source.methods()]:
        source.find(unknown[0], None)  # raises, with the methods that there are
    kept_ids = {key: set(source.model_ids(key)[: subset.n_models].tolist()) for key in source.ensembles()}
    chosen = []
    for segment in source.manifest.segments:
        whole = Extract.of(segment)
        arrays = {name: parse_array_name(name) for name in whole.names}
        names = [
            n
            for n, (quantity, z) in arrays.items()
            if (subset.logits or quantity == "margins") and z in (None, *numbers)
        ]
        model_ids = [model for model in segment.model_ids if model in kept_ids[segment.key]]
        if (
            names
            and model_ids
            and segment.forget_set in (None, *numbers)
            and (not methods or segment.method in methods)
        ):
            chosen.append((segment, whole._replace(model_ids=tuple(model_ids), names=tuple(names))))
    return chosen


def _attempt(
    source: Snapshot,
    backend: Backend,
    base: Snapshot | None,
    numbers: list[int],
    chosen: list[tuple[Segment, Extract]],
    before_commit: Callable[[Draft], None],
) -> Snapshot | None:
    draft = Draft(base) if base else Draft.of_new_store(backend, source.dataset)
    _merge_dataset(source, draft, numbers)
    shared = {segment.id: segment for segment in draft.manifest.segments}
    same = [segment for segment, _ in chosen if shared.get(segment.id) == segment]
    lacking = [(s, part) for s, extract in chosen if s not in same for part in _lacking(source, draft.base, extract)]
    whole = [segment for segment, part in lacking if part == Extract.of(segment) and segment.id not in shared]
    partial = [(segment, part) for segment, part in lacking if segment not in whole]

    rows = {(key_of(row), row["model_id"]): row for row in source.table("models").to_pylist()}
    files = checkpoint_files(source.backend, (rows[part.key, model] for _, part in chosen for model in part.model_ids))
    for listed in run_threads(lambda segment: segment_files(source.backend, segment), same + whole, 8):
        files |= listed
    staging = Staging(backend, repr([(segment.metadata, segment.arrays, part) for segment, part in partial]))
    if lacking or draft.is_changed:
        staging.begin()
    copy_files(source.backend, backend, files)
    with progress("Copying parts of segments", len(partial)) as advance:
        for number, (_, part) in enumerate(partial):
            segment_id = staging.segment_id(number)
            whole.append(staging.finished(segment_id) or rewrite(source, part, backend, segment_id))
            staging.record(whole[-1])
            advance(1)
    for segment in whole:
        draft.add_segment(segment, lambda model, key=segment.key: rows[key, model])  # type: ignore[misc]
    if not draft.is_changed:
        backend.flush()
        return draft.base
    before_commit(draft)
    if result := draft.commit("copy"):
        staging.end()
    return result


def copy_files(source: Backend, target: Backend, files: dict[str, Content]) -> None:
    """Each file is checked as it is read. One that is already there, and intact, is left alone."""
    tops = {path.partition("/")[0] for path in files}
    present = {path: entry for top in tops for path, entry in target.walk(top).items()}

    def copy(path: str) -> None:
        if not is_intact(target, path, files[path], present.get(path)):
            target.write(path, read_checked(source, path, files[path], cached=False))
        advance(1)

    with progress("Copying files", len(files)) as advance:
        run_threads(copy, files, _FILES_AT_ONCE)
    sizes = {path: entry.size for top in tops for path, entry in target.walk(top).items()}
    if short := [target.where(path) for path, content in files.items() if sizes.get(path) != content.size]:
        raise StoreError(f"{some(short, 3)} did not arrive whole. Run the same command again.")


def _merge_dataset(source: Snapshot, draft: Draft, numbers: Sequence[int]) -> None:
    ours, theirs = draft.dataset, source.dataset
    if (ours.n_train, ours.n_val, ours.n_classes or theirs.n_classes) != (
        theirs.n_train,
        theirs.n_val,
        theirs.n_classes or ours.n_classes,
    ):
        raise _clash(source, draft.base, "its numbers of samples or classes")
    if theirs.n_classes and not ours.n_classes:
        draft.describe(n_classes=theirs.n_classes, class_names=theirs.class_names)
    held, offered = draft.labels, source.labels()
    if ((held >= 0) & (offered >= 0) & (held != offered)).any():
        raise _clash(source, draft.base, "its labels")
    if (offered > held).any():
        draft.set_labels(np.maximum(held, offered))
    for record in source.manifest.forget_sets:
        indices, known = source.forget_indices(record.number), draft.forget_indices.get(record.number)
        if known is not None and not np.array_equal(known, indices):
            raise _clash(source, draft.base, f"forget set {record.number}")
        if known is None and record.number in numbers:
            draft.add_forget_set(record, indices)
    # What a subset leaves behind keeps its numbers, so that it can follow later.
    draft.reserve_forget_sets(source.manifest.next_forget_set - 1)
    origin = Draft(source)
    for key in {*source.ensembles(), *(reservation.key for reservation in source.manifest.reservations)}:
        draft.reserve_models(key, origin.next_model_id(key) - 1)


def _lacking(source: Snapshot, target: Snapshot, extract: Extract) -> list[Extract]:
    """What the target does not have of an extract. What it does have must be the same."""
    if target.segments(extract.key) and target.splits(extract.key) != source.splits(extract.key):
        raise _clash(source, target, f"the splits of {extract.key}")
    missing: dict[int, list[str]] = defaultdict(list)
    for name in extract.names:
        held = {model for segment in target.segments(extract.key, name) for model in segment.model_ids}
        overlap = extract._replace(model_ids=tuple(m for m in extract.model_ids if m in held), names=(name,))
        if differing := differing_models(source, target, overlap):
            raise _clash(source, target, f"models {some(differing)} of {extract.key}")
        for model in set(extract.model_ids) - held:
            missing[model].append(name)
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for model in sorted(missing):
        groups[tuple(missing[model])].append(model)
    return [extract._replace(model_ids=tuple(models), names=names) for names, models in groups.items()]


def _clash(source: Snapshot, target: Snapshot, what: str) -> StoreError:
    return StoreError(f"{target.where} differs from {source.where} in {what}. Copy to a new place.")
