"""From a filter to the ensembles, models and samples that can pass it, a window of samples at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Ints
from easydub_store.query.sql.predicate import Between, Known, Predicate, constants
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey
from easydub_store.storage.runs import BLOCK, Runs

WINDOW = BLOCK
NO_MODELS = np.zeros(1, np.int64)  # the one row of a table without that axis

Rising = Callable[[Ints], Mapping[str, Ints]]  # sample ids in; out, the columns that never fall as those rise


class Part(NamedTuple):
    """One split of an ensemble, with the models that a scan keeps."""

    key: EnsembleKey
    split: str
    model_ids: Ints
    is_whole: bool  # whether every row of those models passes the filter

    def known(self) -> Known:
        return constants(**self.key._asdict(), split=self.split)


class Cut(NamedTuple):
    """Some of a part's samples."""

    part: Part
    model_ids: Ints
    sample_ids: Ints
    is_exact: bool  # whether every row of this grid passes the filter

    def grid(self) -> Known:
        """Its key columns, as they broadcast to (model, sample)."""
        return {**self.part.known(), "model_id": self.model_ids[:, None], "sample_id": self.sample_ids}


def splits_of(catalog: Catalog, key: EnsembleKey) -> tuple[str, ...]:
    return ("train", "val") if key.forget_set is None else catalog.splits(key)


def stored_keys(catalog: Catalog, predicate: Predicate) -> list[EnsembleKey]:
    """Families are pruned first, since a raw tree lists each one to find its epochs."""
    families = predicate.passing(catalog.families(), EnsembleKey._fields)
    keys = [EnsembleKey(*family, epoch) for family in families for epoch in catalog.epochs(*family)]
    return predicate.passing(keys, EnsembleKey._fields)


def scored_keys(catalog: Catalog, predicate: Predicate) -> list[EnsembleKey]:
    """Every ensemble that has oracles, with pretrain once for each forget set."""
    families = catalog.families()
    numbers = [number for method, number in families if method == ORACLE]
    scored = [(method, z) for method, own in families for z in numbers if method != ORACLE and own in (None, z)]
    keys = [
        EnsembleKey(method, z, epoch)
        for method, z in predicate.passing(scored, EnsembleKey._fields)
        for epoch in catalog.epochs(method, None if method == PRETRAIN else z)
    ]
    return predicate.passing(keys, EnsembleKey._fields)


def parts(catalog: Catalog, predicate: Predicate, key: EnsembleKey, model_ids: Ints = NO_MODELS) -> Iterator[Part]:
    for split in splits_of(catalog, key) if len(model_ids) else ():
        kept, is_whole = _kept(predicate, {**constants(**key._asdict(), split=split), "model_id": model_ids})
        if len(kept):
            yield Part(key, split, model_ids[kept], is_whole)


def cuts(catalog: Catalog, predicate: Predicate, part: Part) -> Iterator[Cut]:
    known = {**part.known(), "model_id": part.model_ids} if len(part.model_ids) == 1 else part.known()
    found: Iterator[Ints]
    if part.split == "forget":  # in the set's own order, which is that of its stored copy
        forgotten = catalog.forget_indices(part.key.forget_set or 0)
        found = (forgotten[start : start + WINDOW] for start in range(0, len(forgotten), WINDOW))
    else:
        found = windows(predicate, known, catalog.runs(part.split, part.key.forget_set), lambda ids: {"sample_id": ids})
    for ids in found:
        kept, is_exact = (slice(None), True) if part.is_whole else _kept(predicate, {**known, "sample_id": ids})
        if len(sample_ids := ids[kept]):
            yield Cut(part, part.model_ids, sample_ids, is_exact)


def windows(predicate: Predicate, known: Known, runs: Runs, rising: Rising) -> Iterator[Ints]:
    """The ids, but for whole windows in which none can pass. Those are never listed, since there may be billions."""
    span = runs.span
    starts = np.arange(span.start - span.start % WINDOW, span.stop, WINDOW)
    firsts, lasts = starts.clip(span.start), (starts + WINDOW).clip(max=span.stop) - 1
    if len(starts) > 1:
        least, greatest = rising(firsts), rising(lasts)
        is_kept = predicate.may_pass(known, {name: Between(least[name], greatest[name]) for name in least})
        firsts, lasts = firsts[is_kept], lasts[is_kept]
    for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
        if len(ids := runs.within(range(first, last + 1))):
            yield ids


def _kept(predicate: Predicate, known: Known) -> tuple[Ints, bool]:
    """The positions that can pass, and whether all of those must."""
    verdict = predicate.judge(known)
    kept = np.flatnonzero(verdict.possible)
    return kept, len(kept) == np.count_nonzero(verdict.certain)
