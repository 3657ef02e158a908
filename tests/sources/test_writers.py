"""Known values through other libraries' writers, with options at random: they come back, or are refused."""

import json
import random
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import xarray as xr

from easydub_store import StoreError, create_store
from easydub_store.sources.annotations import read_annotations
from easydub_store.sources.samples import read_class_names, read_labels, read_sequence_lengths
from easydub_store.storage.manifest import Dataset

pl = pytest.importorskip("polars")


class Choices:
    """The first of each choice is the writer's default."""

    def __init__(self, seed):
        self._random, self.made = random.Random(seed), []
        self.are_defaults = seed == 0

    def __call__(self, *options):
        self.made.append(options[0] if self.are_defaults else self._random.choice(options))
        return self.made[-1]

    def order(self, length):
        return self._random.sample(range(length), length) if self(False, True) else list(range(length))


def by_pandas(frame, path, choose, has_names):
    """Without its header or its index, a table must be in the usual order to mean anything."""
    form = choose("csv", "parquet", "memory")
    if form == "memory":
        return frame
    if form == "parquet":
        frame.rename(columns=str).to_parquet(path)
        return path
    separator = choose(",", "\t", ";", " ", "|")
    options = {"sep": separator, "decimal": choose(".", ",") if separator == ";" else ".", "quoting": choose(0, 1)}
    is_plain = frame.index.equals(pd.RangeIndex(len(frame))) and frame.index.name is None
    is_numbered = list(frame.columns) == list(range(frame.shape[1]))
    options |= {
        "index": choose(True, False) or not is_plain,
        "header": choose(True, False) or (has_names and not is_numbered),
    }
    frame.to_csv(path.with_suffix(".csv"), encoding=choose("utf-8", "utf-8-sig", "utf-16"), **options)
    return path.with_suffix(".csv")


def by_polars(frame, path, choose, has_names):
    table = pl.DataFrame(frame.to_numpy()) if not has_names else pl.from_pandas(with_index(frame))
    table = table.with_row_index("row_nr" if "index" in table.columns else "index") if choose(False, True) else table
    form = choose("csv", "parquet", "memory", "ndjson")
    if form == "csv":
        table.write_csv(path, separator=choose(",", "\t", ";"), include_header=choose(True, False) or has_names)
    elif form != "memory":
        getattr(table, f"write_{form}")(path)
    return table if form == "memory" else path


def by_pyarrow(frame, path, choose, has_names):
    table = pa.Table.from_pandas(with_index(frame), preserve_index=False)
    form = choose("parquet", "csv", "memory", "dataset")
    if form == "csv":
        pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(delimiter=choose(",", ";", "\t")))
    elif form == "dataset" and (columns := [name for name in ("model_id", "split") if name in table.column_names]):
        pq.write_to_dataset(table, path, columns[: choose(1, 2)])
    elif form != "memory":
        pq.write_table(table, path, row_group_size=choose(None, 50), use_dictionary=choose(True, False))
    return table if form == "memory" else path


def with_index(frame):
    return (frame.reset_index() if frame.index.name else frame).rename(columns=str)


def as_frame(margins, ids, choose):
    """And whether its names say something that its order does not."""
    form = choose("grid", "long", "by sample", "by model")
    if form == "grid":
        return pd.DataFrame(margins.T if choose(False, True) else margins), False
    frame = pd.DataFrame(margins, pd.RangeIndex(len(margins), name="model_id"), pd.Index(ids, name="sample_id"))
    if form == "long":
        frame = frame.stack().rename("margin").reset_index()
        frame = frame.assign(split=np.where(frame.sample_id < 60, "train", "val")) if choose(False, True) else frame
        frame = frame.iloc[choose.order(len(frame))]
        return frame.reset_index(drop=choose(True, False)) if choose(False, True) else frame, True
    frame = frame.iloc[choose.order(len(frame)), choose.order(len(ids))]
    return frame.T.add_prefix(choose("", "model_")) if form == "by sample" else frame, True


def through(writer):
    def write(margins, ids, path, choose):
        frame, has_names = as_frame(margins, ids, choose)
        return writer(frame, path, choose, has_names)

    return write


