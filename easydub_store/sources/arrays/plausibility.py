"""Warnings for input that fits by shape but not by content.

Easy samples are easy for every model, so per-sample means that do not follow the store's are the sign of a mix-up.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints
from easydub_store._base.notices import warn
from easydub_store.sources.arrays.results import Results
from easydub_store.sources.arrays.shapes import Context
from easydub_store.storage.keys import ORACLE, PRETRAIN

_MODELS_USED = 25  # one row of chunks
_SAMPLES_USED = 2000
_FEWEST_SAMPLES = 8
_UNRELATED, _CLEARLY_RELATED, _CLEARLY_BETTER = 0.3, 0.6, 0.3


def check_plausible(results: Results, context: Context, where: str, n_models: int | None = None) -> None:
    if message := _Check(results, context, n_models).diagnosis():
        warn(f"{where} {message}")


class _Check:
    def __init__(self, results: Results, context: Context, n_models: int | None) -> None:
        self._results, self._context, self._catalog = results, context, context.catalog
        self._n_models = min(_MODELS_USED, n_models or _MODELS_USED)
        self._splits = results.splits if context.forget_set else ("all",)
        self._ids = {split: context.sample_ids(split) for split in self._splits}
        self._means = _means(results.margins[:_MODELS_USED])
        families = [(PRETRAIN, None), (ORACLE, context.forget_set)]
        self._keys = [self._catalog.find(*family) for family in families if family in self._catalog.families()]
        self._references: dict[str, list[Doubles]] = {}

    def diagnosis(self) -> str | None:
        if not self._keys:
            return None
        fits = {
            split: self._fit(self._means[ids], split) for split, ids in self._ids.items() if len(ids) >= _FEWEST_SAMPLES
        }
        if self._results.logits is None and (message := self._wrong_quantity()):
            return message
        for split, fit in fits.items():
            rivals = [(self._fit(means, split), cause) for means, cause in self._other_readings(split, fit)]
            best, cause = max([*rivals, *self._as_other_sets(split, fit)], default=(0, ""))
            if best > max(_CLEARLY_RELATED, fit + _CLEARLY_BETTER):
                return f"fits the store's {split} margins far better (correlation {best:.2f}, not {fit:.2f}) if {cause}"
        for split, fit in fits.items():
            if fit < _UNRELATED and (fit < 0 or len(self._ids[split]) >= 30) and self._is_informative(split):
                return (
                    f"does not follow the store's {split} margins from sample to sample (correlation {fit:.2f}). "
                    "Unless the method wrecks its models, the columns are in another order (a shuffled loader?), or "
                    "belong to another forget set."
                )
        return self._other_forget_set()

    def _reference(self, split: str) -> list[Doubles]:
        """Pretrain's and the oracles' mean margins on a split."""
        if split not in self._references:
            self._references[split] = [
                self._stored_means(k, self._context.sample_ids(split), split) for k in range(len(self._keys))
            ]
        return self._references[split]

    def _stored_means(self, k: int, ids: Ints, split: str, models: slice = slice(None)) -> Doubles:
        model_ids = self._catalog.model_ids(self._keys[k])[: self._n_models][models]
        copy_of = self._context.forget_set if split == "forget" else None
        return _means(self._catalog.read(self._keys[k], "margins", model_ids, ids, copy_of))

    def _fit(self, means: Doubles, split: str) -> float:
        return max(_rank_correlation(means, reference) for reference in self._reference(split))

    def _is_informative(self, split: str) -> bool:
        """Whether two halves of the store's own models agree on which samples are easy."""
        halves = (slice(0, None, 2), slice(1, None, 2))
        if len(self._catalog.model_ids(self._keys[-1])[: self._n_models]) < 2:
            return True
        means = [self._stored_means(-1, self._ids[split], split, half) for half in halves]
        return _rank_correlation(*means) > _CLEARLY_RELATED

    def _wrong_quantity(self) -> str | None:
        split = max(self._ids, key=lambda name: len(self._ids[name]))
        values, means = self._results.margins[:_MODELS_USED], self._means[self._ids[split]]
        lowest, highest = np.nanmin(values), np.nanmax(values)
        reference = self._reference(split)[-1]
        opposite = (
            self._fit(-means, split) > max(_CLEARLY_RELATED, self._fit(means, split)) and len(means) >= _FEWEST_SAMPLES
        )
        if opposite and lowest >= 0:
            return "looks like losses, not margins. Convert cross-entropy with -log(expm1(loss)), or give logits."
        if opposite:
            return "looks like margins with the sign flipped. A margin is high where the model is right."
        if lowest >= 0 and highest <= 1 and reference.max() > 1:
            return "looks like probabilities, not margins. Convert them with log(p / (1 - p)), or better, give logits."
        if highest <= 0 and reference.max() > 1 and self._fit(means, split) > _CLEARLY_RELATED and highest > -0.3:
            return "looks like log-probabilities, not margins. Convert them with x - log(-expm1(x)), or give logits."
        return None

    def _other_readings(self, split: str, fit: float) -> Iterator[tuple[Doubles, str]]:
        """What this split's means would be, had the columns been written in another order."""
        context, ids, covers = self._context, self._ids[split], self._results.covers
        if covers == (split,) and len(self._results.margins) == len(ids):
            yield _means(self._results.margins[:, ids].T), "it is transposed. Give it as (model, sample)."
        if split == "forget" and "forget" in covers:
            yield (
                self._moved(ids, np.sort(ids))[ids],
                "its columns are in sorted order. They must follow the forget set's own order.",
            )
        if fit >= 1 - _CLEARLY_BETTER or not context.forget_set:
            return
        retain, forget, train, val = (context.sample_ids(name) for name in ("retain", "forget", "train", "val"))
        fix = "Put the training set in its original order, then the validation set."
        if {"all", "train"} & set(covers):
            for order, name in (([retain, forget], "retain, then forget"), ([forget, retain], "forget, then retain")):
                yield self._moved(train, np.concatenate(order))[ids], f"its columns are {name}. {fix}"
        if "all" in covers:
            yield self._moved(context.sample_ids("all"), np.concatenate([val, train]))[ids], f"val comes first. {fix}"

    def _as_other_sets(self, split: str, fit: float) -> Iterator[tuple[float, str]]:
        """How well one split alone fits the same split of each forget set of the same size."""
        ids = self._ids[split]
        is_doubtful = fit < 1 - _CLEARLY_BETTER and split in self._results.covers and split in ("retain", "forget")
        for number in self._other_sets if is_doubtful and not self._catalog.is_raw_tree else []:
            if len(other := self._catalog.sample_ids(split, number)) == len(ids):
                references = (self._stored_means(k, other, "train") for k in range(len(self._keys)))
                best = max(_rank_correlation(self._means[ids], reference) for reference in references)
                yield best, f"it belongs to forget set {number}. Check `forget_set=`."

    def _moved(self, read_as: Ints, meant: Ints) -> Doubles:
        means = self._means.copy()
        means[meant] = self._means[read_as]
        return means

    @cached_property
    def _other_sets(self) -> list[int]:
        return [number for number in self._catalog.forget_set_numbers() if number != self._context.forget_set]

    def _other_forget_set(self) -> str | None:
        """With the whole training set given, the samples whose margins fell show which set was forgotten."""
        has_training_set = {"retain", "forget"} <= set(self._splits)
        if not has_training_set or self._keys[0].method != PRETRAIN or self._catalog.is_raw_tree:
            return None
        n_train = self._catalog.dataset.n_train
        pretrain = np.empty(n_train)
        for split in ("retain", "forget"):
            pretrain[self._ids[split]] = self._reference(split)[0]
        means, centred = self._means[:n_train] - self._means[:n_train].mean(), pretrain - pretrain.mean()
        fall = centred * (centred @ means) / max(centred @ centred, 1e-12) - means
        fall = (fall - np.median(fall)) / max(1.5 * np.median(np.abs(fall - np.median(fall))), 1e-3)
        own = self._ids["forget"]
        for number in self._other_sets:
            other = self._catalog.forget_indices(number)
            only_theirs, only_ours = np.setdiff1d(other, own), np.setdiff1d(own, other)
            ours = fall[only_ours].mean() if len(only_ours) else 0
            if len(only_theirs) and np.median(fall[only_theirs]) > max(2 + 6 / len(only_theirs) ** 0.5, 3 * ours):
                return (
                    f"has its margins lowered on forget set {number}, not on set {self._context.forget_set}. "
                    "Check `forget_set=`."
                )
        return None


def _means(margins: Floats) -> Doubles:
    means: Doubles = np.clip(margins, -100, 100).mean(axis=0).astype(np.float64)
    return means


def _rank_correlation(a: Doubles, b: Doubles) -> float:
    step = -(-len(a) // _SAMPLES_USED)
    ranks = [np.unique(values[::step], return_inverse=True)[1].astype(np.float64) for values in (a, b)]
    x, y = (rank - rank.mean() for rank in ranks)
    return float(x @ y / max(np.sqrt((x @ x) * (y @ y)), 1e-12))
