"""Table macros, each a thin SQL wrapper over a function that returns one ensemble's rows as a list.

DuckDB applies filters on the wrapper's own columns first, so the function runs only for what is asked.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store import arrow
from easydub_store.analysis.runner import run_jobs
from easydub_store.analysis.scores import FLAGGED, KLOM, klom_job
from easydub_store.analysis.selection import Counts, choose_ensembles, pair_up
from easydub_store.errors import check_choice
from easydub_store.metrics.klom import VARIANTS, warn_of_flagged
from easydub_store.sql.pruning import SPLIT_NAMES, split_codes
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey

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
    function: Callable[..., Iterable[list[pa.Array]]]
    parameters: list[str]
    fields: dict[str, str]

    @property
    def name(self) -> str:
        return self.signature.partition("(")[0]

    @property
    def return_type(self) -> str:
        return f"STRUCT({', '.join(f'{name} {kind}' for name, kind in self.fields.items())})[]"

    def call(self, catalog: Catalog, *arguments: pa.ChunkedArray) -> pa.Array:
        fields = [pa.field(name, _TYPES[kind]) for name, kind in self.fields.items()]
        parts, ends = [pa.nulls(0, pa.struct(fields))], [0]
        for values in zip(*(argument.to_pylist() for argument in arguments), strict=True):
            found = [pa.StructArray.from_arrays(columns, fields=fields) for columns in self.function(catalog, *values)]
            parts += found
            ends.append(ends[-1] + sum(map(len, found)))
        return pa.ListArray.from_arrays(arrow.from_list(ends, pa.int32()), pa.concat_arrays(parts))


def _klom_rows(
    catalog: Catalog, method: Any, forget_set: Any, split: str, n_models: Any, n_oracles: Any, origin: Any, variant: Any
) -> Iterable[list[pa.Array]]:
    check_choice("variant", variant, VARIANTS)
    catalog.find(method, catalog.check_forget_set(forget_set))
    sample_ids = catalog.sample_ids(split, forget_set)
    ensembles = choose_ensembles(catalog, method, forget_set) if len(sample_ids) else []
    pairs = pair_up(catalog, ensembles, Counts(n_models, n_oracles, origin), hints=False)
    sheet = run_jobs(catalog, [klom_job(pair, (split,), variant) for pair in pairs])
    for job, pair in enumerate(pairs):
        warn_of_flagged(int(sheet.get(job, split, FLAGGED).sum()))
        epoch = arrow.repeat(pair.unlearned.key.epoch, pa.int32(), len(sample_ids))
        yield [epoch, arrow.from_numpy(sample_ids), arrow.from_numpy(sheet.get(job, split, KLOM))]


def _margin_rows(
    catalog: Catalog, method: str, forget_set: int | None, epoch: int | None, wanted: list[int | None] | None
) -> Iterable[list[pa.Array]]:
    key = EnsembleKey(method, forget_set, epoch)
    known = range(catalog.dataset.n_samples)
    sample_ids = np.array(sorted({value for value in wanted or [] if value is not None and value in known}), np.int64)
    model_ids = catalog.model_ids(key)
    yield [
        arrow.from_numpy(model_ids.astype(np.int32).repeat(len(sample_ids))),
        arrow.from_codes(np.tile(split_codes(catalog, forget_set)[sample_ids], len(model_ids)), SPLIT_NAMES),
        arrow.from_numpy(np.tile(sample_ids, len(model_ids))),
        arrow.from_numpy(catalog.read(key, "margins", model_ids, sample_ids)),
    ]


MACROS = [
    Macro(
        "klom_of(method, forget_set, n_models := NULL, n_oracles := NULL, origin := NULL, variant := 'easydub')",
        """SELECT method::VARCHAR AS method, forget_set::INTEGER AS forget_set,
                  _row.epoch, _split AS split, _row.sample_id, _row.klom
           FROM (SELECT _split,
                        unnest({function}(method::VARCHAR, forget_set::INTEGER, _split, n_models::INTEGER,
                                          n_oracles::INTEGER, origin::VARCHAR, variant::VARCHAR)) AS _row
                 FROM (VALUES ('retain'), ('forget'), ('val')) AS _splits(_split))""",
        _klom_rows,
        ["VARCHAR", "INTEGER", "VARCHAR", "INTEGER", "INTEGER", "VARCHAR", "VARCHAR"],
        {"epoch": "INTEGER", "sample_id": "BIGINT", "klom": "DOUBLE"},
    ),
    Macro(
        "margins_of(sample_ids)",
        """SELECT _method AS method, _forget_set AS forget_set, _epoch AS epoch,
                  unnest({function}(_method, _forget_set, _epoch, sample_ids::BIGINT[]), recursive := true)
           FROM (SELECT method AS _method, forget_set AS _forget_set, epoch AS _epoch FROM _easydub_keys)""",
        _margin_rows,
        ["VARCHAR", "INTEGER", "INTEGER", "BIGINT[]"],
        {"model_id": "INTEGER", "split": "VARCHAR", "sample_id": "BIGINT", "margin": "FLOAT"},
    ),
]
