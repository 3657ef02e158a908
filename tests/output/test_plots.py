"""The numbers that each plot draws, against the authors' scores and plain NumPy."""

import json
import warnings

import numpy as np
import pytest
from mini import METHODS, mini_array
from needs import need_modules
from project import TEST_DATA
from reference import plain_klom

pytest.importorskip("matplotlib")

from matplotlib.figure import Figure

from easydub_store import StoreError, StoreWarning, create_store, open_store, plots, train_models
from easydub_store.output.report.spec import Chart, ChartAxis, Point, Series, place_labels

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


def heat_map_rows(ax):
    """Each name from the top down, with the text in each of its columns."""
    names = {label.get_position()[1]: label.get_text().replace("\n", "") for label in ax.get_yticklabels()}
    rows = {name: {} for name in names.values()}
    for text in ax.texts:
        column, height = text.get_position()
        rows[names[height]][int(column)] = text.get_text()
    return rows


@pytest.mark.parametrize("split", ["forget", "val"])
def test_the_heat_map_has_the_authors_scores_in_their_cells(scores, ax, split):
    rows = {name.split()[0]: cells for name, cells in heat_map_rows(plots.heat_map(scores, split, ax)).items()}
    assert [float(text.lstrip("≈")) for text in rows.pop("oracle").values()] == pytest.approx([0.66] * 3, abs=0.1)
    assert sorted(rows) == sorted([*METHODS, "pretrain"])
    for method, cells in rows.items():
        expected = {
            z - 1: f"{AUTHORS_P95[method, z, split]:.2f}" for z in (1, 2, 3) if (method, z, split) in AUTHORS_P95
        }
        assert {column: text.removeprefix("†") for column, text in cells.items()} == expected


@pytest.mark.slow
def test_long_and_odd_names_are_whole_and_keep_one_colour(mini_path, path):
    store, names = open_store(mini_path).copy(path), ["_$\\bad{$", *(f"{'long_' * 15}{k}" for k in range(3))]
    for number, name in enumerate(names):
        store.add(mini_array("retrain")[:5] + number / 4, name, 2, cost=10.0**-number)
    scores, colours = store.klom(names, 2, "forget", n_oracles="all"), []
    for ax in (plots.compute_against_klom(scores, 2), plots.distribution(scores, 2), plots.heat_map(scores)):
        ax.figure.canvas.draw()
        labels = ax.get_legend().get_texts() if ax.get_legend() else ax.get_yticklabels()
        assert set(names) <= {label.get_text().replace("\n", "").split(": ")[-1] for label in labels}
        corners = [corner for label in labels for corner in label.get_window_extent().get_points()]
        assert all(ax.figure.bbox.contains(*corner) for corner in corners)
        colours.append({name: line.get_color() for line in ax.lines for name in names if name in line.get_label()})
    alone = plots.distribution(store.klom(names[2], 2, "forget", n_oracles="all"), 2, ax=Figure().add_subplot())
    assert colours[0] == colours[1] and len(set(colours[0].values())) == len(names)
    assert alone.lines[-1].get_color() == colours[0][names[2]]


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
    for bars, margins in zip(ax.patches, sides[::-1], strict=True):
        np.testing.assert_allclose(bars.get_data().edges, edges)
        np.testing.assert_array_equal(bars.get_data().values, np.histogram(margins, edges)[0] / len(margins))
    assert ax.get_title("left").splitlines()[-1].startswith("sample 1003")


def test_the_floors_curve_is_what_independent_ensembles_score(scores, ax):
    curve, *_, used = plots.floor_against_models(scores, ax).lines
    floors = dict(curve.get_xydata())
    assert [floors[n] for n in (20, 50, 100, 200)] == pytest.approx([4.97, 1.73, 0.66, 0.28], rel=0.04)
    assert set(map(tuple, used.get_xydata())) == {(100, floors[100])}


