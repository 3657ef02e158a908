"""A user's values in, checked ensembles out, with one line that says how they were read.

The input is listed as items, each wanted item becomes labelled arrays, their models get names that tell them apart, and
each epoch's arrays become an ensemble.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from easydub_store._base.limits import MAX_ID
from easydub_store._base.messages import FileError, StoreError, hint, logger, naming, plural, some, warn
from easydub_store.sources.checks import OrderCheck, checked_models
from easydub_store.sources.context import Context
from easydub_store.sources.ensemble import Ensemble, assemble
from easydub_store.sources.ids import (
    are_whole,
    is_permutation,
    is_range,
)
from easydub_store.sources.items import Coordinates, Item, chosen, items_in
from easydub_store.sources.labelled import (
    ALL_ONE_METHOD,
    BY_ID,
    EACH_EPOCH,
    Axis,
    Clues,
    Labelled,
    ModelName,
    Reading,
    UnfitError,
    as_array,
    label,
    readings,
)
from easydub_store.sources.names import MODELS, OTHER_MODELS, Name, counts_models, kind_of, may_be_setting
from easydub_store.sources.paths import name_of
from easydub_store.sources.table import Table
from easydub_store.sources.value_tables import label_table

Found = dict[Item, list[Labelled]]

_TAKE_ONE_OR_ALL = f"Choose with `key=`: a name, or a pattern. {ALL_ONE_METHOD}"
_INTERLEAVED = {"rank", "gpu", "worker", "hash"}  # parts that each have some samples from all over
_VALUES_GLANCED = 4096
_SAMPLES_COMPARED = 1000
_FEWEST_STEPS = 10


def read_and_tell(
    source: Any, context: Context, epochs: Sequence[int], n_models: int | None = None, insists: bool = False
) -> list[Ensemble]:
    """Reads the input, says how, and warns of a mix-up. In Python the line shows unasked if something was skipped."""
    ensembles, n_files = read_ensembles(source, context, epochs)
    tell = logger.warning if insists or context.skipped else hint
    tell(_summary(ensembles, n_files, context))
    for note in context.notes.values():
        logger.warning(note)
    check = OrderCheck(context, ensembles[0].held, n_models)
    if message := check.diagnosis(ensembles[0]):
        warn(f"{name_of(source)} {message}")
    return ensembles


def read_ensembles(source: Any, context: Context, epochs: Sequence[int] = ()) -> tuple[list[Ensemble], int]:
    """An ensemble for each epoch, and the number of files. `epochs` chooses some, or names the one that has none."""
    where = name_of(source)
    with naming(where):
        found, n_files = find_values(source, context)
        by_epoch: dict[int | None, list[Labelled]] = defaultdict(list)
        for array in _with_model_names(found, context):
            by_epoch[epochs[0] if array.epoch is None and len(epochs) == 1 else array.epoch].append(array)
        if absent := [epoch for epoch in epochs if epoch not in by_epoch]:
            raise FileError(f"has no epoch {some(absent)}", f"Its epochs are: {some(by_epoch, 20)}.")
        if wrong := [epoch for epoch in by_epoch if not 0 <= (epoch or 0) <= MAX_ID]:
            raise FileError(f"has epoch {wrong[0]}", "Count epochs from 0.")
        wanted = sorted(epochs or by_epoch, key=lambda epoch: -1 if epoch is None else epoch)
        by_epoch = {epoch: [_evaluated(array, context) for array in by_epoch[epoch]] for epoch in wanted}
        ensembles = [
            checked_models(assemble(by_epoch[epoch], epoch, context, where), context, where) for epoch in wanted
        ]
    has_ids = any(array.models and isinstance(array.models[0][0], int) for own in found.values() for array in own)
    if context.method and has_ids and ensembles[-1].model_ids is None:
        warn(
            f"{where} has model ids that repeat or are out of range, so models {some(ensembles[-1].names, 3)} get the "
            "next free ids, in that order. Mind that `compare(paired=True)` pairs models by id."
        )
    return ensembles, n_files


def _evaluated(array: Labelled, context: Context) -> Labelled:
    """Runs the language model that an array stands for. That may take hours, so all names are checked first."""
    if not (array.folder and context.evaluate_folder):
        return array
    return array._replace(values=context.evaluate_folder(array.folder)[None])


def _summary(ensembles: list[Ensemble], n_files: int, context: Context) -> str:
    last = ensembles[-1]
    counts = sorted({len(ensemble) for ensemble in ensembles})
    n_samples = sum(context.subsets.lengths[subset] for subset in last.held)
    models = f"{counts[0]:,} to {counts[-1]:,} models" if counts[1:] else plural(counts[0], "model")
    facts = [f"Read {models} × {plural(n_samples, 'sample')} of {'margins' if last.logits is None else 'logits'}"]
    if last.splits != context.subsets.splits:
        facts[0] += f" on {' and '.join(last.splits)}"
    if last.epoch is not None or ensembles[1:]:
        facts.append(f"at epoch{'s' if ensembles[1:] else ''} {some(ensemble.epoch for ensemble in ensembles)}")
    if n_files:
        facts.append(f"from {plural(n_files, 'file')}")
    if context.accuracy is not None:
        facts.append(f"with an accuracy of {context.accuracy:.2%}")
    skipped = f"; skipped {some(dict.fromkeys(context.skipped), 6)}" if context.skipped else ""
    return f"{', '.join(facts)}{skipped}."


def find_values(source: Any, context: Context) -> tuple[Found, int]:
    """The labelled arrays of each item that holds values, and the number of files that they came from."""
    coordinates = Coordinates(items_in(source, context))
    items = [item for item in coordinates.others if not _is_remark(item)]
    if not items:
        raise FileError(f"has no array in it, only {some(coordinates.others, 12)}", "Give margins or logits.")
    for item in items:
        item.name.forget_set = item.name.forget_set or coordinates.forget_set(item)
    items = [_with_array(item, context) for item in chosen(items, context)]
    groups: dict[Any, list[Item]] = defaultdict(list)
    for item in items:
        name = item.name
        is_array = isinstance(item.value, np.ndarray) and not _is_whole(item)
        is_bare = is_array and all(axis.numbers is None for axis in item.axes) and not coordinates.n_samples(item)
        alike = (name.subset, name.quantity, name.epoch, tuple(name.fields), tuple(name.words))
        groups[alike if name.parts and is_bare else item].append(item)
    found = _label_all(
        [item for group in groups.values() for item in _joined_batches(group, context)], coordinates, context
    )
    context.skipped += map(str, coordinates.unused)
    paths = {item.path for item in found} | {item.path for group in groups.values() if group[1:] for item in group}
    return found, len(paths - {""})


def _is_remark(item: Item) -> bool:
    """Whether an item is a setting or a note that was saved with the values."""
    is_scalar = isinstance(item.value, str | bytes | int | float | None) or getattr(item.value, "shape", None) == ()
    return bool(item.keys) and is_scalar


def _with_array(item: Item, context: Context) -> Item:
    """The item with its value as an array, or else as an error that is raised only if the item is wanted."""
    if isinstance(item.value, FileError):
        return item.holding(UnfitError(item.value.cause, item.value.fix))
    if isinstance(item.value, Table | Labelled) or item.axes:
        return item
    try:
        return item.holding(*as_array(item.value, context))
    except UnfitError as error:
        return item.holding(error)


def _is_whole(item: Item) -> bool:
    """Whether an item is whole numbers at a glance, as labels, masks and ids are."""
    values = item.value
    return isinstance(values, np.ndarray) and are_whole(values.flat[:: max(1, values.size // _VALUES_GLANCED)])


def _joined_batches(parts: list[Item], context: Context) -> list[Item]:
    """Joins batch_0, batch_1 and so on where they add up to a split. Parts that each fit one are models."""
    if len(parts) == 1:
        return parts
    name = parts[0].name
    shapes = [part.value.shape for part in parts]

    def fitting(shape: tuple[int, ...]) -> list[Reading]:
        return readings(shape, [Axis()] * len(shape), context, Clues(name.subset, name.quantity), context.quantity)

    together = []
    for axis in reversed(range(min(map(len, shapes)))):
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1:
            total = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
            together += [(axis, reading) for reading in fitting(total) if reading.axes[axis] == "sample"]
    if not together:
        return parts
    axis, whole = together[0]
    alone = list(map(fitting, shapes))
    words = {word for word, _ in name.parts}
    if all(alone) and "batch" not in words:
        said = name.subset or "+".join(context.splits)
        if any(reading.subset == said for reading in alone[0]) or all(r.axes.index("sample") != axis for r in alone[0]):
            return parts
        if whole.subset != said:
            raise FileError(
                f"has {some(parts, 3)}, which could each be {alone[0][0]}, or together be {whole}",
                "Say which split each holds, with `split=`. If they are runs of samples, call them batch_0, batch_1, …",
            )
    if words & _INTERLEAVED:
        raise FileError(
            f"has {some(parts, 3)}, which each hold some of the samples and do not say which",
            "Save sample_ids with each, as in np.savez(path, margins=margins, sample_ids=ids).",
        )
    return [parts[0].holding(np.concatenate([part.value for part in parts], axis))]


def _label_all(items: list[Item], coordinates: Coordinates, context: Context) -> Found:
    """Labels each item. One is skipped if it is not named as the values are, and could not be values."""
    found: Found = {}
    doubtful: dict[Item, UnfitError | None] = dict.fromkeys(filter(_is_whole, items))
    for item in items:
        if item not in doubtful:
            with naming(item.where):
                try:
                    found[item] = _label(item, coordinates, context)
                except UnfitError as error:
                    doubtful[item] = error
    patterns = {item.name.pattern for item in found}
    for item, unfit in doubtful.items():
        if patterns and not _says_values(item) and item.name.pattern not in patterns:
            _check_not_ids(item, found)
            context.skipped.append(str(item))
        elif unfit:
            has_choice = len(items) > 1 and not _says_values(item)
            others = f" The input has {some(items, 12)}; choose with `key=`." if has_choice else ""
            raise StoreError(f"{item.where} {unfit.cause}. {unfit.fix}{others}")
        else:
            with naming(item.where):
                found[item] = _label(item, coordinates, context)
    named = [item for item in found if _says_values(item)]
    strangers = [item for item in found if not _says_values(item) and not isinstance(item.value, Table)]
    if named and strangers and not context.takes_all:
        raise FileError(f"has {some(strangers, 4)} beside {named[0]}, which could be values too", _TAKE_ONE_OR_ALL)
    return found


def _says_values(item: Item) -> bool:
    name = item.key_name if item.keys and not item.name.subset else item.name
    return bool(name.quantity) or name.is_plain or (item.name.is_plain and not item.key_name.words)


def _check_not_ids(item: Item, found: Found) -> None:
    numbers = item.value
    if not isinstance(numbers, np.ndarray) or numbers.ndim != 1:
        return
    fits = any(own[0].ids is None and own[0].values.shape[1] == len(numbers) for own in found.values())
    if fits and len(np.unique(numbers)) == len(numbers) > 10 and not is_range(numbers):
        fix = "If it is, call it sample_ids. If not, name the values with `key=`."
        raise FileError(f"has {item}, which could be the ids of the samples", fix)


def _label(item: Item, coordinates: Coordinates, context: Context) -> list[Labelled]:
    name, value = item.name, item.value
    clues = Clues(name.subset, name.quantity, is_one_model=bool(name.fields))
    context.is_quantity_named |= bool(name.quantity)
    if isinstance(value, UnfitError):
        raise value
    if isinstance(value, Labelled):
        arrays = [value]
    elif isinstance(value, Table):
        arrays = label_table(value.with_constants(name.columns), context, clues)
    elif value.dtype.kind == "b":
        raise UnfitError("holds true and false", "Give margins or logits.")
    else:
        arrays = label(value, item.axes, context, clues._replace(n_ids=coordinates.n_samples(item)))
        arrays = coordinates.apply(item, arrays, context)
    return [_as_named(array, item, context) for array in arrays]


def _as_named(array: Labelled, item: Item, context: Context) -> Labelled:
    """The array with the epoch in its name, if it has none of its own, and held to the split in its key."""
    if array.epoch is not None and item.key_name.epoch not in (None, array.epoch):
        raise FileError("has an epoch axis under keys that are epochs too", EACH_EPOCH)
    said = item.key_name.subset if item.key_name.is_plain else None
    splits = context.subsets.splits_of(array.subset)
    is_training_set = said in ("train", "retain") and "retain" in splits and "val" not in splits  # by either name
    if said and array.subset not in (said, BY_ID) and not is_training_set:
        raise FileError(f"has as many samples as {array.subset}, not as {said}", "Check `forget_set=`.")
    if array.ids is not None and item.name.subset == "val":
        array = array._replace(ids=context.subsets.from_val_start(array.ids, context.note))
    return array._replace(epoch=item.name.epoch if array.epoch is None else array.epoch)


def _with_model_names(found: Found, context: Context) -> list[Labelled]:
    """Names the models of all items. Unless a model has the same samples in two, the items are parts of one table."""
    arrays = _prefixed(found, lambda name: ())
    if len(found) == 1 and next(iter(found.values()))[0].models:  # one item, whose models have names
        return arrays
    groups = _side_by_side(found)
    varying = _varying(groups)
    has_ids = all(array.models for own in found.values() for array in own)
    may_be_one_model = len(found) > 1 and all(array.ids is not None for array in arrays)
    may_be_one_model &= MODELS.isdisjoint(word for _, word in varying)
    is_one_table = (has_ids or may_be_one_model) and not _collide(arrays)
    if not context.takes_all:
        _check_one_method(found, groups, is_one_table, context)
    if is_one_table:
        return arrays
    model_of = _model_naming(groups, varying, context)
    arrays = _prefixed(found, model_of)
    is_sharded = not has_ids or context.takes_all or all("shard" in dict(item.name.parts) for item in found)
    if is_sharded and _collide(arrays):
        if not context.takes_all:
            _check_parts_count(found)
        arrays = _prefixed(found, lambda name: (*model_of(name), "part", *(value for _, value in name.parts)))
    if _collide(arrays):
        if not context.takes_all:
            _check_columns(found, [list(found)], _may_part_methods)
            return arrays  # two equal copies are harmless, and two that differ are refused when they are assembled
        arrays = [array._replace(models=tuple((array.source, *name) for name in array.names)) for array in arrays]
    if not context.axes:
        _check_independent(found, groups)
    return arrays


def _may_part_methods(title: str) -> bool:
    return title not in ("split", "epoch") and kind_of(title) != "model"


def _prefixed(found: Found, prefix: Callable[[Name], ModelName]) -> list[Labelled]:
    """Puts part of each item's name before its models' own. A model that is alone in its file has only the former."""
    is_one_each = all(len({name for array in own for name in array.names}) == 1 for own in found.values())
    arrays = []
    for item, own in found.items():
        start = prefix(item.name)
        source = str(item) if len(found) > 1 else ""
        for array in own:
            names = (start,) if start and is_one_each else tuple((*start, *name) for name in array.names)
            arrays.append(array._replace(models=names, source=source))
    return arrays


def _collide(arrays: list[Labelled]) -> bool:
    """Whether a model has the same samples twice. A few do not count, since a distributed sampler pads its last."""
    first: dict[tuple[int | None, ModelName, str], Labelled] = {}
    for array in arrays:
        for name in array.names:
            other = first.setdefault((array.epoch, name, array.subset), array)
            if other is array:
                continue
            if array.ids is None or other.ids is None or np.isin(array.ids, other.ids).mean() > 0.5:
                return True
    return False


def _side_by_side(found: Found) -> list[list[Item]]:
    """Groups the items by subset and epoch."""
    groups: dict[Any, list[Item]] = defaultdict(list)
    for item, own in found.items():
        groups[item.name.subset or own[0].subset, own[0].epoch].append(item)
    return list(groups.values())


def _varying(groups: list[list[Item]]) -> list[tuple[int, str]]:
    """The fields that differ between items that stand side by side, by position and word."""
    varying = set()
    for first, *others in groups:
        for k, (word, value) in enumerate(first.name.fields):
            if any(item.name.field_at(k) != value for item in others):
                varying.add((k, word))
    return sorted(varying)


def _check_one_method(found: Found, groups: list[list[Item]], is_one_table: bool, context: Context) -> None:
    """Refuses items whose names differ in more than a model's number, a record of it, or a part of its samples."""
    models = {item: [name for array in own for name in array.names] for item, own in found.items()}

    def is_setting(word: str, values: list[Any]) -> bool:
        pairs = {(name, value) for names, value in zip(models.values(), values, strict=True) for name in names}
        divides_models = is_one_table and len(pairs) > len({name for name, _ in pairs})
        return may_be_setting(word) and not divides_models

    _check_columns(found, groups, lambda title: is_setting(title, [item.name.columns.get(title) for item in found]))
    for k, word in _varying(groups):
        values = [item.name.field_at(k) for item in found]
        spacing = math.gcd(*(value for value in values if isinstance(value, int)))
        if word in ("checkpoint", "ckpt") and spacing >= _FEWEST_STEPS:  # saved every so many steps
            raise FileError(f"has {some(found, 4)}, whose numbers may be steps, not models", _TAKE_ONE_OR_ALL)
        if not counts_models(word, context.method) and is_setting(word, values):
            raise _not_seeds_error(found, word)
    if len({frozenset(OTHER_MODELS.intersection(item.name.words)) for item in found}) > 1:
        raise _rivals_error(found)
    if not is_one_table:
        for group in groups:
            has_lettered_keys = any(isinstance(value, str) for item in group[1:] for _, value in item.key_name.fields)
            if has_lettered_keys or len({item.name.pattern for item in group}) > 1:
                raise _rivals_error(group)


