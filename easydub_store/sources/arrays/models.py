"""Which model each row of each entry is, from the ids in it and the name of its file or key."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from easydub_store._base.errors import FileError
from easydub_store._base.wording import some
from easydub_store.sources.arrays import vocabulary
from easydub_store.sources.arrays.context import Context, Label, Portion
from easydub_store.sources.arrays.entries import Entry
from easydub_store.sources.arrays.labelled import ALL_ONE_METHOD
from easydub_store.sources.arrays.names import Name
from easydub_store.sources.arrays.vocabulary import MODELS, OTHER_MODELS, OTHER_TIMES, SETTINGS, STEPS

Found = dict[Entry, list[Portion]]
Prefix = Callable[[Name], Label]

TAKE_ONE_OR_ALL = f"Choose with `key=`: a name, or a pattern. {ALL_ONE_METHOD}"
_BEFORE_AN_ID = {"", *MODELS, *vocabulary.QUANTITIES, *vocabulary.COVERS}
_SAMPLES_COMPARED = 1000
_FEWEST_STEPS = 10


def with_models(found: Found, context: Context) -> list[Portion]:
    """Entries are parts of one table if no model has the same samples in two of them. If not, names part them."""
    takes_all = context.takes_all
    portions = [portion for own in found.values() for portion in own]
    if not takes_all:
        _check_one_method(found)
    has_ids = all(portion.models for portion in portions)
    may_be_one_model = (
        len(found) > 1 and all(portion.ids is not None for portion in portions) and not _names_models(found)
    )
    if (has_ids or may_be_one_model) and not _collide(joined := _labelled(found, lambda name: ())):
        return joined
    if not takes_all:
        _check_alike(found)
    identity = _identity(found, takes_all)
    labelled = _labelled(found, identity)
    is_sharded = not has_ids or takes_all or all("shard" in dict(entry.name.parts) for entry in found)
    if _collide(labelled) and is_sharded:
        labelled = _labelled(found, lambda name: (*identity(name), "part", *(value for _, value in name.parts)))
    if _collide(labelled):
        if not takes_all:
            _check_columns(found, lambda title: title not in ("split", "epoch") and vocabulary.kind_of(title) != "m")
            return labelled  # two equal copies are harmless, and two that differ are refused when they are placed
        labelled = [
            portion._replace(models=tuple((portion.source, *label) for label in portion.labels)) for portion in labelled
        ]
    if not context.axes:
        _check_independent(found)
    return labelled


def _labelled(found: Found, prefix: Prefix) -> list[Portion]:
    """A model that is alone in its file has the file's number for its id."""
    is_one_each = all(len({label for p in own for label in p.labels}) == 1 for own in found.values())
    labelled = []
    for entry, own in found.items():
        start = prefix(entry.name)
        for portion in own:
            labels = (start,) if start and is_one_each else tuple((*start, *label) for label in portion.labels)
            source, has_own_ids = (
                str(entry) if len(found) > 1 else "",
                bool(portion.models and isinstance(portion.models[0][0], int)),
            )
            labelled.append(portion._replace(models=labels, source=source, has_own_ids=has_own_ids))
    return labelled


def _collide(portions: list[Portion]) -> bool:
    """A few samples may be in two parts, since a distributed sampler pads the last."""
    first: dict[tuple[int | None, Label, str], Portion] = {}
    for portion in portions:
        for label in portion.labels:
            other = first.setdefault((portion.epoch, label, portion.cover), portion)
            if other is portion:
                continue
            if portion.ids is None or other.ids is None or np.isin(portion.ids, other.ids).mean() > 0.5:
                return True
    return False


def _side_by_side(found: Found) -> list[list[Entry]]:
    """The entries of each split and epoch."""
    groups: dict[Any, list[Entry]] = defaultdict(list)
    for entry, own in found.items():
        groups[entry.name.cover or own[0].cover, own[0].epoch].append(entry)
    return list(groups.values())


def _varying(found: Found) -> list[tuple[int, str]]:
    """The fields that differ between entries of one split and epoch, by position and word."""
    fields = set()
    for group in _side_by_side(found):
        for k, (word, value) in enumerate(group[0].name.fields):
            if any([own for _, own in entry.name.fields[k : k + 1]] != [value] for entry in group):
                fields.add((k, word))
    return sorted(fields)


def _names_models(found: Found) -> bool:
    return any(word in MODELS for _, word in _varying(found))


def _check_columns(found: Found, is_suspect: Callable[[str], bool]) -> None:
    for title in dict.fromkeys(title for entry in found for title in entry.name.columns if is_suspect(title)):
        values = list(dict.fromkeys(entry.name.columns.get(title, "none") for entry in found))
        if len(values) > 1:
            raise FileError(
                f"has folders for {title}={some(values)}", f"Choose one, as in `key='{title}={values[0]}'`."
            )


