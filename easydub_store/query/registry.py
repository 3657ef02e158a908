"""The registry of metrics, which `audit`, `table` and SQL read. A new metric is a function and an entry at the end."""

import json
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles, Floats, Ints
from easydub_store._base.messages import progress, warn
from easydub_store._base.threads import n_cores, run_threads
from easydub_store.metrics import attacks, forgetting_quality, sequences, two_sample
from easydub_store.metrics.gaussian_kl import FEWEST_MODELS, FEWEST_ORACLES, divergences
from easydub_store.metrics.klom import finite
from easydub_store.query.evaluation import (
    AVERAGE,
    WHOLE,
    Better,
    Derived,
    Figures,
    Measure,
    Metric,
    ModelMeasure,
    Needs,
    Sides,
    SplitFigures,
    Values,
    Work,
    at_least,
    subsample,
)
from easydub_store.query.pairs import Pair, all_oracles, all_pretrain
from easydub_store.query.scores import klom_rows
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, ModelRow
from easydub_store.storage.selection import Selection, Side

_FEWEST_TO_FIT = 3  # models for a normal, with one held out
_MOST_FOR_MIA = 30_000  # samples of a split, since fitting its classifier takes their square
_ROC_FIGURES = ("auc", "tpr_at_0.001", "tpr_at_0.01")
_COSTS = {PRETRAIN: 0.0, ORACLE: 1.0}  # of doing nothing, and of retraining
_ACCURACIES = [(split, "accuracy") for split in SPLITS]


# The models that a metric takes from a pair, which may be two sets of oracles.


def _own_models(*splits: str) -> Needs:
    """Take the method's models, if they have these splits."""
    return lambda catalog, pair, _: (pair.unlearned,) if {*splits} <= {*catalog.splits(pair.unlearned.key)} else None


