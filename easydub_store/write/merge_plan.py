"""What merging another store would do, and every clash that stands in its way. Nothing here writes."""

from collections import Counter
from typing import Literal, NamedTuple

import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.wording import id_ranges, plural
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.add import check_method_name

_VALUES_AT_A_TIME = 2**22


class Move(NamedTuple):
    """One of the other store's ensembles, and its place here."""

    theirs: EnsembleKey
    ours: EnsembleKey
    model_ids: Ints  # those that come over
    outcome: Literal["added", "already here", "left out"]


class MergePlan(NamedTuple):
    forget_sets: dict[int, int]  # from their numbers to ours, of which some may be new
    moves: list[Move]


def plan_merge(ours: Snapshot, theirs: Snapshot, prefix: str) -> MergePlan:
    if differences := _dataset_differences(ours, theirs):
        raise _refusal(ours, theirs, differences, "Only stores of the same samples, in the same order, can be merged.")
    numbers = _match_forget_sets(ours, theirs)
    moves: list[Move] = []
    clashes: list[str] = []
    for method, number in theirs.families():
        is_reference = method in (PRETRAIN, ORACLE)
        family = (method if is_reference else prefix + method, None if number is None else numbers[number])
        check_method_name(family[0])
        pairs = [(EnsembleKey(method, number, e), EnsembleKey(*family, e)) for e in theirs.epochs(method, number)]
        if is_reference and (ours.epochs(*family) or any(move.ours[:2] == family for move in moves)):
            moves += [Move(*pair, np.arange(0), "left out") for pair in pairs]
            continue
        if not is_reference and family[0] in (PRETRAIN, ORACLE):
            clashes.append(f"{method} would be called {family[0]}")
        clashes += _clashes(ours, theirs, pairs) if ours.epochs(*family) else []
        for their_key, our_key in pairs:
            lacking = np.setdiff1d(theirs.model_ids(their_key), ours.model_ids(our_key))
            moves.append(Move(their_key, our_key, lacking, "added" if len(lacking) else "already here"))
    arrivals = Counter(move.ours for move in moves if move.outcome == "added")
    clashes += [f"{key} would come from two forget sets with the same samples" for key, n in arrivals.items() if n > 1]
    if clashes:
        raise _refusal(ours, theirs, clashes, "Set theirs apart with another `prefix=`, or `rename()` the methods.")
    return MergePlan(numbers, sorted(moves, key=lambda move: move.ours.order()))


def _refusal(ours: Snapshot, theirs: Snapshot, reasons: list[str], fix: str) -> StoreError:
    lines = [f"{theirs.where} cannot be merged into {ours.where}, and nothing was changed:"]
    return StoreError("\n".join([*lines, *(f"  {reason}" for reason in reasons), fix]))


def _dataset_differences(ours: Snapshot, theirs: Snapshot) -> list[str]:
    """What only one of the two stores knows is no difference."""
    here, there = ours.dataset, theirs.dataset
    counts = {
        "training samples": (here.n_train, there.n_train),
        "validation samples": (here.n_val, there.n_val),
        "classes": (here.n_classes or there.n_classes, there.n_classes or here.n_classes),
        "sequences": (here.n_sequences or there.n_sequences, there.n_sequences or here.n_sequences),
    }
    found = [f"it has {b:,} {what}, not {a:,}" for what, (a, b) in counts.items() if a != b]
    names = enumerate(zip(here.class_names, there.class_names, strict=False))
    found += [f"its class {k} is called {b!r}, not {a!r}" for k, (a, b) in names if a != b][:1]
    if here.n_sequences == there.n_sequences > 0 and (is_other := ours.samples.offsets != theirs.samples.offsets).any():
        found.append(f"its sequence {is_other.argmax() - 1} has another length")
    if here.n_samples == there.n_samples and here.n_labelled and there.n_labelled:
        found += _label_differences(ours, theirs)
    return found


def _label_differences(ours: Snapshot, theirs: Snapshot) -> list[str]:
    count, example = 0, ""
    for ids in ours.runs(None, None).blocks():
        here, there = ours.samples.labels(ids), theirs.samples.labels(ids)
        wrong = np.flatnonzero((here != there) & (here >= 0) & (there >= 0))
        count += len(wrong)
        if len(wrong) and not example:
            example = f"sample {ids[wrong[0]]} is class {there[wrong[0]]}, not {here[wrong[0]]}"
    return [f"its labels differ on {plural(count, 'sample')}: {example}"] if count else []


def _match_forget_sets(ours: Snapshot, theirs: Snapshot) -> dict[int, int]:
    """By their samples, in any order. A set that has models there, and no match here, gets the next number."""
    numbers, next_number = {}, ours.manifest.next_forget_set
    used = {number for _, number in theirs.families()}
    for number in theirs.forget_set_numbers():
        size = theirs.forget_set_size(number)
        matches = [z for z in ours.forget_set_numbers() if ours.forget_set_size(z) == size]
        edges = theirs.runs("forget", number).edges if matches else np.arange(0)
        matches = [z for z in matches if np.array_equal(ours.runs("forget", z).edges, edges)]
        in_order = [z for z in matches if np.array_equal(ours.forget_indices(z), theirs.forget_indices(number))]
        if matches:
            numbers[number] = (in_order or matches)[0]
        elif number in used:
            numbers[number] = next_number
            next_number += 1
    return numbers


def _clashes(ours: Snapshot, theirs: Snapshot, pairs: list[tuple[EnsembleKey, EnsembleKey]]) -> list[str]:
    """A name in both stores is one method only if they share models, and agree on every one that they share."""
    clashes, n_shared = [], 0
    for their_key, our_key in pairs:
        shared = np.intersect1d(ours.model_ids(our_key), theirs.model_ids(their_key))
        n_shared += len(shared)
        if ours.segments(our_key) and ours.splits(our_key) != theirs.splits(their_key):
            clashes.append(f"{our_key} is in both, on different splits")
        elif differing := _differing_models(ours, our_key, theirs, their_key, shared):
            clashes.append(f"{our_key} is in both, with different values for models {id_ranges(differing)}")
    if not n_shared and not clashes:
        clashes.append(f"{pairs[0][1]._replace(epoch=None)} is in both, with no model in common")
    return clashes


def _differing_models(ours: Snapshot, key: EnsembleKey, theirs: Snapshot, its_key: EnsembleKey, ids: Ints) -> list[int]:
    same = ids
    for sample_ids in theirs.held(its_key).blocks(max(1, _VALUES_AT_A_TIME // max(1, len(ids)))):
        here, there = ours.read(key, "margins", same, sample_ids), theirs.read(its_key, "margins", same, sample_ids)
        same = same[(here == there).all(axis=1)]
    return [int(model) for model in np.setdiff1d(ids, same)]
