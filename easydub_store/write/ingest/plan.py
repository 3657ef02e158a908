"""What an ingest has to read: the parts that the store lacks, and stored ones whose files may have changed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from easydub_store._base.errors import StoreError
from easydub_store._base.notices import warn
from easydub_store._base.wording import plural, some
from easydub_store.sources.tree.assemble import Assembler, Parts, Unit, whole_parts
from easydub_store.sources.tree.folders import Family, Tree
from easydub_store.storage.keys import EnsembleKey, Part
from easydub_store.storage.snapshot import Snapshot


@dataclass
class IngestPlan:
    new: list[Unit] = field(default_factory=list)
    to_compare: list[Unit] = field(default_factory=list)


def whole_ensembles(tree: Tree, families: list[Family], forget_sets: list[int], logits: bool) -> list[Unit]:
    """Every model of the families, with all that a store keeps of it."""
    units, without_logits = [], []
    for family in families:
        logit_models = tree.models(family, "logits") if logits else {}
        for epoch, model_ids in tree.models(family).items():
            key = EnsembleKey(*family, epoch)
            parts = whole_parts(tree, key, "margins", forget_sets)
            if epoch in logit_models:
                parts |= whole_parts(tree, key, "logits", forget_sets)
            elif logits:
                without_logits.append(key)
            slots = [slot for quantity, part in parts for slot in tree.slots(family, quantity, part)]
            elsewhere = {model for slot in slots for its_epoch, model in tree.files(slot) if its_epoch == epoch}
            units.append(Unit(key, tuple(sorted(elsewhere.union(model_ids))), parts))
    if units and len(without_logits) == len(units):
        raise StoreError(f"{tree.where} has no logit files. Download its logits folder, or leave out `logits=True`.")
    if without_logits:
        warn(f"{tree.where} has no logits for {some(without_logits, 3)}. Only margins are ingested there.")
    return units


def make_plan(
    assembler: Assembler, base: Snapshot | None, wanted: Iterable[Unit], n_models: int | None, skip_incomplete: bool
) -> IngestPlan:
    plan = IngestPlan()
    for unit in wanted:
        lacking = _lacking_parts(base, unit)
        model_ids = _complete_models(assembler, unit, lacking) if skip_incomplete else unit.model_ids
        unit = unit._replace(model_ids=model_ids[:n_models])
        groups: dict[Parts, list[int]] = defaultdict(list)
        for model_id in unit.model_ids:
            for parts in _by_segment(lacking[model_id]):
                groups[parts].append(model_id)
        plan.new += [Unit(unit.key, tuple(ids), parts) for parts, ids in groups.items()]
        if base:
            _check_ids_are_free(assembler, base, unit.key)
            plan.to_compare += _possibly_changed(assembler, base, unit)
    return plan


def _lacking_parts(base: Snapshot | None, unit: Unit) -> dict[int, Parts]:
    held = {
        part: {model for segment in base.holders(unit.key, *part) for model in segment.model_ids} if base else set()
        for part in unit.parts
    }
    return {model: frozenset(part for part in unit.parts if model not in held[part]) for model in unit.model_ids}


def _by_segment(parts: Parts) -> list[Parts]:
    """A segment has one sample axis, so margins and logits share one only if they cover the same samples."""
    margins, logits = (frozenset(part for part in parts if part[0] == quantity) for quantity in ("margins", "logits"))
    spans = [{part for _, part in side if isinstance(part, str)} for side in (margins, logits)]
    groups = [margins, logits] if all(spans) and spans[0] != spans[1] else [parts]
    return [group for group in groups if group]


def _has_files(assembler: Assembler, key: EnsembleKey, parts: Parts, model_ids: Iterable[int]) -> list[int]:
    slots = [assembler.tree.files(slot) for slot in assembler.slots(key, parts)]
    return [model for model in model_ids if all((key.epoch, model) in files for files in slots)]


def _complete_models(assembler: Assembler, unit: Unit, lacking: dict[int, Parts]) -> tuple[int, ...]:
    complete = {parts: set(_has_files(assembler, unit.key, parts, unit.model_ids)) for parts in set(lacking.values())}
    if skipped := [model for model in unit.model_ids if model not in complete[lacking[model]]]:
        warn(f"Skipped {plural(len(skipped), 'incomplete model')} of {unit.key}: {some(skipped)}.")
    return tuple(model for model in unit.model_ids if model not in skipped)


def _check_ids_are_free(assembler: Assembler, base: Snapshot, key: EnsembleKey) -> None:
    origins = {model: s.origin for s in base.segments(key) if s.origin != "ingested" for model in s.model_ids}
    for slot in assembler.slots(key, [("margins", "train")])[:1] if origins else []:
        for (epoch, model), file in assembler.tree.files(slot).items():
            if epoch == key.epoch and model in origins:
                assembler.problems.add_clash(file.path, f"clashes with a model that was {origins[model]} under its id")


def _possibly_changed(assembler: Assembler, base: Snapshot, wanted: Unit) -> Iterator[Unit]:
    spans: list[Part] = ["train", "val"]
    candidates = wanted.parts | {(quantity, span) for quantity, _ in wanted.parts for span in spans}
    for segment in base.segments(wanted.key):
        if segment.origin != "ingested":
            continue
        held = frozenset(part for part in candidates if segment in base.holders(wanted.key, *part))
        stored = Unit(wanted.key, segment.model_ids, held)
        stamps = assembler.stamps(stored)
        for name, (quantity, parts) in stored.arrays().items():
            suspect = frozenset((quantity, part) for part in parts) & wanted.parts
            if suspect and stamps[name] != segment.arrays[name].source:
                chosen = sorted(set(segment.model_ids) & set(wanted.model_ids))
                yield Unit(wanted.key, tuple(_has_files(assembler, wanted.key, suspect, chosen)), suspect)
