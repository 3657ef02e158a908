"""The names by which ensembles, their arrays and their models are addressed."""

import json
from typing import Any, Literal, NamedTuple

from easydub_store._base.arrays import Ints

PRETRAIN, ORACLE = "pretrain", "oracle"
REFERENCES = (PRETRAIN, ORACLE)  # the models that every method is judged by
SPLITS = ("retain", "forget", "val")

Quantity = Literal["margins", "logits"]
SampleGroup = Literal["train", "val"] | int  # a number stands for the samples of that forget set
MethodSet = tuple[str, int | None]  # a method and a forget set: an ensemble at all of its epochs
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


def parent_text(key: EnsembleKey, model_id: int) -> str:
    """The `parent` column of a model that started from this one."""
    return json.dumps(key._asdict() | {"model_id": int(model_id)}, ensure_ascii=False)


def parent_of(row: ModelRow) -> tuple[EnsembleKey, int] | None:
    """The ensemble and the id of the model that this one started from."""
    if not row.get("parent"):
        return None
    parent = json.loads(row["parent"])
    return key_of(parent), parent["model_id"]


class Need(NamedTuple):
    """Values that a query is about to read."""

    key: EnsembleKey
    model_ids: Ints
    quantity: Quantity
    part: SampleGroup


def array_name(quantity: Quantity, forget_set: int | None = None) -> str:
    return quantity if forget_set is None else f"forget_{forget_set}_{quantity}"


def parse_array_name(name: str) -> tuple[Quantity, int | None]:
    quantity: Quantity = "logits" if name.endswith("logits") else "margins"
    return quantity, int(name.split("_")[1]) if "_" in name else None
