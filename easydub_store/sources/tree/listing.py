"""What a tree of per-model files holds, found by listing its folders through a layout, and from a few of its files.

A folder is listed when it is first needed, and only once.
"""

import hashlib
import json
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from easydub_store._base.arrays import Ints
from easydub_store._base.limits import check_model_count
from easydub_store._base.messages import FETCH_AGAIN, FileError, StoreError, some
from easydub_store._base.threads import ProcessLock, cached_property
from easydub_store.sources.formats import parse_npy, pt_array
from easydub_store.sources.ids import whole_numbers
from easydub_store.sources.tree.layout import Bindings, Layout, bundled_layouts, expand, fill, load_layout, placeholders
from easydub_store.storage.backends.base import Backend, Listed, MissingError
from easydub_store.storage.keys import PRETRAIN, REFERENCES, EnsembleKey, MethodSet, ModelRow, Quantity, array_name
from easydub_store.storage.manifest import Dataset, ForgetSet

VOTES = 3  # folders that are asked for the size of the dataset

_STACKS_HELD = 6  # train and val of the ensembles being ingested at once
_FILES_TRIED = 5
_SKIP_FIX = "Download or restore the file, or leave such models out with `build_store(skip_incomplete=True)`."
_ONE_TO_A_STORE = {
    "dataset": "Choose with `build_store(dataset=…)`.",
    "architecture": "Name one in a copy of the layout, and use `layout=`.",
}


class SourceFile(NamedTuple):
    path: str
    size: int
    stamp: str
    row: int | None = None  # in a file that stacks many models


class TreeArray(NamedTuple):
    """An array that each model of a method has, such as the val margins of forget set 2's oracles."""

    method: str
    forget_set: int | None
    quantity: Quantity
    samples: str = "all"  # or one of a layout's: train, retain, forget or val

    @property
    def name(self) -> str:
        """The array's name in a segment."""
        return array_name(self.quantity, self.forget_set if self.samples == "forget" else None)


ModelFiles = dict[tuple[int | None, int], SourceFile]  # by epoch and model id


