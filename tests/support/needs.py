"""What a test may lack on a developer's machine, but never in CI."""

import os
import shutil
from importlib.util import find_spec

import pytest


def lacking(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI must run this test, but {reason}")
    pytest.skip(reason)


def need_program(*names):
    """The path of the first of these that is installed."""
    return next(filter(None, map(shutil.which, names)), None) or lacking(f"{names[0]} is not on PATH")


def need_modules(*names):
    """Without importing them, which takes seconds for torch."""
    for name in names:
        if not find_spec(name):
            lacking(f"{name} is not installed")