def by_numpy(margins, ids, path, choose):
    form, order = choose("npy", "txt", "npz", "folder"), choose.order(len(ids))
    if form == "npz":
        np.savez(path, **{choose("margins", "arr_0"): margins[:, order], choose("sample_ids", "idx"): ids[order]})
        return path.with_suffix(".npz")
    if form == "folder":
        path.mkdir()
        for model, row in enumerate(margins):
            np.save(path / f"{model}.npy", row)
        return path
    values = np.asarray(margins.T if choose(False, True) else margins, choose("<f4", ">f8"), choose("C", "F"))
    with path.open("wb") as file:
        if form == "npy":
            np.save(file, values)
        else:
            np.savetxt(file, values, choose("%.18e", "%.9g"), choose(" ", ",", "\t"), header=choose("", "my margins"))
    return path


def by_xarray(margins, ids, path, choose):
    array = xr.DataArray(
        margins, {"model_id": range(len(margins)), "sample_id": ids}, ("model_id", "sample_id"), "margin"
    )
    array = array[choose.order(len(margins)), choose.order(len(ids))]
    array = array.T if choose(False, True) else array
    form = choose("array", "dataset", "to_dataframe", "to_pandas")
    if form in ("array", "dataset"):
        return array if form == "array" else array.to_dataset()
    getattr(array, form)().to_csv(path)
    return path


def by_torch(margins, ids, path, choose):
    torch, order = pytest.importorskip("torch"), choose.order(len(ids))
    tensor = torch.tensor(margins)
    with_ids = {"margins": tensor[:, order], "sample_ids": torch.tensor(ids[order]), "lr": 0.1}
    torch.save(
        [tensor, tensor.T, list(tensor), with_ids][choose(0, 1, 2, 3)],
        path,
        _use_new_zipfile_serialization=choose(True, False),
    )
    return path


MARGINS = {
    "pandas": through(by_pandas),
    "polars": through(by_polars),
    "pyarrow": through(by_pyarrow),
    "numpy": by_numpy,
    "xarray": by_xarray,
    "torch": by_torch,
}


def set_through(writer):
    def write(ids, path, choose):
        form = choose("named", "unnamed", "flags", "splits", "mask")
        if form in ("named", "unnamed"):
            name = choose("sample_id", "forget_idx", "idx", "picked") if form == "named" else 0
            return writer(pd.DataFrame({name: ids}), path, choose, form == "named")
        is_forgotten = np.isin(np.arange(5000), ids)
        marks = (
            np.where(is_forgotten, "forget", "retain") if form == "splits" else is_forgotten.astype(choose(bool, int))
        )
        if form == "mask":
            return writer(pd.DataFrame(marks), path, choose, False)
        frame = pd.DataFrame({"sample_id": range(5000), "split" if form == "splits" else "forget": marks})
        return writer(frame.iloc[choose.order(5000)].set_index("sample_id"), path, choose, True)

    return write


def set_by_numpy(ids, path, choose):
    values = np.isin(np.arange(5000), ids) if choose(False, True) else ids
    form = choose("save", "savetxt", "savez", "print", "json")
    with path.open("w" if form in ("print", "json") else "wb") as file:
        if form in ("print", "json"):
            file.write(choose(str, repr)(values) if form == "print" else json.dumps(values.tolist()))
        else:
            getattr(np, form)(file, values)
    return path


def set_by_torch(ids, path, choose):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(ids)
    if choose(False, True):
        path.write_text(str(tensor))
    else:
        torch.save([tensor, {"retain": tensor + 1, "forget": tensor}, tensor[:, None]][choose(0, 1, 2)], path)
    return path


FORGET_SETS = {
    "pandas": set_through(by_pandas),
    "polars": set_through(by_polars),
    "pyarrow": set_through(by_pyarrow),
    "numpy": set_by_numpy,
    "xarray": lambda ids, path, choose: xr.DataArray(ids, dims=choose("dim_0", "position")),
    "torch": set_by_torch,
}


