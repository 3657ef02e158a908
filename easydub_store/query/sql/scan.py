"""Lazy tables. DuckDB hands over the columns and the filter, and a scan reads only what can pass, as it is pulled.

A scan narrows in steps: to ensembles, to their splits and models, to windows of samples, and to rows.
"""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from itertools import chain, compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints
from easydub_store._base.messages import StoreError
from easydub_store.query.batches import key_columns, schema_of, to_batch
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import PRETRAIN, EnsembleKey, MethodSet
from easydub_store.storage.runs import Runs

WINDOW = 2**20  # samples that are listed at once
NO_IDS = np.zeros(1, np.int64)  # stands for an axis that a table lacks, or that a query does not use
# Our latest errors inside DuckDB, which only quotes them. Each is a copy, since a traceback would hold the arrays.
FAILURES: deque[StoreError] = deque(maxlen=64)

Item = TypeVar("Item")
Batches = Iterator[pa.RecordBatch]
# The columns that are known so far, which broadcast together. Each is a constant, a list, an array of ids or `Between`.
Known = Mapping[str, Any]


class Between(NamedTuple):
    """The least and the greatest value of one column in each of some windows."""

    least: Ints
    greatest: Ints


class Predicate:
    """A filter that DuckDB pushed to a scan, which is asked about some columns at a time. This one passes every row."""

    columns: Collection[str] = ()

    def may_pass(self, known: Known) -> NDArray[np.bool_]:
        """Return where a row can pass, for some value of the unknown columns. With all of them known, it is exact."""
        shapes = [np.shape(each.least if isinstance(each, Between) else each) for each in known.values()]
        shape = np.broadcast_shapes((1,), *shapes)
        return np.broadcast_to(self._test(known, shape), shape)

    def keep(self, items: Iterable[Item], columns_of: Callable[[Item], Known]) -> list[Item]:
        """Return the items that can pass. Each stands for the rows in which some columns have constant values."""
        items = list(items)
        if not items or not self.columns:
            return items
        rows = [columns_of(item) for item in items]
        return list(compress(items, self.may_pass({name: [row[name] for row in rows] for name in rows[0]})))

    def keep_ids(self, name: str, ids: Ints, known: Known) -> Ints:
        return ids[self.may_pass({**known, name: ids})] if name in self.columns else ids

    def _test(self, known: Known, shape: tuple[int, ...]) -> Any:
        return True


class LazyTable(NamedTuple):
    schema: pa.Schema
    scan: Callable[[pa.Schema, Predicate], Batches]  # takes the columns that are wanted
    n_rows: int  # roughly. DuckDB otherwise assumes one, and builds a join's hash table on margins
    # The scan must leave out every row that a filter on these columns rejects: DuckDB does not check it again.
    keys: Collection[str] = ()


class EnsembleSplit(NamedTuple):
    """One split of one ensemble."""

    key: EnsembleKey
    name: str

    def columns(self) -> dict[str, Any]:
        return key_columns(self.key) | {"split": self.name}


class Block(NamedTuple):
    """Some models and samples of a split."""

    split: EnsembleSplit
    model_ids: Ints
    sample_ids: Ints

    def rows(self, schema: pa.Schema, predicate: Predicate, values: Mapping[str, Any]) -> pa.RecordBatch:
        """Return the rows that pass. Each of `values` is shaped (model, sample[, class])."""
        keys = self.split.columns() | {"model_id": self.model_ids[:, None], "sample_id": self.sample_ids}
        # `blocks_of` tested each axis alone, which is not enough for a filter on both.
        kept = predicate.may_pass(keys) if {"model_id", "sample_id"}.issubset(predicate.columns) else None
        return to_batch(schema, {**keys, **values}, None if kept is None or kept.all() else kept)


def noted(error: StoreError) -> StoreError:
    """Add a copy of an error to `FAILURES`, and return the copy."""
    bare = type(error)(*error.args)  # once Dask is imported, `copy.copy` would keep the traceback
    FAILURES.append(bare)
    return bare


