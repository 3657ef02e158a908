"""The network, the data and the recipe that the user named, checked against what the store records."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from easydub_store._base.arrays import Floats
from easydub_store._base.messages import StoreError
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.checkpoints import Checkpoints
from easydub_store.train.cifar import CifarFiles, begins_as_cifar
from easydub_store.train.data import Data, OwnData
from easydub_store.train.device import DeviceData, choose_devices, start_device
from easydub_store.train.networks import Network, OwnNetwork, ResNet9
from easydub_store.train.recipe import BUILT_IN, RESNET9, Recipe, RecipeChanges, Steps, has_references, recorded_recipe
from easydub_store.train.user_code import find_function, is_import_name
from easydub_store.write.transaction import read_following

Result = TypeVar("Result")

_SAMPLES_COMPARED = 100


@dataclass
class Setup:
    """All that is needed to run a network. Each part is loaded and checked on first use, and again in a copy."""

    given_network: Any = None
    given_data: Any = None
    changes: RecipeChanges = field(default_factory=RecipeChanges)
    device_name: str | None = None
    scheduler: Any = None
    sizes: tuple[int | None, int | None] = (None, None)  # of the training and validation sets
    catalog: Catalog | None = None  # None for a store that is yet to be made
    recorded: Recipe | None = None  # by the store

    def __post_init__(self) -> None:
        if self.scheduler is None:  # a cluster's devices are not this machine's
            choose_devices(self.device_name)

    def for_store(self, catalog: Catalog) -> "Setup":
        """Return a copy whose parts must agree with this store."""
        sizes = catalog.dataset.n_train, catalog.dataset.n_val
        for name, asked, held in zip(("n_train", "n_val"), self.sizes, sizes, strict=True):
            if asked not in (None, held):
                raise StoreError(
                    f"`{name}=` is {asked!r}, but {catalog.where} has {held:,}. Leave it out, or start a new store."
                )
        return replace(self, sizes=sizes, catalog=catalog, recorded=recorded_recipe(catalog))

    def read(self, reader: Callable[[Catalog], Result]) -> Result:
        """Read from the store, at a later version if the one that the job began with has been pruned."""
        assert self.catalog
        if not isinstance(self.catalog, Snapshot):
            return reader(self.catalog)
        self.catalog, result = read_following(self.catalog, reader)
        return result

    @cached_property
    def device(self) -> torch.device:
        return start_device(self.device_name if self.scheduler is None else None)

    @cached_property
    def network(self) -> Network:
        if self.given_network is not None:
            return OwnNetwork(find_function(self.given_network), self.data.first_inputs, self.n_classes, self.device)
        if self.recorded and self.recorded.architecture != RESNET9:
            raise self._missing_code(f"the network {self.recorded.architecture}", "network=")
        return ResNet9()

    @cached_property
    def data(self) -> Data:
        data = OwnData(self.given_data) if self._has_own_data else self._cifar_files()
        n_train, n_val = self.sizes
        if self.catalog:
            self.read(lambda catalog: data.check_against(catalog, has_references(catalog)))
        elif n_train not in (None, data.n_train) or n_val not in (None, data.n_val):
            raise StoreError("`n_train=` and `n_val=` cut CIFAR-10's files. Cut a dataset with torch's Subset.")
        if self.recorded and self.recorded.data and not self.recorded.is_of_data(data.checksum):
            raise StoreError(
                f"{data.where} has the labels of {self._where}, but other inputs than its models were trained on. "
                "Give the same samples, in the same order and with the same preprocessing."
            )
        return data

    @cached_property
    def n_classes(self) -> int:
        n_classes = self.data.n_classes
        if self.catalog:
            n_classes = self.catalog.dataset.n_classes or len(self.catalog.dataset.class_names) or n_classes
        if (highest := int(self.data.labels.max())) >= n_classes:
            raise StoreError(f"{self.data.where} has a class {highest}, but {self._where} has {n_classes} classes.")
        return n_classes

    @cached_property
    def recipe(self) -> Recipe:
        """The store's recipe, or else the usual one, with what the user changed."""
        network = self.network
        recipe = self._settings
        for part, built_in in BUILT_IN.items():
            if (name := getattr(recipe, part)) not in built_in and part not in self.changes.functions:
                raise self._missing_code(f"the {part} {name}", f"recipe={{'{part}': …}}")
        fingerprints = {"architecture": network.fingerprint} if network.fingerprint else {}
        if self.changes.functions or recipe.augment != "none":
            model = network.build(recipe, self.n_classes)
            fingerprints |= self.steps.fingerprints(model, self.data.first_inputs, self.n_classes)
        recipe = recipe.changed(fingerprints=fingerprints)
        if self._has_own_data or recipe.data:
            recipe = recipe.changed(data=self.data.name, data_checksum=self.data.checksum)
        return self.recorded if self.recorded and not self.recorded.differences(recipe) else recipe

    @cached_property
    def steps(self) -> Steps:
        return Steps(self._settings, self.changes.functions, self.device)

    @cached_property
    def on_device(self) -> DeviceData:
        self.check()
        return DeviceData(self.data, self.network, self.device, self._settings.batch_size)

    def check(self) -> None:
        """Load everything, and refuse a device that does not start, or a network that cannot classify the data."""
        _ = self.device, self.network, self.n_classes
        if isinstance(self.network, ResNet9):  # a user's network is checked as it is made
            self.network.check(self.data.first_inputs)

    def check_is_as_recorded(self, otherwise: str) -> None:
        """Refuse a recipe that is not the store's, for work that needs it."""
        if self.recorded is None:
            raise StoreError(f"{self._where} does not record how its models were trained, so {otherwise}.")
        if differences := self.recorded.differences(self.recipe):
            raise StoreError(f"{self._where} was trained with {', '.join(differences)}. Give what it was trained with.")

    def check_is_the_stores_network(self) -> None:
        """Refuse a user's network that is not the one that the store was trained with."""
        recorded = self.recorded
        if not recorded or not (fingerprint := recorded.fingerprints.get("architecture")):
            return

        def reproduces_a_model(catalog: Catalog) -> bool:
            for (key, model_id), row in catalog.models.items():
                if row["checkpoint"] and row["recipe"] == recorded.text:
                    model = Checkpoints(catalog, key).load(model_id, self.network)
                    return self.gives_stored_margins(model, key, model_id)
            return True

        # A fingerprint sees a network's layers, but not its `forward`. A stored model's margins show that too.
        if self.network.fingerprint != fingerprint or not self.read(reproduces_a_model):
            raise StoreError(
                f"{self.network.name} is not the network that {self._where} was trained with "
                f"({recorded.architecture}, as it was then). Give that one as `network=`, or start a new store."
            )

    def gives_stored_margins(self, model: nn.Module, key: EnsembleKey, model_id: int) -> bool:
        """Whether a model gives the margins that are stored under this id, on the first samples."""
        margins = self.on_device.margins(self.on_device.logits(model, _SAMPLES_COMPARED))

        def compare(catalog: Catalog) -> bool:
            if not catalog.is_whole(key):
                return True
            [stored] = catalog.read(key, "margins", np.array([model_id]), np.arange(len(margins)))
            if catalog.models[key, model_id]["origin"] == "trained":
                return bool(np.allclose(margins, stored, atol=0.01, rtol=0.005))
            return bool(np.allclose(margins, stored, atol=0.25, rtol=0.05))  # others may have used half precision

        return self.read(compare)

    def evaluator(self) -> Callable[[Any], Floats]:
        """Return a function from a user's state dict to its logits, for `add` and `score`."""

        def logits_of(state: Any) -> Floats:
            model = self.network.load(state)  # before CIFAR-10, which may need a download
            return self.on_device.logits(model)

        self.check_is_the_stores_network()
        return logits_of

    @cached_property
    def _settings(self) -> Recipe:
        """The recipe's settings, before the user's code and data are fingerprinted."""
        name = self.network.name
        recipe = self.recorded
        if "width" in self.changes.settings and name != RESNET9:
            raise StoreError(f"`width=` is ResNet9's. Set the width of {name} in its own code.")
        if recipe is None or (recipe.architecture == RESNET9) != (name == RESNET9):
            recipe = Recipe.usual_for(name)
        return recipe.changed(**self.changes.settings, architecture=name)

    def _cifar_files(self) -> Data:
        if self.recorded and self.recorded.data:
            raise self._missing_code(f"a dataset ({self.recorded.data})", "data=")
        if self.given_data is None and self.catalog:
            labels = self.read(lambda catalog: catalog.samples.labels(np.arange(min(10, catalog.dataset.n_train))))
            if labels.min() >= 0 and not begins_as_cifar(labels):  # known without a download
                raise StoreError(f"{self._where} is not of CIFAR-10 in its usual order. Give its samples as `data=`.")
        return CifarFiles(self.given_data, *self.sizes)

    def _missing_code(self, code: str, argument: str) -> StoreError:
        fix = f"Code that a store names is never imported, so give it yourself as `{argument}`."
        return StoreError(f"{self._where} was trained with {code}. {fix}")

    @property
    def _has_own_data(self) -> bool:
        return is_import_name(self.given_data) or not isinstance(self.given_data, str | os.PathLike | None)

    @property
    def _where(self) -> str:
        return self.catalog.where if self.catalog else "The new store"