def count_read(request, trial):
    """Anything but the known values, or a StoreError, fails. So does a refusal of a writer's defaults."""
    outcomes = Counter()
    for seed in range(200 if request.config.option.exhaustive else 12):
        choose = Choices(seed)
        try:
            trial(choose, seed)
            outcomes["read"] += 1
        except StoreError as error:
            assert not choose.are_defaults, error
            outcomes[str(error).split(" ", 1)[1][:70]] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {choose.made}")
            raise
    print(f"{request.node.name}: {outcomes['read']} of {outcomes.total()} read; {dict(outcomes)}")
    assert outcomes["read"] >= 0.75 * outcomes.total()


@pytest.mark.parametrize("library", MARGINS)
def test_margins_come_back_or_are_refused(request, known, tmp_path, library):
    def trial(choose, seed):
        ids = [np.arange(75), np.arange(60), *known.ids.values()][choose(0, 1, 2, 3, 4)]
        margins = known.margins[: choose(6, 1, 2, 4)]
        with warnings.catch_warnings(action="ignore"):
            view = known.view(MARGINS[library](margins[:, ids], ids, tmp_path / f"file{seed}", choose))
        np.testing.assert_array_equal(view.sample_ids, np.sort(ids))
        np.testing.assert_array_equal(view, margins[:, np.sort(ids)], strict=True)

    count_read(request, trial)


@pytest.mark.filterwarnings("ignore:.*If it counts the others")  # a first id may do so by chance
@pytest.mark.parametrize("library", FORGET_SETS)
def test_forget_sets_come_back_or_are_refused(request, known, tmp_path, library):
    def trial(choose, seed):
        ids = np.random.default_rng(seed).choice(choose(5000, 40), choose(30, 2, 3), replace=False)
        ids = np.sort(ids) if choose(False, True) else ids
        found = known.forget_set(FORGET_SETS[library](ids, tmp_path / f"file{seed}", choose))
        has_order = {"flags", "splits", "mask"}.isdisjoint(choose.made) and library != "numpy"
        assert (found if has_order else sorted(found)) == (ids.tolist() if has_order else sorted(ids))

    count_read(request, trial)


WORDS = ["cat", "Zürich", "10²", "0007", "a, b", 'say "no"', "NA", "#1", "x;y", "two words", "l'été", "£3"]


def by_spreadsheet(frame, path, choose, has_names):
    """With a title, capitals and empty rows, in a locale's own separator and encoding."""
    mark, frame = choose(",", ";", "\t"), with_index(frame)
    titles = [choose(str, str.title, str.upper)(title).replace("_", choose("_", " ")) for title in frame.columns]
    empty = mark * (len(titles) - 1) + "\r\n"
    above = choose("", f"Our data, 2024{empty}{empty}" if mark != "," else f"Exported labels{empty}")
    decimal = "," if mark == ";" else "."
    rows = frame.to_csv(sep=mark, decimal=decimal, index=False, header=has_names and titles, lineterminator="\r\n")
    encoding = choose("cp1252", "utf-8-sig", "utf-16", "utf-8")
    path.with_suffix(".csv").write_bytes((above + rows + choose("", empty)).encode(encoding))
    return path.with_suffix(".csv")


def by_json(frame, path, choose, has_names):
    with_index(frame).to_json(path, orient=choose("records", "columns", "split", "index"))
    return path


TABLES = {"pandas": by_pandas, "polars": by_polars, "pyarrow": by_pyarrow, "sheet": by_spreadsheet, "json": by_json}


def as_table(writer, path, choose, ids, columns, needs_ids=False):
    """Rows with ids come in any order, and perhaps with a column that does not matter."""
    frame = pd.DataFrame(columns)
    if needs_ids or choose(True, False):
        frame = frame.rename_axis(ids).iloc[choose.order(len(frame))]
        frame = frame.reset_index() if choose(True, False) else frame
    elif choose(False, True):
        return TABLES[writer](frame.set_axis([0], axis=1), path, choose, False)
    has_more = not needs_ids and choose(False, True)
    return TABLES[writer](frame.assign(file="a b.png", weight=0.25) if has_more else frame, path, choose, True)


@pytest.mark.parametrize("writer", TABLES)
def test_labels_come_back_or_are_refused(request, tmp_path, writer):
    def trial(choose, seed):
        labels = np.random.default_rng(seed).integers(len(WORDS), size=40)
        column = {choose("label", "class", "y"): choose(labels, np.array(WORDS)[labels], labels * 1.0)}
        source = as_table(writer, tmp_path / f"file{seed}", choose, "sample_id", column)
        assert read_labels(source, Dataset("custom", 30, 10, 12, class_names=tuple(WORDS))).tolist() == labels.tolist()

    count_read(request, trial)


