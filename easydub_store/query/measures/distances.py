"""Measures of how far a method's margins are from the oracles'."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from easydub_store._base.arrays import Doubles, Floats
from easydub_store.metrics import two_sample
from easydub_store.metrics.ensembles import finite
from easydub_store.metrics.floor import CEILING
from easydub_store.metrics.gaussian_kl import divergences
from easydub_store.metrics.jackknife import Members
from easydub_store.metrics.klom import score_groups
from easydub_store.query.engine import summary
from easydub_store.query.measures.measure import Values


def klom(members: Members, variant: str, unlearned: Floats, oracle: Floats) -> Doubles:
    """After the groups' scores come the whole ensemble's flags."""
    scores = score_groups(unlearned, oracle, variant, members)
    return np.concatenate([scores.klom, scores.flagged[:1]])


def summarise_klom(values: Values) -> dict[str, Doubles | float]:
    """`worst_p95` is what it would be if every flagged sample scored the ceiling."""

    def at_worst() -> Iterator[Doubles]:
        for scores, flags in zip(values.pieces("klom"), values.other_pieces(0), strict=True):
            yield np.where(flags, CEILING, scores)

    return {"p95": values.for_groups("klom", _p95), "worst_p95": _p95(at_worst, values.n_samples)}


def gaussian_kl(members: Members, variant: str, unlearned: Floats, oracle: Floats) -> Doubles:
    return divergences(unlearned, oracle, members)


def summarise_gaussian_kl(values: Values) -> dict[str, Doubles | float]:
    """The mean is over the samples on which it is defined."""
    n_undefined = sum(np.isnan(piece).sum() for piece in values.pieces("gaussian_kl"))
    mean = values.for_groups("gaussian_kl", _mean_where_defined)
    return {"gaussian_kl": mean, "undefined_share": n_undefined / values.n_samples}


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


def _p95(pieces: summary.Pieces, count: int) -> float:
    return summary.percentiles(pieces, count, [95])[0]


def _mean_where_defined(pieces: summary.Pieces, count: int) -> float:
    total, n_defined = 0.0, 0
    for piece in pieces():
        defined = piece[~np.isnan(piece)]
        total += defined.sum()
        n_defined += len(defined)
    return total / n_defined if n_defined else np.nan
