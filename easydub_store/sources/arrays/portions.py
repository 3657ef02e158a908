"""From whatever holds a user's values (an array, a dict, a table, a file, a folder, a glob) to portions."""

import os
from collections.abc import Iterator, ValuesView
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from easydub_store._base.errors import FileError, StoreError, naming
from easydub_store._base.wording import some
from easydub_store.sources.arrays import choosing
from easydub_store.sources.arrays.batches import with_batches_joined
from easydub_store.sources.arrays.columns import WithConstants, chosen_rows
from easydub_store.sources.arrays.context import BY_ID, Context, Portion, UnfitError
from easydub_store.sources.arrays.entries import Entry, leaves, opened
from easydub_store.sources.arrays.labelled import Labelled, are_whole, as_labelled
from easydub_store.sources.arrays.long_form import from_long, value_columns
from easydub_store.sources.arrays.models import TAKE_ONE_OR_ALL, Found, with_models
from easydub_store.sources.arrays.shapes import Clues, read_shape
from easydub_store.sources.arrays.side_ids import SideIds
from easydub_store.sources.arrays.wide_form import from_wide
from easydub_store.sources.files.finding import find_files, is_one_file
from easydub_store.sources.files.tables import Table

_VALUES_GLANCED = 4096


def portions_of(source: Any, context: Context) -> tuple[list[Portion], int]:
    """The portions, and the number of files that they came from."""
    side = SideIds(_entries(source, context))
    entries = [entry for entry in side.others if not _is_remark(entry)]
    if not entries:
        raise FileError(f"has no array in it, only {some(side.others, 12)}", "Give margins or logits.")
    for entry in entries:
        entry.name.forget_set = entry.name.forget_set or side.forget_set(entry)
    entries = choosing.by_key(entries, context, lambda entry: isinstance(entry.value, Table | Portion))
    entries = [entry.under(None, _as_array(entry, context)) for entry in choosing.by_name(entries, context)]
    bare = [e for e in entries if isinstance(e.value, Labelled) and not _is_whole(e) and side.n_samples(e) is None]
    joined = with_batches_joined(bare, context)
    found = _read_all([*joined, *filterfalse(set(bare).__contains__, entries)], side, context)
    context.skipped += map(str, side.unused)
    paths = {entry.path for entry in found} | {entry.path for entry in bare if entry.name.parts}
    return with_models(found, context), len(paths - {""})


def _entries(source: Any, context: Context) -> list[Entry]:
    if not isinstance(source, str | os.PathLike):
        return list(leaves(Entry(value=list(source) if isinstance(source, Iterator | ValuesView) else source), context))
    path = os.fspath(source)
    files = [Entry(name, own, is_found=not is_one_file(path)) for name, own in find_files(path).items()]
    return opened(choosing.files_to_open(files, context, is_glob=not Path(path).expanduser().exists()), context)


def _is_remark(entry: Entry) -> bool:
    """A setting or a note that was saved with the values."""
    value = entry.value
    is_scalar = isinstance(value, str | bytes | int | float | None) or getattr(value, "shape", None) == ()
    return bool(entry.keys) and is_scalar


def _as_array(entry: Entry, context: Context) -> Any:
    """What cannot be one stands as its error, which matters only if the entry is wanted."""
    if isinstance(entry.value, FileError):
        return UnfitError(entry.value.cause, entry.value.fix)
    try:
        return entry.value if isinstance(entry.value, Table | Portion) else as_labelled(entry.value, context)
    except UnfitError as error:
        return error