def _check_columns(found: Found, groups: list[list[Item]], is_suspect: Callable[[str], bool]) -> None:
    for title in dict.fromkeys(title for item in found for title in item.name.columns):
        for group in groups:
            values = list(dict.fromkeys(item.name.columns.get(title, "none") for item in group))
            if len(values) > 1 and is_suspect(title):
                fix = f"Choose one, as in `key='{title}={values[0]}'`."
                raise FileError(f"has folders for {title}={some(values)}", fix)


def _check_parts_count(found: Found) -> None:
    """Refuses whole models under batch_32 and batch_64, or rank_4 and rank_8, whose numbers are sizes."""
    parts = {part for item in found for part in item.name.parts}
    for word in ["batch", "rank"]:
        numbers = np.array([number for own, number in parts if own == word and isinstance(number, int)])
        if len(numbers) > 1 and not is_permutation(numbers, 0, 1):
            raise _not_seeds_error(found, word)


def _not_seeds_error(items: Iterable[Item], word: str) -> FileError:
    return FileError(
        f"has {some(items, 4)}, which differ in {word or 'a number'}, and so may be settings or steps, not models",
        f"{_TAKE_ONE_OR_ALL} Names such as seed_1 need neither.",
    )


def _rivals_error(items: Iterable[Item]) -> FileError:
    kinds = list({item.name.pattern: item for item in reversed(list(items))}.values())[::-1]
    return FileError(f"has {some(kinds if kinds[1:] else items)}, which could each be the values", _TAKE_ONE_OR_ALL)


