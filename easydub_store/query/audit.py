"""The metrics other than KLOM, one row each, beside what disjoint sets of oracles score on them."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.notices import hint
from easydub_store.metrics.attacks import Roc
from easydub_store.metrics.forgetting_quality import points
from easydub_store.metrics.two_sample import share_significant
from easydub_store.query.audit_jobs import Probe, oracle_pair, probes
from easydub_store.query.engine import summary
from easydub_store.query.engine.runner import run_jobs
from easydub_store.query.engine.sheet import Sheet
from easydub_store.query.engine.tasks import Job
from easydub_store.query.selection import Pair, splits_held
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import SPLITS
from easydub_store.storage.tables import KEY_FIELDS

SCHEMA = pa.schema(
    [
        *KEY_FIELDS,
        *((name, pa.string()) for name in ("split", "metric")),
        *((name, pa.float64()) for name in ("value", "oracle_value")),
        *(
            (name, pa.int64())
            for name in ("n_models", "n_oracles", "n_samples", "baseline_n_models", "baseline_n_oracles", "version")
        ),
    ]
)

Values = dict[tuple[str, str], float]  # by split and metric


def audit(catalog: Catalog, pairs: list[Pair], splits: tuple[str, ...], origin: str | None, scheduler: Any) -> pa.Table:
    planned: dict[Any, list[tuple[int, Probe]]] = {}
    jobs: list[Job] = []

    def plan(pair: Pair | None, held: tuple[str, ...]) -> Any:
        """Methods with equal counts share one baseline."""
        name = pair and (*((side.key, side.model_ids.tobytes()) for side in pair[:2]), held)
        if name not in planned:
            found = list(probes(catalog, pair, held, origin)) if pair else []
            planned[name] = list(enumerate(found, len(jobs)))
            jobs.extend(probe.job for probe in found)
        return name

    work = []
    for pair, held in zip(pairs, splits_held(catalog, pairs, splits), strict=True):
        baseline = oracle_pair(catalog, pair, origin)
        work += [(pair, baseline, plan(pair, held), plan(baseline, held))] if held else []
    sheet = run_jobs(catalog, jobs, scheduler)
    values = {name: _summarise(sheet, numbered) for name, numbered in planned.items()}

    rows = []
    for pair, baseline, own, reference in work:
        measured, expected = _with_final_score(values[own], values[reference])
        for split, metric in sorted(measured, key=lambda name: SPLITS.index(name[0])):
            row = (
                *pair.unlearned.key._replace(forget_set=pair.forget_set),
                *(split, metric, measured[split, metric], expected.get((split, metric))),
                *(
                    *pair.sizes,
                    sheet.length(planned[own][0][0], split),
                    *(baseline.sizes if baseline else (0, 0)),
                    catalog.version,
                ),
            )
            rows.append(dict(zip(SCHEMA.names, row, strict=True)))
    if short := [baseline.sizes for pair, baseline, _, _ in work if baseline and baseline.sizes != pair.sizes]:
        hint(
            f"oracle_value is from {short[0][0]} oracles against {short[0][1]}. "
            f"`n_models={min(short[0])}` makes the counts equal."
        )
    return arrow.from_rows(rows, SCHEMA)


def _summarise(sheet: Sheet, numbered: list[tuple[int, Probe]]) -> Values:
    return {
        (split, metric): value
        for number, probe in numbered
        for split in probe.job.splits
        for metric, value in _metrics(sheet, number, probe, split).items()
    }


def _metrics(sheet: Sheet, number: int, probe: Probe, split: str) -> dict[str, float]:
    count, sides = sheet.length(number, split), probe.job.sides
    pieces = {name: partial(sheet.pieces, number, split, row) for row, name in enumerate(probe.names)}
    means = {name: summary.mean(values, count) for name, values in pieces.items()}
    if probe.kind == "distance":
        tally: Counter[float] = Counter()
        for piece in pieces["ks_p_value"]():
            tally.update(dict(zip(*np.unique(piece, return_counts=True), strict=True)))
        p_values = sorted(tally)
        significant = share_significant(np.array(p_values), np.array([tally[p] for p in p_values]))
        return {"ks": means["ks"], "ks_significant": significant, "wasserstein": means["wasserstein"]}
    if probe.kind == "neurips":
        n_models = min(len(side.model_ids) for side in sides)
        return {"forgetting_quality": summary.mean(lambda: (points(e, n_models) for e in pieces["epsilon"]()), count)}
    if probe.kind != "lira":
        return means
    scores = np.array([sheet.get(number, split, row) for row in range(len(probe.names), probe.job.n_values)])
    metrics = {"ulira_single_tpr": means["ulira_single_tpr"]}
    for name, attack in zip(("lira_online", "lira_offline"), np.split(scores, 2), strict=True):
        roc = Roc.of(*np.split(attack, [len(sides[0].model_ids)]))
        metrics |= {
            f"{name}_auc": roc.auc,
            f"{name}_tpr_at_0.001": roc.tpr_below(0.001),
            f"{name}_tpr_at_0.01": roc.tpr_below(0.01),
        }
    return metrics


def _with_final_score(measured: Values, expected: Values) -> tuple[Values, Values]:
    """The challenge's final score scales forgetting quality by accuracy relative to retraining."""
    quality, score = ("forget", "forgetting_quality"), ("forget", "neurips_score")
    accuracies = [("retain", "accuracy"), ("val", "accuracy")]
    if not all(name in measured and expected.get(name) for name in [*accuracies, quality]):
        return measured, expected
    ratio = float(np.prod([measured[name] / expected[name] for name in accuracies]))
    return measured | {score: measured[quality] * ratio}, expected | {score: expected[quality]}
