"""Measures of how far a method's margins are from the oracles'."""

from collections import Counter

import numpy as np

from easydub_store._base.arrays import Doubles, Floats
from easydub_store.metrics import two_sample
from easydub_store.metrics.ensembles import finite
from easydub_store.metrics.floor import CEILING
from easydub_store.metrics.gaussian_kl import divergences
from easydub_store.metrics.jackknife import Members
from easydub_store.metrics.klom import score_groups
from easydub_store.query import floors
from easydub_store.query.measures.measure import Values


def klom(members: Members, variant: str, unlearned: Floats, oracle: Floats) -> Doubles:
    """After the groups' scores come the whole ensemble's at their worst, with the ceiling for each flagged sample."""
    scores = score_groups(unlearned, oracle, variant, members)
    return np.vstack([scores.klom, np.where(scores.flagged[0], CEILING, scores.klom[0])])


def summarise_klom(values: Values) -> dict[str, Doubles | float]:
    p95, (unlearned, oracle) = values.summary.percentiles[:, 0], values.work.sides
    sizes, variant = (unlearned.size, oracle.size), values.work.request.variant
    floor = floors.normal(values.sheet, values.number, values.split, sizes, variant)
    return {"p95": p95[:-1], "worst_p95": p95[-1], "floor_high": floor.high}


def gaussian_kl(members: Members, variant: str, unlearned: Floats, oracle: Floats) -> Doubles:
    return divergences(unlearned, oracle, members)


def summarise_gaussian_kl(values: Values) -> dict[str, Doubles | float]:
    undefined_share = 1 - values.summary.n_defined[0] / values.summary.count
    return {"gaussian_kl": values.mean("gaussian_kl"), "undefined_share": undefined_share}


def two_sample_tests(unlearned: Floats, oracle: Floats) -> Doubles:
    ks, wasserstein = two_sample.ks_and_wasserstein(finite(unlearned), finite(oracle))
    return np.array([ks, two_sample.ks_p_values(ks, len(unlearned), len(oracle)), wasserstein])


def summarise_two_sample_tests(values: Values) -> dict[str, Doubles | float]:
    tally: Counter[float] = Counter()
    for piece in values.pieces("ks_p_value"):
        tally.update(dict(zip(*np.unique(piece, return_counts=True), strict=True)))
    p_values, counts = map(np.array, zip(*sorted(tally.items()), strict=True))
    significant = two_sample.share_significant(p_values, counts)
    return {"ks": values.mean("ks"), "ks_significant": significant, "wasserstein": values.mean("wasserstein")}
