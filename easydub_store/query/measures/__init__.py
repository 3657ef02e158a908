"""The registry of measures. A new metric is a function and an entry here; `audit`, SQL and the docs' test read it."""

from easydub_store.query.measures import functions, needs
from easydub_store.query.measures.measure import Derived, Measure

_FORGET = ("forget",)
_ROC = ("auc", "tpr_at_0.001", "tpr_at_0.01")
_LIRA = [f"lira_{attack}_{figure}" for attack in ("online", "offline") for figure in _ROC]

# A new entry goes last, since SQL's columns never move.
MEASURES = (
    Measure(
        {"ks": "lower", "ks_significant": "lower", "wasserstein": "lower"},
        functions.distances,
        summary=functions.summarise_distances,
        named_rows=("ks", "ks_p_value", "wasserstein"),
    ),
    Measure({"ulira_fixed_tpr": "lower", "ulira_fixed_accuracy": "lower"}, functions.ulira, needs.enough_to_fit),
    Measure(
        dict.fromkeys(["ulira_single_tpr", *_LIRA], "as the oracles"),
        functions.lira,
        needs.targets_and_shadows,
        functions.summarise_lira,
        splits=_FORGET,
        named_rows=("ulira_single_tpr", "lira_online", "lira_offline"),
        n_more_rows=lambda sides: 2 * (sides[0].size + sides[1].size),
    ),
    Measure(
        {"forgetting_quality": "higher"},
        functions.epsilons,
        needs.enough_to_fit,
        functions.summarise_epsilons,
        splits=_FORGET,
        named_rows=("epsilon",),
    ),
    Measure({"accuracy": "as the oracles"}, functions.accuracy, needs.predictions),
    Measure({"memorisation": "as the oracles"}, functions.memorisation, needs.both_predictions, splits=_FORGET),
)
DERIVED = (Derived("neurips_score", "higher", "forget", functions.neurips_score),)

PER_SAMPLE_NAMES = tuple(name for measure in MEASURES for name in measure.columns)
