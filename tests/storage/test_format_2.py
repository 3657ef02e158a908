"""A store of format 2. Every later release must open it whole: never edit it or its answers."""

import json

import numpy as np
import pytest
from holdings import TESTS, holdings, store_of_format
from trees import contents

from easydub_store import StoreError, open_store

EXPECTED = json.loads((TESTS / "format_2/expected.json").read_text())
MARGINS = {method: np.array(values, np.float32) for method, _, values in EXPECTED["margins"]}
NUDGE = "nudge(lr=0.1, steps=5)"

pytestmark = pytest.mark.filterwarnings("ignore:Flagged")


@pytest.fixture
def old(path):
    return open_store(store_of_format(2, path))


def test_it_gives_its_values_and_scores_and_reading_changes_nothing(old, path):
    for method, forget_set, values in EXPECTED["margins"]:
        np.testing.assert_array_equal(old.margins(method, forget_set), values, strict=False)
    np.testing.assert_array_equal(old.margins("wide", 2, "forget"), MARGINS["wide"][:, 5:8])
    np.testing.assert_allclose(old.klom(NUDGE, 1).per_sample.sort_by("sample_id")["klom"], EXPECTED["klom"], atol=1e-9)
    assert old.verify()["version"].to_pylist() == [EXPECTED["version"]]
    assert contents(path) == contents(TESTS / "format_2/store")


def test_it_gives_its_tables(old):
    def answer(query):
        return old.sql(query).fetchall()

    columns = "split, label, class_name, sequence_id, position, site, age"
    assert answer(f"SELECT {columns} FROM samples WHERE sample_id IN (0, 5, 9) ORDER BY sample_id") == [
        ("train", 0, "ant", 0, 0, "north", 31),
        ("train", 2, "née", 1, 0, None, None),
        ("val", 0, "ant", 2, 1, "south", 58),
    ]
    sets = "SELECT forget_set, list(sample_id ORDER BY position) FROM forget_sets GROUP BY ALL ORDER BY ALL"
    assert answer(sets) == [(1, [6, 1, 3]), (2, [5, 6, 7])]
    [(family, params)] = answer(f"SELECT family, params FROM ensembles WHERE method = '{NUDGE}'")
    assert (family, json.loads(params)) == ("nudge", {"lr": 0.1, "steps": 5})
    assert answer("SELECT method, list(cost ORDER BY model_id) FROM models GROUP BY ALL ORDER BY ALL") == [
        (NUDGE, [0.25, 0.25, 0.5]),
        ("oracle", [None] * 3),
        ("pretrain", [None] * 2),
        ("wide", [None]),
    ]


def test_it_gives_its_history(old, path):
    earlier = open_store(path, EXPECTED["old_version"])
    np.testing.assert_array_equal(earlier.margins("push(lr=0.1, steps=5)", 1), MARGINS[NUDGE][:2])
    np.testing.assert_array_equal(earlier.margins("removed", 1, "forget"), MARGINS["pretrain"][:, [6, 1, 3]])
    with pytest.raises(StoreError, match="was pruned"):
        open_store(path, 1)


def test_it_can_be_extended_compacted_and_copied(old, tmp_path):
    with pytest.warns(UserWarning, match="already had 1 model"):
        [view] = old.add(MARGINS["oracle"][[1, 1]] + [[0], [1]], "oracle", 1)
    assert view.model_ids.tolist() == [1, 3]
    before = holdings(old)
    old.compact(prune=True, keep_days=0)
    assert holdings(old.copy(tmp_path / "copy")) == before
