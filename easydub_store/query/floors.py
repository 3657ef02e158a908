"""The floor of each row of a summary: simulated, or measured on disjoint oracles."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from easydub_store._base.arrays import Doubles
from easydub_store._base.errors import StoreError
from easydub_store.metrics import floor
from easydub_store.metrics.floor import Floor
from easydub_store.query.engine.questions import Cell, Gather, answer
from easydub_store.query.engine.sheet import Sheet
from easydub_store.query.engine.tasks import Job
from easydub_store.query.engine.units import SEQUENCE, Group
from easydub_store.query.pairs import Pair, all_oracles
from easydub_store.query.request import Request
from easydub_store.storage.catalog import Catalog

_MOST_POOLED = 2**19  # of a row's units
_MOST_DEALT = 2**22  # samples of all deals together, but for the first
_SMALL_GROUP = 100  # how few units to allow for, since the groups' sizes are not known before they are scored


def normal(sheet: Sheet, job: int, split: str, sizes: tuple[int, int], variant: str, group: Group = None) -> Floor:
    """For the units that the sheet has there, at `sizes` models and oracles."""
    lengths = sheet.unit_lengths(job, split, group)
    if sheet.units.per == SEQUENCE:
        return floor.normal_floor_of_means(*sizes, variant, tuple(sorted(lengths.items())))
    return floor.normal_floor(*sizes, variant, lengths.total())


def oracle_job(catalog: Catalog, pair: Pair, split: str, request: Request) -> Job:
    oracles = all_oracles(catalog, pair.forget_set, request)
    n_models, n_oracles = pair.sizes
    if n_models + n_oracles > oracles.size:
        fewer = f"`n_models={max(1, oracles.size // 2)}`"
        if not request.matches_oracles_to_models and n_models < oracles.size:
            fewer = f"`n_oracles={oracles.size - n_models}`"
        raise StoreError(
            f"`floor='oracles'` needs {n_models} + {n_oracles} disjoint oracles, but forget set {pair.forget_set} has "
            f"{oracles.size}. Use `floor='normal'`, or {fewer}."
        )
    n_deals = _n_deals(catalog, catalog.n_in(split, pair.forget_set), request)
    measure = partial(floor.disjoint_oracle_scores, n_models=n_models, variant=request.variant, n_deals=n_deals)
    return Job((oracles.lowest(n_models + n_oracles),), pair.forget_set, (split,), measure, n_deals)


def measured(sheet: Sheet, splits: Mapping[int, str]) -> dict[Cell, Floor]:
    """Of each group, from the oracle jobs that have those numbers."""
    questions = []
    for job, split in splits.items():
        for group in sheet.groups(job, split):
            count, deals = sheet.unit_lengths(job, split, group).total(), range(sheet.jobs[job].n_values)
            questions.append(
                Gather(Cell(job, split, group), deals, min(count, _MOST_POOLED), partial(_of_deals, count))
            )
    return dict(zip((question.cell for question in questions), answer(sheet.keeper, questions), strict=True))


def _n_deals(catalog: Catalog, n_samples: int, request: Request) -> int:
    n_units = n_samples
    if request.per == SEQUENCE:
        n_units = max(1, n_samples * (len(catalog.samples.offsets) - 1) // catalog.dataset.n_samples)
    if request.by is not None:
        n_units = min(n_units, _SMALL_GROUP)
    return min(floor.deals_needed(n_units), max(1, _MOST_DEALT // n_samples))


def _of_deals(n_units: int, deals: Doubles) -> Floor:
    return floor.floor_of(np.sort(deals, axis=None), n_units)
