"""Labels, class names, lengths and annotations, as people save them: read rightly, or refused with the true cause."""

import json
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from easydub_store import StoreError, StoreWarning, create_store
from easydub_store.sources.annotations import read_annotations
from easydub_store.sources.samples import read_class_names, read_labels, read_sequence_lengths
from easydub_store.storage.manifest import Dataset

pytestmark = pytest.mark.usefixtures("here")

NAMES = ("cat", "great white shark, adult", "Käfer")
LABELS = [0, 2, 1, 1, 0, 2]
ORDER = [4, 0, 5, 1, 3, 2]
DATASET = Dataset("custom", 4, 2, 3, class_names=NAMES)
FRAME = pd.DataFrame({"sample_id": range(6), "label": LABELS, "file": [f"{k}.png" for k in range(6)]})
NAMED = FRAME.assign(label=[NAMES[label] for label in LABELS])
SPLITS = ["train"] * 4 + ["test"] * 2


def given(source, encoding="utf-8"):
    if not isinstance(source, str):
        return source
    Path("file.csv").write_bytes(source.encode(encoding))
    return "file.csv"


def column(*cells):
    return "".join(f"{cell}\n" for cell in cells)


CLEAR_LABELS = {
    "a series indexed by sample": FRAME.set_index("sample_id").label.iloc[ORDER],
    "a shuffled frame": FRAME.iloc[ORDER],
    "an Arrow table": pa.table(NAMED.iloc[ORDER]),
    "categories": NAMED.label.astype("category"),
    "a dict of columns": {"image": np.zeros((6, 2)), "labels": np.array(LABELS), "sizes": [1, 2]},
    "a dict of splits": {"y_test": LABELS[4:], "y_train": LABELS[:4], "x_train": np.zeros((4, 2))},
    "a pair of frames": (FRAME.iloc[[2, 0, 3, 1]], FRAME.iloc[[5, 4]]),
    "keyed by sample": json.dumps({k: LABELS[k] for k in ORDER}),
    "records keyed by sample": NAMED.iloc[ORDER][["label", "file"]].to_json(orient="index"),
    "other columns and a title": "Labels, by sample\n\n" + FRAME.iloc[ORDER].to_csv(sep=";"),
    "names, and a title": "My labels\n" + NAMED.iloc[ORDER].to_csv(index=False),
    "ids from 1": FRAME.assign(id=range(1, 7))[["id", "label"]].iloc[ORDER].to_csv(index=False),
    "ids of another kind": FRAME.assign(image_id=range(70, 76))[["image_id", "label"]].to_csv(index=False),
    "val ids from 0": FRAME.assign(sample_id=[0, 1, 2, 3, 0, 1], split=SPLITS).iloc[ORDER].to_csv(index=False),
    "no header": FRAME[["sample_id", "label"]].iloc[ORDER].to_csv(index=False, header=False),
    "files and labels": FRAME[["file", "label"]].to_csv(index=False, header=False, sep=" "),
    "pandas' header": pd.Series(LABELS).to_csv(index=False),
    "names under any header": column("Animal", *NAMED.label),
    "names with a gap": column(NAMES[0], "", *NAMED.label[1:]),
    "capitals": column(*NAMED.label.str.upper()),
    "an unknown title beside file names": FRAME[["file", "label"]].set_axis(["path", "dx"], axis=1).to_csv(index=False),
    "units and a total": FRAME.to_csv(index=False).replace("file\n", "file\n#,[class],\n") + "Total,6,\n",
    "DOS": column(*LABELS) + "\x1a",
    "one row": "0, 2, 1, 1, 0, 2",
    "numbers beside names": FRAME.assign(class_name=NAMED.label).to_csv(),
}
UNCLEAR_LABELS = {
    "a shuffled index with no name": (FRAME.label.iloc[ORDER], "row index that is out of order"),
    "ids of another kind, shuffled": ("id,label\n" + column(*(f"7{k},{LABELS[k]}" for k in ORDER)), "out of order"),
    "series in two orders": ({"sample_id": FRAME.sample_id, "label": FRAME.label[::-1]}, "indexes differ"),
    "an id twice": (FRAME.assign(sample_id=[0, 1, 2, 2, 4, 5]), "has 2 twice"),
    "sample ids from 1": (FRAME.assign(sample_id=range(1, 7)), "subtract 1"),
    "val first": (FRAME[["label"]].assign(split=SPLITS[::-1]), "train rows for samples 4, 5"),
    "two unknown columns": ("a,b\n" + column(*(f"{k},{k}" for k in LABELS)), "Call the one that is meant label"),
    "names beside other numbers": ("kind,age\n" + column(*(f"{'abc'[k]},{2 - k}" for k in LABELS)), "kind, age"),
    "a first column that may be ids": (
        FRAME.rename(columns={"sample_id": "n"}).iloc[ORDER].reset_index(drop=True),
        "n that",
    ),
    "a bad id": ("id,label\n" + column(*(f"{k or 'n/a'},{LABELS[k]}" for k in ORDER)), "'n/a' among its ids"),
    "an empty cell": (FRAME.to_csv(index=False).replace("3,1,", "3,,"), "no label in row 4"),
    "names in another order": (FRAME.assign(class_name=[NAMES[k - 1] for k in LABELS]), "calls class 0 'Käfer'"),
}