class Tree:
    """A folder of per-model files, seen through a layout."""

    def __init__(
        self, backend: Backend, layout: Layout, dataset: str | None, listings: dict[str, list[Listed]]
    ) -> None:
        self.backend = backend
        self.layout = layout
        self.where = backend.where()
        self._listings = listings  # by folder
        self._files: dict[TreeArray, ModelFiles] = {}
        self._names: dict[str, Any] = {"dataset": dataset} if dataset else {}  # and the architecture, once seen
        self._stacks = lru_cache(_STACKS_HELD)(self._read_stack)
        self._loading = ProcessLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the listings too, so that another process has the same view of the tree."""
        return Tree, (self.backend, self.layout, None, self._listings), {"_files": self._files, "_names": self._names}

    @staticmethod
    def find(
        backend: Backend, layout: str | os.PathLike[str] | None = None, dataset: str | None = None
    ) -> "Tree | None":
        """Find the tree whose root is the backend's folder, or one folder above or below it."""
        layouts = [load_layout(name) for name in ([layout] if layout else bundled_layouts())]

        def rooted_at(place: Backend, entries: list[Listed] | None = None) -> Tree | None:
            entries = place.source_entries("") if entries is None else entries
            return next((Tree(place, each, dataset, {"": entries}) for each in layouts if each.is_root(entries)), None)

        entries = backend.source_entries("")
        if tree := rooted_at(backend, entries):
            return tree
        folders = [entry.name for entry in entries if entry.is_folder and not entry.name.startswith(".")]
        if "snapshots" in folders:  # a Hugging Face cache
            folders += [f"snapshots/{entry.name}" for entry in backend.source_entries("snapshots")]
        below = []
        for folder in sorted(folders):
            with suppress(StoreError):  # an unreadable neighbour of the tree, such as lost+found
                if tree := rooted_at(backend.at(folder)):
                    below.append(tree)
        if len(below) > 1:
            raise StoreError(f"{backend.where()} holds several trees: {some(t.where for t in below)}. Name one.")
        tops = {top for each in layouts for top in (*each.top_names(), each.forget_sets.split("/")[0], "models")}
        if not below and folders and posixpath.basename(backend.root) in tops:
            return rooted_at(backend.at(".."))
        return below[0] if below else None

    @cached_property
    def index_files(self) -> dict[int, SourceFile]:
        """The file that lists each forget set's samples."""
        files = {found["forget_set"]: file for found, file in self._match(self.layout.forget_sets, {})}
        if 0 in files:
            raise StoreError(f"{self.backend.where(files[0].path)} is forget set 0, but they start at 1. Renumber it.")
        return files

    @cached_property
    def method_sets(self) -> list[MethodSet]:
        """Each method and forget set that has a folder."""
        _ = self.index_files  # settles {dataset}, which saves listings
        method_sets: set[MethodSet] = set()
        for rule in self.layout.files:
            if rule.method == PRETRAIN:
                continue
            components = rule.path.split("/")
            last = max(k for k, text in enumerate(components) if {"method", "forget_set"} & placeholders(text))
            prefix = "/".join(components[: last + 1])
            for quantity in ("margins", "logits"):
                bindings = {**self._names, "quantity": quantity, "samples": rule.all_samples[0]}
                for found, _, _ in expand(prefix, bindings, self._entries, folders=prefix != rule.path):
                    method_sets.add((rule.method or found["method"], found["forget_set"]))
        if self.models((PRETRAIN, None)):
            method_sets.add((PRETRAIN, None))
        return sorted(method_sets, key=lambda each: EnsembleKey(each[0], each[1], None).order())

    def forget_sets(self, method_sets: Iterable[MethodSet]) -> list[int]:
        """List the forget sets that have an index file, or that any of these methods is for."""
        return sorted({*self.index_files, *(number for _, number in method_sets if number is not None)})

    def models(self, method_set: MethodSet, quantity: Quantity = "margins") -> dict[int | None, list[int]]:
        """List the model ids at each epoch, whether or not all of their files are there."""
        found = {key for source in self.sources(TreeArray(*method_set, quantity)) for key in self.files(source)}
        models: dict[int | None, list[int]] = {}
        for epoch, model_id in sorted(found, key=lambda key: (-1 if key[0] is None else key[0], key[1])):
            models.setdefault(epoch, []).append(model_id)
        return models

    def sources(self, array: TreeArray) -> list[TreeArray]:
        """List the arrays whose files make up this one. Margins with no files of their own come from logits."""
        if array.quantity == "margins" and not self.has_margins(array[:2]):
            array = array._replace(quantity="logits")
        return self._parts(array)

    def has_margins(self, method_set: MethodSet) -> bool:
        return any(map(self.files, self._parts(TreeArray(*method_set, "margins"))))

    def has_copies(self, forget_set: int, quantity: Quantity) -> bool:
        """Whether pretrain has files of its own for that forget set."""
        sources = self.sources(TreeArray(PRETRAIN, forget_set, quantity, "forget"))
        return any(self.files(source) for source in sources if source.samples == "forget")

    def files(self, source: TreeArray) -> ModelFiles:
        if source not in self._files:
            self._files[source] = self._list_files(source)
        return self._files[source]

    def complete_models(self, array: TreeArray, epoch: int | None) -> set[int]:
        """Return the ids of the models that have every file of an array."""
        complete = set.intersection(*(set(self.files(source)) for source in self.sources(array)))
        return {model for its_epoch, model in complete if its_epoch == epoch}

    def stamp(self, array: TreeArray, epoch: int | None, model_ids: Sequence[int]) -> str:
        """Return a digest that changes when any file behind these models' array does."""
        sources = sorted(self.sources(array), key=lambda source: source.samples)
        files = [listed.get((epoch, model)) for listed in map(self.files, sources) for model in model_ids]
        files += [self.index_files.get(source.forget_set or 0) for source in sources]
        text = "\n".join(f"{file.path} {file.stamp}" for file in files if file)
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]

    def file(self, source: TreeArray, epoch: int | None, model_id: int) -> SourceFile:
        if file := self.files(source).get((epoch, model_id)):
            return file
        raise FileError("is missing", _SKIP_FIX)

    def path(self, source: TreeArray, epoch: int | None, model_id: int) -> str:
        """Return where a model's file is or, if it is missing, should be."""
        if file := self.files(source).get((epoch, model_id)):
            return file.path
        bindings = {**self._names, **source._asdict(), "epoch": epoch, "model_id": model_id}
        return fill(self.layout.rules(source.method)[source.samples].path, bindings)

    def index_path(self, number: int) -> str:
        """Return where a forget set's index file is or, if it is missing, should be."""
        if file := self.index_files.get(number):
            return file.path
        return fill(self.layout.forget_sets, {"dataset": "dataset", **self._names, "forget_set": number})

    def indices(self, number: int) -> Ints:
        """Read a forget set's sample ids, in the order of its index file."""
        if number not in self.index_files:
            raise FileError("is missing", "Download it, or choose other forget sets with `forget_set=`.")
        return whole_numbers(self.load(self.index_files[number]), "forget indices")

    def labels_file(self) -> SourceFile | None:
        matches = self._match(self.layout.labels, {}) if self.layout.labels else ()
        return next((file for _, file in matches), None)

    def load(self, file: SourceFile) -> NDArray[Any]:
        return self._parse(file) if file.row is None else np.asarray(self._stack(file)[file.row])

    def measure_dataset(self, method_sets: list[MethodSet], n_votes: int = VOTES) -> Dataset | None:
        """Find the dataset's sizes by a vote of `n_votes` folders, so that one of the wrong length is not believed."""
        votes: dict[str, list[int]] = {}
        for samples in ("train", "val"):
            arrays = (TreeArray(*each, "margins", samples) for each in method_sets)
            sizes = (self._split_size(source) for array in arrays for source in self.sources(array))
            votes[samples] = list(islice(filter(None, sizes), n_votes))
        if not any("val" in self.layout.rules(method) for method, _ in method_sets):
            votes["val"] = [0]
        if not all(votes.values()):
            return None
        n_train, n_val = (Counter(each).most_common(1)[0][0] for each in votes.values())
        name, architecture = self._names.get("dataset"), self._names.get("architecture")
        known = self.layout.dataset(name)
        recipe = known.recipes.get(architecture or "") if (known.n_train, known.n_val) == (n_train, n_val) else None
        return Dataset(
            name or "dataset", n_train, n_val, class_names=known.class_names, architecture=architecture, recipe=recipe
        )

    def with_classes(self, dataset: Dataset, method_sets: list[MethodSet]) -> Dataset:
        """Fill in the dataset's number of classes, which only a file of logits tells."""
        if dataset.n_classes:
            return dataset
        for method_set in method_sets:
            for source in reversed(self.sources(TreeArray(*method_set, "logits"))):  # val's files are the smaller
                if (shape := self._typical_shape(source)) and shape[1] > 1:
                    names = dataset.class_names if len(dataset.class_names) == shape[1] else ()
                    return replace(dataset, n_classes=shape[1], class_names=names)
        return dataset

    def describe_forget_set(self, number: int, indices: Ints) -> ForgetSet:
        """Make a forget set's record. It gets a published description only if it has the published indices."""
        known = self.layout.dataset(self._names.get("dataset"))
        published = {(each.size, each.sum): each.description for each in known.forget_sets}
        description = published.get((len(indices), int(indices.sum())), f"from {self.index_path(number)}")
        return ForgetSet(number, len(indices), "ingested", description)

    def model_rows(self, dataset: Dataset, key: EnsembleKey) -> dict[int, ModelRow]:
        """Make the `models` table's row for each of an ensemble's models, by id."""
        pattern = self.layout.checkpoints.get(key.method)
        matches = expand(pattern, self._names | key._asdict(), self._entries) if pattern else ()
        paths = {found.get("model_id", 0): self.backend.where(path) for found, path, _ in matches}
        has_recipe = dataset.recipe and key.method in REFERENCES
        recipe = json.dumps(dataset.recipe, sort_keys=True) if has_recipe else None
        common = {**key._asdict(), "origin": "ingested", "recipe": recipe}
        model_ids = self.models(key[:2]).get(key.epoch, [])
        return {model: common | {"model_id": model, "checkpoint": paths.get(model)} for model in model_ids}

    def _parts(self, array: TreeArray) -> list[TreeArray]:
        """Split an array into those that the layout gives a file each."""
        offered = self.layout.rules(array.method)
        if array.samples in offered:
            return [array]
        wanted = ["train"] if "train" in offered else ["retain", "forget"]
        if array.samples in ("all", "val"):
            wanted = [*wanted, "val"] if array.samples == "all" else []
        forget_set = None if array.method == PRETRAIN else array.forget_set
        return [array._replace(forget_set=forget_set, samples=each) for each in wanted if each in offered]

    def _split_size(self, source: TreeArray) -> int | None:
        """Return the size of the training set or the validation set that this array's files imply."""
        if source.samples != "forget" and (shape := self._typical_shape(source)):
            with suppress(FileError):
                return shape[0] + (len(self.indices(source.forget_set or 0)) if source.samples == "retain" else 0)
        return None

    def _typical_shape(self, source: TreeArray) -> tuple[int, ...] | None:
        """Return the shape of the first readable file among those of the commonest size."""
        listed = self.files(source)
        files = [listed[key] for key in sorted(listed, key=lambda key: key[1])]  # in the order of model ids
        for size, _ in Counter(file.size for file in files).most_common(_FILES_TRIED):
            for file in [file for file in files if file.size == size][:_FILES_TRIED]:
                with suppress(FileError):
                    shape = self.load(file).shape
                    if len(shape) == 1 + (source.quantity == "logits") and shape[0]:
                        return shape
        return None

    def _list_files(self, source: TreeArray) -> ModelFiles:
        rule = self.layout.rules(source.method)[source.samples]
        if source.quantity == "logits" and "quantity" not in placeholders(rule.path):
            return {}
        files: ModelFiles = {}
        for found, file in self._match(rule.path, source._asdict()):
            epoch = found.get("epoch", rule.epoch)
            model_id = found.get("model_id")
            if model_id is None:
                files |= {(epoch, row): file._replace(row=row) for row in range(self._count_rows(file))}
            elif (other := files.setdefault((epoch, model_id), file)) != file:
                raise StoreError(f"In {self.where}, {other.path} and {file.path} name one model. Remove one of them.")
        return files

    def _count_rows(self, file: SourceFile) -> int:
        """Count the models in a stack. One that cannot be read counts as one model, so that the report names it."""
        with suppress(FileError):
            return len(self._stack(file))
        return 1

    def _stack(self, file: SourceFile) -> NDArray[Any]:
        with self._loading:  # its models are asked for from many threads at once
            return self._stacks(file._replace(row=None))

    def _read_stack(self, file: SourceFile) -> NDArray[Any]:
        array = self._parse(file)
        if array.ndim < 2 or not len(array):
            raise FileError(f"has shape {array.shape}, not (model, sample)", "Stack the models along the first axis.")
        check_model_count(len(array))
        return array

    def _parse(self, file: SourceFile) -> NDArray[Any]:
        try:
            data = self.backend.read_source(file.path, file.size, file.stamp)
        except MissingError:
            raise FileError("is a broken link, or was deleted just now", FETCH_AGAIN) from None
        return pt_array(data) if file.path.endswith((".pt", ".pth")) else parse_npy(data)

    def _match(self, pattern: str, bindings: Bindings) -> Iterator[tuple[Bindings, SourceFile]]:
        for found, path, entry in expand(pattern, {**self._names, **bindings}, self._entries):
            for name, fix in _ONE_TO_A_STORE.items():
                if name in found and self._names.setdefault(name, found[name]) != found[name]:
                    both = f"{self._names[name]} and {found[name]}"
                    raise StoreError(f"{self.where} holds more than one {name}: {both}. A store holds one. {fix}")
            yield found, SourceFile(path, entry.size, entry.stamp)

    def _entries(self, folder: str) -> list[Listed]:
        """List a folder once, unless the listing of a folder above already shows that it does not exist."""
        above = folder
        listings = self._listings
        while above not in listings:
            above, name = posixpath.split(above)
            if above in listings and all(entry.name != name for entry in listings[above]):
                return []
        if folder not in listings:
            listings[folder] = self.backend.source_entries(folder)
        return listings[folder]
