"""The result of `table` or `choose` as a reader sees it: `1.37 ± 0.04`, with the best in bold, ready to paste."""

from collections.abc import Callable
from math import floor, inf, log10
from statistics import median
from typing import Any, NamedTuple

import pyarrow as pa
from tabulate import tabulate

from easydub_store._base import display
from easydub_store._base.wording import plural
from easydub_store.output.tables import latex_text, markdown_text
from easydub_store.query.engine.units import SEQUENCE
from easydub_store.query.measures.measure import AVERAGE
from easydub_store.query.table.columns import ESTIMATES, Estimate
from easydub_store.query.table.concerns import has_forfeited
from easydub_store.query.table.ranking import loss
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS
from easydub_store.storage.settings import family_of

Row = dict[str, Any]

_UNMEASURED, _TIED, _UNRANKED = "n/a", "(tied)", "unranked"
_LEGEND = {
    " ± ": "± is one standard error, over the method's models.",
    f" {_UNMEASURED}": f"It is {_UNMEASURED} where leaving out a model does not move KLOM, as at its ceiling of 11.51.",
    _TIED: f"The rows marked {_TIED} are within noise of the best.",
    _UNRANKED: f"An {_UNRANKED} row is alone at its number of models, or has no score that can rank.",
}
_NAMES = {PRETRAIN: "pretrain (do nothing)", ORACLE: "oracle (retraining)"}
_FIGURES = {
    "p95": "KLOM",
    "gaussian_kl": "Gaussian KL",
    "mia": "MIA",
    "average_gap": "average gap",
    "tow": "tug of war",
}
_FOR_THE_PREAMBLE = r"Needs \usepackage{booktabs}. If it is too wide, use \resizebox{\linewidth}{!}{...} from graphicx."
_ROUNDING = 1e-6  # of float32 sums
_ONLY_WHEN_NAMED = ("retain_gaussian_kl", "forget_gaussian_kl", "val_gaussian_kl", "tow")


class Printed(NamedTuple):
    text: str
    value: float | None = None
    error: float | None = None
    is_best: bool = False


class Printout(NamedTuple):
    """One forget set's rows."""

    forget_set: int
    caption: str
    headings: list[str]
    rows: list[list[Printed]]

    @property
    def alignments(self) -> list[str]:
        return ["left" if name in ("rank", "family", "method", "warnings") else "right" for name in self.headings]


def printouts(table: pa.Table) -> list[Printout]:
    rows = table.to_pylist()
    estimates = [ESTIMATES[name] for name in table.column_names if name in ESTIMATES]
    if len(estimates) == len(ESTIMATES):  # no columns were named, and all of them would not fit a page
        names = [rows[0]["rank_by"], *(name for name in ESTIMATES if name not in _ONLY_WHEN_NAMED)]
        estimates = [ESTIMATES[name] for name in dict.fromkeys(names)]
    numbers = dict.fromkeys(row["forget_set"] for row in rows)
    return [_printout([row for row in rows if row["forget_set"] == number], estimates) for number in numbers]


def as_paper(table: pa.Table, name: str) -> str:
    """In the format "table", "markdown" or "latex"."""
    return "\n".join(map(_FORMATS[name], printouts(table)))


def heading_of(estimate: Estimate) -> str:
    return f"{estimate.split} {_FIGURES.get(estimate.figure, estimate.figure)}".strip()


def _printout(rows: list[Row], estimates: list[Estimate]) -> Printout:
    methods = [row for row in rows if row["method"] != ORACLE]
    columns = {"rank": [_rank(row, rows) for row in rows]}
    if _is_a_choice(rows[0]) and any(row["family"] != family_of(row["method"]) for row in rows):
        columns["family"] = [Printed(display.cell(row["family"])) for row in rows]
    columns["method"] = [Printed(name_of(row, rows)) for row in rows]
    if len({row["n_models"] for row in rows}) > 1:
        columns["models"] = [Printed(str(row["n_models"]), row["n_models"]) for row in rows]
    for estimate in estimates:
        if any(row[estimate.name] is not None for row in methods if row["method"] != PRETRAIN or len(methods) == 1):
            columns[heading_of(estimate)] = _numbers(rows, estimate)
    if any(row["warnings"] for row in rows):
        columns["warnings"] = [Printed(row["warnings"]) for row in rows]
    cells = [list(line) for line in zip(*columns.values(), strict=True)]
    texts = [cell.text for name, column in columns.items() if name not in ("family", "method") for cell in column]
    legend = [meaning for mark, meaning in _LEGEND.items() if any(mark in text for text in texts)]
    return Printout(rows[0]["forget_set"], "\n".join([*_caption(rows), *legend]), list(columns), cells)


def _caption(rows: list[Row]) -> list[str]:
    first, last = rows[0], rows[-1]
    counts = {row["n_models"] for row in rows if row["method"] != ORACLE}
    ranking = ESTIMATES[first["rank_by"]]
    models = plural(first["n_models"], "model") if len(counts) == 1 else "each method's models"
    among = ", among equal numbers of models" if len(counts) > 1 and ranking.depends_on_counts else ""
    source = f"store version {first['version']}" if first["version"] else "a raw tree"
    units = "sequence means" if first["per"] == SEQUENCE else "samples"
    sentences = [
        f"Forget set {first['forget_set']}: {models} against {plural(first['n_oracles'], 'oracle')}, "
        f"ranked by {heading_of(ranking)}{among}.",
        f"KLOM ({first['variant']}) is the 95th percentile of a split's {units}, from {source}. Lower is better.",
    ]
    if _is_a_choice(first):
        sentences.append("Each row is its family's best setting, on models that took no part in the choice.")
    if last["method"] == ORACLE and any(last.get(f"{split}_p95") is not None for split in (*SPLITS, AVERAGE)):
        oracles, others = plural(last["n_models"], "oracle"), plural(last["n_oracles"], "other")
        sentences.append(f"Retraining's distances are those of {oracles} from {others}.")
    families = [row["family"] for row in rows if row["method"] != row["family"]]
    if len(set(families)) < len(families):
        sentences.append("A family's other settings follow its best, each with its own rank.")
    if any(row["rank"] and row["tied_with_best"] is None for row in rows):
        sentences.append("There are too few models or oracles to say whether every gap is more than noise.")
    return sentences


