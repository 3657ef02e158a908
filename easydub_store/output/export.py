"""Exporting a store's values for other tools: as a Hive-partitioned Parquet dataset, or as the EasyDUB tree again."""

import hashlib
import warnings
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import or_
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from easydub_store._base import arrow
from easydub_store._base.arguments import check_choice
from easydub_store._base.arrays import Ints
from easydub_store._base.messages import Advance, StoreError, StoreWarning, hint, progress, some, warn
from easydub_store._base.threads import n_cores, run_threads
from easydub_store.query import per_sample
from easydub_store.query.batches import key_columns, schema_of, to_batch, with_ensemble_ids
from easydub_store.query.pairs import choose_pairs
from easydub_store.query.request import Request
from easydub_store.query.scores import details_of, score_pairs
from easydub_store.query.table.columns import TableRequest
from easydub_store.query.table.leaderboard import as_arrow, leaderboards
from easydub_store.query.views import View
from easydub_store.sources.tree.layout import SplitName, as_folder_name, fill, load_layout
from easydub_store.storage.backends import Location
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, REFERENCES, SPLITS, EnsembleKey, Quantity
from easydub_store.storage.result_files import output_folder, parquet_writer
from easydub_store.storage.runs import Runs
from easydub_store.storage.selection import ALL, Selection, Side

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_LONGEST_FOLDER = 255 - len("method=")
_LONGEST_BEGINNING = 100
_ROW_GROUP = 2**18
_MOST_THREADS = 4
_CODED = pa.dictionary(pa.int8(), pa.string())
_PUBLISHED_NAMES: dict[str, Any] = {"dataset": "cifar10", "architecture": "resnet9", "epoch": 23}
_QUANTITIES: tuple[Quantity, ...] = ("margins", "logits")


def export(catalog: Catalog, selection: Selection, out: Location, kind: str | None, as_published: bool) -> None:
    """Write the selection to a new folder, as Parquet or as a tree of .npy files."""
    kinds = ("npy",) if as_published else ("parquet", "npy")
    check_choice("kind", kind or kinds[0], kinds)
    if as_published:
        methods = dict.fromkeys([*(selection.methods or [PRETRAIN]), ORACLE])
        selection = replace(selection, methods=tuple(methods))
    sides = _sides(catalog, selection)
    with output_folder(out) as folder:
        if as_published or kind == "npy":
            _write_tree(catalog, selection, sides, folder, as_published)
            return
        for quantity in _QUANTITIES:
            _write_dataset(catalog, selection, sides, quantity, folder / quantity)
        _write_tables(catalog, selection, sides, folder)
        with _if_possible("per-sample scores"):
            _write_scores(catalog, selection, folder / "klom.parquet")


def ranking_of(catalog: Catalog, selection: Selection) -> pa.Table | None:
    """Return the rows of `table` with their `ensemble_id`, or None if the store cannot be ranked."""
    with _if_possible("ranking"):
        return with_ensemble_ids(as_arrow(leaderboards(catalog, TableRequest.like(selection))))
    return None


@contextmanager
def _if_possible(what: str) -> Iterator[None]:
    """Go on without a result that the store cannot give yet. The results' own columns say what warnings would."""
    try:
        with warnings.catch_warnings(action="ignore", category=StoreWarning):
            yield
    except StoreError as error:
        if type(error) is not StoreError:  # damage, a prune or a server's fault
            raise
        hint(f"The {what} could not be written. {error}")


def _sides(catalog: Catalog, selection: Selection) -> list[Side]:
    """Return the models to export. Pretrain and the oracles stay even where they lack the selected epochs."""

    def is_other_reference(method: str, epochs: list[int | None]) -> bool:
        return method in REFERENCES and set(epochs).isdisjoint(selection.epochs)

    if not catalog.method_sets():
        raise catalog.lacks("models yet")
    sides = []
    for key in sorted(selection.ensembles_in(catalog, is_other_reference), key=EnsembleKey.order):
        side = selection.eligible(catalog, key)
        has_own_count = key.method == ORACLE and not selection.matches_oracles_to_models
        sides.append(side.lowest(selection.oracle_count(side) if has_own_count else selection.n_models or side.size))
    if not (sides := [side for side in sides if side.size]):
        raise StoreError(f"Nothing in {catalog.where} matches that selection. `info` lists what it holds.")
    return sides


def _folder_names(methods: Iterable[str]) -> dict[str, str]:
    """Rename the methods that cannot name folders: too long, read as null, or the same as another but for case."""
    names = sorted(set(methods))
    substitutes = {}
    spellings = Counter(name.lower() for name in (*names, "null", _NULL_PARTITION))
    for name in names:
        if len(as_folder_name(name)) > _LONGEST_FOLDER or spellings[name.lower()] > 1:
            beginning = name
            while len(as_folder_name(beginning)) > _LONGEST_BEGINNING:
                beginning = beginning[:-1]
            substitutes[name] = f"{beginning}~{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return substitutes


