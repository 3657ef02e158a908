"""KLOM of whole ensembles: one summary row for each split, with the floor beside it, and the per-sample scores."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow, display
from easydub_store._base.arrays import Doubles, Floats
from easydub_store._base.forks import cached_property
from easydub_store._base.notices import hint, warn
from easydub_store.metrics.floor import Floor
from easydub_store.metrics.klom import score_samples, warn_of_flagged
from easydub_store.query import floors, per_sample
from easydub_store.query.engine.questions import Cell
from easydub_store.query.engine.runner import run_jobs
from easydub_store.query.engine.sheet import Sheet
from easydub_store.query.engine.summaries import Summary
from easydub_store.query.engine.tasks import Job
from easydub_store.query.engine.units import SEQUENCE, Group
from easydub_store.query.pairs import Pair, advise_on_counts, choose_pairs, splits_held
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.tables import KEY_FIELDS

SUMMARY = pa.schema(
    [
        *KEY_FIELDS,
        ("split", pa.string()),
        *((name, pa.int64()) for name in ("n_models", "n_oracles", "n_samples")),
        *((name, pa.float64()) for name in ("mean", "p50", "p95", "p99", "floor_p95", "floor_high")),
        ("n_flagged", pa.int64()),
        ("variant", pa.string()),
        ("version", pa.int64()),
    ]
)
KLOM, FLAGGED = per_sample.KLOM, per_sample.FLAGGED

_PERCENTS = {"p50": 50, "p95": 95, "p99": 99}
_NAMES_TAKEN = (*SUMMARY.names, "per")


class Workings(NamedTuple):
    """All that stands behind some scores. Reports and plots are drawn from it."""

    catalog: Catalog
    request: Request
    pairs: list[Pair]
    sheet: Sheet  # whose first jobs are the pairs'
    rows: list[tuple[int, dict[str, Any]]]  # of the summary, each after its pair's number

    @property
    def scored(self) -> list[per_sample.Scored]:
        splits = dict.fromkeys((job, row["split"]) for job, row in self.rows)
        return [per_sample.Scored(job, split, self.pairs[job].key) for job, split in splits]


class Scores:
    """The result of `Store.klom` and `Store.score`."""

    def __init__(self, workings: Workings) -> None:
        self._workings = workings

    @cached_property
    def summary(self) -> pa.Table:
        """One row for each ensemble and split, and with `by`, for each value of that column."""
        return arrow.from_rows([row for _, row in self._workings.rows], _summary_schema(self._workings.sheet))

    @cached_property
    def per_sample(self) -> pa.Table:
        """One row for each ensemble and sample, or with `per="sequence"`, for each sequence."""
        sheet, scored = self._workings.sheet, self._workings.scored
        return pa.Table.from_batches(per_sample.batches(sheet, scored), per_sample.schema_of(sheet.units))

    def write_per_sample(self, path: str | os.PathLike[str]) -> None:
        """Stream `per_sample` to a file, as its suffix says: Parquet, CSV, TSV, JSON lines or Arrow.

        A path that ends in "/" becomes a folder of Parquet files, which are written in parallel.
        """
        try:
            per_sample.write(self._workings.sheet, self._workings.scored, path)
        finally:
            self._workings.sheet.keeper.hang_up()

    def __repr__(self) -> str:
        return display.as_text(for_reading(self.summary)) + legend(self.summary)

    def _repr_html_(self) -> str:
        return display.as_html(for_reading(self.summary), legend(self.summary))


def workings_of(scores: Scores) -> Workings:
    """A function, so that it stays out of the class's public interface."""
    return scores._workings  # noqa: SLF001


def for_reading(table: pa.Table) -> pa.Table:
    """The few columns of a summary that a reader needs."""
    rows = table.to_pylist()
    epochs = {(row["method"], row["forget_set"], row["epoch"]) for row in rows}
    shown = {
        "epoch": len(epochs) > len({key[:2] for key in epochs}),
        "n_oracles": any(row["n_models"] != row["n_oracles"] for row in rows),
        "n_flagged": any(row["n_flagged"] for row in rows),
        **dict.fromkeys(["p50", "p99", "variant", "version"], False),
    }
    names = [name for name in SUMMARY.names if shown.get(name, True)]
    after_split = names.index("split") + 1
    names[after_split:after_split] = [name for name in table.column_names if name not in _NAMES_TAKEN]
    if "per" not in table.column_names:
        return table.select(names)
    return table.select(names).rename_columns(["n_sequences" if name == "n_samples" else name for name in names])


