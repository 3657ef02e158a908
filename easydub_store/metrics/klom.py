"""Per-sample KLOM between two ensembles of margins, each shaped (model, sample).

The published quirks are kept on purpose: edges are float32, and a sample's largest margin falls in no bin.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easydub_store._base.arguments import check_choice
from easydub_store._base.arrays import Doubles, Floats, Ints, as_float32, as_numbers, first_nan
from easydub_store._base.messages import StoreError, plural, warn
from easydub_store.metrics import klom_numpy

VARIANTS = ("easydub", "bench")

_LEAST_LOGS = 64  # that the kernel may read, however few the models

try:
    from easydub_store.metrics import _kernel

    KERNELS = (*_kernel.kernels(), "numpy")
except ImportError:
    KERNELS = ("numpy",)

HAS_C = len(KERNELS) > 1

_Twin = Callable[[Floats, Floats], Doubles]


class _Side(NamedTuple):
    margins: Floats
    rows: Ints  # the models that count


class SampleScores(NamedTuple):
    klom: Doubles
    flagged: NDArray[np.bool_]


def klom(*, unlearned: Any, oracle: Any, variant: str = "easydub") -> Doubles:
    """Compute each sample's KLOM. Lower is better, but a perfect method does not score 0.

    Args:
        unlearned, oracle: Margins shaped (model, sample), read as float32. Their model counts may differ.
        variant: "easydub" is KL(unlearned || oracle), as EasyDUB-code has it. "bench" is the papers' direction.

    Returns:
        One float64 for each sample.
    """
    check_choice("variant", variant, VARIANTS)
    scores = score_samples(*checked_ensembles(unlearned, oracle), variant)
    warn_of_flagged(int(scores.flagged.sum()))
    return scores.klom


def checked_ensembles(unlearned: Any, oracle: Any) -> tuple[Floats, Floats]:
    unlearned, oracle = _checked(unlearned, "unlearned"), _checked(oracle, "oracle")
    if unlearned.shape[1] != oracle.shape[1]:
        raise StoreError(
            f"unlearned has shape {unlearned.shape} and oracle {oracle.shape}, but both must be (model, sample) "
            "with the same samples. Transpose them, or select the same split on both sides."
        )
    return unlearned, oracle


def finite(margins: Floats) -> Floats:
    """Replace infinite margins by ±100, where KLOM cuts them off."""
    return margins if np.isfinite(margins).all() else np.nan_to_num(margins, posinf=100, neginf=-100)


def _checked(values: Any, name: str) -> Floats:
    array = as_numbers(values, name)
    if array.ndim != 2 or not len(array):
        raise StoreError(f"{name} has shape {array.shape}, but (model, sample) with at least one model is needed.")
    return as_float32(array)


def warn_of_flagged(count: int, unit: str = "sample") -> None:
    if count:
        warn(
            f"Flagged {plural(count, unit)}: a margin is at or past ±100, or one side has nothing counted because "
            "all of it ties for the largest margin. Such samples keep the published value, which can be far too low."
        )


def score_samples(
    unlearned: Floats,
    oracle: Floats,
    variant: str,
    *,
    unlearned_rows: Ints | None = None,
    oracle_rows: Ints | None = None,
    kernel: str = KERNELS[0],
) -> SampleScores:
    """Score float32 arrays, unchecked. The row indices choose models without copying them."""
    ours = _side(unlearned, unlearned_rows)
    everyone = np.ones((1, len(ours.rows)), bool)
    scores, flagged = _run(kernel, ours, _side(oracle, oracle_rows), everyone, variant)
    return SampleScores(scores[0], flagged[0])


def score_groups(
    unlearned: Floats, oracle: Floats | None, variant: str, members: NDArray[np.bool_], *, kernel: str = KERNELS[0]
) -> SampleScores:
    """Return (group, sample) for groups of the unlearned models, in much less time than a call for each.

    `members` is (group, model). With no `oracle`, each group is scored against the models that it leaves out.
    """
    reference = _side(unlearned[:0] if oracle is None else oracle)
    return _run(kernel, _side(unlearned), reference, np.ascontiguousarray(members), variant)


def measure(
    kernel: str, name: str, twin: _Twin, unlearned: Floats, oracle: Floats, rows: int | NDArray[np.bool_]
) -> Doubles:
    """Run a measure of csrc/measures.h, or its twin in NumPy, and return (row, sample).

    `rows` is the number of rows, or else a mask (row, model) of the models that each row is measured on.
    """
    members = np.ones((rows, len(unlearned)), bool) if isinstance(rows, int) else np.ascontiguousarray(rows)
    values = np.empty((len(members), unlearned.shape[1]))
    oracle = finite(oracle)
    unlearned = finite(unlearned)
    if kernel == "numpy":
        for block in klom_numpy.blocks(values.shape[1]):
            values[:, block] = twin(unlearned[:, block], oracle[:, block])
    else:
        _kernel.measure(kernel, name, _by_rows(unlearned), _by_rows(oracle), members, values)
    return values


def _run(kernel: str, unlearned: _Side, oracle: _Side, members: NDArray[np.bool_], variant: str) -> SampleScores:
    shape = len(members), unlearned.margins.shape[1]
    scores = np.empty(shape)
    flags = np.empty(shape, np.uint8)
    log_counts = _log_counts(max(len(unlearned.rows), len(oracle.rows), _LEAST_LOGS))
    run = klom_numpy.run if kernel == "numpy" else partial(_kernel.klom, kernel)
    run(*unlearned, *oracle, members, log_counts, variant == "bench", scores, flags)
    if flags.max(initial=0) >= klom_numpy.NAN:
        name, margins = ("unlearned", unlearned.margins) if first_nan(unlearned.margins) else ("oracle", oracle.margins)
        raise StoreError(
            f"{name} is NaN at (model, sample) = {first_nan(margins)}, which the published formula would score as a "
            "perfect 0. Drop or retrain that model."
        )
    return SampleScores(scores, flags != 0)


def _side(margins: Floats, rows: Ints | None = None) -> _Side:
    return _Side(_by_rows(margins), np.arange(len(margins)) if rows is None else np.ascontiguousarray(rows, np.int64))


def _by_rows(margins: Floats) -> Floats:
    """Return the margins with each model's samples side by side in memory, as the kernel needs."""
    return margins if margins.strides[1] == margins.itemsize and margins.flags.aligned else margins.copy(order="C")


@lru_cache(maxsize=16)
def _log_counts(largest: int) -> Doubles:
    """Return ln 0 … ln `largest`. A finite stand-in for ln 0 lets empty bins drop out without a branch."""
    return np.concatenate([[-1000.0], np.log(np.arange(1, largest + 1))])
