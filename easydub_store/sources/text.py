"""Text as people and programs write it: its encoding, the numbers in its cells, JSON, and printed lists."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from typing import Any

from easydub_store._base import arrow
from easydub_store._base.arrays import Doubles
from easydub_store._base.arrow import pa
from easydub_store._base.limits import check_json_depth
from easydub_store._base.messages import FileError, logger

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# With a second one-byte code page among them, a Western file with few accents is often taken for that one.
_ENCODINGS = (*_UNICODE, "cp1252", "cp932", "euc_kr", "gb18030")
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # full-width digits, letters and signs
_PLAIN |= dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000], ord(" ")) | {0x2212: ord("-")}

_NUMBER = r"^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)$"
_GROUPED = r"^[1-9][0-9]{0,2}([.,' ][0-9]{3})+$"
_TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_MISSING = r"n/?a|null|none|#[a-z/0]+[!?]?"
_PLAIN_NUMBERS = "Write plain numbers, with no thousands separators or units."

_CALL = r"(?:[A-Za-z_][\w.]{0,40})?\("
_PRINTED = re.compile(rf"\s*(?:(?P<name>[A-Za-z_][\w ]{{0,60}})[=:]\s*)?(?P<value>(?:[\[{{]|{_CALL}).*)", re.S)
_COMMENT = re.compile(r"(?m)^[ \t]*(#|//).*")
_KEYWORD = re.compile(r",\s*(?:dtype|device|grad_fn|requires_grad|shape|size|name)=(?:\([^()]*\)|[^,()]*)")
_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_TOKEN = re.compile(_STRING + r"|[\w.]*\(|[\[\]{}):]|[^\s\[\]{}():,]+")
_WORDS = {"true": "true", "false": "false", "none": "null", "nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def decode_text(data: bytes, where: str = "The text") -> str:
    """Decodes a file's bytes. Unless they are Unicode the code page is a guess, so the user is shown a word of it."""
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise FileError("is not text in a known encoding", "Save it as UTF-8.") from None
    if encoding.lower() not in _UNICODE and (word := re.search(r"\w{0,20}[^\x00-\x7f]{1,20}\w{0,20}", text)):
        logger.warning(f"{where} is read as {encoding}, as in {word[0]!r}. If that is garbled, save it as UTF-8.")
    return text


def without_markup(text: str) -> str:
    """The text with one kind of line end, and without invisible marks or a Markdown fence."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\ufeff", "").replace("\u200b", "").replace("\x1a", "")
    return re.sub("(?m)^```.*", "", text) if "```" in text else text


def in_ascii(text: str) -> str:
    """The text with plain digits, spaces and minus signs, for reading numbers. 10² stays, since it is not 102."""
    return text if text.isascii() else text.translate(_PLAIN)


def column_name(title: str) -> str:
    """One spelling for "Sample ID", "sampleId" and "sample-id"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-zA-Z])", "_", in_ascii(title).strip(" \t#\"'"))
    return re.sub(r"[\s-]+", "_", words).lower()


def is_title(line: str) -> bool:
    """Whether a line speaks of a whole list, as "CIFAR-10 classes" does, and so is no item in it."""
    return bool(re.search(r"(?i)\b(classes|labels|names|categories|exported|generated on)\b|\w:$", line))


def is_number(cell: str) -> bool:
    cell = cell.strip("\"'").lower()
    return bool(re.match(_NUMBER, cell.replace(",", ".")) or re.match(_GROUPED, cell))


def is_value(cell: str) -> bool:
    """Whether a cell is a number, true or false, or what a program writes where a number is missing."""
    return is_number(cell) or cell.lower() in _TRUTHS or bool(re.fullmatch(_MISSING, cell.lower()))


