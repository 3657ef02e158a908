"""Tables in text, as people and spreadsheets save them: any delimiter, a title above, empty rows, decimal commas."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from easydub_store._base import arrow
from easydub_store._base.arrays import Doubles
from easydub_store._base.errors import FileError

DELIMITERS = (",", ";", "\t", "|", " ")

_LINES_SEARCHED = 50
_NUMBER = r"^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)$"
_COMMENT = r"^#($|[^A-Z]|[A-Z][a-z])"  # but not a spreadsheet's #DIV/0! or #N/A
_GROUPED = r"^[1-9][0-9]{0,2}([.,' ][0-9]{3})+$"
_PLAIN_NUMBERS = "Write plain numbers, with no thousands separators or units."


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def tidy(text: str) -> str:
    """One kind of line end, space, digit and minus, and no Markdown fence."""
    for odd, plain in (("\r\n", "\n"), ("\r", "\n"), ("\u2212", "-"), ("\u00a0", " "), ("\u202f", " ")):
        text = text.replace(odd, plain)
    text = text if text.isascii() else unicodedata.normalize("NFKC", text)
    text = text.replace("\ufeff", "").replace("\u200b", "").replace("\x1a", "")
    return re.sub("(?m)^```.*", "", text) if "```" in text else text


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z][a-zA-Z])", "_", cell.strip(" \t#\"'"))).lower()


def cells_of(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]


def is_number(cell: str) -> bool:
    cell = cell.strip("\"'").lower()
    return bool(re.match(_NUMBER, cell.replace(",", ".")) or re.match(_GROUPED, cell))


def is_comment(line: str) -> bool:
    return bool(re.match(_COMMENT, line.lstrip()))


def first_lines(text: str) -> Iterator[tuple[int, str]]:
    return enumerate(line.rstrip("\n") for line in islice(io.StringIO(text[:10_000_000]), _LINES_SEARCHED))


def find_header(text: str, is_header: Callable[[list[str]], bool]) -> Header | None:
    for number, line in first_lines(text):
        for delimiter in DELIMITERS:
            if is_header(names := [column_name(cell) for cell in cells_of(line.removeprefix("# "), delimiter)]):
                return Header(number, delimiter, names)
    return None


def read_columns(text: str, header: Header, wanted: list[int], skips_blanks: bool = True) -> list[pa.Array]:
    """Those columns under the header, as text. Empty rows, comments and repeats of the header are dropped."""
    body = "".join(text.split("\n", header.line + 1)[header.line + 1 :])
    if header.delimiter == " ":
        body = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", body))
    ragged: list[str] = []

    def keep_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row.text)
        return "skip"

    names = [str(k) for k in range(len(header.names))]
    try:
        table = pyarrow.csv.read_csv(
            arrow.as_file((body + "\n").encode(errors="replace")),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, invalid_row_handler=keep_aside, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), include_columns=[names[k] for k in wanted]
            ),
        )
    except pa.ArrowInvalid as error:
        raise FileError(f"cannot be read as a table ({error})", "Save it again as CSV.") from None
    rows = [row for line in ragged if (row := _mend(line, header, wanted))]
    columns = [
        pc.utf8_trim(
            pa.chunked_array([*column.chunks, pa.array([row[k] for row in rows], pa.large_string())]), " \t\"'"
        )
        for k, column in enumerate(table.columns)
    ]
    is_data = np.zeros(len(columns[0]), bool)
    is_remark = _holds(pc.match_substring_regex(columns[0], _COMMENT))
    for column, position in zip(columns, wanted, strict=True):
        titles = [
            cell
            for cell in pc.unique(column.filter(pc.match_substring_regex(column, "^[A-Za-z#]"))).to_pylist()
            if column_name(cell) == header.names[position]
        ]
        is_data |= ~_holds(pc.is_in(column, pa.array(["", *titles] if skips_blanks else titles, pa.large_string())))
    return [column.filter(arrow.from_numpy(is_data & ~is_remark)).combine_chunks() for column in columns]


def _mend(line: str, header: Header, wanted: list[int]) -> list[str] | None:
    """A row with too few or too many cells is harmless only if the difference is empty."""
    cells, width = cells_of(line, header.delimiter), len(header.names)
    if not any(cells) or is_comment(line):
        return None
    if len(cells) <= max(wanted) or any(cells[width:]):
        raise FileError(
            f"has a row of {len(cells)} cells under a header of {width}: {line[:60]!r}",
            "Remove or complete that row. With decimal commas, separate the cells by semicolons.",
        )
    return [cells[k] for k in wanted]


def to_numbers(cells: pa.Array, what: str, whole: bool = False) -> Doubles:
    """A comma is a decimal comma, unless whole numbers are due and it groups thousands."""
    if whole:  # few differ
        coded = cells.dictionary_encode()
        return _whole_numbers(coded.dictionary, what)[arrow.to_numpy(pa.chunked_array([coded.indices]))]
    if pc.any(pc.match_substring(cells, ",")).as_py():
        if pc.any(pc.match_substring(cells, ".")).as_py():
            example = cells.filter(pc.match_substring(cells, ","))[0].as_py()
            raise FileError(f"has both commas and points among its {what}, as in {example!r}", _PLAIN_NUMBERS)
        cells = pc.replace_substring(cells, ",", ".")
    try:
        return arrow.to_numpy(pa.chunked_array([cells.cast(pa.float64())]))
    except pa.ArrowInvalid:
        wrong = cells.filter(pc.invert(pc.match_substring_regex(cells, _NUMBER, ignore_case=True)))
        example = wrong[0].as_py() if len(wrong) else "a value"
        raise FileError(
            f"has {repr(example[:40]) if example else 'an empty cell'} among its {what}", _PLAIN_NUMBERS
        ) from None


def _whole_numbers(cells: pa.Array, what: str) -> Doubles:
    texts: list[str] = cells.to_pylist()
    grouped = [text for text in texts if re.match(_GROUPED, text)]
    if grouped and all(re.fullmatch("[0-9]{1,3}", text) for text in set(texts) - set(grouped)):
        if all(re.fullmatch("[0-9]+[.,]000", text) for text in grouped):
            raise FileError(f"has {grouped[0]!r} among its {what}, which may or may not mean thousands", _PLAIN_NUMBERS)
        cells = pc.replace_substring_regex(cells, "[.,' ]", "")
    return to_numbers(cells, what)


def _holds(mask: pa.ChunkedArray) -> np.ndarray:
    return arrow.to_numpy(mask.cast(pa.int8())) == 1
