"""The `klom` table: computed as it is scanned, for the ensembles and samples that the filter leaves."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Doubles
from easydub_store.metrics.klom import warn_of_flagged
from easydub_store.query.engine.runner import prepared_tasks, run_tasks
from easydub_store.query.engine.tasks import Job
from easydub_store.query.pairs import pair_up
from easydub_store.query.scores import FLAGGED, KLOM, klom_job
from easydub_store.query.sql import pruning
from easydub_store.query.sql.dataset import LazyTable
from easydub_store.query.sql.predicate import Predicate
from easydub_store.query.sql.pruning import FORGET, KEY_FIELDS, NAME, Cut
from easydub_store.query.sql.rows import needed_columns, rows_of
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, EnsembleKey
from easydub_store.storage.selection import Selection

SCHEMA = pa.schema([*KEY_FIELDS, ("split", NAME), ("sample_id", pa.int64()), ("klom", pa.float64())])

_SAMPLES_AT_A_TIME = 10_000


def klom_table(catalog: Catalog) -> LazyTable:
    return LazyTable(SCHEMA, partial(scan_klom, catalog), (len(catalog.families()) + 1) * catalog.dataset.n_samples)


def scan_klom(catalog: Catalog, columns: list[str], predicate: Predicate) -> Iterator[pa.RecordBatch]:
    cuts = []
    for cut in pruning.cuts(catalog, predicate, ((key, None) for key in scored_keys(catalog, predicate))):
        if "klom" in needed_columns(cut, columns, predicate):
            cuts.append(cut)
        else:
            yield from rows_of(cut, {}, columns, predicate)
    stored = [cut.key._replace(forget_set=None) if cut.key.method == PRETRAIN else cut.key for cut in cuts]
    pairs = pair_up(catalog, zip(stored, [cut.key.forget_set or 0 for cut in cuts], strict=True), Selection())
    n_flagged = 0
    for block, values in measure_cuts(catalog, cuts, [klom_job(pair, (), "easydub") for pair in pairs]):
        n_flagged += int(values[FLAGGED].sum())
        yield from rows_of(block, {"klom": arrow.from_numpy(values[KLOM])}, columns, predicate)
    warn_of_flagged(n_flagged)


def scored_keys(catalog: Catalog, predicate: Predicate) -> list[EnsembleKey]:
    """Every ensemble that has oracles, with pretrain once for each forget set."""
    families = catalog.families()
    numbers = [number for method, number in families if method == ORACLE]
    scored = [(m, z) for m, own in families for z in numbers if m != ORACLE and own in (None, z)]
    epochs = ((m, z, catalog.epochs(m, None if m == PRETRAIN else z)) for m, z in pruning.possible(predicate, scored))
    return pruning.possible(predicate, [EnsembleKey(m, z, epoch) for m, z, found in epochs for epoch in found])


def measure_cuts(catalog: Catalog, cuts: Sequence[Cut], jobs: Sequence[Job]) -> Iterator[tuple[Cut, Doubles]]:
    """Each job's values on its cut, in blocks. Whole splits go through the planner, which shares their reads."""
    codes = {cut.key.forget_set: pruning.split_codes(catalog, cut.key.forget_set) for cut in cuts}
    planned: list[tuple[Cut, Job]] = []
    for cut, job in zip(cuts, jobs, strict=True):
        kept, sizes = (np.bincount(splits, minlength=3) for splits in (cut.splits, codes[cut.key.forget_set]))
        if whole := tuple(split for k, split in enumerate(SPLITS) if 0 < kept[k] == sizes[k]):
            planned.append((cut, job._replace(splits=whole)))
        for code in np.flatnonzero((kept > 0) & (kept < sizes)):
            yield from _measure_some(catalog, cut, job, int(code))

    for task, results in run_tasks(catalog, prepared_tasks(catalog, [job for _, job in planned])):
        sample_ids = task.sample_ids(catalog)
        for number, values in results.items():
            cut, job = planned[number]
            splits = codes[job.forget_set][sample_ids]
            # A wide block covers the forget samples too, but pretrain is scored on its own copies of those.
            wanted = np.array([name in job.splits and (name == "forget") == bool(task.forget_set) for name in SPLITS])
            keep = wanted[splits]
            yield cut._replace(sample_ids=sample_ids[keep], splits=splits[keep]), values.compress(keep, axis=1)


def _measure_some(catalog: Catalog, cut: Cut, job: Job, code: int) -> Iterator[tuple[Cut, Doubles]]:
    chosen = cut.sample_ids[cut.splits == code]
    copy_of = job.forget_set if code == FORGET else None
    for start in range(0, len(chosen), _SAMPLES_AT_A_TIME):
        ids = chosen[start : start + _SAMPLES_AT_A_TIME]
        blocks = (catalog.read(key, "margins", model_ids, ids, copy_of) for key, model_ids, _ in job.sides)
        yield cut._replace(sample_ids=ids, splits=np.full(len(ids), code, np.int8)), job.measure(*blocks)
