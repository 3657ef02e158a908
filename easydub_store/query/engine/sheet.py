"""Per-sample results, kept in memory up to a budget and in a temporary file beyond it."""

import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from easydub_store._base.arrays import Doubles
from easydub_store._base.errors import StoreError
from easydub_store.query.engine.tasks import Job, Task
from easydub_store.storage.catalog import Catalog

MEMORY_BUDGET = 32 * 2**20
PIECE = 2**19  # samples read back at a time


class Sheet:
    """For each job and split, `n_values` rows with one float64 per sample, in the split's order."""

    def __init__(self, catalog: Catalog, jobs: Sequence[Job]) -> None:
        self._n_train, self._jobs = catalog.dataset.n_train, jobs
        self._forgotten = {z: np.sort(catalog.forget_indices(z)) for z in {job.forget_set for job in jobs}}
        self._places: dict[tuple[int, str], tuple[int, int]] = {}
        total = 0
        for number, job in enumerate(jobs):
            n_forget = len(self._forgotten[job.forget_set])
            lengths = {"retain": self._n_train - n_forget, "forget": n_forget, "val": catalog.dataset.n_val}
            for split in job.splits:
                self._places[number, split] = total, lengths[split]
                total += job.n_values * lengths[split]
        self._memory = np.empty(total) if 8 * total <= MEMORY_BUDGET else None
        self._lock = threading.Lock()
        if self._memory is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the results do)
            weakref.finalize(self, self._file.close)

    def length(self, job: int, split: str) -> int:
        return self._places[job, split][1]

    def put(self, task: Task, results: dict[int, Doubles]) -> None:
        start, stop = task.span.start, task.span.stop
        n_train = max(0, min(stop, self._n_train) - start)
        for number, values in results.items():
            job = self._jobs[number]
            if task.forget_set is not None:
                self._write(number, "forget", start, values)
                continue
            if "retain" in job.splits and n_train:
                forgotten = self._forgotten[job.forget_set]
                before, through = np.searchsorted(forgotten, [start, stop])
                kept = np.delete(values[:, :n_train], forgotten[before:through] - start, axis=1)
                self._write(number, "retain", start - int(before), kept)
            if "val" in job.splits and stop > self._n_train:
                self._write(number, "val", start + n_train - self._n_train, values[:, n_train:])

    def get(self, job: int, split: str, row: int, start: int = 0, stop: int | None = None) -> Doubles:
        offset, length = self._places[job, split]
        first, count = offset + row * length + start, min(length, length if stop is None else stop) - start
        if self._memory is not None:
            return self._memory[first : first + count]
        with self._lock:
            self._file.seek(8 * first)
            return np.fromfile(self._file, np.float64, count)

    def pieces(self, job: int, split: str, row: int) -> Iterator[Doubles]:
        return (self.get(job, split, row, start, start + PIECE) for start in range(0, self.length(job, split), PIECE))

    def _write(self, job: int, split: str, position: int, values: Doubles) -> None:
        offset, length = self._places[job, split]
        for row, strip in enumerate(values):
            first = offset + row * length + position
            if self._memory is not None:
                self._memory[first : first + len(strip)] = strip
                continue
            try:
                self._file.seek(8 * first)
                left = np.ascontiguousarray(strip).data.cast("B")
                while left:
                    left = left[self._file.write(left) :]
            except OSError as error:
                raise StoreError(
                    f"Cannot spill scores to {tempfile.gettempdir()}: {error.strerror}. Point TMPDIR at a larger disk."
                ) from error
