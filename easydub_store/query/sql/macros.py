"""The table macros, and the one that gives margins."""

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store.query.sql.macro import Function, Lists, Macro
from easydub_store.query.sql.pruning import splits_of
from easydub_store.query.sql.score_macros import score_macro
from easydub_store.query.sql.scorers import AUDIT_SCORES, KLOM_SCORES
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey


def _margin_lists(catalog: Catalog, n_oracles: object, *arguments: pa.ChunkedArray) -> list[Lists]:
    calls = zip(*(argument.to_pylist() for argument in arguments), strict=True)
    return [_margins(catalog, EnsembleKey(*key), sample_ids or []) for *key, sample_ids in calls]


def _margins(catalog: Catalog, key: EnsembleKey, listed: list[int | None]) -> Lists:
    asked = np.unique(np.array([value for value in listed if value is not None], np.int64))
    splits = splits_of(catalog, key)
    is_in_split = np.array([catalog.runs(split, key.forget_set).has(asked) for split in splits])
    is_held = is_in_split.any(axis=0)
    sample_ids, model_ids = asked[is_held], catalog.model_ids(key)
    columns = {
        "model_id": arrow.from_numpy(model_ids.astype(np.int32).repeat(len(sample_ids))),
        "split": arrow.from_codes(np.tile(is_in_split.argmax(axis=0)[is_held], len(model_ids)), splits),
        "sample_id": arrow.from_numpy(np.tile(sample_ids, len(model_ids))),
        "margin": arrow.from_numpy(catalog.read(key, "margins", model_ids, sample_ids)),
    }
    return Lists([len(model_ids) * len(sample_ids)], columns)


_MARGINS = Function(
    "_easydub_margins_of",
    ("VARCHAR", "INTEGER", "INTEGER", "BIGINT[]"),
    {"model_id": "INTEGER", "split": "VARCHAR", "sample_id": "BIGINT", "margin": "FLOAT"},
    _margin_lists,
)

MACROS = [
    score_macro("klom_of", KLOM_SCORES, variant="'easydub'"),
    score_macro("audit_of", AUDIT_SCORES),
    Macro(
        "margins_of(sample_ids)",
        f"""SELECT _method AS method, _forget_set AS forget_set, _epoch AS epoch,
                   unnest({_MARGINS.name}(_method, _forget_set, _epoch, sample_ids::BIGINT[]), recursive := true)
            FROM (SELECT method AS _method, forget_set AS _forget_set, epoch AS _epoch FROM _easydub_keys)""",
        (_MARGINS,),
    ),
    score_macro("tokens_of", KLOM_SCORES, by_sequence=True, variant="'easydub'"),
]
