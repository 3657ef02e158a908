"""The per-sample work of an audit: which models each family of metrics takes, and what it measures on a block."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Floats
from easydub_store.metrics import attacks, forgetting_quality, two_sample
from easydub_store.query.engine.tasks import Job
from easydub_store.query.selection import Pair, Side, all_oracles
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import PRETRAIN

PER_SAMPLE_NAMES = (
    *("ks", "ks_p_value", "wasserstein", "ulira_fixed_tpr", "ulira_fixed_accuracy", "ulira_single_tpr"),
    *("lira_online", "lira_offline", "epsilon", "accuracy", "memorisation"),
)

_FEWEST_TO_FIT = 3  # models for a normal, with one held out


class Probe(NamedTuple):
    """One job of an audit. Its first rows are the named per-sample values."""

    kind: str
    job: Job
    names: tuple[str, ...]


def probes(catalog: Catalog, pair: Pair, splits: tuple[str, ...], origin: str | None) -> Iterator[Probe]:
    """Those that the numbers of models allow. `pair` may be two sets of oracles."""
    unlearned, oracle, number = pair
    on_forget = tuple(split for split in splits if split == "forget")

    def probe(
        kind: str, sides: tuple[Side, ...], where: tuple[str, ...], names: tuple[str, ...], n_more: int = 0
    ) -> list[Probe]:
        return [Probe(kind, Job(sides, number, where, _MEASURES[kind], len(names) + n_more), names)] if where else []

    yield from probe("distance", (unlearned, oracle), splits, ("ks", "ks_p_value", "wasserstein"))
    if min(len(unlearned.model_ids), len(oracle.model_ids)) >= _FEWEST_TO_FIT:
        yield from probe("ulira", (unlearned, oracle), splits, ("ulira_fixed_tpr", "ulira_fixed_accuracy"))
        yield from probe("neurips", (unlearned, oracle), on_forget, ("epsilon",))
    if sides := _attack_sides(catalog, pair, origin):
        n_scored = len(sides[0].model_ids) + len(sides[1].model_ids)
        yield from probe("lira", sides, on_forget, ("ulira_single_tpr", "lira_online", "lira_offline"), 2 * n_scored)
    if catalog.n_classes() and (correct := _with_logits(catalog, unlearned)) and (catalog.labels() >= 0).all():
        yield from probe("accuracy", (correct,), splits, ("accuracy",))
        if reference := _with_logits(catalog, oracle):
            yield from probe("memorisation", (correct, reference), on_forget, ("memorisation",))


def oracle_pair(catalog: Catalog, pair: Pair, origin: str | None) -> Pair | None:
    """Disjoint oracles, at the pair's own counts where there are enough, and otherwise as near as they allow."""
    key, ids, _ = all_oracles(catalog, pair.forget_set, origin)
    n_models, n_oracles = len(pair.unlearned.model_ids), len(pair.oracle.model_ids)
    if n_models + n_oracles > len(ids):
        n_models = min(n_models, len(ids) // 2)
        n_oracles = min(n_oracles, len(ids) - n_models)
    return (
        Pair(Side(key, ids[len(ids) - n_models :]), Side(key, ids[:n_oracles]), pair.forget_set) if n_models else None
    )


def _attack_sides(catalog: Catalog, pair: Pair, origin: str | None) -> tuple[Side, ...] | None:
    """Targets, non-members, and the shadows trained with and without the set. No model plays two parts.

    Methods start from the lowest pretrain ids, so the shadows are the highest.
    """
    if (PRETRAIN, None) not in catalog.families():
        return None
    pretrain, (key, oracles) = catalog.find(PRETRAIN, None), all_oracles(catalog, pair.forget_set, origin)[:2]
    trained = catalog.model_ids(pretrain)
    n_shadows = min(len(trained), len(oracles)) // 2
    spare = oracles[n_shadows:]
    if n_shadows < _FEWEST_TO_FIT:
        return None
    targets = Side(pair.unlearned.key, pair.unlearned.model_ids[: len(trained) - n_shadows])
    if targets.key == key:
        targets, spare = Side(key, spare[: len(spare) // 2]), spare[len(spare) // 2 :]
    return targets, Side(key, spare), Side(pretrain, trained[-n_shadows:]), Side(key, oracles[:n_shadows])


def _with_logits(catalog: Catalog, side: Side) -> Side | None:
    ids = np.intersect1d(side.model_ids, catalog.model_ids(side.key, "logits"))
    return Side(side.key, ids, "correct") if len(ids) else None


def _finite(margins: Floats) -> Floats:
    return margins if np.isfinite(margins).all() else np.nan_to_num(margins, posinf=100, neginf=-100)


def _distance(unlearned: Floats, oracle: Floats) -> Doubles:
    ks, wasserstein = two_sample.ks_and_wasserstein(_finite(unlearned), _finite(oracle))
    return np.array([ks, two_sample.ks_p_values(ks, len(unlearned), len(oracle)), wasserstein])


def _ulira(unlearned: Floats, oracle: Floats) -> Doubles:
    rates = np.empty((2, unlearned.shape[1]))
    for start in range(0, rates.shape[1], 500):  # its float64 temporaries are many times the block
        u, o = (_finite(side[:, start : start + 500]) for side in (unlearned, oracle))
        rates[:, start : start + 500] = attacks.held_out_hit_rate(u, o), attacks.held_out_hit_rate(o, u)
    return np.array([rates[0], rates.mean(axis=0)])


def _neurips(unlearned: Floats, oracle: Floats) -> Doubles:
    return forgetting_quality.epsilons(_finite(unlearned), _finite(oracle))[None]


def _lira(targets: Floats, non_members: Floats, trained_with: Floats, trained_without: Floats) -> Doubles:
    """After the named rows come every model's online scores, targets first, and then its offline ones."""
    scored, shadows = _finite(np.concatenate([targets, non_members])), (_finite(trained_with), _finite(trained_without))
    single = attacks.single_model_log_ratio(scored[: len(targets)], *shadows) > 0
    online, offline = attacks.lira_scores(scored, *shadows)
    return np.vstack(
        [
            single.mean(axis=0),
            online[: len(targets)].mean(axis=0),
            offline[: len(targets)].mean(axis=0),
            online,
            offline,
        ]
    )


def _accuracy(correct: Floats) -> Doubles:
    return np.array([correct.mean(axis=0, dtype=np.float64)])


def _memorisation(correct: Floats, oracle_correct: Floats) -> Doubles:
    return _accuracy(correct) - _accuracy(oracle_correct)


_MEASURES: dict[str, Callable[..., Doubles]] = {
    "distance": _distance,
    "ulira": _ulira,
    "neurips": _neurips,
    "lira": _lira,
    "accuracy": _accuracy,
    "memorisation": _memorisation,
}
