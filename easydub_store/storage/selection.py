"""Which ensembles, models and splits a user means. Scores, exports and copies all choose through a `Selection`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from easydub_store._base.arguments import as_list, check_choice, check_count, is_integer
from easydub_store._base.arrays import Ints
from easydub_store._base.messages import StoreError, id_ranges, plural, some
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, EnsembleKey
from easydub_store.storage.manifest import Origin
from easydub_store.storage.settings import matching

ORIGINS = get_args(Origin)
ALL = "all"
DEFAULT_ORACLES = 100  # the benchmark's count

ModelIds = Sequence[int]
Numbers = int | Sequence[int] | None
Names = str | Sequence[str] | None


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

    def only(self, ids: ModelIds) -> "Side":
        held = set(self.model_ids.tolist())
        if lacking := list(islice((model for model in ids if model not in held), 4)):
            shown = some(lacking[:3]) + ("" if len(lacking) < 4 else ", …")
            raise StoreError(f"{self.key} has no model {shown}. Choose among its ids: {id_ranges(held) or 'none'}.")
        return self._replace(model_ids=np.array(sorted(ids), np.int64))

    def without(self, ids: ModelIds) -> "Side":
        return self._replace(model_ids=self.model_ids[[model not in ids for model in self.model_ids.tolist()]])

    def lowest(self, count: int) -> "Side":
        if count > self.size:
            option = "`n_models=` or `n_oracles=`" if self.key.method == ORACLE else "`n_models=`"
            raise StoreError(f"{self.key} has {plural(self.size, 'model')}, not {count:,}. Lower {option}.")
        return self.take(slice(count))


@dataclass(frozen=True)
class Selection:
    """A user's choice of ensembles, models and splits. An empty tuple, or None, leaves nothing out."""

    methods: tuple[str, ...] = ()
    forget_sets: tuple[int, ...] = ()
    splits: tuple[str, ...] = ()
    epochs: tuple[int, ...] = ()
    n_models: int | None = None
    n_oracles: int | str | None = None
    origin: str | None = None  # of the oracles
    models: ModelIds | None = None
    oracles: ModelIds | None = None

    def __post_init__(self) -> None:
        check_count("n_models", self.n_models)
        if not (isinstance(self.n_oracles, str) and self.n_oracles == ALL):
            check_count("n_oracles", self.n_oracles, otherwise=repr(ALL))
        for split in self.splits:
            check_choice("split", split, SPLITS)
        if self.origin is not None:
            check_choice("origin", self.origin, ORIGINS)

    def select(
        self,
        method: Names = None,
        forget_set: Numbers = None,
        split: Names = None,
        epoch: Numbers = None,
        n_models: int | None = None,
        n_oracles: int | str | None = None,
        origin: str | None = None,
        models: Numbers = None,
        oracles: Numbers = None,
    ) -> Self:
        """Return a copy with a user's choices. This one's `n_oracles` is a default, kept unless oracles are chosen."""
        return replace(
            self,
            methods=tuple(as_list(method)),
            forget_sets=tuple(as_list(forget_set)),
            splits=tuple(as_list(split)),
            epochs=tuple(as_list(epoch)),
            n_models=n_models,
            n_oracles=self.n_oracles if n_oracles is None and oracles is None else n_oracles,
            origin=origin,
            models=as_ids("models", models),
            oracles=as_ids("oracles", oracles),
        )

    def splits_in(self, catalog: Catalog) -> tuple[str, ...]:
        if "val" in self.splits and not catalog.dataset.n_val:
            raise StoreError(f"{catalog.where} has no validation samples. Ask for retain or forget.")
        return tuple(split for split in catalog.dataset.splits if split in (self.splits or SPLITS))

    def forget_sets_in(self, catalog: Catalog) -> list[int]:
        return sorted(map(catalog.check_forget_set, self.forget_sets)) or catalog.forget_set_numbers()

    def methods_in(self, catalog: Catalog) -> list[str]:
        named = [method for name in self.methods if name != ALL for method in _matching(catalog, name)]
        return catalog.methods() if ALL in self.methods or not named else list(dict.fromkeys(named))

    def ensembles_in(
        self, catalog: Catalog, ignores_epochs: Callable[[str, list[int | None]], bool]
    ) -> list[EnsembleKey]:
        """Return the chosen ensembles. It is an error if a method, family or glob that was named has none.

        `ignores_epochs` is asked of a method and its epochs, since a reference stands beside methods at any epoch.
        """
        numbers = self.forget_sets_in(catalog)
        held = set(catalog.method_sets())
        keys = []
        for method in self.methods_in(catalog):
            for number in [None] if method == PRETRAIN else numbers:
                epochs = catalog.epochs(method, number) if (method, number) in held else []
                if self.epochs and not ignores_epochs(method, epochs):
                    epochs = [epoch for epoch in epochs if epoch in self.epochs]
                keys += [EnsembleKey(method, number, epoch) for epoch in epochs]
        found = {key.method for key in keys}
        for name in self.methods:
            named = [] if name == ALL else _matching(catalog, name)
            if named and found.isdisjoint(named):
                catalog.find(named[0], min(numbers, default=None), next(iter(self.epochs), None))  # says what there is
        return keys

    def eligible(self, catalog: Catalog, key: EnsembleKey) -> Side:
        """Return the ensemble's chosen models, before any count is applied."""
        origin, ids = (self.origin, self.oracles) if key.method == ORACLE else (None, self.models)
        side = Side(key, catalog.model_ids(key, origin=origin))
        return side if ids is None else side.only(ids)

    @property
    def matches_oracles_to_models(self) -> bool:
        """Whether the oracles were not chosen, so that `n_models` is their count too."""
        return self.n_oracles is None and self.oracles is None

    def oracle_count(self, oracles: Side) -> int:
        return oracles.size if self.n_oracles is None or isinstance(self.n_oracles, str) else self.n_oracles

    def counts(self, models: Side, oracles: Side) -> tuple[int, int]:
        """Return how many of the eligible models are scored, and against how many of the eligible oracles."""
        n_models = self.n_models or (models.size if self.models or self.oracles else min(models.size, oracles.size))
        if not self.matches_oracles_to_models:
            return n_models, self.oracle_count(oracles)
        return n_models, self.n_models or min(oracles.size, max(DEFAULT_ORACLES, n_models))


def as_ids(name: str, value: Any) -> ModelIds | None:
    """Check an option that names model ids. A range stays a range, since it may be long."""
    if value is None:
        return None
    ids = value if isinstance(value, range) else as_list(value)
    if not ids or not (isinstance(ids, range) or all(map(is_integer, ids))):
        raise StoreError(f"`{name}=` is {value!r}, but must be one or more model ids, such as range(5) or [3, 5, 8].")
    return ids if isinstance(ids, range) else tuple(map(int, ids))


def one_method(catalog: Catalog, name: Any) -> str:
    """Return the one method that a name, a family or a glob means."""
    first, *others = _matching(catalog, name)
    if others:
        raise StoreError(f"{name!r} names {len(others) + 1} methods: {some([first, *others])}. Name one of them.")
    return first


def _matching(catalog: Catalog, name: Any) -> list[str]:
    return matching(name, catalog.methods()) or [catalog.check_method(name)]  # which says what there is
