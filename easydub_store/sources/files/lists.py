"""A file that holds one list, of numbers or of names."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from easydub_store._base.errors import FileError
from easydub_store._base.wording import some
from easydub_store.sources.files.cells import cells_of, column_name, is_number
from easydub_store.sources.files.containers import contents_of
from easydub_store.sources.files.printed import is_printed, parse_printed
from easydub_store.sources.files.tables import Table

_TITLE = re.compile("class(es)?|y|(label|(class_)?name|target|(sequence_)?length|n_token)s?")
_INDEX_TITLES = {"", "id", "index", "sample_id", "sequence_id", "class_id", "__index_level_0__"}


def read_list(path: str | os.PathLike[str], length: int | None = None) -> Any:
    """An array, a list, or a JSON object. `length`, where it is known, tells a title from a first item."""
    contents = contents_of(path)
    if isinstance(contents, str):
        return parse_printed(contents) if is_printed(contents) else _from_text(contents, length)
    if isinstance(contents, Table):
        columns = contents.read(list(range(len(contents.titles))))
        return _only_column({name: np.asarray(column) for name, column in zip(contents.names, columns, strict=True)})
    return _only_column(contents) if isinstance(contents, Mapping) else contents


def _from_text(text: str, length: int | None) -> Any:
    lines = [line.strip() for line in text.strip().removeprefix("# ").split("\n")]
    if len(lines) == 1:
        delimiter = next((each for each in ",;\t" if each in lines[0]), " ")
        return _as_values(cells_of(lines[0].strip("[]"), delimiter))
    for delimiter in ",;\t":
        titles = cells_of(lines[0], delimiter)
        if len(titles) > 1 and column_name(titles[0]) in _INDEX_TITLES:
            rows = [cells_of(line, delimiter) for line in lines[1:] if line.strip(delimiter)]
            if any(len(row) != len(titles) for row in rows):
                raise FileError("has rows of different lengths", "Save one item on each line.")
            return _only_column({title: _as_values([row[k] for row in rows]) for k, title in enumerate(titles)})
    items = [line[1:-1] if len(line) > 1 and line[0] == line[-1] == '"' else line for line in lines if line]
    is_titled = _TITLE.fullmatch(column_name(items[0])) if length is None else len(items) == length + 1
    return _as_values(items[1:] if is_titled and not is_number(items[0]) else items)


def _as_values(cells: list[str]) -> Any:
    try:
        numbers = np.array(cells, np.float64)
    except ValueError:
        return cells
    return numbers.astype(np.int64) if (np.abs(numbers) < 2**53).all() and not (numbers % 1).any() else numbers


def _only_column(columns: Mapping[str, Any]) -> Any:
    """The one column beside an index, in that index's order."""
    indexes = [name for name in columns if column_name(str(name)) in _INDEX_TITLES]
    others = [name for name in columns if name not in indexes]
    if len(others) != 1:
        raise FileError(f"has the columns {some(columns)}", "Save just the one that is meant.")
    if isinstance(values := columns[others[0]], FileError):
        raise values
    if named := [name for name in indexes if name.strip(" _") not in ("", "index_level_0")]:
        order = np.argsort(columns[named[0]], kind="stable")
        if not np.array_equal(np.asarray(columns[named[0]])[order], np.arange(len(values))):
            raise FileError(f"has a column {named[0]} that does not count from 0", "Give every row once, or drop it.")
        return np.asarray(values)[order]
    return values
