"""Changing a store while others may be changing it too: a transaction, its commit, and the retry after a lost race."""

import random
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints
from easydub_store._base.messages import DamageError, StoreError, hint, logger, warn
from easydub_store._base.threads import pause
from easydub_store.storage import log
from easydub_store.storage.backends.base import Backend, BusyError
from easydub_store.storage.files import tidy_away
from easydub_store.storage.keys import EnsembleKey, ModelRow, parent_of, parent_text
from easydub_store.storage.manifest import (
    FORMAT,
    SPARE_MODEL_ROWS,
    Dataset,
    ForgetSet,
    Manifest,
    Model,
    Removal,
    Reservation,
    Segment,
    forget_set_table,
    held_models,
    model_ids_in,
    most_model_rows,
    shared_forget_sets,
)
from easydub_store.storage.runs import BLOCK
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.references import check_references
from easydub_store.write.rewrite import Extract, full_tiers, rewrite
from easydub_store.write.staging import Staging

if TYPE_CHECKING:
    import pyarrow as pa

Result = TypeVar("Result")
Base = TypeVar("Base", Snapshot, Snapshot | None)

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.01, 2.0
_ATTEMPTS_IN_SILENCE, _MOST_ATTEMPTS = 10, 300  # about 3 seconds, and 5 minutes
# What these leave is opened with the fewest requests. Each takes far longer than writing the whole state does.
_WHOLE_AFTER = ("ingest", "copy", "compact", "prune", "repair")
# Small forget sets share a table, which is one request. It takes more of them only while it is cheap to write again.
_MOST_SHARED_ROWS = 2**18
_OPEN_ROWS = 2**14
_OPEN_SETS = 64


class OtherStoreError(StoreError):
    """The store that a job began with is gone, and another stands in its place."""


