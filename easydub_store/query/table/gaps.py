"""Tells the user why a table lacks a rank, or a figure that was asked for."""

from easydub_store._base.notices import hint, warn
from easydub_store._base.wording import some
from easydub_store.query.table.ranking import Row, is_chance
from easydub_store.query.table.request import TableRequest
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN


def explain_gaps(catalog: Catalog, rows: list[Row], request: TableRequest, fewest: int) -> None:
    """`fewest` is the `n_models` that would make the counts equal."""
    by = request.ranking(catalog)
    rivals = [row for row in rows if row.pair.key.method != ORACLE]
    counts = {(row.pair.forget_set, row.pair.unlearned.size) for row in rivals}
    if by.depends_on_counts and len(counts) > len(dict(counts)):
        equal = f"`n_models={fewest}` or " if fewest >= by.fewest_for_an_error else ""
        hint(
            "KLOM is ranked only among equal numbers of models. "
            f"{equal}`rank_by='average_gaussian_kl'` ranks those of 2 models or more together."
        )
    if single := [row.pair.key for row in rivals if is_chance(row, by)]:
        warn(
            f"One model's KLOM is mostly chance, so there is no rank for {some(single, 3)}. "
            "It takes 2 models for a rank, and 3 for a standard error."
        )
    if not any(by.name in row.values for row in rivals):
        warn(f"No row has {by.name}, so none is ranked. It needs {by.needs}. Name another figure with `rank_by=`.")
    methods = [row for row in rivals if row.pair.key.method != PRETRAIN] or rivals
    for estimate in request.named():
        if estimate.name != by.name and not any(estimate.name in row.values for row in methods):
            hint(f"No method has {estimate.name}. It needs {estimate.needs}.")
