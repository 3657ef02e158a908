"""Each sample's or sequence's score, as Arrow batches and as files that are written where the scores are kept."""

import os
import posixpath
from collections.abc import Iterator
from functools import partial
from operator import add

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Doubles
from easydub_store.query.engine.keepers import Fold, OnCluster
from easydub_store.query.engine.pieces import Part
from easydub_store.query.engine.sheet import Sheet
from easydub_store.query.engine.spill import Spilled
from easydub_store.query.engine.units import SEQUENCE, Stretch, Units
from easydub_store.query.summary import FLAGGED, KLOM, group_field
from easydub_store.storage import result_files, table_files
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.tables import KEY_FIELDS

_KEYS = [*KEY_FIELDS, ("split", pa.string())]
_SCORES = [("klom", pa.float64()), ("flagged", pa.bool_())]

Scored = dict[tuple[int, str], EnsembleKey]  # by job and split


def schema_of(units: Units) -> pa.Schema:
    schema = pa.schema([*_KEYS, ("sample_id", pa.int64()), *_SCORES])
    if units.per == SEQUENCE:
        schema = pa.schema([*_KEYS, ("sequence_id", pa.int64()), *_SCORES, ("n_tokens", pa.int64())])
    return pa.schema([*schema, *group_field(units, schema.names)])


def table(sheet: Sheet, scored: Scored) -> pa.Table:
    return pa.Table.from_batches(_batches(sheet, scored), schema_of(sheet.units))


def _batches(sheet: Sheet, scored: Scored) -> Iterator[pa.RecordBatch]:
    return (_batch(sheet.units, key, *piece) for cell, key in scored.items() for piece in sheet.whole_pieces(*cell))


def write(sheet: Sheet, scored: Scored, location: Location) -> None:
    backend = open_backend(location)
    if os.fspath(location).endswith("/"):
        with result_files.shared_folder(location) as folder:
            sheet.keeper.reaching(open_backend(folder)).fold(Fold(partial(_write_part, scored, folder), add, len))
        return
    table_files.check_suffix(location)
    if not _written_by_workers(sheet, scored, backend.root if backend.is_local else os.fspath(location)):
        table_files.write_batches(location, schema_of(sheet.units), _batches(sheet, scored))


def _written_by_workers(sheet: Sheet, scored: Scored, location: str) -> bool:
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


def _write_part(scored: Scored, folder: str, units: Units, part: Part) -> list[str]:
    """The files' names sort in the order of their rows."""
    written = []
    for number, (cell, key) in enumerate(scored.items()):
        if pieces := part.get(cell):
            written.append(posixpath.join(folder, f"part-{number:06}-{pieces[0].stretch.span.start:010}.parquet"))
            rows = (_batch(units, key, piece.stretch, piece.values) for piece in pieces)
            table_files.write_batches(written[-1], schema_of(units), rows)
    return written


def _join(location: str, schema: pa.Schema, files: list[str]) -> None:
    table_files.write_batches(location, schema, table_files.read_batches(sorted(files)))


def _batch(units: Units, key: EnsembleKey, stretch: Stretch, kept: Doubles | Spilled) -> pa.RecordBatch:
    schema, values, sample_ids = schema_of(units), kept[:], units.sample_ids(stretch)
    numbers = [sample_ids, values[KLOM].copy(), values[FLAGGED] != 0]
    if units.per == SEQUENCE:
        sequences = units.sequences(stretch)
        numbers = [sequences.ids, *numbers[1:], sequences.lengths]
        sample_ids = sample_ids[sequences.order][sequences.starts]
    named = {**key._asdict(), "split": stretch.split}
    keys = [arrow.repeat(named[name], kind, values.shape[1]) for name, kind in _KEYS]
    groups = [] if units.by is None else [units.catalog.samples.column(units.by, sample_ids)]
    return pa.record_batch([*keys, *map(arrow.from_numpy, numbers), *groups], schema=schema)
