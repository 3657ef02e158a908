"""Arrays without ids that are each a run of the samples: batch_0, batch_1 and so on."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from easydub_store._base.errors import FileError
from easydub_store._base.wording import some
from easydub_store.sources.arrays.context import Context
from easydub_store.sources.arrays.entries import Entry
from easydub_store.sources.arrays.labelled import Axis, Labelled
from easydub_store.sources.arrays.shapes import Clues, Reading, fitting

_INTERLEAVED = {"rank", "gpu", "worker"}


def with_batches_joined(entries: list[Entry], context: Context) -> list[Entry]:
    """`entries` hold arrays. Parts that each fit a split are models, unless together they fit one too."""
    groups: dict[Any, list[Entry]] = defaultdict(list)
    for entry in entries:
        name = entry.name
        is_bare = all(axis.numbers is None for axis in entry.value.axes)
        alike = (name.cover, name.quantity, name.epoch, tuple(name.fields), tuple(name.words))
        groups[alike if is_bare and name.parts else entry].append(entry)
    return [entry for group in groups.values() for entry in (_joined(group, context) if group[1:] else group)]


def _joined(parts: list[Entry], context: Context) -> list[Entry]:
    name, shapes = parts[0].name, [part.value.values.shape for part in parts]
    clues = Clues(name.cover, name.quantity)
    if not (together := _along_samples(shapes, context, clues)):
        return parts
    axis, whole = together
    alone = [_readings(shape, context, clues) for shape in shapes]
    words = {word for word, _ in name.parts}
    if all(alone) and "batch" not in words:
        said = name.cover or "+".join(context.splits)
        if any(reading.cover == said for reading in alone[0]) or all(r.axes.index("s") != axis for r in alone[0]):
            return parts
        if whole.cover != said:
            raise FileError(
                f"has {some(parts, 3)}, which could each be {alone[0][0]}, or together be {whole}",
                "Say which split each holds, with `split=`. If they are runs of samples, call them batch_0, batch_1, …",
            )
    if words & (_INTERLEAVED | {"hash"}):
        raise FileError(
            f"has {some(parts, 3)}, which each hold some of the samples and do not say which",
            "Save sample_ids with each, as in np.savez(path, margins=margins, sample_ids=ids).",
        )
    joined = parts[0].under(None, Labelled.bare(np.concatenate([part.value.values for part in parts], axis)))
    return [joined]


def _along_samples(shapes: list[tuple[int, ...]], context: Context, clues: Clues) -> tuple[int, Reading] | None:
    """The axis along which the parts add up to a split, the last one first."""
    for axis in reversed(range(len(shapes[0]))):
        with suppress(IndexError):
            if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1:
                total = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
                readings = [reading for reading in _readings(total, context, clues) if reading.axes[axis] == "s"]
                if readings:
                    return axis, readings[0]
    return None


def _readings(shape: tuple[int, ...], context: Context, clues: Clues) -> list[Reading]:
    return fitting(shape, [Axis()] * len(shape), context, clues)
