"""What is known before a user's values are looked at, and the portions that they are read into."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from easydub_store._base.arrays import Ints
from easydub_store._base.errors import FileError
from easydub_store.sources.arrays.covers import Covers
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import Quantity

Label = tuple[int | str, ...]  # what tells one model from the others: its id, or its file's number and its row
BY_ID = "by id"


class UnfitError(FileError):
    """Sound data that is not margins or logits of these samples. Beside some that are, it may be skipped."""


class Portion(NamedTuple):
    """Values (model, sample[, class]) on the samples of a cover, or `BY_ID` on those that `ids` lists."""

    values: NDArray[Any]
    cover: str
    ids: Ints | None = None
    epoch: int | None = None
    models: tuple[Label, ...] | None = None  # None where the rows have no names
    source: str = ""  # the file or key, where there are several
    has_own_ids: bool = False  # before the names of files were put in front of them
    came_by_id: bool = False  # so that its columns cannot be in the wrong order
    are_probabilities: bool = False

    @property
    def labels(self) -> tuple[Label, ...]:
        return self.models or tuple(("row", row) for row in range(len(self.values)))


@dataclass
class Context:
    catalog: Catalog
    forget_set: int | None
    splits: list[str]
    quantity: Quantity | None
    key: str | None = None
    evaluate: Callable[[Any], NDArray[Any]] | None = None  # a state dict's logits on every sample
    axes: tuple[str, ...] = ()
    notes: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    accuracy: float | None = None  # of the logits that were read last

    @cached_property
    def covers(self) -> Covers:
        return Covers(self.catalog, self.forget_set)

    @property
    def wanted_lengths(self) -> dict[str, int]:
        """Those of the covers that hold a split that was asked for."""
        asked = set(self.splits or self.covers.splits)
        return {cover: length for cover, length in self.covers.lengths.items() if asked & self.covers.splits_of(cover)}

    @property
    def takes_all(self) -> bool:
        """Whether the user has said that all that matches is one method's models."""
        return "*" in (self.key or "")

    def note(self, topic: str, text: str) -> None:
        """Only the first on each topic is kept, since every file of a folder would say the same."""
        self.notes.setdefault(topic, text)

    def from_val_start(self, ids: Ints) -> Ints:
        """Ids that are said to be of the val split, counted as the store counts."""
        dataset = self.catalog.dataset
        if not len(ids) or ids.min() >= dataset.n_train or ids.max() >= dataset.n_val:
            return ids
        self.note("val ids", f"The val samples count from 0, so {dataset.n_train:,} is added to their ids.")
        return ids + dataset.n_train
