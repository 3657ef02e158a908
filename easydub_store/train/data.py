"""The samples that networks run on, the training set first, and how a user's two datasets are read."""

import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from easydub_store._base.arrays import Doubles, Ints
from easydub_store._base.limits import MAX_CLASSES, MAX_NAME_LENGTH
from easydub_store._base.messages import StoreError, progress, some, warn
from easydub_store._base.threads import n_cores
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.manifest import Dataset
from easydub_store.train.user_code import find_function, name_of_function, trying
from easydub_store.write.compare import label_differences, size_differences

Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]  # of one sample, or of a batch
Fetch = Callable[[Tensor], Inputs]  # from sample ids to a new batch of their inputs

N_TRIED = 7  # inputs that the user's code is first tried on; few networks have 7 of anything
_MOST_BYTES_IN_MEMORY = 2 * 2**30
_BLOCK = 256
_N_READ_TWICE = 32
_MOST_WORKERS, _BATCHES_PER_WORKER = 8, 4
_LABEL_COLUMNS = ("label", "labels", "target", "y", "class")
_ID_COLUMNS = ("id", "idx", "index")
_PAIR = "Give (train_set, val_set): torch Datasets of (input, class), such as TensorDatasets. val_set may be None."


def tensors_of(inputs: Inputs) -> list[Tensor]:
    if isinstance(inputs, Tensor):
        return [inputs]
    return list(inputs.values() if isinstance(inputs, dict) else inputs)


def shaped_like(inputs: Inputs, tensors: Iterable[Tensor]) -> Inputs:
    """Pack tensors as `inputs` is packed: one alone, a tuple or a dict."""
    if isinstance(inputs, dict):
        return dict(zip(inputs, tensors, strict=True))
    return next(iter(tensors)) if isinstance(inputs, Tensor) else tuple(tensors)


