"""The names by which ensembles and their parts are addressed."""

from typing import Any, Literal, NamedTuple

from easydub_store._base.arrays import Ints

PRETRAIN, ORACLE = "pretrain", "oracle"
SPLITS = ("retain", "forget", "val")

Quantity = Literal["margins", "logits"]
Part = Literal["train", "val"] | int  # a number stands for the samples of that forget set
ModelRow = dict[str, Any]  # of the `models` table


class EnsembleKey(NamedTuple):
    method: str
    forget_set: int | None
    epoch: int | None

    def __str__(self) -> str:
        named = {"forget set": self.forget_set, "epoch": self.epoch}
        facts = ", ".join(f"{name} {value}" for name, value in named.items() if value is not None)
        return f"{self.method} ({facts})" if facts else self.method

    def order(self) -> tuple[bool, bool, str, int, int]:
        """Sorts pretrain first, then the oracles, then the users' methods."""
        epoch = -1 if self.epoch is None else self.epoch
        return self.method != PRETRAIN, self.method != ORACLE, self.method, self.forget_set or 0, epoch


def key_of(row: ModelRow) -> EnsembleKey:
    return EnsembleKey(row["method"], row["forget_set"], row["epoch"])


class Need(NamedTuple):
    """Values that a query is about to read."""

    key: EnsembleKey
    model_ids: Ints
    quantity: Quantity
    part: Part


def array_name(quantity: Quantity, forget_set: int | None = None) -> str:
    return quantity if forget_set is None else f"forget_{forget_set}_{quantity}"


def parse_array_name(name: str) -> tuple[Quantity, int | None]:
    quantity: Quantity = "logits" if name.endswith("logits") else "margins"
    return quantity, int(name.split("_")[1]) if "_" in name else None
