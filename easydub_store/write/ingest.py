"""Ingest: write the models of a tree that the store lacks as segments, and commit them all as one version.

Models that the store already has are read again only if their files have changed, and must then still be the same.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from easydub_store._base.arrays import Ints
from easydub_store._base.cluster import Cluster
from easydub_store._base.messages import Advance, StoreError, plural, progress, some, warn
from easydub_store.sources.tree import loading
from easydub_store.sources.tree.catalog import RawTree
from easydub_store.sources.tree.listing import Tree, TreeArray
from easydub_store.sources.tree.loading import Loader, Problems, SegmentSpec
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import PRETRAIN, EnsembleKey, MethodSet, Quantity, array_name
from easydub_store.storage.manifest import Segment
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.compare import first_difference, size_differences
from easydub_store.write.repair import repair
from easydub_store.write.rewrite import read_array
from easydub_store.write.staging import Staging
from easydub_store.write.transaction import Transaction, keep_trying

_COMPARED_AT_ONCE = 25
_CLASH_FIX = "Ingest this tree into a new store, or leave that forget set out with `forget_set=`."


class IngestOptions(NamedTuple):
    """What to take from a tree, and how, as `build_store` describes them."""

    forget_sets: Sequence[int] = ()
    n_models: int | None = None
    logits: bool = False
    labels: Any = None
    skip_incomplete: bool = False
    scheduler: Any = None


def ingest(tree: Tree, backend: Backend, options: IngestOptions) -> Snapshot:
    """Repair the store, and add a tree's models. After a lost race it plans again, and finds its segments staged."""
    known = tree.forget_sets(tree.method_sets)
    if unknown := [number for number in options.forget_sets if number not in known]:
        raise StoreError(f"{tree.where} has no forget set {some(unknown)}. Its forget sets are: {some(known, 20)}.")
    chosen = (None, *(options.forget_sets or known))
    method_sets = [each for each in tree.method_sets if each[1] in chosen and tree.models(each)]
    if not method_sets:
        path = tree.layout.files[0].path
        raise StoreError(f"{tree.where} has no margin or logit files like {path}. Download them, or try `layout=`.")
    options = options._replace(forget_sets=sorted(set(options.forget_sets)) or tree.forget_sets(method_sets))
    specs = _whole_ensembles(tree, method_sets, options)
    base = repair(backend, RawTree(tree, options.labels), {spec.key for spec in specs})
    return keep_trying(backend, base, lambda latest: _Attempt(tree, backend, latest, specs, options).run())


def _whole_ensembles(tree: Tree, method_sets: list[MethodSet], options: IngestOptions) -> list[SegmentSpec]:
    """List each ensemble's models that have any file, with all the arrays that a store keeps of them."""
    specs, without_logits = [], []
    for method_set in method_sets:
        for epoch in tree.models(method_set):
            key = EnsembleKey(*method_set, epoch)
            arrays = _stored_arrays(tree, key, "margins", options.forget_sets)
            if options.logits and epoch in tree.models(method_set, "logits"):
                arrays = _stored_arrays(tree, key, "logits", options.forget_sets) + arrays
            elif options.logits:
                without_logits.append(key)
            files = [tree.files(source) for array in arrays for source in tree.sources(array)]
            model_ids = {model for its_epoch, model in set().union(*files) if its_epoch == epoch}
            specs.append(SegmentSpec(key, tuple(sorted(model_ids)), tuple(arrays)))
    if len(without_logits) == len(specs):
        raise StoreError(f"{tree.where} has no logit files. Download its logits folder, or leave out `logits=True`.")
    if without_logits:
        warn(f"{tree.where} has no logits for {some(without_logits, 3)}. Only margins are ingested there.")
    return specs


def _stored_arrays(tree: Tree, key: EnsembleKey, quantity: Quantity, forget_sets: Sequence[int]) -> list[TreeArray]:
    """List the arrays that a store keeps of one quantity: all samples, and the copies of forget columns."""
    whole = TreeArray(key.method, key.forget_set, quantity)
    if key.method != PRETRAIN:
        return [whole, whole._replace(samples="forget")] if quantity == "margins" else [whole]
    copied = [number for number in sorted(forget_sets, key=str) if tree.has_copies(number, quantity)]
    return [whole, *(TreeArray(PRETRAIN, number, quantity, "forget") for number in copied)]


