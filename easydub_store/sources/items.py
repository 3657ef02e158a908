"""Everything in a user's input as a flat list of files and keys, and which of them are the values and their ids.

Each item is used, or is known not to matter and is listed as skipped, or else the input is refused.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from easydub_store._base.arrays import Ints, as_numbers
from easydub_store._base.messages import FileError, StoreError, naming, progress, some, warn
from easydub_store.sources.context import Context
from easydub_store.sources.formats import read_source, weights_in
from easydub_store.sources.ids import (
    are_distinct_ids,
    are_whole,
    is_range,
)
from easydub_store.sources.labelled import BY_ID, EACH_EPOCH, Axis, Labelled
from easydub_store.sources.names import (
    OTHER_MODELS,
    PARTS,
    SUBSETS,
    Name,
    is_companion,
    is_row_index,
    kind_of,
    words_in,
)
from easydub_store.sources.paths import (
    DOUBTFUL_SUFFIXES,
    SUFFIXES,
    TEXT_SUFFIXES,
    find_files,
    is_model_config,
    is_one_file,
    is_path,
    stem_of,
)
from easydub_store.sources.table import Table, as_table, is_keyed_by_number, is_same, keyed_table, row_filter, table_of
from easydub_store.sources.value_tables import VALUES, headless_grid

_DEEPEST = 4
_MAKE_AGREE = "Make them agree."


@dataclass(eq=False)
class Item:
    """One file, or one key within a file or a dict."""

    file: str = ""  # within the folder or the glob
    path: str = ""
    is_found: bool = False  # in a folder or by a glob, so that its name was not chosen by the user
    keys: tuple[str, ...] = ()
    value: Any = None
    axes: Sequence[Axis] = ()

    def __str__(self) -> str:
        return "/".join(filter(None, [self.file if self.is_found else "", *self.keys])) or self.file

    @cached_property
    def name(self) -> Name:
        """The parsed path and keys. Of a file that the user named, only the split and the quantity count."""
        *folders, file = self.file.split("/")
        name = Name.of(folders, [stem_of(file), *self.keys])
        return name if self.is_found else replace(self.key_name, subset=name.subset, quantity=name.quantity)

    @cached_property
    def key_name(self) -> Name:
        return Name.of([], self.keys)

    @property
    def where(self) -> str:
        place = self.path or "The input"
        return f"{place}, under {'/'.join(self.keys)}," if self.keys else place

    def holding(self, value: Any, axes: Sequence[Axis] = ()) -> "Item":
        return replace(self, value=value, axes=axes)

    def under(self, key: str, value: Any) -> "Item":
        return replace(self, keys=(*self.keys, key), value=value)

    def matches(self, pattern: str) -> bool:
        own = [self.file, stem_of(self.file), self.file.rpartition("/")[2], *self.file.split("/")[:-1]]
        names = [*(own if self.is_found else []), *self.keys, "/".join(self.keys)]
        return any(name == pattern or (name and fnmatchcase(name, pattern)) for name in names)


def items_in(source: Any, context: Context) -> list[Item]:
    """Lists the input's files and keys. Checkpoints are evaluated one at a time, or skipped if values were saved."""
    if not is_path(source):
        return list(_leaves(Item(value=list(source) if isinstance(source, Iterator | ValuesView) else source), context))
    path = os.fspath(source)
    files = [Item(name, own, not is_one_file(path)) for name, own in find_files(path).items()]
    if context.evaluate_folder and (models := _language_models(path, files, context)):
        return models
    if files[0].is_found:
        files = _files_to_open(files, context, is_glob=not Path(path).expanduser().exists())
    has_values = any(file.is_found and file.name.quantity for file in files)
    items: list[Item] = []
    with progress("Reading files", len(files)) as advance:
        for file in files:
            with naming(file.where):
                contents = read_source(file.path, VALUES)
                if has_values and not file.name.quantity and weights_in(contents, context.key):
                    context.skipped.append(str(file))
                else:
                    items += _leaves(file.holding(contents), context)
            advance(1)
    return items


