"""The store's SQL tables: scores, which are computed for what the filter leaves, and the samples and records."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from math import fsum
from typing import Any

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Doubles, Ints
from easydub_store._base.messages import some, warn
from easydub_store.metrics.klom import warn_of_flagged
from easydub_store.query import info
from easydub_store.query.batches import KEY_NAMES, key_columns, schema_of, stored_key, to_batch, with_ensemble_ids
from easydub_store.query.engine.tasks import Job, run_on_samples, stream_jobs
from easydub_store.query.engine.units import Units
from easydub_store.query.evaluation import Measure, job_for
from easydub_store.query.pairs import Pair, pair_up
from easydub_store.query.registry import GAUSSIAN_KL_MEASURE, KLOM_MEASURE, comparable_costs
from easydub_store.query.request import Request
from easydub_store.query.scores import FLAGGED, SCORE_COLUMNS, score_pairs
from easydub_store.query.sql import scan
from easydub_store.query.sql.scan import Batches, Block, EnsembleSplit, LazyTable, Predicate
from easydub_store.query.sql.values import ValueScanner
from easydub_store.query.table import columns
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, EnsembleKey, key_of
from easydub_store.storage.settings import as_json, family_of
from easydub_store.storage.tables import FORGET_SETS, MODELS

_TYPICAL_MODELS = 100  # the planner needs only orders of magnitude, and counting would list a raw tree
_BATCH_ROWS = 2**16  # each of DuckDB's threads holds a batch, and a row may hold long texts

_JSON = {"ARROW:extension:name": "arrow.json", "ARROW:extension:metadata": ""}
_PARAMS = pa.field("params", pa.string(), metadata=_JSON)
[_ID] = schema_of("ensemble_id")
_SUMMARY = schema_of(*SCORE_COLUMNS, "family").append(_PARAMS).append(_ID)
_ENSEMBLES = schema_of(*info.COLUMNS, "recipe", "cost", "family").append(_PARAMS).append(_ID)


class Tables:
    """The tables of one catalog, with scores at the model counts of `request`."""

    def __init__(self, catalog: Catalog, request: Request) -> None:
        self._catalog, self._request = catalog, request
        n_ensembles = len(catalog.method_sets()) + 1
        n_samples = catalog.dataset.n_samples
        n_models = _TYPICAL_MODELS * n_ensembles
        margins = ValueScanner(catalog, "margins", n_models * n_samples)
        sample_keys = ("split", "sample_id", *(["sequence_id"] if catalog.dataset.n_sequences else []))
        ranking = columns.schema_of(columns.TableRequest().columns_in(catalog))
        ranking = ranking.set(ranking.get_field_index("params"), _PARAMS).append(_ID)
        self.public = {
            "margins": margins.table,
            "logits": ValueScanner(catalog, "logits", n_models * n_samples).table,
            "klom": self._score_table(KLOM_MEASURE, n_ensembles * n_samples),
            "gaussian_kl": self._score_table(GAUSSIAN_KL_MEASURE, n_ensembles * n_samples),
            "klom_summary": LazyTable(_SUMMARY, self._summary, 3 * n_ensembles, (*KEY_NAMES, "split", "family")),
            "samples": LazyTable(catalog.samples.schema, self._samples, n_samples, sample_keys),
            "forget_sets": LazyTable(FORGET_SETS, self._forget_sets, n_samples // 20 + 1, ["forget_set"]),
            "ensembles": LazyTable(_ENSEMBLES, self._ensembles, n_ensembles, KEY_NAMES),
            "models": LazyTable(MODELS.append(_ID), self._models, n_models),
            "ranking": LazyTable(ranking, self._ranking, n_ensembles, ["forget_set"]),
        }
        # Views and macros read these, under names that no table in a user's query will hide.
        self.private = margins.branches() | {"_easydub_ensembles": self.public["ensembles"]}

    def _score_table(self, measure: Measure, n_rows: int) -> LazyTable:
        schema = scan.long_schema("split", "sample_id", *measure.columns)
        return LazyTable(schema, partial(self._scores, measure), n_rows, (*KEY_NAMES, "split", "sample_id"))

    def _scores(self, measure: Measure, schema: pa.Schema, predicate: Predicate) -> Batches:
        [name] = measure.columns
        catalog = self._catalog
        splits = self._scored_splits(predicate)
        if name not in schema.names:
            for split in splits:
                yield from (block.rows(schema, predicate, {}) for block in scan.blocks_of(catalog, predicate, split))
            return
        jobs = {pair.key: job_for(catalog, measure, pair, SPLITS, self._request) for pair in self._pairs(splits)}
        if lacking := [key for key in jobs if jobs[key] is None]:
            warn(f"{name} is null for {some(lacking)}: too few models or oracles. `n_oracles='all'` uses every oracle.")
        n_flagged = 0
        for block, values in self._scored_blocks(schema, predicate, splits, jobs):
            if measure is KLOM_MEASURE:
                n_flagged += int(np.count_nonzero(values[FLAGGED] > 0))
            yield block.rows(schema, predicate, {name: values[0]})
        warn_of_flagged(n_flagged)

    def _scored_blocks(
        self, schema: pa.Schema, predicate: Predicate, splits: list[EnsembleSplit], jobs: dict[EnsembleKey, Job | None]
    ) -> Iterator[tuple[Block, Doubles]]:
        """Score chosen samples split by split, but whole splits together, so that they share their reads."""
        catalog = self._catalog
        whole = defaultdict(list)
        for split in splits:
            job = jobs[split.key]
            if job and "sample_id" not in predicate.columns:
                whole[split.key].append(split.name)
                continue
            for block in scan.blocks_of(catalog, predicate, split):
                ids = block.sample_ids
                [values] = run_on_samples(catalog, [job], split.name, ids) if job else [np.full((1, len(ids)), np.nan)]
                yield block, values
        keys = list(whole)
        planned = [job._replace(splits=tuple(whole[key])) for key in keys if (job := jobs[key])]
        for number, samples, values in stream_jobs(catalog, planned):
            ids = Units(catalog).sample_ids(samples) if "sample_id" in schema.names else scan.NO_IDS
            yield Block(EnsembleSplit(keys[number], samples.split), scan.NO_IDS, ids), values

    def _summary(self, schema: pa.Schema, predicate: Predicate) -> Batches:
        scored = self._scored_splits(predicate)
        if splits := predicate.keep(scored, lambda split: split.columns() | {"family": family_of(split.key.method)}):
            request = replace(self._request, splits=tuple({split.name for split in splits}))
            scores = score_pairs(self._catalog, self._pairs(splits), request)
            rows = {EnsembleSplit(key_of(row), row["split"]): row for row in scores.summary.to_pylist()}
            yield from _batches(schema, (rows[split] | self._settings(split.key) for split in splits))

    def _ranking(self, schema: pa.Schema, predicate: Predicate) -> Batches:
        """Yield `table`'s rows. Only a filter on the forget set saves work, since a rank depends on every rival."""
        from easydub_store.query.table.leaderboard import as_arrow, leaderboards

        catalog = self._catalog
        has_pretrain = catalog.has(PRETRAIN)
        ranked = {number for method, number in catalog.method_sets() if number and (method != ORACLE or has_pretrain)}
        if not ranked and catalog.missing():
            warn(str(catalog.lacks("methods to rank yet")))
        if numbers := tuple(predicate.keep(ranked, lambda number: {"forget_set": number})):
            used = tuple(name.removesuffix("_se") for name in schema.names)
            per = columns.unit_of(catalog, None)
            asked = columns.TableRequest(forget_sets=numbers, n_oracles=self._request.n_oracles, per=per, used=used)
            yield from _batches(schema, as_arrow(leaderboards(catalog, asked)).to_pylist())

    def _scored_splits(self, predicate: Predicate) -> list[EnsembleSplit]:
        """Return the splits that can pass, of each ensemble with oracles. Pretrain comes once for each forget set."""
        catalog = self._catalog
        held = catalog.method_sets()
        numbers = catalog.sets_with_oracles()
        scored = [(method, z) for method, own in held for z in numbers if method != ORACLE and own in (None, z)]
        splits = scan.splits_of(catalog, predicate, scored)
        if not splits and catalog.missing():
            warn(str(catalog.lacks("such scores yet")))
        return splits

    def _pairs(self, splits: list[EnsembleSplit]) -> list[Pair]:
        keys = dict.fromkeys(split.key for split in splits)
        ensembles = [(stored_key(key), key.forget_set or 0) for key in keys]
        return pair_up(self._catalog, ensembles, self._request)

    def _samples(self, schema: pa.Schema, predicate: Predicate) -> Batches:
        catalog = self._catalog

        def ascending(ids: Ints) -> dict[str, Ints]:
            is_asked = catalog.dataset.n_sequences and "sequence_id" in predicate.columns
            return {"sample_id": ids} | ({"sequence_id": catalog.samples.sequence_of(ids)} if is_asked else {})

        for known in predicate.keep([{"split": "train"}, {"split": "val"}], dict):
            for window in scan.windows_of(predicate, known, catalog.runs(known["split"], None), ascending):
                ids = window[predicate.may_pass({**known, **ascending(window)})]
                for start in range(0, len(ids), _BATCH_ROWS):
                    yield from catalog.samples.table(ids[start : start + _BATCH_ROWS], schema.names).to_batches()

    def _forget_sets(self, schema: pa.Schema, predicate: Predicate) -> Batches:
        catalog = self._catalog
        for number in predicate.keep(catalog.forget_set_numbers(), lambda number: {"forget_set": number}):
            sample_ids = catalog.forget_indices(number)
            constants = {"forget_set": number, "description": catalog.forget_set(number).description}
            for start in range(0, len(sample_ids), _BATCH_ROWS):
                ids = sample_ids[start : start + _BATCH_ROWS]
                yield to_batch(schema, constants | {"position": start + np.arange(len(ids)), "sample_id": ids})

    def _ensembles(self, schema: pa.Schema, predicate: Predicate) -> Batches:
        keys = scan.ensembles_of(self._catalog, predicate, self._catalog.method_sets())
        needs_records = not set(schema.names).issubset(KEY_NAMES)
        rows = map(self._ensemble if needs_records else key_columns, sorted(keys, key=EnsembleKey.order))
        yield from _batches(schema, rows)

    def _ensemble(self, key: EnsembleKey) -> dict[str, Any]:
        """Return an ensemble's row. `recipe` is null unless all its models share one; `cost` averages those known."""
        catalog = self._catalog
        models = [catalog.models[key, model_id] for model_id in catalog.model_ids(key).tolist()]
        recipes = {model["recipe"] for model in models}
        costs = [cost for cost in comparable_costs(catalog, models).tolist() if not np.isnan(cost)]
        recipe = recipes.pop() if len(recipes) == 1 else None
        cost = fsum(costs) / len(costs) if costs else None
        return info.ensemble_row(catalog, key) | {"recipe": recipe, "cost": cost} | self._settings(key)

    def _models(self, schema: pa.Schema, predicate: Predicate) -> Batches:
        yield from with_ensemble_ids(self._catalog.table("models")).select(schema.names).to_batches()

    def _settings(self, key: EnsembleKey) -> dict[str, str]:
        return {"family": family_of(key.method), "params": as_json(self._catalog.params(key))}


def _batches(schema: pa.Schema, rows: Iterable[dict[str, Any]]) -> Batches:
    yield from arrow.from_rows([row | key_columns(key_of(row)) for row in rows], schema).to_batches()
