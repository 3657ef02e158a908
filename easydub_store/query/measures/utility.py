"""Measures of what a method's models can still do, and of what they cost."""

import numpy as np

from easydub_store._base.arrays import Doubles, Floats
from easydub_store.metrics.jackknife import Members
from easydub_store.query.measures.measure import WHOLE, Figures, Work
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS

_COSTS = {PRETRAIN: 0.0, ORACLE: 1.0}  # of doing nothing, and of retraining
_ACCURACIES = [(split, "accuracy") for split in SPLITS]


def accuracy(members: Members, variant: str, correct: Floats) -> Doubles:
    with np.errstate(invalid="ignore"):  # a group may have no model with logits
        return members.astype(np.float32) @ correct / members.sum(axis=1, keepdims=True)


def memorisation(correct: Floats, oracle_correct: Floats) -> Doubles:
    return np.array([correct.mean(axis=0, dtype=np.float64) - oracle_correct.mean(axis=0, dtype=np.float64)])


def neurips_score(own: Figures, oracles: Figures) -> Doubles:
    retain, val = (own[split, "accuracy"] / oracles[split, "accuracy"] for split in ("retain", "val"))
    return own["forget", "forgetting_quality"] * (retain * val)


def average_gap(own: Figures, oracles: Figures) -> Doubles:
    return np.mean([abs(own[name] - oracles[name]) for name in (*_ACCURACIES, (WHOLE, "mia"))], axis=0)


def tug_of_war(own: Figures, oracles: Figures) -> Doubles:
    return np.prod([1 - abs(own[name] - oracles[name]) for name in _ACCURACIES], axis=0)


def cost(work: Work) -> dict[str, Doubles | float]:
    """The mean over the models whose cost is known."""
    [(key, model_ids, _)] = work.sides
    if key.method in _COSTS or work.catalog.is_raw_tree:
        return {"cost": _COSTS.get(key.method, np.nan)}
    rows = (work.catalog.models.get((key, model), {}) for model in model_ids.tolist())  # `score` stores none
    costs = np.array([row.get("cost") for row in rows], float)
    with np.errstate(invalid="ignore"):
        return {"cost": work.group_means(np.nan_to_num(costs)) / work.group_means(1.0 - np.isnan(costs))}
