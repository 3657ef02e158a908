"""The registry of measures, which `audit`, `table` and SQL read. A new metric is a function and an entry here."""

from easydub_store.query.measures import attacks, distances, needs, utility
from easydub_store.query.measures.measure import AVERAGE, WHOLE, Better, Derived, Measure, Metric, ModelMeasure
from easydub_store.storage.keys import SPLITS

_FORGET, _AND_AVERAGE = ("forget",), (*SPLITS, AVERAGE)
_TABLE, _BOTH = ("table",), ("audit", "table")


def _roc(attack: str) -> dict[str, Better]:
    return {f"{attack}_{figure}": "as the oracles" for figure in attacks.ROC_FIGURES}


# A new entry goes last, since the columns of SQL's `audit_of` and of `table` never move.
REGISTRY: tuple[Metric, ...] = (
    Measure(
        {"p95": "lower"},
        distances.klom,
        summary=distances.summarise_klom,
        named_rows=("klom",),
        n_other_rows=lambda sides: 1,
        percents=(95,),
        takes_groups=True,
        splits=_AND_AVERAGE,
        shown_in=_TABLE,
    ),
    Measure(
        {"ks": "lower", "ks_significant": "lower", "wasserstein": "lower"},
        distances.two_sample_tests,
        summary=distances.summarise_two_sample_tests,
        named_rows=("ks", "ks_p_value", "wasserstein"),
    ),
    Measure({"ulira_fixed_tpr": "lower", "ulira_fixed_accuracy": "lower"}, attacks.ulira, needs.enough_to_hold_out),
    Measure(
        {"ulira_single_tpr": "as the oracles", **_roc("lira_online"), **_roc("lira_offline")},
        attacks.lira,
        needs.targets_and_shadows,
        attacks.summarise_lira,
        named_rows=("ulira_single_tpr", "lira_online", "lira_offline"),
        n_other_rows=lambda sides: 2 * (sides[0].size + sides[1].size),
        splits=_FORGET,
    ),
    Measure(
        {"forgetting_quality": "higher"},
        attacks.epsilons,
        needs.enough_to_hold_out,
        attacks.summarise_epsilons,
        named_rows=("epsilon",),
        splits=_FORGET,
    ),
    Measure({"accuracy": "as the oracles"}, utility.accuracy, needs.predictions, takes_groups=True, shown_in=_BOTH),
    Measure({"memorisation": "as the oracles"}, utility.memorisation, needs.both_predictions, splits=_FORGET),
    Derived({"neurips_score": "higher"}, utility.neurips_score, ("forgetting_quality", "accuracy"), splits=_FORGET),
    Measure(
        {"gaussian_kl": "lower"},
        distances.gaussian_kl,
        needs.enough_for_normals,
        distances.summarise_gaussian_kl,
        takes_groups=True,
        splits=_AND_AVERAGE,
        shown_in=_BOTH,
    ),
    ModelMeasure(_roc("rmia"), attacks.rmia, needs.targets_and_references, splits=_FORGET),
    ModelMeasure(
        {"mia": "as the oracles"},
        attacks.mia,
        needs.every_split,
        splits=(WHOLE,),
        shown_in=_TABLE,
        only_when_asked=True,
    ),
    Derived(
        {"average_gap": "lower"},
        utility.average_gap,
        ("accuracy", "mia"),
        splits=(WHOLE,),
        shown_in=_TABLE,
        only_when_asked=True,
    ),
    Derived({"tow": "higher"}, utility.tug_of_war, ("accuracy",), splits=(WHOLE,), shown_in=_TABLE),
    ModelMeasure({"cost": "lower"}, utility.cost, needs.own_models, splits=(WHOLE,), shown_in=_TABLE),
)

AUDITED = tuple(entry for entry in REGISTRY if "audit" in entry.shown_in)
PER_SAMPLE_NAMES = tuple(name for entry in AUDITED if isinstance(entry, Measure) for name in entry.columns)
