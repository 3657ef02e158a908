"""Appending models from inside a training loop, whole or a batch at a time."""

from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np

from easydub_store._base.arrays import Floats, Ints, as_float32, as_numbers, first_nan
from easydub_store._base.messages import FileError, StoreError, naming, plural, warn
from easydub_store.sources.checks import OrderCheck
from easydub_store.sources.context import Context
from easydub_store.sources.ensemble import Ensemble, check_ids
from easydub_store.sources.labelled import SAY_QUANTITY
from easydub_store.sources.values import find_values, read_ensembles
from easydub_store.storage.keys import EnsembleKey, ModelRow, Quantity
from easydub_store.storage.snapshot import Snapshot
from easydub_store.write.append import Finished, check_splits
from easydub_store.write.spool import NOT_TAKEN, Spool
from easydub_store.write.spool_files import scratch_file
from easydub_store.write.transaction import read_following

PATIENCE = 10  # seconds for which a quick loop's models gather before they are committed


class Writer:
    """Adds one ensemble's models as they are finished. Get one from `Store.writer`, and use it in a `with` block."""

    def __init__(
        self, spool: Spool, key: EnsembleKey, facts: ModelRow, quantity: Quantity | None, keep_suspect: bool
    ) -> None:
        self._spool, self._key, self._facts = spool, key, facts
        self._quantity, self._keep_suspect = quantity, keep_suspect
        self._n_samples, self._n_classes = spool.snapshot.dataset.n_samples, spool.snapshot.dataset.n_classes
        self._n_models = 0
        self._partial: _PartialModel | None = None
        self._stitched: list[int] = []  # the models that were made from batches without ids
        self._order_check: OrderCheck | None = None
        self._is_closed = self._has_refused_a_batch = False
        self._base, _ = read_following(spool.snapshot, self._prepare)  # which models are checked against

    @property
    def model_ids(self) -> list[int]:
        """The ids of the models that have been committed so far, in the order in which they were given."""
        return [receipt.model_id for receipt in self._spool.receipts.values()]

    def append(self, values: Any) -> None:
        """Add one model.

        Args:
            values: Its margins (sample,) or logits (sample, class) on all samples, as an array or a tensor; or a
                table or a dict, which is read as `add` reads it.
        """
        self._check_is_open()
        if self._partial:
            raise StoreError(f"{self._unfinished()}. Finish it with `extend` before you append another.")
        if _is_labelled(values):
            self._put_checked(self._read(values, self._quantity))
            return
        array = as_numbers(values, "The model")
        is_one_row = array.ndim > 1 and array.shape[:2] == (1, self._n_samples)
        array = self._checked_shape(array[0] if is_one_row else array, "The model")
        if len(array) != self._n_samples:
            raise StoreError(
                f"The model has shape {array.shape}, but one model's margins have shape ({self._n_samples},), and its "
                f"logits ({self._n_samples}, classes): the training set in its original order, then the validation "
                "set. For one batch at a time use `extend`, and for several models or some splits, `add`."
            )
        self._put(self._checked_values(array, None, 0), self._quantity)

    def extend(self, values: Any, lengths: Any = None) -> None:
        """Add a batch of one model's samples. With its last sample the model is done, and the next begins.

        Args:
            values: Margins (sample,) or logits (sample, class) of the next samples in order. A table or a dict that
                has sample ids may hold any samples.
            lengths: The number of samples in each row, as from `token_margins`, to check against the store's
                sequences. A row may hold several of them.
        """
        self._check_is_open()
        if self._has_refused_a_batch:
            raise StoreError("A piece was refused, so later ones could land on the wrong samples. Open a new writer.")
        self._has_refused_a_batch = True  # until it has passed every check
        batch, ids, quantity = self._read_batch(values)
        first = self._partial.length if self._partial else 0
        if first + len(batch) > self._n_samples:
            raise StoreError(
                f"A piece of {len(batch):,} samples after {first:,} passes the store's {self._n_samples:,}. "
                f"Give every sample once for each model, without padding or a dropped batch.{self._withdraw()}"
            )
        if lengths is not None:
            self._check_lengths(as_numbers(lengths, "lengths").reshape(-1), first if ids is None else None, len(batch))
        if len(batch):
            batch = self._checked_values(batch, ids, first)
            self._partial = self._partial or _PartialModel(self._n_samples, batch.shape[1:])
            self._partial.add(batch, ids)
        self._has_refused_a_batch = False
        if (model := self._partial) and model.length == self._n_samples:
            self._partial = None
            position = self._n_models
            with model.file:
                self._put(model.joined(), quantity)
            if not model.has_ids:
                self._stitched.append(position)

    def flush(self) -> None:
        """Commit now what has been appended, so that others can see it."""
        self._spool.flush()

    def close(self) -> None:
        """Commit what is left. A `with` block does this, even if it ends in an exception."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        withdrawn = ""
        if self._partial:
            self._partial.file.close()
            if error is None and not self._has_refused_a_batch:
                withdrawn = self._withdraw()
        self._spool.__exit__(kind, error, traceback)
        if self._partial and error is None:
            raise StoreError(
                f"{self._unfinished()}, and was not added. Check that no last batch is dropped.{withdrawn}"
            )
        if self._partial and not self._has_refused_a_batch:
            warn(f"{self._unfinished()}, and was not added.")

    def _withdraw(self) -> str:
        """Take back the models made from batches without ids, once those prove out of step, and return a notice."""
        stitched = self._stitched
        self._stitched = []
        if not stitched:
            return ""
        return (
            f" The writer has withdrawn the {plural(len(stitched), 'model')} that it made from earlier pieces, since "
            f"one model's pieces may have completed another. {self._spool.withdraw(stitched)}"
        )

    def _prepare(self, base: Snapshot) -> None:
        """Read now what the checks need, so that a finished model is kept even while the server is down."""
        check_splits(base, self._key, base.dataset.splits)
        context = self._context(base, None)
        self._subsets = context.subsets
        self._is_binary = bool(base.dataset.n_labelled or base.dataset.n_classes) and context.n_classes == 2
        if base.dataset.n_labelled:
            base.samples.labels(np.arange(1))
        self._offsets = base.samples.offsets if base.dataset.n_sequences else None

    def _context(self, base: Snapshot, quantity: Quantity | None, is_batch: bool = False) -> Context:
        context = Context(base, self._key.forget_set, quantity=quantity, is_batch=is_batch)
        context.method = self._key.method
        context.keep_suspect = self._keep_suspect
        return context

    def _read(self, values: Any, quantity: Quantity | None) -> Ensemble:
        self._base, ([ensemble, *others], _) = read_following(
            self._base, lambda base: read_ensembles(values, self._context(base, quantity))
        )
        if others or len(ensemble) > 1 or ensemble.splits != ensemble.subsets.splits:
            raise StoreError("A writer takes one model at a time, on all samples. For anything else use `add`.")
        return ensemble

    def _read_batch(self, values: Any) -> tuple[Any, Ints | None, Quantity | None]:
        """The batch's numbers, any sample ids that came with them, and the quantity where something says it."""
        if not _is_labelled(values):
            return self._checked_shape(as_numbers(values, "The piece"), "The piece"), None, self._quantity
        context = self._context(self._base, self._quantity, is_batch=True)
        with naming("The piece"):
            [array, *others] = [array for arrays in find_values(values, context)[0].values() for array in arrays]
            if others or len(array.values) > 1:
                raise FileError("has several models, epochs or arrays", "Give one batch of one model, or use `add`.")
            if array.ids is not None:
                check_ids(array.ids, self._n_samples)
        return array.values[0], array.ids, "margins" if context.is_quantity_named else self._quantity

    def _checked_shape(self, array: Any, what: str) -> Any:
        """Return the array as margins (sample,) or logits (sample, class). A binary classifier may have one logit."""
        is_column = array.ndim == 2 and array.shape[1] == 1
        if is_column and self._quantity is None and self._is_binary:
            cause = "which could be a binary classifier's one logit, or margins"
            raise StoreError(f"{what} has shape {array.shape}, {cause}. {SAY_QUANTITY}")
        if (is_column or array.ndim == 1) and self._quantity == "logits" and self._is_binary:
            return array.reshape(-1, 1)
        array = array[:, 0] if is_column else array
        shapes = {"margins": "(sample,)", "logits": "(sample, class)"}
        quantity = {1: "margins", 2: "logits"}.get(array.ndim)
        if quantity is None or self._quantity not in (None, quantity):
            needed = " or ".join(f"{name} {shapes[name]}" for name in shapes if self._quantity in (None, name))
            raise StoreError(f"{what} has shape {array.shape}, but one model's {needed} are needed.")
        return array

    def _checked_values(self, array: Any, ids: Ints | None, first: int) -> Floats:
        if array.ndim == 2 and self._n_classes not in (None, max(2, array.shape[1])):
            raise StoreError(
                f"{self._this_model} has logits for {array.shape[1]:,} classes, not {self._n_classes:,}. "
                "Give one logit for each of the store's classes."
            )
        if (at := first_nan(array)) is not None:
            sample = first + at[0] if ids is None else ids[at[0]]
            raise StoreError(f"{self._this_model} gives NaN for sample {sample}. Drop or retrain it.")
        return as_float32(array)

    def _check_lengths(self, lengths: Any, first: int | None, n_values: int) -> None:
        """Check that each row ends where a sequence does, which a shuffled loader or another tokenizer soon breaks."""
        lengths = lengths[lengths != 0].astype(np.int64)  # a row may be all padding
        offsets = self._offsets
        if (lengths < 0).any():
            raise StoreError(f"A length is {lengths.min():,}, but each must be the number of samples in its row.")
        if lengths.sum() != n_values:
            raise StoreError(f"The lengths add up to {lengths.sum():,}, but the piece has {n_values:,} samples.")
        if first is None or offsets is None:
            return
        ends = first + np.cumsum(lengths)
        if len(wrong := np.flatnonzero(offsets[np.searchsorted(offsets, ends)] != ends)):
            start = ends[wrong[0]] - lengths[wrong[0]]
            sequence = np.searchsorted(offsets, start, side="right") - 1
            raise StoreError(
                f"Sequence {sequence} has {offsets[sequence + 1] - start} samples in the store, but "
                f"{lengths[wrong[0]]} here. Give the sequences unshuffled, with the same tokenizer and masks."
            )

    def _put(self, array: Floats, quantity: Quantity | None) -> None:
        if self._n_models and self._is_plainly_sound(array):
            self._send(array, None, array[None])
        else:
            self._put_checked(self._read(array[None], "logits" if array.ndim == 2 else quantity))

    def _put_checked(self, ensemble: Ensemble) -> None:
        self._n_classes = ensemble.logits.shape[2] if ensemble.logits else self._n_classes
        self._send(ensemble[0, :], ensemble.logits[0, :] if ensemble.logits else None, ensemble)

    def _is_plainly_sound(self, array: Floats) -> bool:
        """Whether these are margins that `add` could not refuse, so that a quick loop can skip its checks."""
        if array.ndim != 1:
            return False
        witnesses = array[self._witnesses]
        return bool((witnesses != np.floor(witnesses)).all() and witnesses[0] != witnesses[1])

    @cached_property
    def _witnesses(self) -> list[int]:
        """The samples that `_is_plainly_sound` looks at: the first two, and the first of each split."""
        subsets = self._subsets
        return [0, 1, *(int(subsets.block(subset, 0, 1)[0]) for subset in subsets.smallest(subsets.splits))]

    def _send(self, margins: Floats, logits: Floats | None, one_row: Any) -> None:
        where = self._this_model
        self._n_models += 1
        self._spool.put(Finished(self._key, margins, logits, self._facts, "added"))
        with suppress(*NOT_TAKEN):
            self._base, doubt = read_following(self._base, lambda base: self._doubt(base, one_row))
            if doubt:
                warn(f"{where} {doubt}")

    def _doubt(self, base: Snapshot, one_row: Any) -> str | None:
        """Say what looks wrong with a model. The first is checked for every mix-up, and later ones for sample order."""
        check = self._order_check or OrderCheck(self._context(base, None), self._subsets.smallest(self._subsets.splits))
        if self._n_models == 1:
            doubt = check.diagnosis(one_row)
        else:
            disorder = check.disorder(one_row)
            doubt = f"is {disorder.cause}" if disorder else None
        self._order_check = check  # which now holds its references
        return doubt

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise StoreError("This writer is closed. Append inside its `with` block.")

    @property
    def _this_model(self) -> str:
        return f"Model {self._n_models} of this writer"

    def _unfinished(self) -> str:
        assert self._partial
        return f"{self._this_model} has only {self._partial.length:,} of {self._n_samples:,} samples"