@pytest.mark.parametrize("writer", TABLES)
def test_class_names_come_back_or_are_refused(request, tmp_path, writer):
    def trial(choose, seed):
        names = random.Random(seed).sample(WORDS, choose(12, 3))
        column = {choose("class_name", "name", "class"): names}
        source = as_table(writer, tmp_path / f"file{seed}", choose, choose("label", "class_id", "id"), column)
        assert list(read_class_names(source).names) == names

    count_read(request, trial)


@pytest.mark.parametrize("writer", TABLES)
def test_lengths_come_back_or_are_refused(request, tmp_path, writer):
    def trial(choose, seed):
        lengths = np.random.default_rng(seed).integers(1, choose(9, 3000), size=20)
        column = {choose("length", "n_tokens"): lengths}
        source = as_table(writer, tmp_path / f"file{seed}", choose, "sequence_id", column)
        assert read_sequence_lengths(source, lengths[:15].sum(), lengths[15:].sum()).tolist() == lengths.tolist()

    count_read(request, trial)


@pytest.mark.parametrize("writer", TABLES)
def test_annotations_come_back_or_are_refused(request, tmp_path, writer):
    def trial(choose, seed):
        rng = np.random.default_rng(seed)
        columns = {"word": rng.permutation(WORDS), "risk": rng.normal(size=12).round(choose(2, 3, 6))}
        columns |= {"visits": rng.integers(5000, size=12), "is_new": rng.random(12) < 0.5}
        source = as_table(writer, tmp_path / f"file{seed}", choose, "sample_id", columns, needs_ids=True)
        found = read_annotations(source, Dataset("custom", 9, 3)).columns
        found = {title.lower().replace(" ", "_"): values.to_pylist() for title, values in found.items()}
        assert {title: found[title] for title in columns} == {title: list(own) for title, own in columns.items()}

    count_read(request, trial)


@pytest.mark.parametrize("way", ["append", "extend"])
def test_a_writers_models_come_back_or_are_refused(request, tmp_path, way):
    """On a store of two classes, where a column of ids or one logit is most easily taken for something else."""
    labels, store = np.arange(80) % 2, create_store(tmp_path / "store", 60, 20, labels=np.arange(80) % 2)
    store.add_forget_set(range(8))

    def trial(choose, seed):
        margins = np.random.default_rng(seed).normal(3, 2, 80).astype("f4")
        logit = np.where(labels, margins, -margins)
        columns = choose({"margin": margins}, {"logit": logit}, {"logit_0": 0 * logit, "logit_1": logit})
        form, title = choose("frame", "polars", "arrow", "dict", "series", "xarray", "array"), next(iter(columns))
        order = np.array(choose.order(80) if form != "array" else range(80))
        is_said = choose(True, False)

        def shaped(ids):
            frame = pd.DataFrame(columns).rename_axis("sample_id").iloc[ids]
            values = frame.to_numpy()[:, 0] if len(columns) == 1 else frame.to_numpy()
            return {
                "frame": lambda: frame.assign(label=labels[ids]),
                "polars": lambda: pl.from_pandas(frame.reset_index()),
                "arrow": lambda: pa.table(frame.reset_index()),
                "dict": lambda: {"sample_ids": ids, title.removesuffix("_0"): values},
                "series": lambda: frame[title] if len(columns) == 1 else frame,
                "xarray": lambda: xr.DataArray(values, {"sample": ids}, ("sample", "class")[: values.ndim]),
                "array": lambda: values,
            }[form]()

        quantity = ("margins" if title == "margin" else "logits") if is_said else None
        with store.writer(f"m{seed}", 1, quantity=quantity) as writer:
            for ids in [order] if way == "append" else np.array_split(order, choose(4, 7)):
                getattr(writer, way)(shaped(ids))
        np.testing.assert_allclose(store.margins(f"m{seed}", 1), [margins], atol=1e-5)

    count_read(request, trial)