class Transaction:
    """Changes on top of `base`. Nothing is visible to readers until `commit` succeeds."""

    def __init__(self, base: Snapshot, loser: "Transaction | None" = None) -> None:
        """Begin a change. The files of `loser`, its last try, are used again unless a prune may have freed them."""
        self.base = base
        self.manifest = base.manifest
        self._labels: NDArray[Any] | None = None
        self._new_sets: dict[int, Ints] = {}
        self._table_paths: list[str] = []
        self._written: dict[Hashable, Any] = {}
        if loser and loser.base.manifest.last_prune == base.manifest.last_prune:
            self._written = loser._written  # noqa: SLF001

    @staticmethod
    def of_new_store(backend: Backend, dataset: Dataset) -> "Transaction":
        return Transaction(Snapshot(backend, Manifest(dataset)))

    @property
    def version(self) -> int:
        """The version that the commit will make."""
        return self.base.version + 1

    @property
    def dataset(self) -> Dataset:
        return self.manifest.dataset

    @property
    def is_changed(self) -> bool:
        has_tables = self._labels is not None or bool(self._new_sets)
        return has_tables or not self.base.version or self.manifest != self.base.manifest

    @property
    def labels(self) -> Ints:
        return self.base.labels() if self._labels is None else self._labels

    def has_forget_set(self, number: int) -> bool:
        return number in self._new_sets or number in self.base.forget_sets

    def forget_indices(self, number: int) -> Ints:
        return self._new_sets[number] if number in self._new_sets else self.base.stored_indices(number)

    def segments(self, key: EnsembleKey) -> Sequence[Segment]:
        return self.manifest.ensembles.get(key, ())

    def once(self, name: Hashable, write: Callable[[], Result]) -> Result:
        """Write files for this change, unless an earlier try at it has."""
        if name not in self._written:
            self._written[name] = write()
        return self._written[name]

    def describe(self, **facts: Any) -> None:
        self.set(dataset=replace(self.dataset, **facts))

    def set_labels(self, labels: NDArray[np.integer[Any]]) -> None:
        """Give every sample's label, -1 where unknown. The array is read again at the commit."""
        self._labels = labels
        parts = (labels[start : start + BLOCK] for start in range(0, len(labels), BLOCK))
        self.describe(n_labelled=sum(int(np.count_nonzero(part >= 0)) for part in parts))

    def put_table(self, name: str, table: "pa.Table | None") -> None:
        """Write a table's file, and give it this name. None drops the name."""
        from easydub_store.storage import tables

        records = {other: record for other, record in self.manifest.tables.items() if other != name}
        if table is not None:
            records[name] = tables.write_table(self.base.backend, table)
            self._table_paths.append(records[name].path)
        self.set(tables=records)

    def add_forget_set(self, record: ForgetSet, indices: Ints) -> None:
        self._new_sets[record.number] = indices
        records = {forget_set.number: forget_set for forget_set in (*self.manifest.forget_sets, record)}
        self.set(forget_sets=tuple(records[number] for number in sorted(records)))
        self.reserve_forget_sets(record.number)

    def reserve_forget_sets(self, highest: int) -> None:
        self.set(next_forget_set=max(self.manifest.next_forget_set, highest + 1))

    def reserve_models(self, highest: Mapping[EnsembleKey, int]) -> None:
        reserved = {reservation.key: reservation.next_id for reservation in self.manifest.reservations}
        reserved |= {key: max(reserved.get(key, 0), model + 1) for key, model in highest.items()}
        self.set(reservations=tuple(Reservation(*key, next_id) for key, next_id in reserved.items()))

    def add_segment(self, segment: Segment, facts: Callable[[int], ModelRow] = lambda model_id: {}) -> None:
        """Add a written segment. `facts` gives the `models` columns of each model that is new."""
        others = self.segments(segment.key)
        new_ids = set(segment.model_ids) - model_ids_in(others)
        common = {**segment.key._asdict(), "origin": segment.origin}
        rows = [self._record(Model, {**facts(model), **common, "model_id": model}) for model in sorted(new_ids)]
        self._set_segments(segment.key, [*others, segment])
        self.set(models=(*self.manifest.models, *rows))

    def replace_segments(self, old: Iterable[Segment], new: Segment) -> None:
        """Put a segment in the place of those that hold the same models."""
        gone = {segment.id for segment in old}
        self._set_segments(new.key, [*(each for each in self.segments(new.key) if each.id not in gone), new])

    def drop(self, keys: Iterable[EnsembleKey]) -> None:
        """Leave these ensembles out. For a user's own removal or replacement, use `remove`."""
        gone = set(keys)
        self.set(ensembles={key: segments for key, segments in self.manifest.ensembles.items() if key not in gone})
        methods = {key.method for key in gone}  # which is quicker to ask first
        self.set(models=tuple(row for row in self.manifest.models if row.method not in methods or row.key not in gone))

    def drop_models(self, key: EnsembleKey, model_ids: Collection[int]) -> None:
        """Leave some of the base's models out. A segment that also holds others is written again."""
        segments = []
        for segment in self.segments(key):
            left = tuple(model for model in segment.model_ids if model not in model_ids)
            if left == segment.model_ids:
                segments.append(segment)
            elif left:
                write = partial(rewrite, self.base, Extract.of(segment)._replace(model_ids=left), self.base.backend)
                segments.append(self.once((segment.id, left), write))
        self._set_segments(key, segments)
        self.set(models=tuple(row for row in self.manifest.models if row.model_id not in model_ids or row.key != key))

    def remove(self, method: str, forget_set: int | None = None, epoch: int | None = None) -> None:
        """Drop a method's models, by default on every forget set and epoch, and bar those that jobs began earlier."""
        keys = [key for key in self.manifest.ensembles if key.method == method]
        self.drop(key for key in keys if forget_set in (None, key.forget_set) and epoch in (None, key.epoch))
        removal = self._record(Removal, EnsembleKey(method, forget_set, epoch)._asdict() | {"version": self.version})
        self.set(removals=(*(each for each in self.manifest.removals if each.key != removal.key), removal))

    def rename(self, names: Mapping[str, str]) -> None:
        """Give the base's methods new names, also where they are a model's `parent`. No file of a segment changes."""
        for name in (*names, *names.values()):
            self.remove(name)
        rows = []
        for (key, _), row in self.base.models.items():
            parent = parent_of(row)
            if parent and parent[0].method in names:
                row = row | {"parent": parent_text(parent[0]._replace(method=names[parent[0].method]), parent[1])}
            elif key.method not in names:
                continue
            rows.append(self._record(Model, row | {"method": names.get(key.method, key.method)}))
        self.set(models=(*self.manifest.models, *rows))
        for key in self.base.ensembles():
            if new := names.get(key.method):
                old = self.base.segments(key)
                segments = [replace(each, method=new, written_as=each.written_as or key.method) for each in old]
                self._set_segments(key._replace(method=new), segments)
        reservations = [each for each in self.manifest.reservations if each.method in names]
        self.reserve_models({each.key._replace(method=names[each.method]): each.next_id - 1 for each in reservations})

    def tag(self, name: str, version: int) -> None:
        """Name a version, which may be the one that this transaction makes."""
        self.set(tags=self.manifest.tags | {name: version})

    def set(self, **fields: Any) -> None:
        """Replace fields of the manifest."""
        self.manifest = replace(self.manifest, **fields)

    def commit(self, operation: str) -> Snapshot | None:
        """Make the next version and return it, or return None if another writer made it first."""
        base = self.base
        backend = base.backend
        touched = self.manifest.changed_since(base.manifest)
        notices = list(check_references(base, Snapshot(backend, self.manifest), touched))
        is_upgrade = base.manifest.entry.format < FORMAT
        is_whole = is_upgrade or not base.version or operation in _WHOLE_AFTER or self._has_outgrown_models_table()
        with base.reading():
            self._write_tables(is_whole)
            committed = log.commit(backend, base.manifest, self.manifest, operation, is_whole)
        if committed is None:
            tidy_away(backend, self._table_paths)
            return None
        if is_upgrade:
            notices.append(
                f"{base.where} is in store format {committed.entry.format} from version {committed.version} on, which "
                "a release that knows only format 1 cannot read. Upgrade easydub-store wherever the store is used, or "
                f"open `version={base.version}` there."
            )
        if committed.tags and not base.manifest.tags:
            hint(f"While {base.where} has a tag, releases without tags refuse it, since their prune would not keep it.")
        for notice in notices:
            warn(notice)
        return base.succeeded_by(committed)

    def _write_tables(self, is_whole: bool) -> None:
        from easydub_store.storage import tables

        base = self.base
        if self._labels is not None or not base.version:
            for name, table in tables.label_tables(self.dataset, self._labels):
                self.put_table(name, table)
        if self._new_sets:
            self._write_forget_sets()
        if is_whole and (self.manifest.models or self._n_stored_rows() != len(held_models(self.manifest))):
            models = tables.live_models(base.backend, self.manifest, base.stored_table("models"))
            self.put_table("models", models if len(models) else None)
            self.set(models=())

    def _write_forget_sets(self) -> None:
        """Write the sets that are new, or in a new order."""
        from easydub_store.storage import tables

        shared = {record.number: record.size for record in shared_forget_sets(self.base.manifest)}
        is_open = sum(shared.values()) <= _OPEN_ROWS and len(shared) < _OPEN_SETS
        for number, indices in sorted(self._new_sets.items()):
            is_new = number not in self.base.forget_sets
            if is_new and is_open and sum(shared.values()) + len(indices) <= _MOST_SHARED_ROWS:
                shared[number] = len(indices)
            elif number not in shared:
                self.put_table(forget_set_table(number), tables.own_table(indices))
        if shared.keys() & self._new_sets:
            records = [record for record in self.manifest.forget_sets if record.number in shared]
            self.put_table("forget_sets", tables.forget_sets_table(records, self.forget_indices))

    def _n_stored_rows(self) -> int | None:
        return self.manifest.tables["models"].n_rows if "models" in self.manifest.tables else 0

    def _has_outgrown_models_table(self) -> bool:
        """Whether the models have doubled or halved since it was written."""
        n_rows = self._n_stored_rows() or 0
        return len(self.manifest.models) > max(SPARE_MODEL_ROWS, n_rows) or n_rows > most_model_rows(self.manifest)

    def _record(self, kind: type[Result], fields: Mapping[str, Any]) -> Result:
        """Make a record from a user's values, and refuse any that are past the format's limits."""
        plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in fields.items()}
        with log.as_refusal(self.base.backend.where("log")):
            return msgspec.convert(plain, kind)

    def _set_segments(self, key: EnsembleKey, segments: Sequence[Segment]) -> None:
        if segments:
            self.set(ensembles=self.manifest.ensembles | {key: tuple(segments)})
        else:
            self.drop([key])