def _is_labelled(values: Any) -> bool:
    """Whether it is a dict, a table, records or an xarray, whose names and ids say where its values belong."""
    if isinstance(values, list) and values:
        return isinstance(values[0], dict)
    is_structured = isinstance(values, np.ndarray) and bool(values.dtype.names)
    return is_structured or any(hasattr(values, name) for name in ("keys", "dims", "columns"))


class _PartialModel:
    """The batches of one model so far, in a file, since all of it may not fit in memory."""

    def __init__(self, n_samples: int, classes: tuple[int, ...]) -> None:
        self.file = scratch_file()
        self.length = 0
        self._n_samples, self._classes = n_samples, classes
        self._rows: Ints | None = None  # each sample's place in the file or -1, once a batch has come with ids

    @property
    def has_ids(self) -> bool:
        return self._rows is not None

    def add(self, batch: Floats, ids: Ints | None) -> None:
        if batch.shape[1:] != self._classes:
            raise StoreError(
                f"The piece has shape {batch.shape}, which does not go on from the model's earlier pieces."
            )
        if ids is not None or self.has_ids:
            self._place(np.arange(self.length, self.length + len(batch)) if ids is None else ids)
        try:
            self.file.write(np.ascontiguousarray(batch).data)
            self.file.flush()
        except OSError as error:
            fix = "Set XDG_CACHE_HOME to a larger one."
            raise StoreError(f"Cannot keep the piece on disk: {error.strerror}. {fix}") from None
        self.length += len(batch)

    def _place(self, ids: Ints) -> None:
        if self._rows is None:
            self._rows = np.concatenate([np.arange(self.length), np.full(self._n_samples - self.length, -1)])
        rows = np.arange(self.length, self.length + len(ids))
        was_given = self._rows[ids] >= 0
        self._rows[ids] = rows
        if len(repeated := ids[was_given | (self._rows[ids] != rows)]):
            raise StoreError(
                f"The piece has sample {repeated[0]}, which this model has already. Give every sample once for each "
                "model, and check that no last batch is dropped."
            )

    def joined(self) -> Floats:
        values = np.asarray(np.memmap(self.file, np.float32, "r", shape=(self.length, *self._classes)))
        return values if self._rows is None else values[self._rows]
