"""The lazy tables beside DuckDB on our own Parquet export of the same store."""

import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np
from harness import COMMAND, Report, arguments, run_process, time_call

from easydub_store import build_store

ONE = "method = 'oracle' AND forget_set = 2"
GROUP_BY = "SELECT method, forget_set, split, avg(margin) FROM margins GROUP BY ALL ORDER BY ALL"
JOIN = "SELECT sample_id, avg(margin) FROM {} GROUP BY ALL ORDER BY ALL"
QUERIES = [
    ("GROUP BY ensemble, over all margins", GROUP_BY.replace(" split,", ""), 1, 5),
    ("GROUP BY ensemble and split", GROUP_BY, 1, 3),
    ("one value", f"SELECT margin FROM margins WHERE {ONE} AND model_id = 77 AND sample_id = 31337", 2, 21),
    ("one sample of every ensemble", "SELECT avg(margin) FROM margins WHERE sample_id = 31337", 2, 5),
    ("one sample of one ensemble", f"SELECT avg(margin) FROM margins WHERE {ONE} AND sample_id = 31337", 2, 21),
    ("one model", f"SELECT avg(margin) FROM margins WHERE {ONE} AND model_id = 77", 2, 21),
    ("the forget-set join", JOIN.format(f"margins JOIN forget_sets USING (forget_set, sample_id) WHERE {ONE}"), 3, 9),
    (
        "the same for pretrain",
        JOIN.format("margins JOIN forget_sets f USING (sample_id) WHERE method = 'pretrain' AND f.forget_set = 2"),
        3,
        9,
    ),
]
MACRO = JOIN.format(f"margins_of((SELECT list(sample_id) FROM forget_sets WHERE forget_set = 2)) WHERE {ONE}")


def main() -> None:
    tree, report = arguments(__doc__).tree, Report()
    with tempfile.TemporaryDirectory() as folder:
        path, export = Path(folder, "full.store"), Path(folder, "parquet")
        store = build_store(tree, path)
        store.export(export)
        bare = duckdb.connect()
        bare.execute("SET enable_progress_bar = false")
        bare.read_parquet(f"{export}/margins/**/*.parquet", hive_partitioning=True).create_view("margins")
        bare.read_parquet(f"{export}/forget_sets.parquet").create_view("forget_sets")

        def compare(name: str, ours: str, theirs: str, most: float, repeats: int) -> None:
            calls = [lambda: store.sql(ours).fetchall(), lambda: bare.sql(theirs).fetchall()]
            if not np.allclose(*([row[-1] for row in call()] for call in calls)):
                sys.exit(f"The two sides disagree on {name}.")
            report.slowdown(f"{name}, time against Parquet", *(time_call(call, repeats) for call in calls), most)

        for name, query, most, repeats in QUERIES:
            compare(name, query, query, most, repeats)
        compare("the forget-set join by `margins_of`", MACRO, QUERIES[6][1], 3, 9)
        by_sql = time_call(lambda: store.sql("FROM klom").to_arrow_table(), 9)
        report.slowdown("all of `klom`, time against `Store.klom`", by_sql, time_call(store.klom, 9), 1.5)
        report.row("GROUP BY, peak memory", run_process([*COMMAND, "sql", path, GROUP_BY]).megabytes, " MB", most=1000)
    report.exit()


if __name__ == "__main__":
    main()
