"""What queries see of a store, or of a raw tree: ensembles, forget sets, labels and values, all by id."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from easydub_store._base.arguments import check_choice, is_integer
from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.wording import some
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, EnsembleKey, ModelRow, Need, Part, Quantity, key_of
from easydub_store.storage.manifest import Dataset

if TYPE_CHECKING:
    import pyarrow as pa


class Catalog(ABC):
    backend: Backend  # where the values are read from
    where: str
    version: int  # as results report it, where a raw tree's is 0
    is_raw_tree = False  # which has no versions, checksums or records, and where every listing has a cost

    @property
    @abstractmethod
    def dataset(self) -> Dataset: ...

    @abstractmethod
    def families(self) -> list[tuple[str, int | None]]:
        """Each method and forget set that has models."""

    @abstractmethod
    def epochs(self, method: str, forget_set: int | None) -> list[int | None]:
        """In ascending order, None first."""

    @abstractmethod
    def model_ids(self, key: EnsembleKey, quantity: Quantity = "margins", origin: str | None = None) -> Ints:
        """In ascending order."""

    @abstractmethod
    def forget_set_numbers(self) -> list[int]: ...

    @abstractmethod
    def forget_indices(self, forget_set: int) -> Ints:
        """The set's sample ids, in its own order."""

    @abstractmethod
    def table(self, name: str) -> "pa.Table":
        """`samples`, `forget_sets` or `models`."""

    @abstractmethod
    def read(
        self, key: EnsembleKey, quantity: Quantity, model_ids: Ints, sample_ids: Ints, forget_set: int | None = None
    ) -> Floats:
        """Values (model, sample[, class]). With `forget_set`, the samples are of that set, and its copy is used."""

    def locate(self, key: EnsembleKey, quantity: Quantity, model_id: int, sample_id: int, copy_of: int | None) -> str:
        """Where one value is read from, for a message."""
        return self.where

    def advise(self) -> None:  # noqa: B027
        """Hint at anything that would make reading faster."""

    def prepare(self, needs: Iterable[Need]) -> None:  # noqa: B027 (only a raw tree has anything to fetch)
        """Announce reads, so that they can be fetched together."""

    def splits(self, key: EnsembleKey) -> tuple[str, ...]:
        """Those on which the ensemble has values. Only an added method can lack some."""
        return self.dataset.splits

    def held_sample_ids(self, key: EnsembleKey) -> Ints:
        if self.is_whole(key):
            return np.arange(self.dataset.n_samples)
        return np.sort(np.concatenate([self.sample_ids(split, key.forget_set) for split in self.splits(key)]))

    def n_held(self, key: EnsembleKey) -> int:
        return self.dataset.n_samples if self.is_whole(key) else len(self.held_sample_ids(key))

    def is_whole(self, key: EnsembleKey) -> bool:
        return self.splits(key) == self.dataset.splits

    def n_classes(self) -> int | None:
        return self.dataset.n_classes

    def forget_set_size(self, forget_set: int) -> int:
        return len(self.forget_indices(forget_set))

    def ensembles(self) -> list[EnsembleKey]:
        keys = [EnsembleKey(*family, epoch) for family in self.families() for epoch in self.epochs(*family)]
        return sorted(keys, key=EnsembleKey.order)

    def methods(self) -> list[str]:
        return sorted({method for method, _ in self.families()}, key=lambda m: EnsembleKey(m, None, None).order())

    @cached_property
    def models(self) -> dict[tuple[EnsembleKey, int], ModelRow]:
        """The `models` table's rows, by ensemble and model id."""
        return {(key_of(row), row["model_id"]): row for row in self.table("models").to_pylist()}

    def labels(self) -> Ints:
        """The label of each sample, or -1."""
        from easydub_store._base import arrow

        return arrow.to_numpy(self.table("samples")["label"]).astype(np.int64)

    def check_method(self, method: str) -> str:
        if all(method != name for name, _ in self.families()):
            raise StoreError(f"{self.where} has no method {method!r}. Its methods are: {some(self.methods(), 20)}.")
        return method

    def check_forget_set(self, forget_set: Any) -> int:
        if not is_integer(forget_set) or forget_set not in self.forget_set_numbers():
            raise StoreError(
                f"{self.where} has no forget set {forget_set!r}. "
                f"Its forget sets are: {some(self.forget_set_numbers(), 20)}."
            )
        return int(forget_set)

    def find(self, method: str, forget_set: int | None, epoch: int | None = None) -> EnsembleKey:
        """The ensemble that a user means: by default its last epoch, and `pretrain` whatever the forget set."""
        self.check_method(method)
        forget_set = None if forget_set is None else self.check_forget_set(forget_set)
        family = (method, None if method == PRETRAIN else forget_set)
        if family not in self.families() or not self.epochs(*family):
            others = some(sorted(number or 0 for name, number in self.families() if name == method), 20)
            problem = "needs a forget set" if forget_set is None else f"has no models for forget set {forget_set}"
            raise StoreError(f"{method} in {self.where} {problem}. It has models for forget sets: {others}.")
        key, epochs = EnsembleKey(*family, None), self.epochs(*family)
        if epoch is not None and epoch not in epochs:
            raise StoreError(f"{key} has no epoch {epoch!r}. Its epochs are: {some(epochs, 20)}.")
        return key._replace(epoch=epochs[-1] if epoch is None else int(epoch))

    def oracles(self, forget_set: int) -> EnsembleKey:
        if (ORACLE, self.check_forget_set(forget_set)) not in self.families():
            raise StoreError(
                f"{self.where} has no oracles for forget set {forget_set}. "
                "Bring them in with `build_store()` or `train_models()`."
            )
        return self.find(ORACLE, forget_set)

    def sample_ids(self, split: str | None, forget_set: int | None) -> Ints:
        """Ascending, except that `forget` is in the set's own order."""
        n_train, n_samples = self.dataset.n_train, self.dataset.n_samples
        if split is None:
            return np.arange(n_samples)
        check_choice("split", split, (*SPLITS, "train"))
        if split == "train":
            return np.arange(n_train)
        if split == "val":
            return np.arange(n_train, n_samples)
        if forget_set is None:
            raise StoreError(f"The {split} split needs a forget set. Without one, the splits are train and val.")
        forget = self.forget_indices(forget_set)
        return forget if split == "forget" else np.delete(np.arange(n_train), forget)

    def needs_of(
        self, key: EnsembleKey, quantity: Quantity, model_ids: Ints, sample_ids: Ints, forget_set: int | None = None
    ) -> list[Need]:
        """What `read` would need for the same arguments."""
        if not len(sample_ids) or not len(model_ids):
            return []
        if forget_set is not None:
            return [Need(key, model_ids, quantity, forget_set)]
        n_train = self.dataset.n_train
        is_touched: dict[Part, bool] = {"train": sample_ids.min() < n_train, "val": sample_ids.max() >= n_train}
        return [Need(key, model_ids, quantity, part) for part in is_touched if is_touched[part]]
