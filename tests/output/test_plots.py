"""The numbers that each plot draws, against the authors' scores and plain NumPy."""

import json

import numpy as np
import pytest
from mini import METHODS, mini_array
from project import TEST_DATA
from reference import plain_klom

pytest.importorskip("matplotlib")

from matplotlib.figure import Figure

from easydub_store import StoreError, open_store, plots

AUTHORS_P95 = {
    (row["method"], row["forget_set"], row["split"]): row["p95"]
    for row in json.loads((TEST_DATA / "expected.json").read_text())
    if row["n_models"] == 100
}


@pytest.fixture(scope="module")
def scores(methods_path):
    return open_store(methods_path).klom("all")


@pytest.fixture
def ax():
    return Figure().add_subplot()


def in_legend(ax):
    """The curves by the first word of their names, found as a reader would: by colour."""
    legend = ax.get_legend()
    colours = {line.get_color(): line for line in ax.lines}
    return {
        text.get_text().split()[0]: colours[handle.get_color()]
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True)
    }


@pytest.mark.parametrize("split", ["forget", "val"])
def test_the_heat_map_has_the_authors_scores_in_their_cells(scores, ax, split):
    plots.heat_map(scores, split, ax)
    methods = [label.get_text().split()[0] for label in ax.get_yticklabels()]
    colours = np.ma.filled(ax.collections[0].get_array(), np.nan).reshape(len(methods), 3)
    expected = np.array([[AUTHORS_P95.get((method, z, split), np.nan) for z in (1, 2, 3)] for method in methods[1:]])
    assert sorted(methods[1:]) == sorted([*METHODS, "pretrain"])
    np.testing.assert_allclose(colours[1:], expected, atol=1e-9)
    np.testing.assert_allclose(colours[0], 0.66, atol=0.02)
    written = {tuple(int(k) for k in text.get_position()[::-1]): text.get_text() for text in ax.texts}
    assert written == {cell: f"{value:.2f}" for cell, value in np.ndenumerate(colours) if not np.isnan(value)}


def test_the_distribution_has_each_methods_quantiles(scores, ax):
    curves, forget = in_legend(plots.distribution(scores, 2, ax=ax)), mini_array("forget_set_2")
    for method in (*METHODS, "pretrain"):
        klom = plain_klom(mini_array(method)[:, forget], mini_array("oracle_2")[:, forget])
        np.testing.assert_allclose(curves[method].get_xdata(), np.quantile(klom, curves[method].get_ydata()), atol=1e-9)
    assert np.interp(0.95, *curves["floor"].get_data()[::-1]) == pytest.approx(0.66, abs=0.02)


def test_the_histograms_count_the_scored_models_margins(methods_path, ax):
    scores = open_store(methods_path).klom("ascent", 2, n_models=30, n_oracles=70)
    plots.margin_histograms(scores, 2, 1003, "ascent", ax=ax)
    sides = mini_array("ascent")[:30, 1003], mini_array("oracle_2")[:70, 1003]
    edges = np.linspace(float(min(map(min, sides))), float(max(map(max, sides))), 21)
    for bars, margins in zip(ax.patches, sides, strict=True):
        np.testing.assert_allclose(bars.get_data().edges, edges)
        np.testing.assert_array_equal(bars.get_data().values, np.histogram(margins, edges)[0])
    assert ax.get_title("left").startswith("sample 1003")


def test_the_floors_curve_is_what_independent_ensembles_score(scores, ax):
    curve, used = plots.floor_against_models(scores, ax).lines
    floors = dict(curve.get_xydata())
    assert [floors[n] for n in (20, 50, 100, 200)] == pytest.approx([4.97, 1.73, 0.66, 0.28], rel=0.04)
    assert set(map(tuple, used.get_xydata())) == {(100, floors[100])}


def test_the_pareto_front_has_just_the_methods_that_nothing_beats(demo_path):
    store, ax = open_store(demo_path), Figure().add_subplot()
    scores = store.klom("all", 2, "forget")
    assert plots.compute_against_klom(scores, 2, ax=ax) is ax
    costs = {
        (m, e): cost
        for m, e, cost in store.sql("SELECT method, epoch, cost FROM ensembles WHERE forget_set = 2").fetchall()
    }
    points = [(costs.get((row["method"], row["epoch"]), 0), row["p95"]) for row in scores.summary.to_pylist()]
    unbeaten = sorted(p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points))
    np.testing.assert_allclose(ax.lines[0].get_xydata()[:-1], unbeaten)
    assert ax.lines[1].get_ydata()[0] == scores.summary["floor_p95"][0].as_py() > 0


def test_a_plot_of_what_was_not_scored_is_refused(scores, ax):
    with pytest.raises(StoreError, match="forget set 9"):
        plots.distribution(scores, 9, ax=ax)
    with pytest.raises(StoreError, match="no sample 5000"):
        plots.margin_histograms(scores, 2, 5000, ax=ax)