def test_the_pareto_front_has_the_methods_that_nothing_beats_and_no_discredited_one(mini_path, path, ax):
    store = open_store(mini_path).copy(path)
    added = {"cheap": ("retrain", 1, 0.001), "beaten": ("retrain", 2, 0.1), "exact": ("retrain", 0, 1)}
    forget = mini_array("forget_set_2")
    for name, (method, shift, cost) in added.items():
        store.add(mini_array(method)[:, forget] + shift, name, 2, "forget", cost=cost)
    with pytest.warns(StoreWarning):
        store.add(np.full(len(forget), 150.5) + np.arange(100)[:, None], "constant", 2, "forget", cost=0.0001)
    with pytest.warns(StoreWarning, match="Flagged"):
        scores = store.klom("all", 2, "forget")
    assert plots.compute_against_klom(scores, 2, ax=ax) is ax
    p95 = {row["method"]: row["p95"] for row in scores.summary.to_pylist()}
    assert p95["constant"] == 0
    front = [(0, p95["pretrain"]), (0.001, p95["cheap"]), (1, p95["exact"])]
    np.testing.assert_allclose(ax.lines[0].get_xydata()[::2], front)
    assert "constant" in [text.get_text() for text in ax.texts]
    assert "0.001" in [label.get_text() for label in ax.get_xticklabels()]


def test_methods_with_unequal_counts_share_one_plot_of_the_tables_figures(mini_path, path, ax):
    store, counts = open_store(mini_path).copy(path), {"retrain": 5, "finetune": 100, "ascent": 20}
    for number, (name, count) in enumerate(counts.items(), 1):
        store.add(mini_array(name)[:count], name, 2, cost=number / 10)
    scores = store.report(path / "report.md", forget_set=2)
    table = {row["method"]: row["val_p95_at_100"] for row in store.table(forget_set=2).to_pylist()}
    plots.compute_against_klom(scores, 2, "val", ax)
    drawn = {text.get_text(): text.xy[1] for text in ax.texts if text.get_text()}
    assert drawn == {"do nothing": table["pretrain"], **{name: table[name] for name in counts}}
    assert [line.get_ydata()[0] for line in ax.lines if "floor" in line.get_label()] == [table["oracle"]]
    rings = {line.get_ydata()[0] for line in ax.lines if line.get_markerfacecolor() == "white"}
    assert rings == {table["retrain"], table["ascent"]}
    cells = heat_map_rows(plots.heat_map(scores, "val", Figure().add_subplot()))
    assert (cells["retrain"][0], cells["finetune"][0]) == (f"≈{table['retrain']:.2f}", f"{table['finetune']:.2f}")


def test_the_distribution_has_doing_nothing_at_the_methods_counts(mini_path, path, ax):
    store, forget = open_store(mini_path).copy(path), mini_array("forget_set_2")
    store.add(mini_array("ascent")[:5], "ascent", 2)
    curve = in_legend(plots.distribution(store.report(path / "a.md", forget_set=2), 2, ax=ax))["pretrain"]
    klom = plain_klom(mini_array("pretrain")[:5, forget], mini_array("oracle_2")[:, forget])
    np.testing.assert_allclose(curve.get_xdata(), np.quantile(klom, curve.get_ydata()), atol=1e-9)
    assert ax.get_title("left").replace("\n", "").endswith("5 models against 100 oracles")


def test_the_heat_map_has_the_overall_tables_order(scores, methods_path, ax):
    ranked = open_store(methods_path).table(overall=True)["method"].to_pylist()
    assert [name.split()[0] for name in heat_map_rows(plots.heat_map(scores, ax=ax))] == ranked


def test_the_heat_map_has_retraining_whatever_the_oracles_epochs(path, ax):
    store, rng = create_store(path, 60, 20), np.random.default_rng(0)
    for number in (1, 2):
        store.add_forget_set(np.arange(20) + number)
        store.add(rng.normal(size=(12, 80)), "oracle", number, epoch=20 + number)
        store.add(rng.normal(size=(12, 80)), "mine", number)
    rows = heat_map_rows(plots.heat_map(store.klom("mine"), ax=ax))
    assert {name: list(cells) for name, cells in rows.items()} == {"mine": [0, 1], "oracle (retraining)": [0, 1]}


def test_memory_left_is_drawn_epoch_by_epoch(mini_path, path, ax):
    store, shares = open_store(mini_path).copy(path), {0: 0.8, 3: 0.4, 7: 0.1}
    with pytest.raises(StoreError, match="several epochs"):
        plots.memory_against_epochs(store.klom(forget_set=2), 2, ax)
    memory = mini_array("pretrain").mean(0) - mini_array("oracle_2").mean(0)
    for epoch, share in shares.items():
        store.add(mini_array("retrain")[:20] + share * memory, "fading", 2, epoch=epoch)
    plots.memory_against_epochs(store.klom("all", 2), 2, ax)
    [curve] = [line for line in ax.lines if line.get_label() == "fading"]
    assert dict(curve.get_xydata()) == pytest.approx(shares, abs=0.05)


