"""Everything in a user's input, as a flat list: each file of a folder, and each key within a file."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np

from easydub_store._base.errors import FileError, naming
from easydub_store._base.notices import progress
from easydub_store._base.wording import some
from easydub_store.sources.arrays.context import Context, Portion
from easydub_store.sources.arrays.long_form import is_long_header
from easydub_store.sources.arrays.names import Name
from easydub_store.sources.arrays.vocabulary import kind_of
from easydub_store.sources.arrays.wide_form import without_header
from easydub_store.sources.files.checkpoints import weights_in
from easydub_store.sources.files.containers import open_file, stem_of
from easydub_store.sources.files.printed import is_printed, parse_printed
from easydub_store.sources.files.tables import ListsTable, as_table

_DEEPEST = 4


@dataclass(eq=False)
class Entry:
    file: str = ""  # within the folder or the glob
    path: str = ""
    keys: tuple[str, ...] = ()
    value: Any = None
    is_found: bool = False  # in a folder or by a glob, so that its name was not chosen by the user

    def __str__(self) -> str:
        return "/".join(filter(None, [self.file if self.is_found else "", *self.keys])) or self.file

    @cached_property
    def name(self) -> Name:
        *folders, file = self.file.split("/")
        name = Name.of(folders, [stem_of(file), *self.keys])
        if self.is_found:
            return name
        return replace(self.own_name, cover=name.cover, quantity=name.quantity)  # only what settles a shape

    @cached_property
    def own_name(self) -> Name:
        return Name.of([], self.keys)

    @property
    def where(self) -> str:
        place = self.path or "The input"
        return f"{place}, under {'/'.join(self.keys)}," if self.keys else place

    def under(self, key: str | None, value: Any) -> "Entry":
        return Entry(self.file, self.path, self.keys if key is None else (*self.keys, key), value, self.is_found)

    def matches(self, pattern: str) -> bool:
        own = [self.file, stem_of(self.file), self.file.rpartition("/")[2], *self.file.split("/")[:-1]]
        names = [*(own if self.is_found else []), *self.keys, "/".join(self.keys)]
        return any(name == pattern or (name and fnmatchcase(name, pattern)) for name in names)


def opened(files: list[Entry], context: Context) -> list[Entry]:
    """Checkpoints beside margins or logits are passed over. Others are evaluated one at a time."""
    has_values = any(file.is_found and file.name.quantity for file in files)
    entries: list[Entry] = []
    with progress("Reading files", len(files)) as advance:
        for file in files:
            with naming(file.where):
                contents = open_file(os.fspath(file.path))
                if has_values and not file.name.quantity and weights_in(contents, context.key):
                    context.skipped.append(str(file))
                else:
                    entries += leaves(file.under(None, _parsed(contents, context)), context)
            advance(1)
    return entries


def leaves(entry: Entry, context: Context) -> Iterator[Entry]:
    value = entry.value
    if context.evaluate and not entry.keys and (state := weights_in(value, context.key)):
        logits = context.evaluate(state)[None]
        yield entry.under(None, Portion(logits, "all"))
    elif len(entry.keys) < _DEEPEST and _is_list_of_parts(value):
        for number, item in enumerate(value):
            yield from leaves(entry.under(f"part_{number}", item), context)
    elif table := as_table(value) or _as_long_table(value):
        yield entry.under(None, table)
    elif len(entry.keys) < _DEEPEST and isinstance(value, Mapping):
        for key, item in _with_epochs(value, entry):
            yield from leaves(entry.under(key, item), context)
    else:
        yield entry


def _parsed(contents: Any, context: Context) -> Any:
    if not isinstance(contents, str):
        return contents
    if is_printed(contents):
        return parse_printed(contents)
    from easydub_store.sources.files.text_table import TextTable

    table = TextTable(contents, is_long_header)
    context.skipped += table.skipped
    return table if table.has_header else without_header(table, context)


def _is_list_of_parts(value: Any) -> bool:
    """Data frames, series, or dicts of arrays, such as a loop over batches collects."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if isinstance(value[0], Mapping):
        return any(getattr(item, "ndim", 0) for item in value[0].values())
    return any(hasattr(value[0], labels) for labels in ("columns", "coords", "iloc"))


def _as_long_table(value: Any) -> ListsTable | None:
    """A dict of flat columns with a model id for each sample id."""
    if not isinstance(value, Mapping):
        return None
    columns = {str(key): item for key, item in value.items() if isinstance(item, list) or getattr(item, "ndim", 0) == 1}
    kinds = {kind_of(key): len(item) for key, item in columns.items()}
    if not kinds.get("s") or kinds.get("s") != kinds.get("m") or any(getattr(v, "ndim", 0) > 1 for v in value.values()):
        return None
    return ListsTable([(key, np.asarray(item)) for key, item in columns.items() if len(item) == kinds["s"]])


def _with_epochs(items: Mapping[Any, Any], entry: Entry) -> list[tuple[str, Any]]:
    """Keys that are numbers are epochs."""
    numbers = [str(key) for key in items if re.fullmatch("[0-9]{1,9}", str(key))]
    if numbers and any(re.fullmatch("epoch_[0-9]+", key) for key in entry.keys):
        raise FileError(f"has the keys {some(numbers)} under keys that are epochs", "Give each epoch (model, sample).")
    return [(f"epoch_{key}" if str(key) in numbers else str(key), item) for key, item in items.items()]
