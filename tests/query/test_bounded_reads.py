"""A printed table and the attacks that pool samples take a bounded part of a large split. Margins are synthetic."""

import numpy as np
import pytest
from click.testing import CliRunner

from easydub_store import create_store, open_store
from easydub_store.cli import cli
from easydub_store.metrics import attacks
from easydub_store.output.paper import as_paper
from easydub_store.query import evaluation
from easydub_store.query.engine import tasks
from easydub_store.query.engine.reading import read_samples
from easydub_store.query.table.columns import TableRequest, unit_of
from easydub_store.query.table.leaderboard import leaderboards
from easydub_store.storage.selection import Side
from easydub_store.store import catalog_of

N_TRAIN, N_VAL, N_FORGET = 30_000, 4_000, 4_000


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The method remembers only the later half of the forget set, so a choice of the first samples would miss it."""
    path, rng = tmp_path_factory.mktemp("bounded") / "store", np.random.default_rng(0)
    store, ids = create_store(path, N_TRAIN, N_VAL), np.arange(N_TRAIN + N_VAL)
    store.add_forget_set(ids[:N_FORGET])
    usual, margins = rng.normal(0, 1, len(ids)), {}
    for method, first in (("pretrain", 0), ("oracle", N_FORGET), ("half", N_FORGET // 2)):
        memory = 3 * ((first <= ids) & (ids < N_FORGET))
        margins[method] = np.float32(usual + memory + rng.normal(size=(12, len(ids))))
        store.add(margins[method], method, None if method == "pretrain" else 1)
    return path, margins


@pytest.mark.parametrize("output_format", ["table", "markdown"])
def test_a_table_prints_the_same_from_only_the_figures_that_it_shows(stored, monkeypatch, output_format):
    catalog = catalog_of(open_store(stored[0]))
    whole = as_paper(leaderboards(catalog, TableRequest(per=unit_of(catalog, None))), output_format)
    if output_format == "table":
        monkeypatch.setattr(evaluation.Measure, "job", None)  # it scores no sample of a whole split
    assert CliRunner().invoke(cli, ["table", str(stored[0]), "--format", output_format]).stdout == whole


def test_attacks_on_a_choice_of_samples_are_near_those_on_all(stored, monkeypatch):
    def aucs():
        rows = open_store(stored[0]).audit("half", 1, "forget").to_pylist()
        return {row["metric"]: row["value"] for row in rows if row["metric"].endswith("_auc")}

    exact, widths, roc_of = aucs(), [], attacks.Roc.of
    monkeypatch.setattr(evaluation, "_FEWEST_POOLED", 1000)
    monkeypatch.setattr(evaluation, "_VALUES_AT_ONCE", 1)
    monkeypatch.setattr(tasks, "_MOST_BYTES", 100_000)
    monkeypatch.setattr(attacks.Roc, "of", lambda ours, theirs: widths.append(ours.shape[1]) or roc_of(ours, theirs))
    assert len(exact) == 3
    assert aucs() == pytest.approx(exact, abs=0.025)
    assert set(widths) == {1000}


@pytest.mark.parametrize("count", [1, 700, N_TRAIN + N_VAL])
def test_chosen_samples_are_read_as_they_were_stored(stored, count):
    catalog = catalog_of(open_store(stored[0]))
    ids, models = evaluation.subsample(N_TRAIN + N_VAL, count), np.array([0, 1, 3, 4, 5, 7, 8, 10, 11])
    found = read_samples(catalog, Side(catalog.find("half", 1), models), ids, None)
    np.testing.assert_array_equal(found, stored[1]["half"][models][:, ids])
