"""Copying a store, or part of one, into a new store or into an earlier copy. Nothing there is ever removed."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from easydub_store._base.errors import StoreError
from easydub_store._base.notices import progress
from easydub_store._base.threads import run_threads
from easydub_store._base.wording import some
from easydub_store.sources.tree.folders import Tree
from easydub_store.sources.tree.listing import TreeListing
from easydub_store.sources.tree.reader import TreeReader
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.files import FILES_AT_ONCE, is_intact, read_checked
from easydub_store.storage.inventory import checkpoint_files, segment_files
from easydub_store.storage.keys import EnsembleKey, ModelRow, parse_array_name
from easydub_store.storage.manifest import Content, Segment, derived_id
from easydub_store.storage.selection import ALL, Selection
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.copy_dataset import clash, merge_dataset
from easydub_store.write.draft import Draft
from easydub_store.write.ingest.run import IngestJob, ingest, whole_tree
from easydub_store.write.integrity.repair import repair
from easydub_store.write.rewrite import Extract, differing_models, rewrite
from easydub_store.write.staging import Staging


def copy_into(
    backend: Backend, source: Catalog, selection: Selection, logits: bool, before_commit: Callable[[Draft], None]
) -> Snapshot:
    if isinstance(source, TreeListing):
        return ingest_tree(source.tree, backend, _job_for(source.tree, selection, logits, before_commit))
    assert isinstance(source, Snapshot)
    numbers = _needed_forget_sets(source, selection)
    chosen = _choose(source, selection, numbers, logits)
    repair(backend, source, {segment.key for segment, _ in chosen}.__contains__)
    while True:
        base = Snapshot.open_for_writing(backend)
        if result := _attempt(source, backend, base, numbers, chosen, before_commit):
            return result


def ingest_tree(tree: Tree, backend: Backend, job: IngestJob) -> Snapshot:
    repair(backend, TreeReader(tree, job.labels), {unit.key for unit in job.units}.__contains__)
    return ingest(tree, backend, job)


def _job_for(tree: Tree, selection: Selection, logits: bool, before_commit: Callable[[Draft], None]) -> IngestJob:
    """Copying a raw tree is ingesting it."""
    if selection.methods:
        raise StoreError(f"{tree.where} is a raw tree, which is copied with all of its methods. Leave out `method=`.")
    logits = logits and any(tree.models(family, "logits") for family in tree.families[:2])
    return whole_tree(tree, selection.forget_sets, logits, n_models=selection.n_models, before_commit=before_commit)


def _needed_forget_sets(source: Snapshot, selection: Selection) -> list[int]:
    """Those that were named, or else those of the methods that were. Pretrain alone is scored on every one."""
    numbers, methods = selection.forget_sets_in(source), set(selection.methods_in(source))
    if selection.forget_sets or not selection.methods or ALL in selection.methods:
        return numbers
    return sorted({z for method, z in source.families() if method in methods and z is not None}) or numbers


def _choose(source: Snapshot, selection: Selection, sets: list[int], logits: bool) -> list[tuple[Segment, Extract]]:
    methods, numbers = set(selection.methods_in(source)), {None, *sets}
    quantities = ("margins", "logits") if logits else ("margins",)
    kept_ids = {key: set(source.model_ids(key)[: selection.n_models].tolist()) for key in source.ensembles()}
    chosen = []
    for segment in source.manifest.segments:
        whole = Extract.of(segment)
        arrays = {name: parse_array_name(name) for name in whole.names}
        names = [name for name, (quantity, z) in arrays.items() if quantity in quantities and z in numbers]
        model_ids = [model for model in segment.model_ids if model in kept_ids[segment.key]]
        if segment.forget_set in numbers and segment.method in methods and names and model_ids:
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
    write_tables = merge_dataset(source, draft, numbers)
    _reserve(source, draft, [extract for _, extract in chosen])
    held = set(map(_content_of, draft.manifest.segments))
    new = [(segment, extract) for segment, extract in chosen if _content_of(segment) not in held]
    lacking = [(segment, part) for segment, extract in new for part in _lacking(source, draft.base, extract)]
    if not lacking and not write_tables and not draft.is_changed:
        return draft.base

    staging = Staging(backend, base, "copy")
    staging.begin()
    for write in write_tables:
        write()
    files = _Files(source, draft)
    segments = run_threads(files.add_segment, [s for s, part in lacking if part == Extract.of(s)], FILES_AT_ONCE)
    facts = {(part.key, model): files.add_model(part.key, model) for _, part in lacking for model in part.model_ids}
    files.copy()
    parts = [(segment, part) for segment, part in lacking if part != Extract.of(segment)]
    with progress("Copying parts of segments", len(parts)) as advance:
        for segment, part in parts:
            segments.append(staging.resume_or_write((segment, part), partial(rewrite, source, part, backend)))
            advance(1)
    for segment in segments:
        draft.add_segment(segment, {model: facts[segment.key, model] for model in segment.model_ids}.__getitem__)
    before_commit(draft)
    if result := draft.commit("copy"):
        staging.end()
    return result


def _content_of(segment: Segment) -> str:
    return repr(replace(segment, id=""))


class _Files:
    """The files that are copied as they are, and the paths that they get."""

    def __init__(self, source: Snapshot, draft: Draft) -> None:
        self._source, self._target = source, draft.base
        self._taken = {segment.id for segment in draft.manifest.segments}
        self._files: dict[str, tuple[str, Content]] = {}  # by path in the target

    def add_segment(self, segment: Segment) -> Segment:
        renamed = replace(segment, id=self._id_for(segment.id))
        for path, content in segment_files(self._source.backend, segment).items():
            self._files[path.replace(segment.folder, renamed.folder, 1)] = path, content
        return renamed

    def add_model(self, key: EnsembleKey, model_id: int) -> ModelRow:
        row = self._source.models[key, model_id]
        if (key, model_id) in self._target.models:
            return row
        for path, content in checkpoint_files(self._source.backend, [row]).items():
            source_id = path.removeprefix("checkpoints/").removesuffix(".pt")
            row = row | {"checkpoint": f"checkpoints/{self._id_for(source_id)}.pt"}
            self._files[row["checkpoint"]] = path, content
        return row

    def copy(self) -> None:
        """Each file is checked as it is read. One that an earlier run left there, intact, is not sent again."""
        source, target, files = self._source.backend, self._target.backend, self._files
        tops = {path.partition("/")[0] for path in files}
        present = {path: entry for top in tops for path, entry in target.walk(top).items()}

        def copy(path: str) -> None:
            if not is_intact(target, path, files[path][1], present.get(path)):
                target.write(path, read_checked(source, *files[path], cached=False))
            advance(1)

        with progress("Copying files", len(files)) as advance:
            run_threads(copy, files, FILES_AT_ONCE)
        sizes = {path: entry.size for top in tops for path, entry in target.walk(top).items()}
        if short := [target.where(path) for path, (_, content) in files.items() if sizes.get(path) != content.size]:
            raise StoreError(f"{some(short, 3)} did not arrive whole. Run the same command again.")

    def _id_for(self, source_id: str) -> str:
        """The same, unless it is of format 1, or a prune of the target may still be deleting a copy under it."""
        last_prune, new_id = self._target.manifest.last_prune, source_id
        if last_prune or "/" not in source_id:
            new_id = derived_id(source_id, last_prune)
        while new_id in self._taken:  # by the same segment under an earlier name
            new_id = derived_id(new_id, last_prune)
        return new_id


def _reserve(source: Snapshot, draft: Draft, chosen: list[Extract]) -> None:
    """What a subset leaves behind keeps its numbers, so that it can follow later."""
    draft.reserve_forget_sets(source.manifest.next_forget_set - 1)
    highest = {reservation.key: reservation.next_id - 1 for reservation in source.manifest.reservations}
    copied = {(extract.key, extract.model_ids[-1]) for extract in chosen}
    for key in source.ensembles():
        if (key, last := int(source.model_ids(key)[-1])) not in copied:
            highest[key] = max(last, highest.get(key, 0))
    draft.reserve_models(highest)


def _lacking(source: Snapshot, target: Snapshot, extract: Extract) -> list[Extract]:
    """What the target does not have of an extract. What it does have must be the same."""
    if target.segments(extract.key) and target.splits(extract.key) != source.splits(extract.key):
        raise clash(source, target, f"the splits of {extract.key}")
    missing: dict[int, list[str]] = defaultdict(list)
    for name in extract.names:
        held = {model for segment in target.segments(extract.key, name) for model in segment.model_ids}
        overlap = extract._replace(model_ids=tuple(m for m in extract.model_ids if m in held), names=(name,))
        if differing := differing_models(source, target, overlap):
            raise clash(source, target, f"models {some(differing)} of {extract.key}")
        for model in set(extract.model_ids) - held:
            missing[model].append(name)
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for model in sorted(missing):
        groups[tuple(missing[model])].append(model)
    return [extract._replace(model_ids=tuple(models), names=names) for names, models in groups.items()]
