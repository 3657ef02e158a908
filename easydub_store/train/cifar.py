"""CIFAR-10 in its original order, from the official archive or from the forms in which people have it."""

import hashlib
import io
import os
import pickle
import re
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from easydub_store._base.arrays import Ints
from easydub_store._base.messages import FETCH_AGAIN, FileError, StoreError, logger, naming, natural_order, warn
from easydub_store.sources.formats import check_is_data, parse_file
from easydub_store.storage.backends import Location, read_file
from easydub_store.storage.cache import Cache, size_limit
from easydub_store.storage.catalog import Catalog
from easydub_store.train.data import N_TRIED, Data, Fetch

ARCHIVE_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
ARCHIVE_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
CLASS_NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
MEAN = (0.4914, 0.4822, 0.4465)
DEVIATION = (0.2023, 0.1994, 0.2010)

_FIRST_LABELS = [6, 9, 9, 4, 1, 1, 2, 7, 8, 3]
_RECORD_BYTES = 1 + 3 * 32 * 32
_MAX_BATCH_BYTES = 2**30
_BATCH = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")
_ARRAYS = re.compile(r"(train|test|val).*\.npz")


class CifarFiles(Data):
    """The first `n_train` and `n_val` images in some files, or in the official archive. By default it takes all."""

    advice = "The Hub's copy of CIFAR-10 is in another order; use the official archive, or leave out `data=`."
    val_advice = "Its validation set is another: give `data=` a folder with the store's own train.npz and test.npz."

    def __init__(self, location: Location | None, n_train: int | None = None, n_val: int | None = None) -> None:
        self.where = "The CIFAR-10 archive" if location is None else os.fspath(location)
        with naming(self.where):
            files = _unpack(_download()) if location is None else _files_at(self.where)
        train_pixels, train_labels = self._read_set(files, ("data_batch", "train"), n_train)
        val_pixels, val_labels = self._read_set(files, ("test", "val"), n_val)
        self.pixels = np.concatenate([train_pixels, val_pixels])  # (sample, channel, row, column)
        self.labels = np.concatenate([train_labels, val_labels])
        self.n_train = len(train_labels)
        self.is_cifar = begins_as_cifar(train_labels)
        self.name, self.given_names = ("cifar10", CLASS_NAMES) if self.is_cifar else ("images", ())
        self.first_inputs = _normalised(torch.tensor(self.pixels[:N_TRIED])).permute(0, 3, 1, 2)

    def on(self, device: torch.device) -> Fetch:
        """Normalise the images once, and keep them channels-last on the device, so that a batch is one gather."""
        pixels = _normalised(torch.tensor(self.pixels, device=device))
        return lambda sample_ids: pixels[sample_ids].permute(0, 3, 1, 2)

    @property
    def n_classes(self) -> int:
        return len(self.given_names) or super().n_classes

    def check_without_labels(self, catalog: Catalog) -> None:
        if not self.is_cifar:
            raise StoreError(
                f"{self.where} does not begin as CIFAR-10 does, and the store has no labels. {self.advice}"
            )
        checked = "only the first ten images' order was checked"
        warn(f"{catalog.where} has no labels, so {checked}. `build_store(labels=…)` adds them.")

    def _read_set(self, files: dict[str, bytes], prefixes: tuple[str, ...], n_wanted: int | None) -> tuple[Any, Ints]:
        """Read the files whose names begin so, in the order of their names: the archives store them in another."""
        parts: list[tuple[Any, Any]] = []
        names = sorted((name for name in files if name.startswith(prefixes)), key=natural_order)
        for number, name in enumerate(names, 1):
            with naming(f"{self.where}/{name}"):
                if name.startswith("data_batch") and not name.startswith(f"data_batch_{number}"):
                    raise FileError(f"comes without data_batch_{number}", FETCH_AGAIN)
                parts.append(_parse(name, files[name], sum(len(labels) for _, labels in parts)))
        if not parts:
            raise StoreError(
                f"{self.where} has no training and test images. Give a CIFAR-10 archive, or a folder of its batches, "
                "or of train*.npz and test*.npz files with `images` and `labels`."
            )
        pixels, labels = map(np.concatenate, zip(*parts, strict=True))
        if len(labels) < (n_wanted or 0):
            raise StoreError(
                f"{self.where} has {len(labels):,} {prefixes[1]} images, but {n_wanted:,} are needed. "
                "Give the whole dataset as `data=`."
            )
        return pixels[:n_wanted], labels[:n_wanted].astype(np.int64)


