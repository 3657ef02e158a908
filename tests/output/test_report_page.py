"""The HTML report, in a real browser."""

import csv
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from browsing import DESKTOP, PHONE
from mini import mini_array
from reference import plain_klom

pytest.importorskip("matplotlib")

from easydub_store import StoreWarning, create_store, open_store

HOSTILE = ["=1+1", "_$\\bad{$", "</template></table><script>alert(1)</script>"]
LONG = [f"selective_synaptic_dampening_with_warm_restarts_{number:02}_and_momentum" for number in range(60)]
SCREENS = pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])


@pytest.fixture(scope="module")
def store(mini_path, tmp_path_factory):
    store = open_store(mini_path).copy(tmp_path_factory.mktemp("page") / "few.store")
    for name, cost in {"retrain": 1, "finetune": 0.05, "ascent": 0.0004}.items():
        store.add(mini_array(name)[:5], name, 2, cost=cost)
    for number, name in enumerate(HOSTILE, 1):
        store.add(mini_array("finetune")[5 * number :][:5], name, 2, cost=0.1 * number)
    store.add(mini_array("retrain")[:20], "twenty", 2)
    apart = np.arange(5)[:, None] / 1000  # since exact repeats are stored once
    with pytest.warns(StoreWarning):
        store.add(np.full(1250, -np.log(9)) + apart, "zeroed", 2, cost=1e-5)
        store.add(np.full(1250, 150.5) + apart, "constant", 2, cost=1e-5)
    return store


