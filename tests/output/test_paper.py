"""`table` and `audit` as a reader gets them."""

import re
import subprocess

import numpy as np
import pytest
from needs import need_program

from easydub_store import open_store

NAMES = ["a_b & 50% #1", "[x]*|~^", "$\\bad{", "ours(lr=0.01, μ=0.9)", "naïve Δλ×2"]


@pytest.fixture(scope="module")
def oddly_named(demo_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("paper") / "s.store"
    store = open_store(demo_path).copy(path, method=["retrain", "oracle", "pretrain"], forget_set=2)
    for number, name in enumerate(NAMES, 1):
        store.add(np.asarray(store.margins("retrain", 2)[5 * number :][:5]) + number / 2, name, 2, cost=10.0**-number)
    return path


def markdown_rows(text):
    header, _, *lines = (re.split(r"(?<!\\)\|", line)[1:-1] for line in text.splitlines() if line.startswith("|"))
    return [dict(zip(map(str.strip, header), map(str.strip, line), strict=True)) for line in lines]


def test_markdown_has_each_estimate_with_its_error_and_the_best_in_bold(run, demo_path):
    command = ("table", demo_path, "--forget-set", 2, "--n-models", 5)
    rows, shown = run.rows(*command), markdown_rows(run(*command, "--format", "markdown").stdout)
    assert [line["method"] for line in shown[:: len(shown) - 1]] == ["retrain", "oracle (retraining)"]
    for split in ("retain", "forget", "val", "average"):
        best = min(row[f"{split}_p95"] for row in rows[:-1])
        for row, line in zip(rows, shown, strict=True):
            text = f"{row[f'{split}_p95']:.2f} ± {row[f'{split}_p95_se']:.2f}".replace("± 0.00", "±  n/a")
            assert line[f"{split} KLOM"] == (f"**{text}**" if row[f"{split}_p95"] == best else text)


@pytest.mark.parametrize("form", ["table", "markdown", "latex"])
def test_the_ranked_figure_comes_first_and_each_mark_that_is_used_is_explained(run, demo_path, form):
    command = ("table", demo_path, "--forget-set", 1, "--epoch", 5, "--format", form, "--n-models")
    five, two = run(*command, 5).stdout, run(*command, 2).stdout
    assert re.search(r"1 \(tied\)\W+pretrain \(do nothing\)\D+6.53.*\n\W*2 \(tied\)\W+finetune.*\n\W*3\W+ascent", five)
    assert "within noise of the best" in five and "It is n/a where" in five
    assert "too few models" in two and "standard error" not in two


def test_names_stay_text_and_small_costs_keep_their_digits(run, oddly_named):
    shown = markdown_rows(run("table", oddly_named, "--n-models", 5, "--format", "markdown").stdout)
    costs = {line["method"]: line["cost"] for line in shown}
    assert costs[r"\[x\]\*\|\~^"] == "0.01"
    assert costs[NAMES[3]] == "0.0001"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["table", "choose", "audit"])
def test_the_latex_compiles(run, oddly_named, tmp_path, command):
    body = run(
        command, oddly_named, "--method", "all", "--n-models", 4, "--n-oracles", "all", "--format", "latex"
    ).stdout
    page = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{chr(10)}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(page)
    compiler = [need_program("pdflatex"), "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper"]
    done = subprocess.run(compiler, cwd=tmp_path, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout
    if command == "table":
        assert all(part in body for part in (r"\toprule", r"\midrule", r"\bottomrule", r"\textbf{", r" $\pm$ "))


def test_an_audit_has_a_line_for_each_metric_and_a_column_for_each_split(run, demo_path):
    command = ("audit", demo_path, "--method", "ascent", "--forget-set", 2, "--n-models", 20)
    found = {row["split"]: row for row in run.rows(*command) if row["metric"] == "ks"}
    [line] = (line for line in markdown_rows(run(*command, "--format", "markdown").stdout) if line["metric"] == "ks")
    cells = {split: f"{row['value']:.3f} ({row['oracle_value']:.3f})" for split, row in found.items()}
    assert line == {"metric": "ks", **cells, "better": "lower"}


def test_a_row_without_a_rank_or_out_of_its_order_is_explained(run, store, tree):
    for rate, shift in {0.1: 0.1, 1: 9}.items():
        store.add(tree.margins[1][:4] + shift, "nudge", 1, params={"lr": rate})
    store.add(tree.margins[1][:3] + 0.2, "three", 1)
    text = run("table", store._catalog.where, "--forget-set", 1, "--format", "markdown").stdout
    assert {line["method"]: line["rank"] for line in markdown_rows(text)}["three"] == "unranked"
    assert "An unranked row is alone at its number of models" in text
    assert "A family's other settings follow its best" in text
