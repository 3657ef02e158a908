import os
import shutil

import numpy as np
import pytest

pytest.importorskip("matplotlib")


from easydub_store import open_store

NAMES = ["<b>", "a_b", "=1+1", "$x$", "_$\\bad{$", "</table><script>alert(1)</script>"]


@pytest.fixture(scope="module")
def sweep(demo_path, tmp_path_factory):
    store = open_store(demo_path).copy(tmp_path_factory.mktemp("report") / "sweep.store")
    margins = np.asarray(store.margins("retrain", 2))
    for number, name in enumerate(NAMES):
        store.add(margins[: 50 if number < 5 else 20] + 0.2 * number, name, 2, cost=0.1 * number if number else None)
    return store


@pytest.mark.slow
def test_the_page_works_offline_in_a_browser(sweep, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        assert not os.environ.get("CI"), "CI must open the report"
        pytest.skip("Chromium is not on PATH")
    scores = sweep.report(tmp_path / "report.html")
    with playwright.sync_playwright() as driver:
        page, errors, requests = driver.chromium.launch(executable_path=chromium).new_page(), [], []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())

        section = page.locator("section:visible")
        table = section.locator("table").first
        assert set(NAMES) < set(section.locator("tbody th").all_inner_texts())
        assert {"$x$", "<b>"} < set(page.locator("svg text").all_text_contents())
        assert "ranked apart" in section.locator(".notice").inner_text()
        assert section.locator("tr.baseline").count() == 4, "a floor and a do-nothing row at each model count"
        rows = [
            r for r in scores.summary.to_pylist() if (r["forget_set"], r["split"], r["n_models"]) == (2, "retain", 50)
        ]
        for is_descending in (False, True):
            table.get_by_role("button", name="retain").click()
            expected = [f"{p95:.2f}" for p95 in sorted((row["p95"] for row in rows), reverse=is_descending)]
            assert table.locator("tbody td:nth-child(3)").all_inner_texts() == expected
        page.locator("nav button").first.click()
        assert section.locator("h2").inner_text() == "Forget set 1"

        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        colours = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colours.add(page.evaluate("getComputedStyle(document.querySelector('svg text')).fill"))
        assert len(colours) == 2
    assert (errors, requests) == ([], [(tmp_path / "report.html").as_uri()])


def test_leaderboards_keep_names_as_text_and_counts_apart(sweep, tmp_path):
    for name in ("a.md", "a.tex"):
        sweep.report(tmp_path / name, forget_set=2)
    markdown, latex = (tmp_path / "a.md").read_text(), (tmp_path / "a.tex").read_text()
    assert all(text in markdown for text in ("&lt;b&gt;", r"\$x\$", "50 models against 50", "20 models against 20"))
    assert all(text in latex for text in (r"\textless{}b\textgreater{}", r"a\_b", r"\$x\$", r"\textbackslash{}bad\{"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "magic"), [("pdf", b"%PDF"), ("svg", b"<?xml"), ("png", b"\x89PNG")])
def test_figures_are_saved_for_a_paper(run, sweep, tmp_path, kind, magic):
    options = ["--forget-set", 2, "--split", "forget", "--figures", tmp_path / "figures", "--figure-format", kind]
    run("report", sweep._catalog.where, tmp_path / "a.md", *options)
    assert [file.read_bytes().startswith(magic) for file in (tmp_path / "figures").iterdir()] == [True] * 7


@pytest.mark.slow
def test_the_demo_writes_a_report_and_a_wrong_name_is_refused(run, path):
    assert "report.html" in run("demo", path).stdout
    assert "<svg" in (path / "report.html").read_text()
    assert "must end in .html" in run.error("report", path, path / "report.docx")
