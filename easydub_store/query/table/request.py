"""What a user asked of a table."""

from dataclasses import dataclass, fields
from typing import Any, Self

from easydub_store._base.arguments import as_list
from easydub_store._base.errors import StoreError
from easydub_store.query.measures import REGISTRY
from easydub_store.query.measures.measure import Derived, Metric
from easydub_store.query.request import Request
from easydub_store.query.table.columns import ESTIMATES, LEADING, TRAILING, Estimate
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.selection import Side

_ALWAYS_THERE = dict([*LEADING, *TRAILING])
_FOR_WARNINGS = ("p95", "gaussian_kl")


@dataclass(frozen=True)
class TableRequest(Request):
    """Unlike a score, a table takes all of a method's models and all oracles unless it is told otherwise."""

    columns: Any = None
    rank_by: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._asked():
            if name not in ESTIMATES:
                raise StoreError(f"A table has no figure {name!r}. Its figures are: {', '.join(ESTIMATES)}.")

    @classmethod
    def like(cls, request: Request) -> Self:
        return cls(**{field.name: getattr(request, field.name) for field in fields(request)})

    def counts(self, models: Side, oracles: Side) -> tuple[int, int]:
        return self.n_models or models.size, self.oracle_count(oracles)

    def ranking(self, catalog: Catalog) -> Estimate:
        """By default the mean of the splits' p95; or, of only some splits, the one that says most."""
        if self.rank_by:
            return ESTIMATES[self.rank_by]
        splits = self.splits_in(catalog)
        if splits == Request().splits_in(catalog):
            return ESTIMATES["average_p95"]
        return ESTIMATES["forget_p95" if "forget" in splits else f"{splits[0]}_p95"]

    def estimates(self, catalog: Catalog) -> list[Estimate]:
        """Those that get a column."""
        if not as_list(self.columns):
            return list(ESTIMATES.values())
        return [ESTIMATES[name] for name in dict.fromkeys([*self._asked(), self.ranking(catalog).name])]

    def named(self) -> list[Estimate]:
        return [ESTIMATES[name] for name in self._asked()]

    def metrics(self, catalog: Catalog) -> list[Metric]:
        """Those that must be run."""
        shown = [each for each in self.estimates(catalog) if not each.metric.only_when_asked or each in self.named()]
        used = [name for each in shown if isinstance(each.metric, Derived) for name in each.metric.uses]
        needed = {*_FOR_WARNINGS, *used, *(each.figure for each in shown)}
        return [metric for metric in REGISTRY if needed.intersection(metric.figures)]

    def _asked(self) -> list[str]:
        names = [str(name).removesuffix("_se") for name in as_list(self.columns) if name not in _ALWAYS_THERE]
        return names if self.rank_by is None else [*names, self.rank_by]
