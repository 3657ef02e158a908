"""Ranks and ties. Rows compete on one forget set, and by KLOM only at equal model counts."""

from collections import defaultdict
from collections.abc import Hashable
from math import hypot, inf
from typing import Any, NamedTuple

from easydub_store.query.pairs import Pair
from easydub_store.query.table.columns import Estimate
from easydub_store.query.table.concerns import has_forfeited
from easydub_store.storage.keys import ORACLE
from easydub_store.storage.settings import split_name

_DIGITS = 9  # scores that agree this far differ only in the order of a sum


class Row(NamedTuple):
    pair: Pair
    values: dict[str, float]  # the estimates that its data allows, and their standard errors
    warnings: str = ""
    is_saturated: bool = False  # even a perfect method's p95 is near KLOM's ceiling
    rank: int | None = None
    tied_with_best: bool | None = None

    @property
    def forfeits(self) -> bool:
        return has_forfeited(self.warnings)

    def as_dict(self) -> dict[str, Any]:
        counts = {"n_models": self.pair.unlearned.size, "n_oracles": self.pair.oracle.size}
        verdict = {"rank": self.rank, "tied_with_best": self.tied_with_best, "warnings": self.warnings}
        return self.pair.key._asdict() | counts | verdict | self.values


def ranked(rows: list[Row], by: Estimate) -> list[Row]:
    """By forget set: the largest field of rivals first, each from its best down, and last the oracles."""
    result = []
    for number in sorted({row.pair.forget_set for row in rows}):
        on_set = [row for row in rows if row.pair.forget_set == number]
        oracles = [row for row in on_set if row.pair.key.method == ORACLE]
        fields: dict[Hashable, list[Row]] = defaultdict(list)
        for row in on_set:
            if row.pair.key.method != ORACLE:
                fields[row.pair.sizes if by.depends_on_counts else None].append(row)
        reference = oracles[0].values.get(by.name) if oracles else None
        for rivals in sorted(fields.values(), key=_prominence, reverse=True):
            is_alone = len(rivals) == 1 and len(fields) > 1
            result += rivals if is_alone else _by_family(_ranked_among(rivals, by, reference))
        result += oracles
    return result


def is_chance(row: Row, by: Estimate) -> bool:
    """A single model's KLOM takes a few values, and puts retraining first in only about half of all draws."""
    return by.depends_on_counts and row.pair.unlearned.size == 1


def loss(value: float | None, by: Estimate, reference: float | None) -> float:
    """Lower is better. `reference` is the oracles' value."""
    if value is None:
        return inf
    if by.better == "as the oracles":
        return inf if reference is None else round(abs(value - reference), _DIGITS)
    return round(value if by.better == "lower" else -value, _DIGITS)


def _by_family(rows: list[Row]) -> list[Row]:
    """A family's other settings follow its best."""
    groups: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        family, settings = split_name(row.pair.key.method)
        groups[family if settings else row.pair.key].append(row)
    return [row for group in groups.values() for row in group]


def _prominence(rivals: list[Row]) -> tuple[int, tuple[int, int]]:
    return sum(not row.forfeits for row in rivals), rivals[0].pair.sizes


def _ranked_among(rivals: list[Row], by: Estimate, reference: float | None) -> list[Row]:
    def standing(row: Row) -> tuple[bool, bool, float]:
        its_loss = loss(row.values.get(by.name), by, reference)
        return its_loss == inf, row.forfeits, its_loss

    rivals = sorted(rivals, key=standing)
    standings = [standing(row) for row in rivals]
    best, (_, _, least) = rivals[0], standings[0]
    result = []
    for row, place in zip(rivals, standings, strict=True):
        if place[2] == inf or best.forfeits or is_chance(row, by):  # a forfeit is ranked only behind a sound row
            result.append(row._replace(tied_with_best=False if row.forfeits else None))
            continue
        result.append(
            row._replace(rank=1 + standings.index(place), tied_with_best=_is_tied(row, best, place[2] - least, by))
        )
    return result


def _is_tied(row: Row, best: Row, gap: float, by: Estimate) -> bool | None:
    """None where too few models or oracles leave the noise unknown."""
    if row.forfeits or not gap:
        return not row.forfeits
    if by.error not in row.values or by.error not in best.values:
        return None
    error = hypot(row.values[by.error], best.values[by.error])
    if gap <= 2 * error:
        return True
    return None if by.is_unmeasured(error) or (row.is_saturated and by.depends_on_counts) else False
