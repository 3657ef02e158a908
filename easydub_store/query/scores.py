"""KLOM of whole ensembles: one summary row for each split, with the floor beside it, and the per-sample scores."""

import os
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow, tables
from easydub_store._base.arguments import check_choice
from easydub_store._base.arrays import Doubles, Floats
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import hint
from easydub_store._base.wording import plural
from easydub_store.metrics import floor as floors
from easydub_store.metrics.klom import VARIANTS, score_samples, warn_of_flagged
from easydub_store.query.engine import summary
from easydub_store.query.engine.runner import run_jobs
from easydub_store.query.engine.sheet import PIECE, Sheet
from easydub_store.query.engine.tasks import Job
from easydub_store.query.selection import Pair, Side, all_oracles, splits_held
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

_FEW_MODELS = 10


class Scores:
    """The result of `Store.klom` and `Store.score`."""

    def __init__(
        self, catalog: Catalog, sheet: Sheet, rows: list[tuple[int, dict[str, Any]]], origin: str | None
    ) -> None:
        self._catalog, self._sheet, self._rows, self._origin = catalog, sheet, rows, origin

    @cached_property
    def summary(self) -> pa.Table:
        """One row for each ensemble and split."""
        return arrow.from_rows([row for _, row in self._rows], SUMMARY)

    @cached_property
    def per_sample(self) -> pa.Table:
        """One row for each ensemble and sample."""
        return pa.Table.from_batches(self._batches(), PER_SAMPLE)

    def write_per_sample(self, path: str | os.PathLike[str]) -> None:
        """Stream `per_sample` to a Parquet file, without holding it in memory."""
        with parquet_output(path, PER_SAMPLE) as writer:
            for batch in self._batches():
                writer.write_batch(batch)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for job, row in self._rows:
            sample_ids = self._catalog.sample_ids(row["split"], row["forget_set"])
            for start in range(0, len(sample_ids), PIECE):
                ids = sample_ids[start : start + PIECE]
                klom, flagged = (self._sheet.get(job, row["split"], k, start, start + PIECE) for k in (KLOM, FLAGGED))
                keys = [arrow.repeat(row[field.name], field.type, len(ids)) for field in list(PER_SAMPLE)[:4]]
                yield pa.record_batch([*keys, *map(arrow.from_numpy, (ids, klom, flagged != 0))], schema=PER_SAMPLE)

    def __repr__(self) -> str:
        return tables.as_text(for_reading(self.summary)) + legend(self.summary)

    def _repr_html_(self) -> str:
        return tables.as_html(for_reading(self.summary), legend(self.summary))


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


def score_pairs(
    catalog: Catalog,
    pairs: list[Pair],
    splits: tuple[str, ...],
    variant: str = "easydub",
    floor: str = "normal",
    origin: str | None = None,
    scheduler: Any = None,
) -> Scores:
    check_choice("variant", variant, VARIANTS)
    check_choice("floor", floor, floors.FLOORS)
    held = splits_held(catalog, pairs, splits)
    jobs = [klom_job(pair, own, variant) for pair, own in zip(pairs, held, strict=True)]
    floor_jobs: dict[tuple[int, int, int, str], int] = {}
    for pair, split in ((pair, split) for pair in pairs for split in splits if floor == "oracles"):
        if (setting := (pair.forget_set, *pair.sizes, split)) not in floor_jobs:
            floor_jobs[setting] = len(jobs)
            jobs.append(_oracle_floor_job(catalog, *setting, variant, origin))
    sheet = run_jobs(catalog, jobs, scheduler)

    rows: list[tuple[int, dict[str, Any]]] = []
    for number, pair in enumerate(pairs):
        n_models, n_oracles = pair.sizes
        for split in held[number]:
            count, scores = sheet.length(number, split), partial(sheet.pieces, number, split, KLOM)
            if (measured := floor_jobs.get((pair.forget_set, n_models, n_oracles, split))) is None:
                low, high = floors.normal_floor(n_models, n_oracles, variant, count)
            else:
                deals = [sheet.get(measured, split, k, 0, PIECE) for k in range(jobs[measured].n_values)]
                low, high = floors.floor_of(np.sort(deals, axis=None), count)
            values = (
                *pair.unlearned.key._replace(forget_set=pair.forget_set),
                *(split, n_models, n_oracles, count),
                *(summary.mean(scores, count), *summary.percentiles(scores, count, (50, 95, 99)), low, high),
                int(sum(piece.sum() for piece in sheet.pieces(number, split, FLAGGED))),
                *(variant, catalog.version),
            )
            rows.append((number, dict(zip(SUMMARY.names, values, strict=True))))
    warn_of_flagged(sum(row["n_flagged"] for _, row in rows))
    if (fewest := min(min(pair.sizes) for pair in pairs)) < _FEW_MODELS:
        hint(
            f"With {plural(fewest, 'model')} on a side, the floor is near KLOM's ceiling of 11.5, "
            "and scores say little."
        )
    return Scores(catalog, sheet, rows, origin)


def klom_job(pair: Pair, splits: tuple[str, ...], variant: str) -> Job:
    return Job(pair[:2], pair.forget_set, splits, partial(_measure_klom, variant), 2)


def _measure_klom(variant: str, unlearned: Floats, oracle: Floats) -> Doubles:
    return np.array(score_samples(unlearned, oracle, variant), np.float64)


def _oracle_floor_job(
    catalog: Catalog, forget_set: int, n_models: int, n_oracles: int, split: str, variant: str, origin: str | None
) -> Job:
    key, ids, _ = all_oracles(catalog, forget_set, origin)
    if n_models + n_oracles > len(ids):
        raise StoreError(
            f"`floor='oracles'` needs {n_models} + {n_oracles} disjoint oracles, but forget set {forget_set} has "
            f"{len(ids)}. Use `floor='normal'`, or `n_models={max(1, len(ids) // 2)}`."
        )
    n_deals = floors.deals_needed(len(catalog.sample_ids(split, forget_set)))
    measure = partial(floors.disjoint_oracle_scores, n_models=n_models, variant=variant, n_deals=n_deals)
    return Job((Side(key, ids[: n_models + n_oracles]),), forget_set, (split,), measure, n_deals)
