"""Which ensembles, models and splits a user means. Scores, exports and copies all choose through a `Selection`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, Self

from easydub_store._base.arguments import as_list, check_choice, check_count
from easydub_store._base.arrays import Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.wording import plural
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, EnsembleKey

ORIGINS = ("ingested", "added", "trained")
ALL = "all"


class Side(NamedTuple):
    """Some models of one ensemble."""

    key: EnsembleKey
    model_ids: Ints
    values: Literal["margins", "correct"] = "margins"  # correct is 1 where a model's top logit is the label's

    @property
    def size(self) -> int:
        return len(self.model_ids)

    def take(self, positions: slice) -> "Side":
        return self._replace(model_ids=self.model_ids[positions])

    def lowest(self, count: int) -> "Side":
        if count > self.size:
            option = "`n_models=` or `n_oracles=`" if self.key.method == ORACLE else "`n_models=`"
            raise StoreError(f"{self.key} has {plural(self.size, 'model')}, not {count:,}. Lower {option}.")
        return self.take(slice(count))


@dataclass(frozen=True)
class Selection:
    """An empty tuple, or None, leaves nothing out."""

    methods: tuple[str, ...] = ()
    forget_sets: tuple[int, ...] = ()
    splits: tuple[str, ...] = ()
    epochs: tuple[int, ...] = ()
    n_models: int | None = None
    n_oracles: int | None = None
    origin: str | None = None  # of the oracles

    def __post_init__(self) -> None:
        check_count("n_models", self.n_models)
        check_count("n_oracles", self.n_oracles)
        for split in self.splits:
            check_choice("split", split, SPLITS)
        if self.origin is not None:
            check_choice("origin", self.origin, ORIGINS)

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """From a public function's `locals()`, so that an option is spelled out only there and here."""
        given = {field.name: arguments[field.name] for field in fields(cls) if field.name in arguments}
        for name in ("method", "forget_set", "split", "epoch"):
            given[f"{name}s"] = tuple(as_list(arguments.get(name)))
        return cls(**given)

    def splits_in(self, catalog: Catalog) -> tuple[str, ...]:
        if "val" in self.splits and not catalog.dataset.n_val:
            raise StoreError(f"{catalog.where} has no validation samples. Ask for retain or forget.")
        offered = SPLITS if catalog.dataset.n_val else SPLITS[:2]
        return tuple(split for split in offered if split in (self.splits or SPLITS))

    def forget_sets_in(self, catalog: Catalog) -> list[int]:
        return sorted(map(catalog.check_forget_set, self.forget_sets)) or catalog.forget_set_numbers()

    def methods_in(self, catalog: Catalog) -> list[str]:
        named = [name for name in self.methods if name != ALL]
        for unknown in set(named).difference(catalog.methods()):
            catalog.find(unknown, None)  # says what there is
        return catalog.methods() if ALL in self.methods or not named else named

    def ensembles_in(
        self, catalog: Catalog, ignores_epochs: Callable[[str, list[int | None]], bool]
    ) -> list[EnsembleKey]:
        """Combinations that do not exist are passed over, unless a method that was named has none.

        `ignores_epochs` is asked of a method and its epochs, since a reference stands beside methods at any epoch.
        """
        numbers = self.forget_sets_in(catalog)
        families = set(catalog.families())
        keys = []
        for method in self.methods_in(catalog):
            for number in [None] if method == PRETRAIN else numbers:
                epochs = catalog.epochs(method, number) if (method, number) in families else []
                if self.epochs and not ignores_epochs(method, epochs):
                    epochs = [epoch for epoch in epochs if epoch in self.epochs]
                keys += [EnsembleKey(method, number, epoch) for epoch in epochs]
            if method in self.methods and not any(key.method == method for key in keys):
                catalog.find(method, min(numbers, default=None), next(iter(self.epochs), None))  # says what there is
        return keys

    def eligible(self, catalog: Catalog, key: EnsembleKey) -> Side:
        """The ensemble's models, before any count is applied."""
        return Side(key, catalog.model_ids(key, origin=self.origin if key.method == ORACLE else None))
