"""From a user's options to the models that stand on each side of each comparison."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from easydub_store._base.arguments import as_list, check_choice, check_count
from easydub_store._base.arrays import Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import hint, warn
from easydub_store._base.wording import plural, some
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS, EnsembleKey

ORIGINS = ("ingested", "added", "trained")


class Side(NamedTuple):
    key: EnsembleKey
    model_ids: Ints
    values: Literal["margins", "correct"] = "margins"  # correct is 1 where a model's top logit is the label's


class Pair(NamedTuple):
    """An ensemble and the oracles that it is scored against."""

    unlearned: Side
    oracle: Side
    forget_set: int

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.unlearned.model_ids), len(self.oracle.model_ids)


@dataclass(frozen=True)
class Counts:
    """How many models stand on each side, and of which origin the oracles are."""

    n_models: int | None = None
    n_oracles: int | None = None
    origin: str | None = None

    def __post_init__(self) -> None:
        check_count("n_models", self.n_models)
        check_count("n_oracles", self.n_oracles)
        if self.origin is not None:
            check_choice("origin", self.origin, ORIGINS)


def choose_splits(catalog: Catalog, split: Any) -> tuple[str, ...]:
    asked = as_list(split)
    for name in asked:
        check_choice("split", name, SPLITS)
    if catalog.dataset.n_val:
        return tuple(name for name in SPLITS if name in asked or not asked)
    if "val" in asked:
        raise StoreError(f"{catalog.where} has no validation samples. Ask for retain or forget.")
    return tuple(name for name in SPLITS[:2] if name in asked or not asked)


def splits_held(catalog: Catalog, pairs: list[Pair], splits: tuple[str, ...]) -> list[tuple[str, ...]]:
    """For each pair, those of the splits that its method was added with."""
    held = [tuple(split for split in splits if split in catalog.splits(pair.unlearned.key)) for pair in pairs]
    if not any(held):
        key = pairs[0].unlearned.key
        raise StoreError(f"{key} was added with only these splits: {some(catalog.splits(key))}.")
    return held


def choose_ensembles(
    catalog: Catalog, method: Any, forget_set: Any, epoch: Any = None
) -> list[tuple[EnsembleKey, int]]:
    """Each ensemble to score, with its forget set. Combinations that do not exist are passed over, unless none does."""
    methods, epochs = as_list(method) or [PRETRAIN], as_list(epoch)
    asked_sets = sorted(catalog.check_forget_set(number) for number in as_list(forget_set))
    families = catalog.families()
    numbers = [catalog.oracles(z).forget_set or 0 for z in asked_sets]
    numbers = numbers or [z for z in catalog.forget_set_numbers() if (ORACLE, z) in families]
    if not numbers:
        raise StoreError(
            f"{catalog.where} has no oracles to score against. Bring them in with `build_store()` or `train_models()`."
        )
    if ORACLE in methods:
        raise StoreError(
            "The oracles cannot be scored against themselves. For what they score apart, use `floor='oracles'`."
        )
    named = [name for name in methods if name != "all"]
    methods = list(dict.fromkeys([name for name in catalog.methods() if name != ORACLE and "all" in methods] + named))

    chosen = []
    for number in numbers:
        for name in methods:
            family = (name, None if name == PRETRAIN else number)
            found = catalog.epochs(*family) if family in families else []
            # Pretrain is the baseline beside a method at any epoch.
            keeps_all = not epochs or (name == PRETRAIN and len(methods) > 1)
            chosen += [(EnsembleKey(*family, e), number) for e in found if keeps_all or e in epochs]
    for name in named or methods[:1] or [PRETRAIN]:
        if (named or not chosen) and not any(key.method == name for key, _ in chosen):
            catalog.find(name, numbers[0], epochs[0] if epochs else None)  # raises, with what there is instead
    return chosen


def pair_up(
    catalog: Catalog, ensembles: list[tuple[EnsembleKey, int]], counts: Counts, hints: bool = True
) -> list[Pair]:
    """The lowest N model ids on both sides, N being `n_models` or else the smaller ensemble's size."""
    pairs, unused, mixed = [], set(), set()
    for key, number in ensembles:
        oracles = all_oracles(catalog, number, counts.origin)
        models = Side(key, catalog.model_ids(key))
        n_models = counts.n_models or min(len(models.model_ids), len(oracles.model_ids))
        n_oracles = counts.n_oracles or n_models
        pair = Pair(
            lowest(models, n_models, "`n_models=`"), lowest(oracles, n_oracles, "`n_models=` or `n_oracles=`"), number
        )
        pairs.append(pair)
        if counts.n_oracles is None and n_oracles < len(oracles.model_ids):
            unused.add((n_oracles, len(oracles.model_ids)))
        if len(origins_of(catalog, pair.oracle)) > 1:
            mixed.add(number)
    if unused and hints:
        used, held = min(unused)
        hint(f"Using {used} of {held} oracles. `n_oracles={held}` uses them all and lowers the floor.")
    if mixed:
        warn(f"The oracles of forget set {some(sorted(mixed))} are of mixed origin. `origin='ingested'` keeps to one.")
    return pairs


def with_baselines(catalog: Catalog, pairs: list[Pair]) -> list[Pair]:
    """Adds pretrain at each forget set and pair of model counts: what doing nothing would score."""
    key = catalog.find(PRETRAIN, None) if (PRETRAIN, None) in catalog.families() else None
    settings = {(pair.forget_set, pair.sizes): pair for pair in pairs}
    covered = {(pair.forget_set, pair.sizes) for pair in pairs if pair.unlearned.key.method == PRETRAIN}
    baselines = []
    for pair in (pair for setting, pair in settings.items() if setting not in covered):
        if key and len(ids := catalog.model_ids(key)) >= pair.sizes[0]:
            baselines.append(pair._replace(unlearned=Side(key, ids[: pair.sizes[0]])))
        else:
            warn(
                f"{catalog.where} has fewer than {pair.sizes[0]} pretrain models, "
                "so there is no do-nothing score at that count."
            )
    return pairs + baselines


def all_oracles(catalog: Catalog, forget_set: int, origin: str | None) -> Side:
    key = catalog.oracles(forget_set)
    model_ids = catalog.model_ids(key, origin=origin)
    if not len(model_ids):
        raise StoreError(f"None of the oracles of forget set {forget_set} was {origin}. Leave out `origin=`.")
    return Side(key, model_ids)


def origins_of(catalog: Catalog, side: Side) -> list[str]:
    chosen = set(side.model_ids.tolist())
    return [o for o in ORIGINS if not chosen.isdisjoint(catalog.model_ids(side.key, origin=o).tolist())]


def lowest(side: Side, count: int, option: str) -> Side:
    if count > len(side.model_ids):
        raise StoreError(f"{side.key} has {plural(len(side.model_ids), 'model')}, not {count:,}. Lower {option}.")
    return Side(side.key, side.model_ids[:count])