@pytest.mark.parametrize("form", CLEAR_LABELS)
def test_clear_labels_are_read(form):
    assert read_labels(given(CLEAR_LABELS[form], "cp1252"), DATASET).tolist() == LABELS


@pytest.mark.parametrize("form", UNCLEAR_LABELS)
def test_unclear_labels_are_refused(form):
    source, message = UNCLEAR_LABELS[form]
    with pytest.raises(StoreError, match=message):
        read_labels(given(source), DATASET)


def test_numbers_are_names_where_they_can_be_nothing_else():
    def read(names, *cells):
        return read_labels(given(column(*cells)), Dataset("custom", 2, 1, 3, class_names=names)).tolist()

    assert read(("1", "10", "2"), 10, 2, 1) == [1, 2, 0]
    assert read(("1", "10", "2"), 0, 2, 1) == [0, 2, 1]
    assert read(("yes", "no", "y"), "y", "no", "yes") == [2, 1, 0]
    with pytest.raises(StoreError, match="could be the classes' names or their places"):
        read(("2", "0", "1"), 0, 1, 2)
    assert read(("2", "0", "1"), "class_name", 0, 1, 2) == [1, 2, 0]
    assert read(("2", "0", "1"), "label", 0, 1, 2) == [0, 1, 2]


CLASSES = pd.DataFrame({"label": range(3), "class_name": NAMES})
CLEAR_NAMES = {
    "a table": CLASSES[::-1].assign(count=[5, 6, 7]).to_csv(index=False),
    "other titles": CLASSES[::-1].set_axis(["ID", "Label"], axis=1).to_csv(index=False, sep=";"),
    "unknown titles": CLASSES[::-1].set_axis(["k", "animal"], axis=1).to_csv(index=False),
    "no header": CLASSES[::-1].to_csv(index=False, header=False),
    "names first": CLASSES[["class_name", "label"]][::-1].to_csv(index=False, header=False, sep="\t"),
    "numbered lines": column(*(f"{k}: {name}" for k, name in enumerate(NAMES))),
    "pandas' header": pd.Series(NAMES).to_csv(index=False),
    "pandas' header and index": pd.Series(NAMES).to_csv(),
    "a total": CLASSES.assign(count=[5, 6, 7]).to_csv(index=False) + ",Total,18\n",
    "a title": column("Our three classes", *NAMES),
    "a title and a header": column("Zoo,", "", "Class Name,", *(f'"{name}",' for name in NAMES)),
    "R": column('"","x"', *(f'"{k + 1}","{name}"' for k, name in enumerate(NAMES))),
    "bullets": column("names:", *(f"- {name}" for name in NAMES)),
    "the keys of a dict": dict.fromkeys(NAMES).keys(),
    "a comment": column("# in the order of the outputs", *NAMES),
    "a printed dict": str(dict(enumerate(NAMES))),
    "a config": json.dumps({"hidden_size": 8, "id2label": dict(enumerate(NAMES)), "architectures": ["a", "b"]}),
    "a frame": CLASSES[::-1],
    "a series": CLASSES.set_index("label").class_name[::-1],
    "a series of numbers": CLASSES.set_index("class_name").label[::-1],
}


@pytest.mark.parametrize("form", CLEAR_NAMES)
def test_clear_class_names_are_read(form):
    assert read_class_names(given(CLEAR_NAMES[form], "cp1252")).names == NAMES


@pytest.mark.parametrize(
    "names", ["class 0|class 1|class 2", "1 star|2 stars|3 stars", "0007|10²|NA|1.50", "x|y|target", "#|#tag|'tis|,|;"]
)
def test_class_names_stay_as_they_were_written(names):
    assert read_class_names(given(column(*names.split("|")))).names == tuple(names.split("|"))


