"""What a user says of the samples of a new store: labels, class names and the lengths of sequences."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints, as_numbers
from easydub_store._base.errors import FileError, naming
from easydub_store._base.limits import MAX_CLASSES, MAX_NAME_LENGTH
from easydub_store._base.wording import some
from easydub_store.sources.arrays.indices import whole_numbers
from easydub_store.sources.files.containers import name_of
from easydub_store.sources.files.lists import read_list
from easydub_store.storage.runs import BLOCK

_LABELS_FIX = "Give each sample's class, from 0: the training set in its original order, then the validation set."


def read_class_names(source: Any) -> tuple[str, ...]:
    """A list, or a dict between names and numbers in either direction."""
    with naming(name_of(source, "class_names")):
        listed = _listed(source)
        if isinstance(listed, Mapping):
            listed = _in_order_of_number(listed)
        if len(listed) > MAX_CLASSES:
            raise FileError(f"has {len(listed):,} names, past the limit of {MAX_CLASSES:,} classes", "Leave them out.")
        names = [name if isinstance(name, str) else str(np.asarray(name).tolist()) for name in listed]
        if len(names) < 2 or np.ndim(listed[0]):
            raise FileError("is not a list of two or more names", "Give one name for each class, on a line of its own.")
        if wrong := [name for name in names if len(name) > MAX_NAME_LENGTH]:
            raise FileError(f"has the name {wrong[0][:40]!r}…", f"Keep names within {MAX_NAME_LENGTH} characters.")
    return tuple(map(str, names))


def read_labels(source: Any, n_samples: int, class_names: tuple[str, ...]) -> NDArray[Any]:
    """Numbers, or the classes' names. A large array is checked without being copied."""
    with naming(name_of(source, "labels")):
        listed = _listed(source, n_samples)
        if isinstance(listed, tuple) and len(listed) == 2 and all(np.ndim(part) for part in listed):
            listed = np.concatenate([_as_array(part) for part in listed])  # of the training and validation sets
        labels = _as_array(listed)
        if sum(length != 1 for length in labels.shape) > 1:
            raise FileError(f"has shape {labels.shape}, but must be one list", f"{_LABELS_FIX} Not one-hot rows.")
        if labels.size != n_samples:
            raise FileError(f"has {labels.size:,} labels for {n_samples:,} samples", _LABELS_FIX)
        labels = labels.reshape(-1)
        if labels.dtype.kind == "U":
            return _numbered(labels, class_names)
        for start in range(0, n_samples, BLOCK):
            check_classes(whole_numbers(labels[start : start + BLOCK], "labels"), len(class_names), start)
    return labels


def check_classes(labels: Ints, n_classes: int | None, first_sample: int = 0) -> None:
    if (is_wrong := (labels < 0) | (labels >= (n_classes or MAX_CLASSES))).any():
        known = f"there are {n_classes:,} classes" if n_classes else f"the limit is {MAX_CLASSES:,} classes"
        at = int(is_wrong.argmax())
        raise FileError(f"gives sample {first_sample + at} the label {labels[at]}, but {known}", _LABELS_FIX)


def read_sequence_lengths(source: Any, n_train: int, n_val: int) -> Ints:
    fix = "Give each sequence's number of scored tokens, as `token_margins` returns it, the training set first."
    with naming(name_of(source, "sequence_lengths")):
        lengths = whole_numbers(as_numbers(_listed(source), "sequence_lengths"), "lengths")
        if (lengths < 1).any():
            at = int(lengths.argmin())
            raise FileError(f"gives sequence {at} the length {lengths[at]}", "Leave out those with no scored token.")
        if (total := int(lengths.sum(dtype=np.float64))) != n_train + n_val:
            raise FileError(f"adds up to {total:,}, but `n_train=` and `n_val=` add up to {n_train + n_val:,}", fix)
        ends = np.cumsum(lengths)
        if ends[split := np.searchsorted(ends, n_train)] != n_train:
            raise FileError(
                f"has the training set end inside sequence {split}",
                f"`n_train=` counts tokens, and the nearest that fit are {ends[split] - lengths[split]:,} "
                f"and {ends[split]:,}.",
            )
    return lengths


def _listed(source: Any, length: int | None = None) -> Any:
    listed = read_list(source, length) if isinstance(source, str | os.PathLike) else source
    if isinstance(listed, pa.Array | pa.ChunkedArray):
        return listed.to_pylist()
    if isinstance(listed, set | frozenset) or not hasattr(listed, "__len__"):
        raise FileError(f"is of type {type(listed).__name__}, which has no order or no length", "Give a list.")
    return listed.to_numpy() if hasattr(listed, "to_numpy") else listed


def _as_array(values: Any) -> NDArray[Any]:
    if not isinstance(values, Mapping) and len(values) and isinstance(values[0], str):
        if all(isinstance(value, str) for value in values):
            return np.array(values, str)
        raise FileError("mixes names with numbers or missing values", _LABELS_FIX)
    return as_numbers(values, "labels")


def _numbered(names: NDArray[Any], class_names: tuple[str, ...]) -> Ints:
    """The order of the classes decides which logit is whose, so it is never guessed."""
    found, codes = np.unique(names, return_inverse=True)
    if not class_names:
        raise FileError(
            f"holds names, such as {some(found, 3)}", "Give `class_names=` too, in the order of the network's outputs."
        )
    counts, numbers = Counter(class_names), {name: number for number, name in enumerate(class_names)}
    if wrong := [repr(name) for name in found.tolist() if counts[name] != 1]:
        raise FileError(f"has {some(wrong, 3)}, which `class_names=` does not list just once", "Make the two agree.")
    return np.array([numbers[name] for name in found.tolist()]).take(codes)


def _in_order_of_number(pairs: Mapping[Any, Any]) -> list[Any]:
    numbers = [str(number) for number in range(len(pairs))]
    for names in ({str(key): name for key, name in pairs.items()}, {str(key): name for name, key in pairs.items()}):
        if names.keys() == set(numbers):
            return [names[number] for number in numbers]
    raise FileError("does not number its classes from 0 without gaps", "Give a list of names, in the classes' order.")
