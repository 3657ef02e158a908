"""The spool: finished models wait on the local disk, a file each, until they are committed.

What a job could not commit, because it was refused or killed, the next job on that store does. But models go only
where they were meant: if the store or the method is no longer the same, they are set aside as `.npy` files.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Self

import numpy as np

from easydub_store._base.messages import StoreError, logger, plural, some, warn
from easydub_store._base.threads import ProcessLock
from easydub_store.storage import log
from easydub_store.storage.backends.base import BusyError, RefusedError, UnreachableError
from easydub_store.storage.keys import EnsembleKey, MethodSet, Quantity, parent_of
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.append import Finished, Lazy, Receipt, append, warn_of_changes
from easydub_store.write.references import check_can_join
from easydub_store.write.spool_files import Folder, ModelGroup, models_of, set_aside, set_aside_outbox
from easydub_store.write.transaction import OtherStoreError, Transaction, follow, read_following, update

Objections = dict[ModelGroup, str]  # why each must not be committed

NOT_TAKEN = (RefusedError, BusyError, UnreachableError)  # the place's doing, and not the models'

_BATCH_MODELS = 100
_BATCH_BYTES = 256 * 2**20
_SECONDS_TO_RETRY = 60


class KeptError(StoreError):
    """Models were not committed, and the message says where they are."""


class Spool:
    """One job's way into one store. As a context manager, it commits what it still holds however the block is left."""

    def __init__(
        self, base: Snapshot, operation: str, patience: float = 0, on_commit: Callable[[Snapshot], None] | None = None
    ) -> None:
        """Start a job that was planned on `base`. A batch that is not full waits `patience` seconds."""
        self.snapshot = base  # the last version that this job saw
        self.receipts: dict[int, Receipt] = {}  # by each committed model's position among all that were put
        self._operation, self._patience, self._on_commit = operation, patience, on_commit
        self._since: dict[MethodSet, int] = defaultdict(lambda: base.version)
        self._replacing: set[MethodSet] = set()
        self._folder = Folder.new(base)
        self._positions: dict[ModelGroup, range] = {}
        self._n_put = 0
        self._allowed_at = -inf
        self._due_at = monotonic() + patience
        self._failure: BaseException | None = None  # of the last commit, which is not tried again on the way out
        self._lock = ProcessLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None or error is not self._failure:
                self.flush()
        except KeptError as refusal:
            if error is None:
                raise
            warn(str(refusal))  # the block's own exception is the one to see
        finally:
            self._folder.close()

    def replace(self, method: str, forget_set: int | None) -> None:
        """Have this method's stored models removed, in the same commit as its first new ones."""
        self._replacing.add((method, forget_set))

    def put(self, *models: Finished) -> None:
        """Keep models of one method, to be committed together. Their arrays may be reused once this returns."""
        with self._lock:
            method_set = models[0].key[:2]
            created = {"created": log.now()}
            stamped = [model._replace(facts=created | model.facts) for model in models]
            group = ModelGroup(stamped, self._since[method_set], method_set in self._replacing)
            self._positions[group] = range(self._n_put, self._n_put + len(models))
            self._n_put += len(models)
            try:
                self._folder.keep(group)
            except OSError as error:
                self.flush()
                cause = f"Models cannot be kept on disk ({error.strerror})"
                warn(f"{cause}, so each is committed at once. Set XDG_CACHE_HOME.")
                return
            is_full = len(self._folder.groups) >= _BATCH_MODELS or self._folder.n_bytes >= _BATCH_BYTES
            is_due = is_full or monotonic() >= self._due_at
            if is_due and monotonic() >= self._allowed_at and self._could_join():
                self._flush_or_go_on()

    def flush(self) -> None:
        """Commit what waits. If any of it is not committed, raise KeptError."""
        with self._lock:
            if not (groups := self._folder.groups):
                return
            try:
                snapshot, receipts, objections = _commit(self.snapshot, self._operation, groups)
            except OtherStoreError as error:
                raise self._failed(error, self._folder.try_to_set_aside(groups)) from error
            except StoreError as error:
                raise self._failed(error, self._folder.whereabouts()) from error
            except KeyboardInterrupt as interrupt:
                self._failure = interrupt
                logger.warning(self._folder.whereabouts())
                raise
            self._move_to(snapshot)
            self._acknowledge([group for group in groups if group not in objections], receipts)
            if objections:
                raise self._failed(_joined(objections), self._folder.try_to_set_aside(objections))

    def withdraw(self, positions: Collection[int]) -> str:
        """Take back models that were put, even committed ones. Returns a sentence that says where they are now."""
        with self._lock:
            groups = [group for group in self._folder.groups if self._positions[group][0] in positions]
            committed = [each for position, each in self.receipts.items() if position in positions and each.is_new]

            def still_there(latest: Snapshot) -> list[Receipt]:
                return [each for each in committed if not _was_removed(latest, each.key, self._since[each.key[:2]])]

            def save(latest: Snapshot) -> str:
                stored = [_stored(latest, each) for each in still_there(latest)]
                return set_aside(self._folder.home, [*stored, *models_of(groups)])

            def change(transaction: Transaction) -> None:
                receipts = still_there(transaction.base)
                for key in {each.key for each in receipts}:
                    transaction.drop_models(key, {each.model_id for each in receipts if each.key == key})

            try:
                whereabouts = read_following(self.snapshot, save)[1]
            finally:  # those that wait must not be committed in any case
                self._folder.discard(groups)
            if committed:
                self._move_to(update(self.snapshot, "withdraw", change)[0])
            self.receipts = {position: each for position, each in self.receipts.items() if position not in positions}
            return whereabouts

    def _could_join(self) -> bool:
        """Whether the waiting models may be committed. References of a later epoch must be enough to take over."""
        try:
            for key, count in Counter(model.key for model in models_of(self._folder.groups)).items():
                check_can_join(self.snapshot, key, count)
        except StoreError:
            return False
        return True

    def _flush_or_go_on(self) -> None:
        """Commit what waits, but only warn if the server is down or busy, which is no reason to stop training."""
        try:
            self.flush()
        except KeptError as error:
            if not isinstance(error.__cause__, BusyError | UnreachableError):
                raise
            logger.warning(f"{error} This job goes on, and will try again itself.")
            self._allowed_at = monotonic() + max(_SECONDS_TO_RETRY, self.snapshot.backend.seconds_between_commits)

    def _failed(self, cause: object, whereabouts: str) -> KeptError:
        self._failure = KeptError(f"{cause} {whereabouts}")
        return self._failure

    def _move_to(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        if self._on_commit:
            self._on_commit(snapshot)

    def _acknowledge(self, groups: list[ModelGroup], receipts: list[Receipt]) -> None:
        positions = [position for group in groups for position in self._positions.pop(group)]
        self.receipts.update(zip(positions, receipts, strict=True))
        for method_set in _replaced_by(groups):
            self._replacing.discard(method_set)
            self._since[method_set] = self.snapshot.version
        self._folder.discard(groups)
        self._allowed_at = monotonic() + self.snapshot.backend.seconds_between_commits
        self._due_at = monotonic() + self._patience
        warn_of_changes(models_of(groups), receipts)


def keep_for_later(base: Snapshot, models: list[Finished], is_delivered: bool) -> str:
    """Keep the models of a refused `add`, for the next job or the user. Returns a sentence that says where."""
    group = ModelGroup(models, base.version)
    with closing(Folder.new(base)) as folder:
        if not is_delivered:
            return folder.try_to_set_aside([group])
        with suppress(OSError):
            folder.keep(group)
        return folder.whereabouts()


def deliver_kept(base: Snapshot, is_latest: bool = False) -> Snapshot:
    """Commit what earlier jobs on this machine left for this store, and return its latest version."""
    base = base if is_latest else follow(base)
    set_aside_outbox(base)
    for folder in Folder.abandoned(base):
        try:
            base, groups = read_following(base, partial(_without_stale, folder))
            if groups:
                base, receipts, objections = _commit(base, "deliver", groups)
                folder.discard(group for group in groups if group not in objections)
                _set_aside_kept(folder, objections)
                if added := [each.key for each in receipts if each.is_new]:
                    what = f"{plural(len(added), 'model')} that an earlier run could not commit"
                    logger.warning(f"Added {what}, to {some(dict.fromkeys(added), 3)}.")
        except NOT_TAKEN as error:  # this job's own models will be kept beside them
            logger.warning(f"{error} The models of an earlier run stay in {folder.path}.")
            break
        except (StoreError, OSError) as error:
            warn(f"An earlier run's models could not be added: {error} To give them up, delete {folder.path}.")
    return base


def set_aside_stale(base: Snapshot) -> None:
    """Set aside what earlier jobs left that this version no longer takes, and commit nothing."""
    for folder in Folder.abandoned(base):
        with suppress(OSError, StoreError):  # the next job will try again, and say so
            _without_stale(folder, base)


def _without_stale(folder: Folder, base: Snapshot) -> list[ModelGroup]:
    """Set aside those of an abandoned folder's groups that must not be committed, and return the others."""
    groups = folder.read()
    if folder.home.is_of(base):
        objections = _objections(base, groups)
    else:
        objections = dict.fromkeys(groups, f"An earlier run left models for another store at {base.where}.")
    _set_aside_kept(folder, objections)
    return folder.groups


def _set_aside_kept(folder: Folder, objections: Objections) -> None:
    if objections:
        warn(f"{_joined(objections)} {folder.set_aside(objections)}")


def _commit(base: Snapshot, operation: str, groups: list[ModelGroup]) -> tuple[Snapshot, list[Receipt], Objections]:
    """Commit the groups that may still join their method. Returns their receipts, and why the others may not."""

    def change(transaction: Transaction) -> tuple[list[Receipt], Objections]:
        objections = _objections(transaction.base, [group for group in groups if not group.is_replacement])
        for method, forget_set in _replaced_by(groups):
            transaction.remove(transaction.base.spelling(method, forget_set), forget_set)
        return append(transaction, models_of(group for group in groups if group not in objections)), objections

    snapshot, (receipts, objections) = update(base, operation, change)
    return snapshot, receipts, objections


def _replaced_by(groups: Iterable[ModelGroup]) -> set[MethodSet]:
    return {group.models[0].key[:2] for group in groups if group.is_replacement}


def _objections(latest: Snapshot, groups: list[ModelGroup]) -> Objections:
    """Find the groups that must not be committed to this version, each with the reason."""
    fingerprints: dict[MethodSet, set[str]] = defaultdict(set)
    if any(group.models[0].facts.get("fingerprint") for group in groups):
        for (key, _), row in latest.models.items():
            fingerprints[key[:2]].update(filter(None, [row["fingerprint"]]))
    objections = {}
    for group in groups:
        first = group.models[0]
        key = first.key._replace(epoch=None)
        fingerprint = first.facts.get("fingerprint")
        parent = parent_of(first.facts)
        if group.is_replacement:  # which by now could drop newer work
            objections[group] = f"A run that was to replace {key} ended before it did."
        elif any(_was_removed(latest, model.key, group.since) for model in group.models):
            objections[group] = f"{key} was removed, renamed or replaced after these models were begun."
        elif parent and _was_removed(latest, parent[0], group.since):
            objections[group] = f"{parent[0]}, which {key} starts from, was removed, renamed or replaced meanwhile."
        elif fingerprint and fingerprints[latest.spelling(*key[:2]), key.forget_set] - {fingerprint}:
            objections[group] = f"Another job has added models to {key} that were made with other code or settings."
    return objections


def _was_removed(latest: Snapshot, key: EnsembleKey, since: int) -> bool:
    return any(removal.version > since and removal.covers(key) for removal in latest.manifest.removals)


def _joined(objections: Objections) -> str:
    return " ".join(dict.fromkeys(objections.values()))


def _stored(base: Snapshot, receipt: Receipt) -> Finished:
    """A committed model, which is read when it is indexed."""
    key = receipt.key
    ids = np.array([receipt.model_id])

    def values(quantity: Quantity) -> Lazy | None:
        if receipt.model_id not in base.model_ids(key, quantity):
            return None
        return Lazy(lambda samples: base.read(key, quantity, ids, base.sample_ids(None, None)[samples])[0])

    return Finished(key, values("margins"), values("logits"), {})