def _write_dataset(catalog: Catalog, selection: Selection, sides: list[Side], quantity: Quantity, folder: Path) -> None:
    """Write a file for each ensemble. A key that cannot name a folder, or is null throughout, is a column instead."""
    views = {}
    for key, model_ids, _ in sides:
        if len(held := np.intersect1d(model_ids, catalog.model_ids(key, quantity))):
            views[key] = View(catalog, key, quantity, None, None, _samples(catalog, selection, key)).sel(model_id=held)
    if not views:
        return
    renamed = _folder_names(key.method for key in views)
    columns = ["method"] if renamed else []
    columns += [name for name in EnsembleKey._fields if all(getattr(key, name) is None for key in views)]

    def write(key: EnsembleKey) -> None:
        partitions = [_partition(name, value) for name, value in key._asdict().items() if name not in columns]
        above = [as_folder_name(renamed.get(key.method, key.method))] if renamed else []
        _write_values(catalog, key, views[key], columns, folder.joinpath(*above, *partitions, "data.parquet"), advance)

    with progress(f"Exporting {quantity}", sum(len(view) * view.shape[1] for view in views.values())) as advance:
        run_threads(write, views, min(n_cores(), _MOST_THREADS))


def _partition(name: str, value: object) -> str:
    return f"{name}={_NULL_PARTITION if value is None else as_folder_name(str(value))}"


def _samples(catalog: Catalog, selection: Selection, key: EnsembleKey) -> Runs:
    """Return the samples to export. Pretrain has no forget set, so it keeps the chosen splits of every chosen set."""
    numbers = [key.forget_set] if key.forget_set else selection.forget_sets_in(catalog)
    splits = selection.splits_in(catalog)
    if numbers:
        wanted = [catalog.runs_of(splits, number) for number in numbers]
    else:
        wanted = [catalog.runs("val" if split == "val" else "train", None) for split in splits]
    return catalog.held(key) & reduce(or_, wanted)


def _write_values(
    catalog: Catalog, key: EnsembleKey, view: View, keys: list[str], path: Path, advance: Advance
) -> None:
    """Write one ensemble's values as Parquet, with those of its key's fields that `keys` names."""
    batches = view.to_batches(_ROW_GROUP)
    value = batches.schema.field(2)
    names = ["model_id", "split", "sample_id", value.name, *keys, "ensemble_id"]
    typed = {value.name: value.type}
    plain = schema_of(*names, **typed)
    coded = schema_of(*names, **typed, split=_CODED, ensemble_id=_CODED)  # hashing strings would take most of the time
    order = [pq.SortingColumn(names.index(name)) for name in ("model_id", "sample_id")]
    path.parent.mkdir(parents=True, exist_ok=True)
    with parquet_writer(path, coded, sorting_columns=order, store_schema=False, write_batch_size=_ROW_GROUP) as writer:
        writer.add_key_value_metadata({"ARROW:schema": b64encode(plain.serialize())})  # so that readers get strings
        for batch in batches:
            ids = arrow.to_numpy(batch["sample_id"])
            columns = {"model_id": batch["model_id"], "sample_id": ids, value.name: batch[value.name]}
            columns["split"] = _splits(catalog, key.forget_set, ids[: view.shape[1]], len(ids))
            writer.write_batch(to_batch(coded, columns | key_columns(key)))
            advance(len(batch))


def _splits(catalog: Catalog, forget_set: int | None, sample_ids: Ints, n_rows: int) -> pa.Array:
    """Name the splits of rows that go through these samples again and again."""
    is_val = sample_ids >= catalog.dataset.n_train
    names = ("train", "val") if forget_set is None else SPLITS
    codes = is_val if forget_set is None else np.where(is_val, 2, catalog.runs("forget", forget_set).has(sample_ids))
    indices = arrow.from_numpy(np.resize(codes.astype(np.int8), n_rows))
    return pa.DictionaryArray.from_arrays(indices, arrow.from_list(names, pa.string()))


def _write_tables(catalog: Catalog, selection: Selection, sides: list[Side], folder: Path) -> None:
    with parquet_writer(folder / "samples.parquet", catalog.samples.schema) as writer:
        for block in catalog.samples.blocks():
            writer.write_table(block.cast(catalog.samples.schema))
    exported = {(side.key, model_id) for side in sides for model_id in side.model_ids.tolist()}
    models = with_ensemble_ids(catalog.table("models"))
    sets = catalog.table("forget_sets")
    is_exported = np.array([model in exported for model in catalog.models], bool)
    is_selected = np.isin(arrow.to_numpy(sets["forget_set"]), selection.forget_sets_in(catalog))
    pq.write_table(sets.filter(arrow.from_numpy(is_selected)), folder / "forget_sets.parquet", compression="zstd")
    pq.write_table(models.filter(arrow.from_numpy(is_exported)), folder / "models.parquet", compression="zstd")
    if (ranking := ranking_of(catalog, selection)) is not None:
        pq.write_table(ranking, folder / "ranking.parquet", compression="zstd")