def _model_naming(
    groups: list[list[Item]], varying: list[tuple[int, str]], context: Context
) -> Callable[[Name], ModelName]:
    """A function from an item's name to its model's: the one number that tells all apart, or else the whole name."""
    items = [item for group in groups for item in group]
    if any(len({item.name.pattern for item in group}) > 1 for group in groups):
        return lambda name: (*name.words, "of", *(value for _, value in name.fields))
    fields = varying or [(k, word) for k, (word, _) in enumerate(items[0].name.fields)]
    counting = [(k, word) for k, word in fields if counts_models(word, context.method)]
    for k, _ in sorted(counting, key=lambda field: (field[1] not in ("id", "model"), field[1] not in MODELS)):
        if all(isinstance(item.name.field_at(k), int) for item in items) and all(_tells_apart(g, k) for g in groups):
            return lambda name: (name.fields[k][1],)
    if not context.takes_all:
        for k, word in varying:
            if (k, word) not in counting or any("." in str(item.name.field_at(k)) for item in items):
                raise _not_seeds_error(items, word)
    return lambda name: ("of", *(value for _, value in name.fields)) if varying else ()


def _tells_apart(group: list[Item], position: int) -> bool:
    return len({item.name.fields[position] for item in group}) == len({tuple(item.name.fields) for item in group})


def _check_independent(found: Found, groups: list[list[Item]]) -> None:
    """Refuses files whose rows look like augmentations of one model, which are far closer than two models are."""
    for group in groups:
        firsts = [found[item][0] for item in group[:8] if not item.name.parts]
        bare = [array.values for array in firsts if len(array.values) > 1 and array.ids is None and not array.models]
        pairs = [values[:2, :_SAMPLES_COMPARED] for values in bare]
        if len(pairs) < 2 or len({pair.shape for pair in pairs}) > 1 or pairs[0].shape[1] < 100:
            continue
        rows = np.nan_to_num(np.stack(pairs).astype(np.float64)).clip(-100, 100)
        within, between = np.abs(rows[:, 0] - rows[:, 1]).mean(), np.abs(rows[1:, 0] - rows[:-1, 1]).mean()
        if 0 < within < 0.7 * between:
            raise FileError(
                f"has rows in {group[0]} that are far closer to each other than to those of {group[1]}",
                "If they are augmentations, give `axes='augmentation,sample'`, which takes the first. "
                "If they are models, give `axes='model,sample'`.",
            )
