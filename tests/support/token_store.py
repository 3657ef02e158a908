"""A store of sequences with synthetic margins, made as a user would make it."""

from typing import NamedTuple

import numpy as np

from easydub_store import Store, create_store


class Tokens(NamedTuple):
    store: Store
    margins: dict
    sequence_of: np.ndarray
    n_train: int
    forgotten: np.ndarray

    def ids(self, split):
        retained = np.setdiff1d(np.arange(self.n_train), self.forgotten)
        return {"retain": retained, "forget": self.forgotten, "val": np.arange(self.n_train, len(self.sequence_of))}[
            split
        ]


def token_store(path, lengths, forgotten, n_models=12, n_oracles=24, n_val_sequences=5):
    """`forgotten` picks the forget set from each training sample's sequence id. "perfect" is drawn like oracles."""
    rng = np.random.default_rng(0)
    sequence_of = np.repeat(np.arange(len(lengths)), lengths)
    n_train = int(sum(lengths[:-n_val_sequences]))
    store = create_store(path, n_train, len(sequence_of) - n_train, sequence_lengths=lengths)
    ids = forgotten(sequence_of[:n_train])
    store.add_forget_set(ids)
    centres = 4 * rng.standard_normal(len(sequence_of), np.float32)
    counts = {"oracle": n_oracles, "pretrain": n_models, "perfect": n_models}
    margins = {name: centres + rng.standard_normal((n, len(centres)), np.float32) for name, n in counts.items()}
    margins["pretrain"][:, ids] += 2
    for name, values in margins.items():
        store.add(values, name, None if name == "pretrain" else 1)
    return Tokens(store, margins, sequence_of, n_train, ids)


def whole_sequences(*sequences):
    return lambda sequence_of: np.concatenate([np.flatnonzero(sequence_of == number) for number in sequences])
