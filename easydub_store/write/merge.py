"""Merging: bringing in another store's methods, with the forget sets and reference models that they need."""

from collections import Counter
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store._base.messages import StoreError, id_ranges, itemised, plural, progress, warn
from easydub_store.storage.keys import ORACLE, PRETRAIN, REFERENCES, EnsembleKey
from easydub_store.storage.manifest import ForgetSet
from easydub_store.storage.segments import FINGERPRINTED_COLUMNS
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.tables import KEY_FIELDS
from easydub_store.write.add import check_method_name
from easydub_store.write.compare import dataset_differences, differing_models
from easydub_store.write.copy import Copier, KeyMapping, choose, take_classes_and_labels
from easydub_store.write.spool import deliver_kept
from easydub_store.write.transaction import Transaction, latest_for_reading, update

_SCHEMA = pa.schema(
    [*KEY_FIELDS, ("their_forget_set", pa.int32()), ("outcome", pa.string()), ("n_models_added", pa.int64())]
)


class _Move(NamedTuple):
    """One of the other store's ensembles, and its place here."""

    theirs: EnsembleKey
    ours: EnsembleKey
    model_ids: Ints  # those that come over
    outcome: Literal["added", "already here", "left out"]


def merge(ours: Snapshot, theirs: Snapshot, prefix: Any, dry_run: bool) -> tuple[Snapshot, pa.Table]:
    """Merge their store into ours. Return the resulting version, and a row for each of their ensembles."""
    if not isinstance(prefix, str):
        raise StoreError(f"prefix is {prefix!r}, but must be text, such as 'lab2/'.")
    if not theirs.method_sets():
        raise theirs.lacks("models to merge")

    def change(transaction: Transaction) -> tuple[list[_Move], str | None]:
        mapping, moves = _plan(transaction.base, theirs, prefix)
        models = {move.theirs: move.model_ids for move in moves if move.outcome == "added"}
        if models and not dry_run:
            _bring(transaction, theirs, mapping, models)
        return moves, _doubt_about(transaction.base, theirs) if models else None

    if dry_run:
        result = ours
        moves, doubt = change(Transaction(latest_for_reading(ours)))
    else:
        result, (moves, doubt) = update(deliver_kept(ours), "merge", change)
    if doubt:
        warn(doubt)
    if new_oracles := [move for move in moves if move.outcome == "added" and move.ours.method == ORACLE]:
        oracles = ", ".join(f"{plural(len(move.model_ids), 'model')} of {move.ours}" for move in new_oracles)
        warn(
            f"Oracles {'would come' if dry_run else 'came'} from {theirs.where}, since this store had none for their "
            f"forget set: {oracles}. Every method on that set is judged by them, yours too. To judge by "
            "your own, `remove()` them and add or train others."
        )
    rows = [
        move.ours._asdict()
        | {"their_forget_set": move.theirs.forget_set, "outcome": move.outcome, "n_models_added": len(move.model_ids)}
        for move in moves
    ]
    return result, arrow.from_rows(rows, _SCHEMA)


def _bring(transaction: Transaction, theirs: Snapshot, mapping: KeyMapping, models: dict[EnsembleKey, Ints]) -> None:
    take_classes_and_labels(theirs, transaction)
    for their_number, number in mapping.forget_sets.items():
        if not transaction.has_forget_set(number):
            indices = theirs.forget_indices(their_number)
            description = theirs.forget_set(their_number).description
            transaction.add_forget_set(ForgetSet(number, len(indices), "added", description), indices)
    copier = Copier(theirs, transaction, mapping)
    segments = []
    chosen = choose(theirs, models, mapping.forget_sets, logits=True)
    with progress("Merging segments", len(chosen)) as advance:
        for _, extract in chosen:
            segment = transaction.once((extract, repr(mapping)), partial(copier.rewritten, extract))
            segments.append((extract.key, segment))
            advance(1)
    copier.add(segments)


