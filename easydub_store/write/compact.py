"""Compacting and pruning: merging each ensemble into one segment, and freeing the files that no kept version needs.

A prune lists the files, finds those that the kept versions need, and then commits. If it wins the race, no version came
in between, so what it found is complete. A writer that began earlier loses, sees `last_prune`, and writes new files.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.limits import MAX_MANIFEST_BYTES, MIB
from easydub_store._base.messages import REPAIR, DamageError, StoreError, progress, some
from easydub_store._base.threads import run_threads
from easydub_store.storage import log
from easydub_store.storage.backends.base import Backend, Listed, MissingError, OversizeError
from easydub_store.storage.changes import as_whole_entry
from easydub_store.storage.files import FOLDERS, checkpoint_files, is_ours, is_temporary, page_files, shard_files
from easydub_store.storage.keys import ModelRow
from easydub_store.storage.manifest import FORMAT, Content, LogEntry, Manifest, Segment
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.history import TrainedModels, additions
from easydub_store.write.rewrite import Extract, alike, rewrite
from easydub_store.write.staging import Staging
from easydub_store.write.transaction import Transaction, follow, keep_trying, read_following, update

Objects = dict[str, list[str]]  # the files of each segment, table, page or checkpoint, which are kept or freed together

# A segment this large, and this many times all the others together, is not worth writing again for their sake.
_LARGE_BYTES = 32 * MIB
_DOMINANCE = 4
_SECONDS_A_DAY = 86_400
_DELETED_AT_A_TIME = 1000


class Freed(NamedTuple):
    n_versions_pruned: int = 0
    n_files_freed: int = 0
    n_bytes_freed: int = 0
    n_bytes_held_back: int = 0  # that only recent versions need, or that are themselves too recent to free


def compact(base: Snapshot, keep_days: float | None, upgrade: bool = False) -> tuple[Snapshot, pa.Table]:
    """Merge segments and, with `keep_days`, prune. With `upgrade`, every segment of format 1 is written again."""
    before = after = Freed()
    if keep_days is not None:
        base = follow(base)
        if _mergeable(base, upgrade):  # merging needs room
            base, before = prune(base, keep_days)
    snapshot, n_saved = keep_trying(base.backend, follow(base), partial(_merge, upgrade=upgrade))
    n_segments = len(snapshot.manifest.segments)
    if keep_days is not None:
        snapshot, after = prune(snapshot, keep_days)
    freed = Freed(*map(sum, zip(before._replace(n_bytes_held_back=0), after, strict=True)))
    counts = {"n_segments_before": n_segments + n_saved, "n_segments": n_segments, **freed._asdict()}
    return snapshot, arrow.one_row_of_counts(version=snapshot.version, **counts)


def _merge(base: Snapshot, upgrade: bool) -> tuple[Snapshot, int] | None:
    """Merge segments, and return the new version and how many fewer it has, or None after a lost race."""
    if groups := _mergeable(base, upgrade):
        return _merge_groups(base, groups)
    entry = base.manifest.entry
    is_due = entry.pages or (upgrade and entry.format < FORMAT)
    snapshot = Transaction(base).commit("compact") if is_due else base  # a whole entry needs no pages
    return (snapshot, 0) if snapshot else None


def _mergeable(snapshot: Snapshot, upgrade: bool) -> list[list[Segment]]:
    groups = []
    for group in alike(snapshot.manifest.segments):
        group.sort(key=lambda segment: segment.n_bytes)
        while group and group[-1].n_bytes > max(_LARGE_BYTES, _DOMINANCE * sum(each.n_bytes for each in group[:-1])):
            groups.append([group.pop()])
        groups.append(group)
    return [group for group in groups if len(group) > 1 or (upgrade and group and not group[0].is_sealed)]


def _merge_groups(base: Snapshot, groups: list[list[Segment]]) -> tuple[Snapshot, int] | None:
    """Merge each group and only then commit, so that busy writers cannot starve it. None if they made it useless."""
    backend = base.backend
    staging = Staging(base, "compact")
    staging.begin()
    merged = []
    with progress("Merging segments", sum(map(len, groups))) as advance:
        for group in groups:
            write = partial(rewrite, base, Extract.of(*group), backend)
            merged.append(staging.resume_or_write(sorted(map(repr, group)), write))
            advance(len(group))

    def change(transaction: Transaction) -> int | None:
        if transaction.manifest.last_prune != base.manifest.last_prune:
            return None
        live = {segment.id: segment for segment in transaction.manifest.segments}
        for group, segment in zip(groups, merged, strict=True):
            if all(live.get(old.id) == old for old in group):  # none was removed or replaced meanwhile
                transaction.replace_segments(group, segment)
        return len(live) - len(transaction.manifest.segments) if transaction.is_changed else None

    snapshot, n_saved = update(base, "compact", change)
    staging.end()
    return None if n_saved is None else (snapshot, n_saved)


def prune(base: Snapshot, keep_days: float) -> tuple[Snapshot, Freed]:
    """Free the versions and the files that have no tag, and have been out of use for `keep_days`."""
    base, plan = read_following(follow(base), partial(_Prune, keep_days=keep_days))
    snapshot = keep_trying(base.backend, base, plan.commit)
    return snapshot, plan.free(snapshot.manifest)


class _Prune:
    """One prune. It frees the files that were there at its start, and that no try at the commit found to be needed."""

    def __init__(self, latest: Snapshot, keep_days: float) -> None:
        self._backend = latest.backend.uncached()
        self._files = files = _list_files(self._backend, dated=keep_days > 0)
        _check_is_whole(latest, files)
        cutoff = time.time() - keep_days * _SECONDS_A_DAY
        old = {path for path, entry in files.items() if not keep_days or entry.modified < cutoff}
        # The version that was the latest at the cutoff stays, since a reader may have opened it just then.
        older = (version for version in range(latest.version, 0, -1) if not old.isdisjoint(log.possible_paths(version)))
        self._first_kept = next(older, 1)
        self._unused = _by_object(files)  # by the latest version and the tagged ones
        self._doomed = {name: paths for name, paths in self._unused.items() if old.issuperset(paths)}
        self._seen: set[int] = set()

    def commit(self, base: Snapshot) -> Snapshot | None:
        """Record which versions are given up, so that none of them can get a tag. None after a lost race."""
        manifest = base.manifest
        tagged = set(manifest.tags.values())
        first_kept = max(self._first_kept, manifest.first_kept)
        spared = tuple(sorted(version for version in tagged if version < first_kept))
        for path in _needed_files(base):
            self._unused.pop(_object_of(path), None)
        _drop_needed(self._unused, self._backend, sorted(tagged - self._seen), "delete its tag")
        self._doomed = {name: paths for name, paths in self._doomed.items() if name in self._unused}
        recent = [version for version in range(first_kept, base.version) if version not in self._seen]
        _drop_needed(self._doomed, self._backend, recent, "give up every old version with `keep_days=0`")
        self._seen |= {*tagged, *recent}

        # The version that the last prune began from does not count, or each prune would leave work for the next.
        n_given_up = first_kept - manifest.first_kept - (base.version == manifest.last_prune)
        if not self._doomed and n_given_up <= 0 and set(manifest.spared) <= tagged:
            return base
        transaction = Transaction(base)
        transaction.set(last_prune=transaction.version, first_kept=first_kept, spared=spared)
        return transaction.commit("prune")

    def free(self, committed: Manifest) -> Freed:
        """Put tombstones over the versions given up, and only then delete files, so a version that opens is whole."""
        backend, files = self._backend, self._files
        given_up = [version for version in range(1, committed.first_kept) if not committed.keeps(version)]
        tombstones = _tombstones(backend, given_up, files)
        paths = [path for its_paths in self._doomed.values() for path in its_paths]
        with progress("Pruning", len(tombstones) + len(paths)) as advance:

            def bury(path: str) -> None:
                backend.write(path, tombstones[path])
                advance(1)

            run_threads(bury, tombstones, backend.n_connections)
            backend.flush()
            for start in range(0, len(paths), _DELETED_AT_A_TIME):
                batch = paths[start : start + _DELETED_AT_A_TIME]
                backend.delete(batch)
                advance(len(batch))
        n_bytes = sum(files[path].size for path in paths)
        n_unused_bytes = sum(files[path].size for its_paths in self._unused.values() for path in its_paths)
        in_log = sum(max(0, files[path].size - len(data)) for path, data in tombstones.items() if path in files)
        return Freed(len(tombstones), len(paths), n_bytes + in_log, n_unused_bytes - n_bytes)


def _list_files(backend: Backend, dated: bool) -> dict[str, Listed]:
    files = {entry.name: entry for entry in backend.entries("") if is_temporary(entry.name)}
    for folder in FOLDERS:
        files |= backend.walk(folder, dated)
    return {path: entry for path, entry in files.items() if is_ours(path)}


def _named_files(backend: Backend, entry: LogEntry, models: Iterable[ModelRow]) -> dict[str, Content]:
    """The files that an entry and those models name, but for the segments' metadata."""
    named = checkpoint_files(backend, models) | page_files(entry)
    named |= {table.path: table.content for table in entry.tables.values()}
    for segment in entry.segments:
        named |= shard_files(segment)
    return named


