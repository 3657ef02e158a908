"""What is known before a user's values are looked at: the store's sample subsets, and the user's options."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arguments import check_choice
from easydub_store._base.arrays import IdIndex, Ints
from easydub_store._base.messages import FileError, StoreError, logger, some
from easydub_store._base.threads import cached_property
from easydub_store.sources.names import AXES, SUBSETS, kind_of
from easydub_store.sources.table import Table
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import SPLITS, Quantity
from easydub_store.storage.manifest import Dataset
from easydub_store.storage.runs import Runs

_SPLITS_OF = {"all": ("retain", "forget", "val"), "train": ("retain", "forget")}
_RUNS_PROBED = 8


class Subsets:
    """The sets of samples that an array may hold: all, train, retain, forget and val.

    `forget` is in the forget set's order, and the others ascend. None of them needs an array of all samples.
    """

    def __init__(self, dataset: Dataset, catalog: Catalog | None = None, forget_set: int | None = None) -> None:
        self._number = forget_set
        self._n_train = dataset.n_train
        self._forget = np.arange(0)
        spans = dataset.spans | {"retain": dataset.spans["train"], "forget": range(0)}
        self._runs = {subset: Runs.of_span(spans[subset]) for subset in ("all", "train", *SPLITS)}
        lacking = [] if dataset.n_val else ["train", "val"]
        if catalog and forget_set:
            self._forget = catalog.forget_indices(forget_set)
            self._runs |= {split: catalog.runs(split, forget_set) for split in ("retain", "forget")}
        else:
            lacking += ["retain", "forget"]
        self.lengths = {subset: len(runs) for subset, runs in self._runs.items() if subset not in lacking}
        self.splits = dataset.splits

    def splits_of(self, subset: str) -> set[str]:
        return set(_SPLITS_OF.get(subset, [subset])).intersection(self.splits)

    def smallest(self, splits: tuple[str, ...]) -> list[str]:
        """The smallest subsets that make up those splits. Without a forget set, the training set is not divided."""
        if "forget" in self.lengths:
            return list(splits)
        subsets = ["train", "val"] if "val" in self.lengths else ["all"]
        return [subset for subset in subsets if self.splits_of(subset).intersection(splits)]

    def has(self, subset: str, ids: Ints) -> NDArray[np.bool_]:
        return self._runs[subset].has(ids)

    def columns(self, subset: str, ids: Ints) -> Ints:
        """Where those samples stand in the subset."""
        return self._forget_index.positions(ids) if subset == "forget" else self._runs[subset].counts_below(ids)

    @cached_property
    def _forget_index(self) -> IdIndex:
        return IdIndex(self._forget)

    def ids(self, subset: str, columns: Ints) -> Ints:
        """The samples at those places in the subset."""
        return self._forget[columns] if subset == "forget" else self._runs[subset].take(columns)

    def block(self, subset: str, start: int, size: int) -> Ints:
        stop = start + size
        return self._forget[start:stop] if subset == "forget" else self._runs[subset].ids(start, stop)

    def probe(self, subset: str, size: int) -> Ints:
        """At most `size` ids, in a few runs spread over the subset, so that few chunks of a store hold them."""
        length = self.lengths[subset]
        if length <= size:
            return self.block(subset, 0, size)
        run = size // _RUNS_PROBED
        starts = np.linspace(0, length - run, _RUNS_PROBED).astype(np.int64)
        return self.ids(subset, (starts[:, None] + np.arange(run)).ravel())

    def matching(self, ids: Ints) -> str | None:
        """The subset that is exactly these ids in this order."""
        alike = (subset for subset, length in self.lengths.items() if length == len(ids))
        return next((subset for subset in alike if np.array_equal(ids, self.block(subset, 0, len(ids)))), None)

    def are_whole_splits(self, ids: Ints) -> bool:
        """Whether each split has either as many of the ids as it has samples, or none."""
        if not self.has("all", ids).all():
            return False
        return all(self.has(subset, ids).sum() in (0, self.lengths[subset]) for subset in self.smallest(self.splits))

    def in_sorted_order(self, ids: Ints) -> Ints:
        """The samples whose columns those forgotten samples would have if the forget set were sorted."""
        return self._forget[self._runs["forget"].counts_below(ids)]

    def from_val_start(self, ids: Ints, note: Callable[[str], None]) -> Ints:
        """Turns ids of the val split into the store's ids, if they count from 0."""
        if not len(ids) or ids.min() >= self._n_train or ids.max() >= self.lengths.get("val", 0):
            return ids
        note(f"The val samples count from 0, so {self._n_train:,} is added to their ids.")
        return ids + self._n_train

    def checked_ids(self, ids: Ints, table: Table, note: Callable[[str], None] = logger.warning) -> Ints:
        """Checks a table's sample ids against its column `split`, and returns them as the store counts them."""
        if (at := table.find("split")) is None:
            return ids
        texts, codes = table.distinct(at)
        said: NDArray[Any] = np.array([SUBSETS.get(text.lower(), "") for text in texts])
        ids = ids.copy()
        is_val = (said == "val")[codes]
        ids[is_val] = self.from_val_start(ids[is_val], note)
        for subset in set(said.tolist()).intersection(self.lengths):
            own = ids[(said == subset)[codes]]
            # The published pretrain files call the whole training set retain.
            is_train = subset == "retain" and "forget" not in said and "train" in self.lengths
            if len(strangers := np.unique(own[~self.has("train" if is_train else subset, own)])):
                place = f"forget set {self._number}" if subset == "forget" else f"the {subset} split"
                check = "`forget_set=`" if "forget" in self.lengths else "`n_train=`"
                raise FileError(
                    f"has {subset} rows for samples {some(strangers, 3)}, which are not in {place}",
                    f"Check {check}, and give sample ids, not positions in the split.",
                )
        return ids


