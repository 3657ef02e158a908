"""Loading a tree's models: each file is checked, and a model's files are joined in the order of sample ids.

A bad file does not stop the loading. It is noted, so that one pass gives a report of everything that is wrong.
"""

import posixpath
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from easydub_store._base.arrays import Doubles, Floats, Ints, as_float32, first_nan
from easydub_store._base.messages import (
    FETCH_AGAIN,
    Advance,
    FileError,
    StoreError,
    naming,
    natural_order,
    plural,
    warn,
)
from easydub_store._base.threads import map_threads, n_cores, run_threads
from easydub_store.metrics.margins import margins_for
from easydub_store.sources.forget_sets import check_forget_indices
from easydub_store.sources.paths import name_of
from easydub_store.sources.tree.listing import SourceFile, Tree, TreeArray
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import PRETRAIN, EnsembleKey, MethodSet
from easydub_store.storage.manifest import Dataset, Segment, derived_id
from easydub_store.storage.segments import SegmentWriter

_WHOLE_FOLDER = 20  # this many files of one folder with one cause share a line of the report
_SEGMENTS_AT_ONCE = 3  # each holds a shard of margins and one of logits, up to 100 MB
_MODELS_COMPARED = 4  # to confirm a forget set's order
_ROUNDING = 0.05  # two evaluations of one model in half precision differ by about this much
_ENOUGH_SAMPLES = 5
_MOST_MODELS = 5  # from which labels are recovered
_LEAST_NOISE, _MOST_NOISE = 1e-4, 0.05
_NAN_FIX = "Retrain that model, or delete its files: the published formula scores NaN as a perfect 0."
_INDEX_FIX = "Use the index file that these models were evaluated with, or download both again."
_LABELS_FIX = "Pass `labels=`, with the training set's labels and then the validation set's."

Array = TypeVar("Array")
SampleSelector = slice | NDArray[Any]
ModelValues = dict[TreeArray, Floats]  # one model's row of each array


class SegmentSpec(NamedTuple):
    """What one segment is to hold: the same arrays of some models of one ensemble."""

    key: EnsembleKey
    model_ids: tuple[int, ...]
    arrays: tuple[TreeArray, ...]


def group_models(lacking: Mapping[Array, Set[int]]) -> dict[tuple[Array, ...], tuple[int, ...]]:
    """Given the models that lack each array, group those that lack the same ones, and so can share a segment."""
    groups: dict[tuple[Array, ...], tuple[int, ...]] = defaultdict(tuple)
    for model in sorted(set(chain(*lacking.values()))):
        groups[tuple(array for array in lacking if model in lacking[array])] += (model,)
    return groups


def specs_for(key: EnsembleKey, lacking: Mapping[TreeArray, Set[int]]) -> list[SegmentSpec]:
    """Plan the segments that give an ensemble's models the arrays that they lack."""
    return [SegmentSpec(key, model_ids, arrays) for arrays, model_ids in group_models(lacking).items()]


