"""The forget set in a table: a column of ids, or the rows that a flag or a split marks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.errors import FileError
from easydub_store._base.wording import some
from easydub_store.sources.arrays.columns import row_filter, with_value
from easydub_store.sources.arrays.forget_names import Role, names_a_split, role_of, says_otherwise
from easydub_store.sources.arrays.indices import is_mask
from easydub_store.sources.arrays.labelled import are_whole
from easydub_store.sources.arrays.vocabulary import kind_of
from easydub_store.sources.files.cells import column_name
from easydub_store.sources.files.tables import (
    ObjectsError,
    Table,
    distinct_in,
    is_blank,
    is_text,
    numbers_if_any,
    numbers_in,
)

_CHOOSE = "Name the column of ids or flags with `key=`, or the rows, as in `key='split=forget'`."
_ROWS = ("split", "subset", "partition", "set", "group", "role")


def is_known_header(names: list[str]) -> bool:
    return any(name and role_of(name) not in (Role.UNKNOWN, Role.OTHER) for name in names)


def from_table(table: Table, key: str | None) -> tuple[NDArray[Any], bool]:
    """Indices or a mask, and whether a name says that they are the forget set."""
    columns = _Columns(table)
    if wanted := row_filter(key):
        return columns.marked_by(with_value(table, *wanted).is_kept), True
    if key is not None:
        at = _position(table, key)
        numbers = columns.numbers(at)
        return columns.marked_by(numbers == 1, at) if is_mask(numbers) else numbers, True
    if not table.has_header and len(columns.numeric) > 1:
        raise FileError(
            f"has {len(columns.numeric)} columns of numbers and no header",
            "Keep one column of indices, or give it the header sample_id.",
        )
    if (flags := columns.flags()) is not None and not columns.having(Role.FORGET_IDS):
        return columns.marked_by(flags), True
    at = columns.ids()
    columns.check_all_rows_are_meant(at)
    numbers = columns.numbers(at)
    if is_mask(numbers):
        return columns.marked_by(numbers == 1, but=at), False
    return columns.in_order(numbers), role_of(table.names[at]) in (Role.FORGET_IDS, Role.FORGET)


def _position(table: Table, key: str) -> int:
    """A row index with no name answers to `index`."""
    name = column_name(key)
    name = "" if name == "index" and name not in table.names else name
    if name not in table.names:
        raise FileError(f"has no column {key!r}, only {some(table.titles)}", "Check `key=`.")
    return table.names.index(name)


class _Columns:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._filled = [k for k in range(len(table.titles)) if _is_readable(table, k)]
        found = {k: numbers_if_any(table.column(k), whole=True) for k in self._filled}
        blank = [name for k, name in enumerate(table.names) if k not in self._filled]
        if marking := [name for name in blank if name in _ROWS or role_of(name) is Role.FORGET]:
            raise FileError(f"has nothing in its column {marking[0]}", "Mark the samples to forget, or remove it.")
        self.numeric = {k: numbers for k, numbers in found.items() if numbers is not None}

    def having(self, role: Role) -> list[int]:
        return [k for k in self._filled if role_of(self._table.names[k]) is role]

    def numbers(self, position: int) -> NDArray[Any]:
        if position in self.numeric:
            return self.numeric[position]
        return numbers_in(self._table.column(position), "indices", whole=True)

    def flags(self) -> NDArray[np.bool_] | None:
        """The rows that a column says are forgotten: by 1, by an x, or by the word forget."""
        found = [self._flags_in(k) for k in self._filled]
        marks = [flags for flags in found if flags is not None]
        if any(not np.array_equal(flags, marks[0]) for flags in marks):
            titles = [self._table.titles[k] for k, flags in zip(self._filled, found, strict=True) if flags is not None]
            raise FileError(f"marks different rows in {some(titles)}", _CHOOSE)
        return marks[0] if marks else None

    def _flags_in(self, position: int) -> NDArray[np.bool_] | None:
        name, column = self._table.names[position], self._table.column(position)
        if position in self.numeric:
            numbers = self.numeric[position]
            is_flag = role_of(name) is Role.FORGET and np.isin(numbers, (0, 1)).all()
            return numbers == 1 if is_flag and (len(self._filled) > 1 or is_mask(numbers)) else None
        if not is_text(column):
            return None
        texts, codes = distinct_in(column, name)
        marks = [role_of(column_name(text)) is Role.FORGET for text in texts[:100]]
        if role_of(name) is Role.FORGET and {text.lower() for text in texts} <= {"", "x", "1", "true", "yes"}:
            marks = list(map(bool, texts))
        elif any(marks) and (odd := [text for text in texts if not names_a_split(column_name(text))]):
            raise FileError(f"has {some(map(repr, odd), 3)} beside forget in its column {name}", _CHOOSE)
        return np.isin(codes, np.flatnonzero(marks)) if any(marks) else None

    def marked_by(self, flags: NDArray[np.bool_], but: int | None = None) -> NDArray[Any]:
        """The ids of those rows. Where no column has ids, the rows are the training set in its order."""
        has_ids = any(self.having(role) for role in (Role.FORGET_IDS, Role.SAMPLES)) or self._could_be_ids(but)
        if not has_ids:
            return flags
        if not flags.any():
            raise FileError("marks no sample", "Mark the samples to forget with 1.")
        return self.in_order(self.numbers(self.ids(but))[flags], flags)

    def in_order(self, ids: NDArray[Any], rows: Any = slice(None)) -> NDArray[Any]:
        """By `position`, which a store's own table of forget sets has."""
        positions = [numbers for k, numbers in self.numeric.items() if self._table.names[k] == "position"]
        return ids[np.argsort(positions[0][rows], kind="stable")] if positions else ids

    def ids(self, but: int | None = None) -> int:
        """By the best name. A row index serves only if nothing else could."""
        for role in (Role.FORGET_IDS, Role.SAMPLES):
            if named := [k for k in self.having(role) if k in self.numeric] or self.having(role):
                return self._only(sorted(named, key=lambda k: self._table.names[k] != "sample_id"), role)
        flags = [k for k in self._filled if k == but or (k in self.numeric and self._flags_in(k) is not None)]
        others = [k for k in self._filled if k not in flags and (k in self.numeric or not self.numeric)]
        indexes = [k for k in others if k in self.having(Role.INDEX)]
        telling = [k for k in indexes if not self._counts(k)]
        unknown = [k for k in others if role_of(self._table.names[k]) in (Role.UNKNOWN, Role.FORGET)]
        named = [k for k in unknown if self._is_distinct(k)]
        if not flags and not named and (masks := [k for k in unknown if is_mask(self.numbers(k))]):
            return self._only(masks)
        rivals = [*named, *(k for k in telling if self._table.names[k])]
        is_filtered = any(k not in self.numeric and self._table.names[k] in _ROWS for k in self._filled)
        if not rivals and (flags or len(others) == 1 or is_filtered):
            rivals = telling or indexes
        return self._only(rivals or unknown)

    def check_all_rows_are_meant(self, used: int) -> None:
        """Another column may say that only some are."""
        for k in (k for k in self._filled if k != used):
            name, role = self._table.names[k], role_of(self._table.names[k])
            if k in self.numeric:
                n_values = len(np.unique(self.numeric[k]))
                is_flag = bool(np.isin(self.numeric[k], (0, 1)).all())
                numbers_the_sets = name in ("set", "split") or kind_of(name) == "m"
                is_telling = (
                    numbers_the_sets or role is Role.FORGET or (is_flag and role in (Role.RETAIN, Role.UNKNOWN))
                )
                is_doubtful = is_telling and (n_values > 1 or (role is Role.RETAIN and self.numeric[k][0] == 1))
                is_doubtful &= role_of(self._table.names[used]) is not Role.FORGET_IDS or name == "forget_set"
            else:
                texts = distinct_in(self._table.column(k), name)[0]
                says_retain = any(role_of(column_name(text)) is Role.RETAIN for text in texts[:100])
                is_doubtful = says_retain or ((k in self._described_rows() or role is Role.FORGET) and len(texts) > 1)
            if is_doubtful:
                raise FileError(
                    f"has a column {self._table.titles[k]}, which may say that only some rows are meant", _CHOOSE
                )

    def _described_rows(self) -> list[int]:
        return [k for k in self._filled if self._table.names[k] in _ROWS]

    def _could_be_ids(self, but: int | None) -> bool:
        is_index = set(self.having(Role.INDEX))
        candidates = [k for k in self.numeric if k != but and self._is_distinct(k)]
        unknown = [k for k in candidates if role_of(self._table.names[k]) is Role.UNKNOWN]
        return bool(unknown) or any(k in is_index and (self._table.names[k] or not self._counts(k)) for k in candidates)

    def _counts(self, position: int) -> bool:
        numbers = self.numeric.get(position)
        if numbers is None or not len(numbers):
            return False
        return numbers[0] in (0, 1) and np.array_equal(numbers, numbers[0] + np.arange(len(numbers)))

    def _is_distinct(self, position: int) -> bool:
        numbers = self.numeric.get(position)
        return numbers is not None and are_whole(numbers) and len(np.unique(numbers)) == len(numbers)

    def _only(self, positions: list[int], role: Role | None = None) -> int:
        """Two columns with the same numbers are as good as one."""
        is_usual = role is Role.SAMPLES and self._table.names[positions[0]] == "sample_id"
        rivals = [] if is_usual else positions[1:]
        if positions and all(np.array_equal(self.numeric.get(k, []), self.numbers(positions[0])) for k in rivals):
            return positions[0]
        titles = [self._table.titles[k] if self._table.names[k] else "a row index" for k in self._filled]
        advice = next((meaning.fix for title in titles if (meaning := says_otherwise(title))), "")
        if any(not self._table.names[k] and self._is_distinct(k) and not self._counts(k) for k in self._filled):
            advice = f"If the row index is the samples, give `key='index'`. {advice}"
        raise FileError(
            f"has no column that is clearly the samples to forget, among: {some(titles)}", f"{_CHOOSE} {advice}".strip()
        )


def _is_readable(table: Table, position: int) -> bool:
    """A column that nobody named as ids may hold anything."""
    try:
        return not is_blank(table.column(position))
    except ObjectsError:
        return False