def _language_models(path: str, files: list[Item], context: Context) -> list[Item]:
    """An item for each Hugging Face folder, unless margins were saved too. One within another is an earlier step."""
    configs = [file for file in files if is_model_config(file.path)]
    folders = {config.file.rpartition("/")[0]: str(Path(config.path).parent) for config in configs}
    if not folders or any(file.is_found and file.name.quantity for file in files):
        return []
    inner = [name for name in folders if any(Path(outer) in Path(name).parents for outer in folders)]
    context.skipped += inner
    unknown = np.broadcast_to(np.float32(np.nan), (1, context.catalog.dataset.n_samples))
    return [
        Item(name or path, folder, bool(name), value=Labelled(unknown, "all", came_by_id=True, folder=folder))
        for name, folder in folders.items()
        if name not in inner
    ]


def _leaves(item: Item, context: Context) -> Iterator[Item]:
    value = item.value
    may_descend = len(item.keys) < _DEEPEST
    if context.evaluate and not item.keys and (state := weights_in(value, context.key)):
        yield item.holding(Labelled(context.evaluate(state)[None], "all"))
    elif may_descend and _is_list_of_parts(value):
        for number, part in enumerate(value):
            yield from _leaves(item.under(f"part_{number}", part), context)
    elif table := _as_table(item, context):
        context.skipped += table.skipped
        yield item.holding(table) if table.has_header else item.holding(*headless_grid(table, context))
    elif may_descend and isinstance(value, Mapping):
        numbers = [key for key in value if re.fullmatch("[0-9]{1,9}", str(key))]
        if numbers and any(re.fullmatch("epoch_[0-9]+", key) for key in item.keys):
            raise FileError(f"has the keys {some(numbers)} under keys that are epochs", EACH_EPOCH)
        epochs = {key: f"epoch_{key}" for key in numbers}
        for key, part in value.items():
            yield from _leaves(item.under(epochs.get(key, str(key)), part), context)
    else:
        yield item


def _is_list_of_parts(value: Any) -> bool:
    """Whether a value is a list of data frames, series or dicts of arrays, as a loop over batches collects."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if isinstance(value[0], Mapping):
        return any(getattr(part, "ndim", 0) for part in value[0].values())
    return any(hasattr(value[0], labels) for labels in ("columns", "coords", "iloc"))


def _as_table(item: Item, context: Context) -> Table | None:
    """The item as a table, if it is one. So is a dict keyed by sample, or one with columns of sample and model ids."""
    value = item.value
    if is_keyed_by_number(value) and _keys_are_samples(value, context):
        return keyed_table(value)
    if is_keyed_by_number(value) and item.keys and not item.name.quantity and not item.matches(context.key or "?"):
        return None  # such as a loss for each epoch
    if (table := as_table(value)) or not isinstance(value, Mapping):
        return table
    columns = {str(key): part for key, part in value.items() if isinstance(part, list) or getattr(part, "ndim", 0) == 1}
    lengths = {kind_of(key): len(part) for key, part in columns.items()}
    has_grid = any(getattr(part, "ndim", 0) > 1 for part in value.values())
    if not lengths.get("sample") or lengths["sample"] != lengths.get("model") or has_grid:
        return None
    return table_of([(key, np.asarray(part)) for key, part in columns.items() if len(part) == lengths["sample"]])


def _keys_are_samples(rows: Mapping[Any, Any], context: Context) -> bool:
    """Whether numbered keys are samples, not epochs: whole splits' ids, that each hold too little for a model."""
    if max(len(str(key)) for key in rows) > 10 or not context.subsets.are_whole_splits(np.array(list(map(int, rows)))):
        return False
    first = next(iter(rows.values()))
    parts = first.values() if isinstance(first, Mapping) else [first]
    shapes = [(len(part),) if isinstance(part, list) else getattr(part, "shape", ()) for part in parts]
    lengths = {n for subset, n in context.subsets.lengths.items() if subset != "forget" or n == len(rows)}
    is_nested = isinstance(first, list) and bool(first) and isinstance(first[0], list)
    return not is_nested and all(len(shape) < 2 and lengths.isdisjoint(shape) for shape in shapes)


