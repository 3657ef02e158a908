"""Whether two methods' KLOM differ by more than chance. Models are permuted, since samples are not independent."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arguments import check_choice, check_count
from easydub_store._base.arrays import Doubles, Floats, Ints
from easydub_store._base.errors import StoreError
from easydub_store._base.notices import warn
from easydub_store.metrics.klom import VARIANTS, score_samples, warn_of_flagged
from easydub_store.query.engine import summary
from easydub_store.query.engine.runner import run_jobs
from easydub_store.query.engine.sheet import Sheet
from easydub_store.query.engine.tasks import Job
from easydub_store.query.selection import Counts, Side, all_oracles, lowest, pair_up
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, EnsembleKey

SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("method_a", "method_b")),
        *((name, pa.int32()) for name in ("forget_set", "epoch_a", "epoch_b")),
        ("split", pa.string()),
        *((name, pa.int64()) for name in ("n_models", "n_oracles")),
        ("statistic", pa.string()),
        *((name, pa.float64()) for name in ("a", "b", "difference", "p_value")),
        ("permutations", pa.int64()),
        ("paired", pa.bool_()),
        ("variant", pa.string()),
        ("version", pa.int64()),
    ]
)
STATISTICS = ("p95", "mean")


class Test(NamedTuple):
    permutations: int = 999
    seed: int = 0
    paired: bool = False
    statistic: str = "p95"
    variant: str = "easydub"


def compare(
    catalog: Catalog,
    a: EnsembleKey,
    b: EnsembleKey,
    forget_set: int,
    splits: tuple[str, ...],
    counts: Counts,
    test: Test,
    scheduler: Any,
) -> pa.Table:
    check_count("permutations", test.permutations)
    check_count("seed", test.seed, least=0)
    check_choice("statistic", test.statistic, STATISTICS)
    check_choice("variant", test.variant, VARIANTS)
    if a.method == ORACLE or a == b:
        raise StoreError(f"Cannot compare {a} with {b}. Give two different ensembles, and `oracle` only as the second.")
    splits = tuple(split for split in splits if split in catalog.splits(a) and split in catalog.splits(b))
    if not splits:
        raise StoreError(f"{a} and {b} share none of the splits asked for.")
    if b.method == ORACLE and test.paired:
        raise StoreError("The oracles are trained afresh, so no model pairs with one. Leave out `paired=True`.")
    sides: tuple[Side, ...]
    if b.method == ORACLE:
        sides = pair_up(catalog, [(a, forget_set)], counts)[0][:2]
    else:
        sides = _equal_sides(catalog, a, b, forget_set, counts, test)
    return permutation_rows(catalog, sides, forget_set, splits, test, scheduler)


def permutation_rows(
    catalog: Catalog,
    sides: tuple[Side, ...],
    forget_set: int,
    splits: tuple[str, ...],
    test: Test,
    scheduler: Any = None,
) -> pa.Table:
    """With three sides, two methods and their oracles. With two, whether the first can be told from the second."""
    n_rows = (len(sides) - 1) * (test.permutations + 1)
    sheet = run_jobs(catalog, [Job(sides, forget_set, splits, partial(_measure, test), n_rows + 1)], scheduler)
    rows = []
    for split in splits:
        warn_of_flagged(int(sum(piece.sum() for piece in sheet.pieces(0, split, n_rows))))
        summaries = [_summarise(sheet, split, row, test) for row in range(n_rows)]
        scores = np.reshape(summaries, (test.permutations + 1, -1))
        if len(sides) == 3:
            (a, b), extremes = scores[0], np.abs(scores[:, 0] - scores[:, 1])
        else:
            a, b, extremes = scores[0, 0], scores[1:, 0].mean(), scores[:, 0]
        first, second = sides[0].key, sides[1].key
        values = (
            *(first.method, second.method, forget_set, first.epoch, second.epoch, split),
            *(len(sides[0].model_ids), len(sides[-1].model_ids), test.statistic),
            *(a, b, a - b, (extremes >= extremes[0] - 1e-12).mean()),
            *(test.permutations, test.paired, test.variant, catalog.version),
        )
        rows.append(dict(zip(SCHEMA.names, values, strict=True)))
    if len(sides[0].model_ids) < 4:
        warn("With so few models the test has little power: a large p-value says nothing.")
    return arrow.from_rows(rows, SCHEMA)


def _equal_sides(
    catalog: Catalog, a: EnsembleKey, b: EnsembleKey, forget_set: int, counts: Counts, test: Test
) -> tuple[Side, ...]:
    """Scores at different model counts are not comparable, so both methods get the same."""
    ids = [catalog.model_ids(a), catalog.model_ids(b)]
    if test.paired:
        ids = [np.intersect1d(ids[0], ids[1])] * 2
        if not len(ids[0]):
            raise StoreError(f"`paired=True` matches models by id, but {a} and {b} share none.")
    n_models = counts.n_models or min(*map(len, ids), len(all_oracles(catalog, forget_set, counts.origin).model_ids))
    methods = [lowest(Side(key, held), n_models, "`n_models=`") for key, held in zip((a, b), ids, strict=True)]
    return (*methods, pair_up(catalog, [(a, forget_set)], Counts(n_models, counts.n_oracles, counts.origin))[0].oracle)


@lru_cache(maxsize=4)
def _deals(n_first: int, n_second: int, test: Test) -> Ints:
    """(deal, model): the pooled models as they are, then in a new order for each permutation."""
    rng = np.random.default_rng(test.seed)
    deals = np.tile(np.arange(n_first + n_second), (test.permutations + 1, 1))
    if not test.paired:
        deals[1:] = rng.permuted(deals[1:], axis=1)
        return deals
    swaps = n_first * rng.integers(2, size=(test.permutations, n_first))
    deals[1:] += np.hstack([swaps, -swaps])
    return deals


def _measure(test: Test, first: Floats, second: Floats, oracle: Floats | None = None) -> Doubles:
    """The scores of each deal, and last, which samples are flagged in the true one."""
    pool, rows, flagged = np.concatenate([first, second]), [], np.zeros(first.shape[1], bool)
    for number, deal in enumerate(_deals(len(first), len(second), test)):
        groups = deal[: len(first)], deal[len(first) :]
        if oracle is None:
            scored = [score_samples(pool, pool, test.variant, unlearned_rows=groups[0], oracle_rows=groups[1])]
        else:
            scored = [score_samples(pool, oracle, test.variant, unlearned_rows=group) for group in groups]
        for scores in scored:
            rows.append(scores.klom)
            flagged |= scores.flagged if number == 0 else False
    return np.array([*rows, flagged])


def _summarise(sheet: Sheet, split: str, row: int, test: Test) -> float:
    pieces, count = partial(sheet.pieces, 0, split, row), sheet.length(0, split)
    return summary.mean(pieces, count) if test.statistic == "mean" else summary.percentiles(pieces, count, [95])[0]
