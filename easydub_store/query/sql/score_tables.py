"""Tables of per-sample scores: computed as they are scanned, for the ensembles and samples that the filter leaves."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Doubles
from easydub_store.metrics.klom import warn_of_flagged
from easydub_store.query.engine.runner import prepared_tasks, run_tasks
from easydub_store.query.engine.tasks import Job
from easydub_store.query.pairs import Pair, pair_up
from easydub_store.query.scores import FLAGGED, KLOM, klom_job
from easydub_store.query.sql import pruning
from easydub_store.query.sql.predicate import Predicate
from easydub_store.query.sql.pruning import FORGET, Cut
from easydub_store.query.sql.rows import KEY_FIELDS, NAME, rows_of
from easydub_store.query.sql.table import LazyTable
from easydub_store.storage import tables
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, EnsembleKey
from easydub_store.storage.selection import Selection

_KEYS = pa.schema([*KEY_FIELDS, ("split", NAME), ("sample_id", pa.int64())])
_COUNTS = pa.schema([*tables.KEY_FIELDS, ("n_models", pa.int64()), ("n_oracles", pa.int64())])
_SAMPLES_AT_A_TIME = 10_000

# Gives the cuts back in blocks, each with its samples' scores.
Score = Callable[[Catalog, Selection, list[Cut]], Iterator[tuple[Cut, Doubles]]]


def score_tables(catalog: Catalog, selection: Selection) -> dict[str, LazyTable]:
    n_families = len(catalog.families()) + 1

    def per_sample(name: str, score: Score) -> LazyTable:
        schema = _KEYS.append(pa.field(name, pa.float64()))
        scan = partial(_scan_scores, catalog, selection, schema, score)
        return LazyTable(schema, scan, n_families * catalog.dataset.n_samples, tuple(_KEYS.names))

    return {
        "klom": per_sample("klom", _klom),
        "klom_counts": LazyTable(_COUNTS, partial(_scan_counts, catalog, selection), n_families, EnsembleKey._fields),
    }


def _scan_scores(
    catalog: Catalog, selection: Selection, schema: pa.Schema, score: Score, columns: list[str], predicate: Predicate
) -> Iterator[pa.RecordBatch]:
    fields = [schema.field(name) for name in columns]
    cuts = pruning.cuts(catalog, predicate, ((key, None) for key in scored_keys(catalog, predicate)))
    if schema.names[-1] in columns:
        for block, scores in score(catalog, selection, list(cuts)):
            yield rows_of(block, scores[None], fields, predicate)
    else:
        yield from (rows_of(cut, None, fields, predicate) for cut in cuts)


def _scan_counts(
    catalog: Catalog, selection: Selection, columns: list[str], predicate: Predicate
) -> Iterator[pa.RecordBatch]:
    pairs = _pairs(catalog, scored_keys(catalog, predicate), selection)
    rows = [dict(zip(_COUNTS.names, [*pair.key, *pair.sizes], strict=True)) for pair in pairs]
    yield from arrow.from_rows(rows, _COUNTS).select(columns).to_batches()


def _klom(catalog: Catalog, selection: Selection, cuts: list[Cut]) -> Iterator[tuple[Cut, Doubles]]:
    pairs = _pairs(catalog, [cut.key for cut in cuts], selection)
    n_flagged = 0
    for block, values in measure_cuts(catalog, cuts, [klom_job(pair, (), "easydub") for pair in pairs]):
        n_flagged += int(values[FLAGGED].sum())
        yield block, values[KLOM]
    warn_of_flagged(n_flagged)


def _pairs(catalog: Catalog, keys: Sequence[EnsembleKey], selection: Selection) -> list[Pair]:
    stored = [(key._replace(forget_set=None) if key.method == PRETRAIN else key, key.forget_set or 0) for key in keys]
    return pair_up(catalog, stored, selection)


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
