"""Tables in text, as people and spreadsheets save them.

The grammar is titles, then at most one header, then rows to the end. Comments and empty rows may stand anywhere. A
title has a word in it, so a line of numbers is always a row or a header. DuckDB's sniffer cannot do this job: it reads
pandas' header `0,1,2` as data.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice, zip_longest
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from easydub_store._base import arrow
from easydub_store._base.display import rows_of
from easydub_store._base.messages import FileError, plural
from easydub_store.sources.names import is_statistic
from easydub_store.sources.table import Table, TableHints
from easydub_store.sources.text import column_name, in_ascii, is_number, is_title, is_value, to_numbers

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
_SERIES_FOOTER = re.compile(r"(?m)^(Name: .*, )?dtype: \w+\s*\Z")
_TITLE_AND_LIST = re.compile(r"\A([A-Za-z][A-Za-z_ ]+):[ \t]*([0-9][0-9,; \t]*\s*)\Z")
_QUOTED = re.compile(r'(?m)(?:^|(?<=[,;\t|])) ?"[^"]*(?:""[^"]*)*"(?=[,;\t|]|$)')
_OPEN_QUOTE = re.compile(r'(?m)(^|[,;\t|])"([^"\n]|"")*$')
_UNIT = re.compile(r"(?i)|[-#%]|\(.*\)|\[.*\]|<.*>|units?|text|str(ing)?|name|class|(u?int|float)[0-9]*")
_TOTAL = re.compile(r"(?i)(grand )?totals?:?")
_SAVE_AGAIN = "Save it again as CSV."
_NEWLINE_IN_CELL = "\r"  # which no longer ends a line, and keeps a row on one
_MOST_TOTALS = 8  # a sum, a mean, a count and so on
_MOST_TITLES = 3  # above a list of words, where nothing but their place tells them from items


def parse_table(text: str, hints: TableHints) -> Table:
    """Parses text as a table. If cells may be words, nothing marks the rows, so the table is found by its header."""
    if hints.is_word:
        whole_rows = _QUOTED.sub(lambda cell: cell[0].replace("\n", _NEWLINE_IN_CELL), text) if '"' in text else text
        if (table := _table_under_header(whole_rows, hints) or _list_of_words(whole_rows, hints)) is not None:
            return table
    text = in_ascii(text)
    if hints.has_whole_numbers:
        text = _TITLE_AND_LIST.sub(r"\1\n\2", _SERIES_FOOTER.sub("", text))
    return _table_of_numbers(text, hints)


def parse_verbatim(text: str, delimiters: str, title: str) -> Table:
    """A table of prose, under the header that has that title. Each cell is kept to the letter."""
    lines = text.split("\n", _LINES_SEARCHED)
    filled = [k for k, line in enumerate(lines) if line.strip(",;\t\r ") and not line.startswith("sep=")] or [0]
    marks = {k: max(delimiters, key=lines[k].count) for k in filled}
    above = [k for k in filled if not _COMMENT.match(lines[k])][: _MOST_TITLES + 1]
    headers = [k for k in above if column_name(title) in map(column_name, _cells_of(lines[k], marks[k]))]
    at = min(headers, key=lambda k: ", " in lines[k], default=filled[0])  # "Stories, text" is rather a title
    titles = _cells_of(lines[at], marks[at])
    cells, ragged = _parse_csv("\n".join(lines[at:]), len(titles), marks[at])
    if misfits := [line for line in ragged if line.strip()]:
        raise FileError(f"has a row that does not fit its header: {min(misfits)[:60]!r}", _SAVE_AGAIN)
    header, *rows = rows_of(cells)
    if all(cell.startswith(" ") for cell in header[1:] or [""]) and any(row[-1].startswith(" ") for row in rows):
        cause = "has a space after each separator, which may or may not belong to the text"
        raise FileError(cause, "Remove those of the header if it does, and all of them if not.")
    is_repeat = [row == header and len(row) > 1 for row in rows]  # as files that were joined have
    is_kept = [any(map(str.strip, row)) and not repeats for row, repeats in zip(rows, is_repeat, strict=True)]
    kept = cells.slice(1).filter(pa.array(is_kept, pa.bool_()))
    table = Table(titles, lambda positions: [kept.column(k).combine_chunks() for k in positions])
    return _with_captions(table, [lines[k].strip() for k in filled if k < at])


def _table_of_numbers(text: str, hints: TableHints) -> Table:
    """A table whose rows are told from the lines above them by the numbers in them."""
    n_empty = len(_ROW_OF_EMPTY_CELLS.findall(text))
    text = _EMPTY_ROW.sub("", text + "\n")
    rows = text
    if "#" in text:
        text = _REMARK_AFTER_NUMBERS.sub(r"\1", text)
        rows = _COMMENT.sub("", text)
    if not re.search(r"(?i)[0-9]|true|false", rows):
        raise FileError("has no numbers in it", "Check that it is the right file.")
    sample = _sample(rows)
    lines = _first_lines(text)
    delimiter = _delimiter(sample, _first_lines(rows), hints.has_whole_numbers)
    typical = _typical([_cells_of(line, delimiter) for line in sample])
    start, header = _Preamble(delimiter, typical, hints).parse(lines)
    body = _COMMENT.sub("", text.split("\n", start)[-1])
    titles = [""] * len(typical)
    if header is not None:
        titles = _titles(lines[header], delimiter)
        body = _without_header(body, lines[header])
    body, remarks = _without_remarks(body, delimiter, has_header=header is not None)
    if n_empty:
        remarks.append(plural(n_empty, "row") + " of empty cells")
    is_one_list = hints.has_whole_numbers and (header is None or len(titles) == 1)
    if _lacks_index_title(titles, typical, body):
        titles = ["", *titles]
    elif is_one_list and (items := _as_list(body, delimiter)):
        body = "\n".join(items)
        titles = titles[:1]
    table = _table(body, titles, delimiter, header is not None, trimmed=" \t" if hints.is_word else " \t\"'")
    return _with_captions(table, [line for k, line in enumerate(lines[:start]) if k != header], remarks)


def _table_under_header(text: str, hints: TableHints) -> Table | None:
    """A table of several columns, under the line that has the most known names. Spaces part cells as a last resort."""
    text = _EMPTY_ROW.sub("", text + "\n")
    lines = _first_lines(text)
    places = [(at, mark) for mark in _DELIMITERS for at in range(len(lines))]
    merits = {(at, mark): (mark != " ", n, -at) for at, mark in places if (n := _n_known(lines[at:], mark, hints))}
    if not merits:
        return None
    at, delimiter = max(merits, key=merits.__getitem__)
    titles = _titles(lines[at], delimiter)
    body = _without_header(text.split("\n", at + 1)[-1], lines[at])
    if "#" in body:
        body = _without_comments(body, delimiter, len(titles))
    if '"' in body and (open_quote := _OPEN_QUOTE.search(_QUOTED.sub("", body))):
        raise FileError(f"has a quote that is not closed, in {open_quote[0][:60]!r}", _SAVE_AGAIN)
    body, remarks = _without_remarks(body, delimiter, has_header=True)
    may_have_row_names = body.startswith('"') or (delimiter.isspace() and body)  # and not unquoted decimal commas
    if may_have_row_names and _lacks_index_title(titles, _cells_of(body.partition("\n")[0], delimiter), body):
        titles = ["", *titles]
    table = _table(body, titles, delimiter, has_header=True, trimmed=" \t\u00a0")
    return _with_captions(table, lines[:at], remarks)


def _n_known(lines: list[str], mark: str, hints: TableHints) -> int:
    """The number of known titles in the first of those lines, if the next ones are rows under it."""
    names = list(map(column_name, _titles(lines[0], mark)))
    known = [name for k, name in enumerate(names) if hints.is_header([name]) or not (k or name)]  # or a row index
    could_be_a_row = any(map(is_value, names)) and not any(name.endswith("_id") for name in known)
    if len(names) < 2 or not known or could_be_a_row:
        return 0
    rows = [_cells_of(line[:_CHARACTERS_SAMPLED], mark) for line in lines[1:11] if not line.startswith("# ")]
    if mark == " ":
        fitting = [row for row in rows if len(row) - len(names) in (0, 1) and any(map(is_value, row))]
    else:
        fitting = [row for row in rows if 2 <= len(row) <= len(names) + 1 or row[0].isdecimal()]
    return len(known) if 2 * len(fitting) > len(rows) else 0


def _without_comments(body: str, delimiter: str, width: int) -> str:
    """Removes comments, but not rows that begin with #, as the colour #ff0000 does in a column of words."""
    firsts = [_cells_of(line, delimiter)[0] for line in _first_lines(_COMMENT.sub("", body))]
    begins_with_ids = bool(firsts) and all(map(is_value, firsts))

    def unless_a_row(line: re.Match[str]) -> str:
        first, *others = _cells_of(line[0].rstrip("\n"), delimiter)
        signs = [first.startswith("# ") or is_value(first[1:]), begins_with_ids, not any(others)]
        is_comment = len(others) + 1 != width or sum(signs) > 1
        return "" if is_comment else line[0]

    return _COMMENT.sub(unless_a_row, body)