def _files_to_open(files: list[Item], context: Context, is_glob: bool) -> list[Item]:
    """Chooses files by name alone, since one that is not wanted may be large, or of a kind that cannot be read."""
    usable = _keep(files, set(_of_known_kinds(files, is_glob)).__contains__, context)
    ids = [file for file in usable if _kind_of_ids(file.name.last_words)]
    others = [file for file in usable if not _kind_of_ids(file.name.last_words)]
    if context.key and not row_filter(context.key):
        others = _keep(others, lambda file: file.matches(context.key or ""), context)
    return [*_by_name(others, context), *ids]


def _of_known_kinds(files: list[Item], is_glob: bool) -> list[Item]:
    """The files with a known suffix, and others that are named as the data is and do not just stand beside it."""

    def ending_in(suffixes: Iterable[str]) -> list[Item]:
        return [file for file in files if file.file.lower().endswith(tuple(suffixes))]

    known = ending_in(SUFFIXES) or (files if is_glob else ending_in(TEXT_SUFFIXES))
    if not known:
        raise FileError(f"holds no file ending in {some(SUFFIXES, 20)}", "Check the path.")
    stems = {stem_of(file.file) for file in known}
    patterns = {file.name.pattern for file in known}
    doubtful = [file for file in ending_in(DOUBTFUL_SUFFIXES) if stem_of(file.file) not in stems]
    alike = [file for file in doubtful if file.name.quantity or (file.name.fields and file.name.pattern in patterns)]
    return [*known, *alike]


def chosen(items: list[Item], context: Context) -> list[Item]:
    """The items that may be the values, by `key=` and by their names. A key may also name a column or weights."""
    key = context.key
    if key is not None and not row_filter(key):
        matching = [item for item in items if item.matches(key) or item.matches(f"epoch_{key}")]
        matching = matching or [item for item in items if isinstance(item.value, Table | Labelled)]
        if not matching and (len(items) > 1 or items[0].keys):
            fix = "Name the one that holds the margins with `key=`."
            raise FileError(f"has no {key!r}, only {some(items, 12)}", fix)
        items = matching or items
    return _by_name(items, context)


def _by_name(items: list[Item], context: Context) -> list[Item]:
    if wanted := row_filter(context.key):
        column, value = wanted
        if not (kept := [item for item in items if is_same(item.name.columns.get(column, value), value)]):
            found = dict.fromkeys(item.name.columns[column] for item in items)
            raise FileError(f"has no {column}={value}, only {some(found)}", "Check `key=`.")
        items = kept
    items = _keep(items, lambda item: not is_companion(item.name.last_words), context)
    items = _of_this_forget_set(items, context)
    preferred = context.quantity or "margins"
    if covered := {item.name.subset for item in items if item.name.quantity == preferred}:  # margins beside logits
        is_said = bool(context.quantity) or None in covered
        alone = set() if is_said else {item.name.subset for item in items} - covered - {None}
        items = _keep(items, lambda item: item.name.quantity in (preferred, None) or item.name.subset in alone, context)
    plain = {(item.file, item.name.subset) for item in items if _has_plain_key(item)}
    return _keep(items, lambda item: not _is_outranked(item, plain), context)


def _keep(items: list[Item], is_wanted: Callable[[Item], bool], context: Context) -> list[Item]:
    """Keeps the wanted items and skips the rest. If none is wanted all stay: a lone array may be called anything."""
    verdicts = list(map(is_wanted, items))
    if not any(verdicts):
        return items
    context.skipped += [str(item) for item, is_kept in zip(items, verdicts, strict=True) if not is_kept]
    return [item for item, is_kept in zip(items, verdicts, strict=True) if is_kept]


