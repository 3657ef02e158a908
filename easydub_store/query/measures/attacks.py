"""Measures of whether an attacker can tell that a method's models once saw the forget set."""

import numpy as np

from easydub_store._base.arrays import Doubles, Floats
from easydub_store._base.notices import progress
from easydub_store._base.threads import n_cores, run_threads
from easydub_store.metrics import attacks, forgetting_quality, population
from easydub_store.metrics.ensembles import finite
from easydub_store.query.measures.measure import Values, Work
from easydub_store.storage.selection import Side

ROC_FIGURES = ("auc", "tpr_at_0.001", "tpr_at_0.01")
_ULIRA_WIDTH = 500  # its float64 temporaries are many times the block


def ulira(unlearned: Floats, oracle: Floats) -> Doubles:
    rates = np.empty((2, unlearned.shape[1]))
    for start in range(0, rates.shape[1], _ULIRA_WIDTH):
        block = slice(start, start + _ULIRA_WIDTH)
        ours, theirs = finite(unlearned[:, block]), finite(oracle[:, block])
        rates[:, block] = attacks.held_out_hit_rate(ours, theirs), attacks.held_out_hit_rate(theirs, ours)
    return np.array([rates[0], rates.mean(axis=0)])


def lira(targets: Floats, non_members: Floats, trained_with: Floats, trained_without: Floats) -> Doubles:
    """After the named rows come every model's online scores, targets first, and then its offline ones."""
    scored = finite(np.concatenate([targets, non_members]))
    shadows = finite(trained_with), finite(trained_without)
    single = attacks.single_model_log_ratio(scored[: len(targets)], *shadows) > 0
    online, offline = attacks.lira_scores(scored, *shadows)
    named = [rows[: len(targets)].mean(axis=0) for rows in (single, online, offline)]
    return np.vstack([*named, online, offline])


def summarise_lira(values: Values) -> dict[str, Doubles | float]:
    sides = values.work.sides
    rows = [values.other_row(row) for row in range(values.measure.n_other_rows(sides))]
    online, offline = (np.split(scores, [sides[0].size]) for scores in np.split(np.array(rows), 2))
    single = {"ulira_single_tpr": values.mean("ulira_single_tpr")}
    return single | _roc_figures("lira_online", *online) | _roc_figures("lira_offline", *offline)


def epsilons(unlearned: Floats, oracle: Floats) -> Doubles:
    return forgetting_quality.epsilons(finite(unlearned), finite(oracle))[None]


def summarise_epsilons(values: Values) -> dict[str, float]:
    n_models = min(side.size for side in values.work.sides)
    points = sum(forgetting_quality.points(piece, n_models).sum() for piece in values.pieces("epsilon"))
    return {"forgetting_quality": points / values.summary.count}


def rmia(work: Work) -> dict[str, float]:
    def margins(side: Side) -> tuple[Floats, Floats]:
        return work.margins(side, "forget"), work.margins(side, "val")

    targets, non_members, references = map(margins, work.sides)
    scores = (population.rmia_scores(attacked, references, work.request.rmia_a) for attacked in (targets, non_members))
    return _roc_figures("rmia", *scores)


def mia(work: Work) -> dict[str, Doubles]:
    [side] = work.sides
    members = work.margins(side, "retain", work.catalog.dataset.n_val)
    non_members, forgotten = work.margins(side, "val"), work.margins(side, "forget")

    def attack(model: int) -> float:
        share = population.share_called_unseen(members[model], non_members[model], forgotten[model])
        advance(1)
        return share

    with progress(f"Attacking {side.key}", side.size) as advance:
        shares = run_threads(attack, range(side.size), n_cores())
    return {"mia": work.group_means(np.array(shares))}


def _roc_figures(attack: str, members: Doubles, non_members: Doubles) -> dict[str, float]:
    roc = attacks.Roc.of(members, non_members)
    values = roc.auc, roc.tpr_below(0.001), roc.tpr_below(0.01)
    return {f"{attack}_{figure}": value for figure, value in zip(ROC_FIGURES, values, strict=True)}
