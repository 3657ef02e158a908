"""Ingest: survey the tree, plan, write segments, and commit them all as one version."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import warn
from easydub_store._base.wording import plural, some
from easydub_store.sources.tree import survey
from easydub_store.sources.tree.alignment import confirm_order
from easydub_store.sources.tree.assemble import Assembler, Unit
from easydub_store.sources.tree.folders import Family, Tree
from easydub_store.sources.tree.labels import find_labels
from easydub_store.sources.tree.problems import ClashError, Problems
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import EnsembleKey, array_name
from easydub_store.storage.manifest import Dataset
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.draft import Draft
from easydub_store.write.ingest.plan import IngestPlan, make_plan, whole_ensembles
from easydub_store.write.ingest.transfer import Transfer
from easydub_store.write.staging import Staging


@dataclass(frozen=True)
class IngestJob:
    families: list[Family]
    forget_sets: list[int]
    units: list[Unit]
    n_models: int | None = None
    skip_incomplete: bool = False
    labels: Any = None
    find_labels: bool = True
    find_checkpoints: bool = True
    scheduler: Any = None
    before_commit: Callable[[Draft], None] = lambda draft: None
    is_cache: bool = False


def whole_tree(tree: Tree, forget_sets: Sequence[int], logits: bool, **options: Any) -> IngestJob:
    """Everything in the tree, or in some of its forget sets."""
    available = sorted({*tree.index_files, *(number for _, number in tree.families if number is not None)})
    if unknown := [number for number in forget_sets if number not in available]:
        raise StoreError(f"{tree.where} has no forget set {some(unknown)}. Its forget sets are: {some(available, 20)}.")
    families = [f for f in tree.families if (not forget_sets or f[1] in (None, *forget_sets)) and tree.models(f)]
    if not families:
        example = tree.layout.files[0].path
        raise StoreError(f"{tree.where} has no margin or logit files like {example}. Download them, or try `layout=`.")
    chosen = sorted(forget_sets or {*tree.index_files, *(number for _, number in families if number is not None)})
    return IngestJob(families, chosen, whole_ensembles(tree, families, chosen, logits), **options)


def ingest(tree: Tree, backend: Backend, job: IngestJob) -> Snapshot:
    while True:
        base = Snapshot.open_for_writing(backend)
        # After a lost race the plan is made again; if it is the same, it finds its segments already staged.
        if result := _Attempt(tree, backend, base, job).run():
            return result


class _Attempt:
    def __init__(self, tree: Tree, backend: Backend, base: Snapshot | None, job: IngestJob) -> None:
        self.tree, self.backend, self.base, self.job = tree, backend, base, job
        self.problems = Problems()
        self.indices = survey.read_indices(tree, job.forget_sets, self.problems)
        dataset = self._dataset()
        self.assembler = Assembler(tree, dataset, self.indices, None, self.problems)
        self.draft = Draft(base) if base else dataset and Draft.of_new_store(backend, dataset)

    def run(self) -> Snapshot | None:
        job, draft = self.job, self.draft
        plan = make_plan(self.assembler, self.base, job.units, job.n_models, job.skip_incomplete)
        if draft:
            draft.is_cache = job.is_cache
            self._settle_forget_sets(draft, plan)
        staging = Staging(self.backend, self.base, self._fingerprint(plan))
        is_writing = bool(draft and not self.problems and (plan.new or draft.is_changed))
        if is_writing:
            staging.begin()
        segments = Transfer(self.assembler, self.backend, self.base, staging).run(plan, job.scheduler)
        if self.problems or not draft or (job.units and not (self.base or segments)):
            if is_writing:
                staging.discard()
            if self.problems:
                raise self.problems.report(self.tree.where)
            raise StoreError(f"{self.tree.where} has no model with a readable array for each split. Download the rest.")
        for doubt in sorted(self.assembler.doubts):
            warn(doubt)
        if narrowed := self.assembler.narrowed:
            warn(f"Narrowed {plural(len(narrowed), 'float64 file')} to float32, such as {min(narrowed)}.")
        for segment in segments:
            checkpoints = self.tree.checkpoints(segment.key) if job.find_checkpoints else {}
            draft.add_segment(segment, survey.model_facts(draft.dataset, segment.key, checkpoints))
        self._reserve(draft)
        if draft.is_changed:
            job.before_commit(draft)
        result = draft.commit("ingest") if draft.is_changed else self.base
        if result and is_writing:
            staging.end()
        return result

    def _dataset(self) -> Dataset | None:
        tree, families = self.tree, self.job.families
        measured = survey.measure_dataset(tree, families, self.indices)
        dataset = self.base.dataset if self.base else measured
        if measured and dataset and (measured.n_train, measured.n_val) != (dataset.n_train, dataset.n_val):
            raise ClashError(
                f"{tree.where} has {measured.n_train:,} training and {measured.n_val:,} validation samples, but "
                f"{self.backend.where()} has {dataset.n_train:,} and {dataset.n_val:,}. Ingest it into a new store."
            )
        if dataset:
            survey.drop_bad_indices(tree, self.indices, dataset, self.problems)
        return dataset

    def _settle_labels(self, draft: Draft, plan: IngestPlan) -> None:
        tree, job, assembler = self.tree, self.job, self.assembler
        units = plan.new + plan.to_compare
        derived = [unit.key for unit in units if tree.source_quantity(unit.key[:2], "margins") == "logits"]
        wants_labels = job.find_labels or bool(derived)
        has_logits = any(quantity == "logits" for unit in units for quantity, _ in unit.parts)
        if not draft.dataset.n_classes and (wants_labels or has_logits):
            if n_classes := survey.count_classes(tree, job.families):
                names = draft.dataset.class_names
                draft.describe(n_classes=n_classes, class_names=names if len(names) == n_classes else ())
            assembler.dataset = draft.dataset
        if not wants_labels:
            return
        stored = draft.labels
        labels = find_labels(assembler, job.families, job.labels, stored)
        if not np.array_equal(labels, stored):
            draft.set_labels(labels)
        if (labels >= 0).all():
            assembler.labels = labels
        elif derived:
            raise StoreError(
                f"{tree.where} has logits but no margins for {some(derived, 3)}, and margins need every label. "
                "Pass `labels=`, with the training set's labels and then the validation set's."
            )

    def _settle_forget_sets(self, draft: Draft, plan: IngestPlan) -> None:
        """Fix each set's order, and hold it to what the store already has under that number."""
        tree, assembler = self.tree, self.assembler
        stored = draft.forget_indices
        in_use = {z for unit in plan.new for z in (unit.key.forget_set, *(part for _, part in unit.parts))}
        unsettled = [number for number in self.indices if number not in stored or number in in_use]
        for number, indices in self.indices.items():
            if number not in unsettled and np.array_equal(np.sort(indices), stored[number]):
                self.indices[number] = stored[number]
        self._settle_labels(draft, plan)
        for number in unsettled:
            self.indices[number] = confirm_order(assembler, number)
        # A number that a user's own set took is a clash even where the tree's set was not asked for.
        own = [record.number for record in draft.manifest.forget_sets if record.origin != "ingested"]
        others = [number for number in own if number in tree.index_files]
        for number, indices in (survey.read_indices(tree, others, self.problems) | self.indices).items():
            if number not in stored or _can_reorder(draft, number, indices):
                draft.add_forget_set(survey.describe_forget_set(tree, number, indices), indices)
            elif not np.array_equal(indices, stored[number]):
                self.problems.add_clash(tree.index_files[number].path, f"differs from the store's forget set {number}")
                self.indices.pop(number, None)

    def _reserve(self, draft: Draft) -> None:
        draft.reserve_forget_sets(max([0, *self.tree.index_files, *(z or 0 for _, z in self.tree.families)]))
        highest: dict[EnsembleKey, int] = {}
        for unit in self.job.units:
            in_tree = self.tree.models(unit.key[:2]).get(unit.key.epoch, [])
            highest[unit.key] = max([highest.get(unit.key, 0), *in_tree, *unit.model_ids])
        draft.reserve_models(highest)

    def _fingerprint(self, plan: IngestPlan) -> str:
        units = [(unit.key, unit.model_ids, unit.arrays(), self.assembler.stamps(unit)) for unit in plan.new]
        labels = self.assembler.labels
        orders = {number: indices.tobytes() for number, indices in self.indices.items()}
        return repr((units, orders, labels if labels is None else labels.tobytes()))


def _can_reorder(draft: Draft, number: int, indices: Ints) -> bool:
    """A set that was ingested before any of its arrays has had no evidence for its order."""
    stored = draft.forget_indices[number]
    if np.array_equal(stored, indices) or not np.array_equal(np.sort(stored), np.sort(indices)):
        return False
    return not any(s.forget_set == number or array_name("margins", number) in s.arrays for s in draft.manifest.segments)
