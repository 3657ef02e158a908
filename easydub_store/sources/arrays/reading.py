"""A user's values in, checked ensembles out, with one line that says how they were read."""

from collections import defaultdict
from typing import Any, NamedTuple

from easydub_store._base.arguments import check_choice, check_count
from easydub_store._base.errors import FileError, StoreError, naming
from easydub_store._base.limits import MAX_ID
from easydub_store._base.notices import hint, logger, warn
from easydub_store._base.wording import plural, some
from easydub_store.sources.arrays.context import Context, Portion
from easydub_store.sources.arrays.plausibility import check_plausible
from easydub_store.sources.arrays.portions import portions_of
from easydub_store.sources.arrays.results import Results, assemble
from easydub_store.sources.arrays.suspects import Storing, checked_models
from easydub_store.sources.arrays.vocabulary import AXES, kind_of
from easydub_store.sources.files.containers import name_of
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.selection import Selection


class Input(NamedTuple):
    results: list[Results]  # one for each epoch
    summary: str


def context_for(catalog: Catalog, selection: Selection, options: dict[str, Any], evaluate: Any) -> Context:
    """`options` are a public function's `locals()`."""
    quantity, key, axes = options["quantity"], options["key"], options["axes"] or ()
    check_choice("quantity", quantity or "margins", ("margins", "logits"))
    names = tuple(str(name).strip() for name in (axes.split(",") if isinstance(axes, str) else axes))
    kinds = [kind_of(name) for name in names]
    if names and ("" in kinds or "s" not in kinds or len(set(kinds)) < len(kinds)):
        raise StoreError(
            f"`axes=` is {some(names)}. Name each axis once, sample among them, from: {some(AXES.values())}."
        )
    for epoch in selection.epochs:
        check_count("epoch", epoch, least=0)
    splits = list(selection.splits_in(catalog)) if selection.splits else []
    forget_set = next(map(int, selection.forget_sets), None)
    return Context(catalog, forget_set, splits, quantity, None if key is None else str(key), evaluate, names)


def read_and_tell(
    source: Any, context: Context, selection: Selection, storing: Storing | None = None, insists: bool = False
) -> list[Results]:
    """Python shows the line unasked where something was skipped, and otherwise to those who ask for hints."""
    results, summary = read_input(source, context, [int(epoch) for epoch in selection.epochs], storing)
    (logger.warning if insists or context.skipped else hint)(summary)
    for note in context.notes.values():
        logger.warning(note)
    check_plausible(results[0], context, name_of(source), selection.n_models)
    return results


def read_input(source: Any, context: Context, epochs: list[int], storing: Storing | None = None) -> Input:
    """`epochs` chooses among those that the input has; where it has none, it names the one."""
    where = name_of(source)
    with naming(where):
        portions, n_files = portions_of(source, context)
        by_epoch: dict[int | None, list[Portion]] = defaultdict(list)
        for portion in portions:
            by_epoch[epochs[0] if portion.epoch is None and len(epochs) == 1 else portion.epoch].append(portion)
        if absent := [epoch for epoch in epochs if epoch not in by_epoch]:
            raise FileError(f"has no epoch {some(absent)}", f"Its epochs are: {some(by_epoch, 20)}.")
        if wrong := [epoch for epoch in by_epoch if not 0 <= (epoch or 0) <= MAX_ID]:
            raise FileError(f"has epoch {wrong[0]}", "Count epochs from 0.")
        chosen = sorted(epochs or by_epoch, key=lambda epoch: -1 if epoch is None else epoch)
        results = [assemble(by_epoch[epoch], epoch, context, where) for epoch in chosen]
        results = [checked_models(ensemble, where, storing) for ensemble in results]
    if storing and results[-1].model_ids is None and any(portion.has_own_ids for portion in portions):
        warn(
            f"{where} has model ids that repeat or are out of range, so models {some(results[-1].names, 3)} get the "
            "next free ids, in that order. Mind that `compare(paired=True)` pairs models by id."
        )
    return Input(results, _summary(results, n_files, context))


def _summary(results: list[Results], n_files: int, context: Context) -> str:
    last, covers = results[-1], context.covers
    counts = sorted({len(ensemble.margins) for ensemble in results})
    n_samples = sum(covers.lengths[cover] for cover in covers.smallest(last.splits))
    models = f"{counts[0]:,} to {counts[-1]:,} models" if counts[1:] else plural(counts[0], "model")
    facts = [f"Read {models} × {plural(n_samples, 'sample')} of {'margins' if last.logits is None else 'logits'}"]
    if last.splits != covers.splits:
        facts[0] += f" on {' and '.join(last.splits)}"
    if last.epoch is not None or results[1:]:
        facts.append(f"at epoch{'s' if results[1:] else ''} {some(ensemble.epoch for ensemble in results)}")
    if n_files:
        facts.append(f"from {plural(n_files, 'file')}")
    if context.accuracy is not None:
        facts.append(f"with an accuracy of {context.accuracy:.2%}")
    skipped = f"; skipped {some(dict.fromkeys(context.skipped), 6)}" if context.skipped else ""
    return f"{', '.join(facts)}{skipped}."
