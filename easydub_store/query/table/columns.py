"""The figures that a table can show, and what a user asked of it."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from easydub_store._base.arguments import as_list
from easydub_store._base.messages import StoreError
from easydub_store.query import batches
from easydub_store.query.engine.units import SAMPLE, SEQUENCE
from easydub_store.query.evaluation import AVERAGE, WHOLE, Better, Derived, Metric
from easydub_store.query.registry import REGISTRY
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, REFERENCES, SPLITS, EnsembleKey
from easydub_store.storage.selection import Names, Side

AT_100, RAW_KLOM, MEMORY_LEFT = "p95_at_100", "p95", "memory_left"

_HEADINGS = {
    AT_100: "KLOM",
    RAW_KLOM: "raw KLOM",
    MEMORY_LEFT: "memory left",
    "gaussian_kl": "Gaussian KL",
    "mia": "MIA",
    "average_gap": "average gap",
    "tow": "tug of war",
    "loss_auc": "loss AUC",
    "min_k_auc": "Min-K% AUC",
    "privleak": "PrivLeak",
}
_NEEDS = {
    AT_100: "2 models and 2 oracles, on {splits}",
    RAW_KLOM: "2 models and 2 oracles, on {splits}",
    MEMORY_LEFT: "pretrain models and oracles that differ on the forget split by more than noise",
    "gaussian_kl": "2 models and 4 oracles, on {splits}",
    "mia": "margins on {splits}",
    "cost": "models that were added with `cost=`",
    **dict.fromkeys(["loss", "probability"], "a store of sequences, and margins on {splits}"),
    **dict.fromkeys(["loss_auc", "min_k_auc"], "a store of sequences, and margins on forget and val"),
    "privleak": "a Min-K% AUC, and oracles whose own is under 1",
}


class Column(NamedTuple):
    """One figure on one split."""

    split: str
    figure: str
    metric: Metric

    @property
    def name(self) -> str:
        return self.figure if self.split == WHOLE else f"{self.split}_{self.figure}"

    @property
    def heading(self) -> str:
        return f"{self.split} {_HEADINGS.get(self.figure, self.figure)}".strip()

    @property
    def better(self) -> Better:
        return self.metric.figures[self.figure]

    @property
    def is_distance(self) -> bool:
        """Whether it measures a distance from the oracles, and so has a floor and an average over the splits."""
        return AVERAGE in self.metric.splits

    @property
    def is_about_forgetting(self) -> bool:
        """Whether damaging the model can improve it."""
        return self.split == "forget" or self.figure in (MEMORY_LEFT, "mia", "loss_auc", "min_k_auc", "privleak")

    @property
    def needs(self) -> str:
        """What a row must have to get this figure, in words."""
        splits = "every split" if self.split in (AVERAGE, WHOLE) else f"the {self.split} split"
        return _NEEDS.get(self.figure, "logits and labels on {splits}").format(splits=splits)

    def on(self, split: str) -> "Column":
        return self._replace(split=split)


def _columns_of(metrics: list[Metric]) -> dict[str, Column]:
    columns = (Column(split, figure, each) for each in metrics for figure in each.figures for split in each.splits)
    return {column.name: column for column in columns}


# Columns stand in the order in which they were released. Of the registry's, the distances come first.
_METRICS = sorted((each for each in REGISTRY if "table" in each.shown_in), key=lambda each: AVERAGE not in each.splits)
_IN_REGISTRY = _columns_of([each for each in _METRICS if not each.needs_sequences])
_OWN = _columns_of(
    [Metric({AT_100: "lower"}, splits=(*SPLITS, AVERAGE)), Metric({MEMORY_LEFT: "as the oracles"}, splits=(WHOLE,))]
)
OF_SEQUENCES = _columns_of([each for each in _METRICS if each.needs_sequences])
COLUMNS = _IN_REGISTRY | _OWN | OF_SEQUENCES
KLOM_ON = {split: COLUMNS[f"{split}_{AT_100}"] for split in (AVERAGE, *SPLITS)}


def unit_of(catalog: Catalog, per: str | None) -> str:
    """Return what a table scores: by default sequences where there are any, since their tokens are not independent."""
    default = SEQUENCE if catalog.dataset.n_sequences else SAMPLE
    return default if per is None else per


def schema_of(columns: list[Column]) -> pa.Schema:
    """Return the schema of a table that has these figures, each with its standard error."""

    def figures(among: dict[str, Column]) -> list[str]:
        return [column.name + suffix for column in columns if column.name in among for suffix in ("", "_se")]

    names = [*EnsembleKey._fields, "n_models", "n_oracles", "rank", "tied_with_best", "warnings"]
    names += [*figures(_IN_REGISTRY), "family", "params", "rank_by", "per", "variant", "version"]
    names += [*figures(_OWN), "is_estimate", "p_retrained", "n_forget_sets", *figures(OF_SEQUENCES)]
    return batches.schema_of(*names)


@dataclass(frozen=True)
class TableRequest(Request):
    """What a user asked of a table. Unlike a score, it takes all models and all oracles by default."""

    columns: Names = None
    rank_by: str | None = None
    overall: bool = False
    used: tuple[str, ...] | None = None  # the columns that will be looked at; the others may be left empty
    row_cache: dict[Hashable, Any] | None = None  # shared by the leaderboards that have these settings

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._names():
            if name not in COLUMNS:
                raise StoreError(f"A table has no figure {name!r}. Its figures are: {', '.join(COLUMNS)}.")

    def counts(self, models: Side, oracles: Side) -> tuple[int, int]:
        if self.floor == "oracles":  # which needs some oracles left over
            return super().counts(models, oracles)
        return self.n_models or models.size, self.oracle_count(oracles)

    def ranking(self, catalog: Catalog) -> Column:
        """Return the column that ranks: by default the average KLOM, or that of the selected split that says most.

        Language models often come one a side, which gives no KLOM. Then it is memory left.
        """
        if self.rank_by:
            return COLUMNS[self.rank_by]
        splits = self.splits_in(catalog)
        if catalog.dataset.n_sequences and "forget" in splits and self._is_mostly_one_a_side(catalog):
            return COLUMNS[MEMORY_LEFT]
        if splits == catalog.dataset.splits:
            return KLOM_ON[AVERAGE]
        return KLOM_ON["forget" if "forget" in splits else splits[0]]

    def columns_in(self, catalog: Catalog) -> list[Column]:
        """Return the table's columns: the named ones and the one that ranks, or else all that suit the store."""
        if not catalog.dataset.n_sequences and (lacking := OF_SEQUENCES.keys() & self._names()):
            raise StoreError(f"{catalog.where} has no sequences, which {min(lacking)} needs.")
        if not as_list(self.columns):
            return [each for each in COLUMNS.values() if catalog.dataset.n_sequences or not each.metric.needs_sequences]
        return [COLUMNS[name] for name in dict.fromkeys([*self._names(), self.ranking(catalog).name])]

    def named(self) -> list[Column]:
        """Return the columns that `columns` or `rank_by` names."""
        return [COLUMNS[name] for name in self._names()]

    def figures_in(self, catalog: Catalog) -> dict[str, tuple[str, ...]]:
        """Return the figures that must be computed, each with its splits."""
        usual = [each for each in self.columns_in(catalog) if not each.metric.only_when_asked]
        shown = [each for each in usual if self.used is None or each.name in self.used]
        wanted = defaultdict[str, set[str]](set)
        splits = self.splits_in(catalog)
        for column in [*self.named(), self.ranking(catalog), *shown]:
            used = column.metric.uses if isinstance(column.metric, Derived) else ()
            for figure in (column.figure, *used):
                wanted[figure].update(split for split in splits if column.split in (split, AVERAGE, WHOLE))
        return {figure: tuple(split for split in splits if split in wanted[figure]) for figure in wanted}

    def _is_mostly_one_a_side(self, catalog: Catalog) -> bool:
        sizes = {key: len(catalog.model_ids(key)) for key in catalog.ensembles()}
        oracles = {key.forget_set: size for key, size in sizes.items() if key.method == ORACLE}
        methods = [key for key in sizes if key.method not in REFERENCES] or list(sizes)
        n_single = sum(1 in (self.n_models or sizes[key], oracles.get(key.forget_set)) for key in methods)
        return 2 * n_single > len(methods)

    def _names(self) -> list[str]:
        always_there = schema_of([]).names
        names = [str(name).removesuffix("_se") for name in as_list(self.columns) if name not in always_there]
        return names if self.rank_by is None else [*names, self.rank_by]
