"""Running planned tasks and gathering their results."""

from collections.abc import Sequence
from functools import partial

from easydub_store.analysis.sheet import Sheet
from easydub_store.analysis.tasks import Job, needs_of, plan_tasks, run_task
from easydub_store.notices import progress
from easydub_store.parallel import map_threads, n_cores
from easydub_store.storage.catalog import Catalog

_REMOTE_TASKS_AT_ONCE = 4


def run_jobs(catalog: Catalog, jobs: Sequence[Job]) -> Sheet:
    catalog.prepare(needs_of(catalog, jobs))
    tasks = plan_tasks(catalog, jobs)
    sheet = Sheet(catalog, jobs)
    n_threads = min(len(tasks), n_cores() if catalog.backend.is_local else _REMOTE_TASKS_AT_ONCE)
    with progress("Scoring", len(tasks)) as advance:
        for task, results in zip(
            tasks, map_threads(partial(run_task, catalog), tasks, n_threads, 2 * n_threads), strict=True
        ):
            sheet.put(task, results)
            advance(1)
    return sheet
