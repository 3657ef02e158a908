"""Whether two methods differ by more than chance. Models are permuted, since samples are not independent."""

from dataclasses import replace
from functools import partial
from math import comb
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arguments import as_list, check_choice, check_count
from easydub_store._base.arrays import Doubles, Floats
from easydub_store._base.messages import StoreError, hint, warn
from easydub_store.metrics.klom import score_groups, warn_of_flagged
from easydub_store.metrics.verdicts import p_retrained, permutations
from easydub_store.query.batches import schema_of
from easydub_store.query.engine.results import run_jobs
from easydub_store.query.engine.tasks import Job
from easydub_store.query.pairs import Pair, advise_on_counts, all_oracles, all_pretrain, pair_up
from easydub_store.query.request import Request
from easydub_store.query.table.choose import choices_in
from easydub_store.query.table.columns import TableRequest
from easydub_store.query.table.excerpts import Excerpts
from easydub_store.query.table.judge import thinned
from easydub_store.query.table.leaderboard import leaderboards_of
from easydub_store.query.table.ranking import Leaderboard, over_sets, overall
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN
from easydub_store.storage.selection import Side, one_method

_COMPARED = ("method_a", "method_b", "forget_set", "epoch_a", "epoch_b", "split", "n_models", "n_oracles")
_TESTED = ("statistic", "a", "b", "difference", "p_value", "permutations", "paired")
_SCHEMA = schema_of(*_COMPARED, *_TESTED, "variant", "version", "p_retrained")
STATISTICS = ("p95", "mean")

_FEWEST_ORDERS = 40  # of the models, for a two-sided p-value to reach 0.05
_FEWEST_FOR_A_MEAN, _SCORES_FOR_A_MEAN = 20, 2**20  # permutations, and samples in all of them together


class PermutationTest(NamedTuple):
    permutations: int = 999
    seed: int = 0
    paired: bool = False
    statistic: str = "p95"


class Contender(NamedTuple):
    """A method or a family, as the user gave it."""

    name: str
    epoch: int | None = None


ResultRow = dict[str, Any]


def compare(catalog: Catalog, a: Contender, b: Contender, test: PermutationTest, request: Request) -> pa.Table:
    """Give a row for each forget set and split, and last, one for the figure that would rank the two in a table."""
    check_count("permutations", test.permutations)
    check_count("seed", test.seed, least=0)
    check_choice("statistic", test.statistic, STATISTICS)
    as_table = TableRequest.like(request)
    both = list(zip(_pairs(catalog, a, as_table), _pairs(catalog, b, as_table), strict=True))
    first, second = (pair.key for pair in both[0])
    if first.method == ORACLE or first == second:
        raise StoreError(
            f"Cannot compare {first} with {second}. Give two different ensembles, and `oracle` only as the second."
        )
    both = [_paired(*on_set) for on_set in both] if test.paired else both
    records = []
    for ours, theirs in both:
        sides = _sides(catalog, ours, theirs, request)
        splits = _splits(catalog, ours, theirs, request)
        on_set = replace(request, forget_sets=(ours.forget_set,), splits=splits)
        records += permutation_rows(catalog, sides, test, on_set)
    has_every_split = len(records) == len(both) * len(request.splits_in(catalog))
    has_last_row = has_every_split and (len(both) > 1 or not request.splits)
    is_against_oracles = second.method == ORACLE
    if has_last_row or is_against_oracles:
        boards = _leaderboards(catalog, both, as_table)
        p_values = {board.forget_set: board.methods[0].p_retrained for board in boards if is_against_oracles}
        records = [record | {"p_retrained": p_values.get(record["forget_set"])} for record in records]
        if has_last_row:
            records.append(records[0] | _of_ranking(boards, both, test))
    return arrow.from_rows(records, _SCHEMA)


