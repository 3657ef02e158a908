"""How finished models reach a store: first onto the local disk, then in commits as often as the place allows.

Whatever a job could not commit, because it was refused or killed, is committed by the next job on that store.
"""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from math import inf
from time import monotonic
from typing import IO, Self

from easydub_store._base.errors import StoreError
from easydub_store._base.forks import ProcessLock
from easydub_store._base.notices import logger, warn
from easydub_store._base.wording import plural, some
from easydub_store.storage import log
from easydub_store.storage.backends.base import Backend, BusyError, RefusedError, UnreachableError
from easydub_store.storage.cache import cache_folder
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.append import warn_of_repeats
from easydub_store.write.finished import Finished, Receipt, append_finished
from easydub_store.write.references import check_can_join
from easydub_store.write.shelf import Shelf, set_aside
from easydub_store.write.transaction import latest_for_writing, update

NOT_TAKEN = (RefusedError, BusyError, UnreachableError)  # the place's doing, and not the models'

_BATCH_MODELS, _BATCH_BYTES = 100, 256 * 2**20
_SECONDS_TO_RETRY = 60


class Outbox:
    """A context manager, which commits what it still holds however the block is left."""

    def __init__(self, backend: Backend, operation: str, patience: float = 0) -> None:
        """A batch that is not full waits `patience` seconds from the last commit."""
        self.snapshot = latest_for_writing(backend)  # the last version that this job saw
        self.receipts: list[Receipt] = []
        self._operation, self._patience = operation, patience
        self._shelf: Shelf | None = None
        self._waiting: list[Finished] = []
        self._n_kept = self._n_bytes = 0
        self._allowed_at, self._due_at = -inf, monotonic() + patience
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
            if self._shelf:
                self._shelf.close()

    def put(self, *models: Finished) -> None:
        """Several are committed together or not at all. Their arrays may be reused once this returns."""
        with self._lock:
            self._waiting += self._keep(models)
            self._n_bytes += sum(each.nbytes for m in models for each in (m.margins, m.logits) if each is not None)
            is_full = len(self._waiting) >= _BATCH_MODELS or self._n_bytes >= _BATCH_BYTES
            if self._n_kept < len(self._waiting):
                self.flush()
            elif monotonic() >= max(self._allowed_at, -inf if is_full else self._due_at) and self._could_join():
                self._flush_or_go_on()

    def flush(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            try:
                self.snapshot, receipts = _commit(self.snapshot.backend, self._operation, self._waiting)
            except StoreError as error:
                self._failure = KeptError(f"{error} {self._whereabouts()}")
                raise self._failure from error
            except KeyboardInterrupt as interrupt:
                self._failure = interrupt
                logger.warning(self._whereabouts())
                raise
            self._acknowledge(receipts)

    def scratch_file(self) -> IO[bytes]:
        """A file without a name, beside the kept models: the system's temporary folder is often in memory."""
        try:
            return tempfile.TemporaryFile(dir=self._own_shelf().folder.parent)
        except OSError as error:
            raise StoreError(f"Cannot write in {cache_folder()}: {error.strerror}. Set XDG_CACHE_HOME.") from None

    def _own_shelf(self) -> Shelf:
        self._shelf = self._shelf or Shelf.new(self.snapshot.backend)
        return self._shelf

    def _could_join(self) -> bool:
        """Reference models of a later epoch gather until they are enough to take over."""
        try:
            for key, count in Counter(model.key for model in self._waiting).items():
                check_can_join(self.snapshot, key, count)
        except StoreError:
            return False
        return True

    def _flush_or_go_on(self) -> None:
        """A server that is down or busy is no reason to stop training."""
        try:
            self.flush()
        except KeptError as error:
            if not isinstance(error.__cause__, BusyError | UnreachableError):
                raise
            logger.warning(f"{error} This job goes on, and will try again itself.")
            self._allowed_at = monotonic() + max(_SECONDS_TO_RETRY, self.snapshot.backend.seconds_between_commits)

    def _keep(self, models: Sequence[Finished]) -> Sequence[Finished]:
        try:
            kept = self._own_shelf().keep(self.snapshot, models)
        except OSError as error:
            warn(f"Models cannot be kept on disk ({error.strerror}), so each is committed at once. Set XDG_CACHE_HOME.")
            return deepcopy(models)
        self._n_kept += len(kept)
        return kept

    def _acknowledge(self, receipts: list[Receipt]) -> None:
        delivered, self._waiting = self._waiting, []
        self._n_kept = self._n_bytes = 0
        self._allowed_at = monotonic() + self.snapshot.backend.seconds_between_commits
        self._due_at = monotonic() + self._patience
        self.receipts += receipts
        if self._shelf:
            self._shelf.clear()
        _warn_of_skipped(delivered, receipts)

    def _whereabouts(self) -> str:
        sentences = [_kept_in(self._shelf, self._n_kept)] if self._shelf and self._n_kept else []
        if n_unkept := len(self._waiting) - self._n_kept:
            sentences.append(f"There was no room on disk to keep {plural(n_unkept, 'model')}.")
        return " ".join(sentences)


class KeptError(StoreError):
    """A commit failed, and the message says where its models are."""


def keep_for_later(backend: Backend, models: Sequence[Finished], is_delivered: bool) -> str:
    """For a job that has no outbox, after its commit failed. Returns a sentence that says what became of the models."""
    try:
        base = Snapshot.open(backend) if is_delivered else None  # as last seen, if it cannot be reached
        if base is None:
            return f"The values are kept in {set_aside(backend, models)}, for you to add again."
        with closing(Shelf.new(backend)) as shelf:
            return _kept_in(shelf, len(shelf.keep(base, models)))
    except (OSError, StoreError) as error:
        return f"The values could not be kept on disk either ({error})."


def deliver_kept(backend: Backend) -> None:
    """Commit what earlier jobs on this machine left for this store."""
    for shelf in Shelf.abandoned(backend):
        try:
            _deliver(backend, shelf)
        except NOT_TAKEN as error:  # this job's own models will be kept beside them
            logger.warning(f"{error} The models of an earlier run stay in {shelf.folder}.")
            break
        except (StoreError, OSError) as error:
            warn(f"An earlier run's models could not be added: {error} To give them up, delete {shelf.folder}.")
        finally:
            shelf.close()


def _deliver(backend: Backend, shelf: Shelf) -> None:
    backend.refresh()
    models, made_for, n_damaged = shelf.leftovers()
    if any(getattr(log.read_entry(backend, version), "commit", None) != commit for version, commit in made_for):
        folder = set_aside(backend, models)
        shelf.clear()
        warn(f"An earlier run left models for another store at {backend.where()}. They are not added: see {folder}.")
        return
    receipts = _commit(backend, "deliver", models)[1] if models else []
    shelf.clear()
    if added := [receipt.key for receipt in receipts if receipt.is_new]:
        ensembles = some(dict.fromkeys(added), 3)
        logger.warning(f"Added {plural(len(added), 'model')} that an earlier run could not commit, to {ensembles}.")
    if n_damaged:
        warn(f"Of the models that an earlier run kept on disk, {n_damaged:,} turned out damaged. Make them again.")


def _commit(backend: Backend, operation: str, models: list[Finished]) -> tuple[Snapshot, list[Receipt]]:
    return update(backend, operation, lambda draft: append_finished(draft, models))


def _kept_in(shelf: Shelf, n_models: int) -> str:
    return (
        f"Nothing is lost: {shelf.folder} keeps {plural(n_models, 'model')}, and the next job on this machine that "
        "adds to this store will try again to commit what is there."
    )


def _warn_of_skipped(models: list[Finished], receipts: list[Receipt]) -> None:
    skipped: dict[EnsembleKey, list[Finished]] = defaultdict(list)
    for model, receipt in zip(models, receipts, strict=True):
        if not receipt.is_new and model.model_id is None:
            skipped[receipt.key].append(model)
    for key, repeats in skipped.items():
        if seeds := [model.facts["seed"] for model in repeats if model.origin == "trained"]:
            warn(f"Another job has added the seeds {some(seeds)} to {key} meanwhile, so these copies were left out.")
        warn_of_repeats(key, len(repeats) - len(seeds))
