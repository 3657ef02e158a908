"""Macros that score one method on one forget set.

One function cuts a split into pieces, and another scores them. DuckDB hands a function 2,048 calls at a time, so that
bounds the rows in memory, and a filter on the pieces' split, epoch or sequence keeps the rest from being read.
"""

import json
import re
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store._base.errors import StoreError
from easydub_store.metrics.klom import warn_of_flagged
from easydub_store.query.pairs import Pair, choose_pairs
from easydub_store.query.request import Request
from easydub_store.query.sql.macro import Function, Lists, Macro
from easydub_store.query.sql.rows import scores_column
from easydub_store.query.sql.scorers import Kind, count_flagged, score_some
from easydub_store.storage.catalog import Catalog

_PIECE = 512  # samples
_PIECE_FIELDS = {"_epoch": "INTEGER", "_sequence_id": "BIGINT", "_first": "BIGINT", "_count": "INTEGER"}

Count = int | str | None


def score_macro(name: str, kind: Kind, by_sequence: bool = False, **more: str) -> Macro:
    """`more` are text parameters with their defaults."""
    options = {"n_models": "INTEGER", "n_oracles": "VARCHAR", "origin": "VARCHAR"} | dict.fromkeys(more, "VARCHAR")
    defaults = ", ".join(f"{option} := {more.get(option, 'NULL')}" for option in options)
    types = {"method": "VARCHAR", "forget_set": "INTEGER", **options}
    asked = ", ".join(f"'{argument}': {argument}::{types[argument]}" for argument in types)
    scoring = _Scoring(kind, by_sequence)
    fields = dict.fromkeys(scoring.keys, "BIGINT") | dict.fromkeys(kind.columns, "DOUBLE")
    pieces = Function(f"_easydub_pieces_{name}", ("VARCHAR", "VARCHAR"), _PIECE_FIELDS, scoring.pieces)
    scores = Function(
        f"_easydub_{name}", ("VARCHAR", "VARCHAR", "INTEGER", "BIGINT", "INTEGER"), fields, scoring.scores
    )
    body = f"""
        SELECT method::VARCHAR AS method, forget_set::INTEGER AS forget_set, _epoch AS epoch, _split AS split,
               {"_sequence_id AS sequence_id," if by_sequence else ""} {", ".join(f"_row.{field}" for field in fields)}
        FROM (SELECT _epoch, _split, _sequence_id, unnest({scores.name}(_asked, _split, _epoch, _first, _count)) AS _row
              FROM (SELECT _asked, _split, unnest({pieces.name}(_asked, _split), recursive := true)
                    FROM (SELECT to_json({{{asked}}})::VARCHAR AS _asked, _split
                          FROM (VALUES ('retain'), ('forget'), ('val')) AS _splits(_split))))"""
    return Macro(f"{name}(method, forget_set, {defaults})", body, (pieces, scores))


class _Scoring(NamedTuple):
    """A piece is a stretch of places in its split's samples. With `by_sequence`, none straddles two sequences."""

    kind: Kind
    by_sequence: bool

    @property
    def keys(self) -> tuple[str, ...]:
        return ("position", "sample_id") if self.by_sequence else ("sample_id",)

    def pieces(self, catalog: Catalog, n_oracles: Count, *arguments: pa.ChunkedArray) -> list[Lists]:
        texts, splits = (argument.to_pylist() for argument in arguments)
        pairs = {}
        for text in dict.fromkeys(texts):
            request, pairs[text] = _chosen(catalog, n_oracles, text)
            self.kind.advise(catalog, pairs[text], request)
        return [self._pieces(catalog, pairs[text], split) for text, split in zip(texts, splits, strict=True)]

    def _pieces(self, catalog: Catalog, pairs: list[Pair], split: str) -> Lists:
        runs = catalog.runs(split, pairs[0].forget_set)
        edges = runs.counts_below(catalog.samples.offsets) if self.by_sequence else np.array([0, len(runs)])
        n_pieces = -(-np.diff(edges) // _PIECE)
        sequence_ids = np.repeat(np.arange(len(n_pieces)), n_pieces)
        firsts = edges[sequence_ids] + _PIECE * _counting(n_pieces)
        counts = np.minimum(edges[sequence_ids + 1] - firsts, _PIECE).astype(np.int32)
        epochs = [pair.key.epoch for pair in pairs if split in catalog.splits(pair.unlearned.key)]
        columns = {"_sequence_id": sequence_ids, "_first": firsts, "_count": counts}
        arrays = {name: arrow.from_numpy(np.tile(column, len(epochs))) for name, column in columns.items()}
        which = arrow.from_numpy(np.arange(len(epochs)).repeat(len(firsts)))
        return Lists([len(which)], arrays | {"_epoch": arrow.from_list(epochs, pa.int32()).take(which)})

    def scores(self, catalog: Catalog, n_oracles: Count, *arguments: pa.ChunkedArray) -> list[Lists]:
        keys = zip(*(argument.to_pylist() for argument in arguments[:3]), strict=True)
        firsts, counts = map(arrow.to_numpy, arguments[3:])
        found, start, n_flagged = [], 0, 0
        for (text, split, epoch), calls in groupby(keys):
            these = slice(start, start + len(list(calls)))
            start = these.stop
            request, pairs = _chosen(catalog, n_oracles, text)
            [pair] = [pair for pair in pairs if pair.key.epoch == epoch]
            places = firsts[these].repeat(counts[these]) + _counting(counts[these])
            sample_ids = self._sample_ids(catalog, pair.forget_set, split, places)
            values = score_some(catalog, self.kind.scorers(catalog, pair, request), split, sample_ids)
            n_flagged += count_flagged(values)
            nulls = pa.nulls(len(sample_ids), pa.float64())
            columns = {name: scores_column(values[name]) if name in values else nulls for name in self.kind.columns}
            columns |= {name: catalog.samples.column(name, sample_ids) for name in self.keys}
            found.append(Lists(counts[these], columns))
        warn_of_flagged(n_flagged)
        return found

    def _sample_ids(self, catalog: Catalog, forget_set: int, split: str, places: Ints) -> Ints:
        if split == "forget" and not self.by_sequence:
            return catalog.forget_indices(forget_set)[places]  # in the set's own order, as every other result has it
        return catalog.runs(split, forget_set).take(places)


def _chosen(catalog: Catalog, n_oracles: Count, text: str) -> tuple[Request, list[Pair]]:
    given = json.loads(text)
    if given["method"] is None or given["forget_set"] is None:
        raise StoreError("The method and the forget set cannot be NULL. Give one of each.")
    catalog.find(given["method"], given["forget_set"])  # one method, and no pattern
    request = Request.of(given | {"n_oracles": n_oracles if given["n_oracles"] is None else _count(given["n_oracles"])})
    return request, choose_pairs(catalog, request)


def _count(text: str) -> int | str:
    """A count arrives as text, since it may be 'all'."""
    return int(whole[1]) if (whole := re.fullmatch(r"(-?\d+)(\.0*)?", text)) else text


def _counting(lengths: Ints) -> Ints:
    """From 0 up to each length in turn."""
    counted: Ints = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return counted
