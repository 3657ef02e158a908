"""The jobs behind SQL's columns of scores, and running them on some samples or on whole splits."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Ints, positions_in
from easydub_store._base.threads import map_threads
from easydub_store.query.engine.keepers import n_threads_for
from easydub_store.query.engine.runner import prepared_tasks, run_tasks
from easydub_store.query.engine.tasks import Job, measure_on, needs_of
from easydub_store.query.measures import AUDITED, PER_SAMPLE_NAMES
from easydub_store.query.measures.evaluate import Subject, works_of
from easydub_store.query.measures.measure import Measure
from easydub_store.query.pairs import Pair, warn_if_uninformative
from easydub_store.query.request import Request
from easydub_store.query.scores import klom_job
from easydub_store.query.summary import FLAGGED, KLOM
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import SPLITS
from easydub_store.storage.shards import margin_chunk_width

_LOCAL_BLOCK_VALUES = 1_000_000
_REMOTE_BLOCK_VALUES = 6_000_000  # wide blocks are few requests

Values = dict[str, Doubles]  # by name; a score that the models do not allow is left out


class Scorer(NamedTuple):
    job: Job
    rows: dict[str, int]  # of the job's values, by name

    def named(self, values: Doubles) -> Values:
        return {name: values[row] for name, row in self.rows.items()}


class Kind(NamedTuple):
    """Some columns of per-sample scores."""

    columns: tuple[str, ...]
    scorers: Callable[[Catalog, Pair, Request], list[Scorer]]
    advise: Callable[[Catalog, list[Pair], Request], object] = lambda catalog, pairs, request: None


def _klom_scorers(catalog: Catalog, pair: Pair, request: Request) -> list[Scorer]:
    return [Scorer(klom_job(pair, SPLITS, request.variant), {"klom": KLOM, "flagged": FLAGGED})]


def _registry_scorers(names: Sequence[str], catalog: Catalog, pair: Pair, request: Request) -> list[Scorer]:
    measures = [entry for entry in AUDITED if isinstance(entry, Measure) and set(entry.columns) & set(names)]
    return [
        Scorer(measure.job(work, SPLITS), {name: row for row, name in enumerate(measure.columns)})
        for measure, work in works_of(catalog, Subject(pair, SPLITS, measures), request)
        if isinstance(measure, Measure)
    ]


def from_registry(*names: str) -> Kind:
    return Kind(names, partial(_registry_scorers, names))


KLOM_SCORES = Kind(("klom",), _klom_scorers, warn_if_uninformative)
AUDIT_SCORES = from_registry(*PER_SAMPLE_NAMES)


def count_flagged(values: Values) -> int:
    return int(np.count_nonzero(values.get("flagged", ())))


def score_splits(catalog: Catalog, scorers: Sequence[Scorer]) -> Iterator[tuple[int, str, Ints, Values]]:
    """Blocks of each job's whole splits, after the job's number. The planner shares their reads."""
    for task, results in run_tasks(catalog, prepared_tasks(catalog, [scorer.job for scorer in scorers])):
        sample_ids = task.sample_ids(catalog)
        for number, values in results.items():
            scorer = scorers[number]
            if task.forget_set is not None:
                yield number, "forget", sample_ids, scorer.named(values)
                continue
            # A wide block covers the forget samples too, but pretrain is scored on its own copies of those.
            for split in (split for split in scorer.job.splits if split != "forget"):
                is_inside = catalog.runs(split, scorer.job.forget_set).mask(task.span)
                if is_inside.any():
                    yield number, split, sample_ids[is_inside], scorer.named(values.compress(is_inside, axis=1))


def score_some(catalog: Catalog, scorers: Sequence[Scorer], split: str, sample_ids: Ints) -> Values:
    """Of some samples of one split, reading only the chunks that hold them."""
    found: Values = {}
    for scorer in scorers:
        if split in scorer.job.splits:
            found |= scorer.named(_values_on(catalog, scorer.job._replace(splits=(split,)), sample_ids))
    return found


def _values_on(catalog: Catalog, job: Job, sample_ids: Ints) -> Doubles:
    copy_of = job.forget_set if job.splits == ("forget",) else None
    catalog.prepare(needs_of([job]))
    blocks = _blocks(catalog, job, sample_ids, copy_of)
    n_threads = min(len(blocks), n_threads_for(catalog))

    def measure(places: Ints) -> Doubles:
        return measure_on(catalog, job, sample_ids[places], copy_of)

    values = np.empty((job.n_values, len(sample_ids)))
    for places, measured in zip(blocks, map_threads(measure, blocks, n_threads, n_threads), strict=True):
        values[:, places] = measured
    return values


def _blocks(catalog: Catalog, job: Job, sample_ids: Ints, copy_of: int | None) -> list[Ints]:
    """Places in `sample_ids`, in the order in which they are stored, and cut between chunks."""
    if copy_of is None:
        columns, n_stored = sample_ids, catalog.dataset.n_samples
    else:
        columns, n_stored = positions_in(catalog.forget_indices(copy_of), sample_ids), catalog.forget_set_size(copy_of)
    order = np.argsort(columns, kind="stable")
    chunks = columns[order] // margin_chunk_width(n_stored)
    height = max(side.size * (1 if side.values == "margins" else catalog.n_classes() or 1) for side in job.sides)
    step = max(1, (_LOCAL_BLOCK_VALUES if catalog.backend.is_local else _REMOTE_BLOCK_VALUES) // height)
    starts = np.unique(np.searchsorted(chunks, chunks[::step]))
    return np.split(order, starts[1:])
