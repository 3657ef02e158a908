"""Bringing in another store's methods, with the forget sets and reference models that they need, in one version."""

from functools import partial
from typing import Any

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import progress, warn
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.files import read_checked
from easydub_store.storage.inventory import checkpoint_files
from easydub_store.storage.keys import PRETRAIN, ModelRow, parse_array_name
from easydub_store.storage.manifest import ForgetSet
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.tables import KEY_FIELDS
from easydub_store.write.append import SAMPLES_PROBED
from easydub_store.write.draft import Draft
from easydub_store.write.finished import save_checkpoint
from easydub_store.write.labels import fill_in_labels
from easydub_store.write.merge_plan import MergePlan, Move, plan_merge
from easydub_store.write.rewrite import Destination, Extract, rewrite
from easydub_store.write.transaction import update

MOVES = pa.schema(
    [*KEY_FIELDS, ("their_forget_set", pa.int32()), ("outcome", pa.string()), ("n_models_added", pa.int64())]
)


def merge(ours: Snapshot, theirs: Snapshot, prefix: Any, dry_run: bool) -> tuple[Snapshot, pa.Table]:
    if not isinstance(prefix, str):
        raise StoreError(f"prefix is {prefix!r}, but must be text, such as 'lab2/'.")
    if not theirs.families():
        raise theirs.lacks("models to merge")

    def change(draft: Draft) -> MergePlan:
        plan = plan_merge(draft.base, theirs, prefix)
        _carry_out(draft, theirs, plan)
        return plan

    snapshot, plan = (ours, plan_merge(ours, theirs, prefix)) if dry_run else update(ours.backend, "merge", change)
    if any(move.outcome == "added" for move in plan.moves):
        _warn_of_doubts(ours, theirs)
    rows = [
        move.ours._asdict()
        | {"their_forget_set": move.theirs.forget_set, "outcome": move.outcome, "n_models_added": len(move.model_ids)}
        for move in plan.moves
    ]
    return snapshot, arrow.from_rows(rows, MOVES)


def _carry_out(draft: Draft, theirs: Snapshot, plan: MergePlan) -> None:
    moves = [move for move in plan.moves if move.outcome == "added"]
    if not moves:
        return
    _learn_classes(draft, theirs)
    for their_number, number in plan.forget_sets.items():
        if number not in draft.base.forget_set_numbers():
            indices = theirs.forget_indices(their_number)
            record = ForgetSet(number, len(indices), "added", theirs.forget_set_description(their_number))
            draft.add_forget_set(record, indices)
    with progress("Merging ensembles", len(moves)) as advance:
        for move in moves:
            _bring(draft, theirs, move, plan.forget_sets)
            advance(1)


def _learn_classes(draft: Draft, theirs: Snapshot) -> None:
    """Their logits mean nothing without their labels."""
    here, there = draft.dataset, theirs.dataset
    draft.describe(n_classes=here.n_classes or there.n_classes, class_names=here.class_names or there.class_names)
    if there.n_labelled:
        fill_in_labels(draft, theirs.samples.labels)


def _bring(draft: Draft, theirs: Snapshot, move: Move, numbers: dict[int, int]) -> None:
    backend, wanted = draft.base.backend, set(move.model_ids.tolist())

    def facts(model_id: int) -> ModelRow:
        return draft.once(
            (move.theirs, model_id), partial(_carry_row, theirs, theirs.models[move.theirs, model_id], backend)
        )

    for segment in theirs.segments(move.theirs):
        whole = Extract.of(segment)
        copies = {name: parse_array_name(name)[1] for name in whole.names}
        names = tuple(name for name, z in copies.items() if z is None or z in numbers)
        extract = whole._replace(names=names, model_ids=tuple(m for m in whole.model_ids if m in wanted))
        if extract.names and extract.model_ids:
            sets = {z: (numbers[z], draft.forget_indices[numbers[z]]) for z in copies.values() if z in numbers}
            write = partial(rewrite, theirs, extract, backend, into=Destination(move.ours, sets))
            draft.add_segment(draft.once((extract, move.ours, tuple(numbers.items())), write), facts)


def _carry_row(theirs: Snapshot, row: ModelRow, backend: Backend) -> ModelRow:
    for path, content in checkpoint_files(theirs.backend, [row]).items():
        row = row | save_checkpoint(backend, read_checked(theirs.backend, path, content, cached=False))
    return row


def _warn_of_doubts(ours: Snapshot, theirs: Snapshot) -> None:
    here, there = ours.dataset, theirs.dataset
    if _share_pretrain_models(ours, theirs):
        return
    if any(a and b and a != b for a, b in ((here.architecture, there.architecture), (here.recipe, there.recipe))):
        warn(
            f"{theirs.where} records another network or recipe, so its methods will not resemble this store's oracles."
        )
    elif not (here.n_labelled and there.n_labelled) and not (here.n_sequences and there.n_sequences):
        warn(
            f"{theirs.where} has no labels or pretrain models in common with this store, so only the numbers of "
            "samples could be compared. Make sure that they are the same samples, in the same order."
        )


def _share_pretrain_models(ours: Snapshot, theirs: Snapshot) -> bool:
    def fingerprints(store: Snapshot) -> set[bytes]:
        if not store.epochs(PRETRAIN, None):
            return set()
        key, probe = store.find(PRETRAIN, None), store.runs(None, None).ids(0, SAMPLES_PROBED)
        return {row.tobytes() for row in store.read(key, "margins", store.model_ids(key), probe)}

    return not fingerprints(ours).isdisjoint(fingerprints(theirs))
