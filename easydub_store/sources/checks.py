"""Checks of values that fit by their shape: rows that may be no model, and columns that may be in another order.

Easy samples are easy for every model, so margins that do not follow the store's from sample to sample are the sign of
a mix-up. A few samples clear nearly every model, so the cost does not grow with the samples.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints
from easydub_store._base.messages import FileError, warn
from easydub_store._base.threads import cached_property
from easydub_store.metrics.floor import percentile
from easydub_store.sources.context import Context, Subsets
from easydub_store.sources.ensemble import Ensemble
from easydub_store.sources.labelled import SAY_QUANTITY
from easydub_store.sources.table import Flags
from easydub_store.storage.keys import ORACLE, PRETRAIN, REFERENCES, EnsembleKey

_SAMPLES_PROBED = 64
_FEWEST_SAMPLES = 4  # on fewer, half-precision margins are whole or equal by chance
_LARGE_SPLIT = 16
_CHECK_SET = "Check `forget_set=`."
_KEEP = "or give `keep_suspect=True` if they are real"

_MODELS_USED = 25  # one row of chunks
_SAMPLES_USED = 1024
_MODELS_AT_ONCE = 1024
_FEWEST_ORDERED, _FEWEST_SHUFFLED = 8, 30  # samples that can show another order, and no order at all
_MOST_OTHER_SETS = 32
_UNRELATED, _CLEARLY_RELATED, _CLEARLY_BETTER = 0.3, 0.6, 0.3
_REFERENCES_KEPT = 64

# A sweep adds hundreds of settings, each to a new version with the same references.
_recent: dict[Hashable, "_StoredModels"] = {}


def checked_models(ensemble: Ensemble, context: Context, where: str) -> Ensemble:
    """The ensemble without repeats. Whole numbers and constants are warned of, or refused if they would be stored."""
    subsets = ensemble.held
    lengths = ensemble.subsets.lengths
    n_samples = sum(lengths[subset] for subset in subsets)
    given = ensemble.logits or ensemble
    is_whole = _throughout(given, subsets, _are_whole if n_samples >= _FEWEST_SAMPLES else lambda values: values == 0)
    for subset in subsets:
        if subsets[1:] and lengths[subset] >= _LARGE_SPLIT:
            is_whole |= _throughout(given, [subset], _are_whole)
    if is_whole.any() and not context.keep_suspect:
        named = ensemble.name_of(is_whole) + ensemble.when
        cause = f"has a split of only whole numbers for {named}, like labels, a header or unwritten zeros"
        if context.method:
            raise FileError(cause, f"Leave them out, {_KEEP}.")
        warn(f"{where} {cause}. Each is scored as a model, so leave out any that is none.")
    if n_samples < _FEWEST_SAMPLES:
        return ensemble
    if not context.keep_suspect and _ends_in_total(ensemble):
        cause = f"has the sum or the mean of its other models as {ensemble.name_of(-1)}{ensemble.when}"
        raise FileError(cause, "Leave it out, or name it Total.")
    if (is_repeat := _repeats(ensemble)).any():
        named = ensemble.name_of(is_repeat) + ensemble.when
        verb = "stored" if context.method else "scored"
        warn(f"{where} repeats earlier rows in {named}. That would bias scores, so each is {verb} once.")
    is_constant = _constant(ensemble) & ~is_whole & ~is_repeat
    if is_constant.any() and not context.keep_suspect:
        cause = f"has one value on every sample for {ensemble.name_of(is_constant)}{ensemble.when}"
        if context.method in REFERENCES:
            raise FileError(cause, f"Every method is judged by the {context.method} models. Leave them out, {_KEEP}.")
        warn(f"{where} {cause}. A network that collapsed is a real result, so it is kept.")
    if not (context.quantity or context.is_quantity_named or ensemble.logits):
        _check_not_one_logit(ensemble, context)
    return ensemble[~is_repeat] if is_repeat.any() else ensemble


def _are_whole(values: Floats) -> Any:
    return (values == np.floor(values)) & np.isfinite(values)


def _probes_then_all(ensemble: Ensemble, subsets: list[str]) -> Iterator[Ints]:
    yield from (ensemble.subsets.probe(subset, _SAMPLES_PROBED) for subset in subsets)
    yield from (ids for subset in subsets for ids in ensemble.ranges(subset))


def _throughout(ensemble: Ensemble, subsets: list[str], holds: Callable[[Floats], Any]) -> Flags:
    """Tells for each model whether something holds of all its values."""
    rows = np.arange(len(ensemble))
    for ids in _probes_then_all(ensemble, subsets):
        if not len(rows := rows[holds(ensemble[rows, ids]).reshape(len(rows), -1).all(axis=1)]):
            break
    return np.bincount(rows, minlength=len(ensemble)) > 0


def _constant(ensemble: Ensemble) -> Flags:
    probe = ensemble[:, ensemble.subsets.probe(ensemble.held[0], _SAMPLES_PROBED)]
    is_constant: Flags = (probe == probe[:, :1]).all(axis=1)
    for row in np.flatnonzero(is_constant):
        is_constant[row] = _throughout(ensemble[[row]], ensemble.held, probe[row, 0].__eq__)[0]
    return is_constant


def _ends_in_total(ensemble: Ensemble) -> bool:
    """Whether the last row is a spreadsheet's sum or mean of the others, but for rounding."""
    ids = np.concatenate([ensemble.subsets.probe(subset, _SAMPLES_PROBED) for subset in ensemble.held])
    if len(ensemble) < 3 or len(ids) < _LARGE_SPLIT or not np.isfinite(rows := ensemble[:, ids]).all():
        return False
    others = rows[:-1].astype(np.float64)
    last = rows[-1]
    rounding = 0.02 * others.std(axis=0).mean()
    return any(np.abs(last - total).mean() < rounding for total in (others.sum(axis=0), others.mean(axis=0)))


