"""Running jobs: to a sheet of results, or as a stream of each task's values."""

from collections.abc import Iterator, Sequence
from typing import Any

from easydub_store._base.arrays import Doubles
from easydub_store._base.threads import map_threads
from easydub_store.query.engine.keepers import OnCluster, OnThreads, n_threads_for
from easydub_store.query.engine.sheet import Sheet
from easydub_store.query.engine.tasks import Job, Task, needs_of, plan_tasks, run_task
from easydub_store.query.engine.units import SAMPLE, Units
from easydub_store.storage.catalog import Catalog


def run_jobs(
    catalog: Catalog, jobs: Sequence[Job], scheduler: Any = None, per: str = SAMPLE, by: str | None = None
) -> Sheet:
    """With `per="sequence"`, every row is averaged over each sequence. `by` names a column of `samples`."""
    if by is not None:
        catalog.samples.check_column(by)
    catalog.advise()
    catalog.prepare(needs_of(jobs))
    units = Units(catalog, per, by)
    return Sheet(units, jobs, OnThreads.run(units, jobs) if scheduler is None else OnCluster(units, jobs, scheduler))


def prepared_tasks(catalog: Catalog, jobs: Sequence[Job]) -> list[Task]:
    catalog.prepare(needs_of(jobs))
    return plan_tasks(Units(catalog), jobs, n_threads_for(catalog))


def run_tasks(catalog: Catalog, tasks: Sequence[Task]) -> Iterator[tuple[Task, dict[int, Doubles]]]:
    n_threads = min(len(tasks), n_threads_for(catalog))
    return map_threads(lambda task: (task, run_task(catalog, task)), tasks, n_threads, 2 * n_threads)
