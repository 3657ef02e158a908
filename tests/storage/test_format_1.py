"""A store that the first release wrote. Every later release must open it whole: never edit it or its answers."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from holdings import holdings
from trees import contents

from easydub_store import StoreError, open_store

FOLDER = Path(__file__).parents[1] / "format_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:Flagged")


@pytest.fixture
def old(path):
    return open_store(shutil.copytree(FOLDER / "store", path))


def assert_holds(store, array):
    view = getattr(store, array["quantity"])(**array["ensemble"])
    assert (view.model_ids.tolist(), view.sample_ids.tolist()) == (array["model_ids"], array["sample_ids"])
    assert hashlib.sha256(np.ascontiguousarray(view, "<f4")).hexdigest() == array["sha256"]


def test_it_gives_its_values_and_scores_and_reading_changes_nothing(old, path):
    assert old.version == EXPECTED["version"]
    for array in EXPECTED["arrays"]:
        assert_holds(old, array)
    scores = old.klom("née SCRUB", 1).per_sample.sort_by("sample_id")
    np.testing.assert_allclose(scores["klom"], EXPECTED["klom"], rtol=0, atol=1e-9)
    assert old.verify()["version"].to_pylist() == [EXPECTED["version"]]
    assert contents(path) == contents(FOLDER / "store")


def test_it_gives_its_tables(old):
    def answer(query):
        return old.sql(query).fetchall()

    assert answer("SELECT list(label ORDER BY sample_id) FROM samples") == [(EXPECTED["labels"],)]
    sets = answer("SELECT forget_set::TEXT, list(sample_id ORDER BY position) FROM forget_sets GROUP BY ALL")
    assert dict(sets) == EXPECTED["forget_sets"]
    assert answer("SELECT DISTINCT description FROM forget_sets WHERE forget_set = 2") == [("three synthetic samples",)]
    assert answer(
        "SELECT method, origin, seed, cost, count(checkpoint), count(*) FROM models GROUP BY ALL ORDER BY ALL"
    ) == [
        ("née SCRUB", "added", None, 0.25, 0, 4),
        ("oracle", "ingested", None, None, 0, 4),
        ("oracle", "trained", 7, 1, 1, 1),
        ("pretrain", "ingested", None, None, 0, 4),
        ("val only", "added", None, None, 0, 2),
    ]


def test_it_gives_its_history(old, path):
    assert_holds(open_store(path, EXPECTED["old_version"]), EXPECTED["old_array"])
    with pytest.raises(StoreError, match="was pruned"):
        open_store(path, 1)


@pytest.mark.filterwarnings("ignore:.* is in store format 2")
def test_it_can_be_extended_compacted_and_copied(old, tmp_path):
    for shift in (1, 2):
        [view] = old.add(np.asarray(old.margins("oracle", 1))[:1] + shift, "oracle", 1)
    assert view.model_ids.tolist() == [6]
    before = holdings(old)
    old.compact(prune=True, keep_days=0)
    assert holdings(old.copy(tmp_path / "copy")) == before
