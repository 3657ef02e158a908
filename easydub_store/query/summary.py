"""The columns of a summary of KLOM, and those that a reader is shown. Text needs no Arrow, which is slow to import."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from easydub_store._base import display
from easydub_store.query.engine.units import SEQUENCE, Units

if TYPE_CHECKING:
    import pyarrow as pa

KLOM, FLAGGED = 0, 1  # the rows of a KLOM job

COLUMNS = {
    "method": "string",
    "forget_set": "int32",
    "epoch": "int32",
    "split": "string",
    **dict.fromkeys(["n_models", "n_oracles", "n_samples"], "int64"),
    **dict.fromkeys(["mean", "p50", "p95", "p99", "floor_p95", "floor_high"], "float64"),
    "n_flagged": "int64",
    "variant": "string",
    "version": "int64",
}
NAMES_TAKEN = (*COLUMNS, "per")

Row = dict[str, Any]


def group_name(by: str, taken: Iterable[str]) -> str:
    return f"by_{by}" if by in taken else by


def group_field(units: Units, taken: Iterable[str]) -> "list[pa.Field]":
    """The `by` column, if there is one, under a name that no other column has."""
    if units.by is None:
        return []
    return [units.catalog.samples.schema.field(units.by).with_name(group_name(units.by, taken))]


def as_table(rows: list[Row], units: Units) -> "pa.Table":
    import pyarrow as pa

    from easydub_store._base import arrow

    per = {"per": "string"} if units.per == SEQUENCE else {}
    return arrow.from_rows(rows, pa.schema([*(COLUMNS | per).items(), *group_field(units, NAMES_TAKEN)]))


def as_text(rows: list[Row]) -> str:
    headings = _headings(rows)
    return display.in_columns(list(headings.values()), [[row[name] for name in headings] for row in rows])


def for_reading(table: "pa.Table") -> "pa.Table":
    headings = _headings(table.to_pylist())
    return table.select(list(headings)).rename_columns(list(headings.values()))


def legend(row: Row) -> str:
    source = f"store version {row['version']}" if row["version"] else "a raw tree"
    averaged = ", averaged over each sequence," if "per" in row else ""
    return (
        f"\nKLOM ({row['variant']}){averaged} from {source}. Lower is better; a p95 under floor_high is within noise."
    )


def _headings(rows: list[Row]) -> dict[str, str]:
    """Of the few columns that a reader needs."""
    epochs = {(row["method"], row["forget_set"], row["epoch"]) for row in rows}
    shown = {
        "epoch": len(epochs) > len({key[:2] for key in epochs}),
        "n_oracles": any(row["n_models"] != row["n_oracles"] for row in rows),
        "n_flagged": any(row["n_flagged"] for row in rows),
        **dict.fromkeys(["p50", "p99", "variant", "version"], False),
    }
    names = [name for name in COLUMNS if shown.get(name, True)]
    after_split = names.index("split") + 1
    names[after_split:after_split] = [name for name in rows[0] if name not in NAMES_TAKEN]
    renamed = {"n_samples": "n_sequences"} if "per" in rows[0] else {}
    return {name: renamed.get(name, name) for name in names}
