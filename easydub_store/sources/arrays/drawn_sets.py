"""A forget set that is described: whole classes, whole sequences, or a seeded random share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.arguments import as_list, check_amount, check_count, is_integer
from easydub_store._base.arrays import Ints
from easydub_store._base.errors import FileError, StoreError, naming
from easydub_store._base.notices import hint
from easydub_store._base.wording import id_ranges, plural, some
from easydub_store.sources.arrays.forget_set import read_forget_set, read_numbers
from easydub_store.sources.arrays.indices import is_mask, whole_numbers
from easydub_store.sources.files.containers import name_of
from easydub_store.storage.catalog import Catalog


class Description(NamedTuple):
    """The arguments of `add_forget_set`."""

    samples: Any
    key: str | None
    classes: Any
    sequences: Any
    share: float | None
    seed: int


def forget_set_of(catalog: Catalog, given: Description) -> tuple[Ints, str | None]:
    """The sample ids, and how they were chosen where that is known."""
    ways = [name for name in ("samples", "classes", "sequences", "share") if getattr(given, name) is not None]
    if len(ways) != 1 and ways != ["classes", "share"]:
        raise StoreError(
            "Say what to forget in one way: samples, `classes=`, `sequences=`, or `share=` (with `classes=` or not)."
        )
    if given.seed != 0 and given.share is None:
        raise StoreError("`seed=` draws a random share, so it needs `share=`.")
    if given.samples is not None:
        return read_forget_set(given.samples, catalog.dataset, given.key), None
    if given.sequences is not None:
        ids, said = _of_sequences(catalog, given.sequences, given.key)
    elif given.share is None:
        ids, said = _of_classes(catalog, given.classes)
    else:
        among = None if given.classes is None else _of_classes(catalog, given.classes)
        ids, said = _random_share(catalog, among, given.share, given.seed)
    if len(ids) == catalog.dataset.n_train:
        raise StoreError(f"That is the whole training set: {said}. Leave at least one sample to retain.")
    hint(f"Chose {plural(len(ids), 'sample')} to forget: {said}.")
    return ids, said


def _of_classes(catalog: Catalog, classes: Any) -> tuple[Ints, str]:
    """The training samples of those classes, ascending, and a description."""
    numbers = list(dict.fromkeys(_class_number(catalog, each) for each in _one_by_one(catalog, classes)))
    if not numbers:
        raise StoreError("`classes=` is empty. Name at least one class.")
    found, seen = [], set()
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


def _of_sequences(catalog: Catalog, sequences: Any, key: str | None) -> tuple[Ints, str]:
    """Their tokens, sequence after sequence. `sequences` are ids or a mask, in memory or in a file."""
    n_train = _n_train_sequences(catalog)
    lengths = (n_train, len(catalog.samples.offsets) - 1)
    where = name_of(sequences, "`sequences=`")
    with naming(where):
        values = read_numbers(
            [sequences] if is_integer(sequences) else sequences, where, key, lengths, of_sequences=True
        )
        is_flags = is_mask(values) and (values.dtype == bool or values.size in lengths)
        if is_flags and values.size not in lengths:
            raise FileError(f"is a mask of {values.size:,} sequences", f"Give one flag for each of the {n_train:,}.")
        ids = whole_numbers(np.flatnonzero(values) if is_flags else values, "sequence ids")
        distinct, counts = np.unique(ids, return_counts=True)
        fix = f"List each once. The training sequences are 0 to {n_train - 1}."
        if len(outside := distinct[(distinct < 0) | (distinct >= n_train)]):
            raise FileError(f"has {some(outside)}, which no training sequence has for its id", fix)
        if counts.max() > 1:
            raise FileError(f"repeats {some(distinct[counts > 1])}", fix)
    listed = id_ranges(ids.tolist()) if len(ids) <= 20 else ""
    description = f"sequence{'s' if len(ids) > 1 else ''} {listed}" if listed else plural(len(ids), "sequence")
    return catalog.samples.of_sequences(ids), description


def _n_train_sequences(catalog: Catalog) -> int:
    return int(np.searchsorted(catalog.samples.offsets, catalog.dataset.n_train))


def _random_share(catalog: Catalog, among: tuple[Ints, str] | None, share: Any, seed: Any) -> tuple[Ints, str]:
    """Of the training set or of some of it, ascending. Of a whole store of sequences, whole sequences are drawn."""
    check_amount("share", share, most=1)
    check_count("seed", seed, least=0)
    is_by_sequence = among is None and bool(catalog.dataset.n_sequences)
    n_all = len(among[0]) if among else _n_train_sequences(catalog) if is_by_sequence else catalog.dataset.n_train
    noun = "sequence" if is_by_sequence else "sample"
    if not (count := round(share * n_all)):
        raise StoreError(f"`share={share}` of {plural(n_all, noun)} is none of them. Give a larger share.")
    drawn = _drawn(n_all, count, seed)
    ids = among[0][drawn] if among else catalog.samples.of_sequences(drawn) if is_by_sequence else drawn
    return ids, f"{100 * share:g}% of {among[1] if among else f'the training {noun}s'} at random, with seed {seed}"


def _drawn(n_all: int, count: int, seed: int) -> Ints:
    """From the generator's raw bits, which NumPy keeps the same in every version, unlike its `choice`."""
    if count > n_all / 2:
        return np.delete(np.arange(n_all), _drawn(n_all, n_all - count, seed))
    bits, drawn = np.random.PCG64(seed), np.arange(0)
    while len(drawn) < count:
        more: Any = bits.random_raw(count - len(drawn))
        drawn = np.union1d(drawn, (more % n_all).astype(np.int64))
    return drawn


def _one_by_one(catalog: Catalog, classes: Any) -> Iterator[Any]:
    """Commas part classes, unless they are in a class's own name."""
    for each in as_list(classes.tolist() if hasattr(classes, "tolist") else classes):
        is_list = isinstance(each, str) and each not in catalog.dataset.class_names
        yield from map(str.strip, each.split(",")) if is_list else [each]


def _class_number(catalog: Catalog, given: Any) -> int:
    """A name wins over a number that is spelled the same, and letter case matters only between two names."""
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
