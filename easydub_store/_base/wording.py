"""Counts, sizes and lists of names, as messages give them."""

import re
from collections.abc import Iterable


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_size(n_bytes: int) -> str:
    names = {10**9: "GB", 10**6: "MB", 10**3: "kB", 1: "bytes"}
    unit = max(unit for unit in names if unit <= max(n_bytes, 1))
    return f"{round(n_bytes / unit, 1):,g} {names[unit]}"


def some(items: Iterable[object], limit: int = 8) -> str:
    """List the first few items, and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest if names else "none"


def itemised(heading: str, lines: Iterable[str], fix: str) -> str:
    return "\n".join([heading, *(f"  {line}" for line in lines), fix])


def id_ranges(ids: Iterable[int]) -> str:
    """List every id, with runs as "3 to 17"."""
    runs: list[list[int]] = []
    for number in sorted(ids):
        if not runs or number != runs[-1][-1] + 1:
            runs.append([])
        runs[-1].append(number)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def natural_order(text: str) -> list[str | int]:
    """Return a key that sorts id_9 before id_10."""
    return [int(piece) if k % 2 else piece for k, piece in enumerate(re.split(r"([0-9]{1,18})", text))]
