"""The ways to get a Store: open one, start an empty one, ingest a tree, or train models into one."""

import os
from collections.abc import Mapping
from typing import Any

from easydub_store._base.arguments import as_list, check_count
from easydub_store._base.errors import StoreError
from easydub_store._base.extras import require
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.cache import Cache, size_limit
from easydub_store.storage.log import is_unfinished
from easydub_store.storage.snapshot import Snapshot
from easydub_store.store import Store
from easydub_store.store.base import Numbers


def open_store(
    url: Location,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    cache: bool = True,
    n_oracles: int | str | None = None,
) -> Store:
    """Open a store, or a raw tree, at a path or a URL: its latest version, or an older one.

    `storage_options` go to the file system. With `cache=False` the disk cache is neither read nor written.
    `n_oracles`, a number or "all", is the default of this Store's scores, SQL's included.
    """
    backend = open_backend(url, storage_options, cache)
    if snapshot := Snapshot.open(backend, version):
        snapshot.confirm_size()
        return Store(snapshot, n_oracles)

    from easydub_store.sources.tree.folders import Tree
    from easydub_store.write.ingest.cached_tree import TreeCatalog

    if tree := Tree.find(backend):
        if version is not None:
            raise StoreError(
                f"{tree.where} is a raw tree, which has no versions. On the Hub, add @revision to its URL."
            )
        return Store(TreeCatalog(tree, Cache(size_limit() if cache else 0)), n_oracles)
    raise _not_a_store(backend)


def create_store(
    path: Location,
    n_train: int,
    n_val: int,
    labels: Any = None,
    class_names: Any = None,
    sequence_lengths: Any = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    """Start an empty benchmark, to which you add forget sets, pretrain models and oracles.

    `labels` is each sample's class, the training set first. `sequence_lengths` cuts the samples into sequences of
    tokens. Each of the three is a list, an array or a file.
    """
    from easydub_store.write.create import create

    return Store(create(open_backend(path, storage_options), n_train, n_val, labels, class_names, sequence_lengths))


def build_store(
    source: Location,
    store: Location,
    *,
    forget_set: Numbers = None,
    n_models: int | None = None,
    logits: bool = False,
    labels: Any = None,
    layout: str | os.PathLike[str] | None = None,
    dataset: str | None = None,
    skip_incomplete: bool = False,
    scheduler: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    source_options: Mapping[str, Any] | None = None,
) -> Store:
    """Ingest a tree of per-model files. Run again, it resumes, adds only what is new, and repairs damage.

    `n_models` takes the lowest ids of each ensemble. `labels` is an array or a .npy file, training set first.
    `skip_incomplete` leaves out models that lack a file. The two sets of options go to the store and to the source.
    """
    from easydub_store.output.card import write_card
    from easydub_store.sources.tree.folders import Tree
    from easydub_store.write.copy import ingest_tree
    from easydub_store.write.ingest.run import whole_tree

    check_count("n_models", n_models)
    for number in as_list(forget_set):
        check_count("forget_set", number)
    place = open_backend(source, source_options)
    tree = Tree.find(place, layout, dataset)
    if tree is None:
        if not place.can_list and not Snapshot.open(place):
            raise StoreError(f"{place.where()} cannot be listed, so a tree cannot be read there. Download it first.")
        if Snapshot.open(place):
            raise StoreError(
                f"{place.where()} is already a store. The source comes first; to duplicate it, use `copy`."
            )
        state = "holds no tree in a known layout" if place.entries("") else "is not a folder with anything in it"
        raise StoreError(
            f"{place.where()} {state}. Name the folder that holds margins/ and forget_sets/, or use `layout=`."
        )
    options = {"n_models": n_models, "skip_incomplete": skip_incomplete, "labels": labels, "scheduler": scheduler}
    request = whole_tree(
        tree, [int(number) for number in as_list(forget_set)], logits, before_commit=write_card, **options
    )
    return Store(ingest_tree(tree, open_backend(store, storage_options), request))


def train_models(
    store: Location,
    forget_set: int | None,
    n_models: int,
    *,
    seed: int | None = None,
    data: Any = None,
    device: str | None = None,
    width: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    n_train: int | None = None,
    n_val: int | None = None,
    mix_recipes: bool = False,
    precision: str | None = None,
    compile: bool | None = None,
    group: int = 1,
    scheduler: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    network: Any = None,
    recipe: Mapping[str, Any] | None = None,
) -> Store:
    """Train oracles for a forget set, or pretrain models for None, with seeds `seed` to `seed + n_models - 1`.

    Each is committed as it finishes, and seeds already there are skipped. A new store starts a new benchmark, at
    `width`, `epochs` and `batch_size` on the first `n_train` and `n_val` images; later runs take those from the store.

    `network` makes your own `nn.Module`, and `data` is (train_set, val_set) or CIFAR-10's files. `recipe` changes the
    optimizer, schedule or augment. Code may be named as "package.module:function".
    """
    require("torch", "train")
    from easydub_store.train.run import Choices, train_ensemble

    return Store(train_ensemble(open_backend(store, storage_options), Choices.of(locals())))


def _not_a_store(backend: Backend) -> StoreError:
    if not backend.can_list:
        return StoreError(
            f"{backend.where()} is not a store: {backend.where('latest.json')} does not exist. Check the URL."
        )
    if is_unfinished(backend):
        return StoreError(f"{backend.where()} was interrupted before its first version. Run the same command again.")
    cause = "it has no manifest in log/" if backend.names("") else "no such folder, or an empty one"
    fix = "Check the path, or make one with `create_store()` or `build_store()`"
    return StoreError(f"{backend.where()} is not a store: {cause}. {fix}.")
