"""On a store that is half made, every command works or says what is still missing."""

import numpy as np
import pytest

from easydub_store import create_store

MARGINS = np.linspace(-9, 9, 30) + np.random.default_rng(0).normal(size=(3, 12, 30))
JUDGING = [
    "klom",
    "klom --method all",
    "audit",
    "table",
    "choose --method mine",
    "compare pretrain mine --forget-set 1",
    "report out.md",
    "score mine.npy --forget-set 1",
]
KEEPING = ["info", "verify", "compact", "copy again.store", "export folder"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("mine.npy", MARGINS[2])


def half_made(path, stage):
    store = create_store(path, 20, 10)
    if stage != "empty":
        store.add_forget_set([4, 3, 9])
    if stage == "no oracles":
        store.add(MARGINS[0], "pretrain")
        store.add(MARGINS[2], "mine", 1)


@pytest.mark.parametrize(
    ("stage", "missing"),
    [
        ("empty", ["`add-forget-set`", "`add --method pretrain`", "`add --method oracle`"]),
        ("no models", ["`add --method pretrain`", "oracles for forget set 1: `add --method oracle`"]),
        ("no oracles", ["oracles for forget set 1: `add --method oracle`"]),
    ],
)
def test_each_command_works_or_says_what_is_missing(run, path, stage, missing):
    half_made(path, stage)
    silent = {}
    for command, *arguments in map(str.split, JUDGING + KEEPING):
        result = run.run(command, path, *arguments)
        must_say = result.exit_code or command == "info" or " ".join([command, *arguments]) in JUDGING
        if must_say and not all(step in result.output for step in missing):
            silent[command] = result.output
    assert silent == {}
