"""Copying a store, or part of one, into a new store or an earlier copy. `merge` is the same under other keys.

A copy numbers its own versions. A tag must name the same contents there, so each tagged version is copied first, oldest
first, as a version of its own. Nothing is removed from the destination unless one of those tags still holds it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import astuple, replace

from easydub_store._base.arrays import Ints
from easydub_store._base.messages import StoreError, id_ranges, progress, some, warn
from easydub_store._base.threads import run_threads
from easydub_store.sources.tree.catalog import RawTree
from easydub_store.sources.tree.loading import group_models
from easydub_store.storage import tables
from easydub_store.storage.backends.base import Backend, RefusedError
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.files import FILES_AT_ONCE, checkpoint_files, is_intact, read_checked, segment_files
from easydub_store.storage.keys import (
    ORACLE,
    REFERENCES,
    EnsembleKey,
    ModelRow,
    parent_of,
    parent_text,
    parse_array_name,
)
from easydub_store.storage.manifest import Content, Segment, derived_id
from easydub_store.storage.selection import ALL, Selection
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.annotate import fill_in_labels
from easydub_store.write.compare import dataset_differences, differing_models, have_same_tables, matching_models
from easydub_store.write.history import tags_of
from easydub_store.write.ingest import IngestOptions, ingest
from easydub_store.write.repair import repair
from easydub_store.write.rewrite import Extract, rewrite
from easydub_store.write.staging import Staging
from easydub_store.write.transaction import Transaction, follow, keep_trying

Extracts = list[tuple[Segment, Extract]]  # segments of the source, and what is taken of each


class _Wanted(NamedTuple):
    """What is to be copied of one version."""

    source: Snapshot
    forget_sets: list[int]
    extracts: Extracts


class _DiffersError(StoreError):
    def __init__(self, source: Snapshot, target: Snapshot, what: str) -> None:
        super().__init__(f"{target.where} differs from {source.where}{what}. Copy to a new place.")


class KeyMapping(NamedTuple):
    """The names that a source's ensembles get in the destination."""

    forget_sets: Mapping[int, int]
    prefix: str = ""

    def __call__(self, key: EnsembleKey) -> EnsembleKey:
        method = key.method if key.method in REFERENCES else self.prefix + key.method
        return EnsembleKey(method, key.forget_set and self.forget_sets[key.forget_set], key.epoch)


def choose(source: Snapshot, models: Mapping[EnsembleKey, Ints], forget_sets: Iterable[int], logits: bool) -> Extracts:
    """Find what each segment has of these models, leaving out the copies of other forget sets' columns."""
    numbers = {None, *forget_sets}
    chosen = []

    def is_wanted(name: str) -> bool:
        quantity, number = parse_array_name(name)
        return number in numbers and (logits or quantity != "logits")

    for key, model_ids in models.items():
        wanted = set(model_ids.tolist())
        for segment in source.segments(key):
            ids = tuple(model for model in segment.model_ids if model in wanted)
            if ids and (names := tuple(sorted(filter(is_wanted, segment.arrays)))):
                chosen.append((segment, Extract.of(segment)._replace(model_ids=ids, names=names)))
    return chosen


def take_classes_and_labels(source: Snapshot, transaction: Transaction) -> None:
    """Fill in the classes and labels that the destination lacks, since logits mean nothing without them."""
    here, there = transaction.dataset, source.dataset
    transaction.describe(n_classes=here.n_classes or there.n_classes, class_names=here.class_names or there.class_names)
    if there.n_labelled and not have_same_tables(transaction.base, source, "samples", "label/"):
        fill_in_labels(transaction, source.samples.labels)


