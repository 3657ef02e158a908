"""KLOM of whole ensembles: one summary row for each split, with the floor beside it, and the per-sample scores."""

import os
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow, display
from easydub_store._base.arrays import Doubles, Floats
from easydub_store._base.errors import StoreError
from easydub_store.metrics import floor as floors
from easydub_store.metrics.klom import score_samples, warn_of_flagged
from easydub_store.query.engine import summary
from easydub_store.query.engine.runner import run_jobs
from easydub_store.query.engine.sheet import PIECE, Sheet
from easydub_store.query.engine.tasks import Job
from easydub_store.query.pairs import Pair, advise_on_counts, all_oracles, choose_pairs, splits_held
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.result_files import parquet_output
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
PER_SAMPLE = pa.schema(
    [*KEY_FIELDS, ("split", pa.string()), ("sample_id", pa.int64()), ("klom", pa.float64()), ("flagged", pa.bool_())]
)
KLOM, FLAGGED = 0, 1


class Scoring(NamedTuple):
    """All that stands behind some scores. Reports and plots are drawn from it."""

    catalog: Catalog
    request: Request
    pairs: list[Pair]
    sheet: Sheet  # whose first jobs are the pairs'
    rows: list[tuple[int, dict[str, Any]]]  # of the summary, each after its pair's number

    def batches(self) -> Iterator[pa.RecordBatch]:
        for job, row in self.rows:
            sample_ids = self.catalog.sample_ids(row["split"], row["forget_set"])
            for start in range(0, len(sample_ids), PIECE):
                ids = sample_ids[start : start + PIECE]
                klom, flagged = (self.sheet.get(job, row["split"], k, start, start + PIECE) for k in (KLOM, FLAGGED))
                keys = [arrow.repeat(row[field.name], field.type, len(ids)) for field in list(PER_SAMPLE)[:4]]
                yield pa.record_batch([*keys, *map(arrow.from_numpy, (ids, klom, flagged != 0))], schema=PER_SAMPLE)


class Scores:
    """The result of `Store.klom` and `Store.score`."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring = scoring

    @cached_property
    def summary(self) -> pa.Table:
        """One row for each ensemble and split."""
        return arrow.from_rows([row for _, row in self._scoring.rows], SUMMARY)

    @cached_property
    def per_sample(self) -> pa.Table:
        """One row for each ensemble and sample."""
        return pa.Table.from_batches(self._scoring.batches(), PER_SAMPLE)

    def write_per_sample(self, path: str | os.PathLike[str]) -> None:
        """Stream `per_sample` to a Parquet file, without holding it in memory."""
        with parquet_output(path, PER_SAMPLE) as writer:
            for batch in self._scoring.batches():
                writer.write_batch(batch)

    def __repr__(self) -> str:
        return display.as_text(for_reading(self.summary)) + legend(self.summary)

    def _repr_html_(self) -> str:
        return display.as_html(for_reading(self.summary), legend(self.summary))


def scoring_of(scores: Scores) -> Scoring:
    """A function, so that it stays out of the class's public interface."""
    return scores._scoring  # noqa: SLF001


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
    return table.select([name for name in table.column_names if shown.get(name, True)])


def legend(table: pa.Table) -> str:
    [row] = table.slice(0, 1).to_pylist()
    source = f"store version {row['version']}" if row["version"] else "a raw tree"
    return f"\nKLOM ({row['variant']}) from {source}. Lower is better; a p95 under floor_high is within noise."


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
        jobs += [_oracle_floor_job(catalog, pair, split, request) for (_, _, split), pair in settings.items()]
    sheet = run_jobs(catalog, jobs, request.scheduler)
    rows = []
    for number, pair in enumerate(pairs):
        for split in held[number]:
            row = _summarise(sheet, number, split)
            if (measured := floor_jobs.get((pair.forget_set, pair.sizes, split))) is None:
                floor = floors.normal_floor(*pair.sizes, request.variant, row["n_samples"])
            else:
                deals = [sheet.get(measured, split, k, 0, PIECE) for k in range(jobs[measured].n_values)]
                floor = floors.floor_of(np.sort(deals, axis=None), row["n_samples"])
            row |= {"floor_p95": floor.p95, "floor_high": floor.high, "variant": request.variant}
            row |= {"n_models": pair.unlearned.size, "n_oracles": pair.oracle.size, "version": catalog.version}
            rows.append((number, pair.key._asdict() | row))
    warn_of_flagged(sum(row["n_flagged"] for _, row in rows))
    return Scores(Scoring(catalog, request, pairs, sheet, rows))


def _summarise(sheet: Sheet, job: int, split: str) -> dict[str, Any]:
    count, scores = sheet.length(job, split), partial(sheet.pieces, job, split, KLOM)
    row = dict(zip(("p50", "p95", "p99"), summary.percentiles(scores, count, (50, 95, 99)), strict=True))
    n_flagged = int(sum(piece.sum() for piece in sheet.pieces(job, split, FLAGGED)))
    return row | {"split": split, "n_samples": count, "mean": summary.mean(scores, count), "n_flagged": n_flagged}


def klom_job(pair: Pair, splits: tuple[str, ...], variant: str) -> Job:
    return Job(pair[:2], pair.forget_set, splits, partial(_measure_klom, variant), 2)


def _measure_klom(variant: str, unlearned: Floats, oracle: Floats) -> Doubles:
    return np.array(score_samples(unlearned, oracle, variant), np.float64)


def _oracle_floor_job(catalog: Catalog, pair: Pair, split: str, request: Request) -> Job:
    oracles = all_oracles(catalog, pair.forget_set, request)
    n_models, n_oracles = pair.sizes
    if n_models + n_oracles > oracles.size:
        fewer = f"`n_models={max(1, oracles.size // 2)}`"
        if not request.matches_oracles_to_models and n_models < oracles.size:
            fewer = f"`n_oracles={oracles.size - n_models}`"
        raise StoreError(
            f"`floor='oracles'` needs {n_models} + {n_oracles} disjoint oracles, but forget set {pair.forget_set} has "
            f"{oracles.size}. Use `floor='normal'`, or {fewer}."
        )
    n_deals = floors.deals_needed(len(catalog.sample_ids(split, pair.forget_set)))
    measure = partial(floors.disjoint_oracle_scores, n_models=n_models, variant=request.variant, n_deals=n_deals)
    return Job((oracles.lowest(n_models + n_oracles),), pair.forget_set, (split,), measure, n_deals)
