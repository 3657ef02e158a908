"""Tables of values, long or wide: every row and column is used or known not to matter, and ids are used."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

from easydub_store import StoreError, StoreWarning

ORDER = np.random.default_rng(0).permutation(75)
pytestmark = pytest.mark.usefixtures("here")


def wide(known):
    return pd.DataFrame(known.margins)


def text(contents):
    Path("m.csv").write_text(contents)
    return "m.csv"


def savetxt(values, **options):
    np.savetxt("m.txt", values, **options)
    return "m.txt"


def local_val_ids(known):
    table = known.long().assign(split=lambda frame: np.where(frame.sample_id < 60, "train", "test"))
    return table.assign(sample_id=table.sample_id % 60)


def in_orders_of_their_own(known):
    orders = np.array([np.roll(ORDER, model) for model in range(6)])
    return {"margins": np.take_along_axis(known.margins, orders, axis=1), "sample_ids": orders}


CLEAR = {
    "column numbers": lambda k: text(wide(k).to_csv(index=False)),
    "row numbers": lambda k: text(wide(k).to_csv(header=False)),
    "both": lambda k: text(wide(k).to_csv()),
    "both, transposed": lambda k: text(wide(k).T.to_csv(sep="\t")),
    "saved twice": lambda k: text(pd.read_csv(text(wide(k).to_csv())).to_csv()),
    "a header of sample ids": lambda k: text(wide(k)[ORDER].to_csv(index=False)),
    "a header of sample ids in a comment": lambda k: savetxt(k.margins[:, ORDER], header=" ".join(map(str, ORDER))),
    "sample ids as the first row": lambda k: savetxt(np.vstack([ORDER, k.margins[:, ORDER]])),
    "named samples": lambda k: wide(k)[ORDER].add_prefix("sample_"),
    "an index of sample ids": lambda k: wide(k).T.iloc[ORDER],
    "named models beside labels": lambda k: text(
        wide(k).T.add_prefix("seed_").assign(label=k.labels, file="a.png").iloc[ORDER].to_csv(index_label="sample_id")
    ),
    "models by name": lambda k: text(wide(k).set_axis(list("abcdef")).to_csv()),
    "models by name, with no header": lambda k: text(wide(k).rename(index="run_{}".format).to_csv(header=False)),
    "pivoted": lambda k: k.long().pivot(index="model_id", columns="sample_id").iloc[::-1, ORDER],
    "a title and decimal commas": lambda k: text("My margins;;\n;;\n" + wide(k).to_csv(sep=";", decimal=",")),
    "quoted decimal commas": lambda k: text(wide(k).to_csv(decimal=",", index=False, header=False)),
    "printed": lambda k: text(repr(k.margins.tolist())),
    "a printed array": lambda k: text(np.array2string(k.margins, precision=9, floatmode="unique")),
    "a list for each model": lambda k: pa.table({"model_id": range(6), "margins": list(k.margins)}),
    "an index in the metadata": lambda k: k.long().set_index(["model_id", "sample_id"]).iloc[::-1],
    "a row index beside the ids": lambda k: k.long().rename(columns={"sample_id": "image_id"})[::-1].reset_index(),
    "an architecture beside the seeds": lambda k: k.long().rename(columns={"model_id": "seed"}).assign(model="vit"),
    "val ids from 0": local_val_ids,
    "unused columns": lambda k: k.long().assign(note=[1, "x", object()] * 150, when=pd.Timestamp(0), extra=[[1]] * 450),
    "a dict of columns": lambda k: {name: column.to_numpy() for name, column in k.long()[::-1].items()},
    "records": lambda k: text(k.long().to_json(orient="records", lines=True)),
    "a list of data frames": lambda k: [part for _, part in k.long().groupby(k.long().sample_id % 4)],
    "joined files": lambda k: text(k.long()[:99].to_csv() + k.long()[99:].to_csv()),
    "appended with a header each time": lambda k: text(
        "".join(wide(k)[n : n + 1].to_csv(index=False) for n in range(6))
    ),
    "a last row of means": lambda k: text(pd.concat([wide(k), wide(k).agg(["mean", "std"])]).to_csv()),
    "a mean among the models": lambda k: pd.concat([k.long(), k.long()[:75].assign(model_id="Average", margin=0.5)]),
    "a setting's name on the samples": lambda k: k.long().assign(noise=lambda frame: frame.sample_id % 2),
    "a series for each model": lambda k: [pd.Series(row[ORDER], ORDER) for row in k.margins],
    "a list for each sample number": lambda k: text(json.dumps({int(n): k.margins[:, n].tolist() for n in ORDER})),
    "what was recorded of each model": lambda k: k.long().assign(
        val_acc=lambda f: f.model_id / 7, device=lambda f: f.model_id % 2, source=lambda f: "x" + f.model_id.astype(str)
    ),
    "a generator": lambda k: (row for row in k.margins),
    "split JSON": lambda k: text(wide(k)[ORDER].to_json(orient="split")),
    "coordinates": lambda k: xr.DataArray(k.margins.T[ORDER], {"sample_id": ORDER}, ("sample_id", "model")),
    "coordinates beside a dimension": lambda k: xr.DataArray(
        k.margins[:, ORDER], {"sample_id": ("y", ORDER)}, ("x", "y")
    ),
    "a data set": lambda k: xr.Dataset({"margin": (("seed", "sample"), k.margins[:, ORDER])}, {"sample": ORDER}),
    "a structured array": lambda k: k.long()[::-1].to_records(index=False),
    "pivoted on names": lambda k: (
        k.long().replace({"model_id": dict(enumerate("abcdef"))}).pivot(index="sample_id", columns="model_id")
    ),
    "ids as the first row and column": lambda k: savetxt(
        np.column_stack([[0, *range(6)], np.vstack([ORDER, k.margins[:, ORDER]])])
    ),
    "a comma after each row": lambda k: text(wide(k).to_csv(header=False, index=False, lineterminator=",\n")),
    "rows of another forget set": lambda k: pd.concat(
        [k.long().assign(forget_set=2), k.long(k.margins + 1).assign(forget_set=1)]
    ),
    "each model in its own order": in_orders_of_their_own,
    "sample ids in batches": lambda k: {"margins": k.margins[:, ORDER], "sample_ids": np.array_split(ORDER, 4)},
    "sample ids as a series": lambda k: {"margins": k.margins[:, ORDER], "sample_ids": pd.Series(ORDER)},
}


@pytest.mark.parametrize("form", CLEAR)
def test_a_clear_table_is_read(known, form):
    np.testing.assert_allclose(known.read(CLEAR[form](known)), known.margins, atol=1e-6)


BY_EPOCH = {
    "a long table": lambda k, at: pd.concat([k.long(margins).assign(epoch=epoch) for epoch, margins in at.items()]),
    "a wide table": lambda k, at: pd.concat([pd.DataFrame(margins).assign(epoch=e) for e, margins in at.items()]),
    "epochs beside an array": lambda k, at: {"margins": np.stack(list(at.values())), "epochs": list(at)},
    "an epoch in each part": lambda k, at: [{"margins": margins, "epoch": epoch} for epoch, margins in at.items()],
}


@pytest.mark.parametrize("form", BY_EPOCH)
def test_each_epoch_gets_its_own_values(known, form):
    source = BY_EPOCH[form](known, {7: known.margins + 1, 3: known.margins})
    np.testing.assert_allclose(known.read(source, epoch=3), known.margins, atol=1e-6)
    np.testing.assert_allclose(known.read(source, epoch=7), known.margins + 1, atol=1e-6)


def test_a_list_of_uneven_batches_is_one_model(known):
    np.testing.assert_array_equal(known.read(np.array_split(known.margins[0], 4)), known.margins[:1])


def with_column(known, name, values):
    return pd.concat([known.long(known.margins + k).assign(**{name: value}) for k, value in enumerate(values)])


UNCLEAR = {
    "two methods": (lambda k: with_column(k, "method", "ab"), "methods a, b", {"key": "method=a"}),
    "two settings": (lambda k: with_column(k, "lr", [0.1, 1]), "differ in lr", {"key": "lr=0.1"}),
    "two settings, each with its own seeds": (
        lambda k: k.long(np.vstack([k.margins, k.margins + 1])).assign(lr=np.repeat([0.1, 1], 450)),
        "differ in lr",
        {"key": "lr=0.1"},
    ),
    "a setting for each model": (lambda k: k.long().assign(lr=np.arange(450) // 75), "differ in lr", {"key": "*"}),
    "a setting of any name": (lambda k: k.long().assign(solver=np.repeat(["a", "b"], 225)), "in solver", {"key": "*"}),
    "oracles among the models": (
        lambda k: wide(k).set_axis(["mine_0", "mine_1", "mine_2", "oracle_0", "oracle_1", "oracle_2"]),
        "different kinds",
        {"key": "*"},
    ),
    "augmentations": (lambda k: with_column(k, "aug", [0, 1]), "differ in aug", {"key": "aug=0"}),
    "no margin": (lambda k: k.long().rename(columns={"margin": "gap"}), "`key=`", {"key": "gap"}),
    "a dimension of augmentations": (
        lambda k: xr.DataArray(np.stack([k.margins, k.margins + 1]), dims=("aug", "model", "sample")),
        "2 augmentations",
        {"axes": "augmentation,model,sample"},
    ),
    "two columns of ids": (
        lambda k: k.long().rename(columns={"sample_id": "sample"}).assign(image=range(450)),
        "each be",
        {},
    ),
    "a row index beside a stranger": (
        lambda k: k.long().rename(columns={"sample_id": "i"}).reset_index(),
        "i may be it",
        {},
    ),
    "a column beside the models": (lambda k: wide(k).T.assign(mine=k.margins[0]), "the column mine", {}),
    "ids from 1": (lambda k: wide(k).rename(columns=lambda id_: id_ + 1), "sample id 75.* subtract 1", {}),
    "positions in the split": (
        lambda k: k.long(k.margins[:, :12]).assign(split="forget"),
        "not in forget set 2",
        {},
    ),
    "a gap in the first row": (
        lambda k: text(
            wide(k)
            .mask(np.eye(6, 75, 3, bool)[:1].repeat(6, 0) & (np.arange(6) == 0)[:, None])
            .to_csv(index=False, header=False)
        ),
        "kinds|empty cell",
        {},
    ),
    "a short row": (lambda k: text("1.5,2.5\n" + wide(k).to_csv(index=False, header=False)), "a row of 2 cells", {}),
}


@pytest.mark.parametrize("form", UNCLEAR)
def test_an_unclear_table_is_refused_and_the_option_settles_it(known, form):
    make, message, option = UNCLEAR[form]
    with pytest.raises(StoreError, match=message):
        known.read(make(known))
    if option:
        np.testing.assert_array_equal(known.read(make(known), **option), known.margins)


@pytest.mark.parametrize(
    "options", [{}, {"index": False}, {"header": False}, {"decimal": ",", "sep": ";", "index": False}]
)
@pytest.mark.parametrize("name", [None, "margin"])
def test_one_model_is_read_from_a_series(known, name, options):
    for ids in (np.arange(75), known.ids["forget"]):
        given = text(pd.Series(known.margins[0, ids], name=name).to_csv(**options))
        np.testing.assert_array_equal(known.read(given), known.margins[:1, np.sort(ids)])


def test_a_log_keyed_by_sample_number_is_one_model(known):
    by_sample = {str(n): float(known.margins[0, n]) for n in ORDER}
    records = {n: {"margin": value, "text": ["q", "a"], "losses": [1.5, 2.5]} for n, value in by_sample.items()}
    for log in (
        by_sample,
        records,
        {"margin": by_sample, "text": {n: ["q", "a"] for n in by_sample}},
        {"margin": by_sample, "loss_by_epoch": {"1": 0.5}, "seed": 3, "model": "net"},
        {"margin": {"agg_value": 0.5, "value_by_index": records}},
    ):
        np.testing.assert_array_equal(known.read(text(json.dumps(log))), known.margins[:1])


def test_a_models_logits_are_read_from_a_table(known):
    table = pd.DataFrame(known.logits[0]).iloc[ORDER, ::-1]
    for given in (table, table.add_prefix("logit_"), table.add_prefix("class_").assign(label=0)):
        np.testing.assert_allclose(known.read(given), known.margins[:1], atol=1e-5)


def test_model_ids_are_kept_where_they_are_free_and_a_change_is_told(store, tree):
    table = pd.DataFrame(tree.margins[1][:3], pd.Index([42, 8, 9], name="seed"))
    [view] = store.add(table, "mine", 1)
    np.testing.assert_array_equal(view.sel(model_id=[42, 8, 9]), tree.margins[1][:3])
    with pytest.warns(StoreWarning, match="ids 8, 9, 42 .* are taken"):
        store.add(table + 0.5, "mine", 1)
    with pytest.warns(StoreWarning, match="ids that repeat or are out of range"):
        store.add(table.set_axis([-1, 0, 1]), "odd", 1)


def test_parquet_is_read_in_any_encoding_and_only_where_needed(known):
    table = pa.table(
        known.long().assign(model_id=lambda frame: "m" + frame.model_id.astype(str), junk=np.arange(450.0) + 0.25)
    )
    encodings = {"model_id": "DELTA_BYTE_ARRAY", "sample_id": "DELTA_BINARY_PACKED", "junk": "PLAIN"}
    options = {"use_dictionary": False, "compression": "none", "write_page_checksum": True}
    pq.write_table(table, "m.parquet", column_encoding=encodings, **options)

    def damage(values):
        data = bytearray(Path("m.parquet").read_bytes())
        data[data.index(values.tobytes())] ^= 1
        Path("m.parquet").write_bytes(data)

    damage(np.array([7.25, 8.25]))
    np.testing.assert_array_equal(known.read("m.parquet"), known.margins)
    damage(known.margins[3, 5:9])
    with pytest.raises(StoreError, match="fails its checksum"):
        known.read("m.parquet")


def test_a_spreadsheets_units_and_totals_are_no_values(known, tmp_path):
    wide = pd.DataFrame(known.margins.T).add_prefix("seed_").rename_axis("sample_id").reset_index()
    for frame in (known.long(), wide):
        header, rows = frame.to_csv(index=False).split("\n", 1)
        units = ",".join(["-", *["nats"] * (frame.shape[1] - 1)])
        total = ",".join(["Total", *map(str, frame.sum().iloc[1:])])
        (tmp_path / "m.csv").write_text(f"{header}\n{units}\n{rows}{total}\n")
        np.testing.assert_array_equal(known.read(tmp_path / "m.csv"), known.margins)


@pytest.mark.parametrize("summary", [np.sum, np.mean])
def test_a_last_row_of_totals_with_no_name_is_no_model(known, tmp_path, summary):
    np.savetxt(tmp_path / "m.csv", [*known.margins, summary(known.margins, axis=0)], "%.3f", ",")
    with pytest.raises(StoreError, match="the sum or the mean of its other models as model 6"):
        known.read(tmp_path / "m.csv")


def test_an_empty_column_of_margins_is_named_as_the_cause(known):
    Path("blank.csv").write_text("model_id,sample_id,margin\n" + "".join(f"0,{k},\n" for k in range(75)))
    with pytest.raises(StoreError, match="has nothing in its column margin"):
        known.read("blank.csv")


@pytest.mark.parametrize(("value", "cause"), [("n/a", "text"), (None, "missing values")])
def test_a_list_with_something_else_than_a_number_says_what(known, value, cause):
    with pytest.raises(StoreError, match=f"holds {cause}.*Replace or remove"):
        known.read([[value, *known.margins[0, 1:].tolist()]])
