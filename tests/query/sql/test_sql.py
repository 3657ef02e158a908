import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from project import COMMAND
from reference import plain_klom
from trees import SyntheticTree

from easydub_store import StoreError, build_store, open_store
from easydub_store.query.sql import margins_view
from easydub_store.query.sql import value_tables as values

needs_duckdb_2 = pytest.mark.skipif(duckdb.__version__ < "2", reason="DuckDB 1 tells a scan less, and asks it less")

KEYS = "method VARCHAR, forget_set INTEGER, epoch INTEGER, model_id INTEGER, split VARCHAR, sample_id BIGINT"


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A store in several segments, and a plain DuckDB database filled from the same arrays without our code."""
    root = tmp_path_factory.mktemp("sql")
    tree = SyntheticTree(root / "tree", n_models=28, n_train=1100, n_val=40, sizes=(5, 30), n_classes=3)
    build_store(tree.root, root / "store", n_models=2, forget_set=1)
    store = build_store(tree.root, root / "store", logits=True)
    frames, scores = [], []
    for z, margins in tree.margins.items():
        split = np.full(tree.n_samples, "retain" if z else "train", object)
        split[tree.n_train :] = "val"
        split[tree.forget.get(z, [])] = "forget"
        model, sample = np.indices(margins.shape).reshape(2, -1)
        keys = {"method": "oracle" if z else "pretrain", "forget_set": z, "epoch": 7}
        cells = {"model_id": model, "split": split[sample], "sample_id": sample, "margin": margins.ravel()}
        frames.append(pd.DataFrame(keys | cells | {"logits": list(tree.logits[z].reshape(-1, 3))}))
        if z:
            cells = {"split": split, "sample_id": range(len(split)), "klom": plain_klom(tree.margins[None], margins)}
            scores.append(pd.DataFrame(keys | {"method": "pretrain"} | cells))
    native = duckdb.connect()
    native.register("cells", pa.table(pd.concat(frames, ignore_index=True)))
    native.register("scores", pa.table(pd.concat(scores, ignore_index=True)))
    native.register("sets", pd.DataFrame([(z, i) for z, ids in tree.forget.items() for i in ids], columns=["z", "i"]))
    native.execute(f"""
        CREATE TABLE margins ({KEYS}, margin FLOAT); INSERT INTO margins SELECT * EXCLUDE logits FROM cells;
        CREATE TABLE logits ({KEYS}, logits FLOAT[3]); INSERT INTO logits SELECT * EXCLUDE margin FROM cells;
        CREATE TABLE klom AS FROM scores;
        CREATE TABLE forget_sets AS SELECT z AS forget_set, i AS sample_id FROM sets""")
    return store, native, tree


@pytest.fixture(scope="module")
def connections(twins):
    """The store as it is, as stores of many ensembles and of many methods are, and without DuckDB's private hook."""
    found = [twins[0]]
    for most, has_hook in [(1, True), (0, True), (16, False)]:
        found.append(duckdb.connect())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(margins_view, "_MOST_BRANCHES", dict.fromkeys(["train", "retain", "forget", "val"], most))
            if not has_hook:
                patch.setitem(sys.modules, "easydub_store.query.sql.source", None)
            twins[0].register(found[-1])
    return found


CONSTANTS = {
    "method": ["'oracle'", "'pretrain'", "'p'", "'is_null(epoch, sample_id'"],
    "forget_set": ["1", "2", "3"],
    "epoch": ["7", "8"],
    "split": ["'retain'", "'forget'", "'val'", "'train'"],
    "sample_id": ["-1", "0", "17", "569", "570", "1099", "1100", "1139", "5000", "17.5"],
    "model_id": ["0", "1", "2", "14", "15", "27", "28"],
    "margin": ["0::FLOAT", "-4.5::FLOAT", "2", "'nan'::FLOAT", "'inf'::FLOAT"],
    "klom": ["1.234567", "3.456789", "'nan'::DOUBLE"],
}
COLUMNS = {
    "margins": ["method", "forget_set", "epoch", "model_id", "split", "sample_id", "margin"],
    "logits": ["method", "forget_set", "epoch", "model_id", "split", "sample_id", "logits"],
    "klom": ["method", "forget_set", "epoch", "split", "sample_id", "klom"],
}


