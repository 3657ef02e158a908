"""Warnings for input that fits by shape but not by content.

Easy samples are easy for every model, so per-sample means that do not follow the store's are the sign of a mix-up.
Only a probe of each split is looked at, so the cost does not grow with the samples.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from easydub_store._base.arrays import Doubles, Ints
from easydub_store._base.notices import warn
from easydub_store.metrics.floor import percentile
from easydub_store.sources.arrays.context import Context
from easydub_store.sources.arrays.covers import Covers
from easydub_store.sources.arrays.references import MODELS_USED, Reference, clipped_means, correlation, reference_of
from easydub_store.sources.arrays.results import Results
from easydub_store.storage.keys import ORACLE, PRETRAIN

_SAMPLES_USED = 1024
_FEWEST_SAMPLES = 8
_MOST_OTHER_SETS = 32
_UNRELATED, _CLEARLY_RELATED, _CLEARLY_BETTER = 0.3, 0.6, 0.3


def check_plausible(results: Results, context: Context, where: str, n_models: int | None = None) -> None:
    if message := _Check(results, context, n_models).diagnosis():
        warn(f"{where} {message}")


class _Check:
    def __init__(self, results: Results, context: Context, n_models: int | None) -> None:
        self._results, self._context, self._catalog, self._covers = results, context, context.catalog, context.covers
        self._n_stored = min(MODELS_USED, n_models or MODELS_USED)
        self._margins = results.margins[:MODELS_USED]
        self._given = {
            portion.cover for portion, _ in (results.logits or results.margins).placed if not portion.came_by_id
        }
        self._ids = {cover: self._covers.probe(cover, _SAMPLES_USED) for cover in self._covers.smallest(results.splits)}
        families = [(PRETRAIN, None), (ORACLE, context.forget_set)]
        self._keys = [self._catalog.find(*family) for family in families if family in self._catalog.families()]

    def diagnosis(self) -> str | None:
        if not self._keys:
            return None
        means = {split: self._means(ids) for split, ids in self._ids.items()}
        ordered = {split: own for split, own in means.items() if len(own) >= _FEWEST_SAMPLES and own.min() < own.max()}
        fits = {split: self._fit(own, split) for split, own in ordered.items()}
        if self._keys[-1].method != ORACLE:  # pretrain says little of how a model that never saw these samples does
            fits.pop("forget", None)
        if self._results.logits is None and (message := self._wrong_quantity()):
            return message
        for split, fit in fits.items():
            if fit >= 1 - _CLEARLY_BETTER:
                continue
            rivals = [(self._fit(other, split), cause) for other, cause in self._other_readings(split)]
            best, cause = max([*rivals, *self._as_other_sets(split, means[split])], default=(0, ""))
            if best > max(_CLEARLY_RELATED, fit + _CLEARLY_BETTER):
                return f"fits the store's {split} margins far better (correlation {best:.2f}, not {fit:.2f}) if {cause}"
        for split, fit in fits.items():
            if self._is_unrelated(split, fit):
                return (
                    f"does not follow the store's {split} margins from sample to sample (correlation {fit:.2f}). "
                    "The columns may be in another order (a shuffled loader?), or belong to another forget set."
                )
        return self._other_forget_set()

    def _means(self, ids: Ints) -> Doubles:
        return clipped_means(self._margins[:, ids])

    def _references(self, split: str) -> list[Reference]:
        """Pretrain's and the oracles' margins on a split's probe."""
        copy_of = self._context.forget_set if split == "forget" else None
        return [reference_of(self._catalog, key, self._n_stored, self._ids[split], copy_of) for key in self._keys]

    def _fit(self, means: Doubles, split: str) -> float:
        return max(correlation(means, [reference.ranks for reference in self._references(split)]))

    def _is_unrelated(self, split: str, fit: float) -> bool:
        """Judged by how well as many of the store's own models follow the rest of them.

        Shuffling leaves the margins as high as they were. Far lower ones are a method's own doing.
        """
        reference, ids = self._references(split)[-1], self._ids[split]
        if fit >= _UNRELATED or len(ids) < 30 or _median(self._means(ids)) < np.quantile(reference.means, 0.25):
            return False
        expected, noise = reference.agreement(len(self._margins)), (len(ids) - 1) ** -0.5
        return expected > _CLEARLY_RELATED and fit < min(expected / 2, expected - 3 * noise)

    def _wrong_quantity(self) -> str | None:
        split = max(self._ids, key=lambda name: (name != "forget", len(self._ids[name])))
        values = self._margins[:, np.concatenate(list(self._ids.values()))]
        lowest, highest, means = values.min(), values.max(), self._means(self._ids[split])
        fits = correlation(means, [reference.ranks for reference in self._references(split)])
        is_opposite = -min(fits) > max(_CLEARLY_RELATED, *fits) and len(means) >= _FEWEST_SAMPLES
        is_confident = self._references(split)[-1].means.max() > 1
        if is_opposite and lowest >= 0:
            return "looks like losses, not margins. Convert cross-entropy with -log(expm1(loss)), or give logits."
        if is_opposite:
            return "looks like margins with the sign flipped. A margin is high where the model is right."
        if lowest >= 0 and highest <= 1 and is_confident:
            return "looks like probabilities, not margins. Convert them with log(p / (1 - p)), or better, give logits."
        if -0.3 < highest <= 0 and is_confident and max(fits) > _CLEARLY_RELATED:
            return "looks like log-probabilities, not margins. Convert them with x - log(-expm1(x)), or give logits."
        return None

    def _other_readings(self, split: str) -> Iterator[tuple[Doubles, str]]:
        """What this split's means would be, had the columns been written in another order."""
        covers, ids, lengths = self._covers, self._ids[split], self._covers.lengths
        if self._given == {split} and len(self._results.margins) == lengths[split] == len(ids):
            yield clipped_means(self._results.margins[:, ids].T), "it is transposed. Give it as (model, sample)."
        if split == "forget" and "forget" in self._given:
            yield (
                self._means(covers.in_sorted_order(ids)),
                "its columns are in sorted order. They must follow the forget set's own order.",
            )
        fix = "Put the training set in its original order, then the validation set."
        if self._results.splits != covers.splits and self._results.splits != ("retain", "forget"):
            return
        if {"all", "train"} & self._given and split in ("retain", "forget"):
            for first, second in (("retain", "forget"), ("forget", "retain")):
                columns = covers.columns(split, ids) + (0 if split == first else lengths[first])
                yield self._means(columns), f"its columns are {first}, then {second}. {fix}"
        if "all" in self._given and "val" in self._results.splits:
            yield self._means((ids + lengths["val"]) % lengths["all"]), f"val comes first. {fix}"

    def _as_other_sets(self, split: str, means: Doubles) -> Iterator[tuple[float, str]]:
        """How well one split alone fits the same split of each forget set of the same size."""
        for number in self._other_sets if split in self._given and split in ("retain", "forget") else []:
            if self._catalog.forget_set_size(number) == self._covers.lengths["forget"]:
                ids = Covers(self._catalog, number).probe(split, _SAMPLES_USED)
                ranks = [reference_of(self._catalog, key, self._n_stored, ids).ranks for key in self._keys]
                yield max(correlation(means, ranks)), f"it belongs to forget set {number}. Check `forget_set=`."

    @cached_property
    def _other_sets(self) -> list[int]:
        numbers = [] if self._catalog.is_raw_tree else self._catalog.forget_set_numbers()
        return [number for number in numbers if number != self._context.forget_set][:_MOST_OTHER_SETS]

    def _other_forget_set(self) -> str | None:
        """With the whole training set given, the samples whose margins fell show which set was forgotten."""
        if not {"retain", "forget"} <= self._ids.keys() or self._keys[0].method != PRETRAIN or not self._other_sets:
            return None
        pretrain, means = self._references("retain")[0].means, self._means(self._ids["retain"])
        centred = pretrain - pretrain.mean()
        slope = centred @ (means - means.mean()) / max(centred @ centred, 1e-12)
        usual = slope * pretrain - means
        middle = _median(usual)
        spread = max(1.5 * _median(np.abs(usual - middle)), 1e-3)

        def falls(ids: Ints, copy_of: int) -> Doubles:
            before = reference_of(self._catalog, self._keys[0], self._n_stored, ids, copy_of).means
            return (slope * before - self._means(ids) - middle) / spread

        own = self._ids["forget"]
        for number in self._other_sets:
            other = self._catalog.forget_indices(number)
            only_theirs = other[:_SAMPLES_USED][~self._covers.has("forget", other[:_SAMPLES_USED])]
            fall = _median(falls(only_theirs, number)) if len(only_theirs) else 0
            if fall > 2 + 6 / max(len(only_theirs), 1) ** 0.5:
                only_ours = own[~np.isin(own, other)]
                if not len(only_ours) or fall > 3 * falls(only_ours, self._context.forget_set or 0).mean():
                    return (
                        f"has its margins lowered on forget set {number}, not on set {self._context.forget_set}. "
                        "Check `forget_set=`."
                    )
        return None


def _median(values: Doubles) -> float:
    """numpy.median imports numpy.ma, which takes longer than all these checks."""
    return percentile(np.sort(values, axis=None), 50)
