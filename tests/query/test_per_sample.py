import json

import duckdb
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from token_store import token_store, whole_sequences

from easydub_store import StoreError, open_store
from easydub_store.storage.result_files import write_batches

READERS = {
    "out.parquet": lambda file: pq.read_table(file).to_pylist(),
    "out": lambda file: pq.read_table(file).to_pylist(),
    "out/": lambda folder: pq.read_table(folder).to_pylist(),
    "out.CSV": lambda file: pyarrow.csv.read_csv(file).to_pylist(),
    "out.csv.gz": lambda file: pyarrow.csv.read_csv(file).to_pylist(),
    "out.tsv": lambda file: pa.table(duckdb.read_csv(str(file), sep="\t")).to_pylist(),
    "out.json": lambda file: json.loads(file.read_text()),
    "out.jsonl": lambda file: [json.loads(line) for line in file.read_text().splitlines()],
    "out.arrow": lambda file: pa.ipc.open_file(file).read_all().to_pylist(),
}


@pytest.mark.parametrize("name", READERS)
def test_a_file_holds_the_scores_in_the_format_that_its_name_says(run, mini_path, tmp_path, name):
    run("klom", mini_path, "--per-sample", f"{tmp_path}/{name}")
    assert READERS[name](tmp_path / name) == open_store(mini_path).klom().per_sample.to_pylist()
    assert [file.name for file in tmp_path.iterdir()] == [name.rstrip("/")]


def test_a_name_that_promises_another_format_is_refused(run, mini_path, tmp_path):
    assert "End it in .parquet, .csv" in run.error("klom", mini_path, "--per-sample", tmp_path / "out.npy")
    with pytest.raises(StoreError, match="already holds"):
        open_store(mini_path).klom().write_per_sample(f"{mini_path}/")
    assert not list(tmp_path.iterdir())


def test_text_in_a_csv_is_not_a_formula(path, tmp_path):
    store = token_store(path, [5] * 20, whole_sequences(0)).store
    store.annotate({"sample_id": [0, 1], "note": ["=1+1", 'a,"b"']})
    store.klom(split="forget", by="note", n_oracles="all").write_per_sample(tmp_path / "out.csv")
    assert pyarrow.csv.read_csv(tmp_path / "out.csv")["note"].to_pylist()[:2] == ["'=1+1", 'a,"b"']


@pytest.mark.parametrize(("name", "expected"), [("none.json", "[]\n"), ("none.jsonl", "")])
def test_json_of_no_rows_is_valid(tmp_path, name, expected):
    write_batches(tmp_path / name, pa.schema({"klom": "float64"}), [])
    assert (tmp_path / name).read_text() == expected
