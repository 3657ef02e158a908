"""The words that a method still remembers. A token's memory is the method's mean margin minus the oracles'."""

from typing import NamedTuple

import numpy as np

from easydub_store._base.arrays import Doubles, Floats
from easydub_store.metrics.klom import finite
from easydub_store.query.engine.results import run_jobs
from easydub_store.query.engine.tasks import Job, run_on_samples
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.query.evaluation import Measure
from easydub_store.query.pairs import Pair
from easydub_store.storage.catalog import Catalog

FULL_SHADE = 8  # a memory at which a token's odds are 3,000 times the oracles'


def _memory(unlearned: Floats, oracles: Floats) -> Doubles:
    return np.array([finite(unlearned).mean(axis=0, dtype=np.float64) - finite(oracles).mean(axis=0, dtype=np.float64)])


MEMORY_MEASURE = Measure({"memory": "as the oracles"}, _memory)


def memory_job(pair: Pair) -> Job:
    return Job(pair.sides, pair.forget_set, ("forget",), _memory, n_rows=1)


class Passage(NamedTuple):
    """A sequence in words, with each scored token's memory. That is NaN on a split that the method lacks."""

    sequence_id: int
    context: str
    tokens: list[str]
    memory: Doubles

    @property
    def text(self) -> str:
        return self.context + "".join(self.tokens)

    @property
    def shades(self) -> Doubles:
        """Each token's shade, from 0 where it is no likelier than for the oracles, to 1 at FULL_SHADE."""
        return (np.nan_to_num(self.memory) / FULL_SHADE).clip(0, 1)

    @property
    def shaded(self) -> str:
        """The text for a terminal, with a block before each token that is remembered: the darker, the more."""
        marks = [("", *"░▒▓█")[int(4 * shade)] for shade in self.shades]
        spaces = [len(token) - len(token.lstrip()) for token in self.tokens]
        return self.context + "".join(t[:k] + m + t[k:] for t, k, m in zip(self.tokens, spaces, marks, strict=True))


def passage(catalog: Catalog, pair: Pair, sequence_id: int) -> Passage:
    """Read one sequence of a store of texts."""
    sample_ids = catalog.samples.of_sequences(np.array([sequence_id]))
    memory = np.full(len(sample_ids), np.nan)
    for split in catalog.splits(pair.unlearned.key):
        if (is_held := catalog.runs(split, pair.forget_set).has(sample_ids)).any():
            [values] = run_on_samples(catalog, [memory_job(pair)], split, sample_ids[is_held])
            memory[is_held] = values[0]
    [context] = catalog.samples.column("context", sample_ids[:1]).to_pylist()
    return Passage(sequence_id, context, catalog.samples.column("token", sample_ids).to_pylist(), memory)


def most_remembered(catalog: Catalog, pair: Pair, count: int) -> list[Passage]:
    """Return the forget set's passages with the highest mean memory, highest first."""
    results = run_jobs(catalog, [memory_job(pair)], per=SEQUENCE)
    blocks = [(results.units.sequences(samples).ids, values[0]) for samples, values in results.blocks(0, "forget")]
    ids, means = map(np.concatenate, zip(*blocks, strict=True))
    return [passage(catalog, pair, int(number)) for number in ids[np.lexsort([ids, -means])[:count]]]