@pytest.fixture(scope="module")
def few(store, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "few.html"
    with pytest.warns(StoreWarning, match="Flagged"):
        store.report(path, forget_set=[1, 2])
    return path


@pytest.fixture(scope="module")
def many(mini_path, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("page"), np.random.default_rng(0)
    store, margins = open_store(mini_path).copy(folder / "many.store"), mini_array("retrain")
    for name in LONG:
        store.add(rng.permutation(margins)[:3] + rng.uniform(0, 3), name, 2, cost=10 ** rng.uniform(-4, 0))
    store.report(folder / "many.html", forget_set=[1, 2], split="forget")
    return folder / "many.html"


def rows_of(page):
    read = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    headings, *rows = page.locator("section:visible .ranking tr").evaluate_all(read)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def sort_by(page, heading):
    page.locator("section:visible").get_by_role("columnheader", name=heading).click()


def downloaded(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.path().read_bytes()


def boxes_of(things):
    return np.array(things.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())"))


def test_the_page_has_the_tables_rows_and_a_useless_model_is_never_first(visit, few, store):
    page = visit(few)
    shown, expected = rows_of(page), store.table("all", 2).to_pylist()
    for row, standing in zip(shown, expected, strict=False):
        assert row["method"].startswith(standing["method"])
        assert row["average KLOM"].startswith(f"{standing['average_p95']:.2f} ± ")
    assert shown[0]["average KLOM"].endswith(f" ± {expected[0]['average_p95_se']:.2f}")
    floors = [f"the floor at {count} models against 100 oracles" for count in (5, 20)]
    assert [row["method"] for row in shown[len(expected) :]] == floors
    assert shown[0]["method"] == "retrain"
    assert "ranked apart" in page.locator("section:visible .notice").first.inner_text()

    constant = page.locator("section:visible tr", has_text="constant")
    assert "0.00" in constant.inner_text()
    assert constant.locator(".noise, b").count() == 0
    assert "KLOM can then be 0" in constant.locator(".warnings").get_attribute("title")
    for heading in ("forget KLOM", "average KLOM", "cost", "rank"):
        sort_by(page, heading)
        assert {row["method"] for row in rows_of(page)[-4:-2]} == {"zeroed", "constant"}


def test_a_link_keeps_the_forget_set_the_order_and_the_method(visit, few):
    page = visit(few)
    sort_by(page, "cost")
    sort_by(page, "cost")
    page.locator("section:visible select").select_option(HOSTILE[2])
    linked = visit(few, "#" + page.url.partition("#")[2])
    assert [row["cost"] for row in rows_of(linked)][2:8] == ["0.3", "0.2", "0.1", "0.05", "0.0004", "0"]
    assert linked.locator("section:visible select").input_value() == HOSTILE[2]
    linked.get_by_role("navigation").get_by_role("button", name="1").click()
    linked.reload()
    assert linked.locator("section:visible h2").inner_text().startswith("Forget set 1")
    assert rows_of(visit(few, "#set=9&sort=x&method=y&split=z&plot=w"))[0]["method"] == "retrain"


def test_the_worst_samples_are_those_of_the_method_that_is_picked(visit, few):
    page, forget = visit(few), mini_array("forget_set_2")
    for method in ("finetune", "retrain"):
        page.locator("section:visible .ranking").get_by_role("button", name=method).first.click()
        klom = plain_klom(mini_array(method)[:5, forget], mini_array("oracle_2")[:, forget])
        figures = page.locator("section:visible .worst figure").all_text_contents()
        for text, position in zip(figures, np.argsort(-klom.round(9), kind="stable")[:3], strict=True):
            assert text.startswith(f"sample {forget[position]}: ")
            assert f"KLOM {klom[position]:.2f}" in text


def test_a_copied_table_pastes_in_line(visit, few):
    page = visit(few)
    page.locator("section:visible").get_by_role("button", name="Copy").click()
    by_button = page.evaluate("navigator.clipboard.readText()")
    page.locator("section:visible table").evaluate("table => getSelection().selectAllChildren(table)")
    page.keyboard.press("Control+C")
    for text in (by_button, page.evaluate("navigator.clipboard.readText()")):
        pasted = list(csv.DictReader(io.StringIO(text.strip("\n")), delimiter="\t"))
        assert [row["cost"] for row in pasted] == [row["cost"] for row in rows_of(page)]
    assert "\t'=1+1\t" in by_button


def test_tables_and_figures_download_with_names_as_text(visit, few, store, run):
    page = visit(few)
    section = page.locator("section:visible")
    assert set(HOSTILE) < {row["method"] for row in rows_of(page)}
    for label in ("CSV", "Markdown", "LaTeX"):
        expected = run("table", store._catalog.where, "--forget-set", 2, "--format", label.lower()).stdout
        assert downloaded(page, section.get_by_role("link", name=label)).decode() == expected
    for figure in (section.locator("figure:visible").first, page.locator("[data-name=heat-map]")):
        drawing = ElementTree.fromstring(downloaded(page, figure.get_by_role("button", name="SVG")))
        words = "".join(text.text for text in drawing.findall(".//{*}text"))
        assert all(name in words for name in HOSTILE)
    worst = section.locator(".worst figure").first
    assert downloaded(page, worst.get_by_role("button", name="PNG")).startswith(b"\x89PNG")


@SCREENS
def test_the_page_fits_the_screen_with_the_verdict_in_view(visit, few, many, screen):
    for report in (few, many):
        page = visit(report, screen=screen)
        assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
        [*_, score] = boxes_of(page.locator("section:visible tbody tr").first.locator("> :nth-child(-n+3)"))
        assert score["right"] <= screen["width"] and score["bottom"] <= screen["height"]
        clipped = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).length"
        assert page.locator(".method:visible, .legend li:visible").evaluate_all(clipped) == 0


@SCREENS
def test_each_of_sixty_methods_can_be_found_in_the_cost_plot(visit, many, screen):
    page = visit(many, screen=screen)
    plot = page.locator("section:visible div[data-plot]:visible")
    names = dict(item.split(": ") for item in plot.locator("li").all_text_contents() if ": " in item)
    tags = plot.locator("[data-tag] text")
    assert set(LONG) < {names[tag] for tag in tags.all_text_contents()}
    centres = np.array([(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in boxes_of(tags)])
    gaps = np.hypot(*(centres[:, None] - centres).T)[np.triu_indices(len(centres), 1)]
    assert gaps.min() > 0.75 * boxes_of(tags)[0]["height"]
    tags.nth(40).hover()
    assert plot.locator(".lit").text_content().startswith(f"{tags.nth(40).text_content()}: ")
    assert set(LONG) < set(page.locator(".heat th").all_text_contents())


def test_no_label_of_a_downloaded_heat_map_is_cut_off(visit, many, tmp_path):
    page = visit(many)
    button = page.locator("[data-name=heat-map]").get_by_role("button", name="SVG")
    (tmp_path / "map.svg").write_bytes(downloaded(page, button))
    labels = boxes_of(visit(tmp_path / "map.svg").locator("text"))
    assert len(labels) > 60
    assert min(box["left"] for box in labels) >= 0


def test_a_study_of_sequences_with_no_labels_or_pretrain_shows_its_worst_sequences(visit, path):
    rng, lengths = np.random.default_rng(0), [10, 20, 30, 40, 50]
    store, means = create_store(path, n_train=100, n_val=50, sequence_lengths=lengths), rng.normal(0, 5, 150)
    store.add_forget_set(np.arange(60))
    oracles, close, far = (np.float32(means + rng.normal(size=(count, 150))) for count in (40, 5, 5))
    far[:, 10:30] += 3
    store.add(oracles, "oracle", 1)
    store.add(close, "npo", 1, params={"lr": 0.1})
    store.add(far, "npo", 1, params={"lr": 1})
    with pytest.warns(StoreWarning, match="pretrain"):
        store.report(path / "report.html", per="sequence")
    page = visit(path / "report.html")
    assert [row["method"] for row in rows_of(page)] == ["npo(lr=0.1)", "npo(lr=1)", "oracle (retraining)", "the floor"]
    page.locator("select").select_option("npo(lr=1)")
    klom, text = plain_klom(far, oracles)[10:30], page.locator(".worst figure").first.text_content()
    position = int(re.match(r"sequence 1, position (\d+)", text)[1])
    assert klom[position] == pytest.approx(klom.max())
    assert f"mean KLOM {klom.mean():.2f}" in text


def test_plots_follow_light_and_dark(visit, few):
    page, colours = visit(few), []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.append(page.evaluate("getComputedStyle(document.querySelector('svg text')).fill"))
    assert colours == ["rgb(27, 31, 36)", "rgb(227, 231, 236)"]