def predicates(table):
    def comparisons(name):
        value, column = st.sampled_from(CONSTANTS[name]), st.just(f"t.{name}")
        return st.one_of(
            st.builds("{} {} {}".format, column, st.sampled_from(["=", "=", "<>", "<", "<=", ">", ">="]), value),
            st.builds("{} BETWEEN {} AND {}".format, column, value, value),
            st.builds(
                "{} {} ({})".format,
                column,
                st.sampled_from(["IN", "NOT IN"]),
                st.lists(value, min_size=1).map(", ".join),
            ),
            st.builds("{} IS {} NULL".format, column, st.sampled_from(["", "NOT"])),
        )

    leaves = st.sampled_from([name for name in COLUMNS[table] if name in CONSTANTS]).flatmap(comparisons)
    joiners = st.sampled_from(["AND", "AND", "OR", "AND NOT", "OR NOT"])
    return st.recursive(leaves, lambda inner: st.builds("({}) {} ({})".format, inner, joiners, inner), max_leaves=5)


@st.composite
def queries(draw):
    table = draw(st.sampled_from(list(COLUMNS)))
    names = draw(st.lists(st.sampled_from(COLUMNS[table]), min_size=1, unique=True))
    columns = ", ".join("round(t.klom, 6) + 0" if name == "klom" else f"t.{name}" for name in names)
    join = draw(
        st.sampled_from(
            [
                "",
                "",
                "JOIN forget_sets USING (forget_set, sample_id)",
                "SEMI JOIN forget_sets USING (sample_id)",
                "JOIN (FROM margins WHERE model_id = 3 AND forget_set = 1 AND sample_id < 600) USING (sample_id)",
            ]
        )
    )
    order = draw(st.sampled_from(["", " ORDER BY ALL LIMIT 7", " ORDER BY ALL DESC LIMIT 100 OFFSET 3"]))
    return f"SELECT {columns} FROM {table} t {join} WHERE {draw(predicates(table))}{order}"


@pytest.mark.slow
@settings(max_examples=300, report_multiple_bugs=False)
@given(queries(), st.sampled_from([500_000, 9000]), st.integers(0, 3))
def test_lazy_tables_give_the_rows_of_native_ones(twins, connections, query, block, number):
    _, native, _ = twins
    digest = f"SELECT count(*), sum(hash(row(*COLUMNS(*)))) FROM ({query})"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "_LOCAL_BLOCK_VALUES", block)
        patch.setattr(values, "_SMALL_SCAN", block // 5)
        assert connections[number].sql(digest).fetchall() == native.sql(digest).fetchall()


def test_column_types_are_those_of_the_design(twins):
    store, native, _ = twins
    for table in ("margins", "logits"):
        assert store.sql(f"FROM {table}").description == native.sql(f"FROM {table}").description


def test_a_table_is_scanned_twice_and_from_several_threads(twins):
    store, native, _ = twins
    query = "SELECT count(*), max(a.margin - b.margin) FROM margins a JOIN margins b USING (model_id, sample_id)"
    query += " WHERE model_id = ?"
    relation = store.sql(query, [0])
    assert relation.fetchall() == relation.fetchall() == native.sql(query, params=[0]).fetchall()
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda model: store.sql(query, [model]).fetchall(), range(24)))
    assert found == [native.sql(query, params=[model]).fetchall() for model in range(24)]


