"""Judging whole models on a bounded subset of each split: KLOM at 100, memory left, and what is wrong with a row."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil

import numpy as np

from easydub_store._base.arrays import Floats, positions_in
from easydub_store._base.threads import cached_property
from easydub_store.metrics.estimate import Estimator, Reason
from easydub_store.metrics.figure import Figure
from easydub_store.metrics.klom_numpy import CLIP
from easydub_store.metrics.verdicts import Reference, memory_left, p_retrained
from easydub_store.query.pairs import Pair, all_pretrain
from easydub_store.query.request import Request
from easydub_store.query.table.excerpts import Excerpt, Excerpts
from easydub_store.query.table.ranking import Concern, Concerns
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import PRETRAIN, SPLITS, EnsembleKey
from easydub_store.storage.selection import Side
from easydub_store.storage.settings import family_of

BySplit = dict[str, Excerpt]

_MOST_TESTED = 1000  # samples of a split
_NOBODY = Side(EnsembleKey(PRETRAIN, None, None), np.arange(0))


class Judge:
    """Holds one forget set's oracles and pretrain models, to judge methods against."""

    def __init__(self, excerpts: Excerpts, oracles: Side, forget_set: int, variant: str) -> None:
        self._excerpts = excerpts
        self._forget_set = forget_set
        self._variant = variant
        self._n_oracles = oracles.size
        self._pretrain = all_pretrain(excerpts.catalog) or _NOBODY
        self._of_oracles = excerpts.of(oracles, forget_set)
        self._of_pretrain = excerpts.of(self._pretrain, forget_set)
        tested, pretrain = thinned(self._of_oracles), thinned(self._of_pretrain)
        self._references = {split: Reference(tested[split], pretrain[split], variant) for split in tested}

    @cached_property
    def estimators(self) -> dict[str, Estimator]:
        estimators = {}
        for split, oracles in self._of_oracles.items():
            subset = self._excerpts.subset(self._forget_set, split)
            estimators[split] = Estimator(oracles.margins, self._of_pretrain[split].margins, subset, self._variant)
        return estimators

    def read(self, side: Side) -> BySplit:
        return self._of_pretrain if self._is_all_pretrain(side) else self._excerpts.of(side, self._forget_set)

    def estimate(self, side: Side, own: BySplit, split: str) -> Figure | Reason:
        """Estimate a split's KLOM at 100, guessing that each model started from the pretrain model with its id."""
        parents = positions_in(self._pretrain.model_ids, side.model_ids).tolist()
        has_parents = side.key.method != PRETRAIN and -1 not in parents
        return self.estimators[split].estimate(own[split].margins, tuple(parents) if has_parents else ())

    def memory_left(self, side: Side, own: BySplit) -> Figure | None:
        """Measure memory left on all of the forget split. It needs both oracles and pretrain models."""
        if not (self._n_oracles and self._pretrain.size and "forget" in own):
            return None
        # Memory that sits in a few samples widens the forget split's spread, while val's is noise alone.
        spread = min(reference.gap_spread for split, reference in self._references.items() if split != "retain")
        noise = spread / self._excerpts.catalog.n_in("forget", self._forget_set) ** 0.5
        unlearned, oracles, pretrain = (each["forget"].means() for each in (own, self._of_oracles, self._of_pretrain))
        left = memory_left(unlearned, oracles, pretrain, noise)
        return Figure(1, 0) if left and self._is_all_pretrain(side) else left

    def p_retrained(self, own: BySplit) -> float | None:
        oracles = [self._references[split].oracles for split in own]
        return p_retrained(list(thinned(own).values()), oracles)[0] if self._n_oracles else None

    def concerns(self, side: Side, own: BySplit) -> Concerns:
        """Find what is wrong with the models, on every split that they have, whether or not it is shown."""
        tested = thinned(own)
        references = self._references
        # Forgetting should leave these splits unharmed. Only oracles show what it rightly costs on val.
        spared = ("retain", "val") if self._n_oracles else ("retain",)

        def splits_where(test: Callable[[Reference, Floats], bool], among: Iterable[str] = SPLITS) -> list[str]:
            return [split for split in among if split in tested and test(references[split], tested[split])]

        largest = max(tested, key=lambda split: tested[split].shape[1])  # which shows copies best
        is_outlier = np.any([references[split].outliers(models) for split, models in tested.items()], axis=0)
        where: dict[Concern, Sequence[str | int]] = {
            Concern.FLAGGED: splits_where(Reference.is_flattered),
            Concern.REPEATS_MODELS: side.model_ids[references[largest].repeats(tested[largest])].tolist(),
            Concern.OUTLIERS: side.model_ids[is_outlier].tolist(),
            Concern.LACKS: [split for split in references if split not in tested],
        }
        holds = {
            Concern.ONE_MODEL: side.size == 1,
            Concern.ONE_ORACLE: self._n_oracles == 1,
            Concern.NO_ORACLES: self._n_oracles == 0,
        }
        if side.key.method != PRETRAIN:
            where[Concern.DAMAGES] = splits_where(Reference.is_damaged, spared)
            where[Concern.COPIES_ORACLES] = splits_where(Reference.has_copy_of_oracle)
            too_low = splits_where(Reference.is_under_floor)
            where[Concern.UNDER_FLOOR] = [split for split in too_low if not self._may_reach_floor(side, own, split)]
            collapsed = splits_where(Reference.is_constant) + splits_where(Reference.is_wrecked, spared)
            holds[Concern.COLLAPSED] = bool(collapsed)
            holds[Concern.NEEDS_ORACLES] = _matches_oracles(self._excerpts.catalog, side.key)
        found = {concern: tuple(details) for concern, details in where.items() if details}
        return found | {concern: () for concern in holds if holds[concern]}

    def _is_all_pretrain(self, side: Side) -> bool:
        return side.key == self._pretrain.key and side.size == self._pretrain.size

    def _may_reach_floor(self, side: Side, own: BySplit, split: str) -> bool:
        """Whether KLOM at 100 may be at its floor or over it, although a few narrow models flatter the raw figure."""
        found = self.estimate(side, own, split)
        return isinstance(found, Figure) and found.value + 2 * (found.error or 0) > self.estimators[split].floor.value


def memory_left_in(catalog: Catalog, pair: Pair, request: Request) -> Figure | None:
    """Return a pair's memory left as a table would, without scoring the rest of its row."""
    judge = Judge(Excerpts(catalog, request.per), pair.oracle, pair.forget_set, request.variant)
    return judge.memory_left(pair.unlearned, judge.read(pair.unlearned))


def thinned(excerpts: BySplit) -> dict[str, Floats]:
    """Keep evenly spaced samples for the tests, and cut their margins off where KLOM does."""
    steps = {split: ceil(each.margins.shape[1] / _MOST_TESTED) for split, each in excerpts.items()}
    return {split: each.margins[:, :: steps[split]].clip(-CLIP, CLIP) for split, each in excerpts.items()}


def _matches_oracles(catalog: Catalog, key: EnsembleKey) -> bool:
    """Whether the method is oracle matching, under any name. With the user's own targets, it needs no oracles."""
    settings = {"method": family_of(key.method), **catalog.params(key), **catalog.recipe(key)}
    return settings["method"] == "oracle_matching" and "targets" not in settings
