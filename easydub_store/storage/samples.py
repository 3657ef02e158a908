"""The `samples` table, made for the ids that are asked for. Only labels, annotations and lengths are stored."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints, is_consecutive
from easydub_store._base.errors import StoreError
from easydub_store._base.forks import cached_property
from easydub_store._base.wording import some
from easydub_store.storage import tables
from easydub_store.storage.manifest import Dataset
from easydub_store.storage.runs import Runs
from easydub_store.storage.tables import PAGE

_PAGES_KEPT = 8


class Samples:
    def __init__(self, dataset: Dataset, load: Callable[[str], pa.Table | None], where: str) -> None:
        """`load` gives a stored table by name, or None if there is none."""
        self._dataset, self._load, self._where = dataset, load, where
        self._pages: dict[tuple[str, int], pa.Array] = {}

    @cached_property
    def schema(self) -> pa.Schema:
        own = [(name, pa.type_for_alias(kind)) for name, kind in self._dataset.annotations.items()]
        return pa.schema([*tables.SAMPLES, *(tables.SEQUENCE_FIELDS if self._dataset.n_sequences else []), *own])

    def check_column(self, name: object) -> str:
        if not isinstance(name, str) or name not in self.schema.names:
            raise StoreError(
                f"The samples of {self._where} have no column {name!r}. They have: {some(self.schema.names, 20)}. "
                "Add your own with `annotate()`."
            )
        return name

    def column(self, name: str, ids: Ints) -> pa.Array:
        """Null where a sample has no such label or annotation."""
        match self.check_column(name):
            case "sample_id":
                return arrow.from_numpy(ids.astype(np.int64, copy=False))
            case "split":
                return arrow.from_codes(ids >= self._dataset.n_train, ["train", "val"])
            case "class_name":
                labels = self.labels(ids)
                return self._class_names.take(
                    arrow.from_numpy(labels, (labels >= 0) & (labels < len(self._class_names)))
                )
            case "sequence_id" if self._dataset.n_sequences:
                return arrow.from_numpy(self.sequence_of(ids))
            case "position" if self._dataset.n_sequences:
                return arrow.from_numpy(ids - self.offsets[self.sequence_of(ids)])
        return self._stored(name, ids)

    def table(self, ids: Ints, names: Sequence[str] | None = None) -> pa.Table:
        names = self.schema.names if names is None else names
        return pa.Table.from_arrays([self.column(name, ids) for name in names], list(names))

    def pages(self, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Every sample in order, a part at a time."""
        return (self.table(ids, names) for ids in Runs.of_span(range(self._dataset.n_samples)).blocks(PAGE))

    def labels(self, ids: Ints) -> Ints:
        """-1 where there is none."""
        return arrow.to_numpy(pa.chunked_array([self._stored("label", ids)])).astype(np.int64)

    @cached_property
    def offsets(self) -> Ints:
        """Sequence k is the samples from `offsets[k]` up to `offsets[k + 1]`."""
        stored = self._load(tables.SEQUENCES) if self._dataset.n_sequences else None
        if stored is None:
            raise StoreError(f"{self._where} has no sequences. They are set by `create_store(sequence_lengths=)`.")
        offsets = np.zeros(len(stored) + 1, np.int64)
        np.cumsum(arrow.to_numpy(stored["length"]), out=offsets[1:])
        offsets.flags.writeable = False
        return offsets

    def sequence_of(self, ids: Ints) -> Ints:
        return np.searchsorted(self.offsets, ids, side="right") - 1

    def of_sequences(self, sequence_ids: Ints) -> Ints:
        """The ids of their samples, sequence after sequence."""
        starts = self.offsets[sequence_ids]
        lengths = self.offsets[sequence_ids + 1] - starts
        ids: Ints = np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return ids

    @cached_property
    def _class_names(self) -> pa.Array:
        return arrow.from_list(self._dataset.class_names, pa.string())

    @cached_property
    def _labels_in_one_table(self) -> pa.ChunkedArray | None:
        stored = self._load("samples")
        return None if stored is None else stored["label"]

    def _stored(self, name: str, ids: Ints) -> pa.Array:
        if not len(ids):
            return pa.nulls(0, self.schema.field(name).type)
        if is_consecutive(ids):
            first, stop = int(ids[0]), int(ids[-1]) + 1
            starts = [first, *range(first - first % PAGE + PAGE, stop, PAGE)]
            return pa.concat_arrays([self._page(name, at // PAGE).slice(at % PAGE, stop - at) for at in starts])
        order = np.argsort(ids // PAGE, kind="stable")
        groups = np.split(ids[order], np.flatnonzero(np.diff(ids[order] // PAGE)) + 1)
        found = [self._page(name, int(group[0]) // PAGE).take(arrow.from_numpy(group % PAGE)) for group in groups]
        return pa.concat_arrays(found).take(arrow.from_numpy(np.argsort(order)))

    def _page(self, name: str, page: int) -> pa.Array:
        if (values := self._pages.get((name, page))) is None:
            values = self._read_page(name, page)
            recent = list(self._pages.items())[1 - _PAGES_KEPT :]
            self._pages = dict([*recent, ((name, page), values)])  # replaced whole, so threads need no lock
        return values

    def _read_page(self, name: str, page: int) -> pa.Array:
        if name == "label" and self._labels_in_one_table is not None:
            return self._labels_in_one_table.slice(page * PAGE, PAGE).combine_chunks()
        if (stored := self._load(tables.page_name(name, page))) is not None:
            return stored.column(0).combine_chunks()
        return pa.nulls(tables.page_length(self._dataset, page), self.schema.field(name).type)
