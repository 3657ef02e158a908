"""Running planned tasks and gathering their results."""

from collections.abc import Iterator, Sequence
from typing import Any

from easydub_store._base.arrays import Doubles
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import progress
from easydub_store._base.threads import map_threads, n_cores
from easydub_store.query.engine.sheet import Sheet
from easydub_store.query.engine.tasks import Job, Task, needs_of, plan_tasks, run_task
from easydub_store.storage.catalog import Catalog

_REMOTE_TASKS_AT_ONCE = 4


def run_jobs(catalog: Catalog, jobs: Sequence[Job], scheduler: Any = None) -> Sheet:
    catalog.advise()
    tasks = prepared_tasks(catalog, jobs)
    sheet = Sheet(catalog, jobs)
    with progress("Scoring", len(tasks)) as advance:
        for task, results in run_tasks(catalog, tasks) if scheduler is None else _on_cluster(catalog, tasks, scheduler):
            sheet.put(task, results)
            advance(1)
    return sheet


def prepared_tasks(catalog: Catalog, jobs: Sequence[Job]) -> list[Task]:
    catalog.prepare(needs_of(catalog, jobs))
    return plan_tasks(catalog, jobs)


def run_tasks(catalog: Catalog, tasks: Sequence[Task]) -> Iterator[tuple[Task, dict[int, Doubles]]]:
    n_threads = min(len(tasks), n_cores() if catalog.backend.is_local else _REMOTE_TASKS_AT_ONCE)
    return map_threads(lambda task: (task, run_task(catalog, task)), tasks, n_threads, 2 * n_threads)


def _on_cluster(catalog: Catalog, tasks: Sequence[Task], scheduler: Any) -> Iterator[tuple[Task, dict[int, Doubles]]]:
    from easydub_store._base.cluster import cluster_map

    if catalog.is_raw_tree:
        raise StoreError(
            f"Dask workers need a store, and {catalog.where} is a raw tree. Ingest it first, with `build_store()`."
        )
    return cluster_map(scheduler, run_task, catalog, tasks, catalog.backend)
