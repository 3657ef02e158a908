"""Labels, which the published tree lacks: given by the user, or recovered from logits and margins."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from easydub_store._base.arrays import Doubles, Floats, Ints, as_numbers
from easydub_store._base.errors import StoreError, naming
from easydub_store._base.notices import warn
from easydub_store._base.wording import plural
from easydub_store.metrics.margins import margins_for
from easydub_store.sources.arrays.indices import checked_labels
from easydub_store.sources.files.containers import contents_of, name_of
from easydub_store.sources.tree.assemble import Assembler, Unit, whole_parts
from easydub_store.sources.tree.folders import Family
from easydub_store.sources.tree.problems import Problems
from easydub_store.storage.keys import EnsembleKey

_MOST_MODELS = 5
_LEAST_NOISE, _MOST_NOISE = 1e-4, 0.05


def find_labels(assembler: Assembler, families: list[Family], given: Any, stored: Ints) -> Ints:
    """The labels after this ingest, with -1 where unknown."""
    tree, dataset = assembler.tree, assembler.dataset
    assert dataset
    if given is None and (stored >= 0).all():
        return stored
    in_tree = tree.labels_file() if given is None else None
    recovered = _recover(assembler, families, quietly=given is not None or in_tree is not None)
    if given is None and in_tree is None:
        return stored if recovered is None else np.where(stored >= 0, stored, recovered)

    where = tree.backend.where(in_tree.path) if in_tree else name_of(given, "labels")
    with naming(where):
        values = tree.load(in_tree) if in_tree else as_numbers(contents_of(given), where)
        labels = checked_labels(values, dataset.n_samples, dataset.n_classes)
    for other, source in ((recovered, "the tree's logits and margins"), (stored, "the store's labels")):
        if other is not None and (differ := (other >= 0) & (other != labels)).any():
            first = differ.argmax()
            raise StoreError(
                f"{where} contradicts {source} on {plural(int(differ.sum()), 'sample')}: sample {first} is class "
                f"{other[first]}, not {labels[first]}. Give labels in the original order, or leave out `labels=`."
            )
    return labels


def _recover(assembler: Assembler, families: list[Family], quietly: bool) -> Ints | None:
    """The class whose margin is the stored one. Near ties between classes are settled by more models."""
    problems = Problems()
    errors, labels = None, None
    for logits, margins in _logits_and_margins(assembler, families, problems):
        with np.errstate(invalid="ignore"):
            error = np.nan_to_num(np.abs(_margin_of_each_class(logits) - margins[:, None]), nan=0)
            error /= 1 + np.minimum(np.abs(margins[:, None]), 1000) / 10
        errors = error if errors is None else np.maximum(errors, error)
        noise = max(_LEAST_NOISE, float(np.quantile(errors.min(axis=1), 0.99, method="lower")))
        if noise > _MOST_NOISE:
            labels = np.full(len(margins), -1)
            break
        fitting = errors <= 4 * noise
        labels = np.where(fitting.sum(axis=1) == 1, fitting.argmax(axis=1), -1)
        if (labels >= 0).all():
            break
    if not quietly and labels is not None and (labels < 0).any():
        n_unknown = plural(int((labels < 0).sum()), "sample")
        warn(f"For {n_unknown}, no single class turns the logits into the margins: the label is null. Try `labels=`.")
    elif not quietly and labels is None and problems:
        path, problem = next(iter(problems.found.items()))
        warn(f"Labels are null, since {path} {problem.cause}. {problem.fix}")
    return labels


def _logits_and_margins(
    assembler: Assembler, families: list[Family], problems: Problems
) -> Iterator[tuple[Floats, Floats]]:
    tree = assembler.tree
    quiet = Assembler(tree, assembler.dataset, assembler.indices, None, problems)

    def candidates() -> Iterator[Unit]:
        for family in families:
            if tree.source_quantity(family, "margins") == "margins":
                for epoch, model_ids in tree.models(family, "logits").items():
                    key = EnsembleKey(*family, epoch)
                    parts = whole_parts(tree, key, "margins", []) | whole_parts(tree, key, "logits", [])
                    yield from (Unit(key, (model_id,), parts) for model_id in model_ids[: 2 * _MOST_MODELS])

    loaded = (quiet.loader(unit, keep=True)(unit.model_ids[0]) for unit in islice(candidates(), 6 * _MOST_MODELS))
    return ((rows["logits"], rows["margins"]) for rows in islice(filter(None, loaded), _MOST_MODELS))


def _margin_of_each_class(logits: Floats) -> Doubles:
    top = logits.argmax(axis=1)
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        weights = np.exp(shifted)
        margins: Doubles = shifted - np.log(weights.sum(axis=1, keepdims=True) - weights)
    margins[np.arange(len(top)), top] = margins_for(logits, top)  # the subtraction above cancels for the top class
    return margins
