"""Each sample's or sequence's score, as Arrow batches and as files that are written where the scores are kept."""

import os
import posixpath
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from easydub_store._base.arrays import Doubles
from easydub_store.query.batches import schema_of, to_batch
from easydub_store.query.engine.executors import DaskExecutor, Partition
from easydub_store.query.engine.results import Results
from easydub_store.query.engine.units import SEQUENCE, SplitRange, Units
from easydub_store.query.scores import FLAGGED, KLOM, with_group_column
from easydub_store.storage import result_files
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.keys import EnsembleKey

Scored = dict[tuple[int, str], EnsembleKey]  # by job and split


def table(results: Results, scored: Scored) -> pa.Table:
    return pa.Table.from_batches(batches(results, scored), schema_for(results.units))


def write(results: Results, scored: Scored, location: Location) -> None:
    """Write one file or, where the location ends in "/", a folder of them."""
    backend = open_backend(location)
    executor = results.executor
    schema = schema_for(results.units)
    if os.fspath(location).endswith("/"):
        with result_files.shared_folder(location) as folder:
            executor.writing_to(open_backend(folder)).map_reduce(partial(_write_files, scored, folder), len)
        return
    result_files.check_suffix(location)
    whole = backend.root if backend.is_local else os.fspath(location)
    if isinstance(executor, DaskExecutor) and result_files.is_shareable(whole):
        # Each worker writes its own files beside the whole, and one of them joins those.
        with result_files.scratch_beside(whole) as folder:
            if executor.writing_to(open_backend(folder)) is executor:
                executor.map_reduce(partial(_write_files, scored, folder), partial(_join, whole, schema))
                return
    result_files.write_batches(location, schema, batches(results, scored))


def schema_for(units: Units) -> pa.Schema:
    own = ["sequence_id", "klom", "flagged", "n_tokens"] if units.per == SEQUENCE else ["sample_id", "klom", "flagged"]
    schema = schema_of(*EnsembleKey._fields, "split", *own)
    return with_group_column(schema, units, schema.names)


def batches(results: Results, scored: Scored) -> Iterator[pa.RecordBatch]:
    for (job, split), key in scored.items():
        for samples, values in results.blocks(job, split):
            yield _batch(results.units, key, samples, values)


def _write_files(scored: Scored, folder: str, units: Units, partition: Partition) -> dict[str, None]:
    """Write a file for each ensemble and split of a partition. The names sort in the order of the rows."""
    written = []
    for number, (place, key) in enumerate(scored.items()):
        if blocks := partition.get(place):
            written.append(posixpath.join(folder, f"part-{number:06}-{blocks[0].samples.span.start:010}.parquet"))
            rows = (_batch(units, key, block.samples, block.in_order(units, range(block.n_rows))) for block in blocks)
            result_files.write_batches(written[-1], schema_for(units), rows)
    return dict.fromkeys(written)


def _join(location: str, schema: pa.Schema, files: dict[str, None]) -> None:
    result_files.write_batches(location, schema, result_files.read_batches(sorted(files)))


def _batch(units: Units, key: EnsembleKey, samples: SplitRange, values: Doubles) -> pa.RecordBatch:
    schema = schema_for(units)
    sample_ids = units.sample_ids(samples)
    columns = key._asdict() | {"split": samples.split, "klom": values[KLOM].copy(), "flagged": values[FLAGGED] != 0}
    if units.per == SEQUENCE:
        sequences = units.sequences(samples)
        columns |= {"sequence_id": sequences.ids, "n_tokens": sequences.lengths}
        sample_ids = sample_ids[sequences.order][sequences.starts]
    columns["sample_id"] = sample_ids
    if units.by is not None:
        columns[schema.names[-1]] = units.catalog.samples.column(units.by, sample_ids)
    return to_batch(schema, columns)
