"""From whatever holds a user's values (an array, a dict, a file, a folder, a glob) to pieces with known axes."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from easydub_store._base.arrays import as_float32, as_numbers
from easydub_store._base.errors import FileError, StoreError, naming
from easydub_store._base.guards import check_model_count
from easydub_store._base.notices import progress
from easydub_store._base.wording import natural_order, some
from easydub_store.sources.arrays import long_form
from easydub_store.sources.arrays.shapes import Clues, Context, Piece, read_shape, stack_rows
from easydub_store.sources.files.containers import SUFFIXES, parse_file, weights_in
from easydub_store.storage.backends import read_file
from easydub_store.storage.keys import Quantity

_COVER_WORDS = {"train": "train", "retain": "retain", "forget": "forget", "val": "val", "test": "val"}
_VALUES_KEY = re.compile(r"((all_)?unlearned_|retrained_)?(margins?|logits|confs)")
_SPLIT_KEY = re.compile(r"((margins?|logits)_)?(train|retain|forget|val|test)(_(margins?|logits))?")
_EPOCH_KEY = re.compile(r"(?:epoch_?)?([0-9]{1,9})")
_EPOCH_IN_NAME = re.compile(r"epoch[_=-]?([0-9]{1,9})|(?<=margins__)([0-9]{1,9})|(?<=logits__)([0-9]{1,9})")


def find_files(source: str) -> dict[str, str]:
    """Paths by their names within the folder or the glob. A name that exists is never a glob: it may hold [1, 3]."""
    path = Path(source).expanduser()
    if "://" in source or path.is_file():
        return {path.name: source}
    if path.is_dir():
        root, files = path, [file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES]
    else:
        pattern = re.sub(r"[\[\]]", lambda match: glob.escape(match[0]), str(path))
        matches = glob.glob(pattern, recursive=True) or glob.glob(str(path), recursive=True)  # noqa: PTH207
        files = [Path(match).absolute() for match in matches]
        root = Path(os.path.commonpath([file.parent for file in files])) if files else path
    names = {file.relative_to(root).as_posix(): str(file) for file in files if not file.is_dir()}
    if visible := sorted((name for name in names if not re.search(r"(^|/)(\.|__MACOSX)", name)), key=natural_order):
        return {name: names[name] for name in visible}
    raise StoreError(
        f"{source} "
        + (f"holds no file ending in {some(SUFFIXES)}." if path.is_dir() else "does not exist. Check the path.")
    )


def pieces_of_files(files: dict[str, str], context: Context) -> list[Piece]:
    """Files with the same samples and epoch are stacked, in natural order of their names."""
    groups: dict[tuple[Any, ...], list[Piece]] = defaultdict(list)
    if len(files) > 1 and len({_clues(name).quantity for name in files} - {None}) > 1:  # margins beside their logits
        files = {name: path for name, path in files.items() if _clues(name).quantity == (context.quantity or "margins")}
    with progress("Reading files", len(files)) as advance:
        for name, path in files.items():
            with naming(path):
                found = pieces_of(
                    parse_file(name, read_file(path)), context, _clues(name)._replace(is_one_model=len(files) > 1)
                )
            match = _EPOCH_IN_NAME.search(name.lower()) if len(files) > 1 else None
            numbers = tuple(map(int, re.findall("[0-9]+", _EPOCH_IN_NAME.sub("", name.lower()))))
            for piece in found:
                check_model_count(len(piece.values))
                epoch = int(match[match.lastindex or 0]) if match and piece.epoch is None else piece.epoch
                models = tuple((*numbers, row) for row in piece.models or range(len(piece.values)))
                groups[epoch, piece.cover, piece.values.shape[1:]].append(piece._replace(epoch=epoch, models=models))
            advance(1)
    return [
        group[0]._replace(
            values=group[0].values if len(group) == 1 else np.concatenate([piece.values for piece in group]),
            models=tuple(model for piece in group for model in piece.models or ()),
        )
        for group in groups.values()
    ]


def pieces_of(contents: Any, context: Context, clues: Clues, depth: int = 0) -> list[Piece]:
    if isinstance(contents, FileError):
        raise contents
    if isinstance(contents, str):
        contents = long_form.from_text(contents, context)
        if isinstance(contents, list):
            return contents
    if context.evaluate and (state := weights_in(contents)):
        return [Piece(context.evaluate(state)[None], "all")]
    if isinstance(contents, Mapping) and depth < 4:
        return _pieces_of_mapping(dict(contents), context, clues, depth)
    if hasattr(contents, "__arrow_c_stream__") and hasattr(contents, "columns"):  # Arrow, pandas, Polars
        return long_form.from_table(pa.table(contents), context)
    if hasattr(contents, "sample_ids") and hasattr(contents, "to_arrow"):  # a view knows its samples
        return long_form.from_table(contents.to_arrow(), context)
    if isinstance(contents, list | tuple) and contents and hasattr(contents[0], "shape"):
        contents = stack_rows([as_numbers(item, "The list") for item in contents], context)
    try:
        array = as_numbers(contents, "its value")
    except StoreError as error:
        raise FileError(f"is not an array of numbers: {str(error).rstrip('.')}", "Give margins or logits.") from None
    if array.dtype.kind == "b":
        raise FileError("holds true and false", "Give margins or logits.")
    return read_shape(as_float32(array), context, clues)


def _pieces_of_mapping(items: dict[Any, Any], context: Context, clues: Clues, depth: int) -> list[Piece]:
    names = {str(key).lower(): key for key in items}
    if context.key is not None and depth == 0:
        chosen = [name for name, key in names.items() if str(key) == context.key]
    elif names and all(_EPOCH_KEY.fullmatch(name) for name in names):
        by_epoch = {
            int(re.sub("[^0-9]", "", name)): pieces_of(items[key], context, clues, depth + 1)
            for name, key in names.items()
        }
        if any(piece.epoch is not None for pieces in by_epoch.values() for piece in pieces):
            raise FileError("has an epoch axis under keys that are epochs too", "Give each epoch (model, sample).")
        return [piece._replace(epoch=epoch) for epoch, pieces in by_epoch.items() for piece in pieces]
    else:
        chosen = _values_keys(list(names), context.quantity)
    if not chosen:
        raise FileError(f"has the keys {some(items, 12)}", "Name the one that holds the margins with `key=`.")
    pieces = []
    for name in chosen:
        named = _clues(name)
        known = Clues(named.cover or clues.cover, named.quantity or clues.quantity, clues.is_one_model)
        found = pieces_of(items[names[name]], context.without_splits() if named.cover else context, known, depth + 1)
        if (
            named.cover
            and _SPLIT_KEY.fullmatch(name)
            and {named.cover, found[0].cover} not in ({named.cover}, {"retain", "train"})
        ):
            raise FileError(f"has {name} with as many samples as {found[0].cover}", "Check `forget_set=`.")
        pieces += found
    return pieces


def _values_keys(names: list[str], quantity: Quantity | None) -> list[str]:
    for pattern in (_SPLIT_KEY, _VALUES_KEY):
        keys = [name for name in names if pattern.fullmatch(name)]
        keys = [name for name in keys if _clues(name).quantity == (quantity or "margins")] or keys
        keys = [name for name in keys if "unlearned" in name] or keys
        if keys and (pattern is _SPLIT_KEY or len(keys) == 1):
            return keys
    return names if len(names) == 1 else []


def _clues(name: str) -> Clues:
    words = re.findall("[a-z]+", re.sub(r"forget_?set|forget_[0-9]+(?=[/_])", "", name.lower()))
    covers = [_COVER_WORDS[word] for word in words if word in _COVER_WORDS]
    quantity: Quantity | None = (
        "logits" if "logits" in words else "margins" if {"margin", "margins"} & set(words) else None
    )
    return Clues(covers[-1] if covers else None, quantity)