class Copier:
    """Brings a source's models into a transaction under a mapping of keys, with their rows and checkpoints."""

    def __init__(self, source: Snapshot, transaction: Transaction, mapping: KeyMapping) -> None:
        self._source, self._transaction, self._mapping = source, transaction, mapping
        self._target = Snapshot(transaction.base.backend, transaction.manifest)
        self._taken = {segment.id for segment in transaction.manifest.segments}
        self._files: dict[str, tuple[str, Content]] = {}  # still to be copied, by their paths in the destination
        self._can_be_parent = cache(self._names_same_models)

    def as_files(self, segment: Segment) -> Segment:
        """Take a whole segment, byte for byte. Its key must map to itself."""
        copied = replace(segment, id=self._id_for(segment.id))
        for path, content in segment_files(self._source.backend, segment).items():
            self._files[path.replace(segment.folder, copied.folder, 1)] = path, content
        return copied

    def rewritten(self, extract: Extract, segment_id: str | None = None) -> Segment:
        """Write the values anew, with forget columns in the destination's order."""
        numbers = {z: self._mapping.forget_sets[z] for _, z in map(parse_array_name, extract.names) if z}
        forget_sets = {theirs: (ours, self._transaction.forget_indices(ours)) for theirs, ours in numbers.items()}
        return rewrite(self._source, extract, self._target.backend, segment_id, self._mapping(extract.key), forget_sets)

    def add(self, segments: Iterable[tuple[EnsembleKey, Segment]]) -> None:
        """Add segments, each given with its key in the source, and copy the files that they still need."""
        for key, segment in segments:
            self._transaction.add_segment(segment, partial(self._row, key))
        if self._files:
            with self._source.reading():
                self._copy_files()

    def _row(self, key: EnsembleKey, model_id: int) -> ModelRow:
        row = dict(self._source.models[key, model_id])
        for path, content in checkpoint_files(self._source.backend, [row]).items():
            source_id = path.removeprefix("checkpoints/").removesuffix(".pt")
            row["checkpoint"] = f"checkpoints/{self._id_for(source_id)}.pt"
            self._files[row["checkpoint"]] = path, content
        if parent := parent_of(row):
            its_key, its_id = parent
            row["parent"] = parent_text(self._mapping(its_key), its_id) if self._can_be_parent(its_key) else None
        return row

    def _names_same_models(self, key: EnsembleKey) -> bool:
        """Whether the ensemble's name means the same models in the destination. Others must not become parents."""
        if key.forget_set and key.forget_set not in self._mapping.forget_sets:
            return False
        ours = self._mapping(key)
        return not self._target.segments(ours) or len(matching_models(self._target, ours, self._source, key)) > 0

    def _copy_files(self) -> None:
        """Copy the waiting files, checking each. One that an earlier run left there, intact, is not sent again."""
        source = self._source.backend
        target = self._target.backend
        files = self._files
        present = target.walk_tops(files)

        def copy(path: str) -> None:
            if not is_intact(target, path, files[path][1], present.get(path)):
                target.write(path, read_checked(source, *files[path], cached=False))
            advance(1)

        with progress("Copying files", len(files)) as advance:
            run_threads(copy, files, FILES_AT_ONCE)
        sizes = {path: entry.size for path, entry in target.walk_tops(files).items()}
        short = [target.where(path) for path, (_, content) in files.items() if sizes.get(path) != content.size]
        base = self._transaction.base
        # After another job's commit, such as a prune's, this try will lose the race anyway.
        if short and not (base.version and follow(base).version > base.version):
            raise StoreError(f"{some(short, 3)} did not arrive whole. Run the same command again.")

    def _id_for(self, source_id: str) -> str:
        """Choose a file's id in the destination, which is the source's where possible."""
        last_prune = self._target.manifest.last_prune
        new_id = source_id
        if last_prune or "/" not in source_id:  # a prune may still be deleting an earlier copy, or it is of format 1
            new_id = derived_id(source_id, last_prune)
        while new_id in self._taken:  # by the same segment under an earlier name
            new_id = derived_id(new_id, last_prune)
        return new_id