def _check_one_method(found: Found) -> None:
    _check_columns(found, SETTINGS.__contains__)
    if settings := [word for _, word in _varying(found) if word in SETTINGS]:
        raise FileError(f"has {some(found, 4)}, which differ in {settings[0]}", TAKE_ONE_OR_ALL)
    if len({frozenset(OTHER_MODELS.intersection(entry.name.words)) for entry in found}) > 1:
        raise _unlike(found)
    for k, word in _varying(found):
        numbers = [_number_at(entry.name, k) or 0 for entry in found]
        if word in ("checkpoint", "ckpt") and math.gcd(*numbers) >= _FEWEST_STEPS:  # saved every so many steps
            raise FileError(f"has {some(found, 4)}, whose numbers may be steps, not models", TAKE_ONE_OR_ALL)


def _check_alike(found: Found) -> None:
    """One ensemble's names differ only in their numbers, unless each file is one model with a name of its own."""
    for group in _side_by_side(found):
        if any(entry.keys and isinstance(value, str) for entry in group[1:] for _, value in entry.own_name.fields):
            raise _unlike(group)
        if len({entry.name.pattern for entry in group}) == 1:
            continue
        words = Counter(tuple(entry.name.words) for entry in group)
        is_one_each = all(len(portion.values) == 1 for entry in group for portion in found[entry])
        is_named_freely = all(own and OTHER_TIMES.isdisjoint(own) for own in words) and max(words.values()) == 1
        if not (is_one_each and is_named_freely and len({entry.file for entry in group}) == len(group)):
            raise _unlike(group)


def _unlike(entries: Iterable[Entry]) -> FileError:
    kinds = list({entry.name.pattern: entry for entry in reversed(list(entries))}.values())[::-1]
    return FileError(f"has {some(kinds if kinds[1:] else entries)}, which could each be the values", TAKE_ONE_OR_ALL)


def _identity(found: Found, takes_all: bool) -> Prefix:
    """The one number that tells the entries apart, where there is one; or else all that is in their names."""
    groups = _side_by_side(found)
    if any(len({entry.name.pattern for entry in group}) > 1 for group in groups):
        return lambda name: (*name.words, "of", *(value for _, value in name.fields))
    varying, fields = _varying(found), next(iter(found)).name.fields
    candidates = varying or [(k, word) for k, (word, _) in enumerate(fields) if word in _BEFORE_AN_ID]
    for k, word in sorted(candidates, key=lambda field: (field[1] not in ("id", "model"), field[1] not in MODELS)):
        is_number = word not in STEPS and all(_number_at(entry.name, k) is not None for entry in found)
        if is_number and all(_tells_apart(group, k) for group in groups):
            return partial(_field_at, position=k)
    is_count = all(word in _BEFORE_AN_ID for _, word in varying) and not any(
        "." in str(value) for entry in found for k, _ in varying for _, value in entry.name.fields[k : k + 1]
    )
    if not is_count and not takes_all:
        raise FileError(f"has {some(found, 4)}, whose numbers may be settings or steps, not models", TAKE_ONE_OR_ALL)
    return lambda name: ("of", *(value for _, value in name.fields)) if varying else ()


def _field_at(name: Name, position: int) -> Label:
    return (name.fields[position][1],)


def _number_at(name: Name, position: int) -> int | None:
    value = name.fields[position][1] if position < len(name.fields) else None
    return value if isinstance(value, int) else None


def _tells_apart(group: list[Entry], position: int) -> bool:
    return len({entry.name.fields[position] for entry in group}) == len({tuple(entry.name.fields) for entry in group})


def _check_independent(found: Found) -> None:
    """Augmentations of one model are far closer to each other than two models are."""
    for group in _side_by_side(found):
        firsts = [found[entry][0] for entry in group[:8] if not entry.name.parts]
        arrays = [
            p.values[:2, :_SAMPLES_COMPARED] for p in firsts if len(p.values) > 1 and p.ids is None and not p.models
        ]
        if len(arrays) < 2 or len({array.shape for array in arrays}) > 1 or arrays[0].shape[1] < 100:
            continue
        rows = np.nan_to_num(np.stack(arrays).astype(np.float64)).clip(-100, 100)
        within, between = np.abs(rows[:, 0] - rows[:, 1]).mean(), np.abs(rows[1:, 0] - rows[:-1, 1]).mean()
        if 0 < within < 0.7 * between:
            raise FileError(
                f"has rows in {group[0]} that are far closer to each other than to those of {group[1]}",
                "If they are augmentations, give `axes='augmentation,sample'`, which takes the first. "
                "If they are models, give `axes='model,sample'`.",
            )