def _repeats(ensemble: Ensemble) -> Flags:
    """Which rows repeat an earlier one. Rows that agree so far form a group, until each is alone or the samples end."""
    rows = np.arange(len(ensemble))
    groups = np.zeros(len(ensemble), np.int64)
    for ids in _probes_then_all(ensemble, ensemble.held):
        firsts: dict[tuple[int, bytes], int] = {}
        for row, values in zip(rows.tolist(), ensemble[rows, ids], strict=True):
            groups[row] = firsts.setdefault((groups[row], values.tobytes()), row)
        if not len(rows := rows[np.bincount(groups[rows])[groups[rows]] > 1]):
            break
    return groups != np.arange(len(ensemble))


def _check_not_one_logit(ensemble: Ensemble, context: Context) -> None:
    """Refuses what may be a binary classifier's logits: read as margins, they get most of class 0 wrong."""
    dataset = context.catalog.dataset
    subsets = [subset for subset in ensemble.held if subset != "forget"]
    if not subsets or not dataset.n_labelled or context.n_classes != 2:
        return
    ids = np.concatenate([ensemble.subsets.probe(subset, _SAMPLES_USED) for subset in subsets])
    ids = ids[context.catalog.samples.labels(ids) == 0]
    n_wrong = (ensemble[:_MODELS_USED, ids] < 0).sum(axis=1).min()
    if n_wrong > max(0.7 * len(ids), len(ids) / 2 + 1.5 * len(ids) ** 0.5):  # and three deviations past chance
        cause = "is negative on most samples of class 0, so it could be a binary classifier's one logit, or margins"
        raise FileError(cause, SAY_QUANTITY)


