"""What a tree says of its dataset: sizes, classes and forget sets, read from a few of its files."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import FileError
from easydub_store.sources.arrays.indices import check_forget_indices, whole_numbers
from easydub_store.sources.tree import patterns
from easydub_store.sources.tree.folders import Family, Slot, Tree
from easydub_store.sources.tree.problems import Problems
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey, ModelRow
from easydub_store.storage.manifest import Dataset, ForgetSet

_FOLDERS_ASKED = 3
_FILES_TRIED = 5


def read_indices(tree: Tree, numbers: Iterable[int], problems: Problems) -> dict[int, Ints]:
    indices = {}
    for number in numbers:
        if file := tree.index_files.get(number):
            with problems.noting(file.path):
                indices[number] = whole_numbers(tree.load(file, keep=True), "forget indices")
        else:
            path = patterns.fill(tree.layout.forget_sets, {"forget_set": number, "dataset": tree.dataset_name})
            problems.add(path, "is missing", "Download it, or choose other forget sets with `forget_set=`.")
    return indices


def drop_bad_indices(tree: Tree, indices: dict[int, Ints], dataset: Dataset, problems: Problems) -> None:
    for number in list(indices):
        with problems.noting(tree.index_files[number].path):
            check_forget_indices(ids := indices.pop(number), dataset.n_train)
            indices[number] = ids


def measure_dataset(tree: Tree, families: list[Family], indices: Mapping[int, Ints]) -> Dataset | None:
    """The sizes that most files agree on, so that a file of the wrong length is blamed and not believed."""
    votes: dict[str, Counter[int]] = {"train": Counter(), "val": Counter()}
    for family in families:
        for slot in tree.main_slots(family, tree.source_quantity(family, "margins")):
            tally = votes["val" if slot.samples == "val" else "train"]
            is_usable = slot.samples != "forget" and (slot.samples != "retain" or slot.forget_set in indices)
            if is_usable and tally.total() < _FOLDERS_ASKED and (shape := typical_shape(tree, slot)):
                tally[shape[0] + (len(indices[slot.forget_set or 0]) if slot.samples == "retain" else 0)] += 1
    if not any(tree.layout.rule(method, "val") for method, _ in families):
        votes["val"][0] = 1
    if not votes["train"] or not votes["val"]:
        return None
    n_train, n_val = (tally.most_common(1)[0][0] for tally in votes.values())
    known = tree.known
    recipe = known.recipes.get(tree.architecture or "") if (known.n_train, known.n_val) == (n_train, n_val) else None
    return Dataset(
        tree.dataset_name, n_train, n_val, class_names=known.class_names, architecture=tree.architecture, recipe=recipe
    )


def count_classes(tree: Tree, families: list[Family]) -> int | None:
    shapes = (typical_shape(tree, slot) for family in families for slot in tree.main_slots(family, "logits")[::-1])
    return next((shape[1] for shape in shapes if shape and shape[1] > 1), None)


def typical_shape(tree: Tree, slot: Slot) -> tuple[int, ...] | None:
    """The shape of the first readable file among those of the commonest size."""
    files = sorted(tree.files(slot).items(), key=lambda item: item[0][1])
    sizes = Counter(file.size for _, file in files)
    for size, _ in sizes.most_common(_FILES_TRIED):
        for file in [file for _, file in files if file.size == size][:_FILES_TRIED]:
            with suppress(FileError):
                shape = tree.load(file, keep=True).shape
                if len(shape) == 1 + (slot.quantity == "logits") and shape[0]:
                    return shape
    return None


def describe_forget_set(tree: Tree, number: int, indices: Ints) -> ForgetSet:
    """A published description is given only to the published indices."""
    matches = (known for known in tree.known.forget_sets if (known.size, known.sum) == (len(indices), indices.sum()))
    description = next((known.description for known in matches), f"from {tree.index_files[number].path}")
    return ForgetSet(number, len(indices), "ingested", description)


def model_facts(dataset: Dataset, key: EnsembleKey, checkpoints: dict[int, str]) -> Callable[[int], ModelRow]:
    """What the `models` table says of each ingested model."""
    is_trained = key.method in (PRETRAIN, ORACLE)
    recipe = json.dumps(dataset.recipe, sort_keys=True) if dataset.recipe and is_trained else None
    return lambda model_id: {"recipe": recipe, "checkpoint": checkpoints.get(model_id)}
