"""The samples that networks run on, the training set first; and CIFAR-10's files as one kind of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import warn
from easydub_store._base.wording import plural
from easydub_store.storage.catalog import Catalog
from easydub_store.train.cifar import CLASS_NAMES, Images, begins_as_cifar
from easydub_store.train.recipe import Checksum, has_references

Fetch = Callable[[Tensor], Tensor]  # from sample ids to a new tensor of their inputs

N_TRIED = 7  # inputs that the user's code is first tried on; few networks have 7 of anything
MEAN, DEVIATION = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


class Data(ABC):
    name: str  # for a new store
    where: str  # for messages
    labels: Ints
    n_train: int
    class_names: tuple[str, ...] = ()
    checksum: Checksum | None = None

    @abstractmethod
    def on(self, device: torch.device) -> Fetch: ...

    @property
    @abstractmethod
    def first_inputs(self) -> Tensor:
        """A few, on the CPU."""

    @abstractmethod
    def advice(self, first_wrong: int) -> str:
        """What to do about labels that are not the store's."""

    @property
    def n_val(self) -> int:
        return len(self.labels) - self.n_train

    @property
    def n_classes(self) -> int:
        return len(self.class_names) or max(2, int(self.labels.max()) + 1)

    def check_against(self, catalog: Catalog) -> None:
        """A forget set is a list of positions, so data in another order would forget other samples."""
        dataset = catalog.dataset
        if (self.n_train, self.n_val) != (dataset.n_train, dataset.n_val):
            raise StoreError(
                f"{self.where} has {self.n_train:,} training and {self.n_val:,} validation samples, but "
                f"{catalog.where} has {dataset.n_train:,} and {dataset.n_val:,}. Give the store's own `data=`."
            )
        stored = catalog.samples.labels(np.arange(dataset.n_samples))
        if (differ := (stored >= 0) & (stored != self.labels)).any():
            first = int(differ.argmax())
            raise StoreError(
                f"{self.where} is not the store's data in the store's order: the labels of "
                f"{plural(int(differ.sum()), 'sample')} differ, from sample {first} on. {self.advice(first)}"
            )
        if (stored < 0).all() and has_references(catalog):
            self.check_without_labels(catalog)

    def check_without_labels(self, catalog: Catalog) -> None:
        warn(f"{catalog.where} has no labels, so the order of {self.where} could not be checked.")


class CifarFiles(Data):
    def __init__(self, images: Images) -> None:
        self._pixels, self.labels, self.n_train, self.where = images
        self.is_cifar = begins_as_cifar(self.labels[: self.n_train])
        self.name, self.class_names = ("cifar10", CLASS_NAMES) if self.is_cifar else ("images", ())

    def on(self, device: torch.device) -> Fetch:
        """Normalised once, and kept channels-last, so that a batch is one gather."""
        pixels = _normalised(torch.tensor(self._pixels, device=device))
        return lambda sample_ids: pixels[sample_ids].permute(0, 3, 1, 2)

    @cached_property
    def first_inputs(self) -> Tensor:
        return _normalised(torch.tensor(self._pixels[:N_TRIED])).permute(0, 3, 1, 2)

    def advice(self, first_wrong: int) -> str:
        if first_wrong < self.n_train:
            return "The Hub's copy of CIFAR-10 is in another order; use the official archive, or leave out `data=`."
        return "Its validation set is another: give `data=` a folder with the store's own train.npz and test.npz."

    def check_without_labels(self, catalog: Catalog) -> None:
        if not self.is_cifar:
            raise StoreError(
                f"{self.where} does not begin as CIFAR-10 does, and the store has no labels to check. {self.advice(0)}"
            )
        warn(
            f"{catalog.where} has no labels, so only the first ten images' order was checked. "
            "`build_store(labels=…)` adds them."
        )


def _normalised(pixels: Tensor) -> Tensor:
    pixels = pixels.permute(0, 2, 3, 1).contiguous().float()
    return pixels.div_(255).sub_(pixels.new_tensor(MEAN)).div_(pixels.new_tensor(DEVIATION))