def test_macros_agree_with_the_tables(twins):
    store, native, tree = twins
    ids = "(SELECT list(sample_id) FROM forget_sets WHERE forget_set = 2)"
    expected = native.sql(f"FROM margins WHERE sample_id IN (SELECT unnest({ids})) ORDER BY ALL")
    assert store.sql(f"FROM margins_of({ids}) ORDER BY ALL").fetchall() == expected.fetchall()
    assert (
        store.sql("FROM margins_of([-1, NULL, 99999])").fetchall()
        == store.sql("FROM margins_of(NULL)").fetchall()
        == []
    )
    default = store.sql("FROM klom_of('pretrain', 2) ORDER BY ALL")
    assert default.fetchall() == store.sql("FROM klom WHERE forget_set = 2 ORDER BY ALL").fetchall()
    assert default.columns == COLUMNS["klom"]
    query = "SELECT klom FROM klom_of(?, ?, n_models := ?, variant := ?) ORDER BY sample_id"
    found = store.sql(query, ["pretrain", 1, 9, "bench"]).fetchnumpy()["klom"]
    np.testing.assert_allclose(found, plain_klom(tree.margins[None][:9], tree.margins[1][:9], "bench"), atol=1e-9)


def test_klom_uses_pretrains_own_forget_files_however_it_is_asked(tree, path):
    for model in range(6):
        tree.edit("pretrain/forget_2", model, lambda values: values + 0.4)
    store = build_store(tree.root, path)
    expected = store.klom(forget_set=2).per_sample.to_pandas().set_index("sample_id").klom
    for condition in ("true", "split = 'forget'", f"sample_id IN ({tree.forget[2][0]}, 61)"):
        found = store.sql(f"FROM klom WHERE forget_set = 2 AND {condition}").df()
        np.testing.assert_array_equal(found.klom, expected[found.sample_id])


@pytest.mark.filterwarnings("ignore::easydub_store.StoreWarning")
def test_odd_floats_compare_as_in_any_duckdb_table(tree, path):
    tree.edit("pretrain/val", 0, lambda values: np.r_[np.float32([-0.0, np.inf]), values[2:]])
    store = build_store(tree.root, path)
    query = "SELECT abs(margin) FROM margins WHERE method = 'pretrain' AND model_id = 0 AND sample_id IN (60, 61)"
    passing = {"> 100": [np.inf], "<= 'nan'": [0, np.inf], "> 'nan'": [], "IN (0, 7, 'nan'::FLOAT)": [0]}
    for condition, expected in passing.items():
        assert store.sql(f"{query} AND margin {condition} ORDER BY 1").fetchall() == [(value,) for value in expected]


def test_the_small_tables(twins):
    store, _, tree = twins
    assert (
        store.sql("SELECT label FROM samples ORDER BY sample_id").fetchnumpy()["label"].tolist() == tree.labels.tolist()
    )
    assert store.sql("SELECT list(sample_id ORDER BY position) FROM forget_sets WHERE forget_set = 2").fetchall() == [
        (tree.forget[2].tolist(),)
    ]
    assert store.sql("SELECT count(*), any_value(origin) FROM models").fetchall() == [(84, "ingested")]
    assert store.sql("SELECT n_models, n_forget FROM ensembles WHERE forget_set = 2").fetchall() == [(28, 30)]


ENSEMBLE = "method = 'oracle' AND forget_set = 2"


