"""A query reads and holds only what it touches."""

import tracemalloc

import duckdb
import numpy as np
import pandas as pd
import pytest
import zarr

from easydub_store import create_store, open_store

needs_duckdb_2 = pytest.mark.skipif(duckdb.__version__ < "2", reason="DuckDB 1 tells a scan less, and asks it less")


CHECKS = 8  # bytes after each chunk
ENSEMBLE = "method = 'oracle' AND forget_set = 2"


@pytest.mark.parametrize(
    ("query", "n_rows", "most_bytes"),
    [
        (f"FROM margins WHERE {ENSEMBLE} AND sample_id = 31337", 200, 1_000_000),
        ("FROM margins WHERE ensemble_id = 'oracle/2/23' AND sample_id = 7", 200, 1_000_000),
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
        ("SELECT margin FROM margins LIMIT 5", 5, 1_500_000),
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


@needs_duckdb_2
@pytest.mark.parametrize(
    "query",
    [
        f"FROM margins JOIN picked USING (sample_id) WHERE {ENSEMBLE}",
        f"FROM picked AS p LEFT JOIN (FROM margins WHERE {ENSEMBLE}) AS m ON m.sample_id = p.sample_id",
        f"FROM margins AS m, picked AS p WHERE p.sample_id = m.sample_id AND {ENSEMBLE}",
        f"FROM margins WHERE {ENSEMBLE} AND sample_id IN (SELECT sample_id FROM picked)",
        f"FROM margins WHERE {ENSEMBLE} AND sample_id IN ( from picked)",
        "FROM margins JOIN (FROM ensembles WHERE forget_set = 2) USING (ensemble_id) JOIN picked USING (sample_id)",
        f"CREATE TEMPORARY TABLE t AS FROM margins JOIN picked USING (sample_id) WHERE {ENSEMBLE}",
    ],
)
def test_a_join_reads_about_what_a_list_of_its_values_does(full_path, counter, query):
    picked = pd.DataFrame({"sample_id": [3, 17]})  # noqa: F841
    open_store(counter.url(full_path)).sql(f"FROM margins WHERE {ENSEMBLE} AND sample_id IN (3, 17)").fetchall()
    by_list = counter.n_bytes("segments")
    store = open_store(counter.url(full_path), cache=False)
    rows = store.sql(query)
    assert len((store.sql("FROM t") if query.startswith("CREATE") else rows).fetchall()) == 400
    assert counter.n_bytes("segments") == 2 * by_list


def test_a_join_builds_its_hash_table_on_the_small_side(full_path):
    store = open_store(full_path)
    store.sql("SET memory_limit = '60MB'; SET temp_directory = ''; SET threads = 2")
    query = f"SELECT count(margin) FROM forget_sets f JOIN (FROM margins WHERE {ENSEMBLE}) USING (sample_id)"
    query += " WHERE f.forget_set = 3"
    assert store.sql(query).fetchall() == [(200_000,)]


@pytest.fixture(scope="module")
def long_path(tmp_path_factory):
    """Synthetic margins on 1,200 sequences of 500 tokens."""
    path, random = tmp_path_factory.mktemp("long") / "store", np.random.default_rng(0)
    store = create_store(path, 550_000, 50_000, sequence_lengths=[500] * 1200)
    store.add_forget_set(np.arange(10_000, 11_000))
    usual = random.normal(0, 3, 600_000).astype(np.float32)
    for method in ("oracle", "npo"):
        store.add(usual + random.standard_normal((4, 600_000), np.float32), method, 1)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked", "n_rows"),
    [
        ({"query": "FROM tokens_of('npo', 1) WHERE sequence_id = 700"}, 500),
        ({"query": "FROM tokens_of('npo', 1) WHERE sequence_id IN (700, 701)"}, 1000),
        ({"query": "FROM klom WHERE sample_id BETWEEN 350000 AND 350499"}, 500),
        pytest.param(
            {"query": "FROM klom JOIN samples USING (sample_id) WHERE sequence_id = 700"}, 500, marks=needs_duckdb_2
        ),
        ({"named": "sequence_tokens", "parameters": {"method": "npo", "forget_set": 1, "sequence_id": 700}}, 500),
    ],
)
def test_a_sequence_is_scored_from_its_own_chunks_alone(long_path, counter, asked, n_rows):
    assert len(open_store(counter.url(long_path)).sql(**asked).fetchall()) == n_rows
    height, width = zarr.open_array(next(long_path.glob("segments/*/*/margins"))).chunks
    n_chunks = 2 * -(-4 // height) * len({350_000 // width, (350_000 + n_rows - 1) // width})
    assert counter.n_bytes("segments") == n_chunks * (4 * height * width + CHECKS)


@pytest.mark.slow
def test_the_worst_forgotten_sequences_come_from_the_forget_sets_copy(long_path, counter):
    store = open_store(counter.url(long_path))
    assert len(store.sql(named="worst_sequences", parameters={"method": "npo", "forget_set": 1}).fetchall()) == 2
    assert counter.n_bytes("segments") == 2 * (4 * 4 * 1000 + CHECKS)


def test_two_billion_samples_are_never_listed(path):
    last = 2_000_000_000 - 1
    store = create_store(path, last - 9, 10, sequence_lengths=[1_000_000] * 1999 + [999_990, 10])
    store.add_forget_set([last - 10, 7, 1_500_000_000])
    expected = {
        f"SELECT split, sequence_id, position FROM samples WHERE sample_id = {last}": [("val", 2000, 9)],
        "SELECT min(sample_id), count(*) FROM samples WHERE sequence_id = 1700": [(1_700_000_000, 1_000_000)],
        "SELECT sample_id FROM samples LIMIT 2": [(0,), (1,)],
        "SELECT sample_id FROM forget_sets ORDER BY position": [(last - 10,), (7,), (1_500_000_000,)],
    }
    tracemalloc.start()
    try:
        assert {query: store.sql(query).fetchall() for query in expected} == expected
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()
