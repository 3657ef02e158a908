"""What a reader must be told of a row: that the method damages the model, or that its score is not to be believed."""

import numpy as np

from easydub_store.metrics.jackknife import standard_error
from easydub_store.query.measures.measure import Figures
from easydub_store.query.pairs import Pair
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import PRETRAIN, SPLITS

_LEAST_FLATTERY = 0.1  # of a p95
_MOST_UNDEFINED = 0.05  # what a p95 overlooks too; margins in half precision tie by chance
_SAMPLES_PROBED = 1000
_SATURATED = 10


def has_forfeited(warnings: str) -> bool:
    """Whether a row with this `warnings` column ranks after every other. Such a concern comes first."""
    return warnings.startswith(("collapsed", "flagged"))


def is_saturated(figures: Figures) -> bool:
    """Near its ceiling KLOM takes only a few values, so leaving out a model often moves a p95 by nothing at all."""
    return any(floor[0] > _SATURATED for (_, name), floor in figures.items() if name == "floor_high")


def concerns(catalog: Catalog, pair: Pair, figures: Figures, do_nothing: Figures, request: Request) -> str:
    """`do_nothing` has pretrain's figures at the same counts, if there are any."""

    def is_damaged(split: str) -> bool:
        harmless = max(figures[split, "floor_high"][0], do_nothing.get((split, "p95"), [0])[0])
        p95 = figures[split, "p95"]
        return bool(p95[0] - np.nan_to_num(standard_error(p95)) > harmless)

    splits = [split for split in SPLITS if (split, "p95") in figures]
    found = {
        "flagged on": [split for split in splits if _is_flattered(figures, split)],
        "damages": [
            split for split in splits if split != "forget" and pair.key.method != PRETRAIN and is_damaged(split)
        ],
        "lacks": [split for split in request.splits_in(catalog) if split not in splits],
    }
    phrases = [f"{words} {', '.join(where)}" for words, where in found.items() if where]
    if (n_collapsed := _count_collapsed(catalog, pair)) == pair.unlearned.size:
        phrases.insert(0, "collapsed")
    elif n_collapsed:
        phrases.append(f"{n_collapsed} of its models collapsed")
    return "; ".join(phrases)


def _is_flattered(figures: Figures, split: str) -> bool:
    """Whether the samples that the formulas cannot score are enough to hide something."""
    hidden = figures[split, "worst_p95"][0] - figures[split, "p95"][0]
    [undefined] = figures.get((split, "undefined_share"), [0])
    return bool(hidden > _LEAST_FLATTERY or undefined > _MOST_UNDEFINED)


def _count_collapsed(catalog: Catalog, pair: Pair) -> int:
    """A network that ignores its input has one margin for each class at most."""
    key, model_ids, _ = pair.unlearned
    sample_ids = catalog.held(key).ids(0, _SAMPLES_PROBED)
    margins = np.sort(catalog.read(key, "margins", model_ids, sample_ids), axis=1)
    n_distinct = 1 + (margins[:, 1:] != margins[:, :-1]).sum(axis=1)
    return int((n_distinct <= min(catalog.n_classes() or 1, len(sample_ids) // 10)).sum())