class _Attempt:
    """One try at making the version after `base`."""

    def __init__(
        self, tree: Tree, backend: Backend, base: Snapshot | None, specs: list[SegmentSpec], options: IngestOptions
    ) -> None:
        self._tree = tree
        self._specs = specs
        self._options = options
        self._problems = Problems()
        self._new: list[SegmentSpec] = []
        self._changed: list[SegmentSpec] = []  # in the store, but from files that may have changed since
        for spec in specs:
            self._plan(spec, base.segments(spec.key) if base else [])
        self._method_sets = list(dict.fromkeys(spec.key[:2] for spec in specs))
        measured = tree.measure_dataset(self._method_sets)
        if base and measured and (found := size_differences(base.dataset, measured)):
            raise StoreError(f"{tree.where} does not fit {base.where}: {some(found)}. Ingest it into a new store.")
        if base:
            self._transaction = Transaction(base)
        elif measured and self._new:
            self._transaction = Transaction.of_new_store(backend, measured)
        else:
            raise loading.unreadable(tree, self._new)
        self._transaction.set(dataset=tree.with_classes(self._transaction.dataset, self._method_sets))
        self._loader = Loader(tree, self._transaction.dataset, problems=self._problems)

    def run(self) -> Snapshot | None:
        """Return the new version, or None if another writer made that version first."""
        self._add_labels()
        self._add_forget_sets()
        staging = Staging(self._transaction.base, self._loader.fingerprint(self._new))
        is_writing = not self._problems and (self._new or self._transaction.is_changed)
        if is_writing:
            staging.begin()
        segments = self._read_models(staging)
        if self._problems:
            if is_writing:
                staging.discard()
            raise self._problems.report(self._tree)
        result = None if staging.is_lost() else self._commit(segments)
        if result and is_writing:
            staging.end()
        return result

    def _plan(self, spec: SegmentSpec, stored: list[Segment]) -> None:
        """Sort what is wanted of one ensemble into segments to write, and stored arrays to compare."""
        key, model_ids, arrays = spec
        lacking = {}
        incomplete = set()
        for array in arrays:
            lacking[array] = set(model_ids).difference(*(s.model_ids for s in stored if array.name in s.arrays))
            if self._options.skip_incomplete:
                incomplete |= lacking[array] - self._tree.complete_models(array, key.epoch)
        if incomplete:
            warn(f"Skipped {plural(len(incomplete), 'incomplete model')} of {key}: {some(sorted(incomplete))}.")
        usable = [model for model in model_ids if model not in incomplete]
        wanted = set(usable[: self._options.n_models])
        self._new += loading.specs_for(key, {array: models & wanted for array, models in lacking.items()})
        for segment in stored:
            if segment.origin == "ingested":
                self._changed += self._possibly_changed(segment, arrays, wanted)
            else:
                self._check_ids_are_free(segment)

    def _possibly_changed(
        self, segment: Segment, arrays: Sequence[TreeArray], wanted: set[int]
    ) -> Iterator[SegmentSpec]:
        """Yield the segment's arrays whose files no longer have the stamps that they were ingested with."""
        for array in arrays:
            stored = segment.arrays.get(array.name)
            if stored and self._tree.stamp(array, segment.epoch, segment.model_ids) != stored.source:
                model_ids = wanted.intersection(segment.model_ids, self._tree.complete_models(array, segment.epoch))
                yield SegmentSpec(segment.key, tuple(sorted(model_ids)), (array,))

    def _check_ids_are_free(self, segment: Segment) -> None:
        source = self._tree.sources(TreeArray(segment.method, segment.forget_set, "margins"))[0]
        for model in segment.model_ids:
            if file := self._tree.files(source).get((segment.epoch, model)):
                cause = f"clashes with a model that was {segment.origin} under its id"
                self._problems.add(file.path, cause, _CLASH_FIX)

    def _add_labels(self) -> None:
        stored = self._transaction.labels
        labels = loading.find_labels(self._loader, self._method_sets, self._options.labels, stored)
        if not np.array_equal(labels, stored):
            self._transaction.set_labels(labels)
        if (labels >= 0).all():
            self._loader.labels = labels

    def _add_forget_sets(self) -> None:
        """Settle the order of each set, which must be what the store already has under that number."""
        tree, loader, transaction = self._tree, self._loader, self._transaction
        stored = transaction.forget_indices
        in_use = {array.forget_set for spec in self._new for array in spec.arrays}
        # A number that a user's own set took is a clash even where the tree's set was not asked for.
        own = {record.number for record in transaction.manifest.forget_sets if record.origin != "ingested"}
        for number in sorted(own.intersection(tree.index_files).union(self._options.forget_sets)):
            if not loader.add_forget_set(number):
                continue
            if number in in_use or not transaction.has_forget_set(number):
                loading.confirm_order(loader, number)
            elif np.array_equal(np.sort(loader.indices[number]), stored(number)):
                loader.indices[number] = stored(number)
            indices = loader.indices[number]
            if not transaction.has_forget_set(number) or _can_reorder(transaction, number, indices):
                transaction.add_forget_set(tree.describe_forget_set(number, indices), indices)
            elif not np.array_equal(indices, stored(number)):
                self._problems.add(tree.index_path(number), f"differs from the store's forget set {number}", _CLASH_FIX)
                del loader.indices[number]

    def _read_models(self, staging: Staging) -> list[Segment]:
        """Compare the changed models and write the new."""
        loader = self._loader
        new = self._new
        scheduler = self._options.scheduler
        with progress("Reading models", sum(len(spec.model_ids) for spec in new + self._changed)) as advance:
            for spec in self._changed:
                self._compare(spec, advance)
            if scheduler is None or not new or self._problems:
                return loader.write_all(partial(_write, loader, staging), new, advance)
            cluster = Cluster(scheduler, (loader, staging), self._tree.backend, staging.backend)
            written = {}
            for spec, (segment, problems) in cluster.map(_write_on_worker, new):
                written[staging.segment_id(spec)] = segment
                self._problems.update(problems)
                advance(len(spec.model_ids))
            return [segment for spec in new if (segment := written[staging.segment_id(spec)])]

    def _compare(self, spec: SegmentSpec, advance: Advance) -> None:
        key, model_ids, [array] = spec
        base = self._transaction.base
        sample_ids = base.sample_ids("forget" if array.samples == "forget" else None, array.forget_set)
        for start in range(0, len(model_ids), _COMPARED_AT_ONCE):
            batch = spec._replace(model_ids=model_ids[start : start + _COMPARED_AT_ONCE])
            stored = read_array(base, key, array.name, np.array(batch.model_ids), sample_ids)
            for (model, rows), values in zip(self._loader.models(batch), stored, strict=True):
                if rows and (at := first_difference(values, rows[array])):
                    path = self._loader.path_holding(array, key.epoch, model, int(sample_ids[at[0]]))
                    self._problems.add(path, "differs from what the store holds for that model", _CLASH_FIX)
                advance(1)

    def _commit(self, segments: list[Segment]) -> Snapshot | None:
        tree, transaction = self._tree, self._transaction
        self._problems.warn()
        for segment in segments:
            rows = defaultdict(dict, tree.model_rows(transaction.dataset, segment.key))
            transaction.add_segment(segment, rows.__getitem__)
        # What was left out keeps its numbers, so that it can follow later.
        transaction.reserve_forget_sets(max([0, *tree.forget_sets(tree.method_sets)]))
        transaction.reserve_models({spec.key: spec.model_ids[-1] for spec in self._specs})
        return transaction.commit("ingest") if transaction.is_changed else transaction.base


def _can_reorder(transaction: Transaction, number: int, indices: Ints) -> bool:
    """Whether a stored set may still change its order, which it may until an array depends on it."""
    stored = transaction.forget_indices(number)
    name = array_name("margins", number)
    if np.array_equal(stored, indices) or not np.array_equal(np.sort(stored), np.sort(indices)):
        return False
    return not any(each.forget_set == number or name in each.arrays for each in transaction.manifest.segments)


def _write(loader: Loader, staging: Staging, spec: SegmentSpec, advance: Advance) -> Segment | None:
    segment_id = staging.segment_id(spec)
    if segment := staging.finished(segment_id):
        advance(len(spec.model_ids))
    elif segment := loader.write(spec, staging.backend, segment_id, advance):
        staging.record(segment)
    return segment


def _write_on_worker(context: tuple[Loader, Staging], spec: SegmentSpec) -> tuple[Segment | None, Problems]:
    shared, staging = context
    loader = replace(shared, problems=Problems())
    segment = _write(loader, staging, spec, lambda n_models: None)
    staging.backend.flush()
    return segment, loader.problems
