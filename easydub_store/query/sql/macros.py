"""Table macros, each a thin SQL wrapper over functions that return lists of rows.

DuckDB applies filters on the wrapper's own columns first, so a function runs only for what is asked. In a macro of
scores, one function cuts a split into ranges and another scores them. DuckDB hands a function 2,048 calls at a time,
so that bounds the rows in memory, and a filter on a range's split, epoch or sequence keeps the rest from being read.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints, joined_ranges
from easydub_store._base.messages import StoreError, warn
from easydub_store.metrics.klom import warn_of_flagged
from easydub_store.query.batches import key_columns, schema_of, to_batch
from easydub_store.query.engine.tasks import run_on_samples
from easydub_store.query.evaluation import Measure, job_for
from easydub_store.query.pairs import Pair, all_pretrain, choose_pairs, pair_up, splits_held
from easydub_store.query.passages import MEMORY_MEASURE, memory_job, passage
from easydub_store.query.registry import AUDITED, KLOM_MEASURE
from easydub_store.query.request import Request
from easydub_store.query.scores import FLAGGED
from easydub_store.query.sql.scan import split_names
from easydub_store.query.table.columns import TableRequest
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.settings import as_held

_RANGE = 512  # samples
# An underscore keeps these from hiding the columns that a user passes as a macro's arguments.
_RANGES = pa.schema({"_epoch": "int32", "_id": "string", "_sequence_id": "int64", "_first": "int64", "_count": "int64"})

Grid = dict[str, Any]  # columns, as `to_batch` takes them
Grids = Iterator[Grid]


class Function(NamedTuple):
    """A function for DuckDB, which takes its arguments as one struct and gives a list of rows."""

    name: str
    parameters: str  # as SQL declares them
    schema: pa.Schema
    grids: Callable[..., Grids]  # takes the catalog, the store's default request, and one call's arguments

    @property
    def return_type(self) -> str:
        return f"STRUCT({', '.join(f'{field.name} {field.type}' for field in self.schema)})[]"

    def unnested(self, arguments: str) -> str:
        """Return the SQL that calls it and spreads its rows."""
        return f"unnest({self.name}(row({arguments})::STRUCT({self.parameters})), recursive := true)"

    def call(self, catalog: Catalog, default: Request, calls: pa.ChunkedArray) -> pa.Array:
        """Return a list of rows for each call."""
        found = [self._rows(self.grids(catalog, default, *call.values())) for call in calls.to_pylist()]
        return _as_lists(pa.concat_tables(found), [len(rows) for rows in found])

    def _rows(self, grids: Iterable[Grid]) -> pa.Table:
        return pa.Table.from_batches([to_batch(self.schema, grid) for grid in grids], self.schema)


class _RangeFunction(Function):
    """A function that scores ranges. Calls that differ only in the last two arguments, start and length, are joined."""

    def call(self, catalog: Catalog, default: Request, calls: pa.ChunkedArray) -> pa.Array:
        *others, firsts, counts = calls.flatten()
        firsts, counts = arrow.to_numpy(firsts), arrow.to_numpy(counts)
        grids: list[Grid] = []
        start = 0
        for arguments, group in groupby(zip(*(column.to_pylist() for column in others), strict=True)):
            these = slice(start, start + len(list(group)))
            grids += self.grids(catalog, default, *arguments, joined_ranges(firsts[these], counts[these]))
            start = these.stop
        warn_of_flagged(sum(grid.get("n_flagged", 0) for grid in grids))
        return _as_lists(self._rows(grids), counts)


class Macro(NamedTuple):
    signature: str
    body: str
    functions: tuple[Function, ...]


def _as_lists(rows: pa.Table, lengths: Sequence[int] | Ints) -> pa.Array:
    structs = pa.StructArray.from_arrays([column.combine_chunks() for column in rows.columns], rows.column_names)
    return pa.ListArray.from_arrays(arrow.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)), structs)


class _Scoring(NamedTuple):
    """A macro of per-sample measures of one method. With `by_sequence`, no range straddles two sequences."""

    measures: list[Measure]
    by_sequence: bool = False

    @property
    def columns(self) -> list[str]:
        return [column for measure in self.measures for column in measure.columns]

    def macro(self, name: str) -> Macro:
        options = "n_models := NULL, n_oracles := NULL, origin := NULL"
        variant = "'easydub'"
        if KLOM_MEASURE in self.measures:
            options += f", variant := {variant}"
            variant = "variant"
        ranges = Function(f"_easydub_ranges_{name}", "asked VARCHAR, split VARCHAR", _RANGES, self._ranges)
        parameters = f"{ranges.parameters}, epoch INTEGER, start BIGINT, length BIGINT"
        schema = schema_of(*(["position"] if self.by_sequence else []), "sample_id", *self.columns)
        scores = _RangeFunction(f"_easydub_{name}", parameters, schema, self._scores)
        body = f"""
            SELECT method::VARCHAR AS method, forget_set::INTEGER AS forget_set, _epoch AS epoch, _split AS split,
                   {"_sequence_id AS sequence_id," if self.by_sequence else ""}
                   {scores.unnested("_asked, _split, _epoch, _first, _count")}, _id AS ensemble_id
            FROM (SELECT _asked, _split, {ranges.unnested("_asked, _split")}
                  FROM (SELECT _split, json_array(method::VARCHAR, forget_set::INTEGER, n_models::INTEGER,
                                                  n_oracles::VARCHAR, origin::VARCHAR, {variant}::VARCHAR) AS _asked
                        FROM (VALUES ('retain'), ('forget'), ('val')) AS _splits(_split)))"""
        return Macro(f"{name}(method, forget_set, {options})", body, (ranges, scores))

    def _ranges(self, catalog: Catalog, default: Request, asked: str, split: str) -> Grids:
        """Cut the positions of a split's samples into ranges, once for each epoch."""
        _, pairs = _chosen(catalog, default, asked)
        runs = catalog.runs(split, pairs[0].forget_set)
        edges = runs.counts_below(catalog.samples.offsets) if self.by_sequence else np.array([0, len(runs)])
        n_ranges = -(-np.diff(edges) // _RANGE)
        sequence_ids = np.repeat(np.arange(len(n_ranges)), n_ranges)
        firsts = edges[sequence_ids] + _RANGE * joined_ranges(0, n_ranges)
        counts = np.minimum(edges[sequence_ids + 1] - firsts, _RANGE)
        for pair in pairs:
            if split in catalog.splits(pair.unlearned.key):
                named = {"_epoch": pair.key.epoch, "_id": key_columns(pair.key)["ensemble_id"]}
                yield named | {"_sequence_id": sequence_ids, "_first": firsts, "_count": counts}

    def _scores(self, catalog: Catalog, default: Request, asked: str, split: str, epoch: int, places: Ints) -> Grids:
        """Score the samples at some places in a split. A measure that the models do not allow is null."""
        request, pairs = _chosen(catalog, default, asked)
        [pair] = [pair for pair in pairs if pair.key.epoch == epoch]
        if split == "forget" and not self.by_sequence:  # in the set's own order, as every other result has it
            sample_ids = catalog.forget_indices(pair.forget_set)[places]
        else:
            sample_ids = catalog.runs(split, pair.forget_set).take(places)
        columns: Grid = dict.fromkeys(self.columns) | {"sample_id": sample_ids}
        if self.by_sequence:
            columns["position"] = catalog.samples.column("position", sample_ids)
        planned = [(each, job) for each in self.measures if (job := job_for(catalog, each, pair, (split,), request))]
        results = run_on_samples(catalog, [job for _, job in planned], split, sample_ids)
        for (measure, _), values in zip(planned, results, strict=True):
            columns |= zip(measure.columns, values, strict=False)
            if measure is KLOM_MEASURE:
                columns["n_flagged"] = int(np.count_nonzero(values[FLAGGED]))
        if self.measures == [KLOM_MEASURE] and not planned:
            warn(f"klom is null for {pair.key}: it needs more than one model against one oracle.")
        yield columns


def _chosen(catalog: Catalog, default: Request, asked: str) -> tuple[Request, list[Pair]]:
    """Return what a macro's arguments, given as JSON, ask for."""
    method, forget_set, n_models, n_oracles, origin, variant = json.loads(asked)
    if whole := re.fullmatch(r"(-?\d+)(\.0*)?", n_oracles or ""):  # it arrives as text, since it may be 'all'
        n_oracles = int(whole[1])
    method = _one_method(catalog, method, forget_set)
    request = Request(n_oracles=default.n_oracles, variant=variant)
    request = request.select(method, forget_set, n_models=n_models, n_oracles=n_oracles, origin=origin)
    return request, choose_pairs(catalog, request)


def _one_method(catalog: Catalog, method: str | None, forget_set: int | None) -> str:
    """Return the name under which the store has a method. A family or a glob is refused."""
    if method is None or forget_set is None:
        raise StoreError("The method and the forget set cannot be NULL. Give one of each.")
    return catalog.find(as_held(method, catalog.methods()), forget_set).method


def _margins(catalog: Catalog, default: Request, method: str, forget_set: int, epoch: int, listed: Any) -> Grids:
    """Yield an ensemble's margins on those of the listed samples that it has."""
    key = EnsembleKey(method, forget_set, epoch)
    asked = np.unique(np.array([value for value in listed or () if value is not None], np.int64))
    splits = split_names(catalog, key)
    is_in_split = np.array([catalog.runs(split, forget_set).has(asked) for split in splits])
    is_held = is_in_split.any(axis=0)
    sample_ids = asked[is_held]
    model_ids = catalog.model_ids(key)
    yield {
        "model_id": model_ids[:, None],
        "split": arrow.from_codes(np.tile(is_in_split.argmax(axis=0)[is_held], len(model_ids)), splits),
        "sample_id": sample_ids,
        "margin": catalog.read(key, "margins", model_ids, sample_ids),
    }


def _memory(catalog: Catalog, default: Request, method: str | None, forget_set: int | None) -> Grids:
    """Yield each forget sample's memory, at every epoch, from the models that `table` uses."""
    from easydub_store.query.table.judge import memory_left_in

    method = _one_method(catalog, method, forget_set)
    request = TableRequest(n_oracles=default.n_oracles).select(method, forget_set, "forget")
    pairs = choose_pairs(catalog, request)
    pairs = list(compress(pairs, splits_held(catalog, pairs, request)))
    if (pretrain := all_pretrain(catalog)) is None:
        raise catalog.lacks("pretrain models, whose memory is the measure of a method's")
    _, oracles, number = pairs[0]
    sides = [pretrain, *(pair.unlearned for pair in pairs)]
    jobs = [memory_job(Pair(side, oracles, number)) for side in sides]
    sample_ids = catalog.forget_indices(number)
    untouched, *memories = run_on_samples(catalog, jobs, "forget", sample_ids)
    # Dividing by the set's mean, and not by each sample's own, makes the mean of these the table's figure.
    scale = untouched.mean() if memory_left_in(catalog, Pair(pretrain, oracles, number), request) else np.nan
    for pair, memory in zip(pairs, memories, strict=True):
        figures = {"memory": memory, "pretrain_memory": untouched, "memory_left": memory / scale}
        yield key_columns(pair.key) | {"split": "forget", "sample_id": sample_ids} | figures


def _passage(catalog: Catalog, default: Request, method: str, forget_set: int, number: int, epoch: int) -> Grids:
    """Yield a sequence's text, plain and shaded. Both are null unless the store has texts and that sequence."""
    if catalog.dataset.has_texts and number in range(catalog.dataset.n_sequences):
        key = catalog.find(_one_method(catalog, method, forget_set), forget_set, epoch)
        found = passage(catalog, pair_up(catalog, [(key, forget_set)], default)[0], number)
        yield {"text": found.text, "shaded": found.shaded}
    else:
        yield {"text": None, "shaded": None}


_MARGINS = Function(
    "_easydub_margins_of",
    "method VARCHAR, forget_set INTEGER, epoch INTEGER, sample_ids BIGINT[]",
    schema_of("model_id", "split", "sample_id", "margin"),
    _margins,
)
_MEMORY = Function(
    "_easydub_memory_of",
    "method VARCHAR, forget_set INTEGER",
    schema_of("epoch", "split", "sample_id", "memory", "pretrain_memory", "memory_left", "ensemble_id"),
    _memory,
)
_PASSAGE = Function(
    "_easydub_passage_of",
    "method VARCHAR, forget_set INTEGER, sequence_id BIGINT, epoch INTEGER",
    schema_of("text", "shaded"),
    _passage,
)

MACROS = [
    _Scoring([KLOM_MEASURE]).macro("klom_of"),
    _Scoring([entry for entry in AUDITED if isinstance(entry, Measure)]).macro("audit_of"),
    Macro(
        "margins_of(sample_ids)",
        f"""SELECT _method AS method, _forget_set AS forget_set, _epoch AS epoch,
                   {_MARGINS.unnested("_method, _forget_set, _epoch, sample_ids")}, ensemble_id
            FROM (SELECT method AS _method, forget_set AS _forget_set, epoch AS _epoch, ensemble_id
                  FROM _easydub_ensembles)""",
        (_MARGINS,),
    ),
    _Scoring([KLOM_MEASURE, MEMORY_MEASURE], by_sequence=True).macro("tokens_of"),
    Macro(
        "memory_of(method, forget_set)",
        f"""SELECT method::VARCHAR AS method, forget_set::INTEGER AS forget_set,
                   {_MEMORY.unnested("method, forget_set")}""",
        (_MEMORY,),
    ),
    Macro(
        "passage_of(method, forget_set, sequence_id, at_epoch := NULL)",
        f"SELECT {_PASSAGE.unnested('method, forget_set, sequence_id, at_epoch')}",
        (_PASSAGE,),
    ),
]