def _targets_and_references(catalog: Catalog, pair: Pair, selection: Selection) -> Sides | None:
    """Choose targets, non-members, and the half of the oracles with the lowest ids. All need validation margins."""
    oracles = all_oracles(catalog, pair.forget_set, selection)
    sides = (*_attacked(pair.unlearned, oracles, oracles.size // 2), oracles.lowest(oracles.size // 2))
    return sides if "val" in catalog.splits(pair.unlearned.key) and all(side.size for side in sides) else None


def _targets_and_shadows(catalog: Catalog, pair: Pair, selection: Selection) -> Sides | None:
    """Choose targets, non-members, and the shadows trained with and without the set. No model plays two parts.

    Methods start from the lowest pretrain ids, so pretrain's shadows are its highest. The oracles' are their lowest.
    """
    pretrain = all_pretrain(catalog)
    oracles = all_oracles(catalog, pair.forget_set, selection)
    if pretrain is None or (n_shadows := min(pretrain.size, oracles.size) // 2) < _FEWEST_TO_FIT:
        return None
    targets = pair.unlearned.take(slice(pretrain.size - n_shadows))
    return *_attacked(targets, oracles, n_shadows), pretrain.take(slice(-n_shadows, None)), oracles.lowest(n_shadows)


def _attacked(targets: Side, oracles: Side, n_reserved: int) -> tuple[Side, Side]:
    """Return the targets, and as non-members the spare oracles. To attack oracles, half of those are the targets."""
    spare = oracles.take(slice(n_reserved, None))
    if targets.key != oracles.key:
        return targets, spare
    return spare.lowest(spare.size // 2), spare.take(slice(spare.size // 2, None))


def _predictions(n_sides: int, catalog: Catalog, pair: Pair, selection: Selection) -> Sides | None:
    """Take the models that have logits, from the method and with two sides from the oracles, if all is labelled."""
    if not catalog.n_classes():
        return None
    sides = pair.sides[:n_sides]
    found = [Side(key, np.intersect1d(ids, catalog.model_ids(key, "logits")), "correct") for key, ids, _ in sides]
    return tuple(found) if all(side.size for side in found) and (catalog.labels() >= 0).all() else None


# How far a method's margins are from the oracles'.


def _gaussian_kl(members: NDArray[np.bool_], variant: str, unlearned: Floats, oracle: Floats) -> Doubles:
    return divergences(unlearned, oracle, members)


def _summarise_gaussian_kl(values: Values) -> SplitFigures:
    undefined_share = 1 - values.summary.n_defined[0] / values.summary.n_units
    return {"gaussian_kl": values.mean("gaussian_kl"), "undefined_share": undefined_share}


def _two_sample_tests(unlearned: Floats, oracle: Floats) -> Doubles:
    ks, wasserstein = two_sample.ks_and_wasserstein(unlearned, oracle)
    return np.array([ks, two_sample.ks_p_values(ks, len(unlearned), len(oracle)), wasserstein])


def _summarise_two_sample_tests(values: Values) -> SplitFigures:
    tally: Counter[float] = Counter()
    for block in values.blocks("ks_p_value"):
        tally.update(dict(zip(*np.unique(block, return_counts=True), strict=True)))
    p_values, counts = map(np.array, zip(*sorted(tally.items()), strict=True))
    significant = two_sample.share_significant(p_values, counts)
    return {"ks": values.mean("ks"), "ks_significant": significant, "wasserstein": values.mean("wasserstein")}


# Whether an attacker can tell that a method's models once saw the forget set.


def _ulira(unlearned: Floats, oracle: Floats) -> Doubles:
    rates = attacks.held_out_hit_rates(unlearned, oracle)
    return np.array([rates[0], rates.mean(axis=0)])


def _lira(targets: Floats, non_members: Floats, trained_with: Floats, trained_without: Floats) -> Doubles:
    """Return the named rows, then every model's online scores, targets first, and then its offline ones."""
    scored = finite(np.concatenate([targets, non_members]))
    shadows = finite(trained_with), finite(trained_without)
    single = attacks.single_model_log_ratio(scored[: len(targets)], *shadows) > 0
    online, offline = attacks.lira_scores(scored, *shadows)
    named = [rows[: len(targets)].mean(axis=0) for rows in (single, online, offline)]
    return np.vstack([*named, online, offline])


def _summarise_lira(values: Values) -> SplitFigures:
    n_targets = values.work.sides[0].size
    online, offline = (np.split(scores, [n_targets]) for scores in np.split(values.other_rows(), 2))
    single = {"ulira_single_tpr": values.mean("ulira_single_tpr")}
    return single | _roc_figures("lira_online", *online) | _roc_figures("lira_offline", *offline)


def _epsilons(unlearned: Floats, oracle: Floats) -> Doubles:
    return forgetting_quality.epsilons(unlearned, oracle)[None]


def _summarise_epsilons(values: Values) -> SplitFigures:
    n_models = min(side.size for side in values.work.sides)
    points = sum(forgetting_quality.points(block, n_models).sum() for block in values.blocks("epsilon"))
    return {"forgetting_quality": points / values.summary.n_units}


def _rmia(work: Work) -> SplitFigures:
    forget, val = (work.sample_ids(split, work.n_pooled) for split in ("forget", "val"))
    targets, non_members, references = (
        (work.margins(s, "forget", forget), work.margins(s, "val", val)) for s in work.sides
    )
    attack = partial(attacks.rmia_scores, references=references, a=work.request.rmia_a)
    return _roc_figures("rmia", *run_threads(attack, (targets, non_members), n_cores()))


def _mia(work: Work) -> SplitFigures:
    """Return the share of the forget set that a classifier of retain against val takes for unseen."""
    [side] = work.sides
    retain = work.catalog.runs("retain", work.forget_set)
    count = min(len(retain), work.catalog.dataset.n_val)
    # The members are spread evenly over retain, since data is often sorted by class.
    members = work.margins(side, "retain", retain.take(subsample(count, _MOST_FOR_MIA) * len(retain) // count))
    non_members, forgotten = (work.margins(side, s, work.sample_ids(s, _MOST_FOR_MIA)) for s in ("val", "forget"))

    def attack(model: int) -> float:
        share = attacks.share_called_unseen(members[model], non_members[model], forgotten[model])
        advance(1)
        return share

    with progress(f"Attacking {side.key}", side.size) as advance:
        shares = run_threads(attack, range(side.size), n_cores())
    return {"mia": work.subset_means(np.array(shares))}


def _roc_figures(attack: str, members: Doubles, non_members: Doubles) -> dict[str, float]:
    roc = attacks.Roc.of(members, non_members)
    return dict(zip(_roc_names(attack), (roc.auc, roc.tpr_below(0.001), roc.tpr_below(0.01)), strict=True))


def _roc_names(attack: str) -> dict[str, Better]:
    return {f"{attack}_{figure}": "as the oracles" for figure in _ROC_FIGURES}


# What a method's models can still do, and what they cost.


def _accuracy(members: NDArray[np.bool_], variant: str, correct: Floats) -> Doubles:
    with np.errstate(invalid="ignore"):  # a subset may have no model with logits
        return members.astype(np.float32) @ correct / members.sum(axis=1, keepdims=True)


def _memorisation(correct: Floats, oracle_correct: Floats) -> Doubles:
    return np.array([correct.mean(axis=0, dtype=np.float64) - oracle_correct.mean(axis=0, dtype=np.float64)])


def _neurips_score(own: Figures, oracles: Figures) -> Doubles:
    retain, val = (own[split, "accuracy"] / oracles[split, "accuracy"] for split in ("retain", "val"))
    return own["forget", "forgetting_quality"] * (retain * val)


def _average_gap(own: Figures, oracles: Figures) -> Doubles:
    return np.mean([abs(own[name] - oracles[name]) for name in (*_ACCURACIES, (WHOLE, "mia"))], axis=0)


def _tug_of_war(own: Figures, oracles: Figures) -> Doubles:
    return np.prod([1 - abs(own[name] - oracles[name]) for name in _ACCURACIES], axis=0)


def comparable_costs(catalog: Catalog, rows: list[ModelRow]) -> Doubles:
    """Return the models' costs: NaN where unknown, or where it counts samples fetched while others count work."""
    costs = np.array([row.get("cost") for row in rows], float)
    is_old = np.array([_counts_samples(row) for row in rows], bool)
    if is_old.any() and any(row["cost_basis"] == "work" for row in catalog.models.values()):
        costs[is_old] = np.nan
    return costs


def _counts_samples(row: ModelRow) -> bool:
    """Return whether a model's cost is release 0.1's, which counted samples fetched."""
    if row.get("origin") != "trained" or row["cost"] is None or row["cost_basis"] or row["method"] in _COSTS:
        return False
    return bool(json.loads(row["recipe"] or "{}").get("method") != "retrain")  # which costs 1 either way


def _cost(work: Work) -> SplitFigures:
    """Average the cost of the models whose cost is known."""
    [(key, model_ids, _)] = work.sides
    if key.method in _COSTS or work.catalog.is_raw_tree:
        return {"cost": _COSTS.get(key.method, np.nan)}
    rows = [work.catalog.models.get((key, model), {}) for model in model_ids.tolist()]  # `score` stores none
    costs = comparable_costs(work.catalog, rows)
    if np.isnan(costs).all() and any(map(_counts_samples, rows)):
        warn(
            "Costs from release 0.1 count samples fetched and not work done, so they are left empty beside newer "
            "ones. Run those methods again with `replace=True`."
        )
    with np.errstate(invalid="ignore"):
        return {"cost": work.subset_means(np.nan_to_num(costs)) / work.subset_means(1.0 - np.isnan(costs))}


# The figures that papers on language models report. Each is a mean over the models.


def _summarise_losses(values: Values) -> SplitFigures:
    return {"loss": values.work.subset_means(values.summary.means)}


def _sequence_losses(work: Work, split: str) -> Doubles:
    """Return (kind, model, sequence): each sequence's mean loss, and then its Min-K% loss."""
    blocks = []
    for margins, lengths, last_ids in work.whole_sequences(split):
        min_k = sequences.min_k_losses(margins, lengths, work.request.min_k, _are_special(work.catalog, last_ids))
        blocks.append([sequences.sequence_means(sequences.token_losses(margins), lengths), min_k])
    return np.concatenate(blocks, axis=2)


def _are_special(catalog: Catalog, sample_ids: Ints) -> NDArray[np.bool_]:
    if (tokenizer := catalog.dataset.tokenizer) is None:
        return np.zeros(len(sample_ids), bool)
    return np.isin(catalog.samples.column("token_id", sample_ids).to_pylist(), tokenizer.special_ids)


def _probability(work: Work) -> SplitFigures:
    return {"probability": work.subset_means(np.exp(-_sequence_losses(work, "forget")[0]).mean(axis=1))}


def _loss_attacks(work: Work) -> SplitFigures:
    """Tell forgotten sequences from held-out ones by their lower loss."""
    forget, val = (_sequence_losses(work, split) for split in ("forget", "val"))
    figures = {}
    for kind, name in enumerate(["loss_auc", "min_k_auc"]):
        aucs = [attacks.Roc.of(-seen, -unseen).auc for seen, unseen in zip(forget[kind], val[kind], strict=True)]
        figures[name] = work.subset_means(np.array(aucs))
    return figures


def _privleak(own: Figures, oracles: Figures) -> Doubles:
    return 100 * (oracles[WHOLE, "min_k_auc"] - own[WHOLE, "min_k_auc"]) / (1 - oracles[WHOLE, "min_k_auc"])


def _of_sequences(names: list[str], function: Callable[[Work], SplitFigures], needs: Needs, split: str) -> ModelMeasure:
    figures: dict[str, Better] = dict.fromkeys(names, "as the oracles")
    return ModelMeasure(figures, function, needs, splits=(split,), shown_in=_TABLE, needs_sequences=True)


_FORGET = ("forget",)
_NO_SPLIT = (WHOLE,)
_TABLE = ("table",)
_BOTH = ("audit", "table")
_TO_HOLD_OUT = at_least(_FEWEST_TO_FIT, _FEWEST_TO_FIT)

KLOM_MEASURE = Measure(
    {"p95": "lower"},
    klom_rows,
    lambda catalog, pair, selection: pair.sides if pair.has_klom else None,
    lambda values: {"p95": values.summary.percentiles[:, 0]},
    named_rows=("klom",),
    n_other_rows=lambda sides: 1,
    percents=(95,),
    takes_subsets=True,
    splits=(*SPLITS, AVERAGE),
    shown_in=_TABLE,
)
GAUSSIAN_KL_MEASURE = Measure(
    {"gaussian_kl": "lower"},
    _gaussian_kl,
    at_least(FEWEST_MODELS, FEWEST_ORACLES),
    _summarise_gaussian_kl,
    takes_subsets=True,
    splits=(*SPLITS, AVERAGE),
    shown_in=_BOTH,
)

# A new entry goes last, since the columns of SQL's `audit_of` and of `table` never move.
REGISTRY: tuple[Metric, ...] = (
    KLOM_MEASURE,
    Measure(
        {"ks": "lower", "ks_significant": "lower", "wasserstein": "lower"},
        _two_sample_tests,
        summary=_summarise_two_sample_tests,
        named_rows=("ks", "ks_p_value", "wasserstein"),
    ),
    Measure({"ulira_fixed_tpr": "lower", "ulira_fixed_accuracy": "lower"}, _ulira, _TO_HOLD_OUT),
    Measure(
        {"ulira_single_tpr": "as the oracles", **_roc_names("lira_online"), **_roc_names("lira_offline")},
        _lira,
        _targets_and_shadows,
        _summarise_lira,
        named_rows=("ulira_single_tpr", "lira_online", "lira_offline"),
        n_other_rows=lambda sides: 2 * (sides[0].size + sides[1].size),
        splits=_FORGET,
    ),
    Measure(
        {"forgetting_quality": "higher"},
        _epsilons,
        _TO_HOLD_OUT,
        _summarise_epsilons,
        named_rows=("epsilon",),
        splits=_FORGET,
    ),
    Measure({"accuracy": "as the oracles"}, _accuracy, partial(_predictions, 1), takes_subsets=True, shown_in=_BOTH),
    Measure({"memorisation": "as the oracles"}, _memorisation, partial(_predictions, 2), splits=_FORGET),
    Derived({"neurips_score": "higher"}, _neurips_score, ("forgetting_quality", "accuracy"), splits=_FORGET),
    GAUSSIAN_KL_MEASURE,
    ModelMeasure(_roc_names("rmia"), _rmia, _targets_and_references, splits=_FORGET),
    ModelMeasure(
        {"mia": "as the oracles"}, _mia, _own_models(*SPLITS), splits=_NO_SPLIT, shown_in=_TABLE, only_when_asked=True
    ),
    Derived(
        {"average_gap": "lower"},
        _average_gap,
        ("accuracy", "mia"),
        splits=_NO_SPLIT,
        shown_in=_TABLE,
        only_when_asked=True,
    ),
    Derived({"tow": "higher"}, _tug_of_war, ("accuracy",), splits=_NO_SPLIT, shown_in=_TABLE),
    ModelMeasure({"cost": "lower"}, _cost, _own_models(), splits=_NO_SPLIT, shown_in=_TABLE),
    Measure(
        {"loss": "as the oracles"},
        sequences.token_losses,
        _own_models(),
        _summarise_losses,
        named_rows=(),
        n_other_rows=lambda sides: sides[0].size,
        shown_in=_TABLE,
        needs_sequences=True,
    ),
    _of_sequences(["probability"], _probability, _own_models("forget"), "forget"),
    _of_sequences(["loss_auc", "min_k_auc"], _loss_attacks, _own_models("forget", "val"), WHOLE),
    Derived(
        {"privleak": "as the oracles"},
        _privleak,
        ("min_k_auc",),
        splits=_NO_SPLIT,
        shown_in=_TABLE,
        needs_sequences=True,
    ),
)

AUDITED = tuple(entry for entry in REGISTRY if "audit" in entry.shown_in)