def copy_into(backend: Backend, source: Catalog, selection: Selection, logits: bool) -> Snapshot:
    if isinstance(source, RawTree):  # copying a raw tree is ingesting it
        tree = source.tree
        if selection.methods:
            raise StoreError(f"{tree.where} is a raw tree, which is copied with all its methods. Leave out `method=`.")
        logits = logits and any(tree.models(each, "logits") for each in tree.method_sets[:2])
        return ingest(tree, backend, IngestOptions(selection.forget_sets, selection.n_models, logits))
    assert isinstance(source, Snapshot)
    wanted = _select(source, selection, logits)
    keys = {segment.key for segment, _ in wanted.extracts}
    is_whole = logits and selection in (Selection(), Selection(methods=(ALL,)))
    tagged = _tagged_versions(source, is_whole)
    copy = _Copy(backend, repair(backend, source, keys, tagged))
    for name, version in tagged.items():
        copy.bring_tag(name, version)
    result = copy.bring(wanted)
    numbers = {key.forget_set for key in keys if key.forget_set}
    if lacking := sorted(z for z in numbers if source.has(ORACLE, z) and not result.has(ORACLE, z)):
        warn(
            f"{result.where} cannot score these models, since the oracles of forget set {some(lacking)} were not "
            "copied. To bring them, copy again with `method='oracle'`."
        )
    return result


def _tagged_versions(source: Snapshot, is_whole: bool) -> dict[str, Snapshot]:
    """Open the tagged versions that go with a copy, by name, oldest first."""
    tags = tags_of(source)
    names = sorted((name for name in tags if tags[name] <= source.version), key=tags.__getitem__)
    if names and not is_whole:
        warn(f"The tag {some(names)} was not copied, since a subset would give other results under the same name.")
        return {}
    return {name: Snapshot.open(source.backend, tags[name]) or source for name in names}


def _select(source: Snapshot, selection: Selection, logits: bool) -> _Wanted:
    """Choose the forget sets and segments to copy. Named methods bring only their own sets, unless they have none."""
    numbers = selection.forget_sets_in(source)
    methods = set(selection.methods_in(source))
    if selection.methods and ALL not in selection.methods and not selection.forget_sets:
        numbers = sorted({z for method, z in source.method_sets() if method in methods and z is not None}) or numbers
    keys = [key for key in source.ensembles() if key.method in methods and key.forget_set in (None, *numbers)]
    models = {key: source.model_ids(key)[: selection.n_models] for key in keys}
    return _Wanted(source, numbers, choose(source, models, numbers, logits))


class _Copy:
    """The commits of one copy, which all go to the store that was there when it began."""

    def __init__(self, backend: Backend, base: Snapshot | None) -> None:
        self._backend = backend
        self._base = base
        self._tagged: set[int] = set()  # the destination's versions that are the same as a tagged one of the source

    def bring_tag(self, name: str, source: Snapshot) -> None:
        """Give the destination a version that is the same as `source`, under this tag, or warn that it has none."""
        everything = _select(source, Selection(), logits=True)
        try:
            self._backend.begin_writing(is_append=True)
        except RefusedError:
            warn(f"The tag {name} was not copied, since {self._backend.where()} can take only a store's first version.")
            return
        with suppress(_DiffersError):
            if not self._base or name not in self._base.manifest.tags:
                self._tagged.add(self.bring(everything, tag=name).version)
                return
            held = Snapshot.open(self._backend, name) or self._base
            plan = _Plan(everything, Transaction(held))
            if plan.is_empty and not plan.has_surplus():
                self._tagged.add(held.version)
                return
        warn(
            f"The tag {name} was not copied, since {self._backend.where()} already holds something that the tagged "
            "version does not, or has a tag of that name. A copy to a new place gets every tag."
        )

    def bring(self, wanted: _Wanted, tag: str | None = None) -> Snapshot:
        """Commit what the destination lacks. With `tag`, it must then be the same as the source, and gets that tag."""
        source = wanted.source

        def attempt(base: Snapshot | None) -> Snapshot | None:
            bare = replace(source.dataset, n_labelled=0, n_sequences=0, annotations={})
            transaction = Transaction(base) if base else Transaction.of_new_store(self._backend, bare)
            plan = _Plan(wanted, transaction, may_drop=transaction.base.version in self._tagged)
            if tag:
                if tag in transaction.manifest.tags or plan.has_surplus():
                    raise _DiffersError(source, transaction.base, "")
                transaction.set(dataset=source.dataset)
                transaction.tag(tag, transaction.version)
            return plan.commit()

        self._base = keep_trying(self._backend, self._base, attempt)
        return self._base


