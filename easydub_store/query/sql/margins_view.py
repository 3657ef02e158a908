"""`margins` as a union of branches that hold their keys as constants, which DuckDB groups up to seven times faster.

Every branch adds to every query's planning, so they go to the splits with the most rows. Where a split has too many
ensembles, each method gets a branch, and where it has too many methods, they share one.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import duckdb

from easydub_store.query.sql.pruning import splits_of
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey

_MOST_BRANCHES = {"train": 16, "retain": 16, "forget": 1, "val": 4}
_TYPES = {"method": "VARCHAR", "forget_set": "INTEGER", "epoch": "INTEGER", "split": "VARCHAR"}


def margins_view(catalog: Catalog, rows: str) -> str:
    """`rows` names the plain table. A raw tree gets just that, since its ensembles are not known until listed."""
    keys = [] if catalog.is_raw_tree else catalog.ensembles()
    branches = []
    for split, most in _MOST_BRANCHES.items():
        holders = [key for key in keys if split in splits_of(catalog, key)]
        for prefix, members in _groups(holders, most).items():
            tested = dict(zip(EnsembleKey._fields, prefix, strict=False), split=split)
            branches.append(_branch(rows, tested, _shared(members) | tested))
    return " UNION ALL ".join(branches) or f"FROM {rows}"


def _groups(keys: Sequence[EnsembleKey], most: int) -> dict[tuple[Any, ...], list[EnsembleKey]]:
    """The keys by whole key, or by method, or all together: the first of those that gives few enough groups."""
    for length in (len(EnsembleKey._fields), 1, 0):
        groups = defaultdict(list)
        for key in keys:
            groups[key[:length]].append(key)
        if len(groups) <= most:
            break
    return groups


def _shared(keys: Sequence[EnsembleKey]) -> dict[str, Any]:
    columns = zip(EnsembleKey._fields, zip(*keys, strict=True), strict=True)
    return {name: values[0] for name, values in columns if len(set(values)) == 1}


def _branch(rows: str, tested: dict[str, Any], constant: dict[str, Any]) -> str:
    # A view cannot take parameters, so DuckDB's own quoting keeps a method's name text.
    quoted = {name: duckdb.ConstantExpression(value) for name, value in constant.items()}
    columns = [f"{value}::{_TYPES[name]} AS {name}" for name, value in quoted.items()]
    tests = [f"{name} IS NULL" if value is None else f"{name} = {quoted[name]}" for name, value in tested.items()]
    return f"SELECT * REPLACE ({', '.join(columns)}) FROM {rows} WHERE {' AND '.join(tests)}"