def _is_a_choice(row: Row) -> bool:
    """`choose` puts the family first."""
    return next(iter(row)) == "family"


def _rank(row: Row, rows: list[Row]) -> Printed:
    """The best is marked too, if a rival ties with it."""
    if row["rank"] is None:
        return Printed("" if row["method"] == ORACLE else _UNRANKED)
    is_one_field = not ESTIMATES[row["rank_by"]].depends_on_counts
    rivals = [other for other in rows if other is not row and (is_one_field or other["n_models"] == row["n_models"])]
    is_tied = row["tied_with_best"] and any(other["tied_with_best"] for other in rivals)
    return Printed(f"{row['rank']} {_TIED}" if is_tied else str(row["rank"]), row["rank"])


def name_of(row: Row, rows: list[Row]) -> str:
    name = _NAMES.get(row["method"], display.cell(row["method"]))
    has_epochs = any(other["method"] == row["method"] and other["epoch"] != row["epoch"] for other in rows)
    return f"{name}, epoch {row['epoch']}" if row["epoch"] is not None and (has_epochs or _is_a_choice(row)) else name


def _numbers(rows: list[Row], estimate: Estimate) -> list[Printed]:
    errors = [error for row in rows if (error := row[estimate.error]) and error > _ROUNDING]
    decimals = min(4, max(2, -floor(log10(median(errors))))) if errors else 2
    best = _best_rows(rows, estimate)
    cells = []
    for row in rows:
        value, error = row[estimate.name], row[estimate.error]
        if value is None:
            text = ""
        elif estimate.name == "cost":  # which spans orders of magnitude, and hardly varies between models
            text = f"{value:.2g}" if value < 10 else f"{value:,.0f}"
        else:
            text = f"{value:z.{decimals}f}{_plus_or_minus(error, estimate, decimals)}"
        cells.append(Printed(text, value, error, row in best))
    return cells


def _plus_or_minus(error: float | None, estimate: Estimate, decimals: int) -> str:
    """An error reads as 0 only where the models agree exactly."""
    if error is None:
        return ""
    if estimate.is_unmeasured(error):
        return f" ± {_UNMEASURED:>{decimals + 2}}"
    return f" ± {max(error, 10**-decimals) if error > _ROUNDING else 0:.{decimals}f}"


def _best_rows(rows: list[Row], estimate: Estimate) -> list[Row]:
    """Of those that can win: not the oracles, a flagged row, or, for KLOM, one model or other counts than the first."""
    rivals = [row for row in rows if row["method"] != ORACLE and not has_forfeited(row["warnings"])]
    if estimate.depends_on_counts:
        rivals = [row for row in rivals if row["n_models"] == rows[0]["n_models"] > 1]
    if estimate.name == "cost":
        rivals = [row for row in rivals if row["method"] != PRETRAIN]
    reference = next((row[estimate.name] for row in rows if row["method"] == ORACLE), None)
    losses = [loss(row[estimate.name], estimate, reference) for row in rivals]
    return [
        row for row, its_loss in zip(rivals, losses, strict=True) if len(rivals) > 1 and its_loss == min(losses) < inf
    ]


def _as_text(printout: Printout) -> str:
    """A heading takes two lines, so that the table fits a terminal."""
    upper, _, lower = zip(*(heading.partition(" ") for heading in printout.headings), strict=True)
    headings = [f"{above}\n{below}" if below else f"\n{above}" for above, below in zip(upper, lower, strict=True)]
    lines = tabulate(_texts(printout, str, "{}"), headings, disable_numparse=True, colalign=printout.alignments)
    return f"{lines}\n\n{printout.caption}\n"


def _as_markdown(printout: Printout) -> str:
    texts = _texts(printout, markdown_text, "**{}**")
    lines = tabulate(texts, printout.headings, "pipe", disable_numparse=True, colalign=printout.alignments)
    return f"{lines}\n\n{markdown_text(printout.caption)}\n"


def _as_latex(printout: Printout) -> str:
    """tabulate's booktabs style would escape the bold, so the raw one gets booktabs' rules."""
    texts = _texts(printout, latex_text, r"\textbf{{{}}}")
    lines = tabulate(texts, printout.headings, "latex_raw", disable_numparse=True, colalign=printout.alignments)
    for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
        lines = lines.replace(r"\hline", rule, 1)
    notes = [_FOR_THE_PREAMBLE, *latex_text(printout.caption).splitlines()]
    return "".join(f"% {note}\n" for note in notes) + f"{lines}\n"


def _texts(printout: Printout, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    return [
        [bold.format(escape(cell.text)) if cell.is_best else escape(cell.text) for cell in row] for row in printout.rows
    ]


_FORMATS = {"table": _as_text, "markdown": _as_markdown, "latex": _as_latex}
