import subprocess
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from project import COMMAND

from easydub_store.cli import cli

FULL_DISK = Path("/dev/full")


@pytest.mark.skipif(not FULL_DISK.exists(), reason="this system has no /dev/full")
@pytest.mark.parametrize("words", [["klom"], ["table", "--format", "csv"], ["info", "--help"]], ids=" ".join)
def test_printing_to_a_full_disk_is_one_plain_line(demo_path, words):
    with FULL_DISK.open("w") as full:
        done = subprocess.run([*COMMAND, *words, demo_path, "-q"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert (
        done.stderr == "Error: Cannot write the output: No space left on device. Free some space, or write elsewhere.\n"
    )


@pytest.mark.parametrize("name", cli.commands)
def test_every_option_that_takes_one_value_is_refused_twice(name):
    options = [each for each in cli.commands[name].params if isinstance(each, click.Option)]
    for option in (each for each in options if not each.multiple and not each.is_flag):
        flag = option.opts[0]
        result = CliRunner().invoke(cli, [name, *[flag, *"1" * option.nargs] * 2])
        assert result.exit_code == 2
        assert f"{flag} is given twice" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("score a.store a.npy --forget-set 1 --margins --logits", "only one of --margins and --logits"),
        ("copy a.store b.store --logits --no-logits", "only one of --logits and --no-logits"),
    ],
)
def test_switches_that_contradict_each_other_are_refused(words, message):
    assert message in CliRunner().invoke(cli, words.split()).stderr


def test_repeatable_options_and_plain_switches_may_repeat(demo_path):
    words = ["klom", str(demo_path), "-q", "-q", "--forget-set", "1", "--forget-set", "2", "--format", "csv"]
    result = CliRunner().invoke(cli, words)
    assert result.exit_code == 0
    assert len(result.stdout.splitlines()) == 1 + 2 * 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("create {store} --n-train 5", "Missing option '--n-val', or --texts"),
        ("add {store} margins.npy --method mine", "Missing option '--forget-set'"),
        ("copy {store} elsewhere --private", "--private is for an hf:// destination"),
        ("verify {store} --layout easydub", "describe the tree given as --against"),
        ("sql {store} --named leaderboard --param n", "'n' is not KEY=VALUE"),
        ("sql {store} --named leaderboard --param n=1 --param n=2", "n is given twice"),
        ("demo {store}", "is another store"),
    ],
)
def test_a_command_that_cannot_be_meant_is_explained(run, mini_path, command, message):
    assert message in run.error(*(word.format(store=mini_path) for word in command.split()))


def test_lists_structs_and_decimals_are_printed_in_each_format(run, mini_path):
    command = "sql", mini_path, "SELECT [1, 2] AS ids, {'rate': 0.5} AS settings, 2.0 AS whole"
    assert run.rows(*command) == [{"ids": [1, 2], "settings": {"rate": 0.5}, "whole": 2}]
    assert run(*command, "--format", "csv").stdout.splitlines()[1] == '"[1, 2]","{""rate"": 0.5}",2.0'
    assert "[1, 2]" in run(*command).stdout