def _pairs(catalog: Catalog, named: Contender, request: TableRequest) -> list[Pair]:
    """Find a method's models on each forget set. A family means its chosen setting, on the models that report it."""
    numbers = request.forget_sets_in(catalog)
    request = replace(request, methods=(named.name,), epochs=tuple(as_list(named.epoch)), overall=True)
    if len(request.methods_in(catalog)) > 1 and len(choices := choices_in(catalog, request)) == 1:
        [(_, pairs, sentence)] = choices
        for number in numbers:
            catalog.find(pairs[0].key.method, number, pairs[0].key.epoch)  # says which set it lacks
        if sentence:
            hint(sentence)
        return sorted(pairs, key=lambda pair: pair.forget_set)
    keys = [(catalog.find(one_method(catalog, named.name), number, named.epoch), number) for number in numbers]
    return pair_up(catalog, keys, replace(request, n_models=None) if named.name == ORACLE else request)


def _splits(catalog: Catalog, a: Pair, b: Pair, request: Request) -> tuple[str, ...]:
    held = set(catalog.splits(a.unlearned.key)).intersection(catalog.splits(b.unlearned.key))
    if not (splits := tuple(split for split in request.splits_in(catalog) if split in held)):
        raise StoreError(f"{a.key} and {b.key} share none of the splits asked for.")
    return splits


def _sides(catalog: Catalog, a: Pair, b: Pair, request: Request) -> tuple[Side, ...]:
    """Return the methods and then the oracles. Raw KLOM compares only at equal counts, so the methods get the same."""
    methods = [pair.unlearned for pair in (a, b) if pair.key.method != ORACLE]
    oracles = all_oracles(catalog, a.forget_set, request)
    n_models, n_oracles = request.counts(min(methods, key=lambda side: side.size), oracles)
    sides = (*(side.lowest(n_models) for side in methods), oracles.lowest(n_oracles))
    advise_on_counts(catalog, [Pair(sides[0], sides[-1], a.forget_set)], request)
    return sides


def _paired(a: Pair, b: Pair) -> tuple[Pair, Pair]:
    """Keep the models whose ids both have."""
    if b.key.method == ORACLE:
        raise StoreError("The oracles are trained afresh, so no model pairs with one. Leave out `paired=True`.")
    if not len(shared := np.intersect1d(a.unlearned.model_ids, b.unlearned.model_ids)):
        raise StoreError(f"`paired=True` matches models by id, but {a.key} and {b.key} share none.")
    return a._replace(unlearned=Side(a.unlearned.key, shared)), b._replace(unlearned=Side(b.unlearned.key, shared))


def _leaderboards(catalog: Catalog, both: list[tuple[Pair, Pair]], request: TableRequest) -> list[Leaderboard]:
    """Score the two methods as a table would, in which pretrain uses all its models."""
    pretrain = all_pretrain(catalog)
    pairs = [
        pair._replace(unlearned=pretrain) if pretrain and pair.key.method == PRETRAIN else pair
        for on_set in both
        for pair in on_set
        if pair.key.method != ORACLE
    ]
    boards = leaderboards_of(catalog, pairs, replace(request, columns=request.ranking(catalog).name))
    for board in boards:
        for row in board.rows:
            if row.is_set_last:
                warn(f"A table would set {row.key} last, whatever it scores: {row.warnings}.")
    return boards


def _of_ranking(boards: list[Leaderboard], both: list[tuple[Pair, Pair]], test: PermutationTest) -> ResultRow:
    """Test the mean over the forget sets as a table tests a tie, or against the oracles, give `p_retrained`."""
    rows = {row.key: row for board in boards for row in board.rows}
    a, b = (over_sets(pairs[0].key, [rows[pair.key] for pair in pairs], []) for pairs in zip(*both, strict=True))
    board = overall(boards) if len(boards) > 1 else boards[0]
    by = board.ranking
    paired = test.paired and PRETRAIN not in (a.key.method, b.key.method)  # which uses all its models
    record: ResultRow = dict.fromkeys(["a", "b", "difference", "p_value", "permutations"])
    record |= {"forget_set": board.forget_set, "split": by.split, "statistic": by.figure, "paired": paired}
    record |= {"n_models": a.n_models, "n_oracles": a.n_oracles}
    if by.name in a.figures and by.name in b.figures:
        ours, theirs = a.figures[by.name].value, b.figures[by.name].value
        record |= {"a": ours, "b": theirs, "difference": ours - theirs, "p_value": board.p_of_gap(a, b, paired)}
    if b.key.method == ORACLE:
        record |= {"p_value": a.p_retrained, "p_retrained": a.p_retrained}
    return record


