"""Table macros, each a thin SQL wrapper over a function that returns one ensemble's rows as a list.

DuckDB applies filters on the wrapper's own columns first, so the function runs only for what is asked.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.errors import StoreError
from easydub_store.metrics.klom import warn_of_flagged
from easydub_store.query.audit import jobs_of
from easydub_store.query.engine.runner import run_jobs
from easydub_store.query.measures import PER_SAMPLE_NAMES
from easydub_store.query.pairs import Pair, choose_pairs
from easydub_store.query.request import Request
from easydub_store.query.scores import FLAGGED, KLOM, klom_job
from easydub_store.query.sql.pruning import SPLIT_NAMES, split_codes
from easydub_store.query.sql.rows import scores_column
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import key_of

_TYPES = {
    "VARCHAR": pa.string(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
}


class Macro(NamedTuple):
    signature: str
    body: str  # {function} stands for the function's name
    function: Callable[[Catalog, dict[str, Any]], Iterable[list[pa.Array]]]
    parameters: dict[str, str]  # the function's, with their types
    fields: dict[str, str]

    @property
    def name(self) -> str:
        return self.signature.partition("(")[0]

    @property
    def return_type(self) -> str:
        return f"STRUCT({', '.join(f'{name} {kind}' for name, kind in self.fields.items())})[]"

    def call(self, catalog: Catalog, n_oracles: Any, *arguments: pa.ChunkedArray) -> pa.Array:
        fields = [pa.field(name, _TYPES[kind]) for name, kind in self.fields.items()]
        parts, ends = [pa.nulls(0, pa.struct(fields))], [0]
        for values in zip(*(argument.to_pylist() for argument in arguments), strict=True):
            given = dict(zip(self.parameters, values, strict=True))
            given["n_oracles"] = n_oracles if given.get("n_oracles") is None else _count(given["n_oracles"])
            found = [pa.StructArray.from_arrays(columns, fields=fields) for columns in self.function(catalog, given)]
            parts += found
            ends.append(ends[-1] + sum(map(len, found)))
        return pa.ListArray.from_arrays(arrow.from_list(ends, pa.int32()), pa.concat_arrays(parts))


def _count(text: str) -> int | str:
    """A count arrives as text, since it may be 'all'."""
    return int(whole[1]) if (whole := re.fullmatch(r"(-?\d+)(\.0*)?", text)) else text


def _pairs(catalog: Catalog, request: Request) -> list[Pair]:
    if not request.methods or not request.forget_sets:
        raise StoreError("The method and the forget set cannot be NULL. Give one of each.")
    catalog.find(request.methods[0], request.forget_sets[0])
    return [pair for pair in choose_pairs(catalog, request) if request.splits[0] in catalog.splits(pair.unlearned.key)]


def _keys(catalog: Catalog, pair: Pair, split: str) -> list[pa.Array]:
    sample_ids = catalog.sample_ids(split, pair.forget_set)
    return [arrow.repeat(pair.unlearned.key.epoch, pa.int32(), len(sample_ids)), arrow.from_numpy(sample_ids)]


def _klom_rows(catalog: Catalog, given: dict[str, Any]) -> Iterable[list[pa.Array]]:
    request, split = Request.of(given), given["split"]
    pairs = _pairs(catalog, request)
    sheet = run_jobs(catalog, [klom_job(pair, (split,), request.variant) for pair in pairs])
    for job, pair in enumerate(pairs):
        warn_of_flagged(int(sheet.get(job, split, FLAGGED).sum()))
        yield [*_keys(catalog, pair, split), arrow.from_numpy(sheet.get(job, split, KLOM))]


def _audit_rows(catalog: Catalog, given: dict[str, Any]) -> Iterable[list[pa.Array]]:
    request, split = Request.of(given), given["split"]
    for pair in _pairs(catalog, request):
        found, keys = list(jobs_of(catalog, pair, (split,), request)), _keys(catalog, pair, split)
        sheet = run_jobs(catalog, [job for _, job in found])
        values = {
            name: scores_column(sheet.get(job, split, row))
            for job, (measure, _) in enumerate(found)
            for row, name in enumerate(measure.columns)
        }
        yield [*keys, *(values.get(name, pa.nulls(len(keys[0]), pa.float64())) for name in PER_SAMPLE_NAMES)]


def _margin_rows(catalog: Catalog, given: dict[str, Any]) -> Iterable[list[pa.Array]]:
    key = key_of(given)
    asked = np.array([value for value in given["sample_ids"] or [] if value is not None], np.int64)
    sample_ids = np.intersect1d(asked, catalog.held_sample_ids(key))
    model_ids = catalog.model_ids(key)
    yield [
        arrow.from_numpy(model_ids.astype(np.int32).repeat(len(sample_ids))),
        arrow.from_codes(np.tile(split_codes(catalog, key.forget_set)[sample_ids], len(model_ids)), SPLIT_NAMES),
        arrow.from_numpy(np.tile(sample_ids, len(model_ids))),
        arrow.from_numpy(catalog.read(key, "margins", model_ids, sample_ids)),
    ]


def _per_sample_macro(name: str, function: Any, values: Iterable[str], **more: str) -> Macro:
    """Scores of one method on one forget set, a split at a time. `more` are text parameters with their defaults."""
    options = {"n_models": "INTEGER", "n_oracles": "VARCHAR", "origin": "VARCHAR"} | dict.fromkeys(more, "VARCHAR")
    defaults = ", ".join(f"{option} := {more.get(option, 'NULL')}" for option in options)
    arguments = ", ".join(f"{option}::{kind}" for option, kind in options.items())
    return Macro(
        f"{name}(method, forget_set, {defaults})",
        f"""SELECT method::VARCHAR AS method, forget_set::INTEGER AS forget_set, _row.epoch, _split AS split,
                   _row.sample_id, {", ".join(f"_row.{value}" for value in values)}
            FROM (SELECT _split, unnest({{function}}(method::VARCHAR, forget_set::INTEGER, _split, {arguments})) AS _row
                  FROM (VALUES ('retain'), ('forget'), ('val')) AS _splits(_split))""",
        function,
        {"method": "VARCHAR", "forget_set": "INTEGER", "split": "VARCHAR", **options},
        {"epoch": "INTEGER", "sample_id": "BIGINT"} | dict.fromkeys(values, "DOUBLE"),
    )


MACROS = [
    _per_sample_macro("klom_of", _klom_rows, ["klom"], variant="'easydub'"),
    _per_sample_macro("audit_of", _audit_rows, PER_SAMPLE_NAMES),
    Macro(
        "margins_of(sample_ids)",
        """SELECT _method AS method, _forget_set AS forget_set, _epoch AS epoch,
                  unnest({function}(_method, _forget_set, _epoch, sample_ids::BIGINT[]), recursive := true)
           FROM (SELECT method AS _method, forget_set AS _forget_set, epoch AS _epoch FROM _easydub_keys)""",
        _margin_rows,
        {"method": "VARCHAR", "forget_set": "INTEGER", "epoch": "INTEGER", "sample_ids": "BIGINT[]"},
        {"model_id": "INTEGER", "split": "VARCHAR", "sample_id": "BIGINT", "margin": "FLOAT"},
    ),
]
