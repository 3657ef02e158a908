"""The docs' `console` and `python` examples run, in order, in a folder that holds demo.store."""

import re
import shlex
import shutil

import click
import pytest
from project import REPOSITORY

from easydub_store.cli import cli

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```(console|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda page: page.name)
def test_examples_run(run, page, demo_path, tmp_path, monkeypatch):
    shutil.copytree(demo_path, tmp_path / "demo.store")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "python":
            exec(code, names)
            continue
        for command, shown in re.findall(
            r"^\$ easydub-store (.*)\n((?:(?!\$ ).*\n)*)", code.replace("\\\n", ""), re.MULTILINE
        ):
            printed = run(*shlex.split(command, comments=True)).stdout
            assert set(shown.splitlines()) - {"", "…"} <= set(printed.splitlines())


@pytest.mark.parametrize("name", cli.commands)
def test_every_command_is_in_the_docs(name):
    assert any(f"easydub-store {name} " in page.read_text() for page in PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / name).exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_list_of_commands_fits_a_terminal_uncut():
    context = click.Context(cli, terminal_width=78)
    assert [line for line in cli.get_help(context).splitlines()[1:] if line.endswith("...")] == []


@pytest.mark.parametrize("name", cli.commands)
def test_help_has_a_command_to_paste_and_explains_every_option(name):
    command = cli.commands[name]
    [example] = re.findall(rf"easydub-store {name} (.*)", command.help)
    command.make_parser(click.Context(command)).parse_args(shlex.split(example))
    assert [p.name for p in command.params if isinstance(p, click.Option) and not p.help] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