def _needed_files(snapshot: Snapshot) -> dict[str, Content]:
    return _named_files(snapshot.backend, as_whole_entry(snapshot.manifest), snapshot.models.values())


def _check_is_whole(latest: Snapshot, files: dict[str, Listed]) -> None:
    """Refuse to prune a store that lacks a file, since an old version may hold the only good copy."""
    needed = _needed_files(latest)
    if short := [path for path, content in needed.items() if path not in files or files[path].size != content.size]:
        if log.tombstone_of(latest.backend, latest.version):
            raise log.PrunedError(f"Version {latest.version} of {latest.where} was pruned by another job.")
        raise StoreError(f"Nothing was pruned, since {latest.where} has lost all or part of {some(short, 3)}. {REPAIR}")


def _by_object(files: dict[str, Listed]) -> Objects:
    """Group the files that could be freed by their object. The log's entries never are."""
    objects: Objects = defaultdict(list)
    for path in files:
        if is_temporary(path) or not path.startswith("log/"):
            objects[_object_of(path)].append(path)
    return dict(objects)


def _object_of(path: str) -> str:
    folder, suffix, _ = path.partition(".zarr")
    return path if is_temporary(path) else folder + suffix


def _drop_needed(objects: Objects, backend: Backend, versions: Sequence[int], way_out: str) -> None:
    """Take out of `objects` what those versions need. If one cannot be read, it may need anything."""
    trained = TrainedModels(backend) if any(name.startswith("checkpoints/") for name in objects) else None
    try:
        if objects:
            for entry in additions(backend, versions):
                if isinstance(entry, DamageError):
                    raise entry
                for path in _named_files(backend, entry, trained.new_in(entry) if trained else []):
                    objects.pop(_object_of(path), None)
    except DamageError as error:
        raise StoreError(
            f"Nothing was pruned, since {error.where} {error.cause}, and a version that is kept needs it. "
            f"Restore it, or {way_out}."
        ) from None


def _tombstones(backend: Backend, versions: Sequence[int], files: dict[str, Listed]) -> dict[str, bytes]:
    """The tombstones, by path, of those versions that do not have one yet."""

    def needed(version: int) -> tuple[str, bytes] | None:
        path = next(filter(files.__contains__, log.possible_paths(version)), log.manifest_path(version))
        data = b""
        with suppress(MissingError, OversizeError):
            data = backend.read(path, limit=MAX_MANIFEST_BYTES)
        stone = log.tombstone_for(data, version, backend.where(path))
        return None if stone == data else (path, stone)

    return dict(filter(None, run_threads(needed, versions, backend.n_connections)))
