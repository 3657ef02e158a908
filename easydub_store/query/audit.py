"""The registry's measures, one row for each figure, beside what disjoint sets of oracles score on them."""

from collections.abc import Hashable

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.messages import hint, warn
from easydub_store.query.batches import schema_of
from easydub_store.query.evaluation import Figures, Subject, evaluate, with_derived
from easydub_store.query.pairs import Pair, choose_pairs, disjoint_oracles, splits_held
from easydub_store.query.registry import AUDITED
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey

_COUNTS = ("n_models", "n_oracles", "n_samples", "baseline_n_models", "baseline_n_oracles", "version")
_SCHEMA = schema_of(*EnsembleKey._fields, "split", "metric", "value", "oracle_value", *_COUNTS)
_METRICS = [name for entry in AUDITED for name in entry.figures]


def audit(catalog: Catalog, request: Request) -> pa.Table:
    pairs = choose_pairs(catalog, request)
    held = zip(pairs, splits_held(catalog, pairs, request), strict=True)
    audited = [(pair, disjoint_oracles(catalog, pair, request), splits) for pair, splits in held if splits]
    # Methods with equal counts share one baseline.
    subjects = {
        _identity(each, splits): Subject(each, splits, AUDITED)
        for pair, baseline, splits in audited
        for each in filter(None, (pair, baseline))
    }
    figures = dict(zip(subjects, evaluate(catalog, list(subjects.values()), request), strict=True))
    rows = []
    for pair, baseline, splits in audited:
        own = figures[_identity(pair, splits)]
        oracles = figures[_identity(baseline, splits)] if baseline else {}
        _warn_of_undefined(pair, own)
        for split in splits:
            n_samples = catalog.n_in(split, pair.forget_set)
            counts = (*pair.sizes, n_samples, *(baseline.sizes if baseline else (0, 0)), catalog.version)
            common = pair.key._asdict() | dict(zip(_COUNTS, counts, strict=True)) | {"split": split}
            values, expected = _defined(own, oracles, split), _defined(oracles, oracles, split)
            rows += [common | {"metric": m, "value": values[m], "oracle_value": expected.get(m)} for m in values]
    if short := next((each.sizes for pair, each, _ in audited if each and each.sizes != pair.sizes), None):
        fix = f"`n_models={short[0]}` with `n_oracles={short[1]}`"
        hint(f"oracle_value is from {short[0]} oracles against {short[1]}. {fix} makes the counts equal.")
    return arrow.from_rows(rows, _SCHEMA)


def _identity(pair: Pair, splits: tuple[str, ...]) -> Hashable:
    return pair.key, pair.unlearned.model_ids.tobytes(), pair.oracle.model_ids.tobytes(), splits


def _defined(own: Figures, oracles: Figures, split: str) -> dict[str, float]:
    figures = with_derived(own, oracles, AUDITED)
    values = {metric: float(figures[split, metric][0]) for metric in _METRICS if (split, metric) in figures}
    return {metric: value for metric, value in values.items() if np.isfinite(value)}


def _warn_of_undefined(pair: Pair, figures: Figures) -> None:
    shares = {split: share[0] for (split, name), share in figures.items() if name == "undefined_share" and share[0]}
    if shares:
        where = ", ".join(f"{100 * share:.3g}% of {split}" for split, share in shares.items())
        warn(f"Flagged {where} for {pair.key}: one side's margins are all equal there, so gaussian_kl leaves them out.")