def _is_whole(entry: Entry) -> bool:
    """At a glance: labels, a mask or ids."""
    if not isinstance(entry.value, Labelled):
        return False
    values = entry.value.values
    return are_whole(values.flat[:: max(1, values.size // _VALUES_GLANCED)])


def _read_all(entries: list[Entry], side: SideIds, context: Context) -> Found:
    """An entry is passed over if it is not named as the values are, and could not be values."""
    found: Found = {}
    unfit: dict[Entry, UnfitError] = {}
    whole = [entry for entry in entries if _is_whole(entry)]
    for entry in filterfalse(set(whole).__contains__, entries):
        with naming(entry.where):
            try:
                found[entry] = _read(entry, side, context)
            except UnfitError as error:
                unfit[entry] = error
    patterns = {entry.name.pattern for entry in found}
    for entry in [*whole, *unfit]:
        is_meant = not patterns or _says_values(entry) or entry.name.pattern in patterns
        if entry in unfit and is_meant:
            raise _refusal(entry, unfit[entry], entries)
        if is_meant:
            with naming(entry.where):
                found[entry] = _read(entry, side, context)
        else:
            _check_not_ids(entry, found)
            context.skipped.append(str(entry))
    named = [entry for entry in found if _says_values(entry)]
    strangers = [entry for entry in found if not _says_values(entry) and not isinstance(entry.value, Table)]
    if named and strangers and not context.takes_all:
        raise FileError(f"has {some(strangers, 4)} beside {named[0]}, which could be values too", TAKE_ONE_OR_ALL)
    return found


def _says_values(entry: Entry) -> bool:
    name = entry.own_name if entry.keys and not entry.name.cover else entry.name
    return bool(name.quantity) or name.is_plain or (entry.name.is_plain and not entry.own_name.words)


def _refusal(entry: Entry, error: UnfitError, entries: list[Entry]) -> StoreError:
    others = (
        f" The input has {some(entries, 12)}; choose with `key=`."
        if len(entries) > 1 and not _says_values(entry)
        else ""
    )
    return StoreError(f"{entry.where} {error.cause}. {error.fix}{others}")


def _check_not_ids(entry: Entry, found: Found) -> None:
    if not isinstance(entry.value, Labelled) or entry.value.values.ndim != 1:
        return
    numbers = entry.value.values
    fits = any(own[0].ids is None and own[0].values.shape[1] == len(numbers) for own in found.values())
    if fits and len(np.unique(numbers)) == len(numbers) > 10 and not np.array_equal(numbers, np.arange(len(numbers))):
        raise FileError(
            f"has {entry}, which could be the ids of the samples",
            "If it is, call it sample_ids. If not, name the values with `key=`.",
        )


def _read(entry: Entry, side: SideIds, context: Context) -> list[Portion]:
    name, value = entry.name, entry.value
    clues = Clues(name.cover, name.quantity, is_one_model=bool(name.fields))
    if isinstance(value, UnfitError):
        raise value
    if isinstance(value, Portion):
        portions = [value]
    elif isinstance(value, Table):
        table = chosen_rows(WithConstants(value, name.columns) if name.columns else value, context)
        columns = value_columns(table, context)
        portions = from_long(table, columns, context, clues) if columns else from_wide(table, context, clues)
    elif value.values.dtype.kind == "b":
        raise UnfitError("holds true and false", "Give margins or logits.")
    else:
        portions = side.apply(entry, read_shape(value, context, clues._replace(n_ids=side.n_samples(entry))), context)
    return [_as_named(portion, entry, context) for portion in portions]


def _as_named(portion: Portion, entry: Entry, context: Context) -> Portion:
    """With the epoch in its name, if it has none of its own, and checked against the split in its key."""
    name = entry.name
    if portion.epoch is not None and entry.own_name.epoch not in (None, portion.epoch):
        raise FileError("has an epoch axis under keys that are epochs too", "Give each epoch (model, sample).")
    said = entry.own_name.cover if entry.own_name.is_plain else None
    if said and portion.cover not in (said, BY_ID) and not _is_training_set(said, portion.cover, context):
        raise FileError(f"has as many samples as {portion.cover}, not as {said}", "Check `forget_set=`.")
    if portion.ids is not None and name.cover == "val":
        portion = portion._replace(ids=context.from_val_start(portion.ids))
    return portion._replace(epoch=name.epoch if portion.epoch is None else portion.epoch)


def _is_training_set(said: str, cover: str, context: Context) -> bool:
    """Either of train and retain is called by the other's name."""
    splits = context.covers.splits_of(cover)
    return said in ("train", "retain") and "retain" in splits and "val" not in splits
