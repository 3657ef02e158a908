"""What a raw tree holds, answered from its listings."""

from abc import ABC

import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store.sources.tree import survey
from easydub_store.sources.tree.folders import Family, Tree
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, Quantity


class TreeListing(Catalog, ABC):
    version = 0
    is_raw_tree = True

    def __init__(self, tree: Tree) -> None:
        self.tree, self.where, self.backend = tree, tree.where, tree.backend

    def families(self) -> list[Family]:
        families = self.tree.families
        return [family for family in families if self.tree.models(family)] if self.tree.backend.is_local else families

    def epochs(self, method: str, forget_set: int | None) -> list[int | None]:
        return list(self.tree.models((method, forget_set)))

    def model_ids(self, key: EnsembleKey, quantity: Quantity = "margins", origin: str | None = None) -> Ints:
        found = self.tree.models(key[:2], quantity).get(key.epoch, [])
        return np.array(found if origin in (None, "ingested") else [], np.int64)

    def n_classes(self) -> int | None:
        return survey.count_classes(self.tree, self.families()[:1])

    def forget_set_numbers(self) -> list[int]:
        return sorted({*self.tree.index_files, *(number for _, number in self.families() if number)})
