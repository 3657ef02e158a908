"""Each sample's or sequence's score, as Arrow batches and as files that are written where the scores are kept."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from functools import partial
from operator import add
from typing import NamedTuple

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Doubles
from easydub_store.query.engine.keepers import Fold, OnCluster
from easydub_store.query.engine.pieces import Part
from easydub_store.query.engine.sheet import Sheet
from easydub_store.query.engine.spill import Spilled
from easydub_store.query.engine.units import SEQUENCE, Stretch, Units
from easydub_store.storage import result_files, table_files
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.tables import KEY_FIELDS

KLOM, FLAGGED = 0, 1  # the rows of a KLOM job

_KEYS = [*KEY_FIELDS, ("split", pa.string())]
_SCORES = [("klom", pa.float64()), ("flagged", pa.bool_())]


class Scored(NamedTuple):
    """One ensemble on one split."""

    job: int
    split: str
    key: EnsembleKey


def group_name(by: str, taken: Iterable[str]) -> str:
    return f"by_{by}" if by in taken else by


def group_field(units: Units, taken: Iterable[str]) -> list[pa.Field]:
    """The `by` column, if there is one, under a name that no other column has."""
    if units.by is None:
        return []
    return [units.catalog.samples.schema.field(units.by).with_name(group_name(units.by, taken))]


def schema_of(units: Units) -> pa.Schema:
    schema = pa.schema([*_KEYS, ("sample_id", pa.int64()), *_SCORES])
    if units.per == SEQUENCE:
        schema = pa.schema([*_KEYS, ("sequence_id", pa.int64()), *_SCORES, ("n_tokens", pa.int64())])
    return pa.schema([*schema, *group_field(units, schema.names)])


def batches(sheet: Sheet, scored: list[Scored]) -> Iterator[pa.RecordBatch]:
    return (_batch(sheet.units, each, *piece) for each in scored for piece in sheet.whole_pieces(*each[:2]))


def write(sheet: Sheet, scored: list[Scored], location: Location) -> None:
    backend = open_backend(location)
    if os.fspath(location).endswith("/"):
        with result_files.shared_folder(location) as folder:
            sheet.keeper.reaching(open_backend(folder)).fold(Fold(partial(_write_part, scored, folder), add, len))
        return
    table_files.check_suffix(location)
    if not _written_by_workers(sheet, scored, backend.root if backend.is_local else os.fspath(location)):
        table_files.write_batches(location, schema_of(sheet.units), batches(sheet, scored))


def _written_by_workers(sheet: Sheet, scored: list[Scored], location: str) -> bool:
    """Each writes its own parts beside the file, and one of them joins those."""
    if not isinstance(sheet.keeper, OnCluster) or not result_files.is_shareable(location):
        return False
    with result_files.scratch_beside(location) as folder:
        if sheet.keeper.reaching(open_backend(folder)) is not sheet.keeper:
            return False
        sheet.keeper.fold(
            Fold(partial(_write_part, scored, folder), add, partial(_join, location, schema_of(sheet.units)))
        )
        return True


def _write_part(scored: list[Scored], folder: str, units: Units, part: Part) -> list[str]:
    """The files' names sort in the order of their rows."""
    written = []
    for number, each in enumerate(scored):
        if pieces := part.get(each[:2]):
            written.append(posixpath.join(folder, f"part-{number:06}-{pieces[0].stretch.span.start:010}.parquet"))
            rows = (_batch(units, each, piece.stretch, piece.values) for piece in pieces)
            table_files.write_batches(written[-1], schema_of(units), rows)
    return written


def _join(location: str, schema: pa.Schema, files: list[str]) -> None:
    table_files.write_batches(location, schema, table_files.read_batches(sorted(files)))


def _batch(units: Units, scored: Scored, stretch: Stretch, kept: Doubles | Spilled) -> pa.RecordBatch:
    schema, values, sample_ids = schema_of(units), kept[:], units.sample_ids(stretch)
    numbers = [sample_ids, values[KLOM].copy(), values[FLAGGED] != 0]
    if units.per == SEQUENCE:
        sequences = units.sequences(stretch)
        numbers = [sequences.ids, *numbers[1:], sequences.lengths]
        sample_ids = sample_ids[sequences.order][sequences.starts]
    named = {**scored.key._asdict(), "split": scored.split}
    keys = [arrow.repeat(named[name], kind, values.shape[1]) for name, kind in _KEYS]
    groups = [] if units.by is None else [units.catalog.samples.column(units.by, sample_ids)]
    return pa.record_batch([*keys, *map(arrow.from_numpy, numbers), *groups], schema=schema)
