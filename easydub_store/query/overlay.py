"""A catalog with some ensembles held in memory on top of it, so that they are scored without being written."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.arrow import pa
from easydub_store._base.messages import id_ranges, logger, warn
from easydub_store.query.pairs import Pair, advise_on_counts, all_pretrain, pair_up
from easydub_store.query.request import Request
from easydub_store.query.scores import Scores, score_pairs
from easydub_store.sources.ensemble import Ensemble
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey, Need, Quantity, SampleGroup
from easydub_store.storage.manifest import Dataset, ForgetSet, Segment
from easydub_store.storage.runs import Runs

YOURS = "yours"


class Overlay(Catalog):
    """Answers for the ensembles in `held`, and passes everything else to `base`."""

    def __init__(self, base: Catalog, held: dict[EnsembleKey, Ensemble]) -> None:
        self._base, self._held = base, held
        self.backend, self.where, self.version = base.backend, base.where, base.version
        self.is_raw_tree = base.is_raw_tree

    @property
    def dataset(self) -> Dataset:
        return self._base.dataset

    def method_sets(self) -> list[tuple[str, int | None]]:
        return list(dict.fromkeys([*self._base.method_sets(), *(key[:2] for key in self._held)]))

    def epochs(self, method: str, forget_set: int | None) -> list[int | None]:
        held = [key.epoch for key in self._held if key[:2] == (method, forget_set)]
        return held or self._base.epochs(method, forget_set)

    def model_ids(self, key: EnsembleKey, quantity: Quantity = "margins", origin: str | None = None) -> Ints:
        if key not in self._held:
            return self._base.model_ids(key, quantity, origin)
        ensemble = self._held[key]
        model_ids = np.arange(len(ensemble)) if ensemble.model_ids is None else ensemble.model_ids
        return model_ids if origin in (None, "added") else model_ids[:0]

    def splits(self, key: EnsembleKey) -> tuple[str, ...]:
        return self._held[key].splits if key in self._held else self._base.splits(key)

    def forget_set_numbers(self) -> list[int]:
        return self._base.forget_set_numbers()

    def forget_indices(self, forget_set: int) -> Ints:
        return self._base.forget_indices(forget_set)

    def forget_set(self, number: int) -> ForgetSet:
        return self._base.forget_set(number)

    def runs(self, split: str | None, forget_set: int | None) -> Runs:
        return self._base.runs(split, forget_set)

    def table(self, name: str) -> pa.Table:
        return self._base.table(name)

    def sample_table(self, name: str) -> pa.Table | None:
        return self._base.sample_table(name)

    def holders(self, key: EnsembleKey, quantity: Quantity, part: SampleGroup) -> list[Segment]:
        return [] if key in self._held else self._base.holders(key, quantity, part)

    def advise(self) -> None:
        self._base.advise()

    def prepare(self, needs: Iterable[Need]) -> None:
        self._base.prepare(need for need in needs if need.key not in self._held)

    def read(
        self, key: EnsembleKey, quantity: Quantity, model_ids: Ints, sample_ids: Ints, forget_set: int | None = None
    ) -> Floats:
        if key not in self._held:
            return self._base.read(key, quantity, model_ids, sample_ids, forget_set)
        values: Floats = self._held[key][np.searchsorted(self.model_ids(key), model_ids), sample_ids]
        return values


def as_if_added(base: Catalog, ensembles: list[Ensemble], added: dict[EnsembleKey, Ints]) -> Overlay:
    """Return the catalog of a dry run, with each ensemble under the key and the ids that it would get."""
    held = {}
    for ensemble, (key, ids) in zip(ensembles, added.items(), strict=True):
        order = np.argsort(ids)
        held[key] = replace(ensemble[order], model_ids=ids[order])
        logger.warning(f"A dry run, so nothing is written. The model ids in {key} would be {id_ranges(ids.tolist())}.")
    return Overlay(base, held)


def score_ensembles(base: Catalog, ensembles: list[Ensemble], request: Request) -> Scores:
    """Score a user's ensembles, and then pretrain at the same model counts, as what doing nothing would score."""
    [forget_set] = request.forget_sets_in(base)
    held = {EnsembleKey(YOURS, forget_set, ensemble.epoch): ensemble for ensemble in ensembles}
    catalog = Overlay(base, held)
    yours = pair_up(catalog, [(key, forget_set) for key in held], request)
    pairs = yours + _pretrain_pairs(catalog, yours)
    advise_on_counts(catalog, pairs, request)
    for pair in yours:
        if not pair.has_klom:
            _tell_memory_left(catalog, pair, request)
    splits = {split for ensemble in ensembles for split in ensemble.splits}
    return score_pairs(catalog, pairs, replace(request, splits=tuple(splits)))


def _pretrain_pairs(catalog: Catalog, pairs: list[Pair]) -> list[Pair]:
    """Pair pretrain with the same oracles, once for each pair of model counts."""
    if (pretrain := all_pretrain(catalog)) is None:
        warn(f"{catalog.where} has no pretrain models, so there is no do-nothing score.")
        return []
    by_sizes = {pair.sizes: pair for pair in pairs}
    baselines = []
    for (count, _), pair in by_sizes.items():
        if pretrain.size >= count:
            baselines.append(pair._replace(unlearned=pretrain.lowest(count)))
        else:
            warn(f"{catalog.where} has fewer than {count} pretrain models, so that count has no do-nothing score.")
    return baselines


def _tell_memory_left(catalog: Catalog, pair: Pair, request: Request) -> None:
    """Report the memory left, which is all that one model against one oracle can show."""
    from easydub_store.query.table.judge import memory_left_in

    if left := memory_left_in(catalog, pair, request):
        logger.warning(f"Memory left in {pair.key} is {left.value:z.2f}, where 1 is untouched and 0 is retrained.")
