"""What makes a method another method, and what does not."""

import enum
import linecache
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from easydub_store.train.fingerprint import fingerprint

pytestmark = pytest.mark.slow

HELPERS = """
RATE = 0.1
def shrink(x): return x * 0.5
def late(x): return x + 2
def unused(x): return x * 7
"""
SOURCE = '''
import argparse, dataclasses, functools, torch
import my_helpers
from torch import nn

LIMIT, UNUSED, LOG, n_calls = 3, 4, {"losses": []}, 0
CONFIG = {"clip": 1.5, "layers": {"a", "b"}}
ARGS = argparse.Namespace(decay=0.25)
MASK = torch.tensor([1.0, 0.0])
LOSS = nn.CrossEntropyLoss(label_smoothing=0.125)

@dataclasses.dataclass
class Schedule:
    warmup: int = 11
    def __post_init__(self):
        self.steps = 0
    def __call__(self, layer):
        self.steps += 1
        layer.warmup = self.warmup
        return self.steps / 13

SCHEDULE = Schedule(12)

@torch.no_grad()
def helper(x, power=2):
    return other(x - 1) if x > LIMIT else x**power

def other(x):
    return helper(x)

def make(strength):
    def mine(model, retain, forget, lr=0.01, *, tag=None):
        """Says what it does."""
        global n_calls
        from my_helpers import late
        n_calls += 1  # a comment
        for step in [k for k in range(2)]:
            total = helper(step) * strength + my_helpers.shrink(my_helpers.RATE) + late(other(ARGS.decay))
        LOG["losses"].append(f"{total:>{LIMIT}} {CONFIG} {MASK} {LOSS} {SCHEDULE(model)}")
    return mine

method = functools.partial(make(0.75), tag="first")
'''


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The method, after a replacement in its source and in its helpers'."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(old="", new=""):
        assert old in SOURCE + HELPERS
        sys.modules.pop("my_helpers", None)
        linecache.clearcache()
        (tmp_path / "my_helpers.py").write_text(HELPERS.replace(old, new))
        (tmp_path / "mine.py").write_text(SOURCE.replace(old, new))
        variables = {"__name__": "mine"}
        exec(compile(SOURCE.replace(old, new), str(tmp_path / "mine.py"), "exec"), variables)
        return variables["method"]

    yield load
    sys.modules.pop("my_helpers", None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* strength", "/ strength"),
        ('        LOG["losses"]', '            LOG["losses"]'),
        ("lr=0.01", "lr=0.02"),
        ("make(0.75)", "make(0.5)"),
        ('tag="first"', 'tag="second"'),
        ("x**power", "x*power"),
        ("power=2", "power=3"),
        ("= 3, 4", "= 5, 4"),
        ('"clip": 1.5', '"clip": 2.5'),
        ("decay=0.25", "decay=0.5"),
        ("[1.0, 0.0]", "[0.0, 1.0]"),
        ("0.125", "0.25"),
        ("Schedule(12)", "Schedule(14)"),
        ("/ 13", "/ 15"),
        ("RATE = 0.1", "RATE = 0.2"),
        ("x * 0.5", "x * 0.6"),
        ("x + 2", "x + 3"),
    ],
)
def test_a_change_to_anything_that_the_method_uses_changes_both_digests(load, old, new):
    before = fingerprint(load(), {})
    assert not set(before) & set(fingerprint(load(old, new), {}))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "\n\n        # another\n"),
        ('"""Says what it does."""', ""),
        ("helper(step) * strength", "helper(\n step,\n) * (strength)"),
        ('"losses"', "'losses'"),
        ("mine", "renamed"),
        ("def helper(x, power=2)", "def helper(x: int, power: int = 2)"),
        ("= 3, 4", "= 3, 5"),
        ("x * 7", "x * 8"),
        ('{"a", "b"}', '{"b", "a"}'),
    ],
)
def test_comments_layout_names_and_what_is_not_used_do_not_count(load, old, new):
    before = fingerprint(load(), {})
    assert fingerprint(load(old, new), {}) == before


def test_running_a_method_that_keeps_logs_and_counters_does_not_change_it(load):
    method = load()
    before = fingerprint(method, {})
    method(torch.nn.Identity(), None, None)
    assert fingerprint(method, {}) == before


def test_the_code_that_runs_counts_and_not_a_file_that_was_edited_after_it_was_loaded(load):
    loaded = load()
    before, edited = fingerprint(loaded, {}), fingerprint(load("* strength", "/ strength"), {})
    by_syntax, by_bytecode = fingerprint(loaded, {})
    assert by_bytecode == before[1]
    assert by_syntax != edited[0]


def test_functions_with_no_source_are_told_apart():
    one, again, other = (eval(f"lambda model: {body}") for body in ("model * 2", "(model\n*2)", "model * 3"))
    assert fingerprint(one, {}) == fingerprint(again, {})
    assert not set(fingerprint(one, {})) & set(fingerprint(other, {}))


def test_settings_count_by_value():
    def digests(value):
        return fingerprint(print, {"lr": value})

    assert digests(1) == digests(1.0) != digests(True)
    assert digests(torch.zeros(2000)) != digests(torch.zeros(2000).index_fill(0, torch.tensor(1000), 1))


def test_the_digest_by_syntax_is_the_same_on_every_version_of_python(load):
    """Stores hold these, so a change here would refuse every run that resumes."""
    assert fingerprint(load(), {})[0] == "889a432b9f4d4be6"


def in_a_set(value):
    return value in {"a", "b"}


def in_another_set(value):
    return value in {"a", "c"}


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (np.array, [1, 2], [1, 3]),
        (lambda items: np.array(items, object), ["a", None], ["b", None]),
        (lambda value: enum.Enum("Mode", {"FAST": value}).FAST, 1, 2),
        (lambda rate: torch.nn.Dropout(rate).forward, 0.1, 0.2),
        (lambda function: function, in_a_set, in_another_set),
    ],
)
def test_a_setting_counts_by_what_it_holds(make, one, other):
    digests = fingerprint(in_a_set, make(one))
    assert fingerprint(in_a_set, make(one)) == digests
    assert set(fingerprint(in_a_set, make(other))).isdisjoint(digests)