def _write_scores(catalog: Catalog, selection: Selection, path: Path) -> None:
    """Write each sample's KLOM, for every selected method that has oracles."""
    methods = tuple(method for method in selection.methods_in(catalog) if method != ORACLE)
    numbers = tuple(number for number in selection.forget_sets if catalog.epochs(ORACLE, number))
    if not methods or (selection.forget_sets and not numbers):
        return
    request = replace(Request.like(selection), methods=methods if selection.methods else (ALL,), forget_sets=numbers)
    scores = details_of(score_pairs(catalog, choose_pairs(catalog, request), request))
    [id_field] = schema_of("ensemble_id")
    with parquet_writer(path, per_sample.schema_for(scores.results.units).append(id_field)) as writer:
        for place, key in scores.scored.items():
            for batch in per_sample.batches(scores.results, {place: key}):
                ids = arrow.repeat(key_columns(key)[id_field.name], id_field.type, len(batch))
                writer.write_batch(batch.append_column(id_field, ids))


def _write_tree(catalog: Catalog, selection: Selection, sides: list[Side], folder: Path, as_published: bool) -> None:
    """Write an EasyDUB tree. `as_published` gives its files the names that the authors' eval_pretrain.py expects."""
    layout = load_layout("easydub")
    dataset = catalog.dataset
    names = {"dataset": as_folder_name(dataset.name), "architecture": as_folder_name(dataset.architecture or "resnet9")}
    fixed = _PUBLISHED_NAMES if as_published else {}
    sides = _one_against_oracles(sides) if as_published else sides
    renamed = {} if as_published else _folder_names(side.key.method for side in sides)
    for forget_set in selection.forget_sets_in(catalog):
        indices = catalog.forget_indices(forget_set)
        path = fill(layout.forget_sets, names | fixed | {"forget_set": forget_set})
        with _npy_file(folder / path, indices.shape, "<i8") as file:
            file.write(indices.astype("<i8").data)

    with progress("Exporting ensembles", len(sides)) as advance:
        for side in sides:
            role = PRETRAIN if as_published and side.key.method != ORACLE else side.key.method
            for quantity, (samples, number) in product(_QUANTITIES, _parts(catalog, selection, side.key, role)):
                if not len(held := np.intersect1d(side.model_ids, catalog.model_ids(side.key, quantity))):
                    continue
                bound = names | side.key._asdict() | {"quantity": quantity, "samples": samples, "forget_set": number}
                bound |= fixed | {"method": renamed.get(role, role)}
                pattern = layout.rules(role)[samples].path
                ids = np.searchsorted(side.model_ids, held) if as_published else held
                paths = [folder / fill(pattern, bound | {"model_id": each}) for each in ids.tolist()]
                _save_models(View(catalog, side.key, quantity, samples, number).sel(model_id=held), paths)
            advance(1)
    for method, stand_in in renamed.items():
        warn(f"The method {method!r} cannot name a folder on every disk, so the tree calls it {stand_in!r}.")


def _parts(catalog: Catalog, selection: Selection, key: EnsembleKey, role: str) -> list[tuple[SplitName, int | None]]:
    """Return the samples of each of a model's files, with their forget set."""
    parts: dict[str, list[tuple[SplitName, int | None]]] = {
        "retain": [("train" if role == PRETRAIN else "retain", key.forget_set)],
        "forget": [("forget", z) for z in selection.forget_sets_in(catalog) if key.forget_set in (None, z)],
        "val": [("val", key.forget_set)],
    }
    return [part for split in selection.splits_in(catalog) if split in catalog.splits(key) for part in parts[split]]


def _one_against_oracles(sides: list[Side]) -> list[Side]:
    """Keep the one selected method, and the last epoch of the oracles that it is scored against."""
    methods = [side for side in sides if side.key.method != ORACLE]
    if len(methods) != 1:
        raise StoreError(
            f"`as_published=True` puts one ensemble in pretrain's place, but these are selected: "
            f"{some(side.key for side in methods)}. Choose one with `method=`, `forget_set=` and `epoch=`."
        )
    last_oracles = {side.key.forget_set: side for side in sides if side.key.method == ORACLE}
    return [*methods, *(side for number, side in last_oracles.items() if methods[0].key.forget_set in (None, number))]


def _save_models(view: View, paths: list[Path]) -> None:
    """Write each model to its path. A batch is at most one model long, and so never spans two."""
    n_samples = view.shape[1]
    batches = view.to_batches(max_rows=n_samples)
    for path in paths:
        with _npy_file(path, view.shape[1:], "<f4") as file:
            n_rows = 0
            while n_rows < n_samples:
                rows = batches.read_next_batch().column(2)
                values = rows if view.ndim == 2 else rows.flatten()
                file.write(arrow.to_numpy(values).data)
                n_rows += len(rows)


@contextmanager
def _npy_file(path: Path, shape: tuple[int, ...], kind: str) -> Iterator[BinaryIO]:
    """Start a .npy file. `np.save` would need the whole array, and hides the cause of a failed write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": shape})
        yield file