def _list_of_words(text: str, hints: TableHints) -> Table | None:
    """Reads one item from each line, commas and all, or one row of items. None if the lines are not words."""
    lines = [line.strip() for line in text.strip().split("\n")]
    is_padded = 2 * sum(line.endswith((",", ";")) for line in lines) > len(list(filter(None, lines)))
    lines = [_unquoted(line.rstrip(",;\t ") if is_padded or re.search("[,;]{2}$", line) else line) for line in lines]
    n_searched = min(len(lines), _MOST_TITLES + 2)
    header = next((k for k in range(n_searched) if _heads_words(lines, k, hints)), None)
    if header is None:
        lines = [line for line in lines if not line.startswith("# ")]
    n_above = _n_titles(lines) if header is None else header
    items = [line for line in lines[n_above + (header is not None) :] if line and not line.startswith("# ")]
    if all(item.startswith(("- ", "* ")) for item in items):  # as in YAML or Markdown
        items = [item[2:].strip() for item in items]
    if len(items) == 1:
        items = _cells_of(items[0], next((mark for mark in _DELIMITERS if mark in items[0]), ","))
        items = [] if all(hints.is_header([column_name(item)]) for item in items) else items
    if not items:
        raise _no_rows()
    if hints.is_word is None or not hints.is_word(items[-1]):
        return None
    column = arrow.from_list([item.replace(_NEWLINE_IN_CELL, "\n") for item in items], pa.string())
    titles = ["" if header is None else lines[header]]
    table = Table(titles, lambda positions: [column], has_header=header is not None, delimiter="\n")
    return _with_captions(table, list(filter(None, lines[:n_above])))


