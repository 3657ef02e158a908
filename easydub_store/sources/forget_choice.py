"""Choosing the samples to forget: as a user lists them, or by class, by sequence or as a random share."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from easydub_store._base.arguments import as_list, check_amount, check_count, is_integer
from easydub_store._base.arrays import Ints
from easydub_store._base.messages import StoreError, hint, id_ranges, plural, some
from easydub_store.sources.forget_sets import read_forget_set, read_sequence_ids
from easydub_store.storage.catalog import Catalog


def forget_set_of(
    catalog: Catalog, samples: Any, key: str | None, classes: Any, sequences: Any, share: float | None, seed: int
) -> tuple[Ints, str | None]:
    """The sample ids that the arguments of `add_forget_set` stand for, and how they were chosen if that is known."""
    n_ways = sum(way is not None for way in (samples, sequences, share if classes is None else classes))
    if n_ways != 1:
        raise StoreError(
            "Say what to forget in one way: samples, `classes=`, `sequences=`, or `share=` (with `classes=` or not)."
        )
    if seed != 0 and share is None:
        raise StoreError("`seed=` draws a random share, so it needs `share=`.")
    if samples is not None:
        return read_forget_set(samples, catalog.dataset, key), None
    if sequences is not None:
        ids, said = _of_sequences(catalog, sequences, key)
    elif share is None:
        ids, said = _of_classes(catalog, classes)
    else:
        ids, said = _random_share(catalog, None if classes is None else _of_classes(catalog, classes), share, seed)
    if len(ids) == catalog.dataset.n_train:
        raise StoreError(f"That is the whole training set: {said}. Leave at least one sample to retain.")
    hint(f"Chose {plural(len(ids), 'sample')} to forget: {said}.")
    return ids, said


def _of_classes(catalog: Catalog, classes: Any) -> tuple[Ints, str]:
    """The training samples of those classes, ascending, and a description."""
    numbers = list(dict.fromkeys(_class_number(catalog, each) for each in _one_by_one(catalog, classes)))
    if not numbers:
        raise StoreError("`classes=` is empty. Name at least one class.")
    found = []
    seen = set()
    for ids in catalog.runs("train", None).blocks():
        labels = catalog.samples.labels(ids)
        if (labels < 0).any():
            raise StoreError(
                f"Forgetting a class needs labels, and {catalog.where} has none for sample {ids[labels.argmin()]}. "
                "`annotate()` it with a table of sample_id and label, or give the samples' indices."
            )
        is_chosen = np.isin(labels, numbers)
        found.append(ids[is_chosen])
        seen.update(np.unique(labels[is_chosen]).tolist())
    if empty := [number for number in numbers if number not in seen]:
        raise StoreError(f"{catalog.where} has no training sample of class {some(empty)}. Classes count from 0.")
    names = catalog.dataset.class_names
    listed = some(names[number] if number < len(names) else number for number in numbers)
    return np.concatenate(found), f"class{'es' if numbers[1:] else ''} {listed}"


def _one_by_one(catalog: Catalog, classes: Any) -> Iterator[Any]:
    """Yields each class that was given. Commas part classes, unless they are in a class's own name."""
    for each in as_list(classes.tolist() if hasattr(classes, "tolist") else classes):
        is_list = isinstance(each, str) and each not in catalog.dataset.class_names
        yield from map(str.strip, each.split(",")) if is_list else [each]


def _class_number(catalog: Catalog, given: Any) -> int:
    """The number of a class that is given by name or number. A name wins over a number that is spelled the same."""
    names = list(catalog.dataset.class_names)
    if is_integer(given):
        return int(given)
    if isinstance(given, str):
        alike = [k for k, name in enumerate(names) if name == given]
        alike = alike or [k for k, name in enumerate(names) if name.casefold() == given.casefold()]
        if len(alike) > 1:
            raise StoreError(f"Classes {some(alike)} of {catalog.where} are all called {given!r}. Give one's number.")
        if alike or given.isdecimal():
            return alike[0] if alike else int(given)
    known = f"Its classes are: {some(names, 20)}." if names else "Its classes have no names, so give a number."
    raise StoreError(f"{catalog.where} has no class {given!r}. {known}")


def _of_sequences(catalog: Catalog, sequences: Any, key: str | None) -> tuple[Ints, str]:
    """The tokens of those sequences, in order, and a description."""
    ids = read_sequence_ids(sequences, key, _n_train_sequences(catalog), len(catalog.samples.offsets) - 1)
    description = plural(len(ids), "sequence")
    if len(ids) <= 20:
        description = f"sequence{'s' if len(ids) > 1 else ''} {id_ranges(ids.tolist())}"
    return catalog.samples.of_sequences(ids), description


def _n_train_sequences(catalog: Catalog) -> int:
    return int(np.searchsorted(catalog.samples.offsets, catalog.dataset.n_train))


def _random_share(catalog: Catalog, among: tuple[Ints, str] | None, share: Any, seed: Any) -> tuple[Ints, str]:
    """Draws from the training set, or from `among`. In a store of sequences, whole sequences are drawn."""
    check_amount("share", share, most=1)
    check_count("seed", seed, least=0)

    def draw(n_all: int, noun: str) -> Ints:
        if not (count := round(share * n_all)):
            raise StoreError(f"`share={share}` of {plural(n_all, noun)} is none of them. Give a larger share.")
        return _drawn(n_all, count, seed)

    if among:
        pool, whole = among
        ids = pool[draw(len(pool), "sample")]
    elif catalog.dataset.n_sequences:
        whole = "the training sequences"
        ids = catalog.samples.of_sequences(draw(_n_train_sequences(catalog), "sequence"))
    else:
        whole = "the training samples"
        ids = draw(catalog.dataset.n_train, "sample")
    return ids, f"{100 * share:g}% of {whole} at random, with seed {seed}"


def _drawn(n_all: int, count: int, seed: int) -> Ints:
    """Draws distinct ids from the generator's raw bits, which NumPy keeps the same in every version."""
    if count > n_all / 2:
        return np.delete(np.arange(n_all), _drawn(n_all, n_all - count, seed))
    bits = np.random.PCG64(seed)
    drawn = np.arange(0)
    while len(drawn) < count:
        more: Any = bits.random_raw(count - len(drawn))
        drawn = np.union1d(drawn, (more % n_all).astype(np.int64))
    return drawn