def _normalised(pixels: Tensor) -> Tensor:
    pixels = pixels.permute(0, 2, 3, 1).contiguous().float()
    return pixels.div_(255).sub_(pixels.new_tensor(MEAN)).div_(pixels.new_tensor(DEVIATION))


def begins_as_cifar(labels: Ints) -> bool:
    """Whether a training set's labels begin as CIFAR-10's do."""
    return bool(labels[:10].tolist() == _FIRST_LABELS[: len(labels)])


def _download() -> bytes:
    cache = Cache(size_limit())
    if (archive := cache.get(ARCHIVE_MD5)) is None:
        logger.warning(f"Downloading {ARCHIVE_URL} (170 MB). `data=` takes a copy that you already have.")
        archive = read_file(ARCHIVE_URL)
        if hashlib.md5(archive, usedforsecurity=False).hexdigest() != ARCHIVE_MD5:
            raise StoreError(f"{ARCHIVE_URL} arrived with the wrong checksum. Try again, or use `data=`.")
        cache.put(ARCHIVE_MD5, archive)
    return archive


def _files_at(location: str) -> dict[str, bytes]:
    root = Path(location).expanduser()
    if not root.is_dir():
        return _unpack(read_file(location))
    for folder in (root, root / "cifar-10-batches-bin", root / "cifar-10-batches-py"):
        for pattern in (_BATCH, _ARRAYS):
            if found := [file for file in folder.glob("*") if pattern.fullmatch(file.name)]:
                return {file.name: read_file(file) for file in found}
    return next((_unpack(read_file(archive)) for archive in root.glob("cifar-10-*.tar.gz")), {})


def _unpack(archive: bytes) -> dict[str, bytes]:
    """Unpack the batches in memory, so that no name from the archive becomes a path."""
    check_is_data(archive)
    files: dict[str, bytes] = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as members:
            for member in members:
                if member.offset_data + member.size > _MAX_BATCH_BYTES:
                    raise FileError("unpacks to more than the limit of 1 GiB", "Give the official archive.")
                name = Path(member.name).name
                if _BATCH.fullmatch(name) and member.isfile() and (file := members.extractfile(member)):
                    files[name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error, OSError):
        raise FileError("is cut off, or is not a .tar.gz archive", "Give a CIFAR-10 archive, or a folder.") from None
    return files


def _parse(name: str, data: bytes, n_before: int) -> tuple[Any, Any]:
    check_is_data(data)
    try:
        if name.endswith(".bin"):
            records = np.frombuffer(data, np.uint8).reshape(-1, _RECORD_BYTES)
            pixels = records[:, 1:].reshape(-1, 3, 32, 32)
            labels = records[:, 0]
        elif name.endswith(".npz"):
            arrays = parse_file(name, data)
            pixels, labels = arrays["images"], arrays["labels"]
            pixels = pixels.transpose(0, 3, 1, 2) if pixels.shape[-1] == 3 else pixels
            if "indices" in arrays and not np.array_equal(arrays["indices"], n_before + np.arange(len(labels))):
                raise FileError(
                    f"has indices that do not count up from {n_before}", "Give the images in their original order."
                )
        else:
            batch = _ArraysOnly(io.BytesIO(data), encoding="latin1").load()
            pixels = batch["data"].reshape(-1, 3, 32, 32)
            labels = np.array(batch["labels"])
        is_valid = pixels.dtype == np.uint8 and pixels.shape == (len(labels), 3, 32, 32) and labels.dtype.kind in "iu"
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, EOFError, pickle.UnpicklingError):
        is_valid = False
    if not is_valid or labels.ndim != 1 or labels.min(initial=0) < 0:
        raise FileError("is cut off, or does not hold 32 × 32 RGB uint8 images with one label each", FETCH_AGAIN)
    return pixels, labels


class _ArraysOnly(pickle.Unpickler):
    """Reads torchvision's pickled batches, and lets them build nothing but arrays."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"_reconstruct": np.empty(0).__reduce__()[0], "ndarray": np.ndarray, "dtype": np.dtype}
        if module.partition(".")[0] != "numpy" or name not in allowed:
            raise FileError(f"holds a Python object ({module}.{name}), which is never loaded", FETCH_AGAIN)
        return allowed[name]