def permutation_rows(
    catalog: Catalog, sides: tuple[Side, ...], test: PermutationTest, request: Request
) -> list[ResultRow]:
    """Test two methods against their oracles or, given two sides, whether the first can be told from the second.

    KLOM cannot answer the latter, since it rewards models that vary too little, so the models themselves are tested.
    """
    [forget_set] = request.forget_sets_in(catalog)
    splits = request.splits_in(catalog)
    jobs = [_permutation_job(catalog, sides, forget_set, split, test, request.variant) for split in splits]
    results = run_jobs(catalog, jobs, request.scheduler, request.per)
    first, second = sides[0].key, sides[1].key
    common = test._asdict() | {"forget_set": forget_set, "variant": request.variant, "version": catalog.version}
    common |= {"method_a": first.method, "method_b": second.method, "epoch_a": first.epoch, "epoch_b": second.epoch}
    common |= {"n_models": sides[0].size, "n_oracles": sides[-1].size}
    p_values = _p_retrained_by_split(catalog, sides, test, request) if len(sides) == 2 else {}
    rows = []
    summaries = {split: results.summary(job, split) for job, split in enumerate(splits)}
    for split, summary in summaries.items():
        figures = summary.percentiles if test.statistic == "p95" else summary.means[:-1]
        scores = figures.reshape(-1, len(sides) - 1)  # (permutation, method)
        if p_values:
            a = scores[0, 0]
            b = scores[1:, 0].mean()
            p_value = p_values[split]
        else:
            gaps = np.abs(scores[:, 0] - scores[:, 1])
            a, b = scores[0]
            p_value = (gaps >= gaps[0] - 1e-12).mean()
        rows.append(common | {"split": split, "a": a, "b": b, "difference": a - b, "p_value": p_value})
    warn_of_flagged(sum(int(summary.n_nonzero[-1]) for summary in summaries.values()), request.per)
    if comb(sides[0].size + sides[1].size, sides[0].size) < _FEWEST_ORDERS:
        warn("With so few models the test has little power: a large p-value says nothing.")
    return rows


def _permutation_job(
    catalog: Catalog, sides: tuple[Side, ...], forget_set: int, split: str, test: PermutationTest, variant: str
) -> Job:
    if len(sides) == 2:  # permuted scores then give only a mean, for which a large split needs few
        enough = max(_FEWEST_FOR_A_MEAN, _SCORES_FOR_A_MEAN // catalog.n_in(split, forget_set))
        test = test._replace(permutations=min(test.permutations, enough))
    n_rows = (len(sides) - 1) * (test.permutations + 1)
    n_ranked = n_rows if test.statistic == "p95" else 0
    return Job(sides, forget_set, (split,), partial(_measure, test, variant), n_rows + 1, n_ranked, (95,))


def _p_retrained_by_split(
    catalog: Catalog, sides: tuple[Side, ...], test: PermutationTest, request: Request
) -> dict[str, float]:
    [forget_set] = request.forget_sets_in(catalog)
    excerpts = Excerpts(catalog, request.per)
    models, oracles = (thinned(excerpts.of(side, forget_set)) for side in sides)
    _, p_values = p_retrained(list(models.values()), [oracles[split] for split in models], test.permutations, test.seed)
    return dict(zip(models, p_values, strict=True))


def _measure(
    test: PermutationTest, variant: str, first: Floats, second: Floats, oracle: Floats | None = None
) -> Doubles:
    """Return the scores of each permutation's groups, and last, which samples are flagged in the true one."""
    firsts = permutations(len(first), len(second), test.permutations, test.seed, test.paired)
    groups = firsts if oracle is None else np.stack([firsts, ~firsts], axis=1).reshape(2 * len(firsts), -1)
    scores = score_groups(np.concatenate([first, second]), oracle, variant, groups)
    return np.vstack([scores.klom, scores.flagged[: len(groups) // len(firsts)].any(axis=0)])