class _Plan:
    """What the destination lacks of one version. Making the plan refuses any clash, and writes nothing.

    With `may_drop`, a tag holds all that the destination has, so whatever the source no longer has is left out.
    """

    def __init__(self, wanted: _Wanted, transaction: Transaction, may_drop: bool = False) -> None:
        self._source = wanted.source
        self._transaction = transaction
        self._target = transaction.base
        self._tables: dict[str, Callable[[], pa.Table | None]] = {}  # to be written, by name
        self._overwritten: set[str] = set()  # annotations
        self._has_own_annotations = False
        if may_drop:
            self._move_to_source()
        else:
            self._add_to_dataset(wanted.forget_sets)
        held = set(map(_without_id, transaction.manifest.segments))
        new = [(segment, extract) for segment, extract in wanted.extracts if _without_id(segment) not in held]
        self._lacking = [(segment, part) for segment, extract in new for part in self._lacking_of(extract)]
        self.is_empty = not (self._lacking or self._tables or transaction.is_changed)
        self._reserve(wanted.extracts)

    def has_surplus(self) -> bool:
        """Whether the destination would then hold anything that the source does not."""
        source = self._source
        manifest = self._transaction.manifest
        our_facts, their_facts = astuple(manifest.dataset), astuple(source.dataset)
        keys = {segment.key for segment in manifest.segments}
        return (
            self._has_own_annotations
            or any(ours and ours != theirs for ours, theirs in zip(our_facts, their_facts, strict=True))
            or manifest.forget_sets != source.manifest.forget_sets
            or not _arrays_held(manifest.segments) <= _arrays_held(source.manifest.segments)
            or any(map(self._has_other_rows, keys))
        )

    def commit(self) -> Snapshot | None:
        """Carry out the plan and return the new version, or None if another writer made that version first."""
        source, transaction = self._source, self._transaction
        if self.is_empty and not transaction.is_changed:
            return self._target
        staging = Staging(self._target, "copy")
        staging.begin()
        for name, make in self._tables.items():
            transaction.put_table(name, make())
        copier = Copier(source, transaction, KeyMapping({number: number for number in source.forget_set_numbers()}))
        whole = [segment for segment, extract in self._lacking if extract == Extract.of(segment)]
        parts = [(segment, extract) for segment, extract in self._lacking if extract != Extract.of(segment)]
        with source.reading():
            segments = run_threads(copier.as_files, whole, FILES_AT_ONCE)
        with progress("Copying parts of segments", len(parts)) as advance:
            for segment, extract in parts:
                segments.append(staging.resume_or_write((segment, extract), partial(copier.rewritten, extract)))
                advance(1)
        copier.add((segment.key, segment) for segment in segments)
        if staging.is_lost() or not (result := transaction.commit("copy")):
            return None
        staging.end()
        if columns := sorted(self._overwritten):
            warn(f"{result.where} had other values of {some(columns)}, which its older versions keep.")
        return result

    def _move_to_source(self) -> None:
        """Take the source's dataset and tables as they are, and drop each ensemble that it has changed."""
        source, target = self._source, self._target
        self._transaction.set(dataset=source.dataset, forget_sets=source.manifest.forget_sets)
        for name in sorted({*source.manifest.tables, *target.manifest.tables} - {"models"}):
            if _content(source, name) != _content(target, name):
                self._tables[name] = partial(source.sample_table, name)
        kept = set(map(_without_id, source.manifest.segments))
        for key in target.ensembles():
            is_kept = kept.issuperset(map(_without_id, target.segments(key)))
            n_same = len(target.model_ids(key) if is_kept else matching_models(target, key, source, key))
            if n_same < len(target.model_ids(key)) or self._has_other_rows(key):
                self._transaction.remove(*key)
            elif not is_kept:  # the source has only merged its segments
                self._transaction.drop([key])

    def _add_to_dataset(self, forget_sets: Sequence[int]) -> None:
        source, target, transaction = self._source, self._target, self._transaction
        if differences := dataset_differences(target, source):
            raise _DiffersError(source, target, f", which is of other samples: {'; '.join(differences)}")
        take_classes_and_labels(source, transaction)
        for number in forget_sets:
            indices = source.forget_indices(number)
            if not transaction.has_forget_set(number):
                transaction.add_forget_set(source.forget_set(number), indices)
            elif not np.array_equal(transaction.forget_indices(number), indices):
                raise _DiffersError(source, target, f" in forget set {number}")
        if source.dataset.n_sequences and not target.dataset.n_sequences:
            transaction.describe(n_sequences=source.dataset.n_sequences)
            self._tables[tables.SEQUENCES] = partial(source.sample_table, tables.SEQUENCES)
        if source.dataset.tokenizer and not target.dataset.tokenizer:
            transaction.describe(tokenizer=source.dataset.tokenizer)
        for column, kind in source.dataset.annotations.items():
            if target.dataset.annotations.get(column, kind) != kind:
                raise _DiffersError(source, target, f" in the type of the column {column!r}")
            transaction.describe(annotations=transaction.dataset.annotations | {column: kind})
            for file in range(tables.n_files(source.dataset)):
                self._add_annotations(column, file)

    def _add_annotations(self, column: str, file: int) -> None:
        """Join one file of a column. Where both have a value the source's is taken, since it may be a correction."""
        source, target = self._source, self._target
        name = tables.column_file(column, file)
        if _content(source, name) == _content(target, name):
            return
        if not _content(target, name):
            self._tables[name] = partial(source.sample_table, name)
            return

        def values(store: Snapshot) -> pa.Array:
            ids = file * tables.SAMPLES_PER_FILE + np.arange(tables.file_length(store.dataset, file))
            return store.samples.column(column, ids)

        ours, theirs = values(target), values(source)
        merged = theirs.fill_null(ours)
        self._has_own_annotations |= not merged.equals(theirs)
        if not merged.filter(ours.is_valid()).equals(ours.drop_null()):
            self._overwritten.add(column)
        if not merged.equals(ours):
            self._tables[name] = lambda: tables.column_table(values(source).fill_null(values(target)))

    def _lacking_of(self, extract: Extract) -> list[Extract]:
        """Return what the destination lacks of an extract, and check that what it has is the same."""
        source, target = self._source, self._target
        key = extract.key
        if not self._transaction.segments(key):
            return [extract]
        if target.splits(key) != source.splits(key):
            raise _DiffersError(source, target, f" in the splits of {key}")
        lacking = {}
        for name in extract.names:
            held = [model for segment in target.segments(key, name) for model in segment.model_ids]
            if differing := differing_models(source, key, target, key, name, np.intersect1d(extract.model_ids, held)):
                raise _DiffersError(source, target, f" in models {id_ranges(differing)} of {key}")
            lacking[name] = set(extract.model_ids).difference(held)
        return [extract._replace(model_ids=models, names=names) for names, models in group_models(lacking).items()]

    def _has_other_rows(self, key: EnsembleKey) -> bool:
        """Whether the destination records another cost, seed or the like for one of the ensemble's models."""
        ours = self._target.models
        theirs = self._source.models
        ignored = {"checkpoint": None}
        models = self._target.model_ids(key).tolist()
        return any(ours[key, model] | ignored != theirs.get((key, model), {}) | ignored for model in models)

    def _reserve(self, chosen: Extracts) -> None:
        """Reserve the ids and forget-set numbers that a subset leaves behind, so that they can follow later."""
        source = self._source
        self._transaction.reserve_forget_sets(source.manifest.next_forget_set - 1)
        highest = {reservation.key: reservation.next_id - 1 for reservation in source.manifest.reservations}
        copied = {(extract.key, extract.model_ids[-1]) for _, extract in chosen}
        for key in source.ensembles():
            if (key, last := int(source.model_ids(key)[-1])) not in copied:
                highest[key] = max(last, highest.get(key, 0))
        self._transaction.reserve_models(highest)


def _without_id(segment: Segment) -> str:
    return repr(replace(segment, id=""))


def _arrays_held(segments: Iterable[Segment]) -> set[tuple[EnsembleKey, str, int]]:
    return {(each.key, name, model) for each in segments for name in each.arrays for model in each.model_ids}


def _content(store: Snapshot, name: str) -> Content | None:
    table = store.manifest.tables.get(name)
    return table.content if table else None