def update(
    base: Snapshot, operation: str, change: Callable[[Transaction], Result], is_latest: bool = False
) -> tuple[Snapshot, Result]:
    """Apply `change` to the latest version of this store, and commit. After a lost race it is applied again.

    With `is_latest`, the caller got `base` from `follow` in this same call, which spares the first try a look.
    """
    transaction = None

    def attempt(latest: Snapshot) -> tuple[Snapshot, Result] | None:
        nonlocal transaction
        transaction = Transaction(latest, loser=transaction)
        result = change(transaction)
        _merge_small_segments(transaction)
        snapshot = transaction.commit(operation) if transaction.is_changed else latest
        return (snapshot, result) if snapshot else None

    return keep_trying(base.backend, base if is_latest else follow(base), attempt)


def _merge_small_segments(transaction: Transaction) -> None:
    """Merge the touched ensembles' small segments. It takes only committed ones, so a lost race wastes nothing."""
    base = transaction.base
    for key in transaction.manifest.changed_since(base.manifest):
        committed = {segment.id for segment in base.segments(key)}
        for group in full_tiers([each for each in transaction.segments(key) if each.id in committed]):
            write = partial(rewrite, base, Extract.of(*group), base.backend)
            try:
                transaction.replace_segments(group, transaction.once((key, *(each.id for each in group)), write))
            except DamageError as error:  # which is no reason to turn new models away
                warn(f"{error}")