def _heads_words(lines: list[str], at: int, hints: TableHints) -> bool:
    """Whether that line is the header. A class may be called `target`, so only a title may stand above such a word."""
    name = column_name(lines[at])
    above = [line for line in lines[:at] if line and not line.startswith("#")]
    is_known = hints.is_header([name]) or name == "column_0"  # as polars heads a column that has no name
    return is_known and (not above or not lines[at - 1] or "_" in name or is_title(above[0]))


def _n_titles(lines: list[str]) -> int:
    """The number of titles above a list: the lines before its only gap, or else those that read as titles."""
    blocks = [block.strip("\n") for block in "\n".join(lines).strip("\n").split("\n\n") if block.strip("\n")]
    if len(blocks) == 2 and blocks[0].count("\n") < min(_MOST_TITLES, blocks[1].count("\n") + is_title(blocks[0])):
        return lines.index(blocks[0].split("\n")[-1]) + 1
    return next((k for k, line in enumerate(lines) if line and not is_title(line)), 0)


def _unquoted(line: str) -> str:
    return line[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(line) else line


def _without_header(body: str, header: str) -> str:
    """Removes every copy of the header from the rows, since files that were joined repeat it."""
    return ("\n" + body).replace(f"\n{header}\n", "\n")[1:]


def _without_remarks(body: str, delimiter: str, has_header: bool) -> tuple[str, list[str]]:
    """The rows without one of units above them, or those of totals at either end; and what a message calls these."""
    if len(lines := _first_lines(body)) < 2:
        return body, []
    typical = _typical([_cells_of(line[:_CHARACTERS_SAMPLED], delimiter) for line in lines[1:]])
    numeric = {k for k, cell in enumerate(typical) if is_value(cell)}
    remarks = []
    first, _, rest = body.partition("\n")
    if has_header and numeric and _is_units(_cells_of(first, delimiter), numeric):
        body = rest
        remarks = [f"the units {first[:40]!r}"]
    elif _is_total(first, rest, delimiter, numeric):
        body = rest
        remarks = [f"the row {first[:40]!r}"]
    for _ in range(_MOST_TOTALS):
        rest, _, last = body.rstrip("\n").rpartition("\n")
        if not _is_total(last, rest, delimiter, numeric):
            break
        body = rest + "\n"
        remarks.append(f"the row {last[:40]!r}")
    return body, remarks


def _is_units(cells: list[str], numeric: set[int]) -> bool:
    """Whether a row has words where the others have numbers, and nothing that could be data where they have words."""
    is_word = [k in numeric and not (is_value(cell) or re.search("[0-9]", cell)) for k, cell in enumerate(cells)]
    return all(word or _UNIT.fullmatch(cell) for word, cell in zip(is_word, cells, strict=True))


def _is_total(line: str, others: str, delimiter: str, numeric: set[int]) -> bool:
    """Whether a row sums up the others. It does not if `total` is a class, which repeats or has the next number."""
    cells = _cells_of(line, delimiter)
    column, label = next(((k, cell) for k, cell in enumerate(cells) if cell), (0, ""))
    if not (is_statistic(label.partition(":")[0]) if column in numeric else _TOTAL.fullmatch(label)):
        return False
    rows = [cells, *(_cells_of(other, delimiter) for other in others.split("\n") if other)]
    columns = list(zip_longest(*rows, fillvalue=""))
    numberings = list(map(set, _row_numbers(len(rows))))
    return columns[column].count(label) == 1 and not any(set(own) in numberings for own in columns)


def _with_captions(table: Table, above: list[str], remarks: Sequence[str] = ()) -> Table:
    captions = [line for line in above if not _COMMENT.match(line)]
    titles = [f"the title {line.strip(' ,;')[:40]!r}" for line in captions]
    return replace(table, captions=captions, skipped=[*titles, *remarks])


def _table(body: str, titles: list[str], delimiter: str, has_header: bool, trimmed: str) -> Table:
    """A table whose rows are parsed when a column is first read. `trimmed` is taken off both ends of each cell."""
    cells = cache(lambda: _parse_rows(body, len(titles), delimiter, has_header))

    def read(positions: list[int]) -> list[pa.Array]:
        columns = [pc.utf8_trim(cells().column(k), trimmed).combine_chunks() for k in positions]
        return [pc.replace_substring(c, _NEWLINE_IN_CELL, "\n") for c in columns] if has_newlines else columns

    def read_matrix(positions: list[int], what: str) -> NDArray[Any]:
        joined = pa.concat_arrays([chunk for k in positions for chunk in cells().column(k).chunks])
        return to_numbers(pc.utf8_trim(joined, trimmed), what).reshape(len(positions), -1).T

    has_newlines = _NEWLINE_IN_CELL in body
    return Table(titles, read, read_matrix, has_header, delimiter=delimiter)


def _parse_rows(body: str, width: int, delimiter: str, has_header: bool) -> pa.Table:
    if delimiter == " ":
        body = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", body))
    elif delimiter != "\t":
        body = body.replace(f'{delimiter} "', f'{delimiter}"')
    if not body.strip():
        raise _no_rows()

    def mended(line: str) -> str:
        """Pads or cuts a row that leaves out empty cells at its end, or adds some."""
        cells = _cells_of(line, delimiter)
        if any(cells[width:]) or (len(cells) < width and (delimiter == " " or not has_header)):
            raise FileError(
                f"has a row of {plural(len(cells), 'cell')} among rows of {width}: {line[:60]!r}",
                "Remove or complete that row. With decimal commas, separate the cells by semicolons.",
            )
        return delimiter.join('"' + cell.replace('"', '""') + '"' for cell in [*cells, *[""] * width][:width])

    table, ragged = _parse_csv(body, width, delimiter)
    if ragged:
        body = "\n".join(mended(line) if line in ragged else line for line in body.split("\n"))
        table, ragged = _parse_csv(body, width, delimiter)
    if ragged:
        raise FileError(f"has a quote that is not closed, in {min(ragged)[:60]!r}", _SAVE_AGAIN)
    return table


def _parse_csv(body: str, width: int, delimiter: str) -> tuple[pa.Table, set[str]]:
    """The rows of that width as text, and the lines of any other."""
    ragged: set[str] = set()

    def keep_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged.add(row.text)
        return "skip"

    names = [str(k) for k in range(width)]
    data = (body + "\n").encode(errors="replace")
    try:
        table = pyarrow.csv.read_csv(
            arrow.as_file(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=min(len(data), _LONGEST_BLOCK)),
            pyarrow.csv.ParseOptions(delimiter=delimiter, invalid_row_handler=keep_aside, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid as error:
        raise FileError(f"cannot be read as a table ({error})", _SAVE_AGAIN) from None
    return table, ragged


def _cells_of(line: str, delimiter: str) -> list[str]:
    line = line.strip().replace("\t", " ") if delimiter == " " else line
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]


class _Preamble:
    """Tells the lines above the rows from the rows, by where a typical row has numbers."""

    def __init__(self, delimiter: str, typical: list[str], hints: TableHints) -> None:
        self._delimiter = delimiter
        self._is_known = hints.is_header
        self._width = max((k + 1 for k, cell in enumerate(typical) if cell), default=1)
        self._numeric = [k for k, cell in enumerate(typical) if is_value(cell)]

    def parse(self, lines: list[str]) -> tuple[int, int | None]:
        """The number of the first row's line, and of the header's."""
        start = next((k for k, line in enumerate(lines) if self._is_row(line)), len(lines))
        known = [k for k in range(start) if self._is_known_header(lines[k])]
        header = max(known, default=None)
        if not known and start and self._is_header(lines[start - 1]):
            header = start - 1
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
        cells = _cells_of(line, self._delimiter)
        if cells[0] and all(map(is_value, filter(None, re.split(_SEPARATORS, line)))):
            return True
        if not self._numeric or (self._delimiter == " " and len(cells) != self._width):
            return False
        return all(k < len(cells) and is_value(cells[k]) for k in self._numeric)

    def _is_known_header(self, line: str) -> bool:
        titles = _titles(line, self._delimiter)
        return len(titles) >= max(self._width - 1, 1) and self._is_known(list(map(column_name, titles)))

    def _is_header(self, line: str) -> bool:
        """Whether a line has names, or the numbers of the columns. np.savetxt writes either as a comment."""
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
        cells = [cell for cell in _cells_of(line, self._delimiter) if cell]
        has_word = any(re.search(r"[^\W\d_]{2}", cell) and not is_value(cell) for cell in cells)
        return has_word and not _LIST_OF_NUMBERS.search(re.sub(r"[0-9]+[-/:.][0-9]+[-/:.][0-9]+", "", line))


def _titles(line: str, delimiter: str) -> list[str]:
    return _cells_of(line.removeprefix("# "), delimiter) or [""]


def _no_rows() -> FileError:
    return FileError("has no rows under its header", "Check that it was written to the end.")


def _first_cell(line: str) -> str:
    """What a line begins with, whatever the delimiter is."""
    return re.split(_SEPARATORS, line.strip())[0]


def _row_numbers(n_rows: int) -> list[list[str]]:
    """The two ways to number that many rows: from 0 and from 1."""
    return [[str(start + row) for row in range(n_rows)] for start in (0, 1)]


def _first_lines(text: str) -> list[str]:
    return [match[0] for match in islice(re.finditer(".+", text), _LINES_SEARCHED)]


def _sample(rows: str) -> list[str]:
    """Some lines from the second half of the text, which is past any title."""
    if len(rows) < 4 * _CHARACTERS_SAMPLED or rows.count("\n", 0, 10**8) < _LINES_SEARCHED:
        lines = [line for line in rows.split("\n") if line]
        first = next((k for k, line in enumerate(lines) if is_value(_first_cell(line))), 0)
        n_lines = 2 if len(lines[-1]) > _CHARACTERS_SAMPLED else _LINES_SEARCHED
        return lines[max(len(lines) // 2, first) :][:n_lines]
    start = rows.rfind("\n", 0, len(rows) // 2) + 1
    return rows[start : rows.find("\n", start + _CHARACTERS_SAMPLED)].split("\n")


def _typical(rows: list[list[str]]) -> list[str]:
    """A row of the commonest width that has the median count of numbers."""
    [(width, _)] = Counter(map(len, rows)).most_common(1)
    alike = sorted((row for row in rows if len(row) == width), key=lambda row: sum(map(is_value, row)))
    return alike[len(alike) // 2]


def _delimiter(sample: list[str], first_lines: list[str], whole: bool) -> str:
    """The mark that cuts most lines into the same number of cells, and then leaves the most numbers."""
    above = [line for line in first_lines if not is_value(_first_cell(line))][-1:]
    if all(is_number(line.strip()) for line in sample) and not any("," in line for line in above):
        has_decimal_commas = all(re.fullmatch(r"[0-9]+,0+|[0-9],[0-9]+[eE][+-][0-9]+", line) for line in sample)
        is_header_of_two = any(len(line.split()) == 2 for line in above) and all(" " in line for line in sample)
        if (above or not whole or (has_decimal_commas and len(first_lines) > 1)) and not is_header_of_two:
            return ";"  # one column, whose commas belong to its numbers

    headers = [line for line in first_lines[:10] if not re.search(r"(?<![A-Za-z_])[0-9]", line)]

    def merit(mark: str) -> tuple[bool, bool, bool, float]:
        """Whether the mark cuts the lines, cuts them alike, and cuts a header too; and the share of numbers."""
        rows = [_cells_of(line[: 10 * _CHARACTERS_SAMPLED], mark) for line in sample]
        typical = [cell for cell in _typical(rows) if cell or mark != " "]
        is_long = len(sample[0]) > 10 * _CHARACTERS_SAMPLED
        alike = 1.0 if is_long else sum(len(row) == len(typical) for row in rows) / len(rows)
        numbers = [is_value(cell) and not cell.endswith(",") for cell in typical[: -1 if is_long else None] if cell]
        share = sum(numbers) / max(len(numbers), 1)
        is_in_header = any(len(_cells_of(line, mark)) == len(typical) for line in headers)
        return len(typical) > 1, alike > 0.75, mark != " " and is_in_header, share

    merits = {mark: merit(mark) for mark in _DELIMITERS}
    if not any(splits for splits, *_ in merits.values()):
        return ","
    return max(merits, key=merits.__getitem__)


def _lacks_index_title(titles: list[str], typical: list[str], body: str) -> bool:
    """Whether the rows begin with row numbers that have no title, as R and a printed data frame write them."""
    if len(titles) != len(typical) - 1 or not typical[-1]:
        return False
    starts = [_first_cell(line).strip('"') for line in _first_lines(body)[:3]]
    return starts in _row_numbers(3)


def _as_list(body: str, delimiter: str) -> list[str] | None:
    """The numbers of one row, or of a list that was wrapped at some width. None for a column or a table."""
    if not re.search(r"[,;|\t ]", body):
        return None
    lines = [line.strip() for line in body.split("\n") if line]
    if all(len(_cells_of(line, delimiter)) == 1 for line in lines[:_LINES_SEARCHED]) and delimiter == ";":
        return None
    marks = r"[;\s]+" if delimiter == ";" else _SEPARATORS
    rows = [[cell for cell in re.split(marks, line) if cell] for line in lines]
    if ('"' in body and len(rows) > 1) or not all(is_value(cell) for row in rows for cell in row):
        return None
    goes_on = all(line.endswith(",") for line in lines[:-1])
    is_ragged = len(rows[-1]) < len(rows[0])
    is_numbered = [row[0] for row in rows] in _row_numbers(len(rows))
    is_wrapped = all(len(row) > 2 for row in rows[:-1]) and (goes_on or is_ragged or delimiter == " ")
    if len(rows) == 1 or all(len(row) == 1 for row in rows) or (is_wrapped and not is_numbered):
        return [cell for row in rows for cell in row]
    return None
