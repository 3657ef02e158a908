"""Checks that columns belong to the samples that the layout says they do."""

import numpy as np

from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.notices import warn
from easydub_store._base.wording import plural
from easydub_store.metrics.margins import margins_for
from easydub_store.sources.tree.assemble import Assembler, Parts, Unit
from easydub_store.sources.tree.folders import Slot
from easydub_store.sources.tree.problems import Problems
from easydub_store.storage.keys import PRETRAIN, EnsembleKey

_MODELS_COMPARED = 4
_ROUNDING = 0.05  # two evaluations of one model in half precision differ by about this much
_ENOUGH_SAMPLES = 5
_INDEX_FIX = "Use the index file that these models were evaluated with, or download both again."


def confirm_order(assembler: Assembler, number: int) -> Ints:
    """The order of a forget set's arrays: its index file's, unless pretrain's margins show that they are sorted."""
    tree, listed = assembler.tree, assembler.indices[number]
    path, ascending = tree.index_files[number].path, np.sort(listed)
    copies, train = _pretrain_pairs(assembler, number)
    if not len(copies):
        order_matters = any(z == number and tree.layout.rule(method, "forget") for method, z in tree.families)
        if order_matters and (listed != ascending).any():
            warn(f"{path} is not sorted. The forget arrays are assumed to follow it, but no pretrain files confirm it.")
        return listed
    order = ascending if _gap(copies, train[:, ascending]) < 0.5 * _gap(copies, train[:, listed]) else listed
    if not _fits(copies, train[:, order]):
        cause = f"does not select pretrain's margins of forget set {number} from the training set, as listed or sorted"
        assembler.problems.add(path, cause, _INDEX_FIX)
    elif order is ascending:
        warn(f"The arrays of forget set {number} are in sorted order, not that of {path}. The sorted order is used.")
    return order


def check_model(assembler: Assembler, unit: Unit, model_id: int, rows: dict[str, Floats]) -> None:
    """Every pretrain copy must fit its own model. One model's logits must give its margins."""
    if "margins" not in rows or ("margins", "train") not in unit.parts:
        return
    margins = rows["margins"]
    for quantity, number in unit.parts:
        if unit.key.method == PRETRAIN and quantity == "margins" and isinstance(number, int):
            copy = rows[f"forget_{number}_margins"]
            if len(copy) >= _ENOUGH_SAMPLES and not _fits(copy, margins[assembler.indices[number]]):
                path = assembler.loader(unit).path(assembler.slots(unit.key, [(quantity, number)])[0], model_id)
                assembler.problems.add(path, "does not match that model's margins on the training set", _INDEX_FIX)
    labels = assembler.labels
    if model_id == unit.model_ids[0] and "logits" in rows and labels is not None and len(labels) == len(margins):
        n_wrong = int((~np.isclose(margins_for(rows["logits"], labels), margins, rtol=0.05, atol=0.25)).sum())
        if n_wrong:
            assembler.doubts.add(
                f"The logits of model {model_id} of {unit.key} do not give its margins on {plural(n_wrong, 'sample')}. "
                "Both are kept as they are; check that its files are in the right order and from one run."
            )


def _pretrain_pairs(assembler: Assembler, number: int) -> tuple[Floats, Floats]:
    """A few models' copies of the forget columns, and the same models' margins on the whole training set."""
    tree = assembler.tree
    quantity = tree.source_quantity((PRETRAIN, None), "margins")
    copies = tree.files(Slot(PRETRAIN, number, quantity, "forget"))
    both = copies.keys() & tree.files(Slot(PRETRAIN, None, quantity, "train")).keys()
    # These files' own problems are reported when, and if, they are ingested.
    quiet = Assembler(tree, assembler.dataset, assembler.indices, assembler.labels, Problems())
    parts: Parts = frozenset({("margins", "train"), ("margins", number)})
    models = []
    for epoch, model_id in sorted(both, key=lambda key: (key[1], key[0] or 0))[: 4 * _MODELS_COMPARED]:
        unit = Unit(EnsembleKey(PRETRAIN, None, epoch), (model_id,), parts)
        if rows := quiet.loader(unit, keep=True)(model_id):
            models.append(rows)
        if len(models) == _MODELS_COMPARED:
            break
    return np.array([rows[f"forget_{number}_margins"] for rows in models]), np.array([m["margins"] for m in models])


def _gap(copies: Floats, columns: Floats) -> float:
    """How far two arrays are apart, a shift aside. The median over models lets one bad file be blamed alone."""
    difference = np.atleast_2d(np.clip(copies, -100, 100) - np.clip(columns, -100, 100))
    if difference.shape[1] > 1:
        difference = difference - np.median(difference, axis=1, keepdims=True)
    return float(np.median(np.abs(difference).mean(axis=1)))


def _fits(copies: Floats, columns: Floats) -> bool:
    """Unrelated samples would be about 1.4 times as far apart as they are spread."""
    if np.array_equal(copies, columns):
        return True
    spread = _gap(columns, np.zeros_like(columns)) if columns.shape[-1] > 1 else 0
    return _gap(copies, columns) <= _ROUNDING + 0.5 * spread
