"""Runs of ids answer as the plain array of the same ids does."""

import numpy as np
import pytest

from easydub_store.storage.runs import Runs


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.95, 1])
def test_runs_answer_as_the_array_of_their_ids(share):
    rng = np.random.default_rng(0)
    is_in = rng.random(60) < share
    ids = np.flatnonzero(is_in)
    runs = Runs.of_ids(rng.permutation(ids))
    assert len(runs) == len(ids)
    assert runs.has(np.arange(60)).tolist() == is_in.tolist()
    assert runs.take(np.arange(len(ids))[::-1]).tolist() == ids[::-1].tolist()
    assert [id_ for block in runs.blocks(7) for id_ in block] == ids.tolist()
    below = [is_in[:id_].sum() for id_ in range(61)]
    assert runs.counts_below(np.arange(61)).tolist() == below
    assert (Runs.of_span(range(60)) - runs).ids().tolist() == np.flatnonzero(~is_in).tolist()
    is_in_other = rng.random(60) < 0.5
    other = Runs.of_ids(np.flatnonzero(is_in_other))
    for found, expected in [(runs | other, is_in | is_in_other), (runs & other, is_in & is_in_other)]:
        assert found.edges.tolist() == np.flatnonzero(np.diff(expected, prepend=False, append=False)).tolist()
    for start, stop in np.sort(rng.integers(0, 61, (50, 2))).tolist():
        assert runs.mask(range(start, stop)).tolist() == is_in[start:stop].tolist()
        assert runs.within(range(start, stop)).tolist() == [id_ for id_ in ids if start <= id_ < stop]
        assert runs.ids(start, stop).tolist() == ids[start:stop].tolist()


def test_two_billion_ids_less_a_few_are_a_few_numbers():
    retain = Runs.of_span(range(2 * 10**9)) - Runs.of_ids(np.array([6, 5, 2 * 10**9 - 2]))
    assert (len(retain), len(retain.edges)) == (2 * 10**9 - 3, 6)
    assert retain.ids(len(retain) - 2).tolist() == [2 * 10**9 - 3, 2 * 10**9 - 1]