def _plan(ours: Snapshot, theirs: Snapshot, prefix: str) -> tuple[KeyMapping, list[_Move]]:
    """Work out what the merge would do, or raise an error that lists every clash. Nothing is written."""
    if differences := dataset_differences(ours, theirs):
        raise _refusal(ours, theirs, differences, "Only stores of the same samples, in the same order, can be merged.")
    mapping = KeyMapping(_match_forget_sets(ours, theirs), prefix)
    moves: list[_Move] = []
    clashes: list[str] = []
    for method, number in theirs.method_sets():
        keys = [EnsembleKey(method, number, epoch) for epoch in theirs.epochs(method, number)]
        method_set = mapping(keys[0])[:2]
        is_reference = method in REFERENCES
        check_method_name(method_set[0])
        if is_reference and (ours.has(*method_set) or any(move.ours[:2] == method_set for move in moves)):
            moves += [_Move(key, mapping(key), np.arange(0), "left out") for key in keys]
            continue
        if not is_reference and method_set[0] in REFERENCES:
            clashes.append(f"{method} would be called {method_set[0]}")
        if ours.has(*method_set):
            clashes += _clashes(ours, theirs, mapping, keys)
        for key in keys:
            lacking = np.setdiff1d(theirs.model_ids(key), ours.model_ids(mapping(key)))
            moves.append(_Move(key, mapping(key), lacking, "added" if len(lacking) else "already here"))
    arrivals = Counter(move.ours for move in moves if move.outcome == "added")
    clashes += [f"{key} would come from two forget sets with the same samples" for key, n in arrivals.items() if n > 1]
    if clashes:
        raise _refusal(ours, theirs, clashes, "Set theirs apart with another `prefix=`, or `rename()` the methods.")
    return mapping, sorted(moves, key=lambda move: move.ours.order())


def _refusal(ours: Snapshot, theirs: Snapshot, reasons: list[str], fix: str) -> StoreError:
    heading = f"{theirs.where} cannot be merged into {ours.where}, and nothing was changed:"
    return StoreError(itemised(heading, reasons, fix))


def _match_forget_sets(ours: Snapshot, theirs: Snapshot) -> dict[int, int]:
    """Match sets by their samples, in any order. One that has models there, and no match here, gets the next number."""
    numbers = {}
    next_number = ours.manifest.next_forget_set
    used = {number for _, number in theirs.method_sets()}
    for number in theirs.forget_set_numbers():
        same_size = [z for z in ours.forget_set_numbers() if ours.forget_set_size(z) == theirs.forget_set_size(number)]
        matches = [z for z in same_size if not ours.runs("forget", z) - theirs.runs("forget", number)]
        in_order = [z for z in matches if np.array_equal(ours.forget_indices(z), theirs.forget_indices(number))]
        if matches:
            numbers[number] = (in_order or matches)[0]
        elif number in used:
            numbers[number] = next_number
            next_number += 1
    return numbers


def _clashes(ours: Snapshot, theirs: Snapshot, mapping: KeyMapping, epochs: list[EnsembleKey]) -> list[str]:
    """List the clashes of a name that both stores use. It is one method only if they share models, all equal."""
    clashes = []
    n_shared = 0
    for their_key in epochs:
        key = mapping(their_key)
        shared = np.intersect1d(ours.model_ids(key), theirs.model_ids(their_key))
        n_shared += len(shared)
        if ours.segments(key) and ours.splits(key) != theirs.splits(their_key):
            clashes.append(f"{key} is in both, on different splits")
        elif differing := differing_models(ours, key, theirs, their_key, "margins", shared):
            clashes.append(f"{key} is in both, with different values for models {id_ranges(differing)}")
    if not n_shared and not clashes:
        clashes.append(f"{mapping(epochs[0])._replace(epoch=None)} is in both, with no model in common")
    return clashes


def _doubt_about(ours: Snapshot, theirs: Snapshot) -> str | None:
    """Return a warning if the stores may be of different networks or samples, and share no pretrain model."""
    here, there = ours.dataset, theirs.dataset
    recorded = (here.architecture, there.architecture), (here.recipe, there.recipe)
    if any(a and b and a != b for a, b in recorded):
        doubt = "records another network or recipe, so its methods will not resemble this store's oracles."
    elif not (here.n_labelled and there.n_labelled) and not (here.n_sequences and there.n_sequences):
        doubt = (
            "has no labels or pretrain models in common with this store, so only the numbers of samples could be "
            "compared. Make sure that they are the same samples, in the same order."
        )
    else:
        return None
    return f"{theirs.where} {doubt}" if _pretrain_models(ours).isdisjoint(_pretrain_models(theirs)) else None


def _pretrain_models(store: Snapshot) -> set[bytes]:
    """Read the first few margins of each pretrain model, which are enough to recognise it."""
    if not store.has(PRETRAIN):
        return set()
    key = store.find(PRETRAIN, None)
    probe = store.runs(None, None).ids(0, FINGERPRINTED_COLUMNS)
    return {row.tobytes() for row in store.read(key, "margins", store.model_ids(key), probe)}
