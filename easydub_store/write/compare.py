"""Comparing two stores, or a store and a tree: their datasets, and the values that both hold.

What only one of the two knows is no difference. A difference in the dataset is worded from our side, as a clause
about the other: "it has 21 training samples, not 20".
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import get_args

import numpy as np
from msgspec.structs import replace

from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.messages import StoreError, id_ranges, plural, progress, some
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, Quantity, array_name, parse_array_name
from easydub_store.storage.log import PrunedError
from easydub_store.storage.manifest import Dataset
from easydub_store.storage.segments import FINGERPRINTED_COLUMNS
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.rewrite import blocks, read_array

_SPELLED_OUT = 10  # differences in one ensemble; the rest are named by id


def size_differences(ours: Dataset, theirs: Dataset) -> list[str]:
    counts = {
        "training samples": (ours.n_train, theirs.n_train),
        "validation samples": (ours.n_val, theirs.n_val),
        "classes": (ours.n_classes or theirs.n_classes, theirs.n_classes or ours.n_classes),
        "sequences": (ours.n_sequences or theirs.n_sequences, theirs.n_sequences or ours.n_sequences),
    }
    return [f"it has {there:,} {what}, not {here:,}" for what, (here, there) in counts.items() if here != there]


def label_differences(ours: Catalog, offered: Callable[[Ints], Ints]) -> list[str]:
    """Say how other labels differ from ours. `offered` gives them for some sample ids, with -1 where unknown."""
    count = 0
    example = ""
    for ids in ours.runs(None, None).blocks():
        here = ours.samples.labels(ids)
        there = offered(ids)
        wrong = np.flatnonzero((here != there) & (here >= 0) & (there >= 0))
        count += len(wrong)
        if len(wrong) and not example:
            example = f"sample {ids[wrong[0]]} is class {there[wrong[0]]}, not {here[wrong[0]]}"
    return [f"its labels differ on {plural(count, 'sample')}: {example}"] if count else []


def dataset_differences(ours: Catalog, theirs: Catalog) -> list[str]:
    """Say how two datasets differ in their sizes, class names, lengths of sequences, tokens and labels."""
    here = ours.dataset
    there = replace(theirs.dataset, n_classes=theirs.n_classes())
    found = size_differences(here, there)
    names = enumerate(zip(here.class_names, there.class_names, strict=False))
    found += [f"its class {k} is called {b!r}, not {a!r}" for k, (a, b) in names if a != b][:1]
    if here.n_sequences == there.n_sequences > 0 and not have_same_tables(ours, theirs, "sequences"):
        differing = np.flatnonzero(ours.samples.offsets != theirs.samples.offsets)
        found += [f"its sequence {end - 1} has another length" for end in differing[:1]]
    if here.has_texts and there.has_texts and not found:
        tokens = (store.samples.blocks(["token_id", "context_ids"]) for store in (ours, theirs))
        if not all(a.equals(b) for a, b in zip(*tokens, strict=True)):
            found.append("its texts have other tokens")
    have_labels = here.n_labelled and (there.n_labelled or theirs.is_raw_tree)
    if have_labels and here.n_samples == there.n_samples and not have_same_tables(ours, theirs, "samples", "label/"):
        found += label_differences(ours, theirs.samples.labels)
    return found


def have_same_tables(ours: Catalog, theirs: Catalog, *prefixes: str) -> bool:
    """Whether the tables whose names begin so have the same checksums in both, which saves reading them."""
    if not (isinstance(ours, Snapshot) and isinstance(theirs, Snapshot)):
        return False
    here, there = (
        {name: table.content for name, table in store.manifest.tables.items() if name.startswith(prefixes)}
        for store in (ours, theirs)
    )
    return here == there


def first_difference(ours: Floats, theirs: Floats) -> tuple[int, ...] | None:
    """Return the index of the first value in which two rows differ, if any."""
    if np.array_equal(ours, theirs):
        return None
    return tuple(map(int, np.unravel_index((ours != theirs).argmax(), ours.shape)))


def differing_models(
    ours: Catalog, key: EnsembleKey, theirs: Catalog, their_key: EnsembleKey, name: str, model_ids: Ints
) -> list[int]:
    """List those of the models whose values in the array `name` differ between the two."""
    differing = set()
    for ids, samples in _blocks(ours, key, name, model_ids):
        here, there = read_array(ours, key, name, ids, samples), read_array(theirs, their_key, name, ids, samples)
        differing |= {model for model, *rows in zip(ids.tolist(), here, there, strict=True) if first_difference(*rows)}
    return sorted(differing)


def matching_models(ours: Snapshot, key: EnsembleKey, theirs: Snapshot, their_key: EnsembleKey) -> Ints:
    """List the ids under which both seem to have the same model, judged quickly by its first few samples."""
    shared = np.intersect1d(ours.model_ids(key), theirs.model_ids(their_key))
    if not len(shared) or ours.splits(key) != theirs.splits(their_key):
        return shared[:0]
    probe = ours.held(key).ids(0, FINGERPRINTED_COLUMNS)
    is_equal = ours.read(key, "margins", shared, probe) == theirs.read(their_key, "margins", shared, probe)
    matching: Ints = shared[is_equal.all(axis=1)]
    return matching


def _blocks(catalog: Catalog, key: EnsembleKey, name: str, model_ids: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Yield the model ids and sample ids of one array, in blocks that are small enough to hold."""
    quantity, number = parse_array_name(name)
    n_classes = (catalog.dataset.n_classes or 1) if quantity == "logits" else 1
    held = catalog.held(key)
    for ids, columns in blocks(model_ids, catalog.forget_set_size(number) if number else len(held), n_classes):
        start, stop = columns.start, columns.stop
        yield ids, catalog.forget_indices(number)[start:stop] if number else held.ids(start, stop)


