"""Moving an ingest's planned values: into new segments, or past the stored ones for comparison."""

import threading
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from easydub_store._base.arrays import Floats
from easydub_store._base.cluster import cluster_map
from easydub_store._base.errors import FileError
from easydub_store._base.notices import Advance, progress
from easydub_store._base.threads import map_threads, n_cores
from easydub_store.sources.tree.alignment import check_model
from easydub_store.sources.tree.assemble import Assembler, Unit
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.manifest import Segment
from easydub_store.storage.segments import SegmentWriter
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.ingest.plan import IngestPlan
from easydub_store.write.staging import Staging

_MOST_UNITS_AT_ONCE = 3  # each holds a shard of margins and one of logits, up to 100 MB
_COMPARED_AT_ONCE = 25
_Job = tuple[str, Unit]  # a segment's id, and what it is to hold


class Transfer:
    def __init__(self, assembler: Assembler, backend: Backend, base: Snapshot | None, staging: Staging) -> None:
        self._assembler, self._backend, self._base, self._staging = assembler, backend, base, staging
        self._stopped = threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        return Transfer, (self._assembler, self._backend, None, self._staging)

    def run(self, plan: IngestPlan, scheduler: Any = None) -> list[Segment]:
        """After a problem it stops writing but reads on, so that the report is complete."""
        total = sum(len(unit.model_ids) for unit in plan.new + plan.to_compare)
        n_threads = min(n_cores() + 1, _MOST_UNITS_AT_ONCE) if self._assembler.tree.backend.is_local else 2
        jobs = [(self._staging.segment_id(number), unit) for number, unit in enumerate(plan.new)]
        with progress("Reading models", total) as advance:
            for unit in plan.to_compare:
                self._compare(unit, advance)
            if scheduler is not None and jobs and not self._assembler.problems:
                return self._on_cluster(scheduler, jobs, advance)
            segments = map_threads(lambda job: self._write(*job, advance), jobs, n_threads, len(jobs), self._stopped)
            return [segment for segment in segments if segment]

    def _on_cluster(self, scheduler: Any, jobs: list[_Job], advance: Advance) -> list[Segment]:
        assembler = self._assembler
        segments: dict[str, Segment | None] = {}
        results = cluster_map(scheduler, Transfer._write_on_worker, self, jobs, assembler.tree.backend, self._backend)
        for (segment_id, unit), (segment, problems, narrowed, doubts) in results:
            segments[segment_id] = segment
            assembler.problems.found |= problems
            assembler.narrowed |= narrowed
            assembler.doubts |= doubts
            advance(len(unit.model_ids))
        return [segment for segment_id, _ in jobs if (segment := segments[segment_id])]

    def _write_on_worker(self, job: _Job) -> tuple[Segment | None, dict[str, FileError], set[str], set[str]]:
        segment, assembler = self._write(*job, lambda steps: None), self._assembler
        self._backend.flush()
        return segment, dict(assembler.problems.found), set(assembler.narrowed), set(assembler.doubts)

    def _models(self, unit: Unit, advance: Advance) -> Iterator[tuple[int, dict[str, Floats] | None]]:
        n_connections = self._assembler.tree.backend.n_connections
        loaded = map_threads(self._assembler.loader(unit), unit.model_ids, n_connections, 2 * n_connections)
        with closing(loaded):
            for model_id, rows in zip(unit.model_ids, loaded, strict=True):
                if self._stopped.is_set():
                    raise InterruptedError
                advance(1)
                yield model_id, rows

    def _write(self, segment_id: str, unit: Unit, advance: Advance) -> Segment | None:
        assembler = self._assembler
        if segment := self._staging.finished(segment_id):
            advance(len(unit.model_ids))
            return segment
        only_val = assembler.dataset and {part for _, part in unit.parts if isinstance(part, str)} == {"val"}
        first_sample = assembler.dataset.n_train if assembler.dataset and only_val else 0
        writer = SegmentWriter(
            self._backend, unit.key, len(unit.model_ids), "ingested", assembler.indices, first_sample, segment_id
        )
        for model_id, rows in self._models(unit, advance):
            if rows:
                check_model(assembler, unit, model_id, rows)
            if rows and not assembler.problems:
                writer.append(rows)
        if assembler.problems:
            return None
        segment = writer.finish(unit.model_ids, assembler.stamps(unit))
        self._staging.record(segment)
        return segment

    def _compare(self, unit: Unit, advance: Advance) -> None:
        assembler, base = self._assembler, self._base
        assert base
        [(name, (quantity, parts))] = unit.arrays().items()
        number = parts[0] if isinstance(parts[0], int) else None
        split = None if len(parts) > 1 else str(parts[0])
        sample_ids = base.forget_indices(number) if number else base.sample_ids(split, None)
        for start in range(0, len(unit.model_ids), _COMPARED_AT_ONCE):
            some = unit._replace(model_ids=unit.model_ids[start : start + _COMPARED_AT_ONCE])
            stored = base.read(unit.key, quantity, np.array(some.model_ids), sample_ids, number)
            for (model_id, rows), values in zip(self._models(some, advance), stored, strict=True):
                if rows and not np.array_equal(rows[name], values):
                    first = sample_ids[np.argwhere(rows[name] != values)[0, 0]]
                    path = assembler.loader(unit).path_holding(int(first), model_id)
                    assembler.problems.add_clash(path, "differs from what the store holds for that model")
