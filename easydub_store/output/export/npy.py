"""The EasyDUB tree again, one .npy file for each model and split."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import progress, warn
from easydub_store._base.wording import some
from easydub_store.output.export.chosen import Chosen
from easydub_store.output.export.names import stand_ins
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
    renamed = {} if as_published else stand_ins(side.key.method for side in sides)
    for z in chosen.forget_sets:
        indices = catalog.forget_indices(z)
        with _npy_file(
            folder / fill(layout.forget_sets, names | fixed | {"forget_set": z}), indices.shape, "<i8"
        ) as file:
            file.write(indices.astype("<i8").data)

    with progress("Exporting ensembles", len(sides)) as advance:
        for side in sides:
            role = PRETRAIN if as_published and side.key.method != ORACLE else side.key.method
            for quantity, samples, number, view in _views(catalog, chosen, side, role):
                rule = layout.rule(role, samples)
                assert rule
                bound = names | side.key._asdict() | {"quantity": quantity, "samples": samples, "forget_set": number}
                bound |= fixed | {"method": renamed.get(role, role)}
                ids = np.searchsorted(side.model_ids, view.model_ids) if as_published else view.model_ids
                _save_models(view, [folder / fill(rule.path, bound | {"model_id": each}) for each in ids.tolist()])
            advance(1)
    for method, stand_in in renamed.items():
        warn(f"The method {method!r} cannot name a folder on every disk, so the tree calls it {stand_in!r}.")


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


def _save_models(view: View, paths: list[Path]) -> None:
    """A batch of at most one model's rows never holds two models'."""
    n_samples = view.shape[1]
    batches = view.to_batches(max_rows=n_samples)
    for path in paths:
        with _npy_file(path, view.shape[1:], "<f4") as file:
            n_rows = 0
            while n_rows < n_samples:
                rows = batches.read_next_batch().column(2)
                values = rows if view.ndim == 2 else rows.flatten()
                file.write(arrow.to_numpy(pa.chunked_array([values])).data)
                n_rows += len(rows)


@contextmanager
def _npy_file(path: Path, shape: tuple[int, ...], kind: str) -> Iterator[BinaryIO]:
    """Open after its header. `np.save` needs the whole array, and hides the cause of a failed write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": shape})
        yield file
