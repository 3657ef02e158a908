"""Seeds, and running the user's code under one."""

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from easydub_store.storage.keys import EnsembleKey


def private_seed(seed: int, key: EnsembleKey) -> int:
    """The same seed in two ensembles must give unrelated models, or their margins would agree too well."""
    digest = hashlib.sha256(json.dumps([seed, key.method, key.forget_set]).encode()).digest()
    return int.from_bytes(digest[:7], "little")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch, NumPy and `random`, and gives the program its own streams back afterwards."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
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
