"""A forget set from indices or a 0/1 mask, in an array, a table, JSON or text. Its order is kept."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from easydub_store._base.arrays import Ints, as_numbers
from easydub_store._base.errors import FileError, naming
from easydub_store._base.limits import MAX_FORGET_TEXT_LENGTH, in_units
from easydub_store._base.notices import warn
from easydub_store._base.wording import some
from easydub_store.sources.arrays.indices import check_forget_indices, whole_numbers
from easydub_store.sources.files.containers import contents_of, name_of, parse_json
from easydub_store.sources.files.delimited import (
    DELIMITERS,
    Header,
    cells_of,
    column_name,
    is_comment,
    is_number,
    read_columns,
    to_numbers,
)
from easydub_store.storage.manifest import Dataset

# In order of preference: a mask beside a column of sample ids must win over it.
_NAMES = (
    r"(forget|unlearn)(_set)?_(idx|idxs|ids?|indices|index|indexes)",
    r"(is_)?(forget|forgotten|unlearn)(_mask)?|mask",
    r"sample(_ids?|_idx|_index)?|indices|idx|index|ids?",
)
_ONE_LIST = "Keep one column of indices, or give it the header forget_indices."


def read_forget_set(source: Any, dataset: Dataset) -> Ints:
    where = name_of(source, "The forget set")
    with naming(where):
        indices = _as_indices(as_numbers(_one_list(contents_of(source), where), where), dataset, where)
        check_forget_indices(indices, dataset.n_train)
    return indices


def _one_list(contents: Any, where: str) -> Any:
    if isinstance(contents, str):
        if len(contents) > MAX_FORGET_TEXT_LENGTH:
            raise FileError(
                f"is text past the limit of {in_units(MAX_FORGET_TEXT_LENGTH)}", "Save the indices as .npy."
            )
        is_json = contents.lstrip().startswith(("[", "{")) and ("," in contents or where.lower().endswith(".json"))
        contents = parse_json(contents) if is_json else _from_text(re.sub(r"[\[\]]", " ", contents), where)
    if isinstance(contents, pa.Table):
        contents = {name: contents[name].to_pylist() for name in contents.column_names}
    if isinstance(contents, Mapping):
        lists = {str(key): value for key, value in contents.items() if not isinstance(value, str | int | float | None)}
        columns = list(lists.values())
        contents = _with_ids([column_name(key) for key in lists], lambda k: columns[k])
    if isinstance(contents, FileError):
        raise contents
    if isinstance(contents, list) and all(isinstance(item, str) and item.isdecimal() for item in contents):
        return [float(item) for item in contents]
    return sorted(contents) if isinstance(contents, set | frozenset) else contents


def _with_ids(names: list[str], column: Any) -> Any:
    """The named list; or, where it is a mask beside sample ids, the ids that it marks."""
    found = [next((k for k, name in enumerate(names) if re.fullmatch(pattern, name)), None) for pattern in _NAMES]
    if found[0] is None and found[1] is not None and found[2] is not None:
        mask, ids = (as_numbers(column(k), names[k]) for k in (found[1], found[2]))
        if mask.shape == ids.shape and np.isin(mask, (0, 1)).all():
            return ids[mask == 1]
    titled = [k for k, name in enumerate(names) if name and not name.startswith("unnamed")]  # not pandas' row numbers
    chosen = next((k for k in found if k is not None), titled[0] if len(titled) == 1 else None)
    if chosen is None:
        raise FileError(f"has no list that is clearly the forget set, among: {some(names)}", _ONE_LIST)
    return column(chosen)


def _from_text(text: str, where: str) -> Any:
    text = re.sub(r"(?i)\btrue\b", "1", re.sub(r"(?i)\bfalse\b", "0", text))
    lines = [line for line in text.split("\n") if re.search(r'[^\s,;|"]', line)]
    data = [line for line in lines if re.search("[0-9]", line) and not is_comment(line)]
    if not data:
        raise FileError("has no numbers in it", "List one index on each line.")
    delimiter = _delimiter(data[len(data) // 2 :][:100])
    typical = cells_of(data[len(data) // 2], delimiter)
    numeric = [k for k, cell in enumerate(typical) if is_number(cell)]
    titles = [[column_name(cell) for cell in cells_of(line.removeprefix("# "), delimiter)] for line in lines[:50]]
    is_header = [
        any(re.fullmatch(known, name) for known in _NAMES for name in names) and len(names) >= len(typical)
        for names in titles
    ]
    is_row = (bool(numeric) and not is_comment(line) and _is_row(line, delimiter, numeric) for line in lines)
    start = next((k for k, found in enumerate(is_row) if found), len(lines))
    if any(is_header[:start]):  # everything under a header that we know must be data
        start = max(k for k, found in enumerate(is_header[:start]) if found) + 1
    else:
        _check_titles([line for line in lines[:start] if not is_comment(line)], delimiter, where)
    rows = [line for line in lines[start:] if not is_comment(line)]
    if not rows:
        raise FileError(f"has no line of indices, only such as {data[-1][:60]!r}", "List one index on each line.")
    has_names = 0 < start <= len(titles) and len(titles[start - 1]) >= len(typical)
    names = titles[start - 1] if has_names else ["\0"] * len(typical)

    def column(position: int) -> Any:
        [cells] = read_columns("\n" + "\n".join(rows), Header(0, delimiter, names), [position], skips_blanks=False)
        return to_numbers(cells, "indices", whole=True)

    if has_names and (len(numeric) > 1 or is_header[start - 1]):
        return _with_ids(names, column)
    if len(numeric) == 1:
        if not start and rows[0].strip() == "0" and where.lower().endswith(".csv") and len(set(rows)) > 2:
            warn(f"{where} begins with 0, which is read as sample 0. If pandas wrote it as a header, remove it.")
        return column(numeric[0])
    if len(rows) == 1 or (delimiter == " " and len(cells_of(rows[0], " ")) > 2):  # as print() wraps an array
        return to_numbers(
            pa.array([c for row in rows for c in cells_of(row, delimiter) if c], pa.string()), "indices", True
        )
    raise FileError(f"has {len(numeric)} columns of numbers and no header", _ONE_LIST)


def _check_titles(lines: list[str], delimiter: str, where: str) -> None:
    """A damaged first value looks like a title, and skipping it would quietly shorten the set."""
    for line in lines:
        cells = cells_of(line, delimiter)
        if cells[0] and all(
            is_number(cell) or re.fullmatch(r"(?i)n/?a|null|none|#.*", cell) for cell in filter(None, cells)
        ):
            raise FileError(f"has rows of different widths or kinds, beginning with {line[:60]!r}", _ONE_LIST)
    if lines and re.search("[1-9]", lines[-1]):
        warn(f"{where}: the line {lines[-1][:60]!r} is taken for a title, and skipped.")


def _is_row(line: str, delimiter: str, numeric: list[int]) -> bool:
    """Pandas heads an unnamed column with ",0", which is not a row."""
    cells = cells_of(line, delimiter)
    return all(k < len(cells) and is_number(cells[k]) for k in numeric) and (
        delimiter != " " or all(map(is_number, cells))
    )


def _delimiter(lines: list[str]) -> str:
    if len(lines) > 1 and all(re.fullmatch(r"\s*([0-9]+,0+|[0-9],[0-9]+[eE][+-][0-9]+)\s*", line) for line in lines):
        return ";"  # one column, with decimal commas
    found = (mark for mark in (";", "\t", "|", ",", " ") if len(cells_of(lines[0], mark)) > 1)
    return next(found, DELIMITERS[0])


def _as_indices(values: np.ndarray, dataset: Dataset, where: str) -> Ints:
    is_binary = values.dtype == bool or (values.size > 2 and bool(np.isin(values, (0, 1)).all()))
    if is_binary and values.ndim == 2 and min(values.shape) > 1:
        raise FileError(f"holds {len(values)} masks", "Save one of them, such as masks[0].")
    numbers = whole_numbers(values, "forget indices")
    if not is_binary:
        return numbers
    if len(numbers) not in (dataset.n_train, dataset.n_samples):
        raise FileError(
            f"is a mask of {len(numbers):,} samples",
            f"Give one 0 or 1 for each of the {dataset.n_train:,} training samples.",
        )
    if not numbers.any():
        raise FileError("is a mask that marks no sample", "Mark the samples to forget with 1.")
    if numbers.sum() > dataset.n_train / 2:
        warn(f"{where} marks most of the training set for forgetting. If 1 means keep, invert the mask.")
    return np.flatnonzero(numbers)