def models_only_in(ours: Catalog, theirs: Catalog) -> str:
    extra = {key: np.setdiff1d(ours.model_ids(key), theirs.model_ids(key)) for key in ours.ensembles()}
    return "; ".join(f"{key}, models {id_ranges(ids.tolist())}" for key, ids in extra.items() if len(ids))


def compare_everything(store: Snapshot, source: Catalog) -> tuple[list[str], int]:
    """Compare all that both hold under the same names. Return the differences, and the number of values compared."""
    faults = [f"{source.where} is of other samples: {text}." for text in dataset_differences(store, source)]
    numbers = sorted(set(store.forget_set_numbers()) & set(source.forget_set_numbers()))
    if store.dataset.n_train == source.dataset.n_train:
        for number in numbers:
            if not np.array_equal(store.forget_indices(number), source.forget_indices(number)):
                faults.append(f"Forget set {number} of {source.where} has other samples, or another order.")
    if faults:  # values under other ids would all differ
        return faults, 0
    keys = [key for key in store.ensembles() if np.isin(store.model_ids(key), source.model_ids(key)).any()]
    n_values = 0
    with progress("Comparing ensembles", len(keys)) as advance:
        for key in keys:
            if store.splits(key) == source.splits(key):
                n_values += _compare_ensemble(store, source, key, numbers, faults)
            else:
                faults.append(f"{source.where} has {key} on {some(source.splits(key))}, not {some(store.splits(key))}.")
            advance(1)
    return faults, n_values


def _compare_ensemble(store: Snapshot, source: Catalog, key: EnsembleKey, sets: list[int], faults: list[str]) -> int:
    """Compare whole rows and the copies of forget columns, add the differences to `faults`, and count the values."""
    copied = [z for z in sets if key.forget_set in (None, z) and "forget" in store.splits(key)]
    quantities = [each for each in get_args(Quantity) if len(store.model_ids(key, each))]
    differences: dict[tuple[Quantity, int], str] = {}
    n_values = 0
    for quantity, number in product(quantities, [None, *copied]):
        shared = np.intersect1d(store.model_ids(key, quantity), source.model_ids(key, quantity))
        for ids, samples in _blocks(store, key, array_name(quantity, number), shared):
            ours = store.read(key, quantity, ids, samples, number)
            try:
                theirs = source.read(key, quantity, ids, samples, number)
            except PrunedError:
                raise
            except StoreError as error:
                if str(error) not in faults:  # a file serves both the whole rows and the copies
                    faults.append(str(error))
                continue
            n_values += ours.size
            for model, here, there in zip(ids.tolist(), ours, theirs, strict=True):
                if (quantity, model) not in differences and (at := first_difference(here, there)):
                    sample = int(samples[at[0]])
                    differences[quantity, model] = (
                        f"{source.locate(key, quantity, model, sample, number)} differs in the {quantity} of "
                        f"{key}, model {model}: sample {sample} has {there[at]!s}, and the store {here[at]!s}."
                    )
    faults += list(differences.values())[:_SPELLED_OUT]
    if rest := {model for _, model in list(differences)[_SPELLED_OUT:]}:
        faults.append(f"{source.where} also differs in {key}, models {id_ranges(rest)}.")
    return n_values
