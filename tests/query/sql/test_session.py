"""SQL from Python: beside the user's own data, in other processes, and when things go wrong."""

import copyreg
import gc
import multiprocessing
import weakref

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

from easydub_store import StoreError, StoreWarning, create_store, open_store
from easydub_store._base.messages import DamageError
from easydub_store.query.sql import session
from easydub_store.store import session_of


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
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for registered, n_samples in ((store, 75), (open_store(methods_path), 1250)):
        registered.register(connection)
        assert connection.sql(
            "SELECT count(klom) FROM klom_of('pretrain', 1) JOIN samples USING (sample_id)"
        ).fetchall() == [(n_samples,)]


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
    shard = next(path.glob("segments/*/*/margins/c.0.0"))
    shard.write_bytes(b"\1\2\3" + shard.read_bytes()[3:])
    result = run.run("sql", path, query, "--format", output_format)
    assert result.exit_code == 1
    assert f"Error: {shard} is damaged: chunk 0" in result.stderr
    assert "Traceback" not in result.stderr
    with pytest.raises(duckdb.Error, match="chunk 0") as raised:
        store.sql(query).fetchall()
    assert "Traceback" not in str(raised.value)
    with pytest.raises(StoreError, match=r"^\S+ is damaged: chunk 0"):
        store.sql(f"CREATE TABLE t AS {query}")


def test_an_error_keeps_no_traceback_once_dask_is_imported(store, path, monkeypatch):
    with_traceback = pytest.importorskip("tblib.pickling_support").pickle_exception
    monkeypatch.setitem(copyreg.dispatch_table, DamageError, with_traceback)  # as importing Dask does
    shard = next(path.glob("segments/*/*/margins/c.0.0"))
    shard.write_bytes(b"\1\2\3" + shard.read_bytes()[3:])
    with pytest.raises(duckdb.Error, match="chunk 0") as raised:
        store.sql("SELECT sum(margin) FROM margins").fetchall()
    assert "Traceback" not in str(raised.value)


def test_a_data_frame_may_have_any_name(store):
    text = parsed = statements = found = pd.DataFrame({"sample_id": [3]})  # noqa: F841 (DuckDB reads them)
    assert store.sql("SELECT count(*) FROM text, parsed, statements, found").fetchall() == [(1,)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_queries_the_store_that_its_parent_has_queried(store, tree):
    query = "SELECT max(margin) FROM margins WHERE forget_set = 1"
    expected = [(tree.margins[1].max(),)]
    assert store.sql(query).fetchall() == expected
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=lambda: answers.put(store.sql(query).fetchall()), daemon=True)
    child.start()
    assert answers.get(timeout=60) == store.sql(query).fetchall() == expected
    child.join()


def test_a_half_made_store_answers_or_says_what_it_lacks(run, path):
    store = create_store(path, 20, 5)
    assert store.sql("SELECT count(*), count(label) FROM samples").fetchall() == [(25, 0)]
    for table in ("forget_sets", "ensembles", "models", "margins_of([1])"):
        assert store.sql(f"FROM {table}").fetchall() == []
    for table in ("margins", "logits", "klom", "gaussian_kl", "klom_summary", "ranking"):
        with pytest.warns(StoreWarning, match="needs a forget set"):
            assert store.sql(f"FROM {table}").fetchall() == []
    assert "needs pretrain models" in run.error("sql", path, "--named", "hardest_samples")
    store.add_forget_set([1, 2])
    store.add(np.random.default_rng(0).normal(size=(3, 25)), "pretrain")
    assert "needs oracles for forget set 1" in run("sql", path, "--named", "leaderboard").stderr
    assert "no oracles for forget set 1" in run.error("sql", path, "FROM klom_of('pretrain', 1)")
    assert "no oracles for forget set 1" in run.error("sql", path, "--named", "most_moved", "--param", "forget_set=1")


def test_a_database_lasts_as_long_as_its_store_or_a_relation_and_no_longer(store, path):
    opened = open_store(path)
    relation = opened.sql("SELECT count(klom) FROM klom_of('pretrain', 1) JOIN samples USING (sample_id)")
    schema = weakref.ref(session_of(opened).schema)
    del opened
    gc.collect()
    assert relation.fetchall() == [(75,)]
    del relation
    gc.collect()
    assert schema() is None or duckdb.__version__ < "2"


@pytest.mark.parametrize(
    "query",
    ["CREATE TABLE t AS FROM klom_of('scrub', 1)", "COPY (FROM klom_of('scrub', 1)) TO '{}/out.parquet'"],
)
def test_our_error_is_raised_as_it_is_wherever_we_run_the_query(store, tmp_path, query):
    with pytest.raises(StoreError, match=r"^\S+ has no method 'scrub'. Its methods are: pretrain, oracle.$"):
        store.sql(query.format(tmp_path))


def test_a_query_is_never_blamed_for_an_earlier_ones_failure(store):
    with pytest.raises(duckdb.Error, match="no method 'scrub'"):
        store.sql("FROM klom_of('scrub', 1)").fetchall()
    with pytest.raises(StoreError, match="margn"):
        store.sql("SELECT margn FROM margins")


def without_filters(stream):
    return lambda source, columns, filters: stream(source, columns, ())


def with_columns_in_another_order(stream):
    return lambda source, columns, filters: stream(source, columns and columns[::-1], filters)


def with_another_signature(stream):
    return lambda source: stream(source, None, ())


@pytest.mark.parametrize("change", [None, without_filters, with_columns_in_another_order, with_another_signature])
def test_a_change_in_duckdbs_private_hook_changes_no_answer(store, tree, monkeypatch, change):
    pytest.importorskip("duckdb._sources")
    from easydub_store.query.sql.hook import Source

    if change:
        monkeypatch.setattr(Source, "stream", change(Source.stream))
    assert session.private_hook_works(duckdb.connect()) is (change is None)
    query = "SELECT margin, model_id FROM margins WHERE forget_set = 1 AND sample_id = 3 ORDER BY model_id"
    assert store.sql(query).fetchall() == [(margin, k) for k, margin in enumerate(tree.margins[1][:, 3])]