class _StoredModels:
    """Some models' margins on a few samples, for a user's to be compared with."""

    def __init__(self, margins: Floats) -> None:
        self.margins = np.clip(margins, -100, 100)
        self.means = _means(margins)

    @cached_property
    def ranks(self) -> Doubles:
        return _ranks(self.means)

    @cached_property
    def usual_fit(self) -> float:
        """How well one of its models follows the others, at the median."""
        half = len(self.margins) // 2
        return _median(_row_fits(self.margins[:half], [_StoredModels(self.margins[half:])])) if half else 0

    def is_like(self, margins: Floats) -> bool:
        """Whether a model could be one of these in another order. One that a method has damaged has lower margins."""
        low, middle = (percentile(np.sort(self.margins, axis=None), share) for share in (25, 50))
        is_varied = margins.min() < margins.max() and not _are_whole(margins).all()
        return is_varied and percentile(np.sort(margins), 25) >= 2 * low - middle

    def agreement(self, n_models: int) -> float:
        """How well the means of that many of its models follow the others'. One model alone gives no yardstick."""
        n_apart = min(n_models, len(self.margins) // 2)
        return _fit(_means(self.margins[:n_apart]), [_StoredModels(self.margins[n_apart:])]) if n_apart else 0


def _means(margins: Floats) -> Doubles:
    return np.clip(margins, -100, 100).mean(axis=0).astype(np.float64)


def _ranks(values: Doubles) -> Doubles:
    """Ranks that are centred and of length 1, so that their product is a correlation."""
    return _normalised(np.unique(values, return_inverse=True)[1])


def _normalised(ranks: Ints) -> Doubles:
    centred: Doubles = ranks - ranks.mean()
    return centred / max(float(np.linalg.norm(centred)), 1e-12)


def _row_fits(margins: Floats, references: list[_StoredModels]) -> Doubles:
    """Each model's best rank correlation with any of the references. Ties are in any order."""
    order = margins.argsort(axis=1)
    places = _normalised(np.arange(margins.shape[1]))
    return reduce(np.maximum, (reference.ranks[order] @ places for reference in references))


def _fit(means: Doubles, references: list[_StoredModels]) -> float:
    """The best rank correlation of the means with any of the references."""
    ranks = _ranks(means)
    return max(float(ranks @ reference.ranks) for reference in references)


def _median(values: Any) -> float:
    """The median, without numpy.median, whose import of numpy.ma takes longer than all these checks."""
    return percentile(np.sort(values, axis=None).astype(np.float64), 50)


class Disorder(NamedTuple):
    """The models that do not follow the others on one subset."""

    rows: Ints
    cause: str


class OrderCheck:
    """Compares a user's margins with the store's pretrain models and oracles, on a probe of each subset."""

    def __init__(self, context: Context, subsets: list[str], n_models: int | None = None) -> None:
        self._context = context
        self._catalog = context.catalog
        self._subsets = context.subsets
        self._n_stored = min(_MODELS_USED, n_models or _MODELS_USED)
        self._ids = {subset: self._subsets.probe(subset, _SAMPLES_USED) for subset in subsets}
        references = [(PRETRAIN, None), (ORACLE, context.forget_set)]
        self._keys = [self._catalog.find(*each) for each in references if self._catalog.has(*each)]
        # Pretrain says little of how a model that never saw the forget set does on it.
        self._has_oracles = any(key.method == ORACLE for key in self._keys)
        self._references: dict[str, list[_StoredModels]] = {}
        for subset, ids in self._ids.items():
            copy_of = context.forget_set if subset == "forget" else None
            self._references[subset] = [self._reference(key, ids, copy_of) for key in self._keys]
        self._seen: dict[str, _StoredModels] = {}

    def diagnosis(self, ensemble: Ensemble) -> str | None:
        """The likeliest mix-up: one that all models share, or else the models that are out of order."""
        if self._keys and (message := self._shared_mix_up(ensemble)):
            return message
        disorder = self.disorder(ensemble)
        return disorder and f"has {ensemble.name_of(disorder.rows)}{ensemble.when} {disorder.cause}"

    def disorder(self, margins: Any) -> Disorder | None:
        """Finds the models that look like the references, but shuffled. A store with none compares them together."""
        for subset, ids in self._ids.items():
            may_be_unlearned = subset == "forget" and (len(self._ids) > 1 or not self._has_oracles)
            if len(ids) < _FEWEST_SHUFFLED or may_be_unlearned:
                continue
            references = self._references[subset] or [self._first_seen(subset, margins)]
            reference = references[-1]
            usual = reference.usual_fit
            noise = (len(ids) - 1) ** -0.5
            if (least := min(usual / 4, usual - 4 * noise)) <= 0:
                continue
            fits = np.empty(len(margins))
            for start in range(0, len(margins), _MODELS_AT_ONCE):
                rows = slice(start, start + _MODELS_AT_ONCE)
                fits[rows] = _row_fits(margins[rows, ids], references)
            if found := [row for row in np.flatnonzero(fits < least) if reference.is_like(margins[row, ids])]:
                return Disorder(
                    np.array(found),
                    f"out of step with other models on {subset}, from sample to sample (correlation "
                    f"{fits[found].max():.2f}, where {usual:.2f} is usual). The columns may be in another order "
                    "(a shuffled loader?).",
                )
        return None

    def _first_seen(self, subset: str, margins: Any) -> _StoredModels:
        """The first models that this check is given, which may come one at a time."""
        seen = self._seen.get(subset)
        if (n_seen := len(seen.margins) if seen else 0) < _MODELS_USED:
            more = margins[: _MODELS_USED - n_seen, self._ids[subset]]
            self._seen[subset] = _StoredModels(np.concatenate([seen.margins, more]) if seen else more)
        return seen if seen and n_seen > 1 else self._seen[subset]

    def _reference(self, key: EnsembleKey, ids: Ints, copy_of: int | None = None) -> _StoredModels:
        global _recent
        catalog = self._catalog
        model_ids = catalog.model_ids(key)[: self._n_stored]
        # A segment's name is random and its contents never change, so the names say which values these are.
        segments = tuple(segment.shard_path("margins", 0) for segment in catalog.holders(key, "margins", "train"))
        identity = (catalog.where, segments, model_ids.tobytes(), ids.tobytes(), copy_of)
        if not segments or (reference := _recent.get(identity)) is None:
            reference = _StoredModels(catalog.read(key, "margins", model_ids, ids, copy_of))
            _recent = dict([*list(_recent.items())[1 - _REFERENCES_KEPT :], (identity, reference)])
        return reference

    def _shared_mix_up(self, ensemble: Ensemble) -> str | None:
        margins = ensemble[:_MODELS_USED]
        if ensemble.logits is None and (message := self._wrong_quantity(margins)):
            return message
        means = {split: _means(margins[:, ids]) for split, ids in self._ids.items() if len(ids) >= _FEWEST_ORDERED}
        varied = [split for split, own in means.items() if own.min() < own.max()]
        comparable = [split for split in varied if split != "forget" or self._has_oracles]
        fits = {split: _fit(means[split], self._references[split]) for split in comparable}
        for split, fit in fits.items():
            if fit < 1 - _CLEARLY_BETTER:
                best, cause = max(self._other_orders(ensemble, split), default=(0, ""))
                if best > max(_CLEARLY_RELATED, fit + _CLEARLY_BETTER):
                    correlations = f"correlation {best:.2f}, not {fit:.2f}"
                    return f"fits the store's {split} margins far better ({correlations}) if {cause}"
        for split, fit in fits.items():
            reference = self._references[split][-1]
            n_samples = len(means[split])
            # Shuffling leaves the margins as high as they were. Far lower ones are a method's own doing.
            is_high = _median(means[split]) >= percentile(np.sort(reference.means), 25)
            if fit < _UNRELATED and n_samples >= _FEWEST_SHUFFLED and is_high:
                expected = reference.agreement(len(margins))
                noise = (n_samples - 1) ** -0.5
                if expected > _CLEARLY_RELATED and fit < min(expected / 2, expected - 3 * noise):
                    return (
                        f"does not follow the store's {split} margins from sample to sample (correlation {fit:.2f}). "
                        "The columns may be in another order (a shuffled loader?), or belong to another forget set."
                    )
        return self._other_forget_set(margins)

    def _wrong_quantity(self, margins: Ensemble) -> str | None:
        split = max(self._ids, key=lambda name: (name != "forget", len(self._ids[name])))
        values = margins[:, np.concatenate(list(self._ids.values()))]
        lowest = values.min()
        highest = values.max()
        means = _means(margins[:, self._ids[split]])
        fits = [_fit(means, [reference]) for reference in self._references[split]]
        is_opposite = -min(fits) > max(_CLEARLY_RELATED, *fits) and len(means) >= _FEWEST_ORDERED
        is_confident = self._references[split][-1].means.max() > 1
        if is_opposite and lowest >= 0:
            return "looks like losses, not margins. Convert cross-entropy with -log(expm1(loss)), or give logits."
        if is_opposite:
            return "looks like margins with the sign flipped. A margin is high where the model is right."
        if lowest >= 0 and highest <= 1 and is_confident:
            return "looks like probabilities, not margins. Convert them with log(p / (1 - p)), or better, give logits."
        if -0.3 < highest <= 0 and is_confident and max(fits) > _CLEARLY_RELATED:
            return "looks like log-probabilities, not margins. Convert them with x - log(-expm1(x)), or give logits."
        return None

    def _other_orders(self, ensemble: Ensemble, split: str) -> Iterator[tuple[float, str]]:
        """How well this split would fit had its columns been written in another order, or for another forget set."""
        subsets = self._subsets
        ids = self._ids[split]
        lengths = subsets.lengths
        given = {array.subset for _, array in (ensemble.logits or ensemble).blocks if not array.came_by_id}
        margins = ensemble[:_MODELS_USED]
        references = self._references[split]

        def fit_of(columns: Ints) -> float:
            return _fit(_means(margins[:, columns]), references)

        if given == {split} and len(ensemble) == lengths[split] == len(ids):
            yield _fit(_means(ensemble[:, ids].T), references), "it is transposed. Give it as (model, sample)."
        if split == "forget" and split in given:
            cause = "its columns are in sorted order. They must follow the forget set's own order."
            yield fit_of(subsets.in_sorted_order(ids)), cause
        fix = "Put the training set in its original order, then the validation set."
        if {"all", "train"} & given and split in ("retain", "forget") and {"retain", "forget"} <= set(ensemble.splits):
            for first, second in (("retain", "forget"), ("forget", "retain")):
                columns = subsets.columns(split, ids) + (0 if split == first else lengths[first])
                yield fit_of(columns), f"its columns are {first}, then {second}. {fix}"
        if "all" in given and "val" in ensemble.splits and ensemble.splits == subsets.splits:
            yield fit_of((ids + lengths["val"]) % lengths["all"]), f"val comes first. {fix}"
        if split in given and split in ("retain", "forget"):
            for number in self._other_sets:
                if self._catalog.forget_set_size(number) == lengths["forget"]:
                    theirs = Subsets(self._catalog.dataset, self._catalog, number)
                    others = [self._reference(key, theirs.probe(split, _SAMPLES_USED)) for key in self._keys]
                    yield _fit(_means(margins[:, ids]), others), f"it belongs to forget set {number}. {_CHECK_SET}"

    @cached_property
    def _other_sets(self) -> list[int]:
        numbers = [] if self._catalog.is_raw_tree else self._catalog.forget_set_numbers()
        return [number for number in numbers if number != self._context.forget_set][:_MOST_OTHER_SETS]

    def _other_forget_set(self, margins: Ensemble) -> str | None:
        """Tells if the margins fell on another forget set's samples, which only the whole training set can show."""
        if not {"retain", "forget"} <= self._ids.keys() or self._keys[0].method != PRETRAIN or not self._other_sets:
            return None
        pretrain = self._references["retain"][0].means
        means = _means(margins[:, self._ids["retain"]])
        centred = pretrain - pretrain.mean()
        slope = centred @ (means - means.mean()) / max(centred @ centred, 1e-12)
        usual = slope * pretrain - means
        middle = _median(usual)
        spread = max(1.5 * _median(np.abs(usual - middle)), 1e-3)

        def falls(ids: Ints, copy_of: int | None) -> Doubles:
            before = self._reference(self._keys[0], ids, copy_of).means
            return (slope * before - _means(margins[:, ids]) - middle) / spread

        own = self._ids["forget"]
        forget_set = self._context.forget_set
        for number in self._other_sets:
            other = self._catalog.forget_indices(number)
            only_theirs = other[:_SAMPLES_USED][~self._subsets.has("forget", other[:_SAMPLES_USED])]
            fall = _median(falls(only_theirs, number)) if len(only_theirs) else 0
            if fall > 2 + 6 / max(len(only_theirs), 1) ** 0.5:
                only_ours = own[~np.isin(own, other)]
                if not len(only_ours) or fall > 3 * falls(only_ours, forget_set).mean():
                    return f"has its margins lowered on forget set {number}, not on set {forget_set}. {_CHECK_SET}"
        return None
