"""The EasyDUB tree again, one .npy file for each model and split."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from easydub_store._base.errors import StoreError
from easydub_store._base.notices import progress
from easydub_store._base.wording import some
from easydub_store.output.export.chosen import Chosen
from easydub_store.query.views import View
from easydub_store.sources.tree.layout import Samples, load_layout
from easydub_store.sources.tree.patterns import as_folder_name, fill
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, Quantity
from easydub_store.storage.selection import Side

_PUBLISHED_NAMES: dict[str, Any] = {"dataset": "cifar10", "architecture": "resnet9", "epoch": 23}


def export_npy(catalog: Catalog, chosen: Chosen, folder: Path, as_published: bool) -> None:
    """`as_published` gives the files the names that the authors' eval_pretrain.py has built in."""
    layout, dataset = load_layout("easydub"), catalog.dataset
    names: dict[str, Any] = {
        "dataset": as_folder_name(dataset.name),
        "architecture": as_folder_name(dataset.architecture or "resnet9"),
    }
    fixed = _PUBLISHED_NAMES if as_published else {}
    sides = _one_against_oracles(chosen.sides) if as_published else chosen.sides
    for z in chosen.forget_sets:
        _save(folder / fill(layout.forget_sets, names | fixed | {"forget_set": z}), catalog.forget_indices(z))

    with progress("Exporting ensembles", len(sides)) as advance:
        for side in sides:
            role = PRETRAIN if as_published and side.key.method != ORACLE else side.key.method
            for quantity, samples, number, view in _views(catalog, chosen, side, role):
                rule = layout.rule(role, samples)
                assert rule
                bound = names | side.key._asdict() | {"quantity": quantity, "samples": samples, "forget_set": number}
                ids = np.searchsorted(side.model_ids, view.model_ids) if as_published else view.model_ids
                for model_id, values in zip(ids.tolist(), view, strict=True):
                    _save(folder / fill(rule.path, bound | fixed | {"model_id": model_id}), values)
            advance(1)


def _views(
    catalog: Catalog, chosen: Chosen, side: Side, role: str
) -> Iterator[tuple[Quantity, Samples, int | None, View]]:
    own, splits = side.key.forget_set, [split for split in chosen.splits if split in catalog.splits(side.key)]
    numbers = [own] if own else chosen.forget_sets
    parts: dict[str, list[tuple[Samples, int | None]]] = {
        "retain": [("train" if role == PRETRAIN else "retain", own)],
        "forget": [("forget", number) for number in numbers],
        "val": [("val", own)],
    }
    quantities: list[Quantity] = ["margins", "logits"]
    for quantity in quantities:
        if len(model_ids := np.intersect1d(side.model_ids, catalog.model_ids(side.key, quantity))):
            for samples, number in (part for split in splits for part in parts[split]):
                view = View(catalog, side.key, quantity, samples, number)
                yield quantity, samples, number, view.sel(model_id=model_ids)


def _one_against_oracles(sides: list[Side]) -> list[Side]:
    methods = [side for side in sides if side.key.method != ORACLE]
    if len(methods) != 1:
        raise StoreError(
            f"`as_published=True` puts one ensemble in pretrain's place, but these are selected: "
            f"{some(side.key for side in methods)}. Choose one with `method=`, `forget_set=` and `epoch=`."
        )
    last_oracles = {side.key.forget_set: side for side in sides if side.key.method == ORACLE}
    return [*methods, *(side for number, side in last_oracles.items() if methods[0].key.forget_set in (None, number))]


def _save(path: Path, values: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, values, allow_pickle=False)