@pytest.mark.slow
def test_a_relearning_curve_starts_at_the_method_that_it_follows(path, ax):
    need_modules("torch")
    from tiny import LABELS, OWN

    store = train_models(path, None, 3, seed=0, epochs=5, batch_size=20, recipe={"learning_rate": 0.05}, **OWN)
    forget_set = store.add_forget_set(np.flatnonzero(LABELS[:40] == 0))
    store = train_models(path, forget_set, 3, seed=0, **OWN)
    store.unlearn("ascent", forget_set, 3, keep_checkpoints=True, **OWN)
    store.unlearn("finetune", forget_set, 3, name="plain", settings={"epochs": 2}, epoch=[0, 1], **OWN)
    store.unlearn(
        "finetune", forget_set, 3, name="again", settings={"epochs": 2}, epoch=[0, 1], start_from="ascent", **OWN
    )
    with warnings.catch_warnings(action="ignore", category=StoreWarning):
        plots.memory_against_epochs(store.report(path / "report.html"), forget_set, ax)
        table = store.table().to_pylist()
    left = {(row["method"], row["epoch"]): row["memory_left"] for row in table}
    [start] = [value for (method, _), value in left.items() if method == "ascent"]
    [curve] = [line for line in ax.lines if line.get_linestyle() == ":"]
    assert list(curve.get_ydata()) == [start, left["again", 0], left["again", 1]]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["start", "0", "1"]
    assert "relearning after unlearning" in (path / "report.html").read_text()


def test_each_epochs_point_is_labelled(mini_path, path, ax):
    store = open_store(mini_path).copy(path)
    for epoch in (1, 5):
        store.add(mini_array("finetune")[:5] + epoch / 10, "finetune", 2, epoch=epoch, cost=epoch / 10)
    plots.compute_against_klom(store.klom("all", 2, "forget", n_models=5, n_oracles=100), 2, ax=ax)
    labels = {text.get_text(): text.xy[0] for text in ax.texts if text.get_text()}
    assert labels == {"do nothing": 0, "epoch 1": pytest.approx(0.1), "finetune, epoch 5": pytest.approx(0.5)}
    assert ax.get_title("left").startswith("Forget set 2: ")


def test_a_label_is_nearest_to_its_own_point():
    labels = {0.68: "epoch 1", 0.79: "epoch 5", 0.86: "finetune, epoch 11"}
    points = [Point(x, 0.9, "", label=label) for x, label in labels.items()]
    series = [Series("", "black", [0, 1], [0.9, 0.9], points=points)]
    place_labels(Chart("", "", "", (290, 200), ChartAxis("", 0, 1), ChartAxis("", 0, 1), series), (290, 200))
    for point in points:
        middle = point.x + point.offset[0] / 290
        assert min(points, key=lambda each: abs(each.x - middle)) is point


def test_a_plot_of_what_was_not_scored_is_refused(scores, ax):
    with pytest.raises(StoreError, match="forget set 9"):
        plots.distribution(scores, 9, ax=ax)
    with pytest.raises(StoreError, match="no 'test' split to plot"):
        plots.distribution(scores, 2, "test", ax=ax)
    with pytest.raises(StoreError, match="no sample 5000"):
        plots.margin_histograms(scores, 2, 5000, ax=ax)


def test_scores_in_groups_are_refused_rather_than_drawn_as_one_group(methods_path, ax):
    with pytest.raises(StoreError, match="without `by=`"):
        plots.heat_map(open_store(methods_path).klom("ascent", 2, "val", by="class_name"), "val", ax)


def test_unstored_margins_are_plotted_like_a_stored_method(mini_path, ax):
    scores = open_store(mini_path).score(mini_array("ascent"), 2)
    assert heat_map_rows(plots.heat_map(scores, "val", ax))["yours"] == {0: f"{AUTHORS_P95['ascent', 2, 'val']:.2f}"}