def _of_this_forget_set(items: list[Item], context: Context) -> list[Item]:
    numbers = {item.name.forget_set for item in items if item.name.forget_set is not None}
    if not context.forget_set or numbers <= {context.forget_set}:
        return items
    if context.forget_set not in numbers:
        if len(numbers) > 1 or any("forget_set" in item.name.columns for item in items):
            raise FileError(f"has values for forget set {some(sorted(numbers))} only", "Check `forget_set=`.")
        warn(f"{items[0]} is named for forget set {some(numbers)}, but is read for set {context.forget_set}.")
        return items
    context.skipped.append(f"forget set {some(sorted(numbers - {context.forget_set}))}")
    return [item for item in items if item.name.forget_set in (None, context.forget_set)]


def _has_plain_key(item: Item) -> bool:
    return item.key_name.is_plain and not item.key_name.fields


def _is_outranked(item: Item, plain: set[tuple[str, str | None]]) -> bool:
    """Whether a plainer key was saved with this one. Beside `margins`, an `entropy` is something else."""
    if not item.keys or _has_plain_key(item):
        return False
    name = item.key_name
    has_rival = (item.file, None) in plain or (item.file, item.name.subset) in plain
    return has_rival and (not name.quantity or not OTHER_MODELS.isdisjoint(name.words))


class _SavedIds(NamedTuple):
    item: Item
    kind: str  # "sample", "model", "epoch", "first model" or "forget set"
    is_sure: bool  # `sample_ids` is, and `indices` is not
    numbers: Ints


class Coordinates:
    """Ids that are saved beside the values, under a key or in a file of their own: of samples, models or epochs."""

    def __init__(self, items: list[Item]) -> None:
        self._by_file: dict[str | None, list[_SavedIds]] = defaultdict(list)  # None for files of their own
        self.unused: dict[Item, None] = {}
        self.others: list[Item] = []
        epochs = set()
        for item in items:
            meaning = _kind_of_ids(words_in(item.keys[-1]) if item.keys else item.name.last_words)
            if not meaning or len(items) == 1 or (numbers := _as_ids(item.value)) is None:
                self.others.append(item)
                continue
            self._by_file[item.file if item.keys else None].append(_SavedIds(item, *meaning, numbers))
            if numbers.size > 1:
                self.unused[item] = None
            elif meaning[0] == "epoch":
                epochs.add(numbers.item())
        self._has_several_epochs = len(epochs) > 1

    def n_samples(self, item: Item) -> int | None:
        ids = self._sample_ids(item, item.name.subset)
        return None if ids is None else ids.numbers.shape[-1]

    def forget_set(self, item: Item) -> int | None:
        return next((ids.numbers.item() for ids in self._beside(item, "forget set") if ids.numbers.size == 1), None)

    def apply(self, item: Item, blocks: list[Labelled], context: Context) -> list[Labelled]:
        """An item's arrays, one for each epoch, with the ids that stand beside it."""
        for ids in self._beside(item, "epoch"):
            is_axis = blocks[0].epoch is not None and ids.numbers.ndim
            if ids.numbers.size == len(blocks) and (self._has_several_epochs or is_axis):
                self.unused.pop(ids.item, None)
                blocks = [block._replace(epoch=int(ids.numbers.flat[k])) for k, block in enumerate(blocks)]
                break
        return [part for block in blocks for part in self._with_samples(item, self._with_models(item, block), context)]

    def _with_models(self, item: Item, block: Labelled) -> Labelled:
        if block.models:
            return block
        n_models = len(block.values)
        for ids in [*self._beside(item, "model"), *self._beside(item, "first model")]:
            numbers = ids.numbers.flat[0] + np.arange(n_models) if ids.kind == "first model" else ids.numbers.ravel()
            if len(numbers) == n_models and (ids.is_sure or are_distinct_ids(numbers)):
                self.unused.pop(ids.item, None)
                return block._replace(models=Axis("model", numbers).as_models())
            if ids.is_sure and ids.numbers.ndim:
                raise FileError(f"has {n_models:,} models, but {ids.item} lists {len(numbers):,}", _MAKE_AGREE)
        return block

    def _with_samples(self, item: Item, block: Labelled, context: Context) -> list[Labelled]:
        subset = item.name.subset or (None if block.subset == BY_ID else block.subset)
        if block.ids is not None or (ids := self._sample_ids(item, subset)) is None:
            return [block]
        numbers = ids.numbers
        shape = block.values.shape[:2]
        if numbers.shape not in (shape, shape[1:]):
            if ids.is_sure:
                raise FileError(f"has {shape[1]:,} samples, but {ids.item} has shape {numbers.shape}", _MAKE_AGREE)
            return [block]
        self.unused.pop(ids.item, None)
        if ids.item.name.subset == "val":
            numbers = context.subsets.from_val_start(numbers, context.note)
        if numbers.ndim == 1:
            return [block._replace(subset=BY_ID, ids=numbers)]
        rows = zip(block.values, numbers, block.names, strict=True)  # each model in an order of its own
        return [block._replace(values=row[None], subset=BY_ID, ids=own, models=(name,)) for row, own, name in rows]

    def _sample_ids(self, item: Item, subset: str | None) -> _SavedIds | None:
        """The best sample ids beside an item. A row index comes last, and says nothing if it only counts from 0."""
        beside = self._beside(item, "sample")
        found = [ids for ids in beside if ids.item.name.subset in (None, subset) and ids.numbers.ndim]
        found = [ids for ids in found if ids.is_sure or item.name.parts or not is_range(ids.numbers)]

        def rank(ids: _SavedIds) -> tuple[bool, bool, int, int]:
            name = ids.item.name
            return ids.is_sure, name.subset is not None, len(ids.item.keys), len(name.fields) + len(name.parts)

        best = max(found, key=rank, default=None)
        for ids in found:
            if best and rank(ids) == rank(best) and not np.array_equal(ids.numbers, best.numbers):
                raise FileError(f"has both {best.item} and {ids.item} beside it", "Call the right one sample_ids.")
        return best

    def _beside(self, item: Item, kind: str) -> list[_SavedIds]:
        nearby = [*self._by_file.get(item.file, []), *self._by_file.get(None, [])]
        return [ids for ids in nearby if ids.kind == kind and _applies(ids.item, item)]


