"""From whatever holds a user's values (an array, a dict, a file, a folder, a glob) to portions with known axes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from easydub_store._base.arrays import as_float32, as_numbers
from easydub_store._base.errors import FileError, StoreError, naming
from easydub_store._base.guards import check_model_count
from easydub_store._base.notices import progress
from easydub_store._base.wording import some
from easydub_store.sources.arrays import long_form
from easydub_store.sources.arrays.shapes import Clues, Context, Portion, read_shape, stack_rows
from easydub_store.sources.files.containers import parse_file, weights_in
from easydub_store.storage.backends import read_file
from easydub_store.storage.keys import Quantity

_COVER_WORDS = {"train": "train", "retain": "retain", "forget": "forget", "val": "val", "test": "val"}
_VALUES_KEY = re.compile(r"((all_)?unlearned_|retrained_)?(margins?|logits|confs)")
_SPLIT_KEY = re.compile(r"((margins?|logits)_)?(train|retain|forget|val|test)(_(margins?|logits))?")
_EPOCH_KEY = re.compile(r"(?:epoch_?)?([0-9]{1,9})")
_EPOCH_IN_NAME = re.compile(r"epoch[_=-]?([0-9]{1,9})|(?<=margins__)([0-9]{1,9})|(?<=logits__)([0-9]{1,9})")


def portions_of_files(files: dict[str, str], context: Context) -> list[Portion]:
    """Files with the same samples and epoch are stacked, in natural order of their names."""
    groups: dict[tuple[Any, ...], list[Portion]] = defaultdict(list)
    if len(files) > 1 and len({_clues(name).quantity for name in files} - {None}) > 1:  # margins beside their logits
        files = {name: path for name, path in files.items() if _clues(name).quantity == (context.quantity or "margins")}
    with progress("Reading files", len(files)) as advance:
        for name, path in files.items():
            with naming(path):
                found = portions_of(
                    parse_file(name, read_file(path)), context, _clues(name)._replace(is_one_model=len(files) > 1)
                )
            match = _EPOCH_IN_NAME.search(name.lower()) if len(files) > 1 else None
            numbers = tuple(map(int, re.findall("[0-9]+", _EPOCH_IN_NAME.sub("", name.lower()))))
            for portion in found:
                check_model_count(len(portion.values))
                epoch = int(match[match.lastindex or 0]) if match and portion.epoch is None else portion.epoch
                models = tuple((*numbers, row) for row in portion.models or range(len(portion.values)))
                group = groups[epoch, portion.cover, portion.values.shape[1:]]
                group.append(portion._replace(epoch=epoch, models=models))
            advance(1)
    return [
        group[0]._replace(
            values=group[0].values if len(group) == 1 else np.concatenate([portion.values for portion in group]),
            models=tuple(model for portion in group for model in portion.models or ()),
        )
        for group in groups.values()
    ]


def portions_of(contents: Any, context: Context, clues: Clues, depth: int = 0) -> list[Portion]:
    if isinstance(contents, FileError):
        raise contents
    if isinstance(contents, str):
        contents = long_form.from_text(contents, context)
        if isinstance(contents, list):
            return contents
    if context.evaluate and (state := weights_in(contents)):
        return [Portion(context.evaluate(state)[None], "all")]
    if isinstance(contents, Mapping) and depth < 4:
        return _portions_of_mapping(dict(contents), context, clues, depth)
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


def _portions_of_mapping(items: dict[Any, Any], context: Context, clues: Clues, depth: int) -> list[Portion]:
    names = {str(key).lower(): key for key in items}
    if context.key is not None and depth == 0:
        chosen = [name for name, key in names.items() if str(key) == context.key]
    elif names and all(_EPOCH_KEY.fullmatch(name) for name in names):
        by_epoch = {
            int(re.sub("[^0-9]", "", name)): portions_of(items[key], context, clues, depth + 1)
            for name, key in names.items()
        }
        if any(portion.epoch is not None for portions in by_epoch.values() for portion in portions):
            raise FileError("has an epoch axis under keys that are epochs too", "Give each epoch (model, sample).")
        return [portion._replace(epoch=epoch) for epoch, portions in by_epoch.items() for portion in portions]
    else:
        chosen = _values_keys(list(names), context.quantity)
    if not chosen:
        raise FileError(f"has the keys {some(items, 12)}", "Name the one that holds the margins with `key=`.")
    portions = []
    for name in chosen:
        named = _clues(name)
        known = Clues(named.cover or clues.cover, named.quantity or clues.quantity, clues.is_one_model)
        found = portions_of(items[names[name]], context.without_splits() if named.cover else context, known, depth + 1)
        if (
            named.cover
            and _SPLIT_KEY.fullmatch(name)
            and {named.cover, found[0].cover} not in ({named.cover}, {"retain", "train"})
        ):
            raise FileError(f"has {name} with as many samples as {found[0].cover}", "Check `forget_set=`.")
        portions += found
    return portions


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
