"""The examples in the docs: finding them, running them, and comparing what they print with what the page shows.

A `console` block has commands after `$ `, each above its output. A `python` block is followed by a `text` block with
what it prints, where a last expression is printed as in a notebook. `…` stands for any lines, or any part of one.
A `python` block that starts with a file's name, as in `# digits.py`, is saved as that file.
"""

import ast
import contextlib
import io
import re
import shlex
from importlib import invalidate_caches
from pathlib import Path
from typing import NamedTuple

from command import Cli

_BLOCK = re.compile(
    r"^```console\n(?P<console>.*?)^```\n|^```python\n(?P<python>.*?)^```\n(?P<output>\n```text\n(?P<shown>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
_COMMAND = re.compile(r"^\$ easydub-store (?P<words>(?:.*\\\n)*.*)\n(?P<shown>(?:(?!\$ ).*\n)*)", re.MULTILINE)
_FILE_NAME = re.compile(r"# (\w+\.py)\n")
_MOST_LINES = 8


class Example(NamedTuple):
    language: str
    code: str
    shown: list[str]
    span: tuple[int, int]  # of the output on the page

    def run(self, names):
        """The lines that it prints."""
        if self.language == "console":
            printed = Cli()(*shlex.split(self.code.replace("\\\n", ""), comments=True)).output
        elif self.language == "file":
            Path(_FILE_NAME.match(self.code)[1]).write_text(self.code)
            invalidate_caches()
            printed = ""
        else:
            printed = _run_as_a_notebook_cell(self.code, names)
        return [line.rstrip() for line in printed.splitlines()]

    def fault(self, printed):
        """Why the page is wrong, or None."""
        claims = [line for line in self.shown if line.strip("… ")]
        if not claims:
            has_a_check = "assert " in self.code if self.language == "python" else not printed
            return None if has_a_check else "it shows no output to check"
        remaining = iter(printed)
        for claim in claims:
            pattern = ".*".join(map(re.escape, claim.rstrip().split("…")))
            if not any(re.fullmatch(pattern, line) for line in remaining):
                return f"it does not print {claim!r}"
        return None

    def with_output(self, page, printed):
        """The page's text with this example's output replaced."""
        if len(printed) > _MOST_LINES:
            printed = [*printed[: _MOST_LINES - 1], "…"]
        output = "".join(f"{line}\n" for line in printed)
        if self.language == "python" and output:
            output = f"\n```text\n{output}```\n"
        return page[: self.span[0]] + output + page[self.span[1] :]


def examples_in(page):
    for block in _BLOCK.finditer(page):
        if block["python"]:
            span = block.span("output") if block["output"] else (block.end(), block.end())
            language = "file" if _FILE_NAME.match(block["python"]) else "python"
            yield Example(language, block["python"], (block["shown"] or "").splitlines(), span)
            continue
        for command in _COMMAND.finditer(page, *block.span("console")):
            yield Example("console", command["words"], command["shown"].splitlines(), command.span("shown"))


def run_examples(page):
    """The lines that each one prints."""
    names = {}
    return [example.run(names) for example in examples_in(page)]


def _run_as_a_notebook_cell(code, names):
    *statements, last = ast.parse(code).body
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(ast.Module(statements, []), "<example>", "exec"), names)
        exec(compile(ast.Interactive([last]), "<example>", "single"), names)
    return printed.getvalue()