@pytest.mark.parametrize(
    ("query", "n_rows", "most_bytes"),
    [
        (f"FROM margins WHERE {ENSEMBLE} AND sample_id = 31337", 200, 1_000_000),
        (f"FROM margins WHERE {ENSEMBLE} AND model_id = 77", 60_000, 8_000_000),
        (f"FROM margins WHERE {ENSEMBLE} AND model_id IN (3, 9) AND (sample_id = 5 OR sample_id > 59997)", 6, 250_000),
        (f"FROM margins WHERE {ENSEMBLE} AND split = 'forget'", 20_000, 150_000),
        pytest.param(
            "FROM margins WHERE (forget_set = 1 AND sample_id = 5) OR (forget_set = 2 AND sample_id = 9000)",
            400,
            3_300_000,
            marks=needs_duckdb_2,
        ),
        ("FROM margins LIMIT 5", 5, 1_500_000),
        ("SELECT count(*) FROM margins", 1, 50_000),
        ("SELECT count(*) FROM klom", 1, 50_000),
        ("FROM klom WHERE forget_set = 2 AND sample_id = 31337", 1, 1_700_000),
        ("FROM klom WHERE forget_set = 2 AND split = 'forget'", 100, 220_000),
        ("FROM klom_of('pretrain', 2, n_models := 100) WHERE split = 'forget'", 100, 140_000),
        (
            f"FROM margins_of((SELECT list(sample_id) FROM forget_sets WHERE forget_set = 2)) WHERE {ENSEMBLE}",
            20_000,
            150_000,
        ),
        (f"FROM margins_of([5, 6]) WHERE {ENSEMBLE}", 400, 1_000_000),
        ("SELECT max(klom) FROM klom", 1, 535_000_000),
    ],
)
def test_a_query_reads_only_what_it_touches(full_path, counter, query, n_rows, most_bytes):
    assert len(open_store(counter.url(full_path)).sql(query).fetchall()) == n_rows
    assert 0 < counter.n_bytes() < most_bytes


def test_a_join_builds_its_hash_table_on_the_small_side(full_path):
    store = open_store(full_path)
    store.sql("SET memory_limit = '60MB'; SET temp_directory = ''; SET threads = 2")
    query = f"SELECT count(margin) FROM forget_sets f JOIN (FROM margins WHERE {ENSEMBLE}) USING (sample_id)"
    query += " WHERE f.forget_set = 3"
    assert store.sql(query).fetchall() == [(200_000,)]


def test_users_join_their_own_files_and_frames_and_copy_out(store, tree, tmp_path):
    (tmp_path / "mine.csv").write_text("sample_id,note\n3,odd\n")
    pl.DataFrame({"sample_id": [3]}).write_parquet(tmp_path / "mine.parquet")
    frame = pd.DataFrame({"sample_id": [3]})
    for source in (f"'{tmp_path}/mine.csv'", f"'{tmp_path}/mine.parquet'", "frame"):
        query = f"SELECT margin FROM margins JOIN {source} USING (sample_id) WHERE forget_set = 1 ORDER BY model_id"
        np.testing.assert_array_equal(store.sql(query).fetchnumpy()["margin"], tree.margins[1][:, frame.sample_id[0]])
    store.sql(f"COPY (FROM klom) TO '{tmp_path}/out.parquet'")
    assert len(pd.read_parquet(tmp_path / "out.parquet")) == 150


def test_tables_go_on_a_users_own_connection(store, methods_path):
    connection = duckdb.connect()
    for registered, n_samples in ((store, 75), (open_store(methods_path), 1250)):
        registered.register(connection)
        assert connection.sql(
            "SELECT count(klom) FROM klom_of('pretrain', 1) JOIN samples USING (sample_id)"
        ).fetchall() == [(n_samples,)]


def test_parameters_are_bound_and_no_extension_is_fetched(run, store, path):
    text = "x'; DROP VIEW margins; --"
    assert run.rows(
        "sql",
        path,
        "SELECT $a AS a, $b + 1 AS b, $c AS c",
        "--param",
        f"a={text}",
        "--param",
        "b=2",
        "--param",
        "c=007",
    ) == [{"a": text, "b": 3, "c": "007"}]
    assert run.rows("sql", path, "SELECT ? AS a", "--param", "1=0.5") == [{"a": 0.5}]
    assert "--param z=VALUE" in run.error("sql", path, "SELECT $z")
    assert "never installed" in run.error("sql", path, "SELECT 1; INSTALL './local.duckdb_extension'")
    names = "current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
    assert store.sql(f"SELECT {names}").fetchall() == [(False, False)]


