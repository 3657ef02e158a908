"""An audit for a person: one block for each ensemble, with a row for each metric and a column for each split."""

from itertools import groupby
from typing import Any

import pyarrow as pa

from easydub_store._base import arrow, display
from easydub_store._base.messages import plural
from easydub_store.query.registry import AUDITED
from easydub_store.storage.keys import key_of

_BETTER = {name: better for entry in AUDITED for name, better in entry.figures.items()}
_LEGEND = "In brackets is what disjoint sets of oracles score: a perfect method's value, up to noise.\n"


def as_readable(table: pa.Table, name: str) -> str:
    """Write an audit in the format "table", "markdown" or "latex"."""
    escape = display.ESCAPES[name]
    blocks = []
    for key, group in groupby(table.to_pylist(), key_of):
        rows = list(group)
        title = f"{key}: {plural(rows[0]['n_models'], 'model')} against {plural(rows[0]['n_oracles'], 'oracle')}"
        blocks.append(f"{escape(display.cell(title))}\n\n{display.formatted(_by_metric(rows), name)}")
    return "\n".join([*blocks, _LEGEND])


def _by_metric(rows: list[dict[str, Any]]) -> pa.Table:
    lines = {metric: {"metric": metric, "better": better} for metric, better in _BETTER.items()}
    for row in rows:
        reference = "" if row["oracle_value"] is None else f" ({row['oracle_value']:z.3f})"
        lines[row["metric"]][row["split"]] = f"{row['value']:z.3f}{reference}"
    names = ["metric", *dict.fromkeys(row["split"] for row in rows), "better"]
    measured = {row["metric"] for row in rows}
    schema = pa.schema(dict.fromkeys(names, pa.string()))
    return arrow.from_rows([line for metric, line in lines.items() if metric in measured], schema)
