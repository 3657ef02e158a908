"""The changes between two versions, and the version that a run of changes makes."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from msgspec.structs import asdict, replace

from easydub_store.storage.manifest import Changes, ForgetSet, LogEntry, Manifest, Model, OfEnsemble, Page, Segment

_KINDS = ("tables", "forget_sets", "reservations", "removals", "segments", "models")


def contents(source: Manifest | Changes) -> Changes:
    """The records alone, without the number, time or tags of their version."""
    dropped = source.dropped if isinstance(source, Changes) else {}
    return Changes(source.dataset, dropped=dropped, **{kind: getattr(source, kind) for kind in _KINDS})


def as_whole_entry(manifest: Manifest) -> LogEntry:
    """A version's entry, with the records of its pages among its own."""
    return replace(manifest.entry, **asdict(contents(manifest)))


def between(old: Manifest, new: Manifest) -> Changes:
    """The changes that turn `old` into `new`."""
    added, dropped = {}, {}
    for kind in _KINDS:
        before, after = getattr(old, kind), getattr(new, kind)
        if kind != "tables" and after[: len(before)] == before:  # as after most appends, and quick to see
            added[kind] = after[len(before) :]
            continue
        before, after = _by_name(before), _by_name(after)
        added[kind] = _as_field(kind, {name: each for name, each in after.items() if before.get(name) != each})
        if gone := before.keys() - after.keys():
            dropped[kind] = tuple(sorted(gone))
    return Changes(None if old.dataset == new.dataset else new.dataset, dropped=dropped, **added)


def combine(layers: Sequence[Changes], is_whole: bool) -> Changes:
    """Join consecutive changes, oldest first, into one. If they make a whole version, it lists nothing as dropped."""
    fields, dropped = {}, {}
    for kind in _KINDS:
        records: dict[str, Any] = {}
        gone: set[str] = set()
        for layer in layers:
            for name in layer.dropped.get(kind, ()):
                records.pop(name, None)
                gone.add(name)
            records |= _by_name(getattr(layer, kind))
        fields[kind] = _as_field(kind, records)
        if gone and not is_whole:
            dropped[kind] = tuple(sorted(gone))
    dataset = next((layer.dataset for layer in reversed(layers) if layer.dataset), None)
    return Changes(dataset, dropped=dropped, **fields)


def manifest_of(entry: LogEntry, pages: dict[Page, Changes]) -> Manifest:
    whole = combine([*pages.values(), entry], is_whole=True) if pages else entry
    if whole.dataset is None:
        raise ValueError("it has no dataset")
    ensembles = defaultdict(list)
    for segment in whole.segments:
        ensembles[segment.key].append(segment)
    return Manifest(
        dataset=whole.dataset,
        tables=whole.tables,
        forget_sets=tuple(sorted(whole.forget_sets, key=attrgetter("number"))),
        reservations=whole.reservations,
        ensembles={key: tuple(segments) for key, segments in ensembles.items()},
        models=whole.models,
        removals=whole.removals,
        tags=entry.tags,
        first_kept=entry.first_kept,
        spared=entry.spared,
        last_prune=entry.last_prune,
        next_forget_set=entry.next_forget_set,
        entry=entry,
        pages=pages,
    )


def _by_name(records: Any) -> dict[str, Any]:
    return records if isinstance(records, dict) else {_name_of(record): record for record in records}


def _name_of(record: ForgetSet | OfEnsemble) -> str:
    if isinstance(record, Segment):
        return record.id
    if isinstance(record, ForgetSet):
        return str(record.number)
    ensemble = f"{record.forget_set or ''}/{'' if record.epoch is None else record.epoch}/{record.method}"
    return f"{record.model_id}/{ensemble}" if isinstance(record, Model) else ensemble


def _as_field(kind: str, records: dict[str, Any]) -> Any:
    return records if kind == "tables" else tuple(records.values())