@dataclass
class Context:
    """The store and the options that one input is read with, and what the reader has to tell the user."""

    catalog: Catalog
    forget_set: int | None
    splits: tuple[str, ...] = ()
    quantity: Quantity | None = None
    key: str | None = None
    axes: tuple[str, ...] = ()
    evaluate: Callable[[Any], NDArray[Any]] | None = None  # a state dict's logits on every sample
    evaluate_folder: Callable[[str], NDArray[Any]] | None = None  # a language model's margins on every token
    method: str | None = None  # under which the models are to be stored, if they are
    keep_suspect: bool = False
    is_batch: bool = False  # the values are one model's, on any samples

    notes: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    is_quantity_named: bool = False  # by a file, a key or a column
    accuracy: float | None = None  # of the logits that were read last

    def __post_init__(self) -> None:
        check_choice("quantity", self.quantity or "margins", ("margins", "logits"))
        kinds = [kind_of(name) for name in self.axes]
        if kinds and ("" in kinds or "sample" not in kinds or len(set(kinds)) < len(kinds)):
            fix = f"Name each axis once, sample among them, from: {some(AXES)}."
            raise StoreError(f"`axes=` is {some(self.axes)}. {fix}")

    @cached_property
    def subsets(self) -> Subsets:
        return Subsets(self.catalog.dataset, self.catalog, self.forget_set)

    @property
    def wanted_lengths(self) -> dict[str, int]:
        """The lengths of the subsets that hold a split that was asked for."""
        asked = set(self.splits or self.subsets.splits)
        return {name: length for name, length in self.subsets.lengths.items() if asked & self.subsets.splits_of(name)}

    @cached_property
    def n_classes(self) -> int:
        """The number of classes, as the store records it or else as its labels show. 0 if it has neither."""
        catalog = self.catalog
        return catalog.n_classes() or int(catalog.samples.labels(self.subsets.probe("all", 2**20)).max()) + 1

    @property
    def takes_all(self) -> bool:
        """Whether `key=` is a pattern, by which the user says that all that matches is one method's models."""
        return "*" in (self.key or "")

    def note(self, text: str) -> None:
        """Keeps a note for the user, unless one begins with the same word: a folder's files all say the same."""
        self.notes.setdefault(text.partition(" ")[0], text)