class Problems:
    """The errors and warnings about a tree's files. It is true if there is any error."""

    def __init__(self) -> None:
        self.errors: dict[str, FileError] = {}
        self.narrowed: set[str] = set()  # float64 files
        self.warnings: list[str] = []  # kept for the end, since they may arise in another process

    def __bool__(self) -> bool:
        return bool(self.errors)

    def add(self, path: str, cause: str, fix: str) -> None:
        self.errors.setdefault(path, FileError(cause, fix))

    def update(self, other: "Problems") -> None:
        self.errors |= other.errors
        self.narrowed |= other.narrowed
        self.warnings += other.warnings

    @contextmanager
    def noting(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileError as error:
            self.add(path, error.cause, error.fix)

    def warn(self) -> None:
        for warning in sorted(self.warnings):
            warn(warning)
        if self.narrowed:
            warn(f"Narrowed {plural(len(self.narrowed), 'float64 file')} to float32, such as {min(self.narrowed)}.")

    def report(self, tree: Tree, outcome: str = "nothing was taken from it") -> StoreError:
        by_fix: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
        for path in sorted(self.errors, key=natural_order):
            folder, name = posixpath.split(path)
            by_fix[self.errors[path].fix][folder, self.errors[path].cause].append(name)
        lines = [f"{tree.where} has {plural(len(self.errors), 'problem')}, so {outcome}."]
        for fix, groups in by_fix.items():
            lines.append("")
            for (folder, cause), names in groups.items():
                if len(names) >= _WHOLE_FOLDER:
                    lines.append(f"  {folder}: each of {len(names):,} files, {names[0]} to {names[-1]}, {cause}")
                else:
                    lines += [f"  {posixpath.join(folder, name)} {cause}" for name in names]
            lines.append(f"  Fix: {fix}")
        return StoreError("\n".join(lines))


def unreadable(tree: Tree, specs: Iterable[SegmentSpec]) -> StoreError:
    """Make the error for a tree in which too few files can be read to tell the size of its dataset."""
    problems = Problems()

    def check(source: TreeArray, epoch: int | None, model_id: int) -> None:
        with problems.noting(tree.path(source, epoch, model_id)):
            tree.load(tree.file(source, epoch, model_id))

    for key, model_ids, arrays in specs:
        if key.forget_set:
            with problems.noting(tree.index_path(key.forget_set)):
                tree.indices(key.forget_set)
        for source in set(chain(*map(tree.sources, arrays))):
            run_threads(partial(check, source, key.epoch), model_ids, tree.backend.n_connections)
    if problems:
        return problems.report(tree)
    return StoreError(f"{tree.where} has no model with a readable array for each split. Download the rest.")


class Loader(Struct):
    """Loads a tree's models, and checks their files against the dataset, the forget sets and the labels."""

    tree: Tree
    dataset: Dataset
    indices: dict[int, Ints] = field(default_factory=dict)  # of each forget set, in the order of its arrays
    labels: Ints | None = None  # where every one is known
    problems: Problems = field(default_factory=Problems)

    def add_forget_set(self, number: int) -> bool:
        """Read a forget set's indices in the order of its file, and return False if they have a problem."""
        with self.problems.noting(self.tree.index_path(number)):
            indices = self.tree.indices(number)
            check_forget_indices(indices, self.dataset.n_train)
            self.indices[number] = indices
        return number in self.indices

    def columns(self, array: TreeArray) -> SampleSelector | None:
        """Return what selects an array's samples from all, in its order, or None if its forget set has a problem."""
        if (span := self.dataset.spans.get(array.samples)) is not None:
            return slice(span.start, span.stop)
        forget = self.indices.get(array.forget_set or 0)
        if forget is None or array.samples == "forget":
            return forget
        is_retained = np.arange(self.dataset.n_samples) < self.dataset.n_train  # a mask is twice as fast as ids
        is_retained[forget] = False
        return is_retained

    def path_holding(self, array: TreeArray, epoch: int | None, model_id: int, sample_id: int) -> str:
        """Return the path of the file that one value comes from."""
        ids = np.arange(self.dataset.n_samples)
        source = next(each for each in self.tree.sources(array) if sample_id in ids[self.columns(each)])
        return self.tree.path(source, epoch, model_id)

    def fingerprint(self, specs: Iterable[SegmentSpec]) -> str:
        """Return an id that changes with anything that the values of these segments depend on."""
        stamps = [
            (spec, self.tree.stamp(each, spec.key.epoch, spec.model_ids)) for spec in specs for each in spec.arrays
        ]
        orders = {number: indices.tobytes() for number, indices in self.indices.items()}
        return derived_id(stamps, orders, self.dataset.n_train, self.labels is not None and self.labels.tobytes())

    def models(self, spec: SegmentSpec) -> Iterator[tuple[int, ModelValues | None]]:
        """Yield each model's id and its rows, or None in their place if it has a problem."""
        tree = self.tree
        epoch = spec.key.epoch
        sources = {array: tree.sources(array) for array in spec.arrays}
        shapes = {source: self._shape(source) for source in chain(*sources.values())}
        columns = {array: self.columns(array) for array in (*shapes, *spec.arrays)}
        from_logits = [first for array, (first, *_) in sources.items() if first.quantity != array.quantity]

        def load(model_id: int) -> ModelValues | None:
            if from_logits and self.labels is None:
                cause = f"holds logits, and {spec.key} has no margin files. Margins need every label"
                self.problems.add(tree.path(from_logits[0], epoch, spec.model_ids[0]), cause, _LABELS_FIX)
                return None
            loaded, rows = {}, {}
            for source, shape in shapes.items():
                with self.problems.noting(tree.path(source, epoch, model_id)):
                    loaded[source] = self._load_file(tree.file(source, epoch, model_id), source, shape)
            if len(loaded) < len(shapes) or any(each is None for each in columns.values()):
                return None
            for array, parts in sources.items():
                with self.problems.noting(tree.path(parts[0], epoch, model_id)):
                    rows[array] = self._join(array, {part: loaded[part] for part in parts}, columns)
            return rows if len(rows) == len(sources) else None

        n_threads = min(tree.backend.n_connections, len(spec.model_ids))
        with closing(map_threads(load, spec.model_ids, n_threads, 2 * n_threads)) as models:
            yield from zip(spec.model_ids, models, strict=True)

    def readable(self, specs: Iterable[SegmentSpec]) -> Iterator[ModelValues]:
        """Yield the rows of the models that can be read, for a check that needs only a few."""
        return (rows for spec in specs for _, rows in self.models(spec) if rows)

    def write(self, spec: SegmentSpec, backend: Backend, segment_id: str, advance: Advance) -> Segment | None:
        """Write models as a segment. After a problem anywhere it only reads them, to complete the report."""
        first_sample = self.dataset.n_train if spec.arrays[0].samples == "val" else 0
        n_models = len(spec.model_ids)
        writer = SegmentWriter(backend, spec.key, n_models, "ingested", self.indices, first_sample, segment_id)
        for model_id, rows in self.models(spec):
            advance(1)
            if rows:
                self._check_model(spec, model_id, rows)
            if rows and not self.problems:
                for array, row in rows.items():
                    writer.extend(array.name, row, len(row))
        stamps = {array.name: self.tree.stamp(array, spec.key.epoch, spec.model_ids) for array in spec.arrays}
        return None if self.problems else writer.finish(spec.model_ids, stamps)

    def write_all(
        self, write: Callable[[SegmentSpec, Advance], Segment | None], specs: list[SegmentSpec], advance: Advance
    ) -> list[Segment]:
        """Call `write` for a few segments at a time. After an error or Ctrl-C, the others stop at their next model."""
        stopped = threading.Event()

        def advance_or_stop(n_models: int) -> None:
            if stopped.is_set():
                raise InterruptedError
            advance(n_models)

        n_threads = min(n_cores() + 1, _SEGMENTS_AT_ONCE) if self.tree.backend.is_local else 2
        written = map_threads(lambda spec: write(spec, advance_or_stop), specs, n_threads, len(specs), stopped)
        return [segment for segment in written if segment]

    def _shape(self, source: TreeArray) -> tuple[int | str, ...] | None:
        """Return the shape that an array's files must have, if it is known."""
        if (columns := self.columns(source)) is None:
            return None
        n_samples = len(np.empty(self.dataset.n_samples, bool)[columns])
        return (n_samples, self.dataset.n_classes or "n_classes") if source.quantity == "logits" else (n_samples,)

    def _load_file(self, file: SourceFile, source: TreeArray, shape: tuple[Any, ...] | None) -> Floats:
        array = self.tree.load(file)
        if shape and array.shape != shape:
            raise FileError(
                f"has the wrong length or shape: {array.shape}, where {shape} is needed",
                f"{FETCH_AGAIN} If a whole folder is wrong, check the forget set's index file.",
            )
        if array.dtype.kind != "f":
            raise FileError(
                f"holds {array.dtype} values, not {source.quantity}", "Save them as floating-point numbers."
            )
        if array.dtype.itemsize > 4:
            self.problems.narrowed.add(file.path)
        values = as_float32(array)
        if (where := first_nan(values)) is not None:
            row = "" if file.row is None else f" of row {file.row}"
            raise FileError(f"holds NaN at position {where[0] if where else 0}{row}", _NAN_FIX)
        return values

    def _join(self, array: TreeArray, parts: ModelValues, columns: dict[TreeArray, Any]) -> Floats:
        """Join the values of one model's files into its row of an array."""
        if array in parts:
            return parts[array]
        classes = (self.dataset.n_classes or 0,) if array.quantity == "logits" else ()
        row = np.empty((self.dataset.n_samples, *classes), np.float32)
        for source, values in parts.items():
            if self.labels is not None and source.quantity != array.quantity:
                values = as_float32(margins_for(values, self.labels[columns[source]]))
                if first_nan(values):
                    raise FileError("has infinite logits that give a margin of NaN", _NAN_FIX)
            row[columns[source]] = values
        return row[columns[array]]

    def _check_model(self, spec: SegmentSpec, model_id: int, rows: ModelValues) -> None:
        """Check that a pretrain model's forget files fit its margins, and that the first model's logits give them."""
        whole = {array.quantity: row for array, row in rows.items() if array.samples in ("all", "train")}
        if (margins := whole.get("margins")) is None:
            return
        for array, row in rows.items():
            is_copy = (array.method, array.quantity, array.samples) == (PRETRAIN, "margins", "forget")
            if is_copy and len(row) >= _ENOUGH_SAMPLES and not _fits(row, margins[self.columns(array)]):
                path = self.tree.path(self.tree.sources(array)[0], spec.key.epoch, model_id)
                self.problems.add(path, "does not match that model's margins on the training set", _INDEX_FIX)
        if model_id == spec.model_ids[0] and "logits" in whole and self.labels is not None:
            expected = margins_for(whole["logits"], self.labels[: len(margins)])
            if n_wrong := int((~np.isclose(expected, margins, rtol=0.05, atol=0.25)).sum()):
                self.problems.warnings.append(
                    f"The logits of model {model_id} of {spec.key} do not give its margins on "
                    f"{plural(n_wrong, 'sample')}. Both are kept as they are; check that its files are in the right "
                    "order and from one run."
                )


def confirm_order(loader: Loader, number: int) -> None:
    """Settle the order of a forget set's arrays: its index file's, unless pretrain's margins show them sorted."""
    tree = loader.tree
    problems = loader.problems
    listed = loader.indices[number]
    path = tree.index_path(number)
    ascending = np.sort(listed)
    copies, train = _pretrain_pairs(loader, number)
    if not len(copies):
        order_matters = any(z == number and "forget" in tree.layout.rules(method) for method, z in tree.method_sets)
        if order_matters and (listed != ascending).any():
            problems.warnings.append(
                f"{path} is not sorted. The forget arrays are assumed to follow it, but no pretrain files confirm it."
            )
        return
    if _distance(copies, train[:, ascending]) < 0.5 * _distance(copies, train[:, listed]):
        loader.indices[number] = ascending
        problems.warnings.append(
            f"The arrays of forget set {number} are in sorted order, not that of {path}. The sorted order is used."
        )
    if not _fits(copies, train[:, loader.indices[number]]):
        cause = f"does not select pretrain's margins of forget set {number} from the training set, as listed or sorted"
        problems.add(path, cause, _INDEX_FIX)


def _pretrain_pairs(loader: Loader, number: int) -> tuple[Floats, Floats]:
    """Load a few pretrain models' copies of the forget columns, and their margins on the whole training set."""
    tree = loader.tree
    copy, train = TreeArray(PRETRAIN, number, "margins", "forget"), TreeArray(PRETRAIN, None, "margins", "train")
    specs = []
    if tree.has_copies(number, "margins"):
        for epoch in tree.models((PRETRAIN, None)):
            both = tree.complete_models(copy, epoch) & tree.complete_models(train, epoch)
            specs += [SegmentSpec(EnsembleKey(PRETRAIN, None, epoch), (model,), (copy, train)) for model in both]
    specs = sorted(specs, key=lambda spec: spec.model_ids)[: 4 * _MODELS_COMPARED]
    trial = Loader(tree, loader.dataset, loader.indices)  # a bad file is reported when, and if, its model is ingested
    if not tree.has_margins((PRETRAIN, None)):
        trial.dataset = tree.with_classes(loader.dataset, [(PRETRAIN, None)])
        trial.labels = np.zeros(loader.dataset.n_samples, np.int64)  # the true ones depend on the order in question
    models = list(islice(trial.readable(specs), _MODELS_COMPARED))
    return np.array([rows[copy] for rows in models]), np.array([rows[train] for rows in models])


def _distance(copies: Floats, columns: Floats) -> float:
    """Measure how far apart two arrays are, ignoring a shift. A median over models withstands one bad file."""
    difference = np.atleast_2d(np.clip(copies, -100, 100) - np.clip(columns, -100, 100))
    if difference.shape[1] > 1:
        difference = difference - np.median(difference, axis=1, keepdims=True)
    return float(np.median(np.abs(difference).mean(axis=1)))


def _fits(copies: Floats, columns: Floats) -> bool:
    """Whether both are margins of the same samples. Unrelated ones would be 1.4 times their spread apart."""
    if np.array_equal(copies, columns):
        return True
    spread = _distance(columns, np.zeros_like(columns)) if columns.shape[-1] > 1 else 0
    return _distance(copies, columns) <= _ROUNDING + 0.5 * spread


def find_labels(loader: Loader, method_sets: list[MethodSet], given: Any, stored: Ints) -> Ints:
    """Return the labels that are `given`, in the tree, recovered or `stored`, which must agree. -1 is unknown."""
    if given is None and (stored >= 0).all():
        return stored
    tree = loader.tree
    trial = Loader(tree, loader.dataset)
    recovered = _recover_labels(trial, method_sets)
    if given is not None:
        where = name_of(given, "labels")
    elif file := tree.labels_file():
        where = tree.backend.where(file.path)
        with naming(where):
            given = tree.load(file)
    else:
        loader.problems.warnings += _why_unknown(recovered, trial.problems)
        return stored if recovered is None else np.where(stored >= 0, stored, recovered)

    from easydub_store.sources.samples import read_labels  # which is slow to import

    labels = read_labels(given, loader.dataset, where).astype(np.int64)
    for other, source in ((recovered, "the tree's logits and margins"), (stored, "the store's labels")):
        if other is not None and (differ := (other >= 0) & (other != labels)).any():
            first = differ.argmax()
            raise StoreError(
                f"{where} contradicts {source} on {plural(int(differ.sum()), 'sample')}: sample {first} is class "
                f"{other[first]}, not {labels[first]}. Give labels in the original order, or leave out `labels=`."
            )
    return labels


def _recover_labels(loader: Loader, method_sets: list[MethodSet]) -> Ints | None:
    """Find each sample's label as the one class that turns its logits into its margin. More models settle ties."""
    errors = labels = None
    specs = islice(_models_with_logits(loader, method_sets), 6 * _MOST_MODELS)
    for rows in islice(loader.readable(specs), _MOST_MODELS):
        logits, margins = rows.values()
        with np.errstate(invalid="ignore"):
            error = np.nan_to_num(np.abs(_margin_of_each_class(logits) - margins[:, None]), nan=0)
            error /= 1 + np.minimum(np.abs(margins[:, None]), 1000) / 10
        errors = error if errors is None else np.maximum(errors, error)
        noise = max(_LEAST_NOISE, float(np.quantile(errors.min(axis=1), 0.99, method="lower")))
        if noise > _MOST_NOISE:
            return np.full(len(margins), -1)
        fitting = errors <= 4 * noise
        labels = np.where(fitting.sum(axis=1) == 1, fitting.argmax(axis=1), -1)
        if (labels >= 0).all():
            break
    return labels


def _why_unknown(recovered: Ints | None, problems: Problems) -> list[str]:
    """Return the warning, if any, for labels that could not be recovered."""
    if recovered is None:
        return [f"Labels are null, since {path} {each.cause}. {each.fix}" for path, each in problems.errors.items()][:1]
    if n_unknown := int((recovered < 0).sum()):
        samples = plural(n_unknown, "sample")
        return [f"For {samples}, no single class turns the logits into the margins: the label is null. Try `labels=`."]
    return []


def _models_with_logits(loader: Loader, method_sets: list[MethodSet]) -> Iterator[SegmentSpec]:
    """Yield a few models, one at a time, of each ensemble that has files of both logits and margins."""
    for method, number in method_sets:
        with_logits = loader.tree.models((method, number), "logits")
        if not with_logits or not loader.tree.has_margins((method, number)):
            continue
        if number and loader.add_forget_set(number):
            confirm_order(loader, number)
        arrays = TreeArray(method, number, "logits"), TreeArray(method, number, "margins")
        for epoch, model_ids in with_logits.items():
            for model in model_ids[: 2 * _MOST_MODELS]:
                yield SegmentSpec(EnsembleKey(method, number, epoch), (model,), arrays)


def _margin_of_each_class(logits: Floats) -> Doubles:
    top = logits.argmax(axis=1)
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        weights = np.exp(shifted)
        margins: Doubles = shifted - np.log(weights.sum(axis=1, keepdims=True) - weights)
    margins[np.arange(len(top)), top] = margins_for(logits, top)  # the subtraction above cancels for the top class
    return margins
