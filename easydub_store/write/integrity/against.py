"""Every value of a store beside the same value in a source: a tree, or another store."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import progress
from easydub_store._base.wording import id_ranges, some
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, Quantity
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.tables import PAGE
from easydub_store.write.rewrite import blocks

_SPELLED_OUT = 10  # differences in one ensemble; the rest are named by id


@dataclass
class Comparison:
    faults: list[str] = field(default_factory=list)
    n_values: int = 0
    only_in_store: list[str] = field(default_factory=list)
    only_in_source: list[str] = field(default_factory=list)


class _Block(NamedTuple):
    """The arguments of `Catalog.read`."""

    key: EnsembleKey
    quantity: Quantity
    model_ids: Ints
    sample_ids: Ints
    forget_set: int | None


def compare_with(store: Snapshot, source: Catalog) -> Comparison:
    """All that both hold. What only one holds is listed, and is no fault."""
    result = Comparison(list(_dataset_differences(store, source)))
    if result.faults:  # values under other ids would all differ
        return result
    offered = set(source.ensembles())
    keys = sorted({*store.ensembles(), *offered}, key=EnsembleKey.order)
    with progress("Comparing ensembles", len(keys)) as advance:
        for key in keys:
            ours = set(store.model_ids(key).tolist())
            theirs = set(source.model_ids(key).tolist() if key in offered else ())
            for only, models in ((result.only_in_store, ours - theirs), (result.only_in_source, theirs - ours)):
                if models:
                    only.append(f"{key}, models {id_ranges(models)}")
            if ours & theirs:
                _compare_ensemble(store, source, key, result)
            advance(1)
    return result


def _dataset_differences(store: Snapshot, source: Catalog) -> Iterator[str]:
    ours, theirs = store.dataset, source.dataset
    if (ours.n_train, ours.n_val) != (theirs.n_train, theirs.n_val):
        yield (
            f"{source.where} has {theirs.n_train:,} training and {theirs.n_val:,} validation samples, "
            f"not {ours.n_train:,} and {ours.n_val:,}."
        )
        return
    if ours.n_classes and theirs.n_classes and ours.n_classes != theirs.n_classes:
        yield f"{source.where} has {theirs.n_classes:,} classes, not {ours.n_classes:,}."
    for number in _shared_forget_sets(store, source):
        if not np.array_equal(store.forget_indices(number), source.forget_indices(number)):
            yield f"Forget set {number} of {source.where} has other samples, or another order."
    for ids in store.runs(None, None).blocks(PAGE) if ours.n_labelled else ():
        held = store.samples.labels(ids)
        offered = source.labels()[ids] if source.is_raw_tree else source.samples.labels(ids)
        if len(differing := ids[(held >= 0) & (offered >= 0) & (held != offered)]):
            yield f"{source.where} has other labels for samples {some(differing)}."
            break
    if ours.n_sequences and theirs.n_sequences and not np.array_equal(store.samples.offsets, source.samples.offsets):
        yield f"{source.where} has sequences of other lengths."


def _shared_forget_sets(store: Snapshot, source: Catalog) -> list[int]:
    return sorted(set(store.forget_set_numbers()) & set(source.forget_set_numbers()))


def _compare_ensemble(store: Snapshot, source: Catalog, key: EnsembleKey, result: Comparison) -> None:
    if store.splits(key) != source.splits(key):
        result.faults.append(f"{source.where} has {key} on {some(source.splits(key))}, not {some(store.splits(key))}.")
        return
    differences: dict[tuple[Quantity, int], str] = {}
    for block in _blocks(store, source, key):
        ours = store.read(*block)
        try:
            theirs = source.read(*block)
        except StoreError as error:
            result.faults += [line for line in str(error).splitlines() if line not in result.faults]
            continue
        result.n_values += ours.size
        for model, held, offered in zip(block.model_ids.tolist(), ours, theirs, strict=True):
            if not np.array_equal(held, offered):
                at = np.unravel_index((held != offered).argmax(), held.shape)
                sample = int(block.sample_ids[at[0]])
                where = source.locate(key, block.quantity, model, sample, block.forget_set)
                fault = f"{where} differs in the {block.quantity} of {key}, model {model}: sample {sample} has "
                differences.setdefault((block.quantity, model), f"{fault}{offered[at]!s}, and the store {held[at]!s}.")
    result.faults += list(differences.values())[:_SPELLED_OUT]
    if rest := {model for _, model in list(differences)[_SPELLED_OUT:]}:
        result.faults.append(f"{source.where} also differs in {key}, models {id_ranges(rest)}.")


def _blocks(store: Snapshot, source: Catalog, key: EnsembleKey) -> Iterator[_Block]:
    """Whole rows, and then the copies of the forget columns, which are stored apart."""
    copied = [z for z in _shared_forget_sets(store, source) if key.forget_set in (None, z)]
    held = store.held(key)
    for quantity in get_args(Quantity):
        if not len(ours := store.model_ids(key, quantity)):
            continue
        shared = np.intersect1d(ours, source.model_ids(key, quantity))
        n_classes = (store.dataset.n_classes or 1) if quantity == "logits" else 1
        for model_ids, columns in blocks(shared, len(held), n_classes):
            yield _Block(key, quantity, model_ids, held.ids(columns.start, columns.stop), None)
        for number in copied if "forget" in store.splits(key) else ():
            indices = store.forget_indices(number)
            for model_ids, columns in blocks(shared, len(indices), n_classes):
                yield _Block(key, quantity, model_ids, indices[columns.start : columns.stop], number)
