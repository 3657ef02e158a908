"""The changes between two versions, and several changes in a row as one."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from easydub_store.storage.ensembles import Ensembles
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.manifest import Changes, LogEntry, Manifest, Segment

_NAMING: dict[str, Callable[[Any], str]] = {
    "forget_sets": lambda record: str(record.number),
    "reservations": lambda record: f"{record.forget_set or ''}/{_text(record.epoch)}/{record.method}",
    "segments": attrgetter("id"),
    "models": lambda record: f"{record.model_id}/{_NAMING['reservations'](record)}",
}
_KINDS = ("tables", *_NAMING)


def contents(source: Manifest | Changes) -> Changes:
    """All that it holds, and nothing about its version."""
    dropped = source.dropped if isinstance(source, Changes) else {}
    return Changes(source.dataset, dropped=dropped, **{kind: getattr(source, kind) for kind in _KINDS})


def between(old: Manifest, new: Manifest, keys: Sequence[EnsembleKey]) -> Changes:
    """`keys` are the ensembles whose segments differ."""
    added: dict[str, Any] = {}
    dropped = {}
    for kind in _KINDS:
        before, after = (_segments(each, keys) if kind == "segments" else getattr(each, kind) for each in (old, new))
        if before is after:
            continue
        if kind != "tables" and after[: len(before)] == before:  # as after an append, and quick to see
            added[kind] = after[len(before) :]
            continue
        before, after = _by_name(before, kind), _by_name(after, kind)
        added[kind] = _as_field(kind, {name: each for name, each in after.items() if _differ(before.get(name), each)})
        if gone := before.keys() - after.keys():
            dropped[kind] = tuple(sorted(gone))
    return Changes(new.dataset if _differ(old.dataset, new.dataset) else None, dropped=dropped, **added)


def combine(layers: Sequence[Changes], is_whole: bool) -> Changes:
    """Oldest first. Where they make a whole version, there is nothing left to drop from."""
    fields, dropped = {}, {}
    for kind in _KINDS:
        records: dict[str, Any] = {}
        gone: set[str] = set()
        for layer in layers:
            for name in layer.dropped.get(kind, ()):
                records.pop(name, None)
                gone.add(name)
            records |= _by_name(getattr(layer, kind), kind)
        fields[kind] = _as_field(kind, records)
        if gone and not is_whole:
            dropped[kind] = tuple(sorted(gone))
    dataset = next((layer.dataset for layer in reversed(layers) if layer.dataset), None)
    return Changes(dataset, dropped=dropped, **fields)


def manifest_of(entry: LogEntry, pages: Sequence[Changes]) -> Manifest:
    whole = combine([*pages, entry], is_whole=True) if pages else entry
    if whole.dataset is None:
        raise ValueError("it has no dataset")
    return Manifest(
        whole.dataset,
        whole.tables,
        tuple(sorted(whole.forget_sets, key=attrgetter("number"))),
        whole.reservations,
        Ensembles.of(whole.segments),
        whole.models,
        entry.last_prune,
        entry.next_forget_set,
        entry,
    )


def _segments(manifest: Manifest, keys: Sequence[EnsembleKey]) -> tuple[Segment, ...]:
    return tuple(segment for key in keys for segment in manifest.ensembles.segments.get(key, ()))


def _by_name(records: Any, kind: str) -> dict[str, Any]:
    return dict(records if kind == "tables" else zip(map(_NAMING[kind], records), records, strict=True))


def _as_field(kind: str, records: dict[str, Any]) -> Any:
    return records if kind == "tables" else tuple(records.values())


def _differ(a: object, b: object) -> bool:
    return a is not b and a != b


def _text(number: int | None) -> str:
    return "" if number is None else str(number)