def as_reader(schema: pa.Schema, batches: Batches) -> pa.RecordBatchReader:
    """Return a scan's batches as DuckDB takes them, and note any error of ours."""
    failed: list[StoreError] = []

    def until_failure() -> Generator[pa.RecordBatch]:
        try:
            yield from batches
        except StoreError as error:
            failed.append(noted(error))

    # Arrow would put the traceback in the message. A generator that has ended throws an error without one.
    sound = until_failure()
    return pa.RecordBatchReader.from_batches(schema, chain(sound, map(sound.throw, failed)))


def long_schema(*names: str, **typed: pa.DataType) -> pa.Schema:
    """Return these columns between an ensemble's keys and its id. Text is coded, which DuckDB groups faster."""
    coded = dict.fromkeys(["method", "split", "ensemble_id"], pa.dictionary(pa.int8(), pa.string()))
    return schema_of(*EnsembleKey._fields, *names, "ensemble_id", **coded, **typed)


def split_names(catalog: Catalog, key: EnsembleKey) -> tuple[str, ...]:
    return ("train", "val") if key.forget_set is None else catalog.splits(key)


def ensembles_of(catalog: Catalog, predicate: Predicate, method_sets: Iterable[MethodSet]) -> list[EnsembleKey]:
    """Return the ensembles that can pass. Epochs are looked up last, since a raw tree lists a folder to find them."""
    keys = []
    for method, forget_set in predicate.keep(method_sets, lambda pair: {"method": pair[0], "forget_set": pair[1]}):
        epochs = catalog.epochs(method, None if method == PRETRAIN else forget_set)
        keys += [EnsembleKey(method, forget_set, epoch) for epoch in epochs]
    return predicate.keep(keys, key_columns)


def splits_of(catalog: Catalog, predicate: Predicate, method_sets: Iterable[MethodSet]) -> list[EnsembleSplit]:
    keys = ensembles_of(catalog, predicate, method_sets)
    return predicate.keep(
        (EnsembleSplit(key, name) for key in keys for name in split_names(catalog, key)), EnsembleSplit.columns
    )


def blocks_of(
    catalog: Catalog, predicate: Predicate, split: EnsembleSplit, model_ids: Ints = NO_IDS
) -> Iterator[Block]:
    """Yield the models and samples that can pass, a window at a time."""
    known = split.columns()
    model_ids = predicate.keep_ids("model_id", model_ids, known)
    if not len(model_ids):
        return
    if len(model_ids) == 1:
        known["model_id"] = model_ids
    windows: Iterator[Ints]
    if split.name == "forget":  # in the set's own order, which is that of its stored copy
        forgotten = catalog.forget_indices(split.key.forget_set or 0)
        windows = (forgotten[start : start + WINDOW] for start in range(0, len(forgotten), WINDOW))
    else:
        runs = catalog.runs(split.name, split.key.forget_set)
        windows = windows_of(predicate, known, runs, lambda ids: {"sample_id": ids})
    for window in windows:
        if len(sample_ids := predicate.keep_ids("sample_id", window, known)):
            yield Block(split, model_ids, sample_ids)


def windows_of(predicate: Predicate, known: Known, runs: Runs, ascending: Callable[[Ints], Known]) -> Iterator[Ints]:
    """Yield the ids of each window in which any can pass. The others are never listed, since there may be billions.

    `ascending` gives, for some sample ids, the columns that never fall as the ids rise.
    """
    span = runs.span
    starts = np.arange(span.start - span.start % WINDOW, span.stop, WINDOW)
    firsts = starts.clip(span.start)
    lasts = (starts + WINDOW).clip(max=span.stop) - 1
    if len(starts) > 1:
        least, greatest = ascending(firsts), ascending(lasts)
        is_kept = predicate.may_pass({**known, **{name: Between(least[name], greatest[name]) for name in least}})
        firsts, lasts = firsts[is_kept], lasts[is_kept]
    for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
        if len(ids := runs.within(range(first, last + 1))):
            yield ids
