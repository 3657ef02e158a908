"""The user's own functions: finding one by name, running it under a seed, and telling whether it has changed.

Only an argument is ever imported, never a name that a store records.
"""

import hashlib
import importlib
import json
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from easydub_store._base.messages import StoreError
from easydub_store.storage.keys import EnsembleKey

_IMPORT_NAME = re.compile(r"[^:]+:[^\W\d]\w*")


def is_import_name(value: Any) -> bool:
    """Whether this has the form `package.module:function`, and is not a path or a URL."""
    return isinstance(value, str) and bool(_IMPORT_NAME.fullmatch(value)) and not Path(value).exists()


def find_function(given: Any) -> Callable[..., Any]:
    """Return the function itself, or import the one that `package.module:function` names."""
    if callable(given):
        return given
    module, is_named, name = str(given).partition(":")
    if not isinstance(given, str) or not is_named:
        raise StoreError(f"{str(given)[:80]!r} is neither a function nor a name of the form package.module:function.")
    if module.endswith(".py") or os.sep in module:
        raise StoreError(f"{given} names a file. Give {Path(module).stem}:{name}, from the folder that holds it.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as `python -m` has it
    try:
        function = getattr(importlib.import_module(module), name)
    except Exception as error:  # the module's own code runs here
        raise StoreError(
            f"Cannot import {given} ({first_line(error)}). It must be installed, or in the current folder."
        ) from error
    if not callable(function):
        raise StoreError(f"{given} is not a function.")
    return function


def name_of_function(function: Any) -> str:
    """Name a function for people to read. It can have several names, so fingerprints decide what is the same."""
    function = getattr(function, "func", function)  # of a partial
    named = function if hasattr(function, "__name__") else type(function)
    return f"{named.__module__}:{named.__name__}"[-100:]


def first_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


@contextmanager
def trying(what: str, fix: str) -> Iterator[None]:
    """Turn any failure of the user's code into a StoreError that says what was being done."""
    try:
        yield
    except StoreError:
        raise
    except Exception as error:
        raise StoreError(f"{what} failed ({first_line(error)}). {fix}") from error


def private_seed(seed: int, key: EnsembleKey) -> int:
    """Derive an ensemble's own seed, since related models in two ensembles would make their margins agree too well."""
    hashed = hashlib.sha256(json.dumps([seed, key.method, key.forget_set]).encode()).digest()
    return int.from_bytes(hashed[:7], "little")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and `random`, and give the program its own streams back afterwards."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []  # torch seeds them all
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            torch.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
