"""Tables in text, as people and spreadsheets save them.

The grammar is titles, then at most one header, then rows to the end. Comments and empty rows may stand anywhere. A
title has a word in it, so a line of numbers is always a row or a header.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.errors import FileError
from easydub_store._base.wording import plural
from easydub_store.sources.files.cells import cells_of, column_name, is_number, is_value, to_numbers
from easydub_store.sources.files.tables import Table

_DELIMITERS = (";", "\t", "|", ",", " ")
_LINES_SEARCHED = 50
_CHARACTERS_SAMPLED = 5_000
_LONGEST_BLOCK = 2**26
_COMMENT = re.compile(r"(?m)^[ \t\"]*#(?!DIV/0|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!).*\n?")
_REMARK_AFTER_NUMBERS = re.compile(r"(?m)^([-+0-9.eE,;\t ]*[0-9])[ \t]+# .*$")
_EMPTY_ROW = re.compile(r'(?m)^(?:(?:[,;|"]|[^\S\n])*|[-=|+: ]{3,})\n')
_ROW_OF_EMPTY_CELLS = re.compile(r"(?m)^[,;]+$")
_LIST_OF_NUMBERS = re.compile(r"[0-9][,;|\t ]+-?[0-9.]+[,;|\t ]+-?[0-9]")
_SEPARATORS = r"[,;|\s]+"

IsHeader = Callable[[list[str]], bool]


class TextTable(Table):
    def __init__(self, text: str, is_header: IsHeader, whole: bool = False) -> None:
        """`is_header` knows a header by its names. `whole` says that whole numbers are due, which may be a list."""
        n_empty = len(_ROW_OF_EMPTY_CELLS.findall(text))
        text = _EMPTY_ROW.sub("", text + "\n")
        text = _REMARK_AFTER_NUMBERS.sub(r"\1", text) if "#" in text else text
        rows = _COMMENT.sub("", text) if "#" in text else text
        if not re.search(r"(?i)[0-9]|true|false", rows):
            raise FileError("has no numbers in it", "Check that it is the right file.")
        sample = _sample(rows)
        self.delimiter = _delimiter(sample, _first_lines(rows), whole)
        typical = _typical([cells_of(line, self.delimiter) for line in sample])
        lines = _first_lines(text)
        start, header = _Preamble(self.delimiter, typical, is_header).parse(lines)
        self._body = _COMMENT.sub("", text.split("\n", start)[-1])
        self.has_header = header is not None
        self.titles = [""] * len(typical) if header is None else _titles(lines[header], self.delimiter)
        self.captions = [line for k, line in enumerate(lines[:start]) if k != header and not _COMMENT.match(line)]
        self.skipped = [f"the title {line.strip(' ,;')[:40]!r}" for line in self.captions]
        self.skipped += [plural(n_empty, "row") + " of empty cells"] if n_empty else []
        if header is not None:  # files that were joined repeat it
            self._body = ("\n" + self._body).replace(f"\n{lines[header]}\n", "\n")[1:]
        if _lacks_index_title(self.titles, typical, self._body):
            self.titles.insert(0, "")
        elif whole and (header is None or len(self.titles) == 1) and (items := _as_list(self._body, self.delimiter)):
            self._body, self.titles = "\n".join(items), self.titles[:1]

    def read(self, positions: list[int]) -> list[pa.Array]:
        return [pc.utf8_trim(self._cells.column(k), " \t\"'").combine_chunks() for k in positions]

    def matrix(self, positions: list[int], what: str) -> NDArray[Any]:
        cells = pa.concat_arrays([chunk for k in positions for chunk in self._cells.column(k).chunks])
        return to_numbers(pc.utf8_trim(cells, " \t\"'"), what).reshape(len(positions), -1).T

    @cached_property
    def _cells(self) -> pa.Table:
        body = self._body
        if self.delimiter == " ":
            body = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", body))
        elif self.delimiter != "\t":
            body = body.replace(f'{self.delimiter} "', f'{self.delimiter}"')
        if not body.strip():
            raise FileError("has no rows under its header", "Check that it was written to the end.")
        ragged: set[str] = set()
        table = self._parse(body, ragged)
        if ragged:
            mended = "\n".join(self._mend(line) if line in ragged else line for line in body.split("\n"))
            table = self._parse(mended, ragged := set())
        if ragged:
            raise FileError(f"has a quote that is not closed, in {min(ragged)[:60]!r}", "Save it again as CSV.")
        return table

    def _parse(self, body: str, ragged: set[str]) -> pa.Table:
        def keep_aside(row: pyarrow.csv.InvalidRow) -> str:
            ragged.add(row.text)
            return "skip"

        names, data = [str(k) for k in range(len(self.titles))], (body + "\n").encode(errors="replace")
        try:
            return pyarrow.csv.read_csv(
                arrow.as_file(data),
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=min(len(data), _LONGEST_BLOCK)
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, invalid_row_handler=keep_aside, newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
        except pa.ArrowInvalid as error:
            raise FileError(f"cannot be read as a table ({error})", "Save it again as CSV.") from None

    def _mend(self, line: str) -> str:
        """A row may leave out empty cells at its end, or add some."""
        cells, width = cells_of(line, self.delimiter), len(self.titles)
        if any(cells[width:]) or (len(cells) < width and (self.delimiter == " " or not self.has_header)):
            raise FileError(
                f"has a row of {plural(len(cells), 'cell')} among rows of {width}: {line[:60]!r}",
                "Remove or complete that row. With decimal commas, separate the cells by semicolons.",
            )
        quoted = ['"' + cell.replace('"', '""') + '"' for cell in [*cells, *[""] * width][:width]]
        return self.delimiter.join(quoted)


class _Preamble:
    """Tells the lines above the rows from the rows, by where a typical row has numbers."""

    def __init__(self, delimiter: str, typical: list[str], is_header: IsHeader) -> None:
        self._delimiter, self._is_known = delimiter, is_header
        self._width = max((k + 1 for k, cell in enumerate(typical) if cell), default=1)
        self._numeric = [k for k, cell in enumerate(typical) if is_value(cell)]

    def parse(self, lines: list[str]) -> tuple[int, int | None]:
        """The number of the first row's line, and of the header's."""
        start = next((k for k, line in enumerate(lines) if self._is_row(line)), len(lines))
        known = [k for k in range(start) if self._is_known_header(lines[k])]
        header = known[-1] if known else start - 1 if start and self._is_header(lines[start - 1]) else None
        for line in lines[: start if header is None else header]:
            if not _COMMENT.match(line) and not self._is_title(line):
                raise FileError(
                    f"has rows of different widths or kinds, beginning with {line[:60]!r}",
                    "Remove or complete that row, or start it with # if it is a remark.",
                )
        return (start, None) if header is None else (header + 1, header)

    def _is_row(self, line: str) -> bool:
        if _COMMENT.match(line):
            return False
        cells = cells_of(line, self._delimiter)
        if cells[0] and all(map(is_value, filter(None, re.split(_SEPARATORS, line)))):
            return True
        if not self._numeric or (self._delimiter == " " and len(cells) != self._width):
            return False
        return all(k < len(cells) and is_value(cells[k]) for k in self._numeric)

    def _is_known_header(self, line: str) -> bool:
        titles = _titles(line, self._delimiter)
        return len(titles) >= max(self._width - 1, 1) and self._is_known(list(map(column_name, titles)))

    def _is_header(self, line: str) -> bool:
        """Names, or the numbers of the columns. np.savetxt writes either as a comment."""
        titles = _titles(line, self._delimiter)
        if _COMMENT.match(line):
            return len(titles) == self._width > 1 and all(re.fullmatch("[A-Za-z_]*[0-9]+", title) for title in titles)
        numbers = [title for title in titles if is_value(title)]
        if not all(map(str.isdecimal, numbers)) or (len(titles) <= 2 and numbers not in ([], ["0"])):
            return False
        if self._width == 1 or (len(titles) == 1 == self._width - 1 and line.startswith('"')):  # R quotes its one title
            return not any(titles[1:]) and bool(re.fullmatch(r"[A-Za-z_]\S*|\D+", titles[0]))
        return len(titles) >= self._width and titles[self._width - 1] != "" and not any(titles[self._width :])

    def _is_title(self, line: str) -> bool:
        cells = [cell for cell in cells_of(line, self._delimiter) if cell]
        has_word = any(re.search(r"[^\W\d_]{2}", cell) and not is_value(cell) for cell in cells)
        return has_word and not _LIST_OF_NUMBERS.search(re.sub(r"[0-9]+[-/:.][0-9]+[-/:.][0-9]+", "", line))


def _titles(line: str, delimiter: str) -> list[str]:
    return cells_of(line.removeprefix("# "), delimiter) or [""]


def _first_lines(text: str) -> list[str]:
    return [match[0] for match in islice(re.finditer(".+", text), _LINES_SEARCHED)]


def _sample(rows: str) -> list[str]:
    """Lines from the second half, which is past any title."""
    if len(rows) < 4 * _CHARACTERS_SAMPLED or rows.count("\n", 0, 10**8) < _LINES_SEARCHED:
        lines = [line for line in rows.split("\n") if line]
        first = next((k for k, line in enumerate(lines) if is_value(re.split(_SEPARATORS, line.strip())[0])), 0)
        return lines[max(len(lines) // 2, first) :][: 2 if len(lines[-1]) > _CHARACTERS_SAMPLED else _LINES_SEARCHED]
    start = rows.rfind("\n", 0, len(rows) // 2) + 1
    return rows[start : rows.find("\n", start + _CHARACTERS_SAMPLED)].split("\n")


def _typical(rows: list[list[str]]) -> list[str]:
    """Of the rows of the commonest width, one with the middle count of numbers."""
    [(width, _)] = Counter(map(len, rows)).most_common(1)
    alike = sorted((row for row in rows if len(row) == width), key=lambda row: sum(map(is_value, row)))
    return alike[len(alike) // 2]


def _delimiter(sample: list[str], first_lines: list[str], whole: bool) -> str:
    """The one that cuts most lines into the same number of cells, and of those, the one that leaves most numbers."""
    above = [line for line in first_lines if not is_value(re.split(_SEPARATORS, line.strip())[0])][-1:]
    if all(is_number(line.strip()) for line in sample) and not any("," in line for line in above):
        has_decimal_commas = all(re.fullmatch(r"[0-9]+,0+|[0-9],[0-9]+[eE][+-][0-9]+", line) for line in sample)
        is_header_of_two = any(len(line.split()) == 2 for line in above) and all(" " in line for line in sample)
        if (above or not whole or (has_decimal_commas and len(first_lines) > 1)) and not is_header_of_two:
            return ";"  # one column, whose commas belong to its numbers

    def merit(mark: str) -> tuple[bool, bool, bool, float]:
        rows = [cells_of(line[: 10 * _CHARACTERS_SAMPLED], mark) for line in sample]
        typical = [cell for cell in _typical(rows) if cell or mark != " "]
        is_long = len(sample[0]) > 10 * _CHARACTERS_SAMPLED
        alike = 1.0 if is_long else sum(len(row) == len(typical) for row in rows) / len(rows)
        numbers = [is_value(cell) and not cell.endswith(",") for cell in typical[: -1 if is_long else None] if cell]
        share = sum(numbers) / max(len(numbers), 1)
        is_in_header = any(
            len(cells_of(line, mark)) == len(typical) for line in first_lines[:10] if _has_no_digit(line)
        )
        return len(typical) > 1, alike > 0.75, mark != " " and is_in_header, share

    merits = {mark: merit(mark) for mark in _DELIMITERS}
    if not any(splits for splits, *_ in merits.values()):
        return ","
    return max(merits, key=merits.__getitem__)


def _has_no_digit(line: str) -> bool:
    return not re.search(r"(?<![A-Za-z_])[0-9]", line)


def _lacks_index_title(titles: list[str], typical: list[str], body: str) -> bool:
    """R, and a printed data frame, give the row numbers no title at all."""
    if len(titles) != len(typical) - 1 or not typical[-1]:
        return False
    starts = [re.split(_SEPARATORS, line.strip())[0].strip('"') for line in _first_lines(body)[:3]]
    return starts in (["0", "1", "2"], ["1", "2", "3"])


def _as_list(body: str, delimiter: str) -> list[str] | None:
    """The numbers of one row, or of a list that was wrapped at some width. None for a column or a table."""
    if not re.search(r"[,;|\t ]", body):
        return None
    lines = [line.strip() for line in body.split("\n") if line]
    if all(len(cells_of(line, delimiter)) == 1 for line in lines[:_LINES_SEARCHED]) and delimiter == ";":
        return None
    marks = r"[;\s]+" if delimiter == ";" else _SEPARATORS
    rows = [[cell for cell in re.split(marks, line) if cell] for line in lines]
    if ('"' in body and len(rows) > 1) or not all(is_value(cell) for row in rows for cell in row):
        return None
    goes_on = all(line.endswith(",") for line in lines[:-1])
    is_ragged = len(rows[-1]) < len(rows[0])
    is_numbered = [row[0] for row in rows] in ([str(k + first) for k in range(len(rows))] for first in (0, 1))
    is_wrapped = all(len(row) > 2 for row in rows[:-1]) and (goes_on or is_ragged or delimiter == " ")
    if len(rows) == 1 or all(len(row) == 1 for row in rows) or (is_wrapped and not is_numbered):
        return [cell for row in rows for cell in row]
    return None