def to_numbers(cells: pa.Array, what: str, whole: bool = False) -> Doubles:
    """Reads a column of text. A comma is a decimal comma, unless `whole` numbers are due and it groups thousands."""
    import pyarrow.compute as pc

    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        cells = arrow.from_list([in_ascii(cell).strip() for cell in cells.to_pylist()], pa.string())
    if whole:  # ids and labels repeat, so each distinct cell is read once
        coded = cells.dictionary_encode()
        return _whole_numbers(coded.dictionary, what)[arrow.to_numpy(coded.indices)]
    if pc.any(pc.match_substring(cells, ",")).as_py():
        if pc.any(pc.match_substring(cells, ".")).as_py():
            example = cells.filter(pc.match_substring(cells, ","))[0].as_py()
            raise FileError(f"has both commas and points among its {what}, as in {example!r}", _PLAIN_NUMBERS)
        cells = pc.replace_substring(cells, ",", ".")
    try:
        return arrow.to_numpy(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        wrong = cells.filter(pc.invert(pc.match_substring_regex(cells, _NUMBER, ignore_case=True)))
        example = wrong[0].as_py() if len(wrong) else "a value"
        fix = _PLAIN_NUMBERS if re.search("[0-9]", example) else "Give that row its number, or remove the row."
        raise FileError(f"has {repr(example[:40]) if example else 'an empty cell'} among its {what}", fix) from None


def _whole_numbers(cells: pa.Array, what: str) -> Doubles:
    import pyarrow.compute as pc

    if pc.all(pc.ascii_is_decimal(cells)).as_py():
        return to_numbers(cells, what)
    texts = [_TRUTHS.get(text.lower(), text) for text in cells.to_pylist()]
    if rounded := next(filter(_is_rounded, texts), None):
        raise FileError(f"has {rounded!r} among its {what}, which lost its last digits", "Write them with '%d'.")
    grouped = [text for text in texts if re.match(_GROUPED, text)]
    if grouped and all(re.fullmatch("[0-9]{1,3}", text) for text in set(texts) - set(grouped)):
        if all(re.fullmatch("[0-9]+[.,]000", text) for text in grouped):
            raise FileError(f"has {grouped[0]!r} among its {what}, which may or may not mean thousands", _PLAIN_NUMBERS)
        texts = [re.sub("[.,' ]", "", text) for text in texts]
    return to_numbers(arrow.from_list(texts, pa.string()), what)


def _is_rounded(text: str) -> bool:
    """Whether digits were lost, as when %g writes 1234567 as 1.23457e+06. R's 1e+05 and 1.5e+07 are exact."""
    match = re.fullmatch(r"[0-9][.,]([0-9]{2,})[eE]\+?([0-9]{1,3})", text)
    return bool(match and len(match[1]) < int(match[2]))


def is_printed(text: str) -> bool:
    """Whether text is JSON or a printed list. A title may begin as a list does, but then the text ends otherwise."""
    start = _PRINTED.match(_COMMENT.sub("", text[:10_000]))
    if not start:
        return False
    return text.rstrip().endswith(("]", "}", ")")) or bool(re.match(r"""[\[{]\s*[-0-9\[{"']""", text.lstrip()))


def parse_printed(text: str) -> Any:
    """Reads JSON, or lists, arrays and tensors as Python prints them. `name = [1, 2]` is a dict of that one name."""
    check_json_depth(text.replace("(", "[").replace(")", "]").encode(errors="replace"))
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        cause = str(error)
    if text.lstrip().startswith("{"):  # one record on each line
        with suppress(ValueError):
            return [json.loads(line) for line in text.split("\n") if line.strip()]
    if "..." in re.sub(_STRING, "", text):
        raise FileError("is an array that was shortened in printing, at '...'", "Save it with np.save or np.savetxt.")
    match = _PRINTED.match(_COMMENT.sub("", text))
    with suppress(ValueError, IndexError, SyntaxError):
        if match:
            value = json.loads(_as_json(match["value"]), object_pairs_hook=_without_repeats)
            return {match["name"].strip(): value} if match["name"] else value
    raise FileError(f"is not valid JSON or a printed list ({cause})", "Save a plain list, such as [3, 17, 42].")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        raise FileError(f"has the key {max(found, key=keys.count)!r} twice", "Keep one of them.")
    return found


def _as_json(printed: str) -> str:
    """Rewrites printed Python as JSON. A call such as tensor(…) becomes its argument, and a tuple or a set a list."""
    is_dict = ":" in re.sub(_STRING, "", printed)
    pieces: list[str] = []
    closers: list[str] = []
    follows_value = False
    for token in _TOKEN.findall(_KEYWORD.sub("", printed)):
        if token in "]})":
            pieces.append(closers.pop())
            follows_value = True
            continue
        if token == ":":
            pieces[-1] = json.dumps(str(json.loads(pieces[-1]))) + token  # JSON's keys are text
            follows_value = False
            continue
        pieces.append("," if follows_value else "")
        follows_value = token[-1] not in "[{("
        if follows_value:
            pieces.append(_scalar(token))
        else:
            brackets = "{}" if token == "{" and is_dict else "[]"
            is_call = len(token) > 1
            pieces.append("" if is_call else brackets[0])
            closers.append("" if is_call else brackets[1])
    return "".join(pieces)


def _scalar(token: str) -> str:
    if token[0] in "'\"":
        return json.dumps(ast.literal_eval(token))
    token = in_ascii(token)
    word = token.lower().removeprefix("np.").rstrip("_")
    if word in _WORDS or token.isdecimal():
        return _WORDS.get(word, token)
    return repr(float(token)) if is_number(token) else token