def _applies(ids: Item, values: Item) -> bool:
    """Whether ids go with values: `sample_ids_3` with `margins_3`, and `sample_ids` with all in its folder or dict."""
    own, other = ids.name, values.name
    is_nearby = values.keys[: len(ids.keys) - 1] == ids.keys[:-1] if ids.keys else True
    numbers = [[value for _, value in (*name.fields, *name.parts)] for name in (own, other)]
    is_same_run = own.epoch in (None, other.epoch) and own.forget_set in (None, other.forget_set)
    return is_nearby and is_same_run and numbers[0] == numbers[1][: len(numbers[0])]


def _kind_of_ids(words: list[str]) -> tuple[str, bool] | None:
    """What ids of that name count, and whether the name leaves no doubt."""
    if words in (["model", "start"], ["forget", "set"]):
        return "first model" if "start" in words else "forget set", True
    own = [word for word in words if word not in SUBSETS and word not in PARTS and word != "set"]
    text = "_".join(own)
    if text and (is_row_index(text) or text in ("order", "perm", "permutation")):
        return "sample", False
    kind = kind_of(text)
    return (kind, len(own) > 1) if kind in ("sample", "model", "epoch") else None


def _as_ids(value: Any) -> Ints | None:
    with suppress(StoreError):
        if isinstance(value, Table):
            value = value.numbers(len(value.titles) - 1, "ids", whole=True)
        elif isinstance(value, list | tuple) and value and getattr(value[0], "ndim", 0) > 0:
            value = np.concatenate([as_numbers(batch, "ids") for batch in value])
        numbers = as_numbers(value, "ids")
        if numbers.size and numbers.dtype != bool and are_whole(numbers):
            return numbers.astype(np.int64).ravel() if 1 in numbers.shape else numbers.astype(np.int64)
    return None
