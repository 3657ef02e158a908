"""The units that get a score, which are samples or sequences, and the groups in which they are summarised."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Ints
from easydub_store._base.messages import StoreError
from easydub_store.storage.catalog import Catalog

if TYPE_CHECKING:
    import pyarrow as pa

SAMPLE, SEQUENCE = UNITS = ("sample", "sequence")

Group = Hashable  # a value of the `by` column. None is its null, or with no such column, everything


class SplitRange(NamedTuple):
    """The samples of one split that lie in a range."""

    split: str
    forget_set: int
    span: range  # sample ids, or for the forget split, positions in the set


class Sequences(NamedTuple):
    """The sequences that some samples belong to, in order of first appearance."""

    ids: Ints
    lengths: Ints  # counting only those samples
    order: slice | Ints  # brings each sequence's samples together

    @property
    def starts(self) -> Ints:
        return np.cumsum(self.lengths) - self.lengths

    def means(self, values: Doubles) -> Doubles:
        """Average (row, sample) over each sequence, leaving out NaN."""
        values = values[:, self.order]
        counts = self.lengths
        sums = np.add.reduceat(values, self.starts, axis=1)
        if np.isnan(sums).any():
            is_defined = ~np.isnan(values)
            sums = np.add.reduceat(np.where(is_defined, values, 0), self.starts, axis=1)
            counts = np.add.reduceat(is_defined, self.starts, axis=1)
        with np.errstate(invalid="ignore"):
            return sums / counts


class Groups(NamedTuple):
    """Where each group ends, among units that are sorted by group."""

    names: "pa.Array"
    stops: Ints


class Units(NamedTuple):
    """A catalog's samples or sequences, perhaps grouped by a column of `samples`."""

    catalog: Catalog
    per: str = SAMPLE
    by: str | None = None

    def next_starts(self, places: Ints, forget_set: int | None) -> Ints:
        """Move each cut between tasks forward to the next place where it parts no sequence."""
        if self.per == SAMPLE:
            return places
        starts = self.catalog.samples.offsets
        if forget_set is not None:
            whole_set = SplitRange("forget", forget_set, range(self.catalog.forget_set_size(forget_set)))
            sequences = self.sequences(whole_set)
            starts = np.append(0, np.cumsum(sequences.lengths))
            if not isinstance(sequences.order, slice):  # sequences may be interleaved, and then stay together
                reach = np.maximum.accumulate(sequences.order)
                starts = starts[(starts == 0) | (reach[starts - 1] == starts - 1)]
        return starts[np.searchsorted(starts, places)]

    def sample_ids(self, samples: SplitRange) -> Ints:
        split, forget_set, span = samples
        if split == "forget":
            return self.catalog.forget_indices(forget_set)[span.start : span.stop]
        return self.catalog.runs(split, forget_set).within(span)

    def sequences(self, samples: SplitRange) -> Sequences:
        table = self.catalog.samples
        sample_ids = self.sample_ids(samples)
        if (sample_ids[1:] > sample_ids[:-1]).all():  # ascending ids need no sort
            first, last = table.sequence_of(sample_ids[[0, -1]])
            if last - first < len(sample_ids):
                lengths = np.diff(np.searchsorted(sample_ids, table.offsets[first : last + 2]))
                return Sequences(first + np.flatnonzero(lengths), lengths[lengths > 0], slice(None))
        ids, firsts, codes, lengths = np.unique(table.sequence_of(sample_ids), True, True, True)
        appearance = np.argsort(firsts)
        return Sequences(ids[appearance], lengths[appearance], np.argsort(firsts[codes], kind="stable"))

    def grouped(self, samples: SplitRange) -> tuple[Groups, Ints]:
        """Return the groups of the `by` column, and the order of the units that brings each group together."""
        from pyarrow import compute, types

        assert self.by is not None
        column = self.catalog.samples.column(self.by, self.sample_ids(samples))
        if types.is_floating(column.type):  # Arrow tells 0.0 from -0.0
            column = compute.if_else(compute.cast(column, "bool"), column, compute.abs(column))
        encoded = column.dictionary_encode("encode")
        codes = np.from_dlpack(encoded.indices).astype(np.int64)
        if self.per == SEQUENCE:
            codes = self._code_of_each_sequence(codes, self.sequences(samples))
        order = np.argsort(codes.astype(np.min_scalar_type(len(encoded.dictionary))), kind="stable")
        return Groups(encoded.dictionary, np.cumsum(np.bincount(codes))), order

    def _code_of_each_sequence(self, codes: Ints, sequences: Sequences) -> Ints:
        least, most = (end.reduceat(codes[sequences.order], sequences.starts) for end in (np.minimum, np.maximum))
        if len(mixed := sequences.ids[least != most]):
            raise StoreError(
                f"The column {self.by!r} has several values within sequence {mixed[0]}, so it cannot group sequences. "
                "Choose a column that has one value for each sequence, or use `per='sample'`."
            )
        return np.asarray(least)
