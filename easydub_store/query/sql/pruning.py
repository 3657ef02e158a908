"""From a filter to the ensembles, models and samples that can pass it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store.query.sql.predicate import Predicate
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey

SPLIT_NAMES = ("retain", "forget", "val", "train")
RETAIN, FORGET, VAL, TRAIN = range(4)

NAME = pa.dictionary(pa.int8(), pa.string())  # DuckDB groups these faster than plain strings
KEY_FIELDS = [("method", NAME), ("forget_set", pa.int32()), ("epoch", pa.int32())]

_ONE_ROW = np.zeros(1, np.int64)
Codes = NDArray[np.int8]


class Cut(NamedTuple):
    """What a scan keeps of one ensemble."""

    key: EnsembleKey
    model_ids: Ints
    sample_ids: Ints
    splits: Codes
    is_exact: bool  # whether every row of this grid passes the filter


def key_columns(key: EnsembleKey, length: int, names: Iterable[str]) -> dict[str, pa.Array]:
    columns = {name: arrow.repeat(getattr(key, name), pa.int32(), length) for name in names if name in key._fields[1:]}
    return columns | ({"method": _named(np.zeros(length, np.int8), [key.method])} if "method" in names else {})


def split_column(codes: Codes) -> pa.Array:
    return _named(codes, SPLIT_NAMES)


def split_codes(catalog: Catalog, forget_set: int | None) -> Codes:
    codes = np.full(catalog.dataset.n_samples, VAL, np.int8)
    codes[: catalog.dataset.n_train] = TRAIN if forget_set is None else RETAIN
    if forget_set is not None:
        codes[catalog.forget_indices(forget_set)] = FORGET
    return codes


def possible(predicate: Predicate, keys: Sequence[Any]) -> list[Any]:
    """Those that can pass, of some (method, forget_set) pairs or ensemble keys."""
    if not keys or not predicate.columns:
        return list(keys)
    kinds = zip(EnsembleKey._fields, (pa.string(), pa.int32(), pa.int32()), zip(*keys, strict=True), strict=False)
    verdict = predicate.judge({name: arrow.from_list(values, kind) for name, kind, values in kinds})
    return [key for key, can_pass in zip(keys, verdict.possible, strict=True) if can_pass]


def cuts(catalog: Catalog, predicate: Predicate, ensembles: Iterable[tuple[EnsembleKey, Ints | None]]) -> Iterator[Cut]:
    """Each ensemble comes with its model ids, or None in a table without that axis."""
    for key, model_ids in ensembles:
        is_exact = False
        if model_ids is not None:
            verdict = predicate.judge(_axis(predicate, key, {"model_id": arrow.from_numpy(model_ids.astype(np.int32))}))
            model_ids, is_exact = model_ids[verdict.possible], bool(verdict.certain[verdict.possible].all())
            if not len(model_ids):
                continue
        splits = split_codes(catalog, key.forget_set)
        sample_ids = np.arange(len(splits))
        if not is_exact:
            known = {"sample_id": arrow.from_numpy(sample_ids), "split": split_column(splits)}
            if model_ids is not None and len(model_ids) == 1:
                known["model_id"] = arrow.repeat(int(model_ids[0]), pa.int32(), len(splits))
            verdict = predicate.judge(_axis(predicate, key, known))
            sample_ids, is_exact = np.flatnonzero(verdict.possible), bool(verdict.certain[verdict.possible].all())
        if not catalog.is_whole(key):
            sample_ids = np.intersect1d(sample_ids, catalog.held_sample_ids(key))
        if len(sample_ids):
            yield Cut(key, _ONE_ROW if model_ids is None else model_ids, sample_ids, splits[sample_ids], is_exact)


def _axis(predicate: Predicate, key: EnsembleKey, columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    return columns | key_columns(key, len(next(iter(columns.values()))), predicate.columns)


def _named(codes: Codes, names: Sequence[str]) -> pa.Array:
    return pa.DictionaryArray.from_arrays(arrow.from_numpy(codes), arrow.from_list(names, pa.string()), safe=False)
