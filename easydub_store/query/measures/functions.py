"""The registry's functions: from a block of margins to per-sample rows, and from those rows to a split's figures."""

from collections import Counter

import numpy as np

from easydub_store._base.arrays import Doubles, Floats
from easydub_store.metrics import attacks, forgetting_quality, two_sample
from easydub_store.query.measures.measure import Figures, Values

_ULIRA_WIDTH = 500  # its float64 temporaries are many times the block


def distances(unlearned: Floats, oracle: Floats) -> Doubles:
    ks, wasserstein = two_sample.ks_and_wasserstein(_finite(unlearned), _finite(oracle))
    return np.array([ks, two_sample.ks_p_values(ks, len(unlearned), len(oracle)), wasserstein])


def summarise_distances(values: Values, split: str) -> list[float]:
    tally: Counter[float] = Counter()
    for piece in values.pieces(split, "ks_p_value"):
        tally.update(dict(zip(*np.unique(piece, return_counts=True), strict=True)))
    p_values, counts = map(np.array, zip(*sorted(tally.items()), strict=True))
    return [values.mean(split, "ks"), two_sample.share_significant(p_values, counts), values.mean(split, "wasserstein")]


def ulira(unlearned: Floats, oracle: Floats) -> Doubles:
    rates = np.empty((2, unlearned.shape[1]))
    for start in range(0, rates.shape[1], _ULIRA_WIDTH):
        block = slice(start, start + _ULIRA_WIDTH)
        ours, theirs = _finite(unlearned[:, block]), _finite(oracle[:, block])
        rates[:, block] = attacks.held_out_hit_rate(ours, theirs), attacks.held_out_hit_rate(theirs, ours)
    return np.array([rates[0], rates.mean(axis=0)])


def epsilons(unlearned: Floats, oracle: Floats) -> Doubles:
    return forgetting_quality.epsilons(_finite(unlearned), _finite(oracle))[None]


def summarise_epsilons(values: Values, split: str) -> list[float]:
    n_models = min(side.size for side in values.job.sides)
    return [values.mean(split, "epsilon", lambda epsilon: forgetting_quality.points(epsilon, n_models))]


def neurips_score(own: Figures, oracles: Figures) -> float:
    retain, val = (own[split, "accuracy"] / oracles[split, "accuracy"] for split in ("retain", "val"))
    return own["forget", "forgetting_quality"] * (retain * val)


def lira(targets: Floats, non_members: Floats, trained_with: Floats, trained_without: Floats) -> Doubles:
    """After the named rows come every model's online scores, targets first, and then its offline ones."""
    scored = _finite(np.concatenate([targets, non_members]))
    shadows = _finite(trained_with), _finite(trained_without)
    single = attacks.single_model_log_ratio(scored[: len(targets)], *shadows) > 0
    online, offline = attacks.lira_scores(scored, *shadows)
    named = [rows[: len(targets)].mean(axis=0) for rows in (single, online, offline)]
    return np.vstack([*named, online, offline])


def summarise_lira(values: Values, split: str) -> list[float]:
    figures = [values.mean(split, "ulira_single_tpr")]
    for scores in np.split(values.by_model(split), 2):
        roc = attacks.Roc.of(*np.split(scores, [values.job.sides[0].size]))
        figures += [roc.auc, roc.tpr_below(0.001), roc.tpr_below(0.01)]
    return figures


def accuracy(correct: Floats) -> Doubles:
    return np.array([correct.mean(axis=0, dtype=np.float64)])


def memorisation(correct: Floats, oracle_correct: Floats) -> Doubles:
    return accuracy(correct) - accuracy(oracle_correct)


def _finite(margins: Floats) -> Floats:
    return margins if np.isfinite(margins).all() else np.nan_to_num(margins, posinf=100, neginf=-100)