def test_a_query_comes_from_a_file_or_standard_input(run, store, path, tmp_path):
    script = "-- é\r\nCREATE TABLE t AS FROM samples;\r\nSELECT count(*) AS n FROM t;\r\n"
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / "q.sql").write_bytes(script.encode(encoding))
        assert run.rows("sql", path, tmp_path / "q.sql") == [{"n": 75}]
    assert run("sql", path, "--format", "csv", stdin=script).stdout == "n\n75\n"
    assert "nowhere.sql does not exist" in run.error("sql", path, "nowhere.sql")


@pytest.mark.slow
def test_long_results_stream_whole_and_the_table_says_where_it_stops(run, methods_path):
    query = "FROM margins WHERE method = 'pretrain'"
    assert len(json.loads(run("sql", methods_path, query, "--format", "json").stdout)) == 125_000
    assert run("sql", methods_path, query, "--format", "csv").stdout.count("\n") == 125_001
    assert "first 1,000 rows" in run("sql", methods_path, query).stderr
    assert run.rows("sql", methods_path, "FROM margins WHERE false") == []


def test_a_typo_gets_duckdbs_message_and_the_tables(run, store, path):
    message = run.error("sql", path, "FROM margin")
    assert "Table with name margin does not exist" in message
    assert "forget_sets(forget_set, position, sample_id, description)" in message
    with pytest.raises(StoreError, match=r"(?s)margn.*Tables:"):
        store.sql("SELECT margn FROM margins")
    assert run.error("sql", path, "FROM klom_of('scrub', 1)").endswith("Its methods are: pretrain, oracle.\n")


@pytest.mark.parametrize(
    "query", ["SELECT sum(margin) FROM margins", "SELECT sum(klom) FROM klom", "FROM margins_of([1])"]
)
@pytest.mark.parametrize("output_format", ["table", "csv"])
def test_a_damaged_chunk_fails_the_query_and_is_named(run, store, path, query, output_format):
    shard = next(path.glob("segments/*/margins/c.0.0"))
    shard.write_bytes(b"\1\2\3" + shard.read_bytes()[3:])
    result = run.run("sql", path, query, "--format", output_format)
    assert result.exit_code == 1
    assert f"Error: {shard} is damaged: chunk 0" in result.stderr
    assert "Traceback" not in result.stderr
    with pytest.raises(duckdb.Error, match="chunk 0"):
        store.sql(query).fetchall()


ENDLESS = "SELECT sum(a.margin * b.margin) FROM margins a, margins b;"


@pytest.mark.slow
def test_ctrl_c_stops_a_long_query(methods_path):
    command = [*COMMAND, "sql", methods_path, f"SELECT 'started'; {ENDLESS}", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(30) == 130
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_the_prompt_lists_tables_survives_errors_and_remembers(methods_path):
    def converse(*turns):
        ours, theirs = pty.openpty()
        with subprocess.Popen(
            [*COMMAND, "sql", methods_path],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm"},
        ) as process:
            try:
                for typed, awaited in turns:
                    process.send_signal(signal.SIGINT) if typed is None else os.write(ours, typed.encode())
                    seen = ""
                    while awaited not in seen or (awaited != "4242" and "sql> " not in seen.partition(awaited)[2]):
                        assert select.select([ours], [], [], 30)[0], seen
                        seen += os.read(ours, 4096).decode(errors="replace")
                os.write(ours, b"\x04")
                assert process.wait(30) == 0
            finally:
                process.kill()

    converse(
        ("", "margins(method"),
        ("FROM nothing;\n", "does not exist"),
        (f"SELECT 4241 + 1; {ENDLESS}\n", "4242"),
        (None, "Interrupted"),
        ("SELECT count(*)\nFROM margins;\n", "875000"),
        ("SELECT 111 * 7;\n", "777"),
    )
    converse(("", "Tables"), ("\x1b[A\n", "777"))