def test_folders_named_by_numbers_keep_their_classes():
    names = sorted(map(str, range(12)))
    pairs = {name: number for number, name in enumerate(names)}
    for source in (pairs, json.dumps(pairs), dict(enumerate(names)), json.dumps(dict(enumerate(names)))):
        assert read_class_names(given(source)).names == tuple(names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,cat\n2,dog\n3,fox\n", "from 0"),
        ("id,name\n1,cat\n2,dog\n3,fox\n", "from 0"),
        ("label,name\n?,fox\n0,cat\n1,dog\n", "among its class numbers"),
        ("label,class_name\n0,\n1,\n2,\n", "no name for class 0"),
        ("label,class_name\n", "no rows"),
        ("label,name\n0,cat\n1,\n2,fox\n", "no name for class 1"),
        ("Zoo\n\ncat\ndog\nfox\n", "may be a title or a class"),
        ("animal\ncat\ndog\nfox\n", "'animal' may be a header"),
    ],
)
def test_unclear_class_names_are_refused(text, message):
    with pytest.raises(StoreError, match=message):
        create_store("s", 4, 2, LABELS, given(text))


def test_a_plain_list_with_a_class_that_no_sample_has_is_read_with_a_warning():
    Path("names.txt").write_text(column("cat", "dog", "fox", "owl"))
    with pytest.warns(StoreWarning, match="It is read as class 0"):
        assert "4 classes" in repr(create_store("s", 4, 2, LABELS, "names.txt"))


@pytest.mark.parametrize(
    ("file", "header"), [("names.txt", "Species"), ("names.txt", "Animal type"), ("animals.txt", "animal")]
)
def test_a_line_that_reads_as_a_header_is_no_class_unless_the_labels_say_so(file, header):
    Path(file).write_text(column(header, "cat", "dog"))
    with pytest.raises(StoreError, match=f"'{header}' may be a header"):
        create_store("s", 4, 2, class_names=file)
    assert "3 classes" in repr(create_store("s", 4, 2, LABELS, file))


@pytest.mark.parametrize(("file", "first"), [("names.csv", "tier"), ("names.txt", "Tier")])
def test_without_labels_a_first_line_that_may_be_a_header_is_warned_of(file, first):
    Path(file).write_text(column(first, "katze", "hund"))
    with pytest.warns(StoreWarning, match=f"'{first}' may be a header"):
        create_store("s", 4, 2, class_names=file)


@pytest.mark.parametrize("names", [NAMES, ("first class", "business class", "other")])
def test_a_plain_list_of_names_needs_no_labels(names):
    Path("names.txt").write_text(column(*names), "utf-8")
    assert "3 classes" in repr(create_store("s", 4, 2, class_names="names.txt"))


@pytest.mark.parametrize(
    "source",
    [
        "sequence_id,length\n-,tokens\n0,1\n1,1200\n2,2\nTotal,1203\nMean,401\n",
        "length\n(tokens)\n1\n1200\n2\nTotal: 1203\n",
        "file,length\nTotal,1203\na,1\nb,1200\nc,2\n",
        'Passages\nsequence_id,text,n_tokens\n2,"a,\n\nb",2\n0,# c,1\n1,d,1200\n',
        "Sequence ID;Length\r\n1;1.200\r\n2;2\r\n0;1\r\n",
        "0\n1\n1200\n2\n",
        pd.Series([2, 1, 1200], pd.Index([2, 0, 1], name="sequence_id")),
        {"lengths": np.array([1, 1200, 2]), "seed": 3},
    ],
)
def test_lengths_are_placed_by_their_sequences(source):
    assert read_sequence_lengths(given(source), 1201, 2).tolist() == [1, 1200, 2]


def annotations(source, encoding="utf-8"):
    columns = read_annotations(given(source, encoding), DATASET).columns
    return {name: values.to_pylist() for name, values in columns.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "word", ["Zürich", "crème", "£3", "10²", "1½", "0007", "a\u00a0b", "'tis", '5"', "#ff0000", "a\n\n# b\n---", "1,2"]
)
def test_text_stays_as_it_was_written(word, encoding):
    words = ["102", word, "103"]
    assert annotations(pd.DataFrame({"w": words, "sample_id": range(3)}).to_csv(index=False), encoding) == {"w": words}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["", "\r\n"])
def test_a_lone_letter_beyond_ascii_is_never_misread(encoding, end):
    signs = bytes(range(0xA1, 0x100)).decode("cp1252") + "€\u2019œŠ…"
    for word in ["café", "µg", "37°C", "größer", *(f"a{sign}" for sign in signs), *(f"{sign}b" for sign in signs)]:
        assert read_class_names(given(f"class_name\ncat\n{word}{end}", encoding)).names == ("cat", word)


