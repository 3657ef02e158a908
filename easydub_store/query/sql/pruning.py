"""From a filter to the ensembles, models and samples that can pass it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints
from easydub_store.query.sql.predicate import Coded, Known, Predicate
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey

SPLIT_NAMES = ("retain", "forget", "val", "train")
RETAIN, FORGET, VAL, TRAIN = range(4)

Codes = NDArray[np.int8]

_ONE_ROW = np.zeros(1, np.int64)


class Cut(NamedTuple):
    """What a scan keeps of one ensemble."""

    key: EnsembleKey
    model_ids: Ints
    sample_ids: Ints
    splits: Codes
    is_exact: bool  # whether every row of this grid passes the filter

    def grid(self) -> Known:
        """Its key columns, as they broadcast to (model, sample)."""
        axes: Known = {"model_id": self.model_ids[:, None], "sample_id": self.sample_ids}
        return {**_constants(self.key), **axes, "split": Coded(self.splits, SPLIT_NAMES)}


def split_codes(catalog: Catalog, forget_set: int | None) -> Codes:
    codes = np.full(catalog.dataset.n_samples, VAL, np.int8)
    codes[: catalog.dataset.n_train] = TRAIN if forget_set is None else RETAIN
    if forget_set is not None:
        codes[catalog.forget_indices(forget_set)] = FORGET
    return codes


def stored_keys(catalog: Catalog, predicate: Predicate) -> list[EnsembleKey]:
    """Families are pruned first, since a raw tree lists each one to find its epochs."""
    families = possible(predicate, catalog.families())
    keys = [EnsembleKey(*family, epoch) for family in families for epoch in catalog.epochs(*family)]
    return possible(predicate, keys)


def possible(predicate: Predicate, keys: Sequence[Any]) -> list[Any]:
    """Those that can pass, of some (method, forget_set) pairs or ensemble keys."""
    if not keys:
        return []
    columns = (Coded(np.arange(len(keys)), values) for values in zip(*keys, strict=True))
    verdict = predicate.judge(dict(zip(EnsembleKey._fields, columns, strict=False)))
    return [key for key, can_pass in zip(keys, verdict.possible, strict=True) if can_pass]


def cuts(catalog: Catalog, predicate: Predicate, ensembles: Iterable[tuple[EnsembleKey, Ints | None]]) -> Iterator[Cut]:
    """Each ensemble comes with its model ids, or None in a table without that axis."""
    for key, stored_ids in ensembles:
        known = dict(_constants(key))
        model_ids = _ONE_ROW if stored_ids is None else stored_ids
        kept, is_exact = _kept(predicate, known | {"model_id": model_ids})
        model_ids = model_ids[kept]
        if not len(model_ids):
            continue
        splits = split_codes(catalog, key.forget_set)
        sample_ids = np.arange(len(splits))
        if not is_exact:
            known |= {"sample_id": sample_ids, "split": Coded(splits, SPLIT_NAMES)}
            sample_ids, is_exact = _kept_samples(predicate, known, model_ids)
        if not catalog.is_whole(key):
            sample_ids = np.intersect1d(sample_ids, catalog.held_sample_ids(key))
        if len(sample_ids):
            yield Cut(key, model_ids, sample_ids, splits[sample_ids], is_exact)


def _kept_samples(predicate: Predicate, known: Known, model_ids: Ints) -> tuple[Ints, bool]:
    return _kept(predicate, {**known, "model_id": model_ids} if len(model_ids) == 1 else known)


def _kept(predicate: Predicate, known: Known) -> tuple[Ints, bool]:
    """The positions that can pass, and whether all of those must."""
    verdict = predicate.judge(known)
    kept = np.flatnonzero(verdict.possible)
    return kept, len(kept) == np.count_nonzero(verdict.certain)


def _constants(key: EnsembleKey) -> Known:
    return {name: Coded.constant(value) for name, value in key._asdict().items()}