def create(
    backend: Backend, dataset: Dataset, operation: str, change: Callable[[Transaction], None]
) -> Snapshot | None:
    """Make a store's first version, or return None if another job did so first."""
    transaction = Transaction.of_new_store(backend, dataset)
    staging = Staging(transaction.base, operation)
    staging.begin()
    change(transaction)
    first = transaction.commit(operation)
    staging.end()
    return first


def latest_for_writing(backend: Backend) -> Snapshot:
    """The latest version of whichever store is there. A job that has begun uses `follow`."""
    if snapshot := Snapshot.open_for_writing(backend):
        return snapshot
    raise StoreError(f"{backend.where()} is no longer a store. Check that it was not moved or deleted.")


def follow(base: Snapshot) -> Snapshot:
    """The latest version of the same store, to write on."""
    return _of_same_store(base, latest_for_writing(base.backend))


def latest_for_reading(base: Snapshot) -> Snapshot:
    """The latest version of the same store, which may be read-only or, offline, as it was last seen."""
    base.backend.refresh()
    return _of_same_store(base, Snapshot.open(base.backend))


def _of_same_store(base: Snapshot, latest: Snapshot | None) -> Snapshot:
    version = base.version
    commit = base.manifest.commit
    if latest and (latest.version, latest.manifest.commit) == (version, commit):
        return base  # with all that it has read
    if latest and latest.version > version and log.has_commit(base.backend, version, commit):
        return latest
    raise OtherStoreError(
        f"{base.where} is not the store that was opened there: that one was deleted, moved or overwritten since its "
        f"version {version}. To work on the present one, open it again."
    )


def keep_trying(
    backend: Backend,
    base: Base,
    attempt: Callable[[Base], Result | None],
    move_on: Callable[[Snapshot], Snapshot] = follow,
) -> Result:
    """Call `attempt` with `base` and, each time it loses the race and returns None, with the store's latest version.

    `base` is None where there is no store yet.
    """
    for n_lost in range(1, _MOST_ATTEMPTS + 1):
        try:
            if result := attempt(base):
                return result
        except log.PrunedError:  # one more way to lose, unless it is another store that was pruned
            if not (base and log.tombstone_of(backend, base.version)):
                raise
        except DamageError:
            if base:
                latest_for_reading(base)  # which says so if the files are missing because the store was replaced
            raise
        if n_lost == _ATTEMPTS_IN_SILENCE:
            logger.warning(f"Waiting for a turn to commit to {backend.where()}, which other jobs keep changing.")
        pause(random.uniform(0, min(_FIRST_BACKOFF * 2 ** (n_lost - 1), _LONGEST_BACKOFF)))
        base = move_on(base) if base else Snapshot.open_for_writing(backend)  # type: ignore[assignment]
    raise BusyError(
        f"Other jobs changed {backend.where()} during each of {_MOST_ATTEMPTS} tries to commit. Run the same command "
        "when it is less busy, or have them commit less often."
    )


def read_following(base: Snapshot, read: Callable[[Snapshot], Result]) -> tuple[Snapshot, Result]:
    """Read from `base` or, once a prune has taken it, from the latest version. Returns that version too."""

    def attempt(latest: Snapshot) -> tuple[Snapshot, Result]:
        with latest.reading():
            return latest, read(latest)

    return keep_trying(base.backend, base, attempt, latest_for_reading)
