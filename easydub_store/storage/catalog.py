"""What queries see of a store, or of a raw tree: ensembles, forget sets, labels and values, all by id."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import numpy as np

from easydub_store._base.arguments import check_choice, is_integer
from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.messages import StoreError, some
from easydub_store._base.threads import cached_property
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import (
    ORACLE,
    PRETRAIN,
    REFERENCES,
    SPLITS,
    EnsembleKey,
    MethodSet,
    ModelRow,
    Need,
    Quantity,
    SampleGroup,
    key_of,
    parent_of,
)
from easydub_store.storage.manifest import Dataset, ForgetSet, Segment
from easydub_store.storage.runs import Runs
from easydub_store.storage.settings import Params, as_held, spellings_of, split_name

if TYPE_CHECKING:
    import pyarrow as pa

    from easydub_store.storage.tables import Samples


class Catalog(ABC):
    backend: Backend  # where the values are read from
    where: str
    version: int  # as results report it, where a raw tree's is 0
    is_raw_tree = False  # which has no versions, checksums or records, and where every listing has a cost

    @property
    @abstractmethod
    def dataset(self) -> Dataset: ...

    @abstractmethod
    def method_sets(self) -> list[MethodSet]:
        """Each method and forget set that has models."""

    @abstractmethod
    def epochs(self, method: str, forget_set: int | None) -> list[int | None]:
        """The epochs that have models, in ascending order, None first."""

    @abstractmethod
    def model_ids(self, key: EnsembleKey, quantity: Quantity = "margins", origin: str | None = None) -> Ints:
        """The ids of the models that have this quantity, in ascending order."""

    @abstractmethod
    def forget_set_numbers(self) -> list[int]: ...

    @abstractmethod
    def forget_indices(self, forget_set: int) -> Ints:
        """The set's sample ids, in its own order."""

    @abstractmethod
    def forget_set(self, number: int) -> ForgetSet: ...

    @abstractmethod
    def table(self, name: str) -> "pa.Table":
        """The table `forget_sets` or `models`."""

    @abstractmethod
    def read(
        self, key: EnsembleKey, quantity: Quantity, model_ids: Ints, sample_ids: Ints, forget_set: int | None = None
    ) -> Floats:
        """Read values (model, sample[, class]). With `forget_set`, the samples are of that set, whose copy is read."""

    def forget_sets_table(self) -> "pa.Table":
        from easydub_store.storage.tables import forget_sets_table

        return forget_sets_table(map(self.forget_set, self.forget_set_numbers()), self.forget_indices)

    def sample_table(self, name: str) -> "pa.Table | None":
        """One of the stored tables that `samples` is made from, if it exists."""
        return self.table(name) if name == "samples" else None

    @cached_property
    def samples(self) -> "Samples":
        from easydub_store.storage.tables import Samples

        return Samples(self.dataset, self.sample_table, self.where)

    def holders(self, key: EnsembleKey, quantity: Quantity, part: SampleGroup) -> list[Segment]:
        """The segments that hold the ensemble's values on that group of samples. Only a store has any."""
        return []

    def locate(self, key: EnsembleKey, quantity: Quantity, model_id: int, sample_id: int, copy_of: int | None) -> str:
        """Where one value is read from, for a message."""
        return self.where

    def advise(self) -> None:  # noqa: B027
        """Hint at anything that would make reading faster."""

    def prepare(self, needs: Iterable[Need]) -> None:  # noqa: B027 (only a raw tree has anything to fetch)
        """Announce reads, so that they can be fetched together."""

    def splits(self, key: EnsembleKey) -> tuple[str, ...]:
        """The splits on which the ensemble has values. Only an added method can lack some."""
        return self.dataset.splits

    def held(self, key: EnsembleKey) -> Runs:
        """The samples on which the ensemble has values."""
        return self.runs_of(self.splits(key), key.forget_set)

    def runs_of(self, splits: tuple[str, ...], forget_set: int | None) -> Runs:
        """The samples of several splits together."""
        if splits == self.dataset.splits:
            return self.runs(None, None)
        return reduce(or_, (self.runs(split, forget_set) for split in splits))

    def n_held(self, key: EnsembleKey) -> int:
        if self.is_whole(key):
            return self.dataset.n_samples
        return sum(self.n_in(split, key.forget_set) for split in self.splits(key))

    def is_whole(self, key: EnsembleKey) -> bool:
        return self.splits(key) == self.dataset.splits

    def n_classes(self) -> int | None:
        return self.dataset.n_classes

    def forget_set_size(self, forget_set: int) -> int:
        return self.forget_set(forget_set).size

    def ensembles(self) -> list[EnsembleKey]:
        keys = [EnsembleKey(*each, epoch) for each in self.method_sets() for epoch in self.epochs(*each)]
        return sorted(keys, key=EnsembleKey.order)

    def has(self, method: str, forget_set: int | None = None) -> bool:
        """Whether the method has models for that forget set. Pretrain's are for none."""
        return (method, forget_set) in self.method_sets()

    def sets_with_oracles(self) -> list[int]:
        return [number for method, number in self.method_sets() if method == ORACLE and number]

    def methods(self) -> list[str]:
        return sorted({method for method, _ in self.method_sets()}, key=lambda m: EnsembleKey(m, None, None).order())

    @cached_property
    def models(self) -> dict[tuple[EnsembleKey, int], ModelRow]:
        """The `models` table's rows, by ensemble and model id."""
        return {(key_of(row), row["model_id"]): row for row in self.table("models").to_pylist()}

    def first_trained(self, key: EnsembleKey) -> ModelRow:
        """The row of the ensemble's first trained model, which speaks for the others. It is empty if there is none."""
        trained = self.model_ids(key, origin="trained")
        return self.models[key, int(trained[0])] if len(trained) else {}

    def recipe(self, key: EnsembleKey) -> Params:
        """The method and the settings that the trainer recorded."""
        return json.loads(self.first_trained(key).get("recipe") or "{}")

    def params(self, key: EnsembleKey) -> Params:
        """The settings in the method's name or, where it has none, those that `unlearn` recorded."""
        named = split_name(key.method)[1]
        if named or key.method in REFERENCES:
            return named
        return {name: value for name, value in self.recipe(key).items() if name != "method"}

    def parent(self, key: EnsembleKey) -> EnsembleKey | None:
        """The ensemble that these models started from, if `unlearn` recorded it and it has not been replaced since."""
        child = self.first_trained(key)
        parent = parent_of(child)
        if parent is None or parent not in self.models:
            return None
        is_older = (self.models[parent]["created"] or "") <= (child["created"] or "")
        return parent[0] if is_older else None

    def labels(self) -> Ints:
        """The label of every sample, or -1. `samples.labels` reads only some."""
        return self.samples.labels(np.arange(self.dataset.n_samples))

    def missing(self) -> list[str]:
        """A sentence for each thing that must still be added before a method can be judged."""
        numbers = self.forget_set_numbers()
        bare = sorted(set(numbers).difference(self.sets_with_oracles()))
        lacking = []
        if not numbers:
            lacking.append("It needs a forget set: `add_forget_set()`.")
        if not self.has(PRETRAIN):
            lacking.append("It needs pretrain models: `add(method='pretrain')` or `train_models(forget_set=None)`.")
        if bare or not numbers:
            which = f" for forget set{'s' if len(bare) > 1 else ''} {some(bare)}" if bare else ""
            lacking.append(f"It needs oracles{which}: `add(method='oracle')` or `train_models()`.")
        return lacking

    def lacks(self, what: str) -> StoreError:
        """The error for a store that is half made, with all that is still to do."""
        return StoreError(" ".join([f"{self.where} has no {what}.", *self.missing()]))

    def check_method(self, method: str) -> str:
        """The method's name as the store spells it, or an error that lists the methods."""
        if any(method == name for name, _ in self.method_sets()):
            return method
        if isinstance(method, str) and (spellings := spellings_of(method, self.methods())):
            return spellings[0]
        if not self.method_sets():
            raise self.lacks("models yet")
        if method in REFERENCES:
            raise self.lacks(f"{method} models")
        raise StoreError(f"{self.where} has no method {method!r}. Its methods are: {some(self.methods(), 20)}.")

    def spelling(self, method: str, forget_set: int | None) -> str:
        """The store's name for a method whose settings have these values, preferring one used on that forget set."""
        held = self.method_sets()
        on_set = [name for name, number in held if number == forget_set]
        return as_held(method, on_set if spellings_of(method, on_set) else (name for name, _ in held))

    def check_forget_set(self, forget_set: Any) -> int:
        if not (numbers := self.forget_set_numbers()):
            raise self.lacks("forget sets yet")
        if not is_integer(forget_set) or forget_set not in numbers:
            raise StoreError(
                f"{self.where} has no forget set {forget_set!r}. Its forget sets are: {some(numbers, 20)}."
            )
        return int(forget_set)

    def find(self, method: str, forget_set: int | None, epoch: int | None = None) -> EnsembleKey:
        """The ensemble that a user means: by default its last epoch, and `pretrain` whatever the forget set."""
        method = self.check_method(method)
        forget_set = None if forget_set is None else self.check_forget_set(forget_set)
        if not self.has(method, forget_set):
            method = self.spelling(method, forget_set)
        method_set = (method, None if method == PRETRAIN else forget_set)
        if not self.has(*method_set) or not self.epochs(*method_set):
            others = some(sorted(number or 0 for name, number in self.method_sets() if name == method), 20)
            problem = "needs a forget set" if forget_set is None else f"has no models for forget set {forget_set}"
            raise StoreError(f"{method} in {self.where} {problem}. It has models for forget sets: {others}.")
        key = EnsembleKey(*method_set, None)
        epochs = self.epochs(*method_set)
        if epoch is not None and epoch not in epochs:
            if epochs == [None]:
                raise StoreError(f"{key} was added without epochs. Leave out `epoch=`.")
            raise StoreError(f"{key} has no epoch {epoch!r}. Its epochs are: {some(epochs, 20)}.")
        return key._replace(epoch=epochs[-1] if epoch is None else int(epoch))

    def oracles(self, forget_set: int) -> EnsembleKey:
        if not self.has(ORACLE, self.check_forget_set(forget_set)):
            raise self.lacks(f"oracles for forget set {forget_set}")
        return self.find(ORACLE, forget_set)

    def runs(self, split: str | None, forget_set: int | None) -> Runs:
        """A split's samples, or all for None. They ascend, even those of a forget set."""
        if (span := self._span(split, forget_set)) is not None:
            return Runs.of_span(span)
        assert forget_set is not None
        if (split, forget_set) not in self._runs:
            forget = Runs.of_ids(self.forget_indices(forget_set))
            self._runs[split, forget_set] = forget if split == "forget" else self.runs("train", None) - forget
        return self._runs[split, forget_set]

    def n_in(self, split: str | None, forget_set: int | None) -> int:
        if (span := self._span(split, forget_set)) is not None:
            return len(span)
        size = self.forget_set_size(self.check_forget_set(forget_set))
        return size if split == "forget" else self.dataset.n_train - size

    def sample_ids(self, split: str | None, forget_set: int | None) -> Ints:
        """A split's ids, ascending, except that `forget` is in the set's own order."""
        if split == "forget" and forget_set is not None:
            return self.forget_indices(forget_set)
        return self.runs(split, forget_set).ids()

    @cached_property
    def _runs(self) -> dict[tuple[str | None, int], Runs]:
        return {}

    def _span(self, split: str | None, forget_set: int | None) -> range | None:
        """A split's range of ids, or None if it depends on the forget set."""
        if split is not None:
            check_choice("split", split, (*SPLITS, "train"))
        span = self.dataset.spans.get(split or "all")
        if span is None and forget_set is None:
            raise StoreError(f"The {split} split needs a forget set. Without one, the splits are train and val.")
        return span

    def needs_of(
        self, key: EnsembleKey, quantity: Quantity, model_ids: Ints, sample_ids: Ints, forget_set: int | None = None
    ) -> list[Need]:
        """What `read` would need for the same arguments."""
        if not len(sample_ids) or not len(model_ids):
            return []
        if forget_set is not None:
            return [Need(key, model_ids, quantity, forget_set)]
        n_train = self.dataset.n_train
        is_touched: dict[SampleGroup, bool] = {"train": sample_ids.min() < n_train, "val": sample_ids.max() >= n_train}
        return [Need(key, model_ids, quantity, part) for part in is_touched if is_touched[part]]