def legend(table: pa.Table) -> str:
    [row] = table.slice(0, 1).to_pylist()
    source = f"store version {row['version']}" if row["version"] else "a raw tree"
    averaged = ", averaged over each sequence," if "per" in row else ""
    return (
        f"\nKLOM ({row['variant']}){averaged} from {source}. Lower is better; a p95 under floor_high is within noise."
    )


def score_stored(catalog: Catalog, request: Request) -> Scores:
    pairs = choose_pairs(catalog, request)
    scores = score_pairs(catalog, pairs, request)
    advise_on_counts(catalog, pairs, request)
    return scores


def score_pairs(catalog: Catalog, pairs: list[Pair], request: Request) -> Scores:
    held = splits_held(catalog, pairs, request)
    jobs = [klom_job(pair, splits, request.variant) for pair, splits in zip(pairs, held, strict=True)]
    floor_jobs = {}
    if request.floor == "oracles":
        settings = {(pair.forget_set, pair.sizes, s): pair for pair in pairs for s in request.splits_in(catalog)}
        floor_jobs = {setting: number for number, setting in enumerate(settings, len(jobs))}
        jobs += [floors.oracle_job(catalog, pair, split, request) for (_, _, split), pair in settings.items()]
    sheet = run_jobs(catalog, jobs, request.scheduler, request.per, request.by)
    measured = floors.measured(sheet, {number: split for (_, _, split), number in floor_jobs.items()})
    cells, common = list(_cells(sheet, held)), {"variant": request.variant, "version": catalog.version}
    rows: list[tuple[int, dict[str, Any]]] = []
    for job, split, group in cells:
        pair = pairs[job]
        if floor_jobs:
            floor = measured[Cell(floor_jobs[pair.forget_set, pair.sizes, split], split, group)]
        else:
            floor = floors.normal(sheet, job, split, pair.sizes, request.variant, group)
        row = _row(pair, split, sheet.summary(job, split, group), floor) | common
        rows.append((job, row | _as_asked(request, group)))
    sheet.keeper.hang_up()
    _advise(request, cells)
    warn_of_flagged(sum(row["n_flagged"] for _, row in rows), request.per)
    return Scores(Workings(catalog, request, pairs, sheet, rows))


def _advise(request: Request, cells: list[Cell]) -> None:
    if request.by is not None and all(cell.group is None for cell in cells):
        warn(f"None of these samples has a value for {request.by!r}. Give them one with `annotate()`.")
    if request.per == SEQUENCE and request.floor == "normal":
        hint("The simulated floor takes tokens as independent, so it can be too low. `floor='oracles'` measures it.")


def klom_job(pair: Pair, splits: tuple[str, ...], variant: str) -> Job:
    return Job(pair[:2], pair.forget_set, splits, partial(_measure_klom, variant), 2, 1, tuple(_PERCENTS.values()))


def _measure_klom(variant: str, unlearned: Floats, oracle: Floats) -> Doubles:
    return np.array(score_samples(unlearned, oracle, variant), np.float64)


def _cells(sheet: Sheet, held: list[tuple[str, ...]]) -> Iterator[Cell]:
    for job, splits in enumerate(held):
        for split in splits:
            yield from (Cell(job, split, group) for group in sheet.groups(job, split))


def _row(pair: Pair, split: str, summary: Summary, floor: Floor) -> dict[str, Any]:
    row = pair.key._asdict() | {"split": split, "n_models": pair.unlearned.size, "n_oracles": pair.oracle.size}
    row |= {
        "n_samples": summary.count,
        "mean": float(summary.means[KLOM]),
        "n_flagged": int(summary.n_nonzero[FLAGGED]),
    }
    row |= zip(_PERCENTS, summary.percentiles[KLOM].tolist(), strict=True)
    return row | {"floor_p95": floor.p95, "floor_high": floor.high}


def _as_asked(request: Request, group: Group) -> dict[str, Any]:
    """The columns that a summary has only with `per` and `by`."""
    per = {"per": SEQUENCE} if request.per == SEQUENCE else {}
    return per | ({} if request.by is None else {per_sample.group_name(request.by, _NAMES_TAKEN): group})


def _summary_schema(sheet: Sheet) -> pa.Schema:
    per = [pa.field("per", pa.string())] if sheet.units.per == SEQUENCE else []
    return pa.schema([*SUMMARY, *per, *per_sample.group_field(sheet.units, _NAMES_TAKEN)])