def map_tensors(change: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    return shaped_like(inputs, map(change, tensors_of(inputs)))


def in_words(inputs: Inputs) -> str:
    """Describe the types and shapes of some inputs, and their names if they have any."""
    kinds = [f"{each.dtype} inputs of shape {tuple(each.shape)}".removeprefix("torch.") for each in tensors_of(inputs)]
    if isinstance(inputs, dict):
        kinds = [f"{name} ({kind})" for name, kind in zip(inputs, kinds, strict=True)]
    return ", ".join(kinds)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device, without waiting for a GPU to finish its work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class Checksum(NamedTuple):
    """Identifies a dataset's inputs in their order. It is no hash, since another machine may round them otherwise."""

    value: float
    tolerance: float


class Data:
    """The inputs and labels of all samples, the training set first."""

    name = "own"  # for a new store
    where = "The dataset"  # for messages
    labels: Ints
    n_train: int
    first_inputs: Inputs  # a batch of N_TRIED, on the CPU
    given_names: tuple[str, ...] = ()  # of the classes, as the data has them
    checksum: Checksum | None = None
    # What to do about labels that are not the store's, and about such labels in the validation set alone.
    advice = val_advice = "Give the samples in the same order on every run: seed any shuffle or random split."

    def on(self, device: torch.device) -> Fetch | None:
        """Put all inputs on the device, and return what fetches them. If they do not fit, return None: use `stream`."""
        raise NotImplementedError

    def stream(self, batches: Sequence[Tensor], device: torch.device) -> Iterator[Inputs]:
        """Yield the inputs of these batches of sample ids."""
        raise NotImplementedError

    @property
    def n_val(self) -> int:
        return len(self.labels) - self.n_train

    @property
    def n_classes(self) -> int:
        return max(2, int(self.labels.max()) + 1)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names for a new store. There are none unless each class has one that can be printed."""
        are_printable = all(name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH for name in self.given_names)
        return self.given_names if are_printable and len(self.given_names) == self.n_classes else ()

    def check_against(self, catalog: Catalog, has_models: bool) -> None:
        """Refuse data that is not the store's. A forget set is a list of positions, so the order counts too."""
        dataset = catalog.dataset
        if sizes := size_differences(dataset, Dataset(self.name, self.n_train, self.n_val)):
            raise StoreError(f"{self.where} is not the data of {catalog.where}: {some(sizes)}. Check `data=`.")
        _check_numbered_alike(self.given_names, self.where, dataset.class_names, catalog.where)
        if labels := label_differences(catalog, self.labels.__getitem__):
            in_training = label_differences(catalog, lambda ids: np.where(ids < self.n_train, self.labels[ids], -1))
            advice = self.advice if in_training else self.val_advice
            raise StoreError(f"{self.where} is not the store's data in the store's order: {labels[0]}. {advice}")
        if has_models and catalog.labels().max() < 0:
            self.check_without_labels(catalog)

    def check_without_labels(self, catalog: Catalog) -> None:
        warn(f"{catalog.where} has no labels, so the order of {self.where} could not be checked.")


class OwnData(Data):
    """A user's two datasets. They are read through once, to check them, and kept in memory unless they are large."""

    def __init__(self, given: Any) -> None:
        """Read `given`, which is the pair of datasets, a function that returns it, or that function's name."""
        if isinstance(given, str) or callable(given):
            function = find_function(given)
            self.where = self.name = name_of_function(function)
            with trying(self.where, "It must take no arguments, and return (train_set, val_set)."):
                given = function()
        self._train, self._val = _two_sets(given, self.where)
        self.n_train = len(self._train)
        n_samples = len(self._train) + len(self._val)
        self._first = self._item(0)[0]
        self._form = in_words(self._first)
        self._check_is_repeatable(n_samples)
        self._read_all(n_samples)
        tried, _ = self._read(k % self.n_train for k in range(N_TRIED))
        self.first_inputs = shaped_like(self._first, tried)
        self.given_names = _class_names(self._train)
        self._renumber_val(_class_names(self._val))
        self._can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon

    def on(self, device: torch.device) -> Fetch | None:
        held = self._on_gpu(device) if device.type == "cuda" else [tensor.to(device) for tensor in self._kept]
        if not held:
            return None
        return lambda sample_ids: shaped_like(self._first, (tensor[sample_ids] for tensor in held))

    def stream(self, batches: Sequence[Tensor], device: torch.device) -> Iterator[Inputs]:
        for tensors in self._read_ahead([batch.flatten().tolist() for batch in batches], device):
            yield shaped_like(self._first, (to_device(tensor, device) for tensor in tensors))

    def _on_gpu(self, device: torch.device) -> list[Tensor]:
        """Copy all inputs to the GPU, or none unless it has room for as much again."""
        n_samples = len(self.labels)
        try:
            held = [each.new_empty(n_samples, *each.shape, device=device) for each in tensors_of(self._first)]
            torch.empty(sum(tensor.nbytes for tensor in held), dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            return []
        blocks = torch.arange(n_samples).split(_BLOCK)
        for number, inputs in enumerate(self.stream(blocks, device)):
            for whole, part in zip(held, tensors_of(inputs), strict=True):
                whole[number * _BLOCK : (number + 1) * _BLOCK] = part
        return held

    def _read_ahead(self, batches: list[list[int]], device: torch.device) -> Iterator[list[Tensor]]:
        """Yield each batch's tensors. Workers are forked, since other processes would run the user's script again."""
        if self._kept:
            yield from ([tensor[batch] for tensor in self._kept] for batch in batches)
            return
        n_done = 0
        if self._can_fork and len(batches) >= _BATCHES_PER_WORKER:
            loader: Iterable[list[Tensor] | None] = DataLoader(
                batches,  # type: ignore[arg-type]
                batch_size=None,
                collate_fn=self._read_in_worker,
                num_workers=min(_MOST_WORKERS, n_cores(), len(batches) // _BATCHES_PER_WORKER),
                multiprocessing_context="fork",
                pin_memory=device.type == "cuda",
                generator=torch.Generator(),  # or it would draw from the model's stream
            )
            for tensors in loader:
                if tensors is None:
                    warn(f"{self.where} cannot be read by several processes at once, so it is not loaded ahead.")
                    self._can_fork = False
                    break
                n_done += 1
                yield tensors
        yield from (self._read(batch)[0] for batch in batches[n_done:])

    def _read_in_worker(self, sample_ids: list[int]) -> list[Tensor] | None:
        """Read a batch, or return None if it is not as first read: workers that share a file can get wrong bytes."""
        with suppress(StoreError):
            tensors = self._read(sample_ids)[0]
            tolerance = 1e-3 * self._projections.std()
            if np.allclose(self._project(tensors), self._projections[sample_ids], atol=tolerance):
                return tensors
        return None

    def _read_all(self, n_samples: int) -> None:
        """Read every sample once, for the labels and the checksum, and keep the inputs if they are small."""
        first = tensors_of(self._first)
        is_small = n_samples * sum(each.nbytes for each in first) <= _MOST_BYTES_IN_MEMORY
        self._kept = [each.new_empty(n_samples, *each.shape) for each in first] if is_small else []
        self.labels = np.empty(n_samples, np.int64)
        self._projections = np.empty(n_samples)
        random = np.random.RandomState(0)  # whose stream NumPy never changes
        self._directions = [torch.tensor(random.standard_normal(each.numel())) for each in first]
        with progress("Reading the data", n_samples) as advance:
            for start in range(0, n_samples, _BLOCK):
                block = slice(start, min(start + _BLOCK, n_samples))
                tensors, self.labels[block] = self._read(range(block.start, block.stop))
                self._projections[block] = self._project(tensors)
                for whole, part in zip(self._kept, tensors, strict=False):
                    whole[block] = part
                advance(block.stop - block.start)
        if len(broken := np.flatnonzero(~np.isfinite(self._projections))):
            raise StoreError(f"{self._place(int(broken[0]))} has NaN or infinity in its input. Fill in or drop it.")
        value = float(self._projections @ random.standard_normal(n_samples))
        self.checksum = Checksum(value, 1e-3 * float(self._projections.std()))

    def _project(self, tensors: list[Tensor]) -> Doubles:
        """Reduce each input of a batch to one number, which almost any change to the input would change."""
        pairs = zip(tensors, self._directions, strict=True)
        return np.sum([(each.reshape(len(each), -1).double() @ direction).numpy() for each, direction in pairs], axis=0)

    def _check_is_repeatable(self, n_samples: int) -> None:
        for sample_id in np.linspace(0, n_samples - 1, _N_READ_TWICE, dtype=int).tolist():
            once, again = (self._read([sample_id])[0] for _ in range(2))
            if not all(torch.allclose(a, b, equal_nan=True) for a, b in zip(once, again, strict=True)):
                raise StoreError(
                    f"{self._place(sample_id)} is another each time it is read, but all models are scored on the same "
                    "inputs. Take the random transforms out of the dataset, and give them as `recipe={'augment': …}`."
                )

    def _renumber_val(self, names: tuple[str, ...]) -> None:
        """Number val's classes as train's are. An image folder that lacks one class shifts the numbers of the rest."""
        labels = self.labels[self.n_train :]
        if names and set(names) <= set(self.given_names) and labels.max(initial=0) < len(names):
            labels[:] = np.array([self.given_names.index(name) for name in names])[labels]
        else:
            _check_numbered_alike(names, f"{self.where}'s validation set", self.given_names, "its training set")

    def _read(self, sample_ids: Iterable[int]) -> tuple[list[Tensor], list[int]]:
        rows, labels = [], []
        for sample_id in sample_ids:
            inputs, label = self._item(sample_id)
            if (form := in_words(inputs)) != self._form:
                raise StoreError(
                    f"{self._place(sample_id)} has {form}, but the first has {self._form}. Give both sets the same "
                    "transform, and resize or pad all samples to one shape."
                )
            rows.append(tensors_of(inputs))
            labels.append(label)
        return [torch.stack(column) for column in zip(*rows, strict=True)], labels

    def _item(self, sample_id: int) -> tuple[Inputs, int]:
        place = self._place(sample_id)
        with trying(f"{place}: reading it", "Check `data=`."):
            item = self._train[sample_id] if sample_id < self.n_train else self._val[sample_id - self.n_train]
        inputs, label = _input_and_class(item, place)
        with trying(f"{place}: making a tensor of its input", "Give tensors or arrays, as ToTensor() makes of images."):
            return _as_inputs(inputs), _as_class(label, place)

    def _place(self, sample_id: int) -> str:
        if sample_id < self.n_train:
            return f"{self.where}'s training sample {sample_id}"
        return f"{self.where}'s validation sample {sample_id - self.n_train}"


def _two_sets(given: Any, where: str) -> tuple[Any, Any]:
    if isinstance(given, Mapping) and "train" in given:  # as a DatasetDict is
        held_out = (given[name] for name in ("validation", "val", "test") if name in given)
        given = given["train"], next(held_out, None)
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise StoreError(f"{where} is a {type(given).__name__}, not a pair of datasets. {_PAIR}")
    train = given[0]
    val = () if given[1] is None else given[1]
    for each in (train, val):
        if isinstance(each, DataLoader):
            raise StoreError(f"{where} is given as a DataLoader, which may shuffle. Give its `.dataset`.")
        if isinstance(each, IterableDataset) or not (hasattr(each, "__len__") and hasattr(each, "__getitem__")):
            raise StoreError(f"{where} is given as a {type(each).__name__}, which cannot be read by index. {_PAIR}")
    if not len(train):
        raise StoreError(f"{where} has no training samples. {_PAIR}")
    return train, val


def _input_and_class(item: Any, place: str) -> tuple[Any, Any]:
    """Take apart a tuple that ends in the class, or a row with a label column, whose text and ids are not inputs."""
    if isinstance(item, tuple | list) and len(item) >= 2:
        return item[0] if len(item) == 2 else tuple(map(np.asarray, item[:-1])), item[-1]
    if not isinstance(item, Mapping):
        raise StoreError(f"{place} is a {type(item).__name__}, not a pair (input, class). {_PAIR}")
    if len(labels := [name for name in _LABEL_COLUMNS if name in item]) != 1:
        raise StoreError(f"{place} has the columns {some(item)}. Name its class by one of {some(_LABEL_COLUMNS)}.")
    not_inputs = (*labels, *_ID_COLUMNS)
    columns = {name: item[name] for name in item if name not in not_inputs and not isinstance(item[name], str)}
    if not columns:
        raise StoreError(f"{place} has no numbers but its class. Tokenize its text, padded to one length.")
    inputs = columns if len(columns) > 1 else next(iter(columns.values()))
    return inputs, item[labels[0]]


def _as_inputs(given: Any) -> Inputs:
    if isinstance(given, Mapping):
        return {name: _as_tensor(given[name]) for name in sorted(given)}
    is_tuple_of_arrays = isinstance(given, tuple) and any(map(np.ndim, given))
    is_list_of_tensors = isinstance(given, list) and any(isinstance(each, Tensor) and each.ndim for each in given)
    if is_tuple_of_arrays or is_list_of_tensors:
        return tuple(map(_as_tensor, given))
    return _as_tensor(given)


def _as_tensor(values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        # torch takes neither a data frame's row nor a flipped view of an array.
        values = torch.tensor(np.array(values, order="C") if hasattr(values, "__array__") else values)
    tensor: Tensor = values.detach().cpu()
    return tensor.float() if tensor.is_floating_point() else tensor


def _as_class(label: Any, place: str) -> int:
    is_one_number = isinstance(label, Tensor | np.ndarray | np.generic) and np.prod(label.shape) == 1
    number = label.item() if is_one_number else label
    if not (isinstance(number, int | float) and 0 <= number < MAX_CLASSES and number == int(number)):
        raise StoreError(f"{place} has the class {str(number)[:60]!r}. Classes must be whole numbers from 0.")
    return int(number)


def _class_names(dataset: Any) -> tuple[str, ...]:
    """Find the classes' names, in the order of their numbers, in a torchvision or Hugging Face dataset."""
    if isinstance(dataset, Subset):
        return _class_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = (_class_names(each) for each in dataset.datasets)
        for other in others:
            _check_numbered_alike(other, "One part of a ConcatDataset", first, "its first part")
        return first
    if getattr(dataset, "target_transform", None):  # which may renumber them
        return ()
    names = getattr(dataset, "classes", None)
    if isinstance(numbers := getattr(dataset, "class_to_idx", None), Mapping):
        names = sorted(numbers, key=numbers.__getitem__) if set(numbers.values()) == set(range(len(numbers))) else None
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        names = next((getattr(features[name], "names", None) for name in _LABEL_COLUMNS if name in features), None)
    is_text = isinstance(names, list | tuple | np.ndarray) and all(isinstance(name, str) for name in names)
    return tuple(map(str, names)) if names is not None and is_text else ()


def _check_numbered_alike(names: Sequence[str], where: str, others: Sequence[str], other_where: str) -> None:
    """Refuse two lists of classes that give one name two numbers. Names that only one has may be other spellings."""
    ours, theirs = ([name.casefold() for name in each] for each in (names, others))
    for number, name in enumerate(ours):
        if name in theirs and theirs[number : number + 1] != [name]:
            raise StoreError(
                f"{where} has {names[number]} as class {number}, but {other_where} has it as class "
                f"{theirs.index(name)}. Number the classes alike: they are {some(names)} against {some(others)}."
            )