@pytest.mark.parametrize(
    ("names", "encoding"),
    [("飛行機 自動車 とり トラック", "cp932"), ("비행기 자동차 고양이 트럭", "cp949"), ("飞机 汽车 猫 卡车", "gbk")],
)
def test_east_asian_windows_text_is_read(names, encoding):
    text = "\r\n".join(["class_name", *names.split()])
    assert read_class_names(given(text, encoding)).names == tuple(names.split())


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        ("кошка", "cp1251"),
        ("飛行機", "cp932"),
        ("고양이", "cp949"),
        ("飛機", "cp950"),
        ("飞机", "gb18030"),
        ("Łódź", "cp1250"),
        ("γάτα", "cp1253"),
        ("Zürich", "mac_roman"),
    ],
)
def test_another_code_page_is_never_misread_in_silence(word, encoding, caplog):
    text = f"sample_id,w\n0,{word}\n"
    assert annotations(text) == {"w": [word]}
    assert not caplog.text
    try:
        [read] = annotations(text, encoding)["w"]
        said = caplog.text
        assert "file.csv is read as " in said
        assert f", as in {read!r}" in said
    except StoreError as error:
        said = str(error)
    assert "save it as utf-8" in said.lower()


def test_a_symbol_far_into_a_file_counts():
    assert annotations(f"sample_id,w\n0,{'a ' * 200_000}b\n1,Zürich\n", "cp1252")["w"][1] == "Zürich"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("0;0,25;1.200|1;1,5;35", [1200, 35]),
        ("0;0,25;1.200|1;1,5;15.000", [1200, 15000]),
        ("0;a;1.200,5|1;b;-35", [1200.5, -35]),
        ("0;0.25;1,200|1;1.5;35", [1200, 35]),
        ("0;0.25;1.200|1;1.5;3.125", [1.2, 3.125]),
        ("0;a;1.200|1;b;35", ["1.200", "35"]),
        ('0,"0,25",1.200|1,"1,5",35', [1200, 35]),
        ("0,a,1.200|1,b,35", [1.2, 35]),
        ("0,a,2024-02-29|1,b,", [date(2024, 2, 29), None]),
        ("0,a,2023-02-29|1,b,2023-03-01", ["2023-02-29", "2023-03-01"]),
        ("0,a,01/02/2024|1,b,02/01/2024", ["01/02/2024", "02/01/2024"]),
    ],
)
def test_numbers_and_dates_are_read_as_the_file_writes_them(rows, expected):
    header = "sample_id;other;x" if ";" in rows else "sample_id,other,x"
    assert annotations(column(header, *rows.split("|")))["x"] == expected


def test_units_and_totals_are_skipped_and_named(caplog):
    rows = column("site;sample_id;weight", ";;kg", "north;4;1,5", "south;2;2", "Grand Total;6;3,5")
    assert annotations(rows) == {"site": ["south", "north"], "weight": [2, 1.5]}
    assert "Skipped the units ';;kg', the row 'Grand Total;6;3,5' in file.csv" in caplog.text


def test_a_total_that_is_data_stays():
    assert read_class_names(given("name,label\nnone,0\npartial,1\ntotal,2\n")).names[2] == "total"
    assert read_class_names(given("name,label\n7,0\n8,1\n9,2\nsum,3\n")).names[3] == "sum"
    assert annotations("w,sample_id\ntotal,5\nnone,1\ntotal,3\n") == {"w": ["none", "total", "total"]}
    assert annotations("w,sample_id\ngood,5\naverage,3\n") == {"w": ["average", "good"]}


def test_a_title_may_be_a_number():
    assert annotations("Visits, by id\nsample_id,2023,None\n1,5,a\n0,7,b\n") == {"2023": [7, 5], "None": ["b", "a"]}


def test_annotations_keyed_by_sample_number_are_placed():
    assert annotations(json.dumps({"site": {"5": "south", "2": "north"}})) == {"site": ["north", "south"]}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('sample_id,note\n0,"open\n1,b\n', "quote that is not closed"),
        ("sample_id,note\n,a\n1,b\n2,c\n", "an empty cell among its ids"),
        ("sample_id,note\n0,a,b\n1,c\n2,d\n", "a row of 3 cells"),
        ({"sample_id": FRAME.sample_id, "file": FRAME.file[::-1]}, "indexes differ"),
        (json.dumps({"id": {"0": 4, "1": 2}, "site": {"0": "a", "1": "b"}}), "no sample_id"),
    ],
)
def test_annotations_that_could_land_on_other_samples_are_refused(source, message):
    with pytest.raises(StoreError, match=message):
        annotations(source)
